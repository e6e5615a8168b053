"""An assessment in the field's terms: one answer, and the sentences that back it."""

from collections.abc import Iterator
from typing import NamedTuple

from entangle.measure.assessment import (
    Assessment,
    Blindness,
    Learning,
    Outcome,
    Shortfall,
    beats_guessing,
    deciding_change,
    direction,
    judge_protection,
)
from entangle.report import cautions, search, sweeps, wording
from entangle.report.additions import NONE, Additions
from entangle.results import (
    AUC,
    CANARIES,
    CONVENTIONS,
    KNOWN_START,
    PEOPLE,
    RECORDS,
    REFERENCE,
    LeakageChange,
    Protected,
    Rates,
    Results,
    Role,
    Search,
    first_with_role,
    judged_groups,
)
from entangle.stats.intervals import Interval

_AGAINST = {-1: "leaked less than", 0: "cannot be told apart from", 1: "leaked more than"}
LEAKED = {-1: "less", 0: "not clearly less or more", 1: "more"}
MOVED = {-1: "fell", 0: "did not clearly change", 1: "rose"}
#: What is said of an arm that was not shown to beat a constant.
LEARNING = {Learning.SHOWN_NOT: "learned nothing", Learning.NOT_SHOWN: "was not shown to learn"}
#: What a verdict says of a candidate, or of one arm by itself.
_FINDINGS = {
    Outcome.REDUCED: "reduced leakage",
    Outcome.OUTDONE: "reduced leakage",
    Outcome.MIXED: "reduced leakage on some records and increased it on others",
    Outcome.NO_DIFFERENCE: "made no clear difference to leakage",
    Outcome.INCREASED: "increased leakage",
    Outcome.WITHIN_LIMIT: "is within its limit on leakage",
    Outcome.LEAKS: "leaks membership",
    Outcome.LEAKS_IN_PART: (
        "leaks on some groups, people or parts of records, though that was not shown for the "
        "average record"
    ),
    Outcome.NO_CLEAR_LEAK: "shows no clear leak",
    Outcome.NOT_DETERMINED: "may or may not leak, which is not determined",
    Outcome.CANNOT_JUDGE: "cannot be judged on these records",
}


class Verdict(NamedTuple):
    """One answer, and the sentences that back it. Only those can quote the data."""

    answer: str
    details: list[str]


def verdict(assessment: Assessment, additions: Additions = NONE) -> Verdict:
    """Says whether the judged arm leaks less than the others, or leaks at all, and at what cost."""
    results = assessment.results
    if additions.answer:
        return Verdict(" ".join(additions.answer.reasons), results.failures)
    details = []
    if assessment.blindness:
        sentences = [_of_one_arm(assessment)]
        sentences += blindness(assessment.outcome, assessment.blindness, results)
    elif results.frontier:
        sentences = _of_search(assessment, results.frontier)
    elif assessment.arm and assessment.baseline:
        sentences = _of_candidate(assessment, assessment.arm, assessment.baseline)
        details = _on_other_groups(assessment, assessment.arm, assessment.baseline, additions)
    else:
        sentences = [_of_one_arm(assessment)]
    for sweep in assessment.sweeps:
        said = sweeps.answer(results, sweep)
        if assessment.sweeps[1:]:
            details.append(" ".join(said))
        else:
            sentences = said + sentences if sweep.best == assessment.arm else sentences + said
    if any(sweep.best for sweep in assessment.sweeps):
        details.append(sweeps.rule(results))
    is_single = assessment.baseline and assessment.arm in results.singles
    if not (assessment.blindness or results.frontier or is_single):
        sentences += _at_equal_utility(results)
        details += _at_equal_settings(results, additions)
    if assessment.best and assessment.best != assessment.arm:
        sentences.append(_best(assessment, assessment.best))
    return Verdict(
        " ".join(sentences), details + _exposed(assessment, additions) + results.failures
    )


