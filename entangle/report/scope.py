"""What an audit did and did not test, for a reader who is no specialist."""

from entangle.measure.assessment import judge
from entangle.messages import counted
from entangle.report import cautions, plain, wording
from entangle.results import PEOPLE, RECORDS, ArmResult, Results

_QUESTION = (
    "A model can give away which records it was trained on. This is called leakage, and it matters "
    "when being in the data is itself private, as being a patient is."
)


def tested(results: Results, label: str | int | None) -> list[str]:
    """Paragraphs on the question, the audit and the defense. `label` is the predicted column."""
    data, audit = results.data, results.audit
    records = counted(data.pool, "record") + (f" of {data.people:,} people" if data.people else "")
    source = plain.quoted(plain.source_name(results))
    # One model's non-members can come from another file.
    covered = f"The audited data is {records}{f' from {source}' * (not audit.one_model)}."
    covered += f" The task is to predict the column {plain.quoted(str(label))}." if label else ""
    if given := audit.one_model:
        models = (
            f"The audit examined one given model, which was trained on {given.members:,} of "
            f"these records, from {source}, and not on the other {given.non_members:,}."
        )
    elif _was_trained_elsewhere(results):
        attacked = counted(audit.targets, "model")
        models = f"The audit examined the outputs of {attacked} trained elsewhere."
    else:
        models = _methods(results)
    attacks = f"The attacker tried {counted(len(audit.attacks), 'attack')}"
    attacks += ", and each figure is from the strongest." if audit.attacks[1:] else "."
    how = " ".join([covered, models, *[attacks] * bool(results.measured)])
    _, arm, baseline = judge(results)
    if not (arm and baseline):
        return [_QUESTION, how]
    defense = f"“The defense” here is {plain.quoted(arm)}, which {_does(results.arms[arm])}."
    return [_QUESTION, how, defense]


def _does(arm: ArmResult) -> str:
    """What an arm does, as far as its settings tell."""
    if arm.procedure == "estimator":
        return "is a model from another library"
    if arm.procedure == "federated":
        return "trains the model across several parties, who keep their records"
    if arm.procedure == "continual":
        return "goes on to train the model on other tasks"
    if arm.rate:
        change = "resets" if arm.rewinds else "removes"
        return f"{change} {wording.share(arm.rate)} of the numbers that the model has learned"
    if arm.defense in (None, "none"):
        return "trains the model with other settings"
    return "trains the model in a way that is meant to leak less"


def _methods(results: Results) -> str:
    models = f"{results.audit.models:,} models, each trained on half of these records"
    if search := results.frontier:
        tried = f"A search tried {counted(len(search.candidates), 'method')} of training."
        return tried + f" Each figure here rests on {models}." * bool(results.measured)
    if len(results.arms) == 1:
        return f"The audit used {models}."
    return f"The audit compared {len(results.arms):,} methods of training. Each had {models}."


def not_tested(results: Results) -> list[str]:
    """The limits of this audit, one to an item."""
    data, audit = results.data, results.audit
    arms = [results.arms[name] for name in judge(results).arms]
    skipped = f" Of the usual ones, {len(audit.skipped):,} could not run." * bool(audit.skipped)
    found = [
        "Other attacks. An audit shows what these attacks found, and is never a guarantee: a "
        f"better attack may find more.{skipped}",
        "Other harms, such as rebuilding a person's record, inferring facts about them, or unfair "
        "predictions.",
    ]
    if audit.one_model:
        found.append("Any later version of this model. Training again calls for a new audit.")
    elif _was_trained_elsewhere(results):
        found.append("The training itself. The audit relies on being told what was in the data.")
    else:
        found.append(
            "The very model that you release. If it is trained on more or other records, it may "
            "leak differently."
        )
    if arms and not any(name.startswith("white_") for name in arms[-1].leakage[RECORDS]):
        found.append("Attacks on the model's inner workings, by someone who has a copy of it.")
    elif audit.one_model and "white_span" not in audit.attacks:
        found.append("An attacker who knows the initial weights, or the seed that they came from.")
    if arms and PEOPLE not in arms[-1].worst:
        found.append("People with several records. Each record was attacked by itself.")
    if arms and arms[-1].learned is None:
        found.append("Whether the model beats always giving the same answer.")
    if data.duplicates:
        found.append(f"The full risk to {data.duplicates:,} records that have an identical twin.")
    if results.failures:
        found.append(f"{counted(len(results.failures), 'method')} that failed and gave no figures.")
    if arms and audit.targets < cautions.FEW_TARGETS and not audit.one_model:
        found.append(
            f"Variation between training runs. With only {counted(audit.targets, 'model')} "
            "attacked, the ranges are too narrow."
        )
    return found


def proven(results: Results) -> list[str]:
    """What differential privacy adds to the audit, if the judged arm was trained with it."""
    name = judge(results).arm
    privacy = results.arms[name].privacy if name else None
    if not (name and privacy and privacy.epsilon is not None):
        return []
    if privacy.covers == "fine-tuning":
        return [
            f"{wording.capitalized(plain.method(results, name))} uses differential privacy only in "
            "the last stage of training, and so gives no mathematical limit on leakage."
        ]
    stated = (
        f"{wording.capitalized(plain.method(results, name))} uses differential privacy, a "
        "mathematical limit on leakage, with "
        f"ε = {privacy.epsilon:.3g} at δ = {privacy.delta:g} for one "
        f"{privacy.unit if privacy.unit in ('person', 'client') else 'record'}. "
        "Lower is more private."
    )
    return [f"{stated} The full report lists what that limit does not cover."]


def _was_trained_elsewhere(results: Results) -> bool:
    return results.data.reference is None
