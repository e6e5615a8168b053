import time

import jax
import numpy as np
import pytest

from entangle import UsageError
from entangle.audit.splits import Assignment
from entangle.engine.devices import Mapper
from entangle.engine.fleet import Fleet
from entangle.engine.stages import Data


def scaled(factor, row):
    return {"sum": factor * row.sum()}


@pytest.mark.parametrize("width", [1, 2, 3])
@pytest.mark.parametrize("models", [1, 7])
def test_any_width_gives_each_model_its_own_result(width, models):
    rows = np.arange(2.0 * models).reshape(models, 2)
    assert Mapper(scaled, 2, width)(3.0, rows)["sum"].tolist() == (3 * rows.sum(1)).tolist()


def running_out_above(monkeypatch, widest):
    in_waves = Mapper._in_waves

    def limited(self, *arguments):
        if self.width > widest:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return in_waves(self, *arguments)

    monkeypatch.setattr(Mapper, "_in_waves", limited)


def test_it_backs_off_when_memory_runs_out(monkeypatch):
    running_out_above(monkeypatch, 2)
    mapper = Mapper(scaled, 2, 8)
    assert (mapper(1.0, np.ones((3, 2)))["sum"].tolist(), mapper.width) == ([2, 2, 2], 2)
    running_out_above(monkeypatch, 0)
    with pytest.raises(UsageError, match="Lower the batch sizes"):
        mapper(1.0, np.ones((3, 2)))


@pytest.mark.parametrize("faster", [1, 4])
def test_tuning_keeps_the_faster_width(monkeypatch, faster):
    fleet, clock = Fleet(Assignment(0, 20, 10, 2), None, Data(None, None, None), 1, 4), [0]
    monkeypatch.setattr(time, "perf_counter", lambda: sum(clock))
    fleet.tune(lambda: clock.append(1 if fleet.width == faster else 2))
    assert fleet.width == faster
