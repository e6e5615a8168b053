"""One model in, a defended model out."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import cast

import jax
import numpy as np
from ml_collections import ConfigDict

from entangle import files, scenarios
from entangle.data.statistics import Unpooled
from entangle.engine.stages import Stage
from entangle.errors import NotApplicableError, UsageError, choose
from entangle.measure import one_model
from entangle.measure.findings import measure
from entangle.measure.one_model import AuditedRecords, Options, Shadows
from entangle.messages import Notice, note, warning
from entangle.models.network import sample_inputs
from entangle.numerics import randomness, trees
from entangle.plan import architecture, loading
from entangle.plan.architecture import Architecture
from entangle.plan.arm import Arm
from entangle.plan.plan import Plan
from entangle.plan.planner import Planner, own_architecture
from entangle.plan.resets import suitable_directions
from entangle.progress import say
from entangle.release import records, training
from entangle.release.records import Roles
from entangle.release.training import Preprocessed
from entangle.report import cautions
from entangle.results import ArmResult, LeakageChange, OneModel, Protected, Role, as_json
from entangle.settings.arms import ArmSettings, arms_of
from entangle.settings.config import EVERY_FIELD, Settings
from entangle.settings.fields import FIELDS, AuditFields, FinetuneFields, RewindFields, ScoreFields
from entangle.store import checkpoints, workdir
from entangle.store.base import MemoryStore
from entangle.study import shadows as shadowing
from entangle.tasks.utility import Responses
from entangle.types import Source, Variables
from entangle.weights import hub, reader

#: The version of `protect.json` and of the folder that it is in.
FORMAT = 2
FILE = "protect.json"
#: The whole summary, in the folder that stays private.
KEPT = "figures.json"
_SPECTRAL = "spectral"
#: The starts of the fields that only a rewind of scored weights reads.
_OF_SCORED_REWINDS = (
    "score.",
    *(f"rewind.{name}" for name in ("rate", "train", "distance", "granularity", "reset")),
)


@dataclasses.dataclass(frozen=True)
class Protection:
    """A checked plan for one model.

    Attributes:
        source: What to call the data.
        given: The stages whose results the user brings.
        has_own_start: Whether θ₀ is the user's, and so perhaps no secret.
        shadows: Those of the model `before` and `after` the defense, if it gets any.
    """

    settings: Settings
    source: str
    roles: Roles
    arm: Arm
    given: list[tuple[Stage, Variables]]
    has_own_start: bool
    options: Options
    shadows: Plan | None
    notices: list[Notice]


def plan_protection(
    config: ConfigDict,
    flags: Collection[str] = (),
    *,
    arm: str | None = None,
    data: Source | None = None,
    held_out: Source | float | None = None,
    checkpoint: object = None,
    initial: object = None,
    without_members: bool = False,
    shadows: bool = True,
) -> Protection:
    """Takes the arguments of `entangle.protect`. `flags` names the fields that flags have set."""
    settings = Settings(config)
    scenarios.require_releasable(settings)
    is_trained = checkpoint is not None
    has_own_start = initial is not None and str(initial) != "fresh"
    if without_members:
        if not is_trained or held_out is not None:
            raise UsageError(
                "Without members, pass a checkpoint, and the non-members as the data, not as "
                "held-out records."
            )
        settings.values[FinetuneFields.data.path] = "reference"
        if settings.score.name == "privacy":
            settings.values[ScoreFields.name.path] = "movement"
    # A user's own module may have safetensors too.
    tuned = None if settings.model.module else hub.fine_tune_at(checkpoint)
    notices = hub.configure(settings, tuned, flags) if tuned else []
    # A checkpoint has an input for every category, and was trained on their exact scales.
    statistics = Unpooled(settings.data.min_people) if is_trained else None
    further = None if isinstance(held_out, int | float) else held_out
    task = loading.load_task(settings, data, statistics=statistics, beside=further)
    loading.require_people(task)
    source = loading.name_of(settings, data)
    if tuned:
        task, assumed = hub.with_its_classes(task, tuned)
        notices += assumed
    shared_model = architecture.build(settings.model, task)
    # To whoever has θ₀, a spectral rewind can show more than the undefended model does.
    directions = None if has_own_start else suitable_directions(shared_model, task)
    wanted = _wanted(settings, arm, flags, directions)
    trained = None
    if is_trained:
        model = own_architecture(wanted, task) or shared_model
        trained = reader.load(checkpoint, model, "The checkpoint", notices=notices)
        notices += records.said_of(source, hub.blind_spots(task))
        if tuned:
            notices += hub.doubts(tuned, model, task)
        task, units = task.as_seen_by(model.network, trained)
        notices += units

    def lay_out(read: Preprocessed, model: Architecture) -> tuple[Planner, Roles, list[Notice]]:
        if without_members:
            roles = records.without_members(settings, read.task)
            doubts: list[Notice] = []
        else:
            roles, doubts = records.with_members(
                settings, read.task, held_out, is_trained, privately=bool(read.noisy)
            )
            warnings = (each for each in read.task.dataset.notices if each.is_warning)
            doubts = [*records.said_of(source, warnings), *doubts]
        counts = read.counts(roles)
        planner = Planner(settings, scenarios.METHODS, read.task, model, roles.data, counts)
        return planner, roles, doubts

    planner, roles, doubts = lay_out(Preprocessed(task), shared_model)
    planned = planner.arm(wanted)
    if is_trained:
        _require_no_history(planned)
    if is_trained and (task.dataset.encoding or task.answers.target_scaling):
        training.require_common(task, settings.data.min_people)
        text = "The folder has the data's exact medians and scales, as the checkpoint needs."
        doubts.append(warning("exact_statistics", text))
    else:  # Only a planned arm can say whether it has an ε, which its preprocessing must keep.
        read = training.for_publishing(settings, data, task, planned, has_own_start=has_own_start)
        if task.dataset.encoding:
            shared_model = architecture.build(settings.model, read.task)
        publishing, roles, doubts = lay_out(read, shared_model)
        planned = publishing.arm(wanted)
    notices += doubts
    _require_usable(planned, roles)
    of_shadows = _plan_shadows(settings, wanted, planned, roles) if shadows else None
    options = Options.of(settings, () if of_shadows else flags)
    notices += _refuse_unused(settings, planner, wanted, planned, flags)
    given = _given(planned, trained, initial, notices)
    return Protection(
        settings, source, roles, planned, given, has_own_start, options, of_shadows, notices
    )


def protect(protection: Protection, output: Path, keep: Path | None = None) -> Protected:
    """Writes the folder, and any folder to `keep`, whole or not at all. Returns the summary."""
    arm = protection.arm
    with contextlib.ExitStack() as stack:
        if keep:
            _require_apart(output, keep)
        draft = stack.enter_context(training.new_folder(output))
        kept = keep and stack.enter_context(training.new_folder(keep, "--keep", private=True))
        say(loading.describe(arm.base_model.task, protection.source))
        for notice in protection.notices:
            if records.SOURCE in notice.fields:
                say(notice.text)
        if protection.shadows:
            say(shadowing.cost(protection.shadows))
        store = training.train(arm, draft, protection.given, with_base=True)
        summary = _summary(protection, store)
        training.seal(draft, FILE, summary, arm.base_model.task)
        if kept:
            _keep(kept, protection, store, summary)
    return summary


def _wanted(
    settings: Settings, name: str | None, flags: Collection[str], directions: int | None
) -> ArmSettings:
    """Finds the arm to apply. Where nothing says how to rewind an MLP, the spectral rewind does."""
    if name is None:
        name = next((each.name for each in arms_of(settings) if each.is_candidate), "cwrf")
        of_scores = (path for path in FIELDS if path.startswith(_OF_SCORED_REWINDS))
        is_set = any(p in flags or settings.values[p] != FIELDS[p].default for p in of_scores)
        if directions and not is_set and settings.arms.get(name) == {"procedure": "rewind"}:
            name = _SPECTRAL
    if name == _SPECTRAL and name not in settings.arms:
        # The folder's config must have it, for a later audit's shadows.
        settings.arms = settings.arms | {name: {"procedure": "spectral"}}
        if settings.values[RewindFields.directions.path] is None:
            settings.values[RewindFields.directions.path] = directions
    return choose("arm", name, {each.name: each for each in arms_of(settings)})


def _require_no_history(arm: Arm) -> None:
    """Refuses the settings that need more of a model's past than a checkpoint holds."""
    name = arm.settings.name
    if arm.base_model.start:
        raise UsageError(
            f"The arm {name} has start_from, but a checkpoint is itself the model to start from. "
            "Remove start_from, or leave out --checkpoint to train both arms here."
        )
    if "origin" in arm.model.needs:
        raise UsageError(
            f"The arm {name} has to_epoch, but a checkpoint does not hold its earlier epochs. "
            "Remove to_epoch and pass that epoch's checkpoint as --initial, or leave out "
            "--checkpoint to train the model here."
        )


