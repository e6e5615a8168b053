"""The verdict in plain words. A difference counts only if its paired interval excludes zero."""

import dataclasses

from entangle.measure.assessment import (
    Judgment,
    Outcome,
    direction,
    judge,
    leakage_against,
    leaks_somewhere,
    may_exceed_budget,
)
from entangle.report import cautions, series_verdict, wording
from entangle.results import (
    CANARIES,
    CONVENTIONS,
    KNOWN_START,
    PEOPLE,
    RECORDS,
    REFERENCE,
    SERVER,
    ArmResult,
    Difference,
    Entanglement,
    Rates,
    Results,
    Role,
    Search,
    first_with_role,
)


@dataclasses.dataclass(frozen=True)
class Verdict:
    """Any doubts about the input, one answer, and the sentences that back it."""

    doubts: list[str]
    answer: str
    details: list[str]


def candidate_differences(results: Results) -> dict[str, Difference]:
    """The candidate minus each other arm, by that arm's name. Empty without a candidate."""
    return results.comparisons.get(results.candidate, {}) if results.candidate else {}


def verdict(results: Results) -> Verdict:
    """Says whether the candidate leaks less than the baseline and each control, and at what cost.

    A search is judged by the arm that it chose. A study that lacks a candidate or a baseline is
    told whether one of its arms leaks at all.
    """
    doubts, failures, judged = results.data.warnings, results.failures, judge(results)
    if results.frontier:
        answer = _of_search(results, results.frontier, judged)
        return Verdict(doubts, answer, [*_exposed(results), *failures])
    candidate, baseline = judged.arm, judged.baseline
    if candidate is None or baseline is None:
        answer = " ".join([_of_one_arm(results, judged), *series_verdict.at_equal_utility(results)])
        details = series_verdict.at_equal_settings(results)
        return Verdict(doubts, answer, [*details, *_exposed(results), *failures])
    differences = candidate_differences(results)
    if judged.outcome is Outcome.LEARNED_NOTHING:
        model = "The rewound model" if results.arms[candidate].rewinds else f"The arm {candidate}"
        answer = f"{model} learned nothing, so its leakage says nothing for the method"
        return Verdict(doubts, f"{answer}: {_cost(results, differences[baseline])}.", failures)
    sentences = [_against_baseline(results, candidate, baseline)]
    sentences += _against_controls(results, candidate, baseline)
    details = []
    if results.headline.group == CANARIES:
        change = differences[baseline].leakage[RECORDS].auc
        moved = {-1: "fell", 0: "did not clearly change", 1: "rose"}[direction(change)]
        details.append(f"On ordinary records the AUC {moved}: {wording.points(change)} points.")
    return Verdict(doubts, " ".join(sentences), details + _exposed(results) + failures)


def _against_baseline(results: Results, candidate: str, baseline: str) -> str:
    group, metric = results.headline.group, results.headline.metric
    difference = results.comparisons[candidate][baseline]
    subject = wording.treatment(results, candidate)
    if not results.arms[baseline].is_undefended:
        subject = f"compared with the arm {baseline}, {subject}"
    effect = {-1: "reduced", 0: "made no clear difference to", 1: "increased"}[
        leakage_against(results, candidate, baseline)
    ]
    before, after = (
        wording.bare_percent(results.arms[name].worst[group][metric])
        for name in (baseline, candidate)
    )
    return (
        f"{wording.capitalized(subject)} {effect} leakage: {wording.headline(results)} went from "
        f"{before} to {after}, and {_cost(results, difference)}."
    )


def _against_controls(results: Results, candidate: str, baseline: str) -> list[str]:
    phrases = {-1: "leaked less than", 0: "cannot be told apart from", 1: "leaked more than"}
    controls: dict[int, list[str]] = {sign: [] for sign in phrases}
    for name in results.comparisons[candidate]:
        if name != baseline:
            sign = leakage_against(results, candidate, name)
            controls[sign].append(_control(results, candidate, name))
    return [f"It {phrases[s]} {wording.listing(names)}." for s, names in controls.items() if names]


