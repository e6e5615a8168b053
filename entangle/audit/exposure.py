"""How exposed each record is, and whether a defense made that worse."""

import dataclasses

import numpy as np
from scipy import special

from entangle.attacks.likelihood_ratio import variances
from entangle.attacks.shadows import IN, OUT, Design, Moments

FALSE_DISCOVERY_RATE = 0.05


@dataclasses.dataclass(frozen=True)
class Exposure:
    """How far training on a record moves its signal, in standard deviations across models.

    Attributes:
        value: `[records]`; NaN for a record that is never IN, or never OUT.
        by_pair: `[pairs, records]`, the same from each pair alone, if the design is paired.
    """

    value: np.ndarray
    by_pair: np.ndarray | None

    @classmethod
    def measure(cls, signals: np.ndarray, design: Design) -> "Exposure":
        """From `[models, records, queries]` signals."""
        is_in, averaged = design.membership, signals.mean(-1, keepdims=True)
        moments = Moments.of(averaged, np.stack([~is_in, is_in]))
        deviation = np.sqrt(variances(moments).mean(0))[:, 0]
        gap = (moments.mean[IN] - moments.mean[OUT])[:, 0] / deviation
        value = np.where((moments.number[..., 0] > 0).all(0), gap, np.nan)
        if not design.paired:
            return cls(value, None)
        signed = np.where(is_in, averaged[..., 0], -averaged[..., 0])
        return cls(value, np.stack([signed[pair].sum(0) for pair in design.groups]) / deviation)

    def rose_from(self, before: "Exposure") -> np.ndarray:
        """The records whose exposure rose by more than chance explains.

        Among thousands of records many rise by luck, so each gets a one-sided t-test over the
        pairs, under Benjamini-Hochberg control of the false discovery rate.
        """
        if self.by_pair is None or before.by_pair is None or len(self.by_pair) < 2:
            return np.zeros(len(self.value), bool)
        change = self.by_pair - before.by_pair
        error = np.maximum(change.std(0, ddof=1) / np.sqrt(len(change)), 1e-12)
        p = special.stdtr(len(change) - 1, -change.mean(0) / error)
        ordered = np.sort(p)
        passing = ordered[ordered <= FALSE_DISCOVERY_RATE * np.arange(1, len(p) + 1) / len(p)]
        return p <= passing.max(initial=-1)
