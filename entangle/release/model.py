"""A finished model in use: raw records in, and predictions out."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from entangle import files
from entangle.data.answers import PREDICTION, Answers, as_labels
from entangle.data.encoder import Chunk, Encoder, Notes
from entangle.defenses import Defense
from entangle.engine import estimators
from entangle.errors import UsageError, running_users_code
from entangle.models.network import Network, flattened
from entangle.models.own import OwnModule
from entangle.progress import Progress, say
from entangle.release import folder as stored
from entangle.release import legacy
from entangle.release.legacy import Unsized
from entangle.release.serving import EstimatorDescription, released
from entangle.types import Array, Inputs, PathLike, Variables

_LARGEST_BATCH = 512
_INPUTS_IN_A_BATCH = 2**16
_OUTPUTS_IN_A_BATCH = 2**23


@dataclasses.dataclass(frozen=True, eq=False)
class NetworkPredictor:
    """A network with its variables, and the output defense that it is used through, if any."""

    network: Network
    variables: Variables
    encoder: Encoder
    answers: Answers
    defense: Defense | None = None
    random_logits: np.ndarray | None = None

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        # With one batch size, there is one program, and a record is always rounded alike.
        size = self._batch_size
        run, weights = self._compiled
        padding = np.zeros((-len(inputs) % size, *inputs.shape[1:]), inputs.dtype)
        filled = np.concatenate([inputs, padding])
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
    def _compiled(self) -> tuple[Callable[[Variables, np.ndarray], Array], Variables]:
        return jax.jit(jax.vmap(self.of_record, (None, 0))), jax.device_put(self.variables)

    @functools.cached_property
    def _batch_size(self) -> int:
        record = jax.ShapeDtypeStruct((1, *self.encoder.shape), self.encoder.dtype)
        outputs = jax.eval_shape(self.network.apply, self.variables, record).size
        by_inputs = _INPUTS_IN_A_BATCH // math.prod(self.encoder.shape)
        return max(min(_LARGEST_BATCH, by_inputs, _OUTPUTS_IN_A_BATCH // outputs), 1)


@dataclasses.dataclass(frozen=True)
class EstimatorPredictor:
    """An estimator that was fitted as in a study, on records in the form that its folder names."""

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
        remedy = "Pass the one that was made with the folder."
        try:
            self._labels.indices(self.estimator, self._seen)
        except ValueError:
            raise UsageError(
                f"The estimator was fitted on other labels than this folder's. {remedy}"
            ) from None
        has_names = hasattr(self.estimator, "feature_names_in_")
        is_fitted = has_names or hasattr(self.estimator, "n_features_in_")
        if is_fitted and self.described.has_names not in (None, has_names):
            raise UsageError(
                f"The estimator was fitted on records in another form than this folder's. {remedy}"
            )

    def __call__(self, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
        """Returns `Answers.values`, and its own predictions."""
        form = self.described.inputs or "encoded"
        given = flattened(inputs) if form == "encoded" else estimators.in_form(inputs, form)
        remedy = (
            "Pass records like its training data, and the estimator that came with this folder."
        )
        with running_users_code(f"The estimator {self.described.name}", remedy):
            queries = estimators.Queries(given, len(given))
            # An audit raises a probability of zero a little, which a user must not see.
            values, chosen = estimators.outputs_of(
                self.estimator, queries, self._labels, self._seen, exact=True
            )
        if self.answers.classes is None:
            values = (
                values if self.described.is_in_units else self.answers.values(np, values, values)
            )
            return values, values[:, 0]
        return values, self.classes[chosen if self.described.inputs else values.argmax(1)]

    @property
    def classes(self) -> np.ndarray:
        """The labels that a classifier answers in."""
        labels = self.described.labels
        return cast(np.ndarray, self.answers.classes) if labels is None else as_labels(labels)

    @property
    def _seen(self) -> np.ndarray:
        return np.array(self.described.seen, int)

    @property
    def _labels(self) -> estimators.Labels:
        width = self.answers.outputs
        if self.described.labels is not None:
            return estimators.Labels(width, self.classes)
        has_gaps = np.array_equal(getattr(self.estimator, "classes_", ()), self._seen)
        return estimators.Labels(width, np.arange(width) if has_gaps else None)


_Predictor = NetworkPredictor | EstimatorPredictor


class LoadedModel:
    """A model that takes raw records and answers in your own labels. `entangle.load` makes one.

    Attributes:
        classes: The labels, in the order of `predict_proba`'s columns. They are integers if all
            of them are. It is None for a regression or a language model.
        estimator: The outside estimator that `load` was given, if any.
    """

    def __init__(self, folder: Path, module: object, defense: object, estimator: Any):
        self.folder = folder
        self.estimator = estimator
        self.serving, saved = stored.read(folder)
        self.classes = self.serving.answers.classes
        self.target_scaling = self.serving.answers.target_scaling
        self.encoding = getattr(self.serving.inputs, "columns", ())
        _refuse_unused("a module", module, self.serving.module)
        _refuse_unused("an estimator", estimator, self.serving.estimator)
        _refuse_unused("an output defense", defense, self.serving.output_defense)
        self.network = self.variables = None
        if self.serving.module and saved:
            self.network = self.serving.module.network(module, self.serving.answers.outputs)
            self.variables = self.network.from_module(saved)
        described = self.serving.output_defense
        self._defense = described.restored(defense) if described else None
        self._predictors: dict[tuple[tuple[int, ...], str], _Predictor] = {}
        if not isinstance(self.serving.inputs, Unsized):
            predictor = self._predictor(self.serving.inputs)  # A mismatch shows now.
            if isinstance(predictor, EstimatorPredictor) and self.classes is not None:
                self.classes = predictor.classes

    def predict(self, rows: object) -> np.ndarray:
        """Returns one prediction for each record, in order.

        Args:
            rows: The path of a file or a folder, a DataFrame, an array, or a list of records.
                Empty cells and unseen categories are counted on standard error.

        Returns:
            Labels from `classes`, a regression's numbers in its own units, or for a language
            model, each text's perplexity.

        Example:
            ```python
            model.predict([{"age": 61, "sex": "F"}, {"age": 34, "sex": "M"}])
            ```
        """
        return np.concatenate([columns[PREDICTION] for _, _, columns in self.values(rows)])

    def predict_proba(self, rows: object) -> np.ndarray:
        """Returns the probability of each class for each record, after any output defense.

        Args:
            rows: As for `predict`.

        Returns:
            An array `[records, classes]`, with its columns in the order of `classes`.

        Example:
            ```python
            risk = model.predict_proba("new.csv")[:, list(model.classes).index("yes")]
            ```
        """
        if self.classes is None:
            raise UsageError("This model has no classes, and so no probabilities. Use predict.")
        return np.concatenate([values for _, values, _ in self.values(rows)])

    def export(
        self, output: PathLike, *, format: str | None = None, example: object = None
    ) -> Path:
        """Writes the model to a new folder, in a form that runs without Entangle.

        Args:
            output: The folder. It also gets `preprocessing.json`, and a `README.md` about it.
            format: `"onnx"` or `"stablehlo"`. By default it is ONNX, if the `onnx` extra is
                installed and can convert the model.
            example: Some records, if the model's folder does not record their shape.

        Returns:
            The path of the exported model in that folder.

        Example:
            ```python
            model.export("exported", format="onnx")
            ```
        """
        from entangle.release import export

        legacy.refuse_rare(self.folder, self.serving)
        predictor = self._predictor(self._encoder(example, Notes()))
        if not isinstance(predictor, NetworkPredictor):
            raise UsageError("Only Flax models can be exported. Use the estimator's own library.")
        return export.write(files.local_path(output), predictor, self.folder, format)

    def values(self, rows: object) -> Iterator[tuple[Chunk, np.ndarray, dict[str, np.ndarray]]]:
        """Yields each chunk with its `Answers.values` and columns, and then says what it found."""
        notes = Notes()
        encoder = self._encoder(rows, notes)
        done = 0.0
        count = 0
        predictor = self._predictor(encoder)
        with Progress(1) as progress:
            for chunk in encoder.read(rows, notes, self.folder):
                if count:  # What fits in one chunk is done too soon to need a bar.
                    with progress.step(f"{count:,} records predicted", chunk.share - done):
                        done = chunk.share
                own = {}
                if isinstance(predictor, EstimatorPredictor):
                    values, own[PREDICTION] = predictor(chunk.inputs)
                else:
                    values = predictor(chunk.inputs)
                finite = np.isfinite(values).all(1)
                if not finite.all():
                    raise UsageError(
                        f"The model gives no finite answer for record {count + finite.argmin()}, "
                        "counted from 0. Check it for a value that is far too large."
                    )
                count += len(values)
                yield chunk, values, self.serving.answers.columns(values) | own
        if not count:
            raise UsageError("There are no records to predict. Give at least one.")
        for note in notes:
            say(note)

    def _encoder(self, rows: object, notes: Notes) -> Encoder:
        inputs: Encoder | Unsized = self.serving.inputs
        if isinstance(inputs, Unsized):
            return inputs.encoder_for(rows, notes)
        return self.serving.estimator.encoder(inputs) if self.serving.estimator else inputs

    def _predictor(self, encoder: Encoder) -> _Predictor:
        key = encoder.shape, encoder.dtype
        if key not in self._predictors:
            self._predictors[key] = self._new_predictor(encoder)
        return self._predictors[key]

    def _new_predictor(self, encoder: Encoder) -> _Predictor:
        serving = self.serving
        network = self.network
        variables = self.variables
        if serving.estimator:
            return EstimatorPredictor(self.estimator, serving.estimator, serving.answers)
        assert serving.module and network and variables
        serving.module.check(network, variables, encoder)
        if not self._defense:
            return NetworkPredictor(network, variables, encoder, serving.answers)
        logits = stored.random_logits(self.folder, network, variables, encoder)
        return NetworkPredictor(network, variables, encoder, serving.answers, self._defense, logits)


def load(
    folder: PathLike,
    *,
    module: OwnModule | None = None,
    defense: Defense | type[Defense] | str | None = None,
    estimator: object = None,
) -> LoadedModel:
    """Opens a finished model, to predict with it or to export it.

    It never unpickles, and never imports code that the folder names. So if the model was made
    with code of your own, pass that code again.

    Args:
        folder: A model's folder, from `entangle.ship` or `entangle.protect`.
        module: Your own linen or NNX module, what builds it, or `"package:name"`. Its weights
            come from the folder.
        defense: Your own defense, its class, or `"package:name"`, if it overrides `release`.
        estimator: The fitted estimator, if the folder is for an outside estimator.

    Returns:
        The model.

    Example:
        ```python
        model = entangle.load("defended")
        labels = model.predict("new-patients.csv")
        ```
    """
    return LoadedModel(files.local_path(folder).absolute(), module, defense, estimator)


def _refuse_unused(what: str, given: object, described: object) -> None:
    if given is not None and described is None:
        raise UsageError(f"This model does not use {what}. Leave it out.")
