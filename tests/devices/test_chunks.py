"""Training that is cut into chunks, stopped and resumed ends with the same weights."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from entangle import procedures, rewinding
from entangle.audit.splits import Assignment
from entangle.defenses import DPSGD, Defense
from entangle.engine import chunks
from entangle.engine.devices import Mapper
from entangle.engine.fleet import Fleet, model_key, stream_number
from entangle.engine.stages import Data, in_rounds
from entangle.engine.train import Recipe
from entangle.models.network import Network

pytestmark = pytest.mark.slow


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(not train)(nn.Dense(5)(x))
        return nn.Dense(3)(nn.Dropout(0.2, deterministic=not train)(x))


def noisy_adam(schedule):
    """Its state holds a random key."""
    return optax.chain(optax.add_noise(0.01, 0.5, key=jax.random.key(1)), optax.adam(schedule))


RNG = np.random.RandomState(0)
RECORDS = RNG.randn(24, 4).astype(np.float32), RNG.randint(3, size=24).astype(np.int32)
DATA, ROLES, MODELS = Data(RECORDS, RECORDS, RECORDS), Assignment(0, 24, 24, 6), np.arange(3)
NETWORK, LINEAR = Network(Net()), Network(nn.Dense(3))
RECIPE = Recipe(Defense(), 3, 0.1, 3, momentum=0.9)
#: Each with its number of steps. A model has 12 members, and a teacher has 8.
LOOPS = {
    "train": (NETWORK, procedures.Train(Recipe(Defense(), 3, 0.1, 3, noisy_adam)), 12),
    "private": (LINEAR, procedures.Train(RECIPE.replace(defense=DPSGD(noise=1.0))), 12),
    "rewind": (NETWORK, rewinding.Rewind(RECIPE, 7), 12),
    "teachers": (NETWORK, procedures.LabelByFolds(RECIPE, 3), 3 * (3 * 2 + 1)),
}


def prepared(name, per_device=1):
    network, procedure, steps = LOOPS[name]
    fleet = Fleet(ROLES, network, DATA, 2, per_device)
    earlier = {"initial": fleet.run(procedures.Initialize(), "initial", MODELS, {})}
    if name == "rewind":
        base = jax.tree.map(lambda weights: weights + 0.1, earlier["initial"])
        earlier |= {"base": base, "ranking": base["variables"]["params"]}
    return fleet, procedure, steps, earlier


@pytest.fixture
def in_fives(monkeypatch):
    """Chunks end inside epochs and folds, and each is followed by a snapshot."""
    monkeypatch.setattr(chunks.Pace, "learn", lambda self, *_: setattr(self, "steps", 5))
    monkeypatch.setattr(chunks, "SECONDS_BETWEEN_SNAPSHOTS", 0)


@jax.jit
def visits(first, last):
    def run(index, start, stop, seen):
        return jax.lax.fori_loop(start, stop, lambda i, seen: seen.at[index, i].add(1), seen)

    return in_rounds(run, 4, first, last, np.zeros((5, 4), int)).ravel()


@given(st.integers(0, 20), st.integers(0, 20))
def test_each_step_of_a_range_is_taken_once(a, b):
    first, last = sorted((a, b))
    assert visits(first, last).tolist() == [int(first <= step < last) for step in range(20)]


@pytest.mark.parametrize("name", LOOPS)
def test_any_chunks_and_any_snapshot_end_as_one_call_does(name, in_fives):
    (fleet, procedure, steps, earlier), saved, shares = prepared(name), [], []
    found = fleet.run(procedure, "base", MODELS, earlier, chunks.Watch(shares.append, saved.append))
    assert [(s.step, s.steps) for s in saved] == [(s, steps) for s in (0, *range(1, steps, 5))]
    assert (shares == sorted(shares), shares[-1]) == (True, 1)
    for snapshot in saved[1:]:
        again = fleet.run(procedure, "base", MODELS, earlier, chunks.Watch(resume=snapshot))
        jax.tree.map(np.testing.assert_array_equal, again, found)

    rows = [np.flatnonzero(flags(MODELS)[2]) for flags in (ROLES.members, ROLES.known)]
    data = DATA._replace(member_rows=rows[0], reference_rows=rows[1])
    key, own = model_key(0, 2, stream_number("base")), jax.tree.map(lambda a: a[2], earlier)
    whole = jax.jit(lambda own: procedure(key, LOOPS[name][0], data, **own))(own)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a[2], b, atol=1e-5), found, whole)


def test_it_goes_on_from_a_snapshot_but_not_from_one_of_another_shape(in_fives):
    (fleet, procedure, steps, earlier), saved = prepared("private"), []
    found = fleet.run(procedure, "base", MODELS, earlier, chunks.Watch(save=saved.append))
    zeros = [np.zeros_like(array) for array in saved[0].arrays]

    def resumed(*fields):
        watch = chunks.Watch(resume=chunks.Snapshot(*fields))
        return fleet.run(procedure, "base", MODELS, earlier, watch)

    assert not any(map(np.any, jax.tree.leaves(resumed(steps, steps, zeros))))
    jax.tree.map(np.testing.assert_array_equal, resumed(steps, steps, zeros[1:]), found)


def test_running_out_of_memory_in_mid_loop_loses_nothing(in_fives, monkeypatch):
    (fleet, procedure, _, earlier), saved = prepared("private", per_device=2), []
    expected, in_waves = fleet.run(procedure, "base", MODELS, earlier), Mapper._in_waves

    def limited(self, *arguments):
        if self.width > 1 and len(saved) == 2:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return in_waves(self, *arguments)

    monkeypatch.setattr(Mapper, "_in_waves", limited)
    fleet.width = 2
    found = fleet.run(procedure, "base", MODELS, earlier, chunks.Watch(save=saved.append))
    assert fleet.width == 1
    jax.tree.map(lambda *both: np.testing.assert_allclose(*both, atol=1e-5), found, expected)


@pytest.mark.parametrize(("seconds_a_step", "expected"), [(1 / 4096, 4096), (0.25, 4), (9, 1)])
def test_the_pace_settles_at_a_second_a_chunk(seconds_a_step, expected):
    pace = chunks.Pace()
    for _ in range(3):
        pace.learn(pace.steps, pace.steps * seconds_a_step)
    assert pace.steps == expected
