"""Boosting with random splits and noisy leaves, which has an ε (Maddock et al. 2022).

No split depends on the data, so all of the budget goes to the leaves' Newton steps.
"""

import math
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from entangle.engine.stages import Data, Model, Procedure
from entangle.learners import calibration, gradients
from entangle.models.boosted_trees import BoostedTrees, variables_of
from entangle.models.network import Network
from entangle.types import Array

#: So many rounds come first, and take a whole step with no split, to find the constant.
_FOR_THE_CONSTANT = 3
#: A leaf's curvature gets so many deviations of the noise added, which calms the small leaves.
_DAMPING = 10.0
#: A classifier's second derivatives have a norm of at most 1/√8.
_LARGEST_CURVATURE = 8**-0.5


class BoostPrivately(Procedure):
    """Fits `BoostedTrees` whose forks on one level are all alike, and calibrates them.

    Attributes:
        noise: The noise multiplier of one round.
        calibration_noise: That of the calibration.
        widths: How many inputs each of the table's columns has. All columns are as likely to split.
    """

    shrinkage: float
    noise: float
    calibration_noise: float
    widths: tuple[int, ...] = struct.field(pytree_node=False)
    class_weights: tuple[float, ...] | None = struct.field(pytree_node=False, default=None)

    def __call__(self, key: Array, network: Network, data: Data, initial: Model) -> Model:
        module = cast(BoostedTrees, network.module)
        split_key, noise_key, calibration_key = jax.random.split(key, 3)
        inputs, targets = data.members
        columns = inputs.reshape(len(inputs), -1).T
        weights = gradients.weights(data, self.class_weights, by_person=True)
        curvature = _LARGEST_CURVATURE if module.classes > 1 else 1
        bound = math.hypot(gradients.largest_residual(module.classes), curvature)
        is_constant = np.arange(module.rounds) < _FOR_THE_CONSTANT
        features, thresholds = self._splits(split_key, module)
        thresholds = jnp.where(is_constant[:, None], jnp.finfo(jnp.float32).max, thresholds)
        places = 2 ** np.arange(module.depth)[::-1]

        def boost(outputs: Array, given: tuple[Array, ...]) -> tuple[Array, Array]:
            round_key, own_features, own_thresholds, rate = given
            leaf = places @ (columns[own_features] > own_thresholds[:, None])
            rows = jnp.hstack(gradients.residuals(outputs, targets))
            count = 2**module.depth
            sums = gradients.noisy_sums(round_key, rows, weights, leaf, count, bound, self.noise)
            slopes, curvatures = jnp.split(sums, 2, axis=1)
            values = -rate * slopes / (curvatures.clip(0) + _DAMPING * self.noise * bound + 1)
            if module.classes > 1:  # Moving all classes by their own steps would overshoot.
                values *= 1 - 1 / module.classes
            return outputs + values[leaf], values.T

        rates = jnp.where(is_constant, 1, self.shrinkage)
        by_round = jax.random.split(noise_key, module.rounds), features, thresholds, rates
        outputs, leaves = jax.lax.scan(boost, jnp.zeros((len(targets), module.classes)), by_round)
        if module.classes == 2:
            leaves = leaves[:, 1:] - leaves[:, :1]
        fitted = calibration.fit(calibration_key, outputs, targets, weights, self.calibration_noise)
        levels = np.repeat(np.arange(module.depth), places[::-1])
        shape = *module.shape, len(levels)
        features = jnp.broadcast_to(features[:, None, levels], shape)
        thresholds = jnp.broadcast_to(thresholds[:, None, levels], shape)
        return {"variables": variables_of(features, thresholds, *fitted.applied(leaves, 0.0))}

    def passes(self) -> float:
        return 5.0

    def _splits(self, key: Array, module: BoostedTrees) -> tuple[Array, Array]:
        """Draws an input and a threshold for each level of each round."""
        feature_key, threshold_key = jax.random.split(key)
        widths = np.repeat(self.widths, self.widths)
        shape = module.rounds, module.depth
        features = jax.random.choice(feature_key, len(widths), shape, p=1 / widths)
        # Numbers are standardized, and a category's input is 0 or 1.
        drawn = jax.random.normal(threshold_key, shape)
        return features, jnp.where(jnp.asarray(widths)[features] > 1, 0.5, drawn)
