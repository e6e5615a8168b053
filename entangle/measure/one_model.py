"""The evidence of one given model, from records that it trained on and records that it did not."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, Self, cast

import jax
import numpy as np

from entangle import procedures
from entangle.attacks import suite
from entangle.attacks.design import OneTarget
from entangle.attacks.signals import KKT, SPAN, Signals
from entangle.attacks.threshold import Threshold
from entangle.audit import shadowless, weights
from entangle.audit.attributes import Answers, QueryAttributes, sensitive_columns
from entangle.audit.leakage import Auditor
from entangle.audit.splits import numbered
from entangle.data.dataset import subgroup_names
from entangle.engine.stages import Data, Workload
from entangle.errors import UsageError
from entangle.measure import doubts
from entangle.measure.evidence import ArmEvidence, Evidence, Records, Viewpoint, summarize
from entangle.messages import Notice
from entangle.models.network import Network
from entangle.numerics import trees
from entangle.results import AUC, CLASS_COLUMN, RECORDS, ArmResult, AuditSummary, OneModel
from entangle.settings.config import Settings
from entangle.settings.fields import AuditFields
from entangle.stats.intervals import Estimate, Interval, Resamples
from entangle.tasks import Task
from entangle.tasks.utility import Responses, Sample
from entangle.types import Array, Examples, Variables

#: Each side needs this many records, or people.
FEWEST = 20
#: These attacks have a form without shadows too.
_ALSO_SHADOWLESS = f"white_{KKT[0]}", f"white_{SPAN}"
#: The fields that only size a study, which a command on one model passes over in a study's config.
OF_A_STUDY = (
    *("run.", "frontier.", "data.pool", "data.reference", "data.test", "data.validation"),
    *("data.sample", "data.stratify", "audit.models", "audit.canaries", "audit.candidates"),
    *("audit.shadows", "audit.white_box", "audit.label_only", "audit.clean_utility"),
    *("audit.entanglement", "audit.claims"),
)
#: `[records]` signals that are read off a model's weights, by name.
WeightSignals = dict[str, np.ndarray]


class AuditedRecords(NamedTuple):
    """Some records, and whether the model trained on each.

    Attributes:
        people: Whose record each is, if that is known.
        columns: By column, the cells from which `subgroup_names` makes subgroups.
        rows: Where each is in its source.
        sensitive: As `Dataset.sensitive_cells`.
    """

    examples: Examples
    is_member: np.ndarray
    people: np.ndarray | None
    columns: dict[str, np.ndarray]
    rows: np.ndarray
    sensitive: dict[str, np.ndarray]

    @classmethod
    def of(cls, task: Task, *, is_member: bool) -> Self:
        """Returns all of a task's records, on one side."""
        dataset = task.dataset
        sides = np.full(len(dataset.labels), is_member)
        examples = dataset.inputs, dataset.labels
        columns = task.subgroups | dataset.subgroup_cells
        return cls(examples, sides, dataset.people, columns, dataset.rows, dataset.sensitive_cells)

    @property
    def size(self) -> int:
        """How many records there are."""
        return len(self.rows)

    def take(self, index: np.ndarray) -> Self:
        """Returns the records that some indices or booleans pick."""
        return trees.take(self, index)

    def as_task(self, task: Task) -> Task:
        """Returns a task with these records in place of its own."""
        return task.holding(self.examples, self.people, self.sensitive)

    def held_out(self, index: np.ndarray) -> Self:
        """Like `take`, but they become non-members."""
        taken = self.take(index)
        return taken._replace(is_member=np.zeros(taken.size, bool))

    def followed_by(self, others: Self) -> Self:
        """Joins two sets. People and columns count only if both have them."""
        sides = [self, others]
        if self.people is None or others.people is None:
            sides = [side._replace(people=None) for side in sides]
        shared = self.columns.keys() & others.columns.keys()
        sides = [side._replace(columns={n: side.columns[n] for n in shared}) for side in sides]
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *sides)

    def shortage(self) -> str | None:
        """Says why they are too few to audit, if they are."""
        units = np.arange(self.size) if self.people is None else self.people
        sizes = [len(np.unique(units[side])) for side in (self.is_member, ~self.is_member)]
        if min(sizes) >= FEWEST:
            return None
        return (
            f"An audit needs at least {FEWEST} {'records' if self.people is None else 'people'} "
            f"on each side, and there are {sizes[0]:,} members and {sizes[1]:,} non-members."
        )


