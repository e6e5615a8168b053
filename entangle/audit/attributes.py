"""Attribute inference: guessing a record's value in a sensitive column from the rest of it.

The attacker knows a record's other values and its label, and asks the model about that record with
each possible value in turn. An *imputer*, which never sees the model, tells what anyone could guess
(Jayaraman and Evans 2022, arXiv 2209.01292).
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import threadpoolctl
from flax import struct
from scipy import special

from entangle.attacks.design import OUT, Membership
from entangle.audit import shadowless
from entangle.audit.leakage import SMALLEST_SUBGROUP, Auditor
from entangle.audit.queries import Query
from entangle.audit.splits import mean_by_person, numbered
from entangle.data.dataset import Dataset, subgroup_names
from entangle.data.statistics import holders
from entangle.engine.stages import Data, Model, Procedure
from entangle.errors import UsageError
from entangle.models.network import Network
from entangle.numerics import trees
from entangle.results import RECORDS, Guessing
from entangle.stats.intervals import Estimate
from entangle.types import Array, Examples, Variables

#: A value is guessed only if so many of the audited people hold it, and it is among so many of the
#: most common ones.
FEWEST_HOLDERS = 10
MOST_VALUES = 20
#: So many numbers from across a quartile stand for it.
_PER_QUARTILE = 3
#: The imputers see wider records along so many principal components.
_WIDEST = 256
#: The attacker's few weights gain nothing from more guesses than the first number, as long as those
#: are on as many records as the second.
_MOST_FITTED = 12_000
_FEWEST_FITTED = 500
#: Keeps the weights near zero where a few people are all that they rest on.
_RIDGE = 4.0


class TooRareError(UsageError):
    """A sensitive column has no two values that are common enough to be guessed."""

    def __init__(self, column: str, whom: str):
        super().__init__(
            f"audit.sensitive names {column!r}, which needs two values that {FEWEST_HOLDERS} of "
            f"the audited {whom} hold. Merge some of its values, or leave it out."
        )
        self.column = column


@dataclasses.dataclass(frozen=True, eq=False)
class Sensitive:
    """One sensitive column of some records.

    Attributes:
        place: Its index among the columns of the source.
        inputs: The start and the end of its part of a record's inputs. A dropped column has none.
        donors: `[values, draws]`, the records whose cells stand for each value in a query.
        values: Each record's own value, or -1 if that is too rare to guess.
        people: Each record's person, numbered. Without `data.group`, each has its own.
    """

    name: str
    place: int
    inputs: tuple[int, int]
    donors: np.ndarray
    values: np.ndarray
    people: np.ndarray
    records: Examples

    @property
    def signal(self) -> str:
        """The name of the further signal that has φ with each donor's cell."""
        return f"attribute:{self.name}"

    @property
    def guessing(self) -> Guessing:
        """What the results say about it."""
        return Guessing(len(self.donors), int(np.sum(self.values < 0)))

    def take(self, rows: np.ndarray | slice) -> Self:
        """Keeps some of the records, once they have been queried."""
        values, people, records = trees.take((self.values, self.people, self.records), rows)
        return dataclasses.replace(self, values=values, people=numbered(people), records=records)

    @functools.cached_property
    def folds(self) -> np.ndarray:
        """Each record's fold. A person's records share one."""
        order = np.random.RandomState(0).permutation(self.people.max() + 1)
        return order[self.people] % shadowless.FOLDS

    @functools.cached_property
    def imputed(self) -> np.ndarray:
        """`[records, values]` log-odds with no model, as if all values were equally common."""
        clues = _with_persons_means(self, self._imputers_odds()[None])
        nothing = np.zeros(clues.shape[1:3])
        return _weighed(self, nothing, clues, self.values[None] >= 0)[0]

    def _imputers_odds(self) -> np.ndarray:
        """`[records, values, 2]`, from a linear and a boosted learner that never saw the person."""
        from sklearn.discriminant_analysis import LinearDiscriminantAnalysis  # Slow to import.
        from sklearn.ensemble import HistGradientBoostingClassifier

        inputs, labels = self.records
        if labels.dtype.kind == "i":
            labels = labels[:, None] == np.argsort(-np.bincount(labels))[:_WIDEST]
        others = np.delete(inputs, slice(*self.inputs), axis=1)
        known = np.c_[shadowless.projected(others, _WIDEST), labels].astype(float)
        learners = (
            LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto"),
            HistGradientBoostingClassifier(learning_rate=0.2, **shadowless.TREES),
        )
        odds = np.zeros((len(known), len(self.donors), len(learners)))
        with threadpoolctl.threadpool_limits(1, "openmp"):
            for held_out in self.folds == np.unique(self.folds)[:, None]:
                rows = shadowless.at_most(~held_out & (self.values >= 0), shadowless.MOST_FITTED)
                seen, counts = np.unique(self.values[rows], return_counts=True)
                for index, learner in enumerate(learners if len(seen) > 1 else ()):
                    shares = learner.fit(known[rows], self.values[rows]).predict_proba(
                        known[held_out]
                    )
                    ratios = shares.clip(1e-4) * counts.sum() / counts
                    odds[np.flatnonzero(held_out)[:, None], seen, index] = np.log(ratios)
        return odds


