"""What is read off each arm's models, and how it becomes signals and measures of utility."""

import zlib
from collections.abc import Callable, Collection

import numpy as np

from entangle.attacks import surrogates
from entangle.attacks.signals import Signals
from entangle.audit import learning
from entangle.audit.leakage import Auditor
from entangle.audit.probes import FitSurrogates, QueryLogits, QueryNearby
from entangle.audit.queries import Query, QueryRelease, QueryWeights
from entangle.audit.secrets import Secrets
from entangle.audit.splits import Assignment
from entangle.audit.text_queries import QueryText
from entangle.data.dataset import Dataset, Tokenizer
from entangle.data.texts.tokens import text_of
from entangle.defenses import Defense
from entangle.engine.stages import Stage, in_order
from entangle.procedures import Data, Procedure
from entangle.stats.intervals import Estimate
from entangle.study.arms import Arm

#: The arrays of all of an arm's stages, by name, with models along the first axis.
Read = dict[str, np.ndarray]
#: How long the white-box attacker refits the masked weights.
REFIT_EPOCHS = 5


def plain_query(dataset: Dataset) -> Query:
    """The query that measures utility on this kind of data."""
    return QueryText() if dataset.kind == "texts" else Query()


class Readings:
    """How an arm is queried and measured. Subclasses add the queries for one kind of model.

    Attributes:
        utility: The measure of utility that verdicts use.
        skipped: The default attacks that this data is too large for, each with the reason.
    """

    utility = "test_accuracy"
    _query = Query()

    def __init__(self, data: Data, assignment: Assignment):
        self._data, self._pool = data, assignment.pool
        self._validation = slice(assignment.reference - assignment.validation, None)
        self._audited = slice(assignment.audited)
        self.skipped: dict[str, str] = {}

    def stages(self, arm: Arm) -> list[Stage]:
        """The stages that query an arm, the main one first."""
        return list(self._queries(arm).values())

    def extras(self, arm: Arm) -> list[str]:
        """The names of an arm's extra signals."""
        return [name for names in self._queries(arm) for name in names]

    def read(self, arm: Arm, results: Callable[[Stage], Read]) -> Read:
        """Joins the results of an arm's stages."""
        return {name: array for stage in self.stages(arm) for name, array in results(stage).items()}

    def signals(self, arm: Arm, read: Read, *, selecting: bool) -> Signals:
        """The pool's signals. A search, which must not see the test set, has another population."""
        name, rows = ("reference", self._validation) if selecting else ("test", slice(None))
        extras = {extra: read[extra][:, : self._pool] for extra in self.extras(arm)}
        population = read[name][:, rows], self._classes(name)[rows]
        return Signals(read["pool"], self._classes("pool"), *population, extras)

    def reference_signals(self, pool: Signals, read: Read) -> Signals:
        """The signals of the reference records that only half of the models use."""
        records = read["reference"][:, self._audited], self._classes("reference")[self._audited]
        # A probe that reads these records has them after the pool.
        rest = {extra: read[extra][:, self._pool :] for extra in pool.extras}
        extras = {extra: values for extra, values in rest.items() if values.size}
        return Signals(*records, pool.population, pool.population_labels, extras)

    def learned(self, read: Read, auditor: Auditor) -> bool:
        """Whether the arm's models do clearly better than a constant prediction."""
        raise NotImplementedError

    def measure(self, read: Read, auditor: Auditor) -> dict[str, Estimate]:
        """Utility on the test set, on members, and on the reference records that nothing uses."""
        means: dict[str, Callable[[str], Estimate]] = {
            "test": lambda key: auditor.mean(read[f"test{key}"]),
            "train": lambda key: auditor.mean(read[f"pool{key}"], auditor.design.membership),
            "reference": lambda key: auditor.mean(read[f"reference{key}"][:, self._validation]),
        }
        return {
            f"{name}_{measure}": estimate
            for name, mean in means.items()
            for measure, estimate in self._query.utility(mean).items()
        }

    def _classes(self, name: str) -> np.ndarray:
        return getattr(self._data, name)[1]

    def _queries(self, arm: Arm) -> dict[tuple[str, ...], Stage]:
        """By the extra signals that each gives."""
        raise NotImplementedError


