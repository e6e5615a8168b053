import dp_accounting
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from entangle.defenses import DPSGD, accounting
from entangle.defenses import dpsgd as private
from entangle.defenses.base import Step, TrainingRun
from entangle.engine.fleet import model_key
from entangle.engine.stages import Data
from entangle.engine.train import Recipe, train
from entangle.models import CNN, MLP, ViT
from entangle.models.network import Network
from entangle.numerics import losses
from entangle.numerics.example_gradients import ExampleGradients
from entangle.procedures import Initialize

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
X, Y = np.random.RandomState(0).randn(64, 4, 4, 2).astype("f"), np.arange(64) % 3
NETWORKS = {"mlp": MLP(3, (5,)), "cnn": CNN(3, (4,)), "vit": ViT(3, 4, 1, 1, 2)}


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def gradient(defense, network, params, batch_size):
    records, layers = jax.tree.map(jnp.asarray, (X, Y)), network.vector_layers(params)
    step = Step(KEY, 0, batch_size, records, records, network.apply_training, layers)
    return flat(jax.jit(lambda: defense.gradient(step, params, {}, jax.random.key(1))[0])())


def example_loss(network):
    return lambda p, one: losses.cross_entropy(
        network.apply({"params": p}, one[0][None])[0], one[1]
    )


@pytest.mark.parametrize("name", NETWORKS)
def test_the_clipped_gradient_agrees_with_a_plain_loop(name):
    network = Network(NETWORKS[name])
    params, one = jax.jit(network.init)(KEY, X)["params"], jax.jit(jax.grad(example_loss(network)))
    rows, count = private.sample(jax.random.key(1), 64, 20)
    each = np.stack([flat(one(params, (X[row], Y[row]))) for row in rows[:count]])
    norms = np.linalg.norm(each, axis=1, keepdims=True)
    clip = float(np.median(norms))
    expected = (each * np.minimum(1, clip / norms)).sum(0) / 20
    found = gradient(DPSGD(clip, noise=0.0, microbatch=7), network, params, 20)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_norms_on_a_mask_agree_with_a_plain_loop():
    network = Network(NETWORKS["cnn"])
    params, loss = jax.jit(network.init)(KEY, X)["params"], example_loss(network)
    rng = np.random.RandomState(0)
    mask = jax.tree.map(lambda weights: rng.rand(*weights.shape) < 0.3, params)

    @jax.jit
    def squared_norms(params):
        each = ExampleGradients.of(loss, params, (X[:3], Y[:3]), network.vector_layers(params))
        assert list(each.factored) == ["Dense_0", "Dense_1"]
        return each.squared_norms(mask)

    one = jax.jit(jax.grad(loss))
    expected = [(flat(one(params, (X[i], Y[i])))[flat(mask)] ** 2).sum() for i in range(3)]
    np.testing.assert_allclose(squared_norms(params), expected, rtol=1e-4)


def test_the_noise_has_its_deviation_and_is_independent_across_arrays_steps_and_models():
    class Blind(Network):
        def apply_training(self, params, state, inputs, key):
            return jnp.zeros((len(inputs), 3)), state

    def remember(_):  # Keeps each step's gradient in its own row of the weights.
        def update(gradient, step, params):
            return jax.tree.map(lambda g: g * (jnp.arange(4)[:, None] == step), gradient), step + 1

        return optax.GradientTransformation(lambda _: 0, update)

    start = {"params": {name: jnp.zeros((4, 10_000)) for name in "ab"}}
    recipe = Recipe(DPSGD(1.0, noise=1.0), 2, 1.0, 100, remember)
    records = np.zeros((200, 1), "f"), np.zeros(200, int)
    run = jax.jit(lambda m: train(model_key(0, m, 0), Blind(None), recipe, start, records, records))
    noise = np.concatenate([flat(run(model)) for model in (0, 1)]).reshape(16, -1)
    np.testing.assert_allclose(noise.std(1), 0.01, rtol=0.03)
    np.testing.assert_allclose(np.corrcoef(noise), np.eye(16), atol=0.04)


def test_batch_sizes_are_binomial():
    rows, sizes = jax.vmap(lambda k: private.sample(k, 1000, 100))(jax.random.split(KEY, 4000))
    assert sizes.mean() == pytest.approx(100, abs=0.5)
    assert sizes.var() == pytest.approx(90, abs=6)
    assert len(set(rows[0, : sizes[0]].tolist())) == sizes[0]


def test_microbatches_change_neither_the_update_nor_epsilon():
    network = Network(NETWORKS["mlp"])
    params, setting = network.init(KEY, X)["params"], TrainingRun(3, 64, 64, 10)
    whole, parts = (DPSGD(0.5, noise=1.0, microbatch=size) for size in (64, 8))
    np.testing.assert_allclose(
        *(gradient(d, network, params, 64) for d in (whole, parts)), atol=1e-6
    )
    assert whole.guarantee(setting) == parts.guarantee(setting)


