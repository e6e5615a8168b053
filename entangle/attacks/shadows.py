"""What a set of shadow models says about each record."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from entangle.errors import UsageError
from entangle.metrics import as_membership

OUT, IN = 0, 1
#: A seed that no user is likely to have drawn their members with.
_DROPPING = (0x5EED, 0xD209)


class Moments(NamedTuple):
    """A summary of some shadows' values, each `[2, records, queries]`: OUT first, then IN."""

    number: np.ndarray  # `[2, 1, 1]` if it is the same for all records.
    mean: np.ndarray
    squares: np.ndarray  # The sum of squared deviations from the mean.

    @classmethod
    def of(cls, values: np.ndarray, sides: np.ndarray) -> "Moments":
        """Summarizes `[shadows, records, queries]` values, given `[2, shadows, records]` flags."""
        used = sides[..., None]
        number = used.sum(1, dtype=np.float64)
        mean = (used * values).sum(1, dtype=np.float64) / np.maximum(number, 1)
        return cls(number, mean, (used * (values - mean[:, None]) ** 2).sum(1))

    @classmethod
    def of_pair(cls, values: np.ndarray, is_in: np.ndarray) -> "Moments":
        """`of` for two complementary models, given the first one's members."""
        rows = np.stack([is_in, ~is_in]) * len(is_in) + np.arange(len(is_in))
        mean = np.concatenate(values).take(rows, axis=0).astype(np.float64)
        return cls(np.ones((2, 1, 1)), mean, np.broadcast_to(0.0, mean.shape))

    def merge(self, other: "Moments") -> "Moments":
        """The summary of both sets together (Chan's update, which cannot cancel)."""
        number, gap = self.number + other.number, other.mean - self.mean
        share = other.number / np.maximum(number, 1)
        squares = gap * gap * (share * self.number) + self.squares + other.squares
        return Moments(number, gap * share + self.mean, squares)

    def centers(self) -> np.ndarray:
        """The means; a record that lacks one side gets the other's, plus the typical gap."""
        seen = self.number > 0
        if seen.all():
            return self.mean
        both = (seen[IN] & seen[OUT])[:, 0]
        if not both.any():
            return np.where(seen, self.mean, self.mean[::-1])
        gap = np.mean(self.mean[IN, both] - self.mean[OUT, both], axis=0)
        return np.where(seen, self.mean, np.stack([self.mean[IN] - gap, self.mean[OUT] + gap]))


def sides_of(is_in: np.ndarray) -> np.ndarray:
    """`[2, shadows, records]`: which shadows count as OUT, and as IN, for each record.

    Where a design fixes each record's total IN count, one IN shadow fewer means that the target
    is a member. Counts that barely vary are the mark of that, and are cut to the same number.
    """
    sides = np.stack([~is_in, is_in])
    counts = sides.sum(1)
    if 0 < np.ptp(counts[IN]) <= (2 if len(is_in) > 4 else 1):
        # Always dropping the last shadow would show too, wherever models differ in confidence.
        rng, kept = np.random.RandomState(_DROPPING), counts.min(1, keepdims=True)
        while (counts > kept).any():
            dropped = np.where(counts > kept, rng.random_sample(counts.shape) * counts // 1 + 1, 0)
            sides &= np.cumsum(sides, axis=1, dtype=np.int32) != dropped[:, None]
            counts = sides.sum(1)
    return sides


def require(sides: np.ndarray, attack: str, *, online: bool, each: int = 1) -> None:
    """Raises unless most records have `each` shadows on the sides that the attack reads."""
    outs, ins = (int(count) for count in np.median(sides.sum(1), axis=-1))
    if outs < each or (online and ins < each):
        needed = f"{each} IN and {each} OUT" if online else f"{each} OUT"
        raise UsageError(
            f"{attack} needs at least {needed} shadow models a record, but has {ins} IN and "
            f"{outs} OUT once the target and its partner are set aside. Train more models."
        )


def prepare(
    target: ArrayLike, shadows: ArrayLike, is_in: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Checks a user's signals, and returns them with a query axis and the shadows' sides."""
    ours, theirs = np.asarray(target, np.float64), np.asarray(shadows, np.float64)
    flags = np.zeros(theirs.shape[:2], bool) if is_in is None else as_membership(is_in, "is_in")
    if ours.ndim not in (1, 2) or theirs.shape[1:] != ours.shape or flags.shape != theirs.shape[:2]:
        raise UsageError(
            f"The shapes {ours.shape}, {theirs.shape} and {flags.shape} do not fit. Pass the "
            "target's signals as [records], and the shadows' and is_in as [shadows, records]."
        )
    if not ours.size or not (np.isfinite(ours).all() and np.isfinite(theirs).all()):
        raise UsageError("The signals are empty or not finite. Check whether training diverged.")
    if ours.ndim == 1:
        ours, theirs = ours[:, None], theirs[..., None]
    return ours, theirs, sides_of(flags)
