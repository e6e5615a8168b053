"""Runs a network or an outside estimator on inputs, and gives the numbers that a user may see."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from entangle.data.forms.base import Form
from entangle.defenses import Defense
from entangle.engine.estimators import outputs_of
from entangle.errors import UsageError, running_users_code
from entangle.models.network import Network
from entangle.release.output_defense import released
from entangle.release.serving import EstimatorDescription
from entangle.study.estimators import flattened
from entangle.tasks.answers import Answers
from entangle.types import Array, Variables

_LARGEST_BATCH = 512
_INPUTS_IN_A_BATCH, _OUTPUTS_IN_A_BATCH = 2**16, 2**23


@dataclasses.dataclass(frozen=True, eq=False)
class NetworkPredictor:
    """A network with its variables, and the output defense that it is used through, if any."""

    network: Network
    variables: Variables
    form: Form
    answers: Answers
    defense: Defense | None = None
    random_logits: np.ndarray | None = None

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        # With one batch size, there is one program, and a record is always rounded alike.
        size, (run, weights) = self._batch_size, self._compiled
        filled = np.concatenate(
            [inputs, np.zeros((-len(inputs) % size, *inputs.shape[1:]), inputs.dtype)]
        )
        batches = [run(weights, batch) for batch in filled.reshape(-1, size, *inputs.shape[1:])]
        return np.concatenate(jax.device_get(batches))[: len(inputs)]

    def of_record(self, variables: Variables, record: Array) -> Array:
        """Returns one record's values. Mapped over a batch, it keeps the records apart."""
        inputs = record[None]
        outputs = self.network.apply(variables, self.answers.network_inputs(jnp, inputs))
        if self.defense is not None and self.random_logits is not None:
            outputs = released(self.defense, outputs, record, self.random_logits)
        return self.answers.values(jnp, outputs, inputs)[0]

    @functools.cached_property
    def _compiled(self) -> tuple[Any, Variables]:
        return jax.jit(jax.vmap(self.of_record, (None, 0))), jax.device_put(self.variables)

    @functools.cached_property
    def _batch_size(self) -> int:
        record = jax.ShapeDtypeStruct((1, *self.form.shape), self.form.dtype)
        outputs = jax.eval_shape(self.network.apply, self.variables, record).size
        fitting = _INPUTS_IN_A_BATCH // math.prod(self.form.shape), _OUTPUTS_IN_A_BATCH // outputs
        return max(min(_LARGEST_BATCH, *fitting), 1)


@dataclasses.dataclass(frozen=True)
class EstimatorPredictor:
    """An estimator that was fitted as in a study: on flat floats, and on indices of classes."""

    estimator: Any
    described: EstimatorDescription
    answers: Answers

    def __post_init__(self) -> None:
        if type(self.estimator).__name__ != self.described.name:
            given = "none" if self.estimator is None else f"a {type(self.estimator).__name__}"
            raise UsageError(
                f"This folder has only the preprocessing for a {self.described.name}, and {given} "
                "was given. In Python, call entangle.load(folder, estimator=fitted)."
            )
        labels = np.asarray(getattr(self.estimator, "classes_", [])).tolist()
        if labels and labels not in (
            list(range(len(self.described.seen))),
            list(self.described.seen),
        ):
            raise UsageError(
                "The estimator was fitted on other labels than this folder's. Pass the one that "
                "was made with the folder."
            )

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        flat, seen = flattened(inputs), np.array(self.described.seen, int)
        remedy = "Pass the fitted estimator that was made with this folder."
        with running_users_code(f"The estimator {self.described.name}", remedy):
            if not hasattr(self.estimator, "predict_proba"):
                outputs = outputs_of(self.estimator, flat, self.answers.outputs, seen)
                return self.answers.values(np, outputs, flat)
            # An audit raises a probability of zero a little, which a user must not see.
            shares = np.zeros((len(flat), self.answers.outputs))
            shares[:, seen] = self.estimator.predict_proba(np.array(flat))
            return shares