def subject(assessment: Assessment, additions: Additions = NONE) -> str:
    """Names the model or the arm that was judged, with its ε."""
    if additions.answer:
        return additions.answer.subject
    results = assessment.results
    given = results.audit.one_model
    if assessment.arm is None:
        return ""
    if len(results.arms) > 1 or results.arms[assessment.arm].procedure:
        name = f"the method {wording.quoted_arm(assessment.arm)}"
    else:
        name = f"the model {wording.quoted(given.name)}" if given and given.name else "the model"
    privacy = results.arms[assessment.arm].privacy
    if not (privacy and privacy.epsilon is not None):
        return f"This audit judges {name}, for which no ε of differential privacy is known."
    if privacy.covers == "fine-tuning":
        return f"This audit judges {name}, which has no ε for its training as a whole."
    return f"This audit judges {name}, which has {wording.epsilon(privacy)}."


def blindness(outcome: Outcome, reasons: list[Blindness], results: Results | None) -> list[str]:
    """What follows if an audit was blind, and why it was. `results` is None for `protect`."""
    if not reasons or outcome is Outcome.CANNOT_JUDGE:
        return []
    limit = "This audit could miss a large leak, so it can neither clear a model nor rank two."
    return [limit, *cautions.why_blind(reasons, results)]


def of_protection(leakage: LeakageChange) -> str:
    """Says whether a defense helped one model."""
    outcome, group, reasons = judge_protection(leakage)
    figure = wording.GROUPS[PEOPLE if group == PEOPLE else RECORDS].label(AUC)
    if reasons:
        text = (
            f"Whether the defense helped is not determined. The defended model {_FINDINGS[outcome]}"
            f": the strongest attack's {figure} is {wording.percent(leakage.after[group].auc)}%."
        )
        return " ".join([text, *blindness(outcome, reasons, None)])
    opening = {
        Outcome.INCREASED: "The defense made leakage worse",
        Outcome.REDUCED: "The defense reduced leakage",
        Outcome.NO_DIFFERENCE: "The defense did not clearly help",
        Outcome.NO_CLEAR_LEAK: (
            "This audit found no clear leak to begin with, so it cannot show any benefit"
        ),
    }[outcome]
    text = (
        f"{opening}: the strongest attack's {figure} went from "
        f"{leakage.before[group].auc.value:.1%} to {leakage.after[group].auc.value:.1%} "
        f"({wording.points(leakage.change[group].auc)} points)."
    )
    if outcome is Outcome.REDUCED and beats_guessing(leakage.after[group]):
        text += " It still leaks."
    return text


def price(summary: Protected) -> str:
    """Says what a defense clearly cost one model on its test records, if anything."""
    losses = []
    for key, change in summary.change.items():
        utility = wording.Utility(key)
        worse = 1 if utility.measure.is_error else -1
        if key.startswith("test_") and direction(change) == worse:
            losses.append(f"{utility.name} by {utility.measure.change(change)}")
    if not losses:
        return ""
    return f"The defense has a cost: it changed {wording.listing(losses)}. A milder one costs less."


def _of_candidate(assessment: Assessment, candidate: str, baseline: str) -> list[str]:
    results = assessment.results
    cost = _cost(assessment, candidate)
    if not assessment.is_useful(candidate):
        model = "The rewound model" if results.arms[candidate].rewinds else f"The arm {candidate}"
        learning = LEARNING[assessment.learning[candidate]]
        return [f"{model} {learning}, so its leakage says nothing for the method: {cost}."]
    treatment = wording.treatment(results, candidate)
    if not results.arms[baseline].is_undefended:
        treatment = f"compared with the arm {baseline}, {treatment}"
    effect = _FINDINGS[assessment.outcome]
    sentences = [
        f"{wording.capitalized(treatment)} {effect}: {wording.headline(results)} went from "
        f"{_headline(results, baseline)} to {_headline(results, candidate)}, and {cost}."
    ]
    for sign, phrase in _AGAINST.items():
        controls = [_control(assessment, candidate, name) for name in assessment.controls(sign)]
        if controls:
            sentences.append(f"It {phrase} {wording.listing(controls)}.")
    return sentences