class Shadows(NamedTuple):
    """Models of the same recipe as the target.

    Attributes:
        is_member: `[shadows, records]`, on the audited records.
        signals: Those of the target, and then of each shadow.
        attacks: Those that were planned with them.
        is_for_it: Whether they were trained for this audit, by a recipe that may not be its own.
        attributes: What the target and each shadow gave for the values of the sensitive columns.
    """

    is_member: np.ndarray
    signals: Signals
    attacks: suite.Attacks
    is_for_it: bool = False
    attributes: Sequence[Answers] = ()


class Target(NamedTuple):
    """One model, what it gave on the audited records, and any shadows of it."""

    arm: ArmResult
    responses: Responses
    of_weights: WeightSignals
    shadows: Shadows | None = None
    attributes: Sequence[Answers] = ()


class Options(NamedTuple):
    """The settings that shape an audit of one model.

    Attributes:
        attacks: Those that were asked for. By default, all that can run.
    """

    seed: int
    resamples: int
    attacks: Sequence[object] | None

    @classmethod
    def of(cls, settings: Settings, flags: Collection[str] = ()) -> Self:
        """Reads them. `flags` is given if there are no shadows, which no flag may then call for."""
        asked = settings.audit.attacks
        for name, attack in suite.named(without_quantiles(asked)).items():
            is_lacking = attack.needs.shadows and name not in _ALSO_SHADOWLESS
            if is_lacking and AuditFields.attacks.path in flags:
                raise UsageError(
                    f"audit.attacks names {name}, which needs shadow models, and this audit has "
                    "none. Leave it out, or give the config that the model was trained by."
                )
        return cls(settings.seed, settings.audit.resamples, asked)


def without_quantiles(asked: Sequence[object] | None) -> tuple[object, ...] | None:
    """Leaves the attacks that only one given model faces out of `audit.attacks`."""
    return tuple(attack for attack in asked or () if attack not in [*shadowless.LEVELS]) or None


def read_model(task: Task, network: Network, variables: Variables, records: Examples) -> Responses:
    """Returns what one model gives on each of some records."""
    return jax.device_get(_compiled(task, network)(network.frozen, variables, records))


@functools.lru_cache(maxsize=1)  # A model shares it with its shadows, or with its defended self.
def _compiled(task: Task, network: Network) -> Callable[..., Responses]:
    return jax.jit(lambda frozen, *rest: task.read_model(network.holding(frozen), *rest))


def read_weights(
    workload: Workload,
    initial: Variables | None,
    trained: Variables,
    records: Examples,
    shadows: Shadows | None = None,
) -> WeightSignals:
    """Returns the signals of a model's weights that any shadows do not bring.

    `initial` is θ₀ if that is no secret. Without it, only weights that no seed affects are known.
    """
    layers = weights.dense_layers(workload)
    brought = shadows.signals.extras if shadows else {}
    regression = None if KKT[0] in brought else weights.QueryKKT.on(layers, len(records[1]))
    layer = None if SPAN in brought else weights.target(layers)

    @jax.jit
    def read(
        frozen: Variables, data: Data, initial: Variables | None, trained: Variables
    ) -> dict[str, Array]:
        network = workload.network.holding(frozen)
        signals = {}
        if regression:
            signals[KKT[0]] = regression.read(network, trained, data.pool)[KKT[0]]
        if layer and layer.is_public and not initial:
            initial = procedures.Initialize()(jax.random.key(0), network, data)["variables"]
        if layer and initial:
            span = weights.QuerySpan(layer.path)
            signals[SPAN] = span.read(network, initial, trained, data.pool[0])
        return signals

    data = Data(records, records, records, workload.data.pretrained)
    return jax.device_get(read(workload.network.frozen, data, initial, trained))


