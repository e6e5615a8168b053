"""The scores as values that a study can take. The functions behind ours are in `scores`."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp
from flax import struct

from entangle import scores
from entangle.components import AMOUNT, COUNT, FILLED_IN, FLAG, FRACTION, Component, Trait, one_of
from entangle.errors import UsageError
from entangle.numerics import losses, saliency, trees
from entangle.types import ApplyFn, Array, Examples, PyTree


class ScoringData:
    """The records that a score may read.

    Attributes:
        input_shape: The shape of one record's input.
    """

    def __init__(self, members: Examples, reference: Examples, forgotten: Examples | None = None):
        self._sets = {"members": members, "reference": reference}
        self._forgotten = forgotten
        self.input_shape: tuple[int, ...] = members[0].shape[1:]
        #: Which of the sets were asked for. `protect` refuses a score that needs a missing one.
        self.sets_read: set[str] = set()

    @property
    def members(self) -> Examples:
        """The model's training set, as `(inputs, labels)`. With `forget=True`, what is retained."""
        return self._read("members")

    @property
    def reference(self) -> Examples:
        """Records that the model never trained on, as `(inputs, labels)`."""
        return self._read("reference")

    @property
    def forgotten(self) -> Examples:
        """With `forget=True`, the records that the model trained on and is to forget."""
        if self._forgotten is None:
            raise UsageError("Only an arm with forget=True has given.data.forgotten. Add that.")
        return self._forgotten

    def _read(self, name: str) -> Examples:
        self.sets_read.add(name)
        return self._sets[name]


@dataclasses.dataclass(frozen=True)
class ScoreInputs:
    """What a score is given about one trained model.

    Attributes:
        params: The trained weights.
        init_params: The weights that training started from.
        key: Randomness that belongs to this model.
        data: Its members, and known non-members.
        apply_fn: `apply_fn(params, inputs)` returns a batch's logits in evaluation mode.
        init_apply_fn: The same, with the batch statistics from before training.
    """

    params: PyTree
    init_params: PyTree
    key: Array
    data: ScoringData
    apply_fn: ApplyFn
    init_apply_fn: ApplyFn


class Score(Component):
    """Gives every weight a number, so that the highest can be rewound.

    Any function of a `ScoreInputs` serves as a score. Subclass this for one with settings, which an
    arm can then sweep as `score_NAME`. Either runs under `jax.jit`.

    Attributes:
        cost: Roughly how many epochs of plain training it costs.
        uses_reference: Set it on the class if the score reads the reference set's labels. Those
            records then get an audit of their own.

    Example:
        >>> import entangle, jax
        >>> class Growth(entangle.Score):
        ...     floor: float = 0.01
        ...     def __call__(self, given):
        ...         ratio = lambda now, then: abs(now) / (abs(then) + self.floor)
        ...         return jax.tree.map(ratio, given.params, given.init_params)
        >>> arm = entangle.arm("rewind", score=Growth, score_floor=(0.01, 0.1))
    """

    cost: ClassVar[float] = 0.0
    uses_reference: ClassVar[bool] = False

    def __call__(self, given: ScoreInputs) -> PyTree:
        """Returns one score for each weight, in a pytree shaped like `given.params`."""
        raise NotImplementedError("a score must define __call__(self, given)")

    def leaving_out(self, values: PyTree) -> PyTree:
        """Puts an array of False in place of each array whose weights are never to be picked."""
        return values


class FunctionScore(Score):
    """A plain function, as a score with no settings."""

    function: Callable[[ScoreInputs], PyTree] = dataclasses.field(metadata=FILLED_IN)

    def __call__(self, given: ScoreInputs) -> PyTree:
        return self.function(given)


class _BuiltIn(Score):
    """One of our scores. A study has checked its model and targets, so these check nothing.

    Attributes:
        skip_biases: Whether the biases are left out, so that they are never picked.
    """

    skip_biases: Annotated[bool | None, FLAG] = dataclasses.field(default=None, kw_only=True)

    def leaving_out(self, values: PyTree) -> PyTree:
        return trees.without_biases(values) if self.skip_biases else values


class _FromGradients(_BuiltIn):
    batch_size: Annotated[int, COUNT] = 256
    reduce: Annotated[scores.Reduce, one_of("batch", "example")] = "batch"
    chunk_size: Annotated[int, COUNT] = 16

    def ignored_settings(self) -> tuple[str, ...]:
        return ("chunk_size",) if self.reduce == "batch" else ()

    @property
    def _chunks(self) -> int | None:
        return self.chunk_size if self.reduce == "example" else None


