"""Runs one study, from its plan to its published findings."""

import contextlib
import dataclasses
import functools
import importlib.metadata
from pathlib import Path
from typing import cast

import jax
import joblib
from ml_collections import ConfigDict

from entangle import files, procedures, scenarios
from entangle.audit import inspection
from entangle.engine import devices, hosts
from entangle.engine.fleet import Fleet
from entangle.engine.stages import Stage
from entangle.errors import UsageError
from entangle.measure import assessment, pooling, reliability, training_curves
from entangle.measure.findings import Findings, measure
from entangle.measure.trial import Trial
from entangle.messages import counted
from entangle.plan import loading, series
from entangle.plan.plan import Plan, plan_study
from entangle.progress import clock, say
from entangle.results import Results, Role, ShippedModel
from entangle.settings.config import names_code
from entangle.store import checkpoints, erasures, ownership, workdir
from entangle.store.blocks import Store
from entangle.store.executor import Executor
from entangle.study import resources, search, seeds
from entangle.study.publishing import publish
from entangle.types import Json, Source

_RECEIPT = ".receipt"
_PACKAGE = Path(__file__).parent.parent
_OF_EXTRACTION = "spans", "temperature", "top_k", "top_p"
_LIBRARIES = ("scipy", "scikit-learn", "matplotlib", "jinja2")


def checked_plan(config: ConfigDict, data: Source | None = None) -> Plan:
    """Plans a study, and refuses one that cannot run here or that has a setting with no use."""
    plan = plan_study(config, data, scenarios.HOOKS)
    scenarios.is_extended(plan)
    if plan.budget is not None:
        search.Goal.of(plan)
    _require_room(plan)
    if plan.max_auc:
        say(f"The arm is held to an AUC of at most {plan.max_auc:.0%} in every group.")
    plan.settings.refuse_unused()
    series.refuse_idle(plan.settings, plan.arms.values())
    if plan.seeds[1:] and not plan.can_pool:
        if plan.budget is None:
            raise UsageError(
                f"seed is {plan.seeds}, but the paper's open questions take one seed. To pool the "
                "claims alone, set audit.questions=False."
            )
        raise UsageError(
            f"seed is {plan.seeds}, but a study with frontier.budget takes one seed. Run each in a "
            "workdir of its own and use entangle compare, or pool the arms that matter without "
            "frontier.budget."
        )
    for seed in plan.seeds[1:]:
        plan.of_seed(seed)  # One split can be too small where another is not.
    return plan


def run(plan: Plan, folder: Path) -> Findings:
    """Computes what the workdir lacks, and publishes the results in it."""
    hosts.by_leader(lambda: checkpoints.require_plain_path(folder))
    hosts.by_leader(lambda: _require_people(plan, folder))
    hosts.by_leader(lambda: erasures.require_open(folder, plan.task.fingerprint))
    pooled_seeds = plan.seeds if plan.seeds[1:] else ()
    hosts.by_leader(lambda: seeds.require_room(folder, pooled_seeds))
    with workdir.claim(folder):
        say(loading.describe(plan.task, plan.source))
        _warn_of_replacing(plan, folder)
        say(f"Auditing {_size(plan)}, on {devices.describe()}.")
        store = Store(folder / "store")
        layout = resources.Layout.fit(plan)
        pending = _pending_of_all_seeds(plan, store, resources.build_fleet(plan, layout))
        needed = resources.disk_bytes(plan, pending)
        if pending:
            hosts.by_leader(lambda: resources.require_disk(folder, needed))
        pending.clear()  # The stages hold every seed's copy of the records.
        by_seed = {}
        for seed in pooled_seeds:
            say(f"Seed {seed}:")
            by_seed[seed] = _findings_of(plan.of_seed(seed), store, layout)
        if by_seed:
            findings = scenarios.conclude(pooling.pool(by_seed, plan.judged), plan)
        else:
            findings = _findings_of(plan, store, layout)
        hosts.by_leader(lambda: _publish(plan, folder, findings, by_seed))
    return findings


def refresh(plan: Plan, folder: Path) -> Results:
    """Like `run`, but it keeps results that are up to date.

    A run leaves a hash of all that its results came from, and of the files that it left. It takes
    the code on disk to be the code that runs, which holds only in a new process.
    """
    # A user's attack is known by its name alone, and may have been edited.
    if hosts.count() > 1 or names_code(plan.settings.resolved()["audit"]["attacks"]):
        return run(plan, folder).results
    origin = _origin(plan)  # Before the run, since code that is edited meanwhile did not run.
    receipt = folder / _RECEIPT
    if receipt.is_file() and receipt.read_bytes() == _hash(origin, folder).encode():
        with workdir.claim(folder):
            say(loading.describe(plan.task, plan.source))
            say("Nothing has changed since the last run, so its results stand.")
            return workdir.read(folder).results
    results = run(plan, folder).results
    if not results.failures:  # What failed may work the next time.
        files.write_texts({receipt: _hash(origin, folder)}, private=True)
    return results


