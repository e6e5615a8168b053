"""The defenses that train a student on the answers of teachers.

They differ in which inputs the teachers answer for: the reference set, the members that a teacher
never saw, or synthetic inputs. The study trains the teachers that `Defense.teacher` asks for.
"""

from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp
from flax import struct

from entangle.components import COUNT, FLAG, FRACTION, POSITIVE, Rule, Trait
from entangle.defenses.base import Defense, Ensemble, Taught, Teacher, TrainingRun
from entangle.errors import UsageError
from entangle.numerics import losses
from entangle.types import Array, Examples

_POSITIVE_SHARE = Rule(float, "above 0 and at most 1", lambda x: 0 < x <= 1)


class Distillation(Defense):
    """Trains on a teacher's probabilities, or in a regression on its predictions.

    Attributes:
        temperature: Divides the teacher's logits. More gives flatter targets. A regression has
            nothing to flatten, and ignores it.
    """

    requires: ClassVar[tuple[Trait, ...]] = (Trait.ONE_TARGET,)

    temperature: Annotated[float, POSITIVE] = 1.0

    def loss(self, logits: Array, targets: Array, epoch: Array) -> Array:
        # Flatter targets give smaller gradients, and the student would stop short of them.
        scale = self.temperature if logits.shape[-1] > 1 else 1
        return scale * super().loss(logits, targets, epoch)

    def _mixed(self, logits: Array, labels: Array, share: float) -> Array:
        """Returns the teacher's answers, with a share of the true labels mixed in."""
        soft = losses.soft_targets(logits, self.temperature)
        hard = labels if soft.ndim == 1 else jax.nn.one_hot(labels, soft.shape[-1])
        return (1 - share) * soft + share * hard


class ReferenceDistillation(Distillation):
    """Trains only on the reference set, as the base model labels it.

    It follows Shejwalkar and Houmansadr (2021), and exposes the reference records in turn.

    Attributes:
        temperature: Divides the teacher's logits. More gives flatter targets.
    """

    uses_reference = True

    def teacher(self) -> Teacher:
        return Teacher()

    def training_set(self, members: Examples, reference: Examples, taught: Array) -> Examples:
        return reference[0], losses.soft_targets(taught, self.temperature)


class CrossFit(Distillation):
    """Labels each member by a teacher that never saw it (Chourasia et al. 2022, arXiv 2111.01363).

    Its neighbors are labeled by teachers that did, so it still shows in the outputs around it.

    Attributes:
        temperature: Divides the teachers' logits. More gives flatter targets.
        folds: How many teachers there are; each leaves out one fold of the members.
        share: The share of the true label that is mixed back in.
        teacher_epochs: How long each teacher trains, by default as long as the base model.
    """

    folds: Annotated[int, COUNT] = 5
    share: Annotated[float, FRACTION] = 0.0
    teacher_epochs: Annotated[int | None, COUNT] = None

    def check(self, run: TrainingRun) -> None:
        if not 2 <= self.folds <= run.records:
            raise UsageError(f"folds must be from 2 to the number of members, {run.records}.")

    def teacher(self) -> Teacher:
        return Teacher(self.folds, self.teacher_epochs)

    def training_set(self, members: Examples, reference: Examples, taught: Array) -> Examples:
        return members[0], self._mixed(taught, members[1], self.share)


class _FromEnsemble(Distillation):
    folds: Annotated[int, COUNT] = 5
    teacher_epochs: Annotated[int | None, COUNT] = None
    share: Annotated[float, FRACTION] = 0.0

    def check(self, run: TrainingRun) -> None:
        if self.folds > run.records:
            raise UsageError(f"folds must be from 1 to the number of members, {run.records}.")

    def _labeled(self, records: Examples, taught: Taught) -> Examples:
        return records[0], self._mixed(taught.logits(records[0]), records[1], self.share)


class EnsembleToReference(_FromEnsemble):
    """Trains only on the reference set, as an ensemble of teachers labels it.

    The student never sees a member's inputs. It exposes the reference records instead.

    Attributes:
        temperature: Divides the teachers' mean logits. More gives flatter targets.
        folds: How many teachers there are; each leaves out one fold of the members. A single
            teacher trains on all of them.
        teacher_epochs: How long each teacher trains, by default as long as the base model.
        share: The share of the reference record's true label that is mixed in.
        public_labels: Whether the teachers train on the reference set too. Their answers there then
            follow its labels, and depend far less on any member.
    """

    uses_reference = True

    public_labels: Annotated[bool, FLAG] = False

    def teacher(self) -> Ensemble:
        return Ensemble(self.folds, self.teacher_epochs, self.public_labels)

    def training_set(self, members: Examples, reference: Examples, taught: Taught) -> Examples:
        return self._labeled(reference, taught)


class EnsembleToSynthetic(_FromEnsemble):
    """Trains only on synthetic inputs, as an ensemble of teachers labels them.

    It needs no public data. The inputs are made from the members, so they are as private as those.

    Attributes:
        temperature: Divides the teachers' mean logits. More gives flatter targets.
        folds: How many teachers there are; each leaves out one fold of the members. A single
            teacher trains on all of them.
        teacher_epochs: How long each teacher trains, by default as long as the base model.
        share: The share of a parent's true label that is mixed in.
        inputs: How many inputs to make, as a share of the members. Fewer carry less over.
    """

    requires = (Trait.ONE_TARGET, Trait.REAL_INPUTS)

    inputs: Annotated[float, _POSITIVE_SHARE] = struct.field(pytree_node=False, default=0.7)

    def teacher(self) -> Ensemble:
        return Ensemble(self.folds, self.teacher_epochs)

    def training_set(self, members: Examples, reference: Examples, taught: Taught) -> Examples:
        count = max(round(self.inputs * len(members[1])), 1)
        return self._labeled(crossed(taught.key, members, count), taught)


def crossed(key: Array, records: Examples, count: int) -> Examples:
    """Makes inputs that take each feature from one of two records, each with the first's target.

    The two are adjacent in order of target, with ties in random order. So they are of one class,
    except where two classes meet, or in a regression have similar targets.
    """
    inputs, targets = map(jnp.asarray, records)
    tie_key, pair_key, feature_key = jax.random.split(key, 3)
    order = jnp.lexsort([jax.random.permutation(tie_key, len(targets)), targets])
    places = jax.random.permutation(pair_key, len(targets))[:count]
    first = order[places]
    second = order[jnp.abs(places - 1)]
    from_first = jax.random.bernoulli(feature_key, 0.5, (count, *inputs.shape[1:]))
    return jnp.where(from_first, inputs[first], inputs[second]), targets[first]
