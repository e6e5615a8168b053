"""LiRA, the likelihood-ratio attack of Carlini et al. (2022)."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from entangle.attacks.base import Attack, Needs, Scored
from entangle.attacks.design import IN, OUT, Membership, Moments, prepare, require
from entangle.attacks.signals import Signals
from entangle.errors import unknown

#: How many observations the global variance is worth in the shrunk estimate.
PRIOR_STRENGTH = 8
#: Keeps scores finite for a record whose shadows agree exactly.
MIN_VARIANCE = 1e-12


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
            yield group, score(values[group], moments, online=self.online, variance=self.variance)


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
    ours, theirs, sides = prepare(target, shadows, is_in)
    name = "Online LiRA" if online else "Offline LiRA"
    require(sides, name, online=online, each=2 if variance == "record" else 1)
    moments = Moments.of(theirs, sides)
    if center == "median":
        hidden = np.broadcast_to(~sides[..., None], (2, *theirs.shape))
        each_side = np.ma.masked_array(np.stack([theirs, theirs]), hidden)
        moments = moments._replace(mean=np.ma.median(each_side, axis=1).filled(0))
    return score(ours, moments, online=online, variance=variance)


def score(
    target: np.ndarray, moments: Moments, *, online: bool = True, variance: str = "shrunk"
) -> np.ndarray:
    """LiRA on `[..., records, queries]` signals, from the shadows' moments."""
    center, spread = moments.centers(), variances(moments, variance)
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
