"""Bootstrap intervals that resample both models and records.

Every statistic here is of a `[models, records]` table. Estimates from one `Resamples` share their
draws, so the difference of two of them has a paired interval.
"""

import dataclasses
import statistics
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

CONFIDENCE = 0.95
#: The chance of lying beyond either one end of an interval.
_TAIL = (1 - CONFIDENCE) / 2
#: A rate that rests on fewer false positives than this is unresolved.
MIN_FALSE_POSITIVES = 10
#: How many records are taken at once, for all resamples.
_BLOCK = 512
#: A table with at most this share of its entries marked is summed without a matrix product.
_SPARSE = 1 / 16
UNLIMITED = -np.inf, np.inf
_NORMAL = statistics.NormalDist()


@dataclasses.dataclass(frozen=True)
class Interval:
    """A measured value with the ends of its 95% confidence interval."""

    value: float
    low: float
    high: float


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A measured value, and the value in each resample.

    Attributes:
        error: The standard error, where it is known better than from the spread of the draws.
        trials: For an AUC, the number of coin tosses whose share of heads is as noisy as it is
            where nothing leaks.
        limits: The least and the most that it can be, if the draws can lie beyond those.
    """

    value: float
    draws: np.ndarray
    error: float | None = dataclasses.field(default=None, kw_only=True)
    trials: float | None = dataclasses.field(default=None, kw_only=True)
    limits: tuple[float, float] = dataclasses.field(default=UNLIMITED, kw_only=True)

    def __sub__(self, other: "Estimate | float") -> "Estimate":
        if not isinstance(other, Estimate):
            return Estimate(self.value - other, self.draws - other)
        return Estimate(self.value - other.value, self.draws - other.draws)

    def __truediv__(self, other: "Estimate") -> "Estimate":
        with np.errstate(divide="ignore", invalid="ignore"):
            return Estimate(float(np.divide(self.value, other.value)), self.draws / other.draws)

    def interval(self) -> Interval | None:
        """Returns the value with its percentile interval, or None if it is undefined."""
        draws = self.draws[np.isfinite(self.draws)]
        if not np.isfinite(self.value) or not draws.size:
            return None
        low, high = np.quantile(draws, [_TAIL, (1 + CONFIDENCE) / 2]).clip(*self.limits)
        numbers = self.value, min(low, self.value), max(high, self.value)
        return Interval(*(round(float(number), 8) for number in numbers))


@dataclasses.dataclass(frozen=True)
class Highest(Estimate):
    """The largest of several estimates, with a lower bound that allows for the choice.

    Attributes:
        tail: The chance of error that this leaves to the lower bound of each one.
        among: The estimates that it is the largest of.
    """

    low: float
    tail: float
    among: tuple[Estimate, ...] = ()

    def interval(self) -> Interval | None:
        plain = super().interval()
        return plain and dataclasses.replace(plain, low=round(self.low, 8))


def highest(estimates: Iterable[Estimate]) -> Estimate:
    """The largest of several rates, chosen afresh in each resample.

    Some of many noisy rates are high by luck, in each resample too, so a percentile of the draws is
    no lower bound. The rates get bounds that all hold at once, and the largest of these counts.
    """
    listed = list(estimates)
    values = np.array([rate.value for rate in listed])
    draws = np.array([rate.draws for rate in listed])
    defined = draws[:, np.isfinite(draws).all(0)]
    trials = min((rate.trials for rate in listed if rate.trials), default=None)
    limits = listed[0].limits
    if len(listed) == 1 or not defined.size:
        return Estimate(float(values.max()), draws.max(0), trials=trials, limits=limits)
    # On this scale, a rate's spread is much the same near 0 and 1 as in between.
    centers, angles = (np.arcsin(np.sqrt(rates.clip(0, 1))) for rates in (values, defined))
    spreads = np.maximum(angles.std(1), 1e-12)
    deviations = (angles - angles.mean(1, keepdims=True)) / spreads[:, None]
    multiple = np.quantile(deviations.max(0), 1 - _TAIL)
    known_errors = np.array([np.inf if rate.error is None else rate.error for rate in listed])
    drawn_errors = defined.std(1).clip(1e-12)
    errors = spreads * (known_errors / drawn_errors).clip(max=1)
    bounds = np.sin(np.maximum(centers - multiple * errors, 0)) ** 2
    # No rate's bound is above the lower end of its own interval.
    bounds = np.min([bounds, np.quantile(defined, _TAIL, axis=1), values], axis=0)
    tail = float(np.clip(_NORMAL.cdf(-multiple), _TAIL / len(listed), _TAIL))
    low = max(float(bounds.max()), limits[0])
    return Highest(
        float(values.max()), draws.max(0), low, tail, tuple(listed), trials=trials, limits=limits
    )


class Allowance(NamedTuple):
    """The shares of their usual 2.5% of error that the two ends of some intervals may take.

    Attributes:
        most_trials: Up to so many `trials`, an AUC's interval also covers Wilson's, since
            resamples of a few records can show too little spread, or none.
    """

    below: float
    above: float
    most_trials: float = np.inf

    def among(self, count: int) -> "Allowance":
        """The allowance for each of `count` intervals that must all hold at once (Bonferroni)."""
        return self._replace(below=self.below / count, above=self.above / count)

    def interval(self, rate: Estimate) -> Interval | None:
        """A rate's interval, widened to stay within this allowance."""
        plain = rate.interval()
        if plain is None:
            return None
        tails = _TAIL * self.below, _TAIL * self.above
        factors = np.array([_NORMAL.inv_cdf(tail) for tail in tails]) / _NORMAL.inv_cdf(_TAIL)
        center = np.arcsin(np.sqrt(plain.value))
        ends = np.arcsin(np.sqrt([plain.low, plain.high]))
        angles = np.clip(center + factors * (ends - center), 0, np.pi / 2)
        low, high = (np.sin(angles) ** 2).tolist()
        if rate.trials and rate.trials <= self.most_trials:
            own_tail = rate.tail if isinstance(rate, Highest) else _TAIL
            low = min(low, _wilson(plain.value, rate.trials, own_tail * self.below))
            high = max(high, _wilson(plain.value, rate.trials, 1 - _TAIL * self.above))
        return Interval(plain.value, round(float(low), 8), round(float(high), 8))


