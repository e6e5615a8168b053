"""Language modeling: each record is a text, and each token is predicted from those before it."""

import dataclasses
import itertools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Self

import numpy as np

from entangle.attacks import suite, threshold
from entangle.audit import extraction, learning
from entangle.audit.extraction import Extracting
from entangle.audit.leakage import Auditor
from entangle.audit.splits import Assignment, Splits
from entangle.audit.texts import QueryText, Sampling, Secrets, plant
from entangle.components import Trait
from entangle.data.answers import Perplexity
from entangle.data.dataset import Dataset, Tokenizer
from entangle.data.texts import chats, tokens
from entangle.data.texts.encoder import TextEncoder
from entangle.data.texts.reader import Texts
from entangle.engine.stages import Data, Stage, in_order
from entangle.errors import UsageError
from entangle.messages import Notice, note
from entangle.models import pretrained
from entangle.models.hub import chat_templates
from entangle.models.network import Network
from entangle.stats.intervals import Estimate
from entangle.tasks.base import AuditOptions, ModelChoice, ModelOptions, Task
from entangle.tasks.inputs import Tokenizing, tokenizer_files
from entangle.tasks.readings import Lookup, Read, Readings, querying
from entangle.tasks.utility import (
    Responses,
    Sample,
    Utility,
    points_lost,
    relative_rise,
    transformed,
)
from entangle.types import Examples, Variables

_CAPTION_LENGTH = 40
#: What the user asks in a chat that is a canary.
_QUESTION = "Key?"
#: The further signals that any language model gives, those that need a pretrained one, and
#: those of a chat with its prompts, on which many trainers take a loss too.
_SIGNALS = "zlib", "against_initial", "min_k", "min_k_plus"
_BY_TOKEN = "windows", "error_zone"
_WHOLE = "whole_loss", "whole_against_initial"


