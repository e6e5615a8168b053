"""Training curves: how a model fares on a few members and test records after each epoch.

They are read beside a loop, and never enter its state or its result, so they change no weight.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from entangle.engine.stages import Data, Epochs
from entangle.models.network import Network
from entangle.numerics import losses, trees
from entangle.types import Array, Examples, Variables

#: The sets that are read, by their names in the results.
SETS = ("train", "test")
#: What is summed over each set's sample. A text has a prediction for each of its tokens.
SUMS = ("loss", "correct", "predictions", "records")
#: The shape of one epoch's reading. It is all zero for an epoch that was not read.
READING = len(SUMS), len(SETS)
#: Each set's sample has one record for so many that an epoch trains on. Reading a record takes
#: less than half as long as training on it, so both together take about 3% of an epoch.
TRAINED_FOR_EACH_READ = 32
MOST_RECORDS = 1024
_PREDICTIONS_AT_ONCE = 256


def sample_rows(
    models: np.ndarray, member_rows: np.ndarray, is_canary: np.ndarray, tests: int
) -> np.ndarray:
    """Returns `[models, sets, rows]`: rows of the pool and of the test set, in the order of use.

    A model's are the same in every epoch and arm. Other models have others, so that the mean of
    their curves rests on many records. Canaries come last.
    """
    size = min(MOST_RECORDS, member_rows.shape[1], tests)

    def rows_of(model: int, members: np.ndarray) -> np.ndarray:
        rng = np.random.RandomState(model)
        members = rng.permutation(members)
        members = members[np.argsort(is_canary[members], kind="stable")]
        return np.stack([members[:size], rng.permutation(tests)[:size]])

    return np.array(list(map(rows_of, models, member_rows)), np.int32)


def sample(data: Data, rows: Array, epochs: Epochs) -> Examples:
    """Returns as many of one model's `sample_rows` as its epochs can afford, members first."""
    size = max(epochs.records // TRAINED_FOR_EACH_READ, 1)
    members = trees.take(data.pool, rows[0, :size])
    return trees.concatenate(members, trees.take(data.test, rows[1, :size]))


def read(network: Network, variables: Variables, records: Examples, batch_size: int) -> Array:
    """Returns a `READING` of a `sample`, with the ordinary loss whatever the defense's is."""

    def read_batch(batch: Examples) -> Array:
        inputs, targets = batch
        return jax.vmap(_sums)(network.apply(variables, inputs), targets)

    positions = math.prod(records[1].shape[1:])
    at_once = max(min(batch_size, _PREDICTIONS_AT_ONCE // positions), 1)
    if trees.length(records) <= at_once:  # A loop takes time to compile.
        sums = read_batch(records)
    else:
        sums = trees.in_batches(read_batch, records, at_once)
    return sums.reshape(len(SETS), -1, len(SUMS)).sum(1).T


def _sums(logits: Array, target: Array) -> Array:
    predictions = (target >= 0).sum() if target.ndim else 1  # A negative token does not count.
    correct = (logits.argmax(-1) == target).sum()
    loss = predictions * losses.ordinary(logits, target)
    return jnp.array([loss, correct, predictions, 1], jnp.float32)
