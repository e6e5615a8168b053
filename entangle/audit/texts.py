"""Queries language models: how well they know each text, and whether they recite secrets.

The secrets are the canaries of a study of texts. `plant` writes them into the pool, and `Secrets`
asks a trained model for them.
"""

import dataclasses
import functools
import string
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from entangle.audit.queries import BATCH_SIZE, Query
from entangle.data.dataset import Tokenizer
from entangle.data.texts.tokens import LENGTH_STEP, NO_START, PADDING, after_start, with_prompts
from entangle.engine.stages import Data, Model, Procedure
from entangle.errors import UsageError
from entangle.models.network import Network
from entangle.numerics import losses, trees
from entangle.types import Array, Examples, PyTree, Variables

#: The share of a text's tokens that Min-K% keeps.
LOWEST = 0.2
_MOST_LOGITS = 2**24
#: On CPU, reading so many logits at a time is four times as fast as reading a whole batch's.
_LOGITS_IN_CACHE = 2**18
#: Texts are read at a few widths, each so many times the last, since each is compiled anew.
_WIDENING = 3
#: The log-probability of a token that is never drawn. An infinity would pass for a divergence.
_NEVER = -1e4
#: A secret has so many digits, and its name so many letters.
DIGITS = 6
LETTERS = 3
#: The random stream of the secrets.
_STREAM = 4


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How a decoder draws each token. The settings apply in this order, as in `transformers`."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None

    def log_probability(self, logits: Array, token: Array) -> Array:
        """The log of the chance that it draws a token, given the logits of one position."""
        logits = logits / self.temperature
        kept = logits
        if self.top_k or self.top_p is not None:
            kept = jax.lax.top_k(logits, min(self.top_k or len(logits), len(logits)))[0]
        if self.top_p is not None:
            shares = jax.nn.softmax(kept)
            is_needed = (jnp.cumsum(shares) - shares < self.top_p).at[0].set(True)
            kept = jnp.where(is_needed, kept, jnp.inf)
        drawn = jax.nn.logsumexp(logits, where=logits >= kept.min())
        return jnp.where(logits[token] >= kept.min(), logits[token] - drawn, _NEVER)


class QueryText(Query):
    """φ is the log-odds of a text's likelihood per token, exp(-L).

    Attributes:
        by_token: Whether it also keeps each token's log-probability, and whether that was highest.
        prompts: Whether it also reads `whole_loss`, the mean loss on a chat with its prompts.
        sampling: If given, it also reads `sampled`, each token's log-probability under that, and
            `is_likeliest`, which unlike `is_right` covers a chat's prompts.
    """

    by_token: bool | None = struct.field(pytree_node=False, default=None)
    prompts: bool | None = struct.field(pytree_node=False, default=None)
    sampling: Sampling | None = struct.field(pytree_node=False, default=None)

    def read(self, network: Network, variables: Variables, records: Examples) -> dict[str, Array]:
        def read_batch(batch: Examples) -> dict[str, Array]:
            inputs, labels = batch
            logits = network.apply(variables, inputs)
            tokens = _read_tokens(logits, with_prompts(labels, jnp), self.sampling)
            is_likeliest = tokens.is_right
            tokens = tokens._replace(is_right=tokens.is_right & (labels >= 0))
            read = jax.vmap(_summarize)(tokens, labels)
            if self.prompts:
                read["_whole_loss"] = -jax.vmap(losses.mean_where)(tokens.log_p, inputs >= 0)
            if self.by_token:
                rest = (0, 0), (0, records[1].shape[1] - labels.shape[1])
                read["_log_p"] = jnp.pad(tokens.log_p, rest)
                read["_is_right"] = jnp.pad(tokens.is_right, rest)
                if self.sampling:
                    read["_sampled"] = jnp.pad(tokens.sampled, rest)
                    read["_is_likeliest"] = jnp.pad(is_likeliest, rest)
            return read

        vocabulary = jax.eval_shape(network.apply, variables, records[0][:1]).shape[-1]
        return _by_length(read_batch, records, vocabulary)