def _require_usable(arm: Arm, roles: Roles) -> None:
    name = arm.settings.name
    if arm.recipe is None:
        raise UsageError(
            f"The arm {name} is an outside estimator or a model for tables, and protect trains "
            "only networks. Audit it in a study, and then ship it."
        )
    scored = training.sets_scored(arm)
    if not roles.members.size and ("members" in scored or not arm.recipe.on_reference):
        raise UsageError(
            f"The arm {name} needs the training data. Without it, choose a rewinding arm with the "
            "score movement, synflow or magnitude."
        )
    if ("reference" in scored or arm.trains_on_reference) and not roles.reference.size:
        raise UsageError(
            f"The arm {name} needs records that the model never trained on. Pass some as "
            "--held_out=SOURCE, or rewind by --config.score.name=learnability."
        )


def _plan_shadows(settings: Settings, wanted: ArmSettings, arm: Arm, roles: Roles) -> Plan | None:
    audited = roles.members.followed_by(roles.test)
    if audited.shortage() or not shadowing.are_wanted(settings):
        return None
    everything = audited.followed_by(roles.reference)
    task = everything.as_task(arm.base_model.task)
    model = arm.base_model.architecture
    return shadowing.plan_shadows(settings, task, audited.is_member, model, wanted, with_base=True)


