"""An assessment for a reader who is no specialist: what to do, and why. It quotes no data."""

from typing import NamedTuple

from entangle.measure.assessment import Assessment, Learning, Outcome, direction
from entangle.messages import counted
from entangle.report import cautions, recovery, search, sweeps, verdict, wording
from entangle.report.additions import Additions
from entangle.results import CANARIES, RECORDS

_PLANTED = "planted test records"
_CHOSEN = "A search chose it, and in a second test, newly trained models were confirmed to {demand}"
#: For each outcome, what to do and why.
_ADVICE = {
    Outcome.CONFIRMED: ("Use {arm}.", _CHOSEN + ", at a cost within the limit of {budget}."),
    Outcome.COST_UNSETTLED: (
        "Use {arm}, if you can accept an uncertain cost.",
        _CHOSEN + ". Whether it keeps the limit of {budget} is not settled: it could cost up to "
        "{at_most}.",
    ),
    Outcome.UNCONFIRMED: (
        "No defense can be recommended: nothing was confirmed.",
        "A search picked {arm}, but a second test on newly trained models did not confirm it to be "
        "useful, to {demand}, and to cost at most {budget}.",
    ),
    Outcome.NOTHING_FITS: (
        "No defense can be recommended: nothing fits the {limits}.",
        "No method was shown to be useful, to {demand}, and to cost at most {budget}. "
        "Allow a higher cost, or try other defenses.",
    ),
    Outcome.BASELINE_FAILED: (
        "Draw no conclusion: the search compared nothing.",
        "The method that the others were to be compared with failed. The full report says why.",
    ),
    Outcome.REDUCED: (
        "Prefer {arm} to {baseline}, if its cost is acceptable.",
        "It clearly reduced leakage{where}.",
    ),
    Outcome.OUTDONE: (
        "Prefer the method {best}, if its cost is acceptable.",
        "Compared with {baseline}, {arm} clearly reduced leakage{where}, but {best} leaked clearly "
        "less than it.",
    ),
    Outcome.MIXED: (
        "Do not rely on {arm} for privacy: it helps some records and harms others.",
        "Compared with {baseline}, it clearly reduced leakage{where}, but not everywhere.",
    ),
    Outcome.NO_DIFFERENCE: (
        "Do not rely on {arm} for privacy.",
        "Compared with {baseline}, it made no clear difference to leakage{where}. A larger audit "
        "might still find one.",
    ),
    Outcome.INCREASED: (
        "Do not choose {arm} for privacy.",
        "Compared with {baseline}, it clearly increased leakage{where}.",
    ),
    # The warnings about learning give the reasons for these two.
    Outcome.LEARNED_NOTHING: ("Do not use {subject}: it learned nothing.", ""),
    Outcome.LEARNING_NOT_SHOWN: ("Test {arm} on more records before you rely on it.", ""),
    Outcome.WITHIN_LIMIT: (
        "Leakage is within the limit that was set for {subject}.",
        "That limit is on membership alone.",
    ),
    Outcome.LEAKS: (
        "Treat {subject} as revealing what it was trained on.",
        "An attacker does clearly better than guessing. Limit who can use it, or find a defense "
        "before you release it.",
    ),
    Outcome.LEAKS_IN_PART: (
        "Treat {subject} as revealing some of what it was trained on.",
        "An attacker clearly beats guessing on some groups, people, unusual records or parts of "
        "records, though that was not shown for the average record.",
    ),
    Outcome.NO_CLEAR_LEAK: (
        "No clear leak was found in {subject}.",
        "The attacks did not clearly beat guessing on the average record. That does not show that "
        "it is safe.",
    ),
    # Why the audit was blind is the reason.
    Outcome.NOT_DETERMINED: ("Draw no conclusion: whether {subject} leaks is not determined.", ""),
    Outcome.CANNOT_JUDGE: (
        "Draw no conclusion: {subject} cannot be judged on these records.",
        "The records in the data can be told from the others without the model. Draw both at "
        "random from one source, and audit it again.",
    ),
    Outcome.NO_FIGURES: (
        "Draw no conclusion: nothing could be measured.",
        "Every method failed. The full report says why.",
    ),
}
_ALONE = (
    Outcome.WITHIN_LIMIT,
    Outcome.LEAKS,
    Outcome.LEAKS_IN_PART,
    Outcome.NO_CLEAR_LEAK,
    Outcome.NOT_DETERMINED,
)


class Advice(NamedTuple):
    """What to do, and the sentences that say why."""

    action: str
    reasons: list[str]


def advice(assessment: Assessment, additions: Additions) -> Advice:
    """Recommends what the assessment supports, and no more. Doubts about the input come first."""
    answer = additions.answer
    action, reasons = (answer.action, answer.reasons) if answer else _usual(assessment, additions)
    reasons = reasons + recovery.findings(assessment) + cautions.learning_doubts(assessment)
    if assessment.is_provisional:
        provisional = f"If they prove harmless: {action[0].lower()}{action[1:]}"
        return Advice("Check the warnings before you rely on this audit.", [provisional, *reasons])
    return Advice(action, reasons)


