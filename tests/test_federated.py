import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import entangle
from entangle.audit.splits import rows_of_each
from entangle.defenses import Defense
from entangle.engine.stages import Data
from entangle.engine.train import Recipe
from entangle.models.classifiers import MLP
from entangle.models.network import Network
from entangle.numerics.example_gradients import ExampleGradients
from entangle.scenarios import federated
from entangle.scenarios.federated import Federate, Federation
from entangle.study.run import checked_plan

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
X = np.random.RandomState(0).randn(24, 10).astype(np.float32)
Y = np.arange(24) % 3
INPUTS = np.c_[X, np.ones(24)]
homes = jax.jit(federated.assign_clients, static_argnums=1)


@settings(max_examples=5)
@given(st.integers(30, 60), st.integers(3, 6))
def test_by_label_each_record_has_one_home_and_each_home_few_classes(records, count):
    labels = np.arange(records) % (2 * count)
    computed = np.asarray(homes(Data((labels, labels), None, None), count))
    assert sorted(computed[computed >= 0]) == list(range(records))
    assert np.ptp((computed >= 0).sum(1)) <= 2
    assert all(len(set(labels[rows[rows >= 0]])) == 2 for rows in computed)


@settings(max_examples=5)
@given(st.lists(st.integers(1, 5), min_size=8, max_size=20), st.integers(3, 4))
def test_by_person_nobody_is_split_or_lost(sizes, count):
    people = np.repeat(np.arange(len(sizes)), sizes)
    computed = np.asarray(
        homes(Data((people, people), None, None, people=rows_of_each(people)), count)
    )
    assert sorted(computed[computed >= 0]) == list(range(len(people)))
    assert sum(len(set(people[rows[rows >= 0]])) for rows in computed) == len(sizes)


def test_a_client_draws_only_its_own_members():
    home, is_member = np.array([4, 1, 3, -1]), jax.numpy.array([1, 1, 1, 0, 1], bool)
    assert sorted(federated.local_rows(KEY, home, is_member, 4).tolist()) == [1, 1, 4, 4]
    assert federated.local_rows(KEY, home[2:], is_member, 2).tolist() == [-1, -1]


@pytest.fixture(scope="module")
def one_round():
    """Three clients take one step on four members each, by the product and by hand."""
    network = Network(MLP(3, widths=()))
    rows = np.asarray(homes(Data((X, Y), None, None), 3))
    start = network.init(KEY, X)
    data = Data((X, Y), None, None, member_rows=np.sort(rows[:, ::2].ravel()))
    procedure = Federate(Recipe(Defense(), 1, 0.5, batch_size=4), Federation(3, rounds=1))
    computed = jax.jit(lambda: procedure(KEY, network, data, {"variables": start}))()
    weights = np.vstack([start["params"]["Dense_0"][name] for name in ("kernel", "bias")])
    errors = special.softmax(INPUTS @ weights, axis=1) - np.eye(3)[Y]
    gradients = (INPUTS[:, :, None] * errors[:, None]).reshape(24, -1)
    return computed, rows, weights, gradients, 0.5 * gradients[rows[:, ::2]].mean(1)


def test_a_round_averages_the_clients_steps(one_round):
    computed, _, weights, _, updates = one_round
    layer = computed["variables"]["params"]["Dense_0"]
    expected = weights - updates.mean(0).reshape(weights.shape)
    np.testing.assert_allclose(np.vstack([layer["kernel"], layer["bias"]]), expected, atol=1e-6)


def test_the_servers_signals_match_a_calculation_by_hand(one_round):
    computed, rows, weights, gradients, updates = one_round
    unit = [each / np.linalg.norm(each, axis=1, keepdims=True) for each in (gradients, updates)]
    for client, own in enumerate(rows):
        cosines = (unit[0] @ unit[1].T)[own]
        ours = cosines[:, client]
        others = np.delete(cosines, client, 1)
        before, after = (
            -special.log_softmax(INPUTS @ each, axis=1)[own, Y[own]]
            for each in (weights, weights - updates[client].reshape(weights.shape))
        )
        fedmia = stats.norm.cdf(ours, others.mean(1), others.std(1))
        expected = {"cosine": ours, "unnoised": ours, "fedmia": fedmia}
        for name, values in (expected | {"local_gain": np.log(before / after)}).items():
            np.testing.assert_allclose(computed["server"][name][own], values, atol=1e-3)


