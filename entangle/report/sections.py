"""The tables that only some studies have. Each has no rows when it does not apply."""

import math

from entangle.measure.assessment import direction
from entangle.report import wording
from entangle.report.tables import Table
from entangle.results import CLEAN, RECORDS, Claim, Results, Role

MOST_ROWS = 200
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
    """The verdict on each of the paper's claims."""
    judged = results.claims or {}
    rows = [[f"{number}. {CLAIMS[number]}", claim.verdict] for number, claim in judged.items()]
    return Table(["claim", "verdict"], rows)


def utility(results: Results) -> Table:
    """Every measure of utility, for each single arm and for a constant prediction."""
    is_clean, rows = wording.utility(results).is_clean, []
    measures = [wording.Utility(key) for key in results.constant]
    for name, arm in results.singles.items():
        rows.append(
            [name, *(u.measure.value(arm.utility[CLEAN * is_clean + u.key]) for u in measures)]
        )
    rows.append(
        ["a constant prediction", *(u.measure.value(results.constant[u.key]) for u in measures)]
    )
    header = [u.measure.name + " %" * u.measure.is_percentage for u in measures]
    return Table(["on the test set", *header], rows if measures and results.singles else [])


def subgroups(results: Results) -> list[Table]:
    """For the classes and for each column, each single arm's worst-case AUC in each subgroup."""
    tables, arms = [], {name: arm.subgroups for name, arm in results.singles.items()}
    for column, sizes in wording.subgroup_sizes(results.data).items():
        rows = []
        for value, size in sizes.items():
            rates = (found.get((column, value)) for found in arms.values())
            rows.append(
                [value, f"{size:,}", *(wording.percent(r.auc if r else None) for r in rates)]
            )
        if rows and arms:
            tables.append(Table([column or "class", "records", *arms], rows[:MOST_ROWS]))
    return tables


def criteria(claim: Claim) -> Table:
    """What one claim's verdict rests on."""
    rows = [
        [c.what, wording.number(c.figure, 3), f"{c.side} {c.threshold:g}", c.verdict]
        for c in claim.criteria
    ]
    return Table(["criterion", "measured", "must be", "verdict"], rows)


def variations(results: Results) -> Table:
    """Each arm that varies how the weights are scored, minus the candidate."""
    utility, rows = wording.utility(results).as_audited, []
    for name, differences in results.comparisons.items():
        varies_score = any(key.startswith("score") for key in results.arms[name].point)
        if varies_score and results.candidate in differences:
            change = differences[results.candidate]
            auc = wording.points(change.leakage[RECORDS].auc)
            rows.append([name, auc, utility.measure.change(change.utility[utility.key])])
    return Table([f"minus {results.candidate}", "Δ AUC", f"Δ {utility.name}"], rows)


def agreement(results: Results) -> Table:
    """How much of a mask stays the same when one thing about training changes."""
    found = results.questions
    if not found or not results.entanglement:
        return Table([], [])
    rate = results.entanglement.rate if found.agreement_rate is None else found.agreement_rate
    rows = [[what, wording.percent(found.agreement[key])] for key, what in _AGREEMENT.items()]
    return Table(["what changes", f"mask in common, % (chance: {wording.share(rate)})"], rows)


def migration(results: Results) -> Table:
    """Whether the privacy score moves to other weights during fine-tuning."""
    columns = {
        "still_critical": "old mask still critical, %",
        "share_before": "score in the old mask before, %",
        "share_after": "and after, %",
        "share_of_new": "score in the new mask, %",
    }
    arms = results.questions.migration if results.questions else {}
    rows = [
        [name, *(wording.percent(found[key]) for key in columns)] for name, found in arms.items()
    ]
    return Table(["arm", *columns.values()], rows)


