"""Masks by neuron and by layer, partial rewinds, and all of those on sharded arrays."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding

import entangle

TRACED = jax.jit(entangle.top_fraction)
SCORES = {
    "first": {"kernel": np.array([[9.0, 4, 0], [-7, 4, 1]]), "bias": np.array([0.0, 0, 8])},
    "norm": {"scale": np.array([50.0, 60, 70]), "bias": np.array([1.0, 2, 80])},
    "second": {"kernel": np.array([[2.0], [3], [4]])},
}


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def listed(mask):
    return [np.asarray(leaf, int).tolist() for leaf in jax.tree.leaves(mask)]


@pytest.mark.parametrize(
    ("count", "first", "second"),
    [
        (0, [0, 0, 0], 0),
        (1, [0, 1, 0], 0),
        (3, [0, 1, 0], 0),
        (4, [0, 1, 0], 1),
        (18, [1, 1, 1], 1),
    ],
)
def test_neurons_are_taken_whole_until_they_hold_the_share(count, first, second):
    # Their means are 1, 4 and 0.5, and then 3. Each has three weights.
    mask = entangle.top_fraction(SCORES, count / 18, granularity="neuron")
    assert listed(mask) == [first, [first] * 2, [0] * 3, [0] * 3, [[second]] * 3]


def test_each_layer_gives_the_same_share():
    mask = entangle.top_fraction(SCORES, 1 / 3, granularity="layer")
    first = [[0, 0, 1], [[1, 1, 0], [0, 0, 0]]]
    assert listed(mask) == [*first, [0, 0, 1], [0, 0, 1], [[0], [0], [1]]]


@pytest.mark.parametrize("granularity", ["neuron", "layer"])
def test_an_nnx_state_gets_the_mask_of_a_dict(granularity):
    state = nnx.State(jax.tree.map(nnx.Param, SCORES))
    mask = entangle.top_fraction(state, 1 / 3, granularity=granularity)
    assert listed(mask) == listed(entangle.top_fraction(SCORES, 1 / 3, granularity=granularity))


@pytest.mark.parametrize(
    ("scores", "granularity", "message"),
    [
        (SCORES, "neurons", "Did you mean 'neuron'"),
        (np.ones(3), "neuron", "no array has several axes"),
        ({"fc.weight": np.ones((2, 3))}, "neuron", "laid out as on the hub"),
    ],
)
def test_a_granularity_that_does_not_fit_is_refused(scores, granularity, message):
    with pytest.raises(entangle.UsageError, match=message):
        entangle.top_fraction(scores, 0.5, granularity=granularity)


@given(st.lists(st.sampled_from([0, 1, 2, -np.inf]), min_size=10, max_size=10), st.integers(0, 10))
def test_traced_scores_give_the_head_of_a_stable_sort(values, count):
    scores = np.float32(values)
    mask = TRACED([scores[:6].reshape(2, 3), scores[:0], scores[6:9], scores[9]], count / 10)
    assert set(np.flatnonzero(flat(mask))) == set(np.argsort(-scores, stable=True)[:count])


@given(st.lists(st.integers(0, 2), min_size=11, max_size=11), st.integers(0, 17))
def test_tied_neurons_go_in_order(values, count):
    wide = np.float32(values[:8]).reshape(4, 2)
    narrow = np.tile(np.float32(values[8:]), (3, 1))
    mask = entangle.top_fraction([wide, narrow], count / 17, granularity="neuron")
    order = np.argsort(-np.r_[wide.mean(0), narrow.mean(0)], stable=True)
    sizes = np.array([4, 4, 3, 3, 3])[order]
    expected = order[np.cumsum(sizes) - sizes < count]
    assert set(np.flatnonzero(np.r_[mask[0][0], mask[1][0]])) == set(expected)


def test_a_distance_goes_part_of_the_way_and_is_exact_at_its_ends():
    now = {"n": np.array([7]), "w": np.float32([1e8, 6, 5])}
    then = {"n": np.array([1]), "w": np.float32([1, 2, 1])}
    mask = {"n": True, "w": np.array([True, True, False])}
    moved = jax.vmap(lambda d: entangle.rewind(now, then, mask, distance=d))(np.r_[0, 0.25, 1])
    assert moved["w"].tolist() == [[1e8, 6, 5], [7.5e7, 5, 5], [1, 2, 5]]
    assert moved["n"].tolist() == [[7], [7], [1]]
    with pytest.raises(entangle.UsageError, match="distance is 2"):
        entangle.rewind(now, then, mask, distance=2)


SPECS = {
    "a": {"kernel": jax.P("x", None), "bias": jax.P("x")},
    "b": {"kernel": jax.P(None, "x"), "bias": jax.P()},
    "c": {"scale": jax.P("x")},
}


def sharded(kind):
    """Scores with many ties, on the host and on a mesh."""
    rng = np.random.RandomState(0)
    shapes = {"kernel": (64, 32), "bias": (32,), "scale": (32,)}
    plain = {n: {k: np.float32(rng.randint(3, size=shapes[k])) for k in SPECS[n]} for n in SPECS}
    mesh = jax.make_mesh((2,), ("x",), axis_types=(kind,))
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), SPECS)
    return plain, jax.device_put(plain, shardings), mesh


def assert_sharded_alike(tree, like):
    for leaf, other in zip(jax.tree.leaves(tree), jax.tree.leaves(like), strict=True):
        assert leaf.sharding.is_equivalent_to(other.sharding, leaf.ndim)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("granularity", ["weight", "neuron", "layer"])
def test_sharded_scores_give_the_same_mask_and_stay_where_they_are(kind, granularity):
    plain, scores, _ = sharded(kind)

    def choose(scores):
        return entangle.top_fraction(scores, 0.4, granularity=granularity)

    mask = choose(scores)
    assert listed(mask) == listed(choose(plain))
    assert_sharded_alike(mask, scores)
    if granularity == "weight":
        order = np.argsort(-flat(plain), stable=True)
        assert set(np.flatnonzero(flat(mask))) == set(order[: round(0.4 * len(order))])
    program = jax.jit(choose).lower(scores).compile().as_text()
    shapes = re.findall(r"\b(?:pred|[fsu]\d+)\[([\d,]+)\]", program)
    # No array on a device is larger than its half of a kernel.
    assert max(np.prod(list(map(int, shape.split(",")))) for shape in shapes) == 64 * 32 // 2


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "is_set"), [(AxisType.Explicit, True), (AxisType.Auto, False)])
def test_sharded_weights_are_rewound_and_frozen_in_place(kind, is_set):
    plain, params, mesh = sharded(kind)
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        mask = entangle.top_fraction(params, 0.4, granularity="neuron")

        @jax.jit
        def step(params, mask):
            zeros = jax.tree.map(jnp.zeros_like, params)
            start, optimizer = entangle.rewind_finetune(
                optax.sgd(0.25, momentum=0.9), params, zeros, mask, distance=0.5
            )
            updates, _ = optimizer.update(params, optimizer.init(start), start)
            return optax.apply_updates(start, updates)

        after = step(params, mask)
    assert_sharded_alike(after, params)
    np.testing.assert_array_equal(flat(after), np.where(flat(mask), 0.5, 0.75) * flat(plain))
