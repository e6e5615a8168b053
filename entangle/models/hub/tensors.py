"""Reads and writes safetensors files, sharded ones too."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from entangle import memory
from entangle.errors import UsageError
from entangle.models.hub.files import ModelFiles

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
#: On CPU, JAX uses an array in place, for all devices at once, if it starts on such a boundary.
_ALIGNMENT = 64

Tensors = Mapping[str, np.ndarray]


def of_model(files: ModelFiles) -> Tensors:
    """Returns a model's tensors. Asking again gives the same arrays, so they are held once."""
    if files.has(WEIGHTS) or not files.has(INDEX):
        return read(files.path(WEIGHTS))
    with files.interpreting():
        shards = sorted({Path(shard).name for shard in files.json(INDEX)["weight_map"].values()})
    return read(*map(files.path, shards))


def read(*paths: Path) -> Tensors:
    """Returns the tensors in some files, as read-only float32 arrays."""
    return _read(tuple((path, path.stat().st_size, path.stat().st_mtime_ns) for path in paths))


@functools.lru_cache(maxsize=2)  # A fine-tuned model, and its base.
def _read(stamps: tuple[tuple[Path, int, int], ...]) -> Tensors:
    from safetensors import SafetensorError, safe_open

    tensors = {}
    for path, *_ in stamps:
        try:
            with safe_open(path, "np") as file:
                names = file.keys()
                _require_room(path, sum(np.prod(file.get_slice(n).get_shape()) for n in names))
                for name in names:
                    tensors[_modern(name)] = _aligned(file.get_tensor(name), f"{name} in {path}")
        except (SafetensorError, TypeError, AttributeError) as error:
            raise UsageError(
                f"{path} is damaged, or holds an unknown type of number: {error}. Get it again."
            ) from error
    return tensors


def write(path: Path, tensors: Tensors) -> None:
    """Writes tensors, marked as PyTorch's loaders expect."""
    from safetensors.numpy import save_file

    path.parent.mkdir(parents=True, exist_ok=True)
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    save_file(contiguous, path, metadata={"format": "pt"})


def _require_room(path: Path, weights: float) -> None:
    if 4 * weights > (free := memory.available()):
        raise UsageError(
            f"The weights in {path} take {4 * weights / 2**30:,.1f} GiB as float32, and "
            f"{free / 2**30:,.1f} GiB are free. Choose a smaller model, or a larger machine."
        )


def _aligned(tensor: np.ndarray, what: str) -> np.ndarray:
    room = np.empty(4 * tensor.size + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    array = room[start : start + 4 * tensor.size].view(np.float32).reshape(tensor.shape)
    array[...] = tensor
    if jnp.issubdtype(tensor.dtype, jnp.floating) and not np.isfinite(array).all():
        raise UsageError(f"{what} holds NaN or infinite weights. Use an earlier checkpoint.")
    array.flags.writeable = False
    return array


def _modern(name: str) -> str:
    """The first BERT checkpoints call a LayerNorm's weights gamma and beta."""
    return re.sub(r"Norm\.beta$", "Norm.bias", re.sub(r"Norm\.gamma$", "Norm.weight", name))
