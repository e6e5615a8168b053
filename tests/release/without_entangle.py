"""Runs exported folders on raw records, by their own description alone.

Each argument is a folder. Its records are in `FOLDER.json`, and its outputs go to `FOLDER.npy`.
"""

import contextlib
import datetime
import json
import re
import sys
from pathlib import Path

import numpy as np
from PIL import Image


def value_of(column, cell):
    if column.get("date"):
        since = datetime.datetime.fromisoformat(cell) - datetime.datetime(1970, 1, 1)
        return since / datetime.timedelta(days=1)
    return float(cell.removesuffix(column.get("unit", "")).strip("<>=≤≥+"))


def from_row(encoder, row):
    for column in encoder["columns"]:
        cell = row[column["name"]].strip()
        if "categories" in column:
            yield from (cell == category for category in column["categories"])
        else:
            value = value_of(column, cell) if cell else column["fill"]
            limit = column.get("limit", np.inf)
            yield np.clip((value - column["mean"]) / column["scale"], -limit, limit)


def encoded(encoder, record):
    if encoder["kind"] == "table":
        return list(from_row(encoder, record))
    if encoder["kind"] == "image":
        size = encoder["shape"][1], encoder["shape"][0]
        return Image.open(record).convert("RGB").resize(size, Image.BICUBIC, reducing_gap=3)
    if encoder["kind"] == "text":
        return [*record.strip().encode(), *[-1] * encoder["length"]][: encoder["length"]]
    return record


if __name__ == "__main__":
    sys.modules["entangle"] = sys.modules["flax"] = None  # Importing either now fails.
    for folder in map(Path, sys.argv[1:]):
        described = json.loads((folder / "preprocessing.json").read_text())
        records = json.loads(folder.with_suffix(".json").read_text())
        inputs = [encoded(described["inputs"], record) for record in records]
        names = {"inputs": np.array(inputs, described["dtype"])}
        with contextlib.chdir(folder):
            exec(
                re.search(r"```python\n(.*)```", Path("README.md").read_text("utf-8"), re.S)[1],
                names,
            )
        np.save(folder.with_suffix(".npy"), names["outputs"])
