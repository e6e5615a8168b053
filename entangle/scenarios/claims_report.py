"""Sections on the paper's claims and open questions. Leakage is on ordinary records."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import pydantic

from entangle.report import canvas, plots, wording
from entangle.report.additions import NONE, Additions, Section
from entangle.report.canvas import Plot
from entangle.report.plots import SIDES, Quantity
from entangle.report.wording import Table
from entangle.results import AUC, RECORDS, ArmResult, Results, Role
from entangle.scenarios.claims import Claim, Rival
from entangle.scenarios.mask_stability import MaskStability

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_AGREEMENT = {
    "scoring_seed": "the scorer's seed",
    "batch_order": "the order of training batches",
    "members": "the members, to the other half",
    "initial": "the initial weights",
}
_HOW_JUDGED = (
    "A criterion holds if its whole interval lies on the stated side, fails if it lies on the "
    "other, and is otherwise undecided at this size. The criteria are fixed in advance. Leakage is "
    "the AUC on ordinary records, and figures are fractions."
)
_HOW_COMPARED = (
    "In points. The paper compares LiRA's AUC, whatever the accuracy. The last column compares the "
    "worst cases, with the less accurate arm moved along its line to the baseline until the two "
    "are as accurate. It is left out where they are over 2 points apart."
)


def additions(results: Results) -> Additions:
    """A section for each claim that was judged, and for each question that the paper leaves."""
    if results.scenarios.get("claims") is None:
        return NONE
    claims = pydantic.TypeAdapter(dict[str, Claim]).validate_python(results.scenarios["claims"])
    verdicts = Table(["claim", "verdict"], [])
    sections = [Section("Do the paper's claims hold?", verdicts, _HOW_JUDGED)]
    for number, claim in claims.items():
        title, draw, caption = _presentations(results)[number]
        verdicts.rows.append([f"{number}. {title}", claim.verdict])
        rows = [
            [c.what, wording.number(c.figure, 3), f"{c.side} {c.threshold:g}", c.verdict]
            for c in claim.criteria
        ]
        criteria = Table(["criterion", "measured", "must be", "verdict"], rows)
        heading = f"{number}. {title}: {claim.verdict}"
        name = f"claim {number}"
        sections.append(Section(heading, criteria, "", draw, caption, is_nested=True, name=name))
    rivals = _rivals(results)
    if rivals.rows:
        title = f"Does {results.candidate} beat each rival?"
        sections.append(Section(title, rivals, _HOW_COMPARED))
    questions = {title: table for title, table in _questions(results).items() if table.rows}
    if questions:
        sections.append(Section("What does the paper leave open?"))
    sections += [Section(title, table, is_nested=True) for title, table in questions.items()]
    plotted = (name for name, arms in results.series.items() if _is_plotted(arms[0], claims))
    return Additions(
        tables=(verdicts, rivals), sections=tuple(sections), plotted=frozenset(plotted)
    )


def _rivals(results: Results) -> Table:
    """The candidate minus each other arm, by the paper's measure and by ours."""
    stored = results.scenarios.get("rivals", {})
    rows = []
    for name, rival in pydantic.TypeAdapter(dict[str, Rival]).validate_python(stored).items():
        change = results.comparisons[results.candidate or ""][name]
        changes = change.utility["test_accuracy"], rival.lira, change.leakage[RECORDS].auc
        rows.append([name, *map(wording.points, (*changes, rival.at_equal_accuracy))])
    columns = ["Δ accuracy", "Δ LiRA AUC", "Δ worst AUC", "at equal accuracy"]
    return Table([f"{results.candidate} minus", *columns], rows)


def _presentations(results: Results) -> dict[str, tuple[str, Callable[[], Plot | None], str]]:
    """Each claim's title, plot and caption."""
    return {
        "1": (
            "Leakage sits in very few weights",
            lambda: plots.rewinding(results, Quantity.leakage(RECORDS, AUC), NONE),
            "Solid lines are after fine-tuning, and dashed lines before it. A model that has lost "
            "its accuracy leaks little, so read both panels.",
        ),
        "2": (
            "Accuracy needs those same weights",
            lambda: _entangled(results),
            "By kind of layer. By chance, the top 1% would overlap by 0.01 and the top 10% by 0.1.",
        ),
        "3": (
            "Pruning leaves the leak",
            lambda: _pruning(results),
            "The weights lowest by learnability are set to zero, and the rest fine-tuned with no "
            "defense.",
        ),
        "4": ("Location matters, not value", lambda: _location(results), _about_location(results)),
        "5": (
            "Rewinding beats a defense from scratch",
            lambda: _against_scratch(results),
            "Any line runs over the defense's strength. Up and to the left is better.",
        ),
    }


def _is_plotted(arm: ArmResult, claims: dict[str, Claim]) -> bool:
    varies_mask = arm.rate is not None and not arm.varies_strength
    return varies_mask or ("5" in claims and _sweeps_a_defense(arm) and "defense" not in arm.point)


def _sweeps_a_defense(arm: ArmResult) -> bool:
    """Whether an arm's series varies a defense's strength, from scratch or after rewinding."""
    return arm.procedure in SIDES and arm.defense != "none" and arm.varies_strength


