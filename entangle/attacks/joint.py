"""The joint test: one likelihood ratio over all of a record's probes.

Probes mostly move together from one model to the next. Dividing by their covariance cancels that,
and leaves the contrasts that only membership moves, such as a dent between a record and its
surroundings.
"""

import math

import numpy as np

from entangle.attacks.base import Attack, Needs, Scored
from entangle.attacks.design import IN, OUT, Membership
from entangle.attacks.signals import Signals

#: How far `Joint` pulls each record's gap between IN and OUT toward what like records show.
SHRINKAGE = 0.9
#: Signals can repeat each other, as φ and the label's logit do with two classes.
_COVARIANCE_RIDGE = 1e-4
#: The covariance has few entries, and gains nothing from more residuals than about this many.
_MOST_RESIDUALS = 2**16


class Joint(Attack):
    """One likelihood ratio over all of a record's probes.

    Probes mostly move together from one model to the next. Dividing by their covariance cancels
    that, and leaves the contrasts that only membership moves, such as a dent between a record and
    its surroundings.

    Attributes:
        signals: The probes to read.
    """

    signals: tuple[str, ...]

    @property
    def needs(self) -> Needs:
        return Needs(shadows=2, targets=5, signals=self.signals, independent=True)

    @property
    def memory(self) -> int:
        return 64

    def score_all(self, signals: Signals, design: Membership) -> Scored:
        probes = [signals.extras[name] for name in self.signals if name in signals.extras]
        # With augmentation, the further queries are of the mirror image.
        values = np.concatenate([*probes, signals.records[..., 1:]], axis=-1)
        return joint_scores(values, signals.labels, design)


def joint_scores(values: np.ndarray, labels: np.ndarray, design: Membership) -> Scored:
    """Yields each group of targets, with its scores from `[models, records, signals]` values."""
    values = _less_class_means(values, labels)
    for group, moments in design.moments(values):
        shadows = design.shadows(group)
        centers = moments.centers()
        middle = centers.mean(0)
        gap = centers[IN] - centers[OUT]
        sample = slice(None, None, math.ceil(len(shadows) * len(middle) / _MOST_RESIDUALS))
        expected = np.where(design.is_member[shadows, sample, None], *centers[[IN, OUT], sample])
        residuals = (values[shadows, sample] - expected).reshape(-1, values.shape[-1])
        covariance = residuals.T @ residuals / len(residuals)
        covariance += np.diag(_COVARIANCE_RIDGE * np.diag(covariance) + 1e-12)
        predictors = np.c_[np.ones(len(middle)), middle]
        typical = predictors @ np.linalg.lstsq(predictors, gap)[0]
        direction = (SHRINKAGE * typical + (1 - SHRINKAGE) * gap) @ np.linalg.inv(covariance)
        yield group, ((values[group] - middle) * direction).sum(-1)


def _less_class_means(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Removes each model's bias toward each class. It reads no membership."""
    centered = values.astype(np.float64)
    order = np.argsort(labels, stable=True)
    for rows in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        centered[:, rows] -= centered[:, rows].mean(1, keepdims=True)
    return centered