class Privacy(_FromGradients):
    """How much a weight tells members from non-members, as in `privacy_scores`.

    Attributes:
        steps: How many steps of unlearning the score is summed over.
        unlearning: λ, the share of the loss that unlearns.
        learning_rate: The size of those steps.
        batch_size: How many records a step takes from each set.
        reduce: Whether the absolute value is taken of each `batch`, or of each `example`.
        chunk_size: With `reduce="example"`, how many gradients are held at once.
        kl_direction: `forward`, the default, is KL(initial model ‖ copy). Or `reverse`.
    """

    cost = 5.0

    steps: Annotated[int, COUNT] = struct.field(pytree_node=True, default=30)
    unlearning: Annotated[float, FRACTION] = 0.7
    learning_rate: Annotated[float, AMOUNT] = 0.01
    kl_direction: Annotated[scores.Direction | None, one_of("forward", "reverse")] = None

    def __call__(self, given: ScoreInputs) -> PyTree:
        keep = saliency.Supervised(given.apply_fn)
        forget = saliency.Divergence(
            given.apply_fn, given.init_apply_fn, is_reversed=self.kl_direction == "reverse"
        )
        return saliency.unlearn(
            given.key,
            saliency.Unlearning(keep, forget, self.batch_size, self._chunks),
            given.params,
            given.init_params,
            (given.data.members, given.data.reference[0]),
            self.steps,
            self.unlearning,
            self.learning_rate,
        )


class Learnability(_FromGradients):
    """How much the model needs a weight, as in `learnability_scores`."""

    cost = 1.0

    def __call__(self, given: ScoreInputs) -> PyTree:
        sums, _ = saliency.total(
            given.key,
            saliency.Supervised(given.apply_fn),
            given.params,
            given.data.members,
            self.batch_size,
            saliency.Saliency(self._chunks),
        )
        return sums


class Gap(_BuiltIn):
    """How far rewinding a weight closes the gap in the audit's signal, as in `gap_scores`.

    Attributes:
        batch_size: How many records are read at a time.
    """

    cost = 2.0
    uses_reference = True

    batch_size: Annotated[int, COUNT] = 256

    def __call__(self, given: ScoreInputs) -> PyTree:
        return saliency.gap(
            saliency.Supervised(given.apply_fn, default=losses.signal),
            given.params,
            given.init_params,
            given.data.members,
            given.data.reference,
            self.batch_size,
        )


class Forgotten(_BuiltIn):
    """|Σ weight × gradient| over the records to forget, as in DEL (Torkzadehmahani et al. 2025)."""

    requires = (Trait.FORGOTTEN,)
    cost = 0.2

    batch_size: Annotated[int, COUNT] = 256

    def __call__(self, given: ScoreInputs) -> PyTree:
        loss_fn = saliency.Supervised(given.apply_fn)
        sums, _ = saliency.total(
            None,
            loss_fn,
            given.params,
            given.data.forgotten,
            self.batch_size,
            saliency.gradient_sum,
        )
        return jax.tree.map(lambda w, g: jnp.abs(w * g), given.params, sums)


class ForgottenGap(_BuiltIn):
    """How far rewinding a weight lowers the forgotten records' signal more than the others'."""

    requires = (Trait.FORGOTTEN,)
    cost = 1.0

    batch_size: Annotated[int, COUNT] = 256

    def __call__(self, given: ScoreInputs) -> PyTree:
        signal_fn = saliency.Supervised(given.apply_fn, default=losses.signal)
        sets = given.data.forgotten, given.data.members
        return saliency.gap(signal_fn, given.params, given.init_params, *sets, self.batch_size)


class Fisher(_BuiltIn):
    """The mean square of the members' gradients, which is the empirical Fisher information."""

    cost = 10.0

    def __call__(self, given: ScoreInputs) -> PyTree:
        loss_fn = saliency.Supervised(given.apply_fn)
        return saliency.fisher(loss_fn, given.params, given.data.members)


class Movement(_BuiltIn):
    """How far training moved a weight."""

    def __call__(self, given: ScoreInputs) -> PyTree:
        return scores.movement_scores(given.params, given.init_params)


class Magnitude(_BuiltIn):
    """How large a weight is."""

    def __call__(self, given: ScoreInputs) -> PyTree:
        return scores.magnitude_scores(given.params)


class SynFlow(_BuiltIn):
    """How strong the paths through a weight are, as in `synflow_scores`."""

    requires = (Trait.REAL_INPUTS,)

    def __call__(self, given: ScoreInputs) -> PyTree:
        ones = jnp.ones((1, *given.data.input_shape))
        return saliency.flow(given.apply_fn, given.params, ones)


class Random(_BuiltIn):
    """A random number for each weight: the control for every other score."""

    def __call__(self, given: ScoreInputs) -> PyTree:
        return scores.random_scores(given.key, given.params)


#: The names by which a config or a flag can choose ours. A score needs no entry here to be used.
SCORES: dict[str, type[Score]] = {
    "privacy": Privacy,
    "learnability": Learnability,
    "gap": Gap,
    "fisher": Fisher,
    "movement": Movement,
    "magnitude": Magnitude,
    "synflow": SynFlow,
    "random": Random,
    "forgotten": Forgotten,
    "forgotten_gap": ForgottenGap,
}
