"""The fast network for small images."""

import jax
import numpy as np
import pytest

from entangle.models.airbench import Airbench, whiten
from entangle.models.network import Network
from entangle.numerics import trees

KEY = jax.random.key(0)


@pytest.mark.parametrize("shape", [(32, 32, 3), (28, 28, 1), (5, 40, 4), (1, 7, 2), (1, 1, 1)])
def test_it_takes_images_of_any_shape(shape):
    network = Network(Airbench(7))
    images = np.zeros((2, *shape), np.uint8)
    variables = jax.eval_shape(network.init, KEY, images)
    assert jax.eval_shape(network.apply, variables, images).shape == (2, 7)


def test_the_whitening_has_no_weights_to_train_score_or_leak():
    variables = jax.eval_shape(Network(Airbench(10)).init, KEY, np.zeros((1, 32, 32, 3), np.uint8))
    assert variables.keys() == {"params", "batch_stats"}
    filters = 9 * (24 * 32 + 32 * 32 + 32 * 64 + 3 * 64 * 64)
    assert trees.size(variables["params"]) == filters + 2 * 320 + 64 * 10


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_the_whitening_filters_are_orthogonal_and_lose_nothing(channels):
    size = 4 * channels
    impulses = 0.5 + np.eye(size).reshape(size, 2, 2, channels)
    filters = np.asarray(jax.jit(whiten)(impulses)).reshape(size, size)
    filters = filters / np.linalg.norm(filters, axis=0)
    np.testing.assert_allclose(filters.T @ filters, np.eye(size), atol=1e-5)


def test_a_white_patch_has_brightness_and_no_color_or_edge():
    found = jax.jit(whiten)(np.ones((1, 2, 2, 3))).ravel()
    np.testing.assert_allclose(found, [0.5 * 12**0.5 / 0.8] + [0] * 11, atol=1e-3)


@pytest.mark.slow
def test_no_initial_filter_weight_is_known_without_the_seed():
    draw = jax.jit(lambda key: Airbench(2, (4,)).init(key, np.zeros((1, 4, 4, 3)))["params"])
    first, second = map(draw, jax.random.split(KEY))
    for name in ("Conv_0", "Conv_1"):
        assert (first[name]["kernel"] != second[name]["kernel"]).all()
