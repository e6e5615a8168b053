"""Chooses the records that `audit.forget` asks for, and moves them to the end of the pool."""

from pathlib import Path

import numpy as np

from entangle.audit.splits import (
    MIN_HELD_OUT,
    MIN_POOL,
    Splits,
    count_of,
    in_matched_twos,
    numbered,
    rows_of_each,
)
from entangle.components import SIZE
from entangle.data import ids
from entangle.errors import UsageError
from entangle.messages import counted, note
from entangle.settings.config import Settings
from entangle.settings.fields import AuditFields, DataFields, FrontierFields
from entangle.tasks import Task

_STREAM = 9


def marked(settings: Settings, task: Task, splits: Splits) -> Splits:
    """Returns the splits with the records to forget, if the config asks for any."""
    asked = _asked(settings.audit.forget)
    if not asked:
        return splits
    if settings.values[FrontierFields.budget.path] is not None:
        raise UsageError(
            "A search picks an arm by the retained records, and not by what it forgets. Remove "
            "frontier.budget or audit.forget."
        )
    # Where records belong to nobody, each is a person of its own.
    people = np.arange(len(task.dataset.labels)) if splits.people is None else splits.people
    people = numbered(people)
    if isinstance(asked, Path):
        is_named = ids.named_in(asked, task.dataset, [settings.values[DataFields.group.path]])
        rows = _with_partners(np.flatnonzero(is_named), splits.pool, people)
        how = f"The file names {counted(int(is_named.sum()), 'record')}"
    else:
        count = max(count_of(asked, len(splits.pool)), 1)
        rows = _drawn(settings.seed, count, splits.pool, people)
        how = f"audit.forget asks for {counted(count, 'record')}"
    return _moved_to_the_end(splits, rows, people, how)


def require_none(settings: Settings) -> None:
    """Refuses `audit.forget` outside its study, where no model would forget those records."""
    if _asked(settings.values[AuditFields.forget.path]):
        raise UsageError(
            "audit.forget only compares ways to forget, within a study. This command would treat "
            "those records as ordinary training data. Delete them from the data, and use a study "
            "or a config without audit.forget."
        )


def _asked(given: str | float) -> float | Path:
    """A flag gives a number as text."""
    try:
        size = float(given or 0)
    except ValueError:
        return Path(str(given)).expanduser()
    return SIZE.check(AuditFields.forget.path, size)


def _drawn(seed: int, count: int, pool: np.ndarray, people: np.ndarray) -> np.ndarray:
    """Draws matched twos of people from the pool, until they have at least so many rows."""
    twos = numbered(people[pool]) // 2
    order = np.random.RandomState([seed, _STREAM]).permutation(twos.max() + 1)
    enough = np.searchsorted(np.cumsum(np.bincount(twos)[order]), count) + 1
    return pool[np.isin(twos, order[:enough])]


def _with_partners(named: np.ndarray, pool: np.ndarray, people: np.ndarray) -> np.ndarray:
    """Adds, for each named person who has no equal, the pool's person who is nearest in size."""
    sizes = np.bincount(people)
    unnamed = pool[~np.isin(pool, named)]
    spare = np.unique(people[unnamed])
    chosen = np.unique(people[named])
    for size in np.flatnonzero(np.bincount(sizes[chosen]) % 2)[: len(spare)]:
        nearest = abs(sizes[spare] - size).argmin()
        chosen = np.append(chosen, spare[nearest])
        spare = np.delete(spare, nearest)
    return np.flatnonzero(np.isin(people, chosen))


def _moved_to_the_end(splits: Splits, rows: np.ndarray, people: np.ndarray, how: str) -> Splits:
    """Takes some rows out of whichever sets have them, and keeps each set in matched twos."""

    def matched(own: np.ndarray) -> np.ndarray:
        return own[in_matched_twos(rows_of_each(numbered(people[own])))]

    sets = splits.pool, splits.reference, splits.test
    retained, reference, test = (own[~np.isin(own, rows)] for own in sets)
    canaries = int(splits.is_canary.sum())
    if len(retained) < max(len(rows), MIN_POOL, 2 * canaries):
        raise UsageError(
            f"{how}, which leaves {len(retained):,} in the pool. At least as many must stay, and "
            f"{MIN_POOL}, and twice the canaries. Lower audit.forget, or raise data.pool."
        )
    if min(len(set(people[reference])), len(set(people[test]))) < MIN_HELD_OUT:
        raise UsageError(
            f"{how}, which leaves too few for reference or for testing. Lower audit.forget, or "
            "raise data.reference and data.test."
        )
    forgotten = matched(rows)
    pool = np.concatenate([matched(retained), forgotten])
    if splits.people is not None:
        reference = matched(reference)
    whose = "" if splits.people is None else f" of {len(set(people[forgotten])):,} people"
    text = (
        f"{how}. The audit has {len(forgotten):,}{whose} to forget, of which each model trained "
        "on half."
    )
    notices = (note("forgotten_records", text, records=len(forgotten)),)
    is_canary = np.arange(len(pool)) < canaries
    return Splits(pool, reference, test, is_canary, splits.people, len(forgotten), notices)
