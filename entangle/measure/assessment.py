"""What an audit comes to. Every page and message puts this one judgment into words.

A difference counts only if its paired interval excludes zero.
"""

import dataclasses
import enum
from collections.abc import Collection, Iterable
from typing import NamedTuple

from entangle.attacks import suite
from entangle.attacks.base import Needs
from entangle.attacks.signals import KKT, SPAN
from entangle.audit.shadowless import LEVELS
from entangle.measure import sweeps
from entangle.messages import Notice, some, warning
from entangle.results import (
    CLEAN,
    ERRORS,
    KNOWN_START,
    PEOPLE,
    RECORDS,
    REFERENCE,
    ArmResult,
    Figures,
    LeakageChange,
    OneModel,
    Rates,
    Recovery,
    Results,
    Role,
    first_with_role,
    judged_groups,
)
from entangle.stats.intervals import Interval

#: The code of the warnings that are about an arm's usefulness, and not about the input.
NOT_SHOWN_TO_LEARN = "not_shown_to_learn"
#: Stands for the most exposed subgroup, among the groups of a comparison.
WORST_SUBGROUP = "worst_subgroup"
#: A gain over a constant of at most 5 points, or 5% of an error, counts as none.
NEGLIGIBLE_GAIN = 0.05
#: A control that costs more than 10 points, or 10% more of an error, is never the best arm.
LARGEST_COST = 0.1
#: An AUC is far below a half if it is clearly below and under the first, or on all records, if it
#: is under the second.
_BELOW_CHANCE = 0.45
_FAR_BELOW_CHANCE = 0.4
#: Any member's text is a little likelier than another. An advantage counts from a tenth of a point.
_NEGLIGIBLE_ADVANTAGE = 0.001
#: Fewer target models than this say too little about the variation between training runs.
_FEW_TARGETS = 8


class Outcome(enum.Enum):
    """Every way in which an audit can end."""

    # A search.
    CONFIRMED = enum.auto()
    COST_UNSETTLED = enum.auto()
    UNCONFIRMED = enum.auto()
    NOTHING_FITS = enum.auto()
    BASELINE_FAILED = enum.auto()
    # A candidate against a baseline.
    REDUCED = enum.auto()
    #: It reduced leakage, but a control that is worth using clearly did more.
    OUTDONE = enum.auto()
    MIXED = enum.auto()
    NO_DIFFERENCE = enum.auto()
    INCREASED = enum.auto()
    LEARNED_NOTHING = enum.auto()
    LEARNING_NOT_SHOWN = enum.auto()
    # One arm by itself.
    WITHIN_LIMIT = enum.auto()
    LEAKS = enum.auto()
    LEAKS_IN_PART = enum.auto()
    NO_CLEAR_LEAK = enum.auto()
    #: The audit found no leak, but was blind.
    NOT_DETERMINED = enum.auto()
    CANNOT_JUDGE = enum.auto()
    NO_FIGURES = enum.auto()


class Blindness(enum.StrEnum):
    """Why an audit could miss a large leak. It may then show one, but clears and ranks nothing."""

    NO_SHADOWS = enum.auto()
    #: On our benchmark, these reach no higher an AUC than none.
    OFFLINE_SHADOWS = enum.auto()
    TOO_FEW_RECORDS = enum.auto()
    #: An attacker who guessed the opposite would beat guessing.
    BELOW_CHANCE = enum.auto()
    # The rest are the codes of warnings.
    CUT_TEXTS = enum.auto()
    UNREAD_PARTS = enum.auto()
    UNLIKE_SHADOWS = enum.auto()
    UNLIKE_SIDES = enum.auto()
    SWAPPED_SIDES = enum.auto()
    INVERTED_MEMBERSHIP = enum.auto()
    MISMATCHED_COLUMNS = enum.auto()
    PEOPLE_ON_BOTH_SIDES = enum.auto()
    UNFIT_MODEL = enum.auto()


class Untested(enum.Enum):
    """What an audit did not look at, even if it was not blind."""

    OTHER_ATTACKS = enum.auto()
    OTHER_HARMS = enum.auto()
    ATTRIBUTES = enum.auto()
    LATER_VERSIONS = enum.auto()
    TRAINING = enum.auto()
    RELEASED_MODEL = enum.auto()
    WEIGHTS = enum.auto()
    KNOWN_START = enum.auto()
    PEOPLE = enum.auto()
    SMALL_GROUPS = enum.auto()
    LEARNING = enum.auto()
    TWINS = enum.auto()
    FAILED_ARMS = enum.auto()
    VARIATION = enum.auto()