def test_epsilon_bounds_the_exact_one_of_a_gaussian():
    exact = dp_accounting.get_epsilon_gaussian(10 / np.sqrt(25), 1e-5)
    assert exact <= accounting.epsilon(10.0, 1e-5, 1.0, 25) < 1.002 * exact


def test_preprocessing_is_composed_with_the_steps_and_its_thresholds_take_a_quarter_of_delta():
    exact = dp_accounting.get_epsilon_gaussian((25 / 10**2 + 1 / 4**2) ** -0.5, 0.75e-5)
    assert exact <= accounting.epsilon(10.0, 1e-5, 1.0, 25, 4.0) < 1.002 * exact


def test_a_calibration_is_composed_with_the_steps():
    exact = dp_accounting.get_epsilon_gaussian((25 / 10**2 + 1 / 3**2) ** -0.5, 1e-5)
    assert exact <= accounting.epsilon(10.0, 1e-5, 1.0, 25, None, 3.0) < 1.002 * exact


def test_noise_that_a_gradient_can_outreach_proves_nothing():
    """A shift of 5 deviations passes 8.5 with a chance of 2e-4, which is more than δ."""
    assert DPSGD(noise=0.2).guarantee(TrainingRun(3, 100, 100, 1)).epsilon is None
    assert DPSGD(noise=0.3).guarantee(TrainingRun(3, 100, 100, 1)).epsilon < 25


def test_the_unit_is_a_person_wherever_people_are_known():
    run = TrainingRun(3, 1000, 100, 300, people=250)
    assert DPSGD().calibrated(run).guarantee(run).unit == "person"
    assert DPSGD(unit="row").calibrated(run).guarantee(run).unit == "row"


@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_a_gradient_that_overflows_counts_as_zero_and_so_does_the_padding(name):
    network = Network(NETWORKS[name])
    params, one = jax.jit(network.init)(KEY, X)["params"], jax.jit(jax.grad(example_loss(network)))
    inputs = X.copy()
    inputs[0] = np.inf
    records = jax.tree.map(jnp.asarray, (inputs, Y))
    step = Step(KEY, 0, 64, records, records, network.apply_training, network.vector_layers(params))
    found, _ = jax.jit(lambda: DPSGD(1e6, noise=0.0).gradient(step, params, {}, KEY))()
    expected = sum(flat(one(params, (X[row], Y[row]))) for row in range(1, 64)) / 64
    np.testing.assert_allclose(flat(found), expected, atol=1e-5)


def test_with_assumed_sizes_the_true_one_sets_neither_the_steps_nor_the_noise():
    class Blind(Network):
        def apply_training(self, params, state, inputs, key):
            return jnp.zeros((len(inputs), 3)), state

    start = {"params": {"w": jnp.zeros(50)}}
    recipe = Recipe(DPSGD(noise=1.0), 2, 1.0, 10, sizes=(40, 40))
    sets = [(np.zeros((size, 1), "f"), np.zeros(size, int)) for size in (9, 39, 60)]
    first, *others = (flat(train(KEY, Blind(None), recipe, start, each, each)) for each in sets)
    assert first.any()
    np.testing.assert_allclose(others, [first, first], rtol=1e-6)


def test_a_module_that_initializes_from_its_input_gets_a_made_up_one():
    class Centered(nn.Module):
        @nn.compact
        def __call__(self, inputs):
            return nn.Dense(3)(inputs - self.param("center", lambda _: inputs.mean(0)))

    network, tables = Network(Centered()), (X[:, 0, 0], X[:, 1, 1])
    first, second = (Initialize()(KEY, network, Data((x, Y), (x, Y), (x, Y))) for x in tables)
    np.testing.assert_array_equal(flat(first), flat(second))


def test_the_noise_is_the_least_that_reaches_the_target():
    setting = TrainingRun(3, 1000, 100, 300)
    defense = DPSGD(epsilon=3.0).calibrated(setting)
    assert defense.guarantee(setting).epsilon <= 3
    assert defense.replace(noise=defense.noise - 0.002).guarantee(setting).epsilon > 3
    assert DPSGD(noise=0.0).guarantee(setting).epsilon is None


def test_each_weight_gets_fresh_noise_in_every_step_in_proportion_to_the_clipping_norm():
    class Blind(Network):
        def apply_training(self, params, state, inputs, key):
            return jnp.zeros((len(inputs), 3)), state

    def remember(_):  # Row i keeps step i's gradient of row 0, so all rows are of the same weights.
        def update(gradient, step, params):
            return {"w": gradient["w"][0] * (jnp.arange(4)[:, None] == step)}, step + 1

        return optax.GradientTransformation(lambda _: 0, update)

    start = {"params": {"w": jnp.zeros((4, 10_000))}}
    recipe = Recipe(DPSGD(clip=0.5, noise=3.0), 2, 1.0, 100, remember)
    records = np.zeros((200, 1), "f"), np.zeros(200, int)
    noise = np.asarray(train(KEY, Blind(None), recipe, start, records, records)["params"]["w"])
    np.testing.assert_allclose(noise.std(1), 0.5 * 3 / 100, rtol=0.03)
    np.testing.assert_allclose(np.corrcoef(noise), np.eye(4), atol=0.04)
