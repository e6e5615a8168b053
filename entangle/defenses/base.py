"""The contract of a defense."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import jax
import numpy as np

from entangle.components import FILLED_IN, Component
from entangle.numerics import losses, trees
from entangle.results import Guarantee
from entangle.types import Array, Examples, PyTree, Variables


class Step(NamedTuple):
    """What the training loop hands a defense for one step.

    Attributes:
        key: Randomness for this step.
        epoch: The epoch, counted from 0.
        batch_size: How many records a batch has.
        members: The whole training set, as `(inputs, targets)`.
        reference: The known non-members, as `(inputs, labels)`.
        forward: `forward(params, state, inputs, key) -> (logits, state)` runs the model in
            training mode, on augmented inputs if the config asks for them.
        vector_layers: The dense layers whose gradient for one example is an outer product.
        people: With `data.group`, `[people, most rows]`: each member's rows, padded with -1.
        weighted: `weighted(logits, targets)` applies any class weights to the logits' gradient.
        sizes: The numbers of records and of people to assume, if the true ones must not show.
        forgotten: In an arm with `forget=True`, the records to forget. `members` has the rest.
    """

    key: Array
    epoch: Array
    batch_size: int
    members: Examples
    reference: Examples
    forward: Callable[[PyTree, Variables, Array, Array], tuple[Array, Variables]]
    vector_layers: tuple[str, ...] = ()
    people: Array | np.ndarray | None = None
    weighted: Callable[[Array, Array], Array] = lambda logits, _: logits
    sizes: tuple[int, int] | None = None
    forgotten: Examples | None = None


class TrainingRun(NamedTuple):
    """What a defense is about to train, and for how long.

    Attributes:
        classes: How many outputs the model has.
        records: How many records it trains on.
        batch_size: How many records a batch has.
        steps: How many steps the whole training takes.
        has_batch_norm: Whether the model keeps batch statistics.
        people: How many people those records belong to, if that is known.
        hidden_layers: The paths of each hidden dense layer, and of the one that reads its units.
        preprocessing_noise: For a model that is published with an ε, the noise multiplier of the
            Gaussian mechanism that gave its preprocessing, and also `records` and `people`.
        has_images: Whether the records are images.
        calibration_noise: If a private calibration follows, its noise multiplier.
    """

    classes: int
    records: int
    batch_size: int
    steps: int
    has_batch_norm: bool = False
    people: int | None = None
    hidden_layers: tuple[tuple[str, str], ...] = ()
    preprocessing_noise: float | None = None
    has_images: bool = False
    calibration_noise: float | None = None

    @property
    def other_noise(self) -> tuple[float | None, float | None]:
        """The noise multipliers of what an ε must pay for before the training, and after it."""
        return self.preprocessing_noise, self.calibration_noise


class Teacher(NamedTuple):
    """The models whose logits a defense learns from.

    Attributes:
        folds: If given, the members are cut into this many folds, and each is labeled by a model
            that trained on the others. If not, the base model labels the reference set.
        epochs: How long each fold's model trains, by default as long as the base model.
    """

    folds: int | None = None
    epochs: int | None = None


class Ensemble(NamedTuple):
    """Teachers that a defense can ask about any inputs. Its `training_set` gets a `Taught`.

    Attributes:
        folds: How many there are. Each leaves out one fold of the members, unless it is alone.
        epochs: How long each trains, by default as long as the base model.
        with_reference: Whether they train on the reference set too.
    """

    folds: int = 1
    epochs: int | None = None
    with_reference: bool = False


class Taught(NamedTuple):
    """A trained `Ensemble`.

    Attributes:
        logits: `logits(inputs)` returns the mean of the teachers' logits.
        key: Randomness that belongs to this model, for making up inputs.
    """

    logits: Callable[[Array], Array]
    key: Array


class Defense(Component):
    """A way of training that is meant to leak less about the training set.

    Subclass it, list its settings as fields, and override what differs from plain training. Most
    defenses override only `loss`. The methods run under `jax.jit`, where `float` fields are traced.

    Attributes:
        uses_reference: Set it on the class if the defense trains on the reference set. Those
            records then get an audit of their own.
        cost: Roughly how many plain steps one of its steps costs.
        example_loss: The task's ordinary loss, `example_loss(logits, target)`, for one record.

    Example:
        >>> import entangle, jax.numpy as jnp
        >>> class SmallLogits(entangle.Defense):
        ...     strength: float = 0.01
        ...     def loss(self, logits, targets, epoch):
        ...         plain = super().loss(logits, targets, epoch)
        ...         return plain + self.strength * jnp.mean(logits**2)
        >>> arm = entangle.arm("scratch", defense=SmallLogits, strength=(0.01, 0.1))
    """

    uses_reference: ClassVar[bool] = False
    cost: ClassVar[float] = 1.0

    example_loss: Callable[[Array, Array], Array] = dataclasses.field(
        default=losses.ordinary, kw_only=True, repr=False, metadata=FILLED_IN
    )

    def loss(self, logits: Array, targets: Array, epoch: Array) -> Array:
        """Returns the loss of a batch, as one number.

        Args:
            logits: `[batch, classes]`, or `[batch, positions, vocabulary]` for texts. A
                regression has `[batch, 1]` predictions, and standardized `[batch]` targets.
            targets: `[batch]` labels, or `[batch, positions]` tokens, which are negative for
                padding and for a chat's prompts.
            epoch: The epoch, counted from 0.
        """
        return jax.vmap(self.example_loss)(logits, targets).mean()

    def gradient(
        self, step: Step, params: PyTree, state: Variables, drawn: Array
    ) -> tuple[PyTree, Variables]:
        """Returns the gradient for one batch from `draw`, and the model's updated state."""
        inputs, targets = trees.take(step.members, drawn)

        def objective(params: PyTree) -> tuple[Array, Variables]:
            logits, updated = step.forward(params, state, inputs, step.key)
            return self.loss(step.weighted(logits, targets), targets, step.epoch), updated

        return jax.grad(objective, has_aux=True)(params)

    def draw(self, key: Array, records: int, batch_size: int) -> Array:
        """Returns one epoch's batches as `[steps, batch_size]` rows of the training set."""
        steps = records // batch_size
        return jax.random.permutation(key, records)[: steps * batch_size].reshape(steps, -1)

    def training_set(self, members: Examples, reference: Examples, taught: PyTree) -> Examples:
        """Returns the `(inputs, targets)` to train on.

        `taught` is a `Teacher`'s logits, a `Taught` for an `Ensemble`, and else None.
        """
        return members

    def with_sinks(self, variables: Variables, outputs: tuple[int, ...]) -> Variables:
        """Returns the variables to start from, with any collection that only training needs.

        That is a dictionary of arrays, which `gradient` finds in its `state`. `outputs` is the
        shape of the training set's logits.
        """
        return variables

    def without_sinks(self, variables: Variables) -> Variables:
        """Returns the trained variables as they ship, shaped like the plain network's."""
        return variables

    def release(self, logits: Array, random_logits: Array) -> Array:
        """Returns what the model's users see, given also its logits on as many random inputs.

        It must keep the predicted class. The audit attacks these logits as well as the raw ones.
        """
        return logits

    def check(self, run: TrainingRun) -> None:
        """Raises a `ValueError` if the settings cannot work. A study calls it before it trains."""

    def teacher(self) -> Teacher | Ensemble | None:
        """Says which models must label the data first, if any."""
        return None

    def calibrated(self, run: TrainingRun) -> Self:
        """Returns the same defense, with any number that follows from the run filled in."""
        return self

    def guarantee(self, run: TrainingRun) -> Guarantee | None:
        """Returns the differential privacy that it proves for the run, if any."""
        return None

    @property
    def masks_outputs(self) -> bool:
        """Whether `release` is overridden. The audit then attacks the released outputs too."""
        return type(self).release is not Defense.release
