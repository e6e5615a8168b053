"""The goldfish loss."""

from typing import Annotated, Any

import jax.numpy as jnp

from entangle.components.base import Trait
from entangle.components.rules import Rule
from entangle.defenses.base import Defense
from entangle.types import Array, Examples

#: An odd number whose bits look random.
_MULTIPLIER = 0x9E3779B1


class Goldfish(Defense):
    """Leaves some tokens out of the loss, which makes a text harder for the model to recite.

    A hash of the tokens before decides which, so a passage loses the same tokens wherever it
    occurs (Hans et al. 2024, arXiv 2406.10209). Near a text's start, it hashes those there are.

    Attributes:
        drop_one_in: One token in so many is left out.
        context: How many tokens are hashed.
    """

    requires = (Trait.NEXT_TOKENS,)

    drop_one_in: Annotated[int, Rule(int, "from 2 to 65,536", lambda n: 2 <= n <= 2**16)] = 4
    context: Annotated[int, Rule(int, "from 1 to 256", lambda n: 1 <= n <= 256)] = 13

    def training_set(self, members: Examples, reference: Examples, taught: Any) -> Examples:
        inputs, targets = members
        return inputs, jnp.where(self.dropped(inputs), -1, targets)

    def dropped(self, inputs: Array) -> Array:
        """Marks the `[texts, positions]` whose next token is left out."""
        padded = jnp.pad(inputs + 1, ((0, 0), (self.context - 1, 0))).astype(jnp.uint32)
        hashed = jnp.zeros(inputs.shape, jnp.uint32)
        for offset in range(self.context):
            hashed = (hashed + padded[:, offset : offset + inputs.shape[1]]) * jnp.uint32(
                _MULTIPLIER
            )
            hashed ^= hashed >> 16  # A product's low bits depend only on its factors' low bits.
        return hashed % self.drop_one_in == 0
