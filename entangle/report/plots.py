"""The plots and charts of a study."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from entangle.measure.assessment import Assessment, assess
from entangle.measure.findings import Findings
from entangle.report import canvas, wording
from entangle.report.additions import Additions
from entangle.report.canvas import GUESSING, Chart, Plot, Row
from entangle.results import (
    AUC,
    CANARIES,
    CLASS_COLUMN,
    KNOWN_START,
    PEOPLE,
    RECORDS,
    TPR_AT_1_PERCENT,
    ArmResult,
    Entanglement,
    Results,
    Role,
)
from entangle.stats.intervals import Interval

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: The arms of each series.
Lines = dict[str, list[ArmResult]]
#: The style of a defense's line, by the procedure that applies it.
SIDES = {
    "scratch": {"label": "from scratch", "color": "#0072B2", "marker": "s"},
    "rewind": {"label": "after rewinding", "color": "#D55E00", "marker": "D"},
}
#: Values that span this factor get a logarithmic axis.
_WIDE = 20
_MOST_TICKS = 7
#: A chart shows at most this many subgroups or layers.
_MOST_SHOWN = 12


class Quantity(NamedTuple):
    """What an axis shows: its label, how to read it off an arm, and the factor to apply."""

    label: str
    read: Callable[[ArmResult], Interval | None]
    scale: float = 100

    @classmethod
    def leakage(cls, group: str, metric: str, words: wording.Group | None = None) -> Quantity:
        """A measure of leakage under the strongest attack. A scenario's group brings its words."""
        label = f"leakage: {(words or wording.GROUPS[group]).label(metric)} (%)"
        return cls(label, lambda arm: arm.worst[group][metric] if group in arm.worst else None)

    @classmethod
    def utility(cls, utility: wording.Utility) -> Quantity:
        """A measure of utility."""
        label = utility.name if utility.measure.is_error else f"{utility.name} (%)"
        return cls(label, lambda arm: arm.utility[utility.key], utility.measure.scale)

    def of(self, arms: Iterable[ArmResult]) -> np.ndarray:
        """The arms' values, lows and highs, as the rows of an array."""
        return canvas.unpack(map(self.read, arms), self.scale)


def crosses(
    axes: Axes, arms: list[ArmResult], across: Quantity, up: Quantity, **style: Any
) -> list[tuple[float, float]]:
    """Draws arms as a line of points with their intervals in both directions, and returns those."""
    xs = across.of(arms)
    ys = up.of(arms)
    errors = {"xerr": abs(xs[1:] - xs[0]), "yerr": abs(ys[1:] - ys[0])}
    axes.errorbar(xs[0], ys[0], **errors, fmt="none", ecolor=style["color"], lw=0.6, alpha=0.55)
    axes.plot(xs[0], ys[0], lw=1.2 if arms[1:] else 0, **style)
    axes.set(xlabel=across.label, ylabel=up.label)
    return list(zip(xs[0], ys[0], strict=True))


def note(axes: Axes, text: str, point: tuple[float, float], color: str) -> None:
    """Labels a point. The label is moved later, to where it covers nothing."""
    if np.isfinite(point).all():
        axes.annotate(text, point, (0, 0), textcoords="offset points", size=7, color=color)


def panels(results: Results, *quantities: Quantity) -> tuple[Plot, list[tuple[Axes, Quantity]]]:
    """A panel for each quantity, with the baseline's value marked.

    By default they are the AUC and the utility of the same models.
    """
    utility = wording.utility(results).as_audited
    quantities = quantities or (Quantity.leakage(RECORDS, AUC), Quantity.utility(utility))
    plot = Plot(len(quantities))
    name = results.baseline
    for axes, quantity in zip(plot.axes, quantities, strict=True):
        axes.set(ylabel=quantity.label)
        if name and quantity.read(results.arms[name]):
            color = canvas.ROLE_COLORS[Role.BASELINE]
            _level(axes, quantity.of([results.arms[name]]), color=color, ls=":", label=name)
    return plot, list(zip(plot.axes, quantities, strict=True))


def featured(results: Results) -> dict[str, ArmResult]:
    """The single arms, and the point of a series that the verdict is about, if any."""
    return results.singles | assess(results).arms