def _questions(results: Results) -> dict[str, Table]:
    tables = {}
    if results.candidate:
        tables["Does it matter how the weights are scored?"] = _variations(results)
    stored = results.scenarios.get("questions")
    if stored and results.entanglement:
        stability = pydantic.TypeAdapter(MaskStability).validate_python(stored)
        tables["Does the leak move to other weights?"] = _migration(stability)
        tables["Is it the same mask each time?"] = _agreement(stability, results.entanglement.rate)
    return tables


def _variations(results: Results) -> Table:
    """Each arm that varies how the weights are scored, minus the candidate."""
    utility = wording.utility(results).as_audited
    rows = []
    for name, differences in results.comparisons.items():
        varies_score = any(key.startswith("score") for key in results.arms[name].point)
        if varies_score and results.candidate in differences:
            change = differences[results.candidate]
            auc = wording.points(change.leakage[RECORDS].auc)
            rows.append([name, auc, utility.measure.change(change.utility[utility.key])])
    return Table([f"minus {results.candidate}", "Δ AUC", f"Δ {utility.name}"], rows)


def _agreement(stability: MaskStability, inspected_rate: float) -> Table:
    """How much of a mask stays the same when one thing about training changes."""
    rate = inspected_rate if stability.agreement_rate is None else stability.agreement_rate
    rows = [[what, wording.percent(stability.agreement[key])] for key, what in _AGREEMENT.items()]
    return Table(["what changes", f"mask in common, % (chance: {wording.share(rate)})"], rows)


def _migration(stability: MaskStability) -> Table:
    """Whether the privacy score moves to other weights during fine-tuning."""
    columns = {
        "still_critical": "old mask still critical, %",
        "share_before": "score in the old mask before, %",
        "share_after": "and after, %",
        "share_of_new": "score in the new mask, %",
    }
    rows = [
        [name, *(wording.percent(shares[key]) for key in columns)]
        for name, shares in stability.migration.items()
    ]
    return Table(["arm", *columns.values()], rows)


def _about_location(results: Results) -> str:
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


def _entangled(results: Results) -> Plot | None:
    if not results.entanglement:
        return None
    kinds = {"all": results.entanglement.statistics, **results.entanglement.by_kind}
    panels = {
        "correlation": {"pearson": "Pearson", "partial_pearson": "with |w| partialled out"},
        "overlap": {"overlap@0.01": "top 1%", "overlap@0.1": "top 10%"},
    }
    plot = Plot(2)
    for axes, (title, labels) in zip(plot.axes, panels.items(), strict=True):
        for offset, key, style in zip((-0.12, 0.12), labels, SIDES.values(), strict=True):
            values = canvas.unpack((kind[key] for kind in kinds.values()), 1)
            _points(axes, np.arange(len(kinds)) + offset, values, **style | {"label": labels[key]})
        canvas.categories(axes, list(kinds))
        axes.set(xlabel="kind of layer", ylabel=f"{title} of the two scores")
        axes.set_ylim(min(axes.get_ylim()[0], 0), 1.05)
    return plot


def _pruning(results: Results) -> Plot:
    arms = [arm for arm in results.measured.values() if arm.procedure == "prune"]
    arms.sort(key=lambda arm: arm.rate or 0)
    rates = [100 * (arm.rate or 0) for arm in arms]
    plot, panels = plots.panels(results)
    for axes, quantity in panels:
        values = quantity.of(arms)
        canvas.band(axes, rates, values, color="#0072B2", marker="o", label="pruned, fine-tuned")
        axes.set(xlabel="weights pruned (%)")
    plot.axes[0].set_ylim(bottom=min(plot.axes[0].get_ylim()[0], 50))
    plot.axes[1].set_ylim(bottom=0)
    return plot


def _location_arms(results: Results) -> list[str]:
    """The candidate, beside arms that remove the critical weights, retrain them or keep them."""

    def first(**settings: object) -> str | None:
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
    plot, panels = plots.panels(results)
    for axes, quantity in panels:
        values = quantity.of(results.arms[name] for name in names)
        _points(axes, np.arange(len(names)), values, color="#0072B2", marker="o")
        canvas.categories(axes, names)
        axes.set(xlabel="arm")
    return plot


def _against_scratch(results: Results) -> Plot:
    arms = [arm for arm in results.measured.values() if _sweeps_a_defense(arm)]
    if not arms:  # Each side then has one tuned setting.
        candidate = results.arms[results.candidate or ""]
        scratch = {"procedure": "scratch", "defense": candidate.defense}
        arms = [candidate, *(arm for arm in results.singles.values() if arm.has(**scratch))]
    defenses = list(dict.fromkeys(arm.defense for arm in arms))
    leakage = Quantity.leakage(RECORDS, AUC)
    utility = Quantity.utility(wording.utility(results).as_audited)
    plot = Plot(len(defenses))
    for axes, defense in zip(plot.axes, defenses, strict=True):
        lines = [
            (style, [arm for arm in arms if arm.has(defense=defense, procedure=procedure)])
            for procedure, style in SIDES.items()
        ]
        name = results.baseline
        if name:
            style = {"label": name, "color": canvas.ROLE_COLORS[Role.BASELINE], "marker": "o"}
            lines.insert(0, (style, [results.arms[name]]))
        for style, line in lines:
            if line:
                plots.crosses(axes, line, leakage, utility, **style)
        axes.set(title=defense)
    return plot


def _points(axes: Axes, places: np.ndarray, values: np.ndarray, **style: Any) -> None:
    axes.vlines(places, values[1], values[2], style["color"])
    axes.plot(places, values[0], ls="", **style)