def estimate(plan: Plan, folder: Path) -> str:
    """Says what running would take. It changes nothing in the workdir."""
    checkpoints.require_plain_path(folder)
    ownership.require_workdir(folder)
    erasures.require_open(folder, plan.task.fingerprint)
    layout = resources.Layout.fit(plan)
    fleet = resources.build_fleet(plan, layout)
    store = Store(folder / "store", read_only=True)
    pending = _pending_of_all_seeds(plan, store, fleet)
    models, rounds = _first_round(plan)
    rounds *= len(plan.seeds)
    _warn_of_replacing(plan, folder)
    seconds = resources.of_stages(plan, fleet, pending)
    seconds += rounds * len(plan.arms) * resources.of_attacks(plan, models)
    return (
        f"{loading.describe(plan.task, plan.source)}\n"
        f"Auditing {_size(plan)} leaves {len(pending)} stages to compute on "
        f"{devices.describe()}, {fleet.group_size} models at a time.\n"
        f"time    about {clock(seconds)}\n"
        f"memory  about {resources.in_words(layout.memory)}\n"
        f"disk    about {resources.in_words(resources.disk_bytes(plan, pending))} more"
    )


def lacks(plan: Plan, store: Store) -> bool:
    """Whether a study would have to compute anything that this store does not hold."""
    fleet = resources.build_fleet(plan, resources.Layout.fit(plan))
    return bool(_pending(plan.as_stored_in(store), store, fleet))


def _require_room(plan: Plan) -> None:
    try:
        resources.Layout.fit(plan)
    except UsageError as error:  # A class for each value of a quantity makes a huge model.
        causes = (each.text for each in plan.notices if each.code == "label_looks_like_quantity")
        raise UsageError(" ".join([*causes, str(error)])) from None


def _warn_of_replacing(plan: Plan, folder: Path) -> None:
    warning = hosts.by_leader(lambda: seeds.replacement(plan, folder))
    if warning:
        say(warning)


def _findings_of(plan: Plan, store: Store, layout: resources.Layout) -> Findings:
    """Computes what one seed lacks, and measures it."""
    fleet = resources.build_fleet(plan, layout)
    plan = plan.as_stored_in(store)
    # On CPU, one at a time is never slower.
    if jax.default_backend() != "cpu" and _pending(plan, store, fleet):
        laid_out = f"{plan.base_model.initial.key}, {fleet.group_size} on {devices.describe()}"
        if not store.width(laid_out):
            fleet.tune(functools.partial(resources.probe(plan, fleet), 1))
            store.keep_width(laid_out, fleet.width)
        fleet.width = store.width(laid_out) or fleet.width
    return _consistent_findings(plan, store, fleet)


def _publish(plan: Plan, folder: Path, findings: Findings, by_seed: dict[int, Findings]) -> None:
    earlier = seeds.earlier_run(folder)
    config = plan.settings.resolved()
    config["data"]["source"] = plan.source
    seeds.require_room(folder, by_seed)  # A long run leaves time to save a file there.
    findings = findings.with_results(
        shipped=earlier and _still_shipped(earlier, findings.results, config)
    )
    publish(folder, findings, config, devices.describe())
    seeds.keep(folder, by_seed, earlier.results.audit.seeds if earlier else [])


def _still_shipped(
    earlier: workdir.FinishedRun, results: Results, config: Json
) -> ShippedModel | None:
    """Returns the model that was shipped from an earlier run, if its arm is just as it was."""
    shipped = earlier.results.shipped
    now, then = (
        each.all_arms.get(shipped.arm) if shipped else None for each in (results, earlier.results)
    )
    if not (shipped and now and then and now.signals == then.signals):
        return None
    asked = earlier.config.audit
    if shipped.figures and any(asked[key] != config["audit"][key] for key in _OF_EXTRACTION):
        return dataclasses.replace(
            shipped, figures=dataclasses.replace(shipped.figures, extraction={})
        )
    return shipped


def _require_people(plan: Plan, folder: Path) -> None:
    """A study that has run on these records before goes on, and keeps its warning."""
    try:
        loading.require_people(plan.task)
    except UsageError:
        with contextlib.suppress(UsageError):
            if workdir.read(folder).results.data.fingerprint in (None, plan.task.fingerprint):
                return
        raise


def _origin(plan: Plan) -> tuple[object, ...]:
    code = [path for path in files.files_in(_PACKAGE) if path.suffix != ".pyc"]
    return (
        plan.settings.resolved(),
        str(Path.cwd()),
        dataclasses.replace(plan.task.dataset, tokenizer=None, original=None),
        [arm.model.key for arm in plan.arms.values()] + [plan.inspection.key],
        [files.checksum(path) for path in code],
        workdir.versions() | {name: importlib.metadata.version(name) for name in _LIBRARIES},
    )