def _usual(assessment: Assessment, additions: Additions) -> Advice:
    outcome = assessment.outcome
    best = assessment.best
    action, reason = _ADVICE[outcome]
    if outcome in _ALONE and assessment.learning.get(assessment.arm or "") is Learning.SHOWN_NOT:
        action, reason = _ADVICE[Outcome.LEARNED_NOTHING]
        if outcome in (Outcome.LEAKS, Outcome.LEAKS_IN_PART):
            reason = "It leaks all the same."
    words = _words(assessment)
    action = action.format(**words)
    reasons = [reason.format(**words)] if reason else []
    if not assessment.blindness:
        reasons += search.more_records(assessment) + search.against_the_limit(assessment)
        reasons += search.yardstick(assessment.results) + search.nearest(assessment)
    reasons += verdict.blindness(assessment.outcome, assessment.blindness, assessment.results)
    reasons += _disagreements(assessment, additions)
    if outcome in _ALONE and len(assessment.results.arms) > 1:
        reasons.append("This audit judged no defense. The full report shows the other methods.")
    for sweep in (each for each in assessment.sweeps if each.best == assessment.arm):
        picked = f"It was picked from {len(sweep.tried)} settings"
        reasons.append(f"{picked}, so its figures may be a little too good.")
        reasons += sweeps.edges(sweep)
    if best:
        reasons += _about_the_best(assessment, best)
    return Advice(action, reasons)


def cost(assessment: Assessment, name: str) -> str:
    """Says how an arm differs from the study's baseline in the quality of its predictions."""
    changes = []
    for each in assessment.costs[name]:
        measure = wording.Utility(each.utility).measure
        if each.change is None:
            changes.append(f"the change in {measure.name} could not be measured")
        elif direction(each.change) == 0:
            changes.append(f"{measure.name} did not clearly change")
        else:
            way = "better" if (each.change.value < 0) == measure.is_error else "worse"
            changes.append(f"{measure.name} got {way} by {measure.amount(each.change)}")
    baseline = wording.method(assessment, assessment.results.baseline or "")
    method = wording.method(assessment, name)
    return f"With {method} in place of {baseline}, {wording.listing(changes)}."


def _words(assessment: Assessment) -> dict[str, str]:
    results = assessment.results
    arm = wording.method(assessment, assessment.arm) if assessment.arm else ""
    words = {"best": wording.quoted_arm(assessment.best or "")}
    if assessment.arm and assessment.baseline:
        arm = f"the defense {wording.quoted_arm(assessment.arm)}"
        words["baseline"] = wording.method(assessment, assessment.baseline)
    words["arm"] = arm
    words["subject"] = "the model" if len(results.arms) == 1 else f"the model with {arm}"
    words["where"] = f" on {_PLANTED}" if results.headline.group == CANARIES else ""
    if results.frontier:
        words["budget"] = search.budget(results)
        has_both = results.frontier.max_auc is not None
        words["limits"] = "limits on both cost and leakage" if has_both else "limit on cost"
        words["demand"] = search.demand(results, words.get("baseline", arm))
        words["at_most"] = search.unsettled_costs(assessment)
    return words


def _disagreements(assessment: Assessment, additions: Additions) -> list[str]:
    """Says where the groups of records disagree: against the baseline, and one other method."""
    if not (assessment.arm and assessment.baseline):
        return []

    def by_group(name: str, ways: dict[int, str]) -> str:
        groups: dict[int, list[str]] = {}
        for group, sign in assessment.comparisons[name].signs.items():
            label = _PLANTED if group == CANARIES else additions.group(group).name
            groups.setdefault(sign, []).append(label)
        return ", but ".join(f"{ways[s]} on {wording.listing(n)}" for s, n in groups.items())

    sentences = []
    against = assessment.comparisons[assessment.baseline]
    if against.disagrees:
        sentences.append(
            f"With the defense, leakage {by_group(assessment.baseline, verdict.MOVED)}."
        )
    elif assessment.results.headline.group == CANARIES:
        moved = verdict.MOVED[against.signs[RECORDS]]
        sentences.append(f"On ordinary records, leakage {moved} with the defense.")
    others = [name for name in assessment.disagreements if name != assessment.baseline]
    if others:
        leaked = by_group(others[0], verdict.LEAKED)
        rival = wording.quoted_arm(others[0])
        sentences.append(f"Compared with {rival}, the defense leaked {leaked}.")
    if others[1:]:
        sentences.append(f"The groups also disagree on {counted(len(others) - 1, 'other method')}.")
    return sentences


def _about_the_best(assessment: Assessment, best: str) -> list[str]:
    """What a reader should know before choosing the best arm."""
    sentences = []
    name = wording.capitalized(wording.method(assessment, best))
    if best != assessment.arm:
        if assessment.outcome is not Outcome.OUTDONE:  # There, it is the recommendation itself.
            sentences.append(f"The best method is {name}.")
        sentences.append(cost(assessment, best))
    if assessment.still_leaks:
        sentences.append(f"{name} still leaks.")
    if assessment.reference.get(best):
        sentences.append("It also exposes the records that were set aside, which must be public.")
    if assessment.gives_one_answer(best):
        sentences.append("It nearly always predicts the same class, so use its probabilities.")
    if best != assessment.arm:
        return sentences
    for sign, did in ((1, "leaked even less"), (0, "did not clearly leak more")):
        names = [rival for rival in assessment.controls(sign) if assessment.is_useful(rival)]
        if names:
            who = wording.quoted_arm(names[0])
            if names[1:]:
                who += f" and {counted(len(names) - 1, 'other method')}"
            return [*sentences, f"The method {who} {did}, so compare the costs in the full report."]
    return sentences
