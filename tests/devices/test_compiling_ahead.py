"""Programs that are compiled ahead are the very ones that run."""

import flax.linen as nn
import jax
import numpy as np
import pytest

from entangle import procedures
from entangle.audit.queries import Query, QueryWeights
from entangle.audit.splits import Assignment
from entangle.defenses import Defense
from entangle.engine.fleet import Fleet
from entangle.engine.stages import Data, Procedure, Stage, Workload
from entangle.engine.train import Recipe
from entangle.models.network import Network
from entangle.store.base import MemoryStore
from entangle.store.executor import Executor

pytestmark = pytest.mark.slow

RNG = np.random.RandomState(0)
RECORDS = RNG.randn(16, 3).astype(np.float32), RNG.randint(2, size=16).astype(np.int32)
DATA = Data(RECORDS, RECORDS, RECORDS)
NETWORK = Network(nn.Dense(2))
MODELS = np.arange(3)
RECIPE = Recipe(Defense(), 2, 0.1, 4)


class Faulty(Procedure):
    def __call__(self, key, network, data, model):
        raise ZeroDivisionError


def fleet_of(curves_without=None):
    return Fleet(Assignment(0, 16, 16, 4), NETWORK, DATA, 2, 2, curves_without)


@pytest.fixture
def compilations():
    seen = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize(("width", "curves_without"), [(1, np.zeros(16, bool)), (2, None)])
def test_a_prepared_loop_compiles_nothing_more(compilations, width, curves_without):
    fleet = fleet_of(curves_without)
    fleet.width = width
    earlier = {"initial": fleet.run(procedures.Initialize(), "initial", MODELS, {})}
    compilations.clear()
    shapes = fleet.prepare(procedures.Train(RECIPE), earlier, lambda program: program.compile())
    assert len(compilations) == 3  # Its beginning, its steps and its end.
    trained = fleet.run(procedures.Train(RECIPE), "base", MODELS, earlier)
    assert len(compilations) == 3
    assert jax.tree.map(lambda a: (a.shape[1:], a.dtype), shapes) == jax.tree.map(
        lambda a: (a.shape[1:], a.dtype), trained
    )


def test_models_with_and_without_a_mask_share_a_query_that_reads_none(compilations):
    fleet = fleet_of()
    model = fleet.run(procedures.Initialize(), "initial", MODELS, {})
    mask = jax.tree.map(lambda weights: weights > 0, model["variables"]["params"])
    plain = fleet.run(Query(), "signals", MODELS, {"model": model})
    compilations.clear()
    masked = fleet.run(Query(), "signals", MODELS, {"model": model | {"mask": mask}})
    assert not compilations
    jax.tree.map(np.testing.assert_array_equal, masked, plain)
    assert QueryWeights(RECIPE).reads_mask()


def test_a_stage_that_cannot_be_traced_fails_after_the_work_before_it_is_stored():
    initial = Stage("initial", procedures.Initialize(), starts=Workload(NETWORK, None, DATA))
    faulty = Stage("signals", Faulty(), {"model": initial})
    store = MemoryStore()
    with pytest.raises(ZeroDivisionError):
        Executor(store, fleet_of(), range(3)).complete([("faulty", faulty)])
    assert store.missing(initial, range(3)) == []
