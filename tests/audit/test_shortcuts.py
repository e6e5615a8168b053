"""Quick ways to a figure give what the plain ways do."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from entangle.audit import leakage, weights


@given(st.lists(st.sampled_from([0, 0.0011, 0.0093, 0.021, 0.043, 0.3, 1]), min_size=1, max_size=9))
def test_the_discoveries_are_scipys(p):
    expected = stats.false_discovery_control(p) <= 0.05
    np.testing.assert_array_equal(leakage.discoveries(np.array(p)), expected)


@pytest.mark.slow
def test_the_regression_on_pairs_of_records_is_that_on_their_whole_gradients(monkeypatch):
    monkeypatch.setattr(weights, "_TILE", 8)  # The last of three tiles overlaps the second.
    rng = np.random.RandomState(0)
    layers = [(rng.randn(22, f), rng.randn(22, u), rng.randn(f, u)) for f, u in ((6, 5), (5, 3))]
    by_layer = [np.einsum("rf,ru->rfu", x, errors).reshape(22, -1) for x, errors, _ in layers]
    rows = np.hstack(by_layer)
    given = [weights._LayerGradients(*map(jnp.asarray, layer)) for layer in layers]
    of_first, of_all = weights.pair_products(given)
    np.testing.assert_allclose(of_first, by_layer[0] @ by_layer[0].T, atol=1e-4)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    trained = np.concatenate([kernel.ravel() for *_, kernel in layers])
    expected = np.linalg.solve(rows @ rows.T + weights.KKT_RIDGE * np.eye(22), rows @ trained)
    np.testing.assert_allclose(weights.coefficients(given, 40, of_all)[-1], expected, atol=1e-3)
