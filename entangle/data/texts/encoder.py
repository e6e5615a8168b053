"""Records that are texts."""

import dataclasses
import importlib.util
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Literal, Self

from entangle.data.archives import JSON_LINES
from entangle.data.dataset import Layout, Tokenizer
from entangle.data.encoder import Chunk, Encoder, Notes, as_path
from entangle.data.sources import RECORD_SUFFIXES
from entangle.data.tables.cells import text_array
from entangle.data.tables.encoder import find_features
from entangle.data.tables.formats import Pieces, file_in_pieces, frame_in_pieces
from entangle.data.tables.rows import ExpectedTable
from entangle.data.texts import layouts, records, tokens
from entangle.data.texts.chats import Template
from entangle.data.texts.reader import Texts, read_text_files, whole_characters
from entangle.errors import UsageError
from entangle.messages import errors_naming

TOKENIZER = "tokenizer.json"
#: Some texts, `Chunk.share`, and `Chunk.files`.
_Texts = Iterator[tuple[list[str], float, Sequence[str]]]


@dataclasses.dataclass(frozen=True)
class TextEncoder(Encoder):
    """Texts that are cut or padded to `length` tokens.

    Attributes:
        vocabulary: The number of different tokens.
        start: The token that a model reads before each text, or -1 if it has none.
        pretrained: Whether the tokens are those of the folder's `tokenizer.json`, and not bytes.
        column: The column or field that holds the text.
        separator: The line between the texts of a plain file.
        charset: The character encoding, if the user stated it.
        ends: For a classifier, the token before each text, and any after it.
        template: If the records are chats, what turns each into one text.
        prompt: The column or field that holds the prompt, if `column` holds its answer.
        verbatim: Whether records are read as `transformers` reads them, and not trimmed.
    """

    dtype: ClassVar[str] = "int32"

    length: int
    vocabulary: int
    start: int
    pretrained: bool
    column: str = "text"
    separator: str | None = None
    charset: str | None = None
    kind: Literal["text"] = "text"
    ends: tuple[int, ...] = ()
    template: Template | None = None
    prompt: str | None = None
    verbatim: bool = False

    @classmethod
    def of(cls, texts: Texts, tokenizer: Tokenizer, length: int, verbatim: bool) -> Self:
        """Returns the encoder of plain texts that are read as these were."""
        is_pretrained = isinstance(tokenizer, tokens.Pretrained)
        reading = texts.column, texts.separator, texts.charset
        return cls(
            length, tokenizer.size, tokenizer.start, is_pretrained, *reading, verbatim=verbatim
        )

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return (self.length,)

    def read(self, rows: object, notes: Notes, folder: Path) -> Iterator[Chunk]:
        empty = f"Gave {'a' if self.ends else 'no'} prediction for {{}} with nothing in it."
        for encoded, share, files in self._encoded(rows, notes, self._tokenizer(folder)):
            cut = sum(len(ids) + len(self.ends) > self.length for ids in encoded)
            notes.count("cut_texts", f"Cut {{}} to the first {self.length} tokens.", "text", cut)
            notes.count("empty_texts", empty, "text", encoded.count([]))
            encoded = tokens.enclosed(encoded, self.ends, self.length)
            yield Chunk(tokens.padded(encoded, self.length), share, files)

    def in_words(self) -> str:
        how = "as its bytes in UTF-8"
        if self.pretrained:
            how = f"with `{TOKENIZER}`, without special tokens, padding or truncation"
        lead = "Encode each text" if self.verbatim else "Trim each text, and encode it"
        if self.ends:
            return (
                f"{lead} {how}. Keep the first {self.length - len(self.ends)} tokens. Put the "
                "first token of `ends` before them, and any second one after them. "
                f"Fill up a shorter text with {tokens.PADDING}."
            )
        if self.template:
            how = (
                f"{how}. A text is a chat as `template` renders it, less a first token that is "
                "`start`. Write each token t as -2 - t, unless it is in or right after an answer"
            )
        elif self.verbatim:
            how = (
                f"with `{TOKENIZER}` and its special tokens, without padding or truncation. Leave "
                "out a first token that is `start`"
            )
        first = "The model adds the start token itself."
        if self.start == tokens.NO_START:
            first = "There is no start token, so write the first token t as -2 - t."
        return (
            f"{lead} {how}. Keep the first {self.length} tokens, and fill up a shorter text with "
            f"{tokens.PADDING}. {first}"
        )

    def files_in(self, folder: Path) -> list[Path]:
        # A folder without serving.json has it only beside the weights for transformers.
        places = folder / TOKENIZER, folder / "transformers" / TOKENIZER
        return [next(filter(Path.exists, places), places[0])] if self.pretrained else []

    def _tokenizer(self, folder: Path) -> Tokenizer:
        if not self.pretrained:
            return tokens.Bytes()
        if not importlib.util.find_spec("tokenizers"):
            raise UsageError('This model needs the text extra. In a clone: pip install ".[text]"')
        return tokens.Pretrained(self.files_in(folder)[0], self.vocabulary, self.start)

    def _encoded(
        self, rows: object, notes: Notes, tokenizer: Tokenizer
    ) -> Iterator[tuple[list[list[int]], float, Sequence[str]]]:
        template = self.template
        if not template:
            encode = tokens.encode if self.ends else tokens.encode_plain
            for texts, share, files in self._texts(rows, notes):
                yield encode(texts, tokenizer, self.length, self.verbatim), share, files
            return
        path = as_path(rows)
        if path and path.name.lower().endswith(RECORD_SUFFIXES):
            is_lines = path.suffix.lower() in JSON_LINES
            reader = records.read_json_lines if is_lines else records.read_text_column
            corpus = reader(path, text=self.column, prompt=self.prompt, charset=self.charset)
        elif path:
            corpus = Texts()
        else:
            items = rows if isinstance(rows, list | tuple) else [rows]
            corpus = records.listed([rows] if layouts.is_chat(rows) else items)
        if not corpus.chats:
            raise UsageError(
                "The model takes chats. Pass a file like its data, or a list of chats."
            )
        notes.add(*corpus.notices)
        for part, share in self.slices(len(corpus.chats)):
            chats = (chat if self.verbatim else chat.trimmed() for chat in corpus.chats[part])
            yield [tokens.encode_chat(chat, template, tokenizer) for chat in chats], share, ()

    def _texts(self, rows: object, notes: Notes) -> _Texts:
        import pandas as pd  # Slow to import, and only predictions need it.

        path = as_path(rows)
        is_lines = path and path.suffix.lower() in JSON_LINES
        if isinstance(rows, pd.DataFrame):
            yield from self._column(frame_in_pieces(rows, self.chunk_size), notes)
        elif not path:
            texts = (
                list(map(whole_characters, _as_strings(rows))) if self.verbatim else _trimmed(rows)
            )
            yield from ((texts[part], share, ()) for part, share in self.slices(len(texts)))
        elif path.name.lower().endswith(RECORD_SUFFIXES) and not is_lines:
            expected = ExpectedTable(
                True, [self.column], self.column, self.charset, is_further=True
            )
            with errors_naming(path):
                yield from self._column(file_in_pieces(path, expected, self.chunk_size), notes)
        else:
            if is_lines:
                corpus = records.read_json_lines(path, text=self.column, charset=self.charset)
            else:
                corpus = read_text_files(path, separator=self.separator, charset=self.charset)
            if corpus.chats:
                raise UsageError(f"The model takes plain texts, and {path} holds chats.")
            notes.add(*corpus.notices)
            for part, share in self.slices(len(corpus.texts)):
                yield corpus.texts[part], share, corpus.ids[part] if path.is_dir() else ()

    def _column(self, pieces: Pieces, notes: Notes) -> _Texts:
        layout = Layout((self.column,), (0,), None, has_header=True)
        for table, share in pieces:
            notes.add(*table.notices)
            (index,), _ = find_features(layout, table)
            yield table.cells[index].to_pylist(), share, ()


def _trimmed(rows: object) -> list[str]:
    return text_array(_as_strings(rows)).to_pylist()


def _as_strings(rows: object) -> list[str]:
    import pandas as pd

    items = list(rows) if isinstance(rows, Iterable) and not isinstance(rows, Mapping) else [rows]
    for item in items:
        if not isinstance(item, str) and pd.isna(item) is not True:
            raise UsageError(
                f"The model takes texts, and got a {type(item).__name__}. Pass a list of strings, "
                "a DataFrame or a path."
            )
    return [item if isinstance(item, str) else "" for item in items]
