"""Renders `summary.html`: two printed pages for a reader who is no specialist.

It is made from the results and never from the records. Notes, warnings and errors can quote the
data, so none of them is printed, and it names no person and no record.
"""

from entangle.measure.assessment import Assessment, assess
from entangle.messages import counted
from entangle.report import advice, cautions, page, review, search, wording
from entangle.report.additions import Additions
from entangle.report.wording import Table
from entangle.results import (
    CANARIES,
    CLASS_COLUMN,
    KNOWN_START,
    RECORDS,
    REFERENCE,
    ArmResult,
    DataSummary,
    Results,
)
from entangle.stats.intervals import Interval
from entangle.types import Json

_PROCEDURES = {
    "estimator": "is a model from another library",
    "spectral": "keeps only the broadest patterns that the model has learned",
    "linear": "adds up a fixed weight for each column",
    "boosting": "adds up many small decision trees",
    "private_boosting": "adds up many random decision trees, with noise that hides any one person",
}


def render(results: Results, provenance: Json, additions: Additions) -> str:
    """The summary as a page of HTML. `provenance` is the content of `config.json`."""
    assessment = assess(results)
    config = provenance["config"]
    return page.fill(
        "summary.html",
        results=results,
        assessment=assessment,
        additions=additions,
        advice=advice.advice(assessment, additions),
        tested=_tested(assessment, config.get("data", {}).get("label"), additions),
        proven=_proven(assessment),
        exposed=_exposed(assessment, additions) if assessment.arm else [],
        cost=[*_cost(assessment), *search.good_for(assessment)],
        quality=_quality(assessment),
        is_about_another_arm=review.is_about_another_arm(assessment),
        tests=review.tests(assessment),
        about_tests=review.about_tests(results),
        shipped=review.shipped(results),
        seed=config.get("seed"),
        versions=provenance["versions"],
    )


def _tested(assessment: Assessment, label: str | int | None, additions: Additions) -> list[str]:
    """Paragraphs on the audit and the defense. `label` is the predicted column."""
    results = assessment.results
    data = results.data
    given = results.audit.one_model
    records = counted(data.pool, "record") + (f" of {data.people:,} people" if data.people else "")
    source = wording.quoted(wording.source_name(results))
    # One model's non-members can come from another file.
    sentences = [f"The audited data is {records if given else f'{records} from {source}'}."]
    if label:
        sentences.append(f"The task is to predict the column {wording.quoted(str(label))}.")
    if given:
        sentences.append(
            f"The audit examined one given model, which was trained on {given.members:,} of "
            f"these records, from {source}, and not on the other {given.non_members:,}."
        )
    elif data.reference is None:
        attacked = counted(results.audit.targets, "model")
        sentences.append(f"The audit examined the outputs of {attacked} trained elsewhere.")
    else:
        sentences += filter(None, [_methods(results), wording.pooled_seeds(results)])
    attacks = len(results.attacks_on(assessment.arms))
    if attacks:
        strongest = ", and each figure on membership is from the strongest" if attacks > 1 else ""
        sentences.append(f"The attacker tried {counted(attacks, 'attack')}{strongest}.")
    paragraphs = [" ".join(sentences)]
    if assessment.arm and assessment.baseline and not additions.answer:
        name = wording.quoted_arm(assessment.arm)
        does = _does(results.arms[assessment.arm], additions)
        paragraphs.append(f"“The defense” here is {name}, which {does}.")
    return paragraphs


def _does(arm: ArmResult, additions: Additions) -> str:
    """What an arm does, as far as its settings tell."""
    described = {**_PROCEDURES, **additions.procedures}
    if arm.procedure and arm.procedure in described:
        return described[arm.procedure]
    if arm.rate:
        change = "resets" if arm.rewinds else "removes"
        return f"{change} {wording.share(arm.rate)} of the numbers that the model has learned"
    if arm.defense in (None, "none"):
        return "trains the model with other settings"
    return "trains the model in a way that is meant to leak less"