class Learning(enum.Enum):
    """Whether an arm beats a constant prediction."""

    SHOWN = enum.auto()
    #: The intervals allow both no gain and a useful one.
    NOT_SHOWN = enum.auto()
    SHOWN_NOT = enum.auto()


_NO_LEARNING = {
    Learning.SHOWN_NOT: (
        "{} learned nothing, doing no better on unseen records than a constant prediction. Low "
        "leakage is then no achievement."
    ),
    Learning.NOT_SHOWN: (
        "{} could not be shown to beat a constant prediction: there are too few unseen records "
        "to tell. Low leakage is an achievement only in a useful model."
    ),
}


class Shortfall(enum.Enum):
    """Why fresh models do not confirm a search's choice."""

    LEARNING = enum.auto()
    COST = enum.auto()
    OVER_THE_LIMIT = enum.auto()
    NO_CLEAR_FALL = enum.auto()
    ROSE_ELSEWHERE = enum.auto()


class Cost(NamedTuple):
    """What an arm loses against the baseline in one measure of utility.

    Attributes:
        change: The paired difference, in the measure's own unit.
        estimate: The loss in the unit of budgets: a difference, or an error's relative rise.
        at_most: The same for the worse end of the interval.
        at_least: The same for the better end.
    """

    utility: str
    change: Interval | None
    estimate: float
    at_most: float
    at_least: float


