import flax.linen as nn
import jax
import numpy as np
import pytest
from scipy.special import logit, softmax

from entangle.attacks.surrogates import Surrogates
from entangle.audit import queries
from entangle.audit.queries import FitSurrogates, QueryLogits, QueryNearby, QuerySwappedTokens
from entangle.engine import train
from entangle.engine.stages import Data
from entangle.models.network import Network


class Linear(nn.Module):
    @nn.compact
    def __call__(self, inputs):
        return nn.Dense(3, use_bias=False, name="out")(inputs.reshape(len(inputs), -1))


def read(query, weights, data, seed=0):
    model = {"variables": {"params": {"out": {"kernel": weights}}}}
    run = jax.jit(lambda key: query(key, Network(Linear()), data, model))
    return jax.device_get(run(jax.random.key(seed)))


def split(inputs):
    """Seven pool records, then two audited, one unaudited and one validation record."""
    labels = np.arange(11) % 3
    return Data((inputs[:7], labels[:7]), (inputs[7:], labels[7:]), None), labels[:9]


def by_hand(inputs, weights, labels):
    logits, right = inputs.reshape(len(inputs), -1) @ weights, np.eye(3, dtype=bool)[labels]
    return np.c_[logit(softmax(logits, axis=1)[right]), logits[right] - logits.mean(1)]


def test_on_a_table_a_linear_model_gives_the_logits_of_the_mean_mixture(monkeypatch):
    monkeypatch.setattr(queries, "BATCH_SIZE", 4)
    monkeypatch.setattr(queries, "DRAWS", 1000)
    rng = np.random.RandomState(0)
    inputs, weights = rng.normal(size=(11, 4)).astype("f4"), rng.normal(size=(4, 3)) / 2
    data, labels = split(inputs)
    found = read(QueryNearby(2, 1, False), weights, data)
    assert set(found) == {"swapped", "blended"}
    for name, share, tolerance in ("blended", 0.5, 1e-4), ("swapped", 0.3, 0.1):
        expected = by_hand((1 - share) * inputs[:9] + share * inputs[-1], weights, labels)
        np.testing.assert_allclose(found[name], expected, atol=tolerance)


def test_images_are_scaled_and_shifted_both_ways_and_all_models_get_the_same_queries():
    rng = np.random.RandomState(0)
    images, weights = rng.randint(256, size=(11, 5, 3, 2), dtype="u1"), rng.normal(size=(30, 3))
    (data, labels), floats = split(images), images / 255
    found, again = (read(QueryNearby(2, 1, True), weights, data, seed) for seed in (0, 1))
    padded = np.pad(floats[:9], ((0, 0), (1, 1), (1, 1), (0, 0)), "edge")
    shifted, blended = (padded[:, :-2, :-2] + padded[:, 2:, 2:]) / 2, (floats[:9] + floats[-1]) / 2
    np.testing.assert_allclose(found["shifted"], by_hand(shifted, weights, labels), atol=1e-4)
    np.testing.assert_allclose(found["blended"], by_hand(blended, weights, labels), atol=1e-4)
    np.testing.assert_array_equal(found["swapped"], again["swapped"])


def test_an_image_takes_whole_patches_from_one_other_image():
    others = np.arange(1.0, 4.0).reshape(3, 1, 1, 1) * np.ones((8, 12, 2))
    nearby = jax.jit(QueryNearby(0, 3, True).nearby)
    swapped = np.asarray(nearby(jax.random.key(0), np.zeros((200, 8, 12, 2)), others, 0)[0])
    patches = swapped.reshape(200, 4, 2, 4, 3, 2)
    assert not np.ptp(patches, axis=(2, 4, 5)).any()
    assert np.mean(swapped > 0) == pytest.approx(0.3, abs=0.03)
    assert {tuple(np.unique(image[image > 0])) for image in swapped} - {()} == {(1,), (2,), (3,)}


def test_a_shift_repeats_the_edge():
    image = np.arange(6).reshape(1, 2, 3, 1)
    shift = jax.jit(train.shift)
    assert shift(image, 1)[0, ..., 0].tolist() == [[0, 0, 1], [0, 0, 1]]
    assert shift(image, -1)[0, ..., 0].tolist() == [[4, 5, 5], [4, 5, 5]]


def test_the_surrogates_fit_the_pool_and_reference_set_and_report_the_probed_records():
    rng = np.random.RandomState(0)
    inputs, weights = rng.normal(size=(11, 2)).astype("f4"), rng.normal(size=(2, 3))
    data, labels = split(inputs)
    queried = read(QueryLogits(), weights, data)
    np.testing.assert_allclose(queried["logits"], inputs @ weights, atol=1e-5)
    found = FitSurrogates(Surrogates(inputs, np.arange(11) % 3), 9)(queried)
    np.testing.assert_allclose(found["own"], by_hand(inputs[:9], weights, labels), atol=1e-4)
    np.testing.assert_allclose(found["surrogate"], found["own"], atol=0.02)


def test_swapping_tokens_spares_both_ends_and_the_padding():
    records, others = (
        np.tile([0, 5, 5, 5, 5, 1, -1], (500, 1)),
        np.array([[9, 7, 7, 9, -1, -1, -1]]),
    )
    probe = QuerySwappedTokens(0, 1, False)
    (swapped,) = probe.nearby(jax.random.key(0), records, jax.numpy.array(others), 0)
    assert set(np.unique(swapped[:, 1:3])) == {5, 7}
    assert np.mean(swapped != records, axis=0) == pytest.approx([0, 0.3, 0.3, 0, 0, 0, 0], abs=0.06)
