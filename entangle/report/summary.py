"""Renders `summary.html`: two printed pages for a reader who is no specialist.

It is made from the results and never from the records. Notes, warnings and errors can quote the
data, so none of them is printed.
"""

from typing import Any

from entangle.measure.assessment import judge
from entangle.report import advice, attacker, cost, exposed, plain_warnings, scope, templating
from entangle.results import Results


def render(results: Results, provenance: dict[str, Any]) -> str:
    """The summary as a page of HTML. `provenance` is the content of `config.json`."""
    config = provenance["config"]
    return templating.fill(
        "summary.html",
        results=results,
        has_figures=bool(judge(results).arms),
        warnings=plain_warnings.about_the_input(results),
        advice=advice.advice(results),
        exposed=exposed.most_exposed(results),
        tested=scope.tested(results, config.get("data", {}).get("label")),
        seed=config.get("seed"),
        versions=provenance["versions"],
        attacker=attacker,
        cost=cost,
        scope=scope,
    )
