"""How a pretrained model's own files decide the way in which records become its inputs."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from entangle import files
from entangle.data.dataset import Dataset, Tokenizer
from entangle.data.images.encoder import Resizing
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
    """How texts become tokens: at most `length` each, by a pretrained model's rules or as bytes."""

    length: int
    pretrained: str | None

    def tokenizer(self, kind: str) -> Tokenizer:
        """Returns the tokenizer, for the task of this `kind`."""
        if not self.pretrained:
            return tokens.Bytes()
        source = pretrained.find(self.pretrained)
        if source.takes != kind:
            raise unsuited(source, kind)
        self.require_fit(source)
        start = source.start_token if kind == "texts" else 0
        return tokens.Pretrained(source.files.path(TOKENIZER), source.vocabulary, start)

    def require_fit(self, source: Checkpoint) -> None:
        """Refuses a model that cannot read these tokens."""
        name = source.files.name
        shared = self.pretrained
        most = source.options["positions"]
        if self.length > most:
            raise UsageError(
                f"data.length is {self.length}, but {name} reads at most {most}. Lower it."
            )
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
    name = tokenizing.pretrained
    return {TOKENIZER: pretrained.find(name).files.path(TOKENIZER)} if name else {}
