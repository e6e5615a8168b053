"""Queries a finished model, keeping a few numbers a record.

Most queries read the records themselves. The *probes*, from `QueryNearby` on, read around each
record, where a defense that hides the record itself still shows it.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from entangle import masks
from entangle.attacks.signals import centered_signals, log_odds, residual_signals
from entangle.attacks.surrogates import Surrogates
from entangle.defenses import Defense
from entangle.engine.stages import Data, HostProcedure, Model, Procedure
from entangle.engine.train import Recipe, mirror, shift, train
from entangle.models.network import Network, as_floats
from entangle.numerics import losses, precision, trees
from entangle.numerics.example_gradients import ExampleGradients
from entangle.types import Array, Examples, PyTree, Variables

SETS = ("pool", "reference", "test")
BATCH_SIZE = 64
#: How far the label-only attack moves each record toward some other record.
BLENDS = (0.0, 0.2, 0.3, 0.35, 0.4, 0.45, 0.5, 0.6)
#: The share of a record's features, or of an image's patches, that `swapped` replaces.
SWAPPED = 0.3
#: An image is swapped in a grid of this many patches a side.
GRID = 4
#: How many inputs each probe averages over. Eight double a study's time, and raise no worst case.
DRAWS = 4
IMAGE_DRAWS = 2


class Query(Procedure):
    """Reads `SET` (φ, `[records, queries]`) and `SET_correct` for each set of records."""

    mirrored: bool | None = struct.field(pytree_node=False, default=None)

    def __call__(self, key: Array, network: Network, data: Data, model: Model) -> dict[str, Array]:
        # Joined, the sets share one compiled loop.
        sets = [getattr(data, name) for name in SETS]
        read = self.read(network, model["variables"], trees.concatenate(*sets))
        start = 0
        signals: dict[str, Array] = {}
        for name, records in zip(SETS, sets, strict=True):
            part = slice(start, start + trees.length(records))
            signals |= {f"{name}{suffix}": values[part] for suffix, values in read.items()}
            start = part.stop
        return signals

    def read(self, network: Network, variables: Variables, records: Examples) -> dict[str, Array]:
        """Each record's numbers, by the suffix of their names."""

        def read_batch(batch: Examples) -> dict[str, Array]:
            inputs, labels = batch
            views = [inputs, mirror(inputs)] if self.mirrored else [inputs]
            logits = jnp.stack([network.apply(variables, view) for view in views])
            return {"": log_odds(jnp, logits, labels).T, "_correct": logits[0].argmax(-1) == labels}

        return trees.in_batches(read_batch, records, BATCH_SIZE)

    def passes(self) -> float:
        return 1.0


class QueryResiduals(Query):
    """Reads a regression: φ is minus the log of the error, and `SET_residual` the signed error."""

    def read(self, network: Network, variables: Variables, records: Examples) -> dict[str, Array]:
        def read_batch(batch: Examples) -> dict[str, Array]:
            both = residual_signals(jnp, network.apply(variables, batch[0]), batch[1])
            return {"": both[:, :1], "_residual": both[:, 1]}

        return trees.in_batches(read_batch, records, BATCH_SIZE)


class QueryScores(Query):
    """Reads `SET_scores`, the log-probability of every class, which AUROC needs beyond two."""

    sets: tuple[str, ...] = struct.field(pytree_node=False, default=("test",))

    def __call__(self, key: Array, network: Network, data: Data, model: Model) -> dict[str, Array]:
        read = functools.partial(self.read, network, model["variables"])
        return {f"{name}_scores": read(getattr(data, name))["_scores"] for name in self.sets}

    def read(self, network: Network, variables: Variables, records: Examples) -> dict[str, Array]:
        def read_batch(inputs: Array) -> Array:
            return jax.nn.log_softmax(network.apply(variables, inputs))

        return {"_scores": trees.in_batches(read_batch, records[0], BATCH_SIZE)}

    def passes(self) -> float:
        return 0.2 * len(self.sets)


class QueryRelease(Procedure):
    """Reads the pool through a defense's release step, as `released` and `label_only`.

    `released` is φ of the released outputs. `label_only` is how often the released label stays
    right as the record is blended with non-members, the same ones for every model.
    """

    defense: Defense

    def __call__(self, key: Array, network: Network, data: Data, model: Model) -> dict[str, Array]:
        variables = model["variables"]
        others = as_floats(data.reference[0])
        low = others.min(0)
        high = others.max(0)

        def read(rows: Array) -> dict[str, Array]:
            inputs = as_floats(data.pool[0][rows])
            labels = data.pool[1][rows]

            def blended(step: tuple[Array, Array]) -> Array:
                index, share = step
                partners = others[(rows * len(BLENDS) + index) % len(others)]
                return network.apply(variables, (1 - share) * inputs + share * partners)

            logits = jax.lax.map(blended, (jnp.arange(len(BLENDS)), jnp.array(BLENDS)))
            draw = jax.random.uniform(jax.random.fold_in(key, rows[0]), inputs.shape)
            random_logits = network.apply(variables, low + (high - low) * draw)
            released = self.defense.release(logits[0], random_logits)
            return {
                "released": log_odds(jnp, released, labels)[:, None],
                "label_only": (logits.argmax(-1) == labels).mean(0)[:, None],
            }

        return trees.in_batches(read, jnp.arange(trees.length(data.pool)), BATCH_SIZE)

    def passes(self) -> float:
        return 6.0


class QueryWeights(Procedure):
    """Reads the pool as an attacker who holds the weights and knows the mask.

    `gradient` is minus the log of each record's gradient norm on the masked weights, and `refit`
    is φ once those weights alone have been trained on the known non-members. A model with no mask
    needs no recipe, and gives only `gradient`, on all weights.
    """

    recipe: Recipe | None = None
    query: Query | None = None  # What reads φ, unless the model is a classifier.

    def __call__(self, key: Array, network: Network, data: Data, model: Model) -> dict[str, Array]:
        variables = model["variables"]
        mask = model["mask"] if self.recipe else None
        apply_fn = network.apply_fn(variables)
        params = variables["params"]

        def loss(params: PyTree, example: Examples) -> Array:
            return losses.ordinary(apply_fn(params, example[0][None])[0], example[1])

        @precision.full()
        def squared_norms(batch: Examples) -> Array:
            gradients = ExampleGradients.of(loss, params, batch, network.vector_layers(params))
            return gradients.squared_norms(mask)

        squares = trees.in_batches(squared_norms, data.pool, 32)
        read = {"gradient": -jnp.log(jnp.maximum(squares, 1e-30))[:, None] / 2}
        if self.recipe:
            others = masks.frozen_weights(mask, "critical")
            refitted = train(key, network, self.recipe, variables, data.known, data.known, others)
            read["refit"] = (self.query or Query()).read(network, refitted, data.pool)[""]
        return read

    def reads_mask(self) -> bool:
        return self.recipe is not None

    def passes(self) -> float:
        return 4.0 + (self.recipe.passes() / 2 if self.recipe else 0)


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
