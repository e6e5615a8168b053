"""Muon, alone and with frozen weights."""

import hypothesis
import jax
import numpy as np
import optax
import pytest
from hypothesis import strategies

import entangle
from entangle.audit.weights import alignment
from entangle.numerics.muon import muon, orthogonalized
from entangle.study.run import checked_plan


def by_svd(step):
    """Three rounds of the published polynomial, on the singular values themselves."""
    left, values, right = np.linalg.svd(step.reshape(-1, step.shape[-1]), full_matrices=False)
    values = values / np.linalg.norm(values)
    for _ in range(3):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return (left * values @ right).reshape(step.shape)


def after_steps(optimizer, params, gradients):
    @jax.jit
    def step(params, state, gradient):
        updates, state = optimizer.update(gradient, state, params)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for gradient in gradients:
        params, state = step(params, state, gradient)
    return jax.device_get(params)


@hypothesis.given(
    strategies.sampled_from([(5, 3), (3, 5), (4, 1), (3, 3, 2, 4)]),
    strategies.integers(0, 1000),
    strategies.sampled_from([1e-6, 1.0, 1e6]),
)
def test_only_the_singular_values_change_whatever_the_scale(shape, seed, scale):
    step = np.random.RandomState(seed).randn(*shape)
    found = jax.jit(orthogonalized)(np.float32(scale * step))
    np.testing.assert_allclose(found, by_svd(step), atol=1e-4)


def test_a_matrix_without_a_gradient_stays_put():
    assert not jax.jit(orthogonalized)(np.zeros((4, 1), np.float32)).any()


def test_vectors_take_nesterov_steps_and_matrices_orthogonalized_ones():
    rng = np.random.RandomState(0)
    start, *gradients = ({"bias": rng.randn(3), "kernel": rng.randn(5, 3)} for _ in range(4))
    found = after_steps(muon(0.1, momentum=0.6, weight_decay=0.2), start, gradients)
    for name, shaped, decay in ("bias", np.asarray, 0), ("kernel", by_svd, 0.2):
        weights = start[name]
        velocity = 0
        for gradient in gradients:
            velocity = 0.6 * velocity + gradient[name]
            weights = weights - 0.1 * (shaped(gradient[name] + 0.6 * velocity) + decay * weights)
        np.testing.assert_allclose(found[name], weights, atol=1e-5)


def test_frozen_weights_stay_bit_for_bit_and_play_no_part_in_the_others_steps():
    rng = np.random.RandomState(0)
    start, *gradients = rng.randn(4, 3, 3, 2, 4).astype(np.float32)
    frozen = rng.rand(*start.shape) < 0.3
    optimizer = entangle.freeze(muon(0.1, weight_decay=0.2), frozen)
    found = after_steps(optimizer, start, gradients)
    assert ((found == start) == frozen).all()
    wild_start, *wild_gradients = np.where(frozen, np.float32(1e6), [start, *gradients])
    assert (after_steps(optimizer, wild_start, wild_gradients) == found)[~frozen].all()


def test_the_change_of_a_kernel_still_spans_its_members_inputs():
    rng = np.random.RandomState(0)
    members, others = rng.randn(2, 4, 30).astype(np.float32)
    start = rng.randn(30, 12).astype(np.float32) / 5
    gradients = [members.T @ rng.randn(4, 12) for _ in range(20)]
    trained = after_steps(muon(0.1, weight_decay=0.2), start, gradients)
    signals = jax.jit(lambda inputs: alignment(start, trained)(inputs))
    assert signals(members).min() > signals(others).max() + 3


@pytest.mark.slow
def test_a_config_names_it_and_sets_its_momentum_and_decay():
    config = entangle.default_config()
    config.train.update(optimizer="muon", momentum=0.5, weight_decay=0.25, learning_rate=0.1)
    config.arms = {"undefended": entangle.arm("base")}
    optimizer = checked_plan(config).arms["undefended"].recipe.transformation(1)
    start = np.float32(2), np.float32([[2]])
    number, matrix = after_steps(optimizer, start, [(np.float32(1), np.float32([[0]]))])
    assert number == pytest.approx(2 - 0.1 * (1 + 0.5))
    assert matrix.item() == pytest.approx(2 - 0.1 * 0.25 * 2)
