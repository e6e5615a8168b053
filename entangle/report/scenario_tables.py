"""The tables of studies that compare series, decouple by design, or have a server."""

from entangle.report import series_verdict, wording
from entangle.report.tables import Table
from entangle.results import ENTANGLEMENT, RECORDS, SERVER, Results


def matched(results: Results) -> Table:
    """Each arm of the candidate series, minus the other series' arms with the same setting."""
    pairs = [
        (f"{name} minus {results.arms[rival].series}", series_verdict.figures(results, difference))
        for name, rival, difference in series_verdict.matched(results)
    ]
    labels = list(dict.fromkeys(label for _, found in pairs for label in found))
    utility = wording.utility(results)
    show = dict.fromkeys(labels, wording.points) | {utility.name: utility.measure.change}
    rows = [
        [title, *(show[label](found[label]) if label in found else "" for label in labels)]
        for title, found in pairs
    ]
    return Table(["at the same setting", *(f"Δ {label}" for label in labels)], rows)


def entanglement(results: Results) -> Table:
    """How entangled each arm's own finished models are, and its change from the baseline."""
    rows = []
    for name, arm in results.measured.items():
        if ENTANGLEMENT["pearson"] in arm.utility:
            change = results.comparisons.get(name, {}).get(results.baseline or "")
            moved = change.utility.get(ENTANGLEMENT["pearson"]) if change else None
            own = (wording.number(arm.utility[key]) for key in ENTANGLEMENT.values())
            rows.append([name, *own, wording.number(moved, sign="+") if moved else ""])
    header = [wording.FIGURES[key] for key in ENTANGLEMENT.values()]
    return Table(["arm", *header, "Δ Pearson"], rows)


def server(results: Results) -> Table:
    """What the server of each federated arm finds, beside the audit of its final model."""
    rows = []
    for name, arm in results.measured.items():
        if seen := arm.worst.get(SERVER):
            proven = arm.privacy.epsilon if arm.privacy else None
            rates = arm.leakage[SERVER]["fedmia"].auc, seen.auc, seen.tpr_at_1_percent
            shares = map(wording.percent, (*rates, arm.worst[RECORDS].auc))
            rows.append([name, "none" if proven is None else f"{proven:.3g}", *shares])
    header = ["FedMIA AUC %", "server AUC %", "server TPR at 1% FPR, %", "final model's AUC %"]
    return Table(["arm", "proven ε", *header], rows)
