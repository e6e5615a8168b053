"""What every `Method` must do."""

import inspect

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import entangle
from entangle import scenarios
from entangle.engine.fleet import Fleet
from entangle.plan import planner
from entangle.plan.arm import Method
from entangle.plan.planner import OutsideEstimator
from entangle.store.base import MemoryStore
from entangle.store.executor import Executor
from entangle.study.run import checked_plan

pytestmark = pytest.mark.slow

METHODS = planner.METHODS | scenarios.METHODS


def descendants(kind):
    return {each for child in kind.__subclasses__() for each in {child, *descendants(child)}}


def test_every_implementation_is_covered():
    kinds = {kind for kind in descendants(Method) if not inspect.isabstract(kind)}
    assert {type(method) for method in METHODS.values()} | {OutsideEstimator} == kinds


@pytest.mark.parametrize("procedure", [*METHODS, LogisticRegression(C=100)], ids=str)
def test_its_model_can_be_queried_and_depends_on_its_members_alone(config, procedure):
    config.arms = {"any": entangle.arm(procedure)}
    if procedure == "del":
        config.audit.forget = 0.1
        config.arms.any.forget = True
    study = checked_plan(config)
    model, shared = study.arms["any"].model, study.base_model.initial.workload
    assert model.key == checked_plan(config).arms["any"].model.key

    def run():
        fleet = Fleet(study.assignment, shared.network, shared.data, 1, 1)
        executor = Executor(MemoryStore(), fleet, [0])
        return executor.results(study.readings.stages(model)[0])["pool"][0]

    before, is_member = run(), study.assignment.members(np.arange(1))[0]
    assert before[is_member].mean() > before[~is_member].mean()
    shared.data.pool[0][~is_member] = shared.data.test[0][:] = 0
    np.testing.assert_array_equal(run()[is_member], before[is_member])
