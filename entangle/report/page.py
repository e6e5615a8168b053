"""Renders `report.html`: one file, with no scripts and nothing to fetch."""

from typing import Any

import jinja2

from entangle import files
from entangle.report import (
    canvas,
    cautions,
    claim_plots,
    plots,
    records,
    sections,
    tables,
    verdict,
    wording,
)
from entangle.report.findings import Findings


def render(found: Findings, provenance: dict[str, Any]) -> str:
    """The report as a page of HTML. All text is escaped, so users' labels and paths stay text."""
    results = found.results
    group, metric = results.headline.group, results.headline.metric
    with canvas.styled():
        drawn = {
            "roc": plots.roc(found),
            "tradeoff": plots.tradeoff(results),
            "sweep": plots.sweep(results, group, metric) if results.claims is None else None,
            "frontier": plots.frontier(results),
            "noise": claim_plots.noise(results),
            **claim_plots.draw(results),
            "weights": plots.weights(found),
        }
        images = {name: canvas.data_uri(plot) for name, plot in drawn.items() if plot}
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("entangle.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["count"] = "{:,}".format
    worsened = found.worsened.get(results.candidate) if results.candidate else None
    return environment.get_template("report.html").render(
        found=found,
        results=results,
        utility=wording.utility(results),
        worsened=None if worsened is None else int((worsened & ~found.records.is_canary).sum()),
        images=images,
        provenance=provenance,
        config=files.to_json(provenance["config"]),
        cautions=cautions,
        claim_plots=claim_plots,
        records=records,
        sections=sections,
        tables=tables,
        verdict=verdict,
        wording=wording,
    )
