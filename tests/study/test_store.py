"""The store's lineage, on stages that a stand-in computes without JAX."""

import json

import numpy as np
import pytest

from entangle import UsageError
from entangle.audit.queries import Query
from entangle.engine.stages import Procedure, Stage, Workload
from entangle.store.blocks import GRADIENTS, Store
from entangle.store.executor import Executor

FIRST = Stage("first", Procedure(), starts=Workload(None, None, None))
SECOND = Stage("second", Procedure(), {"first": FIRST})
THIRD = Stage("third", Procedure(), {"second": SECOND})
QUERY = Stage("signals", Query(), {"model": FIRST})
MODELS = [0, 1, 2, 3]


class Adder:
    """A fleet whose first stage gives `start`, and whose others add one to what they need."""

    group_size = 2

    def __init__(self, start):
        self.start = start
        self.calls = []

    def on(self, network, data):
        return self

    def run(self, procedure, stream, models, earlier, watch):
        self.calls.append((stream, *models.tolist()))
        inputs = [results["x"] + 1 for results in earlier.values()]
        return {"x": inputs[0] if inputs else np.full((len(models), 50), float(self.start))}


def run(folder, start, goals=(THIRD, QUERY)):
    """What was computed, and the first goal's value for each model."""
    fleet = Adder(start)
    runner = Executor(Store(folder), fleet, MODELS)
    runner.complete([("", goal) for goal in goals])
    return set(fleet.calls), runner.results(goals[0])["x"][:, 0].tolist()


def damage(folder, stage, *, visibly=True):
    """Damages the block of models 2 and 3. A file of the same size fails only when it is read."""
    (path,) = (folder / stage.key).glob("models-0002-*/arrays.npz")
    path.write_bytes(b"" if visibly else path.read_bytes()[::-1])


@pytest.fixture(params=["with digests", "without"])
def store(request, tmp_path, forget_digests):
    assert run(tmp_path, 0)[1] == [2, 2, 2, 2]
    if request.param == "without":
        forget_digests(tmp_path)
    return tmp_path


def test_an_undamaged_store_computes_nothing(store):
    assert run(store, 10) == (set(), [2, 2, 2, 2])


def test_dependents_follow_a_block_that_comes_out_different(store):
    damage(store, FIRST)
    calls, values = run(store, 10)
    assert values == [2, 2, 12, 12]
    assert calls == {(kind, 2, 3) for kind in ("first", "second", "third", "signals")}
    assert run(store, 20) == (set(), values)


def test_dependents_stay_if_it_comes_out_the_same(store):
    kept = set(store.glob("*/models-*")) - set(store.glob("first-*/models-0002-*"))
    damage(store, FIRST)
    calls, values = run(store, 0)
    assert values == [2, 2, 2, 2]
    assert {kind for kind, *_ in calls} - {"signals"} == {"first"}
    assert kept < set(store.glob("*/models-*"))
    assert run(store, 10) == (set(), values)


def test_dependents_follow_even_if_another_run_made_the_repair(store):
    damage(store, FIRST)
    run(store, 10, goals=[FIRST])
    assert run(store, 20)[1] == [2, 2, 12, 12]


def test_damage_that_a_new_stage_finds_reaches_the_older_ones(store):
    damage(store, FIRST, visibly=False)
    assert run(store, 10, goals=[THIRD, Stage("new", Procedure(), {"first": FIRST})])[1][2] == 12


def test_damaged_outputs_vouch_for_nothing(store):
    damage(store, FIRST)
    damage(store, QUERY, visibly=False)
    assert run(store, 10)[1] == [2, 2, 12, 12]


def test_a_read_only_store_counts_outdated_blocks_and_keeps_them(store):
    damage(store, FIRST)
    run(store, 10, goals=[FIRST])
    before = set(store.rglob("*"))
    assert Store(store, read_only=True).missing(SECOND, MODELS) == [2, 3]
    assert set(store.rglob("*")) == before


def test_the_first_gradient_is_trusted_and_no_other(tmp_path):
    assert not Store(tmp_path).adopt(FIRST, "forward", "a")
    run(tmp_path, 0)
    assert Store(tmp_path, read_only=True).adopt(FIRST, "forward", "b")
    assert not (tmp_path / GRADIENTS).exists()
    offers = ("forward", "a"), ("forward", "b"), ("another", "b"), ("forward", "a")
    assert [Store(tmp_path).adopt(FIRST, *offer) for offer in offers] == [True, False, True, True]


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"format": 1, "gradients": 3}'])
def test_a_damaged_record_of_gradients_vouches_for_nothing(tmp_path, text):
    (tmp_path / FIRST.key).mkdir()
    (tmp_path / GRADIENTS).write_text(text)
    assert not Store(tmp_path).adopt(FIRST, "forward", "a")


def test_a_newer_record_of_gradients_is_refused(tmp_path):
    (tmp_path / FIRST.key).mkdir()
    (tmp_path / GRADIENTS).write_text(json.dumps({"format": 999, "gradients": {}}))
    with pytest.raises(UsageError, match="newer Entangle"):
        Store(tmp_path).adopt(FIRST, "forward", "a")
