"""The one training loop, which every defense runs in.

A `Recipe` says how to train, and a `Trainer` takes any stretch of its steps. The changes to images
at the end serve both augmentation and the queries that allow for it.
"""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct

from entangle import masks
from entangle.defenses.base import Defense, Step
from entangle.directions import Subspaces
from entangle.engine.stages import Epochs, Rows, in_rounds
from entangle.models.network import Network, split_state
from entangle.numerics import trees
from entangle.numerics.muon import muon
from entangle.types import Array, Examples, PyTree, Scalar, Variables

MakeOptimizer = Callable[[Callable[[Array], Array]], optax.GradientTransformation]


def named_optimizer(name: str) -> Callable[..., optax.GradientTransformation]:
    """Returns our Muon or one of optax's optimizers, and raises `LookupError` for other names."""
    make = muon if name == "muon" else getattr(optax, name, None)
    accepted = inspect.signature(make).parameters if inspect.isfunction(make) else {}
    if not make or next(iter(accepted), None) != "learning_rate":
        raise LookupError(f"No optimizer is named {name!r}.")
    return make


class Recipe(struct.PyTreeNode):
    """How to train. The numbers are traced, so only a static field's change compiles anew.

    Attributes:
        optimizer: `"muon"`, the name of an optax optimizer, or a function from a learning-rate
            schedule to a transformation.
        momentum: Passed to a named optimizer, if given.
        weight_decay: Passed to a named optimizer that takes it, or else added to the gradient.
        augment: Whether images are cropped and flipped at random.
        on_reference: Tells a procedure to train on the known non-members in place of the members.
        class_weights: By class, the factor on a record's gradient.
        cuts: If given, the learning rate stays constant, and falls to a tenth at each of these
            shares of the run.
        sizes: As in `Step`. The steps, the schedule and the sampling then follow from these.
    """

    defense: Defense
    epochs: int
    learning_rate: Scalar
    batch_size: int = struct.field(pytree_node=False)
    optimizer: str | MakeOptimizer = struct.field(pytree_node=False, default="sgd")
    momentum: float | None = None
    weight_decay: float | None = None
    augment: bool | None = struct.field(pytree_node=False, default=None)
    on_reference: bool | None = struct.field(pytree_node=False, default=None)
    class_weights: tuple[float, ...] | None = struct.field(pytree_node=False, default=None)
    cuts: tuple[float, ...] | None = struct.field(pytree_node=False, default=None)
    sizes: tuple[int, int] | None = struct.field(pytree_node=False, default=None)

    def weighted(self, logits: Array, targets: Array) -> Array:
        """Returns the same logits, with each record's gradient scaled by its class's weight.

        Weighting the gradient and not the loss works for any defense's loss.
        """
        if self.class_weights is None:
            return logits
        weights = jnp.array(self.class_weights)
        fixed = jax.lax.stop_gradient(logits)
        by_record = targets @ weights if targets.shape == logits.shape else weights[targets]
        return fixed + by_record[:, None] * (logits - fixed)

    def passes(self) -> float:
        """Its cost in epochs of plain training, roughly."""
        return self.epochs * self.defense.cost

    def rate_at(self, step: Array, total: Scalar) -> Array:
        """The learning rate at one of so many steps: on a cosine, or by the `cuts`."""
        if self.cuts is None:
            return self.learning_rate * (1 + jnp.cos(jnp.pi * step / total)) / 2
        return self.learning_rate * 0.1 ** (step >= jnp.round(jnp.array(self.cuts) * total)).sum()

    def transformation(self, steps_per_epoch: int) -> optax.GradientTransformation:
        """The optimizer, under a schedule that spans the whole run."""
        total = jnp.maximum(self.epochs * steps_per_epoch, 1)

        def schedule(step: Array) -> Array:
            return self.rate_at(step, total)

        if callable(self.optimizer):
            return self.optimizer(schedule)
        make = named_optimizer(self.optimizer)
        options = {} if self.momentum is None else {"momentum": self.momentum}
        if self.weight_decay is None:
            return make(schedule, **options)
        if "weight_decay" in inspect.signature(make).parameters:
            return make(schedule, weight_decay=self.weight_decay, **options)
        return optax.chain(optax.add_decayed_weights(self.weight_decay), make(schedule, **options))


class TrainingState(NamedTuple):
    """All that one step of training hands to the next."""

    params: PyTree
    collections: Variables
    moments: optax.OptState

    @property
    def variables(self) -> Variables:
        return {**self.collections, "params": self.params}