def read_attributes(
    task: Task,
    network: Network,
    variables: Variables,
    records: AuditedRecords,
    shadows: Shadows | None,
) -> Sequence[Answers]:
    """Queries a model with each value of the sensitive columns, unless its shadows bring that."""
    if (shadows and shadows.attributes) or not records.sensitive:
        return shadows.attributes if shadows else ()
    columns = sensitive_columns(records.as_task(task).dataset)
    query = QueryAttributes.of(task.query, columns)
    read = jax.jit(lambda frozen, *rest: query.read(network.holding(frozen), *rest))
    signals = jax.device_get(read(network.frozen, variables, records.examples))
    return [Answers(column, signals[column.signal][None]) for column in columns]


def utility_of(
    task: Task, records: AuditedRecords, responses: Responses, options: Options
) -> dict[str, Estimate]:
    """Measures one model on its non-members and its members. Those of two models are paired."""
    drawn = Resamples.draw(
        options.seed, np.zeros(1), records.size, options.resamples, records.people
    )
    sides = {"test": ~records.is_member, "train": records.is_member}
    samples = {
        name: Sample(responses.repeated(1), records.examples[1], side[None], drawn.mean)
        for name, side in sides.items()
        if side.any()
    }
    return task.utility(samples)


def evidence_of(
    task: Task,
    records: AuditedRecords,
    targets: Mapping[str, Target],
    options: Options,
    *,
    source: str,
    utility: str | None = None,
    notices: Iterable[Notice] = (),
    pretrained: Callable[[], Responses] | None = None,
    name: str | None = None,
    skips_output_defense: bool = False,
) -> Evidence:
    """Prepares the attacks on a model, or on several versions of it, which are then paired.

    `utility` is as `audit.utility`, and `pretrained` reads the records off the pretrained model,
    if there is one. The last two arguments are as in `OneModel`.
    """
    shortage = records.shortage()
    if shortage:
        raise UsageError(f"{shortage} Add records.")
    labels = records.examples[1]
    people = None if records.people is None else numbered(records.people)
    shadows = next(iter(targets.values())).shadows  # All versions' have the same members.
    is_member = np.vstack([records.is_member, *(shadows.is_member if shadows else ())])
    design = OneTarget(is_member, None, people)
    everyone = {RECORDS: np.ones(records.size, bool)}
    columns = {name: subgroup_names(cells) for name, cells in records.columns.items()}
    auditor = Auditor(design, everyone, options.seed, options.resamples, columns)
    fitting = shadowless.CrossFitting.of(*task.features(records.examples), is_member[0], people)
    pretrained = pretrained and functools.cache(pretrained)
    observed: dict[str, ArmEvidence] = {}
    unlike: list[Notice] = []
    for arm, target in targets.items():
        further = task.further_signals(target.responses, labels, pretrained)
        signals, offered = _signals(target, further, fitting, len(is_member))
        attacks, skipped = _attacks(options.attacks, offered, target.shadows, design)
        if target.shadows and target.shadows.is_for_it:
            unlike = unlike or doubts.unlike_shadows(signals, design)
        observed[arm] = ArmEvidence(
            attacker=Viewpoint(auditor, signals, attacks),
            utility=utility_of(task, records, target.responses, options),
            learned=task.learned(target.responses.repeated(len(is_member)), labels, auditor),
            is_stated=not observed,  # One version is enough to show that the sides are swapped.
            attributes=target.attributes,
        )
    model = OneModel(
        members=int(records.is_member.sum()),
        non_members=int((~records.is_member).sum()),
        shadows=len(design.shadows(design.targets)),
        blind=_blind_auc(auditor, fitting),
        offline=bool(shadows and not shadows.is_member.any()),
        skips_output_defense=skips_output_defense,
        name=name,
    )
    notices = [
        *doubts.unlike_sides(model.blind),
        *doubts.people_on_both_sides(design),
        *unlike,
        *notices,
    ]
    constant = task.constant_responses(labels[records.is_member], labels)
    of_constant = utility_of(task, records, constant, options) if constant else {}
    # The two sides can come from two files, and so share row numbers.
    sides = np.where(records.is_member, "member", "non-member")
    classes = records.columns.get(CLASS_COLUMN, np.full(records.size, ""))
    return Evidence(
        data=dataclasses.replace(summarize(task, source, auditor, notices), kind=task.kind),
        audit=AuditSummary(
            models=1 + model.shadows,
            targets=1,
            paired=False,
            attacks=list(attacks),
            skipped=skipped,
            resamples=options.resamples,
            one_model=model,
            sensitive={each.column.name: each.column.guessing for each in target.attributes},
        ),
        records=Records.ordinary(records.rows, sides, classes, records.people),
        auditor=auditor,
        arms={arm: target.arm for arm, target in targets.items()},
        observe=observed.__getitem__,
        judged=[measure.on("test") for measure in task.judged_by(utility)],
        constant={key: value for key, value in of_constant.items() if key.startswith("test_")},
    )


