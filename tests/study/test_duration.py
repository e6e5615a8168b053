from types import SimpleNamespace

import jax
import pytest

from entangle import procedures
from entangle.defenses import Defense
from entangle.engine.train import Recipe
from entangle.study import duration, resources


@pytest.fixture
def slow_machine(monkeypatch):
    """A made-up clock. A group's epoch takes 2 s, a call 0.1 s, and the compilations 3 and 20 s."""
    now, compiled = [0.0], set()

    def train(epochs):
        needed = {"ends": 3} | ({"steps": 20} if epochs else {})
        now[0] += 0.1 + 2 * epochs + sum(needed[name] for name in needed.keys() - compiled)
        compiled.update(needed)

    monkeypatch.setattr(duration, "perf_counter", lambda: now[0])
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
    assert duration.of_stages(None, SimpleNamespace(group_size=4), pending) == pytest.approx(
        expected
    )
