"""The white-box queries that read membership off a model's weights.

`QueryKKT` needs only the trained weights. Those are close to a weighted sum of their members'
gradients, as the KKT conditions say of an optimum (Haim et al. 2022). A regression of the weights
on the gradients of all candidates estimates each one's share, and what is left of θ₀ is only noise.

`QuerySpan` needs θ₀ too. Each step adds to a kernel a sum of outer products, whose left factors are
the members' inputs to that layer, so the change spans those inputs. That holds however a defense
softens the labels.

`QuerySubspace` is made for spectral rewinding. The directions that it keeps were fitted to the
members, and the slopes of the logits show them with no θ₀.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from flax.core.tracers import current_trace
from flax.linen.module import InterceptorContext
from flax.traverse_util import flatten_dict

from entangle.attacks.signals import KKT, SPAN, SUBSPACE, log_odds
from entangle.audit.queries import BATCH_SIZE
from entangle.engine.stages import Data, Model, Procedure, Workload
from entangle.models import ALL_MODELS
from entangle.models.family import Family
from entangle.models.from_nnx import FromNNX
from entangle.models.network import Network, as_floats, sample_inputs
from entangle.numerics import losses, precision, trees
from entangle.numerics.convolutions import fast_in_loops
from entangle.types import Array, Examples, PyTree, Variables

#: Where a layer's kernel is among the parameters.
KernelPath = tuple[str, ...]

#: The KKT regression holds each record's inputs and errors, in all at most so many numbers.
MOST_HELD = 2**27
#: A layer with more features is left out, since whitening takes a square matrix of them.
MOST_FEATURES = 4096
#: Softens the other classes' shares in a record's gradient, as they were earlier in training.
TEMPERATURE = 2.0
#: The ridges of the whitening and of the regression, as shares of the mean eigenvalue.
DAMPING = 3.0
KKT_RIDGE = 0.03
#: The regression stops early, which regularizes it.
STEPS = 10
#: Up to so many records, the regression may hold the product of every pair's gradients.
_MOST_PAIRED = 4096
#: Those products are computed for so many records against as many, and mirrored.
_TILE = 512
_TINY = 1e-30
#: The ridge on the scatter of the change, as a share of its mean eigenvalue.
SPAN_RIDGE = 0.01
_LEAST_RIDGE = 1e-20
#: The same for the scatter of the logits' slopes, which are taken at so many records.
SUBSPACE_RIDGE = 1.0
_SLOPES = 512
#: Accelerators would otherwise round away the small part of an input that lies outside a span.
_dot = functools.partial(jnp.matmul, precision="highest")


class DenseLayer(NamedTuple):
    """A dense layer that trains.

    Attributes:
        on_vectors: Whether it gets one vector for each record, and not one for each position.
        is_public: Whether it starts the same for every seed, as pretrained weights do.
    """

    path: KernelPath
    features: int
    units: int
    on_vectors: bool
    is_public: bool


def dense_layers(workload: Workload) -> list[DenseLayer]:
    """Lists those that can be watched, in the order in which the network calls them."""
    network = workload.network
    records = workload.data.pool[0]
    inputs = sample_inputs(records.shape[1:], str(records.dtype))
    layers: list[DenseLayer] = []
    pretrained = flatten_dict(workload.data.pretrained or {})

    def watch(variables: Variables, frozen: Variables | None, inputs: Array) -> None:
        trained = flatten_dict(variables["params"])
        for path, given in _run_watched(network.holding(frozen), variables, inputs)[1].items():
            is_by_record = given.ndim > 1 and len(given) == len(inputs)
            if path in trained and trained[path].ndim == 2 and is_by_record:
                features, units = _kernel_of(variables, path).shape
                is_public = ("params", *path) in pretrained
                layers.append(DenseLayer(path, features, units, given.ndim == 2, is_public))

    jax.eval_shape(watch, workload.shapes, network.frozen, inputs)
    if type(network.module) in ALL_MODELS.values() or not layers:
        return layers

    # A user's module can hold pretrained weights of its own, which two seeds then agree on.
    @jax.jit
    def draw(seed: int) -> list[Array]:
        variables = network.init(jax.random.key(seed), inputs)
        return [_kernel_of(variables, layer.path) for layer in layers]

    return [
        layer._replace(is_public=bool((first == second).all()))
        for layer, first, second in zip(layers, draw(0), draw(1), strict=True)
    ]


def _run_watched(
    network: Network,
    variables: Variables,
    inputs: Array,
    added: dict[KernelPath, Array] | None = None,
) -> tuple[Array, dict[KernelPath, Array]]:
    """Returns the logits, and what each dense layer is given in its first call.

    `added` goes onto some layers' outputs, so that a gradient can be taken there.
    """
    given: dict[KernelPath, Array] = {}
    outermost = current_trace()

    def watch(
        call: Callable[..., PyTree], args: tuple, kwargs: dict, context: InterceptorContext
    ) -> PyTree:
        outputs = call(*args, **kwargs)
        module = context.module
        method = context.method_name
        if isinstance(module, nn.Dense) and method == "__call__" and args:
            path = (*module.path, "kernel")
            layer_inputs = args[0]
        elif isinstance(module, Family) and method == "linear":
            path = (f"{args[0]}.weight",)
            layer_inputs = args[1]
        elif isinstance(module, FromNNX) and method == "linear":
            path = (*args[0], "kernel")
            layer_inputs = args[1]
        else:
            return outputs
        # No value can leave a transformation such as `scan` or `remat`.
        if path in given or current_trace() != outermost:
            return outputs
        given[path] = layer_inputs
        if added and path in added:
            return outputs + added[path].astype(outputs.dtype)
        return outputs

    with nn.intercept_methods(watch):
        return network.run_module(variables, inputs).astype(jnp.float32), given


def _kernel_of(variables: Variables, path: KernelPath) -> Array:
    """Returns a kernel as `[features, units]`, which the hub's files hold the other way round."""
    weights = jnp.asarray(flatten_dict(variables["params"])[path], jnp.float32)
    return weights if path[-1] == "kernel" else weights.T


