"""Extraction of the user's own texts: given the start of one, does the model write the rest?

One pass over a text gives the chance p that sampling yields its suffix, token for token. It then
comes out within n tries with the chance 1 - (1 - p)ⁿ (Hayes et al. 2025, arXiv 2410.19482).
"""

import bisect
import dataclasses
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from entangle.attacks import suite
from entangle.attacks.signals import Signals
from entangle.audit.leakage import Auditor, Leakage
from entangle.audit.texts import Sampling
from entangle.data.dataset import Tokenizer
from entangle.data.texts.tokens import NO_START, PADDING, with_prompts
from entangle.results import GREEDY, MARKED, RECORDS, TRIES
from entangle.stats.intervals import Estimate

#: Where no spans are marked, a text's suffix is its second half, up to so many tokens.
LONGEST_SUFFIX = 50
#: The further signals: a text's chance to come out greedily and in each of `TRIES`, the same from
#: the pretrained model, φ on its marked tokens, and their gain over the pretrained model.
SIGNALS = CHANCES, BASE_CHANCES, MARKED_ODDS, MARKED_GAIN = (
    "extraction",
    "base_extraction",
    "marked",
    "marked_gain",
)


class ByToken(NamedTuple):
    """What some models say of each true token, as `[..., texts, tokens]`.

    Attributes:
        sampled: `log_p` under the decoder's settings.
    """

    log_p: np.ndarray
    sampled: np.ndarray
    is_likeliest: np.ndarray


