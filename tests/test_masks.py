import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import entangle


def bits(array):
    return np.asarray(array, np.float32).view(np.uint32).tolist()


def optimize(optimizer, params, steps=3):
    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(jax.tree.map(jnp.cos, params), state, params)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for _ in range(steps):
        params, state = step(params, state)
    return params


VALUES = st.sampled_from([0.0, -0.0, 1.0, -1.0, np.inf, -np.inf]) | st.floats(
    -1e6, 1e6, width=32, allow_subnormal=False
)


@given(st.lists(VALUES, min_size=10, max_size=10), st.floats(0, 1))
def test_top_fraction_is_the_head_of_a_stable_sort(values, rate):
    flat = np.array(values, np.float32)
    mask = entangle.top_fraction({"a": flat[:6].reshape(2, 3), "b": [flat[6:9], flat[9]]}, rate)
    chosen = np.flatnonzero(np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(mask)]))
    assert set(chosen) == set(np.argsort(-flat, stable=True)[: round(rate * 10)])


@pytest.mark.parametrize(("rate", "count"), [(0.25, 2), (0.0, 0), (1.0, 8)])
def test_equal_scores_give_an_exact_count(rate, count):
    for choose in (entangle.top_fraction, jax.jit(entangle.top_fraction)):
        assert choose(jnp.ones(8), rate).tolist() == [True] * count + [False] * (8 - count)


def test_nan_ranks_below_everything():
    mask = entangle.top_fraction(jnp.array([jnp.nan, -jnp.inf, 1.0]), 2 / 3)
    assert mask.tolist() == [False, True, True]


@pytest.mark.parametrize("transform", [jax.vmap, jax.pmap])
def test_rates_can_be_mapped(transform):
    masks = transform(lambda rate: entangle.top_fraction(jnp.arange(10.0), rate))(np.r_[0.1, 0.7])
    assert masks.sum(1).tolist() == [1, 7]


@pytest.mark.parametrize("rate", [-0.1, 5, float("nan")])
def test_a_rate_outside_the_unit_interval_is_refused(rate):
    with pytest.raises(entangle.UsageError, match="from 0 to 1"):
        entangle.top_fraction(jnp.ones(3), rate)


@pytest.mark.parametrize(
    "inner",
    [
        optax.adamw(0.1, weight_decay=0.1),
        optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1, momentum=0.9)),
        optax.noisy_sgd(0.1, key=0),
    ],
)
def test_frozen_weights_keep_their_bits(inner):
    params = jnp.array([1.0, -0.0, 0.0, 1.0])
    after = optimize(entangle.freeze(inner, jnp.array([True, True, True, False])), params)
    assert bits(after[:3]) == bits(params[:3])
    assert after[3] != 1


def test_free_weights_train_as_if_the_frozen_ones_were_not_there():
    inner = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.1, momentum=0.9))
    frozen = entangle.freeze(inner, jnp.array([True, False]))
    assert optimize(frozen, jnp.array([0.1, 1.0]))[1] == optimize(inner, jnp.array([1.0]))[0]


def test_a_wholly_frozen_subtree_costs_no_state():
    params = {"body": {"w": jnp.ones(100)}, "head": jnp.ones(2)}
    optimizer = entangle.freeze(optax.adamw(0.1), {"body": True, "head": jnp.array([True, False])})
    assert max(leaf.size for leaf in jax.tree.leaves(optimizer.init(params))) == 2
    after = optimize(optimizer, params)
    assert (after["body"]["w"] == 1).all()
    assert (after["head"] == 1).tolist() == [True, False]


@pytest.mark.parametrize(("train", "expected"), [("rest", [0.0, 4.0]), ("critical", [-1.0, 5.0])])
@pytest.mark.parametrize("transform", [jax.vmap, jax.pmap])
def test_rewind_finetune_trains_the_chosen_side(train, expected, transform):
    def one_step(mask):
        params, optimizer = entangle.rewind_finetune(
            optax.sgd(1.0), jnp.full(2, 5.0), jnp.zeros(2), mask, train=train
        )
        updates, _ = optimizer.update(jnp.ones(2), optimizer.init(params), params)
        return optax.apply_updates(params, updates)

    after = transform(one_step)(np.array([[True, False], [False, True]]))
    assert after.tolist() == [expected, expected[::-1]]


@pytest.mark.parametrize(
    ("initial", "mask", "message"),
    [
        ({"v": np.ones(2)}, {"w": np.ones(2, bool)}, "only one of them has 'v'"),
        ({"w": np.ones(1)}, {"w": np.ones(2, bool)}, r"'w' has shape \(1,\)"),
        ({"w": np.ones(2)}, {"w": np.ones(2)}, "must be boolean"),
    ],
)
def test_mismatched_pytrees_are_named(initial, mask, message):
    with pytest.raises(entangle.UsageError, match=message):
        entangle.rewind({"w": np.ones(2)}, initial, mask)


def test_freeze_names_a_mismatched_mask():
    with pytest.raises(entangle.UsageError, match="mask does not match"):
        entangle.freeze(optax.sgd(1.0), {"v": np.ones(2, bool)}).init({"w": jnp.ones(2)})


def test_a_traced_rate_is_clipped_and_rounds_to_the_nearest_count():
    rates = np.array([-0.5, 0.04, 0.06, 0.24, 0.26, 0.97, 1e9])
    masks = jax.vmap(lambda rate: entangle.top_fraction(jnp.arange(10.0), rate))(rates)
    assert masks.sum(1).tolist() == [0, 0, 1, 2, 3, 10, 10]


@pytest.mark.parametrize(("rate", "picked"), [(0.5, 2), (1.0, 4)])
def test_an_integer_parameter_is_neither_picked_nor_counted(rate, picked):
    params = {"order": jnp.arange(100), "w": jnp.ones(4)}
    mask = entangle.top_fraction(entangle.random_scores(jax.random.key(0), params), rate)
    assert (mask["order"].shape, mask["order"].sum(), mask["w"].sum()) == ((100,), 0, picked)


@pytest.mark.parametrize("kind", [int, bool])
def test_scores_that_are_whole_numbers_are_still_ranked(kind):
    assert entangle.top_fraction(jnp.array([0, 1], kind), 0.5).tolist() == [False, True]


def test_no_optimizer_moves_an_integer_parameter():
    params = {"seed": jnp.array([2**30 + 1]), "w": jnp.array([2.0, 2.0])}
    mask = {"seed": jnp.array([False]), "w": jnp.array([True, False])}
    optimizer = entangle.freeze(optax.adamw(0.5, weight_decay=0.25), mask)

    @jax.jit
    def step(params):
        gradient = jax.grad(lambda p: p["w"].sum(), allow_int=True)(params)
        updates, _ = optimizer.update(gradient, optimizer.init(params), params)
        return optax.apply_updates(params, updates)

    assert step(params)["seed"].tolist() == [2**30 + 1]
    # Adam's first step has the size of its rate, and the decay takes 0.5 × 0.25 × 2 more.
    assert step(params)["w"].tolist() == pytest.approx([2, 1.25], abs=1e-4)
