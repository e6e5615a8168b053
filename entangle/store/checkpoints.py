"""Orbax checkpoints of NumPy pytrees."""

import contextlib
import functools
import os
import re
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import flags

from entangle.errors import UsageError
from entangle.types import PyTree

#: The file that lists a checkpoint's arrays. One without it is empty.
ARRAYS = "manifest.ocdbt"


@functools.cache
def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # Slow, and a finished study never needs it.

    if jax.process_count() > 1:
        # orbax writes NumPy arrays only in process 0. This makes it number processes as we do,
        # since on a TPU pod the leader's `jax.process_index()` can be any.
        flags.FLAGS["experimental_orbax_use_distributed_process_id"].parse(True)
    # Only the leading host saves, so it must not wait for the others.
    alone = ocp.options.MultiprocessingOptions(primary_host=0, active_processes={0})
    return ocp.StandardCheckpointer(multiprocessing_options=alone)


def require_plain_path(path: Path) -> None:
    """Refuses a path that orbax would take as a pattern, and so write to but never read."""
    pattern = re.search(r"\[[^/]+?\]|\\", path.resolve().as_posix())
    if pattern:
        raise UsageError(
            f"The path {path.resolve()} holds {pattern[0]}, and orbax cannot read checkpoints "
            "under a name with square brackets or a backslash. Rename that folder, or choose "
            "another."
        )


def save(path: Path, tree: PyTree) -> None:
    """Writes a checkpoint to a new folder, and returns once it is whole."""
    try:
        with _uninterrupted():
            _checkpointer().save(path.resolve(), jax.tree.map(np.asarray, tree))
            _checkpointer().wait_until_finished()
    except ValueError as error:
        _checkpointer.cache_clear()  # It would raise the same error in every later call.
        # TensorStore, which writes the arrays, gives the system's error only in its message.
        code = re.search(r"os_error_code='(\d+)'", str(error))
        if code:
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
        raise
    if not (path / ARRAYS).is_file():
        raise OSError(f"orbax wrote no weights to {path}")
    for marker in path.glob("commit_success.txt"):
        marker.write_text("")  # orbax needs only the file, and puts this machine's path in it.


def load(path: Path) -> PyTree:
    """Reads a checkpoint into NumPy arrays, whatever devices it was saved from."""
    with _uninterrupted():
        layout = _checkpointer().metadata(path.resolve()).item_metadata.tree
        target = jax.tree.map(lambda leaf: np.empty(leaf.shape or (), leaf.dtype), layout)
        return _checkpointer().restore(path.resolve(), target)


def load_any(path: Path) -> PyTree:
    """Like `load`, for a pytree that another program saved, with leaves of any type."""
    import orbax.checkpoint as ocp

    def on_host(leaf: object) -> ocp.RestoreArgs:
        is_array = isinstance(leaf, ocp.metadata.ArrayMetadata)
        return ocp.RestoreArgs(restore_type=np.ndarray if is_array else None)

    # A checkpointer would warn that a step's item has no metadata of the step.
    handler: Any = ocp.PyTreeCheckpointHandler()
    folder = path.resolve()
    with _uninterrupted(), contextlib.closing(handler):
        how = jax.tree.map(on_host, handler.metadata(folder).tree)
        return handler.restore(folder, args=ocp.args.PyTreeRestore(restore_args=how))


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds back Ctrl-C, or orbax's threads would go on writing into a folder that was removed."""
    # Only the main thread can set a handler, and one that Python did not set cannot be put back.
    foreign = signal.getsignal(signal.SIGINT) is None
    if foreign or threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    before = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
        if received:
            signal.raise_signal(signal.SIGINT)
