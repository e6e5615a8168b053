"""The recommendation: the verdict's judgment, as what to do about it."""

from typing import NamedTuple

from entangle.measure.assessment import (
    Judgment,
    Outcome,
    direction,
    judge,
    leakage_against,
    leaks_somewhere,
    may_exceed_budget,
)
from entangle.messages import counted
from entangle.report import cautions, plain, plain_warnings, wording
from entangle.results import CANARIES, RECORDS, Results

#: For each outcome, what to do and why.
_ADVICE = {
    Outcome.CONFIRMED: (
        "Use {arm}.",
        "A search chose it, and a second test on newly trained models confirmed that it leaks less "
        "than {baseline}, at a cost within the limit of {budget}.",
    ),
    Outcome.UNCONFIRMED: (
        "No defense can be recommended: nothing was confirmed.",
        "A search picked {arm}, but a second test on newly trained models did not confirm that it "
        "is useful, leaks less than {baseline}, and costs at most {budget}.",
    ),
    Outcome.NOTHING_FITS: (
        "No defense can be recommended: nothing fits the limit on cost.",
        "No method was shown to be useful, to leak less than {arm}, and to cost at most {budget}. "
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
    Outcome.NO_DIFFERENCE: (
        "Do not rely on {arm} for privacy.",
        "Compared with {baseline}, it made no clear difference to leakage{where}. A larger audit "
        "might still find one.",
    ),
    Outcome.INCREASED: (
        "Do not use {arm} for privacy.",
        "Compared with {baseline}, it clearly increased leakage{where}.",
    ),
    Outcome.LEARNED_NOTHING: (
        "Do not use {subject}: it learned nothing.",
        "It did not clearly beat an answer that ignores its input. Low leakage is then no "
        "achievement.",
    ),
    Outcome.LEAKS: (
        "Treat {subject} as revealing what it was trained on.",
        "An attacker does clearly better than guessing. Limit who can use it, or find a defense "
        "before you release it.",
    ),
    Outcome.NO_CLEAR_LEAK: (
        "No clear leak was found in {subject}.",
        "The attacks did not clearly beat guessing on the average record. That does not show that "
        "it is safe.",
    ),
    Outcome.NO_FIGURES: (
        "Draw no conclusion: nothing could be measured.",
        "Every method failed. The full report says why.",
    ),
}
_LEAKS_IN_PART = (
    "Treat {subject} as revealing some of what it was trained on.",
    "There is no clear leak on the average record, but an attacker clearly beats guessing on some "
    "groups, people or unusual records.",
)


class Advice(NamedTuple):
    """What to do, and the sentences that say why."""

    action: str
    reasons: list[str]


def advice(results: Results) -> Advice:
    """Recommends what the verdict supports, and no more. Doubts about the input come first."""
    judged = judge(results)
    outcome, words = judged.outcome, _words(results, judged)
    action, reason = _ADVICE[outcome]
    is_alone = outcome in (Outcome.LEAKS, Outcome.NO_CLEAR_LEAK)
    if is_alone and judged.arm and results.arms[judged.arm].learned_nothing:
        action, reason = _ADVICE[Outcome.LEARNED_NOTHING]
        reason += " It leaks all the same." * (outcome is Outcome.LEAKS)
    elif outcome is Outcome.NO_CLEAR_LEAK and judged.arm and leaks_somewhere(results, judged.arm):
        action, reason = _LEAKS_IN_PART
    action, reasons = action.format(**words), [reason.format(**words)]
    if is_alone and len(results.arms) > 1:
        reasons.append("This audit judged no defense. The full report shows the other methods.")
    if judged.arm and judged.baseline:
        reasons += _reservations(results, outcome, judged.arm, judged.baseline)
    if not is_alone and results.baseline and results.arms[results.baseline].learned_nothing:
        baseline = plain.method(results, results.baseline)
        reasons.append(f"The model with {baseline} learned nothing, so it is a poor yardstick.")
    if judged.arm and plain_warnings.about_the_input(results):
        provisional = f"If they prove harmless: {action[0].lower()}{action[1:]}"
        return Advice("Check the warnings before you rely on this audit.", [provisional, *reasons])
    return Advice(action, reasons)


def _words(results: Results, judged: Judgment) -> dict[str, str]:
    arm, baseline = (plain.method(results, n) if n else "" for n in (judged.arm, judged.baseline))
    if judged.arm and judged.baseline:
        arm = f"the defense {plain.quoted(judged.arm)}"
    words = {"arm": arm, "baseline": baseline}
    words["subject"] = "the model" if len(results.arms) == 1 else f"the model with {arm}"
    words["where"] = " on planted test records" * (results.headline.group == CANARIES)
    if results.frontier:
        measures = wording.listing([each.measure.name for each in wording.utilities(results)])
        words["budget"] = f"{wording.budget(results, results.frontier.budget)} of {measures}"
    return words


def _reservations(results: Results, outcome: Outcome, arm: str, baseline: str) -> list[str]:
    """What a reader should know before following a recommendation, or dismissing a defense."""
    found = []
    if outcome is Outcome.UNCONFIRMED and results.arms[arm].learned_nothing:
        found.append("In that test it learned nothing.")
    is_study = outcome in (Outcome.REDUCED, Outcome.NO_DIFFERENCE, Outcome.INCREASED)
    if is_study and results.headline.group == CANARIES:
        change = direction(results.comparisons[arm][baseline].leakage[RECORDS].auc)
        moved = {-1: "fell", 0: "did not clearly change", 1: "rose"}[change]
        found.append(f"On ordinary records, leakage {moved}.")
    if outcome not in (Outcome.CONFIRMED, Outcome.REDUCED):
        return found
    if leaks_somewhere(results, arm):
        found.append("It still leaks.")
    if results.frontier and may_exceed_budget(results, arm, baseline, results.frontier.budget):
        found.append("Its cost is uncertain, and could be above the limit.")
    if cautions.gives_one_answer(results, arm):
        found.append("It nearly always predicts the same class, so use its probabilities.")
    return found + _rivals(results, arm, baseline)


def _rivals(results: Results, arm: str, baseline: str) -> list[str]:
    """The other useful methods that did better, or else those that did no clearly worse."""
    others = [n for n in results.comparisons[arm] if n != baseline]
    useful = [name for name in others if not results.arms[name].learned_nothing]
    for sign, did in ((1, "leaked even less"), (0, "did not clearly leak more")):
        if names := [name for name in useful if leakage_against(results, arm, name) == sign]:
            who = plain.quoted(names[0])
            who += f" and {counted(len(names) - 1, 'other method')}" * (len(names) > 1)
            return [f"The method {who} {did}, so compare the costs in the full report."]
    return []
