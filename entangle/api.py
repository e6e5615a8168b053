"""The commands as Python functions."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from ml_collections import ConfigDict
from numpy.typing import ArrayLike

from entangle import files
from entangle.data.arrays import read_npz
from entangle.data.outputs import check_outputs
from entangle.measure import saved_outputs
from entangle.measure.evidence import Evidence
from entangle.messages import errors_naming
from entangle.models.own import OwnModule
from entangle.progress import say
from entangle.release import audit as auditing
from entangle.release import forget as forgetting
from entangle.release import protect as protecting
from entangle.release import purge as purging
from entangle.release import ship as shipping
from entangle.release.model import LoadedModel, load
from entangle.report import terminal
from entangle.results import as_json
from entangle.settings import config as configs
from entangle.settings.config import with_kept_arms, with_module
from entangle.settings.fields import ATTACK_LIST
from entangle.store import buckets
from entangle.study import finished, publishing, run, variants
from entangle.study import pool as pooling
from entangle.types import Json, PathLike, PyTree, Source


def run_study(
    config: ConfigDict | None = None,
    *,
    data: Source | None = None,
    module: OwnModule | None = None,
    workdir: PathLike | None = None,
    arms: Sequence[str] | None = None,
) -> Json:
    """Trains, defends and audits a study's arms, as `entangle run` does.

    Args:
        config: From `default_config()`, which is also the default. A tuple in a numeric field
            tries each value, and a tuple of seeds gives one pooled result.
        data: `(inputs, labels)` or a source, in place of `data.source`. A third array says whose
            record each is, as `data.group` does.
        module: A linen module or what builds an NNX one, in place of `model.module`.
        workdir: Keeps the report and all finished work. By default, nothing is kept.
        arms: The names of the only arms to audit. By default, all of the config's.

    Returns:
        The content of `results.json`. A tuple in a field of `data`, `audit` or `frontier` makes one
        study of each value, and each one's content is then under a name such as `data.pool=0.4`.

    Example:
        ```python
        results = entangle.run_study(data=(inputs, labels), workdir="runs/mine")
        results["arms"]["cwrf"]["worst"]["records"]["auc"]
        ```
    """
    config = with_kept_arms(with_module(config, module), arms)
    studies = variants.of(config)
    with _folder_or_scratch(workdir) as folder:
        if not studies:
            return run.run(run.checked_plan(config, data), folder).results.to_json()
        plans = variants.planned(studies, folder, data)
        results = {own.name: run.run(plan, own).results.to_json() for plan, own in plans}
        variants.compare(studies, folder)
        return results


def pool(
    workdirs: Sequence[PathLike],
    config: ConfigDict | None = None,
    *,
    data: Source | None = None,
    module: OwnModule | None = None,
    workdir: PathLike | None = None,
) -> Json:
    """Pools finished studies that differ only in their seed, as `entangle pool` does.

    It trains nothing, and gives the result of one study with all those seeds.

    Args:
        workdirs: The studies.
        config: Their config, if they have code of your own. Only that code is taken from it.
        data: Their data, if it was given as arrays or has moved.
        module: Your own Flax module, if they ran with one.
        workdir: Keeps the report and the models. By default, nothing is kept.

    Returns:
        The content of `results.json`.

    Example:
        ```python
        results = entangle.pool(["runs/seed-0", "runs/seed-1"], workdir="runs/all")
        results["audit"]["seeds"]
        ```
    """
    listed = [workdirs] if isinstance(workdirs, str | Path) else workdirs
    folders = [buckets.workdir(each) for each in listed]
    with _folder_or_scratch(workdir) as folder:
        return pooling.pool(folders, folder, _code(config, module), data=data).results.to_json()


def audit_outputs(
    outputs: PathLike | Mapping[str, ArrayLike],
    *,
    attacks: Sequence[object] | None = None,
    values: str | None = None,
    target: int | None = None,
    workdir: PathLike | None = None,
) -> Json:
    """Audits models from any framework by their logits, as `entangle audit` does.

    Args:
        outputs: An `.npz` file or a dictionary, with `logits`, `labels` and `membership`, and
            optionally `inputs`, `population_logits`, `population_labels` and `groups`. A
            regression has `predictions` and `targets` in place of logits and labels.
        attacks: Attacks' names, or your own attacks. By default, all that the outputs support.
        values: Whether `logits` holds `"logits"` or `"probabilities"`. By default it is inferred,
            and a case that could be either is refused.
        target: The index of the one model to attack, with the others as its shadows. By default
            each is attacked in turn, and the figures pool them.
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
        checked = [check_outputs(arrays, values)]
    del arrays

    def gather() -> Evidence:  # It lets go of the logits, which leaves their memory to the attacks.
        return saved_outputs.evidence_of(checked.pop(), source, asked, target)

    given = configs.as_json({"outputs": source, "attacks": asked})
    with _folder_or_scratch(workdir) as folder:
        return publishing.audit(folder, gather, given, "cpu").to_json()


