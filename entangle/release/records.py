"""Sorts the records for making one model: its members, known non-members, and a test set."""

import functools
import numbers
import secrets
from typing import Any, NamedTuple

import numpy as np

from entangle.audit.splits import Splits, numbered, rows_of_each
from entangle.data.dataset import Dataset
from entangle.engine.stages import Data
from entangle.errors import UsageError
from entangle.numerics import trees
from entangle.plan import loading
from entangle.settings.config import Settings
from entangle.tasks import Task

DEFAULT_HELD_OUT = 0.1
#: Without members, this share of the records measures accuracy and the rest fine-tune.
TEST_WITHOUT_MEMBERS = 0.2
_SHIPPING_STREAM = 5
#: Inputs, labels, and people if they are known.
_Records = tuple[np.ndarray, np.ndarray, np.ndarray | None]


class Roles(NamedTuple):
    """The records in their roles.

    Attributes:
        people: For the sets `train` and `test`, whose record each is, where that is known.
        held_out: The indices of the data set's records that were held out, if any were.
    """

    data: Data
    people: dict[str, np.ndarray]
    notes: list[str]
    held_out: list[int] | None = None


def with_members(
    settings: Settings, task: Task, held_out: Any, is_trained: bool, *, privately: bool = False
) -> Roles:
    """`held_out` is a source, `(inputs, labels)`, a share of the data set, or None.

    With `privately`, a share is drawn as `by_coin` does.
    """
    records: _Records = task.dataset.inputs, task.dataset.labels, task.dataset.people
    notes: list[str] = []
    rows = None
    if held_out is None:
        held_out = 0 if is_trained else DEFAULT_HELD_OUT
    if not isinstance(held_out, numbers.Real):
        theirs, notes = read_like(settings, held_out, task)
        others: _Records = theirs.dataset.inputs, theirs.dataset.labels, theirs.dataset.people
        notes += doubts(records[0], others[0])
        if (
            records[2] is not None
            and others[2] is not None
            and (both := {*records[2]} & {*others[2]})
        ):
            notes.append(
                f"The training data and the held-out records share {len(both):,} of their "
                "people, which flatters the test figures."
            )
    elif not 0 <= float(held_out) < 1 or (held_out and is_trained):
        raise UsageError(
            f"Cannot hold out {held_out} of the data. Give records that the model never trained "
            "on; a share below 1 serves only when there is no checkpoint yet."
        )
    else:
        draw = by_coin if privately else functools.partial(drawn, settings.seed)
        is_held_out = draw(len(records[1]), records[2], float(held_out))
        others, records = _parted(records, is_held_out)
        rows = np.flatnonzero(is_held_out).tolist() or None
    test, reference = _cut(settings.seed, others, 0.5)
    table = None if records[2] is None else rows_of_each(numbered(records[2]))
    data = Data(records[:2], reference[:2], test[:2], people=table)
    return Roles(data, _people(train=records, test=test), notes, rows)


def read_like(settings: Settings, given: Any, ours: Task) -> tuple[Task, list[str]]:
    """Reads further records, with their inputs and targets as in `ours`, and any notes on that."""
    theirs = loading.load_task(settings, given, ours.dataset.encoding)
    _require_same_form(ours.dataset, theirs.dataset)
    return theirs.in_terms_of(ours.answers)


def without_members(settings: Settings, dataset: Dataset) -> Roles:
    """The data set holds only non-members. They stand in as the pool, which nothing trains on."""
    records = dataset.inputs, dataset.labels, dataset.people
    test, reference = _cut(settings.seed, records, TEST_WITHOUT_MEMBERS)
    return Roles(Data(reference[:2], reference[:2], test[:2]), _people(test=test), [])


def doubts(trained_on: np.ndarray, others: np.ndarray) -> list[str]:
    """Counts the held-out inputs that the model trained on too. Raises if most are."""
    members = {hash(record.tobytes()) for record in trained_on}
    held_out = [hash(record.tobytes()) in members for record in others]
    overlap = (
        f"{sum(held_out):,} of the {len(held_out):,} held-out records are in the training data"
    )
    if 2 * sum(held_out) > len(held_out):
        raise UsageError(
            f"{overlap}. All of data.source counts as members, with its splits joined. Give it "
            "only the training set, and hold out other records."
        )
    return [f"{overlap} too, which flatters the test figures."] * any(held_out)


def _people(**sets: _Records) -> dict[str, np.ndarray]:
    return {name: people for name, (*_, people) in sets.items() if people is not None}


def drawn(seed: int, records: int, people: np.ndarray | None, share: float) -> np.ndarray:
    """Marks a share of some records, or of their people."""
    units = np.arange(records) if people is None else numbered(people)
    order = np.random.RandomState(seed).permutation(len(set(units.tolist())))
    return np.isin(units, order[: round(share * len(order))])


def by_coin(records: int, people: np.ndarray | None, share: float) -> np.ndarray:
    """Marks each record, or each person, by a secret toss of its own.

    In any other draw, adding one person would change who else is marked, which no ε allows for.
    """
    units = np.arange(records) if people is None else numbered(people)
    return np.random.default_rng(secrets.randbits(128)).random(records)[units] < share


def _cut(seed: int, records: _Records, share: float) -> tuple[_Records, _Records]:
    return _parted(records, drawn(seed, len(records[1]), records[2], share))


def _parted(records: _Records, is_first: np.ndarray) -> tuple[_Records, _Records]:
    first, rest = (trees.take(records, np.flatnonzero(side)) for side in (is_first, ~is_first))
    return first, rest


def _require_same_form(ours: Dataset, theirs: Dataset) -> None:
    forms = [f"{d.inputs.dtype}{list(d.inputs.shape[1:])}" for d in (theirs, ours)]
    if forms[0] != forms[1]:
        raise UsageError(
            f"The held-out records are {forms[0]}, and the training records {forms[1]}. "
            "Prepare both in the same way."
        )


class ShippingRows(NamedTuple):
    """Indices into a study's data set, by their role for the model that ships.

    Attributes:
        reference: The study's reference set, if the recipe needs it. Otherwise those are members.
        held_out: Those that are in the study's pool let its shadow models audit the model.
    """

    members: np.ndarray
    reference: np.ndarray
    held_out: np.ndarray

    @classmethod
    def of(
        cls, seed: int, records: int, splits: Splits, share: float, keeps_reference: bool
    ) -> "ShippingRows":
        """Holds out a share of the pool's records, or of its people, but none with a canary."""
        units = np.arange(records) if splits.people is None else numbered(splits.people)
        ordinary = np.setdiff1d(units[splits.pool], units[splits.pool[splits.is_canary]])
        drawn = np.random.RandomState([seed, _SHIPPING_STREAM]).permutation(ordinary)
        held_out = np.isin(units, drawn[: round(share * len(drawn))])
        # By person, since a study leaves out a few rows of some people to even out its models.
        reference = np.isin(units, units[splits.reference]) & keeps_reference
        return cls(*map(np.flatnonzero, (~held_out & ~reference, reference, held_out)))

    @classmethod
    def all_but(cls, is_held_out: np.ndarray) -> "ShippingRows":
        """Makes members of all records that are not held out."""
        return cls(np.flatnonzero(~is_held_out), np.empty(0, int), np.flatnonzero(is_held_out))
