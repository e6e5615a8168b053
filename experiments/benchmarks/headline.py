"""The time to equal attack strength: Entangle against 64 PyTorch shadows with online LiRA.

Both sides attack the same targets, which PyTorch trained, and see only their logits. Each side runs
in a new process with nothing cached, and its clock includes imports and compilation.
"""

import argparse
import dataclasses
import itertools
import json
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import workloads
from timing import python
from workloads import Workload

from entangle import metrics
from entangle.numerics.threads import side_by_side

FPR = 0.01
#: Models of the seed's design. Each target is from a pair of its own, and no shadow's.
TARGETS, SHADOWS = 1000 + 2 * np.arange(8), (4, 6, 8, 12, 16, 24, 32, 48, 64)
#: `--choose` compares the candidates on other seeds. `CHOSEN` is from its output.
CANDIDATES, OTHER_SEEDS = ("lira", "rmia", "combined", "combined_probes"), (1,)
CHOSEN = {"location": "combined_probes", "fashion": "combined_probes"}
Scorer = Callable[[np.ndarray], np.ndarray]


class Point(NamedTuple):
    shadows: int
    seconds: float
    rates: np.ndarray


def run(name: str, options: argparse.Namespace) -> None:
    if options.choose:
        return _choose([workloads.build(name, options, seed) for seed in OTHER_SEEDS])
    import pytorch

    work = workloads.build(name, options)
    targets = [pytorch.logits(work, model) for model in pytorch.one_by_one(work, TARGETS)]
    is_member = work.membership(TARGETS)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/given.npz", targets=targets, inputs=work.inputs, labels=work.labels)
        theirs = _curve("pytorch_side", name, folder, is_member)
        ours = _curve("entangle_side", name, folder, is_member)
    _report(name, theirs, ours, Path(options.plots))
    return None


def pytorch_side(work: Workload, name: str) -> Iterator[tuple[int, Scorer]]:
    """Online LiRA, with each record's own variance and with one for all. The better one counts."""
    import pytorch

    from entangle.attacks import lira, signal

    labels, pool, shadows = work.labels[: work.pool], slice(work.pool), []
    is_member = work.membership(np.arange(max(SHADOWS)))
    for model in pytorch.one_by_one(work, range(max(SHADOWS))):
        shadows.append(signal(pytorch.logits(work, model, pool), labels))

        def score(target: np.ndarray) -> np.ndarray:
            given = signal(target[pool], labels), shadows, is_member[: len(shadows)]
            return np.stack([lira(*given, variance=each) for each in ("record", "global")])

        if len(shadows) in SHADOWS:
            yield len(shadows), score


def entangle_side(work: Workload, name: str) -> Iterator[tuple[int, Scorer]]:
    """Its one attack, which was chosen beforehand."""
    return _attackers(work, [CHOSEN[name]])


def child(side: str, name: str, folder: str, launched: float) -> None:
    """Saves each size's scores. Its time leaves out the attacks at the smaller sizes."""
    if side == "pytorch_side":
        launched = time.time()  # This file's imports include JAX, which PyTorch has no need of.
    with np.load(f"{folder}/given.npz") as given:
        targets, records = given["targets"], {key: given[key] for key in ("inputs", "labels")}
    work, times = dataclasses.replace(workloads.WORKLOADS[name], **records), {}
    for count, score in globals()[side](work, name):
        started = time.time()
        with side_by_side(2) as threads:
            np.save(f"{folder}/{side}{count}", np.stack([*threads.map(score, targets)], 1))
        times[count] = time.time() - launched
        launched += time.time() - started
    Path(folder, f"{side}.json").write_text(json.dumps(times))


