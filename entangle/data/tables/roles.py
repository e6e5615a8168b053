"""Finds and reads the columns that have a role: labels, people and subgroups."""

import collections
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from entangle.data.arrays import Labels
from entangle.data.dataset import MOST_SUBGROUPS, as_cells, naming, subgroup_names
from entangle.data.limits import require_count
from entangle.data.people import count_people, one_spelling
from entangle.data.tables.cells import (
    LABEL_NAMES,
    MISSING,
    Column,
    Table,
    name_in_words,
    normalize_name,
)
from entangle.data.tables.columns import (
    alphabetical,
    case_may_matter,
    look_alikes,
    nearly_unique,
    positions_in,
)
from entangle.data.tables.dates import looks_like_date
from entangle.data.tables.numbers import as_number, flag_words, refuse_infinite
from entangle.errors import UsageError
from entangle.messages import Notice, note, some, warning

_CODE = re.compile(r"\d+([.,]\d+)?")
_ZERO_FRACTION = re.compile(r"[.,]0+$")
#: A whole number as a program prints it, which adds ".0" as soon as the column has a gap.
_PRINTED_INTEGER = re.compile(r"(0|-?[1-9]\d*)([.,]0)?")
_PERSON = (
    "patient|person|subject|user|customer|client|participant|respondent|student|household|employee"
    "|member|pid|uid|ptid|patid|u?subj|mrn|ssn|e-?mail"
)
_PERSON_NAME = re.compile(
    rf"(?i:(.*[ _.-])?id|({_PERSON})([ _.-]?(id|no|nbr|num|number|key))?)|.*[a-z]I[dD]"
)
#: An id has at least this many different values.
_FEW_PEOPLE = 20
#: Unless its name says that it is an id, no value has more than so many times the usual rows.
_MOST_ROWS = 4
#: Names of things that many people share.
_NO_PERSON = re.compile(
    r"\b(birth(day|date|year)?|born|dob|date|year|age|zip|postal|post|country|county|state|region|city"
    r"|district|village|location|school|sch|class|hospital|site|store|product|item|category|type)"
    r"(id|nr|code)?\b"
)
_FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*")


class Roles(NamedTuple):
    """The indices of the columns that the user gave a part to."""

    label: int
    id: int | None
    group: int | None
    by: list[int]
    drop: list[int]
    categorical: list[int]
    sensitive: list[int]


def find_roles(
    table: Table,
    label: str | int | None,
    id_column: str | int | None,
    group: str | int | None,
    by: Sequence[str | int],
    drop: Sequence[str | int],
    categorical: Sequence[str | int],
    sensitive: Sequence[str | int],
) -> Roles:
    """Finds the columns that the options name."""
    roles = Roles(
        label=label_column(table, label),
        id=None if id_column is None else table.find(id_column, "data.id"),
        group=None if group is None else table.find(group, "data.group"),
        by=[table.find(key, "audit.by") for key in by],
        drop=[table.find(key, "data.drop") for key in drop],
        categorical=[table.find(key, "data.categorical") for key in categorical],
        sensitive=[table.find(key, "audit.sensitive") for key in sensitive],
    )
    if roles.label in (roles.id, roles.group):
        option = "data.id" if roles.label == roles.id else "data.group"
        raise UsageError(f"data.label and {option} are the same column. Change one of them.")
    if roles.label in roles.drop:
        raise UsageError("data.drop names the column of data.label. Change one of them.")
    for index in set(roles.sensitive) & {roles.label, roles.id, roles.group}:
        raise UsageError(
            f"audit.sensitive names {table.names[index]!r}, which is the label or says whose "
            "record it is. The attacker is taken to know those. Name another column."
        )
    return roles


def label_column(table: Table, label: str | int | None) -> int:
    """Returns the index of the named column, or else of the one that is called like a label."""
    if label is not None:
        return table.find(label, "data.label")
    matches = [i for i, name in enumerate(table.names) if normalize_name(name) in LABEL_NAMES]
    if len(matches) != 1:
        raise UsageError(
            f"{'More than one' if matches else 'No'} column is called label, target or class. "
            "Set data.label to the name or 0-based index of the column with the classes "
            f"(-1 is the last). The columns are {some(table.names, limit=30)}."
        )
    return matches[0]