@dataclasses.dataclass(frozen=True)
class Comparison:
    """One arm's leakage minus another's.

    Attributes:
        changes: By group of records. The first is the headline figure, and the rest are AUCs.
    """

    changes: dict[str, Interval | None]

    @property
    def signs(self) -> dict[str, int]:
        """By group, whether the arm clearly leaks less (-1) or more (1)."""
        return {group: direction(change) for group, change in self.changes.items()}

    @property
    def sign(self) -> int:
        """The same for the headline figure."""
        return next(iter(self.signs.values()))

    @property
    def disagrees(self) -> bool:
        """Whether some group does not bear out the headline figure."""
        return len(set(self.signs.values())) > 1

    def is_clearly(self, sign: int) -> bool:
        """Whether the headline figure has this sign, and no group has the opposite one."""
        return self.sign == sign and -sign not in self.signs.values()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Assessment:
    """The judgment on some results.

    Attributes:
        arm: The arm that was judged, or None if there is none with figures.
        baseline: The arm that it was compared with, or None if it was judged by itself.
        best: The useful arm to choose, if any clearly leaks less than the study's baseline.
        blindness: Why the audit was blind, if it was. Its arm is then judged by itself.
        untested: What the audit did not look at.
        learning: By arm, except for early results, which do not say.
        costs: By arm, what it loses against the study's baseline.
        comparisons: The judged arm against the baseline and each control, by their names.
        sweeps: The best point of the main series, or without one, of each series. If the study has
            no single candidate, the main series' best point is judged as one.
        shortfalls: Why a search's choice was not confirmed.
        unsettled: The costs of a search's choice whose intervals reach past its budget.
        still_leaks: Whether the attacks clearly beat guessing anywhere in the best arm.
        inferred: The sensitive columns that the judged arm makes easier to guess for its members.
        extracted: Whether its members' texts come out clearly more often than others.
        exposed: For the baseline and the judged arm, any subgroup that is far worse off.
        reference: For each arm that trains on the reference set, whether the attacks clearly
            beat guessing on it, or None if they did not try.
        doubts: The warnings about the input.
        learning_doubts: The warnings about arms that were not shown to learn.
    """

    results: Results
    outcome: Outcome
    arm: str | None
    baseline: str | None
    best: str | None
    blindness: list[Blindness]
    untested: list[Untested]
    learning: dict[str, Learning]
    costs: dict[str, list[Cost]]
    comparisons: dict[str, Comparison]
    sweeps: list[sweeps.Sweep]
    shortfalls: list[Shortfall]
    unsettled: list[Cost]
    still_leaks: bool
    inferred: list[str]
    extracted: bool
    exposed: dict[str, tuple[str, str]]
    reference: dict[str, bool | None]
    doubts: list[Notice]
    learning_doubts: list[Notice]

    @property
    def arms(self) -> dict[str, ArmResult]:
        """The baseline and then the judged arm, as far as they exist."""
        return {name: self.results.arms[name] for name in (self.baseline, self.arm) if name}

    @property
    def arms_and_best(self) -> dict[str, ArmResult]:
        """Those, and then the best arm if that is another."""
        return self.arms | ({self.best: self.results.arms[self.best]} if self.best else {})

    @property
    def disagreements(self) -> dict[str, Comparison]:
        """The comparisons in which the groups of records disagree."""
        return {name: each for name, each in self.comparisons.items() if each.disagrees}

    @property
    def is_no_better_than_constant(self) -> bool:
        """Whether the judged arm's estimate is no better than a constant's, in the main measure."""
        key = self.results.utility
        figure = self.arms[self.arm].utility.get(key) if self.arm else None
        constant = self.results.constant.get(key.removeprefix(CLEAN))
        if not (figure and constant):
            return False
        gain = figure.value - constant.value
        return gain >= 0 if key.endswith(ERRORS) else gain <= 0

    @property
    def is_provisional(self) -> bool:
        """Whether warnings about the input could overturn a conclusion."""
        is_open = self.outcome in (Outcome.CANNOT_JUDGE, Outcome.NOT_DETERMINED)
        return bool(self.arm and self.doubts) and not is_open

    @property
    def unsettled_leak(self) -> Interval | None:
        """The AUC of a search's confirmed choice, if its interval reaches past the limit."""
        search = self.results.frontier
        if not (search and search.max_auc and self.results.chosen):
            return None
        auc = highest_auc(self.results, self.results.chosen)
        return auc if auc.high > search.max_auc else None

    @property
    def growth_to_settle(self) -> float | None:
        """How many times the records it takes for each unsettled cost to clear the budget.

        An interval narrows with the root of their number, around an estimate that stays.
        """
        if not (self.unsettled and self.results.frontier):
            return None
        budget = self.results.frontier.budget
        factors = []
        for cost in self.unsettled:
            near_end = cost.at_most if cost.estimate < budget else cost.at_least
            factors.append((near_end - cost.estimate) / ((budget - cost.estimate) or 1e-12))
        return max(factor**2 for factor in factors)

    @property
    def nearest(self) -> tuple[str | None, str] | None:
        """If a search with a limit confirmed nothing, the nearest arm on each of its two sides.

        The first is the least leaky within the budget. The second is the most useful within the
        limit, or if there is none, the least leaky of all.
        """
        search = self.results.frontier
        if not (search and search.max_auc) or self.results.chosen:
            return None
        most = max(arm.models or 0 for arm in search.candidates.values())
        arms = {name: arm for name, arm in search.candidates.items() if arm.models == most}
        leaks = {name: leak_found(self.results, name).value for name in arms if arms[name].leak}
        if not leaks:
            return None
        cheap = (name for name in leaks if arms[name].largest_cost <= search.budget)
        safe = (name for name in leaks if leaks[name] <= search.max_auc)
        least_leaky = min(leaks, key=leaks.__getitem__)
        return (
            min(cheap, key=leaks.__getitem__, default=None),
            min(safe, key=lambda name: arms[name].largest_cost, default=least_leaky),
        )

    def is_useful(self, name: str) -> bool:
        """Whether nothing casts doubt on an arm's having learned."""
        return self.learning.get(name, Learning.SHOWN) is Learning.SHOWN

    def gives_one_answer(self, name: str) -> bool:
        """Whether an arm may have learned, and yet nearly always predicts the same class."""
        utility = self.results.arms[name].utility
        key = "test_balanced_accuracy"
        is_at_chance = _is_at_chance(self.results, utility.get(CLEAN + key, utility.get(key)))
        return is_at_chance and self.learning.get(name) is not Learning.SHOWN_NOT

    def controls(self, sign: int) -> list[str]:
        """The controls against which the judged arm has this sign on every group of records."""
        return [
            name
            for name, comparison in self.comparisons.items()
            if name != self.baseline and comparison.sign == sign and not comparison.disagrees
        ]


