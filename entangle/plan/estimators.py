"""An arm whose models are a user's own estimator, such as a random forest."""

import os

import numpy as np
from flax import struct

from entangle.audit.attributes import Sensitive, sensitive_columns
from entangle.audit.queries import DRAWS
from entangle.components import label, recorded
from entangle.data.limits import require_memory
from entangle.engine import estimators
from entangle.engine.estimators import Outputs, Queries
from entangle.engine.stages import FAILURE, Data, OutsideProcedure, digest
from entangle.errors import NotApplicableError, UsageError, running_users_code, unknown
from entangle.messages import some
from entangle.plan import rehearsal
from entangle.plan.forms import Form
from entangle.settings.arms import ArmSettings
from entangle.store.fingerprints import CodeFingerprint
from entangle.tasks import Task
from entangle.tasks.prediction import Prediction


def configured(arm: ArmSettings, task: Task) -> "FitEstimator":
    """Checks an arm's estimator, and gives a copy of it the arm's settings.

    If it is fitted already, its copies get their records in the form that it did.
    """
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
        estimator = estimators.fresh(estimator)
        known = estimator.get_params() if hasattr(estimator, "get_params") else vars(estimator)
        # XGBoost and LightGBM would take a misspelled setting in silence.
        strays = sorted(arm.keywords.keys() - known.keys())
        if strays:
            raise unknown(f"setting of {name} in arms.{arm.series}", strays[0], known)
        if arm.keywords:
            getattr(estimator, "set_params", vars(estimator).update)(**arm.keywords)
        code = CodeFingerprint(estimator)
    rehearsed = rehearsal.rehearse(estimator, arm.procedure, task, f"In arm {arm.name}, {name}")
    form = rehearsed.form
    arm.record("procedure", "estimator")
    arm.record("estimator", label(estimator))
    arm.record("estimator_inputs", form.kind)
    arm.record("estimator_labels", "encoded" if form.written is None else "as written")
    arm.used |= {key: recorded(value) for key, value in arm.keywords.items()}
    return FitEstimator(estimator, code, *rehearsed)


