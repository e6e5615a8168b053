"""What a reader must know before quoting a figure."""

from entangle.report import wording
from entangle.report.findings import CLEAN, Results, measured_arms

FINE_TUNING_ONLY = (
    "After a rewind, ε covers the fine-tuning only. The kept weights and the mask saw the data, so "
    "the model has no end-to-end guarantee."
)
NOT_COVERED = (
    "An ε is for adding or removing one record. It does not cover the scaling of features, the "
    "choice of settings, or the number of members, and it holds only while the noise's seed "
    "is secret."
)


def cautions(results: Results) -> list[str]:
    """The sentences that apply to these results."""
    data, audit, arms = results["data"], results["audit"], measured_arms(results)
    notes = ["An audit gives a lower bound on leakage, never a guarantee."]
    if results["utility"].startswith(CLEAN):
        notes.append(
            "Clean accuracy is what an arm gives on your data as it is, from models trained again "
            f"with true labels. Leakage is from models that saw {data['canaries']} mislabeled "
            "canaries, which lower their accuracy."
        )
    elif data["canaries"] and data.get("kind") != "texts":
        notes.append(
            f"The {data['canaries']} canaries carry wrong labels, which lowers the undefended "
            "model's accuracy: a defense that forgets them can look more accurate than it would "
            "on clean data. Set audit.clean_utility to measure that too."
        )
    if data.get("duplicates"):
        notes.append(
            f"{data['duplicates']} records have an identical twin in the data. A twin blurs "
            "membership, so their leakage is understated."
        )
    if audit["targets"] < 8:
        notes.append(
            f"With {audit['targets']} target model{'s' * (audit['targets'] > 1)}, the intervals "
            "understate how much results vary from one training run to the next."
        )
    if exposing := {name: arm for name, arm in arms.items() if arm.get("trains_on_reference")}:
        notes.append(_reference(exposing))
    if any(arm.get("privacy", {}).get("covers") == "fine-tuning" for arm in arms.values()):
        notes.append(FINE_TUNING_ONLY)
    if any("lira_released" in arm["records"] for arm in arms.values()):
        notes.append(
            "HAMP's worst case includes its raw logits, as if the weights were published. The "
            "attacks lira_released and label_only see only what its release step gives out."
        )
    return notes + _skipped(audit["skipped"])


def _skipped(reasons: dict[str, str]) -> list[str]:
    """One note for all the attacks that share a reason."""
    attacks: dict[str, list[str]] = {}
    for name, why in reasons.items():
        attacks.setdefault(why.replace(f"{name} needs", "Such an attack needs"), []).append(name)
    return [f"Skipped {wording.listing(names)}. {why}" for why, names in attacks.items()]


def guarantee(privacy: Results) -> str:
    """One model's ε, with what it does not cover."""
    if privacy["epsilon"] is None:
        return "Clipping without noise gives no guarantee."
    limits = [FINE_TUNING_ONLY] * (privacy["covers"] == "fine-tuning") + [NOT_COVERED]
    return " ".join([f"ε = {privacy['epsilon']:.3g} at δ = {privacy['delta']:g}.", *limits])


def _reference(arms: dict[str, Results]) -> str:
    text = "An arm that trains on the reference set exposes those records"
    aucs = {n: arm["worst"]["reference"]["auc"] for n, arm in arms.items() if "reference" in arm}
    if not aucs:
        return f"{text}, here too few to measure: {wording.listing(list(arms))}."
    worst = max(aucs, key=lambda name: aucs[name]["value"])
    return (
        f"{text}: on them the attacks reach an AUC of {wording.percent(aucs[worst])}% in {worst}."
    )
