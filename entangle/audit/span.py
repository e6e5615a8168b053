"""Reads off a model's weights how far each record lies along what training added to them.

Each step adds to a dense layer's kernel a sum of outer products, whose left factors are the
members' inputs to that layer. That holds however a defense softens the labels.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from flax.traverse_util import flatten_dict

from entangle.attacks.signals import SPAN
from entangle.audit.queries import BATCH_SIZE
from entangle.engine.procedure import Data, Model, Procedure
from entangle.engine.stages import Workload
from entangle.models import ALL_MODELS
from entangle.models.family import Family
from entangle.models.network import Network, as_floats, sample_inputs
from entangle.numerics import losses, trees
from entangle.numerics.convolutions import fast_in_loops
from entangle.types import Array, Variables

#: The ridge on the scatter of the change, as a share of its mean eigenvalue.
RIDGE = 0.01
_TINY = 1e-20
Path = tuple[str, ...]


class Layer(NamedTuple):
    """The first dense layer that trains.

    Attributes:
        path: That of its kernel in the parameters.
        is_public: Whether it starts the same for every seed, as pretrained weights do.
    """

    path: Path
    is_public: bool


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
        signal = alignment(*(_kernel(each, self.path) for each in (initial, trained)))

        def read_batch(batch: Array) -> Array:
            at_layer = fast_in_loops(lambda *given: _dense_inputs(network, *given)[self.path])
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
    leading = jnp.linalg.svd(rough, full_matrices=False)[0][:, : len(rough) // 2]
    outside = initial - dot(leading, dot(leading.T, initial))
    shrinkage = (outside * trained).sum() / ((outside**2).sum() + _TINY)

    directions, sizes, _ = jnp.linalg.svd(trained - shrinkage * initial, full_matrices=False)
    ridge = RIDGE * (sizes**2).sum() / len(trained) + _TINY
    shares = ridge / (sizes**2 + ridge)

    def signal(x: Array) -> Array:
        along = dot(x, directions)
        across = x - dot(along, directions.T)
        return -jnp.log((along**2 * shares).sum(-1) + (across**2).sum(-1) + _TINY)

    return signal


def first_layer(workload: Workload) -> Layer | None:
    """Finds the layer to attack, unless the network trains no dense layer that can be watched."""
    network, records = workload.network, workload.data.pool[0]
    inputs = sample_inputs(records.shape[1:], str(records.dtype))
    paths: list[Path] = []

    def watch(variables: Variables, frozen: Variables | None, inputs: Array) -> None:
        found = _dense_inputs(network.holding(frozen), variables, inputs)
        trained = flatten_dict(variables["params"])
        for path in (path for path in found if path in trained):
            # Inside `nn.scan` or `nn.remat`, a layer's input cannot be taken out.
            try:
                is_by_record = (found[path] + 0).shape[0] == len(inputs) and found[path].ndim > 1
            except jax.errors.UnexpectedTracerError:
                continue
            if is_by_record and trained[path].ndim == 2:
                paths.append(path)
                return

    jax.eval_shape(watch, workload.shapes, network.frozen, inputs)
    if not paths:
        return None
    [path] = paths
    if type(network.module) in ALL_MODELS.values():
        return Layer(path, ("params", *path) in flatten_dict(workload.data.pretrained or {}))
    draw = jax.jit(lambda seed: _kernel(network.init(jax.random.key(seed), inputs), path))
    return Layer(path, bool((draw(0) == draw(1)).all()))


def _kernel(variables: Variables, path: Path) -> Array:
    """Returns a kernel as `[features, units]`, which the hub's files hold the other way round."""
    kernel = jnp.asarray(flatten_dict(variables["params"])[path], jnp.float32)
    return kernel if path[-1] == "kernel" else kernel.T


def _dense_inputs(network: Network, variables: Variables, inputs: Array) -> dict[Path, Array]:
    """Returns what each dense layer is given, by its kernel's path, in the order of calls."""
    found: dict[Path, Array] = {}

    def record(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        module, method = context.module, context.method_name
        if isinstance(module, nn.Dense) and method == "__call__" and args:
            found.setdefault((*module.path, "kernel"), args[0])
        elif isinstance(module, Family) and method == "linear":
            for kernel in ("weight", "lora_A.weight"):
                found.setdefault((f"{args[0]}.{kernel}",), args[1])
        return call(*args, **kwargs)

    with nn.intercept_methods(record):
        network.run_module(variables, inputs)
    return found
