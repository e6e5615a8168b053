"""Exposure record by record: all of it for `records.csv`, and the extremes for the page."""

import csv
import io

import numpy as np

from entangle.measure.findings import Findings
from entangle.messages import as_cell
from entangle.report.wording import Table

SHOWN = 10


def to_csv(findings: Findings) -> str:
    """One line for each audited record, in the order of the source."""
    records = findings.records
    columns = {"row": records.rows.tolist()}
    if records.ids is not None:
        columns["id"] = [as_cell(text) for text in records.ids]
    columns["label"] = [as_cell(text) for text in records.labels]
    columns["canary"] = records.is_canary.astype(int).tolist()
    if records.is_forgotten is not None:
        columns["forgotten"] = records.is_forgotten.astype(int).tolist()
    columns["has_twin"] = records.has_twin.astype(int).tolist()
    for name, exposure in findings.exposure.items():
        columns[f"exposure:{name}"] = ["" if np.isnan(x) else f"{x:.4f}" for x in exposure.tolist()]
    for name, worsened in findings.worsened.items():
        columns[f"worse:{name}"] = worsened.astype(int).tolist()
    if records.people is not None:
        columns["person"] = [as_cell(text) for text in records.people]
    if records.has_own_order:
        columns["position"] = list(range(len(records.rows)))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    writer.writerows(sorted(zip(*columns.values(), strict=True), key=lambda line: line[0]))
    return text.getvalue()


def most_exposed(findings: Findings, arms: list[str]) -> Table:
    """The ordinary records that the first of some arms exposes most."""
    exposure = findings.exposure[arms[0]]
    order = np.argsort(-exposure, stable=True)
    is_listed = ~findings.records.is_canary & ~np.isnan(exposure)
    return _table(findings, arms, order[is_listed[order]][:SHOWN])


def made_worse(findings: Findings, candidate: str, baseline: str) -> Table:
    """The ordinary records whose exposure rose most from the baseline to the candidate."""
    change = findings.exposure[candidate] - findings.exposure[baseline]
    order = np.lexsort((-change, ~findings.worsened[candidate]))
    chosen = order[(change[order] > 0) & ~findings.records.is_canary[order]][:SHOWN]
    table = _table(findings, [baseline, candidate], chosen)
    marks = np.where(findings.worsened[candidate][chosen], "yes", "no")
    rows = [[*row, str(mark)] for row, mark in zip(table.rows, marks, strict=True)]
    return Table([*table.header, "beyond chance"], rows)


def _table(findings: Findings, arms: list[str], chosen: np.ndarray) -> Table:
    records = findings.records
    names = {
        "row": records.rows,
        "id": records.ids,
        "person": records.people,
        "label": records.labels,
    }
    shown = {name: values for name, values in names.items() if values is not None}
    rows = [
        [
            *(str(values[i]) for values in shown.values()),
            *(f"{findings.exposure[a][i]:.1f}" for a in arms),
        ]
        for i in chosen
    ]
    return Table([*shown, *arms], rows)


def unescaped(cell: str) -> str:
    """Returns a cell of `records.csv` as the text that it stands for."""
    return cell[1:] if cell and as_cell(cell[1:]) == cell else cell
