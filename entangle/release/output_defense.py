"""Applies a defense's `release` step to a model in use, as the audit did.

`release` needs the model's logits on random inputs, which are drawn within the range of real
records. A folder keeps a fixed set of such logits, and so neither the records nor their range.
"""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from entangle.components.base import setting_fields, settings_of
from entangle.components.labels import is_plain, recorded
from entangle.data.forms.base import Form
from entangle.defenses import DEFENSES, Defense
from entangle.engine.stages import digest
from entangle.errors import UsageError, choose, running_users_code
from entangle.models.network import Network, as_floats
from entangle.numerics import trees
from entangle.release import own_code
from entangle.study.plugins import is_built_in
from entangle.types import Array, Variables

FILE = "random_logits.npz"
#: How many random inputs there are. A prime spreads the records evenly over them.
_DRAWS = 251
_MOST_LOGITS = 2**22
_BATCH_SIZE = 16
#: To pick a draw, inputs are rounded to steps of this size, of which so many fit in an int32.
_STEP, _STEPS = 2**-10, 2**29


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

    def restored(self, given: Any) -> Defense:
        """Returns the defense with its stored settings, from the caller's code if it needs any."""
        given = own_code.imported(given)
        if given is None and self.is_built_in:
            given = choose("defense", self.name, DEFENSES)
        kind = given if isinstance(given, type) else type(given)
        is_named = (
            DEFENSES.get(self.name) is kind if self.is_built_in else kind.__name__ == self.name
        )
        if not (is_named and issubclass(kind, Defense)):
            raise UsageError(
                f"This model's outputs must pass through the defense {self.name}. Pass "
                f"--defense=PACKAGE:{self.name}, or in Python, entangle.load(folder, defense=...)."
            )
        stored = {
            f.name: self.settings[f.name] for f in setting_fields(kind) if f.name in self.settings
        }
        settings: Any = {key: tuple(v) if isinstance(v, list) else v for key, v in stored.items()}
        with running_users_code(f"The defense {self.name}", "Pass it with its settings."):
            return given(**settings) if given is kind else given.replace(**settings)


def released(defense: Defense, logits: Array, record: Array, draws: np.ndarray) -> Array:
    """Returns one record's released logits. It always gets the same draw, picked by its input."""
    count = len(draws)
    steps = jnp.floor(jnp.clip(record.astype(jnp.float32).ravel() / _STEP, -_STEPS, _STEPS))
    # Integers give the same checksum on every device, and in every exported form.
    weights = np.random.RandomState(0).randint(1, _DRAWS, record.size).astype(np.int32)

    def wrapped(values: Array) -> Array:  # Not %, which ONNX's converter fails on.
        return values - jax.lax.div(values, np.int32(count)) * count

    chosen = wrapped(wrapped(wrapped(steps.astype(jnp.int32) + _STEPS) * weights).sum())
    return defense.release(logits, jnp.take(draws, chosen[None], axis=0, mode="clip"))


def usual_range(form: Form) -> np.ndarray:
    """Returns two records that span a plausible range, for a folder that has no random logits."""
    low, high = (-1, 1) if np.dtype(form.dtype).kind == "f" else (0, 255)
    return np.stack([np.full(form.shape, end, form.dtype) for end in (low, high)])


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
