"""The tables of the terminal and the page. Each has no rows when it does not apply."""

import math

from entangle.measure.assessment import Assessment, direction
from entangle.report import verdict, wording
from entangle.report.additions import Additions
from entangle.report.wording import Table
from entangle.results import (
    AUC,
    CANARIES,
    CLEAN,
    ENTANGLEMENT,
    KNOWN_START,
    PEOPLE,
    RECORDS,
    TPR_AT_1_PERCENT,
    Entanglement,
    Results,
    Role,
)

MOST_ROWS = 200


def summary(
    results: Results,
    additions: Additions,
    *,
    brief: bool = False,
    series: bool | None = None,
) -> Table:
    """Each arm's utility, and its leakage under the strongest attack.

    Args:
        results: What the study found.
        additions: Its figures get columns, if any arm has them.
        brief: Keeps only two measures of leakage, to fit a terminal.
        series: True keeps only the arms in a series, and False only the others.
    """
    measured = results.measured.values()
    columns = [(RECORDS, metric) for metric in wording.METRICS]
    if results.data.canaries:
        columns += [(CANARIES, AUC), (CANARIES, TPR_AT_1_PERCENT)]
    if brief:
        columns = [columns[0], columns[-1 if results.headline.group == CANARIES else 1]]
    for group in (PEOPLE,) if brief else (PEOPLE, KNOWN_START):
        if any(group in arm.worst for arm in measured):
            columns.append((group, AUC))
    utility = wording.utility(results)
    shown = {each: each.label for each in wording.utilities(results)}
    if utility.is_clean:
        shown[utility.as_audited] = utility.measure.labeled("with canaries")
    figures = [key for key in additions.figures if any(key in arm.utility for arm in measured)]
    header = ["arm", *shown.values(), *(f"{additions.figures[key]} %" for key in figures)]
    for group, metric in columns:
        header.append(wording.GROUPS[group].label(metric) + (" %" if metric == AUC else ", %"))
    rows = []
    for name, arm in results.arms.items():
        if series not in (None, bool(arm.series)):
            continue
        if arm.error:
            rows.append([name, *("failed" for _ in header[1:])])
            continue
        utilities = (each.measure.value(arm.utility[each.key]) for each in shown)
        shares = (wording.percent(arm.utility[k]) if k in arm.utility else "" for k in figures)
        leakage = (
            wording.percent(arm.worst[group][metric]) if group in arm.worst else ""
            for group, metric in columns
        )
        rows.append([name, *utilities, *shares, *leakage])
    return Table(header, rows)


def comparisons(assessment: Assessment, additions: Additions) -> Table:
    """The judged arm minus each other arm, on each group of records, with paired intervals."""
    results = assessment.results
    utility = wording.utility(results)
    words = {-1: "leaks less", 0: "no clear difference", 1: "leaks more"}
    labels = {
        group: additions.group(group).label(results.headline.metric_on(group))
        for comparison in assessment.comparisons.values()
        for group in comparison.changes
    }
    rows = []
    for name, comparison in assessment.comparisons.items():
        changes = comparison.changes
        difference = results.comparisons[assessment.arm or ""][name]
        rows.append(
            [
                name,
                "groups disagree" if comparison.disagrees else words[comparison.sign],
                *(wording.points(changes[group]) if group in changes else "" for group in labels),
                utility.measure.change(difference.utility[utility.key]),
            ]
        )
    header = (f"Δ {label}" for label in (*labels.values(), utility.name))
    return Table([f"{assessment.arm} against", "verdict", *header], rows)


def by_attack(results: Results, group: str, metric: str) -> Table:
    """One measure of leakage on one group of records, for every arm and attack."""
    arms = {n: arm.leakage[group] for n, arm in results.measured.items() if group in arm.leakage}
    attacks = list(dict.fromkeys(attack for rates in arms.values() for attack in rates))
    rows = [
        [name, *(wording.percent(rates[a][metric]) if a in rates else "" for a in attacks)]
        for name, rates in arms.items()
    ]
    return Table(["arm", *attacks], rows)


def utility(results: Results) -> Table:
    """Every measure of utility, for each single arm and for a constant prediction."""
    judged = wording.utility(results)
    prefix = CLEAN if judged.is_clean else ""
    records = judged.as_audited.key.partition("_")[0]
    keys = (key for key in results.constant if key.startswith(records))
    measures = {key: wording.Utility(key).measure for key in keys}
    rows = [
        [name, *(measure.value(arm.utility.get(prefix + key)) for key, measure in measures.items())]
        for name, arm in results.singles.items()
    ]
    constants = (measure.value(results.constant[key]) for key, measure in measures.items())
    rows.append(["a constant prediction", *constants])
    header = [measure.labeled(measure.name) for measure in measures.values()]
    title = "on the test set" if records == "test" else "on all unseen records"
    return Table([title, *header], rows if measures and results.singles else [])


def subgroups(results: Results) -> list[Table]:
    """For the classes and for each column, each single arm's worst-case AUC in each subgroup."""
    arms = {name: arm.subgroups for name, arm in results.singles.items()}
    tables = []
    for column, sizes in results.data.sizes_by_column.items():
        rows = []
        for value, size in sizes.items():
            by_arm = (measured.get((column, value)) for measured in arms.values())
            aucs = (wording.percent(rates.auc if rates else None) for rates in by_arm)
            rows.append([value, f"{size:,}", *aucs])
        if rows and arms:
            tables.append(Table([column or "class", "records", *arms], rows[:MOST_ROWS]))
    return tables