def roc(findings: Findings) -> Plot | None:
    """Log-log ROC curves: each arm's strongest attack, or each attack if there is one arm."""
    arms = featured(findings.results)
    if not arms:
        return None
    groups = [group for group in findings.curves[next(iter(arms))] if group in (RECORDS, CANARIES)]
    plot = Plot(len(groups))
    for axes, group in zip(plot.axes, groups, strict=True):
        lines: dict[str, tuple[np.ndarray, Interval | None]] = {}
        for name, arm in arms.items():
            fprs, curves = findings.curves[name][group]
            rates = arm.leakage[group]
            ranked = {a: (r.tpr_at_1_percent or r.auc).value for a, r in rates.items()}
            shown = {name: max(ranked, key=ranked.__getitem__)}
            if len(arms) == 1:
                shown = {attack: attack for attack in curves}
            lines |= {label: (curves[a], rates[a].tpr_at_1_percent) for label, a in shown.items()}
        styles = _featured_styles(findings.results) if len(arms) > 1 else canvas.styles(list(lines))
        for position, (name, (tprs, _)) in enumerate(lines.items()):
            # The markers take turns, so that those of lines that lie close do not hide each other.
            marked = fprs[0] ** (1 - (np.arange(3) + (position + 0.5) / len(lines)) / 3)
            every = np.searchsorted(fprs, marked).clip(max=len(fprs) - 1)
            axes.step(fprs, tprs, where="post", label=name, markevery=every, **styles[name])
        _, lows, highs = canvas.unpack((tpr for _, tpr in lines.values()), 1)
        colors = [styles[name]["color"] for name in lines]
        axes.vlines([0.01] * len(lines), lows, highs, colors, lw=2.2, alpha=0.5)
        axes.plot([fprs[0], 1], [fprs[0], 1], ":", color="#888888", label="guessing")
        axes.axvspan(fprs[0], min(10 * fprs[0], 1), color="#000000", alpha=0.05, lw=0)
        axes.set(xscale="log", yscale="log", xlim=(fprs[0], 1), ylim=(fprs[0], 1.15))
        axes.set(
            title=wording.GROUPS[group].name,
            xlabel="non-members wrongly named (FPR)",
            ylabel="members found (TPR)",
        )
        canvas.log_axis(axes.xaxis)
        canvas.log_axis(axes.yaxis)
    return plot


def tradeoff(results: Results, additions: Additions) -> Plot | None:
    """Utility against leakage, with a point for each single arm and a line for each series."""
    lines = {name: [arm] for name, arm in results.singles.items()}
    for name, arms in _own_series(results, additions).items():
        if not (_sweeps_rewind_rate(arms[0]) and arms[0].epochs == 0):  # They would crowd it.
            lines[name] = arms
    if sum(map(len, lines.values())) < 2:
        return None
    headline = results.headline
    first = next(iter(lines.values()))[0]
    second = AUC if headline.group == CANARIES else TPR_AT_1_PERCENT
    views = [(headline.group, headline.metric), (RECORDS, second)]
    views = [(group, metric) for group, metric in views if first.worst[group][metric]]
    plot = Plot(len(views))
    utility = wording.utility(results)
    up = Quantity.utility(utility)
    styles = canvas.arm_styles(results)
    sweeps = {sweep.series: sweep for sweep in assess(results).sweeps}
    for axes, (group, metric) in zip(plot.axes, views, strict=True):
        across = Quantity.leakage(group, metric)
        for name, arms in lines.items():
            points = crosses(axes, arms, across, up, label=name, **styles[name])
            for arm, point in zip(arms, points, strict=True):
                # Only one series has room for its numbers. Other values have no order to go by.
                is_numbered = list(sweeps) == [name] and len(arms) <= _MOST_SHOWN
                values = [
                    wording.share(value) if _sweeps_rewind_rate(arm) else str(value)
                    for value in arm.point.values()
                    if is_numbered or not isinstance(value, int | float)
                ]
                if values:
                    note(axes, wording.shortened(", ".join(values)), point, styles[name]["color"])
        _mark_constant(axes, results, utility)
        axes.yaxis.set_inverted(utility.measure.is_error)
    return plot