def protect(
    output: PathLike,
    config: ConfigDict | None = None,
    *,
    data: Source | None = None,
    held_out: Source | float | None = None,
    module: OwnModule | None = None,
    checkpoint: PathLike | PyTree = None,
    initial: PathLike | PyTree = None,
    arm: str | None = None,
    without_members: bool = False,
    keep: PathLike | None = None,
    shadows: bool = True,
) -> Json:
    """Defends one model and writes it to a new folder, as `entangle protect` does.

    Args:
        output: The folder, all of which can be published. The defended variables are the orbax
            checkpoint `output/model`.
        config: From `default_config()`, which is also the default.
        data: The model's training set, as `(inputs, labels)` or a source.
        held_out: Records that it never trains on, likewise, or a share of `data` to set aside.
        module: A linen module or what builds an NNX one, in place of `model.module`.
        checkpoint: The trained variables, a train state, or the path of either, which may end in
            `#subtree`. By default, the model is trained first.
        initial: The variables that training started from, their path, `"seed:N"` or `"fresh"`.
        arm: Which of the config's arms to apply. By default, its candidate, or if that is
            the paper's method unchanged, `"spectral"` for a wide MLP whose start is secret.
        without_members: `data` holds only non-members, and the training set is not at hand.
        keep: A second new folder, which must stay private. It gets the mask, and the undefended
            model and its initial weights if those were made here. By default they are not kept.
        shadows: Whether to train `audit.models` shadows for its audit, without which that cannot
            tell whether the defense helped.

    Returns:
        The content of `protect.json`, with the paths, and any figures that an ε keeps out of it.

    Example:
        ```python
        summary = entangle.protect("defended", data=(inputs, labels), held_out=0.1)
        summary["change"]["test_accuracy"]
        ```
    """
    protection = protecting.plan_protection(
        with_module(config, module),
        arm=arm,
        data=data,
        held_out=held_out,
        checkpoint=checkpoint,
        initial=initial,
        without_members=without_members,
        shadows=shadows,
    )
    kept = None if keep is None else files.local_path(keep)
    return as_json(protecting.protect(protection, files.local_path(output), kept))


def ship(
    workdir: PathLike,
    output: PathLike,
    config: ConfigDict | None = None,
    *,
    arm: str | None = None,
    data: Source | None = None,
    module: OwnModule | None = None,
    held_out: float = shipping.DEFAULT_HELD_OUT,
) -> LoadedModel:
    """Trains the model to ship by the recipe that a study audited, as `entangle ship` does.

    Args:
        workdir: The finished study.
        output: The new folder, all of which can be published. Its `ship.json` has the model's own
            audit, unless the model has an ε. The workdir then gets that.
        config: The study's config, if the arm has code of your own, such as an estimator. Only
            that code is taken from it.
        arm: The arm's name. By default, the one that the search chose.
        data: The study's data, if it was given as arrays or has moved.
        module: Your own Flax module, if the study ran with one.
        held_out: The share of the study's pool that is kept for testing and auditing the model.

    Returns:
        The model, as `entangle.load` gives it. For an outside estimator's arm, its `estimator` is
        the fitted estimator, which the folder does not hold.

    Example:
        ```python
        model = entangle.ship("runs/table", "shipped")
        model.predict("new-patients.csv")
        ```
    """
    study = finished.reopen(buckets.workdir(workdir), _code(config, module), data=data, arm=arm)
    return _loaded(shipping.ship_and_record(study, files.local_path(output), held_out))


