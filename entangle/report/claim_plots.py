"""A figure for each of the paper's claims, and for DP noise. Leakage is on ordinary records."""

from collections.abc import Callable
from typing import Any

import numpy as np

from entangle.report import canvas, plots
from entangle.report.canvas import Canvas
from entangle.report.findings import (
    BASELINE,
    METHOD,
    Results,
    measured_arms,
    single_arms,
    varies_strength,
)
from entangle.stats.intervals import Figure

_SIDES = {"scratch": ("from scratch", "#0072B2"), "rewind": ("after rewinding", "#D55E00")}
_VIEWS: dict[str, Callable[[Results], Figure]] = {
    "AUC, %": lambda arm: arm["worst"]["records"]["auc"],
    "test accuracy, %": lambda arm: arm["test_accuracy"],
}


def draw(results: Results) -> dict[str, Canvas | None]:
    """By the claim's number, for the claims that were judged."""
    each = {"1": _few, "2": _entangled, "3": _pruning, "4": _location, "5": _against_scratch}
    return {number: each[number](results) for number in results.get("claims", {})}


def noise(results: Results) -> Canvas | None:
    """Leakage and accuracy against ε."""
    private = [a for a in measured_arms(results).values() if a.get("privacy", {}).get("epsilon")]
    if len({arm["privacy"]["epsilon"] for arm in private}) < 2 or not results["utility"].endswith(
        "accuracy"
    ):
        return None
    figure, panels = _both_views(results)
    for axes, read in zip(panels, _VIEWS.values(), strict=True):
        for procedure, (label, color) in _SIDES.items():
            arms = [arm for arm in private if arm["settings"]["procedure"] == procedure]
            if arms := sorted(arms, key=lambda arm: arm["privacy"]["epsilon"]):
                label += " (no end-to-end guarantee)" * (procedure == "rewind")
                xs, ys = [a["privacy"]["epsilon"] for a in arms], canvas.unpack([*map(read, arms)])
                canvas.band(axes, xs, ys, color=color, marker="o", label=label)
        axes.set(xscale="log", xlabel="ε")
        canvas.log_axis(axes.xaxis, "{:g}".format)
    canvas.legend(figure, below=True)
    return figure


def _few(results: Results) -> Canvas | None:
    return plots.sweep(results, ("records", "auc"))


def _entangled(results: Results) -> Canvas:
    found = results["entanglement"]
    kinds = {"all": found, **found["by_kind"]}
    figure, panels = canvas.panels(2, height=3.2)
    shown = (
        {"pearson": "Pearson", "partial_pearson": "with |w| partialled out"},
        {"overlap@0.01": "top 1%", "overlap@0.1": "top 10%"},
    )
    for axes, labels, title in zip(panels, shown, ("correlation", "overlap"), strict=True):
        for offset, (key, label), color in zip(
            (-0.2, 0.2), labels.items(), _SIDES.values(), strict=True
        ):
            places = [i for i, kind in enumerate(kinds.values()) if kind[key]]
            if places:
                values = canvas.unpack([kind[key] for kind in kinds.values() if kind[key]], 1)
                _bars(axes, np.add(places, offset), values, width=0.38, color=color[1], label=label)
        axes.set_xticks(range(len(kinds)), list(kinds))
        axes.set(title=f"{title} of the two scores", ylim=(min(axes.get_ylim()[0], 0), 1.15))
        axes.legend(ncols=2, loc="upper left")
    return figure


def _pruning(results: Results) -> Canvas:
    arms = [a for a in measured_arms(results).values() if a["settings"]["procedure"] == "prune"]
    arms.sort(key=lambda arm: arm["settings"]["rate"])
    figure, panels = _both_views(results)
    for axes, read in zip(panels, _VIEWS.values(), strict=True):
        rates, values = (
            [100 * a["settings"]["rate"] for a in arms],
            canvas.unpack([*map(read, arms)]),
        )
        canvas.band(axes, rates, values, color="#0072B2", marker="o", label="pruned, fine-tuned")
        axes.set(xlabel="weights pruned, %", xticks=rates)
    panels[0].set_ylim(bottom=50)
    panels[1].set_ylim(bottom=0)
    canvas.legend(figure, below=True)
    return figure


def _location(results: Results) -> Canvas:
    singles = single_arms(results)
    names = [n for n in ("remove", "train_critical", METHOD, "no_rewind") if n in singles]
    figure, panels = _both_views(results)
    for axes, read in zip(panels, _VIEWS.values(), strict=True):
        colors = [style["color"] for style in canvas.styles(names).values()]
        _bars(axes, names, canvas.unpack([read(singles[name]) for name in names]), color=colors)
    panels[0].set_ylim(bottom=50)
    canvas.legend(figure, below=True)
    return figure


def _against_scratch(results: Results) -> Canvas:
    arms = [a for a in measured_arms(results).values() if varies_strength(a.get("point", {}))]
    defenses = list(dict.fromkeys(arm["settings"]["defense"] for arm in arms))
    figure, panels = canvas.panels(2, rows=(len(defenses) + 1) // 2, height=3)
    for axes, defense in zip(panels, defenses, strict=False):
        lines = {BASELINE: ("#333333", [results["arms"][BASELINE]])}
        for procedure, (label, color) in _SIDES.items():
            wanted = {"defense": defense, "procedure": procedure}.items()
            lines[label] = color, [arm for arm in arms if wanted <= arm["settings"].items()]
        for label, (color, line) in lines.items():
            if line:
                points = (canvas.unpack([*map(read, line)]) for read in _VIEWS.values())
                canvas.crosses(axes, *points, color=color, marker="o", label=label)
        axes.set(title=defense, xlabel="AUC, %", ylabel="test accuracy, %")
    for axes in panels[len(defenses) :]:
        axes.set_visible(False)
    canvas.legend(figure, below=True)
    return figure


def _both_views(results: Results) -> tuple[Canvas, list[Any]]:
    """Axes for leakage and for accuracy, with the undefended model as a dotted line."""
    figure, panels = canvas.panels(2, height=3.2)
    for axes, (label, read) in zip(panels, _VIEWS.items(), strict=True):
        if baseline := single_arms(results).get(BASELINE):
            axes.axhline(100 * read(baseline)["value"], color="#333333", ls=":", label=BASELINE)
        axes.set(ylabel=label)
    return figure, panels


def _bars(axes: Any, places: Any, values: np.ndarray, **style: Any) -> None:
    axes.bar(places, values[0], yerr=abs(values[1:] - values[0]), error_kw={"lw": 0.9}, **style)
    axes.grid(axis="x", visible=False)