def _hash(origin: tuple[object, ...], folder: Path) -> str:
    names = *ownership.WORKDIR, workdir.SEEDS
    entries = (folder / name for name in names if not name.startswith("."))
    written = {path: path.stat() for entry in entries for path in files.files_in(entry)}
    stamps = [(str(path), status.st_size, status.st_mtime_ns) for path, status in written.items()]
    return joblib.hash((origin, stamps), "sha1")


def _size(plan: Plan) -> str:
    limit = "" if plan.budget is None else "up to "
    repeats = f", for each of {len(plan.seeds)} seeds" if plan.seeds[1:] else ""
    return f"{counted(len(plan.arms), 'arm')} with {limit}{len(plan.models)} models each{repeats}"


def _first_round(plan: Plan) -> tuple[range, int]:
    """Returns its models, and about how many times its work the whole study takes."""
    if plan.budget is None:
        return plan.models, 1
    return plan.models[: search.FIRST_MODELS], 2


def _pending(plan: Plan, store: Store, fleet: Fleet) -> list[tuple[Stage, int]]:
    goals = [stage for name in plan.arms for stage in plan.stages_of(name)]
    goals += [stage for stages in plan.clean_queries.values() for stage in stages]
    if plan.budget is None and plan.has_networks(plan.arms):
        goals.append(plan.inspection)
    models, rounds = _first_round(plan)
    pending = rounds * Executor(store, fleet, models).pending(goals)
    return pending + scenarios.pending(plan, store, fleet)


def _pending_of_all_seeds(plan: Plan, store: Store, fleet: Fleet) -> list[tuple[Stage, int]]:
    """Nothing runs here, so one seed's fleet serves for all."""
    plans = (plan.of_seed(seed).as_stored_in(store) for seed in plan.seeds)
    return [entry for each in plans for entry in _pending(each, store, fleet)]


def _consistent_findings(plan: Plan, store: Store, fleet: Fleet) -> Findings:
    """Measures again after a repair, since earlier figures may rest on what it replaced."""
    while True:
        dropped = store.dropped()
        if plan.budget is None:
            trial = Trial(plan, store, fleet, plan.models, selecting=False)
            findings = _audit(plan, store, fleet, trial, list(plan.arms), {})
            findings = scenarios.conclude(findings, plan)
        else:
            findings = _search(plan, store, fleet)
        if store.dropped() == dropped:
            return findings


def _search(plan: Plan, store: Store, fleet: Fleet) -> Findings:
    count = len(plan.models)
    trial_on = functools.partial(Trial, plan, store, fleet, selecting=True)
    goal = search.Goal.of(plan)
    searched, baseline = search.search(trial_on, list(plan.arms), plan.baseline, count, goal)
    say(f"Confirming {searched.choice or 'that nothing fits'} on {count} fresh models.")
    trial = Trial(plan, store, fleet, range(count, 2 * count), selecting=False)
    roles = {baseline: Role.BASELINE}
    if searched.choice:
        planned = plan.arms[searched.choice].settings
        roles.setdefault(searched.choice, Role.CONTROL if planned.point else planned.role)
    findings = _audit(plan, store, fleet, trial, list(roles), roles)
    classes = plan.task.class_names
    if classes:
        plots = {
            n: reliability.measure(trial.unseen(n), classes) for n in findings.results.measured
        }
        searched = dataclasses.replace(searched, reliability={n: r for n, r in plots.items() if r})
    findings = findings.with_results(frontier=searched)
    return findings.with_results(chosen=assessment.confirmed_choice(findings.results))


def _audit(
    plan: Plan, store: Store, fleet: Fleet, trial: Trial, names: list[str], alone: dict[str, Role]
) -> Findings:
    """`alone` has the arms that stand apart from any series here, with their roles."""
    inspecting = plan.inspection_of(names)
    if plan.has_networks(names):
        trial.executor.complete([("entanglement", inspecting), *trial.goals(names)])
    evidence = trial.evidence(names)
    for name, role in alone.items():
        evidence.arms[name] = dataclasses.replace(
            evidence.arms[name], role=role, series=None, point={}
        )
    findings = measure(evidence)
    findings = dataclasses.replace(findings, record_description=plan.task.description)
    curves = training_curves.gather({n: plan.arms[n] for n in names}, plan.task, trial.executor)
    findings = dataclasses.replace(findings, training=curves)
    ranking = inspecting.needs.get("ranking")
    scores = [inspecting.needs["privacy"], *filter(None, [ranking])]
    if not plan.has_networks(names) or trial.executor.divergence(scores):
        return findings
    inspected = trial.executor.results(inspecting)
    rate = cast(inspection.Inspect, inspecting.procedure).rate
    ranked_by = cast(procedures.Score, ranking.procedure).name if ranking else None
    findings = dataclasses.replace(findings, score_samples=inspection.samples(inspected))
    entanglement = inspection.summarize(inspected, trial.auditor, rate, ranked_by)
    findings = findings.with_results(entanglement=entanglement)
    return scenarios.extend(findings, plan, store, fleet)
