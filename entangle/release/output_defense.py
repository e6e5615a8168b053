"""Applies a defense's `release` step to a model in use, as the audit did.

`release` needs the model's logits on random inputs, which are drawn within the range of real
records. A folder keeps a fixed set of such logits, and so neither the records nor their range.
"""

import dataclasses
from typing import Any, Self

import jax
import numpy as np

from entangle.components.base import settings_of
from entangle.components.labels import is_plain, recorded
from entangle.defenses import DEFENSES, Defense
from entangle.engine.stages import digest
from entangle.models.network import Network, as_floats
from entangle.numerics import trees
from entangle.study.plugins import is_built_in
from entangle.types import Variables

FILE = "random_logits.npz"
#: How many random inputs there are. A prime spreads the records evenly over them.
_DRAWS = 251
_MOST_LOGITS = 2**22
_BATCH_SIZE = 16


@dataclasses.dataclass(frozen=True)
class OutputDefense:
    """A defense that changes what a model's users see.

    Attributes:
        name: A key of `DEFENSES`, or the name of a user's class.
        is_built_in: Whether it is one of ours.
        settings: Those of its settings that JSON can hold.
    """

    name: str
    is_built_in: bool
    settings: dict[str, Any]

    @classmethod
    def of(cls, defense: Defense) -> Self:
        """Describes a defense."""
        ours, names = is_built_in(defense), {kind: name for name, kind in DEFENSES.items()}
        name = names[type(defense)] if ours else type(defense).__name__
        settings = {key: value for key, value in settings_of(defense).items() if is_plain(value)}
        return cls(name, ours, recorded(settings))


def random_logits(network: Network, variables: Variables, records: np.ndarray) -> np.ndarray:
    """Returns the logits of inputs that are drawn evenly within the range of some records."""
    low, high = (np.asarray(as_floats(end)) for end in (records.min(0), records.max(0)))
    each = jax.eval_shape(network.apply, variables, low[None]).size
    count = min(_DRAWS, max(_MOST_LOGITS // each, 1))
    # With known draws, the range could be worked out from the logits.
    rng = np.random.default_rng(int(digest(records), 16))
    inputs = (low + (high - low) * rng.random((count, *low.shape), np.float32)).astype(low.dtype)

    @jax.jit
    def run(variables: Variables, inputs: jax.Array) -> jax.Array:
        return trees.in_batches(lambda batch: network.apply(variables, batch), inputs, _BATCH_SIZE)

    return np.asarray(run(variables, inputs))
