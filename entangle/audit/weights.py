"""Reads membership signals off the weights of a model's dense layers.

Trained weights are close to a weighted sum of their members' gradients, as the KKT conditions say
of an optimum (Haim et al. 2022). A regression of the weights on the gradients of all candidates
estimates each one's share, and what is left of θ₀ is only noise to it.

Each step adds to a dense layer's kernel a sum of outer products, whose left factors are the
members' inputs to that layer. That holds however a defense softens the labels.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from flax.traverse_util import flatten_dict

from entangle.attacks.signals import KKT, SPAN, log_odds
from entangle.audit.queries import BATCH_SIZE
from entangle.engine.procedure import Data, Model, Procedure
from entangle.engine.stages import Workload
from entangle.models import ALL_MODELS
from entangle.models.family import Family
from entangle.models.network import Network, as_floats, sample_inputs
from entangle.numerics import losses, trees
from entangle.numerics.convolutions import fast_in_loops
from entangle.types import Array, Examples, Variables

#: Where a layer's kernel is among the parameters.
Path = tuple[str, ...]


class DenseLayer(NamedTuple):
    """A dense layer that trains.

    Attributes:
        on_vectors: Whether it gets one vector for each record, and not one for each position.
        is_public: Whether it starts the same for every seed, as pretrained weights do.
    """

    path: Path
    features: int
    units: int
    on_vectors: bool
    is_public: bool


def dense_layers(workload: Workload) -> list[DenseLayer]:
    """Lists those that can be watched, in the order in which the network calls them."""
    network, records = workload.network, workload.data.pool[0]
    inputs = sample_inputs(records.shape[1:], str(records.dtype))
    found: dict[Path, tuple[int, int, bool]] = {}

    def watch(variables: Variables, frozen: Variables | None, inputs: Array) -> None:
        trained = flatten_dict(variables["params"])
        for path, given in run(network.holding(frozen), variables, inputs)[1].items():
            try:
                given = given + 0
            except jax.errors.UnexpectedTracerError:  # It is inside `nn.scan` or `nn.remat`.
                continue
            is_by_record = given.ndim > 1 and len(given) == len(inputs)
            if path in trained and trained[path].ndim == 2 and is_by_record:
                found[path] = *kernel(variables, path).shape, given.ndim == 2  # type: ignore[assignment]

    jax.eval_shape(watch, workload.shapes, network.frozen, inputs)
    if type(network.module) in ALL_MODELS.values() or not found:
        pretrained = flatten_dict(workload.data.pretrained or {})
        is_public = [("params", *path) in pretrained for path in found]
    else:

        @jax.jit
        def draw(seed: int) -> list[Array]:
            variables = network.init(jax.random.key(seed), inputs)
            return [kernel(variables, path) for path in found]

        is_public = [bool((a == b).all()) for a, b in zip(draw(0), draw(1), strict=True)]
    return [DenseLayer(p, *found[p], public) for p, public in zip(found, is_public, strict=True)]


def run(
    network: Network, variables: Variables, inputs: Array, added: dict[Path, Array] | None = None
) -> tuple[Array, dict[Path, Array]]:
    """Returns the logits, and what each dense layer is given in its first call.

    `added` goes onto some layers' outputs, so that a gradient can be taken there.
    """
    given: dict[Path, Array] = {}

    def watch(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        module, method, outputs = context.module, context.method_name, call(*args, **kwargs)
        if isinstance(module, nn.Dense) and method == "__call__" and args:
            path, x = (*module.path, "kernel"), args[0]
        elif isinstance(module, Family) and method == "linear":
            path, x = (f"{args[0]}.weight",), args[1]
        else:
            return outputs
        if path in given:
            return outputs
        given[path] = x
        return outputs + added[path].astype(outputs.dtype) if added and path in added else outputs

    with nn.intercept_methods(watch):
        return network.run_module(variables, inputs).astype(jnp.float32), given


def kernel(variables: Variables, path: Path) -> Array:
    """Returns a kernel as `[features, units]`, which the hub's files hold the other way round."""
    found = jnp.asarray(flatten_dict(variables["params"])[path], jnp.float32)
    return found if path[-1] == "kernel" else found.T


