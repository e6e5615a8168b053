import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from entangle.defenses import DPSGD
from entangle.defenses.base import Step
from entangle.models import CNN, MLP, ViT
from entangle.models.network import Network
from entangle.numerics.example_gradients import ExampleGradients

KEY = jax.random.key(0)
X = 5 * np.random.RandomState(0).randn(32, 4, 4, 2).astype("f")
Y = np.arange(32) % 3


class HalfWeights(nn.Module):
    @nn.compact
    def __call__(self, inputs):
        half = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}
        return nn.Dense(3, **half)(inputs.reshape(len(inputs), -1))


def summed(network, defense, params, records):
    """The gradient of a batch that holds every record."""
    size = len(records[1])
    layers = network.vector_layers(params)
    step = Step(KEY, 0, size, records, records, network.apply_training, layers)
    return defense.gradient(step, params, {}, KEY)[0]


def assert_exact_products(function, *arguments):
    traced = jax.jit(function).trace(*arguments)
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
        assert products
        assert [line for line in products if line.count("HIGHEST") != 2] == []


@pytest.mark.slow
@pytest.mark.parametrize("module", [MLP(3, (5,), "bfloat16"), CNN(3, (4,)), ViT(3, 4, 1, 1, 2)])
def test_accelerators_get_no_product_of_their_default_precision(module, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    network = Network(module)
    params = jax.eval_shape(network.init, KEY, X)["params"]
    defense = DPSGD(noise=1.0)
    assert_exact_products(lambda *given: summed(network, defense, *given), params, (X, Y))


def test_the_attacks_norms_and_inner_products_are_exact_too():
    network = Network(MLP(3, (5,)))

    def read(params):
        def loss(params, inputs):
            return network.apply({"params": params}, inputs[None]).sum()

        each = ExampleGradients.of(loss, params, X, ("Dense_1",))
        return each.squared_norms(params), each.dots(params)

    assert_exact_products(read, jax.eval_shape(network.init, KEY, X)["params"])


@pytest.mark.slow
def test_in_bfloat16_no_clipped_gradient_passes_the_clip():
    network = Network(CNN(3, (4,), dtype="bfloat16"))
    params = jax.jit(network.init)(KEY, X)["params"]
    alone = jax.jit(lambda *record: summed(network, DPSGD(1e-3, noise=0.0), params, record))
    for row in range(len(X)):
        leaves = jax.tree.leaves(alone(X[row, None], Y[row, None]))
        norm = np.linalg.norm(np.concatenate([np.ravel(leaf) for leaf in leaves]).astype(float))
        assert norm == pytest.approx(1e-3, rel=1e-6)


@pytest.mark.slow
def test_weights_in_bfloat16_round_only_the_finished_sum():
    """A sum in bfloat16 would stop growing at 256 equal terms."""
    network = Network(HalfWeights())
    params = jax.tree.map(jnp.zeros_like, jax.eval_shape(network.init, KEY, X)["params"])
    records = np.repeat(X[:1], 1024, 0), np.zeros(1024, int)
    defense = DPSGD(noise=0.0, microbatch=1)
    mean = jax.jit(lambda records: summed(network, defense, params, records))(records)
    flat = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(mean)])
    assert flat.dtype == jnp.bfloat16
    assert np.linalg.norm(flat.astype(float)) == pytest.approx(1, abs=2**-8)
