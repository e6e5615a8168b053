"""An arm whose models are a user's own estimator, such as a random forest."""

import copy
import os

import numpy as np
from flax import struct

from entangle.audit.queries import DRAWS, SWAPPED
from entangle.components import label, recorded
from entangle.data.limits import require_memory
from entangle.engine import estimators
from entangle.engine.stages import FAILURE, Data, OutsideProcedure
from entangle.errors import NotApplicableError, UsageError, running_users_code, unknown
from entangle.models.network import flattened
from entangle.settings.arms import ArmSettings
from entangle.store.fingerprints import CodeFingerprint
from entangle.tasks import Task
from entangle.tasks.prediction import OUTSIDE_PROBES, Prediction
from entangle.types import Examples


def configured(arm: ArmSettings, task: Task) -> "FitEstimator":
    """Checks an arm's estimator, and gives a copy of it the arm's settings."""
    estimator = arm.procedure
    name = type(arm.procedure).__name__
    if isinstance(estimator, type):
        raise UsageError(
            f"arms.{arm.series} has the class {label(estimator)}. Call it, to make one."
        )
    predicts = hasattr(estimator, "predict") or hasattr(estimator, "predict_proba")
    if not (hasattr(estimator, "fit") and predicts):
        raise UsageError(
            f"arms.{arm.series} has a {name}, which is no estimator. It needs fit(inputs, labels), "
            "and predict_proba(inputs) or predict(inputs)."
        )
    if not (isinstance(task, Prediction) and task.suits(estimator)):
        raise NotApplicableError(
            f"In arm {arm.name}, {name} is not for {task.description}. Check data.task."
        )
    with running_users_code(f"In arm {arm.name}, {name}", "Check the arm's settings."):
        estimator = copy.deepcopy(estimator)
        known = estimator.get_params() if hasattr(estimator, "get_params") else vars(estimator)
        # XGBoost and LightGBM would take a misspelled setting in silence.
        strays = sorted(arm.keywords.keys() - known.keys())
        if strays:
            raise unknown(f"setting of {name} in arms.{arm.series}", strays[0], known)
        if arm.keywords:
            getattr(estimator, "set_params", vars(estimator).update)(**arm.keywords)
        code = CodeFingerprint(estimator)
    arm.record("procedure", "estimator")
    arm.record("estimator", label(estimator))
    arm.used |= {key: recorded(value) for key, value in arm.keywords.items()}
    return FitEstimator(estimator, code, task)


class FitEstimator(OutsideProcedure):
    """Fits the estimator, and reads at once all that the audit needs, since it is not kept.

    It gives what the task's query does, the probes around each record of the pool, and the
    `logits` that the surrogates are fitted on.
    """

    estimator: estimators.SupportsFit = struct.field(pytree_node=False)
    code: CodeFingerprint = struct.field(pytree_node=False)
    task: Prediction = struct.field(pytree_node=False)

    @property
    def fingerprint(self) -> dict[str, str]:
        """Stands for it in a stage's key."""
        return {"type": "FitEstimator", "estimator": self.code.hash}

    def users_code(self) -> str:
        return f"the estimator {type(self.estimator).__name__}"

    def run(self, seeds: list[int], members: np.ndarray, data: Data) -> dict[str, np.ndarray]:
        pool = flattened(data.pool[0])
        queries = self._queries(data)
        given = self.estimator, self.code.users_modules, seeds, members, (pool, data.pool[1])
        blank = np.zeros((len(queries), self.task.outputs))
        readings = []
        for outputs in estimators.fit_each(*given, queries, self.task.outputs):
            if isinstance(outputs, str):
                readings.append(self._read(blank, data, failure=outputs))
            else:
                readings.append(self._read(outputs, data))
        return {name: np.stack([read[name] for read in readings]) for name in readings[0]}

    def fit_one(self, records: Examples) -> estimators.SupportsFit:
        """Returns a copy of the estimator, fitted on some records in this process with no seed."""
        with running_users_code(f"In fitting, {self.users_code()}", "Check its settings."):
            fresh = estimators.unseeded(self.estimator)
            return estimators.fit(fresh, flattened(records[0]), records[1], self.task.outputs)

    def read_one(
        self, fitted: estimators.SupportsFit, targets: np.ndarray, data: Data
    ) -> dict[str, np.ndarray]:
        """Gives what `run` does for one model, of an estimator that was fitted on these targets."""
        queries = self._queries(data)
        seen = np.unique(targets)
        read = self._read(estimators.outputs_of(fitted, queries, self.task.outputs, seen), data)
        return {name: values for name, values in read.items() if name != FAILURE}

    def _queries(self, data: Data) -> np.ndarray:
        pool, reference, test = (flattened(inputs) for inputs, _ in data[:3])
        # The queries, their copy in each worker, and the draws that they are made from.
        needed = pool.nbytes * (2 * DRAWS + 2) * (2 + (os.cpu_count() or 1))
        require_memory(needed, f"Querying {self.users_code()}", "Lower data.pool.")
        return np.concatenate([pool, reference, test, *_nearby(pool, reference)])

    def _read(self, outputs: np.ndarray, data: Data, failure: str = "") -> dict[str, np.ndarray]:
        targets = {name: getattr(data, name)[1] for name in ("pool", "reference", "test")}
        ends = np.cumsum([len(each) for each in targets.values()])
        *own, nearby = np.split(outputs, ends)
        read = {"logits": outputs[: ends[1]]}
        for (name, truth), part in zip(targets.items(), own, strict=True):
            read |= self.task.read_outputs(part, truth).named(name)
        probes = nearby.reshape(len(OUTSIDE_PROBES), DRAWS, ends[0], -1).mean(1)
        for name, part in zip(OUTSIDE_PROBES, probes, strict=True):
            read[name] = self.task.probe_signals(part, targets["pool"])
        read = {name: v if v.dtype == bool else v.astype(np.float32) for name, v in read.items()}
        return read | {FAILURE: np.frombuffer(failure.encode()[:512].ljust(512, b"\0"), np.uint8)}


def _nearby(records: np.ndarray, others: np.ndarray) -> list[np.ndarray]:
    """The draws of `swapped` and then of `blended`, the same for every model."""
    rng = np.random.RandomState(0)
    partners = [others[rng.randint(len(others), size=len(records))] for _ in range(DRAWS)]
    swapped = [np.where(rng.rand(*records.shape) < SWAPPED, each, records) for each in partners]
    return [*swapped, *((records + each) / 2 for each in partners)]
