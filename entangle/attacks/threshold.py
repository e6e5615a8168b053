"""Attacks that need no shadow models: they put a threshold on one signal.

For a text, `window_comparison` and `error_zone` make that signal from its tokens. Both take
`gains`, how much fine-tuning raised each token's log-probability, as `[..., positions]`, and
`counted`, which marks the positions that are neither padding nor prompt.
"""

import numpy as np

from entangle.attacks.base import Attack, Needs, Scored
from entangle.attacks.design import Membership
from entangle.attacks.signals import Signals

#: The sizes of `window_comparison`'s windows.
WINDOWS = (2, 3, 4, 6, 9, 13, 18, 25, 32, 40)
#: The mean gain, squashed to less than this, only orders texts with the same share of windows.
_TIE_BREAK = 1e-9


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


def window_comparison(gains: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """WBC (arXiv 2601.02751): the share of sliding windows that gained, averaged over their sizes.

    As in the authors' code, a window that is longer than the text shrinks to the whole text.

    >>> gains = np.array([3.0, -1.0, -1.0])  # One of two pairs gains, and so do all three tokens.
    >>> float(window_comparison(gains, np.ones(3, bool)).round(6))
    0.95
    """
    counted = np.broadcast_to(counted, gains.shape)
    # The counted positions come first, so that a window passes over a chat's prompts.
    order = np.argsort(~counted, axis=-1, stable=True)
    packed = np.take_along_axis(np.where(counted, gains, 0).astype(float), order, -1)
    sums = np.cumulative_sum(packed, axis=-1, include_initial=True)
    lengths = counted.sum(-1)
    total = sums[..., -1]
    shares = np.zeros(gains.shape[:-1])
    for size in WINDOWS:
        windows = lengths - size + 1
        gained = sums[..., size:] > sums[..., :-size]
        fits = np.arange(gained.shape[-1]) < windows[..., None]
        shares += np.where(windows > 0, (gained & fits).sum(-1) / np.maximum(windows, 1), total > 0)
    return shares / len(WINDOWS) + _TIE_BREAK * np.arctan(total / np.maximum(lengths, 1))


def error_zone(gains: np.ndarray, counted: np.ndarray, is_right: np.ndarray) -> np.ndarray:
    """EZ-MIA (arXiv 2601.12104): gains against losses, where the model's first choice is wrong.

    With P the sum of the gains there and N that of the losses, it returns P / (P + N). That ranks
    texts as the paper's P / N does. As in the authors' code, it is 0, the lowest, for a text with
    fewer than two errors or with no loss.

    >>> gains, is_right = np.array([3.0, -1.0, 9.0]), np.array([False, False, True])
    >>> float(error_zone(gains, np.ones(3, bool), is_right))
    0.75
    """
    is_error = counted & ~is_right
    wrong = np.where(is_error, gains, 0).astype(float)
    up = np.maximum(wrong, 0).sum(-1)
    down = np.maximum(-wrong, 0).sum(-1)
    is_defined = (down > 0) & (is_error.sum(-1) >= 2)
    return np.divide(up, up + down, out=np.zeros_like(up), where=is_defined)
