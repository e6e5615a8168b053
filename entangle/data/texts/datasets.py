"""Makes a data set of texts, without the empty ones and without repeats."""

from collections.abc import Hashable, Sequence

import numpy as np

from entangle.data.dataset import Dataset, Tokenizer
from entangle.data.limits import require_memory
from entangle.data.texts import tokens
from entangle.data.texts.chats import Template
from entangle.data.texts.reader import Texts
from entangle.errors import UsageError
from entangle.messages import counted

#: Losing most texts to `data.length` is an error if it leaves fewer than an audit needs.
_FEWEST = 30


def tokenize(
    found: Texts, tokenizer: Tokenizer, length: int, template: Template | None = None
) -> Dataset:
    """Prepares texts for a language model, each cut or padded to `length` tokens.

    With a template, it prepares `found.chats`, and only their answers are labels.
    """
    _require_room(found, length)
    wholes: Sequence[Hashable] = found.chats or [" ".join(text.split()) for text in found.texts]
    if template:
        encoded = []
        for row, chat in zip(found.rows, found.chats, strict=True):
            try:
                encoded.append(tokens.encode_chat(chat, template, tokenizer))
            except UsageError as error:
                raise UsageError(f"In row {row}: {error}") from error
        keys: list[Hashable] = [tuple(each[:length]) for each in encoded]
    else:
        encoded = tokens.encode(found.texts, tokenizer, length)
        # Texts that differ only in spacing would blur each other's membership.
        keys = [" ".join(tokenizer.decode(each[:length]).split()) for each in encoded]
    chosen, notes = _distinct(encoded, keys, wholes, length, length)
    if template:
        notes = [note.replace("nothing in it", "no answer by the role assistant") for note in notes]
    labels = tokens.padded([encoded[index] for index in chosen], length)
    inputs, classes = tokens.inputs_for(labels, tokenizer.start), map(str, range(tokenizer.size))
    return _dataset(found, chosen, notes, inputs, labels, tuple(classes), tokenizer)


def tokenize_labeled(
    found: Texts, tokenizer: Tokenizer, length: int, ends: tuple[int, ...]
) -> Dataset:
    """Prepares labeled texts for a classifier, each between the tokens `ends`."""
    _require_room(found, length)
    if (room := length - len(ends)) < 1:
        raise UsageError(f"data.length is {length}, which leaves no room for a text. Raise it.")
    assert found.labels is not None
    labeled = np.flatnonzero(found.labels >= 0)
    texts = [found.texts[index] for index in labeled]
    encoded, wholes = tokens.encode(texts, tokenizer, length), [" ".join(t.split()) for t in texts]
    kept, notes = _distinct(encoded, [tuple(each[:room]) for each in encoded], wholes, room, length)
    if missing := len(found.texts) - len(labeled):
        notes.append(f"Dropped {counted(missing, 'text')} with no label.")
    inputs = tokens.padded(tokens.enclosed([encoded[i] for i in kept], ends, length), length)
    chosen = labeled[kept].tolist()
    return _dataset(found, chosen, notes, inputs, found.labels[chosen], found.classes, tokenizer)


def _require_room(found: Texts, length: int) -> None:
    require_memory(48 * len(found.texts) * length, "Tokenizing the texts", "Lower data.length.")


def _distinct(
    encoded: list[list[int]],
    keys: Sequence[Hashable],
    wholes: Sequence[Hashable],
    room: int,
    length: int,
) -> tuple[list[int], list[str]]:
    """Returns the texts to keep, and notes. `keys` are of the part that fits in `room` tokens."""
    kept: dict[Hashable, int] = {}
    seen, empty, repeats, alike, unanswered = set[Hashable](), 0, 0, 0, 0
    for index, (each, key, whole) in enumerate(zip(encoded, keys, wholes, strict=True)):
        if not key:
            empty += 1
        elif max(each[:room]) < 0:
            unanswered += 1
        elif (first := kept.setdefault(key, index)) != index:
            is_cut = whole not in seen and max(len(each), len(encoded[first])) > room
            alike, repeats = alike + is_cut, repeats + (not is_cut)
        seen.add(whole)
    remedy = f"the first {length} tokens. Raise data.length to keep them."
    lost = _notes(
        {
            f"Dropped {{}} that matched an earlier one in {remedy}": alike,
            f"Dropped {{}} with no part of an answer in {remedy}": unanswered,
        }
    )
    if len(kept) < min(_FEWEST, alike + unanswered) or (lost and not kept):
        raise UsageError(f"Too few texts are left: {len(kept)} of {len(keys):,}. {' '.join(lost)}")
    if not kept:
        raise UsageError(
            "The source has no text, or its chats have no answer by the role assistant. Check "
            "data.source and data.text."
        )
    counts = {
        "Dropped {} with nothing in it.": empty,
        "Dropped {} that repeated an earlier one.": repeats,
        f"Cut {{}} to the first {length} tokens.": sum(
            len(encoded[i]) > room for i in kept.values()
        ),
    }
    return list(kept.values()), _notes(counts) + lost


def _notes(counts: dict[str, int]) -> list[str]:
    return [note.format(counted(count, "text")) for note, count in counts.items() if count]


def _dataset(
    found: Texts,
    chosen: list[int],
    notes: list[str],
    inputs: np.ndarray,
    labels: np.ndarray,
    classes: tuple[str, ...],
    tokenizer: Tokenizer,
) -> Dataset:
    return Dataset(
        inputs=inputs,
        labels=labels,
        classes=classes,
        rows=np.array(found.rows, np.int64)[chosen],
        ids=np.array(found.ids)[chosen] if found.ids else None,
        notes=(*found.notes, *notes),
        tokenizer=tokenizer,
        people=None if found.people is None else found.people[chosen],
        subgroups={name: values[chosen] for name, values in found.subgroups.items()},
        warnings=tuple(found.warnings),
    )
