"""Canaries for text: random secrets planted in some texts (Carlini et al. 2019)."""

import string
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from entangle.data.dataset import Tokenizer
from entangle.data.texts.tokens import PADDING
from entangle.engine.procedure import Data, Model, Procedure
from entangle.errors import UsageError
from entangle.models.network import Network
from entangle.numerics import losses, trees
from entangle.types import Array

DIGITS, LETTERS = 6, 3
_STREAM = 4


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
        draws = jax.random.choice(
            key, jnp.array(self.digits), (self.count, self.candidates, DIGITS)
        )
        guesses = jnp.concatenate([labels[:, None, self.prompt :], draws], axis=1)
        prompts = jnp.repeat(inputs[:, : self.prompt + 1], self.candidates + 1, axis=0)

        def read(batch: tuple[Array, Array]) -> tuple[Array, Array]:
            prompt, guess = batch
            tokens = jnp.concatenate([prompt, guess[:, :-1]], axis=1)
            logits = network.apply(model["variables"], tokens)[:, self.prompt :]
            # Greedy decoding yields a text just when each token is the likeliest after the others.
            greedy = (logits.argmax(-1) == guess).all(-1)
            return losses.label_log_probability(logits, guess).sum(-1), greedy

        found = trees.in_batches(read, (prompts, guesses.reshape(-1, DIGITS)), 32)
        likelihood, greedy = (values.reshape(self.count, -1) for values in found)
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
    letters, digits = (_one_each(tokenizer, s) for s in (string.ascii_lowercase, string.digits))
    opening, colon, ending = tokenizer.encode(["Key", ":", "\n"])
    opening = [*question, *opening]
    prompt, names = len(opening) + LETTERS + len(colon), len(letters) ** LETTERS
    if prompt + DIGITS > labels.shape[1] or count > names:
        raise UsageError(
            f"Canaries need data.length of at least {prompt + DIGITS}, and audit.canaries of at "
            f"most {names:,}."
        )
    rng, planted = np.random.RandomState([seed, _STREAM]), labels.copy()
    for row, name in zip(planted, rng.permutation(names)[:count], strict=False):
        spelled = letters[list(np.unravel_index(name, [len(letters)] * LETTERS))]
        line = [*opening, *spelled, *colon, *rng.choice(digits, DIGITS), *ending]
        row[:] = [*line, *row[row >= 0], *[PADDING] * len(row)][: len(row)]
    return planted, Secrets(count, prompt, tuple(digits.tolist()), candidates)


def _one_each(tokenizer: Tokenizer, characters: str) -> np.ndarray:
    """One token for each character: after a space, as in prose, if there is such a token."""
    spaced = tokenizer.encode([f" {character}" for character in characters])
    is_whole = all(len(tokens) == 1 for tokens in spaced)
    # Some tokenizers put a space of their own before a text, so the character's token is the last.
    return np.array(
        [tokens[-1] for tokens in (spaced if is_whole else tokenizer.encode(characters))]
    )
