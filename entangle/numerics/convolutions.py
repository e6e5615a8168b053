"""Keeps convolutions fast inside compiled loops on CPU.

XLA's CPU backend puts a convolution into the layout that its fast kernel needs only at the top
level of a program. In a loop, the gradient's convolutions miss that step and fall back to scalar
code, some twenty times slower. So on CPU we swap each convolution of a traced function for one
whose gradient is in a fast form already. This works on anyone's model, unchanged.
"""

import contextvars
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from entangle.numerics import legacy, winograd
from entangle.types import Array, PyTree

F = TypeVar("F", bound=Callable[..., object])
Pair = tuple[int, int]
_LAYOUT = ("NHWC", "HWIO", "NHWC")
#: XLA keeps its fast kernel for convolutions with more channels than this, in or out.
_FEW_CHANNELS = 16
#: With fewer input channels than this, patches are cheap, and one product with them is fastest.
_FEW_INPUTS = 8
#: How many adjacent output columns share one such patch.
_NEIGHBORS = 4
#: Whether images may be padded for speed, which changes no result. ONNX's converter cannot do it.
pads_channels = contextvars.ContextVar("pads_channels", default=True)
_rewriting = contextvars.ContextVar("rewriting", default=False)


def fast_in_loops(function: F) -> F:
    """Wraps a function so that its convolutions stay fast inside compiled loops on CPU.

    The function must take and return pytrees of arrays. Its values and gradients do not change.
    On other devices it is returned as it is.
    """
    if jax.default_backend() != "cpu":
        return function

    def rewritten(*args: PyTree) -> PyTree:
        before = _rewriting.set(not legacy.for_hash.value)
        try:
            traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        finally:
            _rewriting.reset(before)
        outputs = core.jaxpr_as_fun(_rewrite(traced))(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return cast(F, rewritten)


def is_tuning() -> bool:
    """Whether the caller is being traced by `fast_in_loops` on CPU, and not for ONNX."""
    return _rewriting.get() and pads_channels.get()


def stored(array: Array) -> Array:
    """Under `fast_in_loops` on CPU, has XLA compute an array and its gradient once, on their own.

    XLA would otherwise repeat that work inside each operation that reads them.
    """
    return lax.optimization_barrier(array) if is_tuning() else array


def _rewrite(program: Any) -> Any:
    """Replaces the convolutions of a jaxpr and its subprograms; leaves anything else as it is."""
    if isinstance(program, core.Jaxpr):
        equations = [_rewrite_equation(equation) for equation in program.eqns]
        unchanged = all(new is old for new, old in zip(equations, program.eqns, strict=True))
        return program if unchanged else program.replace(eqns=equations)
    if isinstance(program, core.ClosedJaxpr):
        inner = _rewrite(program.jaxpr)
        return program if inner is program.jaxpr else program.replace(jaxpr=inner)
    return program


def _rewrite_equation(equation: core.JaxprEqn) -> core.JaxprEqn:
    params = equation.params
    if equation.primitive is lax.conv_general_dilated_p and _is_plain(equation):
        convolve = legacy.convolution if legacy.for_hash.value else _in_any_layout
        replacement = functools.partial(
            convolve, params["dimension_numbers"], params["window_strides"], params["padding"]
        )
        operands = [variable.aval for variable in equation.invars]
        (call,) = jax.make_jaxpr(jax.jit(replacement))(*operands).jaxpr.eqns
        return equation.replace(primitive=call.primitive, params=call.params)
    inner = {name: _rewrite(value) for name, value in params.items()}
    unchanged = all(inner[name] is params[name] for name in params)
    return equation if unchanged else equation.replace(params=inner)


def _is_plain(equation: Any) -> bool:
    """Whether a convolution is 2D, with no groups, dilation, cropping or change of dtype."""
    params = equation.params
    return (
        tuple(params["lhs_dilation"]) == tuple(params["rhs_dilation"]) == (1, 1)
        and params["feature_group_count"] == params["batch_group_count"] == 1
        and min(map(min, params["padding"])) >= 0
        and equation.outvars[0].aval.dtype == equation.invars[0].aval.dtype
    )


def _in_any_layout(
    layout: lax.ConvDimensionNumbers,
    strides: Pair,
    padding: tuple[Pair, Pair],
    images: Array,
    kernel: Array,
) -> Array:
    """Transposes a convolution's operands to the fast layout, and its result back."""
    batch, features, *spatial = layout.lhs_spec
    outputs, inputs, *window = layout.rhs_spec
    result = _convolve(
        images.transpose(batch, *spatial, features),
        kernel.transpose(*window, inputs, outputs),
        strides,
        padding,
    )
    batch, features, *spatial = layout.out_spec
    return jnp.moveaxis(result, range(4), (batch, *spatial, features))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _convolve(images: Array, kernel: Array, strides: Pair, padding: tuple[Pair, Pair]) -> Array:
    if strides == (1, 1) and winograd.suits(images, kernel):
        return winograd.convolve(images, kernel, padding)
    if strides == (1, 1) and kernel.shape[2] < _FEW_INPUTS and pads_channels.get():
        patches = _shared_patches(images, kernel.shape, padding)
        result = patches @ _shifted_right(kernel, 1, _NEIGHBORS).reshape(patches.shape[-1], -1)
        columns = images.shape[2] + sum(padding[1]) - kernel.shape[1] + 1
        return result.reshape(*result.shape[:2], -1, kernel.shape[3])[:, :, :columns]
    return _widened(images, kernel, strides, padding)


def _widened(
    images: Array, kernel: Array, strides: Pair, padding: Sequence[Pair], dilation: Pair = (1, 1)
) -> Array:
    """Computes a convolution, widening it if it has too few channels for XLA's fast kernel.

    To widen it, several neighboring output columns are computed at once, as extra channels.
    """
    columns = images.shape[2] + sum(padding[1]) - kernel.shape[1] + 1
    together = 1 << (_FEW_CHANNELS // kernel.shape[3]).bit_length()
    plain = strides == dilation == (1, 1) and columns % together == 0
    if not plain or max(kernel.shape[2:]) > _FEW_CHANNELS:
        return lax.conv_general_dilated(images, kernel, strides, padding, dilation, None, _LAYOUT)
    wide = lax.optimization_barrier(_shifted_right(kernel, 1, together))
    result = lax.conv_general_dilated(images, wide, (1, together), padding, None, None, _LAYOUT)
    return result.reshape(*result.shape[:2], columns, -1)


def _shifted_right(array: Array, axis: int, copies: int) -> Array:
    """Shifts copies of an array by 0, 1, ... along an axis, and joins them as channels."""
    margins = [[(0, 0)] * array.ndim for _ in range(copies)]
    for shift, margin in enumerate(margins):
        margin[axis] = shift, copies - 1 - shift
    return jnp.concatenate([jnp.pad(array, margin) for margin in margins], axis=-1)


def _forward(
    images: Array, kernel: Array, strides: Pair, padding: tuple[Pair, Pair]
) -> tuple[Array, tuple[Array, Array]]:
    return _convolve(images, kernel, strides, padding), (images, kernel)


def _backward(
    strides: Pair, padding: tuple[Pair, Pair], saved: tuple[Array, Array], cotangent: Array
) -> tuple[Array, Array]:
    images, kernel = saved
    if strides == (1, 1) and winograd.suits(images, kernel):
        return winograd.gradients(images, kernel, cotangent, padding)
    # The barrier keeps XLA from folding the transpose back into the convolution's layout.
    flipped = lax.optimization_barrier(kernel[::-1, ::-1].swapaxes(2, 3))
    margins = [
        (window - 1 - before, size + before - 1 - (steps - 1) * stride)
        for window, (before, _), size, steps, stride in zip(
            kernel.shape[:2], padding, images.shape[1:3], cotangent.shape[1:3], strides, strict=True
        )
    ]
    to_images = _widened(cotangent, flipped, (1, 1), margins, strides)
    return to_images, _kernel_gradient(images, cotangent, kernel.shape, strides, padding)


def _kernel_gradient(
    images: Array, cotangent: Array, shape: Sequence[int], strides: Pair, padding: tuple[Pair, Pair]
) -> Array:
    """The kernel's gradient as a matrix product, which stays fast under `vmap` too."""
    rows, columns, inputs, outputs = shape
    cotangent = lax.optimization_barrier(cotangent)  # Or each shifted copy computes it again.
    if strides == (1, 1) and inputs < _FEW_INPUTS:
        filling = (0, 0), (0, 0), (0, -cotangent.shape[2] % _NEIGHBORS), (0, 0)
        wide = _product(_shared_patches(images, shape, padding), jnp.pad(cotangent, filling))
        wide = wide.reshape(rows, -1, inputs, _NEIGHBORS, outputs)
        by_neighbor = (wide[:, i : i + columns, :, i] for i in range(_NEIGHBORS))
        return functools.reduce(jnp.add, by_neighbor)
    # Shifting the images down and the cotangent right copies far less than whole patches would.
    moved = columns if strides[1] == 1 else 1
    patches = _patches(images, (rows, columns // moved), strides, padding)
    product = _product(patches, _shifted_right(cotangent, 2, moved))
    return product.reshape(rows, -1, inputs, moved, outputs).swapaxes(2, 3).reshape(shape)


def _product(patches: Array, cotangent: Array) -> Array:
    flat = patches.reshape(-1, patches.shape[-1])
    return flat.T @ cotangent.reshape(len(flat), -1)


def _shared_patches(images: Array, shape: Sequence[int], padding: tuple[Pair, Pair]) -> Array:
    """As `_patches` for a kernel of that shape, but each is wider and serves several columns."""
    rows, columns, channels, _ = shape
    batch, _, width, _ = images.shape
    left, right = padding[1]
    groups = math.ceil((width + left + right - columns + 1) / _NEIGHBORS)
    spans = math.ceil((columns - 1) / _NEIGHBORS) + 1
    right = (groups + spans - 1) * _NEIGHBORS - width - left
    # With whole groups of columns as the channels, the copies move long runs of numbers.
    margins = (0, 0), padding[0], (left * channels, right * channels)
    padded = jnp.pad(images.reshape(batch, -1, width * channels), margins)
    grouped = padded.reshape(*padded.shape[:2], -1, _NEIGHBORS * channels)
    unpadded = (0, 0), (0, 0)
    strips = _patches(grouped, (1, spans), (1, 1), unpadded)
    needed = (columns + _NEIGHBORS - 1) * channels
    return _patches(strips[..., :needed], (rows, 1), (1, 1), unpadded)


def _patches(
    images: Array, window: tuple[int, ...], strides: Pair, padding: tuple[Pair, Pair]
) -> Array:
    """`[batch, rows, columns, window × channels]`: what the kernel sees at each position."""
    padded = jnp.pad(images, ((0, 0), *padding, (0, 0)))
    batch, height, width, channels = padded.shape
    rows = height - window[0] + 1
    columns = width - window[1] + 1
    shifts = [
        lax.slice(padded, (0, i, j, 0), (batch, i + rows, j + columns, channels), (1, *strides, 1))
        for i in range(window[0])
        for j in range(window[1])
    ]
    return jnp.concatenate(shifts, axis=-1)


_convolve.defvjp(_forward, _backward)
