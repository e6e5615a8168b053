"""The output of `entangle check`: whether it passes, and why."""

from entangle.data.dataset import MOST_SUBGROUPS
from entangle.measure.assessment import Assessment
from entangle.measure.gate import ADVANTAGE, EXTRACTED, Bound, Gate, Group
from entangle.messages import counted
from entangle.report import cautions, recovery, terminal, wording
from entangle.report.additions import NONE
from entangle.report.wording import Table
from entangle.results import KNOWN_START, TPR_AT_1_PERCENT, Results

#: A reason names at most this many groups. The table has them all.
_MOST_NAMED = 5
_KNOWN_START = (
    "If the initial weights of the model that you release stay secret, as with `entangle ship`, "
    "audit that model and check its workdir."
)
_UNRESOLVED_TPR = "A TPR at 1% FPR needs 1,000 non-members in the group, over all attacked models."
_METRICS = wording.METRICS | {ADVANTAGE: "attribute advantage", EXTRACTED: "share extracted"}
_NOT_MEASURED = {
    ADVANTAGE: "Attributes are inferred only if audit.sensitive names some columns.",
    EXTRACTED: "Extraction is measured for a language model, on texts that both sides have.",
}


def text(gate: Gate) -> str:
    """The table of bounds, and then the answer with its reasons, as plain text."""
    assessment = gate.assessment
    if not assessment:
        return f"Not passed: the arm {gate.arm} failed, and has no figures."
    results = assessment.results
    rows = [
        [
            _subject(results, bound),
            _METRICS[bound.metric],
            wording.percent(bound.figure),
            wording.share(bound.limit),
            "yes" if bound.holds else "NO",
        ]
        for bound in gate.bounds
    ]
    table = Table(["group", "measure", "worst case %", "limit", "shown to be under it"], rows)
    unmeasured = [_name(results, subgroup) for subgroup in results.unmeasured(gate.arm)]
    paragraphs = [f"Warning: {doubt}" for doubt in cautions.plain_doubts(assessment)]
    paragraphs += [f"Warning: {doubt}" for doubt in cautions.learning_doubts(assessment)]
    if unmeasured:
        is_full = len(results.arms[gate.arm].by_class) >= MOST_SUBGROUPS
        further = f", or beyond the {MOST_SUBGROUPS} classes that are measured" if is_full else ""
        names = wording.listing(unmeasured)
        paragraphs.append(f"Not checked, since too small to measure{further}: {names}.")
    if results.shipped and results.shipped.arm != gate.arm:
        paragraphs.append(f"Warning: The shipped model is of another arm, {results.shipped.arm}.")
    subject = "the model" if len(results.arms) == 1 else f"the arm {gate.arm}"
    if gate.passes:
        answer = (
            f"Passed: for {subject}, every measured group's upper bound is under the limit. That "
            "holds for these attacks, and is never a guarantee."
        )
    else:
        opening = f"Not passed: {subject} is not shown to be under the limit."
        answer = " ".join([opening, *_reasons(gate, assessment)])
    return terminal.blocks([table], [*paragraphs, answer])


def _reasons(gate: Gate, assessment: Assessment) -> list[str]:
    results = assessment.results
    reasons = []
    if assessment.blindness:
        reasons.append("The audit was blind, so it could miss a large leak.")
        reasons += cautions.why_blind(assessment.blindness, results)
    if gate.misses_reference:
        reasons.append("It trained on the reference set, whose leakage was not measured.")
    for bound in gate.of_shipped:
        reasons.append(
            f"The shipped model's own {_METRICS[bound.metric]} is over the limit on "
            f"{_subject(results, bound)}: {wording.percent(bound.figure)}%."
        )
    reasons += [_NOT_MEASURED[bound.metric] for bound in gate.bounds if not bound.group]
    failed = [bound for bound in gate.bounds if bound.group and not bound.holds]
    by_problem: dict[tuple[str, str], list[str]] = {}
    for bound in failed:
        key = _METRICS[bound.metric], _problem(bound)
        by_problem.setdefault(key, []).append(_subject(results, bound))
    for (metric, problem), names in by_problem.items():
        if names[_MOST_NAMED:]:
            names[_MOST_NAMED:] = [counted(len(names) - _MOST_NAMED, "more group")]
        reasons.append(f"The {metric} {problem} on: {'; '.join(names)}.")
    if any(bound.metric == TPR_AT_1_PERCENT and not bound.figure for bound in failed):
        reasons.append(_UNRESOLVED_TPR)
    if {bound.group for bound in failed} == {KNOWN_START}:
        reasons.append(_KNOWN_START)
    return reasons


def _problem(bound: Bound) -> str:
    if bound.figure is None:
        return "is unresolved"
    if bound.is_broken:
        return "is over the limit"
    return "could be over the limit (a larger audit might settle it)"


def _subject(results: Results, bound: Bound) -> str:
    if not bound.group:
        return "not measured"
    if bound.metric == ADVANTAGE:
        return f"the column {bound.group!r}"
    if bound.metric == EXTRACTED:
        return f"members {recovery.way(str(bound.group))}"
    return _name(results, bound.group)


def _name(results: Results, group: Group) -> str:
    return NONE.group(group).name if isinstance(group, str) else wording.subgroup(results, *group)
