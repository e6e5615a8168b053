"""Calibration: one factor on a model's outputs, and a shift for each (Platt 1999).

Both go into the model's last weights, so the model that is audited and shipped has no further step.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from entangle.engine.stages import Data, Loop, Model
from entangle.learners import gradients
from entangle.models.network import Network
from entangle.procedures import Train, logits_of
from entangle.types import Array, PyTree, Scalar

_STEPS = 400
_LEARNING_RATE = 0.2
#: Weak normal priors on the factor's logarithm and on the shifts keep both finite, where the
#: classes are separable or one is absent.
_PRECISIONS = 1.0, 0.1
#: Under noise, outputs further than this from their center count only by their direction.
_REACH = 0.7
#: The parts of a record's bounded norm that the shifts and the center get, beside the factor's 1.
_FOR_SHIFTS = 0.7
_FOR_THE_CENTER = 0.2
#: Apart from the streams of the epochs, which count from 0.
STREAM = 2**31 - 2


class Calibration(NamedTuple):
    """Calibrated outputs are `factor * outputs + shift`."""

    factor: Array
    shift: Array

    def applied(self, weights: ArrayLike, bias: ArrayLike) -> tuple[Array, Array]:
        """Returns the weights and the bias of a last layer that gives calibrated outputs."""
        return self.factor * weights, self.factor * bias + self.shift


@jax.jit
def fit(
    key: Array, outputs: Array, targets: Array, weights: Array, noise: Scalar | None = None
) -> Calibration:
    """Finds the most likely calibration of `[records, outputs]` logits, or of one prediction each.

    With a `noise` multiplier, all its steps together are one Gaussian mechanism, for any set of
    records whose weights add up to at most 1.
    """
    width = outputs.shape[1]
    if width > 1:
        outputs -= outputs.mean(1, keepdims=True)
    largest = gradients.largest_residual(width)
    bound = math.hypot(largest, _FOR_SHIFTS * largest, _FOR_THE_CENTER)
    precisions = np.repeat([*_PRECISIONS, 0], [1, width, width])
    optimizer = optax.adam(optax.linear_schedule(_LEARNING_RATE, 0, _STEPS), b1=0.5, b2=0.95)

    # The factor turns the outputs about their center, so that it hardly moves the best shift.
    def calibration_at(point: Array) -> Calibration:
        shift, center = jnp.split(point[1:], 2)
        factor = jnp.exp(point[0])
        return Calibration(factor, shift + (1 - factor) * center)

    def step(state: PyTree, step_key: Array) -> tuple[PyTree, Array]:
        point, moments = state
        factor, shift = calibration_at(point)
        errors, _ = gradients.residuals(factor * outputs + shift, targets)
        offsets = factor * (outputs - point[1 + width :])
        if noise is not None:
            # Any function of the outputs leaves the solution where it is. This one is bounded.
            offsets /= jnp.maximum(jnp.linalg.norm(offsets, axis=1, keepdims=True), _REACH)
        of_factor = (errors * offsets).sum(1, keepdims=True)
        rows = jnp.hstack([of_factor, _FOR_SHIFTS * errors, -_FOR_THE_CENTER * offsets])
        if noise is None:
            total = weights @ rows
        else:
            one_bin = jnp.zeros(len(rows), int)
            of_a_step = noise * math.sqrt(_STEPS)
            (total,) = gradients.noisy_sums(step_key, rows, weights, one_bin, 1, bound, of_a_step)
        change, moments = optimizer.update(total + precisions * point, moments)
        return (point + change, moments), point

    start = jnp.zeros(1 + 2 * width)
    _, points = jax.lax.scan(step, (start, optimizer.init(start)), jax.random.split(key, _STEPS))
    return calibration_at(points[_STEPS // 2 :].mean(0))


class TrainCalibrated(Train):
    """Trains an MLP, and then calibrates it.

    Attributes:
        noise: The noise multiplier of a private model's calibration, which reads its outputs on
            the members. With None, it reads those of the `teacher`, which never saw them.
    """

    noise: float | None = None

    def loop(
        self, key: Array, network: Network, data: Data, initial: Model, teacher: PyTree = None
    ) -> Loop:
        training = super().loop(key, network, data, initial)
        inputs, targets = data.members
        weights = gradients.weights(data, self.recipe.class_weights, by_person=not teacher)

        def end(state: PyTree) -> Model:
            variables = training.end(state)["variables"]
            outputs = teacher["logits"] if teacher else logits_of(network, variables, inputs)
            fitted = fit(jax.random.fold_in(key, STREAM), outputs, targets, weights, self.noise)
            params = variables["params"]
            last = f"Dense_{len(params) - 1}"
            kernel, bias = fitted.applied(params[last]["kernel"], params[last]["bias"])
            return {"variables": {"params": params | {last: {"kernel": kernel, "bias": bias}}}}

        return training._replace(end=end)
