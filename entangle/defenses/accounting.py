"""ε for Poisson-sampled Gaussian steps, when one record is added or removed (Rényi accounting)."""

import functools
import math
from typing import Any

from entangle.errors import UsageError


@functools.cache
def epsilon(noise: float, delta: float, rate: float, steps: int) -> float:
    """The ε that a noise multiplier gives; infinite without noise."""
    from dp_accounting import rdp  # Slow to import, and most studies never need it.

    if not steps:
        return 0.0
    return float(rdp.RdpAccountant().compose(_event(noise, rate, steps)).get_epsilon(delta))


@functools.cache
def noise_for(target: float, delta: float, rate: float, steps: int) -> float:
    """The least noise multiplier whose ε is within the target, rounded up to three decimals."""
    import dp_accounting

    if not steps:
        return 0.0
    try:
        noise = dp_accounting.calibrate_dp_mechanism(
            dp_accounting.rdp.RdpAccountant,
            lambda noise: _event(noise, rate, steps),
            target,
            delta,
            dp_accounting.ExplicitBracketInterval(0.05, 1000),
            tol=1e-4,
        )
    except ValueError:
        raise UsageError(
            f"No noise multiplier from 0.05 to 1,000 gives ε = {target} in {steps} steps. "
            "Choose a less extreme epsilon, or set noise instead."
        ) from None
    return math.ceil(noise * 1000) / 1000


def _event(noise: float, rate: float, steps: int) -> Any:
    import dp_accounting

    step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
    return dp_accounting.SelfComposedDpEvent(step, steps)
