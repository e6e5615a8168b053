"""`entangle run` and `entangle audit` as Python functions."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from entangle import _deprecated, files
from entangle.data.arrays import read_npz
from entangle.data.messages import errors_naming
from entangle.data.outputs.reader import check_outputs
from entangle.settings.config import with_module
from entangle.settings.fields import ATTACK_LIST
from entangle.store import buckets
from entangle.study import external
from entangle.study.study import Study

PathLike = str | os.PathLike[str]


def run_study(
    config: ConfigDict | None = None,
    *,
    data: Any = None,
    module: Any = None,
    workdir: PathLike | None = None,
) -> dict[str, Any]:
    """Trains, defends and audits a study's arms, as `entangle run` does.

    Args:
        config: From `default_config()`, which is also the default.
        data: `(inputs, labels)` or a source, in place of `data.source`. A third array says whose
            record each is, as `data.group` does.
        module: A Flax linen module, in place of `model.module`.
        workdir: Keeps the report and all finished work. By default, nothing is kept.

    Returns:
        The content of `results.json`.

    Example:
        ```python
        results = entangle.run_study(data=(inputs, labels), workdir="runs/mine")
        results["arms"]["cwrf"]["worst"]["records"]["auc"]
        ```
    """
    study = Study(with_module(config, module), data)
    with folder_or_scratch(workdir) as folder:
        return study.run(folder).results.to_json()


def audit_outputs(
    outputs: PathLike | Mapping[str, Any],
    *,
    attacks: Sequence[Any] | None = None,
    values: str | None = None,
    workdir: PathLike | None = None,
) -> dict[str, Any]:
    """Audits models from any framework by their logits, as `entangle audit` does.

    Args:
        outputs: An `.npz` file or a dictionary, with `logits`, `labels` and `membership`, and
            optionally `inputs`, `population_logits`, `population_labels` and `groups`. A
            regression has `predictions` and `targets` in place of logits and labels.
        attacks: Attacks' names, or your own attacks. By default, all that the outputs support.
        values: Whether `logits` holds `"logits"` or `"probabilities"`. By default it is inferred,
            and a case that could be either is refused.
        workdir: Keeps the report. By default, nothing is kept.

    Returns:
        The content of `results.json`, with one arm, `model`.

    Example:
        ```python
        results = entangle.audit_outputs("outputs.npz")
        results["arms"]["model"]["worst"]["records"]["auc"]
        ```
    """
    asked = ATTACK_LIST.check("attacks", attacks) if attacks else None
    source = "arrays" if isinstance(outputs, Mapping) else str(outputs)
    arrays = outputs if isinstance(outputs, Mapping) else read_npz(files.local_path(outputs))
    with errors_naming(source):
        checked = check_outputs(arrays, values)
    with folder_or_scratch(workdir) as folder:
        return external.audit(checked, source, folder, asked).results.to_json()


@contextlib.contextmanager
def folder_or_scratch(workdir: PathLike | None) -> Iterator[Path]:
    """Gives the workdir, or without one, a folder that is removed afterward."""
    if workdir is not None:
        yield buckets.workdir(workdir)
        return
    with tempfile.TemporaryDirectory(prefix="entangle-") as scratch:
        yield Path(scratch)


def __getattr__(name: str) -> Any:
    return _deprecated.forward(__name__, name)
