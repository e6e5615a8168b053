"""One attack that joins LiRA, RMIA and per-class calibration, with weights learned from shadows.

Some of a target's shadows stand in as targets, each attacked by the remaining shadows. Their
membership is known, so a logistic regression can learn what each piece of evidence, and each pair
of them, is worth for this kind of model. The target and its partner take no part in that.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from scipy import special

from entangle.attacks import likelihood_ratio
from entangle.attacks.base import Attack, Needs, Scored
from entangle.attacks.design import IN, OUT, Membership, Moments
from entangle.attacks.signals import Signals

#: The logistic regression has few weights, and gains little from more examples.
_STAND_IN_GROUPS = 2
_STAND_IN_RECORDS = 3000
_LOGISTIC_RIDGE = 3.0
_NEWTON_STEPS = 6
#: Scaling the products down makes the ridge hold them more tightly than the plain terms.
_PRODUCT_SCALE = 0.3
#: The first two views of a record: its probability, and φ less the mean of its class.
_PROBABILITY, _CALIBRATED = range(2)


class Combined(Attack):
    """Weighs several kinds of evidence by what each is worth against the shadows.

    It joins LiRA, RMIA and per-class calibration. Some of a target's shadows stand in as targets,
    each attacked by the remaining shadows. Their membership is known, so a logistic regression can
    learn what each piece of evidence, and each pair of them, is worth for this kind of model.

    Attributes:
        signals: Further signals to take as evidence.
    """

    signals: tuple[str, ...] = ()

    @property
    def needs(self) -> Needs:
        return Needs(shadows=2, targets=5, signals=self.signals, independent=True)

    def score_all(self, signals: Signals, design: Membership) -> Scored:
        extras = [name for name in self.signals if name in signals.extras]
        return _combined_scores(signals, design, extras)


def _combined_scores(signals: Signals, design: Membership, extras: Sequence[str]) -> Scored:
    """Yields each group of targets, with its log-odds of membership."""
    raw = signals.records.mean(-1, dtype=np.float64)
    further = (signals.extras[name].mean(-1) for name in extras)
    # The query axis carries the views, so that one pass finds the moments of them all.
    views = np.stack([special.expit(raw), raw - _class_means(raw, signals), raw, *further], -1)
    sample = np.sort(np.random.RandomState(0).permutation(raw.shape[1])[:_STAND_IN_RECORDS])
    sampled = views[:, sample]
    for group, moments in design.moments(views):
        shadows = design.shadows(group)
        among = design.among(shadows, sample)
        predict = _learn(sampled[shadows], among, likelihood_ratio.variances(moments, "global"))
        evidence = _evidence(views[group], moments, likelihood_ratio.variances(moments))
        yield group, np.stack([predict(of_target) for of_target in evidence])


def _class_means(raw: np.ndarray, signals: Signals) -> np.ndarray:
    """Each model's mean signal in each record's class. It reads no membership."""
    values = raw
    labels = signals.labels
    if signals.population is not None and signals.population_labels is not None:
        values = np.concatenate([raw, signals.population.mean(-1)], axis=1)
        labels = np.concatenate([labels, signals.population_labels])
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    means = np.stack([np.bincount(classes, row) / sizes for row in values])
    return means[:, classes[: raw.shape[1]]]


def _evidence(targets: np.ndarray, moments: Moments, variances: np.ndarray) -> Iterator[np.ndarray]:
    """`[features, records]` for each target, from its `[records, views]` signals."""
    center = moments.centers().swapaxes(1, 2).copy()
    variance = variances.swapaxes(1, 2).copy()
    deviation = np.sqrt(variance)
    logs = np.log(variance)
    rest = slice(_CALIBRATED, None)  # All views but the probability.
    pooled = np.sqrt(variance[:, _CALIBRATED].mean(0))
    middle = center.mean(0)
    gap = (center[IN, _CALIBRATED] - center[OUT, _CALIBRATED]) / pooled
    of_record = [gap, *center[OUT, rest], *center[IN, rest], *logs[:, _CALIBRATED]]
    for views in targets.swapaxes(1, 2):
        z = (views[rest] - center[:, rest]) / deviation[:, rest]
        lira = (z[OUT] ** 2 - z[IN] ** 2 + logs[OUT, rest] - logs[IN, rest]) / 2
        rmia = np.log((views[_PROBABILITY] + 1e-30) / (abs(middle[_PROBABILITY]) + 1e-30))
        centered = (views[_CALIBRATED] - middle[_CALIBRATED]) / pooled
        # These have heavy tails, which arcsinh tames while keeping their order.
        tamed = np.arcsinh(np.array([*lira, 5 * rmia, *z[:, 0]], np.float32))
        yield np.array([*tamed, centered, *views[rest], *of_record], np.float32)


def _learn(
    views: np.ndarray, shadows: Membership, targets_variances: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """Fits on stand-ins among the shadows, and returns the function from evidence to log-odds."""
    examples: list[np.ndarray] = []
    answers: list[np.ndarray] = []
    for group, moments in itertools.islice(shadows.moments(views), _STAND_IN_GROUPS):
        variances = likelihood_ratio.variances(moments)
        if moments.number.max() < 2:  # No spread to measure, yet the scale must be the target's.
            variances = np.broadcast_to(targets_variances, variances.shape)
        examples += _evidence(views[group], moments, variances)
        answers += list(shadows.is_member[group])
    evidence = np.concatenate(examples, axis=1)
    mean = evidence.mean(1, keepdims=True)
    scale = evidence.std(1, keepdims=True)
    scale[scale <= 1e-4 * abs(mean)] = np.inf  # A constant among the stand-ins tells nothing.
    plain = (evidence - mean) / scale
    tamed = np.arcsinh(plain)
    pairs = np.triu_indices(len(plain))
    products = _PRODUCT_SCALE * tamed[pairs[0]] * tamed[pairs[1]]
    features = np.vstack([np.ones_like(plain[0]), plain, products])
    weights = _logistic(features, np.concatenate(answers))
    linear = weights[1 : len(plain) + 1]
    quadratic = np.zeros((len(plain),) * 2, np.float32)
    quadratic[pairs] = _PRODUCT_SCALE * weights[len(plain) + 1 :]

    def predict(evidence: np.ndarray) -> np.ndarray:
        plain = (evidence - mean) / scale
        tamed = np.arcsinh(plain)
        return weights[0] + linear @ plain + (tamed * (quadratic @ tamed)).sum(0)

    return predict


def _logistic(features: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """Ridge logistic regression on `[features, examples]`, by Newton's method."""
    weights = np.zeros(len(features), np.float32)
    ridge = _LOGISTIC_RIDGE * np.eye(len(features))
    for _ in range(_NEWTON_STEPS):
        predicted = special.expit(weights @ features)
        weighted = features * np.sqrt(predicted * (1 - predicted))
        slope = features @ (answers - predicted) - _LOGISTIC_RIDGE * weights
        weights += np.linalg.solve(weighted @ weighted.T + ridge, slope).astype(np.float32)
    return weights
