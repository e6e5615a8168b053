"""Turns texts into tokens, and into a data set without empty or repeated texts.

The vocabulary is never learned from the texts, since it could leak them.

A language model's labels are the tokens that it must predict. A negative label never counts: -1 is
padding, and a lower one stands for a token of a prompt, which the model only reads.
"""

import collections
import json
from collections.abc import Hashable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from entangle.data.dataset import Dataset, Tokenizer
from entangle.data.limits import require_memory
from entangle.data.texts.chats import Chat, Template
from entangle.data.texts.reader import Texts, unread_parts
from entangle.errors import UsageError
from entangle.messages import Notice, counted, errors_naming, note
from entangle.types import ArrayT

PADDING = -1
#: The start token of a model that has none. It only reads a text's first token.
NO_START = PADDING
#: A length that is fitted to the texts is a multiple of this, so that it says little about any.
LENGTH_STEP = 64
_BINS = 1024
#: Losing most texts to `data.length` is an error if it leaves fewer than an audit needs.
_FEWEST = 30
_UNANSWERED = "a chat without an answer"


class Bytes:
    """A tokenizer with one token for each byte of UTF-8, and one that starts a text."""

    size = 257
    start = 256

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
        self.size = size
        self.start = start

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        encoded = self._tokenizer.encode_batch(list(texts), add_special_tokens=False)
        tokens = [list(encoding.ids) for encoding in encoded]
        highest = max((max(ids, default=0) for ids in tokens), default=0)
        if highest >= self.size:
            raise UsageError(
                f"The tokenizer gives the token {highest:,}, and the model has only {self.size:,}. "
                "Use the tokenizer that belongs to the model."
            )
        return tokens

    def around(self) -> tuple[list[int], list[int]]:
        """Returns the special tokens that the tokenizer puts before a text, and those after it."""
        empty, letter = (
            e.ids for e in self._tokenizer.encode_batch(["", "a"], add_special_tokens=True)
        )
        before = next((n for n, token in enumerate(empty) if token != letter[n]), len(empty))
        return list(empty[:before]), list(empty[before:])

    def ends(self) -> tuple[int, ...]:
        """Returns the two tokens between which an encoder reads a text, such as BERT's [CLS]."""
        before, after = self.around()
        ends = *before, *after
        if len(ends) != 2:
            raise UsageError(
                f"The tokenizer puts {len(ends)} special tokens around a text, and an encoder's "
                "puts two. Use the tokenizer that belongs to the model."
            )
        return ends

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens))


def encode(
    texts: Sequence[str], tokenizer: Tokenizer, length: int, verbatim: bool = False
) -> list[list[int]]:
    """Returns each text's tokens, or at least the first `length`. It is trimmed unless verbatim."""
    kept = (text if verbatim and text.strip() else text.strip() for text in texts)
    # No token is as long as 64 characters on average, so the rest would be cut anyway.
    return tokenizer.encode([text[: 64 * length] for text in kept])


def encode_plain(
    texts: Sequence[str], tokenizer: Tokenizer, length: int, verbatim: bool
) -> list[list[int]]:
    """Returns a language model's labels for each text, as `encode` does."""
    encoded = encode(texts, tokenizer, length, verbatim)
    if not (verbatim and isinstance(tokenizer, Pretrained)):
        return encoded
    before, after = tokenizer.around()
    wholes = ([*before, *ids, *after] if ids else [] for ids in encoded)
    labels = (after_start(whole, tokenizer.start) for whole in wholes)
    return [own if max(own, default=PADDING) >= 0 else [] for own in labels]


def encode_chat(chat: Chat, template: Template, tokenizer: Tokenizer) -> list[int]:
    """Returns a chat's tokens, with all but the answers' turned into `context`.

    The token after an answer counts as part of it, since that is how a model learns to stop.
    """
    text, spans = template.render(chat) if chat.answers else ("", [])
    if not spans:
        return []
    whole, *beginnings = tokenizer.encode([text, *(text[:end] for span in spans for end in span)])
    marked = context(np.array(whole)).tolist()
    for before, through in zip(beginnings[::2], beginnings[1::2], strict=True):
        # The space before an answer can join its first token.
        pairs = enumerate(zip(before, whole, strict=False))
        first = next((n for n, (alone, within) in pairs if alone != within), len(before))
        marked[first : len(through) + 1] = whole[first : len(through) + 1]
    return after_start(marked, tokenizer.start)