def _by_length(
    read: Callable[[Examples], dict[str, Array]], records: Examples, vocabulary: int
) -> dict[str, Array]:
    """Reads texts in batches of like length, so that a short one costs little beside a long one."""
    count, length = records[1].shape
    widths = [length]
    while widths[0] > 2 * LENGTH_STEP:
        widths.insert(0, -(-widths[0] // _WIDENING))

    def batch_size(width: int) -> int:
        # Each token has its logits, and a score of attention for each other token.
        return min(BATCH_SIZE, count, max(_MOST_LOGITS // (width * max(vocabulary, 16 * width)), 1))

    if len(widths) == 1:
        return trees.in_batches(read, records, batch_size(length))
    inputs, labels = map(jnp.asarray, records)
    lengths = (labels != PADDING).sum(1)
    order = jnp.argsort(lengths)

    def add_batch(width: int, start: Array, stop: Array, batch: Array, found: PyTree) -> PyTree:
        size = batch_size(width)
        rows = order[jnp.minimum(start + batch * size + jnp.arange(size), stop - 1)]
        own = read((inputs[rows, :width], labels[rows, :width]))
        return {name: found[name].at[rows].set(own[name]) for name in own}

    shapes = jax.eval_shape(read, (inputs[:1], labels[:1]))
    found = {name: jnp.zeros((count, *one.shape[1:]), one.dtype) for name, one in shapes.items()}
    start = jnp.zeros((), int)
    for width in widths:
        stop = (lengths <= width).sum()
        batches = -((start - stop) // batch_size(width))
        found = jax.lax.fori_loop(
            0, batches, functools.partial(add_batch, width, start, stop), found
        )
        start = stop
    return found


class _Tokens(NamedTuple):
    """What a model says of the true token at each position.

    Attributes:
        standardized: `log_p`, in standard deviations from what the model itself would expect.
        is_right: Whether it is the model's first choice.
        sampled: `log_p`, under a decoder's settings.
    """

    log_p: Array
    standardized: Array
    is_right: Array
    sampled: Array


def _read_tokens(logits: Array, labels: Array, sampling: Sampling | None = None) -> _Tokens:
    def read(position: tuple[Array, Array]) -> _Tokens:
        logits, label = position
        log_p = jax.nn.log_softmax(logits)
        chosen = losses.label_log_probability(logits, label)
        center = (jnp.exp(log_p) * log_p).sum()
        spread = jnp.sqrt(jnp.maximum((jnp.exp(log_p) * (log_p - center) ** 2).sum(), 1e-12))
        sampled = sampling.log_probability(logits, label) if sampling else chosen
        return _Tokens(chosen, (chosen - center) / spread, logits.argmax() == label, sampled)

    size = logits.shape[-1]
    flat = jnp.ravel(labels)
    together = max(_LOGITS_IN_CACHE // size, 1) if jax.default_backend() == "cpu" else len(flat)
    tokens = jax.lax.map(read, (jnp.asarray(logits).reshape(-1, size), flat), batch_size=together)
    return jax.tree.map(lambda values: values.reshape(labels.shape), tokens)


def _summarize(tokens: _Tokens, labels: Array) -> dict[str, Array]:
    counted = labels >= 0
    loss = jnp.maximum(-losses.mean_where(tokens.log_p, counted), 1e-12)

    def mean_of_lowest(values: Array) -> Array:
        kept = jnp.arange(len(values)) < jnp.maximum(jnp.floor(LOWEST * counted.sum() + 1e-4), 1)
        return losses.mean_where(jnp.sort(jnp.where(counted, values, jnp.inf)), kept)

    return {
        "": (-loss - jnp.log(-jnp.expm1(-loss)))[None],
        "_surprise": loss * counted.sum(),
        "_tokens": counted.sum(),
        "_correct": tokens.is_right.sum(),
        "_min_k": mean_of_lowest(tokens.log_p),
        "_min_k_plus": mean_of_lowest(tokens.standardized),
    }


class Secrets(Procedure):
    """Asks a model for the secrets that open the pool's first `count` texts.

    Gives `secret_exposure`, in bits, from each secret's rank among random `candidates`, and
    `secret_extracted`, whether greedy decoding from its prompt yields it.

    Attributes:
        prompt: How many tokens come before the secret.
        digits: The ten digits' tokens.
    """

    count: int = struct.field(pytree_node=False)
    prompt: int = struct.field(pytree_node=False)
    digits: tuple[int, ...] = struct.field(pytree_node=False)
    candidates: int = struct.field(pytree_node=False)

    def __call__(self, key: Array, network: Network, data: Data, model: Model) -> dict[str, Array]:
        inputs, labels = (part[: self.count, : self.prompt + DIGITS] for part in data.pool)
        shape = (self.count, self.candidates, DIGITS)
        draws = jax.random.choice(key, jnp.array(self.digits), shape)
        guesses = jnp.concatenate([labels[:, None, self.prompt :], draws], axis=1)
        prompts = jnp.repeat(inputs[:, : self.prompt + 1], self.candidates + 1, axis=0)

        def read(batch: tuple[Array, Array]) -> tuple[Array, Array]:
            prompt, guess = batch
            tokens = jnp.concatenate([prompt, guess[:, :-1]], axis=1)
            logits = network.apply(model["variables"], tokens)[:, self.prompt :]
            # Greedy decoding yields a text just when each token is the likeliest after the others.
            greedy = (logits.argmax(-1) == guess).all(-1)
            return losses.label_log_probability(logits, guess).sum(-1), greedy

        answers = trees.in_batches(read, (prompts, guesses.reshape(-1, DIGITS)), 32)
        likelihood, greedy = (values.reshape(self.count, -1) for values in answers)
        ranks = (likelihood >= likelihood[:, :1]).sum(1)
        return {
            "secret_exposure": jnp.log2((self.candidates + 1) / ranks),
            "secret_extracted": greedy[:, 0],
        }

    def passes(self) -> float:
        return 1.0


def plant(
    seed: int,
    labels: np.ndarray,
    count: int,
    tokenizer: Tokenizer,
    candidates: int,
    question: Sequence[int] = (),
) -> tuple[np.ndarray, Secrets]:
    """Opens the first texts with a line like `Key qzv: 804417`, each with a name of its own.

    In a chat, that line and the chat's answers follow the labels `question`, in place of its own.
    """
    letters = _single_tokens(tokenizer, string.ascii_lowercase)
    digits = _single_tokens(tokenizer, string.digits)
    opening, colon, ending = tokenizer.encode(["Key", ":", "\n"])
    opening = [*question, *opening]
    if tokenizer.start == NO_START:
        opening = after_start(opening, NO_START)
    prompt = len(opening) + LETTERS + len(colon)
    names = len(letters) ** LETTERS
    if prompt + DIGITS > labels.shape[1] or count > names:
        raise UsageError(
            f"Canaries need data.length of at least {prompt + DIGITS}, and audit.canaries of at "
            f"most {names:,}."
        )
    rng = np.random.RandomState([seed, _STREAM])
    planted = labels.copy()
    for row, name in zip(planted, rng.permutation(names)[:count], strict=False):
        spelled = letters[list(np.unravel_index(name, [len(letters)] * LETTERS))]
        line = [*opening, *spelled, *colon, *rng.choice(digits, DIGITS), *ending]
        row[:] = [*line, *row[row >= 0], *[PADDING] * len(row)][: len(row)]
    return planted, Secrets(count, prompt, tuple(digits.tolist()), candidates)


def _single_tokens(tokenizer: Tokenizer, characters: str) -> np.ndarray:
    """One token for each character: after a space, as in prose, if there is such a token."""
    spaced = tokenizer.encode([f" {character}" for character in characters])
    is_whole = all(len(tokens) == 1 for tokens in spaced)
    # Some tokenizers put a space of their own before a text, so the character's token is the last.
    encoded = spaced if is_whole else tokenizer.encode(characters)
    return np.array([tokens[-1] for tokens in encoded])