def test_the_rounds_follow_the_learning_rates_cuts():
    network = Network(MLP(3, widths=()))
    data = Data((X, Y), None, None, None, np.arange(24))
    start = {"variables": network.init(KEY, X)}

    @jax.jit
    def kernel(rate, rounds):
        recipe = Recipe(Defense(), 1, rate, batch_size=8, cuts=(0.5,))
        loop = Federate(recipe, Federation(3, rounds=2)).loop(KEY, network, data, start)
        return loop.advance(loop.begin(), *rounds)[0]["params"]["Dense_0"]["kernel"]

    np.testing.assert_allclose(kernel(1.0, (1, 2)), kernel(0.1, (0, 1)), atol=1e-6)


def test_with_fewer_records_than_features_the_span_gives_every_member_away():
    network = Network(MLP(3, widths=(32,)))
    data = Data((X, Y), None, None, None, np.arange(12))
    procedure = Federate(Recipe(Defense(), 1, 0.1, batch_size=4), Federation(3, rounds=4))
    computed = jax.jit(lambda: procedure(KEY, network, data, {"variables": network.init(KEY, X)}))()
    assert computed["server"]["span"][:12].min() > computed["server"]["span"][12:].max()


def test_an_update_is_clipped_and_noised_only_where_it_is_marked():
    update = np.full(20_000, 0.1, np.float32)
    marked = np.arange(20_000) < 10_000
    sent = Federation(noise=0.01, clip=2.0).sent(KEY, update, marked)
    np.testing.assert_array_equal(sent[~marked], update[~marked])
    # The marked half has a norm of 10, and so shrinks to a fifth.
    assert sent[marked].mean() == pytest.approx(0.02, abs=0.001)
    assert sent[marked].std() == pytest.approx(0.02, rel=0.03)


def test_only_noise_on_every_coordinate_has_an_epsilon():
    computed = Federation(rounds=25, noise=20.0).guarantee()
    # 25 rounds at a sensitivity of 2 are one Gaussian mechanism with μ = 2 × 5 / 20.
    mu = 0.5
    epsilon = computed.epsilon  # Its exact δ is from Balle and Wang (2018).
    delta = stats.norm.cdf(mu / 2 - epsilon / mu)
    delta -= np.exp(epsilon) * stats.norm.cdf(-mu / 2 - epsilon / mu)
    assert (delta, computed.unit) == (pytest.approx(1e-5, rel=0.01), "client")
    assert Federation(noise=20.0, coordinates="chosen").guarantee().epsilon is None
    assert Federation(noise=0.0).guarantee().epsilon is None
    assert Federation().guarantee() is None


def test_inner_products_are_the_same_from_factors():
    network = Network(MLP(3, widths=(4,)))
    params = network.init(KEY, X)["params"]

    def loss(params, inputs):
        return network.apply({"params": params}, inputs[None]).var()

    expected = jax.vmap(lambda x: jax.jvp(lambda p: loss(p, x), (params,), (params,))[1])(X)
    computed = ExampleGradients.of(loss, params, X, ("Dense_1",)).dots(params)
    np.testing.assert_allclose(computed, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"clients": 2}, "3 or more"),
        ({"clients": 40}, "at most 18"),
        ({"clip": 2.0}, "clip is set, but"),
        ({"coordinates": "chosen"}, "coordinates is set, but"),
        ({"noise": 0.1, "rate": 0.1}, "rate is set, but"),
        ({"defense": "ccl"}, "defense is set, but"),
        ({"round": 3}, "Did you mean 'rounds'"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(config, given, message):
    config.arms.federated = entangle.arm("federated", **given)
    with pytest.raises(entangle.UsageError, match=message):
        checked_plan(config)


def test_clients_that_would_not_fit_in_memory_are_refused(config, limit_memory):
    # One model takes about 12 copies of its 640 kB, so that 3 clients fit in 64 MB and 18 do not.
    limit_memory(64 * 2**20)
    config.model.widths = (10_000,)
    config.score.batch_size = 12
    config.arms.federated = entangle.arm("federated", clients=3)
    assert "federated" in checked_plan(config).arms
    config.arms.federated.clients = 18
    with pytest.raises(entangle.UsageError, match="Lower the number of clients"):
        checked_plan(config)


def test_noise_cannot_cover_batch_statistics(config):
    config.data.source = "digits"
    config.data.label = ""
    config.model.norm = "batch"
    config.arms.federated = entangle.arm("federated", noise=1.0, clients=3)
    with pytest.raises(entangle.UsageError, match="BatchNorm's statistics without noise"):
        checked_plan(config, (np.zeros((60, 4, 4, 3), np.uint8), np.arange(60) % 2))
