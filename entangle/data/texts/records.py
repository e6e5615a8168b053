"""Reads texts, labeled texts and chats from records: in JSON Lines, a table or Python."""

import contextlib
import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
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
from entangle.data.texts import chats
from entangle.data.texts.chats import Chat
from entangle.data.texts.reader import SHRINK, Texts, checked
from entangle.errors import UsageError, unknown
from entangle.messages import errors_naming

#: The fields that hold a list of messages.
_CHATS = ("messages", "conversations", "conversation")
#: The fields that hold a prompt and its answer.
_PAIRS = (
    *(("prompt", answer) for answer in ("completion", "response", "answer")),
    *(("instruction", answer) for answer in ("output", "response")),
    ("question", "answer"),
    ("input", "output"),
)
#: What a prompt is about, as in the data sets Alpaca and Dolly, and a chat's system prompt.
_DETAILS = ("input", "context")
_SYSTEM = "system"
_USUAL = ("text", *_CHATS, *(name for pair in _PAIRS for name in pair))
_CHAT_AS_JSON = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']""")

Record = Mapping[str, object]


class Fields(NamedTuple):
    """The field with the text, the chat or the answer, and the one with the prompt, if any."""

    text: str
    prompt: str | None = None

    @classmethod
    def among(cls, names: Collection[str], text: str | None, prompt: str | None) -> "Fields":
        """Completes what the user named, from the usual names."""
        present = {name.strip().lower() for name in names}
        if prompt is not None:
            answers = (answer for _, answer in _PAIRS if answer in present - {prompt.lower()})
            return cls(text or next(answers, "text"), prompt)
        if text is not None or "text" in present:
            return cls(text or "text")
        usual = [cls(name) for name in _CHATS if name in present]
        usual += [cls(answer, asked) for asked, answer in _PAIRS if present >= {asked, answer}]
        return usual[0] if usual else cls("text")

    def further(self, names: Collection[str]) -> list[str]:
        """Lists the other fields that can be part of a chat."""
        own = {self.text.lower(), (self.prompt or "").lower()}
        return [name for name in names if name.lower() in {*_DETAILS, _SYSTEM} - own]

    def gather(self, records: Mapping[int, Record], unit: str) -> Texts:
        """Reads records by their place in the source, which is counted in lines or rows."""
        corpus = Texts(rows=list(records), column=self.text, prompt=self.prompt)
        read: list[str | Chat] = []
        for row, record in records.items():
            with errors_naming(f"On {unit} {row}"):
                read.append(self._read(record))
        if any(isinstance(item, tuple) for item in read):
            for row, item in zip(records, read, strict=True):
                if item and isinstance(item, str):
                    raise UsageError(
                        f"The records mix chats with plain texts, as on {unit} {row}. Keep one "
                        "kind."
                    )
            corpus.chats = [item if isinstance(item, tuple) else () for item in read]
        corpus.texts = [item if isinstance(item, str) else chats.answers_in(item) for item in read]
        return corpus

    def _read(self, record: Record) -> str | Chat:
        given = _parsed(_value_of(record, self.text))
        is_list = isinstance(given, list | tuple)
        is_number = isinstance(given, json_records.Number)
        if self.prompt is None and isinstance(given, str | None) and not is_number:
            return given or ""
        if isinstance(given, dict) or (self.prompt is None and not is_list):
            kind = type(given).__name__.lower()
            raise UsageError(
                f"{self.text!r} holds a {kind}. Set data.text to a field that holds text."
            )
        further = {name.lower(): record[name] for name in self.further(record) if record[name]}
        asked = [] if self.prompt is None else _parsed(_value_of(record, self.prompt))
        if not isinstance(asked, list):
            parts = asked, *map(further.get, _DETAILS)
            content = "\n\n".join(str(part) for part in parts if part is not None)
            asked = [{"role": "user", "content": content}]
        if not isinstance(given, list | tuple):
            given = [{"role": chats.ASSISTANT, "content": given}]
        chat = chats.from_messages([*asked, *given])
        if _SYSTEM in further and all(message.role != _SYSTEM for message in chat):
            return chats.Message(_SYSTEM, str(further[_SYSTEM]).strip()), *chat
        return chat


