"""The step of the method that resets some of a trained model's weights, and then fine-tunes."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from flax import struct

from entangle import directions, masks, procedures
from entangle.components import FILLED_IN, Component
from entangle.engine.stages import Data, Loop, LoopProcedure, Model
from entangle.engine.train import Trainer, reestimate_statistics
from entangle.errors import UsageError
from entangle.models.network import Network, mismatch
from entangle.numerics import trees
from entangle.scorers import ScoreInputs, ScoringData
from entangle.types import Array, Json, PyTree, Scalar, Variables

#: Apart from the streams of the epochs, which count from 0, and from that of a teacher's inputs.
_TURN_STREAM = 2**31 - 2
_RESET_STREAM = 2**31 - 3


@dataclasses.dataclass(frozen=True)
class ResetInputs(ScoreInputs):
    """What a reset is given about one trained model: all that a score is, and its result.

    With `to_epoch`, `init_params` and `init_apply_fn` are those after that epoch.

    Attributes:
        scores: The arm's score of each weight.
        mask: True for the weights that the arm's `rate` and `granularity` choose by those.
    """

    scores: PyTree
    mask: PyTree


def rewind_masked(
    given: ResetInputs, distance: Scalar = 1.0, train: str = "rest"
) -> tuple[PyTree, PyTree]:
    """Our own reset. Removal and pruning give it zeros to go back to."""
    params = masks.rewind(given.params, given.init_params, given.mask, distance=distance)
    return params, masks.frozen_weights(given.mask, train)


class OwnReset(Component):
    """A user's function from a `ResetInputs` to new weights and those of them to freeze."""

    function: Callable[[ResetInputs], tuple[PyTree, PyTree]] = dataclasses.field(metadata=FILLED_IN)
    name: str = dataclasses.field(metadata=FILLED_IN)

    def __call__(self, given: ResetInputs) -> tuple[PyTree, PyTree]:
        """Returns the weights in their old types, and one flag for each."""
        result = self.function(given)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise UsageError(f"The reset {self.name} must return a pair, (params, frozen).")
        params, frozen = result
        cause = mismatch(given.params, params)
        if cause:
            raise UsageError(
                f"The reset {self.name} has the wrong shape: {cause}. Return a pytree shaped like "
                "given.params."
            )
        params = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), params, given.params)
        return params, self._for_each_weight(frozen, params)

    def _for_each_weight(self, frozen: PyTree, params: PyTree) -> PyTree:
        try:
            frozen = jax.tree.broadcast(frozen, params)
            trees.check_alike(params, frozen, "frozen", flags=True)
            is_mask = all(jnp.result_type(flags) == jnp.bool_ for flags in jax.tree.leaves(frozen))
        except (TypeError, ValueError):
            is_mask = False
        if not is_mask:
            raise UsageError(
                f"The reset {self.name} must return, as frozen, booleans shaped like given.params. "
                "One True or False may stand for an array, a subtree or the whole."
            )
        return jax.tree.map(lambda flags, w: jnp.broadcast_to(flags, w.shape), frozen, params)


