"""An empirical lower bound on ε, by the one-run audit of Steinke, Nasr and Jagielski (2023).

That audit needs records included by independent fair coins, but a model here trains on exactly half
of the pool. So we match members with non-members at random: given the matches, which of each two is
the member is such a coin. Flipping it removes one record and adds another, which an (ε, δ)
guarantee covers at (2ε, (1 + e^ε) δ). Half of the pairs of models serve only as shadows, and each
other pair gives one target, so that no coin reaches the attacker except through its own model.
"""

import math

import numpy as np
from scipy import special

from entangle.attacks import lira

SIGNIFICANCE = 0.05
#: The attacker guesses on these shares of the matches, surest first, under Bonferroni.
SHARES = (1.0, 0.25, 0.05)


def lower_bound(
    seed: int, signals: np.ndarray, membership: np.ndarray, delta: float
) -> dict[str, float]:
    """The bound at 95% confidence, and the highest that an audit of this size could give.

    `signals` is `[models, records, queries]`, from models in complementary pairs.
    """
    rng, shadows = np.random.RandomState(seed), len(membership) // 4 * 2
    margins = []
    for target in range(shadows, len(membership), 2):
        scores = lira(signals[target], signals[:shadows], membership[:shadows])
        inside, outside = (rng.permutation(scores[membership[target] == side]) for side in (1, 0))
        matches = min(len(inside), len(outside))
        margins.append(inside[:matches] - outside[:matches])
    ranked = rng.permutation(np.concatenate(margins))
    ranked = ranked[np.argsort(-abs(ranked), stable=True)]

    def bound(right: np.ndarray) -> float:
        guesses = (math.ceil(share * len(right)) for share in SHARES)
        return max(_highest_refuted(len(right), n, int(right[:n].sum()), delta) for n in guesses)

    return {"value": bound(ranked > 0), "ceiling": bound(np.ones(len(ranked), bool))}


def p_value(coins: int, guesses: int, right: int, epsilon: float, delta: float) -> float:
    """Bounds the chance of so many right guesses, if each coin is (ε, δ)-private."""
    tails = special.bdtrc(np.arange(right - 1, -2, -1), guesses, special.expit(epsilon))
    slack = np.max((tails[1:] - tails[0]) / np.arange(1, right + 1), initial=0)
    return min(float(tails[0] + 2 * coins * delta * slack), 1.0)


def _highest_refuted(coins: int, guesses: int, right: int, delta: float) -> float:
    low, high = 0.0, 16.0
    while high - low > 1e-3:
        middle = (low + high) / 2
        chance = p_value(coins, guesses, right, 2 * middle, (1 + math.exp(middle)) * delta)
        low, high = (middle, high) if chance < SIGNIFICANCE / len(SHARES) else (low, middle)
    return low
