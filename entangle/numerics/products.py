"""Products with a matrix in PyTorch's layout, `[outputs, inputs]`."""

import jax
import jax.numpy as jnp

from entangle.types import Array


def product(x: Array, weight: Array, dtype: str = "float32") -> Array:
    """Multiplies `[..., inputs]` by the matrix. Whatever the factors' type, sums are float32."""
    return jnp.einsum("...i,oi->...o", x, weight) if dtype == "float32" else _in_half(x, weight)


@jax.custom_vjp
def _in_half(x: Array, weight: Array) -> Array:
    return _contract("...i,oi->...o", x, weight)


def _backward(saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    """JAX's own rule would multiply by the float32 cotangent, and so lose the fast kernel."""
    x, weight = saved
    return _contract("...o,oi->...i", cotangent, weight), _contract("...o,...i->oi", cotangent, x)


def _contract(equation: str, *factors: Array) -> Array:
    halves = (factor.astype(jnp.bfloat16) for factor in factors)
    return jnp.einsum(equation, *halves, preferred_element_type=jnp.float32)


_in_half.defvjp(lambda x, weight: (_in_half(x, weight), (x, weight)), _backward)
