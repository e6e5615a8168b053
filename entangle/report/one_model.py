"""What must be said wherever the audit of a single model is shown."""

from entangle.report import wording
from entangle.results import OneModel

WEAKER = "An audit of one model without shadow models finds less than a full audit does."


def notes(audit: OneModel) -> list[str]:
    """Says how strong the audit was, and what the blind baseline found."""
    blind = (
        "A classifier that never sees the model tells these members from these non-members with "
        f"an AUC of {wording.percent(audit.blind)}%."
    )
    return [blind] if audit.shadows else [WEAKER, blind]