def assess(results: Results, only: str | None = None) -> Assessment:
    """Judges a search by its choice, a study by its candidate, and anything else by one arm.

    With `only`, it judges that measured arm by itself.
    """
    swept = [] if only or results.frontier else _sweeps(results)
    picks = (each.best for each in swept if each.series == sweeps.main_series(results))
    candidate = results.candidate or next(picks, None)
    best = results.chosen if results.frontier else _best(results, candidate)
    outcome = None
    baseline = None
    if only:
        arm: str | None = only
    elif results.frontier:
        outcome, arm, baseline = _judge_search(results, results.frontier.choice)
    elif candidate and _is_compared(results, candidate):
        outcome = _judge_candidate(results, candidate, best)
        arm = candidate
        baseline = results.baseline
    else:
        arm = results.baseline or results.candidate
        # A sweep of the base model has a baseline for each value, and the leakiest one counts.
        bases = {n: each for n, each in results.measured.items() if each.role is Role.BASELINE}
        arm = arm or max(bases, key=lambda n: bases[n].worst[RECORDS].auc.value, default=None)
        arm = arm or next(iter(results.singles or results.measured), None)
    blindness = _blindness(results, [baseline, arm])
    if blindness:
        best = None
        baseline = None
    if blindness or not outcome:
        outcome = _judge_alone(results, arm, blindness)
    judged = {name: results.arms[name] for name in (baseline, arm) if name}
    is_sound = outcome is not Outcome.CANNOT_JUDGE
    others = results.comparisons[arm] if arm and baseline else {}
    learning = {name: _learning(results, each) for name, each in results.measured.items()}
    return Assessment(
        results=results,
        outcome=outcome,
        arm=arm,
        baseline=baseline,
        best=best,
        blindness=blindness,
        untested=_untested(results, arm),
        learning={name: status for name, status in learning.items() if status},
        costs={name: _costs(results, name) for name in results.arms if _is_compared(results, name)},
        comparisons={other: _compare(results, arm, other) for other in others if arm},
        sweeps=[] if blindness else swept,
        shortfalls=_shortfalls(results) if outcome is Outcome.UNCONFIRMED else [],
        unsettled=_unsettled(results),
        still_leaks=bool(best and _leaks_somewhere(results.arms[best])),
        inferred=_recovered(judged[arm].attributes) if arm and is_sound else [],
        extracted=bool(arm and is_sound and _recovered(judged[arm].extraction)),
        exposed={name: each.most_exposed for name, each in judged.items() if each.most_exposed},
        reference={
            name: _exposes_reference(each)
            for name, each in results.measured.items()
            if each.trains_on_reference or REFERENCE in each.worst
        },
        doubts=[n for n in results.data.notices if n.is_warning and n.code != NOT_SHOWN_TO_LEARN],
        learning_doubts=learning_notices(results),
    )


def direction(difference: Interval | None) -> int:
    """The sign of a difference: -1 or 1 if its whole interval is on that side of zero, else 0."""
    if difference is None:
        return 0
    return (difference.low > 0) - (difference.high < 0)


def is_above(figure: Interval, other: Interval) -> bool:
    """Whether a figure is clearly the higher of two that are not paired."""
    return figure.low > other.high


def beats_guessing(rates: Rates) -> bool:
    """Whether an AUC is clearly above a half. Its lower end allows for the best of many attacks."""
    return rates.auc.low > 0.5


def reads_weights(attacks: Iterable[str]) -> bool:
    """Whether any of some attacks takes a copy of the model, and not only its outputs."""
    return any(attack.startswith("white_") for attack in attacks)


def confirmed_choice(results: Results) -> str | None:
    """A search's choice, if fresh models leak little enough and are not clearly over budget."""
    choice = results.frontier.choice if results.frontier else None
    if not (choice and _was_tried_again(results, choice)):
        return None
    is_blind = _blindness(results, [results.baseline, choice])
    return None if is_blind or _shortfalls(results) else choice


def highest_auc(results: Results, name: str) -> Interval:
    """The AUC that is held to a limit: an arm's highest on any group that the limit is for."""
    arm = results.arms[name]
    rates = [arm.worst[group] for group in judged_groups(arm.worst)]
    if results.audit.max_auc or (results.frontier and results.frontier.worst_group):
        rates += arm.subgroups.values()
    return max((each.auc for each in rates), key=lambda auc: auc.value)


def leak_found(results: Results, name: str) -> Interval:
    """That AUC for an arm that a search attacked. Of its own and the fresh models', the higher."""
    assert results.frontier
    fresh = highest_auc(results, name) if name in results.measured else None
    aucs = filter(None, [results.frontier.candidates[name].leak, fresh])
    return max(aucs, key=lambda auc: auc.value)


