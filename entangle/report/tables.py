"""The tables that the terminal and the page share."""

from typing import NamedTuple

from entangle.report import wording
from entangle.report.findings import CLEAN, METHOD, Results, measured_arms
from entangle.report.verdict import direction


class Table(NamedTuple):
    """Cells as text. The first column names the row."""

    header: list[str]
    rows: list[list[str]]


def summary(results: Results, *, brief: bool = False, series: bool | None = None) -> Table:
    """Each arm's accuracy and worst-case leakage.

    `brief` fits a terminal, and `series` keeps only the arms in a series, or only the others.
    """
    columns = [("records", metric) for metric in wording.METRICS]
    if results["data"]["canaries"]:
        columns += [("canaries", "auc"), ("canaries", "tpr@0.01")]
    if brief:
        columns = [columns[0], columns[-1 if results["headline"]["group"] == "canaries" else 1]]
    utility = wording.utility(results)
    shown = {utility.key: utility.label}
    if utility.key.startswith(CLEAN):
        shown[utility.key.removeprefix(CLEAN)] = "with canaries %"
    header = ["arm", *shown.values()] + [
        f"{wording.measure(group, metric)}{',' * (metric != 'auc')} %" for group, metric in columns
    ]
    rows = []
    for name, arm in results["arms"].items():
        if series not in (None, "point" in arm):
            continue
        if "error" in arm:
            rows.append([name] + ["failed"] * (len(header) - 1))
        else:
            leakage = (wording.percent(arm["worst"][group][metric]) for group, metric in columns)
            rows.append([name, *(utility.value(arm[key]) for key in shown), *leakage])
    return Table(header, rows)


def comparisons(results: Results) -> Table:
    """Rewinding minus each other arm, with paired intervals."""
    group, metric = results["headline"]["group"], results["headline"]["metric"]
    utility = wording.utility(results)
    words = {-1: "leaks less", 0: "no clear difference", 1: "leaks more"}
    rows = [
        [
            name,
            words[direction(rival[group][metric])],
            wording.points(rival[group][metric]),
            utility.change(rival[utility.key]),
        ]
        for name, rival in results["comparisons"].get(METHOD, {}).items()
    ]
    return Table(
        [f"{METHOD} against", "verdict", f"Δ {wording.headline(results)}", f"Δ {utility.name}"],
        rows,
    )


def by_attack(results: Results, group: str, metric: str) -> Table:
    """One metric for every arm and attack."""
    arms = {name: arm for name, arm in measured_arms(results).items() if group in arm}
    attacks = list(dict.fromkeys(attack for arm in arms.values() for attack in arm[group]))
    rows = [
        [
            name,
            *(wording.percent(arm[group][a][metric]) if a in arm[group] else "" for a in attacks),
        ]
        for name, arm in arms.items()
    ]
    return Table(["arm", *attacks], rows)


def entanglement(results: Results) -> Table:
    """The two scores' agreement and concentration, whole and by layer kind."""
    found = results["entanglement"]
    kinds = {"all weights": found, **found["by_kind"]}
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
