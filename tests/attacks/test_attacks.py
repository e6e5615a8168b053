import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from entangle import UsageError, attacks, metrics


@pytest.fixture(scope="module")
def published(root):
    return np.load(root / "tests/reference/digits-scores.npz")


def each_target(outputs):
    records = attacks.signal(outputs["logits"], outputs["labels"])
    population = attacks.signal(outputs["population_logits"], outputs["population_labels"])
    for target in range(8):
        shadows = np.arange(8) // 2 != target // 2
        yield (
            (records[target], records[shadows], outputs["membership"][shadows]),
            (population[target], population[shadows]),
        )


def test_lira_matches_the_authors_code(reference_outputs, published):
    options = {"center": "median", "variance": "record"}
    scores = [attacks.lira(*ours, **options) for ours, _ in each_target(reference_outputs)]
    np.testing.assert_allclose(scores, published["lira_median"], rtol=1e-7, atol=1e-7)
    assert metrics.auc(scores, reference_outputs["membership"]) == pytest.approx(0.654786, abs=1e-6)


def test_rmia_matches_privacy_meter(reference_outputs, published):
    scores = [
        attacks.rmia(*ours, *population, online=False, break_ties=False)
        for ours, population in each_target(reference_outputs)
    ]
    np.testing.assert_allclose(scores, published["rmia_offline"], atol=1e-12)
    assert metrics.auc(scores, reference_outputs["membership"]) == pytest.approx(0.676257, abs=1e-6)


@pytest.mark.parametrize("variance", ["shrunk", "global"])
def test_lira_variances_follow_their_formulas(reference_outputs, variance):
    (target, shadows, is_in), _ = next(each_target(reference_outputs))
    sides = []
    for flags in (is_in, ~is_in):
        values = shadows.T[flags.T].reshape(400, 3)
        overall = values.var(1, ddof=1).mean()
        shrunk = (8 * overall + 3 * values.var(1)) / (3 + 7)
        sides.append(
            stats.norm(values.mean(1), np.sqrt(shrunk if variance == "shrunk" else overall))
        )
    online, offline = (
        attacks.lira(target, shadows, is_in, online=o, variance=variance) for o in (True, False)
    )
    np.testing.assert_allclose(online, sides[0].logpdf(target) - sides[1].logpdf(target), atol=1e-9)
    np.testing.assert_allclose(offline, (target - sides[1].mean()) / sides[1].std(), atol=1e-9)


@pytest.mark.parametrize("gamma", [1, 1.1])
def test_online_rmia_matches_the_dense_matrix(reference_outputs, gamma):
    ours, population = next(each_target(reference_outputs))
    x, z = (
        special.expit(target) / special.expit(shadows).mean(0)
        for target, shadows, *_ in (ours, population)
    )
    expected = (x[:, None] / z > gamma).mean(1)
    np.testing.assert_allclose(
        attacks.rmia(*ours, *population, gamma=gamma, break_ties=False), expected
    )
    untied = attacks.rmia(*ours, *population, gamma=gamma)
    assert (np.diff(untied[np.argsort(x)]) >= 0).all()
    assert len(set(untied)) == 400
    assert abs(untied - expected).max() < 1 / len(z)


def test_offline_lira_is_one_sided():
    shadows = np.tile([[-1.0], [1.0]], 3)
    scores = attacks.lira([-3, 0, 3], shadows, np.zeros((2, 3), bool), online=False)
    assert scores[0] < scores[1] < scores[2]


def test_queries_are_scored_apart_and_averaged(reference_outputs):
    (target, shadows, is_in), _ = next(each_target(reference_outputs))
    both = attacks.lira(
        np.stack([target, target**2], -1), np.stack([shadows, shadows**2], -1), is_in
    )
    apart = attacks.lira(target, shadows, is_in), attacks.lira(target**2, shadows**2, is_in)
    np.testing.assert_allclose(both, np.mean(apart, axis=0), atol=1e-9)


@given(st.lists(st.floats(-20, 20), min_size=2, max_size=5), st.floats(-1e4, 1e4))
def test_the_signal_is_the_log_odds_whatever_the_logits_offset(logits, offset):
    p = special.softmax(logits)
    found = attacks.signal([np.add(logits, offset)], [0])[0]
    assert found == pytest.approx(np.log(p[0] / p[1:].sum()), abs=1e-8)


def test_too_few_shadows_give_both_counts():
    with pytest.raises(UsageError, match=r"at least 1 IN and 1 OUT .* has 0 IN and 0 OUT"):
        attacks.lira(np.ones(3), np.ones((0, 3)), np.ones((0, 3), bool))
    with pytest.raises(UsageError, match=r"at least 2 IN and 2 OUT .* has 1 IN and 1 OUT"):
        attacks.lira(np.ones(1), np.ones((2, 1)), [[True], [False]], variance="record")


def test_a_record_without_shadows_on_one_side_borrows_the_typical_gap():
    # The first two records show a gap of 2, so the third's OUT mean is 3 and the last's IN is 9.
    shadows, is_in = [[2, 2, 4, 6], [0, 0, 6, 8]], [[1, 1, 1, 0], [0, 0, 1, 0]]
    # With the variance also 2, a score is the distance from the midpoint of the two means.
    found = attacks.lira([5, 5, 5, 5], shadows, is_in, variance="global")
    np.testing.assert_allclose(found, 5 - np.array([1, 1, 4, 8]))


def test_rmia_does_not_count_a_tie_with_the_population_as_a_win():
    population = [-1.0, 0.0, 0.0, 1.0], np.zeros((1, 4))
    found = attacks.rmia([0.0], [[0.0]], [[0]], *population, online=False, break_ties=False)
    assert found.tolist() == [0.25]
