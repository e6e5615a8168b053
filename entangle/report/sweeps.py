"""Words for the best point of a series."""

from entangle import files
from entangle.measure.sweeps import BUDGET, Sweep
from entangle.report import wording
from entangle.results import Results
from entangle.stats.intervals import Interval


def answer(results: Results, sweep: Sweep) -> list[str]:
    """Names the best point with what it gains and costs, and says what to try next."""
    what = _noun(results, sweep)
    if not sweep.best:
        return [
            f"Of the {len(sweep.tried)} tried in {sweep.series}, no {what} gave a useful model "
            f"that clearly leaks less than {results.baseline}. Try a wider range, or more models."
        ]
    point = _point(results, sweep.best)
    opening = f"The best {what} for {sweep.series} is {point}, of {len(sweep.tried)} tried"
    changes = [f"{wording.headline(results)} by {wording.points(sweep.leakage)} points"]
    changes += _changes(sweep.utility)
    figures = f"{opening}: against {results.baseline}, it changes {wording.listing(changes)}."
    sentences = [figures]
    if sweep.other_costs:
        sentences.append(f"It also worsens {wording.listing(_changes(sweep.other_costs))}.")
    if sweep.close:
        close = wording.listing([_point(results, name) for name in sweep.close])
        sentences.append(f"Its leakage cannot be told apart from that at {close}.")
    if not sweep.is_affordable:
        budget = " or ".join(_budgets(results))
        sentences.append(f"Every {what} that clearly reduces leakage costs more than {budget}.")
    return sentences + edges(sweep)


def rule(results: Results) -> str:
    """States how the best point of a sweep is picked."""
    budget = wording.listing(_budgets(results))
    return (
        "A point of a sweep counts if it clearly reduces leakage at an estimated cost of at most "
        f"{budget}, or if none does, at most that much more than the cheapest. The best "
        "is the cheapest whose leakage is within the interval of the least leaky. The intervals "
        "given with it are widened to allow for the pick, but its estimates may still be a little "
        "too good, so confirm it with another seed."
    )


def edges(sweep: Sweep) -> list[str]:
    """Says where the best point is at an end of the range, and what lies beyond."""
    sentences = []
    for setting, is_highest, beyond in sweep.edges:
        end = f"The best has the {'highest' if is_highest else 'lowest'} {setting}"
        if beyond is None:
            sentences.append(f"{end} that there can be.")
        else:
            sentences.append(
                f"{end} tried, so a better one may lie beyond the edge of the range: try "
                f"{setting}={beyond:g} next."
            )
    return sentences


def _noun(results: Results, sweep: Sweep) -> str:
    setting, *others = results.arms[sweep.tried[0]].point
    if others:
        return "combination"
    return setting if setting == "rate" else f"value of {setting}"


def _point(results: Results, name: str) -> str:
    """An arm's swept values as a config takes them, with their names if there are several."""
    point = results.arms[name].point
    parts = (f"{key}={value}" if len(point) > 1 else str(value) for key, value in point.items())
    return files.without_folders(",".join(parts))


def _changes(by_utility: dict[str, Interval]) -> list[str]:
    changes = []
    for key, change in by_utility.items():
        utility = wording.Utility(key)
        changes.append(f"{utility.name} by {utility.measure.change(change)}{utility.measure.unit}")
    return changes


def _budgets(results: Results) -> list[str]:
    measures = (utility.measure for utility in wording.utilities(results))
    return [f"{measure.cost(BUDGET)} of {measure.name}" for measure in measures]
