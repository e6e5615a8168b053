"""Membership inference attacks: arrays in, float64 scores out. Higher means "member"."""

from entangle.attacks.likelihood_ratio import lira, rmia
from entangle.attacks.signals import signal

__all__ = ["lira", "rmia", "signal"]