class FitEstimator(OutsideProcedure):
    """Fits the estimator, and reads at once all that the audit needs, since it is not kept.

    It gives what the task's query does, what `QueryAttributes` does, any `probes` around each
    record of the pool, and the `logits` that the surrogates are fitted on. The last three fields
    are those of `Rehearsed`.
    """

    estimator: estimators.SupportsFit = struct.field(pytree_node=False)
    code: CodeFingerprint = struct.field(pytree_node=False)
    form: Form = struct.field(pytree_node=False)
    probes: tuple[str, ...] = struct.field(pytree_node=False)
    has_names: bool | None = struct.field(pytree_node=False)

    @property
    def fingerprint(self) -> dict[str, str]:
        """Stands for it in a stage's key."""
        parts = {
            "type": "FitEstimator",
            "estimator": self.code.hash,
            "records": self.form.fingerprint,
            "probes": ",".join(self.probes),
        }
        sensitive = self.form.task.dataset.sensitive_cells
        return parts | {f"sensitive {name}": digest(cells) for name, cells in sensitive.items()}

    def users_code(self) -> str:
        return f"the estimator {type(self.estimator).__name__}"

    def run(self, seeds: list[int], members: np.ndarray, data: Data) -> dict[str, np.ndarray]:
        form = self.form
        rows = data.origin.rows[0]
        pool = form.inputs(rows), form.targets(rows, data.pool[1])
        sensitive = sensitive_columns(form.task.dataset, rows)
        queries = self._queries(data, sensitive)
        given = self.estimator, self.code.users_modules, seeds, members, pool
        blank = Outputs(
            np.zeros((len(queries.inputs), form.labels.width)), np.zeros(queries.records)
        )
        readings = []
        for outputs in estimators.fit_each(*given, queries, form.labels):
            if isinstance(outputs, str):
                readings.append(self._read(blank, data, sensitive, failure=outputs))
            else:
                readings.append(self._read(outputs, data, sensitive))
        return {name: np.stack([read[name] for read in readings]) for name in readings[0]}

    def fit_one(self, rows: np.ndarray) -> estimators.SupportsFit:
        """Returns a copy that is fitted on some of the task's records, here and with no seed."""
        form = self.form
        targets = form.targets(rows, form.task.dataset.labels[rows])
        with running_users_code(f"In fitting, {self.users_code()}", "Check its settings."):
            fresh = estimators.unseeded(self.estimator)
            return estimators.fit(fresh, form.inputs(rows), targets, form.labels)

    def read_one(
        self, fitted: estimators.SupportsFit, targets: np.ndarray, data: Data
    ) -> dict[str, np.ndarray]:
        """Gives what `run` does for one model, of an estimator that was fitted on these targets."""
        labels = self.form.labels
        sensitive = sensitive_columns(self.form.task.dataset, data.origin.rows[0])
        queries = self._queries(data, sensitive)
        seen = np.unique(targets)
        remedy = "Give the records as it takes them."
        with running_users_code(f"In predicting, {self.users_code()}", remedy):
            outputs = estimators.outputs_of(fitted, queries, labels, seen)
        if labels.written is not None:
            strays = np.setdiff1d(seen, list(labels.indices(fitted, seen).values()))
            if strays.size:
                raise UsageError(
                    f"Some members have the labels {some(labels.written[strays].tolist())}, which "
                    f"{self.users_code()} does not know. Give only its own members."
                )
        read = self._read(outputs, data, sensitive)
        return {name: values for name, values in read.items() if name != FAILURE}

    def _queries(self, data: Data, sensitive: list[Sensitive]) -> Queries:
        pool, reference, _ = data.origin.rows
        # The queries, their copy in each worker, and the draws that they are made from.
        copies = len(self.probes) * DRAWS + sum(column.donors.size for column in sensitive) + 2
        size = self.form.bytes_each * len(pool) * copies
        needed = size * (2 + (os.cpu_count() or 1))
        require_memory(needed, f"Querying {self.users_code()}", "Lower data.pool.")
        probed = (pool, reference) if self.probes else None
        varied = [self.form.varied(pool, column) for column in sensitive]
        return self.form.queries(np.concatenate(data.origin.rows), probed, varied)

    def _read(
        self, outputs: Outputs, data: Data, sensitive: list[Sensitive], failure: str = ""
    ) -> dict[str, np.ndarray]:
        task = self.form.task
        values = outputs.values if self.form.written is None else task.standardized(outputs.values)
        targets = {name: getattr(data, name)[1] for name in ("pool", "reference", "test")}
        ends = np.cumsum([len(each) for each in targets.values()])
        *own, further = np.split(values, ends)
        copies = np.cumsum([len(self.probes) * DRAWS, *(each.donors.size for each in sensitive)])
        nearby, *varied = np.split(further.reshape(-1, ends[0], task.outputs), copies[:-1])
        read = {"logits": values[: ends[1]]}
        predicted = np.split(outputs.predicted, ends[:-1])
        for (name, truth), part, chosen in zip(targets.items(), own, predicted, strict=True):
            responses = task.read_outputs(part, truth)
            if task.outputs > 1:  # Its own threshold or vote decides.
                responses = responses._replace(correct=chosen == truth)
            read |= responses.named(name)
        probes = nearby.reshape(len(self.probes), DRAWS, ends[0], task.outputs).mean(1)
        for name, part in zip(self.probes, probes, strict=True):
            read[name] = task.probe_signals(part, targets["pool"])
        for column, part in zip(sensitive, varied, strict=True):
            read[column.signal] = task.probe_signals(part, targets["pool"])[..., 0].T
        read = {name: v if v.dtype == bool else v.astype(np.float32) for name, v in read.items()}
        return read | {FAILURE: np.frombuffer(failure.encode()[:512].ljust(512, b"\0"), np.uint8)}