def fit_classes(
    column: Column, values: np.ndarray, *, is_further: bool = False, merges: bool = False
) -> Labels:
    """Returns the sorted classes and each row's index among them, or -1 if it has no label.

    With `is_further`, the rows are for a model that exists, so any number of classes will do.
    With `merges`, words that differ only in case or a final period are one class.
    """
    is_fractional = False
    notices: list[Notice] = []
    if flag_words(column, values).any() or np.isnan(values).all():
        names = column.categories
        if merges:
            names, notices = _in_one_spelling(column)
        classes = alphabetical(set(names) - {""})
    else:
        refuse_infinite(column, values)
        equal = _equal_as_numbers(column, values)
        codes = [texts for texts in equal if len({_ZERO_FRACTION.sub("", t) for t in texts}) > 1]
        if codes:
            names = ["" if np.isnan(v) else t for t, v in zip(column.texts, values, strict=True)]
            text = f"The labels {some(codes[0])} are equal as numbers, and were kept apart."
            notices.append(note("labels_kept_apart", text, labels=codes[0]))
        else:
            names = _as_written(column, values)
            is_fractional = bool((values % 1 > 0).any())
            if equal:
                text = f"Read the labels {some(equal[0])} as one class."
                notices.append(note("merged_labels", text, labels=equal[0]))
        value_of = dict(zip(names, values, strict=True))
        classes = sorted(set(names) - {""}, key=lambda name: (value_of[name], name))
    labels = positions_in(names, classes)[column.codes]
    if not is_further:
        _require_classes(column, classes, int((labels >= 0).sum()), is_fractional)
        notices += _doubts(classes, labels[labels >= 0])
    return Labels(labels, tuple(classes), notices)


def _in_one_spelling(column: Column) -> tuple[list[str], list[Notice]]:
    """Names each text's class by the most common of the spellings that look alike."""
    cells = collections.Counter[str]()
    for name, count in zip(column.categories, column.counts.tolist(), strict=True):
        cells[name] += count
    groups = look_alikes(sorted(cells, key=lambda name: (-cells[name], name)))
    symbols = case_may_matter(groups)
    if symbols:
        raise UsageError(
            f"The label column {column.name!r} has {some(symbols)}, which could be one class or "
            "several. Spell them alike, or to keep them apart, list the column in data.categorical."
        )
    usual = {name: spellings[0] for spellings in groups for name in spellings}
    lead = "Read labels that differ only in case or a final period as one class:"
    notices = naming("merged_labels", lead, "labels", list(usual))
    return [usual.get(name, name) for name in column.categories], notices


def _as_written(column: Column, values: np.ndarray) -> list[str]:
    """Names each text's class by the shortest spelling of its number in the column."""
    spellings: dict[float, str] = {}
    spelled = zip(column.texts, values, strict=True)
    for text, value in sorted(spelled, key=lambda pair: (len(pair[0]), pair[0])):
        if not np.isnan(value):
            spellings.setdefault(value, text)
    if all(map(_PRINTED_INTEGER.fullmatch, spellings.values())):
        spellings = {value: _ZERO_FRACTION.sub("", text) for value, text in spellings.items()}
    return [spellings.get(value, "") for value in values]


def _require_classes(column: Column, classes: list[str], rows: int, is_fractional: bool) -> None:
    subject = f"The label column {column.name!r}"
    if len(classes) < 2:
        content = f"only the class {classes[0]!r}" if classes else "no values"
        raise UsageError(
            f"{subject} has {content}, and a classifier needs at least two classes. "
            "Add rows of other classes, or set data.label to another column."
        )
    remedy = "Set data.label to the column with the classes, or set data.task to 'regression'."
    require_count(len(classes), "classes", f"Merge some if they are classes. {remedy}")
    if nearly_unique(len(classes), rows) or (is_fractional and len(classes) > min(20, rows / 2)):
        raise UsageError(
            f"{subject} has {len(classes):,} different values in {rows:,} rows, so it looks "
            f"continuous or like an identifier. {remedy}"
        )


def fit_targets(column: Column, values: np.ndarray) -> Labels:
    """Returns each row's target for a regression, or NaN if it has none."""
    words = flag_words(column, values)
    if words.any():
        raise UsageError(
            f"{column.locate(words)}, and a regression needs numbers. Correct the cell, or if the "
            "column holds classes, leave data.task out."
        )
    refuse_infinite(column, values)
    return Labels(values[column.codes])


def _equal_as_numbers(column: Column, values: np.ndarray) -> list[list[str]]:
    """Returns labels that only their spelling tells apart, such as 1.1 and 1.10, or 07 and 7."""
    spellings = collections.defaultdict(list)
    for text, value in zip(column.texts, values, strict=True):
        if _CODE.fullmatch(text):
            spellings[value].append(text)
    return [sorted(texts) for texts in spellings.values() if len(texts) > 1]


