"""Reads off a model's weights how much of each record's gradient is in them. It needs no θ₀.

Trained weights are close to a weighted sum of their members' gradients, as the KKT conditions say
of an optimum (Haim et al. 2022). A regression of the weights on the gradients of all candidates
estimates each one's share, and what is left of θ₀ is only noise to it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from entangle.attacks.signals import KKT, log_odds
from entangle.audit import dense_layers
from entangle.audit.dense_layers import DenseLayer, Path
from entangle.audit.queries import BATCH_SIZE
from entangle.engine.procedure import Data, Model, Procedure
from entangle.models.network import Network
from entangle.numerics import trees
from entangle.numerics.convolutions import fast_in_loops
from entangle.types import Array, Examples, Variables

#: The regression holds each record's inputs and errors, in all at most so many numbers.
MOST_HELD = 2**27
#: A layer with more features is left out, since whitening takes a square matrix of them.
MOST_FEATURES = 4096
#: Softens the other classes' shares in a record's gradient, as they were earlier in training.
TEMPERATURE = 2.0
#: The ridges of the whitening and of the regression, as shares of the mean eigenvalue.
DAMPING, RIDGE = 3.0, 0.03
#: The regression stops early, which regularizes it.
STEPS = 10
_TINY = 1e-30


class Factors(NamedTuple):
    """One layer's weights, and each record's gradient there as an outer product."""

    inputs: Array
    errors: Array
    weights: Array


class QueryKKT(Procedure):
    """Reads the signals in `KKT` for the pool, whose records are the candidates."""

    paths: tuple[Path, ...] = struct.field(pytree_node=False)

    @classmethod
    def on(cls, layers: Sequence[DenseLayer], records: int) -> "QueryKKT | None":
        """Takes as many of the last layers as fit in memory, if there are any."""
        usable = [each for each in layers if each.on_vectors and each.features <= MOST_FEATURES]
        while records * sum(each.features + each.units for each in usable) > MOST_HELD:
            usable.pop(0)
        return cls(tuple(each.path for each in usable)) if usable else None

    def __call__(self, key: Array, network: Network, data: Data, model: Model) -> dict[str, Array]:
        found = self.read(network, model["variables"], data.pool)
        return {name: values[:, None] for name, values in found.items()}

    def read(self, network: Network, variables: Variables, records: Examples) -> dict[str, Array]:
        """Returns each record's coefficients, less their means over the records.

        They are from all layers after twice `STEPS` and after `STEPS`, and from the first alone.
        """
        layers = [_whitened(each) for each in self.factors(network, variables, records)]
        whole, first = coefficients(layers, 2 * STEPS), coefficients(layers[:1], STEPS)
        found = whole[-1], whole[STEPS - 1], first[-1]
        return {name: values - values.mean() for name, values in zip(KKT, found, strict=True)}

    def factors(self, network: Network, variables: Variables, records: Examples) -> list[Factors]:
        """Returns the gradients of a classifier's log-odds, or of a regression's prediction."""
        kernels = {path: dense_layers.kernel(variables, path) for path in self.paths}

        def objective(added: dict[Path, Array], inputs: Array, targets: Array) -> tuple:
            logits, given = dense_layers.run(network, variables, inputs, added)
            # Unlike the loss's gradient, this one does not vanish on a record that is learned.
            is_regression = logits.shape[-1] == 1
            each = logits if is_regression else log_odds(jnp, logits / TEMPERATURE, targets)
            return each.sum(), {path: given[path].astype(jnp.float32) for path in self.paths}

        def read_batch(batch: Examples) -> tuple[dict[Path, Array], dict[Path, Array]]:
            added = {path: jnp.zeros((len(batch[1]), w.shape[1])) for path, w in kernels.items()}
            return jax.grad(fast_in_loops(objective), has_aux=True)(added, *batch)

        errors, inputs = trees.in_batches(read_batch, records, BATCH_SIZE)
        layers = []
        for path, weights in kernels.items():
            given, bias = inputs[path], dense_layers.bias(variables, path)
            if bias is not None:
                given = jnp.pad(given, ((0, 0), (0, 1)), constant_values=1)
                weights = jnp.vstack([weights, bias])
            layers.append(Factors(given, errors[path], weights))
        return layers

    def passes(self) -> float:
        return 10.0


def coefficients(layers: Sequence[Factors], steps: int) -> Array:
    """Returns the `[steps, records]` iterates of conjugate gradients on (G Gᵀ + ridge) α = G θ.

    Each row of G is a record's gradient, scaled to length 1. G itself is never formed.
    """
    squares = sum((inputs**2).sum(1) * (errors**2).sum(1) for inputs, errors, _ in layers)
    scales = jax.lax.rsqrt(squares + _TINY)[:, None]
    scaled = [(inputs, errors * scales) for inputs, errors, _ in layers]

    def along_gradients(weights: Sequence[Array]) -> Array:
        pairs = zip(scaled, weights, strict=True)
        return jnp.sum(jnp.stack([((x @ w) * errors).sum(1) for (x, errors), w in pairs]), 0)

    def step(state: tuple[Array, Array, Array], _: None) -> tuple[tuple, Array]:
        found, residual, direction = state
        summed = [inputs.T @ (direction[:, None] * errors) for inputs, errors in scaled]
        image = along_gradients(summed) + RIDGE * direction
        length = residual @ residual / (direction @ image + _TINY)
        found, left = found + length * direction, residual - length * image
        direction = left + left @ left / (residual @ residual + _TINY) * direction
        return (found, left, direction), found

    target = along_gradients([layer.weights for layer in layers])
    return jax.lax.scan(step, (jnp.zeros_like(target), target, target), length=steps)[1]


def _whitened(layer: Factors) -> Factors:
    """Shrinks the few directions that all inputs share, which say little about any one record."""
    gram = layer.inputs.T @ layer.inputs
    damped = gram / (jnp.diagonal(gram).mean() + _TINY) + DAMPING * jnp.eye(len(gram))
    lower = jnp.linalg.cholesky(damped)
    whiten = jax.scipy.linalg.solve_triangular(lower, jnp.eye(len(gram)), lower=True)
    return Factors(layer.inputs @ whiten.T, layer.errors, whiten @ layer.weights)