def _bias_of(variables: Variables, path: KernelPath) -> Array | None:
    """Returns the bias that goes with a kernel, if one trains."""
    name = "bias" if path[-1] == "kernel" else f"{path[-1].removesuffix('weight')}bias"
    return flatten_dict(variables["params"]).get((*path[:-1], name))


class _LayerGradients(NamedTuple):
    """One layer's weights, and each record's gradient there as an outer product."""

    inputs: Array
    errors: Array
    weights: Array


class QueryKKT(Procedure):
    """Reads the signals in `KKT` for the pool, whose records are the candidates."""

    paths: tuple[KernelPath, ...] = struct.field(pytree_node=False)

    @classmethod
    def on(cls, layers: Sequence[DenseLayer], records: int) -> "QueryKKT | None":
        """Takes as many of the last layers as fit in memory, if there are any."""
        fitting = [layer for layer in layers if layer.features <= MOST_FEATURES]
        usable = [layer for layer in fitting if layer.on_vectors]
        while records * sum(layer.features + layer.units for layer in usable) > MOST_HELD:
            usable.pop(0)
        return cls(tuple(layer.path for layer in usable)) if usable else None

    def __call__(self, key: Array, network: Network, data: Data, model: Model) -> dict[str, Array]:
        signals = self.read(network, model["variables"], data.pool)
        return {name: values[:, None] for name, values in signals.items()}

    @precision.full()
    def read(self, network: Network, variables: Variables, records: Examples) -> dict[str, Array]:
        """Returns each record's coefficients, less their means over the records.

        They are from all layers after twice `STEPS` and after `STEPS`, and from the first alone.
        """
        layers = [_whitened(layer) for layer in self.factors(network, variables, records)]
        of_first, of_all = pair_products(layers) if _pairs_are_cheaper(layers) else (None, None)
        whole = coefficients(layers, 2 * STEPS, of_all)
        first = coefficients(layers[:1], STEPS, of_first)
        signals = whole[-1], whole[STEPS - 1], first[-1]
        return {name: values - values.mean() for name, values in zip(KKT, signals, strict=True)}

    def factors(
        self, network: Network, variables: Variables, records: Examples
    ) -> list[_LayerGradients]:
        """Returns the gradients of a classifier's log-odds, or of a regression's prediction."""
        kernels = {path: _kernel_of(variables, path) for path in self.paths}

        def objective(added: dict[KernelPath, Array], inputs: Array, targets: Array) -> tuple:
            logits, given = _run_watched(network, variables, inputs, added)
            # Unlike the loss's gradient, this one does not vanish on a record that is learned.
            is_regression = logits.shape[-1] == 1
            outputs = logits if is_regression else log_odds(jnp, logits / TEMPERATURE, targets)
            return outputs.sum(), {path: given[path].astype(jnp.float32) for path in self.paths}

        def read_batch(batch: Examples) -> tuple[dict[KernelPath, Array], dict[KernelPath, Array]]:
            added = {path: jnp.zeros((len(batch[1]), w.shape[1])) for path, w in kernels.items()}
            return jax.grad(fast_in_loops(objective), has_aux=True)(added, *batch)

        errors, inputs = trees.in_batches(read_batch, records, BATCH_SIZE)
        layers = []
        for path, weights in kernels.items():
            given = inputs[path]
            bias = _bias_of(variables, path)
            if bias is not None:
                given = jnp.pad(given, ((0, 0), (0, 1)), constant_values=1)
                weights = jnp.vstack([weights, bias])
            layers.append(_LayerGradients(given, errors[path], weights))
        return layers

    def passes(self) -> float:
        return 10.0


