"""Writes a model, its preprocessing and a description of both, for use without Entangle."""

import dataclasses
import functools
import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np

from entangle import files
from entangle.errors import UsageError, choose, running_users_code
from entangle.models.network import sample_inputs
from entangle.release import portable
from entangle.release.predictors import NetworkPredictor
from entangle.report.progress import say

FORMAT = 2
#: How far the exported outputs may be from ours, as a share of the largest. GPUs round coarsely.
_TOLERANCE = 0.02
_README = """\
# An exported model

`{file}` maps a batch of any size to its outputs. The names below are keys of `preprocessing.json`.

## Input

One `{dtype}` array of shape `[batch, {shape}]`.

{inputs}

## Output

One `float32` array with a row for each record. {answers}{defense}

## Running it

```python
{usage}
```
"""
_DEFENSE = """

The outputs pass through the output defense {name}. That protects against people who query the
model, and not against those who hold this file."""


def write(output: Path, predictor: NetworkPredictor, source: Path, name: str | None) -> Path:
    """Writes the folder, whole or not at all, and returns the model's file in it.

    Args:
        output: The new folder.
        predictor: The model.
        source: The folder that the model was loaded from.
        name: A key of `portable.FORMATS`, or None for ONNX where that works.
    """
    form = predictor.form
    if name is not None:
        choose("format", name, portable.FORMATS)
    parts: dict[str, Any] = {"inputs": form, "answers": predictor.answers}
    with files.new_folder(output, "--output") as draft:
        chosen = _save(draft, predictor, name) if name else _save_as_it_can(draft, predictor)
        described = {
            "format": FORMAT,
            "model": chosen.file,
            "dtype": form.dtype,
            "shape": form.shape,
        }
        described |= {key: dataclasses.asdict(part) for key, part in parts.items()}
        for file in form.files_in(source):
            shutil.copyfile(file, draft / file.name)
        (draft / "preprocessing.json").write_text(files.to_json(described), encoding="utf-8")
        (draft / "README.md").write_text(_readme(predictor, chosen), encoding="utf-8")
    return output / chosen.file


def _save_as_it_can(folder: Path, predictor: NetworkPredictor) -> portable.Portable:
    try:
        return _save(folder, predictor, "onnx")
    except UsageError as error:
        say(f"Writing StableHLO. {str(error).partition(' Try the format')[0]}")
        files.remove(folder / portable.FORMATS["onnx"].file)
        return _save(folder, predictor, "stablehlo")


def _save(folder: Path, predictor: NetworkPredictor, name: str) -> portable.Portable:
    """Writes the model's file, and refuses one that does not give the model's own outputs."""
    form, other = predictor.form, next(key for key in portable.FORMATS if key != name)
    inputs, remedy = sample_inputs(form.shape, form.dtype), f"Try the format {other}."
    chosen, expected = portable.FORMATS[name], predictor(inputs)
    with running_users_code(f"Exporting this model as {name}", remedy):
        of_record = functools.partial(predictor.of_record, predictor.variables)
        record = jax.ShapeDtypeStruct(form.shape, form.dtype)
        found = chosen.save(folder / chosen.file, of_record, record)(inputs)
    if not np.allclose(found, expected, rtol=0, atol=_TOLERANCE * abs(expected).max(0)):
        raise UsageError(f"As {name}, this model gives other outputs than it does here. {remedy}")
    return chosen


def _readme(predictor: NetworkPredictor, chosen: portable.Portable) -> str:
    form, defense = predictor.form, predictor.defense
    return _README.format(
        file=chosen.file,
        dtype=form.dtype,
        shape=", ".join(map(str, form.shape)),
        inputs=form.in_words(),
        answers=predictor.answers.in_words(),
        defense=_DEFENSE.format(name=type(defense).__name__) if defense else "",
        usage=chosen.usage,
    )
