"""DP-SGD (Abadi et al. 2016). Sampling, clipping and noise are here together, as ε assumes."""

import math
from collections.abc import Sequence
from typing import Annotated, Self, cast

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from entangle.components import AMOUNT, COUNT, POSITIVE, Rule, one_of
from entangle.defenses import accounting
from entangle.defenses.base import Defense, Step, TrainingRun
from entangle.errors import UsageError
from entangle.numerics import losses, trees
from entangle.numerics.example_gradients import ExampleGradients, at_least_float32
from entangle.numerics.randomness import normal
from entangle.results import Guarantee
from entangle.types import Array, PyTree, Variables

DEFAULT_EPSILON = 8.0
DELTA = Rule(float, "between 0 and 1", lambda x: 0 < x < 1)
#: The per-example gradients held at once stay below this many numbers.
_MOST_HELD = 2**28


class DPSGD(Defense):
    """Limits what any one record can change, and hides that in noise (Abadi et al. 2016).

    It is the only defense here with a proof: differential privacy at (ε, δ).

    Attributes:
        clip: The largest norm that one record's gradient may have.
        noise: The noise on the sum of the gradients, as a multiple of `clip`.
        epsilon: Sets the noise to the least that reaches this ε. Without either, ε is 8.
        delta: The δ of the guarantee.
        microbatch: How many examples to take at once. It changes neither the update nor ε.
        unit: What is sampled and clipped, and so what the ε protects: a `"row"`, or a `"person"`,
            whose gradient is the mean over their rows. With `data.group` it is a person by default.
    """

    cost = 2.0

    clip: Annotated[float, POSITIVE] = 1.0
    noise: Annotated[float | None, AMOUNT] = None
    epsilon: Annotated[float | None, POSITIVE] = None
    delta: Annotated[float, DELTA] = 1e-5
    microbatch: Annotated[int | None, COUNT] = None
    unit: Annotated[str | None, one_of("row", "person")] = None

    def check(self, run: TrainingRun) -> None:
        if run.has_batch_norm:
            raise UsageError(
                "DP-SGD cannot train a model with BatchNorm, which mixes the examples of a batch. "
                "Use GroupNorm (model.norm='group') or LayerNorm."
            )
        if self.noise is not None and self.epsilon is not None:
            raise UsageError("DP-SGD's noise follows from its epsilon. Set only one of them.")
        if self.unit == "person" and not run.people:
            raise UsageError(
                "DP-SGD with unit='person' must know whose row each member is. Set data.group, and "
                "train on the members."
            )
        require_small_delta(self.delta, run.records)

    def calibrated(self, run: TrainingRun) -> Self:
        with_unit = self.replace(unit=self.unit or "person") if run.people else self
        if self.noise is not None:
            return with_unit
        rate = run.batch_size / run.records
        target = self.epsilon or DEFAULT_EPSILON
        noise = accounting.noise_for(target, self.delta, rate, run.steps, *run.other_noise)
        return with_unit.replace(noise=noise, epsilon=None)

    def guarantee(self, run: TrainingRun) -> Guarantee:
        cls = type(self)
        proven = ("loss", "gradient", "draw", "training_set")
        changed = [name for name in proven if getattr(cls, name) is not getattr(DPSGD, name)]
        if changed and cls.guarantee is DPSGD.guarantee:
            raise UsageError(
                f"{cls.__name__} overrides DP-SGD's {changed[0]}, so DP-SGD's ε is not proven for "
                "it. Also override guarantee, and return None if it has no proof."
            )
        rate = run.batch_size / run.records
        noise = cast(float, self.noise)
        spent = accounting.epsilon(noise, self.delta, rate, run.steps, *run.other_noise)
        return Guarantee(
            epsilon=spent if math.isfinite(spent) else None,
            delta=self.delta,
            noise=noise,
            sampling_rate=rate,
            steps=run.steps,
            covers="training",
            unit=(self.unit or "row") if run.people else None,
            preprocessing_noise=run.preprocessing_noise,
            calibration_noise=run.calibration_noise,
        )

    def draw(self, key: Array, records: int, batch_size: int) -> Array:
        return jax.random.split(key, records // batch_size)  # `sample` turns each into a batch.

    def gradient(
        self, step: Step, params: PyTree, state: Variables, drawn: Array
    ) -> tuple[PyTree, Variables]:
        example_key, noise_key = jax.random.split(step.key)
        people = step.people if self.unit == "person" else None
        units = trees.length(step.members) if people is None else len(people)
        records, assumed_units = step.sizes or (trees.length(step.members), units)
        batch_size = step.batch_size
        expected = step.batch_size * assumed_units / records
        if people is not None:  # With several rows, a layer's gradient is no outer product.
            step = step._replace(vector_layers=(), batch_size=math.ceil(expected))
        microbatch = self.microbatch or _microbatch(step, params)
        rows, count = sample(drawn, records, batch_size, units)
        rows = jnp.pad(rows, (0, microbatch))

        def example_loss(params: PyTree, row: Array) -> Array:
            own = row[None] if people is None else jnp.asarray(people)[row]
            inputs, targets = trees.take(step.members, jnp.where(own >= 0, own, own[0]))
            logits, _ = step.forward(params, state, inputs, jax.random.fold_in(example_key, row))
            by_row = jax.vmap(self.example_loss)(step.weighted(logits, targets), targets)
            return losses.mean_where(by_row, own >= 0)

        def add_clipped(index: Array, total: PyTree) -> PyTree:
            positions = index * microbatch + jnp.arange(microbatch)
            chosen = rows[positions]
            gradients = ExampleGradients.of(example_loss, params, chosen, step.vector_layers)
            norms = jnp.sqrt(gradients.squared_norms())
            # A gradient that overflows counts as zero, or its NaN would give the record away.
            is_counted = jnp.isfinite(norms) & (positions < count)
            scales = jnp.where(is_counted, self.clip / jnp.maximum(norms, self.clip), 0)
            return optax.tree.add(total, gradients.only(is_counted).weighted_sum(scales))

        def draw_noise(key: Array, shape: Sequence[int], dtype: DTypeLike) -> Array:
            deviation = cast(float, self.noise) * self.clip
            return deviation * normal(key, tuple(shape), at_least_float32(dtype))

        noise = optax.tree.random_like(noise_key, params, draw_noise)
        # The loop is as long as the batch needs, so no batch is ever cut to a fixed size.
        total = jax.lax.fori_loop(0, (count + microbatch - 1) // microbatch, add_clipped, noise)
        return optax.tree.cast_like(optax.tree.scale(1 / expected, total), params), state


def require_small_delta(delta: float, records: int) -> None:
    """Refuses a δ with which publishing a few of so many records outright would be private."""
    if delta * records >= 1:
        raise UsageError(
            f"A delta of {delta} would allow publishing some of the {records:,} members. Set it "
            f"well below {1 / records:.1g}."
        )


def sample(
    key: Array, records: int, batch_size: int, units: int | None = None
) -> tuple[Array, Array]:
    """Poisson sampling of `units`, by default the records, each with chance batch_size / records.

    Returns `[units]` indices with the chosen ones first, and how many were chosen.
    """
    chosen = jax.random.randint(key, (units or records,), 0, records) < batch_size
    return jnp.flatnonzero(chosen, size=len(chosen)), chosen.sum()


def _microbatch(step: Step, params: PyTree) -> int:
    """Equal parts that nearly always cover a batch, and fit in memory."""
    held = trees.size([layer for name, layer in params.items() if name not in step.vector_layers])
    likely = step.batch_size + 2 * math.sqrt(step.batch_size)
    largest = max(min(32, _MOST_HELD // held), 1) if held else likely
    return math.ceil(likely / math.ceil(likely / largest))
