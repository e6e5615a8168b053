"""Text classification: one label for each text."""

import dataclasses
from pathlib import Path
from typing import Self

import numpy as np

from entangle.audit.queries import QuerySwappedTokens
from entangle.components import Trait
from entangle.data.dataset import Dataset
from entangle.data.texts import tokens
from entangle.data.texts.encoder import TextEncoder
from entangle.data.texts.reader import Texts
from entangle.models.pretrained import Checkpoint
from entangle.tasks.base import ModelChoice, ModelOptions
from entangle.tasks.classification import Classification
from entangle.tasks.inputs import Tokenizing, tokenizer_files
from entangle.types import Examples


class TextClassification(Classification):
    """Predicts a class from a text. A canary is a text with a wrong label."""

    kind = "labeled texts"
    traits = (Trait.CLASS_LABELS, Trait.ONE_TARGET, Trait.PROBABILITIES)
    nearby = QuerySwappedTokens
    default_model = "bert"

    def __init__(self, dataset: Dataset, tokenizing: Tokenizing, encoder: TextEncoder):
        super().__init__(dataset)
        self._tokenizing = tokenizing
        self._encoder = encoder

    @classmethod
    def of(cls, texts: Texts, tokenizing: Tokenizing) -> Self:
        """Tokenizes the texts."""
        tokenizer = tokenizing.tokenizer(cls.kind)
        ends = tokenizer.ends() if isinstance(tokenizer, tokens.Pretrained) else (tokenizer.start,)
        verbatim = bool(tokenizing.verbatim and tokenizing.pretrained)
        dataset = tokens.tokenize_labeled(
            texts,
            tokenizer,
            tokenizing.most,
            ends,
            verbatim=verbatim,
            shrinks=tokenizing.fits_the_texts,
        )
        encoder = TextEncoder.of(texts, tokenizer, dataset.inputs.shape[1], verbatim)
        return cls(dataset, tokenizing, dataclasses.replace(encoder, ends=ends))

    @property
    def encoder(self) -> TextEncoder:
        return self._encoder

    @property
    def encoder_files(self) -> dict[str, Path]:
        return tokenizer_files(self._tokenizing)

    @property
    def description(self) -> str:
        return f"texts of up to {self._encoder.length} tokens in {self.outputs} classes"

    def as_vectors(self, inputs: np.ndarray) -> np.ndarray:
        counts = tokens.binned_counts(inputs)
        return np.sqrt(counts / counts.sum(1, keepdims=True), dtype=np.float32)

    def features(self, records: Examples) -> tuple[np.ndarray, np.ndarray]:
        wide, summaries = super().features(records)
        return wide, np.c_[summaries, (records[0] >= 0).sum(1)]

    def suits(self, estimator: object) -> bool:
        return False  # It would take the tokens' numbers for quantities.

    def model(self, options: ModelOptions) -> ModelChoice:
        choice = super().model(options)
        if not choice.checkpoint:
            sizes = {"vocabulary": self._encoder.vocabulary, "positions": self._encoder.length}
            return choice._replace(options=sizes)
        choice = choice._replace(checkpoint=self._tokenizing.with_tokenizer(choice.checkpoint))
        if options.sentence_pooling is False:
            return choice._replace(options=choice.options | {"pooling": None, "normalized": False})
        return choice

    def _require_inputs_of(self, source: Checkpoint) -> None:
        self._tokenizing.require_fit(source, self._encoder.length)

    def _suits(self, takes: str | None) -> bool:
        return takes == self.kind
