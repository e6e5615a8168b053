"""Exposure record by record: all of it for `records.csv`, and the extremes for the page."""

import csv
import io

import numpy as np

from entangle.measure.assessment import judge
from entangle.measure.findings import Findings
from entangle.messages import as_cell
from entangle.report.tables import Table

SHOWN = 10


def to_csv(found: Findings) -> str:
    """One line for each audited record, in the order of the source."""
    records = found.records
    columns = {"row": records.rows.tolist()}
    if records.ids is not None:
        columns["id"] = [as_cell(text) for text in records.ids]
    columns["label"] = [as_cell(text) for text in records.labels]
    columns["canary"] = records.is_canary.astype(int).tolist()
    columns["has_twin"] = records.has_twin.astype(int).tolist()
    for name, exposure in found.exposure.items():
        columns[f"exposure:{name}"] = ["" if np.isnan(x) else f"{x:.4f}" for x in exposure.tolist()]
    for name, worsened in found.worsened.items():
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


def most_exposed(found: Findings) -> Table:
    """The ordinary records that the baseline exposes most, or without one the first arm shown."""
    exposure = found.exposure[_shown_arms(found)[0]]
    order = np.argsort(-exposure, stable=True)
    is_listed = ~found.records.is_canary & ~np.isnan(exposure)
    return _table(found, order[is_listed[order]][:SHOWN])


def made_worse(found: Findings, candidate: str, baseline: str) -> Table:
    """The ordinary records whose exposure rose most from the baseline to the candidate."""
    change = found.exposure[candidate] - found.exposure[baseline]
    order = np.lexsort((-change, ~found.worsened[candidate]))
    chosen = order[(change[order] > 0) & ~found.records.is_canary[order]][:SHOWN]
    table = _table(found, chosen)
    marks = np.where(found.worsened[candidate][chosen], "yes", "no")
    rows = [[*row, str(mark)] for row, mark in zip(table.rows, marks, strict=True)]
    return Table([*table.header, "beyond chance"], rows)


def _shown_arms(found: Findings) -> list[str]:
    """The baseline and the judged arm."""
    return judge(found.results).arms or list(found.exposure)[:1]


def _table(found: Findings, chosen: np.ndarray) -> Table:
    records, arms = found.records, _shown_arms(found)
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
            *(f"{found.exposure[a][i]:.1f}" for a in arms),
        ]
        for i in chosen
    ]
    return Table([*shown, *arms], rows)


def unescaped(cell: str) -> str:
    """Returns a cell of `records.csv` as the text that it stands for."""
    return cell[1:] if cell and as_cell(cell[1:]) == cell else cell
