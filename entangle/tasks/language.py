"""Language modeling: each record is a text, and each token is predicted from those before it."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from entangle import files
from entangle.audit import learning, secrets
from entangle.audit.leakage import Auditor
from entangle.audit.membership import Assignment
from entangle.audit.secrets import Secrets
from entangle.audit.splits import Splits
from entangle.audit.text_queries import QueryText
from entangle.components.base import Trait
from entangle.data.dataset import Dataset, Tokenizer
from entangle.data.forms.text import TOKENIZER, TextForm
from entangle.data.texts import tokens
from entangle.data.texts.reader import Texts
from entangle.engine.procedure import Data
from entangle.engine.stages import Stage, in_order
from entangle.errors import UsageError
from entangle.models import pretrained
from entangle.stats.intervals import Estimate
from entangle.tasks.answers import Perplexity
from entangle.tasks.base import AuditOptions, ModelChoice, ModelOptions, Task
from entangle.tasks.readings import Lookup, Read, Readings, querying
from entangle.tasks.utility import Sample, Utility, points_lost, relative_rise, transformed
from entangle.types import Examples

_CAPTION_LENGTH = 40
#: A text's features count its tokens in this many bins.
_BINS = 1024


class Tokenizing(NamedTuple):
    """How texts become tokens: at most `length` each, by a pretrained model's rules or as bytes."""

    length: int
    pretrained: str | None


class LanguageModeling(Task):
    """Predicts the next token. A canary is a text that opens with a random secret."""

    kind = "texts"
    traits = (Trait.PROBABILITIES,)
    query = QueryText()
    default_model = "gpt2"
    can_search = False

    def __init__(
        self, dataset: Dataset, tokenizer: Tokenizer, tokenizing: Tokenizing, form: TextForm
    ):
        super().__init__(dataset)
        self._tokenizer, self._tokenizing, self._form = tokenizer, tokenizing, form

    @classmethod
    def of(cls, texts: Texts, tokenizing: Tokenizing) -> Self:
        """Tokenizes the texts."""
        tokenizer: Tokenizer = tokens.Bytes()
        if tokenizing.pretrained:
            source = _checkpoint(tokenizing.pretrained, tokenizing.length)
            path = source.folder / pretrained.TOKENIZER
            tokenizer = tokens.Pretrained(path, source.vocabulary, source.start_token)
        form = TextForm(
            length=tokenizing.length,
            vocabulary=tokenizer.size,
            start=tokenizer.start,
            pretrained=bool(tokenizing.pretrained),
            column=texts.column,
            separator=texts.separator,
            charset=texts.charset,
        )
        return cls(tokens.tokenize(texts, tokenizer, form.length), tokenizer, tokenizing, form)

    @property
    def form(self) -> TextForm:
        return self._form

    @property
    def form_files(self) -> dict[str, Path]:
        name = self._tokenizing.pretrained
        return {TOKENIZER: pretrained.find(name).folder / pretrained.TOKENIZER} if name else {}

    @property
    def answers(self) -> Perplexity:
        return Perplexity(self._tokenizer.size, self._tokenizer.start)

    @property
    def utilities(self) -> tuple[Utility, ...]:
        return (
            Utility(
                "perplexity",
                lambda s: transformed(_per_token(s, "_surprise"), np.exp),
                relative_rise,
            ),
            Utility("accuracy", lambda sample: _per_token(sample, "_correct"), points_lost),
        )

    @property
    def basic_utilities(self) -> tuple[Utility, ...]:
        return self.utilities

    @property
    def description(self) -> str:
        return f"texts of up to {self.dataset.inputs.shape[1]} tokens"

    @property
    def class_names(self) -> None:
        return None

    @property
    def contents(self) -> np.ndarray:
        return self.dataset.labels  # The inputs lack each text's last token.

    def captions(self, rows: np.ndarray) -> np.ndarray:
        texts = (tokens.text_of(text, self._tokenizer) for text in self.dataset.labels[rows])
        return np.array([text[:_CAPTION_LENGTH] for text in texts])

    def features(self, records: Examples) -> tuple[np.ndarray, np.ndarray]:
        texts = records[1]
        counts = np.stack([np.bincount(t[t >= 0] % _BINS, minlength=_BINS) for t in texts])
        lengths = np.maximum(counts.sum(1), 1)
        rarity = learning.unigram_surprise(texts, texts, self._tokenizer.size) / lengths
        return (counts / lengths[:, None]).astype(np.float32), np.c_[lengths, rarity]

    def readings(self, splits: Splits, assignment: Assignment, options: AuditOptions) -> Readings:
        data, tokenizer, planted = splits.data(self.dataset), self._tokenizer, None
        if count := int(splits.is_canary.sum()):
            labels, planted = secrets.plant(
                assignment.seed, data.pool[1], count, tokenizer, options.candidates
            )
            data = data._replace(pool=(tokens.inputs_for(labels, tokenizer.start), labels))
        return TextReadings(self, splits, assignment, data, tokenizer, planted)

    def model(self, options: ModelOptions) -> ModelChoice:
        name, fixed = super().model(options).name, {"positions": self.dataset.inputs.shape[1]}
        if not (wanted := options.pretrained):
            return ModelChoice(name, fixed)
        source, shared = _checkpoint(wanted, self._tokenizing.length), self._tokenizing.pretrained
        if wanted != shared and not (shared and _vocabulary(wanted) == _vocabulary(shared)):
            raise UsageError(
                f"All arms read the same tokens, and {wanted} has another tokenizer than "
                f"{shared or 'the bytes that this study reads'}. Give it a study of its own."
            )
        return ModelChoice(name, fixed | source.options, source)

    def _suits(self, takes: str | None) -> bool:
        return takes == self.kind