def _on_other_groups(
    assessment: Assessment, candidate: str, baseline: str, additions: Additions
) -> list[str]:
    """What the groups of records say, where the headline figure does not say it all."""
    results = assessment.results
    against = assessment.comparisons[baseline]
    sentences = []
    if results.headline.group == CANARIES and not against.disagrees:
        moved = MOVED[against.signs[RECORDS]]
        points = wording.points(against.changes[RECORDS])
        sentences.append(f"On ordinary records the AUC {moved} in {candidate}: {points} points.")
    for name, comparison in assessment.disagreements.items():
        other = name if name == baseline else _control(assessment, candidate, name)
        parts = []
        for group, change in comparison.changes.items():
            metric = wording.METRICS[results.headline.metric_on(group)]
            figure = f"{metric} {wording.points(change)} points"
            parts.append(f"{LEAKED[direction(change)]} on {additions.group(group).name} ({figure})")
        leaked = f"{candidate} leaked {wording.listing(parts)}"
        sentences.append(f"Against {other}, the groups of records disagree: {leaked}.")
    return sentences


def _headline(results: Results, name: str) -> str:
    figure = results.arms[name].worst[results.headline.group][results.headline.metric]
    return f"{figure.value:.1%}" if figure else wording.UNRESOLVED


def _control(assessment: Assessment, candidate: str, name: str) -> str:
    """Names a control with its utility, since a model that learns nothing leaks nothing."""
    results = assessment.results
    description = CONVENTIONS[name].description if name in CONVENTIONS else None
    text = description or name
    judged = results.arms[candidate]
    control = results.arms[name]
    # Words such as "a random mask" imply the candidate's model, and its defense or none.
    is_alike = control.defense in (judged.defense, "none", None)
    is_alike &= wording.own_setup(judged) == wording.own_setup(control)
    # "The defense from scratch" would fit such a candidate too.
    is_ambiguous = judged.procedure == control.procedure == "scratch" and control.defense != "none"
    if is_ambiguous or (description and not is_alike):
        text = f"the arm {name}"
    if not assessment.is_useful(name):
        return f"{text} (which {LEARNING[assessment.learning[name]]})"
    change = results.comparisons[candidate][name].utility[results.utility]
    if change is None or direction(change) == 0:
        return text
    measure = wording.utility(results).measure
    # The change is the candidate's value minus the control's, and the words are about the control.
    return f"{text} ({measure.amount(change)} {measure.comparative(is_higher=change.value < 0)})"


def _cost(assessment: Assessment, name: str) -> str:
    parts = []
    for cost in assessment.costs[name]:
        utility = wording.Utility(cost.utility)
        moved = f"{utility.name} {MOVED[direction(cost.change)]}"
        if cost.change is None:
            parts.append(f"the change in {utility.name} could not be measured")
        elif direction(cost.change):
            parts.append(f"{moved} by {utility.measure.amount(cost.change)}")
        else:
            parts.append(f"{moved} ({utility.measure.change(cost.change)}{utility.measure.unit})")
    return " while ".join(parts)


def _best(assessment: Assessment, best: str) -> str:
    results = assessment.results
    text = (
        f"The best arm is {best}: its {wording.headline(results)} is {_headline(results, best)}, "
        f"and against {results.baseline}, {_cost(assessment, best)}."
    )
    if any(assessment.reference.get(name, False) is not False for name in results.singles):
        text += " Controls that may expose the reference set do not count."
    return text


