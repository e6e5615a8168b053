"""Reads texts, labeled texts and chats from records with named fields: JSON Lines, or a table."""

import contextlib
import json
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from entangle.data.arrays import from_arrays
from entangle.data.charsets import decode, encoding_notes
from entangle.data.limits import require_memory
from entangle.data.messages import errors_naming
from entangle.data.texts import chats
from entangle.data.texts.reader import SHRINK, Texts, checked
from entangle.errors import UsageError, unknown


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
        # Not splitlines, which would also split at separators that JSON allows inside a string.
        lines = enumerate(re.split(r"\r\n?|\n", content), start=1)
        records = {number: _parse(line, number) for number, line in lines if line.strip()}
        prompt, text = _fields(next(iter(records.values()), {}), prompt, text)
        found = Texts(notes=encoding_notes(assumed), column=text, prompt=prompt, charset=charset)
        for number, record in records.items():
            asked = None if prompt is None else _prompt(record, prompt, text, number)
            _add(found, _field(record, text, number), asked, f"line {number}")
            found.rows.append(number)
            if id_column is not None:
                found.ids.append(str(_field(record, str(id_column), number)))
        if group is not None:
            people = {number: _field(records[number], str(group), number) for number in records}
            for number in (number for number, person in people.items() if person in (None, "")):
                raise UsageError(f"Line {number} has no {group}. Fill in the person, or drop it.")
            found.people = np.array([str(person).strip() for person in people.values()])
    return checked(found)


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
    from entangle.data.tables import classes, formats, numerals, people, reader

    with errors_naming(path):
        found, table = _read_table(
            path, text or "text", None, id_column, group, header, charset, label, *by
        )
        column = table.column(reader.label_column(table, label))
        if column.index == formats.find_column(table, found.column, "data.text"):
            raise UsageError("data.label and data.text are the same column. Change one of them.")
        if found.chats:
            raise UsageError("A classifier takes plain texts, and these are chats. Set data.text.")
        values = numerals.read_numbers(column, None, table.delimiter)
        found.labels, found.classes, doubts = classes.fit_classes(column, values)
        found.notes += doubts
        for each in (table.column(formats.find_column(table, key, "audit.by")) for key in by):
            values = numerals.read_numbers(each, None, table.delimiter)
            found.subgroups[each.name] = people.subgroups_in(each, values)
    return checked(found)


def from_memory(given: Sequence[Any]) -> Texts | None:
    """Takes texts, chats, or `(texts, labels[, people])`. It returns None for other data."""

    def is_chat(item: Any) -> bool:
        return isinstance(item, list | tuple) and all(isinstance(each, dict) for each in item)

    if all(isinstance(item, str) for item in given) or all(map(is_chat, given)):
        return from_python(given)
    texts = given[0]
    is_flat = isinstance(texts, list | tuple) or getattr(texts, "ndim", None) == 1
    if not (
        len(given) in (2, 3)
        and is_flat
        and {type(text) for text in texts} <= {str, np.str_}
        and len(texts)
    ):
        return None
    found, labeled = (
        from_python(list(texts)),
        from_arrays(np.arange(len(texts))[:, None], *given[1:]),
    )
    found.labels, found.classes, found.people = labeled.labels, labeled.classes, labeled.people
    return found


def from_python(items: Sequence[Any]) -> Texts:
    """Takes strings, or chats that are each a list of messages."""
    found = Texts(rows=list(range(len(items))))
    for index, item in enumerate(items):
        _add(found, item, None, f"record {index}")
    return found