def _methods(results: Results) -> str:
    models = f"{results.audit.models:,} models, each trained on half of these records"
    if results.frontier:
        tried = f"A search tried {counted(len(results.frontier.candidates), 'method')} of training."
        return f"{tried} The study rests on {models}." if results.measured else tried
    if len(results.arms) == 1:
        return f"The audit used {models}."
    return f"The audit compared {len(results.arms):,} methods of training. Each had {models}."


def _proven(assessment: Assessment) -> str:
    """What differential privacy adds to the audit, if the judged arm was trained with it."""
    name = assessment.arm
    privacy = assessment.arms[name].privacy if name else None
    if not (name and privacy and privacy.epsilon is not None):
        return ""
    subject = wording.capitalized(wording.method(assessment, name))
    if len(assessment.results.arms) == 1:
        subject = "The model"
    if privacy.covers == "fine-tuning":
        return (
            f"{subject} uses differential privacy only in the last stage of training, and so gives "
            "no mathematical limit on leakage."
        )
    unit = "record" if privacy.unit in (None, "row") else privacy.unit
    return (
        f"{subject} uses differential privacy, a mathematical limit on leakage, with "
        f"{wording.epsilon(privacy)} for one {unit}. Lower is more private. The full report lists "
        "what that limit does not cover."
    )


def _exposed(assessment: Assessment, additions: Additions) -> list[str]:
    """A paragraph each on groups, on planted and set-aside records, and on stronger attackers."""
    paragraphs = [_groups(assessment), _planted(assessment), _set_aside(assessment)]
    for key, group in additions.groups.items():
        aucs = _aucs(assessment, key)
        if aucs:
            paragraphs.append([group.plain, _picks(assessment, aucs)])
    aucs = _aucs(assessment, KNOWN_START)
    if aucs:
        known = (
            "Over all records, an attacker who also knows the initial weights, from which training "
            f"started, picks the right one of two {_times(assessment, aucs)}."
        )
        paragraphs.append([known, cautions.about_the_start(assessment.arms.values())])
    return [" ".join(sentences) for sentences in paragraphs if sentences]


def _groups(assessment: Assessment) -> list[str]:
    results = assessment.results
    arms = assessment.arms
    measured = set().union(*(arm.subgroups for arm in arms.values()))
    if not measured:
        return ["Leakage was not measured by group, so some groups may be worse off than others."]
    if assessment.exposed:
        # The judged arm comes last, and its most exposed group matters most.
        name, subgroup = list(assessment.exposed.items())[-1]
        opening = f"the most exposed group is {_who(results.data, *subgroup)}."
        if len(results.arms) > 1:
            opening = f"with {wording.method(assessment, name)}, {opening}"
        aucs = {n: a.subgroups[subgroup].auc for n, a in arms.items() if subgroup in a.subgroups}
        average = wording.in_100(arms[name].worst[RECORDS].auc.value)
        sentences = [
            wording.capitalized(opening),
            _picks(assessment, aucs),
            f"Over all records, it is {wording.by_arm(assessment, {name: average})}.",
        ]
    else:
        sentences = [
            f"Of the {counted(len(measured), 'group')} measured, none was clearly far worse off "
            "than the average. Single records can still be."
        ]
    return sentences


def _who(data: DataSummary, column: str, value: str) -> str:
    """Describes a group. Its value is a cell of the data, and could be somebody's id."""
    sizes = data.sizes_by_column.get(column, {})
    size = f", with {counted(sizes[value], 'record')}" if value in sizes else ""
    is_smallest = value in sizes and all(sizes[value] < n for v, n in sizes.items() if v != value)
    which = "the smallest" if is_smallest else "one"
    if column != CLASS_COLUMN:
        return f"{which} of the groups by the column {wording.quoted(column)}{size}"
    # One of many classes may be a person, as in recognizing faces. Where people are known, each
    # measured class has several of them.
    if data.classes <= 2 or data.people:
        return f"the class {wording.quoted(value)}{size}"
    return f"{which} of the classes{size}"


