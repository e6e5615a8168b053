"""The contract that every row of the model table keeps, and the adapter for anyone's module."""

import flax.linen as nn
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies

from entangle.defenses import Defense
from entangle.engine.train import Recipe, crop_and_flip, reestimate_statistics, train
from entangle.models import MODELS, layers
from entangle.models.network import Network, layer_kind
from entangle.numerics import trees

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
SMALL = {"widths": (8, 16), "width": 16, "depth": 1, "heads": 2}
SMALL |= {"vocabulary": 3, "positions": 6}
LABELS = np.arange(24) % 3
IMAGES = np.random.RandomState(0).randint(0, 60, (24, 9, 8, 3)).astype(np.uint8)
IMAGES[np.arange(24), ..., LABELS] += 190
TOKENS = (LABELS[:, None] + np.arange(6)) % 3


@pytest.mark.parametrize("name", MODELS)
def test_every_model_learns_and_treats_each_record_alone(name):
    kind = MODELS[name]
    network = Network(kind(3, **{k: v for k, v in SMALL.items() if k in kind.__annotations__}))
    of_tokens = {"gpt2": (TOKENS, (TOKENS + 1) % 3), "bert": (TOKENS[:, :4], LABELS)}
    records = of_tokens.get(name, (IMAGES, LABELS))
    recipe = Recipe(Defense(), 15, 0.01, batch_size=12, optimizer="adam")

    @jax.jit
    def run(inputs, labels):
        trained = train(KEY, network, recipe, network.init(KEY, inputs), (inputs, labels), records)
        return network.apply(trained, inputs), network.apply(trained, inputs[:1])

    together, alone = run(*records)
    assert (together.argmax(-1) == records[1]).all()
    np.testing.assert_allclose(together[:1], alone, atol=1e-4)


def test_resnet18_has_its_published_size_and_every_kind_of_layer_is_told_apart():
    def shapes(name):
        network = Network(MODELS[name](10))
        return jax.eval_shape(network.init, KEY, np.zeros((1, 32, 32, 3), np.uint8))["params"]

    def kinds(name):
        return {layer_kind(path) for path in trees.named_leaves(shapes(name))}

    assert trees.size(shapes("resnet18")) == 11_173_962
    assert kinds("resnet18") == {"conv", "norm", "linear"}
    assert kinds("vit") == {"embedding", "attention", "mlp", "norm", "linear"}


def test_pooling_matches_flax_and_shares_a_tie():
    x = jax.random.normal(KEY, (2, 5, 6, 3))
    pools = layers.halve, lambda x: nn.max_pool(x, (2, 2), (2, 2))
    ours, theirs = (jax.value_and_grad(lambda x, f=f: jnp.sin(f(x)).sum())(x) for f in pools)
    np.testing.assert_allclose(ours[0], theirs[0], rtol=1e-6)
    np.testing.assert_allclose(ours[1], theirs[1], rtol=1e-6)
    assert (jax.grad(lambda x: layers.halve(x).sum())(jnp.ones((1, 2, 2, 1))) == 0.25).all()


@pytest.mark.parametrize("momentum", [0.5, 0.99])
def test_batch_statistics_are_reestimated_for_any_momentum(momentum):
    class Normed(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.BatchNorm(not train, momentum=momentum)(x)

    network = Network(Normed())
    x = 3 + 2 * np.random.RandomState(0).randn(40, 2).astype("f")
    found = reestimate_statistics(KEY, network, network.init(KEY, x), x, 40)["batch_stats"]
    np.testing.assert_allclose(found["BatchNorm_0"]["mean"], x.mean(0), rtol=1e-3)
    np.testing.assert_allclose(found["BatchNorm_0"]["var"], x.var(0), rtol=1e-3)


def test_dropout_is_on_in_training_only():
    class Dropped(nn.Module):
        @nn.compact
        def __call__(self, x, deterministic):
            return nn.Dropout(0.5)(x, deterministic) * self.param("w", lambda _: 1.0)

    network = Network(Dropped())
    x = jnp.ones((1, 100))
    variables = network.init(KEY, x)
    assert (network.apply(variables, x) == 1).all()
    assert set(np.ravel(network.apply_training(variables["params"], {}, x, KEY)[0])) == {0, 2}


def test_only_trainable_layers_are_weights():
    module = MODELS["mlp"](3, (4,))
    x = IMAGES / np.float32(255)
    network = Network(module, ("Dense_1",))
    start = network.init(KEY, x)
    trained = train(KEY, network, Recipe(Defense(), 2, 0.1, 12), start, (x, LABELS), (x, LABELS))
    assert list(trained["params"]) == ["Dense_1"]
    before, after = (network.to_module(v)["params"] for v in (start, trained))
    assert (before["Dense_0"]["kernel"] == after["Dense_0"]["kernel"]).all()
    assert (before["Dense_1"]["bias"] != after["Dense_1"]["bias"]).all()
    np.testing.assert_allclose(network.apply(trained, x), module.apply({"params": after}, x), 1e-5)


@hypothesis.given(strategies.integers(0, 1000))
def test_an_augmented_image_is_a_shift_of_it_or_of_its_mirror(seed):
    image = IMAGES[0, :8]
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)))
    crops = [padded[i : i + 8, j : j + 8] for i in range(3) for j in range(3)]
    possible = {view.tobytes() for crop in crops for view in (crop, crop[:, ::-1])}
    found = jax.jit(crop_and_flip)(jax.random.key(seed), np.stack([image] * 400))
    assert {view.tobytes() for view in np.asarray(found)} == possible
