"""Rewinds a network along directions of its layers' inputs, where `masks` picks single weights.

Training adds to a kernel a sum of its members' inputs. What they share lies along a few principal
directions, and what sets one record apart is spread over all the rest.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from entangle import masks
from entangle.numerics.convolutions import fast_in_loops
from entangle.types import ApplyFn, Array, PyTree, Scalar

#: The directions come from a random sample of at most so many records.
MOST_RECORDS = 4096
#: A kernel may have so many inputs, since its directions are a square matrix of them.
MOST_INPUTS = 8192
_TINY = 1e-30
#: Accelerators would otherwise round some of the change back into the rewound directions.
_EXACT = jax.lax.Precision.HIGHEST


class Spectrum(NamedTuple):
    """The principal directions of one kernel's inputs, as columns, and the variance along each."""

    variances: Array
    directions: Array


def kernels_of(params: PyTree) -> list[Array]:
    """Lists the arrays with several axes, each as a matrix of `[inputs, outputs]`."""
    return [leaf.reshape(-1, leaf.shape[-1]) for leaf in jax.tree.leaves(params) if leaf.ndim > 1]


def spectra(key: Array, apply_fn: ApplyFn, params: PyTree, inputs: Array) -> list[Spectrum]:
    """Returns each kernel's spectrum, with variances scaled by how much the logits depend on it.

    One record's gradient is its input to the layer times a vector, so a random mix of its columns
    gives that input, or in a convolution, a mix of its patches. That holds for any module.
    """

    @fast_in_loops
    def read(key: Array, params: PyTree, record: Array) -> list[Array]:
        logits_key, columns_key = jax.random.split(key)
        logits, backward = jax.vjp(lambda weights: apply_fn(weights, record[None]), params)
        [gradient] = backward(jax.random.normal(logits_key, logits.shape, logits.dtype))
        kernels = kernels_of(gradient)
        mix = jax.random.normal(columns_key, (max(kernel.shape[1] for kernel in kernels),))
        return [kernel @ mix[: kernel.shape[1]] / kernel.shape[1] ** 0.5 for kernel in kernels]

    order_key, read_key = jax.random.split(key)
    rows = jax.random.permutation(order_key, len(inputs))[:MOST_RECORDS]
    sample = jax.random.split(read_key, len(rows)), jnp.asarray(inputs)[rows]
    vectors = jax.lax.map(lambda each: read(each[0], params, each[1]), sample)
    return [_spectrum(layer) for layer in vectors]


def _spectrum(vectors: Array) -> Spectrum:
    """Gives all records the same length, so that none can claim a direction by its size."""
    squares = (vectors**2).sum(1, keepdims=True)
    units = vectors * jax.lax.rsqrt(squares + _TINY)
    variances, directions = jnp.linalg.eigh(jnp.matmul(units.T, units, precision=_EXACT))
    return Spectrum(variances * squares.mean(), directions)


class Subspaces(NamedTuple):
    """Some directions of each kernel's inputs, as the matrices that project onto them."""

    projections: list[Array]

    def removed_from(self, change: PyTree) -> PyTree:
        """Returns a change in the weights, less each kernel's part along these directions."""
        remaining = iter(self.projections)

        def remove(leaf: Array) -> Array:
            if leaf.ndim < 2:
                return leaf
            along = jnp.matmul(next(remaining), leaf.reshape(-1, leaf.shape[-1]), precision=_EXACT)
            return leaf - along.reshape(leaf.shape).astype(leaf.dtype)

        return jax.tree.map(remove, change)

    def freeze(self, inner: optax.GradientTransformation) -> optax.GradientTransformation:
        """Keeps an optimizer from seeing these directions, and from moving along them."""
        remove = optax.stateless(lambda updates, _: self.removed_from(updates))
        return optax.chain(remove, inner, remove)


def weakest(layers: list[Spectrum], change: PyTree, count: Scalar) -> Subspaces:
    """Picks, across all kernels, the directions along which a change moves the logits least."""
    effects = [
        layer.variances * ((layer.directions.T @ kernel) ** 2).sum(1)
        for layer, kernel in zip(layers, kernels_of(change), strict=True)
    ]
    chosen = masks.top_count([-effect for effect in effects], count)
    pairs = zip((layer.directions for layer in layers), chosen, strict=True)
    return Subspaces([jnp.matmul(axes * marks, axes.T, precision=_EXACT) for axes, marks in pairs])
