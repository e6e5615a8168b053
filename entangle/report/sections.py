"""The tables that only some studies have. Each has no rows when it does not apply."""

from entangle.report import wording
from entangle.report.findings import METHOD, Results, measured_arms
from entangle.report.tables import Table
from entangle.report.verdict import direction

CLAIMS = {
    "1": "Leakage sits in very few weights",
    "2": "Accuracy needs those same weights",
    "3": "Pruning leaves the leak",
    "4": "Location matters, not value",
    "5": "Rewinding beats a defense from scratch",
}
_AGREEMENT = {
    "scoring_seed": "the scorer's seed",
    "batch_order": "the order of training batches",
    "members": "the members, to the other half",
    "initial": "the initial weights",
}


def claims(results: Results) -> Table:
    """Each claim's verdict."""
    judged = results.get("claims", {})
    rows = [[f"{number}. {CLAIMS[number]}", judged[number]["verdict"]] for number in judged]
    return Table(["claim", "verdict"], rows)


def criteria(claim: Results) -> Table:
    """What one claim's verdict rests on."""
    rows = [
        [c["what"], wording.number(c["figure"], 3), f"{c['side']} {c['threshold']:g}", c["verdict"]]
        for c in claim["criteria"]
    ]
    return Table(["criterion", "measured", "must be", "verdict"], rows)


def variations(results: Results) -> Table:
    """Each arm that changes only how the weights are scored, minus the method."""
    rows = [
        [name, wording.points(change["records"]["auc"]), wording.points(change["test_accuracy"])]
        for name, rivals in results["comparisons"].items()
        if (change := rivals.get(METHOD))
    ]
    return Table([f"minus {METHOD}", "Δ AUC", "Δ test accuracy"], rows)


def agreement(results: Results) -> Table:
    """How much of a mask stays when one thing changes."""
    found = results["questions"]["agreement"]
    chance = wording.share(
        results["questions"].get("agreement_rate", results["entanglement"]["rate"])
    )
    rows = [[what, wording.percent(found[key])] for key, what in _AGREEMENT.items()]
    return Table(["what changes", f"mask in common, % (chance: {chance})"], rows)


def migration(results: Results) -> Table:
    """Where the privacy score lies after fine-tuning."""
    columns = {
        "still_critical": "old mask still critical, %",
        "share_before": "score in the old mask before, %",
        "share_after": "and after, %",
        "share_of_new": "score in the new mask, %",
    }
    rows = [
        [name, *(wording.percent(found[key]) for key in columns)]
        for name, found in results["questions"]["migration"].items()
    ]
    return Table(["arm", *columns.values()], rows)


def privacy(results: Results) -> Table:
    """Each private arm's ε beside the empirical lower bound, with the undefended model's."""
    rows = []
    for name, arm in measured_arms(results).items():
        spent, bound = arm.get("privacy"), arm.get("epsilon_lower_bound")
        if bound and (spent or arm["settings"]["procedure"] == "base"):
            epsilon = covers = "none"
            if spent and spent["epsilon"] is not None:
                epsilon = f"{spent['epsilon']:.3g} at δ = {spent['delta']:g}"
                whole = spent["covers"] == "training"
                covers = "all training" if whole else "fine-tuning only: no end-to-end guarantee"
            rows.append([name, epsilon, covers, f"{bound['value']:.2f} of {bound['ceiling']:.2f}"])
    return Table(["arm", "proven ε", "covers", "measured ε is at least (of a possible)"], rows)


def white_box(results: Results) -> Table:
    """Whether the weights and the mask help an attacker."""
    words = {-1: "does worse", 0: "does not clearly help", 1: "helps"}
    arms = results.get("frontier", {}).get("candidates", {}) | measured_arms(results)
    rows = [
        [
            f"{name}, {wording.GROUPS[group]}",
            words[direction(gains["auc"])],
            *(wording.points(gains[metric]) for metric in ("auc", "tpr@0.01")),
        ]
        for name, arm in arms.items()
        for group, gains in arm.get("white_box_gain", {}).items()
    ]
    return Table(["arm", "having the weights", "Δ AUC", "Δ TPR at 1% FPR"], rows)


def shadow_thresholds(results: Results) -> Table:
    """The rates at a threshold that aims for 1% FPR and is set on shadows alone."""
    rows = [
        [f"{name}, {wording.GROUPS[group]}", attack, *map(wording.percent, rates.values())]
        for name, arm in measured_arms(results).items()
        for group, by_attack in arm.get("shadow_threshold", {}).items()
        for attack, rates in by_attack.items()
        if rates["fpr"]
    ]
    return Table(["arm", "attack", "FPR %", "TPR %"], rows)


def secrets(results: Results) -> Table:
    """What each arm gives up of the planted secrets, beside models that never saw them."""
    rows = [
        [
            name,
            *(wording.number(arm[f"secret_exposure{side}"], 1) for side in ("", "_unseen")),
            *(wording.percent(arm[f"secret_extracted{side}"]) for side in ("", "_unseen")),
        ]
        for name, arm in measured_arms(results).items()
        if "secret_exposure" in arm and "point" not in arm
    ]
    return Table(["arm", "exposure, bits", "if unseen", "extracted %", "if unseen"], rows)


def equal_utility(results: Results) -> Table:
    """Each series' leakage at equal utility, and rewinding's minus it."""
    rows = [
        [
            name,
            wording.percent(found["auc"]),
            wording.points(found["gap"]) if "gap" in found else "",
        ]
        for name, found in results.get("equal_utility", {}).items()
    ]
    return Table(["series", "least AUC %", "critical_tuned minus it"], rows)


def candidates(results: Results) -> Table:
    """Every arm of a search, least leaky first, as last measured."""
    found = results.get("frontier", {}).get("candidates", {})
    rows = [
        [
            name,
            *(wording.percent(arm[key]) if key in arm else "failed" for key in ("leak", "cost")),
            {True: "yes", False: "no", None: ""}[arm.get("learned")],
            f"{arm['cost_epochs']:.0f}",
            str(arm.get("models", "")),
        ]
        for name, arm in sorted(
            found.items(), key=lambda c: c[1].get("leak", {"value": 2})["value"]
        )
    ]
    return Table(
        ["arm", "AUC %", "accuracy lost, points", "learned", "cost, epochs", "models"], rows
    )
