"""Renders `report.html`: the answer, and then one plot for each question."""

from entangle import files
from entangle.measure.assessment import assess
from entangle.measure.findings import Findings
from entangle.report import (
    advice,
    attacker,
    canvas,
    charts,
    plots,
    records,
    tables,
    templating,
    verdict,
    wording,
)
from entangle.report.additions import NONE, Additions
from entangle.types import Json


def render(findings: Findings, provenance: Json, additions: Additions = NONE) -> str:
    """The report as a page of HTML. `provenance` is the content of `config.json`."""
    results = findings.results
    assessment = assess(results)
    leakage = plots.Quantity.leakage(results.headline.group, results.headline.metric)
    worsened = None
    if assessment.baseline and assessment.arm in findings.worsened:
        worsened = int((findings.worsened[assessment.arm] & ~findings.records.is_canary).sum())
    with canvas.styled():
        drawn = {
            "roc": plots.roc(findings),
            "tradeoff": plots.tradeoff(results, additions),
            "rewinding": plots.rewinding(results, leakage, additions),
            "frontier": plots.frontier(results),
            "noise": plots.noise(results),
            "scores": plots.scores(findings),
        }
        return templating.fill(
            "report.html",
            findings=findings,
            results=results,
            assessment=assessment,
            additions=additions,
            groups=dict.fromkeys(g for arm in results.measured.values() for g in arm.leakage),
            has_private_arm=any(arm.privacy for arm in results.measured.values()),
            advice=advice.advice(assessment, additions),
            utility=wording.utility(results),
            worsened=worsened,
            plots={name: plot for name, plot in drawn.items() if plot},
            sweeps=plots.sweeps(results, leakage, additions),
            provenance=provenance,
            config=files.to_json(provenance["config"]),
            attacker=attacker,
            charts=charts,
            records=records,
            tables=tables,
            verdict=verdict,
        )