class Trainer:
    """One training run, which can stop after any step and go on to the same weights.

    It holds still what is `frozen`: a mask's weights, or some `Subspaces`. `people` and `forgotten`
    are as in `Step`.

    Attributes:
        steps: How many steps the whole run takes.
    """

    def __init__(
        self,
        key: Array,
        network: Network,
        recipe: Recipe,
        members: Examples,
        reference: Examples,
        frozen: PyTree = None,
        people: Rows | None = None,
        forgotten: Examples | None = None,
    ):
        self._key = key
        self._network = network
        self._recipe = recipe
        self._people = people
        self._forgotten = jax.tree.map(jnp.asarray, forgotten)
        self._members, self._reference = jax.tree.map(jnp.asarray, (members, reference))
        self._records = recipe.sizes[0] if recipe.sizes else trees.length(members)
        self._batch_size = min(recipe.batch_size, self._records)
        self._optimizer = recipe.transformation(self._records // self._batch_size)
        if isinstance(frozen, Subspaces):
            self._optimizer = frozen.freeze(self._optimizer)
        elif frozen is not None:
            self._optimizer = masks.freeze(self._optimizer, frozen)
        self._steps_per_epoch = len(jax.eval_shape(self._draw, key))
        self.steps = recipe.epochs * self._steps_per_epoch

    def begin(self, variables: Variables) -> TrainingState:
        """Returns the state before the first step."""
        defense = self._recipe.defense
        if type(defense).with_sinks is not Defense.with_sinks:  # Tracing a deep model is slow.
            outputs = jax.eval_shape(self._network.apply, variables, self._members[0]).shape
            variables = defense.with_sinks(variables, outputs)
        params, collections = split_state(variables)
        return TrainingState(params, collections, self._optimizer.init(params))

    def end(self, state: TrainingState) -> Variables:
        """Returns the trained network."""
        return self._recipe.defense.without_sinks(state.variables)

    def epochs(self, within: Callable[[PyTree], TrainingState] = lambda state: state) -> Epochs:
        """Describes the run for its curves. `within` finds its state in that of a whole loop."""
        steps = self._steps_per_epoch
        size = self._batch_size
        return Epochs(steps, steps * size, size, lambda state: self.end(within(state)))

    def advance(self, state: TrainingState, first: Scalar, last: Scalar) -> TrainingState:
        """Takes the steps from `first` up to, but not including, `last`."""

        def run_epoch(epoch: Array, start: Array, stop: Array, state: PyTree) -> PyTree:
            draw_key, steps_key = jax.random.split(jax.random.fold_in(self._key, epoch))
            batches = self._draw(draw_key)
            keys = jax.random.split(steps_key, len(batches))
            return jax.lax.fori_loop(
                start, stop, lambda i, state: self._step(state, keys[i], epoch, batches[i]), state
            )

        return in_rounds(run_epoch, self._steps_per_epoch, first, last, state)

    def _draw(self, key: Array) -> Array:
        return self._recipe.defense.draw(key, self._records, self._batch_size)

    def _step(self, state: TrainingState, key: Array, epoch: Array, drawn: Array) -> TrainingState:
        params, collections, moments = state
        step = Step(
            key=key,
            epoch=epoch,
            batch_size=self._batch_size,
            members=self._members,
            reference=self._reference,
            forward=self._forward,
            vector_layers=self._network.vector_layers(params),
            people=self._people,
            weighted=self._recipe.weighted,
            sizes=self._recipe.sizes,
            forgotten=self._forgotten,
        )
        gradient, collections = self._recipe.defense.gradient(step, params, collections, drawn)
        updates, moments = self._optimizer.update(gradient, moments, params)
        return TrainingState(optax.apply_updates(params, updates), collections, moments)

    def _forward(
        self, params: PyTree, collections: Variables, inputs: Array, key: Array
    ) -> tuple[Array, Variables]:
        if self._recipe.augment:
            crop_key, key = jax.random.split(key)
            inputs = crop_and_flip(crop_key, inputs)
        return self._network.apply_training(params, collections, inputs, key)


def train(
    key: Array,
    network: Network,
    recipe: Recipe,
    variables: Variables,
    members: Examples,
    reference: Examples,
    frozen: PyTree = None,
    people: Rows | None = None,
) -> Variables:
    """Trains from `variables` to the end, in one compiled loop. See `Trainer`."""
    trainer = Trainer(key, network, recipe, members, reference, frozen, people)
    return trainer.end(trainer.advance(trainer.begin(variables), 0, trainer.steps))


def reestimate_statistics(
    key: Array, network: Network, variables: Variables, inputs: Array, batch_size: int
) -> Variables:
    """Replaces BatchNorm's running statistics with their mean over one pass, for any momentum."""
    params, state = split_state(variables)
    if "batch_stats" not in state:
        return variables
    old = state["batch_stats"]

    def updated_from(fill: float, rows: Array) -> PyTree:
        start = {**state, "batch_stats": optax.tree.full_like(old, fill)}
        return network.apply_training(params, start, inputs[rows], key)[1]["batch_stats"]

    # An update is momentum × old + (1 - momentum) × batch, so two of them reveal the momentum.
    inputs = jnp.asarray(inputs)
    batches = Defense().draw(key, len(inputs), min(batch_size, len(inputs)))
    from_zero = jax.lax.map(lambda rows: updated_from(0, rows), batches)

    def solve(old: Array, from_one: Array, from_zero: Array) -> Array:
        weight = 1 - (from_one - from_zero[0])
        return jnp.where(weight > 1e-6, from_zero.mean(0) / weight, old)

    fresh = jax.tree.map(solve, old, updated_from(1, batches[0]), from_zero)
    return {**variables, "batch_stats": fresh}


def crop_and_flip(key: Array, images: Array) -> Array:
    """Shifts each image by up to an eighth of its size, filling with black, and mirrors half."""
    count, height, width, _ = images.shape
    margin = min(height, width) // 8
    padded = jnp.pad(images, ((0, 0), (margin, margin), (margin, margin), (0, 0)))
    shift_key, flip_key = jax.random.split(key)
    shifts = jax.random.randint(shift_key, (count, 2), 0, 2 * margin + 1)

    def crop(image: Array, shift: Array) -> Array:
        return jax.lax.dynamic_slice(image, (shift[0], shift[1], 0), images.shape[1:])

    cropped = jax.vmap(crop)(padded, shifts)
    flips = jax.random.bernoulli(flip_key, shape=(count, 1, 1, 1))
    return jnp.where(flips, mirror(cropped), cropped)


def mirror(images: Array) -> Array:
    """Flips a batch of images left to right."""
    return images[:, :, ::-1]


def shift(images: Array, pixels: Array) -> Array:
    """Moves a batch of images down and to the right, repeating the edge that comes into view."""
    down, across = (jnp.clip(jnp.arange(size) - pixels, 0, size - 1) for size in images.shape[1:3])
    return images[:, down][:, :, across]
