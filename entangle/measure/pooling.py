"""Joins the findings of one study under several seeds, into findings of the same form."""

import dataclasses
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from scipy import special

from entangle.audit.leakage import Exposure, Leakage, discoveries
from entangle.measure import training_curves
from entangle.measure.assessment import NOT_SHOWN_TO_LEARN
from entangle.measure.evidence import Records
from entangle.measure.findings import Findings, conclude
from entangle.measure.measures import Measures, Recoveries
from entangle.results import ERRORS, ArmResult, DataSummary, Entanglement, EpsilonBound, Layer
from entangle.stats import seeds
from entangle.stats.intervals import UNLIMITED, Estimate, Interval
from entangle.tasks.utility import Utility

K = TypeVar("K")
T = TypeVar("T")
_SHARE = 0.0, 1.0
#: What a measure can be, by the end of its name.
_LIMITS = {
    "accuracy": _SHARE,
    "auroc": _SHARE,
    **dict.fromkeys(("members", "imputation", "base"), _SHARE),
    "r2": (-np.inf, 1.0),
    **dict.fromkeys(ERRORS, (0.0, np.inf)),
}


def pool(by_seed: Mapping[int, Findings], judged: list[Utility]) -> Findings:
    """Returns each figure's mean over the seeds, and the comparisons that follow from those.

    A figure that only some seeds resolve, such as a rare class's, is the mean of those. Paths in
    the store, and the sample of scores, are the lowest seed's.
    """
    ordered = dict(sorted(by_seed.items()))
    each = list(ordered.values())
    first = each[0]
    overlap = _overlap(first.results.data)
    records, places = _all_records([findings.records for findings in each])
    arms = {name: _arm(name, ordered) for name in first.results.arms}
    measured = {
        name: _measures([findings.measured[name] for findings in each], overlap, places)
        for name, arm in arms.items()
        if not arm.error
    }
    pooled = conclude(
        _data([findings.results.data for findings in each]),
        dataclasses.replace(first.results.audit, seeds=list(ordered)),
        records,
        arms,
        measured,
        judged,
        _by_name([findings.results.constant for findings in each], overlap),
    )
    pooled = dataclasses.replace(
        pooled,
        score_samples=first.score_samples,
        record_description=first.record_description,
        training=training_curves.pooled({seed: own.training for seed, own in ordered.items()}),
    )
    inspected = [findings.results.entanglement for findings in each]
    if not all(inspected):
        return pooled
    return pooled.with_results(entanglement=_entanglement([*filter(None, inspected)], overlap))


@dataclasses.dataclass(frozen=True)
class _PooledExposure(Exposure):
    """Its `by_pair` has the pairs of all seeds, with NaN where a seed did not audit a record."""

    def rose_from(self, before: Exposure) -> np.ndarray:
        if self.by_pair is None or before.by_pair is None:
            return np.zeros(len(self.value), bool)
        change = np.ma.masked_invalid(self.by_pair - before.by_pair)
        pairs = change.count(0)
        error = np.maximum(change.std(0, ddof=1) / np.sqrt(pairs), 1e-12)
        p = special.stdtr(pairs - 1, (-change.mean(0) / error).filled(np.nan))
        return discoveries(np.nan_to_num(p, nan=1.0))


def _overlap(data: DataSummary) -> float:
    """Two seeds' sets share about as much as a set is of the data. The largest set's counts."""
    return max(data.pool, data.test or 0, data.reference or 0) / (data.records or data.pool)


def _by_key(dictionaries: Iterable[Mapping[K, T]]) -> dict[K, list[T]]:
    gathered: dict[K, list[T]] = {}
    for dictionary in dictionaries:
        for key, value in dictionary.items():
            gathered.setdefault(key, []).append(value)
    return gathered


def _figures(trees: Sequence[Any], overlap: float, limits: tuple[float, float]) -> Any:
    """Pools estimates or intervals, or dictionaries and dataclasses that hold only those."""
    present = [tree for tree in trees if tree is not None]
    if not present:
        return None
    first = present[0]
    if isinstance(first, Estimate):
        defined = [each for each in present if np.isfinite(each.value)]
        return seeds.pool(defined, overlap, limits) if defined else first
    if isinstance(first, Interval):
        return seeds.pool_intervals(present, overlap, limits)
    if isinstance(first, dict):
        return {key: _figures(parts, overlap, limits) for key, parts in _by_key(present).items()}
    return type(first)(**_figures([vars(each) for each in present], overlap, limits))


def _by_name(utilities: Sequence[Mapping[str, T]], overlap: float) -> dict[str, T]:
    def limits(name: str) -> tuple[float, float]:
        return next((ends for end, ends in _LIMITS.items() if name.endswith(end)), UNLIMITED)

    gathered = _by_key(utilities)
    return {name: _figures(parts, overlap, limits(name)) for name, parts in gathered.items()}


def _measures(each: list[Measures], overlap: float, places: list[np.ndarray]) -> Measures:
    groups = _by_key(measures.leakage for measures in each)
    bounds = [measures.epsilon_lower_bound for measures in each if measures.epsilon_lower_bound]
    return Measures(
        utility=_by_name([measures.utility for measures in each], overlap),
        leakage={group: _leakage(parts, overlap) for group, parts in groups.items()},
        exposure=_exposure([measures.exposure for measures in each], places),
        learned=all(measures.learned for measures in each),
        shadow_threshold=_figures([m.shadow_threshold for m in each], overlap, _SHARE),
        white_box_gain=_figures([m.white_box_gain for m in each], overlap, (-1.0, 1.0)),
        epsilon_lower_bound=_epsilon_bound(bounds) if bounds else None,
        by_seed=tuple(each),
        overlap=overlap,
        attributes=_recoveries([measures.attributes for measures in each], overlap),
        extraction=_recoveries([measures.extraction for measures in each], overlap),
    )


