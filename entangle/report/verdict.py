"""The verdict in plain words. A difference counts only if its paired interval excludes zero."""

import dataclasses

from entangle.report import wording
from entangle.report.findings import (
    BASELINE,
    METHOD,
    Results,
    leak,
    learned,
    measured_arms,
    single_arms,
)
from entangle.stats.intervals import Figure


@dataclasses.dataclass(frozen=True)
class Verdict:
    """Any doubts about the input, one answer, and the sentences that back it."""

    doubts: list[str]
    answer: str
    details: list[str]


def direction(difference: Figure | None) -> int:
    """-1 or 1 when the interval lies wholly on that side of zero, else 0."""
    if difference is None:
        return 0
    return (difference["low"] > 0) - (difference["high"] < 0)


def verdict(results: Results) -> Verdict:
    """Did rewinding beat no defense, and each control, and at what cost?"""
    failures = [arm["error"] for arm in results["arms"].values() if "error" in arm]
    doubts = results["data"].get("warnings", [])
    if "frontier" in results:
        return Verdict(doubts, _of_search(results), failures)
    rivals, utility = results["comparisons"].get(METHOD, {}), wording.utility(results)
    if BASELINE not in rivals:
        return Verdict(doubts, _without_method(results), failures)
    if not learned(results["arms"][METHOD]):
        answer = "The rewound model learned nothing, so its leakage says nothing for the method"
        return Verdict(doubts, f"{answer}: {_cost(utility, rivals[BASELINE])}.", failures)
    group, metric = results["headline"]["group"], results["headline"]["metric"]
    signs = {name: direction(rival[group][metric]) for name, rival in rivals.items()}
    answer = {
        -1: "Rewinding reduced leakage",
        0: "Rewinding made no clear difference to leakage",
        1: "Rewinding increased leakage",
    }[signs.pop(BASELINE)]
    before, after = (leak(results, results["arms"][name])["value"] for name in (BASELINE, METHOD))
    answer += (
        f": {wording.headline(results)} went from {before:.1%} to {after:.1%}, "
        f"and {_cost(utility, rivals[BASELINE])}."
    )
    for sign, phrase in {
        -1: "It leaked less than",
        0: "It cannot be told apart from",
        1: "It leaked more than",
    }.items():
        if names := [_rival(results, name) for name in signs if signs[name] == sign]:
            answer += f" {phrase} {wording.listing(names)}."
    details = []
    if group == "canaries":
        change = rivals[BASELINE]["records"]["auc"]
        moved = {-1: "fell", 0: "did not clearly change", 1: "rose"}[direction(change)]
        details.append(f"On ordinary records the AUC {moved}: {wording.points(change)} points.")
    return Verdict(doubts, answer, details + failures)


def _rival(results: Results, name: str) -> str:
    """Names a control with its utility, since a model that learns nothing leaks nothing."""
    utility, text = wording.utility(results), wording.ARMS.get(name, name)
    change = results["comparisons"][METHOD][name][utility.key]
    if not learned(results["arms"][name]):
        return f"{text} (which learned nothing)"
    if direction(change) == 0:
        return text
    words = ("less accurate", "more accurate")
    if utility.better < 0:
        words = ("lower in perplexity", "higher in perplexity")
    return f"{text} ({utility.amount(change)} {words[direction(change) < 0]})"


def _cost(utility: wording.Utility, difference: Results) -> str:
    change = difference[utility.key]
    if direction(change) == 0:
        unit = " points" * (utility.scale == 100)
        return f"{utility.name} did not clearly change ({utility.change(change)}{unit})"
    return (
        f"{utility.name} {'rose' if direction(change) > 0 else 'fell'} by {utility.amount(change)}"
    )


def _of_search(results: Results) -> str:
    choice, budget = results["frontier"]["choice"], results["frontier"]["budget"]
    within = f"the budget of {100 * budget:g} points"
    if BASELINE not in results["comparisons"].get(choice, {}):
        return (
            f"Nothing fits {within}: no arm that learned something, and leaks less than no "
            "defense, was safely within it."
        )
    utility = wording.utility(results)
    lost = results["comparisons"][choice][BASELINE][utility.key]
    moves = []
    for group in ("records", "canaries")[: 1 + bool(results["data"]["canaries"])]:
        before, after = (results["arms"][n]["worst"][group]["auc"] for n in (BASELINE, choice))
        moves.append(
            f"from {before['value']:.1%} to {after['value']:.1%} on {wording.GROUPS[group]}"
        )
    found = (
        f"On fresh models the worst-case AUC went {wording.listing(moves)}, and {utility.name} "
        f"changed by {wording.points(lost)} points."
    )
    if not results["chosen"]:
        choice += "" if learned(results["arms"][choice]) else ", which then learned nothing"
        return f"Nothing was confirmed within {within}. The search picked {choice}. {found}"
    doubt = " That interval reaches past the budget." * (-lost["low"] > budget)
    return f"Within {within}, ship {choice}. {found}{doubt}"


def _without_method(results: Results) -> str:
    arms = single_arms(results) or measured_arms(results)
    if not arms:
        return "No arm has figures."
    name = BASELINE if BASELINE in arms else next(iter(arms))
    auc = arms[name]["worst"]["records"]["auc"]
    # The interval's lower end allows for the luck of the best of several attacks.
    found = "leaks membership" if auc["low"] > 0.5 else "shows no clear leak"
    subject = "The model" if len(results["arms"]) == 1 else f"The arm {name}"
    return f"{subject} {found}: the strongest attack reaches an AUC of {wording.percent(auc)}%."


def leak_location(results: Results) -> str | None:
    """Where the leaking weights are, in two sentences."""
    found = results.get("entanglement")
    if not found or not found["privacy_share@0.01"]:
        return None
    text = (
        f"The top 1% of weights hold {found['privacy_share@0.01']['value']:.0%} of the privacy "
        f"score, which correlates with learnability at {wording.number(found['pearson'])}."
    )
    layers = by_layer(results)
    if total := sum(critical for critical, _ in layers.values()):
        largest = sorted(layers, key=lambda name: -layers[name][0])[:3]
        parts = [f"{layers[name][0] / total:.0%} in {name}" for name in largest]
        ranking = f" by {found['ranked_by']}" if "ranked_by" in found else ""
        text += f" The top {wording.share(found['rate'])}{ranking} lie {wording.listing(parts)}."
    return text


def by_layer(results: Results) -> dict[str, tuple[float, int]]:
    """Each layer's mean number of critical weights, and its size, with bias and kernel together."""
    layers: dict[str, tuple[float, int]] = {}
    for path, entry in results["entanglement"]["layers"].items():
        name = path.rpartition("/")[0] or path
        critical, size = layers.get(name, (0.0, 0))
        layers[name] = critical + entry["critical"]["value"], size + entry["weights"]
    return layers
