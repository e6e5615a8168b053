"""Reads texts, labeled texts and chats from records with named fields: JSON Lines, or a table."""

import contextlib
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from entangle.data.charsets import decode, encoding_notes
from entangle.data.limits import require_memory
from entangle.data.texts import chats
from entangle.data.texts.chats import Chat
from entangle.data.texts.reader import SHRINK, Texts, checked
from entangle.errors import UsageError, unknown
from entangle.messages import errors_naming

#: The fields that hold a list of messages.
CHATS = ("messages", "conversations", "conversation")
#: The fields that hold a prompt and its answer.
PAIRS = (
    *(("prompt", answer) for answer in ("completion", "response", "answer")),
    *(("instruction", answer) for answer in ("output", "response")),
    ("question", "answer"),
    ("input", "output"),
)
#: What a prompt is about, as in the data sets Alpaca and Dolly, and a chat's system prompt.
_DETAILS, _SYSTEM = ("input", "context"), "system"
USUAL = ("text", *CHATS, *(name for pair in PAIRS for name in pair))
_CHAT_AS_JSON = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']""")

Record = Mapping[str, Any]


class Fields(NamedTuple):
    """The field with the text, the chat or the answer, and the one with the prompt, if any."""

    text: str
    prompt: str | None = None

    @classmethod
    def among(cls, names: Collection[str], text: str | None, prompt: str | None) -> "Fields":
        """Completes what the user named, from the usual names."""
        present = {name.strip().lower() for name in names}
        if prompt is not None:
            answers = (answer for _, answer in PAIRS if answer in present - {prompt.lower()})
            return cls(text or next(answers, "text"), prompt)
        if text is not None or "text" in present:
            return cls(text or "text")
        usual = [cls(name) for name in CHATS if name in present]
        usual += [cls(answer, asked) for asked, answer in PAIRS if present >= {asked, answer}]
        return usual[0] if usual else cls("text")

    def further(self, names: Collection[str]) -> list[str]:
        """Lists the other fields that can be part of a chat."""
        own = {self.text.lower(), (self.prompt or "").lower()}
        return [name for name in names if name.lower() in {*_DETAILS, _SYSTEM} - own]

    def gather(self, records: Mapping[int, Record], unit: str) -> Texts:
        """Reads records by their place in the source, which is counted in lines or rows."""
        found = Texts(rows=list(records), column=self.text, prompt=self.prompt)
        read: list[str | Chat] = []
        for row, record in records.items():
            try:
                read.append(self._read(record))
            except UsageError as error:
                raise UsageError(f"On {unit} {row}: {error}") from error
        if any(isinstance(each, tuple) for each in read):
            for row in (r for r, e in zip(records, read, strict=True) if e and isinstance(e, str)):
                raise UsageError(
                    f"The records mix chats with plain texts, as on {unit} {row}. Keep one kind."
                )
            found.chats = [each if isinstance(each, tuple) else () for each in read]
        found.texts = [each if isinstance(each, str) else chats.answers_in(each) for each in read]
        return found

    def _read(self, record: Record) -> str | Chat:
        given = _parsed(value_of(record, self.text))
        is_list = isinstance(given, list | tuple)
        if self.prompt is None and isinstance(given, str | None):
            return given or ""
        if isinstance(given, dict) or (self.prompt is None and not is_list):
            raise UsageError(
                f"{self.text!r} holds a {type(given).__name__}. Set data.text to a field that "
                "holds text."
            )
        further = {name.lower(): record[name] for name in self.further(record) if record[name]}
        asked = [] if self.prompt is None else _parsed(value_of(record, self.prompt))
        if not isinstance(asked, list):
            parts = asked, *map(further.get, _DETAILS)
            content = "\n\n".join(str(part) for part in parts if part is not None)
            asked = [{"role": "user", "content": content}]
        answers = given if is_list else [{"role": chats.ASSISTANT, "content": given}]
        chat = chats.from_messages([*asked, *answers])
        if _SYSTEM in further and all(message.role != _SYSTEM for message in chat):
            return chats.Message(_SYSTEM, str(further[_SYSTEM]).strip()), *chat
        return chat


def value_of(record: Record, name: str) -> Any:
    """Returns a field's value, whatever the case of its name."""
    matches = [name] if name in record else [key for key in record if key.lower() == name.lower()]
    if len(matches) != 1:
        raise unknown("field", name, record)
    return record[matches[0]]


