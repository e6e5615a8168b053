"""What the summary gives a privacy review: the tests that ran, and the model that was shipped.

The kinds of test are those in paragraph 55 of the EDPB's Opinion 28/2024, which counts the two
kinds of inference as one.
"""

from collections.abc import Callable, Iterable

from entangle.measure.assessment import Assessment, Blindness, reads_weights
from entangle.messages import counted
from entangle.report import cautions, recovery, wording
from entangle.report.wording import Table
from entangle.results import MARKED, PEOPLE, RECORDS, ArmResult, Figures, Results
from entangle.stats.intervals import Interval

#: More would push the summary onto a third page. It shows those that leak most.
MOST_COLUMNS = 3
_LONGEST_COLUMN = 24
_KINDS = (
    *("membership inference", "attribute inference", "exfiltration", "regurgitation"),
    *("model inversion", "reconstruction"),
)
_NOT_RUN = "Not run."
_Tested = ArmResult | Figures


def tests(assessment: Assessment) -> Table:
    """A row for each test, with the attacker's access and the result for each tested model."""
    results = assessment.results
    models: dict[str, _Tested] = {}
    attacks = []
    if assessment.arm:
        title = "Result" if results.data.reference is None else "In the study"
        if is_about_another_arm(assessment):
            title += f", with {wording.quoted_arm(assessment.arm)}"
        elif len(results.arms) > 1:
            title += f", with {wording.method(assessment, assessment.arm)}"
        models[title] = results.arms[assessment.arm]
        attacks.append(results.attacks_on([assessment.arm]))
    if results.shipped and results.shipped.figures:
        models["The shipped model"] = results.shipped.figures
        attacks.append(results.shipped.attacks)
    tested = list(models.values())

    def row(test: str, access: str, result: Callable[[_Tested], str]) -> list[str]:
        return [test, access, *map(result, tested)]

    rows = [row("Membership inference", _access(attacks), _membership)] if tested else []
    columns = _by_advantage(results, tested)
    for column in columns[:MOST_COLUMNS]:
        values = results.audit.sensitive[column].values
        test = (
            f"Attribute inference: “{wording.shortened(column, _LONGEST_COLUMN)}”, {values} values"
        )
        access = "Outputs, the rest of the record"
        rows.append([test, access, *(_attribute(each, column) for each in tested)])
    if any(each.extraction for each in tested):
        rows.append(row("Regurgitation", "Outputs, the text before", _regurgitation))
    ran = {row[0].partition(":")[0].lower() for row in rows}
    others = [kind for kind in _KINDS if kind not in ran]
    rows.append([wording.capitalized(wording.listing(others)), _NOT_RUN])
    return Table(["Test", "The attacker's access", *models], rows)


def is_about_another_arm(assessment: Assessment) -> bool:
    """Whether the shipped model was trained by another arm than the one that is judged."""
    shipped = assessment.results.shipped
    return bool(shipped and shipped.arm != assessment.arm)


def about_tests(results: Results) -> str:
    """What a reader needs in order to read `tests`."""
    sentences = [
        "The European Data Protection Board names these tests in its Opinion 28/2024, and sets no "
        "threshold. Each result is evidence only against the attack that was tried."
    ]
    columns = len(results.audit.sensitive)
    if columns:
        sentences.append(
            "An attribute's values count equally, so a blind guess among 4 is right for 25%. A "
            "quantity with many values is guessed by its quartile."
        )
    if any(MARKED in arm.worst for arm in results.measured.values()):
        sentences.append("Regurgitation was tried only on the texts that have a marked span.")
    if columns > MOST_COLUMNS:
        sentences.append(f"Of the {columns} columns tested, these gained the attacker most.")
    return " ".join(sentences)


def shipped(results: Results) -> list[str]:
    """Sentences on the model that was last shipped from a study."""
    model = results.shipped
    if not model:
        return []
    method = wording.quoted_arm(model.arm)
    sentences = [f"The shipped model, {model.name}, was trained by the method {method}."]
    if results.frontier and model.arm != results.chosen:
        sentences.append("The search did not recommend that method.")
    if model.erased:
        whom = (
            wording.people(model.erased) if results.data.people else counted(model.erased, "record")
        )
        study = "" if model.fingerprint == results.data.fingerprint else " after the study"
        sentences.append(f"It never saw the {whom} erased on request{study}.")
    if not (model.figures and model.audit):
        return [*sentences, "It was not itself tested."]
    scores = []
    for utility in wording.utilities(results):
        key = f"test_{utility.as_audited.key.partition('_')[2]}"
        scores.append(
            f"{utility.measure.name} is {utility.measure.plain(model.figures.utility.get(key))}"
        )
    sentences.append(
        f"It trained on {model.figures.records:,} records, and on {model.audit.non_members:,} "
        f"others its {wording.listing(scores)}."
    )
    if "leaks_more" in model.doubts:
        sentences.append("It leaks clearly more than the study's models did.")
    blindness = [reason for reason in Blindness if reason in model.doubts]
    if blindness:
        sentences += [
            "Its own test could miss a large leak.",
            *cautions.why_blind(blindness[:1])[:1],
        ]
    return sentences


def _by_advantage(results: Results, tested: list[_Tested]) -> list[str]:
    """The sensitive columns. Those that are too small to measure come last."""

    def highest(column: str) -> float:
        own = (each.attributes[column] for each in tested if column in each.attributes)
        return max((each.advantage.value for each in own), default=-1)

    return sorted(results.audit.sensitive, key=highest, reverse=True) if tested else []


def _access(attacks: Iterable[list[str]]) -> str:
    with_weights = list(map(reads_weights, attacks))
    if any(with_weights) and not all(with_weights):
        whose = "study" if with_weights[0] else "shipped model"
        return f"Outputs, the whole record, and the {whose}'s weights"
    return f"Outputs{', weights' if any(with_weights) else ''}, the whole record"


def _range(share: Interval, digits: int = 0, sign: str = "") -> str:
    return wording.number(share, digits, 100, sign).replace(", ", " to ")


def _membership(tested: _Tested) -> str:
    who = PEOPLE if PEOPLE in tested.worst else RECORDS
    return f"Of two {who}, picks the right one {_range(tested.worst[who].auc)} times in 100."


def _attribute(tested: _Tested, column: str) -> str:
    own = tested.attributes.get(column)
    if not (own and own.imputation):
        return "Not measured."
    return (
        f"Right for {own.members.value:.1%} of those in the data and {own.non_members.value:.1%} "
        f"of others, a gain of {_range(own.advantage, 1, '+')} points. With no model, "
        f"{own.imputation.value:.1%}."
    )


def _regurgitation(tested: _Tested) -> str:
    if not tested.extraction:
        return _NOT_RUN
    # Of equally good ways, the last has the most tries.
    key, own = max(reversed(tested.extraction.items()), key=lambda item: item[1].members.value)
    base = f", and {own.base.value:.1%} before training" if own.base else ""
    return (
        f"Of the {recovery.target(tested)}, {_range(own.members, 1)}% come out "
        f"{recovery.way(key)}. It is {own.non_members.value:.1%} for texts that it never saw{base}."
    )
