"""Encodes the columns of new rows, and counts the cells that are empty or were never seen."""

from typing import Any, cast

import numpy as np

from entangle.data.forms.base import Notes
from entangle.data.tables.cells import Column
from entangle.data.tables.columns import Categorical, Numeric, apply_feature, positions_in
from entangle.errors import UsageError

_FILLED = "Filled {} with the training data's median, in {where}."
_EMPTY = "Read {} as the training data's category for those, in {where}."
_NEVER_EMPTY = "Read {} as no category, since the model has none for those, in {where}."
_RESPELLED = "Read {} as the training data's category with nearly that spelling, in {where}."
_UNSEEN = "Read {} with an unseen category as no category, in {where}."


def scaled(column: Column, values: np.ndarray, fitted: dict[str, Any], notes: Notes) -> np.ndarray:
    """Returns the `[rows, 1]` inputs for a column of numbers, given the value of each text."""
    feature = cast(Numeric, apply_feature(column, values, fitted))
    inputs = np.empty((len(column.codes), 1))
    feature.write(inputs)
    if (missing := np.isnan(feature.values)).any() and np.isnan(fitted["fill"]):
        raise UsageError(f"{column.locate(missing)}, and the model needs a number. Fill it in.")
    notes.count(_FILLED, "missing cell", column.counts[missing].sum(), column.name)
    return inputs


def one_hot(column: Column, categories: list[str], notes: Notes) -> np.ndarray:
    """Returns the `[rows, categories]` inputs. They are all zero for an unlisted category."""
    feature = Categorical(column, categories)
    inputs = np.zeros((len(column.codes), feature.width), bool)
    feature.write(inputs)
    empty = np.array([not name for name in feature.names])
    unlisted = feature.positions < 0
    respelled = (positions_in(feature.names, categories) < 0) & ~unlisted
    about_empty = _EMPTY if "" in categories else _NEVER_EMPTY
    notes.count(about_empty, "missing cell", column.counts[empty].sum(), column.name)
    notes.count(_RESPELLED, "cell", column.counts[respelled].sum(), column.name)
    notes.count(_UNSEEN, "cell", column.counts[unlisted & ~empty].sum(), column.name)
    return inputs
