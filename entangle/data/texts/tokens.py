"""Tokenizes texts for a language model, which learns to predict each next token.

The vocabulary is never learned from the texts, because it could then leak them.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from entangle.data.dataset import Dataset, Tokenizer
from entangle.data.limits import require_memory
from entangle.data.messages import counted
from entangle.data.texts.reader import Texts
from entangle.errors import UsageError

PADDING = -1


class Bytes:
    """A tokenizer with one token for each byte of UTF-8, and one that starts a text."""

    size, start = 257, 256

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [list(text.encode()) for text in texts]

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(tokens).decode(errors="replace")


class Pretrained:
    """A pretrained model's tokenizer, loaded from a Hugging Face `tokenizer.json`."""

    def __init__(self, path: Path, size: int, start: int):
        import tokenizers

        try:
            # A saved tokenizer remembers how it last padded, and its padding would count as text.
            plain = json.loads(path.read_bytes()) | {"padding": None, "truncation": None}
            loaded = tokenizers.Tokenizer.from_str(json.dumps(plain))
        except Exception as error:  # The library raises nothing more specific.
            raise UsageError(f"Cannot read {path}: {error}. Copy or download it again.") from error
        # From 1.0 only a compiled tokenizer encodes, so the type depends on the version.
        self._tokenizer: Any = loaded.compile() if hasattr(loaded, "compile") else loaded
        self.size, self.start = size, start

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        encoded = self._tokenizer.encode_batch(list(texts), add_special_tokens=False)
        return [list(each.ids) for each in encoded]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens))


def tokenize(found: Texts, tokenizer: Tokenizer, length: int) -> Dataset:
    """Drops empty and repeated texts, and cuts or pads the others to `length` tokens."""
    require_memory(48 * len(found.texts) * length, "Tokenizing the texts", "Lower data.length.")
    texts = [text.strip() for text in found.texts]
    kept: dict[str, tuple[int, list[int]]] = {}
    for index, tokens in enumerate(encode(texts, tokenizer, length)):
        # Texts that differ only in spacing, or after the cut, would blur each other's membership.
        kept.setdefault(" ".join(tokenizer.decode(tokens[:length]).split()), (index, tokens))
    kept.pop("", None)
    if not kept:
        raise UsageError("The source has no text. Check data.source and data.text.")
    empty = texts.count("")
    counts = {
        "Dropped {} with nothing in it.": empty,
        "Dropped {} that repeated an earlier one.": len(texts) - empty - len(kept),
        f"Cut {{}} to the first {length} tokens.": sum(len(t) > length for _, t in kept.values()),
    }
    notes = [note.format(counted(count, "text")) for note, count in counts.items() if count]
    labels = padded([tokens for _, tokens in kept.values()], length)
    chosen = [index for index, _ in kept.values()]
    return Dataset(
        inputs=inputs_for(labels, tokenizer.start),
        labels=labels,
        classes=tuple(map(str, range(tokenizer.size))),
        rows=np.array(found.rows, np.int64)[chosen],
        ids=np.array(found.ids)[chosen] if found.ids else None,
        notes=(*found.notes, *notes),
        tokenizer=tokenizer,
    )


def encode(texts: Sequence[str], tokenizer: Tokenizer, length: int) -> list[list[int]]:
    """Returns the tokens of each trimmed text, or at least the first `length` of them."""
    # No token is as long as 64 characters on average, so the rest would be cut anyway.
    return tokenizer.encode([text.strip()[: 64 * length] for text in texts])


def padded(encoded: Sequence[list[int]], length: int) -> np.ndarray:
    """Returns `[texts, length]` labels, with each text's tokens cut or padded."""
    labels = np.full((len(encoded), length), PADDING, np.int32)
    for row, tokens in zip(labels, encoded, strict=True):
        row[: len(tokens)] = tokens[:length]
    return labels


def inputs_for(labels: np.ndarray, start: int, xp: Any = np) -> np.ndarray:
    """Returns a model's inputs: the labels shifted right by one, after the start token."""
    shifted = xp.pad(labels[:, :-1], ((0, 0), (1, 0)), constant_values=start)
    return xp.where(labels == PADDING, PADDING, shifted)


def text_of(labels: np.ndarray, tokenizer: Tokenizer) -> str:
    """Decodes one record's tokens back into text."""
    return tokenizer.decode(labels[labels != PADDING].tolist())
