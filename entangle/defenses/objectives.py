"""The defenses that change only the objective that a model trains on.

CCL, RelaxLoss and HAMP reshape the loss, so that members are fitted less tightly. PAST adds a
penalty on the weights, Goldfish leaves some tokens out, and NegGrad+ pushes some records away.
"""

import math
from typing import Annotated, Self

import jax
import jax.numpy as jnp
import optax
from jax.scipy import special

from entangle.components import AMOUNT, FRACTION, POSITIVE, Rule, Trait, one_of
from entangle.defenses.base import Defense, Step, TrainingRun
from entangle.errors import UsageError
from entangle.numerics import losses, trees
from entangle.types import Array, Examples, PyTree, Scalar, Variables

_RELAXLOSS_FORM = one_of("auto", "tables", "images", "constant")._replace(describes_data=True)
_HAMP_REDUCTION = one_of("mean", "sum")._replace(describes_data=True)
#: With PAST's γ unbounded, one step's penalty can throw a weight far past zero.
MOST_SENSITIVE = 10.0
#: For Goldfish's hash, an odd number whose bits look random.
_HASH_MULTIPLIER = 0x9E3779B1


class NegGrad(Defense):
    """NegGrad+ (Kurmanji et al. 2023): minimizes β loss(retained) - (1 - β) loss(forgotten).

    Each step takes a batch of each. Only the retained records update BatchNorm's statistics.

    Attributes:
        beta: At most 1. Less pushes the forgotten records harder.
    """

    requires = (Trait.FORGOTTEN,)
    cost = 2.0

    beta: Annotated[float, POSITIVE] = 0.95

    def check(self, run: TrainingRun) -> None:
        if self.beta > 1:
            raise UsageError("NegGrad+'s beta must be at most 1.")

    def gradient(
        self, step: Step, params: PyTree, state: Variables, drawn: Array
    ) -> tuple[PyTree, Variables]:
        assert step.forgotten is not None
        draw_key, forward_key = jax.random.split(jax.random.fold_in(step.key, 1))
        rows = jax.random.permutation(draw_key, trees.length(step.forgotten))[: step.batch_size]
        pushing = step._replace(key=forward_key, members=step.forgotten)
        of_forgotten, _ = super().gradient(pushing, params, state, rows)
        of_retained, updated = super().gradient(step, params, state, drawn)
        kept = optax.tree.scale(self.beta, of_retained)
        return optax.tree.add_scale(kept, self.beta - 1, of_forgotten), updated


class CCL(Defense):
    """Adds a concave term to the loss, so that members' losses stay spread out.

    The loss is β (α CE - (1 - α) exp(p)), where p is the label's probability (Liu et al. 2024).

    Attributes:
        alpha: The share of plain cross-entropy, from 0 to 1. Less defends more.
        beta: Scales the whole loss.
    """

    requires = (Trait.PROBABILITIES,)

    alpha: Annotated[float, AMOUNT] = 0.1
    beta: Annotated[float, POSITIVE] = 1.0

    def check(self, run: TrainingRun) -> None:
        if self.alpha > 1:
            raise UsageError("CCL's alpha must be from 0 to 1.")

    def loss(self, logits: Array, targets: Array, epoch: Array) -> Array:
        entropy = jax.vmap(self.example_loss)(logits, targets)
        concave = jnp.exp(jnp.exp(-entropy))
        return self.beta * jnp.mean(self.alpha * entropy - (1 - self.alpha) * concave)


class RelaxLoss(Defense):
    """Holds the mean training loss near α, where plain training drives it to zero.

    Below α it alternates gradient ascent with steps toward flattened labels (Chen et al. 2022).

    Attributes:
        alpha: The loss to hold. More defends more.
        upper: The most probability that a flattened label keeps on the true class. The authors take
            1 for images, and 0.1 or 0.3 for tables, where with 1 the loss can sink below α.
        form: `"tables"` or `"images"`, the two losses in the authors' code. In both, the gradient
            flows through the flattened labels. `"auto"` takes the one that suits the data.
            `"constant"` is the loss for tables, with those labels held constant.
    """

    requires = (Trait.CLASS_LABELS,)

    alpha: Annotated[float, AMOUNT] = 1.0
    upper: Annotated[float, FRACTION] = 1.0
    form: Annotated[str | None, _RELAXLOSS_FORM] = "auto"

    def calibrated(self, run: TrainingRun) -> Self:
        if self.form == "auto":
            return self.replace(form="images" if run.has_images else "tables")
        # Stored models with constant labels have keys that name no form.
        return self.replace(form=None) if self.form == "constant" else self

    def check(self, run: TrainingRun) -> None:
        if self.alpha >= math.log(run.classes):
            raise UsageError(
                f"RelaxLoss's alpha must be below {math.log(run.classes):.2f}, the loss of "
                f"guessing among {run.classes} classes, or the model learns nothing."
            )

    def loss(self, logits: Array, targets: Array, epoch: Array) -> Array:
        classes = logits.shape[-1]
        by_record = -losses.label_log_probability(logits, targets)
        # A tie with `upper` keeps its whole gradient, as under PyTorch's clamp.
        is_below = jnp.exp(-by_record) <= self.upper
        kept = jnp.where(is_below, jnp.exp(-by_record), self.upper)[:, None]
        if self.form in (None, "constant"):
            kept = jax.lax.stop_gradient(kept)
        flattened = jax.vmap(losses.cross_entropy)(logits, _soft_labels(targets, classes, kept))
        if self.form == "images":
            flattened = (logits.argmax(-1) != targets) * flattened - by_record
        mean = super().loss(logits, targets, epoch)
        in_odd_epochs = jnp.where(mean > self.alpha, mean, flattened.mean())
        return jnp.where(epoch % 2 == 0, jnp.abs(mean - self.alpha), in_odd_epochs)


