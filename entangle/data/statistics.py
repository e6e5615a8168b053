"""What preprocessing learns from the records: categories, centers, scales and sizes.

Those are part of a model, and they come from people. So each use has its own way to take them.
"""

import math
import secrets
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from entangle.errors import UsageError

#: For each row, a number for its person. None makes each row a person.
People = np.ndarray | None
#: A noisy scale can be far too small, so inputs are cut off at so many scales from the center.
LIMIT = 5.0
#: A published model takes numbers at least so many scales from the center.
_LEAST_REACH = 100.0
_NOISY_REACH = 1000.0
#: The resolutions at which numbers are counted, in bins for each doubling.
_COARSE = 1
_FINE = 16
#: The finer bins serve if they find this share of the people that the coarser ones do.
_ENOUGH = 0.7


class Scaling(NamedTuple):
    """A number becomes `(value - mean) / scale`, within any `limit`. A missing one is `fill`."""

    fill: float
    mean: float
    scale: float
    limit: float | None = None


def holders(codes: np.ndarray, people: People, values: int) -> np.ndarray:
    """Counts the people who hold each of so many values. `codes` has each row's value."""
    if people is not None:
        codes = np.unique(people.astype(np.int64) * values + codes) % values
    return np.bincount(codes, minlength=values)


def coarsely(size: float) -> float:
    """Rounds a positive number to a power of √2, with two digits.

    >>> coarsely(7.3), coarsely(11.27), coarsely(0.031)
    (8.0, 11.0, 0.031)
    """
    return float(f"{2 ** (round(2 * math.log2(size)) / 2):.2g}")


class Statistics:
    """Takes them as a study does: exactly, but without the categories that few people hold.

    Attributes:
        is_published: Whether they go into a model's folder.
        hides_spelling: Whether to leave out how numbers were written, which one cell can change.
        too_rare: Says why a column was dropped that had nothing left.
    """

    is_published: ClassVar[bool] = False
    hides_spelling: ClassVar[bool] = False
    too_rare: ClassVar[str] = "too few people hold its values, by data.min_people"

    def __init__(self, min_people: int = 1):
        self.min_people = min_people

    def categories(self, names: Sequence[str], codes: np.ndarray, people: People) -> list[str]:
        """Returns the names that get an input of their own. `codes` has each row's name."""
        counts = holders(codes, people, len(names))
        return [name for name, count in zip(names, counts, strict=True) if count >= self.min_people]

    def scaling(self, values: np.ndarray, people: People, standardize: bool) -> Scaling | None:
        """Scales a column with NaN for its missing cells. None leaves the column out."""
        known = values[~np.isnan(values)]
        fill = float(np.median(known))
        if not standardize or np.isin(known, (0, 1)).all():
            return Scaling(fill, 0.0, 1.0)
        if np.ptp(known) == 0:  # Rounding can leave a constant with a tiny deviation.
            return Scaling(fill, fill, 1.0)
        filled = np.nan_to_num(values, nan=fill)
        return Scaling(fill, float(filled.mean()), float(filled.std()) or 1.0)

    def reach(self, scaling: Scaling, rows: int) -> float | None:
        """How many scales from the center a published model takes a standardized number.

        None of n numbers lies over √n deviations from their mean, so no one's value is needed.
        """
        return max(_LEAST_REACH, coarsely(2 * math.sqrt(rows))) if self.is_published else None

    def target(self, values: np.ndarray, people: People) -> tuple[float, float]:
        """Returns the center and the scale of a regression's targets."""
        return float(values.mean()), float(values.std())

    def class_sizes(self, labels: np.ndarray, people: People, classes: int) -> np.ndarray:
        """Returns numbers in proportion to the sizes of the classes."""
        return np.bincount(labels, minlength=classes)


class Unpooled(Statistics):
    """Takes them as they are, for a checkpoint that was trained on them elsewhere."""

    is_published = True

    def categories(self, names: Sequence[str], codes: np.ndarray, people: People) -> list[str]:
        return list(names)


