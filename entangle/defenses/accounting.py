"""ε for Poisson-sampled Gaussian steps, when one unit is added or removed.

It uses the accountant of privacy loss distributions, which is nearly exact, and errs upward.
"""

import functools
import math

import numpy as np
from scipy import special

from entangle.data.statistics import Noise
from entangle.errors import UsageError
from entangle.numerics.randomness import REACH

_LEAST_NOISE = 0.05
_MOST_NOISE = 1000.0
#: The shares of a budget, in squared inverse noise, that all columns and that each total get.
_FOR_COLUMNS = 0.16
_FOR_A_TOTAL = 0.015
#: The share that a calibration gets.
_FOR_CALIBRATION = 0.15
#: The share of δ that goes to the histograms' thresholds.
_FOR_THRESHOLDS = 0.25
#: At most so many totals have a threshold: two for a regression's targets, and one for the rows.
_THRESHOLDED_TOTALS = 3


def preprocessing_noise(budget: float, delta: float, histograms: int) -> Noise:
    """Returns the noise with which preprocessing takes about a fifth of an ε of `budget`."""
    import dp_accounting  # Slow to import, and most studies never need it.

    whole = dp_accounting.get_sigma_gaussian(budget, delta)
    # One person can lift one bin of each histogram to where it could show.
    chance = _FOR_THRESHOLDS * delta / (histograms + _THRESHOLDED_TOTALS)
    return Noise(
        on_columns=whole * math.sqrt(histograms / _FOR_COLUMNS),
        histograms=histograms,
        on_totals=whole / math.sqrt(_FOR_A_TOTAL),
        deviations=float(-special.ndtri(chance)),
    )


def calibration_noise(budget: float, delta: float) -> float:
    """Returns the noise multiplier with which a calibration takes its share of an ε of `budget`."""
    import dp_accounting

    return round(dp_accounting.get_sigma_gaussian(budget, delta) / math.sqrt(_FOR_CALIBRATION), 4)


@functools.cache
def epsilon(
    noise: float,
    delta: float,
    rate: float,
    steps: int,
    preprocessing: float | None = None,
    calibration: float | None = None,
    reach: float = REACH,
) -> float:
    """The ε that a noise multiplier gives. It is infinite if nothing can be proven.

    `preprocessing` is the noise multiplier of any `Noisy` statistics that came before the steps,
    and `calibration` that of any calibration after them. `reach` is how many deviations the noise
    can be drawn out to.
    """
    import dp_accounting

    events = []
    least_noise = math.inf
    if preprocessing:
        events.append(dp_accounting.GaussianDpEvent(preprocessing))
        delta *= 1 - _FOR_THRESHOLDS
        least_noise = preprocessing
    if calibration:
        events.append(dp_accounting.GaussianDpEvent(calibration))
        least_noise = min(least_noise, calibration)
    if steps:
        if not noise:
            return math.inf
        step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
        events.append(dp_accounting.SelfComposedDpEvent(step, steps))
        # A unit's gradient can carry an output past where the noise alone ends.
        delta -= steps * rate * special.ndtr(1 / noise - reach)
        least_noise = min(least_noise, noise)
    if not events:
        return 0.0
    if delta <= 0:
        return math.inf
    # The range of one step's privacy loss is cut into so many parts that rounding costs little.
    parts = 10_000 * max(math.sqrt(steps / 3000), 1)
    accountant = dp_accounting.pld.PLDAccountant(
        value_discretization_interval=(1 / least_noise**2 + 10 / least_noise) / parts
    )
    return float(accountant.compose(dp_accounting.ComposedDpEvent(events)).get_epsilon(delta))


@functools.cache
def noise_for(
    target: float,
    delta: float,
    rate: float,
    steps: int,
    preprocessing: float | None = None,
    calibration: float | None = None,
) -> float:
    """The least noise multiplier whose ε is within the target, rounded up to three decimals."""
    from scipy import optimize

    if not steps:
        return 0.0

    def excess(noise: float) -> float:
        spent = epsilon(noise, delta, rate, steps, preprocessing, calibration)
        return math.log(np.clip(spent / target, 1e-6, 1e6))

    try:
        ends = math.log(_LEAST_NOISE), math.log(_MOST_NOISE)
        log_noise = optimize.brentq(lambda log: excess(math.exp(log)), *ends, xtol=1e-5)
    except ValueError:
        raise UsageError(
            f"No noise multiplier from 0.05 to 1,000 gives ε = {target} in {steps} steps. "
            "Choose a less extreme epsilon, or set noise instead."
        ) from None
    thousandths = math.ceil(1000 * math.exp(log_noise))
    while excess(thousandths / 1000) > 0:
        thousandths += 1
    return thousandths / 1000