def deciding_change(results: Results, choice: str) -> Interval:
    """The change in AUC that must confirm a search's choice: where the baseline leaks most."""
    baseline = results.baseline or ""
    difference = results.comparisons[choice][baseline]
    if results.frontier and results.frontier.worst_group and difference.worst_group_auc:
        return difference.worst_group_auc
    before = results.arms[baseline].worst
    group = max(judged_groups(difference.leakage), key=lambda group: before[group].auc.value)
    return difference.leakage[group].auc


def judge_protection(leakage: LeakageChange) -> tuple[Outcome, str, list[Blindness]]:
    """Whether a defense helped one model, the group that tells, and why the audit was blind, if so.

    The group is the one that leaked most. A blind audit judges the defended model by itself.
    """
    reasons = _of_one_model(leakage.audit) | {*leakage.doubts}
    for version, worst in enumerate((leakage.before, leakage.after)):
        subgroups = (pair[version] for own in leakage.by_column.values() for pair in own.values())
        reasons |= _of_figures(worst, subgroups)
    blindness = [reason for reason in Blindness if reason in reasons]
    if blindness:
        group = max(leakage.after, key=lambda name: leakage.after[name].auc.low)
        outcome = Outcome.LEAKS if beats_guessing(leakage.after[group]) else Outcome.NOT_DETERMINED
        return (
            Outcome.CANNOT_JUDGE if Blindness.UNLIKE_SIDES in reasons else outcome,
            group,
            blindness,
        )
    group = max(leakage.before, key=lambda name: leakage.before[name].auc.value)
    unclear = Outcome.NO_CLEAR_LEAK
    if beats_guessing(leakage.before[group]):
        unclear = Outcome.NO_DIFFERENCE
    outcomes = {-1: Outcome.REDUCED, 0: unclear, 1: Outcome.INCREASED}
    return outcomes[direction(leakage.change[group].auc)], group, []


def learning_notices(results: Results) -> list[Notice]:
    """Warnings about the arms that were not shown to beat a constant prediction."""
    notices = []
    for status, sentence in _NO_LEARNING.items():
        names = [n for n, arm in results.measured.items() if _learning(results, arm) is status]
        subject = f"The {'arms' if names[1:] else 'arm'} {some(names)}"
        if names:
            text = sentence.format("The model" if len(results.arms) == 1 else subject)
            notices.append(warning(NOT_SHOWN_TO_LEARN, text, arms=names))
    return notices


def shipping_notices(results: Results, name: str, measured: Figures | None) -> list[Notice]:
    """Warnings about a model that was trained by an arm's recipe, given its own figures."""
    arm = results.all_arms[name]
    learning = _learning(results, arm)
    texts = {}
    if arm.procedure == "base":
        texts["no_defense"] = f"The arm {name} has no defense."
    if learning in _NO_LEARNING:
        texts[NOT_SHOWN_TO_LEARN] = _NO_LEARNING[learning].format(f"In the study, the arm {name}")
    if results.frontier and name != results.chosen:
        texts["not_recommended"] = f"The search did not recommend the arm {name}."
        searched = results.frontier.candidates.get(name)
        leak = leak_found(results, name) if searched and searched.leak else None
        limit = results.frontier.max_auc
        if leak and limit and leak.value > limit:
            texts["over_the_limit"] = (
                f"There its highest AUC was {leak.value:.1%}, and the limit {100 * limit:.3g}%."
            )
    elif _unsettled(results):
        texts["cost_unsettled"] = "Whether its cost is within the search's budget is not settled."
    if results.audit.max_auc and highest_auc(results, name).value > results.audit.max_auc:
        texts["over_the_limit"] = (
            f"In the study its highest AUC was {highest_auc(results, name).value:.1%}, and the "
            f"limit {100 * results.audit.max_auc:.3g}%."
        )
    if not arm.worst:
        texts["not_audited"] = (
            "Nor did it audit that arm in full, so no figures stand beside this model's."
        )
    if measured:
        texts |= _shipped_figures(results, arm, measured)
    return [warning(code, text) for code, text in texts.items()]


