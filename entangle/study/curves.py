"""A workdir's folder of training curves: one table for all arms, and a TensorBoard run for each.

The curves come from members' data, and no ε covers them, so they are as private as the data.
"""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from entangle import files
from entangle.errors import UsageError
from entangle.measure.training_curves import Curves
from entangle.messages import as_cell
from entangle.report import tensorboard
from entangle.store import blocks, ownership, workdir

if TYPE_CHECKING:
    import pandas as pd

TABLE = "curves.csv"
_LONGEST_NAME = 60
_COUNTS = "seed", "model", "epoch", "records"


def write(folder: Path, by_arm: Mapping[str, Curves]) -> None:
    """Replaces the curves in a workdir."""
    destination = folder / ownership.CURVES
    if not by_arm:
        files.remove(destination)
        return
    with files.staged(destination, private=True) as draft:
        draft.mkdir()
        with (draft / TABLE).open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["arm", *next(iter(by_arm.values()))])
            for arm, curves in by_arm.items():
                rows = zip(*(column.tolist() for column in curves.values()), strict=True)
                writer.writerows((as_cell(arm), *row) for row in rows)
        for position, (arm, curves) in enumerate(by_arm.items()):
            # An arm's name can be any text, and the number keeps those apart that come out alike.
            name = re.sub(r"[^\w=,.+-]", "_", arm)[:_LONGEST_NAME]
            tensorboard.write(draft / f"{position:02}-{name}", curves)
        files.remove(destination)


def read(folder: Path, arm: str, stage: Path | None) -> pd.DataFrame:
    """Returns an arm's curves, or raises an error that says why it has none.

    `stage` is where the store has its models, unless it is an outside estimator.
    """
    import pandas as pd

    if not stage:
        raise UsageError(f"The arm {arm} is an outside estimator, which has no training curves.")
    path = folder / ownership.CURVES / TABLE
    try:
        if path.exists():
            table = pd.read_csv(path, dtype=str, keep_default_na=False)  # An arm can be named NA.
            own = table[table.pop("arm") == as_cell(arm)]
            if len(own):
                kinds = {column: int if column in _COUNTS else float for column in own}
                return own.astype(kinds).reset_index(drop=True)
        reason = _why_none(stage, arm, path)
    except (OSError, ValueError, KeyError):
        reason = f"The curves in {folder} are damaged. {workdir.RUN_AGAIN}"
    raise UsageError(reason)


def _why_none(stage: Path, arm: str, table: Path) -> str:
    if any(stage.glob(f"models-*/{blocks.CURVES}")):
        return f"{table} lacks the curves of the arm {arm}. {workdir.RUN_AGAIN}"
    if not json.loads((stage / "stage.json").read_bytes())["procedure"]["recipe"]["epochs"]:
        return f"The arm {arm} trains for no epochs of its own, so it has no training curves."
    return (
        f"The arm {arm} has no training curves, since its models were trained by a release that "
        "kept none. To get them, run the study in a new workdir."
    )
