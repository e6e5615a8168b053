"""The contract of an attack."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from entangle.attacks.design import Membership, sides_of
from entangle.attacks.signals import Signals
from entangle.components import Component

#: Groups of targets, each with its `[targets, records]` scores.
Scored = Iterator[tuple[np.ndarray, np.ndarray]]
#: The `memory` of most attacks. Those of a large audit that need more take turns.
USUAL_MEMORY = 16


@dataclasses.dataclass(frozen=True)
class AttackInputs:
    """What an attacker knows about one target model. The target's membership is not part of it.

    A signal is φ, the log-odds that a model gives a record's true label. With augmentation it is
    the mean over the image and its mirror image.

    Attributes:
        target: `[records]`, the target's signals.
        shadows: `[shadows, records]`, the shadow models' signals.
        is_in: `[shadows, records]`, whether the shadow trained on the record.
        labels: `[records]`, each record's class. For texts, all are 0.
        target_population: `[population]`, the target's signals on records that no model saw. An
            outputs file may have none.
        shadow_population: `[shadows, population]`, the shadows' signals on those records.
    """

    target: np.ndarray
    shadows: np.ndarray
    is_in: np.ndarray
    labels: np.ndarray
    target_population: np.ndarray | None = None
    shadow_population: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class Needs:
    """What an audit must have before an attack can run.

    Attributes:
        shadows: How many shadows, on each side that it reads.
        online: Whether it reads IN shadows too.
        targets: How many models with both members and non-members.
        population: Whether it needs records that no model saw.
        signals: The further signals that it reads. It needs the first, and takes the others where
            they are.
        independent: Whether it is fitted, and so would learn any pattern in who is a member.
    """

    shadows: int = 1
    online: bool = True
    targets: int = 1
    population: bool = False
    signals: tuple[str, ...] = ()
    independent: bool = False


class Attack(Component):
    """Guesses which records a model trained on, by giving members higher scores.

    Any function of an `AttackInputs` serves as an attack. Subclass this for one with settings.
    Either runs in NumPy, once for each target model of each arm.

    Example:
        >>> import entangle, numpy as np
        >>> class AboveShadows(entangle.Attack):
        ...     quantile: float = 0.5
        ...     def __call__(self, given):
        ...         return given.target - np.quantile(given.shadows, self.quantile, axis=0)
        >>> config = entangle.default_config()
        >>> config.audit.attacks = ("default", AboveShadows(0.25), AboveShadows(0.75))
    """

    def __call__(self, given: AttackInputs) -> ArrayLike:
        """Returns `[records]` scores for one target. Higher means "member"."""
        raise NotImplementedError("an attack must define __call__(self, given)")

    @property
    def needs(self) -> Needs:
        """What the audit must have. By default, one IN and one OUT shadow for each record."""
        return Needs()

    @property
    def memory(self) -> int:
        """Roughly how many float64 tables of `[models, records]` it holds at once."""
        return USUAL_MEMORY

    def score_all(self, signals: Signals, design: Membership) -> Scored:
        """Scores every target. Ours override this, to share work between the targets."""
        for group in design.groups:
            for target in group:
                scores = self(inputs_for(target, design.shadows(group), signals, design))
                yield np.array([target]), np.asarray(scores, np.float64)[None]


class FunctionAttack(Attack):
    """A plain function, as an attack with no settings."""

    function: Callable[[AttackInputs], ArrayLike]

    def __call__(self, given: AttackInputs) -> ArrayLike:
        return self.function(given)


def inputs_for(
    target: int, shadows: np.ndarray, signals: Signals, design: Membership
) -> AttackInputs:
    """Gathers copies of what one target's attacker may know."""

    def split(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return values[target].mean(-1, np.float64), values[shadows].mean(-1, np.float64)

    of_target, of_shadows = split(signals.records)
    is_in = design.is_member[shadows]
    # Where a record's IN count would give the target away, the surplus shadow is left out of that
    # record's column, as our own attacks leave it out.
    kept = sides_of(is_in).any(0)
    if not kept.all():
        rows = np.argsort(~kept, axis=0, stable=True)[: kept.sum(0).min()]
        of_shadows = np.take_along_axis(of_shadows, rows, axis=0)
        is_in = np.take_along_axis(is_in, rows, axis=0)
    population = () if signals.population is None else split(signals.population)
    return AttackInputs(of_target, of_shadows, is_in, signals.labels.copy(), *population)