def _of_search(assessment: Assessment, searched: Search) -> list[str]:
    results = assessment.results
    choice = assessment.arm
    budget = f"the budget of {wording.utility(results).measure.cost(searched.budget)}"
    if results.second_utility:
        budget = f"the budget of {search.budget(results)}"
    baseline = first_with_role(results.arms, Role.BASELINE)  # Even one that failed.
    if assessment.outcome is Outcome.BASELINE_FAILED:
        return [f"The search compared nothing, since its baseline, the arm {baseline}, failed."]
    context = [*search.yardstick(results), *search.nearest(assessment)]
    if assessment.outcome is Outcome.NOTHING_FITS or not (choice and baseline):
        is_defended = baseline and not results.arms[baseline].is_undefended
        leaks = f"leaks less than {f'the arm {baseline}' if is_defended else 'no defense'}"
        if searched.max_auc:
            leaks = f"keeps the AUC to {wording.share(searched.max_auc)}"
        return [
            f"Nothing fits {budget}: no arm that learned something, and {leaks}, was within it.",
            *context,
        ]
    figures = [_on_fresh_models(assessment, searched, choice, baseline), *context]
    if assessment.outcome is Outcome.CONFIRMED:
        return [f"Within {budget}, ship {choice}.", *figures, *search.good_for(assessment)]
    if assessment.outcome is Outcome.COST_UNSETTLED:
        return [
            f"To leak less, ship {choice}. Whether it keeps {budget} is not settled: it could "
            f"cost up to {search.unsettled_costs(assessment)}.",
            *search.more_records(assessment),
            *figures,
            *search.good_for(assessment),
        ]
    opening = f"Nothing was confirmed within {budget}. The search picked {choice}"
    if not assessment.is_useful(choice):
        opening += f", which then {LEARNING[assessment.learning[choice]]}"
    reasons = {
        Shortfall.LEARNING: "On the pool's unseen records, it did not clearly beat a constant.",
        Shortfall.COST: "Its cost is clearly above the budget.",
        Shortfall.OVER_THE_LIMIT: "Its highest AUC is above frontier.max_auc.",
        Shortfall.ROSE_ELSEWHERE: "On one group of records, the AUC clearly rose.",
    }
    if choice != baseline:
        deciding = wording.points(deciding_change(results, choice))
        reasons[Shortfall.NO_CLEAR_FALL] = (
            f"The highest AUC did not clearly fall: {deciding} points."
        )
    first, *rest = figures
    return [f"{opening}.", first, *(reasons[each] for each in assessment.shortfalls), *rest]


def _on_fresh_models(assessment: Assessment, searched: Search, choice: str, baseline: str) -> str:
    results = assessment.results
    arms = [results.arms[name] for name in dict.fromkeys([baseline, choice])]
    aucs = {
        f"on {wording.GROUPS[group].name}": [arm.worst[group].auc.value for arm in arms]
        for group in ((RECORDS, CANARIES) if results.data.canaries else (RECORDS,))
    }
    if searched.worst_group and arms[0].subgroups:
        highest = [max(rates.auc.value for rates in arm.subgroups.values()) for arm in arms]
        aucs["in the most exposed group"] = highest
    opening = "On fresh models the worst-case AUC"
    if choice == baseline:
        values = [f"{auc:.1%} {where}" for where, (auc,) in aucs.items()]
        return f"{opening} is {wording.listing(values)}."
    moves = [f"from {old:.1%} to {new:.1%} {where}" for where, (old, new) in aucs.items()]
    return f"{opening} went {wording.listing(moves)}, and {_cost(assessment, choice)}."


def _of_one_arm(assessment: Assessment) -> str:
    arms = assessment.results.arms
    if assessment.arm is None:
        return "No arm has figures."
    auc = wording.percent(arms[assessment.arm].worst[RECORDS].auc)
    name = "The model" if len(arms) == 1 else f"The arm {assessment.arm}"
    return f"{name} {_FINDINGS[assessment.outcome]}: the strongest attack reaches an AUC of {auc}%."


def _exposed(assessment: Assessment, additions: Additions) -> list[str]:
    """Sentences on the further groups of records, and on any subgroup that is far worse off."""
    results = assessment.results
    arms = assessment.arms

    def listed(by_arm: dict[str, Rates | None]) -> str:
        aucs = {name: f"{wording.percent(rates.auc)}%" for name, rates in by_arm.items() if rates}
        if len(results.arms) == 1:
            return "".join(aucs.values())
        return wording.listing([f"{auc} in {name}" for name, auc in aucs.items()])

    measured = dict.fromkeys(group for arm in arms.values() for group in arm.worst)
    findings = {group: additions.group(group).finding for group in judged_groups(measured)}
    secrecy = cautions.about_the_start(arms.values())
    findings[KNOWN_START] = f"With the initial weights known, the AUC is {{}}. {secrecy}"
    findings[REFERENCE] = "The reference records show no clear leak: their AUC is {}."
    if assessment.blindness or any(assessment.reference.get(n, False) is None for n in arms):
        findings[REFERENCE] = "On the reference records, the AUC is {}."
    if any(assessment.reference.get(name) for name in arms):
        findings[REFERENCE] = "The reference records must be public: their AUC is {}."
    sentences = [
        finding.format(listed({name: arm.worst.get(group) for name, arm in arms.items()}))
        for group, finding in findings.items()
        if finding and group in measured
    ]
    for subgroup in dict.fromkeys(assessment.exposed.values()):
        aucs = listed({name: arm.subgroups.get(subgroup) for name, arm in arms.items()})
        uneven = [name for name, exposed in assessment.exposed.items() if exposed == subgroup]
        where = f" in {wording.listing(uneven)}" if len(uneven) < len(arms) else ""
        who = wording.capitalized(wording.subgroup(results, *subgroup))
        sentences.append(f"{who} is far worse off than the average{where}: its AUC is {aucs}.")
    return sentences