def _refuse_unused(
    settings: Settings, planner: Planner, wanted: ArmSettings, arm: Arm, flags: Collection[str]
) -> list[Notice]:
    """A flag is meant for this very arm, and a study's config may hold more."""
    for path in filter(settings.is_unused, flags):
        if path.startswith(("score.", "rewind.", "finetune.")):
            raise UsageError(
                f"{path} is set, but the arm {wanted.name} does not use it. Leave it out, or "
                "choose another --arm."
            )
    passed_over = *one_model.OF_A_STUDY, AuditFields.utility.path
    if wanted.is_candidate and arm.ranking:
        return settings.refuse_unused(passed_over, flags)
    settings.refuse_unused(EVERY_FIELD, flags)
    for other in arms_of(settings):  # The shared settings may be there for these.
        with contextlib.suppress(NotApplicableError):
            planner.arm(other)
    return settings.refuse_unused((*passed_over, "score.", "rewind."))


def _starts_pretrained(model: Architecture) -> bool:
    """Whether all of θ₀ is public, with no adapter or head to draw."""
    return trees.size(model.pretrained) == trees.size(model.shapes)


def _given(
    arm: Arm, trained: Variables | None, initial: object, notices: list[Notice]
) -> list[tuple[Stage, Variables]]:
    base_model = arm.base_model
    model = base_model.architecture
    given = [] if trained is None else [(base_model.trained, trained)]
    if initial is None:
        if given and not model.source:
            raise UsageError(reader.MISSING_INITIAL)
        if given and not _starts_pretrained(model):
            notices.append(hub.unknown_start(model))
        return given
    key = randomness.key_of(randomness.secret_seed())
    encoder = base_model.task.encoder
    fresh = model.network.init(key, sample_inputs(encoder.shape, encoder.dtype))
    inputs = base_model.workload.data.pool[0]
    start = reader.initial(initial, model, inputs, fresh, notices=notices)
    if str(initial) == "fresh":
        text = "The initial weights are a fresh draw, not those that training began with."
        notices.append(note("fresh_start", text))
    elif trained:
        notices += reader.doubts(start, trained)
    return [*given, (base_model.initial, jax.device_get(start))]


def _keep(folder: Path, protection: Protection, store: MemoryStore, summary: Protected) -> None:
    """Writes all that would help an attacker."""
    (folder / KEPT).write_text(files.to_json(as_json(summary)), encoding="utf-8")
    base_model = protection.arm.base_model
    model = base_model.architecture
    made_here = {}
    if not any(stage is base_model.trained for stage, _ in protection.given):
        made_here["base"] = base_model.trained
    if made_here and not _starts_pretrained(model):
        made_here["initial"] = base_model.initial
    if "origin" in protection.arm.model.needs:
        made_here["rewound_to"] = protection.arm.model.needs["origin"]
    for name, stage in made_here.items():
        checkpoints.save(folder / name, model.network.to_module(store.one(stage)["variables"]))
    mask = store.one(protection.arm.model).get("mask")
    if mask:
        checkpoints.save(folder / "mask", mask)