class Coarse(Statistics):
    """Rounds them, since an exact mean and everyone else's values give the last person's."""

    is_published = True

    def scaling(self, values: np.ndarray, people: People, standardize: bool) -> Scaling | None:
        is_known = ~np.isnan(values)
        exact = super().scaling(values, people, standardize)
        if exact is None or holders(is_known.astype(int), people, 2)[1] < self.min_people:
            return None
        if not np.ptp(values[is_known]):
            return exact
        spread = float(values[is_known].std())
        return Scaling(
            _rounded(exact.fill, spread), _rounded(exact.mean, spread), coarsely(exact.scale)
        )

    def target(self, values: np.ndarray, people: People) -> tuple[float, float]:
        mean, scale = super().target(values, people)
        return _rounded(mean, scale), coarsely(scale)


class Noise(NamedTuple):
    """The Gaussian noise on the counts that `Noisy` takes.

    Attributes:
        on_columns: Its deviation in each histogram of a table's column.
        histograms: How many of those there may be.
        on_totals: Its deviation in each count about the data as a whole.
        deviations: By how many deviations a count must pass `min_people` for its bin to show.
    """

    on_columns: float
    histograms: int
    on_totals: float
    deviations: float


class Noisy(Statistics):
    """Takes them with differential privacy, from histograms to which a person adds one value.

    Each count gets Gaussian noise, and a bin shows only if its count then passes a threshold that a
    bin with too few people nearly never does (the Gaussian sparse histogram mechanism).
    """

    is_published = True
    hides_spelling = True
    too_rare = "too few people hold its values to show through the noise at this epsilon"

    def __init__(self, min_people: int, noise: Noise):
        super().__init__(min_people)
        self._noise = noise
        self._histograms_left = noise.histograms
        self._totals_taken = 0
        self._rng = np.random.default_rng(secrets.randbits(128))

    @property
    def noise_multiplier(self) -> float:
        """That of one Gaussian mechanism which costs as much privacy as all that was taken."""
        noise = self._noise
        precision = self._totals_taken / noise.on_totals**2
        if noise.histograms:  # All count, since the data can decide how many were needed.
            precision += noise.histograms / noise.on_columns**2
        return 1 / math.sqrt(precision)

    def categories(self, names: Sequence[str], codes: np.ndarray, people: People) -> list[str]:
        shown, _ = self._histogram(self._one_each(codes, people), self._on_a_column())
        return [names[code] for code in shown]

    def scaling(self, values: np.ndarray, people: People, standardize: bool) -> Scaling | None:
        values = self._one_each(values, people)
        bins = self._bins(values, self._on_a_column)
        if not len(bins.counts):  # The numbers may be spread thin, or nearly all be missing.
            is_filled, _ = self._histogram(np.zeros(np.sum(~np.isnan(values))), self._on_a_column())
            return (
                Scaling(0.0, 0.0, 1.0, LIMIT if standardize else None) if len(is_filled) else None
            )
        is_flag = np.isin(bins.outer, (0, 1)).all()
        # The outer edges are round numbers, which a flag's and a count's values are too.
        fill = float(bins.outer[bins.counts.argmax()]) if is_flag else bins.center()
        if not standardize:
            return Scaling(fill, 0.0, 1.0)
        if is_flag:
            return Scaling(fill, 0.0, 1.0, LIMIT)
        return Scaling(fill, fill, coarsely(bins.spread()), LIMIT)

    def reach(self, scaling: Scaling, rows: int) -> float | None:
        # The number of rows is secret. Where no bin but 0 or 1 showed, the scale says nothing.
        return None if (scaling.mean, scaling.scale) == (0, 1) else _NOISY_REACH

    def target(self, values: np.ndarray, people: People) -> tuple[float, float]:
        bins = self._bins(self._one_each(values, people), self._on_a_total)
        if not len(bins.counts):
            raise UsageError(
                "At this ε, there are too few people to tell the size of the targets through the "
                "noise. Add records, or raise epsilon."
            )
        return bins.center(), coarsely(bins.spread() or 1.0)

    def class_sizes(self, labels: np.ndarray, people: People, classes: int) -> np.ndarray:
        counts = np.bincount(self._one_each(labels, people), minlength=classes)
        return np.maximum(self._rng.normal(counts, self._on_a_total()), self.min_people)

    def sizes(self, records: int, people: People) -> tuple[int, int]:
        """Estimates how many records there are, and how many people."""
        rows = np.ones(records, int) if people is None else np.unique_counts(people).counts
        count = max(round(self._rng.normal(len(rows), self._on_a_total())), self.min_people)
        if people is None:
            return count, count
        bins = self._bins_at(rows.astype(float), _COARSE, self._on_a_total())
        # A bin up to 4 holds the numbers 3 and 4, so its middle is half a row above its center.
        middles = np.floor(bins.inner) / 2 + bins.outer / 2 + 0.5
        rows_each = np.average(middles, weights=bins.counts) if len(middles) else 1
        return round(count * rows_each), count

    def _on_a_column(self) -> float:
        self._histograms_left -= 1
        assert self._histograms_left >= 0, "The ε would not cover another histogram."
        return self._noise.on_columns

    def _on_a_total(self) -> float:
        self._totals_taken += 1
        return self._noise.on_totals

    def _one_each(self, values: np.ndarray, people: People) -> np.ndarray:
        """Draws one row of each person."""
        if people is None:
            return values
        order = self._rng.permutation(len(people))
        return values[order[np.unique(people[order], return_index=True)[1]]]

    def _histogram(self, keys: np.ndarray, deviation: float) -> tuple[np.ndarray, np.ndarray]:
        """Returns the keys that show, in order, and their noisy counts."""
        distinct, counts = np.unique_counts(keys)
        noisy = self._rng.normal(counts, deviation)
        threshold = self.min_people + self._noise.deviations * deviation
        shown = (counts >= self.min_people) & (noisy >= threshold)
        order = np.argsort(distinct[shown])
        return distinct[shown][order], noisy[shown][order]

    def _bins(self, values: np.ndarray, deviation: Callable[[], float]) -> "_Bins":
        """Counts numbers in coarse bins, and if any shows, a second time in fine ones."""
        coarse = self._bins_at(values, _COARSE, deviation())
        if not len(coarse.counts):
            return coarse
        fine = self._bins_at(values, _FINE, deviation())
        return fine if fine.counts.sum() >= _ENOUGH * coarse.counts.sum() else coarse

    def _bins_at(self, values: np.ndarray, resolution: int, deviation: float) -> "_Bins":
        known = values[~np.isnan(values)]
        with np.errstate(divide="ignore"):
            steps = np.ceil(resolution * np.log2(abs(known)))
        # Adding zero turns -0.0, which one cell could bring, into 0.0.
        edges = np.sign(known) * 2 ** (steps / resolution) + 0.0
        outer, counts = self._histogram(edges, deviation)
        return _Bins(outer / 2 ** (1 / resolution), outer, counts)


class _Bins(NamedTuple):
    """The bins that show. Each reaches from beyond `inner` to `outer`, away from zero."""

    inner: np.ndarray
    outer: np.ndarray
    counts: np.ndarray

    def center(self) -> float:
        return _rounded(self._mean(), self.spread())

    def spread(self) -> float:
        """The standard deviation, if values lie evenly within each bin."""
        between = ((self.inner + self.outer) / 2 - self._mean()) ** 2
        within = (self.outer - self.inner) ** 2 / 12
        return math.sqrt(np.average(between + within, weights=self.counts))

    def _mean(self) -> float:
        return float(np.average((self.inner + self.outer) / 2, weights=self.counts))


def _rounded(value: float, spread: float) -> float:
    """Rounds to a step of between a quarter and a half of the spread.

    >>> _rounded(43.71, 11.2), _rounded(1.0, 0.4)
    (44.0, 1.0)
    """
    if not spread:
        return value
    step = 2.0 ** math.floor(math.log2(spread / 2))
    return round(value / step) * step
