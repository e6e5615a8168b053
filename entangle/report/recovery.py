"""The words for attribute inference and extraction. The results hold no value and no text."""

from entangle.measure.assessment import Assessment
from entangle.messages import counted
from entangle.report import wording
from entangle.report.wording import Table
from entangle.results import GREEDY, MARKED, ArmResult, Figures, Recovery, Results

#: A sentence names at most so many columns.
_MOST_NAMED = 3


def way(key: str) -> str:
    """A key of an arm's `extraction`, as it follows "comes out"."""
    if key == GREEDY:
        return "by greedy decoding"
    return "in 1 try" if key == "1" else f"in {int(key):,} tries"


def target(figures: ArmResult | Figures) -> str:
    """What the attacker tried to extract."""
    return "marked spans" if MARKED in figures.worst else "texts' endings"


def attributes(results: Results) -> Table:
    """How well each sensitive column is guessed: with no model, and with each arm's."""
    rows = [
        [
            _of_arm(results, name, column),
            *map(wording.percent, (own.imputation, own.non_members, own.members)),
            wording.points(own.advantage),
        ]
        for name, arm in results.measured.items()
        for column, own in arm.attributes.items()
    ]
    return Table(["column", "imputation %", "non-members %", "members %", "advantage"], rows)


def about_columns(results: Results) -> str:
    """Says what guessing gives for each sensitive column, and which records were left out."""
    sentences = []
    for column, guessing in results.audit.sensitive.items():
        name = wording.quoted(column)
        sentences.append(
            f"Guessing among the {guessing.values} values of {name} gives "
            f"{wording.share(1 / guessing.values)}."
        )
        if guessing.left_out:
            sentences.append(
                f"That leaves out {counted(guessing.left_out, 'record')} with rarer ones."
            )
    return " ".join(sentences)


def extraction(results: Results) -> Table:
    """The share of the texts that come out of each arm's models, beside the controls."""
    listed = [
        (_of_arm(results, name, f"{target(arm)} {way(key)}"), own)
        for name, arm in results.measured.items()
        for key, own in arm.extraction.items()
    ]
    header = ["extracted", "members %", "non-members %"]
    rows = [[name, *map(wording.percent, (own.members, own.non_members))] for name, own in listed]
    if all(own.base for _, own in listed):
        header.append("members, base model %")
        for row, (_, own) in zip(rows, listed, strict=True):
            row.append(wording.percent(own.base))
    return Table(header, rows)


def labeled(of_columns: dict[str, Recovery], of_texts: dict[str, Recovery]) -> dict[str, str]:
    """The figures that one model's table shows, by their labels."""
    shown = {
        f"advantage in inferring {column}, points": wording.points(own.advantage)
        for column, own in of_columns.items()
    }
    for key, own in of_texts.items():
        shown[f"members extracted {way(key)}, %"] = wording.percent(own.members)
        shown[f"non-members extracted {way(key)}, %"] = wording.percent(own.non_members)
    return shown


def findings(assessment: Assessment) -> list[str]:
    """Says what the judged arm clearly gives away beyond membership."""
    if not assessment.arm:
        return []
    results = assessment.results
    subject = "The model"
    if len(results.arms) > 1:
        subject = f"With {wording.method(assessment, assessment.arm)}, the model"
    sentences = []
    if assessment.inferred:
        names = [wording.quoted(column) for column in assessment.inferred[:_MOST_NAMED]]
        if assessment.inferred[_MOST_NAMED:]:
            names.append(counted(len(assessment.inferred) - _MOST_NAMED, "more column"))
        sentences.append(
            f"{subject} makes {wording.listing(names)} clearly easier to guess for those who were "
            "in the data than for others."
        )
    if assessment.extracted:
        sentences.append(f"{subject} can be made to repeat parts of the texts that it trained on.")
    return sentences


def _of_arm(results: Results, name: str, label: str) -> str:
    return f"{name}: {label}" if len(results.arms) > 1 else label
