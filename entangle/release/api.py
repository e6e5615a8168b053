"""`entangle protect` as a Python function."""

import os
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from entangle.release.protect import DEFAULT_ARM, Protection
from entangle.results import as_json
from entangle.settings.config import with_module


def protect(
    output: str | os.PathLike[str],
    config: ConfigDict | None = None,
    *,
    data: Any = None,
    held_out: Any = None,
    module: Any = None,
    checkpoint: Any = None,
    initial: Any = None,
    arm: str = DEFAULT_ARM,
    without_members: bool = False,
) -> dict[str, Any]:
    """Defends one model and writes it to a new folder, as `entangle protect` does.

    Args:
        output: The folder. The defended variables are the orbax checkpoint `output/model`.
        config: From `default_config()`, which is also the default.
        data: The model's training set, as `(inputs, labels)` or a source.
        held_out: Records that it never trains on, likewise, or a share of `data` to set aside.
        module: A Flax linen module, in place of `model.module`.
        checkpoint: The trained variables, or their path. By default, the model is trained first.
        initial: The variables that training started from, their path, `"seed:N"` or `"fresh"`.
        arm: Which of the config's arms to apply. By default, its candidate.
        without_members: `data` holds only non-members, and the training set is not at hand.

    Returns:
        The content of `protect.json`.

    Example:
        ```python
        summary = entangle.protect("defended", data=(inputs, labels), held_out=0.1)
        summary["change"]["test_accuracy"]
        ```
    """
    protection = Protection(
        with_module(config, module),
        arm=arm,
        data=data,
        held_out=held_out,
        checkpoint=checkpoint,
        initial=initial,
        without_members=without_members,
    )
    return as_json(protection.run(Path(output).expanduser()))