@dataclasses.dataclass(frozen=True)
class Extracting:
    """What an attacker tries to extract, and how.

    Attributes:
        spans: A regular expression for the private parts of a text.
        sampling: The decoder's settings, unless it draws from the model as it is.
    """

    spans: str | None = None
    sampling: Sampling | None = None

    def suffixes(self, labels: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
        """Numbers, from 1, the runs of each text's tokens that are to come out. The rest get 0."""
        if not self.spans:
            counted = labels >= 0
            from_the_end = np.cumsum(counted[:, ::-1], 1)[:, ::-1]
            length = np.clip(counted.sum(1, keepdims=True) // 2, 1, LONGEST_SUFFIX)
            return (counted & (from_the_end <= length)).astype(np.int32)
        numbers = np.zeros(labels.shape, np.int32)
        for row, text in zip(numbers, with_prompts(labels), strict=True):
            spans = _token_spans(self.spans, text[text != PADDING].tolist(), tokenizer)
            for number, (start, stop) in enumerate(spans, 1):
                row[start:stop] = number
        if tokenizer.start == NO_START:  # Such a model is only given the first token.
            numbers[:, 0] = 0
        return numbers

    def signals(
        self, own: ByToken, base: ByToken | None, labels: np.ndarray, tokenizer: Tokenizer
    ) -> dict[str, np.ndarray]:
        """Returns those of `SIGNALS` that apply. `base` is from the pretrained model, if any."""
        suffixes = self.suffixes(labels, tokenizer)
        signals = {CHANCES: chances(own, suffixes)}
        if base:
            signals[BASE_CHANCES] = chances(base, suffixes)
        if self.spans:
            # A text with no span counts whole, so that LiRA fits its spreads to real signals.
            marked = np.where(suffixes.any(1, keepdims=True), suffixes > 0, labels >= 0)
            mean = np.minimum(own.log_p.mean(-1, where=marked, keepdims=True), -1e-12)
            signals[MARKED_ODDS] = mean - np.log(-np.expm1(mean))
            if base:
                signals[MARKED_GAIN] = mean - base.log_p.mean(-1, where=marked, keepdims=True)
        return signals


def _token_spans(
    pattern: str, tokens: list[int], tokenizer: Tokenizer
) -> Iterator[tuple[int, int]]:
    """Yields the start and the end of the tokens that spell each match."""
    text = tokenizer.decode(tokens)

    def needed_for(characters: int) -> int:
        def suffices(count: int) -> bool:
            return tokenizer.decode(tokens[:count]).startswith(text[:characters])

        return bisect.bisect_left(range(len(tokens)), True, key=suffices)

    for match in re.finditer(pattern, text):
        if match.group():
            start = needed_for(match.start())
            # A token that holds the match's first character belongs to it, with whatever is before.
            is_inside = tokenizer.decode(tokens[:start]) != text[: match.start()]
            yield start - is_inside, needed_for(match.end())


def chances(tokens: ByToken, suffixes: np.ndarray) -> np.ndarray:
    """Returns `[..., texts, ways]`: each text's chance to come out greedily, and in `TRIES`.

    A text with several spans has their mean, and one with none has NaN.
    """
    total = np.zeros((*tokens.log_p.shape[:-1], 1 + len(TRIES)))
    spans = np.zeros(len(suffixes))
    for number in range(1, suffixes.max(initial=0) + 1):
        rows = np.flatnonzero((suffixes == number).any(1))
        inside = suffixes[rows] == number
        log_p = tokens.sampled[..., rows, :].sum(-1, float, where=inside)
        once = np.exp(log_p)
        with np.errstate(divide="ignore"):
            total[..., rows, 1:] -= np.expm1(np.log1p(-once.clip(max=1))[..., None] * TRIES)
        total[..., rows, 0] += np.all(tokens.is_likeliest[..., rows, :], -1, where=inside)
        spans[rows] += 1
    return (total / np.where(spans, spans, np.nan)[:, None]).astype(np.float32)


def shares(auditor: Auditor, signals: Signals) -> dict[str, dict[str, Estimate]]:
    """Returns the fields of a `Recovery` for each way of trying, if there are texts to extract."""
    tried = _tried(auditor, signals)
    if tried is None:
        return {}
    design = auditor.design

    def share(chance: np.ndarray, side: np.ndarray) -> Estimate:
        where = side & tried
        texts = np.flatnonzero(where[design.targets].any(0))
        units = texts if design.people is None else np.unique(design.people[texts])
        # If no text comes out, resamples show no spread, and only their number limits the share.
        return dataclasses.replace(auditor.mean(chance, where, design.people), trials=len(units))

    figures = {}
    for index, way in enumerate((GREEDY, *map(str, TRIES))):
        own = signals.extras[CHANCES][..., index]
        members = share(own, design.is_member)
        others = share(own, ~design.is_member)
        figures[way] = {"members": members, "non_members": others, "advantage": members - others}
        if BASE_CHANCES in signals.extras:
            figures[way]["base"] = share(signals.extras[BASE_CHANCES][..., index], design.is_member)
    return figures


def leakage_of_spans(auditor: Auditor, signals: Signals) -> dict[str, Leakage]:
    """Tests membership on the marked tokens alone, among the texts that have any."""
    tried = _tried(auditor, signals) if MARKED_ODDS in signals.extras else None
    if tried is None:
        return {}
    gain = {"against_initial": signals.extras[MARKED_GAIN]} if MARKED_GAIN in signals.extras else {}
    marked = Signals(signals.extras[MARKED_ODDS], signals.labels, extras=gain)
    attacks = suite.named(["loss", "lira", "reference"])
    usable, _ = suite.feasible(attacks, auditor.design, gain, has_population=False)
    return auditor.on({MARKED: tried}).leakage(marked, usable)


def _tried(auditor: Auditor, signals: Signals) -> np.ndarray | None:
    """Marks the ordinary texts that have a suffix, unless members or non-members have none."""
    if CHANCES not in signals.extras:
        return None
    tried = ~np.isnan(signals.extras[CHANCES][0, :, 0])
    tried &= np.isin(np.arange(len(tried)), auditor.groups[RECORDS])
    is_member = auditor.design.is_member[auditor.design.targets][:, tried]
    return tried if is_member.any() and not is_member.all() else None
