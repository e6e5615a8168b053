"""Several workdirs in one page and one table.

Their figures come from separate resamples, so differences between them have no paired intervals.
"""

import textwrap
from typing import NamedTuple

from entangle.measure.assessment import judge
from entangle.messages import counted
from entangle.report import (
    canvas,
    charts,
    one_model,
    plain_warnings,
    templating,
    terminal,
    verdict,
    wording,
)
from entangle.report.advice import advice
from entangle.report.plots import Quantity
from entangle.report.tables import Table
from entangle.report.workdirs import ASPECTS, Workdir, mismatches
from entangle.results import AUC, RECORDS, TPR_AT_1_PERCENT, ArmResult

NOT_PAIRED = (
    "Figures from different workdirs are not paired, so a difference counts only where the "
    "intervals do not overlap. An overlap does not show that two arms are alike."
)


class Entry(NamedTuple):
    """One measured arm of one workdir."""

    workdir: Workdir
    name: str

    @property
    def arm(self) -> ArmResult:
        """Its figures."""
        return self.workdir.results.arms[self.name]

    def __str__(self) -> str:
        return f"{self.name} in {self.workdir.name}"


def render(workdirs: list[Workdir]) -> str:
    """The comparison as a page of HTML. It holds no id and no record."""
    styles = canvas.styles([each.name for each in workdirs])
    with canvas.styled():
        tradeoff = _tradeoff(workdirs, styles)
    rows = [
        charts.row(str(entry), entry.arm.worst[RECORDS].auc, styles[each.name]["color"])
        for each in workdirs
        for entry in _entries(each)
    ]
    setups = [[a.name, *(a.read(each) or "not recorded" for each in workdirs)] for a in ASPECTS]
    return templating.fill(
        "comparison.html",
        workdirs=workdirs,
        warnings=warnings(workdirs),
        answer=answer(workdirs),
        not_paired=NOT_PAIRED,
        leakage=charts.Chart("AUC on ordinary records, %", rows, charts.GUESSING[AUC]),
        tradeoff=tradeoff,
        figures=table(workdirs, series=True),
        setups=Table(["", *(each.name for each in workdirs)], setups),
        advice=advice,
        verdict=verdict.verdict,
    )


def text(workdirs: list[Workdir]) -> str:
    """The table, the warnings and the answer, as plain text."""
    shown = table(workdirs, series=False)
    hidden = len(table(workdirs, series=True).rows) - len(shown.rows)
    paragraphs = [f"The report also has the {counted(hidden, 'arm')} in series."] * bool(hidden)
    paragraphs += [f"Warning: {warning}" for warning in warnings(workdirs)]
    for each in workdirs:
        if given := each.results.audit.one_model:
            paragraphs.append(" ".join([f"{each.name} audits one model.", *one_model.notes(given)]))
    paragraphs += [" ".join(answer(workdirs)), NOT_PAIRED]
    wrapped = (textwrap.fill(each, terminal.WIDTH, break_on_hyphens=False) for each in paragraphs)
    return "\n\n".join([terminal.aligned(shown), *wrapped])


def warnings(workdirs: list[Workdir]) -> list[str]:
    """How the audits differ, and then any doubts about each one's input."""
    doubts = {each.name: plain_warnings.about_the_input(each.results) for each in workdirs}
    own = [f"{name} has warnings of its own. {' '.join(d)}" for name, d in doubts.items() if d]
    return mismatches(workdirs) + own


def answer(workdirs: list[Workdir]) -> list[str]:
    """Compares the arms that the workdirs' verdicts are about, as far as their intervals allow."""
    judged = [Entry(each, name) for each in workdirs if (name := judge(each.results).arm)]
    idle = [str(entry) for entry in judged if entry.arm.learned_nothing]
    left_out = [f"Left out for having learned nothing: {wording.listing(idle)}."] * bool(idle)
    aucs = {str(e): e.arm.worst[RECORDS].auc for e in judged if not e.arm.learned_nothing}
    if len(aucs) < 2:
        return ["Fewer than two workdirs have a useful arm to compare.", *left_out]
    lowest, *others = sorted(aucs, key=lambda name: aucs[name].value)
    higher = [name for name in others if aucs[name].low > aucs[lowest].high]
    close = [name for name in others if name not in higher]

    def listed(names: list[str]) -> str:
        return wording.listing([f"{name} at {wording.percent(aucs[name])}%" for name in names])

    found = [f"Of the arms that the verdicts are about, the lowest AUC is for {listed([lowest])}."]
    if higher:
        found.append(f"It is clearly lower than for {listed(higher)}.")
    if close:
        found.append(f"It cannot be told apart from {listed(close)}.")
    if warnings(workdirs):
        found.append("Given the warnings, the data or the audits may explain any difference.")
    return found + left_out


def table(workdirs: list[Workdir], *, series: bool) -> Table:
    """Each arm's utility and leakage. Without `series`, a sweep's points are left out."""
    labels = {wording.utility(each.results).label for each in workdirs}
    header = ["workdir: arm", next(iter(labels)) if len(labels) == 1 else "utility"]
    rows = []
    for each in workdirs:
        utility, singles = wording.utility(each.results), {entry.name for entry in _entries(each)}
        for name, arm in each.results.arms.items():
            title = f"{each.name}: {name}" + " (learned nothing)" * arm.learned_nothing
            if arm.error:
                rows.append([title, *["failed"] * 3])
            elif series or name in singles:
                value = utility.measure.value(arm.utility.get(utility.key))
                value = value if len(labels) == 1 else f"{utility.label} {value}"
                rates = (wording.percent(arm.worst[RECORDS][m]) for m in (AUC, TPR_AT_1_PERCENT))
                rows.append([title, value, *rates])
    return Table([*header, "AUC %", "TPR at 1% FPR, %"], rows)


def _entries(workdir: Workdir) -> list[Entry]:
    """The arms that belong to no series, or all of a workdir that has only series."""
    return [Entry(workdir, name) for name in workdir.results.singles or workdir.results.measured]


def _tradeoff(workdirs: list[Workdir], styles: dict[str, dict[str, str]]) -> canvas.Plot | None:
    """Utility against leakage for every arm, if all workdirs measure utility in the same way."""
    measured = [each for each in workdirs if each.results.measured]
    if len({each.results.utility for each in measured}) != 1:
        return None
    plot, utility = canvas.Plot(), wording.utility(measured[0].results)
    (axes,), across, up = plot.axes, Quantity.leakage(RECORDS, AUC), Quantity.utility(utility)
    for each in measured:
        arms = each.results.measured.values()
        canvas.crosses(
            axes, across.of(arms), up.of(arms), ls="", label=each.name, **styles[each.name]
        )
    axes.set(xlabel=f"leakage: {across.label}", ylabel=up.label)
    axes.yaxis.set_inverted(not utility.measure.higher_is_better)
    return plot
