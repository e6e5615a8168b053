"""Regression: one number for each record."""

import dataclasses
from collections.abc import Callable
from typing import Self, cast

import jax.numpy as jnp
import numpy as np

from entangle.attacks.signals import residual_signals
from entangle.attacks.surrogates import ResidualSurrogates
from entangle.audit import learning
from entangle.audit.leakage import Auditor
from entangle.audit.queries import QueryNearbyResiduals, QueryResiduals
from entangle.audit.splits import Assignment, Splits
from entangle.components import Trait
from entangle.data.answers import AnyAnswers, Quantity
from entangle.data.dataset import Dataset
from entangle.data.statistics import Statistics
from entangle.engine.stages import Stage
from entangle.errors import UsageError
from entangle.messages import Notice, note, warning
from entangle.models.network import Network
from entangle.stats.intervals import Estimate
from entangle.tasks.base import AuditOptions
from entangle.tasks.prediction import LeaveOneOut, Prediction, ProbingReadings
from entangle.tasks.readings import Lookup, Read, Readings
from entangle.tasks.utility import (
    Responses,
    Sample,
    Utility,
    points_lost,
    relative_rise,
    transformed,
)
from entangle.types import Variables

#: A canary takes the farthest of so many other records' targets.
_DRAWN_FOR_A_CANARY = 8
_CANARY_STREAM = 1
_TRIED_FOR_UNITS = 512


