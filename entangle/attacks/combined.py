"""The attacks that combine several signals, with weights that they learn from the shadows.

A target and its partner take no part in that learning. It would pick up any pattern in who is a
member, so these attacks all need an `independent` design.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from scipy import ndimage, special

from entangle.attacks import likelihood_ratio, logistic
from entangle.attacks.base import USUAL_MEMORY, Attack, Needs, Scored
from entangle.attacks.design import IN, OUT, Membership, Moments
from entangle.attacks.signals import LOGITS, Signals

#: The logistic regression has few weights, and gains little from more examples.
_STAND_IN_GROUPS = 2
_STAND_IN_RECORDS = 3000
#: Scaling the products down makes the ridge hold them more tightly than the plain terms.
_PRODUCT_SCALE = 0.3
#: The first two views of a record: its probability, and φ less the mean of its class.
_PROBABILITY, _CALIBRATED = range(2)
#: In `Influence`, a direction's gain is averaged with those of so many that have a like variance.
_NEIGHBORS = 15
#: The ridge penalty of the linear fit, as a share of a direction's mean sum of squares.
_LINEAR_PENALTY = 0.01
#: The gains are few, and this bounds the time that each target takes.
_MOST_GAIN_SHADOWS = 30
#: Keeps a match finite where the shadows all agree.
_TINY = 1e-8
#: How far `Joint` pulls each record's gap between IN and OUT toward what like records show.
SHRINKAGE = 0.9
#: Signals can repeat each other, as φ and the label's logit do with two classes.
_COVARIANCE_RIDGE = 1e-4
#: The covariance has few entries, and gains nothing from more residuals than about this many.
_MOST_RESIDUALS = 2**16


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

    @property
    def memory(self) -> int:
        return USUAL_MEMORY + 3 * len(self.signals)

    def score_all(self, signals: Signals, design: Membership) -> Scored:
        extras = [name for name in self.signals if name in signals.extras]
        return _combined_scores(signals, design, extras)


def _combined_scores(signals: Signals, design: Membership, extras: Sequence[str]) -> Scored:
    """Yields each group of targets, with its log-odds of membership."""
    raw = signals.records.mean(-1, dtype=np.float64)
    further = (signals.extras[name].mean(-1) for name in extras)
    # The query axis carries the views, so that one pass finds the moments of them all.
    views = np.stack([special.expit(raw), raw - _class_means(raw, signals), raw, *further], -1)
    del raw
    sample = np.sort(np.random.RandomState(0).permutation(views.shape[1])[:_STAND_IN_RECORDS])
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
    weights = logistic.fit(_features(plain), np.concatenate(answers))
    linear = weights[1 : len(plain) + 1]
    quadratic = np.zeros((len(plain),) * 2, np.float32)
    quadratic[np.triu_indices(len(plain))] = _PRODUCT_SCALE * weights[len(plain) + 1 :]

    def predict(evidence: np.ndarray) -> np.ndarray:
        plain = (evidence - mean) / scale
        tamed = np.arcsinh(plain)
        return weights[0] + linear @ plain + (tamed * (quadratic @ tamed)).sum(0)

    return predict


def _features(plain: np.ndarray) -> np.ndarray:
    """A row of ones, the rows of evidence, and the product of each pair of them once tamed."""
    tamed = np.arcsinh(plain)
    features = np.empty((math.comb(len(plain) + 2, 2), plain.shape[1]), np.float32)
    features[0] = 1
    features[1 : len(plain) + 1] = plain
    rest = features[len(plain) + 1 :]
    for index, row in enumerate(tamed):
        products, rest = np.split(rest, [len(tamed) - index])
        np.multiply(_PRODUCT_SCALE * row, tamed[index:], out=products)
    return features


class Influence(Attack):
    """Adds each record's match with its expected push to the evidence of `Combined`.

    It is made for students that learn from a teacher's answers. A student may never see a member,
    but the member still pushed the teacher along its own gradient. For a model that is nearly
    linear, that is the member's input times its error in every class. The student copies that push
    only in the directions that its own inputs cover well. So this attack learns from the shadows
    how much of a push comes through in each direction, and looks for what is left of it in the
    target. It reads the wrong classes' logits too, which φ mostly ignores.

    Attributes:
        signals: Further signals to take as evidence.
    """

    signals: tuple[str, ...] = ()

    @property
    def needs(self) -> Needs:
        return Needs(shadows=2, targets=5, signals=(LOGITS, *self.signals), independent=True)

    def score_all(self, signals: Signals, design: Membership) -> Scored:
        logits = signals.extras[LOGITS]
        inputs = signals.inputs
        assert inputs is not None  # Whatever offers the logits gives the inputs too.
        slopes = _linear_fits(inputs, logits)
        further = [name for name in self.signals if name in signals.extras]
        is_label = signals.labels[:, None] == np.arange(logits.shape[-1])
        for group in design.groups:
            shadows = design.shadows(group)[:_MOST_GAIN_SHADOWS]
            models = np.concatenate([group, shadows])
            errors = is_label - special.softmax(logits[shadows].mean(0), axis=-1)
            changes = slopes[models] - slopes[shadows].mean(0)
            match = matches(inputs, errors.astype(np.float32), changes, design.is_member[shadows])
            extended = signals.of_models(models, further)
            extended.extras["match"] = match[..., None]
            scored = _combined_scores(extended, design.among(models), [*further, "match"])
            yield group, next(scored)[1]  # The targets come first.


def _linear_fits(inputs: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Returns `[models, directions, classes]` slopes of each model's centered logits."""
    gram = inputs.T.astype(np.float64) @ inputs
    gram += (_LINEAR_PENALTY * np.trace(gram) / len(gram) + 1e-12) * np.eye(len(gram))
    slopes = np.linalg.inv(gram).astype(np.float32) @ (inputs.T @ logits)
    return slopes - slopes.mean(-1, keepdims=True)


def matches(
    inputs: np.ndarray, errors: np.ndarray, changes: np.ndarray, is_in: np.ndarray
) -> np.ndarray:
    """Returns `[models, records]`: how well each model's change matches each record's push.

    Args:
        inputs: `[records, directions]`, with the directions in order of variance.
        errors: `[records, classes]`, the true label less the typical prediction.
        changes: `[models, directions, classes]`, the slopes less the shadows' mean. The shadows
            come last.
        is_in: `[shadows, records]`, who trained on what.
    """
    of_shadows = changes[-len(is_in) :]
    signs = (is_in - is_in.mean(0)).astype(np.float32)
    pushes = inputs.T @ (signs[..., None] * errors)
    gains = (pushes * of_shadows).sum((0, 2)) / (np.square(pushes).sum((0, 2)) + _TINY)
    gains = ndimage.uniform_filter1d(gains, _NEIGHBORS, mode="nearest")
    weights = gains / (np.square(of_shadows).mean((0, 2)) + _TINY)
    return np.stack([(inputs @ (weights[:, None] * change) * errors).sum(-1) for change in changes])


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