def privacy(results: Results) -> Table:
    """Each private arm's proven ε beside its measured lower bound, and the baseline's bound."""
    rows = []
    for name, arm in results.measured.items():
        proven, bound = arm.privacy, arm.epsilon_lower_bound
        if bound and (proven or arm.procedure == "base" or arm.role == Role.BASELINE):
            epsilon = covers = "none"
            if proven and proven.epsilon is not None:
                epsilon = f"{proven.epsilon:.3g} at δ = {proven.delta:g}"
                epsilon += f", for one {proven.unit}" if proven.unit else ""
                whole = proven.covers == "training"
                covers = "all training" if whole else "fine-tuning only: no end-to-end guarantee"
            rows.append([name, epsilon, covers, f"{bound.value:.2f} of {bound.ceiling:.2f}"])
    measured = (
        f"measured ε{' for a person' * bool(results.data.people)} is at least (of a possible)"
    )
    return Table(["arm", "proven ε", "covers", measured], rows)


def white_box(results: Results) -> Table:
    """Whether having the weights and the mask helps an attacker."""
    words = {-1: "does worse", 0: "does not clearly help", 1: "helps"}
    arms = (results.frontier.candidates if results.frontier else {}) | results.measured
    rows = [
        [
            f"{name}, {wording.GROUPS[group]}",
            words[direction(gain.auc)],
            wording.points(gain.auc),
            wording.points(gain.tpr_at_1_percent),
        ]
        for name, arm in arms.items()
        for group, gain in arm.white_box_gain.items()
    ]
    return Table(["arm", "having the weights", "Δ AUC", "Δ TPR at 1% FPR"], rows)


def shadow_thresholds(results: Results) -> Table:
    """Each attack's rates at a threshold that aims for 1% FPR, set on shadow models alone."""
    rows = [
        [f"{name}, {wording.GROUPS[group]}", attack, *map(wording.percent, (rates.fpr, rates.tpr))]
        for name, arm in results.measured.items()
        for group, by_attack in (arm.shadow_threshold or {}).items()
        for attack, rates in by_attack.items()
        if rates.fpr
    ]
    return Table(["arm", "attack", "FPR %", "TPR %"], rows)


def secrets(results: Results) -> Table:
    """What each arm reveals of the planted secrets, beside models that never saw them."""
    sides = "", "_unseen"
    rows = [
        [
            name,
            *(wording.number(arm.utility[f"secret_exposure{side}"], 1) for side in sides),
            *(wording.percent(arm.utility[f"secret_extracted{side}"]) for side in sides),
        ]
        for name, arm in results.singles.items()
        if "secret_exposure" in arm.utility
    ]
    return Table(["arm", "exposure, bits", "if unseen", "extracted %", "if unseen"], rows)


def equal_utility(results: Results) -> Table:
    """Each series' leakage at equal utility, and the candidate series' leakage minus it."""
    candidate = results.candidate_series
    rows = [
        [name, wording.percent(found.auc), "" if name == candidate else wording.points(found.gap)]
        for name, found in results.equal_utility.items()
    ]
    return Table(["series", "least AUC %", f"{candidate} minus it"], rows)


def candidates(results: Results) -> Table:
    """Every arm of a search as it was last measured, the least leaky first."""
    arms = results.frontier.candidates if results.frontier else {}
    ranked = sorted(arms.items(), key=lambda item: item[1].leak.value if item[1].leak else math.inf)
    measures = [each.measure for each in wording.utilities(results)]
    rows = [
        [
            name,
            *(
                "failed" if arm.error else wording.percent(each) if arm.leak or each else "dropped"
                for each in (arm.leak, arm.cost, arm.second_cost)[: 1 + len(measures)]
            ),
            {True: "yes", False: "no", None: ""}[arm.learned],
            "" if arm.cost_epochs is None else f"{arm.cost_epochs:.0f}",
            str(arm.models or ""),
        ]
        for name, arm in ranked
    ]
    return Table(
        ["arm", "AUC %", *(m.cost_label for m in measures), "learned", "cost, epochs", "models"],
        rows,
    )