class Regression(Prediction):
    """Predicts a standardized target. A canary is a record with the target of a far-away record."""

    kind = "regression"
    traits = (Trait.ONE_TARGET, Trait.REAL_INPUTS)
    query = QueryResiduals()
    nearby = QueryNearbyResiduals
    surrogate = ResidualSurrogates
    around_features = QueryNearbyResiduals
    default_model = "mlp"
    default_defense = "none"

    def __init__(self, dataset: Dataset, units: Quantity | None = None):
        """The targets are standardized by their own mean and spread, or else by `units`."""
        self._raw = dataset.labels
        if not len(self._raw) or not np.ptp(self._raw):
            raise UsageError("Every record has the same target. Check data.label.")
        units = units or Quantity(*Statistics().target(self._raw, None))
        self._mean = units.mean
        self._scale = units.scale
        super().__init__(dataclasses.replace(dataset, labels=self.standardized(self._raw)))

    @property
    def outputs(self) -> int:
        return 1

    @property
    def utilities(self) -> tuple[Utility, ...]:
        return Utility("rmse", self._rmse, relative_rise), Utility("r2", _r_squared, points_lost)

    @property
    def description(self) -> str:
        shape = " × ".join(map(str, self.dataset.inputs.shape[1:]))
        return f"records of {shape} features and a numeric target"

    @property
    def class_names(self) -> None:
        return None

    @property
    def answers(self) -> Quantity:
        return Quantity(self._mean, self._scale)

    @property
    def strata(self) -> np.ndarray:
        return np.searchsorted(np.quantile(self._raw, np.arange(1, 10) / 10), self._raw)

    def standardized(self, values: np.ndarray) -> np.ndarray:
        return ((values - self._mean) / self._scale).astype(np.float32)

    def written(self) -> np.ndarray:
        return self._raw

    def captions(self, rows: np.ndarray) -> np.ndarray:
        return np.array([f"{value:.10g}" for value in self._raw[rows]])

    def readings(self, splits: Splits, assignment: Assignment, options: AuditOptions) -> Readings:
        targets = self.dataset.labels[splits.pool]
        planted = far_away(assignment.seed, targets, int(splits.is_canary.sum()))
        return RegressionReadings(self, splits, assignment, planted, options)

    def read_outputs(self, outputs: np.ndarray, targets: np.ndarray) -> Responses:
        both = residual_signals(np, outputs, targets)
        return Responses(both[:, :1], residual=both[:, 1])

    def further_signals(
        self,
        responses: Responses,
        targets: np.ndarray,
        pretrained: Callable[[], Responses] | None = None,
    ) -> dict[str, np.ndarray]:
        return {"residual": responses.residual[..., None]}

    def probe_signals(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return residual_signals(np, outputs, targets)

    def constant_outputs(self, targets: np.ndarray) -> np.ndarray:
        return targets.mean(keepdims=True)

    def learned(self, responses: Responses, targets: np.ndarray, auditor: Auditor) -> bool:
        return learning.regression_learned(auditor, responses.residual, targets)

    def suits(self, estimator: object) -> bool:
        kinds = {kind.__name__ for kind in type(estimator).__mro__}
        return not (hasattr(estimator, "predict_proba") or "ClassifierMixin" in kinds)

    def typicality(self, predict: LeaveOneOut, targets: np.ndarray) -> np.ndarray:
        return -abs(predict(targets[:, None])[:, 0] - targets)

    def in_terms_of(self, answers: AnyAnswers) -> tuple[Self, list[Notice]]:
        raw = dataclasses.replace(self.dataset, labels=self._raw)
        return type(self)(raw, cast(Quantity, answers)), []

    def fitted_with(self, statistics: Statistics) -> Self:
        return self.in_terms_of(Quantity(*statistics.target(self._raw, self.dataset.persons)))[0]

    def as_seen_by(self, network: Network, variables: Variables) -> tuple[Self, list[Notice]]:
        rows = np.random.RandomState(0).permutation(len(self._raw))[:_TRIED_FOR_UNITS]
        inputs = jnp.asarray(self.dataset.inputs[rows])
        outputs = np.asarray(network.apply(variables, inputs), np.float64)[:, 0]
        known = {"standardized": self.answers, "raw": Quantity(0.0, 1.0)}
        errors = {
            name: np.mean((outputs * units.scale + units.mean - self._raw[rows]) ** 2)
            for name, units in known.items()
        }
        best = min(errors, key=errors.__getitem__)
        text = f"The model's outputs fit the {best} targets best, and were read as those."
        notices = [note("units_of_outputs", text, units=best)]
        if errors[best] > 2 * self._raw.var():
            text = (
                "On these records the model is far worse than a constant, whether it predicts raw "
                "or standardized targets, and the attacks will miss its leak. Give the inputs and "
                "the targets as it saw them in training."
            )
            notices.append(warning("unfit_model", text))
        return self.in_terms_of(known[best])[0], notices

    def _suits(self, takes: str | None) -> bool:
        return takes in (None, self.dataset.kind)

    def utility_from(self, loss: np.ndarray, accuracy: np.ndarray) -> np.ndarray:
        return self._scale * np.sqrt(2 * loss)

    def _rmse(self, sample: Sample) -> Estimate:
        return transformed(_squared_error(sample), lambda error: self._scale * np.sqrt(error))


class RegressionReadings(ProbingReadings):
    """The signed error is a further signal."""

    further = ("residual",)

    def read(self, model: Stage, results: Lookup) -> Read:
        read = super().read(model, results)
        audited = read["pool_residual"], read["reference_residual"][:, self._audited]
        return read | {"residual": np.concatenate(audited, 1)[..., None]}


def is_regressor(estimator: object) -> bool:
    """Whether an estimator, or the last step of a pipeline, says that it predicts a quantity."""
    last = getattr(estimator, "steps", [(None, estimator)])[-1][1]
    return any(kind.__name__ == "RegressorMixin" for kind in type(last).__mro__)


def far_away(seed: int, targets: np.ndarray, count: int) -> np.ndarray:
    """Returns the targets, with each of the first `count` replaced by a distant one."""
    rng = np.random.RandomState([seed, _CANARY_STREAM])
    changed = targets.copy()
    for row in range(count):
        others = targets[targets != targets[row]]
        drawn = rng.choice(others, _DRAWN_FOR_A_CANARY)
        changed[row] = drawn[abs(drawn - targets[row]).argmax()]
    return changed


def _squared_error(sample: Sample) -> Estimate:
    return sample.mean(np.square(sample.responses.residual, dtype=float))


def _r_squared(sample: Sample) -> Estimate:
    targets = np.broadcast_to(sample.targets.astype(float), sample.where.shape)
    variance = sample.mean((targets - targets[sample.where].mean()) ** 2)
    return transformed(_squared_error(sample) / variance, lambda unexplained: 1 - unexplained)