def after_start(labels: list[int], start: int) -> list[int]:
    """Leaves out a first token that the model adds itself. With no start token, it is `context`."""
    if not labels:
        return []
    first = max(labels[0], PADDING - 1 - labels[0])
    if start == NO_START:
        return [PADDING - 1 - first, *labels[1:]]
    return labels[1:] if first == start else labels


def with_prompts(labels: ArrayT, xp: ModuleType = np) -> ArrayT:
    """Returns the tokens that some labels stand for, whether they count or not."""
    return xp.where(labels < PADDING, context(labels), labels)


def context(tokens: ArrayT) -> ArrayT:
    """Turns tokens into labels that a model reads but is not scored on, or those back again."""
    return PADDING - 1 - tokens


def enclosed(encoded: Sequence[list[int]], ends: tuple[int, ...], length: int) -> list[list[int]]:
    """Cuts texts to fit between an encoder's opening and closing token, and adds those."""
    return [[*ends[:1], *tokens[: length - len(ends)], *ends[1:]] for tokens in encoded]


def padded(encoded: Sequence[list[int]], length: int) -> np.ndarray:
    """Returns `[texts, length]` labels, with each text's tokens cut or padded."""
    labels = np.full((len(encoded), length), PADDING, np.int32)
    for row, tokens in zip(labels, encoded, strict=True):
        row[: len(tokens)] = tokens[:length]
    return labels


def inputs_for(labels: ArrayT, start: int, xp: ModuleType = np) -> ArrayT:
    """Returns a model's inputs: the labels shifted right by one, after the start token."""
    read = with_prompts(labels, xp)
    shifted = xp.pad(read[:, :-1], ((0, 0), (1, 0)), constant_values=start)
    return xp.where(labels == PADDING, PADDING, shifted)


def binned_counts(texts: np.ndarray) -> np.ndarray:
    """Counts each text's tokens in a fixed number of bins, for learners that take a vector."""
    return np.stack([np.bincount(text[text >= 0] % _BINS, minlength=_BINS) for text in texts])


def text_of(labels: np.ndarray, tokenizer: Tokenizer) -> str:
    """Decodes one record's tokens back into text. Of a chat, it gives the answers."""
    return tokenizer.decode(labels[labels >= 0].tolist())


def tokenize(
    corpus: Texts,
    tokenizer: Tokenizer,
    length: int,
    template: Template | None = None,
    *,
    verbatim: bool = False,
    shrinks: bool = False,
) -> Dataset:
    """Prepares texts for a language model, each cut or padded to `length` tokens.

    With a template, it prepares `corpus.chats`, and only their answers are labels. With `shrinks`,
    the length is no more than the longest text needs.
    """
    unread = collections.Counter[str]()
    if template:
        encoded = []
        for row, chat in zip(corpus.rows, corpus.chats, strict=True):
            with errors_naming(f"In row {row}"):
                encoded.append(
                    encode_chat(chat if verbatim else chat.trimmed(), template, tokenizer)
                )
                if verbatim and chat.messages:
                    unread.update(template.unread(chat) if encoded[-1] else [_UNANSWERED])
    else:
        encoded = encode_plain(corpus.texts, tokenizer, length, verbatim)
    length = _fitted(encoded, length) if shrinks else length
    _require_room(corpus, length)
    wholes: list[Hashable] = [tuple(ids) for ids in encoded]
    keys: list[Hashable] = [tuple(ids[:length]) for ids in encoded]
    if not template:  # Texts that differ only in spacing would blur each other's membership.
        wholes = [" ".join(text.split()) for text in corpus.texts]
        parts = (with_prompts(np.array(ids[:length], int)).tolist() for ids in encoded)
        keys = [" ".join(tokenizer.decode(part).split()) for part in parts]
    lacking = "no answer by the role assistant" if template else "nothing in it"
    chosen, notices = _distinct(encoded, keys, wholes, length, length, lacking)
    remedy = (
        "If training did not use that, remove it. If it used another chat template, save that "
        "as chat_template.jinja beside the tokenizer."
    )
    notices += unread_parts(unread, remedy)
    labels = padded([encoded[index] for index in chosen], length)
    inputs = inputs_for(labels, tokenizer.start)
    classes = tuple(map(str, range(tokenizer.size)))
    return _dataset(corpus, chosen, notices, inputs, labels, classes, tokenizer)


