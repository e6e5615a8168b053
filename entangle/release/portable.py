"""The portable forms of a compiled function: ONNX and StableHLO."""

import contextlib
import importlib.util
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.extend import core

from entangle.errors import UsageError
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
    """

    file: str
    save: Callable[[Path, Callable[[Array], Array], jax.ShapeDtypeStruct], Run]
    usage: str


def _save_onnx(
    path: Path, of_record: Callable[[Array], Array], record: jax.ShapeDtypeStruct
) -> Run:
    if not importlib.util.find_spec("jax2onnx"):
        raise UsageError('ONNX needs the onnx extra. In a clone: pip install ".[onnx]"')
    # The converter swaps Flax's layers for its own, which cannot be mapped over a batch. Traced
    # beforehand, the model is plain JAX operations.
    traced = core.jaxpr_as_fun(jax.make_jaxpr(of_record)(record))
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
    ),
}
