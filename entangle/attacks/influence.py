"""The influence attack, made for students that learn from a teacher's answers.

A student may never see a member, but the member still pushed the teacher along its own gradient.
For a model that is nearly linear, that is the member's input times its error in every class. The
student copies that push only in the directions that its own inputs cover well. So this attack
learns from the shadows how much of a push comes through in each direction, and looks for what is
left of it in the target. It reads the wrong classes' logits too, which φ mostly ignores.
"""

import numpy as np
from scipy import ndimage, special

from entangle.attacks.base import Attack, Needs, Scored
from entangle.attacks.combined import _combined_scores
from entangle.attacks.design import Membership
from entangle.attacks.signals import LOGITS, Signals

#: In `Influence`, a direction's gain is averaged with those of so many that have a like variance.
_NEIGHBORS = 15
#: The ridge penalty of the linear fit, as a share of a direction's mean sum of squares.
_LINEAR_PENALTY = 0.01
#: The gains are few, and this bounds the time that each target takes.
_MOST_GAIN_SHADOWS = 30
#: Keeps a match finite where the shadows all agree.
_TINY = 1e-8


class Influence(Attack):
    """Adds each record's match with its expected push to the evidence of `Combined`.

    It is made for students that learn from a teacher's answers. A student may never see a member,
    but the member still pushed the teacher along its own gradient. For a model that is nearly
    linear, that is the member's input times its error in every class. The student copies that push
    only in the directions that its own inputs cover well. So this attack learns from the shadows
    how much of a push comes through in each direction, and looks for what is left of it in the
    target. It reads the wrong classes' logits too, which φ mostly ignores.

    Attributes:
        signals: Further signals to take as evidence.
    """

    signals: tuple[str, ...] = ()

    @property
    def needs(self) -> Needs:
        return Needs(shadows=2, targets=5, signals=(LOGITS, *self.signals), independent=True)

    def score_all(self, signals: Signals, design: Membership) -> Scored:
        logits = signals.extras[LOGITS]
        inputs = signals.inputs
        assert inputs is not None  # Whatever offers the logits gives the inputs too.
        slopes = _linear_fits(inputs, logits)
        further = [name for name in self.signals if name in signals.extras]
        is_label = signals.labels[:, None] == np.arange(logits.shape[-1])
        for group in design.groups:
            shadows = design.shadows(group)[:_MOST_GAIN_SHADOWS]
            models = np.concatenate([group, shadows])
            errors = is_label - special.softmax(logits[shadows].mean(0), axis=-1)
            changes = slopes[models] - slopes[shadows].mean(0)
            match = matches(inputs, errors.astype(np.float32), changes, design.is_member[shadows])
            extended = signals.of_models(models, further)
            extended.extras["match"] = match[..., None]
            scored = _combined_scores(extended, design.among(models), [*further, "match"])
            yield group, next(scored)[1]  # The targets come first.


def _linear_fits(inputs: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Returns `[models, directions, classes]` slopes of each model's centered logits."""
    gram = inputs.T.astype(np.float64) @ inputs
    gram += (_LINEAR_PENALTY * np.trace(gram) / len(gram) + 1e-12) * np.eye(len(gram))
    slopes = np.linalg.inv(gram).astype(np.float32) @ (inputs.T @ logits)
    return slopes - slopes.mean(-1, keepdims=True)


def matches(
    inputs: np.ndarray, errors: np.ndarray, changes: np.ndarray, is_in: np.ndarray
) -> np.ndarray:
    """Returns `[models, records]`: how well each model's change matches each record's push.

    Args:
        inputs: `[records, directions]`, with the directions in order of variance.
        errors: `[records, classes]`, the true label less the typical prediction.
        changes: `[models, directions, classes]`, the slopes less the shadows' mean. The shadows
            come last.
        is_in: `[shadows, records]`, who trained on what.
    """
    of_shadows = changes[-len(is_in) :]
    signs = (is_in - is_in.mean(0)).astype(np.float32)
    pushes = inputs.T @ (signs[..., None] * errors)
    gains = (pushes * of_shadows).sum((0, 2)) / (np.square(pushes).sum((0, 2)) + _TINY)
    gains = ndimage.uniform_filter1d(gains, _NEIGHBORS, mode="nearest")
    weights = gains / (np.square(of_shadows).mean((0, 2)) + _TINY)
    return np.stack([(inputs @ (weights[:, None] * change) * errors).sum(-1) for change in changes])
