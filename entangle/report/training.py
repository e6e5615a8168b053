"""The plot of the training curves."""

import numpy as np

from entangle.measure.findings import Findings
from entangle.measure.training_curves import figures, mean_by_epoch
from entangle.report import canvas, wording
from entangle.report.canvas import Plot

#: Values that span this factor get a logarithmic axis.
_WIDE = 100


def plot(findings: Findings, assessed: str | None) -> Plot | None:
    """Loss and utility by epoch, as means over models: for each single arm, and the `assessed`."""
    results = findings.results
    shown = {
        name: findings.training[name]
        for name in results.measured
        if name in findings.training and (name in results.singles or name == assessed)
    }
    if not shown:
        return None
    styles = canvas.arm_styles(results)
    columns = figures(next(iter(shown.values())))
    keys = list(dict.fromkeys(column.partition("_")[2] for column in columns))
    drawn = Plot(len(keys))
    for axes, key in zip(drawn.axes, keys, strict=True):
        measure = wording.MEASURES.get(key, wording.Measure(key, is_error=True))
        for name, curves in shown.items():
            color = styles[results.arms[name].series or name]["color"]
            for records, dashes, label in (("test", "-", name), ("train", "--", None)):
                epochs, means = mean_by_epoch(curves, f"{records}_{key}")
                axes.plot(epochs, measure.scale * means, dashes, color=color, lw=1.2, label=label)
        values = np.concatenate([line.get_ydata() for line in axes.lines])
        if measure.is_error and values.max() > _WIDE * values.min() > 0:
            axes.set_yscale("log")
            canvas.log_axis(axes.yaxis, "{:g}".format)
        axes.plot([], [], "--", color="#999999", lw=1.2, label="on members")
        axes.set(xlabel="epoch", ylabel=measure.labeled(measure.name))
        axes.locator_params(axis="x", integer=True)
    return drawn