def _shipped_figures(results: Results, arm: ArmResult, measured: Figures) -> dict[str, str]:
    texts = {}
    if arm.worst and is_above(measured.worst[RECORDS].auc, arm.worst[RECORDS].auc):
        texts["leaks_more"] = "This model leaks clearly more than the audited ones did."
    for key, label in {"test_log_loss": "test log loss", "test_rmse": "test RMSE"}.items():
        error = measured.utility.get(key)
        constant = results.constant.get(key)
        if error and constant and is_above(error, constant):
            texts["worse_than_constant"] = f"Its {label} is clearly worse than a constant's."
    if _is_at_chance(results, measured.utility.get("test_balanced_accuracy")):
        texts["one_answer"] = (
            "It nearly always gives the same class. Use its probabilities, with a threshold of "
            "your own."
        )
    return texts


def _judge_search(results: Results, choice: str | None) -> tuple[Outcome, str | None, str | None]:
    baseline = first_with_role(results.arms, Role.BASELINE)
    if baseline and results.arms[baseline].error:
        return Outcome.BASELINE_FAILED, None, None
    if not (choice and _was_tried_again(results, choice)):
        return Outcome.NOTHING_FITS, baseline, None
    if choice == baseline:
        baseline = None
    if not results.chosen:
        return Outcome.UNCONFIRMED, choice, baseline
    return Outcome.COST_UNSETTLED if _unsettled(results) else Outcome.CONFIRMED, choice, baseline


def _judge_candidate(results: Results, name: str, best: str | None) -> Outcome:
    learning = _learning(results, results.arms[name])
    if learning is Learning.SHOWN_NOT:
        return Outcome.LEARNED_NOTHING
    if learning is Learning.NOT_SHOWN:
        return Outcome.LEARNING_NOT_SHOWN
    comparison = _compare(results, name, results.baseline or "")
    if comparison.is_clearly(-1):
        return Outcome.REDUCED if best == name else Outcome.OUTDONE
    return {-1: Outcome.MIXED, 0: Outcome.NO_DIFFERENCE, 1: Outcome.INCREASED}[comparison.sign]


def _judge_alone(results: Results, name: str | None, blindness: list[Blindness]) -> Outcome:
    if name is None:
        return Outcome.NO_FIGURES
    if Blindness.UNLIKE_SIDES in blindness:
        return Outcome.CANNOT_JUDGE
    limit = results.audit.max_auc
    if limit and not blindness and highest_auc(results, name).value <= limit:
        return Outcome.WITHIN_LIMIT
    if beats_guessing(results.arms[name].worst[RECORDS]):
        return Outcome.LEAKS
    if _leaks_somewhere(results.arms[name]):
        return Outcome.LEAKS_IN_PART
    return Outcome.NOT_DETERMINED if blindness else Outcome.NO_CLEAR_LEAK


def _blindness(results: Results, names: Iterable[str | None]) -> list[Blindness]:
    """Why the audit of any of some arms was blind."""
    given = results.audit.one_model
    reasons: set[str] = set()
    for arm in (results.arms[name] for name in names if name):
        reasons |= {notice.code for notice in results.data.notices if notice.is_warning}
        reasons |= _of_figures(arm.worst, arm.subgroups.values())
        reasons |= _of_one_model(given) if given else set()
        if not (given and given.offline):
            reasons |= _of_attacks(arm.leakage[RECORDS], given)
    return [reason for reason in Blindness if reason in reasons]


def _of_one_model(audit: OneModel) -> set[str]:
    applies = {
        Blindness.NO_SHADOWS: not audit.shadows,
        Blindness.OFFLINE_SHADOWS: audit.offline,
        Blindness.UNLIKE_SIDES: audit.blind.low > 0.5,
    }
    return {reason for reason in applies if applies[reason]}


def _of_attacks(names: Collection[str], given: OneModel | None) -> set[str]:
    """Shadows count only if some attack that ran used them. A user's own is taken to do so."""
    # One model faces these whether or not it has shadows.
    alone = (*LEVELS, f"white_{KKT[0]}", f"white_{SPAN}") if given else ()
    needs = [suite.ATTACKS[n].needs if n in suite.ATTACKS else Needs() for n in {*names} - {*alone}]
    are_online = [each.online for each in needs if each.shadows]
    if any(are_online):
        return set()
    return {Blindness.OFFLINE_SHADOWS if are_online else Blindness.NO_SHADOWS}


