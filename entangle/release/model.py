"""A finished model in use: raw records in, and predictions out."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import flax.linen as nn
import numpy as np

from entangle import files
from entangle.data.forms.base import Chunk, Form, Notes
from entangle.data.forms.unsized import Unsized
from entangle.defenses import Defense
from entangle.errors import UsageError
from entangle.release import folder as stored
from entangle.release import format_one, output_defense
from entangle.release.predictors import EstimatorPredictor, NetworkPredictor
from entangle.report.progress import Progress, say
from entangle.tasks.answers import PREDICTION

_Predictor = Callable[[np.ndarray], np.ndarray]


class LoadedModel:
    """A model that takes raw records and answers in your own labels. `entangle.load` makes one.

    Attributes:
        classes: The labels, in the order of `predict_proba`'s columns. They are integers if all
            of them are. It is None for a regression or a language model.
        estimator: The outside estimator that `load` was given, if any.
    """

    def __init__(self, folder: Path, module: Any, defense: Any, estimator: Any):
        self.folder, self.estimator = folder, estimator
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
        self._defense = (described := self.serving.output_defense) and described.restored(defense)
        self._predictors: dict[tuple[Any, ...], _Predictor] = {}
        if not isinstance(self.serving.inputs, Unsized):
            self._predictor(self.serving.inputs)  # A mismatch shows now, and not at first use.

    def predict(self, rows: Any) -> np.ndarray:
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
        return self.serving.answers.columns(self._all_values(rows))[PREDICTION]

    def predict_proba(self, rows: Any) -> np.ndarray:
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
        return self._all_values(rows)

    def export(
        self, output: str | os.PathLike[str], *, format: str | None = None, example: Any = None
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

        format_one.refuse_rare(self.folder, self.serving)
        predictor = self._predictor(self._form(example, Notes()))
        if not isinstance(predictor, NetworkPredictor):
            raise UsageError("Only Flax models can be exported. Use the estimator's own library.")
        return export.write(files.local_path(output), predictor, self.folder, format)

    def values(self, rows: Any) -> Iterator[tuple[Chunk, np.ndarray]]:
        """Yields each chunk of records with its `Answers.values`, and then says what it found."""
        notes = Notes()
        form, done, count = self._form(rows, notes), 0.0, 0
        predictor = self._predictor(form)
        with Progress(1) as progress:
            for chunk in form.read(rows, notes, self.folder):
                if count:  # What fits in one chunk is done too soon to need a bar.
                    with progress.step(f"{count:,} records predicted", chunk.share - done):
                        done = chunk.share
                values = predictor(chunk.inputs)
                if not (finite := np.isfinite(values).all(1)).all():
                    raise UsageError(
                        f"The model gives no finite answer for record {count + finite.argmin()}, "
                        "counted from 0. Check it for a value that is far too large."
                    )
                count += len(values)
                yield chunk, values
        if not count:
            raise UsageError("There are no records to predict. Give at least one.")
        for note in notes:
            say(note)

    def _all_values(self, rows: Any) -> np.ndarray:
        return np.concatenate([values for _, values in self.values(rows)])

    def _form(self, rows: Any, notes: Notes) -> Form:
        inputs: Form | Unsized = self.serving.inputs
        return inputs.form_for(rows, notes) if isinstance(inputs, Unsized) else inputs

    def _predictor(self, form: Form) -> _Predictor:
        if (key := (form.shape, form.dtype)) not in self._predictors:
            self._predictors[key] = self._new_predictor(form)
        return self._predictors[key]

    def _new_predictor(self, form: Form) -> _Predictor:
        serving, network, variables = self.serving, self.network, self.variables
        if serving.estimator:
            return EstimatorPredictor(self.estimator, serving.estimator, serving.answers)
        assert serving.module and network and variables
        serving.module.check(network, variables, form)
        if not self._defense:
            return NetworkPredictor(network, variables, form, serving.answers)
        if (logits := stored.random_logits(self.folder)) is None:
            logits = output_defense.random_logits(
                network, variables, output_defense.usual_range(form)
            )
        return NetworkPredictor(network, variables, form, serving.answers, self._defense, logits)


def load(
    folder: str | os.PathLike[str],
    *,
    module: nn.Module | Callable[..., nn.Module] | str | None = None,
    defense: Defense | type[Defense] | str | None = None,
    estimator: Any = None,
) -> LoadedModel:
    """Opens a finished model, to predict with it or to export it.

    It never unpickles, and never imports code that the folder names. So if the model was made
    with code of your own, pass that code again.

    Args:
        folder: A model's folder, from `entangle.ship` or `entangle.protect`.
        module: Your own Flax module, its class, or `"package:name"`.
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


def _refuse_unused(what: str, given: Any, described: object) -> None:
    if given is not None and described is None:
        raise UsageError(f"This model does not use {what}. Leave it out.")
