"""Pools the estimates of several seeds, each of which splits the same data anew.

The pooled value is the seeds' mean. Its interval is for the mean over all possible seeds, on
records like these, and has two parts:

- Seeds share records, so the luck of which records the data holds does not average out. That part
  of one seed's variance is at most the share of the records that two seeds have in common.
- All that differs between seeds, the split included, shows in their spread. A few seeds tell that
  spread poorly, so it counts by Student's t, with one degree of freedom fewer than there are seeds.

The two half-widths add in squares, as in Banerjee's interval for means with unequal variances.
"""

import functools
from collections.abc import Sequence

import numpy as np
from scipy import special

from entangle.stats.intervals import CONFIDENCE, UNLIMITED, Estimate, Highest, Interval, highest

_LEVEL = (1 + CONFIDENCE) / 2


def pool(
    estimates: Sequence[Estimate], overlap: float, limits: tuple[float, float] = UNLIMITED
) -> Estimate:
    """Returns the mean of some seeds' estimates.

    The draws are linear in the seeds' own, so the difference of two pooled estimates is paired by
    seed as well as by model and record.

    Args:
        estimates: One for each seed, in the same order for all that are to be compared.
        overlap: The share of one seed's records that another seed uses in the same role.
        limits: The least and the most that the quantity can be.
    """
    count = len(estimates)
    if count == 1:
        return estimates[0]
    choices = [each.among if isinstance(each, Highest) else () for each in estimates]
    if choices[0] and len(set(map(len, choices))) == 1:
        # The mean of each seed's luckiest rate would keep that luck.
        return highest(pool(rates, overlap, limits) for rates in zip(*choices, strict=True))
    values = np.array([each.value for each in estimates])
    draws = np.array([each.draws for each in estimates])
    centers = np.ma.masked_invalid(draws).mean(1).filled(np.nan)
    kept = _kept(overlap, count)
    within = (draws - centers[:, None]).sum(0) * np.sqrt(kept / count)
    between = _weights(count, draws.shape[1]) @ (values - values.mean())
    errors = [each.error for each in estimates if each.error is not None]
    error = np.sqrt(kept * np.mean(np.square(errors)) + between.var()) if errors else None
    return Estimate(
        float(values.mean()),
        centers.mean() + within + between,
        error=error,
        trials=min((each.trials for each in estimates if each.trials), default=None),
        limits=limits,
    )


def pool_intervals(
    intervals: Sequence[Interval], overlap: float, limits: tuple[float, float] = UNLIMITED
) -> Interval:
    """Like `pool`, for figures whose draws are gone."""
    count = len(intervals)
    if count == 1:
        return intervals[0]
    values = np.array([each.value for each in intervals])
    ends = np.array([[each.low, each.high] for each in intervals])
    within = _kept(overlap, count) * np.mean((ends - values[:, None]) ** 2, axis=0)
    between = special.stdtrit(count - 1, _LEVEL) ** 2 * values.var(ddof=1) / count
    low, high = np.clip(values.mean() + np.sqrt(within + between) * [-1, 1], *limits)
    return Interval(*(round(float(number), 8) for number in (values.mean(), low, high)))


def _kept(overlap: float, count: int) -> float:
    """The share of one seed's variance that stays, even if the seeds agree by chance."""
    return max(overlap, 1 / count)


@functools.cache
def _weights(seeds: int, resamples: int) -> np.ndarray:
    """`[resamples, seeds]` normal weights, which give the seeds' deviations the t interval.

    Draws from Student's t itself would have no variance for two or three seeds.
    """
    normal = np.random.RandomState(0).standard_normal((resamples, seeds))
    # Made exactly uncorrelated, since these same weights serve every study.
    white = np.linalg.qr(normal - normal.mean(0))[0] * np.sqrt(resamples)
    widening = special.stdtrit(seeds - 1, _LEVEL) / special.ndtri(_LEVEL)
    return white * widening / np.sqrt(seeds * (seeds - 1))
