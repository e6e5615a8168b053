"""Curves are read beside training, and neither changes the other."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

from entangle import procedures
from entangle.audit.splits import Assignment
from entangle.defenses import Defense
from entangle.engine import chunks, curves
from entangle.engine.fleet import Fleet
from entangle.engine.stages import Data
from entangle.engine.train import Recipe
from entangle.models.network import Network
from entangle.store import snapshots

RNG = np.random.RandomState(0)
POOL = RNG.randn(192, 4).astype(np.float32), RNG.randint(3, size=192).astype(np.int32)
TEST = RNG.randn(20, 4).astype(np.float32), RNG.randint(3, size=20).astype(np.int32)
ROLES = Assignment(0, 192, 20, 6)
MODELS = np.arange(3)
NO_CANARIES = np.zeros(192, bool)
NETWORK = Network(nn.Dense(3))
#: Four steps an epoch, at a constant rate, so that a shorter run is the start of a longer one.
RECIPE = Recipe(Defense(), 3, 0.1, 24, momentum=0.9, cuts=())


def trained(epochs=3, canaries=NO_CANARIES, devices=2, test=TEST, **watch):
    fleet = Fleet(ROLES, NETWORK, Data(POOL, TEST, test), devices, 1, canaries)
    earlier = {"initial": fleet.run(procedures.Initialize(), "initial", MODELS, {})}
    kept = []
    procedure = procedures.Train(RECIPE.replace(epochs=epochs))
    watching = chunks.Watch(keep_curves=kept.append, **watch)
    return fleet.run(procedure, "base", MODELS, earlier, watching), kept


def assert_same(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


@pytest.mark.slow
def test_each_reading_is_that_of_the_model_after_so_many_epochs():
    _, (read,) = trained()
    members = np.array([np.flatnonzero(flags) for flags in ROLES.members(MODELS)])
    rows = curves.sample_rows(MODELS, members, NO_CANARIES, 20)[:, :, : 96 // 32]
    for epoch in range(4):
        params = trained(epoch, canaries=None)[0]["variables"]["params"]
        for model in MODELS:
            for place, (inputs, labels) in enumerate((POOL, TEST)):
                own = rows[model, place]
                logits = inputs[own] @ params["kernel"][model] + params["bias"][model]
                loss = -log_softmax(logits, 1)[range(3), labels[own]].sum()
                expected = loss, (logits.argmax(1) == labels[own]).sum(), 3, 3
                np.testing.assert_allclose(read[model, epoch, :, place], expected, rtol=1e-5)


@pytest.mark.slow
def test_neither_reading_nor_the_test_set_changes_a_weight():
    plain, kept = trained(canaries=None)
    assert kept == trained(epochs=0)[1] == []
    assert_same(trained()[0], plain)
    assert_same(trained(test=(TEST[0] * np.nan, TEST[1]))[0], plain)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 4, 5])
def test_chunks_devices_and_resuming_change_no_curve(size, monkeypatch, tmp_path):
    expected = trained()
    monkeypatch.setattr(chunks.Pace, "learn", lambda self, *_: setattr(self, "steps", size))
    monkeypatch.setattr(chunks, "SECONDS_BETWEEN_SNAPSHOTS", 0)
    saved = []
    assert_same(trained(devices=1, save=saved.append), expected)
    sources = {model: [] for model in range(3)}
    for snapshot in saved:
        snapshots.write(tmp_path, snapshot._asdict(), sources)
        assert_same(trained(resume=chunks.Snapshot(**snapshots.read(tmp_path, sources))), expected)


@pytest.mark.slow
def test_a_snapshot_without_curves_resumes_and_gives_the_later_epochs(monkeypatch, tmp_path):
    weights, (whole,) = trained()
    monkeypatch.setattr(chunks.Pace, "learn", lambda self, *_: setattr(self, "steps", 5))
    monkeypatch.setattr(chunks, "SECONDS_BETWEEN_SNAPSHOTS", 0)
    saved = []
    trained(canaries=None, save=saved.append)
    sources = {model: [] for model in range(3)}
    snapshots.write(tmp_path, {"step": 6, "steps": 12, "arrays": saved[2].arrays}, sources)
    resumed, (read,) = trained(resume=chunks.Snapshot(**snapshots.read(tmp_path, sources)))
    assert_same((resumed, read[:, 2:]), (weights, whole[:, 2:]))
    assert not read[:, :2].any()


@pytest.mark.slow
def test_more_epochs_than_a_chunk_can_hold_need_no_other_program(caplog):
    trained()
    with jax.log_compiles():
        _, (read,) = trained(epochs=1500)
    assert "Compiling" not in caplog.text
    assert (read[:, :, -1] == 3).all()


@pytest.mark.parametrize("batch_size", [1, 8])
def test_a_text_counts_by_its_tokens_without_prompts_or_padding(batch_size):
    class Logits:
        def apply(self, variables, inputs):
            return inputs

    logits = np.log(np.tile(np.float32([0.75, 0.25]), (4, 3, 1)))
    targets = np.int32([[0, 0, 1], [-3, 0, -1], [1, -1, -1], [1, 1, -1]])
    read = jax.jit(lambda *records: curves.read(Logits(), {}, records, batch_size))(logits, targets)
    expected = [[3 * np.log(4 / 3) + np.log(4), 3 * np.log(4)], [3, 0], [4, 3], [2, 2]]
    np.testing.assert_allclose(read, expected, rtol=1e-6)


@given(st.integers(0, 99), st.integers(1, 30))
def test_a_sample_is_of_the_model_s_own_members_with_canaries_last(model, tests):
    members = np.arange(0, 40, 2)
    is_canary = np.arange(40) % 3 == 0
    own, held_out = curves.sample_rows(np.array([model]), members[None], is_canary, tests)[0]
    assert len(set(own) & set(members)) == len(set(held_out) & set(range(tests))) == min(tests, 20)
    assert is_canary[own].tolist() == [place >= 13 for place in range(len(own))]
    among = curves.sample_rows(np.array([7, model]), np.stack([members] * 2), is_canary, tests)
    assert among[1, 0].tolist() == own.tolist()