def _summary(protection: Protection, store: MemoryStore) -> Protected:
    arm = protection.arm
    roles = protection.roles
    task = arm.base_model.task
    model = arm.base_model.architecture
    # The reference set is out, since the arm used it.
    audited = roles.members.followed_by(roles.test)
    stages = {"before": arm.base_model.trained, "after": arm.model}
    versions = {when: store.one(stage)["variables"] for when, stage in stages.items()}
    responses = {
        when: one_model.read_model(task, model.network, variables, audited.examples)
        for when, variables in versions.items()
    }
    before, after = (
        one_model.utility_of(task, audited, own, protection.options) for own in responses.values()
    )
    leakage, doubts = _leakage(protection, store, audited, versions, responses)
    sizes = {"test": roles.test.size, "train": roles.members.size}
    config = protection.settings.resolved()
    config["data"]["source"] = protection.source
    # The cautions are published, so what can quote a record is retold without its words.
    notices = [*doubts, *protection.notices]
    said = [each.text for each in notices if records.SOURCE not in each.fields]
    said += cautions.meanings([each for each in notices if records.SOURCE in each.fields])
    return Protected(
        format=FORMAT,
        arm=arm.settings.name,
        settings=arm.settings.used,
        privacy=training.stated_guarantee(arm),
        records={"reference": roles.reference.size} | {k: n for k, n in sizes.items() if n},
        weights=model.weights,
        masked=int(sum(map(np.sum, jax.tree.leaves(store.one(arm.model).get("mask"))))),
        before={name: estimate.interval() for name, estimate in before.items()},
        after={name: estimate.interval() for name, estimate in after.items()},
        change={name: (after[name] - before[name]).interval() for name in before},
        cautions=[*said, *training.cautions_about(arm)],
        classes=task.class_names,
        encoding=list(task.dataset.encoding),
        config=config,
        versions=workdir.versions(),
        target=task.answers.target_scaling,
        leakage=leakage,
        inputs_fingerprint=task.fingerprint if roles.held_out else None,
        held_out_rows=roles.held_out,
    )


def _leakage(
    protection: Protection,
    store: MemoryStore,
    audited: AuditedRecords,
    versions: dict[str, Variables],
    responses: dict[str, Responses],
) -> tuple[LeakageChange | None, list[Notice]]:
    """Audits the model `before` and `after` the defense."""
    if not protection.roles.members.size:
        text = "Leakage was not measured, since that takes the training data."
        return None, [warning("not_audited", text)]
    shortage = audited.shortage()
    if shortage:
        text = f"Leakage was not measured. {shortage} Hold out more records."
        return None, [warning("not_audited", text)]
    base_model = protection.arm.base_model
    start = store.one(base_model.initial)["variables"] if protection.has_own_start else None
    beside: dict[str, Shadows] = {}
    if protection.shadows:
        audited = audited.take(protection.shadows.splits.pool)
        with tempfile.TemporaryDirectory(prefix="entangle-") as scratch:
            trained = shadowing.train(protection.shadows, Path(scratch))
            responses = {}
            for (when, variables), models in zip(versions.items(), trained, strict=True):
                stage = {"variables": variables}
                responses[when], beside[when] = models.beside(stage, initial=start)
    targets = {}
    for when, role in {"before": Role.BASELINE, "after": Role.CANDIDATE}.items():
        shadows = beside.get(when)
        signals = one_model.read_weights(
            base_model.workload, start, versions[when], audited.examples, shadows
        )
        answers = one_model.read_attributes(
            base_model.task, base_model.architecture.network, versions[when], audited, shadows
        )
        targets[when] = one_model.Target(
            ArmResult(role), responses[when], signals, shadows, answers
        )
    evidence = one_model.evidence_of(
        base_model.task,
        audited,
        targets,
        protection.options,
        source=protection.source,
        pretrained=hub.reading_base(base_model.task, base_model.architecture, audited.examples),
    )
    findings = measure(evidence)
    before, after = findings.results.arms.values()
    by_column = {
        column: {value: (rates, after.by_column[column][value]) for value, rates in own.items()}
        for column, own in before.by_column.items()
    }
    description = cast(OneModel, evidence.audit.one_model)
    change = findings.results.comparisons["after"]["before"].leakage
    doubts = training.doubts_in(findings)
    codes = [notice.code for notice in (*doubts, *protection.notices) if notice.is_warning]
    leakage = LeakageChange(
        description,
        before.worst,
        after.worst,
        change,
        by_column,
        codes,
        attributes={key: (own, after.attributes[key]) for key, own in before.attributes.items()},
        extraction={key: (own, after.extraction[key]) for key, own in before.extraction.items()},
    )
    return leakage, doubts


def _require_apart(output: Path, keep: Path) -> None:
    first = output.resolve()
    second = keep.resolve()
    if first.is_relative_to(second) or second.is_relative_to(first):
        raise UsageError(
            "--output is for publishing and --keep must stay private, so neither can be in the "
            "other. Name two separate folders."
        )
