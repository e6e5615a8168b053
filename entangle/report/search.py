"""The words for what is particular to a search: its two sides, and what its model is good for."""

from entangle.measure.assessment import Assessment, highest_auc, is_above, leak_found
from entangle.report import wording
from entangle.results import Reliability, Results

#: Beyond this factor, a count of further records says nothing.
_MOST_GROWTH = 100
#: Of ten intervals at 95%, more than so many miss about once in a hundred times.
_OFF_BY_CHANCE = 2


def budget(results: Results) -> str:
    """Such as `3 points of AUROC and 3% of log loss`."""
    assert results.frontier
    measures = (each.measure for each in wording.utilities(results))
    return wording.listing([f"{m.cost(results.frontier.budget)} of {m.name}" for m in measures])


def demand(results: Results, baseline: str) -> str:
    """What a search asks of an arm's leakage, as it follows "to". `baseline` is in words."""
    assert results.frontier
    limit = results.frontier.max_auc
    if not limit:
        return f"leak less than {baseline}"
    where = " in every group" if _minds_groups(results) else ""
    return f"keep an attacker to at most {100 * limit:.3g} right picks in 100{where}"


def yardstick(results: Results) -> list[str]:
    """Says what costs are measured from, if the search chose that too."""
    name = results.frontier and results.frontier.most_useful
    if not name:
        return []
    if name == results.chosen:
        return ["It is also the most useful model that the search found."]
    return [f"Costs are against {wording.quoted_arm(name)}, the most useful model that it found."]


def unsettled_costs(assessment: Assessment) -> str:
    """The most that a search's choice could cost, such as `11.8 points of AUROC`."""
    measures = ((wording.Utility(c.utility).measure, c.at_most) for c in assessment.unsettled)
    return wording.listing(
        [f"{measure.cost(most)} of {measure.name}" for measure, most in measures]
    )


def against_the_limit(assessment: Assessment) -> list[str]:
    """Sets the highest AUC beside a lone arm's limit, or a search's if it could pass that."""
    results = assessment.results
    if results.audit.max_auc and assessment.arm:
        highest = highest_auc(results, assessment.arm)
        return [
            f"In the most exposed group, an attacker gets {wording.in_100(highest.value)} right "
            f"picks in 100 ({wording.span(highest)}), and the limit is "
            f"{100 * results.audit.max_auc:.3g}."
        ]
    auc = assessment.unsettled_leak
    if not auc:
        return []
    estimate = f"The estimate is {100 * auc.value:.0f} right picks"
    return [f"{estimate}, but this audit cannot rule out {100 * auc.high:.0f}."]


def more_records(assessment: Assessment) -> list[str]:
    """Says how many more records would settle the cost, if it is not settled."""
    growth = assessment.growth_to_settle
    if growth is None:
        return []
    if growth > _MOST_GROWTH:
        return ["Its estimated cost is so near the limit that more records would hardly settle it."]
    data = assessment.results.data
    audited = data.pool + (data.reference or 0) + (data.test or 0)
    more = max(round(float(f"{(growth - 1) * audited:.2g}")), 1)
    remedy = " Raise data.sample to use them." if (data.records or 0) >= audited + more else ""
    return [f"If the estimate holds, about {more:,} more records would settle it.{remedy}"]


def nearest(assessment: Assessment) -> list[str]:
    """Describes the nearest arm on each side, where none was confirmed on both."""
    results = assessment.results
    if not (results.frontier and assessment.nearest):
        return []
    cheap, safe = assessment.nearest
    limit = results.frontier.max_auc or 1
    sides = {safe: "The least leaky of all"}
    if leak_found(results, safe).value <= limit:
        sides = {safe: "The most useful one that leaks little enough"}
    if cheap:
        sides = {cheap: "The least leaky method within the limit on cost"} | sides
    sentences = [
        f"{side} is {wording.quoted_arm(name)}, {_figures(results, name)}."
        for name, side in sides.items()
    ]
    return [*sentences, "To take one anyway, ship it with --arm."]


def _figures(results: Results, name: str) -> str:
    assert results.frontier
    arm = results.frontier.candidates[name]
    measures = (each.measure for each in wording.utilities(results))
    costs = [
        f"{measure.cost(round(max(cost.value, 0), 3))} of {measure.name}"
        for measure, cost in zip(measures, (arm.cost, arm.second_cost), strict=False)
        if cost
    ]
    auc = wording.percent(leak_found(results, name))
    where = " in its most exposed group" if _minds_groups(results) else ""
    return f"with an attacker's AUC of {auc}%{where}, at a cost of {wording.listing(costs)}"


def _minds_groups(results: Results) -> bool:
    has_groups = any(arm.subgroups for arm in results.measured.values())
    return bool(results.frontier and results.frontier.worst_group and has_groups)


def good_for(assessment: Assessment) -> list[str]:
    """Says what the model that a search judged can do, on records that it did not train on."""
    results = assessment.results
    name = assessment.arm
    if not (name and results.frontier and assessment.is_useful(name)):
        return []
    model = "The model" if results.chosen else f"The method {wording.quoted_arm(name)}"
    explained = results.arms[name].utility.get("unseen_r2")
    if explained:
        share = max(explained.value, 0)
        return [f"{model} explains about {share:.0%} of how the predicted quantity varies."]
    reliability = results.frontier.reliability.get(name)
    if not reliability:
        return []
    tenths = list(zip(reliability.predicted, reliability.observed, strict=True))
    sentences = [f"{model} {_finds(reliability)}."]
    if is_above(reliability.observed[-1], reliability.observed[0]):
        ranks = "It ranks records by their chance of it"
        holds = "have it"
        if reliability.of_class is None:
            ranks = "It can tell when it is likely to be right"
            holds = "are"
        highest, lowest = (
            f"{wording.in_100(observed.value)} in 100 {holds}, where it says {predicted:.0%}"
            for predicted, observed in (tenths[-1], tenths[0])
        )
        sentences.append(
            f"{ranks}: of the tenth that it ranks highest, {highest}, and of the lowest, {lowest}."
        )
    off = sum(not observed.low <= predicted <= observed.high for predicted, observed in tenths)
    if off > _OFF_BY_CHANCE:
        sentences.append(f"For {off} of those tenths, its probability is measurably off.")
    return sentences


def _finds(reliability: Reliability) -> str:
    if reliability.of_class is None:
        right = sum(each.value for each in reliability.observed) / len(reliability.observed)
        text = f"names the right class {wording.times_in_100(right)}"
        if reliability.neglected:
            text += f", but hardly ever predicts {reliability.neglected:,} of the classes"
        return text
    name = f"the class {wording.quoted(reliability.of_class)}"
    share = reliability.recall.value if reliability.recall else 0
    if not share:
        return f"never predicts {name}"
    return f"predicts {name} for {wording.in_100(share)} in 100 of the records that have it"