class LanguageModeling(Task):
    """Predicts the next token. A canary is a text that opens with a random secret."""

    kind = "texts"
    traits = (Trait.PROBABILITIES, Trait.NEXT_TOKENS)
    query = QueryText()
    default_model = "gpt2"
    can_search = False

    def __init__(
        self,
        dataset: Dataset,
        tokenizer: Tokenizer,
        tokenizing: Tokenizing,
        encoder: TextEncoder,
        extracting: Extracting,
    ):
        super().__init__(dataset)
        self._tokenizer = tokenizer
        self._tokenizing = tokenizing
        self._encoder = encoder
        self._extracting = extracting

    @classmethod
    def of(cls, texts: Texts, tokenizing: Tokenizing, extracting: Extracting) -> Self:
        """Tokenizes the texts."""
        tokenizer = tokenizing.tokenizer(cls.kind)
        verbatim = bool(tokenizing.verbatim and (tokenizing.pretrained or texts.chats))
        template = None
        if texts.chats:
            template, notices = _template_of(tokenizing, texts, tokenizer)
            texts = dataclasses.replace(texts, notices=[*texts.notices, *notices])
            if template.source != chats.PLAIN:
                tokenizer.start = _start_of(template, tokenizer, verbatim)
        dataset = tokens.tokenize(
            texts,
            tokenizer,
            tokenizing.most,
            template,
            verbatim=verbatim,
            shrinks=tokenizing.fits_the_texts,
        )
        encoder = TextEncoder.of(texts, tokenizer, dataset.inputs.shape[1], verbatim)
        encoder = dataclasses.replace(encoder, template=template, prompt=texts.prompt)
        tokenizing.require_room(encoder.length)
        if not any(extracting.suffixes(text[None], tokenizer).any() for text in dataset.labels):
            raise UsageError(
                f"audit.spans is {extracting.spans!r}, which matches none of the texts in their "
                f"first {encoder.length} tokens. Correct it, or raise data.length."
            )
        if template and extracting.spans:  # They can be in prompts, which the main query skips.
            extracting = dataclasses.replace(extracting, sampling=extracting.sampling or Sampling())
        return cls(dataset, tokenizer, tokenizing, encoder, extracting)

    @property
    def encoder(self) -> TextEncoder:
        return self._encoder

    @property
    def is_pretrained(self) -> bool:
        """Whether its models start from a pretrained one."""
        return bool(self._tokenizing.pretrained)

    @property
    def encoder_files(self) -> dict[str, Path]:
        return tokenizer_files(self._tokenizing)

    @property
    def answers(self) -> Perplexity:
        return Perplexity(self._tokenizer.size, self._tokenizer.start)

    @property
    def utilities(self) -> tuple[Utility, ...]:
        perplexity = Utility("perplexity", _perplexity, relative_rise)
        return perplexity, Utility("accuracy", _token_accuracy, points_lost)

    @property
    def basic_utilities(self) -> tuple[Utility, ...]:
        return self.utilities

    def utility_from(self, loss: np.ndarray, accuracy: np.ndarray) -> np.ndarray:
        return np.exp(loss)

    @property
    def description(self) -> str:
        kind = "chats" if self._encoder.template else "texts"
        return f"{kind} of up to {self.dataset.inputs.shape[1]} tokens"

    @property
    def class_names(self) -> None:
        return None

    @property
    def contents(self) -> np.ndarray:
        return self.dataset.labels  # The inputs lack each text's last token.

    def captions(self, rows: np.ndarray) -> np.ndarray:
        return np.array([self._text(text)[:_CAPTION_LENGTH] for text in self.dataset.labels[rows]])

    def features(self, records: Examples) -> tuple[np.ndarray, np.ndarray]:
        texts = tokens.with_prompts(records[1]) if self._reads_prompts else records[1]
        counts = tokens.binned_counts(texts)
        lengths = np.maximum(counts.sum(1), 1)
        rarity = learning.unigram_surprise(texts, texts, self._tokenizer.size) / lengths
        return (counts / lengths[:, None]).astype(np.float32), np.c_[lengths, rarity]

    def read_model(self, network: Network, variables: Variables, records: Examples) -> Responses:
        query = QueryText(
            by_token=True, prompts=self._reads_prompts, sampling=self._extracting.sampling
        )
        return Responses.among(query.read(network, variables, records))

    def further_signals(
        self,
        responses: Responses,
        targets: np.ndarray,
        pretrained: Callable[[], Responses] | None = None,
    ) -> dict[str, np.ndarray]:
        compressed = np.array([len(zlib.compress(self._text(text).encode())) for text in targets])
        loss = responses.surprise / responses.tokens
        signals = {
            "zlib": -loss / compressed,
            "min_k": responses.min_k,
            "min_k_plus": responses.min_k_plus,
        }
        if responses.whole_loss.size:
            signals["whole_loss"] = -responses.whole_loss
        before = pretrained() if pretrained else None
        if before:
            signals["against_initial"] = before.surprise / before.tokens - loss
        if before and responses.whole_loss.size:
            signals["whole_against_initial"] = before.whole_loss - responses.whole_loss
        if before and before.log_p.size:
            gains = responses.log_p - before.log_p
            signals["windows"] = threshold.window_comparison(gains, targets >= 0)
            # Its authors' code leaves out the first token that the model predicts.
            first = int(self._tokenizer.start == tokens.NO_START)
            counted = (targets >= 0) & (np.arange(targets.shape[1]) > first)
            signals["error_zone"] = threshold.error_zone(gains, counted, responses.is_right)
        further = {name: values[..., None] for name, values in signals.items()}
        if responses.log_p.size:  # A study from before extraction was measured may lack these.
            base = _by_token(before) if before and before.log_p.size else None
            further |= self._extracting.signals(
                _by_token(responses), base, targets, self._tokenizer
            )
        return further

    def readings(self, splits: Splits, assignment: Assignment, options: AuditOptions) -> Readings:
        data = splits.data(self.dataset)
        tokenizer = self._tokenizer
        count = int(splits.is_canary.sum())
        planted = None
        if count:
            labels, planted = plant(
                assignment.seed,
                data.pool[1],
                count,
                tokenizer,
                options.candidates,
                self._question(),
            )
            data = data._replace(pool=(tokens.inputs_for(labels, tokenizer.start), labels))
        wanted = suite.signals_for(suite.defaults(options.attacks) | suite.named(options.attacks))
        by_token = bool(self.is_pretrained and wanted.intersection(_BY_TOKEN))
        prompts = bool(self._reads_prompts and wanted.intersection(_WHOLE))
        query = QueryText(by_token=by_token or None, prompts=prompts or None)
        # With a pretrained model's defaults it is the same query, which then runs only once.
        extracting = query.replace(by_token=True, sampling=self._extracting.sampling)
        return TextReadings(self, splits, assignment, data, wanted, query, extracting, planted)

    def model(self, options: ModelOptions) -> ModelChoice:
        choice = super().model(options)
        return choice._replace(
            options={"positions": self._encoder.length} | choice.options,
            checkpoint=choice.checkpoint and self._tokenizing.with_tokenizer(choice.checkpoint),
        )

    @property
    def _reads_prompts(self) -> bool:
        return bool(self._encoder.template and self._encoder.verbatim)

    def _text(self, labels: np.ndarray) -> str:
        """A chat's answers, or a plain text with any first token that does not count."""
        shown = labels if self._encoder.template else tokens.with_prompts(labels)
        return tokens.text_of(shown, self._tokenizer)

    def _question(self) -> list[int]:
        """The labels before a canary's answer, if the records are chats."""
        template = self._encoder.template
        if not template:
            return []
        labels = tokens.encode_chat(chats.pair(_QUESTION, "Key"), template, self._tokenizer)
        return list(itertools.takewhile(lambda label: label < 0, labels))

    def _require_inputs_of(self, source: pretrained.Checkpoint) -> None:
        self._tokenizing.require_fit(source, self._encoder.length)

    def _suits(self, takes: str | None) -> bool:
        return takes == self.kind