def _control(results: Results, candidate: str, name: str) -> str:
    """Names a control with its utility, since a model that learns nothing leaks nothing."""
    ours, arm, convention = results.arms[candidate], results.arms[name], CONVENTIONS.get(name)
    text = (convention and convention.description) or name
    if ours.procedure == arm.procedure == "scratch" and arm.defense != "none":
        text = f"the arm {name}"  # "The defense from scratch" would fit the candidate too.
    elif text != name and not _is_like_for_like(ours, arm):
        text = f"the arm {name}"
    if arm.learned_nothing:
        return f"{text} (which learned nothing)"
    change = results.comparisons[candidate][name].utility[results.utility]
    if change is None or direction(change) == 0:
        return text
    measure = wording.utility(results).measure
    # The change is the candidate's value minus the control's, and the words are about the control.
    words = measure.higher if direction(change) < 0 else measure.lower
    return f"{text} ({measure.amount(change)} {words})"


def _is_like_for_like(candidate: ArmResult, control: ArmResult) -> bool:
    """Words such as "a random mask" imply the candidate's model, and its defense or none."""
    same_defense = control.defense in (candidate.defense, "none", None)
    return same_defense and wording.own_setup(candidate) == wording.own_setup(control)


def _cost(results: Results, difference: Difference) -> str:
    def moved(utility: wording.Utility) -> str:
        change = difference.utility[utility.key]
        if change is None or direction(change) == 0:
            size = utility.measure.change(change) + utility.measure.unit
            return f"{utility.name} did not clearly change ({size})"
        way = "rose" if direction(change) > 0 else "fell"
        return f"{utility.name} {way} by {utility.measure.amount(change)}"

    return " while ".join(map(moved, wording.utilities(results)))


def _exposed(results: Results) -> list[str]:
    """Sentences on people, a server, the reference set, and any subgroup that is far worse off."""
    ours = results.frontier.choice if results.frontier else results.candidate
    named = [name for name in (results.baseline, ours) if name in results.measured]
    arms = {name: results.arms[name] for name in filter(None, named)} or dict(
        [*results.measured.items()][:1]
    )

    def listed(found: dict[str, Rates | None]) -> str:
        where = {name: f" in {name}" * (len(results.arms) > 1) for name in found}
        return wording.listing(
            [f"{wording.percent(r.auc)}%{where[n]}" for n, r in found.items() if r]
        )

    sentences = []
    if by_person := listed({name: arm.worst.get(PEOPLE) for name, arm in arms.items()}):
        sentences.append(f"With all of a person's records taken together, the AUC is {by_person}.")
    if by_server := listed({name: arm.worst.get(SERVER) for name, arm in arms.items()}):
        sentences.append(f"The server, which sees every update, reaches an AUC of {by_server}.")
    if known := listed({name: arm.worst.get(KNOWN_START) for name, arm in arms.items()}):
        secrecy = cautions.about_the_start(arms.values())
        sentences.append(f"With the initial weights known, the AUC is {known}. {secrecy}")
    if set_aside := listed({name: arm.worst.get(REFERENCE) for name, arm in arms.items()}):
        sentences.append(f"The reference records must be public: their AUC is {set_aside}.")
    for subgroup in dict.fromkeys(filter(None, (arm.most_exposed for arm in arms.values()))):
        aucs = listed({name: arm.subgroups.get(subgroup) for name, arm in arms.items()})
        uneven = [name for name, arm in arms.items() if arm.most_exposed == subgroup]
        where = f" in {wording.listing(uneven)}" * (len(uneven) < len(arms))
        who = wording.capitalized(wording.subgroup(results, *subgroup))
        sentences.append(f"{who} is far worse off than the average{where}: its AUC is {aucs}.")
    return sentences


