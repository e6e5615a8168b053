"""Audits one given model, from some records that it trained on and some that it did not."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import numpy as np

from entangle import procedures
from entangle.attacks import suite
from entangle.attacks.design import OneTarget
from entangle.attacks.signals import KKT, SPAN, Signals
from entangle.attacks.threshold import Threshold
from entangle.audit import shadowless, weights
from entangle.audit.leakage import Auditor
from entangle.audit.splits import numbered
from entangle.audit.weights import QueryKKT, dense_layers
from entangle.engine.stages import Data, Workload
from entangle.errors import UsageError
from entangle.measure import comparisons, doubts
from entangle.measure.findings import Findings, Records
from entangle.measure.measures import Measures
from entangle.models.network import Network
from entangle.results import AUC, CLASS_COLUMN, RECORDS, AuditSummary, DataSummary, OneModel
from entangle.settings.fields import AuditFields
from entangle.stats.intervals import Estimate, Interval
from entangle.tasks import Task
from entangle.tasks.base import Found
from entangle.tasks.prediction import Prediction
from entangle.tasks.utility import Sample
from entangle.types import Examples, Variables

#: Each side needs this many records, or people.
FEWEST = 20


def read_model(task: Task, network: Network, variables: Variables, records: Examples) -> Found:
    """Returns one model's numbers for each of some records."""
    return jax.device_get(_compiled(task, network)(network.frozen, variables, records))


@functools.lru_cache(maxsize=1)  # A model shares it with its shadows, or with its defended self.
def _compiled(task: Task, network: Network) -> Callable[..., Found]:
    return jax.jit(lambda frozen, *rest: task.read_model(network.holding(frozen), *rest))


def read_weights(
    workload: Workload,
    initial: Variables | None,
    trained: Variables,
    records: Examples,
    shadows: "Shadows | None" = None,
) -> dict[str, np.ndarray]:
    """Returns the `[records]` signals of a model's weights that any shadows do not bring.

    `initial` is θ₀ if that is no secret. Without it, only weights that no seed affects are known.
    """
    layers = dense_layers(workload)
    brought = shadows.signals.extras if shadows else {}
    regression = None if KKT[0] in brought else QueryKKT.on(layers, len(records[1]))
    layer = None if SPAN in brought else weights.target(layers)

    @jax.jit
    def read(frozen: Variables, data: Data, initial: Variables | None, trained: Variables) -> Found:
        network, found = workload.network.holding(frozen), {}
        if regression:
            found[KKT[0]] = regression.read(network, trained, data.pool)[KKT[0]]
        if layer and (initial or layer.is_public):
            drawn = (
                initial or procedures.Initialize()(jax.random.key(0), network, data)["variables"]
            )
            found[SPAN] = weights.QuerySpan(layer.path).read(network, drawn, trained, data.pool[0])
        return found

    data = Data(records, records, records, workload.data.pretrained)
    return jax.device_get(read(workload.network.frozen, data, initial, trained))


def joined(first: Examples, second: Examples) -> Examples:
    """Returns two sets of records as one."""
    return np.concatenate([first[0], second[0]]), np.concatenate([first[1], second[1]])


