"""Reads texts, labeled texts and chats from records: in JSON Lines, a table or Python."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pyarrow import parquet

from entangle.data.arrays import from_arrays
from entangle.data.charsets import decode, encoding_notices
from entangle.data.limits import require_memory
from entangle.data.tables import json_records
from entangle.data.tables.cells import Table, category_names
from entangle.data.tables.formats import read_cells
from entangle.data.tables.numbers import read_numbers
from entangle.data.tables.roles import (
    fit_classes,
    label_column,
    people_in,
    repeated_ids,
    subgroups_in,
)
from entangle.data.tables.rows import ExpectedTable
from entangle.data.texts.layouts import IN_A_CHAT, USUAL, Fields, Record, is_chat, value_of
from entangle.data.texts.reader import SHRINK, Texts, checked
from entangle.errors import UsageError
from entangle.messages import errors_naming


def read_json_lines(
    path: Path,
    *,
    text: str | None = None,
    prompt: str | None = None,
    id_column: str | None = None,
    group: str | None = None,
    charset: str | None = None,
) -> Texts:
    """Reads a JSON Lines file, which holds one JSON object on each line.

    Args:
        path: The file.
        text: The field that holds the text, the chat, or the answer to a prompt. By default it is
            `text`, or else one of the usual fields of chats.
        prompt: The field that holds the prompt.
        id_column: A field that names the records.
        group: A field that says whose text each is.
        charset: The file's encoding (`data.encoding`). By default, detected.
    """
    with errors_naming(path):
        require_memory(8 * path.stat().st_size, "Reading the file", SHRINK)
        content, assumed = decode(path.read_bytes(), charset)
        records = dict(json_records.parse_lines([content]))
        corpus = _of_records(records, "line", text, prompt, id_column, group)
    corpus.notices += encoding_notices(assumed)
    corpus.charset = charset
    return checked(corpus)


def read_text_column(
    path: Path,
    *,
    text: str | None = None,
    prompt: str | None = None,
    id_column: str | int | None = None,
    group: str | int | None = None,
    header: bool | None = None,
    charset: str | None = None,
) -> Texts:
    """Reads the texts or the chats in a table. The arguments are as in `read_json_lines`.

    `header` says whether a text file names its columns. By default, that is detected.
    """
    with errors_naming(path):
        records = _records_in(path, charset)
        values = (value for record in records for value in record.values())
        if any(isinstance(value, list | dict) for value in values):
            numbered = dict(enumerate(records))
            return checked(_of_records(numbered, "row", text, prompt, id_column, group))
        options = text, prompt, id_column, group, header, charset
        return checked(_read_table(path, *options, untrimmed=records)[0])


def read_labeled_texts(
    path: Path,
    *,
    text: str | None = None,
    label: str | int | None = None,
    id_column: str | int | None = None,
    group: str | int | None = None,
    by: Sequence[str | int] = (),
    header: bool | None = None,
    charset: str | None = None,
    categorical: Sequence[str | int] = (),
    infer_types: bool = True,
) -> Texts:
    """Reads a table's texts, with their labels and the columns `by` as in `read_table`."""
    with errors_naming(path):
        corpus, table = _read_table(
            path, text or "text", None, id_column, group, header, charset, label, *by
        )
        column = table.column(label_column(table, label))
        if column.index == table.find(corpus.column, "data.text"):
            raise UsageError("data.label and data.text are the same column. Change one of them.")
        if corpus.chats:
            raise UsageError("A classifier takes plain texts, and these are chats. Set data.text.")
        values = read_numbers(column, None, table.delimiter)
        as_written = [table.find(key, "data.categorical") for key in categorical]
        merges = infer_types and column.index not in as_written
        corpus.labels, corpus.classes, doubts = fit_classes(column, values, merges=merges)
        corpus.notices += doubts
        for subgroup in (table.column(table.find(key, "audit.by")) for key in by):
            values = read_numbers(subgroup, None, table.delimiter)
            corpus.subgroups[subgroup.name] = subgroups_in(subgroup, values)
    return checked(corpus)


