"""Renders `report.html`: the answer, and then one plot for each question."""

from typing import Any

from entangle import files
from entangle.measure.assessment import judge
from entangle.measure.findings import Findings
from entangle.report import (
    advice,
    attacker,
    canvas,
    cautions,
    charts,
    plots,
    records,
    scenario_tables,
    sections,
    sweep_plots,
    tables,
    templating,
    verdict,
    wording,
)
from entangle.scenarios import claim_plots


def render(found: Findings, provenance: dict[str, Any]) -> str:
    """The report as a page of HTML. `provenance` is the content of `config.json`."""
    results, headline = found.results, found.results.headline
    has_claims = results.claims is not None  # The claims have their own plots of the sweeps.
    with canvas.styled():
        drawn = {
            "roc": plots.roc(found),
            "tradeoff": plots.tradeoff(results),
            "rewinding": None
            if has_claims
            else sweep_plots.rewinding(results, headline.group, headline.metric),
            "frontier": plots.frontier(results),
            "noise": claim_plots.noise(results),
            **claim_plots.draw(results),
            "scores": plots.scores(found),
        }
        sweeps = {} if has_claims else sweep_plots.other_settings(results)
    judged = judge(results)
    worsened = found.worsened.get(judged.arm) if judged.arm and judged.baseline else None
    return templating.fill(
        "report.html",
        found=found,
        results=results,
        judged=judged,
        has_private_arm=any(arm.privacy for arm in results.measured.values()),
        advice=advice.advice(results),
        utility=wording.utility(results),
        worsened=None if worsened is None else int((worsened & ~found.records.is_canary).sum()),
        plots={name: plot for name, plot in drawn.items() if plot},
        sweeps=sweeps,
        provenance=provenance,
        config=files.to_json(provenance["config"]),
        attacker=attacker,
        cautions=cautions,
        charts=charts,
        claim_plots=claim_plots,
        records=records,
        scenario_tables=scenario_tables,
        sections=sections,
        tables=tables,
        verdict=verdict,
    )
