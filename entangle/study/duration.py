"""How long a study will take, scaled up from small timed trials on this machine."""

import functools
from collections.abc import Callable
from time import perf_counter

import jax
import numpy as np

from entangle.attacks import suite
from entangle.attacks.signals import Signals
from entangle.audit.leakage import Auditor
from entangle.engine.fleet import Fleet
from entangle.engine.stages import Stage
from entangle.results import RECORDS
from entangle.study import resources
from entangle.study.executor import work
from entangle.study.plan import Plan

#: The trial of the attacks takes only so many records that it has at most this many scores.
_MOST_SCORES = 2**19


def of_stages(plan: Plan, fleet: Fleet, pending: list[tuple[Stage, int]]) -> float:
    """Times a compilation and an epoch, and scales them to the pending stages."""
    if not pending:
        return 0.0
    train = resources.probe(plan, fleet)
    # With no epochs, only the beginning and the end of the loop are compiled and run.
    cold_ends, ends, cold_epoch, warm_epoch = (
        _seconds(functools.partial(train, epochs)) for epochs in (0, 0, 1, 1)
    )
    compilation = max(cold_ends - ends + cold_epoch - warm_epoch, 0)
    epoch = max(warm_epoch - ends, warm_epoch / 2) / fleet.group_size
    programs = {(jax.tree.structure(stage.procedure), *stage.needs) for stage, _ in pending}
    return compilation * len(programs) + epoch * sum(work(s) * models for s, models in pending)


def of_attacks(plan: Plan, models: range) -> float:
    """Times the built-in attacks on one arm's worth of random signals."""
    rng, records = np.random.RandomState(0), plan.assignment.pool
    rows = np.arange(min(records, max(_MOST_SCORES // len(models), 2)))
    design = plan.design(models)
    attacks = {n: a for n, a in plan.attacks_for(design)[0].items() if n in suite.ATTACKS}

    def noise() -> np.ndarray:
        return rng.standard_normal((len(models), len(rows), 1))

    labels = plan.readings.classes("pool")[rows]
    extras = {name: noise() for name in sorted(suite.signals_for(attacks))}
    signals = Signals(noise(), labels, noise(), labels, extras, noise()[0])
    columns = {name: values[plan.splits.pool[rows]] for name, values in plan.task.subgroups.items()}
    design, everything = design.among(np.arange(len(models)), rows), np.ones(len(rows), bool)
    auditor = Auditor(design, {RECORDS: everything}, 0, plan.resamples, columns)
    return _seconds(lambda: auditor.leakage(signals, attacks)) * records / len(rows)


def _seconds(function: Callable[[], object]) -> float:
    started = perf_counter()
    function()
    return perf_counter() - started