def _of_records(
    records: Mapping[int, Record],
    unit: str,
    text: str | None,
    prompt: str | None,
    id_column: str | int | None,
    group: str | int | None,
) -> Texts:
    def cells(name: str | int) -> list[object]:
        values = []
        for row, record in records.items():
            with errors_naming(f"On {unit} {row}"):
                values.append(value_of(record, str(name)))
        return values

    fields = Fields.among(next(iter(records.values()), {}), text, prompt)
    corpus = fields.gather(records, unit, (id_column, group))
    if id_column is not None:
        corpus.ids = [str(value) for value in cells(id_column)]
    if group is not None:
        people = category_names(["" if value is None else str(value) for value in cells(group)])
        if "" in people:
            place = f"{unit.capitalize()} {corpus.rows[people.index('')]}"
            raise UsageError(f"{place} has no {group}. Fill in the person, or drop the record.")
        corpus.people = np.array(people)
    return corpus


def _records_in(path: Path, charset: str | None) -> Sequence[Record]:
    """Reads the records of a Parquet or JSON file as they are, or else nothing."""
    if path.suffix.lower() not in (".parquet", ".json"):
        return []
    require_memory(16 * path.stat().st_size, "Reading the file", SHRINK)
    # The reader of tables reports a damaged file.
    with contextlib.suppress(ValueError, OSError):
        if path.suffix.lower() == ".parquet":
            return parquet.read_table(path).to_pylist()
        items = json_records.parse(decode(path.read_bytes(), charset).text, "")
        if json_records.is_list_of(items, dict):
            return items
    return []


def _read_table(
    path: Path,
    text: str | None,
    prompt: str | None,
    id_column: str | int | None,
    group: str | int | None,
    header: bool | None,
    charset: str | None,
    *others: str | int | None,
    untrimmed: Sequence[Record] = (),
) -> tuple[Texts, Table]:
    wanted = [*([text] if text else USUAL), prompt, id_column, group, *others]
    table = read_cells(path, ExpectedTable(header, wanted, text or "text", charset))

    def cells(key: str | int, option: str) -> list[str]:
        return table.cells[table.find(key, option)].to_pylist()

    fields = Fields.among(table.names, text, prompt)
    columns = {fields.text: cells(fields.text, "data.text")}
    if fields.prompt:
        columns[fields.prompt] = cells(fields.prompt, "data.prompt")
    is_exact = len(untrimmed) == len(table.rows)
    for name, trimmed in columns.items() if is_exact else ():
        own = table.names[table.find(name, "data.text")]
        for row, record in enumerate(untrimmed):
            value = record.get(own)
            trimmed[row] = str(value) if isinstance(value, str) else trimmed[row]
    named = {name.lower() for name in columns}
    rest = [index for index, name in enumerate(table.names) if name.strip().lower() not in named]
    columns |= {table.names[index]: table.cells[index].to_pylist() for index in rest}
    records = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    numbered = dict(zip(table.rows.tolist(), records, strict=True))
    corpus = fields.gather(numbered, table.unit, (id_column, group))
    corpus.are_joined &= is_exact  # A trimmed cell has lost the space between the two.
    corpus.notices = [*table.notices, *corpus.notices]
    corpus.charset = charset
    if id_column is not None:
        corpus.ids = cells(id_column, "data.id")
    if group is not None:
        corpus.people = people_in(table.column(table.find(group, "data.group")))
    else:
        corpus.notices += repeated_ids(
            [table.column(n) for n in rest if table.names[n].lower() not in IN_A_CHAT]
        )
    return corpus, table


def as_texts(given: Sequence[Any]) -> Texts | None:
    """Takes texts, chats, records or `(texts, labels[, people])`. Other data gives None."""
    if all(isinstance(item, str | dict) for item in given) or all(map(is_chat, given)):
        return listed(given)
    texts = given[0]
    is_flat = isinstance(texts, list | tuple) or getattr(texts, "ndim", None) == 1
    if len(given) not in (2, 3) or not (is_flat and any(isinstance(text, str) for text in texts)):
        return None
    labeled = from_arrays(np.arange(len(texts))[:, None], *given[1:])
    return dataclasses.replace(
        listed(list(texts)), labels=labeled.labels, classes=labeled.classes, people=labeled.people
    )


def listed(items: Sequence[object]) -> Texts:
    """Takes strings, chats, or records such as the lines of a file hold."""
    records = [item if isinstance(item, dict) else {"text": item} for item in items]
    return _of_records(dict(enumerate(records)), "row", None, None, None, None)
