"""How often the audit says "leaks" of simulated models, with no leak and with a weak one.

    OPENBLAS_NUM_THREADS=1 python experiments/false_alarms.py [RUNS]

Each run draws who trained on what, and the logits of models that differ in confidence. It then
attacks an arm that ignores membership, and one that memorizes a tenth of its records. In pairs, as
in a study, it also compares two arms that leak equally. "Plain" is the control: the percentile
interval of the highest attack.
"""

import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from entangle.attacks import signal, suite, surrogates
from entangle.attacks.design import membership_of
from entangle.attacks.signals import Signals, centered_signals
from entangle.audit.leakage import Auditor, Leakage
from entangle.stats.intervals import Estimate

MODELS, RECORDS, POPULATION, CLASSES, FEATURES, RESAMPLES = 8, 400, 200, 5, 12, 500
#: Training adds this many standard deviations of noise to the label's logit, for these records.
WEAK_LEAK, EXPOSED = 2.5, np.arange(RECORDS + POPULATION) % 10 == 0
CHANCE = {"auc": 0.5, "tpr@0.01": 0.01}


def paired(rng: np.random.Generator) -> np.ndarray:
    halves = rng.permuted(np.tile(np.arange(RECORDS) % 2 == 0, (MODELS // 2, 1)), axis=1)
    return np.stack([halves, ~halves], axis=1).reshape(MODELS, RECORDS)


def coin_flip(rng: np.random.Generator) -> np.ndarray:
    return rng.random((MODELS, RECORDS)) < 0.5


def fixed_count(rng: np.random.Generator) -> np.ndarray:
    return rng.random((MODELS, RECORDS)).argsort(0) < MODELS // 2


def unequal(rng: np.random.Generator) -> np.ndarray:
    return rng.random((MODELS, RECORDS)) < np.linspace(0.2, 0.8, MODELS)[:, None]


DESIGNS = paired, coin_flip, fixed_count, unequal


def simulate(seed: int, draw: Callable[..., np.ndarray], leaks: list[float]) -> list[Leakage]:
    """What the audit finds in one arm for each size of leak."""
    rng = np.random.default_rng(seed)
    design, total = membership_of(draw(rng)), RECORDS + POPULATION
    labels = rng.integers(CLASSES, size=total)
    centers = rng.normal(size=(CLASSES, FEATURES)) / 2
    inputs = centers[labels] + rng.normal(size=(total, FEATURES))
    is_label = np.eye(CLASSES)[labels]
    trained_on = np.pad(design.is_member, ((0, 0), (0, POPULATION)))
    memorized = (trained_on & EXPOSED)[..., None] * is_label
    # The models with more members are also the more confident, which is the hardest case.
    confidence = np.linspace(0.5, 2, MODELS)[:, None, None]
    fitted = surrogates.Surrogates(inputs[:RECORDS], labels[:RECORDS])
    auditor = Auditor(design, {"records": np.ones(RECORDS, bool)}, seed, RESAMPLES)

    def attack(leak: float) -> Leakage:
        unscaled = inputs @ centers.T + rng.normal(size=memorized.shape) + leak * memorized
        logits = confidence * unscaled
        each = [fitted.signals(model[:RECORDS]) for model in logits]
        extras = {name: np.stack([found[name] for found in each]) for name in surrogates.SIGNALS}
        # These probes are the same logits with more noise: more chances of luck, and no new leak.
        for name in ("swapped", "blended"):
            nearby = confidence * (unscaled + rng.normal(size=unscaled.shape))
            extras[name] = centered_signals(np, nearby, labels)[:, :RECORDS]
        own = signal(logits, labels)[..., None]
        population = own[:, RECORDS:], labels[RECORDS:]
        signals = Signals(own[:, :RECORDS], labels[:RECORDS], *population, extras)
        attacks, _ = suite.select(None, design, has_population=True, extras=extras)
        return auditor.leakage(signals, attacks)["records"]

    return [attack(leak) for leak in leaks]


def alarms(found: Leakage, metric: str) -> list[bool]:
    """Whether the audit's bound is above chance, and whether a plain percentile would be."""
    worst = found.worst[metric]
    plain = Estimate(worst.value, worst.draws)
    return [estimate.interval().low > CHANCE[metric] for estimate in (worst, plain)]


def covers_zero(difference: Estimate) -> bool:
    figure = difference.interval()
    return figure.low <= 0 <= figure.high


def outcomes(seed: int, draw: Callable[..., np.ndarray]) -> list[list[bool]]:
    """One run's row of the table for each metric."""
    leaks = [0, WEAK_LEAK, WEAK_LEAK] if draw is paired else [0, WEAK_LEAK]
    none, weak, *twins = simulate(seed, draw, leaks)
    return [
        [*alarms(none, metric), *alarms(weak, metric)]
        + [covers_zero(weak.worst[metric] - twin.worst[metric]) for twin in twins]
        for metric in CHANCE
    ]


def main(runs: int = 200) -> None:
    print("design | metric | false alarms % | plain | power % | plain | equal arms covered %")
    with ProcessPoolExecutor() as pool:
        for draw in DESIGNS:
            shares = np.mean(list(pool.map(outcomes, range(runs), [draw] * runs)), axis=0)
            for metric, row in zip(CHANCE, 100 * shares, strict=True):
                print(draw.__name__, metric, *row.round(1), sep=" | ", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