def forget(
    workdir: PathLike,
    ids: PathLike | Iterable[str | int],
    output: PathLike,
    config: ConfigDict | None = None,
    *,
    purge: bool = False,
    id_column: str | None = None,
    arm: str | None = None,
    data: Source | None = None,
    module: OwnModule | None = None,
) -> LoadedModel:
    """Ships a study's recipe again without some people, as `entangle forget` does.

    Args:
        workdir: The finished study. The receipt goes into its folder `erasures`.
        ids: The people, as in `data.group`, or else the records, as in `records.csv`. Text is the
            path of a file with one id on each line.
        output: A new folder for the model.
        config: As for `ship`.
        purge: Whether to remove from the workdir and the cache all that was computed from them,
            the first study included.
        id_column: The column that names the records, if the study did not set `data.id`.
        arm: The arm's name. By default, the one that was last shipped, or the search's choice.
        data: The study's data, if it was given as arrays or has moved. It must still hold them.
        module: Your own Flax module, if the study ran with one.

    Returns:
        The new model, as `ship` gives it.

    Example:
        ```python
        model = entangle.forget("runs/table", ["P-1042", "P-2210"], "shipped-2", purge=True)
        ```
    """
    folder = forgetting.local_workdir(workdir)
    named = files.local_path(ids) if isinstance(ids, str | os.PathLike) else list(ids)
    code = _code(config, module)
    flags = {"data.id": id_column} if id_column else {}
    shipment = forgetting.forget(
        folder,
        named,
        files.local_path(output),
        code,
        flags,
        data=data,
        arm=arm,
        takes_estimator=True,
    )
    say(forgetting.receipt_text(folder, purging.purge(folder) if purge else None))
    return _loaded(shipment)


def _loaded(shipment: shipping.Shipment) -> LoadedModel:
    recipe = shipment.arm.recipe
    if not shipment.arm.has_weights:
        return load(shipment.folder, estimator=shipment.estimator)
    defense = recipe.defense if recipe and recipe.defense.masks_outputs else None
    return load(shipment.folder, module=shipment.arm.model.workload.network.module, defense=defense)


def audit_model(
    model: PathLike | PyTree,
    config: ConfigDict | None = None,
    *,
    members: Source | None = None,
    non_members: Source | None = None,
    module: OwnModule | None = None,
    shadows: PathLike | bool | None = None,
    arm: str | None = None,
    data: Source | None = None,
    initial: PathLike | PyTree = None,
    workdir: PathLike | None = None,
) -> Json:
    """Audits one model, as `entangle audit MODEL` does.

    Given the model's recipe, it first trains `audit.models` shadows by that. Without shadows it can
    find a leak, but never rule one out.

    Args:
        model: A fitted estimator, a folder from `ship` or `protect`, or a checkpoint: its variables
            or their path.
        config: For a checkpoint, its `data`, `model` and `train` fields, and for an estimator, its
            `data` fields. A folder or a study has its own, and takes your code from this one.
            Unless the shadows are a study's, its `seed` and `audit` fields shape the audit.
        members: Records that it trained on: a DataFrame, `(inputs, labels)` or a source. By
            default, `data.source`. Given its study's data, a shipped model knows which those are.
        non_members: Like records that it never trained on. A shipped model has its held-out ones.
        module: A linen module or what builds an NNX one, in place of `model.module`.
        shadows: False to train none, or the workdir of a study of the same recipe, whose models
            then serve.
        arm: That study's arm. By default, the folder's own, or the search's choice.
        data: That study's data, if it was given as arrays or has moved.
        initial: A checkpoint's initial variables, their path, or `"seed:N"`, if an attacker could
            have those too.
        workdir: Keeps the report and the shadows, so that a second call resumes. By default,
            nothing is kept.

    Returns:
        The content of `results.json`, with one arm, `model`.

    Example:
        ```python
        results = entangle.audit_model(variables, module=net, members=train, non_members=test)
        results["arms"]["model"]["worst"]["records"]["auc"]
        ```
    """
    is_study = not isinstance(shadows, bool | None)
    flags = {"model.module": module} if module is not None and not is_study else {}
    audit = auditing.plan_audit(
        model,
        config if flags else _code(config, module),
        flags,
        members=members,
        non_members=non_members,
        shadows=shadows,
        arm=arm,
        data=data,
        initial=initial,
    )
    with _folder_or_scratch(workdir) as folder:
        results = audit.run(folder)
    say(terminal.closing_text(results))  # Whether the audit was blind must not go unread.
    return results.to_json()


def _code(config: ConfigDict | None, module: OwnModule | None) -> ConfigDict | None:
    return None if config is None and module is None else with_module(config, module)


@contextlib.contextmanager
def _folder_or_scratch(workdir: PathLike | None) -> Iterator[Path]:
    """Gives the workdir, or without one, a folder that is removed afterward."""
    if workdir is not None:
        yield buckets.workdir(workdir)
        return
    with tempfile.TemporaryDirectory(prefix="entangle-") as scratch:
        yield Path(scratch)