def scores(findings: Findings) -> Plot | None:
    """The privacy score against the learnability score, for a sample of one model's weights."""
    positive = {kind: both[:, (both > 0).all(0)] for kind, both in findings.score_samples.items()}
    if not any(both.size for both in positive.values()):
        return None
    plot = Plot()
    (axes,) = plot.axes
    for kind, style in canvas.styles(list(positive)).items():
        privacy, learnability = positive[kind]
        axes.plot(
            learnability, privacy, ls="", label=f"{kind} layers", ms=1.5, mew=0, alpha=0.5, **style
        )
    axes.set(xlabel="learnability score", ylabel="privacy score", xscale="log", yscale="log")
    for axis in (axes.xaxis, axes.yaxis):
        canvas.log_axis(axis, lambda value: f"1e{round(np.log10(value))}")
    return plot


def frontier(results: Results) -> Plot | None:
    """A search's candidates: leakage against lost utility, with their training cost as size."""
    search = results.frontier
    if not search:
        return None
    arms = search.candidates
    points = {
        n: (100 * a.cost.value, 100 * a.leak.value) for n, a in arms.items() if a.cost and a.leak
    }
    if not points:
        return None
    plot = Plot()
    (axes,) = plot.axes
    families = canvas.styles(
        list(dict.fromkeys(arms[name].series or name for name in points)),
        {name: arm for name, arm in arms.items() if not arm.series},
    )
    for name in points:
        family = arms[name].series or name
        size = 0.6 * (arms[name].cost_epochs or 1) ** 0.4 + 1.5
        (point,) = axes.plot(*points[name], ls="", ms=size, alpha=0.8, label=family)
        point.update(families[family])
    xs = canvas.unpack(arms[name].cost for name in points)
    ys = canvas.unpack(arms[name].leak for name in points)
    axes.hlines(ys[0], xs[1], xs[2], "#bbbbbb", lw=0.5, zorder=1)
    axes.vlines(xs[0], ys[1], ys[2], "#bbbbbb", lw=0.5, zorder=1)
    edge = []
    lowest = np.inf
    for name in sorted(points, key=points.__getitem__):
        if points[name][1] < lowest:
            edge.append(points[name])
            lowest = points[name][1]
    axes.step(*zip(*edge, strict=True), where="post", color="#888888", lw=1, zorder=0)
    axes.axvline(100 * search.budget, color="#333333", ls=":", label="budget")
    if search.max_auc:
        axes.axhline(100 * search.max_auc, color="#333333", ls="--", lw=0.8, label="limit")
    if search.choice:
        color = canvas.ROLE_COLORS[Role.CANDIDATE]
        axes.plot(*points[search.choice], "o", ms=12, mfc="none", color=color, label="the choice")
    axes.set(
        xlabel=wording.utility(results).measure.cost_label,
        ylabel=f"leakage: {wording.search_leakage(results)} (%)",
    )
    axes.set_xlim(right=min(axes.get_xlim()[1], max(500 * search.budget, 15)))
    return plot


def reliability(results: Results) -> Plot | None:
    """How often the probabilities of a search's baseline and choice came true."""
    by_arm = results.frontier.reliability if results.frontier else {}
    if not by_arm:
        return None
    plot = Plot()
    (axes,) = plot.axes
    styles = canvas.arm_styles(results)
    for name, each in by_arm.items():
        predicted = [100 * chance for chance in each.predicted]
        canvas.band(axes, predicted, canvas.unpack(each.observed), label=name, **styles[name])
    ends = axes.get_xlim()
    axes.plot(ends, ends, ":", color="#888888", label="perfect")
    whose = "the predicted class" if each.of_class is None else wording.quoted(each.of_class)
    axes.set(xlabel=f"probability of {whose} (%)", ylabel="how often it came true (%)")
    return plot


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
    plot, shown = panels(results)
    for procedure in dict.fromkeys(arm.procedure or "" for _, arm in private):
        style = dict(SIDES.get(procedure, {"label": procedure, "color": "#009E73", "marker": "o"}))
        line = [pair for pair in private if pair[1].procedure == procedure]
        epsilons, arms = zip(*line, strict=True)
        if any(arm.privacy.covers == "fine-tuning" for arm in arms):
            style["label"] += " (no end-to-end guarantee)"
        for axes, quantity in shown:
            canvas.band(axes, epsilons, quantity.of(arms), **style)
    for axes in plot.axes:
        axes.set(xscale="log", xlabel="ε")
        _mark_values(axes, [epsilon for epsilon, _ in private], "{:.3g}".format)
    return plot