def _read_table(
    path: Path,
    text: str | None,
    prompt: str | None,
    id_column: str | int | None,
    group: str | int | None,
    header: bool | None,
    charset: str | None,
    *others: str | int | None,
) -> tuple[Texts, Any]:
    from entangle.data.tables.formats import find_column, read_cells
    from entangle.data.tables.people import people_in, repeated_ids

    usual = ["text", *chats.CHAT_FIELDS, *(name for pair in chats.PAIRS for name in pair)]
    wanted = [*([text] if text else usual), prompt, id_column, group, *others]
    table = read_cells(path, header, wanted, text or "text", charset)
    if not len(table.rows):
        raise UsageError("The table has column names but no records. Export it with its rows.")
    prompt, text = _fields(table.names, prompt, text)
    found = Texts(notes=list(table.notes), column=text, prompt=prompt, charset=charset)

    def cells(key: str | int, option: str) -> list[str]:
        return table.cells[find_column(table, key, option)].to_pylist()

    columns = {text: cells(text, "data.text")}
    if prompt is not None:
        columns[prompt] = cells(prompt, "data.prompt")
        columns |= {name: cells(name, "") for name in _details(table.names, prompt, text)}
    for row, values in zip(table.rows.tolist(), zip(*columns.values(), strict=True), strict=True):
        asked = None if prompt is None else "\n\n".join(values[1:])
        with _at(place := f"{table.unit} {row}"):
            is_chat = text.lower() in chats.CHAT_FIELDS and values[0].startswith("[")
            given = json.loads(values[0]) if is_chat else values[0]
        _add(found, given, asked, place)
        found.rows.append(row)
    if id_column is not None:
        found.ids = cells(id_column, "data.id")
    if group is not None:
        found.people = people_in(table.column(find_column(table, group, "data.group")))
    else:
        rest = [n for n, name in enumerate(table.names) if name not in columns]
        found.warnings = repeated_ids([table.column(index) for index in rest])
    return found, table


def _fields(names: Collection[str], prompt: str | None, text: str | None) -> tuple[str | None, str]:
    """Returns the fields of the prompt, if there is one, and of the text."""
    present = {name.strip().lower() for name in names}
    if prompt is not None:
        answers = (answer for _, answer in chats.PAIRS if answer in present - {prompt.lower()})
        return prompt, text or next(answers, "text")
    if text is not None or "text" in present:
        return None, text or "text"
    usual = [(None, name) for name in chats.CHAT_FIELDS if name in present]
    return [*usual, *filter(present.issuperset, chats.PAIRS), (None, "text")][0]


def _details(names: Collection[str], prompt: str, text: str) -> list[str]:
    """Data in the style of Alpaca or Dolly has what an instruction is about in a further field."""
    further = {"input", "context"} - {text.lower()} if prompt.lower() == "instruction" else set()
    return [name for name in names if name.lower() in further]


def _prompt(record: dict[str, Any], prompt: str, text: str, number: int) -> Any:
    asked = _field(record, prompt, number)
    if isinstance(asked, list):
        return asked
    parts = asked, *(record[name] for name in _details(record, prompt, text))
    return "\n\n".join(str(part) for part in parts if part is not None)


def _add(found: Texts, given: Any, prompt: Any, place: str) -> None:
    """Appends a text, a list of messages, or either as the answer to a prompt."""
    chat: chats.Chat | None
    with _at(place):
        if isinstance(given, list | tuple):
            chat = chats.from_messages([*(prompt if isinstance(prompt, list) else []), *given])
            if isinstance(prompt, str):
                chat = (chats.Message("user", prompt.strip()), *chat)
        elif isinstance(prompt, list):
            chat = chats.from_messages([*prompt, {"role": chats.ASSISTANT, "content": given}])
        elif prompt is not None and not isinstance(given, dict):
            chat = chats.pair(prompt, "" if given is None else str(given))
        elif isinstance(given, str | None):
            chat = () if found.chats and not given else None
        else:
            raise UsageError(
                f"{found.column!r} holds a {type(given).__name__}. Set data.text to a field that "
                "holds text."
            )
        if chat is not None:
            found.chats += [()] * (
                len(found.texts) - len(found.chats) if not any(found.texts) else 0
            )
            found.chats.append(chat)
        found.texts.append((given or "") if chat is None else chats.answers_in(chat))
        if found.chats and len(found.chats) != len(found.texts):
            raise UsageError("The records mix chats with plain texts. Keep one kind in a file.")


@contextlib.contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"On {place}: {error}") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"On {place}, the chat is not JSON. Save the chats as .jsonl.") from error


def _parse(line: str, number: int) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        record = error
    if not isinstance(record, dict):
        raise UsageError(
            f"Line {number} is not a JSON object: {line[:60]!r}. Write one object a line, such as "
            '{"text": "..."}, and check that the file is not cut short.'
        )
    return record


def _field(record: dict[str, Any], name: str, number: int) -> Any:
    matches = [name] if name in record else [k for k in record if k.lower() == name.lower()]
    if len(matches) != 1:
        raise unknown(f"field on line {number}:", name, record)
    return record[matches[0]]
