"""RMIA, the attack of Zarifzadeh et al. (2024), which ranks a record against a population."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from entangle.attacks.base import Attack, Needs, Scored
from entangle.attacks.design import OUT, Membership, Moments, prepare, require
from entangle.attacks.signals import Signals
from entangle.errors import UsageError
from entangle.stats import ranking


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
        others = np.asarray(signals.population, np.float64)
        confidence = special.expit(others)
        for group, moments in design.moments(special.expit(signals.records, dtype=np.float64)):
            expected = confidence[design.shadows(group)].mean(0)
            ours = signals.records[group].astype(np.float64)
            ratios = log_ratios(ours, moments, others[group], expected, online=self.online)
            yield group, np.stack([score(*target) for target in zip(*ratios, strict=True)])


def rmia(
    target: ArrayLike,
    shadows: ArrayLike,
    is_in: ArrayLike,
    target_population: ArrayLike,
    shadow_population: ArrayLike,
    *,
    online: bool = True,
    a: float = 0.3,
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
    ours, theirs, sides = prepare(target, shadows, is_in)
    our_others, their_others, _ = prepare(target_population, shadow_population, None)
    if their_others.shape[::2] != theirs.shape[::2]:
        raise UsageError("Pass the same shadows and queries for the records and the population.")
    require(sides, "Online RMIA" if online else "Offline RMIA", online=online)
    moments = Moments.of(special.expit(theirs), sides)
    expected = special.expit(their_others).mean(0)
    ratios = log_ratios(ours, moments, our_others, expected, online=online, a=a)
    return score(*ratios, gamma=gamma, break_ties=break_ties)


def log_ratios(
    records: np.ndarray,
    moments: Moments,
    population: np.ndarray,
    population_mean: np.ndarray,
    *,
    online: bool = True,
    a: float = 0.3,
) -> tuple[np.ndarray, np.ndarray]:
    """The log of the target's probability over the shadows', for records and population."""
    centers = moments.centers()
    if online:
        expected = centers.mean(0), population_mean
    else:
        expected = tuple(((1 + a) * mean + 1 - a) / 2 for mean in (centers[OUT], population_mean))
    ours, others = (
        special.log_expit(signals) - np.log(np.maximum(mean, np.finfo(float).tiny))
        for signals, mean in zip((records, population), expected, strict=True)
    )
    return ours, others


def score(
    records: np.ndarray, population: np.ndarray, *, gamma: float = 1.0, break_ties: bool = True
) -> np.ndarray:
    """RMIA from one target's `[records, queries]` and `[population, queries]` log ratios."""
    beaten = [
        ranking.count_below(ours - np.log(gamma), others)
        for ours, others in zip(records.T, population.T, strict=True)
    ]
    wins = np.mean(beaten, axis=0)
    if break_ties:
        wins += special.expit(records.mean(-1)) / (2 * records.shape[-1])
    return wins / len(population)