def _recoveries(each: list[Recoveries], overlap: float) -> Recoveries:
    return {key: _by_name(parts, overlap) for key, parts in _by_key(each).items()}


def _leakage(each: list[Leakage], overlap: float) -> Leakage:
    fprs = each[0].fprs
    curves = _by_key(
        {attack: np.interp(fprs, part.fprs, curve) for attack, curve in part.curves.items()}
        for part in each
    )
    return Leakage(
        attacks=_figures([part.attacks for part in each], overlap, _SHARE),
        worst=_figures([part.worst for part in each], overlap, _SHARE),
        curves={attack: np.mean(parts, axis=0) for attack, parts in curves.items()},
        fprs=fprs,
        observations=min(part.observations for part in each),
        draws_models=each[0].draws_models,
        subgroups=dict(sorted(_figures([p.subgroups for p in each], overlap, _SHARE).items())),
    )


def _epsilon_bound(bounds: list[EpsilonBound]) -> EpsilonBound:
    """The bound that most seeds reach. The highest would not hold with 95% confidence."""
    return EpsilonBound(
        statistics.median_low(bound.value for bound in bounds),
        statistics.median_low(bound.ceiling for bound in bounds),
    )


def _all_records(each: list[Records]) -> tuple[Records, list[np.ndarray]]:
    """Lists what any seed audited, and where each seed's records are in that list.

    A record that some seed made into a canary is listed once more, as that canary, and so is one
    that some seed forgot.
    """
    keys = np.concatenate([4 * records.rows + records.is_canary for records in each])
    if each[0].is_forgotten is not None:
        keys += 2 * np.concatenate([np.asarray(records.is_forgotten) for records in each])
    _, firsts, places = np.unique(keys, return_index=True, return_inverse=True)

    def column(of: Callable[[Records], np.ndarray | None]) -> Any:
        parts = [part for part in map(of, each) if part is not None]
        return np.concatenate(parts)[firsts] if parts else None

    records = Records(
        rows=column(lambda records: records.rows),
        ids=column(lambda records: records.ids),
        labels=column(lambda records: records.labels),
        is_canary=column(lambda records: records.is_canary),
        has_twin=column(lambda records: records.has_twin),
        people=column(lambda records: records.people),
        is_forgotten=column(lambda records: records.is_forgotten),
    )
    return records, np.split(places, np.cumsum([len(records.rows) for records in each])[:-1])


def _exposure(each: list[Exposure], places: list[np.ndarray]) -> Exposure:
    """A record's exposure is its mean over the seeds that audited it."""
    records = max(own.max() for own in places) + 1

    def stacked(tables: list[np.ndarray]) -> np.ndarray:
        wide = [np.full((len(table), records), np.nan) for table in tables]
        for spread, table, own in zip(wide, tables, places, strict=True):
            spread[:, own] = table
        return np.concatenate(wide)

    values = np.ma.masked_invalid(stacked([exposure.value[None] for exposure in each]))
    pairs = [exposure.by_pair for exposure in each if exposure.by_pair is not None]
    by_pair = stacked(pairs) if len(pairs) == len(each) else None
    return _PooledExposure(values.mean(0).filled(np.nan), by_pair)


def _arm(name: str, by_seed: Mapping[int, Findings]) -> ArmResult:
    """An arm that failed under any seed has no figures, since the rest would flatter it."""
    arms = {seed: findings.results.arms[name] for seed, findings in by_seed.items()}
    failed = [(seed, arm) for seed, arm in arms.items() if arm.error]
    if failed:
        seed, arm = failed[0]
        return dataclasses.replace(arm, error=f"With seed {seed}: {arm.error}")
    guarantees = [arm.privacy for arm in arms.values() if arm.privacy]
    weakest = max(guarantees, key=lambda each: each.epsilon or np.inf, default=None)
    return dataclasses.replace(next(iter(arms.values())), privacy=weakest)


def _data(each: list[DataSummary]) -> DataSummary:
    """The sizes are those of one seed. A subgroup's is its mean over the seeds that have it."""

    def mean_sizes(sizes: Iterable[dict[str, int]]) -> dict[str, int]:
        gathered = sorted(_by_key(sizes).items())
        return {value: round(statistics.mean(counts)) for value, counts in gathered}

    notices = {(notice.code, notice.text): notice for data in each for notice in data.notices}
    columns = _by_key(data.subgroup_sizes for data in each)
    return dataclasses.replace(
        each[0],
        notes=list(dict.fromkeys(text for data in each for text in data.notes)),
        notices=[notice for notice in notices.values() if notice.code != NOT_SHOWN_TO_LEARN],
        class_sizes=mean_sizes(data.class_sizes for data in each),
        subgroup_sizes={column: mean_sizes(sizes) for column, sizes in columns.items()},
    )


def _entanglement(each: list[Entanglement], overlap: float) -> Entanglement:
    layers = {}
    for path, parts in _by_key(inspected.layers for inspected in each).items():
        size = parts[0].weights
        critical = seeds.pool_intervals([part.critical for part in parts], overlap, (0, size))
        layers[path] = Layer(size, critical)
    return dataclasses.replace(
        each[0],
        statistics=_figures([part.statistics for part in each], overlap, (-1.0, 1.0)),
        by_kind=_figures([part.by_kind for part in each], overlap, (-1.0, 1.0)),
        layers=layers,
    )
