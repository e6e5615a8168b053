"""What an attacker could learn, as counts out of 100.

An attacker who checks a crowd names some of it as members. How many of those really are members
follows from the attack's rates and from the crowd's share of members, by Bayes' rule.
"""

from typing import NamedTuple

from entangle.measure.assessment import Assessment, direction
from entangle.report import wording
from entangle.report.wording import Table
from entangle.results import PEOPLE, RECORDS
from entangle.stats.intervals import Interval

#: The share of non-members that the attacker wrongly names.
FPR = 0.01
#: Members are taken to be one in so many of the crowd. The first is the headline's assumption.
ONE_IN = (2, 10, 100)


class Naming(NamedTuple):
    """How an attacker fares against one arm, when half of those checked are members.

    Attributes:
        right: Of 100 who are named, how many are members.
    """

    label: str
    right: int
    headline: str
    details: str


def precision(tpr: Interval, members: float) -> Interval:
    """The share of those named who are members, in a crowd with the given share of members."""
    named = (members * rate for rate in (tpr.value, tpr.low, tpr.high))
    return Interval(*(each / (each + (1 - members) * FPR) for each in named))


def unit(assessment: Assessment) -> str | None:
    """Whether naming was measured for `people`, only for `records`, or for neither."""
    arms = assessment.arms_and_best.values()
    for group in (PEOPLE, RECORDS):
        if arms and all(group in arm.worst and arm.worst[group].tpr_at_1_percent for arm in arms):
            return group
    return None


def scenario(assessment: Assessment) -> str:
    """States what the figures assume, or why there are none."""
    who = unit(assessment)
    if not who:
        return (
            "This audit is too small to measure how often an attacker who names only the surest "
            "cases is right. Some records may be far easier to recognize than the average shows."
        )
    known = "the records of some people" if who == PEOPLE else "some records"
    text = (
        f"Suppose that an attacker holds {known}, and names those that most clearly seem to have "
        f"been in the training data, wrongly naming 1 in 100 of the others. We assume that half of "
        f"the {who} checked were in the data, so that a guess is right 50 times in 100."
    )
    if who == RECORDS and assessment.results.data.people:
        text += " The audit cannot give this figure for whole people, who may be easier to name."
    return text


def namings(assessment: Assessment) -> list[Naming]:
    """The attacker's success against the baseline, the judged arm and the best one."""
    outcomes = []
    for name, tpr in _tprs(assessment).items():
        right = precision(tpr, 1 / ONE_IN[0])
        count = wording.in_100(right.value)
        headline = f"Of 100 {unit(assessment)} named, {count} were really in the data."
        details = (
            f"The likely range is {wording.span(right)}. The attacker finds "
            f"{wording.in_100(tpr.value)} of every 100 that were in it."
        )
        if tpr.low <= FPR:
            details += " That is not clearly better than guessing."
        outcomes.append(
            Naming(wording.heading(assessment, name), round(100 * right.value), headline, details)
        )
    return outcomes


def change_in_naming(assessment: Assessment) -> str:
    """Says whether the defense clearly changed the attacker's success, by the paired difference."""
    who = unit(assessment)
    if not (assessment.arm and assessment.baseline and who):
        return ""
    difference = assessment.results.comparisons[assessment.arm][assessment.baseline]
    return {
        -1: "With the defense, the attacker finds clearly fewer.",
        0: "The difference that the defense makes could be chance.",
        1: "With the defense, the attacker finds clearly more.",
    }[direction(difference.leakage[who].tpr_at_1_percent)]


def by_share(assessment: Assessment) -> Table:
    """How many of 100 named are members, as members get rarer in the crowd."""
    rows = [["A guess", *(f"{100 / count:.0f}" for count in ONE_IN)]]
    for name, tpr in _tprs(assessment).items():
        rights = (precision(tpr, 1 / count) for count in ONE_IN)
        cells = (f"{100 * right.value:.0f} [{wording.span(right)}]" for right in rights)
        rows.append([wording.heading(assessment, name), *cells])
    return Table(["Share that was in the data", *(f"1 in {count}" for count in ONE_IN)], rows)


def choice_of_two(assessment: Assessment) -> str:
    """Puts the AUC into words. Unlike a TPR, it is measured in an audit of any size."""
    arms = assessment.arms_and_best
    who = PEOPLE if all(PEOPLE in arm.worst for arm in arms.values()) else RECORDS
    aucs = {name: arm.worst[who].auc for name, arm in arms.items()}
    counts = {n: f"{wording.times_in_100(a.value)} ({wording.span(a)})" for n, a in aucs.items()}
    caveat = " A full audit could find far more." if assessment.blindness else ""
    return (
        f"Shown two {who}, only one of them in the data, the attacker picks the right one "
        f"{wording.by_arm(assessment, counts)}. A coin toss gives 50.{caveat}"
    )


def _tprs(assessment: Assessment) -> dict[str, Interval]:
    who = unit(assessment)
    if not who:
        return {}
    arms = assessment.arms_and_best
    rates = {name: arm.worst[who].tpr_at_1_percent for name, arm in arms.items()}
    return {name: tpr for name, tpr in rates.items() if tpr}
