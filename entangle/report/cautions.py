"""What a reader must know before quoting a figure."""

from collections.abc import Iterable

from entangle.report import one_model, wording
from entangle.results import (
    CLEAN,
    KNOWN_START,
    RECORDS,
    REFERENCE,
    SERVER,
    ArmResult,
    Guarantee,
    Results,
)
from entangle.stats.intervals import Interval

#: Fewer target models than this say too little about the variation between training runs.
FEW_TARGETS = 8
FINE_TUNING_ONLY = (
    "After a rewind, ε covers the fine-tuning only. The kept weights and the mask saw the data, so "
    "the model has no end-to-end guarantee."
)
PARTIAL_NOISE = (
    "Noise on only some coordinates gives no finite ε, since the others are sent as they are."
)
_NO_SPAN = (
    "The server's span attack, often its strongest, runs only on the built-in mlp with at most "
    "2,048 features. Its figures here may be far too low."
)
NOT_COVERED = (
    "Unless it says that it is for a person or a client, an ε is for adding or removing one "
    "record. It does not cover the choice of settings, by you or by a search, or which client "
    "holds which record. A study's own models are not for release, since their noise follows from "
    "the seed. The ε of a model from `entangle ship` covers its preprocessing too."
)
_COVERS_THE_FOLDER = (
    "It covers every file of the model's folder, preprocessing included. It does not cover the "
    "choice of settings, by you or by a search, nor the data's layout: its classes, its columns, "
    "and which of those hold numbers."
)
#: What to know about a defense that an attack ran on. Most attacks need no note.
_ATTACK_NOTES = {
    "lira_released": (
        "{defense}'s worst case includes its raw logits, as if the weights were published. The "
        "attacks lira_released and label_only see only what its release step gives out."
    )
}
_DEFENSE_NAMES = {"hamp": "HAMP"}


def cautions(results: Results) -> list[str]:
    """Lists what to keep in mind when reading these results, as sentences."""
    data, audit, arms = results.data, results.audit, results.measured
    notes = ["An audit gives a lower bound on leakage, never a guarantee."]
    notes += one_model.notes(audit.one_model) if audit.one_model else []
    utility = wording.utility(results).measure.name
    if wording.utility(results).is_clean:
        notes.append(
            f"Clean {utility} is what an arm gives on your data as it is, from models trained "
            f"again with true labels. Leakage is from models that saw {data.canaries} mislabeled "
            f"canaries, which harm their {utility}."
        )
    elif data.canaries and audit.candidates is None:  # Planted secrets have no wrong labels.
        notes.append(
            f"The {data.canaries} canaries carry wrong labels, which lowers the undefended "
            "model's accuracy: a defense that forgets them can look more accurate than it would "
            "on clean data. Set audit.clean_utility to measure that too."
        )
    notes += _one_answer(results)
    if data.duplicates:
        notes.append(
            f"{data.duplicates} records have an identical twin in the data. A twin blurs "
            "membership, so their leakage is understated."
        )
    if audit.targets < FEW_TARGETS:
        notes.append(
            f"With {audit.targets} target model{'s' * (audit.targets > 1)}, the intervals "
            "understate how much results vary from one training run to the next."
        )
    if exposing := {name: arm for name, arm in arms.items() if arm.trains_on_reference}:
        notes.append(_reference(exposing))
    if any(
        arm.has(coordinates="chosen") and arm.privacy and arm.privacy.noise for arm in arms.values()
    ):
        notes.append(PARTIAL_NOISE)
    if any("span" not in arm.leakage.get(SERVER, ["span"]) for arm in arms.values()):
        notes.append(_NO_SPAN)
    if any(
        arm.privacy and arm.privacy.epsilon and arm.privacy.unit == "row" for arm in arms.values()
    ):
        notes.append(
            "An ε for one row promises much less to a person with several, so a shipped model "
            "states none. Train on the members, and leave DP-SGD's unit at its default."
        )
    if any(arm.privacy and arm.privacy.covers == "fine-tuning" for arm in arms.values()):
        notes.append(FINE_TUNING_ONLY)
    return notes + _attack_notes(arms) + _skipped(audit.skipped)