def tokenize_labeled(
    corpus: Texts,
    tokenizer: Tokenizer,
    length: int,
    ends: tuple[int, ...],
    *,
    verbatim: bool = False,
    shrinks: bool = False,
) -> Dataset:
    """Prepares labeled texts for a classifier, each between the tokens `ends`."""
    assert corpus.labels is not None
    labeled = np.flatnonzero(corpus.labels >= 0)
    texts = [corpus.texts[index] for index in labeled]
    encoded = encode(texts, tokenizer, length, verbatim)
    length = _fitted(encoded, length, len(ends)) if shrinks else length
    _require_room(corpus, length)
    room = length - len(ends)
    if room < 1:
        raise UsageError(f"data.length is {length}, which leaves no room for a text. Raise it.")
    wholes = [" ".join(t.split()) for t in texts]
    keys = [tuple(ids[:room]) for ids in encoded]
    kept, notices = _distinct(encoded, keys, wholes, room, length)
    unlabeled = len(corpus.texts) - len(labeled)
    notices += _counting("dropped_unlabeled", "Dropped {} with no label.", unlabeled)
    inputs = padded(enclosed([encoded[i] for i in kept], ends, length), length)
    chosen = labeled[kept].tolist()
    labels = corpus.labels[chosen]
    return _dataset(corpus, chosen, notices, inputs, labels, corpus.classes, tokenizer)


def _fitted(encoded: Sequence[list[int]], most: int, added: int = 0) -> int:
    longest = max([1, *map(len, encoded)]) + added
    return min(longest + -longest % LENGTH_STEP, most)


def _require_room(corpus: Texts, length: int) -> None:
    require_memory(48 * len(corpus.texts) * length, "Tokenizing the texts", "Lower data.length.")


def _distinct(
    encoded: list[list[int]],
    keys: Sequence[Hashable],
    wholes: Sequence[Hashable],
    room: int,
    length: int,
    lacking: str = "nothing in it",
) -> tuple[list[int], list[Notice]]:
    """Returns the texts to keep, and notices. `keys` are of the part that fits in `room` tokens."""
    kept: dict[Hashable, int] = {}
    seen = set[Hashable]()
    empty = repeats = alike = unanswered = 0
    for index, (ids, key, whole) in enumerate(zip(encoded, keys, wholes, strict=True)):
        if not key:
            empty += 1
        elif max(ids[:room]) < 0:
            unanswered += 1
        elif key not in kept:
            kept[key] = index
        elif whole not in seen and max(len(ids), len(encoded[kept[key]])) > room:
            alike += 1
        else:
            repeats += 1
        seen.add(whole)
    remedy = f"the first {length} tokens. Raise data.length to keep them."
    lost = _counting("dropped_alike", "Dropped {} that matched an earlier one in " + remedy, alike)
    text = "Dropped {} with no part of an answer in " + remedy
    lost += _counting("dropped_unanswered", text, unanswered)
    if len(kept) < min(_FEWEST, alike + unanswered) or (lost and not kept):
        reasons = " ".join(notice.text for notice in lost)
        raise UsageError(f"Too few texts are left: {len(kept)} of {len(keys):,}. {reasons}")
    if not kept:
        raise UsageError(
            "The source has no text, or its chats have no answer by the role assistant. Check "
            "data.source and data.text."
        )
    cut = sum(len(encoded[index]) > room for index in kept.values())
    return list(kept.values()), [
        *_counting("dropped_empty", f"Dropped {{}} with {lacking}.", empty),
        *_counting("dropped_repeats", "Dropped {} that repeated an earlier one.", repeats),
        *_counting("cut_texts", f"Cut {{}} to the first {length} tokens.", cut),
        *lost,
    ]


def _counting(code: str, template: str, count: int) -> list[Notice]:
    return [note(code, template.format(counted(count, "text")), count=count)] if count else []


def _dataset(
    corpus: Texts,
    chosen: list[int],
    notices: list[Notice],
    inputs: np.ndarray,
    labels: np.ndarray,
    classes: tuple[str, ...],
    tokenizer: Tokenizer,
) -> Dataset:
    return Dataset(
        inputs=inputs,
        labels=labels,
        classes=classes,
        rows=np.array(corpus.rows, np.int64)[chosen],
        ids=np.array(corpus.ids)[chosen] if corpus.ids else None,
        notices=(*corpus.notices, *notices),
        tokenizer=tokenizer,
        people=None if corpus.people is None else corpus.people[chosen],
        subgroup_cells={name: values[chosen] for name, values in corpus.subgroups.items()},
    )
