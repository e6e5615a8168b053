import jax
import numpy as np
import pytest
from scipy import stats

import entangle

rng = np.random.RandomState(0)
WEIGHTS = rng.normal(size=2000)
PRIVACY, LEARNABILITY = np.round(abs(WEIGHTS) * rng.gamma(4, size=(2, 2000)), 1)  # With ties.


def residual_correlation(x, y, control):
    return stats.pearsonr(*(v - np.polyval(np.polyfit(control, v, 1), control) for v in (x, y)))[0]


def mapped(transform):
    def statistics(*vectors):
        both = transform(entangle.entanglement_statistics)(*(np.stack([v, v]) for v in vectors))
        return {name: np.asarray(values)[1] for name, values in both.items()}

    return statistics


@pytest.mark.parametrize(
    "statistics", [entangle.entanglement_statistics, mapped(jax.vmap), mapped(jax.pmap)]
)
def test_statistics_match_scipy(statistics):
    vectors = PRIVACY, LEARNABILITY, abs(WEIGHTS)
    leaking, needed = (np.argsort(-v, stable=True)[:200] for v in vectors[:2])
    expected = {
        "pearson": stats.pearsonr(PRIVACY, LEARNABILITY)[0],
        "spearman": stats.spearmanr(PRIVACY, LEARNABILITY)[0],
        "partial_pearson": residual_correlation(*vectors),
        "partial_spearman": residual_correlation(*map(stats.rankdata, vectors)),
        "overlap@0.1": len(set(leaking) & set(needed)) / 200,
        "privacy_share@0.1": PRIVACY[leaking].sum() / PRIVACY.sum(),
        "learnability_share@0.1": LEARNABILITY[needed].sum() / LEARNABILITY.sum(),
    }
    found = statistics(PRIVACY, LEARNABILITY, WEIGHTS)
    assert {name: float(found[name]) for name in expected} == pytest.approx(expected, abs=1e-4)


def test_a_shared_factor_of_weight_size_is_partialled_out():
    found = entangle.entanglement_statistics(PRIVACY, LEARNABILITY, WEIGHTS)
    assert found["pearson"] > 0.5
    assert abs(found["partial_pearson"]) < 0.1


def test_a_large_model_gets_spearman_from_a_sample_and_the_rest_exactly(monkeypatch):
    exact = entangle.entanglement_statistics(PRIVACY, LEARNABILITY, WEIGHTS)
    monkeypatch.setattr("entangle.entanglement.MOST_RANKED", 1000)
    found = entangle.entanglement_statistics(PRIVACY, LEARNABILITY, WEIGHTS)
    assert {name for name in exact if found[name] != exact[name]} == {
        "spearman",
        "partial_spearman",
    }
    assert found == pytest.approx(exact, abs=3 / np.sqrt(1000))
