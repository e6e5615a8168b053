"""How a pretrained model's own files decide the way in which records become its inputs."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from entangle import files
from entangle.data.dataset import Dataset, Tokenizer
from entangle.data.images.encoder import Resizing
from entangle.data.limits import require_memory
from entangle.data.texts import tokens
from entangle.errors import UsageError
from entangle.messages import note
from entangle.models import ALL_MODELS, pretrained
from entangle.models import hub as preprocessing
from entangle.models.hub import TOKENIZER
from entangle.models.pretrained import Checkpoint


class Expected(NamedTuple):
    """What a config's model says of the records. With no model named, it says nothing."""

    texts: bool
    labels: bool
    images: bool

    @classmethod
    def by(cls, name: str | None, pretrained_name: str | None) -> "Expected":
        """`name` is a built-in model's."""
        family = pretrained.find(pretrained_name).family if pretrained_name else name
        takes = getattr(ALL_MODELS.get(family or ""), "takes", None) or ""
        return cls(
            "texts" in takes, "labeled" in takes, bool(pretrained_name) and takes == "images"
        )


class Tokenizing(NamedTuple):
    """How texts become tokens: by a pretrained model's rules, or as bytes.

    Attributes:
        length: The most tokens that are kept of a text. By default, all that the model can read.
        folder: Has the tokenizer and the chat template, if they are not the pretrained model's.
        verbatim: As `data.verbatim`.
    """

    length: int | None
    pretrained: str | None
    folder: str | None = None
    verbatim: bool = True

    @property
    def source(self) -> Checkpoint | None:
        """The pretrained model, with the tokenizer that is in use."""
        return self.with_tokenizer(pretrained.find(self.pretrained)) if self.pretrained else None

    @property
    def fits_the_texts(self) -> bool:
        """Whether the texts decide the length. A model that is built anew has no limit to fit."""
        return bool(self.length is None and self.pretrained and self.verbatim)

    @property
    def most(self) -> int:
        """The number of tokens after which a text is cut."""
        source = self.source
        if source and self.fits_the_texts:
            return int(source.options["positions"])
        return self.length or tokens.LENGTH_STEP

    def with_tokenizer(self, source: Checkpoint) -> Checkpoint:
        """Gives a model the tokenizer that is in use."""
        if not self.folder:
            return source
        return dataclasses.replace(source, files=source.files.with_tokenizer(self.folder))

    def tokenizer(self, kind: str) -> Tokenizer:
        """Returns the tokenizer, for the task of this `kind`."""
        source = self.source
        if not source:
            return tokens.Bytes()
        if source.takes != kind:
            raise unsuited(source, kind)
        self.require_fit(source, self.most)
        tokenizer = tokens.Pretrained(source.files.path(TOKENIZER), source.vocabulary, 0)
        if kind == "texts" and self.verbatim:
            tokenizer.start = next(iter(tokenizer.around()[0]), tokens.NO_START)
        elif kind == "texts":
            tokenizer.start = source.start_token
        return tokenizer

    def require_room(self, length: int) -> None:
        """Refuses a length at which even one text's logits and attention would not fit."""
        source = self.source
        if source:
            numbers = length * (source.vocabulary + source.options["heads"] * length)
            require_memory(
                8 * numbers, f"Reading a text of {length:,} tokens", "Lower data.length."
            )

    def require_fit(self, source: Checkpoint, length: int) -> None:
        """Refuses a model that cannot read so many of these tokens."""
        name = source.files.name
        shared = self.pretrained
        most = source.options["positions"]
        if length > most:
            raise UsageError(f"data.length is {length}, but {name} reads at most {most}. Lower it.")
        if name != shared and not (shared and _vocabulary(name) == _vocabulary(shared)):
            raise UsageError(
                f"All arms read the same tokens, and {name} has another tokenizer than "
                f"{shared or 'the bytes that this study reads'}. Give it a study of its own."
            )


def _vocabulary(name: str) -> str:
    return files.checksum(pretrained.find(name).files.path(TOKENIZER))


def unsuited(source: Checkpoint, kind: str) -> UsageError:
    """Builds the error for a pretrained model that is for another kind of task."""
    remedy = {
        "texts": "Leave data.label out, or to classify texts, choose an encoder such as BERT.",
        "labeled texts": "Give a table, and set data.text and data.label to its columns.",
    }.get(source.takes, "Set data.source to a folder of images, with a folder for each class.")
    return UsageError(f"{source.files.name} is for {source.takes}, and these are {kind}. {remedy}")


def resizing_for(name: str, side: int | None) -> Resizing:
    """Returns how a pretrained model resizes images, to its own size or to this square."""
    steps = preprocessing.image_steps(pretrained.find(name).files)
    resizing = Resizing(*steps.size, steps.shorter_side, steps.filter, steps.rounds_to_even)
    return resizing.to_side(side) if side else resizing


def resized(dataset: Dataset, resizing: Resizing) -> Dataset:
    """Resizes a data set's images, unless its reader has."""
    if dataset.resizing or dataset.kind != "images":
        return dataset
    text = f"Resized the images to {resizing.width}×{resizing.height} pixels, as the model expects."
    inputs = resizing.apply_to_all(dataset.inputs)
    notices = (*dataset.notices, note("resized_images", text, count=len(inputs)))
    return dataclasses.replace(dataset, inputs=inputs, notices=notices, resizing=resizing)


def tokenizer_files(tokenizing: Tokenizing) -> dict[str, Path]:
    """Returns what `Task.encoder_files` does for texts."""
    source = tokenizing.source
    return {TOKENIZER: source.files.path(TOKENIZER)} if source else {}
