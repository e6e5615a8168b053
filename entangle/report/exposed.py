"""Who is most exposed, in words that name no person and no record."""

from entangle.measure.assessment import judge
from entangle.messages import counted
from entangle.report import cautions, plain, wording
from entangle.results import (
    CANARIES,
    CLASS_COLUMN,
    KNOWN_START,
    RECORDS,
    REFERENCE,
    SERVER,
    ArmResult,
    DataSummary,
    Results,
)
from entangle.stats.intervals import Interval

Arms = dict[str, ArmResult]


def most_exposed(results: Results) -> list[str]:
    """A paragraph each on groups, on planted records, and on records that a defense trains on."""
    arms = {name: results.arms[name] for name in judge(results).arms}
    if not arms:
        return []
    parts = _groups(results, arms), _planted(results, arms), _set_aside(results, arms)
    stronger = _to_the_server(results, arms), _with_the_start(results, arms)
    return [" ".join(each) for each in (*parts, *stronger) if each]


def _with_the_start(results: Results, arms: Arms) -> list[str]:
    aucs = {n: arm.worst[KNOWN_START].auc for n, arm in arms.items() if KNOWN_START in arm.worst}
    if not aucs:
        return []
    return [
        "Over all records, an attacker who also knows the initial weights, from which training "
        f"started, picks the right one of two {_times(results, aucs)}.",
        cautions.about_the_start(arms.values()),
    ]


def _to_the_server(results: Results, arms: Arms) -> list[str]:
    aucs = {name: arm.worst[SERVER].auc for name, arm in arms.items() if SERVER in arm.worst}
    opening = "Whoever collects the parties' updates sees more than the finished model."
    return [opening, _picks(results, aucs)] if aucs else []


def _groups(results: Results, arms: Arms) -> list[str]:
    measured = set().union(*(arm.subgroups for arm in arms.values()))
    if not measured:
        return ["Leakage was not measured by group, so some groups may be worse off than others."]
    found = []
    # The judged arm comes last, and its most exposed group matters most.
    uneven = [(name, arm.most_exposed) for name, arm in arms.items() if arm.most_exposed]
    if uneven:
        name, subgroup = uneven[-1]
        where = f"With {plain.method(results, name)}, t" if len(results.arms) > 1 else "T"
        theirs = {n: a.subgroups[subgroup].auc for n, a in arms.items() if subgroup in a.subgroups}
        average = arms[name].worst[RECORDS].auc.value
        found += [
            f"{where}he most exposed group is {_who(results.data, *subgroup)}.",
            _picks(results, theirs),
            f"Over all records, it is {plain.by_arm(results, {name: plain.in_100(average)})}.",
        ]
    else:
        found.append(
            f"Of the {counted(len(measured), 'group')} measured, none was clearly far worse off "
            "than the average. Single records can still be."
        )
    if left_out := sum(map(len, wording.subgroup_sizes(results.data).values())) - len(measured):
        found.append(f"Another {counted(left_out, 'group')} could not be measured.")
    return found


def _who(data: DataSummary, column: str, value: str) -> str:
    """Describes a group. Its value is a cell of the data, and could be somebody's id."""
    sizes = wording.subgroup_sizes(data).get(column, {})
    size = f", with {counted(sizes[value], 'record')}" if value in sizes else ""
    is_smallest = value in sizes and all(sizes[value] < n for v, n in sizes.items() if v != value)
    which = "the smallest" if is_smallest else "one"
    if column != CLASS_COLUMN:
        return f"{which} of the groups by the column {plain.quoted(column)}{size}"
    # One of many classes may be a person, as in recognizing faces. Where people are known, each
    # measured class has several of them.
    if data.classes <= 2 or data.people:
        return f"the class {plain.quoted(value)}{size}"
    return f"{which} of the classes{size}"


def _planted(results: Results, arms: Arms) -> list[str]:
    rates = {name: arm.worst[CANARIES] for name, arm in arms.items() if CANARIES in arm.worst}
    if not rates:
        return []
    has_secrets = results.audit.candidates is not None
    kind = "a made-up secret" if has_secrets else "a wrong answer"
    planted = f"the audit planted {results.data.canaries:,} with {kind}"
    found = [f"To stand for the most unusual records, {planted}."]
    tprs = {name: each.tpr_at_1_percent for name, each in rates.items() if each.tpr_at_1_percent}
    if len(tprs) == len(rates):
        counts = {name: f"{plain.in_100(tpr.value)} in 100" for name, tpr in tprs.items()}
        found.append(
            f"Of those used in training, the attacker finds {plain.by_arm(results, counts)}."
        )
    else:
        aucs = {name: each.auc for name, each in rates.items()}
        found.append(_picks(results, aucs))
    recited = {n: share for n, a in arms.items() if (share := a.utility.get("secret_extracted"))}
    if recited:
        found.append(f"When prompted, the model recites such a secret {_times(results, recited)}.")
    return found


def _set_aside(results: Results, arms: Arms) -> list[str]:
    if not any(arm.trains_on_reference for arm in arms.values()):
        return []
    found = ["Records that were set aside are exposed too, since a defense trained on them."]
    aucs = {n: arm.worst[REFERENCE].auc for n, arm in arms.items() if REFERENCE in arm.worst}
    return [*found, _picks(results, aucs)] if aucs else found


def _picks(results: Results, aucs: dict[str, Interval]) -> str:
    return f"Of two such records, the attacker picks the one in the data {_times(results, aucs)}."


def _times(results: Results, shares: dict[str, Interval]) -> str:
    return plain.by_arm(results, {n: plain.times_in_100(s.value) for n, s in shares.items()})
