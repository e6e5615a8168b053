"""What a reader must know before quoting a figure, and what an audit could not see."""

from collections.abc import Iterable

from entangle import files
from entangle.measure.assessment import Assessment, Learning
from entangle.messages import counted
from entangle.report import wording
from entangle.report.additions import Additions
from entangle.results import KNOWN_START, PEOPLE, RECORDS, REFERENCE, ArmResult, Guarantee, OneModel

NOT_COVERED = (
    "Unless it says that it is for a person or a client, an ε is for adding or removing one "
    "record. It does not cover the choice of settings, by you or by a search, or which client "
    "holds which record. A study's own models are not for release, since their noise follows from "
    "the seed. The ε of a model from `entangle ship` covers its preprocessing too."
)
#: From experiments/one_model_strength.py. docs/explanation/findings.md has the figures.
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
#: What each kind of warning means, for pages that must not quote the data as a warning can.
_MEANINGS = {
    "inverted_membership": "The marks for “in the data” and “not in the data” look swapped.",
    "swapped_sides": "The records in the data and those outside it look swapped.",
    "unlike_sides": (
        "The records in the data differ from the others in ways that have nothing to do with the "
        "model, so the attacker's success is no evidence of leakage."
    ),
    "mismatched_columns": "The model's outputs do not seem to match the labels.",
    "people_on_both_sides": (
        "Some people's records were split between training and testing, which hides leakage."
    ),
    "rare_classes": "Some classes have too few records to be measured well.",
    "label_looks_like_quantity": "A quantity seems to have been audited as a set of classes.",
    "repeated_id": (
        "Several records seem to belong to one person, but were audited as if unrelated."
    ),
}
#: Fewer target models than this say too little about the variation between training runs.
_FEW_TARGETS = 8


def cautions(assessment: Assessment, additions: Additions) -> list[str]:
    """Lists what to keep in mind when reading an audit's figures, as sentences."""
    results = assessment.results
    canaries = results.data.canaries
    utility = wording.utility(results)
    notes = ["An audit gives a lower bound on leakage, never a guarantee."]
    if utility.is_clean:
        notes.append(
            f"Clean {utility.measure.name} is what an arm gives on your data as it is, from models "
            f"trained again with true labels. Leakage is from models that saw {canaries} "
            f"mislabeled canaries, which harm their {utility.measure.name}."
        )
    elif canaries and results.audit.candidates is None:  # Planted secrets have no wrong labels.
        notes.append(
            f"The {canaries} canaries carry wrong labels, which lowers the undefended "
            "model's accuracy: a defense that forgets them can look more accurate than it would "
            "on clean data. Set audit.clean_utility to measure that too."
        )
    if assessment.baseline and assessment.arm and assessment.gives_one_answer(assessment.arm):
        notes.append(
            f"{assessment.arm} nearly always gives the same class. Use its probabilities, with a "
            "threshold of your own, or audit it with train.class_weights='balanced'."
        )
    notes += _reference(assessment)
    notes += additions.cautions
    guarantees = [arm.privacy for arm in results.measured.values() if arm.privacy]
    if any(each.epsilon and each.unit == "row" for each in guarantees):
        notes.append(
            "An ε for one row promises much less to a person with several, so a shipped model "
            "states none. Train on the members, and leave DP-SGD's unit at its default."
        )
    if any(each.covers == "fine-tuning" for each in guarantees):
        notes.append(
            "After a rewind, ε covers the fine-tuning only. The kept weights and the mask saw the "
            "data, so the model has no end-to-end guarantee."
        )
    return notes + _release_steps(results.measured) + _skipped(results.audit.skipped)


def doubts(assessment: Assessment) -> list[str]:
    """Every warning in its own words, which can quote the data."""
    return [notice.text for notice in (*assessment.doubts, *assessment.learning_doubts)]


def plain_doubts(assessment: Assessment) -> list[str]:
    """The warnings about the input, retold without their words. Unknown kinds are counted."""
    codes = [notice.code for notice in assessment.doubts]
    known = [meaning for code, meaning in _MEANINGS.items() if code in codes]
    others = sum(code not in _MEANINGS for code in codes)
    if not others:
        return known
    count = counted(others, "further warning" if known else "warning")
    return [*known, f"The full report has {count} about the input."]


def learning_doubts(assessment: Assessment) -> list[str]:
    """The warnings about arms, for pages to hand over. They name arms, and never the data."""
    return [files.without_folders(notice.text) for notice in assessment.learning_doubts]


