"""Charts with a named row for each value. They are drawn in HTML, so that long names wrap."""

from typing import NamedTuple

from entangle.measure.assessment import Assessment
from entangle.report import canvas, verdict, wording
from entangle.results import (
    AUC,
    CLASS_COLUMN,
    KNOWN_START,
    PEOPLE,
    RECORDS,
    TPR_AT_1_PERCENT,
    Entanglement,
    Results,
)
from entangle.stats.intervals import Interval

#: A chart shows at most this many subgroups or layers.
MOST_SHOWN = 12
GUESSING = {AUC: 0.5, TPR_AT_1_PERCENT: 0.01}


class Row(NamedTuple):
    """A share with its interval. A row that is `continued` belongs to the label above it."""

    label: str
    share: Interval
    color: str
    text: str
    continued: bool = False


class Chart(NamedTuple):
    """Rows on one scale, with a line at the share that chance gives."""

    title: str
    rows: list[Row]
    chance: float
    legend: tuple[canvas.Key, ...] = ()

    @property
    def start(self) -> float:
        """The left end of the scale. An AUC's is a multiple of 10%, below all that is drawn."""
        lowest = min(self.chance, *(row.share.low for row in self.rows))
        return int(10 * lowest) / 10 if self.chance == GUESSING[AUC] else 0

    def place(self, share: float) -> float:
        """How far along the scale a share lies, in percent. The scale ends at 100%."""
        return round(100 * (share - self.start) / (1 - self.start), 2)


def row(label: str, share: Interval, color: str, *, continued: bool = False) -> Row:
    """A row that shows its share in percent, with the interval."""
    return Row(label, share, color, wording.percent(share), continued)


def leakage(results: Results) -> list[Chart]:
    """The single arms by the headline figure, and by their other main AUCs."""
    views = [(results.headline.group, results.headline.metric)]
    views += [(group, AUC) for group in (RECORDS, PEOPLE, KNOWN_START)]
    styles = canvas.arm_styles(results)
    charts = []
    for group, metric in dict.fromkeys(views):
        shares = {
            n: arm.worst[group][metric] for n, arm in results.singles.items() if group in arm.worst
        }
        rows = [row(name, share, styles[name]["color"]) for name, share in shares.items() if share]
        if rows:
            whose = "by person" if group == PEOPLE else f"on {wording.GROUPS[group].name}"
            charts.append(Chart(f"{wording.METRICS[metric]} {whose}, %", rows, GUESSING[metric]))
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
    for column, value in sorted(highest, key=lambda key: -highest[key])[:MOST_SHOWN]:
        label = f"{'class' if column == CLASS_COLUMN else column}: {value}"
        aucs = {
            name: measured[column, value].auc
            for name, measured in arms.items()
            if (column, value) in measured
        }
        rows += [
            row(label, auc, colors[n], continued=i > 0) for i, (n, auc) in enumerate(aucs.items())
        ]
    legend = tuple(canvas.Key(name, color, "●") for name, color in colors.items() if len(arms) > 1)
    shown = (
        f"the {MOST_SHOWN} most exposed of {len(highest):,} groups"
        if len(highest) > MOST_SHOWN
        else "each group"
    )
    return Chart(f"AUC within {shown}, %", rows, GUESSING[AUC], legend)


def layers(entanglement: Entanglement) -> Chart | None:
    """The share of each layer that is critical, for the layers with the most such weights."""
    counts = verdict.by_layer(entanglement)
    most = sorted(counts, key=lambda name: -counts[name][0])[:MOST_SHOWN]
    rows = [
        Row(name, _exactly(critical / size), "#0072B2", f"{critical:,.0f} of {size:,}")
        for name, (critical, size) in counts.items()
        if name in most
    ]
    which = f"the {MOST_SHOWN} layers with the most" if len(counts) > MOST_SHOWN else "each layer"
    return Chart(f"Critical weights in {which}", rows, entanglement.rate) if rows else None


def _exactly(share: float) -> Interval:
    return Interval(share, share, share)
