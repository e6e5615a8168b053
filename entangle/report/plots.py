"""The plots of a study."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from entangle.measure.findings import Findings
from entangle.report import canvas, plain, wording
from entangle.report.canvas import Plot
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
        label = f"{wording.leakage(group, metric)}, %"
        return cls(label, lambda arm: arm.worst[group][metric] if group in arm.worst else None)

    @classmethod
    def figure(cls, key: str) -> "Quantity":
        """A share that only some arms have."""
        return cls(f"{wording.FIGURES[key]}, %", lambda arm: arm.utility.get(key))

    @classmethod
    def utility(cls, utility: wording.Utility) -> "Quantity":
        """A measure of utility."""
        return cls(utility.label, lambda arm: arm.utility[utility.key], utility.measure.scale)

    def of(self, arms: Iterable[ArmResult]) -> np.ndarray:
        """The arms' values, lows and highs, as the rows of an array."""
        return canvas.unpack(map(self.read, arms), self.scale)

    def draw_baseline(self, axes: Any, results: Results) -> None:
        """Marks the baseline's value, if the study has a baseline."""
        if (name := results.baseline) and self.read(results.arms[name]):
            canvas.baseline_level(axes, name, self.of([results.arms[name]])[0, 0])


def roc(found: Findings) -> Plot | None:
    """Log-log ROC curves: each arm's strongest attack, or each attack if there is one arm."""
    arms = found.results.singles
    if not arms:
        return None
    groups = [group for group in found.curves[next(iter(arms))] if group in (RECORDS, CANARIES)]
    plot = Plot(len(groups))
    for axes, group in zip(plot.axes, groups, strict=True):
        lines: dict[str, np.ndarray] = {}
        for name, arm in arms.items():
            fprs, curves = found.curves[name][group]
            ranked = {a: (r.tpr_at_1_percent or r.auc).value for a, r in arm.leakage[group].items()}
            lines |= (
                curves if len(arms) == 1 else {name: curves[max(ranked, key=ranked.__getitem__)]}
            )
        for name, style in canvas.styles(list(lines), arms).items():
            axes.step(fprs, lines[name], where="post", color=style["color"], lw=1.4, label=name)
        axes.plot([fprs[0], 1], [fprs[0], 1], ":", color="#888888", label="guessing")
        axes.axvspan(fprs[0], min(10 * fprs[0], 1), color="#000000", alpha=0.05, lw=0)
        axes.set(xscale="log", yscale="log", xlim=(fprs[0], 1), ylim=(fprs[0], 1.15))
        axes.set(
            title=wording.GROUPS[group],
            xlabel="non-members wrongly named (FPR)",
            ylabel="members found (TPR)",
        )
        canvas.log_axis(axes.xaxis)
        canvas.log_axis(axes.yaxis)
    return plot


def tradeoff(results: Results) -> Plot | None:
    """Utility against leakage, with a point for each single arm and a line for each series."""
    lines = {name: [arm] for name, arm in results.singles.items()}
    lines |= {n: arms for n, arms in results.series.items() if not _shown_elsewhere(results, arms)}
    if sum(map(len, lines.values())) < 2:
        return None
    headline, first = results.headline, next(iter(lines.values()))[0]
    second = AUC if headline.group == CANARIES else TPR_AT_1_PERCENT
    views = [(headline.group, headline.metric), (RECORDS, second)]
    views = [(group, metric) for group, metric in views if first.worst[group][metric]]
    plot, utility = Plot(len(views)), wording.utility(results)
    styles = canvas.arm_styles(results)
    for axes, (group, metric) in zip(plot.axes, views, strict=True):
        for name, arms in lines.items():
            xs, ys = Quantity.leakage(group, metric).of(arms), Quantity.utility(utility).of(arms)
            canvas.crosses(axes, xs, ys, label=name, **styles[name])
            for arm, x, y in zip(arms, xs[0], ys[0], strict=True):
                _label_point(axes, arm, x, y)
        axes.set(
            title=wording.GROUPS[group],
            ylabel=utility.label,
            xlabel=f"leakage: {wording.METRICS[metric]}, %",
        )
        axes.yaxis.set_inverted(not utility.measure.higher_is_better)
    return plot


def _label_point(axes: Any, arm: ArmResult, x: float, y: float) -> None:
    """Writes swept values that are not numbers, such as defenses, since they have no order."""
    if values := [str(value) for value in arm.point.values() if not isinstance(value, int | float)]:
        axes.annotate(
            plain.shortened(", ".join(values)), (x, y), (4, 4), textcoords="offset points", size=7
        )


def _shown_elsewhere(results: Results, series: list[ArmResult]) -> bool:
    """Whether a series belongs to another plot or table, and would only crowd this one."""
    arm = series[0]
    if sweeps_rewind_rate(arm) and arm.epochs == 0:
        return True
    if results.claims is None:
        return False
    varies_mask = arm.rate is not None and not arm.varies_strength
    in_fifth_claim = "5" in results.claims and sweeps_a_defense(arm) and "defense" not in arm.point
    return varies_mask or in_fifth_claim


def sweeps_rewind_rate(arm: ArmResult) -> bool:
    """Whether an arm's series varies the share of weights that are rewound, and nothing else."""
    return arm.procedure == "rewind" and list(arm.point) == ["rate"]


def sweeps_a_defense(arm: ArmResult) -> bool:
    """Whether an arm's series varies a defense's strength, from scratch or after rewinding."""
    is_defended = arm.procedure in ("scratch", "rewind") and arm.defense != "none"
    return is_defended and arm.varies_strength


def scores(found: Findings) -> Plot | None:
    """The privacy score against the learnability score, for a sample of one model's weights."""
    positive = {kind: both[:, (both > 0).all(0)] for kind, both in found.score_samples.items()}
    if not any(both.size for both in positive.values()):
        return None
    plot = Plot()
    (axes,) = plot.axes
    for kind, style in canvas.styles(list(positive)).items():
        privacy, learnability = positive[kind]
        dots = {"ms": 1.6, "mew": 0, "alpha": 0.5, "color": style["color"]}
        axes.plot(learnability, privacy, "o", label=kind, **dots)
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
        family, size = arms[name].series or name, 0.9 * (arms[name].cost_epochs or 1) ** 0.4 + 2
        axes.plot(*points[name], ls="", ms=size, alpha=0.8, label=family, **families[family])
    edge, lowest = [], np.inf
    for name in sorted(points, key=points.__getitem__):
        if points[name][1] < lowest:
            edge.append(points[name])
            lowest = points[name][1]
    axes.step(*zip(*edge, strict=True), where="post", color="#888888", lw=1, zorder=0)
    axes.axvline(100 * search.budget, color="#333333", ls=":", label="budget")
    if search.choice:
        ring = {"ms": 16, "mfc": "none", "color": "#D55E00", "label": "the choice"}
        axes.plot(*points[search.choice], "o", **ring)
    axes.set(
        xlabel=wording.utility(results).measure.cost_label,
        ylabel="leakage: AUC, %" + " in the worst group" * search.worst_group,
    )
    axes.set_xlim(right=min(axes.get_xlim()[1], max(500 * search.budget, 15)))
    return plot