class Rewind(procedures.Training):
    """Resets the weights at one end of a ranking, then fine-tunes.

    Attributes:
        count: How many weights to reset.
        train: Whether the `"rest"` are fine-tuned, the reset `"critical"` ones, or `"all"`.
        to_zero: Reset to zero instead of θ₀, as removal and pruning do.
        lowest: Reset the lowest scores instead of the highest, as pruning does.
        distance: How much of the way they go, if not all of it.
        granularity: As in `top_fraction`, unless single weights are chosen.
        rate: With a granularity, the share that `count` was rounded from.
        reset: A user's reset, in place of ours.
        turn: If it follows other arms or rounds, a number that sets its randomness apart.
    """

    count: int
    train: str = struct.field(pytree_node=False, default="rest")
    to_zero: bool = False
    lowest: bool = False
    distance: float | None = None
    granularity: str | None = struct.field(pytree_node=False, default=None)
    rate: float | None = None
    reset: OwnReset | None = None
    turn: int | None = None

    @property
    def has_mask(self) -> bool:
        return self.count > 0

    def users_code(self) -> str | None:
        reset = f"the reset {self.reset.name}" if self.reset else None
        return " or ".join(filter(None, [reset, super().users_code()])) or None

    def loop(
        self,
        key: Array,
        network: Network,
        data: Data,
        initial: Model,
        base: Model,
        ranking: PyTree = None,
        teacher: PyTree = None,
        origin: Model | None = None,
    ) -> Loop:
        """`origin` is the model to go back to, if that is not `initial`."""
        key = _key_of_turn(key, self.turn)
        records = self._training_set(key, network, data, initial, teacher)
        people = self._people(data)

        def trainer(frozen: PyTree) -> Trainer:
            return Trainer(
                key, network, self.recipe, records, data.known, frozen, people, data.forgotten
            )

        def begin() -> PyTree:
            given = reset_inputs(
                jax.random.fold_in(key, _RESET_STREAM),
                network,
                ScoringData(data.members, data.known, data.forgotten),
                self._destination((origin or initial)["variables"]),
                base["variables"],
                ranking,
                None if ranking is None else self._mask(ranking),
            )
            params, mask, frozen = self._reset(given)
            training = trainer(frozen).begin({**base["variables"], "params": params})
            # What a plain rewind freezes follows from the mask, so the state need not hold it.
            return mask, training, frozen if self.reset or mask is None else None

        def advance(state: PyTree, first: Scalar, last: Scalar) -> PyTree:
            mask, training, frozen = state
            is_plain = not (self.reset or mask is None)
            tuning = trainer(masks.frozen_weights(mask, self.train) if is_plain else frozen)
            return mask, tuning.advance(training, first, last), frozen

        def end(state: PyTree) -> Model:
            mask, training, _ = state
            tuned = trainer(None).end(training)
            tuned = reestimate_statistics(key, network, tuned, records[0], self.recipe.batch_size)
            return {"variables": tuned} if mask is None else {"variables": tuned, "mask": mask}

        epochs = trainer(None).epochs(lambda state: state[1])
        return Loop(trainer(None).steps, begin, advance, end, epochs)

    def _reset(self, given: ResetInputs) -> tuple[PyTree, PyTree, PyTree]:
        """Returns the new weights, the mask of those that were reset, and what to freeze."""
        if self.reset:
            params, frozen = self.reset(given)
            return params, _were_reset(given, params), frozen
        distance = 1.0 if self.distance is None else self.distance
        params, frozen = rewind_masked(given, distance, self.train)
        return params, given.mask, frozen

    def _mask(self, ranking: PyTree) -> PyTree:
        def signed(scores: Array) -> Array:
            return scores if scores.dtype == bool else jnp.where(self.lowest, -scores, scores)

        scores = jax.tree.map(signed, ranking)
        if self.granularity and self.rate is not None:
            return masks.top_fraction(scores, self.rate, granularity=self.granularity)
        return masks.top_count(scores, self.count)

    def _destination(self, variables: Variables) -> Variables:
        params = jax.tree.map(lambda w: jnp.where(self.to_zero, 0, w), variables["params"])
        return {**variables, "params": params}


class RewindDirections(Rewind):
    """Rewinds the `count` weakest directions of the kernels' inputs. It has no score or mask."""

    @property
    def has_mask(self) -> bool:
        return False

    def passes(self) -> float:
        return super().passes() + 1

    def _reset(self, given: ResetInputs) -> tuple[PyTree, PyTree, PyTree]:
        inputs, _ = given.data.reference if self.recipe.on_reference else given.data.members
        layers = directions.spectra(given.key, given.apply_fn, given.params, inputs)
        change = optax.tree.sub(given.params, given.init_params)
        weak = directions.weakest(layers, change, self.count)
        params = optax.apply_updates(given.init_params, weak.removed_from(change))
        return params, None, weak if self.train == "rest" else None


class StopEarly(LoopProcedure):
    """Gives the model that a training has after some epoch of its whole schedule.

    Its stage must be of the same kind as that training's, so that it draws the same batches.
    """

    training: procedures.Train
    epoch: int

    def loop(self, key: Array, network: Network, data: Data, **earlier: PyTree) -> Loop:
        whole = self.training.loop(key, network, data, **earlier)
        return Loop(
            steps=whole.steps // self.training.recipe.epochs * self.epoch,
            begin=whole.begin,
            advance=whole.advance,
            end=lambda state: {"variables": whole.end(state)["variables"]},
        )

    def passes(self) -> float:
        return self.training.recipe.replace(epochs=self.epoch).passes()

    def users_code(self) -> str | None:
        return self.training.users_code()


class ScoreAgain(procedures.Score):
    """Scores a model that other arms or rounds made, with randomness that they did not have."""

    turn: int = 1

    @property
    def fingerprint(self) -> Json:
        """Stands for it in a stage's key."""
        return {**super().fingerprint, "turn": self.turn}

    def __call__(
        self, key: Array, network: Network, data: Data, initial: Model, base: Model
    ) -> PyTree:
        return super().__call__(_key_of_turn(key, self.turn), network, data, initial, base)


def reset_inputs(
    key: Array,
    network: Network,
    records: ScoringData,
    origin: Variables,
    trained: Variables,
    scores: PyTree,
    mask: PyTree,
) -> ResetInputs:
    """Returns what a reset is given, to take `trained` back toward `origin`."""
    functions = network.apply_fn(trained), network.apply_fn(origin)
    return ResetInputs(trained["params"], origin["params"], key, records, *functions, scores, mask)


def _key_of_turn(key: Array, turn: Scalar | None) -> Array:
    """Stages of one kind share a key, and a chain of them must not repeat its masks or noise."""
    return key if turn is None else jax.random.fold_in(jax.random.fold_in(key, _TURN_STREAM), turn)


def _were_reset(given: ResetInputs, params: PyTree) -> PyTree:
    """Marks the weights that a reset changed, and the chosen ones that had no way to go."""
    return jax.tree.map(
        lambda new, old, origin, chosen: (new != old) | (chosen & (new == origin)),
        params,
        given.params,
        given.init_params,
        given.mask,
    )
