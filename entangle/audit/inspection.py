"""Looks inside a trained model: where its leaking weights are, and how entangled."""

from itertools import compress
from typing import cast

import jax
import numpy as np
from flax import struct
from numpy.typing import ArrayLike

from entangle import masks
from entangle.audit.leakage import Auditor
from entangle.engine.stages import HostProcedure, Model
from entangle.entanglement import entanglement_statistics
from entangle.models.network import layer_kind
from entangle.numerics import trees
from entangle.results import ENTANGLEMENT, Entanglement, Intervals, Layer
from entangle.stats.intervals import Interval
from entangle.types import PyTree

SAMPLE_SIZE = 1500


class Inspect(HostProcedure):
    """Gives `statistic/KIND/NAME`, `weights/PATH`, `critical/PATH` and `sample/KIND` arrays."""

    rate: float = struct.field(pytree_node=False)
    granularity: str | None = struct.field(pytree_node=False, default=None)

    def __call__(
        self, base: Model, privacy: PyTree, learnability: PyTree, ranking: PyTree = None
    ) -> dict[str, ArrayLike]:
        """The critical weights are the top of `ranking`, by default the privacy score."""
        weights = base["variables"]["params"]
        named = [trees.named_leaves(tree) for tree in (privacy, learnability, weights)]
        paths = [path for path, scores in named[0].items() if scores.dtype != bool]
        by_kind = {"all": paths}
        for path in paths:
            by_kind.setdefault(layer_kind(path), []).append(path)
        results: dict[str, ArrayLike] = {}
        for kind, of_kind in by_kind.items():
            flat = [np.concatenate([tree[path].ravel() for path in of_kind]) for tree in named]
            same_as_all = kind != "all" and of_kind == paths
            if not same_as_all:
                for name, value in entanglement_statistics(*flat).items():
                    results[f"statistic/{kind}/{name}"] = value
            if kind != "all":
                chosen = np.random.RandomState(0).randint(len(flat[0]), size=SAMPLE_SIZE)
                chosen = np.unique(chosen[: len(flat[0])])
                results[f"sample/{kind}"] = np.stack([flat[0][chosen], flat[1][chosen]])
        scores = privacy if ranking is None else ranking
        critical = masks.top_fraction(scores, self.rate, granularity=self.granularity or "weight")
        for path, mask in trees.named_leaves(critical).items():
            results[f"weights/{path}"] = mask.size
            results[f"critical/{path}"] = np.asarray(mask).sum()
        return results


class MeasureEntanglement(HostProcedure):
    """Gives the figures in `ENTANGLEMENT` for a finished model, over the weights that it uses."""

    def __call__(self, model: Model, privacy: PyTree, learnability: PyTree) -> PyTree:
        is_scored = [leaf.dtype != bool for leaf in jax.tree.leaves(privacy)]
        *scores, weights = (
            np.concatenate([np.ravel(leaf) for leaf in compress(jax.tree.leaves(tree), is_scored)])
            for tree in (privacy, learnability, model["variables"]["params"])
        )
        # A removed weight has both scores at zero, which would pass for agreement.
        used = weights != 0 if weights.any() else slice(None)
        statistics = entanglement_statistics(scores[0][used], scores[1][used], weights[used])
        return {figure: np.array([statistics[name]]) for name, figure in ENTANGLEMENT.items()}


def summarize(
    inspected: dict[str, np.ndarray], over_models: Auditor, rate: float, ranked_by: str | None
) -> Entanglement:
    """Averages the results of `Inspect` over the models."""
    by_kind: dict[str, Intervals] = {}
    layers = {}
    for key, values in inspected.items():
        section, _, name = key.partition("/")
        if section == "statistic":
            kind, statistic = name.split("/")
            by_kind.setdefault(kind, {})[statistic] = over_models.mean(values[:, None]).interval()
        elif section == "critical":
            count = cast(Interval, over_models.mean(values[:, None]).interval())
            layers[name] = Layer(int(inspected[f"weights/{name}"][0]), count)
    return Entanglement(by_kind.pop("all"), by_kind, rate, layers, ranked_by)


def samples(inspected: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns the first model's sample of scores, by kind of layer."""
    keys = (key for key in inspected if key.startswith("sample/"))
    return {key.removeprefix("sample/"): inspected[key][0] for key in keys}
