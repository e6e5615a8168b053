"""What a reader must know before quoting a figure, and what an audit could not see."""

from collections.abc import Collection, Iterable

from entangle import files
from entangle.measure.assessment import Assessment, Blindness, Untested
from entangle.messages import Notice, counted
from entangle.report import wording
from entangle.report.additions import Additions
from entangle.results import (
    KNOWN_START,
    RECORDS,
    REFERENCE,
    ArmResult,
    Guarantee,
    OneModel,
    Results,
)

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
    "cut_texts": "Texts were cut short, so the attacks never saw what their ends give away.",
    "unread_parts": "Some fields or turns of the texts never reached the model.",
    "unlike_shadows": (
        "The models that were trained for comparison do not behave like this one, so their recipe "
        "or the list of its records is probably wrong."
    ),
    "unfit_model": (
        "The model predicts these records far worse than a constant, so they are probably not in "
        "the form that it was trained on."
    ),
    "rare_classes": "Some classes have too few records to be measured well.",
    "label_looks_like_quantity": "A quantity seems to have been audited as a set of classes.",
    "repeated_id": (
        "Several records seem to belong to one person, but were audited as if unrelated."
    ),
}
#: What each kind of blindness means, where no warning says it.
_BLINDNESS = {
    Blindness.NO_SHADOWS: "The attacks had no shadow models, and so can miss most of a leak.",
    Blindness.OFFLINE_SHADOWS: (
        "No attack used shadow models that trained on the audited records, and attacks without "
        "those miss much of a leak."
    ),
    Blindness.TOO_FEW_RECORDS: "There are too few members or non-members to measure. Add records.",
    Blindness.BELOW_CHANCE: (
        "An AUC is far below 50%, so an attacker who guessed the opposite could beat guessing. "
        "Check which records are marked as members, and that both sides come from one source."
    ),
}
_SHADOWS_OF_A_MODEL = (
    "To have shadows trained, audit it with its recipe, which is a fitted estimator or the config "
    "that trained it, and do not decline them."
)
_SHADOWS_OF_OUTPUTS = (
    "Save the outputs of about 16 more models, each trained in the same way on a random half of "
    "these records, and run the default attacks. --target=N gives one model's own figure. Or pass "
    "the model itself to audit_model, which trains shadows for it."
)
_SHADOWS_OF_A_STUDY = "Add lira to audit.attacks, or leave that at its default."
#: Each topic in a few words, and what the pages add to those.
_UNTESTED = {
    Untested.OTHER_ATTACKS: (
        "other attacks",
        "An audit shows what these attacks found, and is never a guarantee: a better attack may "
        "find more.{skipped}",
    ),
    Untested.OTHER_HARMS: (
        "other harms",
        "These include rebuilding a person's record, and unfair predictions.",
    ),
    Untested.ATTRIBUTES: ("whether a hidden fact about a person can be inferred", ""),
    Untested.LATER_VERSIONS: (
        "any later version of this model",
        "Training again calls for a new audit.",
    ),
    Untested.TRAINING: (
        "the training itself",
        "The audit relies on being told what was in the data.",
    ),
    Untested.RELEASED_MODEL: (
        "the very model that you release",
        "If it is trained on more or other records, it may leak differently.",
    ),
    Untested.WEIGHTS: ("attacks on the model's inner workings by someone who has a copy", ""),
    Untested.KNOWN_START: ("an attacker who knows the initial weights or their seed", ""),
    Untested.PEOPLE: ("people with several records", "Each record was attacked by itself."),
    Untested.SMALL_GROUPS: ("{groups} that could not be measured", "Small groups can leak most."),
    Untested.LEARNING: ("whether the model beats always giving the same answer", ""),
    Untested.TWINS: (
        "the full risk to {twins:,} records that have an identical twin",
        "Twins blur membership.",
    ),
    Untested.FAILED_ARMS: ("{failures} that failed and gave no figures", ""),
    Untested.VARIATION: (
        "the variation between training runs, with only {targets} attacked",
        "The ranges are too narrow.",
    ),
}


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


def meanings(notices: Iterable[Notice]) -> list[str]:
    """Retells the warnings of known kinds without their words, which can quote the data."""
    codes = {notice.code for notice in notices if notice.is_warning}
    return [meaning for code, meaning in _MEANINGS.items() if code in codes]


def plain_doubts(assessment: Assessment) -> list[str]:
    """The `meanings` of the warnings about the input. Unknown kinds are counted."""
    known = meanings(assessment.doubts)
    others = sum(notice.code not in _MEANINGS for notice in assessment.doubts)
    if not others:
        return known
    count = counted(others, "further warning" if known else "warning")
    return [*known, f"The full report has {count} about the input."]


def learning_doubts(assessment: Assessment) -> list[str]:
    """The warnings about arms, for pages to hand over. They name arms, and never the data."""
    return [files.without_folders(notice.text) for notice in assessment.learning_doubts]


def why_blind(blindness: Collection[Blindness], results: Results | None = None) -> list[str]:
    """Says why an audit was blind, and how to get any shadows that it lacks.

    Without `results`, the audit is of one model.
    """
    sentences = [_BLINDNESS.get(reason) or _MEANINGS[reason] for reason in blindness]
    if {Blindness.NO_SHADOWS, Blindness.OFFLINE_SHADOWS}.isdisjoint(blindness):
        return sentences
    if results is None or results.audit.one_model:
        return [*sentences, _SHADOWS_OF_A_MODEL]
    is_study = results.data.reference is not None
    return [*sentences, _SHADOWS_OF_A_STUDY if is_study else _SHADOWS_OF_OUTPUTS]


def blind_spots(assessment: Assessment) -> dict[str, str]:
    """What the audit could not see, each in a few words, with what the pages add to those."""
    results = assessment.results
    skipped = len(results.audit.skipped)
    words = {
        "skipped": f" Of the usual ones, {skipped:,} could not run." if skipped else "",
        "groups": counted(
            len(results.unmeasured(assessment.arm)) if assessment.arm else 0, "group"
        ),
        "twins": results.data.duplicates,
        "failures": counted(len(results.failures), "method"),
        "targets": counted(results.audit.targets, "model"),
    }
    spots = (_UNTESTED[topic] for topic in assessment.untested)
    return {topic.format(**words): detail.format(**words) for topic, detail in spots}


def not_tested(assessment: Assessment) -> str:
    """What the audit could not see, in one sentence."""
    return f"Not tested: {'; '.join(blind_spots(assessment))}."


def of_one_model(audit: OneModel) -> list[str]:
    """Says how strong the audit of one model was, and what the blind baseline found."""
    if audit.offline:
        notes = [_OFFLINE]
    elif audit.shadows:
        notes = [
            f"The attacks compared it with {counted(audit.shadows, 'shadow model')}. They can find "
            "less if it trained on more records than the shadows did, or in another way."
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
        True: "Learning from the reference set exposes its records: on them the attacks reach {}.",
        False: (
            "Learning from the reference set can expose those records, though on them the attacks "
            "did not clearly beat guessing: they reach {}."
        ),
        None: (
            "Learning from the reference set can expose those records, which were not attacked "
            "here, or are too few to measure: {}."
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