def _planted(assessment: Assessment) -> list[str]:
    results = assessment.results
    aucs = _aucs(assessment, CANARIES)
    if not aucs:
        return []
    kind = "a wrong answer" if results.audit.candidates is None else "a made-up secret"
    planted = f"the audit planted {results.data.canaries:,} with {kind}"
    sentences = [f"To stand for the most unusual records, {planted}."]
    tprs = {name: results.arms[name].worst[CANARIES].tpr_at_1_percent for name in aucs}
    counts = {name: f"{wording.in_100(tpr.value)} in 100" for name, tpr in tprs.items() if tpr}
    if len(counts) == len(aucs):
        finds = wording.by_arm(assessment, counts)
        sentences.append(f"Of those used in training, the attacker finds {finds}.")
    else:
        sentences.append(_picks(assessment, aucs))
    shares = {name: arm.utility.get("secret_extracted") for name, arm in assessment.arms.items()}
    recited = {name: share for name, share in shares.items() if share}
    if recited:
        times = _times(assessment, recited)
        sentences.append(f"When prompted, the model recites such a secret {times}.")
    return sentences


def _set_aside(assessment: Assessment) -> list[str]:
    exposed = [assessment.reference[n] for n in assessment.arms if n in assessment.reference]
    if not exposed:
        return []
    opening = "A defense also trained on records that were set aside."
    if True in exposed:
        opening = "Records that were set aside are exposed too, since a defense trained on them."
    elif None in exposed:
        opening += " Their leakage was not measured, and they may be exposed too."
    else:
        opening += " The attacks did not clearly beat guessing on them."
    aucs = _aucs(assessment, REFERENCE)
    return [opening, _picks(assessment, aucs)] if aucs else [opening]


def _aucs(assessment: Assessment, group: str) -> dict[str, Interval]:
    rates = {name: arm.worst.get(group) for name, arm in assessment.arms.items()}
    return {name: each.auc for name, each in rates.items() if each and each.is_resolved}


def _picks(assessment: Assessment, aucs: dict[str, Interval]) -> str:
    times = _times(assessment, aucs)
    return f"Of two such records, the attacker picks the one in the data {times}."


def _times(assessment: Assessment, shares: dict[str, Interval]) -> str:
    times = {name: wording.times_in_100(share.value) for name, share in shares.items()}
    return wording.by_arm(assessment, times)


def _cost(assessment: Assessment) -> list[str]:
    """Sentences on how the judged arm differs from the baseline in quality and in training."""
    results = assessment.results
    if results.chosen and results.chosen == results.baseline:
        return ["No method that the search tried was more useful, so there is no cost."]
    if not (assessment.arm and assessment.baseline):
        return ["This audit judged no defense, so it gives no cost."]
    utility = wording.utility(results)
    sentences = [advice.cost(assessment, assessment.arm)]
    if results.data.canaries and not (utility.is_clean or results.audit.candidates):
        sentences.append("The planted records affect these figures, and can flatter a defense.")
    if assessment.is_no_better_than_constant:
        measure = utility.measure.name
        sentences.append(f"Its {measure} is no better than that of always giving the same answer.")
    before, after = (arm.cost_epochs for arm in assessment.arms.values())
    if after and before:
        ratio = after / before
        computing = "as much" if ratio < 1.05 else f"{ratio:.1f} times the"
        if ratio < 0.95:
            computing = f"{ratio:.0%} as much"
        sentences.append(f"Its training takes about {computing} computing.")
    return sentences


def _quality(assessment: Assessment) -> Table:
    """Each measure that the verdict uses, for the judged and the best arms, and for a constant."""
    results = assessment.results
    utilities = wording.utilities(results)
    rows = []
    for name, arm in assessment.arms_and_best.items():
        values = (each.measure.plain(arm.utility.get(each.key)) for each in utilities)
        rows.append([wording.heading(assessment, name), *values])
    constants = [results.constant.get(each.as_audited.key) for each in utilities]
    if all(constants):
        values = (each.measure.plain(c) for each, c in zip(utilities, constants, strict=True))
        rows.append(["Always the same answer", *values])
    names = (wording.capitalized(each.measure.name) for each in utilities)
    return Table(["On records not used in training", *names], rows)
