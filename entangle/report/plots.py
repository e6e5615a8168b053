"""The plots of a study."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from entangle.report import canvas, verdict, wording
from entangle.report.canvas import Canvas
from entangle.report.findings import Findings
from entangle.results import (
    AUC,
    CANARIES,
    RECORDS,
    TPR_AT_1_PERCENT,
    ArmResult,
    Results,
)
from entangle.stats.intervals import Interval


class Quantity(NamedTuple):
    """What an axis shows: its label, how to read it off an arm, and the factor to apply."""

    label: str
    read: Callable[[ArmResult], Interval | None]
    scale: float = 100

    @classmethod
    def leakage(cls, group: str, metric: str) -> "Quantity":
        """A measure of leakage under the strongest attack."""
        return cls(f"{wording.leakage(group, metric)}, %", lambda arm: arm.worst[group][metric])

    @classmethod
    def utility(cls, utility: wording.Utility) -> "Quantity":
        """A measure of utility."""
        return cls(utility.label, lambda arm: arm.utility[utility.key], utility.measure.scale)

    def of(self, arms: Iterable[ArmResult]) -> np.ndarray:
        """The arms' values, lows and highs, as the rows of an array."""
        return canvas.unpack(map(self.read, arms), self.scale)

    def draw_baseline(self, axes: Any, results: Results) -> None:
        """Marks the baseline's value, if the study has a baseline."""
        if name := results.baseline:
            canvas.baseline_level(axes, name, self.of([results.arms[name]])[0, 0])


def roc(found: Findings) -> Canvas | None:
    """Log-log ROC curves: each arm's strongest attack, or each attack if there is one arm."""
    arms = found.results.singles
    if not arms:
        return None
    groups = [group for group in found.curves[next(iter(arms))] if group in (RECORDS, CANARIES)]
    figure, panels = canvas.panels(len(groups), height=3.7)
    for axes, group in zip(panels, groups, strict=True):
        lines: dict[str, np.ndarray] = {}
        for name, arm in arms.items():
            fprs, curves = found.curves[name][group]
            ranked = {a: (r.tpr_at_1_percent or r.auc).value for a, r in arm.leakage[group].items()}
            lines |= (
                curves if len(arms) == 1 else {name: curves[max(ranked, key=ranked.__getitem__)]}
            )
        for name, style in canvas.styles(list(lines), arms).items():
            axes.step(fprs, lines[name], where="post", color=style["color"], lw=1.4, label=name)
        axes.plot([fprs[0], 1], [fprs[0], 1], ":", color="#888888", label="chance")
        axes.axvspan(fprs[0], min(10 * fprs[0], 1), color="#000000", alpha=0.05, lw=0)
        axes.set(xscale="log", yscale="log", xlim=(fprs[0], 1), ylim=(fprs[0], 1.15))
        axes.set(
            title=wording.GROUPS[group], xlabel="false-positive rate", ylabel="true-positive rate"
        )
        canvas.log_axis(axes.xaxis)
        canvas.log_axis(axes.yaxis)
    canvas.legend(figure)
    return figure


def tradeoff(results: Results) -> Canvas | None:
    """Utility against leakage, with a point for each single arm and a line for each series."""
    lines = {name: [arm] for name, arm in results.singles.items()}
    lines |= {n: arms for n, arms in results.series.items() if not _shown_elsewhere(results, arms)}
    if sum(map(len, lines.values())) < 2:
        return None
    headline, first = results.headline, next(iter(lines.values()))[0]
    second = AUC if headline.group == CANARIES else TPR_AT_1_PERCENT
    views = [(headline.group, headline.metric), (RECORDS, second)]
    views = [(group, metric) for group, metric in views if first.worst[group][metric]]
    (figure, panels), utility = canvas.panels(len(views)), wording.utility(results)
    styles = canvas.styles([*results.singles, *results.series], results.singles)
    for axes, (group, metric) in zip(panels, views, strict=True):
        for name, arms in lines.items():
            xs, ys = Quantity.leakage(group, metric).of(arms), Quantity.utility(utility).of(arms)
            canvas.crosses(axes, xs, ys, label=name, **styles[name])
            for arm, x, y in zip(arms, xs[0], ys[0], strict=True):
                _label_point(axes, arm, x, y)
        axes.set(
            title=wording.GROUPS[group],
            ylabel=utility.label,
            xlabel=f"{wording.METRICS[metric]}, %",
        )
        axes.yaxis.set_inverted(not utility.measure.higher_is_better)
    canvas.legend(figure)
    return figure


def _label_point(axes: Any, arm: ArmResult, x: float, y: float) -> None:
    """Writes swept values that are not numbers, such as defenses, since they have no order."""
    if values := [str(value) for value in arm.point.values() if not isinstance(value, int | float)]:
        axes.annotate(", ".join(values), (x, y), (4, 4), textcoords="offset points", size=7)


def _shown_elsewhere(results: Results, series: list[ArmResult]) -> bool:
    """Whether a series belongs to another plot or table, and would only crowd this one."""
    arm = series[0]
    if _sweeps_rewind_rate(arm) and arm.epochs == 0:
        return True
    if results.claims is None:
        return False
    varies_mask = arm.rate is not None and not arm.varies_strength
    in_fifth_claim = "5" in results.claims and sweeps_a_defense(arm) and "defense" not in arm.point
    return varies_mask or in_fifth_claim


