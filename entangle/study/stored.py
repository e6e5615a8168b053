"""Opens a finished study for reading, so that nobody needs to know how the store is laid out."""

import csv
import dataclasses
import functools
import json
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from entangle.attacks.design import membership_of
from entangle.audit import splits
from entangle.audit.splits import Assignment, numbered
from entangle.engine.stages import KINDS_WITH_WEIGHTS
from entangle.errors import UsageError, choose
from entangle.models.network import Network
from entangle.numerics import trees
from entangle.report.arms import columns
from entangle.report.records import unescaped
from entangle.results import ArmResult
from entangle.store import buckets, workdir
from entangle.study import curves
from entangle.tasks import source_order
from entangle.types import Json, PathLike, PyTree, Variables

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True)
class _StoredStage:
    """A stage as its folder describes it."""

    folder: Path

    @property
    def key(self) -> str:
        return self.folder.name

    @property
    def holds_weights(self) -> bool:
        return self.key.partition("-")[0] in KINDS_WITH_WEIGHTS

    @functools.cached_property
    def needs(self) -> dict[str, "_StoredStage"]:
        try:
            keys = json.loads((self.folder / "stage.json").read_bytes())["needs"]
        except (OSError, ValueError, KeyError):
            raise UsageError(f"{self.folder} is missing or damaged. {workdir.RUN_AGAIN}") from None
        return {name: _StoredStage(self.folder.with_name(key)) for name, key in keys.items()}


