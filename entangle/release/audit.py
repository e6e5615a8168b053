"""Audits one model: a fitted estimator, a folder that Entangle wrote, or any checkpoint."""

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, cast

from ml_collections import ConfigDict

from entangle.audit.attributes import Answers
from entangle.engine import devices
from entangle.engine.estimators import SupportsFit
from entangle.engine.stages import Data, Workload
from entangle.errors import UsageError
from entangle.measure import one_model
from entangle.measure.evidence import OUTSIDE_ARM, Evidence
from entangle.measure.one_model import AuditedRecords, Options, Shadows, Target
from entangle.messages import Notice, note, notes_among
from entangle.plan import architecture, loading
from entangle.plan.estimators import FitEstimator
from entangle.plan.plan import Plan
from entangle.progress import say
from entangle.release import records
from entangle.release.sources import GivenModel, Sources, locate
from entangle.results import ArmResult, Results, Role
from entangle.settings.arms import ArmSettings, arm_named
from entangle.settings.config import EVERY_FIELD, Settings, default_config
from entangle.store import ownership, workdir
from entangle.study import publishing
from entangle.study import shadows as shadowing
from entangle.tasks.regression import is_regressor
from entangle.tasks.utility import Responses
from entangle.types import Json, PathLike, Source
from entangle.weights import hub

#: A model's config may be that of a whole study, and say where records were that are now given.
_PASSED_OVER = *one_model.OF_A_STUDY, "data.", "train.", "score.", "rewind.", "finetune."


class Audit(NamedTuple):
    """A checked plan.

    Attributes:
        gather: Gets the evidence, given a folder in which to keep any shadows that it trains.
        given: What it is of, for `config.json`.
        shadows: Those that it trains, if any.
    """

    gather: Callable[[Path], Evidence]
    given: Json
    shadows: Plan | None

    def run(self, folder: Path) -> Results:
        """Attacks the model, and publishes the results in a workdir."""
        gather = functools.partial(self.gather, folder / ownership.SHADOWS)
        return publishing.audit(folder, gather, self.given, devices.describe())


def plan_audit(
    model: object,
    config: ConfigDict | None,
    flags: Mapping[str, object],
    *,
    members: Source | None = None,
    non_members: Source | None = None,
    shadows: PathLike | bool | None = None,
    arm: str | None = None,
    data: Source | None = None,
    initial: object = None,
) -> Audit:
    """Takes the arguments of `entangle.audit_model`. `flags` has the fields that flags have set."""
    study = None if isinstance(shadows, bool | None) else shadows
    if hasattr(model, "fit"):
        if study or arm or data is not None or initial is not None:
            raise UsageError(
                "An estimator is its own recipe, so it takes no study, arm, data or initial "
                "weights. Pass only its members and non_members."
            )
        if is_regressor(model):
            flags = {**flags, "data.task": "regression"}
        settings = Settings(workdir.amended(config or default_config(), None, flags))
        estimator = cast(SupportsFit, model)
        return _of_estimator(estimator, settings, members, non_members, shadows is not False)
    sources = locate(model, config, flags, study, arm, data)
    settings = sources.settings
    folder = sources.folder
    task = sources.read_members(members, non_members)
    if folder:
        loaded = sources.read_folder(folder, task, "model.module" in flags or bool(config))
    else:
        loaded = sources.read_checkpoint(model, task)
    task = loaded.task
    start = sources.read_start(initial, loaded)
    audited, in_study = sources.read_sides(task, members, non_members)
    plan = None
    if shadows is not False and not study and _has_recipe(sources, config, flags):
        plan = _plan_shadows(sources, loaded, audited)
    if plan and folder:
        network = next(iter(plan.arms.values())).base_model.architecture.network
        loaded = loaded._replace(network=network, variables=folder.variables_for(network))
    options = Options.of(settings, () if plan or study else flags)
    utility = task.judged_by(settings.audit.utility)[0].name
    source = loading.name_of(settings, members)
    if folder or study:
        settings.refuse_unused(EVERY_FIELD, flags)
    else:
        sources.notices.extend(settings.refuse_unused(_PASSED_OVER, flags))
    path = str(model) if isinstance(model, str | os.PathLike) else None

    def gather(store: Path) -> Evidence:
        say("\n".join([loading.describe(task, source), *notes_among(sources.notices)]))
        beside: Shadows | None
        if plan:
            say(shadowing.cost(plan))
            [trained] = shadowing.train(plan, store)
            attacked = audited.take(plan.splits.pool)
            responses, beside = trained.beside({"variables": loaded.variables}, initial=start)
        else:
            attacked, responses, beside = sources.query(loaded, start, audited, in_study)
        examples = attacked.examples
        base = loaded.architecture if sources.knows_base else None
        roles = Data(examples, examples, examples, base.pretrained if base else None)
        workload = Workload(loaded.network, loaded.variables, roles)
        signals = one_model.read_weights(workload, start, loaded.variables, examples, beside)
        answers = one_model.read_attributes(
            task, loaded.network, loaded.variables, attacked, beside
        )
        described = ArmResult(Role.CONTROL, privacy=folder.guarantee if folder else None)
        return one_model.evidence_of(
            task,
            attacked,
            {OUTSIDE_ARM: Target(described, responses, signals, beside, answers)},
            options,
            source=source,
            utility=utility,
            notices=[*task.dataset.notices, *sources.notices, *_sampled(audited, plan)],
            pretrained=hub.reading_base(task, base, examples) if base else None,
            name=path and Path(path).absolute().name,
            skips_output_defense=bool(folder and folder.serving.output_defense),
        )

    given = {
        "model": path or "variables",
        "members": source,
        "non_members": None if non_members is None else loading.name_of(settings, non_members),
        "shadows": study and str(study),
    }
    return Audit(gather, given, plan)