def rewinding(results: Results, leakage: Quantity, additions: Additions) -> Plot | None:
    """The series that vary the share of weights rewound."""
    lines = {
        name: [arm for arm in arms if arm.rewinds]
        for name, arms in _own_series(results, additions).items()
        if _sweeps_rewind_rate(arms[0]) and any(arm.rewinds for arm in arms)
    }
    if not lines:
        return None
    plot = _curves(results, lines, "rate", leakage, additions)
    for axes in plot.axes:
        axes.set(xscale="log", xlabel="weights rewound")
        _mark_values(axes, _values(lines, "rate"), wording.share)
    return plot


def sweeps(results: Results, leakage: Quantity, additions: Additions) -> dict[str, Plot]:
    """By setting, the other series that vary just one number. ε has a plot of its own."""
    by_setting: dict[str, Lines] = {}
    for name, arms in _own_series(results, additions).items():
        setting, *others = arms[0].point
        is_numeric = all(type(arm.point[setting]) in (int, float) for arm in arms)
        is_drawn = _sweeps_rewind_rate(arms[0]) or setting == "epsilon"
        if is_numeric and arms[1:] and not others and not is_drawn:
            by_setting.setdefault(setting, {})[name] = arms
    plots = {}
    for setting, lines in by_setting.items():
        plots[setting] = _curves(results, lines, setting, leakage, additions)
        values = _values(lines, setting)
        for axes in plots[setting].axes:
            axes.set(xlabel=wording.shortened(setting))
            if values[0] > 0 and values[-1] >= _WIDE * values[0]:
                axes.set(xscale="log")
                _mark_values(axes, values, "{:g}".format)
            elif all(type(value) is int for value in values):
                axes.locator_params("x", integer=True)
    return plots


def leakage(results: Results) -> dict[str, Chart]:
    """By name, the featured arms' headline figure, and their other main AUCs."""
    views = [(results.headline.group, results.headline.metric)]
    views += [(group, AUC) for group in (RECORDS, PEOPLE, KNOWN_START)]
    styles = _featured_styles(results)
    arms = featured(results)
    charts = {}
    for group, metric in dict.fromkeys(views):
        shares = {n: arm.worst[group][metric] for n, arm in arms.items() if group in arm.worst}
        rows = [Row(name, share, styles[name]["color"]) for name, share in shares.items() if share]
        if rows:
            whose = "by person" if group == PEOPLE else f"on {wording.GROUPS[group].name}"
            title = f"{wording.METRICS[metric]} {whose}, %"
            axis = Quantity.leakage(group, metric).label
            charts[f"leakage {group}"] = Chart(title, rows, GUESSING[metric], axis=axis)
    return charts


def subgroups(assessment: Assessment) -> Chart | None:
    """The subgroups in which the baseline or the judged arm has its highest AUCs."""
    results = assessment.results
    arms = {name: arm.subgroups for name, arm in assessment.arms.items()}
    highest: dict[tuple[str, str], float] = {}
    for measured in arms.values():
        for subgroup, rates in measured.items():
            highest[subgroup] = max(rates.auc.value, highest.get(subgroup, 0))
    if not highest:
        return None
    styles = canvas.arm_styles(results)
    rows = []
    colors = {name: styles[results.arms[name].series or name]["color"] for name in arms}
    for column, value in sorted(highest, key=lambda key: -highest[key])[:_MOST_SHOWN]:
        label = f"{'class' if column == CLASS_COLUMN else column}: {value}"
        names = [name for name in arms if (column, value) in arms[name]]
        for name in names:
            auc = arms[name][column, value].auc
            rows.append(Row(label, auc, colors[name], continued=name != names[0]))
    legend = tuple(canvas.Key(name, color) for name, color in colors.items() if len(arms) > 1)
    shown = "each group"
    if len(highest) > _MOST_SHOWN:
        shown = f"the {_MOST_SHOWN} most exposed of {len(highest):,} groups"
    return Chart(f"AUC within {shown}, %", rows, GUESSING[AUC], legend, "leakage: AUC (%)")


