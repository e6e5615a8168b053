"""Sorts the records for making one model: its members, known non-members, and a test set."""

import dataclasses
import functools
import numbers
import secrets
from collections.abc import Iterable
from typing import NamedTuple, cast

import numpy as np

from entangle.audit.splits import Splits, numbered, places_in, rows_of_each
from entangle.data.people import spelled_like
from entangle.engine.stages import Data
from entangle.errors import UsageError
from entangle.measure.one_model import AuditedRecords
from entangle.messages import Notice, note, warning
from entangle.plan import loading
from entangle.settings.config import Settings
from entangle.tasks import Task
from entangle.types import Source

DEFAULT_HELD_OUT = 0.1
#: Without members, this share of the records measures accuracy and the rest fine-tune.
TEST_WITHOUT_MEMBERS = 0.2
#: In a table, up to this share of records can equal others by chance, and change no figure much.
_CHANCE_TWINS = 0.02
#: The field of a notice that comes from reading records, and so can quote them.
SOURCE = "source"
_SHIPPING_STREAM = 5


class Roles(NamedTuple):
    """The records in their roles.

    Attributes:
        held_out: The indices of the data set's records that were held out, if any were.
    """

    members: AuditedRecords
    reference: AuditedRecords
    test: AuditedRecords
    held_out: list[int] | None = None

    @property
    def data(self) -> Data:
        """The same for training. With no members, the reference set stands in as the pool."""
        if not self.members.size:
            return Data(self.reference.examples, self.reference.examples, self.test.examples)
        people = self.members.people
        table = None if people is None else rows_of_each(numbered(people))
        sets = self.members.examples, self.reference.examples, self.test.examples
        return Data(*sets, people=table)


def with_members(
    settings: Settings,
    task: Task,
    held_out: Source | float | None,
    is_trained: bool,
    *,
    privately: bool = False,
) -> tuple[Roles, list[Notice]]:
    """`held_out` is further records, or a share of the task's.

    With `privately`, a share is drawn as `by_coin` does.
    """
    members = AuditedRecords.of(task, is_member=True)
    notices: list[Notice] = []
    rows = None
    if held_out is None:
        held_out = 0 if is_trained else DEFAULT_HELD_OUT
    if not isinstance(held_out, numbers.Real):
        further, notices = read_like(settings, cast(Source, held_out), task)
        others = AuditedRecords.of(further, is_member=False)
        notices += overlap(members, others)
    elif not 0 <= float(held_out) < 1 or (held_out and is_trained):
        raise UsageError(
            f"Cannot hold out {held_out} of the data. Give records that the model never trained "
            "on; a share below 1 serves only when there is no checkpoint yet."
        )
    else:
        draw = by_coin if privately else functools.partial(drawn, settings.seed)
        is_held_out = draw(members.size, members.people, float(held_out))
        others = members.held_out(is_held_out)
        members = members.take(~is_held_out)
        rows = np.flatnonzero(is_held_out).tolist() or None
    is_test = drawn(settings.seed, others.size, others.people, 0.5)
    return Roles(members, others.take(~is_test), others.take(is_test), rows), notices


def without_members(settings: Settings, task: Task) -> Roles:
    """The task's records are all non-members."""
    others = AuditedRecords.of(task, is_member=False)
    is_test = drawn(settings.seed, others.size, others.people, TEST_WITHOUT_MEMBERS)
    return Roles(others.take(np.arange(0)), others.take(~is_test), others.take(is_test))


def read_like(settings: Settings, given: Source, like: Task) -> tuple[Task, list[Notice]]:
    """Reads further records, with their inputs and targets as in another task."""
    task = loading.load_task(settings, given, like.encoder)
    inputs = task.dataset.inputs, like.dataset.inputs
    further, own = (f"{array.dtype}{list(array.shape[1:])}" for array in inputs)
    if further != own:
        raise UsageError(
            f"The held-out records are {further}, and the training records {own}. "
            "Prepare both in the same way."
        )
    if task.dataset.people is not None and like.dataset.people is not None:
        people = spelled_like(task.dataset.people, like.dataset.people)
        task.dataset = dataclasses.replace(task.dataset, people=people)
    task, notices = task.in_terms_of(like.answers)
    if like.dataset.layout:  # Such as the categories that the model has never seen.
        notices += said_of(loading.name_of(settings, given), task.dataset.notices)
    return task, notices


def said_of(source: str, notices: Iterable[Notice]) -> list[Notice]:
    """Marks notices as being about the records in a source, so that no folder publishes them."""
    return [
        dataclasses.replace(
            notice, text=f"In {source}: {notice.text}", fields=notice.fields | {SOURCE: source}
        )
        for notice in notices
    ]


def overlap(members: AuditedRecords, others: AuditedRecords) -> list[Notice]:
    """Warns of held-out records and people that the model trained on too. Raises if most are."""
    count = int((places_in(members.examples, others.examples) >= 0).sum())
    shared = f"{count:,} of the {others.size:,} held-out records are in the training data"
    if 2 * count > others.size:
        raise UsageError(
            f"{shared}. All of data.source counts as members, with its splits joined. Give it "
            "only the training set, and hold out other records."
        )
    notices = []
    if count:
        text = f"{shared} too, which flatters the test figures."
        notice = warning if count > _CHANCE_TWINS * others.size else note
        notices.append(notice("shared_records", text, count=count))
    if members.people is None or others.people is None:
        return notices
    count = len({*members.people} & {*others.people})
    if count:
        text = (
            f"The training data and the held-out records share {count:,} of their people, which "
            "flatters the test figures."
        )
        notices.append(warning("shared_people", text, count=count))
    return notices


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
        in_pool = units[splits.pool]
        with_canary = in_pool[splits.is_canary]
        ordinary = np.setdiff1d(in_pool, with_canary)
        order = np.random.RandomState([seed, _SHIPPING_STREAM]).permutation(ordinary)
        held_out = np.isin(units, order[: round(share * len(order))])
        # By person, since a study leaves out a few rows of some people to even out its models.
        reference = np.isin(units, units[splits.reference]) & keeps_reference
        return cls(*map(np.flatnonzero, (~held_out & ~reference, reference, held_out)))

    @classmethod
    def all_but(cls, is_held_out: np.ndarray) -> "ShippingRows":
        """Makes members of all records that are not held out."""
        return cls(np.flatnonzero(~is_held_out), np.empty(0, int), np.flatnonzero(is_held_out))

    def roles(self, task: Task) -> Roles:
        """Returns the records themselves."""
        records = AuditedRecords.of(task, is_member=True)
        reference, test = map(records.held_out, (self.reference, self.held_out))
        return Roles(records.take(self.members), reference, test, self.held_out.tolist())