def _signals(
    target: Target,
    further: dict[str, np.ndarray],
    fitting: shadowless.CrossFitting,
    models: int,
) -> tuple[Signals, suite.Attacks]:
    """Returns all of a target's signals, and the attacks on them that need no shadows."""
    alone = Signals(target.responses.signal[None], np.zeros(len(fitting.folds), int))
    signals = target.shadows.signals if target.shadows else alone
    own = signals.records[0].mean(-1, np.float64)
    flat = {name: fitting.above_quantile(own, level) for name, level in shadowless.LEVELS.items()}
    attacks = suite.named(["loss"]) | {name: Threshold(name) for name in flat}
    attacks |= suite.applicable(suite.without_shadows(), further)
    for name, values in target.of_weights.items():
        flat[name] = fitting.above_quantile(values, 0.5) if name == SPAN else values
        attacks[f"white_{name}"] = Threshold(name)
    further = further | {name: values[:, None] for name, values in flat.items()}
    # Only the first row is read, but the auditor's tables have one for each shadow too.
    extras = {name: np.broadcast_to(v, (models, *v.shape)) for name, v in further.items()}
    return dataclasses.replace(signals, extras=extras | signals.extras), attacks


def _attacks(
    asked: Sequence[object] | None,
    shadowless_attacks: suite.Attacks,
    shadows: Shadows | None,
    design: OneTarget,
) -> tuple[suite.Attacks, dict[str, str]]:
    """Returns the attacks to run, and why others that were wanted cannot."""
    if shadows:  # Their plan has chosen the attacks.
        usable, skipped = suite.feasible(shadows.attacks, design, shadows.signals.extras)
        return {**shadowless_attacks, **usable}, skipped
    asked = asked or [suite.DEFAULT]
    offered = {name: shadowless_attacks[name] for name in shadowless_attacks if name in asked}
    others = suite.named([a for a in asked if a not in (*offered, *shadowless.LEVELS)])
    usable, _ = suite.feasible(others, design, (), has_population=False)
    reason = "needs shadow models, or a signal that this model does not give."
    skipped = {name: f"{name} {reason}" for name in others if name not in usable}
    # A study's list must not leave a model with only the weakest of its attacks.
    if skipped or suite.defaults(asked):
        return {**shadowless_attacks, **usable}, skipped
    return offered | usable, skipped


def _blind_auc(auditor: Auditor, fitting: shadowless.CrossFitting) -> Interval:
    """The AUC of a classifier that sees the records and never the model."""
    scores = np.broadcast_to(fitting.blind_scores(), auditor.design.is_member.shape)
    signals = Signals(scores[..., None], np.zeros(scores.shape[1], int))
    leakage = auditor.leakage(signals, {"blind": Threshold()}, subgroups=False)[RECORDS]
    auc = shadowless.allowing_for_folds(cast(Estimate, leakage.worst[AUC]))
    return cast(Interval, auc.interval())