def _pairs_are_cheaper(layers: Sequence[_LayerGradients]) -> bool:
    """Whether `pair_products` takes at most half the arithmetic of the steps that it saves."""
    records = len(layers[0].inputs)
    by_pairs = records * sum(sum(layer.weights.shape) for layer in layers)
    by_steps = 8 * STEPS * sum(layer.weights.size for layer in layers)
    return records <= _MOST_PAIRED and 2 * by_pairs <= by_steps


def pair_products(layers: Sequence[_LayerGradients]) -> tuple[Array, Array]:
    """Returns the product of every two records' gradients, in the first layer and in all."""
    records = len(layers[0].inputs)
    tiles = math.ceil(records / _TILE)
    size = math.ceil(records / tiles)

    # A tile that would reach past the end is moved back, both when read and when written.
    def fill(tables: tuple[Array, Array], corner: Array) -> tuple[tuple[Array, Array], None]:
        def among(factor: Array) -> Array:
            rows, columns = (jax.lax.dynamic_slice_in_dim(factor, at, size) for at in corner)
            return jnp.matmul(rows, columns.T, precision="highest")

        def mirrored(table: Array, tile: Array) -> Array:
            table = jax.lax.dynamic_update_slice(table, tile, corner)
            return jax.lax.dynamic_update_slice(table, tile.T, corner[::-1])

        first, *rest = (among(inputs) * among(errors) for inputs, errors, _ in layers)
        return (mirrored(tables[0], first), mirrored(tables[1], sum(rest, first))), None

    empty = jnp.zeros((records, records))
    corners = jnp.asarray(size * np.transpose(np.triu_indices(tiles)))
    return jax.lax.scan(fill, (empty, empty), corners)[0]


def coefficients(
    layers: Sequence[_LayerGradients], steps: int, products: Array | None = None
) -> Array:
    """Returns the `[steps, records]` iterates of conjugate gradients on (G Gᵀ + ridge) α = G θ.

    Each row of G is a record's gradient, scaled to length 1. G itself is never formed. With the
    `products` of the unscaled gradients, a step takes just one product with those.
    """
    squares = sum((inputs**2).sum(1) * (errors**2).sum(1) for inputs, errors, _ in layers)
    scales = jax.lax.rsqrt(squares + _TINY)[:, None]
    scaled = [(inputs, errors * scales) for inputs, errors, _ in layers]

    def along_gradients(weights: Sequence[Array]) -> Array:
        pairs = zip(scaled, weights, strict=True)
        return jnp.sum(jnp.stack([((x @ w) * errors).sum(1) for (x, errors), w in pairs]), 0)

    def times_gram(vector: Array) -> Array:
        if products is None:
            return along_gradients([x.T @ (vector[:, None] * errors) for x, errors in scaled])
        return scales[:, 0] * jnp.matmul(products, scales[:, 0] * vector, precision="highest")

    def step(state: tuple[Array, Array, Array], _: None) -> tuple[tuple, Array]:
        solution, residual, direction = state
        image = times_gram(direction) + KKT_RIDGE * direction
        length = residual @ residual / (direction @ image + _TINY)
        solution = solution + length * direction
        next_residual = residual - length * image
        direction = (
            next_residual
            + next_residual @ next_residual / (residual @ residual + _TINY) * direction
        )
        return (solution, next_residual, direction), solution

    right_side = along_gradients([layer.weights for layer in layers])
    return jax.lax.scan(step, (jnp.zeros_like(right_side), right_side, right_side), length=steps)[1]


def _whitened(layer: _LayerGradients) -> _LayerGradients:
    """Shrinks the few directions that all inputs share, which say little about any one record."""
    gram = layer.inputs.T @ layer.inputs
    damped = gram / (jnp.diagonal(gram).mean() + _TINY) + DAMPING * jnp.eye(len(gram))
    lower = jnp.linalg.cholesky(damped)
    whiten = jax.scipy.linalg.solve_triangular(lower, jnp.eye(len(gram)), lower=True)
    return _LayerGradients(layer.inputs @ whiten.T, layer.errors, whiten @ layer.weights)


