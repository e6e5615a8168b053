"""Rewinding along directions, against linear algebra in NumPy."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from entangle import directions
from entangle.audit.weights import QuerySubspace
from entangle.engine.stages import Data
from entangle.models.network import Network
from entangle.numerics.muon import muon

KEY = jax.random.key(0)


def spectra_of(module, inputs):
    params = module.init(KEY, inputs)
    return params, jax.jit(directions.spectra, static_argnums=1)(KEY, module.apply, params, inputs)


def test_each_layers_directions_are_the_principal_axes_of_its_inputs_at_unit_length():
    inputs = (np.random.RandomState(0).randn(200, 4) * [5, 3, 2, 1]).astype("f")
    params, layers = spectra_of(nn.Sequential([nn.Dense(3), jnp.tanh, nn.Dense(2)]), inputs)
    hidden = np.tanh(inputs @ params["params"]["layers_0"]["kernel"])
    for layer, seen in zip(layers, (inputs, hidden), strict=True):
        units = seen / np.linalg.norm(seen, axis=1, keepdims=True)
        variances, axes = np.linalg.eigh(units.T @ units)
        assert abs(layer.directions.T @ axes) == pytest.approx(np.eye(len(axes)), abs=1e-3)
        assert layer.variances / layer.variances.sum() == pytest.approx(variances / 200, abs=1e-4)


def test_a_convolutions_directions_are_those_of_its_patches():
    # Every 2 × 2 patch of a flat image is a multiple of (1, 1, 1, 1).
    images = np.random.RandomState(0).randn(20, 1, 1, 1).astype("f") * np.ones((3, 3, 1), "f")
    _, [layer] = spectra_of(nn.Conv(2, (2, 2), padding="VALID"), images)
    assert abs(layer.directions[:, -1]) == pytest.approx([0.5] * 4, abs=1e-5)
    assert layer.variances[:-1] / layer.variances[-1] == pytest.approx([0] * 3, abs=1e-5)


@pytest.mark.parametrize(
    ("count", "first", "second"), [(0, [1, 2], [3, 1]), (1, [1, 2], [3, 0]), (3, [0, 0], [3, 0])]
)
def test_the_weakest_have_the_least_variance_times_squared_change(count, first, second):
    layers = [directions.Spectrum(jnp.array(v), jnp.eye(2)) for v in ([5.0, 1.0], [1.0, 2.0])]
    change = {"a": jnp.c_[[1.0, 2.0]], "b": jnp.c_[[3.0, 1.0]], "bias": jnp.ones(1)}
    kept = directions.weakest(layers, change, count).removed_from(change)  # Of 5, 4, 9 and 2.
    assert [kept[name].ravel().tolist() for name in change] == [first, second, [1]]


@settings(max_examples=8)
@given(st.integers(0, 99), st.sampled_from([optax.adamw(0.1), muon(0.1, weight_decay=0.5)]))
def test_no_optimizer_moves_along_a_frozen_direction_or_heeds_its_gradient(seed, inner):
    rng = np.random.RandomState(seed)
    axes = np.linalg.qr(rng.randn(4, 2))[0].astype("f")
    optimizer = directions.Subspaces([axes @ axes.T]).freeze(inner)
    params, gradient, other = rng.randn(3, 4, 3).astype("f")
    step, _ = optimizer.update(gradient, optimizer.init(params), params)
    again, _ = optimizer.update(gradient + axes @ axes.T @ other, optimizer.init(params), params)
    assert abs(step).max() > 0.01
    assert axes.T @ step == pytest.approx(np.zeros((2, 3)), abs=1e-6)
    assert again == pytest.approx(np.asarray(step), abs=1e-4)


def test_the_subspace_signal_is_the_ridge_distance_from_what_the_logits_respond_to():
    inputs = np.random.RandomState(0).randn(30, 4).astype("f")
    kernel = np.array([[2, -1], [0, 0], [0, 0], [0, 0]], "f")  # It sees the first feature alone.
    model = {"variables": {"params": {"kernel": kernel}}}
    records = inputs, np.zeros(30, int)
    network = Network(nn.Dense(2, use_bias=False))
    signal = QuerySubspace()(KEY, network, Data(records, records, records), model)["subspace"]
    # The ridge is a quarter of the one eigenvalue, so that direction counts a fifth.
    expected = -np.log((inputs - inputs.mean(0)) ** 2 @ [0.2, 1, 1, 1])
    assert signal[:, 0] == pytest.approx(expected - expected.mean(), abs=1e-4)