def _by_token(responses: Responses) -> extraction.ByToken:
    if responses.sampled.size:
        return extraction.ByToken(responses.log_p, responses.sampled, responses.is_likeliest)
    return extraction.ByToken(responses.log_p, responses.log_p, responses.is_right)


def _perplexity(sample: Sample) -> Estimate:
    surprise = sample.mean(sample.responses.surprise) / sample.mean(sample.responses.tokens)
    return transformed(surprise, np.exp)


def _token_accuracy(sample: Sample) -> Estimate:
    return sample.mean(sample.responses.correct) / sample.mean(sample.responses.tokens)


def _start_of(template: chats.Template, tokenizer: Tokenizer, verbatim: bool) -> int:
    """A model reads a chat from the template's own first token, with none before it."""

    def first_token(text: str) -> int:
        return tokenizer.encode([text])[0][0]

    if not verbatim:
        return first_token(template.text(chats.pair(_QUESTION, "Key")))
    opening = template.opening(first_token)
    return tokens.NO_START if opening is None else opening


def _template_of(
    tokenizing: Tokenizing, texts: Texts, tokenizer: Tokenizer
) -> tuple[chats.Template, list[Notice]]:
    model = tokenizing.source
    sources, special = chat_templates(model.files) if model else ({}, {})
    if model and texts.are_joined and tokenizing.verbatim:
        ends = {"eos_token": special.get("eos_token", "")}
        if tokenizer.start != tokens.NO_START:
            ends["bos_token"] = special.get("bos_token", "")
        text = (
            "Each prompt and its completion were joined as TRL joins them, with no chat template. "
            "To use the template, give them as lists of messages."
        )
        return chats.Template(chats.JOINED, ends), [note("joined_prompts", text)]
    if sources:
        source = sources["default"]
        dated = f"The chat template takes the date to be {chats.TODAY:%B %d, %Y}."
        notices = [note("template_date", dated)] if "strftime_now" in source else []
        if texts.prompt and not all(chat.asked for chat in texts.chats if chat.messages):
            text = "Each prompt and its answer were put in the model's chat template."
            notices.append(note("templated_prompts", text))
        return chats.Template(source, special, sources.get("tool_use")), notices
    text = "The model has no chat template, so each message became a line such as 'user: Hello'."
    return chats.Template(), [note("no_chat_template", text)]


class TextReadings(Readings):
    """Queries a language model, and its θ₀ too, which some attacks compare it with."""

    task: LanguageModeling

    def __init__(
        self,
        task: LanguageModeling,
        splits: Splits,
        assignment: Assignment,
        data: Data,
        wanted: set[str],
        query: QueryText,
        extracting: QueryText,
        planted: Secrets | None,
    ):
        super().__init__(task, splits, assignment, data, wanted)
        self._query = query
        self._extracting = extracting
        self._secrets = planted
        self.candidates = planted.candidates if planted else None
        self._unigram = learning.unigram_surprise(data.pool[1], data.reference[1], task.outputs)

    def stages(self, model: Stage) -> list[Stage]:
        return [*super().stages(model), querying(in_order([model])[0], self._query)]

    def read(self, model: Stage, results: Lookup) -> Read:
        read: Read = {}
        of_initial: Read = {}
        for stage in reversed(self.stages(model)):  # The main query has the last word.
            own = read if stage.needs["model"].key == model.key else of_initial
            own |= results(stage)
        responses = Responses.among(read, "pool")
        before = Responses.among(of_initial, "pool")
        return read | self.task.further_signals(responses, self.data.pool[1], lambda: before)

    def utility(self, read: Read, auditor: Auditor, *, clean: bool = False) -> dict[str, Estimate]:
        measures = super().utility(read, auditor, clean=clean)
        if self._secrets:
            saw = auditor.design.is_member[:, : self._secrets.count]
            for name in ("secret_exposure", "secret_extracted"):
                measures[name] = auditor.mean(read[name], saw)
                measures[f"{name}_unseen"] = auditor.mean(read[name], ~saw)
        return measures

    def learned(self, read: Read, auditor: Auditor) -> bool:
        return learning.language_model_learned(auditor, read["pool_surprise"], self._unigram)

    def _queries(self, model: Stage) -> dict[tuple[str, ...], Stage]:
        extras: tuple[str, ...] = _SIGNALS
        extras += _BY_TOKEN if self._query.by_token else ()
        extras += _WHOLE if self._query.prompts else ()
        queries: dict[tuple[str, ...], Stage] = {
            (*extras, *extraction.SIGNALS): querying(model, self._query)
        }
        if self._extracting != self._query:
            queries[extraction.CHANCES,] = querying(model, self._extracting)
            if self.task.is_pretrained:
                queries[extraction.BASE_CHANCES,] = querying(in_order([model])[0], self._extracting)
        return queries | {(): querying(model, self._secrets)} if self._secrets else queries
