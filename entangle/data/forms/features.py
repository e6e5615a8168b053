"""Encodes the columns of new rows, and counts the cells that are empty or were never seen."""

import collections
from typing import Any, cast

import numpy as np

from entangle.data.forms.base import Notes
from entangle.data.tables.cells import Column
from entangle.data.tables.columns import (
    Numeric,
    apply_feature,
    category_names,
    loosely,
    positions_in,
)
from entangle.errors import UsageError

_FILLED = "Filled {} with the training data's median, in {where}."
_EMPTY = "Read {} as the training data's category for those, in {where}."
_NEVER_EMPTY = "Read {} as no category, since the training data had none empty, in {where}."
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
    """Returns the `[rows, categories]` inputs. They are all zero for a category that is new."""
    names = category_names(column.texts)
    positions = positions_in(names, categories)
    if (inexact := positions < 0).any():
        by_value = collections.defaultdict(list)
        for position, category in enumerate(categories):
            by_value[_value(category)].append(position)
        for index in np.flatnonzero(inexact):
            if len(alike := by_value[_value(names[index])]) == 1:
                positions[index] = alike[0]
    empty, unseen = np.array([not name for name in names]), positions < 0
    about_empty = _EMPTY if "" in categories else _NEVER_EMPTY
    notes.count(about_empty, "missing cell", column.counts[empty].sum(), column.name)
    notes.count(_RESPELLED, "cell", column.counts[inexact & ~unseen].sum(), column.name)
    notes.count(_UNSEEN, "cell", column.counts[unseen & ~empty].sum(), column.name)
    return positions[column.codes, None] == np.arange(len(categories))


def _value(name: str) -> float | str:
    """What is left of a category when it is typed or saved anew: 2 may be 2.0, and TRUE True."""
    try:
        return loosely(name) if "_" in name else float(name)
    except ValueError:
        return loosely(name)
