"""What must be said wherever the audit of a single model is shown."""

from entangle.messages import counted
from entangle.report import wording
from entangle.results import PEOPLE, LeakageChange, OneModel

#: From experiments/one_model_strength.py. docs/explanation/findings.md has the whole table.
_WITHOUT_SHADOWS = (
    "Without shadow models, this audit finds much less than a full one, so a low figure proves "
    "little. On our benchmark it reached an AUC of 88% where the full audit reached 96%, and at 1% "
    "false alarms it found 25% of the members where that found 57%."
)
_OFFLINE = (
    "Each record was compared only with shadow models that did not train on it, so this audit "
    "finds less than a full one. On our benchmark it reached an AUC of 88% where the full audit "
    "reached 96%, and at 1% false alarms it found 33% of the members where that found 57%."
)
_WITH_SHADOWS = (
    "The attacks compared it with {count}, and are as strong as in the study that those come from. "
    "But the intervals are wider, and they can find less in a model that trained on more records "
    "than the shadows did."
)
_RAW = (
    "The model alters its outputs before its users see them. These figures are of the raw outputs, "
    "which anyone who has the weights can get."
)


def notes(audit: OneModel) -> list[str]:
    """Says how strong the audit was, and what the blind baseline found."""
    strength = _WITH_SHADOWS.format(count=counted(audit.shadows, "shadow model"))
    if audit.offline or not audit.shadows:
        strength = _OFFLINE if audit.offline else _WITHOUT_SHADOWS
    blind = (
        "As a check, a classifier that sees only the records tried to tell members from "
        f"non-members. Its AUC was {wording.percent(audit.blind)}%, and should be near 50%."
    )
    return [strength, blind, *[_RAW] * audit.skips_output_defense]


def outcome(found: LeakageChange) -> str:
    """Says whether a defense helped one model, going by the group that leaked most before it."""
    group = max(found.before, key=lambda name: found.before[name].auc.value)
    before, after, change = (each[group].auc for each in (found.before, found.after, found.change))
    moved = (
        f"the strongest attack's AUC{' by person' * (group == PEOPLE)} went from "
        f"{before.value:.1%} to {after.value:.1%} ({wording.points(change)} points)"
    )
    if change.low > 0:
        return f"The defense made leakage worse: {moved}."
    if change.high < 0:
        return f"The defense reduced leakage: {moved}.{' It still leaks.' * (after.low > 0.5)}"
    if before.low > 0.5:
        return f"The defense did not clearly help: {moved}."
    return f"This audit found no clear leak to begin with, so it cannot show any benefit: {moved}."
