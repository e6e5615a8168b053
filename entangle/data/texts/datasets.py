"""Makes a data set of texts, without the empty ones and without repeats."""

from collections.abc import Hashable, Sequence

import numpy as np

from entangle.data.dataset import Dataset, Tokenizer
from entangle.data.limits import require_memory
from entangle.data.texts import tokens
from entangle.data.texts.chats import Template
from entangle.data.texts.reader import Texts
from entangle.errors import UsageError
from entangle.messages import Notice, counted, errors_naming, note

#: Losing most texts to `data.length` is an error if it leaves fewer than an audit needs.
_FEWEST = 30


def tokenize(
    corpus: Texts, tokenizer: Tokenizer, length: int, template: Template | None = None
) -> Dataset:
    """Prepares texts for a language model, each cut or padded to `length` tokens.

    With a template, it prepares `corpus.chats`, and only their answers are labels.
    """
    _require_room(corpus, length)
    wholes: Sequence[Hashable] = corpus.chats or [" ".join(text.split()) for text in corpus.texts]
    if template:
        encoded = []
        for row, chat in zip(corpus.rows, corpus.chats, strict=True):
            with errors_naming(f"In row {row}"):
                encoded.append(tokens.encode_chat(chat, template, tokenizer))
        keys: list[Hashable] = [tuple(ids[:length]) for ids in encoded]
    else:
        encoded = tokens.encode(corpus.texts, tokenizer, length)
        # Texts that differ only in spacing would blur each other's membership.
        keys = [" ".join(tokenizer.decode(ids[:length]).split()) for ids in encoded]
    lacking = "no answer by the role assistant" if template else "nothing in it"
    chosen, notices = _distinct(encoded, keys, wholes, length, length, lacking)
    labels = tokens.padded([encoded[index] for index in chosen], length)
    inputs = tokens.inputs_for(labels, tokenizer.start)
    classes = tuple(map(str, range(tokenizer.size)))
    return _dataset(corpus, chosen, notices, inputs, labels, classes, tokenizer)


def tokenize_labeled(
    corpus: Texts, tokenizer: Tokenizer, length: int, ends: tuple[int, ...]
) -> Dataset:
    """Prepares labeled texts for a classifier, each between the tokens `ends`."""
    _require_room(corpus, length)
    room = length - len(ends)
    if room < 1:
        raise UsageError(f"data.length is {length}, which leaves no room for a text. Raise it.")
    assert corpus.labels is not None
    labeled = np.flatnonzero(corpus.labels >= 0)
    texts = [corpus.texts[index] for index in labeled]
    encoded = tokens.encode(texts, tokenizer, length)
    wholes = [" ".join(t.split()) for t in texts]
    keys = [tuple(ids[:room]) for ids in encoded]
    kept, notices = _distinct(encoded, keys, wholes, room, length)
    unlabeled = len(corpus.texts) - len(labeled)
    notices += _counting("dropped_unlabeled", "Dropped {} with no label.", unlabeled)
    inputs = tokens.padded(tokens.enclosed([encoded[i] for i in kept], ends, length), length)
    chosen = labeled[kept].tolist()
    labels = corpus.labels[chosen]
    return _dataset(corpus, chosen, notices, inputs, labels, corpus.classes, tokenizer)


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
