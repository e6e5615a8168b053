"""An empirical lower bound on ε, the privacy loss of differential privacy.

Training with a small ε limits how often any attacker can guess membership correctly. Many correct
guesses therefore rule out small values of ε. This is the one-run audit of Steinke, Nasr and
Jagielski (2023), with two adaptations:

- Their audit includes each record by an independent coin flip, but a model here trains on exactly
  half of the pool. So we match each member with a random non-member, and the attacker guesses
  which of the two is the member. Given the matches, that is a fair coin. Flipping it removes one
  record and adds another, which an (ε, δ) guarantee covers at (2ε, (1 + e^ε) δ).
- A coin must reach the attacker through one model only. So half of the pairs of models serve only
  as shadow models, and from each other pair only one model is attacked.
"""

import math

import numpy as np
from scipy import special

from entangle.attacks import lira
from entangle.results import EpsilonBound

SIGNIFICANCE = 0.05
#: The attacker guesses on each of these shares of the matches, taking the surest first. The best
#: result counts, so the significance is divided among them (Bonferroni's correction).
SHARES = (1.0, 0.25, 0.05)
#: The bound is sought from 0 to `_LARGEST`, and rounded down to a multiple of `_STEP`.
_LARGEST = 16
_STEP = 2**-10
_TOLERANCE = 1e-10


def lower_bound(
    seed: int, signals: np.ndarray, membership: np.ndarray, delta: float
) -> EpsilonBound:
    """Finds the highest ε that the LiRA attack's correct guesses rule out, at 95% confidence.

    Args:
        seed: Draws the matches between members and non-members.
        signals: `[models, records, queries]`, from models in complementary pairs.
        membership: `[models, records]`, whether each model trained on each record.
        delta: The δ of the (ε, δ) guarantee to test.

    Returns:
        The bound, and as its `ceiling`, the bound if every guess had been correct. That is the most
        that an audit of this size can show.
    """
    rng = np.random.RandomState(seed)
    shadows = len(membership) // 4 * 2
    margins = []
    for target in range(shadows, len(membership), 2):
        scores = lira(signals[target], signals[:shadows], membership[:shadows])
        is_member = membership[target] == 1
        inside = scores[is_member]
        outside = scores[~is_member]
        rng.shuffle(inside)
        rng.shuffle(outside)
        matches = min(len(inside), len(outside))
        margins.append(inside[:matches] - outside[:matches])
    ranked = rng.permutation(np.concatenate(margins))
    ranked = ranked[np.argsort(-abs(ranked), stable=True)]

    def bound(right: np.ndarray) -> float:
        guesses = (math.ceil(share * len(right)) for share in SHARES)
        return max(_highest_refuted(len(right), n, int(right[:n].sum()), delta) for n in guesses)

    return EpsilonBound(bound(ranked > 0), ceiling=bound(np.ones(len(ranked), bool)))


def p_value(coins: int, guesses: int, right: int, epsilon: float, delta: float) -> float:
    """An upper bound on the chance of at least `right` correct guesses out of `guesses`.

    It assumes that there are `coins` fair coins, each protected by (ε, δ)-differential privacy.
    """
    tails = special.bdtrc(np.arange(right - 1, -2, -1), guesses, special.expit(epsilon))
    slack = np.max((tails[1:] - tails[0]) / np.arange(1, right + 1), initial=0)
    return min(float(tails[0] + 2 * coins * delta * slack), 1.0)


def _highest_refuted(coins: int, guesses: int, right: int, delta: float) -> float:
    """The highest ε under which so many correct guesses would be too unlikely, or else 0."""
    from scipy.optimize import brentq  # Slow to import, and only DP-SGD's arms need it.

    def excess(epsilon: float) -> float:
        chance = p_value(coins, guesses, right, 2 * epsilon, (1 + math.exp(epsilon)) * delta)
        return chance - SIGNIFICANCE / len(SHARES)

    if excess(0) >= 0:
        return 0.0
    # The solver can land on either side of the root, and only the lower side is refuted.
    below = brentq(excess, 0, _LARGEST, xtol=_TOLERANCE) - 2 * _TOLERANCE
    return max(math.floor(below / _STEP), 0) * _STEP
