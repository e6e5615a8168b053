"""How often the final verdict says "leaks" of simulated models, with no leak and with a known one.

    OPENBLAS_NUM_THREADS=1 python experiments/false_alarms.py [RUNS [DESIGN ...]]

Each run draws who trained on what, and the signals of models that differ in confidence, and then
measures and assesses them as any audit does. With no leak, it counts the verdicts that say "leaks",
in whole or in part, and the runs in which any worst-case AUC's interval misses 50%. With a leak in
one group of 60 records, it counts the verdicts that find it, and the intervals that miss its AUC.
"""

import sys
from typing import NamedTuple

import numpy as np
from scipy import stats

from entangle.attacks import suite
from entangle.attacks.design import Membership, OneTarget, membership_of
from entangle.attacks.signals import Signals
from entangle.attacks.threshold import Threshold
from entangle.audit.leakage import Auditor
from entangle.measure.assessment import Outcome, assess
from entangle.measure.evidence import (
    OUTSIDE_ARM,
    OUTSIDE_ARMS,
    ArmEvidence,
    Evidence,
    Records,
    Viewpoint,
)
from entangle.measure.findings import measure
from entangle.results import CANARIES, CLASS_COLUMN, RECORDS, AuditSummary, DataSummary, Results
from entangle.tasks.utility import Utility

RESAMPLES = 200
POPULATION = 100
#: The first group leaks with this AUC, under the loss attack on any one model.
TRUE_AUC = 0.8
ALARMS = Outcome.LEAKS, Outcome.LEAKS_IN_PART


class Design(NamedTuple):
    """The layout of an audit.

    Attributes:
        size: The people in each group, on average where one model's are drawn at random.
        share: The share of the people that a model trains on.
        rows: The records of each person. They are alike, and are members together.
        draw: `pairs`, `coins`, `fixed` for the same IN count everywhere, `unequal` shares, or one
            `target` with the other models as its shadows.
        attacks: Without shadows, how many correlated signals are attacked.
    """

    models: int
    groups: int
    size: int
    share: float = 0.5
    rows: int = 1
    canaries: int = 0
    draw: str = "target"
    attacks: int = 1


DESIGNS = {
    "one": Design(1, 10, 60),
    "one_30_groups": Design(1, 30, 60),
    "one_3_attacks": Design(1, 10, 60, attacks=3),
    "one_30_groups_3_attacks": Design(1, 30, 60, attacks=3),
    "one_50_of_550": Design(1, 30, 18, share=1 / 11),
    "one_lopsided": Design(1, 10, 120, share=0.1),
    "one_small_groups": Design(1, 40, 22),
    "one_people": Design(1, 10, 26, rows=3),
    "one_with_shadows": Design(9, 10, 60),
    "pairs_4_small_groups": Design(4, 20, 10, canaries=10, draw="pairs"),
    "pairs_4_people": Design(4, 5, 12, rows=3, canaries=12, draw="pairs"),
    "pairs_4_many_people": Design(4, 2, 50, rows=2, canaries=100, draw="pairs"),
    "pairs_8": Design(8, 10, 60, canaries=40, draw="pairs"),
    "pairs_8_small_groups": Design(8, 20, 5, canaries=5, draw="pairs"),
    "coins_lopsided": Design(8, 10, 20, share=0.2, draw="coins"),
    "fixed": Design(8, 10, 20, draw="fixed"),
    "unequal": Design(8, 10, 20, draw="unequal"),
}


def draw_members(rng: np.random.Generator, design: Design, leaks: bool) -> Membership:
    count = design.groups * design.size + design.canaries
    chances = rng.random((design.models, count))
    halves = chances.argsort(1) < count / 2
    is_member = {
        "pairs": np.stack([halves, ~halves], 1).reshape(-1, count)[: design.models],
        "coins": chances < design.share,
        "fixed": chances.argsort(0) < design.models / 2,
        "unequal": chances < np.linspace(0.2, 0.8, design.models)[:, None],
        "target": chances.argsort(1) < count * design.share,
    }[design.draw]
    if leaks and design.draw == "target":
        is_member[0, : design.size] = np.arange(design.size) < design.size * design.share
    people = np.arange(count).repeat(design.rows) if design.rows > 1 else None
    kind = OneTarget if design.draw == "target" else membership_of
    return kind(is_member.repeat(design.rows, 1), None, people)