def _of_figures(worst: dict[str, Rates], subgroups: Iterable[Rates]) -> set[str]:
    if not worst[RECORDS].is_resolved:
        return {Blindness.TOO_FEW_RECORDS}
    aucs = [rates.auc for rates in (*worst.values(), *subgroups)]
    is_below = any(auc.high < 0.5 and auc.value < _BELOW_CHANCE for auc in aucs)
    if is_below or worst[RECORDS].auc.value < _FAR_BELOW_CHANCE:
        return {Blindness.BELOW_CHANCE}
    return set()


def _untested(results: Results, name: str | None) -> list[Untested]:
    audit = results.audit
    is_given = bool(audit.one_model)
    is_study = results.data.reference is not None
    is_shipped = bool(results.shipped and results.shipped.figures)
    applies = {
        Untested.OTHER_ATTACKS: True,
        Untested.OTHER_HARMS: True,
        Untested.ATTRIBUTES: not audit.sensitive,
        Untested.LATER_VERSIONS: is_given or is_shipped,
        Untested.TRAINING: not (is_given or is_study),
        Untested.RELEASED_MODEL: is_study and not (is_given or is_shipped),
        Untested.TWINS: bool(results.data.duplicates),
        Untested.FAILED_ARMS: bool(results.failures),
    }
    if name:
        arm = results.arms[name]
        saw_weights = reads_weights(arm.leakage[RECORDS])
        applies |= {
            Untested.WEIGHTS: not saw_weights,
            Untested.KNOWN_START: saw_weights and is_given and "white_span" not in audit.attacks,
            Untested.PEOPLE: PEOPLE not in arm.worst,
            Untested.SMALL_GROUPS: bool(results.unmeasured(name)),
            Untested.LEARNING: _learning(results, arm) in (Learning.NOT_SHOWN, None),
            Untested.VARIATION: audit.targets < _FEW_TARGETS and not is_given,
        }
    return [topic for topic in Untested if applies.get(topic)]


def _leaks_somewhere(arm: ArmResult) -> bool:
    groups = [rates for group, rates in arm.worst.items() if group != KNOWN_START]
    recovered = _recovered(arm.attributes) + _recovered(arm.extraction)
    return bool(recovered) or any(map(beats_guessing, [*groups, *arm.subgroups.values()]))


def _recovered(figures: dict[str, Recovery]) -> list[str]:
    return [key for key, own in figures.items() if own.advantage.low > _NEGLIGIBLE_ADVANTAGE]


def _exposes_reference(arm: ArmResult) -> bool | None:
    rates = arm.worst.get(REFERENCE)
    return beats_guessing(rates) if rates and rates.is_resolved else None


def _is_compared(results: Results, name: str) -> bool:
    return results.baseline in results.comparisons.get(name, {})


def _was_tried_again(results: Results, choice: str) -> bool:
    return choice == results.baseline or _is_compared(results, choice)


def _compare(results: Results, name: str, other: str) -> Comparison:
    difference = results.comparisons[name][other]
    groups = results.headline.group, *judged_groups(difference.leakage)
    changes = {g: difference.leakage[g][results.headline.metric_on(g)] for g in groups}
    # Subgroups are small, so that an unclear change in them is no disagreement.
    if direction(difference.worst_group_auc) > 0:
        changes[WORST_SUBGROUP] = difference.worst_group_auc
    return Comparison(changes)


def _is_fit(results: Results, name: str) -> bool:
    """Whether an arm is useful, and leaks clearly less than the baseline in a sighted audit."""
    has_learned = _learning(results, results.arms[name]) in (Learning.SHOWN, None)
    if not (_is_compared(results, name) and has_learned) or _blindness(results, [name]):
        return False
    return _compare(results, name, results.baseline or "").is_clearly(-1)


def _sweeps(results: Results) -> list[sweeps.Sweep]:
    compared = {n: arm for n, arm in results.measured.items() if _is_compared(results, n)}
    costs = {
        name: max(cost.estimate for cost in _costs(results, name))
        for name, arm in compared.items()
        if arm.series and _is_fit(results, name)
    }
    main = sweeps.main_series(results)
    series = dict.fromkeys(arm.series for arm in compared.values() if main in (None, arm.series))
    judged = (sweeps.judge(results, name, costs) for name in series if name)
    return [sweep for sweep in judged if sweep.tried[1:]]