def bias_of(variables: Variables, path: Path) -> Array | None:
    """Returns the bias that goes with a kernel, if one trains."""
    name = "bias" if path[-1] == "kernel" else f"{path[-1].removesuffix('weight')}bias"
    return flatten_dict(variables["params"]).get((*path[:-1], name))


#: The regression holds each record's inputs and errors, in all at most so many numbers.
MOST_HELD = 2**27
#: A layer with more features is left out, since whitening takes a square matrix of them.
MOST_FEATURES = 4096
#: Softens the other classes' shares in a record's gradient, as they were earlier in training.
TEMPERATURE = 2.0
#: The ridges of the whitening and of the regression, as shares of the mean eigenvalue.
DAMPING, KKT_RIDGE = 3.0, 0.03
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
        kernels = {path: kernel(variables, path) for path in self.paths}

        def objective(added: dict[Path, Array], inputs: Array, targets: Array) -> tuple:
            logits, given = run(network, variables, inputs, added)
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
            given, bias = inputs[path], bias_of(variables, path)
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
        image = along_gradients(summed) + KKT_RIDGE * direction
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


#: The ridge on the scatter of the change, as a share of its mean eigenvalue.
SPAN_RIDGE = 0.01
_LEAST_RIDGE = 1e-20


def target(layers: Sequence[DenseLayer]) -> DenseLayer | None:
    """Returns the layer to attack.

    A layer on positions sees so many inputs that they span everything, and so it is tried only
    where its start is public.
    """
    return next((layer for layer in layers if layer.on_vectors or layer.is_public), None)


class QuerySpan(Procedure):
    """Reads `span` for the pool, as an attacker who has θ₀."""

    path: Path = struct.field(pytree_node=False)

    def __call__(
        self, key: Array, network: Network, data: Data, model: Model, initial: Model
    ) -> dict[str, Array]:
        found = self.read(network, initial["variables"], model["variables"], data.pool[0])
        return {SPAN: found[:, None]}

    def read(
        self, network: Network, initial: Variables, trained: Variables, inputs: Array
    ) -> Array:
        """Returns each record's signal, less the mean over the records."""
        signal = alignment(*(kernel(each, self.path) for each in (initial, trained)))

        def read_batch(batch: Array) -> Array:
            at_layer = fast_in_loops(lambda *given: run(network, *given)[1][self.path])
            each = signal(at_layer(trained, batch).astype(jnp.float32)).reshape(len(batch), -1)
            is_text = trees.is_integer(as_floats(batch)) and each.shape == batch.shape
            return jax.vmap(losses.mean_where)(each, batch >= 0) if is_text else each.mean(1)

        found = trees.in_batches(read_batch, inputs, BATCH_SIZE)
        return found - found.mean()

    def passes(self) -> float:
        return 0.5


def alignment(initial: Array, trained: Array) -> Callable[[Array], Array]:
    """Returns the function from inputs x to −log xᵀ(DDᵀ + λI)⁻¹x, up to a constant.

    D is what training added to a `[features, units]` kernel, beside shrinking it by weight decay.
    """
    # Accelerators would otherwise round away the small part of x that lies outside the span.
    dot = functools.partial(jnp.matmul, precision="highest")
    ratios = jnp.where(initial == 0, jnp.nan, trained / initial)
    rough = trained - jnp.nan_to_num(jnp.nanmedian(ratios)) * initial
    leading = jnp.linalg.svd(rough, full_matrices=False)[0][:, : min(rough.shape) // 2]
    outside = initial - dot(leading, dot(leading.T, initial))
    shrinkage = (outside * trained).sum() / ((outside**2).sum() + _LEAST_RIDGE)

    directions, sizes, _ = jnp.linalg.svd(trained - shrinkage * initial, full_matrices=False)
    ridge = SPAN_RIDGE * (sizes**2).sum() / len(trained) + _LEAST_RIDGE
    shares = ridge / (sizes**2 + ridge)

    def signal(x: Array) -> Array:
        along = dot(x, directions)
        across = x - dot(along, directions.T)
        return -jnp.log((along**2 * shares).sum(-1) + (across**2).sum(-1) + _LEAST_RIDGE)

    return signal
