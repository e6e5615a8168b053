"""An audit's warnings, retold for pages that must not quote the data.

A warning can hold a cell or an id, so none of its own words are ever passed on.
"""

from entangle.messages import counted
from entangle.results import Results

#: A phrase by which a warning is known, and what that warning means.
_MEANINGS = {
    "Membership looks inverted": "The marks for “in the data” and “not in the data” look swapped.",
    "the two were not swapped": "The records in the data and those outside it look swapped.",
    "The members differ from the non-members": (
        "The records in the data differ from the others in ways that have nothing to do with the "
        "model, so the attacker's success is no evidence of leakage."
    ),
    "do not seem to be the labels' classes": "The model's outputs do not seem to match the labels.",
    "only a part of a person's records": (
        "Some people's records were split between training and testing, which hides leakage."
    ),
    "too few records of rare classes": "Some classes have too few records to be measured well.",
    "The label looks like a quantity": "A quantity seems to have been audited as a set of classes.",
    "looks like a repeated id": (
        "Several records seem to belong to one person, but were audited as if unrelated."
    ),
}
#: This warning is about an arm and not the input. `ArmResult.learned` says which arm.
_ABOUT_AN_ARM = "learned nothing that this audit can detect"


def about_the_input(results: Results) -> list[str]:
    """One sentence for each known kind of warning, and one that counts the others."""
    warnings = [text for text in results.data.warnings if _ABOUT_AN_ARM not in text]
    known = [said for phrase, said in _MEANINGS.items() if any(phrase in w for w in warnings)]
    others = sum(not any(phrase in text for phrase in _MEANINGS) for text in warnings)
    if not others:
        return known
    count = counted(others, "further warning" if known else "warning")
    return [*known, f"The full report has {count} about the input."]