def _per_token(sample: Sample, suffix: str) -> Estimate:
    return sample.mean(sample.found[suffix]) / sample.mean(sample.found["_tokens"])


def _checkpoint(name: str, length: int) -> pretrained.Checkpoint:
    checkpoint = pretrained.find(name)
    if length > (context := checkpoint.options["positions"]):
        raise UsageError(f"data.length is {length}, but {name} reads at most {context}. Lower it.")
    return checkpoint


def _vocabulary(name: str) -> str:
    return files.checksum(pretrained.find(name).folder / pretrained.TOKENIZER)


class TextReadings(Readings):
    """Queries a language model, and its θ₀ too, which the attack `reference` compares with."""

    def __init__(
        self,
        task: Task,
        splits: Splits,
        assignment: Assignment,
        data: Data,
        tokenizer: Tokenizer,
        planted: Secrets | None,
    ):
        super().__init__(task, splits, assignment, data)
        self._secrets = planted
        self.candidates = planted.candidates if planted else None
        texts = (tokens.text_of(text, tokenizer) for text in data.pool[1])
        self._compressed = np.array([len(zlib.compress(text.encode())) for text in texts])
        self._unigram = learning.unigram_surprise(data.pool[1], data.reference[1], tokenizer.size)

    def stages(self, model: Stage) -> list[Stage]:
        return [*super().stages(model), querying(in_order([model])[0], self.task.query)]

    def read(self, model: Stage, results: Lookup) -> Read:
        *own, initial = map(results, self.stages(model))
        read = {name: array for part in own for name, array in part.items()}
        loss, initial_loss = (r["pool_surprise"] / r["pool_tokens"] for r in (read, initial))
        scores = {
            "zlib": -loss / self._compressed,
            "against_initial": initial_loss - loss,
            "min_k": read["pool_min_k"],
            "min_k_plus": read["pool_min_k_plus"],
        }
        return read | {name: values[..., None] for name, values in scores.items()}

    def measure(
        self,
        read: Read,
        auditor: Auditor,
        selecting: Sequence[Utility] = (),
        *,
        clean: bool = False,
    ) -> dict[str, Estimate]:
        measures = super().measure(read, auditor, selecting, clean=clean)
        if self._secrets:
            saw = auditor.design.is_member[:, : self._secrets.count]
            for name in ("secret_exposure", "secret_extracted"):
                measures[name] = auditor.mean(read[name], saw)
                measures[f"{name}_unseen"] = auditor.mean(read[name], ~saw)
        return measures

    def learned(self, read: Read, auditor: Auditor) -> bool:
        return learning.language_model_learned(auditor, read["pool_surprise"], self._unigram)

    def _queries(self, model: Stage) -> dict[tuple[str, ...], Stage]:
        extras = "zlib", "against_initial", "min_k", "min_k_plus"
        queries: dict[tuple[str, ...], Stage] = {extras: querying(model, self.task.query)}
        return queries | {(): querying(model, self._secrets)} if self._secrets else queries
