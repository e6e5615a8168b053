"""Membership inference attacks: arrays in, float64 scores out. Higher means "member"."""

from entangle.attacks.likelihood_ratio import lira
from entangle.attacks.robust_mia import rmia
from entangle.attacks.signals import signal

__all__ = ["lira", "rmia", "signal"]
