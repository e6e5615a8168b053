"""Per-example gradients, with the norms and weighted sums that DP-SGD and white-box attacks need.

For one input vector, a dense layer's gradient is the outer product of two vectors. Keeping those
two in place of the matrix gives the same norms and sums at about the cost of one backward pass.

A norm bounds a sum only if both are exact, so no product here takes an accelerator's default of
TF32 or bfloat16, and nothing is summed in less than float32.
"""

from collections.abc import Callable, Container
from contextlib import AbstractContextManager
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.linen.module import InterceptorContext
from jax.typing import DTypeLike

from entangle.types import Array, PyTree


class Factors(NamedTuple):
    """The two vectors of a dense layer's gradient: its input, and the gradient at its output."""

    inputs: Array
    outputs: Array


class ExampleGradients(NamedTuple):
    """The gradient of each example in a batch, with examples along the first axis.

    Attributes:
        whole: By layer name, the gradients that are stored in full.
        factored: By layer name, the dense layers' gradients that are stored as two vectors.
    """

    whole: dict[str, PyTree]
    factored: dict[str, Factors]

    @classmethod
    def of(
        cls,
        loss: Callable[[PyTree, PyTree], Array],
        params: dict[str, PyTree],
        examples: PyTree,
        vector_layers: tuple[str, ...],
    ) -> "ExampleGradients":
        """Computes the gradient of `loss(params, example)` for each example.

        `vector_layers` names the top-level dense layers to store as factors. The model must call
        each of them once, on one vector per example.
        """

        def tapped(whole: PyTree, probes: dict[str, Factors], example: PyTree) -> Array:
            with changing_outputs(probes, lambda path, x, y: _tap(y, x, probes[path])):
                return loss({**params, **whole}, example)

        whole = {name: layer for name, layer in params.items() if name not in vector_layers}
        probes = {n: Factors(*map(jnp.zeros, params[n]["kernel"].shape)) for n in vector_layers}
        with jax.default_matmul_precision("highest"):
            each = jax.vmap(jax.grad(tapped, (0, 1)), (None, None, 0))(whole, probes, examples)
        each = jax.tree.map(lambda leaf: leaf.astype(at_least_float32(leaf.dtype)), each)
        # XLA may skip a rounding to bfloat16 in one use of a value, and keep it in another.
        return cls(*jax.lax.optimization_barrier(each))

    def squared_norms(self, mask: PyTree = None) -> Array:
        """Each example's squared gradient norm, over all weights or those that `mask` marks."""
        whole = self.whole
        if mask is not None:
            whole = jax.tree.map(jnp.multiply, whole, {name: mask[name] for name in whole})
        parts = [(leaf**2).reshape(len(leaf), -1).sum(1) for leaf in jax.tree.leaves(whole)]
        for name, (inputs, outputs) in self.factored.items():
            if mask is None:
                input_squares = (inputs**2).sum(1, keepdims=True) + 1
            else:
                input_squares = _contract(inputs**2, mask[name]["kernel"]) + mask[name]["bias"]
            parts.append((input_squares * outputs**2).sum(1))
        return jnp.stack(parts).sum(0)

    def dots(self, direction: PyTree) -> Array:
        """Each example's inner product with a pytree like the parameters."""
        along = {name: direction[name] for name in self.whole}
        products = jax.tree.map(lambda g, d: _contract(g, d, d.ndim), self.whole, along)
        parts = jax.tree.leaves(products)
        for name, (inputs, outputs) in self.factored.items():
            moved = _contract(inputs, direction[name]["kernel"]) + direction[name]["bias"]
            parts.append((moved * outputs).sum(1))
        return jnp.stack(parts).sum(0)

    def only(self, kept: Array) -> "ExampleGradients":
        """Returns the gradients with zeros for the examples that are not `kept`, even if NaN."""
        return jax.tree.map(
            lambda leaf: jnp.where(kept.reshape(-1, *[1] * (leaf.ndim - 1)), leaf, 0), self
        )

    def weighted_sum(self, weights: Array) -> dict[str, PyTree]:
        """Sums the gradients with one weight per example, into a pytree like the parameters."""
        total = jax.tree.map(lambda leaf: _contract(weights, leaf), self.whole)
        for name, (inputs, outputs) in self.factored.items():
            scaled = weights[:, None] * outputs
            total[name] = {"kernel": _contract(inputs.T, scaled), "bias": scaled.sum(0)}
        return total


def at_least_float32(dtype: DTypeLike) -> jnp.dtype:
    """The type in which gradients of this type are clipped and summed."""
    return jnp.promote_types(dtype, jnp.float32)


def _contract(left: Array, right: Array, axes: int = 1) -> Array:
    return jnp.tensordot(left, right, axes, precision="highest")


def changing_outputs(
    paths: Container[str], change: Callable[[str, Array, Array], Array]
) -> AbstractContextManager[None]:
    """In this context, the layers at some paths return `change(path, inputs, outputs)`."""

    def intercept(
        call: Callable[..., PyTree], args: tuple, kwargs: dict, context: InterceptorContext
    ) -> PyTree:
        outputs = call(*args, **kwargs)
        path = "/".join(context.module.path)
        if context.method_name == "__call__" and path in paths:
            return change(path, args[0], outputs)
        return outputs

    return nn.intercept_methods(intercept)


@jax.custom_vjp
def _tap(outputs: Array, inputs: Array, probe: Factors) -> Array:
    """Returns a layer's outputs unchanged, and captures its factors in the backward pass.

    `probe` is a dummy argument. The custom gradient hands the factors back as its gradient.
    """
    return outputs


def _deliver(inputs: Array, cotangent: Array) -> tuple[Array, None, Factors]:
    return cotangent, None, Factors(inputs[0].astype(jnp.float32), cotangent[0].astype(jnp.float32))


_tap.defvjp(lambda outputs, inputs, _: (outputs, inputs), _deliver)