def target(layers: Sequence[DenseLayer]) -> DenseLayer | None:
    """Returns the layer to attack.

    A layer on positions sees so many inputs that they span everything, and so it is tried only
    where its start is public.
    """
    return next((layer for layer in layers if layer.on_vectors or layer.is_public), None)


class QuerySpan(Procedure):
    """Reads `span` for the pool, as an attacker who has θ₀."""

    path: KernelPath = struct.field(pytree_node=False)

    def __call__(
        self, key: Array, network: Network, data: Data, model: Model, initial: Model
    ) -> dict[str, Array]:
        signal = self.read(network, initial["variables"], model["variables"], data.pool[0])
        return {SPAN: signal[:, None]}

    def read(
        self, network: Network, initial: Variables, trained: Variables, inputs: Array
    ) -> Array:
        """Returns each record's signal, less the mean over the records."""
        signal = alignment(_kernel_of(initial, self.path), _kernel_of(trained, self.path))

        def read_batch(batch: Array) -> Array:
            at_layer = fast_in_loops(lambda *given: _run_watched(network, *given)[1][self.path])
            values = signal(at_layer(trained, batch).astype(jnp.float32)).reshape(len(batch), -1)
            is_text = trees.is_integer(as_floats(batch)) and values.shape == batch.shape
            return jax.vmap(losses.mean_where)(values, batch >= 0) if is_text else values.mean(1)

        signals = trees.in_batches(read_batch, inputs, BATCH_SIZE)
        return signals - signals.mean()

    def passes(self) -> float:
        return 0.5


def alignment(initial: Array, trained: Array) -> Callable[[Array], Array]:
    """Returns the function from inputs x to −log xᵀ(DDᵀ + λI)⁻¹x, up to a constant.

    D is what training added to a `[features, units]` kernel, beside shrinking it by weight decay.
    """
    ratios = jnp.where(initial == 0, jnp.nan, trained / initial)
    rough = trained - jnp.nan_to_num(jnp.nanmedian(ratios)) * initial
    leading = jnp.linalg.svd(rough, full_matrices=False)[0][:, : min(rough.shape) // 2]
    outside = initial - _dot(leading, _dot(leading.T, initial))
    shrinkage = (outside * trained).sum() / ((outside**2).sum() + _LEAST_RIDGE)
    return nearness(trained - shrinkage * initial, SPAN_RIDGE)


def nearness(vectors: Array, ridge_share: float) -> Callable[[Array], Array]:
    """Returns the function from x to −log xᵀ(VVᵀ + λI)⁻¹x, up to a constant, for columns V.

    λ is the given share of the mean eigenvalue.
    """
    directions, sizes, _ = jnp.linalg.svd(vectors, full_matrices=False)
    ridge = ridge_share * (sizes**2).sum() / len(vectors) + _LEAST_RIDGE
    shares = ridge / (sizes**2 + ridge)

    def signal(x: Array) -> Array:
        along = _dot(x, directions)
        across = x - _dot(along, directions.T)
        return -jnp.log((along**2 * shares).sum(-1) + (across**2).sum(-1) + _LEAST_RIDGE)

    return signal


class QuerySubspace(Procedure):
    """Reads `subspace`: how near a record lies to the directions that the logits respond to."""

    def __call__(self, key: Array, network: Network, data: Data, model: Model) -> dict[str, Array]:
        probed = as_floats(data.pool[0][:_SLOPES])

        @fast_in_loops
        def slopes(variables: Variables, inputs: Array) -> Array:
            logits, backward = jax.vjp(lambda x: network.apply(variables, x), inputs)
            # Every model gets the same mix, so that shadows can cancel what it contributes.
            return backward(jax.random.normal(jax.random.key(0), logits.shape, logits.dtype))[0]

        read = trees.in_batches(functools.partial(slopes, model["variables"]), probed, BATCH_SIZE)
        signal = nearness(read.reshape(len(probed), -1).T, SUBSPACE_RIDGE)

        def read_batch(batch: Array) -> Array:
            return signal((as_floats(batch) - probed.mean(0)).reshape(len(batch), -1))

        signals = trees.in_batches(read_batch, data.pool[0], BATCH_SIZE)
        return {SUBSPACE: (signals - signals.mean())[:, None]}

    def passes(self) -> float:
        return 1.0