def layers(entanglement: Entanglement) -> Chart | None:
    """The share of each layer that is critical, for the layers with the most such weights."""
    counts = entanglement.by_layer
    most = sorted(counts, key=lambda name: -counts[name][0])[:_MOST_SHOWN]
    rows = []
    for name, (critical, size) in counts.items():
        share = Interval(critical / size, critical / size, critical / size)
        if name in most:
            rows.append(Row(name, share, "#0072B2", f"{critical:,.0f} of {size:,}"))
    which = f"the {_MOST_SHOWN} layers with the most" if len(counts) > _MOST_SHOWN else "each layer"
    words = {"axis": "critical weights in the layer (%)", "chance_name": "a random choice"}
    return (
        Chart(f"Critical weights in {which}", rows, entanglement.rate, (), **words)
        if rows
        else None
    )


def _featured_styles(results: Results) -> dict[str, dict[str, Any]]:
    styles = canvas.arm_styles(results)
    return {name: styles[arm.series or name] for name, arm in featured(results).items()}


def _level(axes: Axes, value: np.ndarray, **style: Any) -> None:
    """One arm's figure as a line across a panel, with its interval shaded."""
    axes.axhspan(value[1, 0], value[2, 0], color=style["color"], alpha=0.08, lw=0)
    axes.axhline(value[0, 0], **style)
    axes.use_sticky_edges = False


def _mark_constant(axes: Axes, results: Results, utility: wording.Utility) -> None:
    """Shows the utility of ignoring the inputs, if some arm comes near it."""
    constant = results.constant.get(utility.as_audited.key)
    low, high = axes.get_ylim()
    if constant and abs(utility.measure.scale * constant.value - (low + high) / 2) < high - low:
        level = utility.measure.scale * constant.value
        axes.axhline(level, color="#888888", lw=0.8, ls="--", label="a constant prediction")


def _own_series(results: Results, additions: Additions) -> Lines:
    return {name: arms for name, arms in results.series.items() if name not in additions.plotted}


def _sweeps_rewind_rate(arm: ArmResult) -> bool:
    """Whether an arm's series varies the share of weights that are rewound, and nothing else."""
    return arm.procedure == "rewind" and list(arm.point) == ["rate"]


def _curves(
    results: Results, lines: Lines, setting: str, leakage: Quantity, additions: Additions
) -> Plot:
    further = [Quantity.leakage(key, AUC, words) for key, words in additions.groups.items()]
    further += [_figure(key, label) for key, label in additions.figures.items()]
    further = [each for each in further if any(each.read(arms[0]) for arms in lines.values())]
    plot, shown = panels(results, leakage, Quantity.utility(wording.utility(results)), *further)
    styles = canvas.arm_styles(results)
    picked = (results.arms[s.best] for s in assess(results).sweeps if s.best)
    best = [arm for arm in picked if arm in lines.get(arm.series or "", [])]
    # Fine-tuning alone is what a sweep of rates must beat.
    unrewound = {n: a for n, a in results.singles.items() if a.has(procedure="rewind", rate=0)}
    if not any(_sweeps_rewind_rate(arms[0]) for arms in lines.values()):
        unrewound = {}
    for axes, quantity in shown:
        for name, unordered in lines.items():
            arms = sorted(unordered, key=lambda arm: arm.point[setting])
            dashes = "--" if all(arm.epochs == 0 for arm in arms) else "-"
            values = [arm.point[setting] for arm in arms]
            canvas.band(axes, values, quantity.of(arms), ls=dashes, label=name, **styles[name])
        for name, arm in unrewound.items():
            if quantity.read(arm):
                _level(axes, quantity.of([arm]), color=styles[name]["color"], ls="-.", label=name)
        if best:
            places = [arm.point[setting] for arm in best]
            ys = quantity.of(best)[0]
            axes.plot(places, ys, "ko", ms=9, mew=0.8, mfc="none", label=f"best {setting}")
    _mark_constant(plot.axes[1], results, wording.utility(results))
    return plot


def _figure(key: str, label: str) -> Quantity:
    return Quantity(f"{label} (%)", lambda arm: arm.utility.get(key))


def _values(lines: Lines, setting: str) -> list[float]:
    return sorted({arm.point[setting] for arms in lines.values() for arm in arms})


def _mark_values(axes: Axes, values: list[float], label: Callable[[float], str]) -> None:
    """Labels a logarithmic axis at the values that were tried, as many as there is room for."""
    ticks = values[:1]
    room = (values[-1] / values[0]) ** (1 / _MOST_TICKS)
    for value in values[1:]:
        if value >= room * ticks[-1] > ticks[-1]:
            ticks.append(value)
    axes.set_xticks(ticks)
    canvas.log_axis(axes.xaxis, label)
