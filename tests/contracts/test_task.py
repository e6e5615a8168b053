"""What every `Task` must do."""

import functools
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from entangle.audit import splits
from entangle.audit.splits import Assignment
from entangle.data.arrays import from_arrays
from entangle.data.texts.reader import Texts
from entangle.data.texts.records import as_texts
from entangle.models import MODELS
from entangle.models.network import Network
from entangle.report.wording import MEASURES
from entangle.results import ERRORS
from entangle.stats.intervals import Estimate, Resamples
from entangle.tasks import Task, Tokenizing, task_for
from entangle.tasks.classification import mislabeled
from entangle.tasks.prediction import Prediction
from entangle.tasks.utility import Sample

rng = np.random.RandomState(0)
SOURCES = {
    "features": from_arrays(rng.randn(60, 4), np.arange(60) % 3),
    "images": from_arrays(rng.randint(0, 256, (60, 8, 8, 1), np.uint8), np.arange(60) % 3),
    "regression": from_arrays(rng.randn(60, 4), rng.randn(60), regression=True),
    "texts": Texts([f"text {number} of sixty" for number in range(60)], list(range(60))),
    "labeled texts": as_texts(([f"text {n} of sixty" for n in range(60)], np.arange(60) % 3)),
}
TASKS = {kind: task_for(found, lambda: Tokenizing(16, None)) for kind, found in SOURCES.items()}
every_task = pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)


def descendants(kind):
    return {each for child in kind.__subclasses__() for each in {child} | descendants(child)}


def test_every_implementation_is_covered():
    assert {type(task) for task in TASKS.values()} == descendants(Task) - {Prediction}
    assert [task.kind for task in TASKS.values()] == list(TASKS)


@every_task
def test_its_signal_falls_as_its_loss_rises_and_gives_every_measure(task):
    choice = task.model(SimpleNamespace(name=None, pretrained=None))
    network = Network(MODELS[choice.name](classes=task.outputs, **choice.options))
    inputs, targets = records = task.dataset.inputs[:4], task.dataset.labels[:4]

    @jax.jit
    def read():
        variables = network.init(jax.random.key(0), inputs)
        outputs = network.apply(variables, inputs)
        loss = jax.vmap(task.example_loss)(outputs, targets)
        return outputs, loss, task.read_model(network, variables, records)

    outputs, loss, found = jax.device_get(read())
    assert np.argsort(found.signal[:, 0]).tolist() == np.argsort(-loss).tolist()
    if isinstance(task, Prediction):
        close = functools.partial(np.testing.assert_allclose, atol=1e-4)
        jax.tree.map(close, task.read_outputs(outputs, targets), found)
    average = Resamples.draw(0, np.zeros(1), 4, 10).mean
    measured = task.utility(
        {"test": Sample(found.repeated(1), targets, np.ones((1, 4), bool), average)}
    )
    assert list(measured) == [f"test_{each.name}" for each in task.utilities]


@every_task
def test_a_worse_model_has_a_cost_and_the_report_agrees_on_the_direction(task):
    for utility in task.utilities:
        better, worse = (Estimate(value, np.full(2, value)) for value in (0.9, 0.8))
        assert utility.name in MEASURES
        if utility.name in ERRORS:
            better, worse = worse, better
        assert utility.cost(better, worse).value > 0 == utility.cost(worse, worse).value


@every_task
def test_exactly_the_canaries_are_changed_and_never_in_the_source(task):
    split, before = splits.split(0, 60, 0.6, 0.2, None, 5), task.dataset.labels.copy()
    options = SimpleNamespace(
        utility=None, attacks=("loss",), candidates=3, label_only=False, white_box=False
    )
    planted = task.readings(split, Assignment.of(0, split, 0.2), options).data
    changed = (planted.pool[1] != before[split.pool]).reshape(len(split.pool), -1).any(1)
    assert changed.tolist() == split.is_canary.tolist()
    assert (task.dataset.labels == before).all()
    assert (planted.test[1] == before[split.test]).all()


@every_task
def test_it_tells_its_records_apart_and_aligns_them_with_themselves(task):
    assert not splits.has_twin(task.contents).any()
    assert len(task.captions(np.array([3, 1]))) == 2
    assert task.in_terms_of(task.answers)[0].fingerprint == task.fingerprint
    for table in task.features((task.dataset.inputs, task.dataset.labels)):
        assert (table.ndim, len(table), np.isfinite(table).all()) == (2, 60, True)
    assert task.doubts(splits.split(0, 60, 0.6, 0.2, None, 0)) == []


@given(st.integers(0, 2**31 - 1), st.integers(2, 9), st.integers(0, 30))
def test_a_mislabeled_record_always_gets_another_class(seed, classes, count):
    labels = np.arange(30) % classes
    found = mislabeled(seed, labels, count, classes)
    assert (found != labels).tolist() == [True] * count + [False] * (30 - count)
    assert set(found) <= set(range(classes))