def matched(
    results: Results, additions: Additions
) -> Iterator[tuple[str, str, dict[str, Interval | None]]]:
    """Yields each arm of the candidate series, a rival at its point, and how they differ."""
    headline = results.headline
    for name, arm in results.measured.items():
        if not arm.series or arm.series != results.candidate_series:
            continue
        for rival, difference in results.comparisons.get(name, {}).items():
            if results.arms[rival].point != arm.point:
                continue
            changes = {
                wording.utility(results).name: difference.utility[results.utility],
                wording.headline(results): difference.leakage[headline.group][headline.metric],
            }
            for key, group in additions.groups.items():
                if key in difference.leakage:
                    changes[group.label(AUC)] = difference.leakage[key].auc
            for key, label in additions.figures.items():
                if key in difference.utility:
                    changes[label] = difference.utility[key]
            yield name, rival, changes


def _at_equal_utility(results: Results) -> list[str]:
    """Says which series the candidate series beats at equal utility, if it has rivals."""
    signs = {name: direction(each.gap) for name, each in results.equal_utility.items() if each.gap}
    parts = [
        f"{phrase} {wording.listing([name for name in signs if signs[name] == sign])}"
        for sign, phrase in _AGAINST.items()
        if sign in signs.values()
    ]
    opening = f"At equal {wording.utility(results).name}, the series {results.candidate_series}"
    return [f"{opening} {'; it '.join(parts)}."] if parts else []


def _at_equal_settings(results: Results, additions: Additions) -> list[str]:
    """For each rival series, counts the shared points at which each figure clearly differs."""
    by_series: dict[str | None, list[dict[str, Interval | None]]] = {}
    for _, rival, changes in matched(results, additions):
        by_series.setdefault(results.arms[rival].series, []).append(changes)
    sentences = []
    whose = "its" if results.baseline else f"{results.candidate_series}'s"
    for series, points in by_series.items():
        parts = []
        for label in points[0]:
            signs = [direction(point[label]) for point in points]
            counts = {"lower": signs.count(-1), "higher": signs.count(1)}
            ways = [f"{way} in {count} of {len(points)}" for way, count in counts.items() if count]
            found = wording.listing(ways) or "never clearly different"
            parts.append(f"{whose} {label} was {found}")
        sentences.append(f"In comparisons with {series} at equal settings, {'; '.join(parts)}.")
    return sentences


def leak_location(results: Results) -> str:
    """Says where the leaking weights are, in two sentences, if that was measured."""
    entanglement = results.entanglement
    top = entanglement.statistics["privacy_share@0.01"] if entanglement else None
    if not (entanglement and top):
        return ""
    text = (
        f"The top 1% of weights hold {top.value:.0%} of the privacy score, which correlates with "
        f"learnability at {wording.number(entanglement.statistics['pearson'])}."
    )
    layers = entanglement.by_layer
    total = sum(critical for critical, _ in layers.values())
    if total:
        largest = sorted(layers, key=lambda name: -layers[name][0])[:3]
        parts = [f"{layers[name][0] / total:.0%} in {name}" for name in largest]
        ranking = f" by {entanglement.ranked_by}" if entanglement.ranked_by else ""
        share = wording.share(entanglement.rate)
        text += f" The top {share}{ranking} lie {wording.listing(parts)}."
    return text
