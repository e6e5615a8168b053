"""The commands as Python functions, with no flags."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from entangle.data.arrays import read_npz
from entangle.data.messages import errors_naming
from entangle.data.outputs.reader import check_outputs
from entangle.release.protect import Protection
from entangle.report.findings import METHOD
from entangle.settings.fields import default_config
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
        data: `(inputs, labels)` or a source, in place of `data.source`.
        module: A Flax linen module, in place of `model.module`.
        workdir: Keeps the report and all finished work. By default, nothing is kept.

    Returns:
        The content of `results.json`. docs/own-model.md has an example.
    """
    study = Study(_with_module(config, module), data)
    with _folder(workdir) as folder:
        return study.run(folder).results


def protect(
    output: PathLike,
    config: ConfigDict | None = None,
    *,
    data: Any = None,
    held_out: Any = None,
    module: Any = None,
    checkpoint: Any = None,
    initial: Any = None,
    arm: str = METHOD,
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
        arm: Which of the config's arms to apply.
        without_members: `data` holds only non-members, and the training set is not at hand.

    Returns:
        The content of `protect.json`. docs/protect.md has an example.
    """
    protection = Protection(
        _with_module(config, module),
        arm=arm,
        data=data,
        held_out=held_out,
        checkpoint=checkpoint,
        initial=initial,
        without_members=without_members,
    )
    return protection.run(Path(output).expanduser())


def audit_outputs(
    outputs: PathLike | Mapping[str, Any],
    *,
    attacks: Sequence[str] | None = None,
    values: str | None = None,
    workdir: PathLike | None = None,
) -> dict[str, Any]:
    """Audits models from any framework by their logits, as `entangle audit` does.

    Args:
        outputs: An `.npz` file or a dictionary, with `logits`, `labels` and `membership`, and
            optionally `inputs`, `population_logits` and `population_labels`.
        attacks: Names from the attack table. By default, all that the outputs support.
        values: Whether `logits` holds `"logits"` or `"probabilities"`. By default it is inferred,
            and a case that could be either is refused.
        workdir: Keeps the report. By default, nothing is kept.

    Returns:
        The content of `results.json`, with one arm, `model`. docs/outputs.md has an example.
    """
    source = "arrays" if isinstance(outputs, Mapping) else str(outputs)
    arrays = outputs if isinstance(outputs, Mapping) else read_npz(Path(outputs).expanduser())
    with errors_naming(source):
        checked = check_outputs(arrays, values)
    with _folder(workdir) as folder:
        return external.audit(checked, source, folder, attacks).results


def _with_module(config: ConfigDict | None, module: Any) -> ConfigDict:
    config = default_config() if config is None else config
    if module is None or not isinstance(config, ConfigDict):
        return config
    fields = config.to_dict()
    return ConfigDict({**fields, "model": {**fields["model"], "module": module}}, type_safe=False)


@contextlib.contextmanager
def _folder(workdir: PathLike | None) -> Iterator[Path]:
    if workdir is not None:
        yield Path(workdir).expanduser()
        return
    with tempfile.TemporaryDirectory(prefix="entangle-") as scratch:
        yield Path(scratch)
