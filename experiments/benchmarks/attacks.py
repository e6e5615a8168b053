"""LiRA and RMIA with every model as the target, against the usual ways to compute them."""

import tempfile
from pathlib import Path

import numpy as np
from scipy import special, stats
from timing import python, timed

from entangle.attacks import suite
from entangle.attacks.design import Membership, membership_of
from entangle.attacks.signals import Signals
from entangle.audit.splits import in_pairs

MODELS, RECORDS, POPULATION, CLASSES = 64, 50_000, 10_000, 10


def simulate(models: int = MODELS, records: int = RECORDS) -> tuple[Signals, Membership]:
    rng, membership = np.random.default_rng(0), in_pairs(0, np.arange(models), records)
    ours, others = (
        rng.standard_normal((models, size, 1), np.float32)
        + rng.standard_normal((size, 1), np.float32)
        for size in (records, records * POPULATION // RECORDS)
    )
    ours[membership] += 0.5
    labels = np.arange(records) % CLASSES
    return Signals(ours, labels, others, labels[: others.shape[1]]), membership_of(membership)


def lira_by_record(signals: Signals, design: Membership) -> np.ndarray:
    """The first target's scores, gathering each record's IN and OUT signals in a Python loop."""
    values, is_in = signals.records[2:, :, 0].T.copy(), design.is_member[2:].T.copy()
    sides = (
        np.array([row[flags] for row, flags in zip(values, s, strict=True)])
        for s in (is_in, ~is_in)
    )
    inside, outside = (
        stats.norm.logpdf(signals.records[0, :, 0], s.mean(1), s.std(1)) for s in sides
    )
    return inside - outside


def rmia_by_matrix(signals: Signals, _: Membership) -> np.ndarray:
    """The first target's scores, from the matrix of every record's ratio to every other's."""
    probabilities = (special.expit(part[..., 0]) for part in (signals.records, signals.population))
    ours, others = (p[0] / p[2:].mean(0) for p in probabilities)
    return np.count_nonzero(ours[:, None] / others > 1, axis=1) / len(others)


def run() -> None:
    # The children run first, since a child's peak memory starts from its parent's.
    here = {"PYTHONPATH": str(Path(__file__).parent)}
    program = "from attacks import *; given = simulate(); suite.run('{}', *given)"
    memory = {
        name: python("-c", program.format(name), **here).gigabytes for name in ("lira", "rmia")
    }
    with tempfile.TemporaryDirectory() as folder:
        python("-c", f"import attacks; attacks.save({folder!r} + '/outputs.npz')", **here)
        audit = python("-m", "entangle", "audit", f"{folder}/outputs.npz", f"--workdir={folder}")
    print(f"entangle audit: {audit.seconds:.1f} s, {audit.gigabytes:.2f} GB", flush=True)
    given = simulate()
    for name, row, baseline in (
        ("lira", "lira_record", lira_by_record),
        ("rmia", "rmia", rmia_by_matrix),
    ):
        ours, _ = timed(lambda name=name: suite.run(name, *given), 3)
        theirs, expected = timed(lambda baseline=baseline: baseline(*given), 3)
        np.testing.assert_allclose(suite.run(row, *given)[0], expected, atol=1e-3)
        print(
            f"{name}: {ours:.2f} s, {memory[name]:.2f} GB. {baseline.__name__}: {theirs:.2f} s a "
            f"target, so {MODELS * theirs / ours:.0f}× as long for all"
        )


def save(path: str) -> None:
    signals, design = simulate()
    arrays = {"membership": design.is_member}
    for prefix, values, labels in (
        ("", signals.records, signals.labels),
        ("population_", signals.population, signals.population_labels),
    ):
        arrays |= {
            f"{prefix}logits": values * np.eye(CLASSES, dtype="f")[labels],
            f"{prefix}labels": labels,
        }
    np.savez(path, **arrays)
