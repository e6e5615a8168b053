"""Reads texts from JSON Lines, a table's column, or files."""

import dataclasses
import json
import re
from collections.abc import Iterator
from pathlib import Path

from entangle.data.charsets import decode, encoding_notes
from entangle.data.limits import require_count, require_memory
from entangle.data.listing import list_files
from entangle.data.messages import counted, errors_naming, some
from entangle.errors import UsageError, unknown

_STRUCTURED = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
_SHRINK = "Keep fewer texts, or use a machine with more memory."


@dataclasses.dataclass
class Texts:
    """Texts before they are tokenized. `rows`, `ids` and `notes` are as in `Dataset`.

    `column`, `separator` and `charset` are the options that they were read with.
    """

    texts: list[str] = dataclasses.field(default_factory=list)
    rows: list[int] = dataclasses.field(default_factory=list)
    ids: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    column: str = "text"
    separator: str | None = None
    charset: str | None = None


def read_json_lines(
    path: Path, *, text: str = "text", id_column: str | None = None, charset: str | None = None
) -> Texts:
    """Reads a JSON Lines file, which holds one JSON object on each line.

    Args:
        path: The file.
        text: The field that holds the text.
        id_column: A field that names the records.
        charset: The file's encoding (`data.encoding`). By default, detected.
    """
    with errors_naming(path):
        require_memory(8 * path.stat().st_size, "Reading the file", _SHRINK)
        content, assumed = decode(path.read_bytes(), charset)
        found = Texts(notes=encoding_notes(assumed), column=text, charset=charset)
        # Not splitlines, which would also split at separators that JSON allows inside a string.
        for number, line in enumerate(re.split(r"\r\n?|\n", content), start=1):
            if line.strip():
                record = _parse(line, number)
                found.texts.append(_field(record, text, number) or "")
                found.rows.append(number)
                if id_column is not None:
                    found.ids.append(str(_field(record, str(id_column), number, object)))
    return _check_texts(found)


def read_text_column(
    path: Path,
    *,
    text: str = "text",
    id_column: str | int | None = None,
    header: bool | None = None,
    charset: str | None = None,
) -> Texts:
    """Reads the texts in one column of a table.

    Args:
        path: The table.
        text: The name of the column that holds the texts.
        id_column: The name or index of a column that names the records.
        header: Whether a text file names its columns. By default, detected.
        charset: A text file's encoding (`data.encoding`). By default, detected.
    """
    from entangle.data.tables.formats import find_column, read_cells

    with errors_naming(path):
        table = read_cells(path, header, [text, id_column], text, charset)
        found = Texts(
            rows=table.rows.tolist(), notes=list(table.notes), column=text, charset=charset
        )
        found.texts = table.cells[find_column(table, text, "data.text")].to_pylist()
        if id_column is not None:
            found.ids = table.cells[find_column(table, id_column, "data.id")].to_pylist()
    return _check_texts(found)


def read_text_files(
    path: Path, *, separator: str | None = None, charset: str | None = None
) -> Texts:
    """Reads a plain text file, or all such files in a folder.

    Args:
        path: The file or folder. A folder's hidden and binary files are skipped.
        separator: A line that separates the texts in a file. By default, a file is one text.
        charset: The files' encoding (`data.encoding`). By default, detected for each.
    """
    found, seen = Texts(separator=separator, charset=charset), set()
    files_by_assumed: dict[str | None, list[str]] = {}
    with errors_naming(path):
        files, skipped = {path.name: path}, list[str]()
        if path.is_dir():
            listing = list_files(path, lambda name: "/." not in f"/{name}")
            files, skipped = {name: path / name for name in listing.files}, listing.skipped
        if structured := [name for name in files if name.lower().endswith(_STRUCTURED)]:
            raise UsageError(
                f"{some(structured)} would count as plain text, syntax included. Join the records "
                "into one .jsonl or .csv file, and pass that as data.source."
            )
        require_memory(8 * sum(f.stat().st_size for f in files.values()), "Reading them", _SHRINK)
        for name, file in files.items():
            name = name.encode(errors="replace").decode()
            if file.resolve() in seen:
                skipped.append(name)
                continue
            seen.add(file.resolve())
            raw = file.read_bytes()
            try:
                content, assumed = decode(raw, charset)
            except UsageError as error:
                if file == path:
                    raise
                if b"\0" not in raw:
                    raise UsageError(f"{name}: {error}") from error
                skipped.append(name)  # Binary, such as the index that is kept beside a corpus.
                continue
            files_by_assumed.setdefault(assumed, []).append(name)
            for line, text in _split(content, separator):
                found.texts.append(text)
                found.rows.append(line)
                found.ids.append(name)
        if files and not files_by_assumed:
            raise UsageError(
                f"No file is text: {some(skipped)}. If they are in UTF-16, set data.encoding."
            )
    for assumed, names in files_by_assumed.items():
        found.notes += encoding_notes(assumed, names)
    if skipped:
        what = counted(len(skipped), "hidden, binary or linked file")
        found.notes.append(f"Skipped {what}: {some(skipped)}.")
    return _check_texts(found)


def _parse(line: str, number: int) -> dict[str, object]:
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


def _field(record: dict[str, object], name: str, number: int, kind: type = str) -> str | None:
    matches = [name] if name in record else [k for k in record if k.lower() == name.lower()]
    if len(matches) != 1:
        raise unknown(f"field on line {number}:", name, record)
    value = record[matches[0]]
    if value is not None and not isinstance(value, kind):
        raise UsageError(
            f"On line {number}, {name!r} holds a {type(value).__name__}. "
            "Set data.text to a field that holds text."
        )
    return None if value is None else str(value)


def _split(content: str, separator: str | None) -> Iterator[tuple[int, str]]:
    """Yields each text of a file, after the number of the line that it starts on."""
    lines, start = re.split(r"\r\n?|\n", content.rstrip()), 0
    for end in [i for i, line in enumerate(lines) if line.strip() == separator] + [len(lines)]:
        if start < len(lines):
            yield start + 1, "\n".join(lines[start:end])
        start = end + 1


def _check_texts(found: Texts) -> Texts:
    """Refuses too many texts, and notes those with damaged characters."""
    require_count(len(found.texts), "records", "Keep a sample of the texts.")
    # JSON can spell half a surrogate pair, which is no character.
    found.texts = [re.sub("[\ud800-\udfff]", "\ufffd", text) for text in found.texts]
    if count := sum("\ufffd" in text for text in found.texts):
        found.notes.append(f"Found damaged characters (U+FFFD) in {counted(count, 'text')}.")
    return found