def _attackers(work: Workload, attacks: Sequence[str]) -> Iterator[tuple[int, Scorer]]:
    """Trains more and more shadows. A scorer gives one row for each attack."""
    import fleets

    from entangle.attacks import signal, suite
    from entangle.attacks.design import OneTarget
    from entangle.attacks.signals import Signals
    from entangle.attacks.surrogates import Surrogates

    fleet, pool, shadows = fleets.fleet_for(work), work.pool, []
    probed = sorted(suite.signals_for(suite.named(attacks)) & {*Surrogates.names})
    surrogates = Surrogates(work.inputs[:pool], work.labels[:pool])

    def read(logits: np.ndarray) -> list[np.ndarray]:
        found = surrogates.signals(logits[:pool]) if probed else {}
        return [signal(logits, work.labels)[:, None], *map(found.get, probed)]

    def score(target: np.ndarray) -> np.ndarray:
        own, *extras = map(np.stack, zip(read(target), *shadows, strict=True))
        records, population = ((own[:, s], work.labels[s]) for s in (np.s_[:pool], np.s_[pool:]))
        signals = Signals(*records, *population, dict(zip(probed, extras, strict=True)))
        # The attack is not told the target's members.
        design = OneTarget(np.r_[np.zeros((1, pool), bool), work.membership(range(len(shadows)))])
        return np.concatenate([suite.run(name, signals, design) for name in attacks])

    for count in SHADOWS:
        models = np.arange(len(shadows), count)
        shadows += map(read, fleets.train(fleet, work, models, work.epochs, fleets.Logits()))
        yield count, score


def _rates(scores: np.ndarray, is_member: np.ndarray) -> np.ndarray:
    """Turns `[attacks, targets, records]` scores into each attack's TPR on each target."""
    return np.array(
        [
            [metrics.tpr_at_fpr(*pair, FPR) for pair in zip(each, is_member, strict=True)]
            for each in scores
        ]
    )


def _choose(works: list[Workload]) -> None:
    import fleets

    for work in works:
        targets = fleets.train(fleets.fleet_for(work), work, TARGETS, work.epochs, fleets.Logits())
        print(f"seed {work.seed}, TPR at 1% FPR of {', '.join(CANDIDATES)}")
        for count, score in itertools.takewhile(lambda c: c[0] <= 24, _attackers(work, CANDIDATES)):
            rates = _rates(np.stack([score(each) for each in targets], 1), work.membership(TARGETS))
            print(f"{count:3} shadows", *(f"{rate:7.1%}" for rate in rates.mean(1)), flush=True)


def _curve(side: str, name: str, folder: str, is_member: np.ndarray) -> list[Point]:
    program = f"import headline; headline.child({side!r}, {name!r}, {folder!r}, {time.time()})"
    python("-c", program, PYTHONPATH=str(Path(__file__).parent))
    points = []
    for count, seconds in json.loads(Path(folder, f"{side}.json").read_text()).items():
        rates = _rates(np.load(f"{folder}/{side}{count}.npy"), is_member)
        points.append(Point(int(count), seconds, rates[rates.mean(1).argmax()]))
    return points


def _report(name: str, theirs: list[Point], ours: list[Point], folder: Path) -> None:
    from matplotlib import ticker
    from matplotlib.figure import Figure
    from scipy import stats

    goal, figure = theirs[-1], Figure((5.5, 3.4), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="seconds", ylabel="TPR at 1% FPR, %")
    axes.xaxis.set(major_locator=ticker.LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}")
    axes.xaxis.set_minor_formatter("")
    for label, points in {"PyTorch and LiRA": theirs, "Entangle": ours}.items():
        print(f"{label}: shadows, time, TPR, and its paired difference from the goal")
        for point in points:
            gaps = point.rates - goal.rates
            margin = stats.t.ppf(0.975, len(gaps) - 1) * stats.sem(gaps)
            figures = f"{point.rates.mean():6.1%}  {gaps.mean():+6.1%} ± {margin:.1%}"
            print(f"{point.shadows:4} {point.seconds:7.1f} s  {figures}")
        axes.plot(
            [p.seconds for p in points], [100 * p.rates.mean() for p in points], "o-", label=label
        )
    if reached := next((p for p in ours if p.rates.mean() >= goal.rates.mean()), None):
        print(f"Equal strength {goal.seconds / reached.seconds:.1f} times sooner.")
    else:
        print("Entangle never reached the baseline's strength.")
    axes.axhline(100 * goal.rates.mean(), color="gray", linestyle=":")
    axes.legend(loc="lower right")
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / f"headline-{name}.png", dpi=110)