def _sweeps_rewind_rate(arm: ArmResult) -> bool:
    return arm.procedure == "rewind" and list(arm.point) == ["rate"]


def sweeps_a_defense(arm: ArmResult) -> bool:
    """Whether an arm's series varies a defense's strength, from scratch or after rewinding."""
    is_defended = arm.procedure in ("scratch", "rewind") and arm.defense != "none"
    return is_defended and arm.varies_strength


def sweep(results: Results, group: str, metric: str) -> Canvas | None:
    """Utility, and one measure of leakage, against the share of weights that were rewound."""
    lines = {
        name: sorted((arm for arm in arms if arm.rewinds), key=lambda arm: arm.point["rate"])
        for name, arms in results.series.items()
        if _sweeps_rewind_rate(arms[0])
    }
    if not any(lines.values()):
        return None
    (figure, panels), styles = canvas.panels(2), canvas.styles(list(lines))
    shown = Quantity.leakage(group, metric), Quantity.utility(wording.utility(results))
    for axes, quantity in zip(panels, shown, strict=True):
        for name, arms in filter(lambda line: line[1], lines.items()):
            rates, dashes = [arm.point["rate"] for arm in arms], "-" if arms[0].epochs else "--"
            canvas.band(axes, rates, quantity.of(arms), ls=dashes, label=name, **styles[name])
        quantity.draw_baseline(axes, results)
        axes.set(xscale="log", xlabel="weights rewound", ylabel=quantity.label)
        canvas.log_axis(axes.xaxis)
    canvas.legend(figure)
    return figure


def weights(found: Findings) -> Canvas | None:
    """The privacy score against the learnability score, and the critical weights by layer."""
    entanglement = found.results.entanglement
    if not found.score_samples or not entanglement:
        return None
    layers, rate = verdict.by_layer(entanglement), entanglement.rate
    figure, (scatter, bars) = canvas.panels(2, height=max(3.6, 0.17 * len(layers)))
    for kind, style in canvas.styles(list(found.score_samples)).items():
        privacy, learnability = found.score_samples[kind][:, (found.score_samples[kind] > 0).all(0)]
        scatter.plot(
            learnability, privacy, ".", ms=3, mew=0, alpha=0.5, color=style["color"], label=kind
        )
    scatter.set(xlabel="learnability score", ylabel="privacy score", title="the two scores")
    if any(len(line.get_xdata()) for line in scatter.lines):
        scatter.set(xscale="log", yscale="log")
        for axis in (scatter.xaxis, scatter.yaxis):
            canvas.log_axis(axis, lambda value: f"1e{round(np.log10(value))}")
    if len(found.score_samples) > 1:
        scatter.legend(markerscale=3, loc="upper left")
    shares = [100 * critical / size for critical, size in layers.values()]
    drawn = bars.barh(list(layers), shares, color="#0072B2", height=0.6)
    counts = [f"{critical:,.0f} of {size:,}" for critical, size in layers.values()]
    bars.bar_label(drawn, counts, padding=3, fontsize=8, bbox={"fc": "white", "lw": 0, "pad": 1})
    bars.axvline(100 * rate, color="#333333", ls=":")
    bars.set(title=f"the top {wording.share(rate)} by layer", xlabel="share of the layer, %")
    bars.set(xlim=(0, 1.45 * max(*shares, 1)))
    bars.grid(axis="y", visible=False)
    bars.invert_yaxis()
    return figure


def frontier(results: Results) -> Canvas | None:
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
    figure, (axes,) = canvas.panels(1, height=4.8)
    figure.set_figwidth(9)
    families = canvas.styles(
        list(dict.fromkeys(arms[name].series or name for name in points)),
        {name: arm for name, arm in arms.items() if not arm.series},
    )
    for name in points:
        family, size = arms[name].series or name, 1.2 * (arms[name].cost_epochs or 1) ** 0.4 + 1
        axes.plot(*points[name], ls="", ms=size, alpha=0.8, label=family, **families[family])
    edge, lowest = [], np.inf
    for name in sorted(points, key=points.__getitem__):
        if points[name][1] < lowest:
            edge.append(points[name])
            lowest = points[name][1]
            epochs = arms[name].cost_epochs
            cost = "" if epochs is None else f"{epochs:.0f}"
            axes.annotate(
                cost, points[name], (-6, -11), textcoords="offset points", ha="right", size=8
            )
    axes.step(*zip(*edge, strict=True), where="post", color="#888888", lw=1, zorder=0)
    axes.axvline(100 * search.budget, color="#333333", ls=":", label="budget")
    if search.choice:
        ring = {"ms": 19, "mfc": "none", "color": "#D55E00", "label": "the choice"}
        axes.plot(*points[search.choice], "o", **ring)
    axes.set(
        xlabel=wording.utility(results).measure.cost_label,
        ylabel="AUC, %" + " in the worst group" * search.worst_group,
    )
    axes.set_xlim(right=min(axes.get_xlim()[1], max(500 * search.budget, 15)))
    canvas.legend(figure)
    for entry in figure.legends[0].get_lines():
        entry.set_markersize(7)
    return figure