def _value_of(record: Record, name: str) -> object:
    """Returns a field's value, whatever the case of its name."""
    matches = [name] if name in record else [key for key in record if key.lower() == name.lower()]
    if len(matches) != 1:
        raise unknown("field", name, record)
    return record[matches[0]]


def _parsed(value: object) -> object:
    """A table's cell holds a list of messages as JSON."""
    if not (isinstance(value, str) and _CHAT_AS_JSON.match(value)):
        return value
    with errors_naming("The chat"):
        return json_records.parse(value, "Save the chats as .jsonl.")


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
    corpus.notices = encoding_notices(assumed)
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
        records = _nested_records(path, charset)
        if records:
            return checked(_of_records(records, "row", text, prompt, id_column, group))
        return checked(_read_table(path, text, prompt, id_column, group, header, charset)[0])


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
        corpus.labels, corpus.classes, doubts = fit_classes(column, values)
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
                values.append(_value_of(record, str(name)))
        return values

    corpus = Fields.among(next(iter(records.values()), {}), text, prompt).gather(records, unit)
    if id_column is not None:
        corpus.ids = [str(value) for value in cells(id_column)]
    if group is not None:
        people = category_names(["" if value is None else str(value) for value in cells(group)])
        if "" in people:
            place = f"{unit.capitalize()} {corpus.rows[people.index('')]}"
            raise UsageError(f"{place} has no {group}. Fill in the person, or drop the record.")
        corpus.people = np.array(people)
    return corpus


def _nested_records(path: Path, charset: str | None) -> dict[int, Record]:
    """Reads a Parquet or JSON file whose cells hold lists, as no table's do, or else nothing."""
    if path.suffix.lower() not in (".parquet", ".json"):
        return {}
    require_memory(16 * path.stat().st_size, "Reading the file", SHRINK)
    # The reader of tables reports a damaged file.
    with contextlib.suppress(ValueError, OSError):
        if path.suffix.lower() == ".parquet":
            has_lists = any(map(pa.types.is_nested, parquet.read_schema(path).types))
            return dict(enumerate(parquet.read_table(path).to_pylist())) if has_lists else {}
        items = json_records.parse(decode(path.read_bytes(), charset).text, "")
        if json_records.is_list_of(items, dict):
            has_lists = any(isinstance(value, list) for item in items for value in item.values())
            return dict(enumerate(items)) if has_lists else {}
    return {}


def _read_table(
    path: Path,
    text: str | None,
    prompt: str | None,
    id_column: str | int | None,
    group: str | int | None,
    header: bool | None,
    charset: str | None,
    *others: str | int | None,
) -> tuple[Texts, Table]:
    wanted = [*([text] if text else _USUAL), prompt, id_column, group, *others]
    table = read_cells(path, ExpectedTable(header, wanted, text or "text", charset))

    def cells(key: str | int, option: str) -> list[str]:
        return table.cells[table.find(key, option)].to_pylist()

    fields = Fields.among(table.names, text, prompt)
    columns = {fields.text: cells(fields.text, "data.text")}
    for name in filter(None, [fields.prompt, *fields.further(table.names)]):
        columns[name] = cells(name, "data.prompt")
    records = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    corpus = fields.gather(dict(zip(table.rows.tolist(), records, strict=True)), table.unit)
    corpus.notices = list(table.notices)
    corpus.charset = charset
    if id_column is not None:
        corpus.ids = cells(id_column, "data.id")
    if group is not None:
        corpus.people = people_in(table.column(table.find(group, "data.group")))
    else:
        rest = [n for n, name in enumerate(table.names) if name not in columns]
        corpus.notices += repeated_ids([table.column(index) for index in rest])
    return corpus, table


def as_texts(given: Sequence[Any]) -> Texts | None:
    """Takes texts, chats, or `(texts, labels[, people])`. It returns None for other data."""
    if all(isinstance(item, str) for item in given) or all(map(is_chat, given)):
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
    """Takes strings, or chats."""
    return Fields("text").gather({row: {"text": item} for row, item in enumerate(items)}, "row")


def is_chat(item: object) -> bool:
    """Whether a value is a list of messages."""
    return isinstance(item, list | tuple) and all(isinstance(message, dict) for message in item)