def _doubts(classes: Sequence[str], labels: np.ndarray) -> Iterator[Notice]:
    lone = [classes[index] for index in np.flatnonzero(np.bincount(labels) == 1).tolist()]
    lead = "Some classes have only one row, so check for typos or totals:"
    yield from naming("single_row_classes", lead, "classes", lone)
    lead = "Some classes differ only in case or punctuation, so check:"
    alike = [name for spellings in look_alikes(classes) for name in spellings]
    yield from naming("similar_classes", lead, "classes", alike)


def people_in(column: Column) -> np.ndarray:
    """Returns each row's person. All of a person's rows get one spelling."""
    missing = np.array([text.lower() in MISSING for text in column.texts])
    if missing.any():
        raise UsageError(
            f"{column.locate(missing)}, so nothing says whose record that is. Fill in the person, "
            "or drop the row."
        )
    return one_spelling(np.array(column.categories))[column.codes]


def cells_in(column: Column, values: np.ndarray) -> np.ndarray:
    """Returns each row's cell, as `as_cells` does. `values` has each text's number."""
    names = np.array([name or "missing" for name in column.categories])
    numbers = np.full(len(names), np.nan) if flag_words(column, values).any() else values
    return as_cells(names, numbers)[column.codes]


def subgroups_in(column: Column, values: np.ndarray) -> np.ndarray:
    """`cells_in` for a column by whose values leakage is reported."""
    cells = cells_in(column, values)
    count = len(set(subgroup_names(cells)))
    if count > MOST_SUBGROUPS:
        raise UsageError(
            f"audit.by names {column.name!r}, which has {count:,} different values, and the limit "
            f"is {MOST_SUBGROUPS}. Merge some. For a column that names people, use data.group."
        )
    return cells


def repeated_ids(columns: Sequence[Column]) -> list[Notice]:
    """Warns of each column that seems to name people who have several rows."""
    notices = []
    for column in columns:
        counts = column.counts[[text.lower() not in MISSING for text in column.texts]]
        rows = int(counts.sum())
        # With one value in a quarter of the rows, it is mostly zero or the like.
        if len(counts) < _FEW_PEOPLE or counts.max() > rows / 4:
            continue
        is_named = bool(_PERSON_NAME.fullmatch(column.name))
        if _is_shared(column.name) or not (is_named or _acts_as_id(column, columns)):
            continue
        people = count_people([text for text in column.texts if text.lower() not in MISSING])
        if people <= 0.98 * rows:
            text = (
                f"The column {column.name!r} looks like a repeated id: {rows:,} rows hold "
                f"{people:,} different values. If those are people, each one's rows were split "
                "between members and non-members, which understates leakage and flatters accuracy. "
                f"Set data.group to {column.name!r}."
            )
            fields = {"rows": rows, "people": people}
            notices.append(warning("repeated_id", text, column=column.name, **fields))
    return notices


def _is_shared(name: str) -> bool:
    """Whether a name such as `zipCode` or `birth_date` is of something that many people share."""
    words = name_in_words(name)
    is_personal = re.search(rf"\b({_PERSON}) ?(id|no|nbr|num|number|key)\b", words)
    return bool(_NO_PERSON.search(words) and not is_personal)


def _acts_as_id(column: Column, columns: Sequence[Column]) -> bool:
    """Whether its values are many codes, about equally frequent, that settle another column's."""
    if len(column.texts) < max(len(column.codes) / 20, 2 * _FEW_PEOPLE):
        return False
    first = [text for text in column.texts[:100] if text.lower() not in MISSING]
    are_codes = all(re.search(r"\d", text) for text in first) or "name" in column.name.lower()
    if not are_codes or any(looks_like_date(text) or _FRACTION.fullmatch(text) for text in first):
        return False
    # Of a measurement, the middling values repeat much more often than the others.
    if column.counts.max() > _MOST_ROWS * np.median(column.counts):
        return False
    others = itertools.islice((other for other in columns if other is not column), 50)
    return any(_fixes(column, other) for other in others)


def _fixes(column: Column, other: Column) -> bool:
    """Whether rows with one value in `column` agree in `other`, as a person's rows do in sex."""
    order = np.argsort(column.codes, stable=True)
    same = np.diff(column.codes[order]) == 0
    agrees = np.diff(other.codes[order])[same] == 0
    by_chance = np.sum((other.counts / len(order)) ** 2)
    is_coarser = 2 * len(other.texts) < len(column.texts)
    if not (is_coarser and by_chance < 0.8 and len(agrees) >= 30 and agrees.mean() > 0.995):
        return False
    # An age settles its age group too, but each of those is one stretch of ages.
    numbers = np.array([as_number(text) or 0 for text in column.texts])[column.codes]
    changes = np.count_nonzero(np.diff(other.codes[np.argsort(numbers, stable=True)]))
    return bool(not numbers.any() or changes > 2 * len(other.texts))
