"""Texts before they are tokenized, and the reader of those in plain files."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from entangle.data.archives import list_files
from entangle.data.charsets import decode, encoding_notices
from entangle.data.dataset import counting
from entangle.data.limits import require_count, require_memory
from entangle.data.texts.chats import Chat
from entangle.errors import UsageError
from entangle.messages import Notice, counted, errors_naming, note, some

_STRUCTURED = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
SHRINK = "Keep fewer texts, or use a machine with more memory."


@dataclasses.dataclass
class Texts:
    """Texts before they are tokenized. The fields that `Dataset` has too mean the same.

    `column`, `separator`, `charset` and `prompt` are the options that they were read with. If the
    records are `chats`, then `texts` has their answers, and `are_joined` says whether each is a
    prompt and a completion that TRL joins without a template. A label of -1 is a missing one.
    """

    texts: list[str] = dataclasses.field(default_factory=list)
    rows: list[int] = dataclasses.field(default_factory=list)
    ids: list[str] = dataclasses.field(default_factory=list)
    notices: list[Notice] = dataclasses.field(default_factory=list)
    column: str = "text"
    separator: str | None = None
    charset: str | None = None
    prompt: str | None = None
    chats: list[Chat] = dataclasses.field(default_factory=list)
    are_joined: bool = False
    people: np.ndarray | None = None
    labels: np.ndarray | None = None
    classes: tuple[str, ...] = ()
    subgroups: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)


def read_text_files(
    path: Path, *, separator: str | None = None, charset: str | None = None
) -> Texts:
    """Reads a plain text file, or all such files in a folder.

    Args:
        path: The file or folder. A folder's hidden and binary files are skipped.
        separator: A line that separates the texts in a file. By default, a file is one text.
        charset: The files' encoding (`data.encoding`). By default, detected for each.
    """
    corpus = Texts(separator=separator, charset=charset)
    seen = set()
    files_by_assumed: dict[str | None, list[str]] = {}
    with errors_naming(path):
        files = {path.name: path}
        skipped = []
        if path.is_dir():
            listing = list_files(path, lambda name: "/." not in f"/{name}")
            files = {name: path / name for name in listing.files}
            skipped = listing.skipped
        structured = [name for name in files if name.lower().endswith(_STRUCTURED)]
        if structured:
            raise UsageError(
                f"{some(structured)} would count as plain text, syntax included. Join the records "
                "into one .jsonl or .csv file, and pass that as data.source."
            )
        require_memory(8 * sum(f.stat().st_size for f in files.values()), "Reading them", SHRINK)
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
                corpus.texts.append(text)
                corpus.rows.append(line)
                corpus.ids.append(name)
        if files and not files_by_assumed:
            raise UsageError(
                f"No file is text: {some(skipped)}. If they are in UTF-16, set data.encoding."
            )
    for assumed, names in files_by_assumed.items():
        corpus.notices += encoding_notices(assumed, names)
    noun = "hidden, binary or linked file"
    corpus.notices += counting("skipped_files", "Skipped {}", noun, skipped)
    return checked(corpus)


def _split(content: str, separator: str | None) -> Iterator[tuple[int, str]]:
    """Yields each text of a file, after the number of the line that it starts on."""
    lines = re.split(r"\r\n?|\n", content.rstrip())
    start = 0
    for end in [i for i, line in enumerate(lines) if line.strip() == separator] + [len(lines)]:
        if start < len(lines):
            yield start + 1, "\n".join(lines[start:end])
        start = end + 1


def checked(corpus: Texts) -> Texts:
    """Refuses too many texts, and notes those with damaged characters."""
    require_count(len(corpus.texts), "records", "Keep a sample of the texts.")
    corpus.texts = list(map(whole_characters, corpus.texts))
    count = sum("\ufffd" in text for text in corpus.texts)
    if count:
        text = f"Found damaged characters (U+FFFD) in {counted(count, 'text')}."
        corpus.notices.append(note("damaged_characters", text, count=count))
    return corpus


def unread_parts(counts: Mapping[str, int], remedy: str) -> list[Notice]:
    """Names the parts that do not reach the model, given how many records have each."""
    if not counts:
        return []
    parts = sorted(counts)
    listed = ", ".join(f"{part} in {counted(counts[part], 'record')}" for part in parts)
    return [note("unread_parts", f"The model does not read {listed}. {remedy}", parts=parts)]


def whole_characters(text: str) -> str:
    """JSON can spell half a surrogate pair, which is no character."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text)
