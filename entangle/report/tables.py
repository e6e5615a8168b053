"""The tables that the terminal and the page share."""

from typing import NamedTuple

from entangle.measure.assessment import direction
from entangle.report import wording
from entangle.report.verdict import candidate_differences
from entangle.results import (
    AUC,
    CANARIES,
    KNOWN_START,
    LATEST_TASK_ACCURACY,
    PEOPLE,
    RECORDS,
    TPR_AT_1_PERCENT,
    Entanglement,
    Results,
)


class Table(NamedTuple):
    """Cells as text. The first column names the row."""

    header: list[str]
    rows: list[list[str]]


def summary(results: Results, *, brief: bool = False, series: bool | None = None) -> Table:
    """Each arm's utility, and its leakage under the strongest attack.

    Args:
        results: What the study found.
        brief: Keeps only two measures of leakage, to fit a terminal.
        series: True keeps only the arms in a series, and False only the others.
    """
    columns = [(RECORDS, metric) for metric in wording.METRICS]
    if results.data.canaries:
        columns += [(CANARIES, AUC), (CANARIES, TPR_AT_1_PERCENT)]
    if brief:
        columns = [columns[0], columns[-1 if results.headline.group == CANARIES else 1]]
    if any(PEOPLE in arm.worst for arm in results.measured.values()):
        columns.append((PEOPLE, AUC))
    if not brief and any(KNOWN_START in arm.worst for arm in results.measured.values()):
        columns.append((KNOWN_START, AUC))
    utility = wording.utility(results)
    shown = {each.key: each.label for each in wording.utilities(results)}
    if utility.is_clean:
        shown[utility.as_audited.key] = "with canaries" + " %" * utility.measure.is_percentage
    figures = [key for key in [LATEST_TASK_ACCURACY] if _any_has(results, key)]
    header = ["arm", *shown.values(), *(f"{wording.FIGURES[key]} %" for key in figures)] + [
        f"{wording.leakage(group, metric)}{',' * (metric != AUC)} %" for group, metric in columns
    ]
    rows = []
    for name, arm in results.arms.items():
        if series not in (None, bool(arm.series)):
            continue
        if arm.error:
            rows.append([name] + ["failed"] * (len(header) - 1))
        else:
            utilities = (wording.Utility(key).measure.value(arm.utility[key]) for key in shown)
            leakage = (
                wording.percent(arm.worst[group][metric]) if group in arm.worst else ""
                for group, metric in columns
            )
            own = (wording.percent(arm.utility[k]) if k in arm.utility else "" for k in figures)
            rows.append([name, *utilities, *own, *leakage])
    return Table(header, rows)


def _any_has(results: Results, figure: str) -> bool:
    return any(figure in arm.utility for arm in results.measured.values())


def comparisons(results: Results) -> Table:
    """The candidate minus each other arm, with paired intervals."""
    group, metric = results.headline.group, results.headline.metric
    utility = wording.utility(results)
    words = {-1: "leaks less", 0: "no clear difference", 1: "leaks more"}
    rows = [
        [
            name,
            words[direction(difference.leakage[group][metric])],
            wording.points(difference.leakage[group][metric]),
            utility.measure.change(difference.utility[utility.key]),
        ]
        for name, difference in candidate_differences(results).items()
    ]
    changes = [f"Δ {wording.headline(results)}", f"Δ {utility.name}"]
    return Table([f"{results.candidate} against", "verdict", *changes], rows)


def by_attack(results: Results, group: str, metric: str) -> Table:
    """One measure of leakage on one group of records, for every arm and attack."""
    arms = {n: arm.leakage[group] for n, arm in results.measured.items() if group in arm.leakage}
    attacks = list(dict.fromkeys(attack for rates in arms.values() for attack in rates))
    rows = [
        [name, *(wording.percent(rates[a][metric]) if a in rates else "" for a in attacks)]
        for name, rates in arms.items()
    ]
    return Table(["arm", *attacks], rows)


def entanglement(found: Entanglement) -> Table:
    """How far the privacy and learnability scores agree, and how few weights hold them."""
    kinds = {"all weights": found.statistics, **found.by_kind}
    rows = [
        [label, *(wording.number(kind[key]) for kind in kinds.values())]
        for key, label in (
            ("pearson", "Pearson"),
            ("partial_pearson", "Pearson, |w| partialled out"),
            ("spearman", "Spearman"),
            ("partial_spearman", "Spearman, |w| partialled out"),
        )
    ]
    for key, label in (
        ("overlap", "overlap of the top {0}, % (chance: {0})"),
        ("privacy_share", "privacy score in the top {0}, %"),
        ("learnability_share", "learnability score in the top {0}, %"),
    ):
        for rate in (0.001, 0.01, 0.1):
            cells = (wording.percent(kind[f"{key}@{rate}"]) for kind in kinds.values())
            rows.append([label.format(wording.share(rate)), *cells])
    return Table(["", *kinds], rows)