def _of_search(results: Results, search: Search, judged: Judgment) -> str:
    choice, within = judged.arm, f"the budget of {wording.budget(results, search.budget)}"
    baseline = first_with_role(results.arms, Role.BASELINE)  # Even one that failed.
    if judged.outcome is Outcome.BASELINE_FAILED:
        return f"The search compared nothing, since its baseline, the arm {baseline}, failed."
    if judged.outcome is Outcome.NOTHING_FITS or not (choice and baseline):
        is_defended = baseline and not results.arms[baseline].is_undefended
        return (
            f"Nothing fits {within}: no arm that learned something, and leaks less than "
            f"{f'the arm {baseline}' if is_defended else 'no defense'}, was safely within it."
        )
    before, after, moves, costs = results.arms[baseline], results.arms[choice], [], []
    for group in (RECORDS, CANARIES) if results.data.canaries else (RECORDS,):
        then, now = before.worst[group].auc.value, after.worst[group].auc.value
        moves.append(f"from {then:.1%} to {now:.1%} on {wording.GROUPS[group]}")
    if search.worst_group and before.subgroups:
        then, now = (max(r.auc.value for r in arm.subgroups.values()) for arm in (before, after))
        moves.append(f"from {then:.1%} to {now:.1%} in the most exposed group")
    for utility in wording.utilities(results):
        change, measure = (
            results.comparisons[choice][baseline].utility[utility.key],
            utility.measure,
        )
        costs.append(f"{utility.name} changed by {measure.change(change)}{measure.unit}")
    cost = " while ".join(costs)
    found = f"On fresh models the worst-case AUC went {wording.listing(moves)}, and {cost}."
    if judged.outcome is Outcome.UNCONFIRMED:
        difference = results.comparisons[choice][baseline]
        groups = [group for group in (RECORDS, CANARIES, PEOPLE) if group in difference.leakage]
        deciding = difference.leakage[max(groups, key=lambda g: before.worst[g].auc.value)].auc
        deciding = (search.worst_group and difference.worst_group_auc) or deciding
        needed = f" The highest AUC did not clearly fall: {wording.points(deciding)} points."
        needed *= direction(deciding) >= 0
        choice += ", which then learned nothing" * after.learned_nothing
        return f"Nothing was confirmed within {within}. The search picked {choice}. {found}{needed}"
    if may_exceed_budget(results, choice, baseline, search.budget):
        found += f" {'An' if costs[1:] else 'That'} interval reaches past the budget."
    return f"Within {within}, ship {choice}. {found}"


def _of_one_arm(results: Results, judged: Judgment) -> str:
    if (name := judged.arm) is None:
        return "No arm has figures."
    auc = results.arms[name].worst[RECORDS].auc
    found = "leaks membership" if judged.outcome is Outcome.LEAKS else "shows no clear leak"
    if judged.outcome is Outcome.NO_CLEAR_LEAK and leaks_somewhere(results, name):
        found += " on the average record, but does on some groups or people"
    if (given := results.audit.one_model) and given.blind.low > 0.5:
        found = "cannot be judged on these records"
    subject = "The model" if len(results.arms) == 1 else f"The arm {name}"
    return f"{subject} {found}: the strongest attack reaches an AUC of {wording.percent(auc)}%."


def leak_location(results: Results) -> str | None:
    """Says where the leaking weights are, in two sentences, if that was measured."""
    found = results.entanglement
    if not found or not (top := found.statistics["privacy_share@0.01"]):
        return None
    text = (
        f"The top 1% of weights hold {top.value:.0%} of the privacy score, which correlates with "
        f"learnability at {wording.number(found.statistics['pearson'])}."
    )
    layers = by_layer(found)
    if total := sum(critical for critical, _ in layers.values()):
        largest = sorted(layers, key=lambda name: -layers[name][0])[:3]
        parts = [f"{layers[name][0] / total:.0%} in {name}" for name in largest]
        ranking = f" by {found.ranked_by}" if found.ranked_by else ""
        text += f" The top {wording.share(found.rate)}{ranking} lie {wording.listing(parts)}."
    return text


def by_layer(found: Entanglement) -> dict[str, tuple[float, int]]:
    """Each layer's mean number of critical weights, and its size, with bias and kernel together."""
    layers: dict[str, tuple[float, int]] = {}
    for path, array in found.layers.items():
        name = path.rpartition("/")[0] or path
        critical, size = layers.get(name, (0.0, 0))
        layers[name] = critical + array.critical.value, size + array.weights
    return layers
