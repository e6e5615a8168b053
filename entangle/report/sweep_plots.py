"""Sweeps as curves: leakage and utility against the setting that a series varies."""

from collections.abc import Callable
from typing import Any

from entangle.report import canvas, plain, wording
from entangle.report.canvas import Plot
from entangle.report.plots import Quantity, sweeps_rewind_rate
from entangle.results import AUC, LATEST_TASK_ACCURACY, SERVER, ArmResult, Results

Lines = dict[str, list[ArmResult]]
#: Values that span this factor get a logarithmic axis.
_WIDE = 20
_MOST_TICKS = 7


def rewinding(results: Results, group: str, metric: str) -> Plot | None:
    """The series that vary the share of weights rewound."""
    lines = {
        name: rewound
        for name, arms in results.series.items()
        if sweeps_rewind_rate(arms[0]) and (rewound := [arm for arm in arms if arm.rewinds])
    }
    if not lines:
        return None
    plot = _curves(results, lines, "rate", Quantity.leakage(group, metric))
    for axes in plot.axes:
        axes.set(xscale="log", xlabel="weights rewound")
        _mark_values(axes, lines, "rate", wording.share)
    return plot


def other_settings(results: Results) -> dict[str, Plot]:
    """By setting, the other series that vary just one number. ε has a plot of its own."""
    by_setting: dict[str, Lines] = {}
    for name, arms in results.series.items():
        (setting, *others), values = arms[0].point, [v for a in arms for v in a.point.values()]
        is_numeric = all(type(value) in (int, float) for value in values)
        is_drawn = sweeps_rewind_rate(arms[0]) or setting == "epsilon"
        if is_numeric and arms[1:] and not others and not is_drawn:
            by_setting.setdefault(setting, {})[name] = arms
    return {setting: _against(results, lines, setting) for setting, lines in by_setting.items()}


def _against(results: Results, lines: Lines, setting: str) -> Plot:
    leakage = Quantity.leakage(results.headline.group, results.headline.metric)
    plot, values = _curves(results, lines, setting, leakage), _values(lines, setting)
    for axes in plot.axes:
        axes.set(xlabel=plain.shortened(setting))
        if values[0] > 0 and values[-1] >= _WIDE * values[0]:
            axes.set(xscale="log")
            _mark_values(axes, lines, setting, "{:g}".format)
        elif all(type(value) is int for value in values):
            axes.xaxis.get_major_locator().set_params(integer=True)
    return plot


def _curves(results: Results, lines: Lines, setting: str, leakage: Quantity) -> Plot:
    quantities = [leakage, Quantity.utility(wording.utility(results))]
    further = Quantity.leakage(SERVER, AUC), Quantity.figure(LATEST_TASK_ACCURACY)
    quantities += [each for each in further if any(each.read(a[0]) for a in lines.values())]
    plot, styles = Plot(len(quantities)), canvas.arm_styles(results)
    for axes, quantity in zip(plot.axes, quantities, strict=True):
        for name, unordered in lines.items():
            arms = sorted(unordered, key=lambda arm: arm.point[setting])
            dashes = "--" if all(arm.epochs == 0 for arm in arms) else "-"
            values = [arm.point[setting] for arm in arms]
            canvas.band(axes, values, quantity.of(arms), ls=dashes, label=name, **styles[name])
        quantity.draw_baseline(axes, results)
        axes.set(ylabel=quantity.label)
    return plot


def _values(lines: Lines, setting: str) -> list[float]:
    return sorted({arm.point[setting] for arms in lines.values() for arm in arms})


def _mark_values(axes: Any, lines: Lines, setting: str, label: Callable[[float], str]) -> None:
    """Labels a logarithmic axis at the values that were tried, as many as there is room for."""
    values = _values(lines, setting)
    ticks, room = values[:1], (values[-1] / values[0]) ** (1 / _MOST_TICKS)
    for value in values[1:]:
        if value >= room * ticks[-1]:
            ticks.append(value)
    axes.set_xticks(ticks)
    canvas.log_axis(axes.xaxis, label)
