"""One row of plain numbers for each arm: `arms.csv`, and `StoredStudy.table`."""

import csv
import io
import json
import math

from entangle.messages import as_cell
from entangle.results import AUC, METRICS, RECORDS, ArmResult, Results
from entangle.stats.intervals import Interval

Cell = str | float | bool
#: What an empty cell holds, as pandas reads it.
_EMPTY = math.nan


def columns(results: Results) -> dict[str, list[Cell]]:
    """What each arm is, the values that were swept, its figures, and why it failed, if it did."""
    arms = results.arms.values()
    opening: dict[str, list[object]] = {
        "arm": list(results.arms),
        "series": [arm.series for arm in arms],
        "role": [arm.role.value for arm in arms],
        "failed": [bool(arm.error) for arm in arms],
    }
    closing: dict[str, list[object]] = {"learned": [arm.learned for arm in arms]}
    figures = [_figures(results, name) for name in results.arms]
    for key in dict.fromkeys(key for own in figures for key in own):
        intervals = [own.get(key) for own in figures]
        closing[key] = [each and each.value for each in intervals]
        closing[f"{key}_low"] = [each and each.low for each in intervals]
        closing[f"{key}_high"] = [each and each.high for each in intervals]
    if any(arm.privacy for arm in arms):
        closing["proven_epsilon"] = [arm.privacy and arm.privacy.epsilon for arm in arms]
        for field in ("delta", "covers", "unit"):
            closing[f"proven_{field}"] = [getattr(arm.privacy, field, None) for arm in arms]
    closing["error"] = [arm.error for arm in arms]
    swept = {
        f"setting_{key}" if key in opening or key in closing else key: [
            _setting(arm, key) for arm in arms
        ]
        for key in dict.fromkeys(key for arm in arms for key in arm.point)
    }
    table = {**opening, **swept, **closing}
    return {name: [_cell(value) for value in values] for name, values in table.items()}


def to_csv(results: Results) -> str:
    """The same table as text, in which a spreadsheet finds no formula."""
    text = io.StringIO()
    writer = csv.writer(text)
    table = columns(results)
    for row in (table, *zip(*table.values(), strict=True)):
        writer.writerow(map(_as_text, row))
    return text.getvalue()


def _figures(results: Results, name: str) -> dict[str, Interval | None]:
    """Utility, the worst case on each group of records, and the changes from the baseline."""
    arm = results.arms[name]
    figures = {key: arm.utility[key] for key in results.utilities if key in arm.utility}
    for group, rates in arm.worst.items():
        figures |= {_leakage(group, metric): rates[metric] for metric in METRICS}
    figures |= arm.utility
    figures |= {f"advantage_{column}": own.advantage for column, own in arm.attributes.items()}
    figures |= {f"extracted_{way}": own.members for way, own in arm.extraction.items()}
    change = results.comparisons.get(name, {}).get(results.baseline or "")
    if change:
        figures |= {f"{key}_change": change.utility.get(key) for key in results.utilities}
        for group, metric in ((RECORDS, AUC), (results.headline.group, results.headline.metric)):
            figures[f"{_leakage(group, metric)}_change"] = change.leakage[group][metric]
    return figures


def _leakage(group: str, metric: str) -> str:
    return metric if group == RECORDS else f"{group}_{metric}"


def _setting(arm: ArmResult, key: str) -> object:
    """An arm that does not sweep a setting still has its own value of it."""
    return arm.point.get(key, arm.settings.get(key))


def _cell(value: object) -> Cell:
    if value is None:
        return _EMPTY
    return value if isinstance(value, str | int | float) else json.dumps(value, ensure_ascii=False)


def _as_text(cell: Cell) -> str:
    if isinstance(cell, str):
        return as_cell(cell)
    return "" if cell is _EMPTY else str(cell)