def privacy(results: Results) -> Table:
    """Each private arm's proven ε beside its measured lower bound, and the baseline's bound."""
    rows = []
    for name, arm in results.measured.items():
        proven = arm.privacy
        bound = arm.epsilon_lower_bound
        if bound and (proven or arm.procedure == "base" or arm.role == Role.BASELINE):
            epsilon = covers = "none"
            if proven and proven.epsilon is not None:
                epsilon = f"{proven.epsilon:.3g} at δ = {proven.delta:g}"
                epsilon += f", for one {proven.unit}" if proven.unit else ""
                whole = proven.covers == "training"
                covers = "all training" if whole else "fine-tuning only: no end-to-end guarantee"
            rows.append([name, epsilon, covers, f"{bound.value:.2f} of {bound.ceiling:.2f}"])
    measured = "measured ε for a person" if results.data.people else "measured ε"
    return Table(["arm", "proven ε", "covers", f"{measured} is at least (of a possible)"], rows)


def white_box(results: Results, additions: Additions) -> Table:
    """Whether having the weights and the mask helps an attacker."""
    words = {-1: "lowers the AUC", 0: "does not clearly raise the AUC", 1: "raises the AUC"}
    arms = (results.frontier.candidates if results.frontier else {}) | results.measured
    rows = [
        [
            f"{name}, {additions.group(group).name}",
            words[direction(gain.auc)],
            wording.points(gain.auc),
            wording.points(gain.tpr_at_1_percent),
        ]
        for name, arm in arms.items()
        for group, gain in arm.white_box_gain.items()
    ]
    return Table(["arm", "having the weights", "Δ AUC", "Δ TPR at 1% FPR"], rows)


def shadow_thresholds(results: Results, additions: Additions) -> Table:
    """Each attack's rates at a threshold that aims for 1% FPR, set on shadow models alone."""
    rows = [
        [
            f"{name}, {additions.group(group).name}",
            attack,
            wording.percent(rates.fpr),
            wording.percent(rates.tpr),
        ]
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
        [name, wording.percent(each.auc), "" if name == candidate else wording.points(each.gap)]
        for name, each in results.equal_utility.items()
    ]
    return Table(["series", "least AUC %", f"{candidate} minus it"], rows)


def matched(results: Results, additions: Additions) -> Table:
    """Each arm of the candidate series, minus the other series' arms with the same setting."""
    pairs = [
        (f"{name} minus {results.arms[rival].series}", changes)
        for name, rival, changes in verdict.matched(results, additions)
    ]
    labels = list(dict.fromkeys(label for _, changes in pairs for label in changes))
    utility = wording.utility(results)
    show = dict.fromkeys(labels, wording.points) | {utility.name: utility.measure.change}
    rows = [
        [title, *(show[label](changes[label]) if label in changes else "" for label in labels)]
        for title, changes in pairs
    ]
    return Table(["at the same setting", *(f"Δ {label}" for label in labels)], rows)


def candidates(results: Results) -> Table:
    """Every arm of a search as it was last measured, the least leaky first."""
    arms = results.frontier.candidates if results.frontier else {}
    ranked = sorted(arms.items(), key=lambda item: item[1].leak.value if item[1].leak else math.inf)
    costs = [each.measure.cost_label for each in wording.utilities(results)]
    rows = []
    for name, arm in ranked:
        figures = (arm.leak, arm.cost, arm.second_cost)[: 1 + len(costs)]
        cells = [wording.percent(each) if arm.leak or each else "dropped" for each in figures]
        if arm.error:
            cells = ["failed" for _ in figures]
        learned = {True: "yes", False: "not shown", None: ""}[arm.learned]
        epochs = "" if arm.cost_epochs is None else f"{arm.cost_epochs:.0f}"
        rows.append([name, *cells, learned, epochs, str(arm.models or "")])
    leakage = f"{wording.search_leakage(results)}, %"
    return Table(["arm", leakage, *costs, "learned", "cost, epochs", "models"], rows)


def entanglement(results: Results) -> Table:
    """How entangled each arm's own finished models are, and its change from the baseline."""
    rows = []
    for name, arm in results.measured.items():
        if ENTANGLEMENT["pearson"] in arm.utility:
            change = results.comparisons.get(name, {}).get(results.baseline or "")
            moved = change.utility.get(ENTANGLEMENT["pearson"]) if change else None
            own = (wording.number(arm.utility[key]) for key in ENTANGLEMENT.values())
            rows.append([name, *own, wording.number(moved, sign="+") if moved else ""])
    return Table(
        ["arm", "Pearson", "|w| partialled out", "overlap of the top 1%", "Δ Pearson"], rows
    )


def score_agreement(entanglement: Entanglement) -> Table:
    """How far the privacy and learnability scores agree, and how few weights hold them."""
    kinds = {"all weights": entanglement.statistics, **entanglement.by_kind}
    rows = [
        [label, *(wording.number(kind[key]) for kind in kinds.values())]
        for key, label in (
            ("pearson", "Pearson"),
            ("partial_pearson", "Pearson, |w| partialled out"),
            ("spearman", "Spearman"),
            ("partial_spearman", "Spearman, |w| partialled out"),
        )
    ]
    for key, label in (
        ("overlap", "overlap of the top {0}, % (chance: {0})"),
        ("privacy_share", "privacy score in the top {0}, %"),
        ("learnability_share", "learnability score in the top {0}, %"),
    ):
        for rate in (0.001, 0.01, 0.1):
            cells = (wording.percent(kind[f"{key}@{rate}"]) for kind in kinds.values())
            rows.append([label.format(wording.share(rate)), *cells])
    return Table(["", *kinds], rows)