def _best(results: Results, candidate: str | None) -> str | None:
    """The least leaky of the arms worth using. The candidate yields only to a clearly better."""

    def is_worth_using(name: str) -> bool:
        arm = results.arms[name]
        if not _is_fit(results, name):
            return False
        # A control must not win by ruining the model, or by giving other records away.
        is_costly = any(cost.estimate > LARGEST_COST for cost in _costs(results, name))
        moves_leak = arm.trains_on_reference and _exposes_reference(arm) is not False
        return name == candidate or not (is_costly or moves_leak)

    def beats(name: str, other: str) -> bool:
        if name in results.comparisons[other]:
            return _compare(results, other, name).is_clearly(1)
        # A point of a series may not be paired with the single controls.
        group = results.headline.group
        ours, theirs = (
            results.arms[n].worst[group][results.headline.metric] for n in (name, other)
        )
        return bool(ours and theirs and is_above(theirs, ours))

    def leakage(name: str) -> tuple[float, float]:
        worst = results.arms[name].worst
        headline = worst[results.headline.group][results.headline.metric]
        return headline.value if headline else 1, worst[RECORDS].auc.value

    names = [name for name in results.singles if is_worth_using(name)]
    if candidate and is_worth_using(candidate):
        names += filter(is_worth_using, results.comparisons[candidate])
        return min(
            (name for name in names if beats(name, candidate)), key=leakage, default=candidate
        )
    return min(names, key=leakage, default=None)


def _costs(results: Results, name: str) -> list[Cost]:
    baseline = results.baseline or ""
    costs = []
    for key in results.utilities:
        before = results.arms[baseline].utility.get(key)
        after = results.arms[name].utility.get(key)
        change = results.comparisons[name][baseline].utility.get(key)
        if not (before and after):
            costs.append(Cost(key, change, 0, 0, 0))
        elif key.endswith(ERRORS):
            start = max(before.value, 1e-30)
            ends = (change.high / start, change.low / start) if change else (0, 0)
            costs.append(Cost(key, change, after.value / start - 1, *ends))
        else:
            ends = (-change.low, -change.high) if change else (0, 0)
            costs.append(Cost(key, change, before.value - after.value, *ends))
    return costs


def _unsettled(results: Results) -> list[Cost]:
    if not (results.frontier and results.chosen and _is_compared(results, results.chosen)):
        return []
    budget = results.frontier.budget
    return [cost for cost in _costs(results, results.chosen) if cost.at_most > budget]


def _shortfalls(results: Results) -> list[Shortfall]:
    search = results.frontier
    assert search and search.choice and results.baseline
    choice = search.choice
    costs = [] if choice == results.baseline else _costs(results, choice)
    applies = {
        Shortfall.LEARNING: results.arms[choice].learned is False,
        Shortfall.COST: any(cost.at_least > search.budget for cost in costs),
    }
    if search.max_auc:
        applies[Shortfall.OVER_THE_LIMIT] = highest_auc(results, choice).value > search.max_auc
    else:
        leakage = results.comparisons[choice][results.baseline].leakage
        applies |= {
            Shortfall.NO_CLEAR_FALL: direction(deciding_change(results, choice)) >= 0,
            Shortfall.ROSE_ELSEWHERE: any(leakage[g].auc.low > 0 for g in judged_groups(leakage)),
        }
    return [shortfall for shortfall in Shortfall if applies.get(shortfall)]


def _learning(results: Results, arm: ArmResult) -> Learning | None:
    """Where an arm did not clearly beat a constant, its intervals tell whether it still might."""
    if arm.learned is not False:
        return Learning.SHOWN if arm.learned else None
    has_no_gain = []
    for key, constant in results.constant.items():
        figure = arm.utility.get(key)
        if not (figure and constant):
            continue
        is_error = key.endswith(ERRORS)
        if is_above(constant, figure) if is_error else is_above(figure, constant):
            return Learning.SHOWN
        # Both are measured on the same records, so their better ends move together.
        if is_error:
            has_no_gain.append(figure.low >= (1 - NEGLIGIBLE_GAIN) * constant.low)
        else:
            has_no_gain.append(figure.high <= constant.high + NEGLIGIBLE_GAIN)
    return Learning.SHOWN_NOT if has_no_gain and all(has_no_gain) else Learning.NOT_SHOWN


def _is_at_chance(results: Results, balanced_accuracy: Interval | None) -> bool:
    """Whether a balanced accuracy is at most a point above that of a constant prediction."""
    chance = results.constant.get("test_balanced_accuracy")
    return bool(balanced_accuracy and chance and balanced_accuracy.high <= chance.value + 0.01)
