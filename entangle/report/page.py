"""Fills the pages' templates. All text is escaped, so a user's names stay text."""

import functools
import math
import re

import jinja2

from entangle import files
from entangle.measure.assessment import assess
from entangle.measure.findings import Findings
from entangle.messages import counted
from entangle.report import (
    advice,
    attacker,
    canvas,
    cautions,
    plots,
    records,
    recovery,
    tables,
    training,
    verdict,
    wording,
)
from entangle.report.additions import Additions
from entangle.report.figures import Gallery
from entangle.report.wording import Table
from entangle.types import Json

#: A table with more columns of figures is cut into several, to fit a phone and paper.
MOST_COLUMNS = 4
#: A word of up to so many characters is never broken.
_LONGEST_WORD = 16

#: The terms of the field, each explained for the place where it first appears.
TERMS = {
    "member": "A record that a model was trained on. A model leaks if its members can be told "
    "from other records.",
    "arm": "One way to train the model. The baseline is the arm that the others are compared with.",
    "AUC": "How often an attack picks the member, when shown one member and one non-member. "
    "Guessing gives 50%.",
    "TPR at 1% FPR": "The share of members that an attack finds (the true-positive rate) while it "
    "wrongly names 1% of the non-members (the false-positive rate). Guessing gives 1%.",
    "canary": "A record that is planted to be as exposed as possible, with a wrong label or a "
    "random secret. All others are ordinary records.",
    "[low, high]": "A 95% interval: the range in which the true value is likely to lie.",
    "unresolved": "The audit is too small to measure this figure. A TPR needs at least 10 false "
    "positives behind it.",
    "series": "Arms that differ only in the values of some settings.",
    "rewinding": "Setting the weights that leak most back to their values before training. "
    "Fine-tuning then trains the model a little more.",
    "epoch": "One pass of training over the data.",
    "ε": "The bound that differential privacy proves on how much one record can affect a model. "
    "Lower is more private, and δ is the small allowance for exceptions.",
    "privacy score": "How much a weight contributes to the leak. The critical weights are those "
    "with the highest scores.",
    "learnability score": "How much the model's predictions depend on a weight.",
    "shadow model": "A model that is trained like the attacked one, on other records. It shows an "
    "attack what to expect.",
    # The measures of utility, by their names in `wording.MEASURES`.
    "accuracy": "The share of predictions that are right. Higher is better.",
    "balanced accuracy": "The share of right predictions, with each class counted equally. Higher "
    "is better.",
    "AUROC": "How often the model ranks a record of a class above one that is not. Guessing gives "
    "50%, and higher is better.",
    "log loss": "How far the predicted probabilities are from the truth. Lower is better.",
    "RMSE": "The typical size of a prediction's error, in the units of what is predicted. Lower "
    "is better.",
    "R²": "The share of the variation that the predictions explain. Higher is better.",
    "perplexity": "How surprised the model is by new text. Lower is better.",
}


class Glossary:
    """Hands out each explanation once, so that a page gives it where the term first appears."""

    def __init__(self) -> None:
        self._left = dict(TERMS)

    def new(self, *terms: str | None) -> dict[str, str]:
        """The explanations of those terms that have had none yet."""
        return {term: self._left.pop(term) for term in terms if term and term in self._left}


def render(
    findings: Findings, provenance: Json, additions: Additions, gallery: Gallery | None = None
) -> str:
    """`report.html`: the answer, then a plot for each question.

    Args:
        findings: What the study found.
        provenance: The content of `config.json`.
        additions: What the scenarios add.
        gallery: Every plot and chart of the page is put into it.
    """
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
            "reliability": plots.reliability(results),
            "noise": plots.noise(results),
            "scores": plots.scores(findings),
            "training": training.plot(findings, assessment.arm),
        }
        sweeps = plots.sweeps(results, leakage, additions)
        drawn |= {f"sweep {setting}": plot for setting, plot in sweeps.items()}
        sections = additions.sections + ((additions.answer.section,) if additions.answer else ())
        drawn |= {each.name or each.title: each.draw() for each in sections if each.draw}
        leakage_charts = plots.leakage(results)
        charts = {
            "subgroups": plots.subgroups(assessment),
            "layers": plots.layers(results.entanglement) if results.entanglement else None,
        }
        shown = {name: each for name, each in {**leakage_charts, **charts, **drawn}.items() if each}
        if gallery is not None:
            gallery |= shown
        return fill(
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
            drawn=shown,
            leakage_charts=leakage_charts.values(),
            sweeps=sweeps,
            provenance=provenance,
            config=files.to_json(provenance["config"]),
        )


def fill(template: str, **values: object) -> str:
    """Returns a page that has no scripts and nothing to fetch."""
    return _environment().get_template(template).render(glossary=Glossary(), **values)


def _pieces(name: str) -> list[str]:
    """Cuts a name where a line may break: after its separators, and never within a number."""
    if max(map(len, name.split()), default=0) <= _LONGEST_WORD:
        return [name]
    return re.findall(rf"[^:,=_/ ]{{0,{_LONGEST_WORD}}}[:,=_/ ]?", name)[:-1]


def _narrowed(table: Table) -> list[Table]:
    """Cuts a wide table into several of much the same width, each with the names of the rows."""
    count = max(len(table.header) - 1, 1)
    width = math.ceil(count / math.ceil(count / MOST_COLUMNS))
    tables = []
    for start in range(1, count + 1, width):
        header, *rows = ([*row[:1], *row[start:][:width]] for row in (table.header, *table.rows))
        tables.append(Table(header, rows))
    return tables


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("entangle.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"count": "{:,}".format, "counted": counted}
    environment.filters |= {"pieces": _pieces, "narrowed": _narrowed}
    for module in (attacker, cautions, plots, records, recovery, tables, verdict, wording):
        environment.globals[module.__name__.rpartition(".")[2]] = module
    return environment