class AuditedRecords(NamedTuple):
    """The records whose membership the attacks must guess.

    Attributes:
        people: Whose record each is, if that is known.
        columns: By column, each record's subgroup.
        rows: Where each is in its source, if a report is to list them.
    """

    examples: Examples
    is_member: np.ndarray
    people: np.ndarray | None = None
    columns: dict[str, np.ndarray] | None = None
    rows: np.ndarray | None = None

    @classmethod
    def of(
        cls, members: Examples, others: Examples, *people: np.ndarray | None
    ) -> "AuditedRecords":
        """Joins members and non-members. `people` holds those of each, which count if both do."""
        examples = joined(members, others)
        known = [each for each in people if each is not None]
        is_member = np.arange(len(examples[1])) < len(members[1])
        return cls(examples, is_member, np.concatenate(known) if len(known) == 2 else None)

    def shortage(self) -> str | None:
        """Says why they are too few to audit, if they are."""
        units = np.arange(len(self.is_member)) if self.people is None else self.people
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
        is_member: `[shadows, records]`, on the suspects.
        signals: Those of the target, and then of each shadow.
        asked: The attacks of the study that they come from.
    """

    is_member: np.ndarray
    signals: Signals
    asked: suite.Attacks


class OneModelAudit:
    """Measures any number of models on the same suspects, so that their differences are paired."""

    def __init__(
        self,
        task: Task,
        suspects: AuditedRecords,
        shadows: Shadows | None = None,
        *,
        skips_output_defense: bool = False,
        initial: Callable[[], Found] | None = None,
    ):
        """`initial` reads the suspects off the pretrained model, if there is one."""
        if shortage := suspects.shortage():
            raise UsageError(f"{shortage} Add records.")
        self._task, self._shadows, self.suspects = task, shadows, suspects
        self._skips_output_defense = skips_output_defense
        self._initial = initial and functools.cache(initial)
        people = None if suspects.people is None else numbered(suspects.people)
        is_member = np.vstack([suspects.is_member, *(shadows.is_member if shadows else ())])
        design, self._resamples = OneTarget(is_member, None, people), AuditFields.resamples.default
        everyone = {RECORDS: np.ones(is_member.shape[1], bool)}
        self.auditor = Auditor(design, everyone, 0, self._resamples, suspects.columns)
        inputs, summaries = task.features(suspects.examples)
        self._fitting = shadowless.CrossFitting.of(inputs, summaries, suspects.is_member, people)
        self.attacks = suite.named(["loss"])
        self.attacks |= {name: Threshold(name) for name in shadowless.LEVELS}
        self.skipped: dict[str, str] = {}
        if shadows:
            usable, self.skipped = suite.feasible(shadows.asked, design, shadows.signals.extras)
            self.attacks |= usable

    def measure(self, found: Found, of_weights: Found | None = None) -> Measures:
        """Attacks a model and measures its utility, from its numbers for each suspect.

        `of_weights` is from `read_weights`.
        """
        task, targets = self._task, self.suspects.examples[1]
        models = len(self.auditor.design.is_member)
        further = task.shadowless_signals(found, self._initial, targets)
        self.attacks |= suite.applicable(suite.without_shadows(), further)
        for name, values in (of_weights or {}).items():
            further[name] = self._fitting.above_quantile(values, 0.5) if name == SPAN else values
            self.attacks[f"white_{name}"] = Threshold(name)
        # Only the first row is read, but the auditor's tables have one for each shadow too.
        found = {key: np.broadcast_to(v, (models, *v.shape)) for key, v in found.items()}
        signals = Signals(found[""], np.zeros(len(targets), int))
        signals = self._shadows.signals if self._shadows else signals
        own = signals.records[0].mean(-1, np.float64)
        extras = {
            name: np.broadcast_to(self._fitting.above_quantile(own, level), found[""].shape[:2])
            for name, level in shadowless.LEVELS.items()
        }
        extras |= {name: np.broadcast_to(v, found[""].shape[:2]) for name, v in further.items()}
        extras = {name: values[..., None] for name, values in extras.items()} | signals.extras
        members, others = (
            self._sample(side)._replace(found=task.completed(found, targets))
            for side in (True, False)
        )
        utility = task.measure("test", others) | task.measure(
            "train", members, task.basic_utilities
        )
        learned = not isinstance(task, Prediction) or task.learned(found, targets, self.auditor)
        signals = dataclasses.replace(signals, extras=extras)
        return Measures.take(self.auditor, self.attacks, signals, utility, learned)

    def _sample(self, is_member: bool) -> Sample:
        """Returns one side of the suspects, with no model's numbers in it yet."""
        design = self.auditor.design
        where = np.zeros_like(design.is_member)
        where[0] = self.suspects.is_member == is_member
        average = functools.partial(self.auditor.mean, people=design.people)
        return Sample({}, self.suspects.examples[1], where, average)

    @functools.cached_property
    def description(self) -> OneModel:
        """Its size, and what the blind baseline finds."""
        design = self.auditor.design
        scores = np.broadcast_to(self._fitting.blind_scores(), design.is_member.shape)
        signals = Signals(scores[..., None], np.zeros(scores.shape[1], int))
        found = self.auditor.leakage(signals, {"blind": Threshold()}, subgroups=False)
        auc = shadowless.allowing_for_folds(cast(Estimate, found[RECORDS].worst[AUC]))
        members = int(self.suspects.is_member.sum())
        return OneModel(
            members=members,
            non_members=scores.shape[1] - members,
            shadows=len(design.shadows(design.targets)),
            blind=cast(Interval, auc.interval()),
            offline=bool(self._shadows and not self._shadows.is_member.any()),
            skips_output_defense=self._skips_output_defense,
        )

    def findings(
        self, ours: Measures, source: str, notes: list[str], warnings: list[str]
    ) -> Findings:
        """Returns all that a report on a model needs."""
        task, suspects = self._task, self.suspects
        targets, people = suspects.examples[1], self.auditor.design.people
        data = DataSummary(
            source=source,
            kind=task.kind,
            pool=len(targets),
            classes=task.outputs,
            canaries=0,
            notes=[*task.dataset.notes, *notes],
            warnings=[*self.doubts(ours), *warnings, *task.dataset.warnings],
            people=None if people is None else int(people.max()) + 1,
            fingerprint=task.fingerprint,
        )
        none, labels = np.zeros(len(targets), bool), np.full(len(targets), "")
        listed = Records(
            rows=np.arange(len(targets)) if suspects.rows is None else suspects.rows,
            # The two sides can come from two files, and so share row numbers.
            ids=np.where(suspects.is_member, "member", "non-member"),
            labels=(suspects.columns or {}).get(CLASS_COLUMN, labels),
            is_canary=none,
            has_twin=none,
            people=suspects.people,
        )
        constant = {}
        if isinstance(task, Prediction):
            constant = task.constant(targets[suspects.is_member], self._sample(False))
        sizes = self.auditor.subgroup_sizes()
        return comparisons.of_one_arm(task, data, self._summary(), ours, listed, sizes, constant)

    def _summary(self) -> AuditSummary:
        return AuditSummary(
            models=1 + self.description.shadows,
            targets=1,
            paired=False,
            attacks=list(self.attacks),
            skipped=self.skipped,
            resamples=self._resamples,
            one_model=self.description,
        )

    def doubts(self, ours: Measures) -> list[str]:
        """Returns any signs that the members and the non-members are not what they should be."""
        found = doubts.unlike_sides(self.description.blind)
        loss = cast(Estimate, ours.leakage[RECORDS].attacks["loss"][AUC])
        found += doubts.swapped_sides(loss)
        if self.suspects.people is not None and not self.auditor.design.keeps_people_whole:
            found.append(doubts.PEOPLE_ON_BOTH_SIDES)
        return found
