"""Queries around each record, where a defense that hides the record itself still shows it."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from entangle.attacks.signals import centered_signals, residual_signals
from entangle.attacks.surrogates import Surrogates
from entangle.audit.queries import BATCH_SIZE
from entangle.engine.procedure import Data, HostProcedure, Model, Procedure
from entangle.engine.train import shift
from entangle.models.network import Network, as_floats
from entangle.numerics import trees
from entangle.types import Array

#: The share of a record's features, or of an image's patches, that `swapped` replaces.
SWAPPED = 0.3
#: An image is swapped in a grid of this many patches a side.
GRID = 4
#: How many inputs each probe averages over. Eight double a study's time, and raise no worst case.
DRAWS = 4
IMAGE_DRAWS = 2


class QueryNearby(Procedure):
    """Reads `swapped`, `blended` and, for images, `shifted`, each as φ and the label's logit.

    Every model gets the same queries, so that shadows can cancel what the draws contribute.

    Attributes:
        audited: How many reference records to read, after the pool.
        validation: How many records to mix in from the reference set's end, which is never
            trained on.
    """

    audited: int = struct.field(pytree_node=False)
    validation: int = struct.field(pytree_node=False)
    images: bool = struct.field(pytree_node=False)

    @property
    def names(self) -> tuple[str, ...]:
        """The probes that it reads."""
        return ("swapped", "blended", "shifted") if self.images else ("swapped", "blended")

    @property
    def draws(self) -> int:
        """How many inputs each probe averages over."""
        return IMAGE_DRAWS if self.images else DRAWS

    def __call__(self, key: Array, network: Network, data: Data, model: Model) -> dict[str, Array]:
        audited = trees.take(data.reference, slice(self.audited))
        inputs, labels = trees.concatenate(data.pool, audited)
        others = jnp.asarray(data.reference[0][-self.validation :])

        def read(rows: Array) -> dict[str, Array]:
            records = as_floats(inputs[rows])

            def query(draw: Array) -> Array:
                draw_key = jax.random.fold_in(jax.random.fold_in(jax.random.key(0), rows[0]), draw)
                nearby = self.nearby(draw_key, records, others, draw)
                logits = network.apply(model["variables"], jnp.concatenate(nearby))
                return logits.reshape(len(nearby), len(rows), -1)

            logits = jax.lax.map(query, jnp.arange(self.draws)).mean(0)
            return dict(zip(self.names, self.signals(logits, labels[rows]), strict=True))

        batch_size = BATCH_SIZE // 2 if self.images else BATCH_SIZE
        return trees.in_batches(read, jnp.arange(len(labels)), batch_size)

    def signals(self, logits: Array, labels: Array) -> Array:
        """Turns a probe's mean logits into its two signals."""
        return centered_signals(jnp, logits, labels)

    def nearby(self, key: Array, records: Array, others: Array, draw: Array) -> list[Array]:
        """One draw of each probe's inputs, for a batch of records."""
        partner_key, swap_key = jax.random.split(key)
        rows = jax.random.randint(partner_key, (len(records),), 0, len(others))
        partners = as_floats(others[rows])
        if self.images:
            patches = jax.random.bernoulli(swap_key, SWAPPED, (len(records), GRID, GRID, 1))
            down, across = (np.arange(size) * GRID // size for size in records.shape[1:3])
            taken = patches[:, down][:, :, across]
        else:  # A draw for each record would take as long as the queries.
            taken = jax.random.bernoulli(swap_key, SWAPPED, records.shape[1:])
        nearby = [jnp.where(taken, partners, records), (records + partners) / 2]
        return [*nearby, shift(records, 1 - 2 * (draw % 2))] if self.images else nearby

    def passes(self) -> float:
        # The pool is twice a model's members, and a query is about a third of a training step.
        return len(self.names) * self.draws * 2 / 3


class QueryNearbyResiduals(QueryNearby):
    """The same for a regression."""

    def signals(self, logits: Array, labels: Array) -> Array:
        return residual_signals(jnp, logits, labels)


class QuerySwappedTokens(QueryNearby):
    """The same for a classifier of texts, whose tokens can be swapped but not blended."""

    @property
    def names(self) -> tuple[str, ...]:
        return ("swapped",)

    @property
    def draws(self) -> int:
        return IMAGE_DRAWS

    def nearby(self, key: Array, records: Array, others: Array, draw: Array) -> list[Array]:
        partner_key, swap_key = jax.random.split(key)
        partners = others[jax.random.randint(partner_key, (len(records),), 0, len(others))]
        # A text keeps its length, and the special token at each end.
        is_inside = jnp.pad((records[:, 2:] >= 0) & (partners[:, 2:] >= 0), ((0, 0), (1, 1)))
        taken = is_inside & jax.random.bernoulli(swap_key, SWAPPED, records.shape)
        return [jnp.where(taken, partners, records)]


class QueryLogits(Procedure):
    """Reads the `logits` of the pool and then the reference set, for the surrogates to fit."""

    def __call__(self, key: Array, network: Network, data: Data, model: Model) -> dict[str, Array]:
        inputs = jnp.concatenate([data.pool[0], data.reference[0]])
        apply = jax.tree_util.Partial(network.apply, model["variables"])
        return {"logits": trees.in_batches(apply, inputs, BATCH_SIZE)}

    def passes(self) -> float:
        return 1.0


class FitSurrogates(HostProcedure):
    """Gives the surrogates' signals for the first `records` of those that `QueryLogits` read."""

    surrogates: Surrogates = struct.field(pytree_node=False)
    records: int = struct.field(pytree_node=False)

    def __call__(self, queried: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        with np.errstate(all="ignore"):  # A model that diverged is reported by its own stage.
            return trees.take(self.surrogates.signals(queried["logits"]), slice(self.records))
