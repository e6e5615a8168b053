"""Queries a finished model, keeping a few numbers a record."""

import functools

import jax
import jax.numpy as jnp
from flax import struct

from entangle import masks
from entangle.attacks.signals import log_odds, residual_signals
from entangle.defenses import Defense
from entangle.engine.procedure import Data, Model, Procedure
from entangle.engine.train import Recipe, mirror, train
from entangle.models.network import Network, as_floats
from entangle.numerics import losses, trees
from entangle.numerics.example_gradients import ExampleGradients
from entangle.types import Array, Examples, PyTree, Variables

SETS = ("pool", "reference", "test")
BATCH_SIZE = 64
#: How far the label-only attack moves each record toward some other record.
BLENDS = (0.0, 0.2, 0.3, 0.35, 0.4, 0.45, 0.5, 0.6)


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

    def passes(self) -> float:
        return 4.0 + (self.recipe.passes() / 2 if self.recipe else 0)