def _parsed(value: Any) -> Any:
    """A table's cell holds a list of messages as JSON."""
    if not (isinstance(value, str) and _CHAT_AS_JSON.match(value)):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise UsageError("The chat is not valid JSON. Save the chats as .jsonl.") from error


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
        found = _of_records(records, "line", text, prompt, id_column, group)
    found.notes, found.charset = encoding_notes(assumed), charset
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
        if records := _nested_records(path, charset):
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
    from entangle.data.tables import classes, formats, numbers, people, reader

    with errors_naming(path):
        found, table = _read_table(
            path, text or "text", None, id_column, group, header, charset, label, *by
        )
        column = table.column(reader.label_column(table, label))
        if column.index == formats.find_column(table, found.column, "data.text"):
            raise UsageError("data.label and data.text are the same column. Change one of them.")
        if found.chats:
            raise UsageError("A classifier takes plain texts, and these are chats. Set data.text.")
        values = numbers.read_numbers(column, None, table.delimiter)
        found.labels, found.classes, doubts = classes.fit_classes(column, values)
        found.notes += doubts
        for each in (table.column(formats.find_column(table, key, "audit.by")) for key in by):
            values = numbers.read_numbers(each, None, table.delimiter)
            found.subgroups[each.name] = people.subgroups_in(each, values)
    return checked(found)


def _of_records(
    records: Mapping[int, Record],
    unit: str,
    text: str | None,
    prompt: str | None,
    id_column: str | int | None,
    group: str | int | None,
) -> Texts:
    def cells(name: str | int) -> Iterator[tuple[int, Any]]:
        for row, record in records.items():
            with errors_naming(f"On {unit} {row}"):
                yield row, value_of(record, str(name))

    found = Fields.among(next(iter(records.values()), {}), text, prompt).gather(records, unit)
    if id_column is not None:
        found.ids = [str(value) for _, value in cells(id_column)]
    if group is not None:
        from entangle.data.tables.columns import category_names

        people = category_names(["" if value is None else str(value) for _, value in cells(group)])
        if "" in people:
            place = f"{unit.capitalize()} {found.rows[people.index('')]}"
            raise UsageError(f"{place} has no {group}. Fill in the person, or drop the record.")
        found.people = np.array(people)
    return found


def _nested_records(path: Path, charset: str | None) -> dict[int, Record]:
    """Reads a Parquet or JSON file whose cells hold lists, as no table's do, or else nothing."""
    if path.suffix.lower() not in (".parquet", ".json"):
        return {}
    require_memory(16 * path.stat().st_size, "Reading the file", SHRINK)
    # The reader of tables reports a damaged file.
    with contextlib.suppress(ValueError, OSError, RecursionError, LookupError, AttributeError):
        if path.suffix.lower() == ".parquet":
            import pyarrow as pa
            from pyarrow import parquet

            has_lists = any(map(pa.types.is_nested, parquet.read_schema(path).types))
            return dict(enumerate(parquet.read_table(path).to_pylist())) if has_lists else {}
        items = json.loads(decode(path.read_bytes(), charset)[0])
        if list in {type(value) for item in items for value in item.values()}:
            return dict(enumerate(items))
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
) -> tuple[Texts, Any]:
    from entangle.data.tables.formats import find_column, read_cells
    from entangle.data.tables.people import people_in, repeated_ids

    wanted = [*([text] if text else USUAL), prompt, id_column, group, *others]
    table = read_cells(path, header, wanted, text or "text", charset)
    if not len(table.rows):
        raise UsageError("The table has column names but no records. Export it with its rows.")

    def cells(key: str | int, option: str) -> list[str]:
        return table.cells[find_column(table, key, option)].to_pylist()

    fields = Fields.among(table.names, text, prompt)
    columns = {fields.text: cells(fields.text, "data.text")}
    for name in filter(None, [fields.prompt, *fields.further(table.names)]):
        columns[name] = cells(name, "data.prompt")
    records = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    found = fields.gather(dict(zip(table.rows.tolist(), records, strict=True)), table.unit)
    found.notes, found.charset = list(table.notes), charset
    if id_column is not None:
        found.ids = cells(id_column, "data.id")
    if group is not None:
        found.people = people_in(table.column(find_column(table, group, "data.group")))
    else:
        rest = [n for n, name in enumerate(table.names) if name not in columns]
        found.warnings = repeated_ids([table.column(index) for index in rest])
    return found, table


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