def about_the_start(arms: Iterable[ArmResult]) -> str:
    """Says what follows from the figures for an attacker who has the initial weights."""
    if all(arm.hides_start for arm in arms if KNOWN_START in arm.worst):
        return (
            "A released model must start from a seed that stays secret, as one from "
            "Entangle's ship command does."
        )
    return "No secret seed hides public starting weights, so for those the other figures count it."


def gives_one_answer(results: Results, name: str) -> bool:
    """Whether an arm ranks records well enough, and yet nearly never puts a rare class first."""
    key = CLEAN * wording.utility(results).is_clean + "test_balanced_accuracy"
    arm = results.arms[name]
    return not arm.learned_nothing and is_at_chance(results, arm.utility.get(key))


def is_at_chance(results: Results, balanced_accuracy: Interval | None) -> bool:
    """Whether a balanced accuracy is at most a point above that of a constant prediction."""
    chance = results.constant.get("test_balanced_accuracy")
    return bool(balanced_accuracy and chance and balanced_accuracy.high <= chance.value + 0.01)


def _one_answer(results: Results) -> list[str]:
    name = results.chosen or results.candidate
    if not (name and gives_one_answer(results, name)):
        return []
    return [
        f"{name} nearly always gives the same class. Use its probabilities, with a threshold of "
        "your own, or audit it with train.class_weights='balanced'."
    ]


def _attack_notes(arms: dict[str, ArmResult]) -> list[str]:
    notes = []
    for name, arm in arms.items():
        defense = _DEFENSE_NAMES.get(arm.defense, arm.defense) if arm.defense else name
        ran = [attack for attack in arm.leakage[RECORDS] if attack in _ATTACK_NOTES]
        notes += [_ATTACK_NOTES[attack].format(defense=defense) for attack in ran]
    return list(dict.fromkeys(notes))


def _skipped(reasons: dict[str, str]) -> list[str]:
    """One note for all the attacks that share a reason."""
    attacks: dict[str, list[str]] = {}
    for name, why in reasons.items():
        attacks.setdefault(why.replace(f"{name} needs", "Such an attack needs"), []).append(name)
    return [f"Skipped {wording.listing(names)}. {why}" for why, names in attacks.items()]


def guarantee(guarantee: Guarantee) -> str:
    """States the differential privacy of a model's folder, and what its ε does not cover."""
    stated = f"ε = {guarantee.epsilon:.3g} at δ = {guarantee.delta:g}"
    return f"{stated}, for one {guarantee.unit or 'record'}. {_COVERS_THE_FOLDER}"


def no_guarantee(partial: Guarantee) -> str:
    """Says why a model has no ε, though a part of its making used a private method."""
    if not partial.noise:
        return "Clipping without noise gives no guarantee."
    if partial.covers == "fine-tuning":
        return (
            "Only the fine-tuning was private. The kept weights and the mask saw the data, so the "
            "model has no end-to-end guarantee."
        )
    return (
        "This model has no end-to-end guarantee, and so no ε. That takes DP-SGD from scratch, with "
        "enough noise, on the members, by whole people, and with preprocessing and initial weights "
        "that Entangle makes."
    )


def _reference(arms: dict[str, ArmResult]) -> str:
    text = "An arm that trains on the reference set exposes those records"
    aucs = {name: arm.worst[REFERENCE].auc for name, arm in arms.items() if REFERENCE in arm.worst}
    if not aucs:
        names = wording.listing(list(dict.fromkeys(a.series or n for n, a in arms.items())))
        return f"{text}, which were not attacked here: {names}."
    worst = max(aucs, key=lambda name: aucs[name].value)
    return (
        f"{text}: on them the attacks reach an AUC of {wording.percent(aucs[worst])}% in {worst}."
    )
