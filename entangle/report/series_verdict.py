"""The verdict on a study whose candidate is a series of arms, and not a single one."""

from collections.abc import Iterator

from entangle.measure.assessment import direction
from entangle.report import wording
from entangle.results import AUC, LATEST_TASK_ACCURACY, SERVER, Difference, Results
from entangle.stats.intervals import Interval


def matched(results: Results) -> Iterator[tuple[str, str, Difference]]:
    """Yields each arm of the candidate series, a rival at the same point, and their difference."""
    for name, arm in results.measured.items():
        if arm.series and arm.series == results.candidate_series:
            for rival, difference in results.comparisons.get(name, {}).items():
                if results.arms[rival].point == arm.point:
                    yield name, rival, difference


def at_equal_utility(results: Results) -> list[str]:
    """Says which series the candidate series beats at equal utility, if it has rivals."""
    phrases = {-1: "leaked less than", 0: "cannot be told apart from", 1: "leaked more than"}
    rivals: dict[int, list[str]] = {sign: [] for sign in phrases}
    for name, found in results.equal_utility.items():
        if found.gap:
            rivals[direction(found.gap)].append(name)
    parts = [f"{phrases[sign]} {wording.listing(names)}" for sign, names in rivals.items() if names]
    opening = f"At equal {wording.utility(results).name}, the series {results.candidate_series}"
    return [f"{opening} {'; it '.join(parts)}."] if parts else []


def at_equal_settings(results: Results) -> list[str]:
    """For each rival series, counts the shared points at which each figure clearly differs."""
    by_series: dict[str | None, list[dict[str, Interval | None]]] = {}
    for _, rival, difference in matched(results):
        by_series.setdefault(results.arms[rival].series, []).append(figures(results, difference))
    sentences = []
    for series, points in by_series.items():
        parts = []
        for label in points[0]:
            signs = [direction(point[label]) for point in points]
            counts = {"lower": signs.count(-1), "higher": signs.count(1)}
            found = [f"{way} in {n} of {len(points)}" for way, n in counts.items() if n]
            parts.append(f"its {label} was {wording.listing(found) or 'never clearly different'}")
        sentences.append(f"In comparisons with {series} at equal settings, {'; '.join(parts)}.")
    return sentences


def figures(results: Results, difference: Difference) -> dict[str, Interval | None]:
    """The parts of a difference by which two series are judged, each under its name."""
    headline = results.headline
    found = {
        wording.utility(results).name: difference.utility[results.utility],
        wording.headline(results): difference.leakage[headline.group][headline.metric],
    }
    if SERVER in difference.leakage:
        found[wording.leakage(SERVER, AUC)] = difference.leakage[SERVER].auc
    if LATEST_TASK_ACCURACY in difference.utility:
        found[wording.FIGURES[LATEST_TASK_ACCURACY]] = difference.utility[LATEST_TASK_ACCURACY]
    return found