def simulate(seed: int, design: Design, leaks: bool = False) -> Results:
    """Audits one draw of a design."""
    rng = np.random.default_rng(seed)
    membership = draw_members(rng, design, leaks)
    models, count = membership.is_member.shape
    group = np.arange(count) // (design.size * design.rows)
    is_canary = group >= design.groups
    # A record's own difficulty, its person's luck in a model, and its own, with a variance of 1.
    total = count + POPULATION
    luck = rng.normal(size=(models, total))[:, np.arange(total) // design.rows]
    noise = (rng.normal(size=total) + luck + rng.normal(size=luck.shape)) / np.sqrt(3)
    shift = leaks * np.sqrt(2) * stats.norm.ppf(TRUE_AUC) * (membership.is_member & (group == 0))
    # The models with more members are also the more confident, which is the hardest case.
    values = np.linspace(1, 2, models)[:, None] * (noise + np.pad(shift, ((0, 0), (0, POPULATION))))
    # Further signals show the same leak, and their noise has a correlation of 0.7 with the first's.
    extras = {
        f"signal_{number}": (0.7 * noise[:, :count] + shift)[..., None]
        + np.sqrt(0.51) * rng.normal(size=(models, count, 1))
        for number in range(1, design.attacks)
    }
    labels = np.zeros(total, int)
    own, population = np.split(values[..., None], [count], axis=1)
    signals = Signals(own, labels[:count], population, labels[count:], extras)
    attacks, _ = suite.feasible(
        suite.named(["loss", "lira", "lira_offline", "rmia"]), membership, ()
    )
    attacks |= {name: Threshold(name) for name in extras}
    groups = {RECORDS: ~is_canary, CANARIES: is_canary}
    auditor = Auditor(membership, groups, seed, RESAMPLES, {CLASS_COLUMN: group})
    data = DataSummary(
        source="",
        classes=design.groups,
        pool=count,
        canaries=design.canaries,
        notes=[],
        warnings=[],
    )
    audit = AuditSummary(
        models=models,
        targets=len(membership.targets),
        paired=membership.paired,
        attacks=list(attacks),
        skipped={},
        resamples=RESAMPLES,
    )
    evidence = Evidence(
        data=data,
        audit=audit,
        records=Records.ordinary(np.arange(count), None, group, membership.people),
        auditor=auditor,
        arms=OUTSIDE_ARMS,
        observe=lambda _: ArmEvidence(Viewpoint(auditor, signals, attacks), {}, learned=True),
        judged=[Utility("test_accuracy", lambda _: None, lambda before, after: before - after)],
        constant={},
    )
    return measure(evidence).results


def in_noise(seed: int, design: Design) -> tuple[bool, bool]:
    """Whether the verdict says "leaks", and whether any interval misses 50%."""
    results = simulate(seed, design)
    arm = results.arms[OUTSIDE_ARM]
    aucs = [rates.auc for rates in (*arm.worst.values(), *arm.subgroups.values())]
    return assess(results).outcome in ALARMS, any(not auc.low <= 0.5 <= auc.high for auc in aucs)


def with_a_leak(seed: int, design: Design) -> tuple[bool, bool]:
    """Whether the verdict says "leaks", and whether any group's interval misses its true AUC."""
    results = simulate(seed, design, leaks=True)
    aucs = [rates.auc for rates in results.arms[OUTSIDE_ARM].by_class.values()]
    truths = [TRUE_AUC] + [0.5] * (len(aucs) - 1)
    misses = any(not auc.low <= truth <= auc.high for auc, truth in zip(aucs, truths, strict=True))
    return assess(results).outcome in ALARMS, misses


def percent(happened: np.ndarray) -> str:
    low, high = stats.binomtest(int(happened.sum()), len(happened)).proportion_ci(method="wilson")
    return f"{100 * happened.mean():.1f} [{100 * low:.1f}, {100 * high:.1f}]"


def main(runs: str = "200", *names: str) -> None:
    print("design | false alarms % | any interval misses % | leak found % | any interval misses %")
    for name in names or DESIGNS:
        design = DESIGNS[name]
        columns = [*np.transpose([in_noise(seed, design) for seed in range(int(runs))])]
        if design.size == 60:
            seeds = range(int(runs), 2 * int(runs))
            found, misses = np.transpose([with_a_leak(seed, design) for seed in seeds])
            # With shadows, the true worst case is above the loss attack's AUC.
            columns += [found, misses] if design.models == 1 else [found]
        print(name, *map(percent, columns), sep=" | ", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
