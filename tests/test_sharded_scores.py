"""Scores of parameters that are spread over several devices."""

import runpy

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from scipy.special import softmax

import entangle

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
rng = np.random.RandomState(0)
X = rng.normal(size=(8, 6)).astype(np.float32)
Y = np.arange(8) % 4
PARAMS = {"kernel": rng.normal(size=(6, 4)).astype("f"), "bias": rng.normal(size=4).astype("f")}
SPECS = {"kernel": jax.P(None, "x"), "bias": jax.P("x")}


def linear(params, inputs):
    return inputs @ params["kernel"] + params["bias"]


def squared(params, inputs):
    return (linear(params, inputs) ** 2).sum(-1)


def every_score(params, x, y):
    start = jax.tree.map(lambda w: w / 2, params)
    each = {"reduce": "example", "batch_size": 6}
    return [
        entangle.saliency_scores(KEY, squared, params, iter([x, x])),
        entangle.learnability_scores(KEY, linear, params, (x, y), **each),
        entangle.privacy_scores(KEY, linear, params, start, (x, y), [x], steps=2, batch_size=6),
        entangle.gap_scores(linear, params, start, (x, y), (X[::-1], Y)),
        entangle.synflow_scores(linear, params, x),
        entangle.movement_scores(params, start),
        entangle.magnitude_scores(params, skip_biases=True),
        entangle.random_scores(KEY, params),
    ]


@pytest.fixture(scope="module")
def on_one_device():
    return every_score(PARAMS, X, Y)


@pytest.mark.parametrize(
    ("kind", "sharded", "way"),
    [
        (AxisType.Explicit, "params", "plain"),
        (AxisType.Explicit, "records", "jit"),
        (AxisType.Auto, "params", "plain"),
    ],
)
def test_every_score_keeps_its_values_and_the_sharding(on_one_device, kind, sharded, way):
    mesh = jax.make_mesh((2,), ("x",), (kind,))
    specs = SPECS if sharded == "params" else dict.fromkeys(SPECS, jax.P())
    params = {n: jax.device_put(w, jax.NamedSharding(mesh, specs[n])) for n, w in PARAMS.items()}
    rows = jax.NamedSharding(mesh, jax.P("x") if sharded == "records" else jax.P())
    records = (X, Y) if way == "plain" else jax.device_put((X, Y), rows)
    scores = (jax.jit(every_score) if way == "jit" else every_score)(params, *records)
    for ours, expected in zip(scores, on_one_device, strict=True):
        for name, weights in params.items():
            np.testing.assert_allclose(ours[name], expected[name], rtol=1e-4, atol=1e-6)
            assert ours[name].sharding.is_equivalent_to(weights.sharding, weights.ndim)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_random_scores_keep_the_sharding_under_jit_and_vmap(kind):
    mesh = jax.make_mesh((2,), ("x",), (kind,))
    weights = jax.device_put(X, jax.NamedSharding(mesh, jax.P("x")))
    assert jax.jit(entangle.random_scores)(KEY, weights).sharding.shard_shape(X.shape) == (4, 6)
    mapped = jax.vmap(entangle.random_scores, (0, None))(jax.random.split(KEY, 3), weights)
    assert mapped.sharding.shard_shape(mapped.shape) == (3, 4, 6)


def test_the_example_gives_the_scores_of_an_unsharded_computation(root):
    path = root / "examples/sharded.py"
    assert len(path.read_text().splitlines()) <= 15
    example = runpy.run_path(str(path))
    kernel = example["net"].kernel[...]
    weights = np.asarray(kernel, np.float64)
    expected = 0
    for seed in range(10):
        left, right = np.asarray(jax.random.normal(jax.random.key(seed), (2, 16, 8)))
        misses = softmax(left @ weights @ weights.T @ right.T, axis=1) @ right - right
        expected += abs((left.T @ misses + misses.T @ left) @ weights / 16 * weights)
    scores = example["scores"].kernel[...]
    np.testing.assert_allclose(scores, expected, rtol=1e-3, atol=1e-4)
    mask = example["mask"].kernel[...]
    np.testing.assert_array_equal(mask, expected >= np.sort(expected, axis=None)[-26])
    assert scores.sharding == mask.sharding == kernel.sharding
    assert len(scores.sharding.device_set) == 2
