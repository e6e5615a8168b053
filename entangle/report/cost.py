"""What a defense cost in the quality of predictions, for a reader who is no specialist."""

from entangle.measure.assessment import direction, judge
from entangle.report import plain, wording
from entangle.report.tables import Table
from entangle.results import Results
from entangle.stats.intervals import Interval


def quality(results: Results) -> Table:
    """Each measure that the verdict uses, for the judged arms and for a constant prediction."""
    utilities, rows = wording.utilities(results), []
    for name in judge(results).arms:
        values = (_shown(each, results.arms[name].utility.get(each.key)) for each in utilities)
        rows.append([plain.label(results, name), *values])
    constants = [results.constant.get(each.as_audited.key) for each in utilities]
    if rows and all(constants):
        rows.append(["Always the same answer", *map(_shown, utilities, constants)])
    names = (wording.capitalized(each.measure.name) for each in utilities)
    return Table(["On records not used in training", *names], rows)


def cost(results: Results) -> list[str]:
    """Sentences on how the judged arm differs from the baseline in quality and in training."""
    _, arm, baseline = judge(results)
    if not (arm and baseline):
        return ["This audit judged no defense, so it gives no cost."]
    difference = results.comparisons[arm][baseline]
    changes = [_change(u, difference.utility.get(u.key)) for u in wording.utilities(results)]
    found = [
        f"With {plain.method(results, arm)} in place of {plain.method(results, baseline)}, "
        f"{wording.listing(changes)}."
    ]
    if results.data.canaries and not (
        wording.utility(results).is_clean or results.audit.candidates
    ):
        found.append("The planted records affect these figures, and can flatter a defense.")
    if _is_no_better_than_constant(results, arm):
        measure = wording.utility(results).measure.name
        found.append(f"Its {measure} is no better than that of always giving the same answer.")
    after, before = (results.arms[name].cost_epochs for name in (arm, baseline))
    if after and before:
        found.append(f"Its training takes {_times_as_long(after / before)}.")
    return found


def _is_no_better_than_constant(results: Results, arm: str) -> bool:
    utility = wording.utility(results)
    ours = results.arms[arm].utility.get(utility.key)
    if not (ours and (constant := results.constant.get(utility.as_audited.key))):
        return False
    gain = ours.value - constant.value
    return gain <= 0 if utility.measure.higher_is_better else gain >= 0


def _times_as_long(ratio: float) -> str:
    if ratio < 0.95:
        return f"about {ratio:.0%} as much computing"
    return "about as much computing" if ratio < 1.05 else f"about {ratio:.1f} times the computing"


def _change(utility: wording.Utility, change: Interval | None) -> str:
    measure = utility.measure
    if change is None:
        return f"the change in {measure.name} could not be measured"
    if direction(change) == 0:
        return f"{measure.name} did not clearly change"
    is_better = (direction(change) > 0) == measure.higher_is_better
    return f"{measure.name} got {'better' if is_better else 'worse'} by {measure.amount(change)}"


def _shown(utility: wording.Utility, value: Interval | None) -> str:
    if value is None:
        return "not measured"
    number, _, interval = utility.measure.value(value).partition(" ")
    return f"{number}{'%' * utility.measure.is_percentage} {interval.replace(', ', ' to ')}"
