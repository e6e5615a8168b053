"""The plots of a study."""

import numpy as np

from entangle.report import canvas, verdict, wording
from entangle.report.canvas import Canvas
from entangle.report.findings import BASELINE, Findings, Results, series_of, single_arms


def _styles(results: Results) -> dict[str, dict[str, str]]:
    return canvas.styles([*single_arms(results), *series_of(results)])


def roc(found: Findings) -> Canvas | None:
    """Log-log ROC curves: each arm's strongest attack, or each attack if there is one arm."""
    arms = single_arms(found.results)
    if not arms:
        return None
    groups = [group for group in found.curves[next(iter(arms))] if group != "reference"]
    figure, panels = canvas.panels(len(groups), height=3.7)
    for axes, group in zip(panels, groups, strict=True):
        lines: dict[str, np.ndarray] = {}
        for name, arm in arms.items():
            fprs, curves = found.curves[name][group]
            ranked = {a: (r["tpr@0.01"] or r["auc"])["value"] for a, r in arm[group].items()}
            lines |= (
                curves if len(arms) == 1 else {name: curves[max(ranked, key=ranked.__getitem__)]}
            )
        for name, style in canvas.styles(list(lines)).items():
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
    """Accuracy against leakage, with each series that was fine-tuned as a curve."""
    lines = {name: [arm] for name, arm in single_arms(results).items()}
    if "claims" not in results:  # Those have figures of their own.
        lines |= {
            n: arms for n, arms in series_of(results).items() if arms[-1]["settings"]["epochs"]
        }
    if sum(map(len, lines.values())) < 2:
        return None
    second = "auc" if results["headline"]["group"] == "canaries" else "tpr@0.01"
    views = [tuple(results["headline"].values()), ("records", second)]
    views = [
        (g, metric) for g, metric in views if next(iter(lines.values()))[0]["worst"][g][metric]
    ]
    (figure, panels), utility = canvas.panels(len(views)), wording.utility(results)
    for axes, (group, metric) in zip(panels, views, strict=True):
        for name, arms in lines.items():
            leakage = canvas.unpack([arm["worst"][group][metric] for arm in arms])
            quality = canvas.unpack([arm[utility.key] for arm in arms], utility.scale)
            canvas.crosses(axes, leakage, quality, label=name, **_styles(results)[name])
        axes.set(
            title=wording.GROUPS[group],
            ylabel=utility.label,
            xlabel=f"{wording.METRICS[metric]}, %",
        )
        axes.yaxis.set_inverted(utility.better < 0)
    canvas.legend(figure)
    return figure


def sweep(results: Results, view: tuple[str, str]) -> Canvas | None:
    """Utility, and leakage by a group and metric, against the share of weights rewound."""
    lines = {
        name: sorted(
            (arm for arm in arms if arm["point"]["rate"]), key=lambda a: a["point"]["rate"]
        )
        for name, arms in series_of(results).items()
        if list(arms[0]["point"]) == ["rate"] and arms[0]["settings"]["procedure"] == "rewind"
    }
    if not any(lines.values()):
        return None
    figure, panels = canvas.panels(2)
    (group, metric), utility = view, wording.utility(results)
    views = (
        (f"{wording.measure(group, metric)}, %", 100),
        (utility.label, utility.scale),
    )
    readers = (lambda arm: arm["worst"][group][metric], lambda arm: arm[utility.key])
    for axes, (label, scale), read in zip(panels, views, readers, strict=True):
        for name, arms in filter(lambda line: line[1], lines.items()):
            rates = [arm["point"]["rate"] for arm in arms]
            values = canvas.unpack([*map(read, arms)], scale)
            dashes = "-" if arms[0]["settings"]["epochs"] else "--"
            style = canvas.styles(list(lines))[name]
            canvas.band(axes, rates, values, ls=dashes, label=name, **style)
        if baseline := single_arms(results).get(BASELINE):
            axes.axhline(scale * read(baseline)["value"], color="#333333", ls=":", label=BASELINE)
        axes.set(xscale="log", xlabel="weights rewound", ylabel=label)
        canvas.log_axis(axes.xaxis)
    canvas.legend(figure)
    return figure


def weights(found: Findings) -> Canvas | None:
    """The two scores against each other, and the critical weights by layer."""
    if not found.score_samples:
        return None
    layers, rate = verdict.by_layer(found.results), found.results["entanglement"]["rate"]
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
    """A search's candidates: leakage against lost accuracy, with their training cost as size."""
    search = results.get("frontier", {"candidates": {}})
    found = {name: arm for name, arm in search["candidates"].items() if "leak" in arm}
    if not found:
        return None
    figure, (axes,) = canvas.panels(1, height=4.8)
    figure.set_figwidth(9)
    families = canvas.styles(list(dict.fromkeys(a.get("series", n) for n, a in found.items())))
    points = {n: (100 * a["cost"]["value"], 100 * a["leak"]["value"]) for n, a in found.items()}
    for name, arm in found.items():
        family, size = arm.get("series", name), 1.2 * arm["cost_epochs"] ** 0.4 + 1
        axes.plot(*points[name], ls="", ms=size, alpha=0.8, label=family, **families[family])
    edge, lowest = [], np.inf
    for name in sorted(points, key=points.__getitem__):
        if points[name][1] < lowest:
            edge.append(points[name])
            lowest = points[name][1]
            cost = f"{found[name]['cost_epochs']:.0f}"
            axes.annotate(
                cost, points[name], (-6, -11), textcoords="offset points", ha="right", size=8
            )
    axes.step(*zip(*edge, strict=True), where="post", color="#888888", lw=1, zorder=0)
    axes.axvline(100 * search["budget"], color="#333333", ls=":", label="budget")
    if search["choice"]:
        ring = {"ms": 19, "mfc": "none", "color": "#D55E00", "label": "the choice"}
        axes.plot(*points[search["choice"]], "o", **ring)
    axes.set(xlabel="accuracy lost on held-out reference records, points", ylabel="AUC, %")
    axes.set_xlim(right=min(axes.get_xlim()[1], max(500 * search["budget"], 15)))
    canvas.legend(figure)
    for entry in figure.legends[0].get_lines():
        entry.set_markersize(7)
    return figure