def _has_recipe(sources: Sources, config: ConfigDict | None, flags: Mapping[str, object]) -> bool:
    """Whether the user has said how the model was trained."""
    if sources.tuned:  # Its files give the architecture, and the defaults suit no fine-tune.
        is_described = config or any(path.startswith("train.") for path in flags)
        return sources.knows_base and bool(is_described)
    return bool(sources.folder or config or flags.keys() - {"model.module"})


def _plan_shadows(sources: Sources, model: GivenModel, audited: AuditedRecords) -> Plan | None:
    settings = sources.settings
    if audited.shortage() or not shadowing.are_wanted(settings):
        return None
    task = audited.as_task(model.task)
    if not sources.folder:
        arm = ArmSettings(settings, "shadows", {"procedure": "base"})
        network = cast(architecture.Architecture, model.architecture)
        return shadowing.plan_shadows(settings, task, audited.is_member, network, arm)
    try:
        name = sources.folder.summary["arm"]
        arm = arm_named(settings, name)
        network = model.architecture or architecture.build(settings.model, task)
        return shadowing.plan_shadows(settings, task, audited.is_member, network, arm)
    except UsageError as error:  # Such as code of its owner's, which a folder only names.
        text = f"The folder's recipe cannot be followed here, so it got no shadows. {error}"
        sources.notices.append(note("no_recipe", text))
        return None


def _of_estimator(
    fitted: SupportsFit,
    settings: Settings,
    members: Source | None,
    non_members: Source | None,
    with_shadows: bool,
) -> Audit:
    if members is None or non_members is None:
        raise UsageError(
            "Pass the records that the estimator was fitted on as members, and like ones that it "
            "never saw as non_members."
        )
    source = loading.name_of(settings, members)
    task, is_member = loading.load_both(settings, members, non_members)
    audited = AuditedRecords.of(task, is_member=True)._replace(is_member=is_member)
    shortage = audited.shortage()
    if shortage:
        raise UsageError(f"{shortage} Add records.")
    others = audited.take(~is_member)._replace(people=None)
    notices = [*task.dataset.notices, *records.overlap(audited.take(is_member), others)]
    arm = ArmSettings(settings, OUTSIDE_ARM, {"procedure": fitted})
    # The plan also says how the estimator is queried, so it is made even if nothing trains.
    network = architecture.build(settings.model, task)
    plan = shadowing.plan_shadows(settings, task, is_member, network, arm)
    with_shadows = with_shadows and shadowing.are_wanted(settings)
    options = Options.of(settings)
    utility = task.judged_by(settings.audit.utility)[0].name
    notices += settings.refuse_unused(_PASSED_OVER)

    def gather(store: Path) -> Evidence:
        say(loading.describe(task, source))
        fitting = cast(FitEstimator, plan.arms[OUTSIDE_ARM].model.procedure)
        read = fitting.read_one(fitted, task.dataset.labels[is_member], plan.readings.data)
        beside = None
        answers = [Answers(each, read[each.signal][None]) for each in plan.readings.sensitive]
        if with_shadows:
            say(shadowing.cost(plan))
            [trained] = shadowing.train(plan, store)
            _, beside = trained.beside(read)
            answers = list(beside.attributes)
        target = Target(ArmResult(Role.CONTROL), Responses.among(read, "pool"), {}, beside, answers)
        return one_model.evidence_of(
            task,
            audited.take(plan.splits.pool),
            {OUTSIDE_ARM: target},
            options,
            source=source,
            utility=utility,
            notices=[*notices, *_sampled(audited, plan)],
            name=type(fitted).__name__,
        )

    non_member_source = loading.name_of(settings, non_members)
    given = {"model": type(fitted).__name__, "members": source, "non_members": non_member_source}
    return Audit(gather, given, plan if with_shadows else None)


def _sampled(audited: AuditedRecords, plan: Plan | None) -> list[Notice]:
    left_out = audited.size - len(plan.splits.pool) if plan else 0
    if not left_out:
        return []
    text = (
        f"Left out {left_out:,} of the non-members at random, so that shadows of the model's own "
        "size train on each record often enough."
    )
    return [note("sampled", text, count=left_out)]