def difference_of(first: Interval, second: Interval) -> Interval:
    """The difference of two shares, with Newcombe's interval. It takes them to be independent.

    >>> difference_of(Interval(0.5, 0.2, 0.8), Interval(0.0, 0.0, 0.4))
    Interval(value=0.5, low=0.0, high=0.8)
    """
    value = first.value - second.value
    low = value - np.hypot(first.value - first.low, second.high - second.value)
    high = value + np.hypot(first.high - first.value, second.value - second.low)
    return Interval(*(round(float(number), 8) for number in (value, low, high)))


def _wilson(share: float, trials: float, level: float) -> float:
    """One end of Wilson's score interval for a share: the lower one if `level` is under a half."""
    step = _NORMAL.inv_cdf(level) / trials**0.5
    root = (share * (1 - share) + step**2 / 4) ** 0.5
    return (share + step**2 / 2 + step * root) / (1 + step**2)


@dataclasses.dataclass(frozen=True)
class Resamples:
    """How often each model and each record occurs in each resample.

    Attributes:
        people: If given, a number for each record. Records that share one are drawn together.
    """

    models: np.ndarray  # [resamples, models]
    records: np.ndarray  # [resamples, records], with each record's counts adjacent in memory
    people: np.ndarray | None = None

    @classmethod
    def draw(
        cls,
        seed: int,
        units: np.ndarray,
        records: int,
        count: int,
        people: np.ndarray | None = None,
    ) -> "Resamples":
        """Draws `count` resamples. Models with the same entry in `units` are drawn together."""
        model_rng, record_rng = (np.random.RandomState([seed, stream]) for stream in (0, 1))

        def occurrences(rng: np.random.RandomState, size: int) -> np.ndarray:
            rows = (np.bincount(rng.randint(size, size=size), minlength=size) for _ in range(count))
            return np.stack([row.astype(np.uint8) for row in rows])  # None comes near 255.

        distinct_units, unit = np.unique(units, return_inverse=True)
        models = np.asfortranarray(occurrences(model_rng, len(distinct_units))[:, unit], np.uint16)
        if people is None:
            return cls(models, np.asfortranarray(occurrences(record_rng, records)))
        everyone, person = np.unique(people, return_inverse=True)
        by_person = occurrences(record_rng, len(everyone))
        return cls(models, np.asfortranarray(by_person[:, person]), person)

    @property
    def draws_models(self) -> bool:
        """Whether the models vary between resamples, as one model or one pair cannot."""
        return bool(np.ptp(self.models))

    def among(self, records: np.ndarray) -> "Resamples":
        """Returns the same resamples, of only some of the records."""
        people = None if self.people is None else self.people[records]
        return Resamples(self.models, np.asfortranarray(self.records[:, records]), people)

    def mean(self, values: np.ndarray, where: np.ndarray | None = None) -> Estimate:
        """The mean of a table's entries, or of those marked by `where`."""
        where = np.ones(values.shape, bool) if where is None else where
        counted = values & where if values.dtype == bool else np.where(where, values, np.float64(0))
        with np.errstate(invalid="ignore"):
            draws = self.total(counted) / self.total(where)
        return Estimate(float(values[where].mean(dtype=np.float64)), draws)

    def total(self, table: np.ndarray) -> np.ndarray:
        """The table's sum in each resample. A float32 table is multiplied in that precision."""
        by_model = np.zeros(self.models.T.shape)
        if table.dtype == bool and np.count_nonzero(table) <= _SPARSE * table.size:
            for sums, marked in zip(by_model, table, strict=True):
                sums += self.records.T[marked].sum(0, np.int32)
        else:
            # Counts in a block this small are exact in float32, and the block bounds the copies.
            dtype = np.float32 if table.dtype in (bool, np.float32) else np.float64
            for start in range(0, table.shape[1], _BLOCK):
                part = slice(start, start + _BLOCK)
                by_model += table[:, part].astype(dtype) @ self.records.T[part].astype(dtype)
        return np.sum(by_model * self.models.T, axis=0)

    def occurrences(self, entries: np.ndarray) -> np.ndarray:
        """`[entries, resamples]`: how often some entries of the flattened table occur."""
        models, records = np.divmod(entries, self.records.shape[1])
        return self.models.T[models] * self.records.T[records]
