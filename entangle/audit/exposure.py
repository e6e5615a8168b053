"""How easily each record's membership can be told, and whether a defense made that easier."""

import dataclasses

import numpy as np
from scipy import special

from entangle.attacks.design import IN, OUT, Membership, Moments
from entangle.attacks.likelihood_ratio import variances

#: The share of the records whose exposure is said to have risen that may be marked by chance.
FALSE_DISCOVERY_RATE = 0.05


@dataclasses.dataclass(frozen=True)
class Exposure:
    """How much a model's confidence on each record rises when it trains on that record.

    It is the record's mean signal in the models that trained on it (IN) minus that in the others
    (OUT), in units of the signal's standard deviation across models.

    Attributes:
        value: `[records]`. NaN for a record that all models trained on, or none.
        by_pair: `[pairs, records]`, the same from each pair of models alone. None unless the models
            come in complementary pairs.
    """

    value: np.ndarray
    by_pair: np.ndarray | None

    @classmethod
    def measure(cls, signals: np.ndarray, design: Membership) -> "Exposure":
        """Measures each record's exposure from `[models, records, queries]` signals."""
        is_in = design.is_member
        averaged = signals.mean(-1, keepdims=True)
        moments = Moments.of(averaged, np.stack([~is_in, is_in]))
        deviation = np.sqrt(variances(moments).mean(0))[:, 0]
        gap = (moments.mean[IN] - moments.mean[OUT])[:, 0] / deviation
        value = np.where((moments.number[..., 0] > 0).all(0), gap, np.nan)
        if not design.paired:
            return cls(value, None)
        signed = np.where(is_in, averaged[..., 0], -averaged[..., 0])
        return cls(value, np.stack([signed[pair].sum(0) for pair in design.groups]) / deviation)

    def rose_from(self, before: "Exposure") -> np.ndarray:
        """Marks the records whose exposure rose from `before` by more than chance explains.

        Each record gets a one-sided t-test over the pairs of models. Among thousands of records
        many would pass by luck, so the Benjamini-Hochberg procedure limits the false discovery
        rate. With fewer than two pairs there is no test, and no record is marked.
        """
        from scipy.stats import false_discovery_control  # Slow to import.

        if self.by_pair is None or before.by_pair is None or len(self.by_pair) < 2:
            return np.zeros(len(self.value), bool)
        change = self.by_pair - before.by_pair
        error = np.maximum(change.std(0, ddof=1) / np.sqrt(len(change)), 1e-12)
        p = special.stdtr(len(change) - 1, -change.mean(0) / error)
        return false_discovery_control(p) <= FALSE_DISCOVERY_RATE
