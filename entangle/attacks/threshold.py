"""The threshold attack of Yeom et al. (2018), which needs no shadow models."""

import numpy as np

from entangle.attacks.base import Attack, Needs, Scored
from entangle.attacks.design import Membership
from entangle.attacks.signals import Signals


class Threshold(Attack):
    """Takes a signal itself as the score: the better a record fits, the likelier it is a member.

    Attributes:
        signal: A further signal to read in place of φ.
    """

    signal: str | None = None

    @property
    def needs(self) -> Needs:
        return Needs(shadows=0, signals=(self.signal,) if self.signal else ())

    def score_all(self, signals: Signals, design: Membership) -> Scored:
        yield design.targets, signals.named(self.signal)[design.targets].mean(-1, np.float64)
