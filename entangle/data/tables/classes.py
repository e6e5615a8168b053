"""Converts a table's label column to classes, or to the targets of a regression."""

import collections
import re
from collections.abc import Iterator, Sequence

import numpy as np

from entangle.data.labels import Labels
from entangle.data.limits import require_count
from entangle.data.tables.cells import Column
from entangle.data.tables.columns import (
    alphabetical,
    category_names,
    flag_words,
    look_alikes,
    nearly_unique,
    positions_in,
    refuse_infinite,
)
from entangle.errors import UsageError
from entangle.messages import some

_CODE = re.compile(r"\d+([.,]\d+)?")
_ZERO_FRACTION = re.compile(r"[.,]0+$")


def fit_classes(column: Column, values: np.ndarray) -> Labels:
    """Returns the sorted classes and each row's index among them, or -1 if it has no label."""
    fractional, notes = False, []
    if flag_words(column, values).any() or np.isnan(values).all():
        names = category_names(column.texts)
        classes = alphabetical(set(names) - {""})
    else:
        refuse_infinite(column, values)
        equal = _equal_as_numbers(column, values)
        # A program writes 9.0 for 9 as soon as the column has a gap, so those are one class.
        codes = [texts for texts in equal if len({_ZERO_FRACTION.sub("", t) for t in texts}) > 1]
        if codes:
            names = ["" if np.isnan(v) else t for t, v in zip(column.texts, values, strict=True)]
            notes.append(f"The labels {some(codes[0])} are equal as numbers, and were kept apart.")
        else:
            names = ["" if np.isnan(value) else _class_name(value) for value in values]
            fractional = any("." in name for name in names)
            notes += [f"Read the labels {some(texts)} as one class." for texts in equal[:1]]
        value_of = dict(zip(names, values, strict=True))
        classes = sorted(set(names) - {""}, key=lambda name: (value_of[name], name))
    labels = positions_in(names, classes)[column.codes]
    labeled = int((labels >= 0).sum())

    subject = f"The label column {column.name!r}"
    if len(classes) < 2:
        found = f"only the class {classes[0]!r}" if classes else "no values"
        raise UsageError(
            f"{subject} has {found}, and a classifier needs at least two classes. "
            "Add rows of other classes, or set data.label to another column."
        )
    remedy = "Set data.label to the column with the classes, or set data.task to 'regression'."
    require_count(len(classes), "classes", f"Merge some if they are classes. {remedy}")
    if nearly_unique(len(classes), labeled) or (fractional and len(classes) > min(20, labeled / 2)):
        raise UsageError(
            f"{subject} has {len(classes):,} different values in {labeled:,} rows, so it looks "
            f"continuous or like an identifier. {remedy}"
        )
    return Labels(labels, tuple(classes), (*notes, *_doubts(classes, labels[labels >= 0])))


def fit_targets(column: Column, values: np.ndarray) -> Labels:
    """Returns each row's target for a regression, or NaN if it has none."""
    if (words := flag_words(column, values)).any():
        raise UsageError(
            f"{column.locate(words)}, and a regression needs numbers. Correct the cell, or if the "
            "column holds classes, leave data.task out."
        )
    refuse_infinite(column, values)
    return Labels(values[column.codes], (), ())


def _equal_as_numbers(column: Column, values: np.ndarray) -> list[list[str]]:
    """Returns labels that only their spelling tells apart, such as 1.1 and 1.10, or 07 and 7."""
    spellings = collections.defaultdict(list)
    for text, value in zip(column.texts, values, strict=True):
        if _CODE.fullmatch(text):
            spellings[value].append(text)
    return [sorted(texts) for texts in spellings.values() if len(texts) > 1]


def _class_name(value: float) -> str:
    return str(int(value)) if value.is_integer() else str(value)


def _doubts(classes: Sequence[str], labels: np.ndarray) -> Iterator[str]:
    if lone := [classes[index] for index in np.flatnonzero(np.bincount(labels) == 1).tolist()]:
        yield f"Some classes have only one row, so check for typos or totals: {some(lone)}."
    if alike := look_alikes(classes):
        yield f"Some classes differ only in case or punctuation, so check: {some(alike)}."