class ClassifierReadings(Readings):
    """For tables and images."""

    def __init__(
        self,
        data: Data,
        assignment: Assignment,
        dataset: Dataset,
        wanted: Collection[str],
        white_box: bool,
    ):
        """`wanted` names the signals to read on every arm, where the choice is the user's."""
        super().__init__(data, assignment)
        self._wanted, self._white_box = set(wanted), white_box
        self._binary, images = len(dataset.classes) == 2, dataset.kind == "images"
        self._nearby = QueryNearby(assignment.audited, assignment.validation, images)
        self._fit = None
        if self._wanted.intersection(surrogates.SIGNALS):
            records = assignment.pool + assignment.reference
            if reason := surrogates.beyond_limits(records, len(dataset.classes)):
                self.skipped["surrogate"] = f"{reason} Lower data.pool or data.reference."
            else:
                known = map(np.concatenate, zip(data.pool, data.reference, strict=True))
                probed = assignment.pool + assignment.audited
                self._fit = FitSurrogates(surrogates.Surrogates(*known), probed)

    def learned(self, read: Read, auditor: Auditor) -> bool:
        labels = self._classes("pool")
        if learning.classifier_learned(auditor, read["pool_correct"], labels):
            return True
        return self._binary and learning.ranks_two_classes(auditor, read["pool"][..., 0], labels)

    def _queries(self, arm: Arm) -> dict[tuple[str, ...], Stage]:
        recipe = arm.recipe
        queries: dict[tuple[str, ...], Procedure] = {(): Query(recipe.augment)}
        if recipe.defense.masks_outputs:
            queries["released", "label_only"] = QueryRelease(recipe.defense)
        elif "label_only" in self._wanted:
            queries["label_only",] = QueryRelease(Defense())
        if self._white_box and arm.has_mask:
            plain = recipe.replace(defense=Defense(), epochs=REFIT_EPOCHS, on_reference=None)
            queries["gradient", "refit"] = QueryWeights(plain)
        elif self._white_box:  # Or the arms with a mask alone would face the stronger attacker.
            queries["gradient",] = QueryWeights()
        if self._wanted.intersection(self._nearby.names):
            queries[self._nearby.names] = self._nearby
        stages = {names: _querying(arm.model, query) for names, query in queries.items()}
        if self._fit:
            logits = {"queried": _querying(arm.model, QueryLogits())}
            stages[surrogates.SIGNALS] = Stage("signals", self._fit, logits)
        return stages


class TextReadings(Readings):
    """For language models. The attack `reference` compares with θ₀."""

    utility = "test_perplexity"
    _query = QueryText()

    def __init__(
        self, data: Data, assignment: Assignment, tokenizer: Tokenizer, secrets: Secrets | None
    ):
        super().__init__(data, assignment)
        self._secrets = secrets
        texts = (text_of(tokens, tokenizer) for tokens in data.pool[1])
        self._compressed = np.array([len(zlib.compress(text.encode())) for text in texts])
        self._unigram = learning.unigram_surprise(data.pool[1], data.reference[1], tokenizer.size)

    def stages(self, arm: Arm) -> list[Stage]:
        return [*super().stages(arm), _querying(in_order([arm.model])[0], self._query)]

    def read(self, arm: Arm, results: Callable[[Stage], Read]) -> Read:
        *own, initial = map(results, self.stages(arm))
        read = {name: array for part in own for name, array in part.items()}
        loss, initial_loss = (r["pool_surprise"] / r["pool_tokens"] for r in (read, initial))
        scores = {
            "zlib": -loss / self._compressed,
            "against_initial": initial_loss - loss,
            "min_k": read["pool_min_k"],
            "min_k_plus": read["pool_min_k_plus"],
        }
        return read | {name: values[..., None] for name, values in scores.items()}

    def measure(self, read: Read, auditor: Auditor) -> dict[str, Estimate]:
        measures = super().measure(read, auditor)
        if self._secrets:
            saw = auditor.design.membership[:, : self._secrets.count]
            for name in ("secret_exposure", "secret_extracted"):
                measures[name] = auditor.mean(read[name], saw)
                measures[f"{name}_unseen"] = auditor.mean(read[name], ~saw)
        return measures

    def learned(self, read: Read, auditor: Auditor) -> bool:
        return learning.language_model_learned(auditor, read["pool_surprise"], self._unigram)

    def _classes(self, name: str) -> np.ndarray:
        return np.zeros(len(super()._classes(name)), int)

    def _queries(self, arm: Arm) -> dict[tuple[str, ...], Stage]:
        extras = "zlib", "against_initial", "min_k", "min_k_plus"
        queries: dict[tuple[str, ...], Stage] = {extras: _querying(arm.model, self._query)}
        return queries | {(): _querying(arm.model, self._secrets)} if self._secrets else queries


def _querying(model: Stage, query: Procedure) -> Stage:
    return Stage("signals", query, {"model": model})
