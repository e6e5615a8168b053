"""How often the intervals of pooled seeds hold the truth: python experiments/seed_coverage.py

Each trial draws a data set, and each seed audits a random share of it with a few models. An entry
of a seed's table is the truth, plus the luck of its record, of its model, of its split and of its
own. The last case takes the worst of several equal attacks. About a minute on one core.
"""

import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from entangle.stats import seeds
from entangle.stats.intervals import Estimate, Resamples, highest

TRUTH = 0.6
POOL = 200
MODELS = 8
RESAMPLES = 500
COUNTS = 2, 3, 5


class Case(NamedTuple):
    """The share of the data that a seed audits, and the standard deviation of each kind of luck."""

    share: float
    record: float
    model: float
    split: float
    attacks: int = 1


CASES = {
    "records only": Case(0.6, 0.15, 0.0, 0.0),
    "models only": Case(0.6, 0.0, 0.03, 0.0),
    "split as large as the rest": Case(0.6, 0.1, 0.02, 0.01),
    "split three times the rest": Case(0.6, 0.1, 0.02, 0.03),
    "the same, on 2% of the data": Case(0.02, 0.1, 0.02, 0.03),
    "worst of 4 attacks": Case(0.6, 0.1, 0.02, 0.01, attacks=4),
}


def audits(rng: np.random.Generator, case: Case, resamples: list[Resamples]) -> Iterator[Estimate]:
    """Yields each seed's estimate, on one new data set."""
    records = rng.normal(0, case.record, (case.attacks, round(POOL / case.share)))
    for own in resamples:
        audited = records[:, None, rng.permutation(records.shape[1])[:POOL]]
        models = rng.normal(0, case.model, (case.attacks, MODELS, 1))
        noise = rng.normal(0, 0.1, (case.attacks, MODELS, POOL))
        tables = TRUTH + audited + models + rng.normal(0, case.split) + noise
        yield highest(Estimate(t.mean(), own.total(t) / t.size) for t in tables)


def averaged(estimates: list[Estimate]) -> Estimate:
    """The mean of the seeds' draws, as if they had other records and the split did not matter."""
    values = [each.value for each in estimates]
    return Estimate(np.mean(values), np.mean([each.draws for each in estimates], axis=0))


def coverage(case: Case, trials: int) -> dict[str, tuple[float, float]]:
    """By method, the share of its intervals that hold the truth, and their median width."""
    rng = np.random.default_rng(0)
    units = np.arange(MODELS)
    resamples = [Resamples.draw(seed, units, POOL, RESAMPLES) for seed in range(max(COUNTS))]
    ends: dict[str, list[tuple[float, float]]] = {}
    for _ in range(trials):
        each = list(audits(rng, case, resamples))
        methods = {"one seed": each[0]}
        methods |= {f"averaged, {count}": averaged(each[:count]) for count in COUNTS}
        methods |= {f"pooled, {count}": seeds.pool(each[:count], case.share) for count in COUNTS}
        for name, estimate in methods.items():
            interval = estimate.interval()
            ends.setdefault(name, []).append((interval.low, interval.high))
    return {
        name: (np.mean([low <= TRUTH <= high for low, high in pairs]), np.median(np.diff(pairs)))
        for name, pairs in ends.items()
    }


def main(trials: int = 2000) -> None:
    print(f"Coverage in % of {trials:,} trials, and the median width beside one seed's.\n")
    for row, (title, case) in enumerate(CASES.items()):
        found = coverage(case, trials)
        if not row:
            print(f"| Luck | {' | '.join(found)} |\n{'|---' * (len(found) + 1)}|")
        unit = found["one seed"][1]
        cells = (f"{100 * share:.1f} ({width / unit:.1f}×)" for share, width in found.values())
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
