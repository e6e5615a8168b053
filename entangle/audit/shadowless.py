"""What can be learned about one model's members with no shadow models.

Both methods are cross-fitted: a record is scored by a learner that never saw it, nor any other
record of its person.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
import threadpoolctl

from entangle.stats.intervals import Estimate

FOLDS = 4
#: The quantile attack's levels. The first aims at a false-positive rate of 1%, and the second,
#: which a few hundred non-members are enough to fit, at the AUC.
LEVELS = {"quantile": 0.99, "quantile_median": 0.5}
#: Wider inputs are projected on this many principal components.
WIDEST = 48
#: The learners gain little from more records than this, and the components from a quarter as many.
MOST_FITTED = 20_000
TREES = {"max_iter": 30, "max_leaf_nodes": 8, "early_stopping": False, "random_state": 0}


@dataclasses.dataclass(frozen=True)
class CrossFitting:
    """Some records, prepared for learners that see only their content.

    Attributes:
        features: `[records, features]`.
        folds: Each record's fold.
    """

    features: np.ndarray
    is_member: np.ndarray
    folds: np.ndarray

    @classmethod
    def of(
        cls,
        inputs: np.ndarray,
        summaries: np.ndarray,
        is_member: np.ndarray,
        people: np.ndarray | None = None,
    ) -> "CrossFitting":
        """The first two are from `Task.features`, and `people` is numbered."""
        people = np.arange(len(is_member)) if people is None else people
        # Dealing out each side in turn gives every fold the same share of members.
        sides = np.bincount(people, ~is_member) > 0
        order = np.lexsort([np.random.RandomState(0).permutation(len(sides)), sides])
        features = np.c_[projected(inputs, WIDEST), summaries].astype(float)
        return cls(features, is_member, np.argsort(order)[people] % FOLDS)

    def above_quantile(self, signal: np.ndarray, level: float) -> np.ndarray:
        """Returns how far each record's signal lies above what like non-members reach.

        This is the quantile-regression attack (Bertran et al. 2023, arXiv 2307.03694).
        """
        from sklearn.ensemble import HistGradientBoostingRegressor  # Slow to import.

        learner = HistGradientBoostingRegressor(loss="quantile", quantile=level, **TREES)
        return signal - self._predicted(learner.fit, learner.predict, signal, ~self.is_member)

    def blind_scores(self) -> np.ndarray:
        """Guesses membership from the records alone (Das et al. 2024, arXiv 2406.16201).

        If that works, the members differ from the non-members in more than having been trained on.
        """
        from scipy import stats
        from sklearn.ensemble import HistGradientBoostingClassifier

        learner = HistGradientBoostingClassifier(class_weight="balanced", **TREES)
        # Given weights, the learner takes far longer to bin its features than to grow its trees.
        bins = stats.rankdata(self.features, axis=0) * learner.max_bins // (len(self.folds) + 1)
        binned = dataclasses.replace(self, features=bins)
        everyone = np.ones_like(self.is_member)
        return binned._predicted(learner.fit, learner.decision_function, self.is_member, everyone)

    def _predicted(
        self,
        fit: Callable[[np.ndarray, np.ndarray], object],
        predict: Callable[[np.ndarray], np.ndarray],
        answers: np.ndarray,
        usable: np.ndarray,
    ) -> np.ndarray:
        predicted = np.empty(len(answers))
        # On trees this small, threads only wait for each other.
        with threadpoolctl.threadpool_limits(1, "openmp"):
            for held_out in self.folds == np.unique(self.folds)[:, None]:
                sides = (usable & ~held_out & (self.is_member == side) for side in (False, True))
                rows = np.concatenate([at_most(side, MOST_FITTED // 2) for side in sides])
                fit(self.features[rows], answers[rows])
                predicted[held_out] = predict(self.features[held_out])
        return predicted


def allowing_for_folds(auc: Estimate) -> Estimate:
    """Widens a cross-fitted classifier's AUC, whose variance is up to twice what resamples show.

    Two records in different folds each help to score the other, so their errors count twice.
    """
    return Estimate(auc.value, (auc.value + np.sqrt(2) * (auc.draws - auc.value)).clip(0, 1))


def at_most(marked: np.ndarray, count: int) -> np.ndarray:
    """Returns the indices of up to so many of the marked records, at random."""
    return np.random.RandomState(0).permutation(np.flatnonzero(marked))[:count]


def projected(inputs: np.ndarray, widest: int) -> np.ndarray:
    """Returns a table as it is, or if it is too wide, its first principal components."""
    if inputs.shape[1] <= widest:
        return inputs
    from sklearn.utils.extmath import randomized_svd

    sample = inputs[at_most(np.ones(len(inputs), bool), MOST_FITTED // 4)].astype(np.float32)
    components = randomized_svd(sample - sample.mean(0), widest, random_state=0)[2].T
    blocks = np.array_split(inputs, len(inputs) // len(sample))
    return np.concatenate([block.astype(np.float32) @ components for block in blocks])
