"""What an audit has to go on. The kinds of audit differ only in how they gather it."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from entangle.attacks import suite
from entangle.attacks.signals import Signals
from entangle.audit.attributes import Answers
from entangle.audit.leakage import Auditor
from entangle.messages import Notice, notes_among
from entangle.results import ArmResult, AuditSummary, DataSummary, Role
from entangle.stats.intervals import Estimate
from entangle.tasks import Task
from entangle.tasks.utility import Utility

#: Models that were trained elsewhere make up one arm.
OUTSIDE_ARM = "model"
OUTSIDE_ARMS = {OUTSIDE_ARM: ArmResult(Role.CONTROL)}


class Viewpoint(NamedTuple):
    """What an attacker reads off some models, and what it tries on which records."""

    auditor: Auditor
    signals: Signals
    attacks: suite.Attacks


@dataclasses.dataclass(frozen=True)
class ArmEvidence:
    """What one arm's models gave.

    Attributes:
        attacker: That of the audited records.
        learned: Whether the models do clearly better than a constant prediction.
        with_start: Its attacks and any that need θ₀, if those are to be reported apart.
        others: Attackers of other records, or with more to see. Several can share a group.
        delta: If a lower bound on ε is wanted, the δ for it.
        is_stated: Whether membership is as the user stated it, and so may be wrong.
        attributes: What its models gave for each value of the sensitive columns.
    """

    attacker: Viewpoint
    utility: dict[str, Estimate]
    learned: bool
    with_start: suite.Attacks | None = None
    others: tuple[Viewpoint, ...] = ()
    delta: float | None = None
    is_stated: bool = False
    attributes: Sequence[Answers] = ()


@dataclasses.dataclass(frozen=True)
class Records:
    """The audited records, as a person would look them up in the source.

    Attributes:
        has_own_order: Whether their order in the pool depends on more than the seed.
        is_forgotten: Which are to be forgotten, if any are.
    """

    rows: np.ndarray
    ids: np.ndarray | None
    labels: np.ndarray
    is_canary: np.ndarray
    has_twin: np.ndarray
    people: np.ndarray | None = None
    has_own_order: bool = False
    is_forgotten: np.ndarray | None = None

    @classmethod
    def ordinary(
        cls, rows: np.ndarray, ids: np.ndarray | None, labels: np.ndarray, people: np.ndarray | None
    ) -> "Records":
        """Lists records among which no canary was planted, and no twin was looked for."""
        none = np.zeros(len(rows), bool)
        return cls(rows, ids, labels, none, none, people)


@dataclasses.dataclass(frozen=True)
class Evidence:
    """Who trained on what, and what each arm's models gave.

    Attributes:
        data: What was audited, with every notice so far.
        audit: How it was audited.
        arms: What each arm is. One that failed has its `error`.
        observe: Gives an arm's evidence, which is too large to hold for all arms at once.
        judged: The measure of utility that verdicts use, and any that they must hold as well.
        constant: Each measure of utility for a prediction that ignores the inputs.
    """

    data: DataSummary
    audit: AuditSummary
    records: Records
    auditor: Auditor
    arms: dict[str, ArmResult]
    observe: Callable[[str], ArmEvidence]
    judged: list[Utility]
    constant: dict[str, Estimate]


def summarize(task: Task, source: str, auditor: Auditor, notices: Iterable[Notice]) -> DataSummary:
    """Describes the audited records, as far as every kind of audit knows them."""
    notices = list(notices)
    people = auditor.design.people
    return DataSummary(
        source=source,
        pool=auditor.design.is_member.shape[1],
        classes=task.outputs,
        canaries=0,
        notes=notes_among(notices),
        warnings=[],
        notices=notices,
        people=None if people is None else int(people.max()) + 1,
        fingerprint=task.fingerprint,
        names=task.names,
    )


def attack_bytes(models: int, records: int, attacks: suite.Attacks) -> int:
    """Estimates the memory that attacking one arm takes."""
    return 8 * max((attack.memory for attack in attacks.values()), default=0) * models * records
