"""LiRA and RMIA, the two likelihood-ratio attacks.

LiRA (Carlini et al. 2022) compares a record's signal with those of its IN and OUT shadows. RMIA
(Zarifzadeh et al. 2024) ranks the record's ratio to the shadows among those of a population.
"""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from entangle.attacks.base import Attack, Needs, Scored
from entangle.attacks.design import IN, OUT, Membership, Moments, checked_signals, require
from entangle.attacks.signals import Signals
from entangle.errors import UsageError, unknown
from entangle.stats import ranking

#: How many observations the global variance is worth in the shrunk estimate.
PRIOR_STRENGTH = 8
#: Keeps scores finite for a record whose shadows agree exactly.
MIN_VARIANCE = 1e-12
#: Offline RMIA's `a`, unless the caller gives another.
_OFFLINE_SLOPE = 0.3


class LiRA(Attack):
    """`lira` on every target of an audit.

    Attributes:
        online: Whether it compares with the IN shadows too.
        variance: As in `lira`.
        signal: A further signal to read in place of φ.
    """

    online: bool = True
    variance: str = "shrunk"
    signal: str | None = None

    @property
    def needs(self) -> Needs:
        shadows = 2 if self.variance == "record" else 1
        return Needs(shadows, self.online, signals=(self.signal,) if self.signal else ())

    def score_all(self, signals: Signals, design: Membership) -> Scored:
        values = signals.named(self.signal)
        for group, moments in design.moments(values):
            yield group, _lira_scores(values[group], moments, self.online, self.variance)


def lira(
    target: ArrayLike,
    shadows: ArrayLike,
    is_in: ArrayLike,
    *,
    online: bool = True,
    center: Literal["mean", "median"] = "mean",
    variance: Literal["shrunk", "record", "global"] = "shrunk",
) -> np.ndarray:
    """Asks of each record whether the target looks more like the models that trained on it.

    This is the likelihood-ratio attack (Carlini et al. 2022, arXiv 2112.03570). It fits one
    Gaussian to the signals of the shadows that saw the record (IN), and one to the others (OUT).

    Args:
        target: `[records]` signals from `signal`, or `[records, queries]` to average scores.
        shadows: `[shadows, records]` signals, with queries if the target has them. Leave out any
            model whose members were chosen from the target's, such as its complement.
        is_in: `[shadows, records]`, whether the shadow trained on the record.
        online: Compare the IN and OUT likelihoods. If False, take the one-sided z-score against
            the OUT shadows.
        center: The Gaussians' center.
        variance: Each record's own, the mean over records, or the first shrunk toward the second.

    Returns:
        `[records]` scores.

    Example:
        >>> shadows, is_in = [[-1.0, -1.0], [1.0, 1.0]], [[0, 0], [0, 0]]
        >>> lira([-3.0, 3.0], shadows, is_in, online=False, variance="record").tolist()
        [-3.0, 3.0]
    """
    if center not in ("mean", "median"):
        raise unknown("center", center, ("mean", "median"))
    target, shadows, sides = checked_signals(target, shadows, is_in)
    name = "Online LiRA" if online else "Offline LiRA"
    require(sides, name, online=online, at_least=2 if variance == "record" else 1)
    moments = Moments.of(shadows, sides)
    if center == "median":
        hidden = np.broadcast_to(~sides[..., None], (2, *shadows.shape))
        by_side = np.ma.masked_array(np.stack([shadows, shadows]), hidden)
        moments = moments._replace(mean=np.ma.median(by_side, axis=1).filled(0))
    return _lira_scores(target, moments, online, variance)


def _lira_scores(target: np.ndarray, moments: Moments, online: bool, variance: str) -> np.ndarray:
    """LiRA on `[..., records, queries]` signals, from the shadows' moments."""
    center = moments.centers()
    spread = variances(moments, variance)
    outside = (target - center[OUT]) / np.sqrt(spread[OUT])
    if not online:
        return outside.mean(-1)
    inside = (target - center[IN]) ** 2 / spread[IN]
    return (outside**2 - inside + np.log(spread[OUT] / spread[IN])).mean(-1) / 2


def variances(moments: Moments, kind: str = "shrunk") -> np.ndarray:
    """`[2, records or 1, queries]`: the variance of a record's signal across models."""
    freedom = np.maximum(moments.number - 1, 0)
    total = freedom.mean(1, keepdims=True)
    pooled = moments.squares.mean(1, keepdims=True) / np.where(total > 0, total, 1)
    # With one shadow on a side, borrow the other side's. With one on both, any constant gives
    # the same ranking.
    pooled = np.where(total > 0, pooled, np.where(total[::-1] > 0, pooled[::-1], 1))
    if kind == "global":
        estimate = pooled
    elif kind == "record":
        estimate = np.where(freedom > 0, moments.squares / (freedom + 1), pooled)
    elif kind == "shrunk":
        estimate = (PRIOR_STRENGTH * pooled + moments.squares) / (PRIOR_STRENGTH + freedom)
    else:
        raise unknown("variance", kind, ("shrunk", "record", "global"))
    return np.maximum(estimate, MIN_VARIANCE)


