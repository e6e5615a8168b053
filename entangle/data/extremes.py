"""Finds numbers so far from the others that scaling would leave nothing of those."""

import numpy as np

#: Extreme numbers are this many times as far from the median as any of the others.
_GAP = 100
#: They also widen the standard deviation by this factor.
_WIDENING = 10
#: In fewer numbers than this, a wide gap can be chance.
_FEWEST_OTHERS = 20
REMEDY = (
    "which is so far from the other numbers that a model could no longer tell those apart. Correct "
    "it, or if it stands for a missing value, remove it. If it is right, give the logarithms."
)


def flag_extremes(values: np.ndarray) -> np.ndarray:
    """Flags up to a tenth of some numbers, if they dwarf the others. NaN is a missing one."""
    known = values[np.isfinite(values)].astype(float)
    if len(known) > _FEWEST_OTHERS:
        median = np.median(known)
        distances = np.sort(abs(known[known != median] - median))
        outer = distances[max(_FEWEST_OTHERS, len(distances) - len(known) // 10) - 1 :]
        for last in outer[:-1][outer[1:] >= _GAP * outer[:-1]]:
            if known.std() >= _WIDENING * known[abs(known - median) <= last].std():
                return abs(values - median) > last
    return np.zeros(len(values), bool)