class HAMP(Defense):
    """Trains the model to be unsure, and hides what confidence is left from its users.

    The loss is the KL divergence to soft labels, minus α times the prediction's entropy. The
    released logits are those of a random input, in the true order (Chen and Pattabiraman 2024).

    Attributes:
        gamma: The soft labels' entropy, as a share of the most possible. More defends more.
        alpha: The weight of the reward for entropy.
        reduction: With `"mean"`, the KL term is averaged over the K classes, as in the authors'
            code, so that their α and their learning rates of 0.5 to 1 carry over. With `"sum"` it
            is K times as large, and suits the learning rate of plain training.
    """

    requires = (Trait.CLASS_LABELS, Trait.REAL_INPUTS)

    gamma: Annotated[float, FRACTION] = 0.5
    alpha: Annotated[float, AMOUNT] = 0.001
    reduction: Annotated[str | None, _HAMP_REDUCTION] = "mean"

    def calibrated(self, run: TrainingRun) -> Self:
        # Stored models with the sum have keys that name no reduction.
        return self.replace(reduction=None) if self.reduction == "sum" else self

    def loss(self, logits: Array, targets: Array, epoch: Array) -> Array:
        classes = logits.shape[-1]
        soft = _soft_labels(targets, classes, label_probability(self.gamma, classes))
        divergence = super().loss(logits, soft, epoch) - self.gamma * math.log(classes)
        if self.reduction == "mean":
            divergence /= classes
        return divergence - self.alpha * losses.entropy(logits).mean()

    def release(self, logits: Array, random_logits: Array) -> Array:
        # Ranking the negated logits sends a tie to the first class, as argmax does.
        places = jnp.argsort(jnp.argsort(-logits))
        return jnp.take_along_axis(jnp.sort(random_logits, descending=True), places, axis=-1)


def _soft_labels(labels: Array, classes: int, kept: Array) -> Array:
    """Puts the probability `kept` on each label, and spreads the rest evenly."""
    return jnp.where(jax.nn.one_hot(labels, classes), kept, (1 - kept) / (classes - 1))


def label_probability(gamma: Scalar, classes: int) -> Array:
    """The probability on the label that gives entropy γ log K, with the rest spread evenly."""

    def narrow(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) / 2
        entropy = special.entr(middle) + (classes - 1) * special.entr((1 - middle) / (classes - 1))
        too_flat = entropy > gamma * math.log(classes)
        return jnp.where(too_flat, middle, low), jnp.where(too_flat, high, middle)

    return jax.lax.fori_loop(0, 24, narrow, (jnp.float32(1 / classes), jnp.float32(1)))[1]


class PAST(Defense):
    """Shrinks the weights on which members and non-members pull apart (arXiv 2410.06814).

    It adds strength × Σ γ^α |w| to the loss. γ is the size of the gradient of the gap between the
    two sets' losses at a weight, relative to the mean over that weight's array.

    Attributes:
        strength: The weight of the penalty. More defends more.
        alpha: How sharply the penalty singles out the sensitive weights.
    """

    uses_reference = True
    cost = 2.0

    strength: Annotated[float, AMOUNT] = 1e-4
    alpha: Annotated[float, AMOUNT] = 2.5

    def gradient(
        self, step: Step, params: PyTree, state: Variables, drawn: Array
    ) -> tuple[PyTree, Variables]:
        others = trees.length(step.reference)
        size = min(step.batch_size, others)
        rows = jax.random.choice(jax.random.fold_in(step.key, 2), others, (size,), replace=False)
        inside, updated = super().gradient(step, params, state, drawn)
        outside, _ = super().gradient(step._replace(members=step.reference), params, state, rows)

        def penalized(inside: Array, outside: Array, weights: Array) -> Array:
            gap = jnp.abs(inside - outside)
            sensitivity = jnp.minimum(gap / jnp.maximum(gap.mean(), 1e-30), MOST_SENSITIVE)
            return inside + self.strength * sensitivity**self.alpha * jnp.sign(weights)

        return jax.tree.map(penalized, inside, outside, params), updated


class Goldfish(Defense):
    """Leaves some tokens out of the loss, which makes a text harder for the model to recite.

    A hash of the tokens before decides which, so a passage loses the same tokens wherever it
    occurs (Hans et al. 2024, arXiv 2406.10209). Near a text's start, it hashes those there are.

    Attributes:
        drop_one_in: One token in so many is left out.
        context: How many tokens are hashed.
    """

    requires = (Trait.NEXT_TOKENS,)

    drop_one_in: Annotated[int, Rule(int, "from 2 to 65,536", lambda n: 2 <= n <= 2**16)] = 4
    context: Annotated[int, Rule(int, "from 1 to 256", lambda n: 1 <= n <= 256)] = 13

    def training_set(self, members: Examples, reference: Examples, taught: None) -> Examples:
        inputs, targets = members
        return inputs, jnp.where(self.dropped(inputs), -1, targets)

    def dropped(self, inputs: Array) -> Array:
        """Marks the `[texts, positions]` whose next token is left out."""
        padded = jnp.pad(inputs + 1, ((0, 0), (self.context - 1, 0))).astype(jnp.uint32)
        hashed = jnp.zeros(inputs.shape, jnp.uint32)
        for offset in range(self.context):
            tokens = padded[:, offset : offset + inputs.shape[1]]
            hashed = (hashed + tokens) * jnp.uint32(_HASH_MULTIPLIER)
            hashed ^= hashed >> 16  # A product's low bits depend only on its factors' low bits.
        return hashed % self.drop_one_in == 0