class RMIA(Attack):
    """`rmia` on every target of an audit.

    Attributes:
        online: Whether it reads the IN shadows too.
    """

    online: bool = True

    @property
    def needs(self) -> Needs:
        return Needs(online=self.online, population=True)

    def score_all(self, signals: Signals, design: Membership) -> Scored:
        population = np.asarray(signals.population, np.float64)
        confidence = special.expit(population)
        for group, moments in design.moments(special.expit(signals.records, dtype=np.float64)):
            shadows_mean = confidence[design.shadows(group)].mean(0)
            expected, expected_population = _expected(moments, shadows_mean, self.online)
            ratios = _log_ratios(signals.records[group].astype(np.float64), expected)
            population_ratios = _log_ratios(population[group], expected_population)
            yield group, np.stack(list(map(_rmia_scores, ratios, population_ratios)))


def rmia(
    target: ArrayLike,
    shadows: ArrayLike,
    is_in: ArrayLike,
    target_population: ArrayLike,
    shadow_population: ArrayLike,
    *,
    online: bool = True,
    a: float = _OFFLINE_SLOPE,
    gamma: float = 1.0,
    break_ties: bool = True,
) -> np.ndarray:
    """Asks whether the target favors a record more than it favors records that nobody trained on.

    This is the robust membership inference attack (Zarifzadeh et al. 2024, arXiv 2312.03262). A
    record's score is the share of the population that it beats, relative to the shadows.

    Args:
        target: `[records]` signals from `signal`, or `[records, queries]` to average scores.
        shadows: `[shadows, records]` signals; see `lira`.
        is_in: `[shadows, records]`, whether the shadow trained on the record.
        target_population: `[population]`, the target's signals on records that no model saw.
        shadow_population: `[shadows, population]`, the shadows' signals on those records.
        online: Use both IN and OUT shadows. If False, infer the IN mean from the OUT mean.
        a: Offline, the slope of that inference.
        gamma: The factor by which a record must beat a population record.
        break_ties: Order equal shares by the record's own ratio, adding less than one population
            record's worth. Without it, all records above the population's maximum tie.

    Returns:
        `[records]` scores.

    Example:
        >>> records, population = ([2.0, -2.0], [[0.0, 0.0]], [[0, 0]]), ([-1.0, 1.0], [[0.0, 0.0]])
        >>> rmia(*records, *population, online=False, break_ties=False).tolist()
        [1.0, 0.0]
    """
    if not (0 <= a <= 1 and gamma > 0):
        raise UsageError(f"a must be from 0 to 1 and gamma positive, not {a} and {gamma}.")
    target, shadows, sides = checked_signals(target, shadows, is_in)
    population, shadow_population, _ = checked_signals(target_population, shadow_population, None)
    if shadow_population.shape[::2] != shadows.shape[::2]:
        raise UsageError("Pass the same shadows and queries for the records and the population.")
    require(sides, "Online RMIA" if online else "Offline RMIA", online=online)
    moments = Moments.of(special.expit(shadows), sides)
    shadows_mean = special.expit(shadow_population).mean(0)
    expected, expected_population = _expected(moments, shadows_mean, online, a)
    ratios = _log_ratios(target, expected)
    return _rmia_scores(ratios, _log_ratios(population, expected_population), gamma, break_ties)


def _expected(
    moments: Moments, population_mean: np.ndarray, online: bool, a: float = _OFFLINE_SLOPE
) -> list[np.ndarray]:
    """The probability that the shadows lead one to expect, for the records and the population."""
    centers = moments.centers()
    if online:
        return [centers.mean(0), population_mean]
    return [((1 + a) * mean + 1 - a) / 2 for mean in (centers[OUT], population_mean)]


def _log_ratios(signals: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The log of the target's probability over the expected one."""
    return special.log_expit(signals) - np.log(np.maximum(expected, np.finfo(float).tiny))


def _rmia_scores(
    records: np.ndarray, population: np.ndarray, gamma: float = 1.0, break_ties: bool = True
) -> np.ndarray:
    """RMIA from one target's `[records, queries]` and `[population, queries]` log ratios."""
    beaten = list(map(ranking.count_below, records.T - np.log(gamma), population.T))
    wins = np.mean(beaten, axis=0)
    if break_ties:
        wins += special.expit(records.mean(-1)) / (2 * records.shape[-1])
    return wins / len(population)