def sensitive_columns(dataset: Dataset, rows: np.ndarray | slice = slice(None)) -> list[Sensitive]:
    """Prepares the columns in `audit.sensitive`, for an audit of some of a data set's records."""
    columns = []
    for name, cells in dataset.sensitive_cells.items():
        cells = cells[rows]
        people = np.arange(len(cells)) if dataset.people is None else numbered(dataset.people[rows])
        names, codes = np.unique_inverse(subgroup_names(cells))
        counts = holders(codes, people, len(names))
        most = min(MOST_VALUES, int(np.sum(counts >= FEWEST_HOLDERS)))
        common = np.argsort(-counts, stable=True)[:most]
        common.sort()
        if len(common) < 2:
            raise TooRareError(name, "records" if dataset.people is None else "people")
        draws = 1 if np.isin(names, cells["name"]).all() else _PER_QUARTILE
        by_size = np.argsort(cells["number"], stable=True)
        held_by = [by_size[codes[by_size] == code] for code in common]
        donors = [own[(2 * np.arange(draws) + 1) * len(own) // (2 * draws)] for own in held_by]
        values = np.where(np.isin(codes, common), np.searchsorted(common, codes), -1)
        place = dataset.sensitive_places[name]
        records = dataset.inputs[rows], dataset.labels[rows]
        columns.append(
            Sensitive(
                name, place, dataset.inputs_of(place), np.array(donors), values, people, records
            )
        )
    return columns


class QueryAttributes(Procedure):
    """Reads φ on the pool, with each donor's cell in a sensitive column in place of a record's own.

    Attributes:
        columns: For each, the name of its signal, its part of the inputs, and its donors.
    """

    query: Query
    columns: tuple[tuple[str, tuple[int, int], tuple[int, ...]], ...] = struct.field(
        pytree_node=False
    )

    @classmethod
    def of(cls, query: Query, columns: Sequence[Sensitive]) -> Self:
        """`query` reads φ."""
        listed = ((c.signal, c.inputs, tuple(c.donors.ravel().tolist())) for c in columns)
        return cls(query, tuple(listed))

    def __call__(self, key: Array, network: Network, data: Data, model: Model) -> dict[str, Array]:
        return self.read(network, model["variables"], data.pool)

    def read(self, network: Network, variables: Variables, records: Examples) -> dict[str, Array]:
        """Returns `[records, donors]` by signal."""
        inputs, labels = map(jnp.asarray, records)
        places = jnp.arange(inputs.shape[1])

        def read_with(change: Array) -> Array:
            start, stop, donor = change
            changed = jnp.where((start <= places) & (places < stop), inputs[donor], inputs)
            return self.query.read(network, variables, (changed, labels))[""][:, 0]

        # All columns share one loop, and so one compiled copy of the model.
        changes = [(*part, donor) for _, part, donors in self.columns for donor in donors]
        signals = jax.lax.map(read_with, jnp.array(changes)).T
        ends = np.cumsum([len(donors) for *_, donors in self.columns])
        parts = jnp.split(signals, ends[:-1], axis=1)
        return {name: part for (name, *_), part in zip(self.columns, parts, strict=True)}

    def passes(self) -> float:
        return sum(len(donors) for *_, donors in self.columns) * 2 / 3


class Answers(NamedTuple):
    """A column, and the `[models, records, donors]` signals that `QueryAttributes` read for it."""

    column: Sensitive
    signals: np.ndarray


def answers_in(extras: dict[str, np.ndarray], columns: Sequence[Sensitive]) -> list[Answers]:
    """Picks those of some columns from some further signals."""
    return [Answers(column, extras[column.signal]) for column in columns if column.signal in extras]


def infer(auditor: Auditor, answers: Answers) -> dict[str, Estimate]:
    """Returns the fields of a `Recovery`, as balanced accuracies in which each person counts once.

    Each figure is that of an attacker who has learned, on other people, how far to trust each
    clue. It returns nothing if members or non-members are too few.
    """
    column = answers.column
    design = auditor.design
    is_member = design.is_member[design.targets]
    is_guessed = np.zeros(len(column.values), bool)
    is_guessed[auditor.groups[RECORDS]] = True
    is_guessed &= column.values >= 0
    count = len(column.donors)
    for side in (is_member.any(0), ~is_member.all(0)):
        rows = is_guessed & side
        enough = holders(column.values[rows], column.people[rows], count) >= SMALLEST_SUBGROUP
        is_guessed &= enough[column.values]
    if len(set(column.values[is_guessed])) < 2:
        return {}

    clues = _with_persons_means(column, np.stack(list(_clues(design, answers)), -1))

    def success(side: np.ndarray, odds: np.ndarray | None = None) -> Estimate:
        where = side & is_guessed
        odds = _weighed(column, column.imputed, clues, where) if odds is None else odds
        return _balanced_accuracy(auditor, column, odds.argmax(-1) == column.values, where)

    members = success(is_member)
    non_members = success(~is_member)
    return {
        "members": members,
        "non_members": non_members,
        "advantage": members - non_members,
        "imputation": success(~is_member, column.imputed),
    }


def _clues(design: Membership, answers: Answers) -> Iterator[np.ndarray]:
    """Yields `[targets, records, values]` tables that are higher for a likelier value."""
    signals = np.broadcast_to(answers.signals, (len(design.is_member), *answers.signals.shape[1:]))
    surprises = np.zeros((len(design.targets), *signals.shape[1:]), np.float32)
    for group, shadows in design.moments(signals):
        # A shadow that trained on a record saw its true value, and so must tell nothing of it.
        above_usual = np.where(shadows.number[OUT] > 0, signals[group] - shadows.mean[OUT], 0)
        surprises[np.searchsorted(design.targets, group)] = above_usual
    donors = answers.column.donors
    for table in (signals[design.targets], surprises):
        by_value = table.reshape(*table.shape[:2], *donors.shape)
        yield by_value.mean(-1)
        if donors.shape[1] > 1:
            yield by_value.max(-1)


def _with_persons_means(column: Sensitive, clues: np.ndarray) -> np.ndarray:
    """Centers `[models, records, values, clues]`, and adds what all of a person's records show."""
    clues = clues - clues.mean(2, keepdims=True)
    if len(column.people) == column.people.max() + 1:
        return clues
    by_record = np.moveaxis(clues, 1, -1)
    means = mean_by_person(by_record.reshape(-1, len(column.people)), column.people)
    spread = means[:, column.people].reshape(by_record.shape).astype(np.float32)
    return np.concatenate([clues, np.moveaxis(spread, -1, 1)], -1)


def _weighed(
    column: Sensitive, prior: np.ndarray, clues: np.ndarray, where: np.ndarray
) -> np.ndarray:
    """Adds clues to `[records, values]` log-odds, with weights from `where` in the other folds."""
    odds = np.zeros(clues.shape[:3])
    for held_out in column.folds == np.unique(column.folds)[:, None]:
        # Records are drawn, and not entries, so that in a study both sides get the same ones.
        rows = shadowless.at_most(
            where.any(0) & ~held_out, max(_MOST_FITTED // len(where), _FEWEST_FITTED)
        )
        models, places = np.nonzero(where[:, rows])
        known = rows[places]
        weights = _fit(
            prior[known], clues[models, known], column.values[known], column.people[known]
        )
        odds[:, held_out] = prior[held_out] + clues[:, held_out] @ weights
    return odds


def _fit(
    prior: np.ndarray, clues: np.ndarray, values: np.ndarray, people: np.ndarray
) -> np.ndarray:
    """Fits a conditional logit to `[guesses, values, clues]`.

    No weight is negative: where nothing can be imputed, cross-fitted imputers are a little worse
    than chance, and an attacker could not turn that around.
    """
    from scipy import optimize

    importance = 1 / np.bincount(people)[people]
    importance /= np.bincount(values, importance)[values]
    importance *= len(np.unique(people)) / importance.sum()
    # A clue that is the same for all values differs only by rounding, which must not be magnified.
    scales = np.maximum(clues.std((0, 1), dtype=float), 1e-3)
    scaled = clues / scales
    true = importance @ scaled[np.arange(len(values)), values]

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = prior + scaled @ weights
        totals = special.logsumexp(logits, axis=1)
        shares = np.exp(logits - totals[:, None]) * importance[:, None]
        value = importance @ totals - true @ weights + _RIDGE * weights @ weights / 2
        return value, np.tensordot(shares, scaled, 2) - true + _RIDGE * weights

    start = np.zeros(len(scales))
    bounds = optimize.Bounds(0, np.inf)
    return optimize.minimize(loss, start, jac=True, bounds=bounds, tol=1e-6).x / scales


def _balanced_accuracy(
    auditor: Auditor, column: Sensitive, is_right: np.ndarray, where: np.ndarray
) -> Estimate:
    drawn = auditor.resamples(len(column.values), auditor.design.people)
    weights = np.broadcast_to(1 / np.bincount(column.people)[column.people], where.shape)
    recalls = []
    for value in np.unique(column.values[where.any(0)]):
        own = where & (column.values == value)
        recalls.append(drawn.mean(weights * is_right, own) / drawn.mean(weights, own))
    draws = np.mean([recall.draws for recall in recalls], axis=0)
    return Estimate(float(np.mean([recall.value for recall in recalls])), draws)
