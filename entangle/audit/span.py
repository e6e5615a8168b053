"""Reads off a model's weights how far each record lies along what training added to them.

Each step adds to a dense layer's kernel a sum of outer products, whose left factors are the
members' inputs to that layer. That holds however a defense softens the labels.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import struct

from entangle.attacks.signals import SPAN
from entangle.audit import dense_layers
from entangle.audit.dense_layers import DenseLayer, Path
from entangle.audit.queries import BATCH_SIZE
from entangle.engine.procedure import Data, Model, Procedure
from entangle.models.network import Network, as_floats
from entangle.numerics import losses, trees
from entangle.numerics.convolutions import fast_in_loops
from entangle.types import Array, Variables

#: The ridge on the scatter of the change, as a share of its mean eigenvalue.
RIDGE = 0.01
_TINY = 1e-20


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
        signal = alignment(*(dense_layers.kernel(each, self.path) for each in (initial, trained)))

        def read_batch(batch: Array) -> Array:
            at_layer = fast_in_loops(lambda *given: dense_layers.run(network, *given)[1][self.path])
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
    shrinkage = (outside * trained).sum() / ((outside**2).sum() + _TINY)

    directions, sizes, _ = jnp.linalg.svd(trained - shrinkage * initial, full_matrices=False)
    ridge = RIDGE * (sizes**2).sum() / len(trained) + _TINY
    shares = ridge / (sizes**2 + ridge)

    def signal(x: Array) -> Array:
        along = dot(x, directions)
        across = x - dot(along, directions.T)
        return -jnp.log((along**2 * shares).sum(-1) + (across**2).sum(-1) + _TINY)

    return signal