def blind_spots(assessment: Assessment) -> dict[str, str]:
    """What the audit could not see, each in a few words, with what the pages add to those."""
    results = assessment.results
    audit = results.audit
    name = assessment.arm
    skipped = f" Of the usual ones, {len(audit.skipped):,} could not run." if audit.skipped else ""
    spots = {
        "other attacks": "An audit shows what these attacks found, and is never a guarantee: a "
        f"better attack may find more.{skipped}",
        "other harms": "These include rebuilding a person's record, inferring facts about them, "
        "and unfair predictions.",
    }
    if audit.one_model:
        spots["any later version of this model"] = "Training again calls for a new audit."
    elif results.data.reference is None:
        spots["the training itself"] = "The audit relies on being told what was in the data."
    else:
        spots["the very model that you release"] = (
            "If it is trained on more or other records, it may leak differently."
        )
    if name and not any(a.startswith("white_") for a in results.arms[name].leakage[RECORDS]):
        spots["attacks on the model's inner workings by someone who has a copy"] = ""
    elif audit.one_model and "white_span" not in audit.attacks:
        spots["an attacker who knows the initial weights or their seed"] = ""
    if name and PEOPLE not in results.arms[name].worst:
        spots["people with several records"] = "Each record was attacked by itself."
    if name and assessment.learning.get(name) in (Learning.NOT_SHOWN, None):
        spots["whether the model beats always giving the same answer"] = ""
    if results.data.duplicates:
        twins = f"{results.data.duplicates:,} records that have an identical twin"
        spots[f"the full risk to {twins}"] = "Twins blur membership."
    if results.failures:
        spots[f"{counted(len(results.failures), 'method')} that failed and gave no figures"] = ""
    if name and audit.targets < _FEW_TARGETS and not audit.one_model:
        few = f"with only {counted(audit.targets, 'model')} attacked"
        spots[f"the variation between training runs, {few}"] = "The ranges are too narrow."
    return spots


def not_tested(assessment: Assessment) -> str:
    """What the audit could not see, in one sentence."""
    return f"Not tested: {'; '.join(blind_spots(assessment))}."


def of_one_model(audit: OneModel) -> list[str]:
    """Says how strong the audit of one model was, and what the blind baseline found."""
    if audit.offline:
        notes = [_OFFLINE]
    elif audit.shadows:
        notes = [
            f"The attacks compared it with {counted(audit.shadows, 'shadow model')}, and are as "
            "strong as in the study that those come from. But the intervals are wider, and they "
            "can find less in a model that trained on more records than the shadows did."
        ]
    else:
        notes = [_WITHOUT_SHADOWS]
    notes.append(
        "As a check, a classifier that sees only the records tried to tell members from "
        f"non-members. Its AUC was {wording.percent(audit.blind)}%, and should be near 50%."
    )
    if audit.skips_output_defense:
        notes.append(
            "The model alters its outputs before its users see them. These figures are of the raw "
            "outputs, which anyone who has the weights can get."
        )
    return notes


def about_the_start(arms: Iterable[ArmResult]) -> str:
    """Says what follows from the figures for an attacker who has the initial weights."""
    if all(arm.hides_start for arm in arms if KNOWN_START in arm.worst):
        return (
            "A released model must start from a seed that stays secret, as one from "
            "Entangle's ship command does."
        )
    return "No secret seed hides public starting weights, so for those the other figures count it."


def guarantee(guarantee: Guarantee) -> str:
    """States the differential privacy of a model's folder, and what its ε does not cover."""
    return (
        f"{wording.epsilon(guarantee)}, for one {guarantee.unit or 'record'}. It covers every file "
        "of the model's folder, preprocessing included. It does not cover the choice of settings, "
        "by you or by a search, nor the data's layout: its classes, its columns, and which of "
        "those hold numbers."
    )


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


def _reference(assessment: Assessment) -> list[str]:
    """Notes on the arms that train on the reference set, by what the attacks found there."""
    arms = assessment.results.arms
    sentences = {
        True: "Training on the reference set exposes those records: on them the attacks reach {}.",
        False: (
            "Training on the reference set can expose those records, though on them the attacks "
            "did not clearly beat guessing: they reach {}."
        ),
        None: (
            "Training on the reference set can expose those records, which were not attacked "
            "here: {}."
        ),
    }
    notes = []
    for is_exposed, sentence in sentences.items():
        names = [name for name, status in assessment.reference.items() if status is is_exposed]
        if names and is_exposed is None:
            families = dict.fromkeys(arms[name].series or name for name in names)
            notes.append(sentence.format(wording.listing(list(families))))
        elif names:
            worst = max(names, key=lambda name: arms[name].worst[REFERENCE].auc.value)
            auc = wording.percent(arms[worst].worst[REFERENCE].auc)
            notes.append(sentence.format(f"an AUC of {auc}% in {worst}"))
    return notes


def _release_steps(arms: dict[str, ArmResult]) -> list[str]:
    defenses = dict.fromkeys(
        arm.defense or name for name, arm in arms.items() if "lira_released" in arm.leakage[RECORDS]
    )
    return [
        f"{'HAMP' if defense == 'hamp' else defense}'s worst case includes its raw logits, as if "
        "the weights were published. The attacks lira_released and label_only see only what its "
        "release step gives out."
        for defense in defenses
    ]


def _skipped(reasons: dict[str, str]) -> list[str]:
    """One note for all the attacks whose reasons differ only in starting with their names."""
    attacks: dict[str, list[str]] = {}
    for name, why in reasons.items():
        shared = f"Such an attack{why.removeprefix(name)}" if why.startswith(name) else why
        attacks.setdefault(shared, []).append(name)
    return [f"Skipped {wording.listing(names)}. {why}" for why, names in attacks.items()]
