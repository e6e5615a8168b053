from types import SimpleNamespace

import jax
import pytest

import entangle
from entangle import procedures
from entangle.audit.leakage import Auditor
from entangle.defenses import Defense
from entangle.engine.train import Recipe
from entangle.study import resources
from entangle.study.run import checked_plan


@pytest.fixture
def slow_machine(monkeypatch):
    """A made-up clock. A group's epoch takes 2 s, a call 0.1 s, and the compilations 3 and 20 s."""
    now, compiled = [0.0], set()

    def train(epochs):
        needed = {"ends": 3} | ({"steps": 20} if epochs else {})
        now[0] += 0.1 + 2 * epochs + sum(needed[name] for name in needed.keys() - compiled)
        compiled.update(needed)

    monkeypatch.setattr(resources, "perf_counter", lambda: now[0])
    monkeypatch.setattr(resources, "probe", lambda plan, fleet: train)


def test_a_compilation_counts_once_and_not_once_an_epoch(slow_machine):
    stages = [
        SimpleNamespace(
            procedure=procedures.Train(Recipe(Defense(), epochs, 0.1, 10)), needs={"initial": None}
        )
        for epochs in (10, 30)
    ]
    assert len({jax.tree.structure(stage.procedure) for stage in stages}) == 1
    pending = [(stage, 8) for stage in stages]
    # Two groups of four models, and half an epoch to store each stage.
    expected = 3 + 20 + 2 * 2 * (10.5 + 30.5)
    assert resources.of_stages(None, SimpleNamespace(group_size=4), pending) == pytest.approx(
        expected
    )


def test_attacks_that_were_timed_on_some_records_are_scaled_to_all(monkeypatch):
    config, now, shapes, leakage = entangle.default_config(), [0.0], [], Auditor.leakage
    config.data.pool, config.audit.models, config.audit.resamples = 400, 6, 100

    def a_second_for_each_record(self, signals, attacks):
        shapes.append(signals.records.shape[:2])
        now[0] += signals.records.shape[1]
        return leakage(self, signals, attacks)

    monkeypatch.setattr(Auditor, "leakage", a_second_for_each_record)
    monkeypatch.setattr(resources, "perf_counter", lambda: now[0])
    monkeypatch.setattr(resources, "_MOST_SCORES", 6 * 100)
    assert resources.of_attacks(checked_plan(config), range(6)) == 400
    assert shapes == [(6, 100)]