class StoredStudy:
    """A finished study. It reads arrays when they are asked for, and never changes the workdir.

    Arrays have the models along their first axis, and the audited records, called the pool, along
    their second. Every arm's models have the same members. After a search, the models are the
    fresh ones on which its choice was confirmed. If seeds are pooled, so are the results, and the
    arrays are the first seed's. For another's, open its folder, such as `WORKDIR/seeds/1`.

    Attributes:
        results: The content of `results.json`.
        arms: The names of the arms.
        membership: `[models, pool]` booleans, True where the model trained on the record.
        rows: `[pool]` integers, each record's `row` in `records.csv`.
        ids: `[pool]` strings, each record's `id` there, or None if the source names no records.
        people: `[pool]` strings, whose record each is, or None without `data.group`.
        labels: `[pool]` strings, each record's true `label` there.
        is_canary: `[pool]` booleans, True for the records that were made into canaries.
        is_forgotten: `[pool]` booleans, True for the records in `audit.forget`. For those,
            `membership` says who had them before any forgetting.
    """

    def __init__(self, folder: Path):
        self._run = run = workdir.read_study(folder)
        results = run.results
        seed = run.seeds[0]
        folder = run.first_seed.folder
        try:
            with (folder / "records.csv").open(encoding="utf-8", newline="") as file:
                lines = list(csv.DictReader(file))
        except (OSError, ValueError):
            raise UsageError(
                f"{folder / 'records.csv'} is missing or damaged. {workdir.RUN_AGAIN}"
            ) from None
        self.results: Json = run.content
        self.arms: list[str] = list(results.arms)
        self._models = run.models_of(self.arms[0])

        def column(name: str) -> np.ndarray:
            return np.array([unescaped(line.get(name, "")) for line in lines])

        rows = column("row").astype(np.int64)
        # The file is sorted by row, and the pool is in the order in which it was drawn.
        drawn = splits.shuffled(seed, results.data.records or 0)[: len(lines)]
        in_source = source_order(results.data.kind, results.data.source, rows, column("id"))
        order = in_source[np.argsort(np.argsort(drawn))]
        if "position" in lines[0]:
            order = np.argsort(column("position").astype(int))
        self.people: np.ndarray | None = column("person")[order] if "person" in lines[0] else None
        people = None if self.people is None else numbered(self.people)
        self.is_forgotten: np.ndarray = column("forgotten")[order] == "1"
        dealt = Assignment(seed, len(lines), 0, 0, people, forgotten=int(self.is_forgotten.sum()))
        self.membership: np.ndarray = dealt.members(np.array(self._models))
        self.rows: np.ndarray = rows[order]
        self.ids: np.ndarray | None = column("id")[order] if "id" in lines[0] else None
        self.labels: np.ndarray = column("label")[order]
        self.is_canary: np.ndarray = column("canary")[order] == "1"

    def __repr__(self) -> str:
        models, pool = self.membership.shape
        return f"<Study in {self._run.folder}: {models} models, {pool} records, arms {self.arms}>"

    def table(self) -> "pd.DataFrame":
        """Returns one row for each arm, as in `arms.csv`: its swept values, utility and leakage.

        Figures are fractions, and each has its 95% interval in `NAME_low` and `NAME_high`. One that
        is unresolved, or whose arm failed, is NaN.
        """
        import pandas as pd  # It is slow to import.

        return pd.DataFrame(columns(self._run.results))

    def signals(self, arm: str) -> np.ndarray:
        """Returns `[models, pool]` signals: φ, the log-odds that a model gives a record's label.

        With augmentation, it is the mean over the image and its mirror image.
        """
        return self._load(self._stage(self._arm(arm).signals))["pool"].mean(-1)

    def population(self, arm: str) -> np.ndarray:
        """Returns `[models, test]` signals on the test set, which no model trained on."""
        return self._load(self._stage(self._arm(arm).signals))["test"].mean(-1)

    def shadows(self, model: int) -> np.ndarray:
        """Returns the indices of the models that an attack on `model` may learn from.

        They leave out its partner, which trained on just the other records, and so gives it away.
        """
        return membership_of(self.membership).shadows(np.array([self._index(model)]))

    def weights(self, arm: str, model: int | None = None) -> Variables:
        """Returns one model's variables as its module takes them, or by default all, stacked."""
        return Network.to_module(self._load(self._model(arm), model)["variables"])

    def initial_weights(self, arm: str, model: int | None = None) -> Variables:
        """Returns the variables that training started from, as `weights` does."""
        return Network.to_module(self._load(self._model(arm).needs["initial"], model)["variables"])

    def scores(self, arm: str, model: int | None = None) -> PyTree:
        """Returns the scores by which an arm ranked the weights, shaped like its `"params"`."""
        return self._load(self._ranking(arm), model)

    def masks(self, arm: str, model: int | None = None) -> PyTree:
        """Returns booleans shaped like `scores`, True for the weights that the arm reset."""
        self._ranking(arm)
        return self._load(self._model(arm), model)["mask"]

    def curves(self, arm: str) -> "pd.DataFrame":
        """Returns loss and utility on members and on test records, for each model and epoch.

        They are those of the arm's last training, and epoch 0 is before it. Each row rests on
        `records` of both kinds, which are the same in all of a model's epochs.
        """
        path = self._arm(arm).checkpoints
        return curves.read(self._run.folder, arm, self._stage(path).folder if path else None)

    def _arm(self, name: str) -> ArmResult:
        return choose("arm", name, self._run.results.arms)

    def _stage(self, path: str | None) -> _StoredStage:
        return _StoredStage(self._run.store_folder / Path(str(path)).name)

    def _model(self, arm: str) -> _StoredStage:
        path = self._arm(arm).checkpoints
        if not path:
            raise UsageError(
                f"The arm {arm} is an outside estimator, of which only signals are kept."
            )
        return self._stage(path)

    def _ranking(self, arm: str) -> _StoredStage:
        needs = self._model(arm).needs
        if "ranking" not in needs:
            having = ", ".join(name for name in self.arms if self._arm(name).rate is not None)
            raise UsageError(
                f"The arm {arm} scores and resets no weights. These do: {having or 'none'}."
            )
        return needs["ranking"]

    def _index(self, model: int) -> int:
        if not (isinstance(model, int | np.integer) and 0 <= model < len(self._models)):
            raise UsageError(f"There is no model {model!r}. Choose 0 to {len(self._models) - 1}.")
        return int(model)

    def _load(self, stage: _StoredStage, model: int | None = None) -> PyTree:
        models = list(self._models) if model is None else [self._models[self._index(model)]]
        stacked = self._run.load(stage, models)
        return stacked if model is None else trees.take(stacked, 0)


def open_workdir(path: PathLike) -> StoredStudy:
    """Opens a finished study, for your own attacks and plots.

    Args:
        path: The workdir of `entangle run` or `run_study`, from this release or an earlier one.

    Returns:
        The study's membership, signals, scores, masks and weights, as NumPy arrays.

    Example:
        ```python
        stored = entangle.open_workdir("runs/quickstart")
        entangle.metrics.auc(stored.signals("cwrf"), stored.membership)
        ```
    """
    return StoredStudy(buckets.workdir(path))
