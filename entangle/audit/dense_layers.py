"""Finds a network's dense layers, and watches what passes through them, for attacks on weights."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from entangle.engine.stages import Workload
from entangle.models import ALL_MODELS
from entangle.models.family import Family
from entangle.models.network import Network, sample_inputs
from entangle.types import Array, Variables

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


def bias(variables: Variables, path: Path) -> Array | None:
    """Returns the bias that goes with a kernel, if one trains."""
    name = "bias" if path[-1] == "kernel" else f"{path[-1].removesuffix('weight')}bias"
    return flatten_dict(variables["params"]).get((*path[:-1], name))
