"""A figure for each of the paper's claims, and for DP noise. Leakage is on ordinary records."""

from typing import Any

import numpy as np

from entangle.report import canvas, plots, sweep_plots, wording
from entangle.report.canvas import Plot
from entangle.report.plots import Quantity
from entangle.results import AUC, RECORDS, Results, Role

_SIDES = {"scratch": ("from scratch", "#0072B2"), "rewind": ("after rewinding", "#D55E00")}
_PRIVATE = _SIDES | {"federated": ("federated", "#009E73")}


def draw(results: Results) -> dict[str, Plot | None]:
    """A plot for each claim that was judged, by the claim's number."""
    each = {"1": _few, "2": _entangled, "3": _pruning, "4": _location, "5": _against_scratch}
    return {number: each[number](results) for number in results.claims or {}}


def noise(results: Results) -> Plot | None:
    """Leakage and utility against ε, if the study has at least two values of ε."""
    private = [
        (arm.privacy.epsilon, arm)
        for arm in results.measured.values()
        if arm.privacy and arm.privacy.epsilon
    ]
    if len({epsilon for epsilon, _ in private}) < 2:
        return None
    private.sort(key=lambda pair: pair[0])
    plot = _leakage_and_utility(results)
    for axes, quantity in zip(plot.axes, _quantities(results), strict=True):
        for procedure, (label, color) in _PRIVATE.items():
            if line := [pair for pair in private if pair[1].procedure == procedure]:
                label += " (no end-to-end guarantee)" * (procedure == "rewind")
                epsilons, arms = zip(*line, strict=True)
                canvas.band(axes, epsilons, quantity.of(arms), color=color, marker="o", label=label)
        axes.set(xscale="log", xlabel="ε")
        canvas.log_axis(axes.xaxis, "{:g}".format)
    return plot


def location_caption(results: Results) -> str:
    """Says what each arm in the plot of the fourth claim does with the critical weights."""
    arms = {name: results.arms[name] for name in _location_arms(results)}
    parts = [
        f"{n} sets the weights to zero" for n, arm in arms.items() if arm.procedure == "remove"
    ]
    critical, rest = (
        next((name for name, arm in arms.items() if arm.rewinds and arm.has(train=part)), None)
        for part in ("critical", "rest")
    )
    if critical:
        others = f", and {rest} only the others" if rest else ""
        parts.append(f"{critical} trains only the rewound weights{others}")
    elif rest:
        parts.append(f"{rest} rewinds them and trains only the others")
    return f"The same mask and the same fine-tuning. {'; '.join(parts)}."


def _few(results: Results) -> Plot | None:
    return sweep_plots.rewinding(results, RECORDS, AUC)


def _entangled(results: Results) -> Plot | None:
    found = results.entanglement
    if not found:
        return None
    kinds = {"all": found.statistics, **found.by_kind}
    plot = Plot(2)
    shown = (
        {"pearson": "Pearson", "partial_pearson": "with |w| partialled out"},
        {"overlap@0.01": "top 1%", "overlap@0.1": "top 10%"},
    )
    for axes, labels, title in zip(plot.axes, shown, ("correlation", "overlap"), strict=True):
        for offset, (key, label), color in zip(
            (-0.2, 0.2), labels.items(), _SIDES.values(), strict=True
        ):
            places = [i for i, kind in enumerate(kinds.values()) if kind[key]]
            if places:
                values = canvas.unpack([kind[key] for kind in kinds.values() if kind[key]], 1)
                _bars(axes, np.add(places, offset), values, width=0.38, color=color[1], label=label)
        axes.set_xticks(range(len(kinds)), list(kinds))
        axes.set(title=f"{title} of the two scores", ylim=(min(axes.get_ylim()[0], 0), 1.15))
        axes.legend(ncols=2, loc="upper left", frameon=False, fontsize=9)
    return plot


def _pruning(results: Results) -> Plot:
    arms = [arm for arm in results.measured.values() if arm.procedure == "prune"]
    arms.sort(key=lambda arm: arm.rate or 0)
    rates = [100 * (arm.rate or 0) for arm in arms]
    plot = _leakage_and_utility(results)
    for axes, quantity in zip(plot.axes, _quantities(results), strict=True):
        values = quantity.of(arms)
        canvas.band(axes, rates, values, color="#0072B2", marker="o", label="pruned, fine-tuned")
        axes.set(xlabel="weights pruned, %", xticks=rates)
    plot.axes[0].set_ylim(bottom=50)
    plot.axes[1].set_ylim(bottom=0)
    return plot


def _location_arms(results: Results) -> list[str]:
    """The candidate, beside arms that remove the critical weights, retrain them or keep them."""

    def first(**settings: Any) -> str | None:
        return next((name for name, arm in results.singles.items() if arm.has(**settings)), None)

    names = (
        first(procedure="remove"),
        first(procedure="rewind", train="critical"),
        results.candidate,
        first(procedure="rewind", rate=0),
    )
    return list(dict.fromkeys(filter(None, names)))


def _location(results: Results) -> Plot:
    names = _location_arms(results)
    colors = [style["color"] for style in canvas.styles(names, results.singles).values()]
    plot = _leakage_and_utility(results)
    for axes, quantity in zip(plot.axes, _quantities(results), strict=True):
        _bars(axes, range(len(names)), quantity.of(results.arms[n] for n in names), color=colors)
        axes.set_xticks(range(len(names)), names, size=8)
    plot.axes[0].set_ylim(bottom=50)
    return plot


def _against_scratch(results: Results) -> Plot:
    arms = [arm for arm in results.measured.values() if plots.sweeps_a_defense(arm)]
    defenses = list(dict.fromkeys(arm.defense for arm in arms))
    leakage, utility = _quantities(results)
    plot = Plot(len(defenses))
    for axes, defense in zip(plot.axes, defenses, strict=True):
        lines = [
            (label, color, [arm for arm in arms if arm.has(defense=defense, procedure=procedure)])
            for procedure, (label, color) in _SIDES.items()
        ]
        if name := results.baseline:
            lines.insert(0, (name, canvas.ROLE_COLORS[Role.BASELINE], [results.arms[name]]))
        for label, color, line in lines:
            if line:
                points = leakage.of(line), utility.of(line)
                canvas.crosses(axes, *points, color=color, marker="o", label=label)
        axes.set(title=defense, xlabel=leakage.label, ylabel=utility.label)
    return plot


def _quantities(results: Results) -> tuple[Quantity, Quantity]:
    """The leakage and the utility that claims are judged by, both from the same models."""
    return Quantity.leakage(RECORDS, AUC), Quantity.utility(wording.utility(results).as_audited)


def _leakage_and_utility(results: Results) -> Plot:
    """A panel for each of `_quantities`, with the baseline as a dotted line."""
    plot = Plot(2)
    for axes, quantity in zip(plot.axes, _quantities(results), strict=True):
        quantity.draw_baseline(axes, results)
        axes.set(ylabel=quantity.label)
    return plot


def _bars(axes: Any, places: Any, values: np.ndarray, **style: Any) -> None:
    axes.bar(places, values[0], yerr=abs(values[1:] - values[0]), error_kw={"lw": 0.9}, **style)
    axes.grid(axis="x", visible=False)
