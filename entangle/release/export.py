"""Writes a model as ONNX or StableHLO, which run without Entangle."""

import contextlib
import dataclasses
import functools
import importlib.util
import logging
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.extend import core

from entangle import files
from entangle.errors import UsageError, choose, running_users_code
from entangle.models import layers
from entangle.models.network import sample_inputs
from entangle.progress import say
from entangle.release.model import NetworkPredictor
from entangle.types import Array

#: Maps a batch of inputs to its outputs.
Run = Callable[[np.ndarray], np.ndarray]


class Portable(NamedTuple):
    """A file format for models.

    Attributes:
        file: The name of the model's file.
        save: `save(path, of_record, record)` writes a function of one record, for batches of any
            size. It returns the function that it reads back from the file.
        usage: Python that runs the file on `inputs`.
        versions: Says which versions can run it, if that is limited.
    """

    file: str
    save: Callable[[Path, Callable[[Array], Array], jax.ShapeDtypeStruct], Run]
    usage: str
    versions: str = ""


def _save_onnx(
    path: Path, of_record: Callable[[Array], Array], record: jax.ShapeDtypeStruct
) -> Run:
    if not importlib.util.find_spec("jax2onnx"):
        raise UsageError('ONNX needs the onnx extra. In a clone: pip install ".[onnx]"')
    # The converter swaps Flax's layers for its own, which cannot be mapped over a batch. Traced
    # beforehand, the model is plain JAX operations.
    before = layers.pads_channels.set(False)  # The converter cannot pad a batch of any size.
    try:
        traced = core.jaxpr_as_fun(jax.make_jaxpr(of_record)(record))
    finally:
        layers.pads_channels.reset(before)
    import onnxruntime
    from jax2onnx import to_onnx

    logging.getLogger("onnx_ir").setLevel(logging.ERROR)
    batch = jax.ShapeDtypeStruct(("batch", *record.shape), record.dtype)
    model = to_onnx(
        lambda inputs: jax.vmap(traced)(inputs)[0],
        [batch],
        input_names=["inputs"],
        output_names=["outputs"],
    )
    path.write_bytes(model.SerializeToString())
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # Errors only.
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda inputs: session.run(None, {"inputs": inputs})[0]


def _save_stablehlo(
    path: Path, of_record: Callable[[Array], Array], record: jax.ShapeDtypeStruct
) -> Run:
    batch = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *record.shape), record.dtype)
    exporting = jax.export.export(jax.jit(jax.vmap(of_record)), platforms=("cpu", "cuda", "tpu"))
    with _without_source_locations():
        path.write_bytes(exporting(batch).serialize())
    return jax.export.deserialize(bytearray(path.read_bytes())).call


@contextlib.contextmanager
def _without_source_locations() -> Iterator[None]:
    """Keeps JAX from noting each operation's stack of calls, which has this machine's paths."""
    option = "jax_traceback_in_locations_limit"
    before = jax.config.values[option]
    jax.config.update(option, 0)
    try:
        yield
    finally:
        jax.config.update(option, before)


FORMATS = {
    "onnx": Portable(
        "model.onnx",
        _save_onnx,
        "import onnxruntime\n\n"
        'session = onnxruntime.InferenceSession("model.onnx")\n'
        '(outputs,) = session.run(None, {"inputs": inputs})',
    ),
    "stablehlo": Portable(
        "model.stablehlo",
        _save_stablehlo,
        "import jax  # Reading the file also needs the package flatbuffers.\n\n"
        'with open("model.stablehlo", "rb") as file:\n'
        "    model = jax.export.deserialize(bytearray(file.read()))\n"
        "outputs = model.call(inputs)",
        f"JAX {jax.__version__} wrote this file. JAX promises that it loads in releases from 3 "
        "weeks before that one to 6 months after it. For any other, export the model's folder "
        f"again, or install `jax=={jax.__version__}`.\n\n",
    ),
}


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

{versions}```python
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
        name: A key of `FORMATS`, or None for ONNX where that works.
    """
    encoder = predictor.encoder
    if name is not None:
        choose("format", name, FORMATS)
    with files.new_folder(output, "--output") as draft:
        chosen = _save_as_asked(draft, predictor, name)
        described = {
            "format": FORMAT,
            "model": chosen.file,
            "jax": jax.__version__,
            "dtype": encoder.dtype,
            "shape": encoder.shape,
            "inputs": dataclasses.asdict(cast(Any, encoder)),
            "answers": dataclasses.asdict(cast(Any, predictor.answers)),
        }
        for file in encoder.files_in(source):
            shutil.copyfile(file, draft / file.name)
        (draft / "preprocessing.json").write_text(files.to_json(described), encoding="utf-8")
        (draft / "README.md").write_text(_readme(predictor, chosen), encoding="utf-8")
    return output / chosen.file


def _save_as_asked(folder: Path, predictor: NetworkPredictor, name: str | None) -> Portable:
    if name is None:
        try:
            return _save(folder, predictor, "onnx", remedy="")
        except UsageError as error:
            say(f"Writing StableHLO. {error}".rstrip())
            files.remove(folder / FORMATS["onnx"].file)
            name = "stablehlo"
    other = next(key for key in FORMATS if key != name)
    return _save(folder, predictor, name, f"Try the format {other}.")


def _save(folder: Path, predictor: NetworkPredictor, name: str, remedy: str) -> Portable:
    """Writes the model's file, and refuses one that does not give the model's own outputs."""
    encoder = predictor.encoder
    chosen = FORMATS[name]
    inputs = sample_inputs(encoder.shape, encoder.dtype)
    expected = predictor(inputs)
    with running_users_code(f"Exporting this model as {name}", remedy):
        of_record = functools.partial(predictor.of_record, predictor.variables)
        record = jax.ShapeDtypeStruct(encoder.shape, encoder.dtype)
        exported_outputs = chosen.save(folder / chosen.file, of_record, record)(inputs)
    if not np.allclose(exported_outputs, expected, rtol=0, atol=_TOLERANCE * abs(expected).max(0)):
        raise UsageError(f"As {name}, this model gives other outputs than it does here. {remedy}")
    return chosen


def _readme(predictor: NetworkPredictor, chosen: Portable) -> str:
    encoder = predictor.encoder
    defense = predictor.defense
    return _README.format(
        file=chosen.file,
        dtype=encoder.dtype,
        shape=", ".join(map(str, encoder.shape)),
        inputs=encoder.in_words(),
        answers=predictor.answers.in_words(),
        defense=_DEFENSE.format(name=type(defense).__name__) if defense else "",
        versions=chosen.versions,
        usage=chosen.usage,
    )
