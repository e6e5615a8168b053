import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logit, softmax
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.metrics.pairwise import rbf_kernel

from entangle.attacks import suite, surrogates
from entangle.attacks.design import membership_of
from entangle.attacks.signals import Signals
from entangle.attacks.surrogates import Surrogates
from entangle.audit.leakage import Auditor
from entangle.audit.splits import in_pairs

ATTACKS = ["lira", "surrogate", "joint", "joint_kernel", "combined_probes"]


def problem(records=24, features=6, noise=1.0, seed=0):
    rng = np.random.RandomState(seed)
    inputs = 5 + 3 * rng.normal(size=(records, features))
    logits = inputs @ rng.normal(size=(features, 3)) / 3 + noise * rng.normal(size=(records, 3))
    return inputs, np.arange(records) % 3, logits


def scaled(inputs):
    return (inputs - inputs.mean(0)) / np.sqrt(inputs.var(0).sum())


def kernel_refits(features, targets):
    kernel, found = rbf_kernel(features, gamma=1 / 4) + 1, []
    for i, rest in enumerate(~np.eye(len(targets), dtype=bool)):
        fitted = KernelRidge(0.01, kernel="precomputed").fit(kernel[rest][:, rest], targets[rest])
        found.append(fitted.predict(kernel[[i]][:, rest])[0])
    return np.array(found)


@pytest.mark.parametrize(("features", "noise"), [(6, 0.1), (6, 5.0), (40, 1.0)])
def test_the_ridge_equals_refits_without_each_record_at_the_best_penalty(features, noise):
    inputs, labels, logits = problem(features=features, noise=noise)
    mean_eigenvalue = len(inputs) * inputs.var(0).mean()
    penalty = RidgeCV(mean_eigenvalue * np.geomspace(1e-3, 10, 9)).fit(inputs, logits).alpha_
    expected = [
        Ridge(penalty).fit(inputs[rest], logits[rest]).predict(inputs[~rest])[0]
        for rest in ~np.eye(len(inputs), dtype=bool)
    ]
    np.testing.assert_allclose(Surrogates(inputs, labels).ridge(logits), expected, atol=5e-3)


def test_the_kernel_equals_refits_without_each_record():
    inputs, labels, logits = problem()
    expected = kernel_refits(scaled(inputs), logits)
    np.testing.assert_allclose(Surrogates(inputs, labels).kernel(logits), expected, atol=1e-4)


def test_many_records_are_split_into_parts_that_keep_a_class_together(monkeypatch):
    monkeypatch.setattr(surrogates, "LARGEST_PART", 9)
    inputs, labels, logits = problem()
    found = Surrogates(inputs, labels).kernel(logits)
    for rows in labels == np.arange(3)[:, None]:
        expected = kernel_refits(scaled(inputs)[rows], logits[rows])
        np.testing.assert_allclose(found[rows], expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["f8", "f4", "f2", "u1", "bool"])
def test_wide_inputs_of_any_type_are_projected_and_keep_their_neighbors(monkeypatch, kind):
    rng, labels = np.random.RandomState(0), np.arange(30) % 3
    images = (rng.rand(3, 20, 20, 3) < 0.5)[labels] ^ (rng.rand(30, 20, 20, 3) < 0.02)
    monkeypatch.setattr(surrogates, "MOST_FEATURES", 64)
    fitted = Surrogates(images.astype(kind), labels)
    assert fitted._features.shape == (30, 64)
    for predict in fitted.ridge, fitted.kernel:
        np.testing.assert_allclose(predict(np.eye(3)[labels]), np.eye(3)[labels], atol=0.25)


def test_the_projection_uses_each_feature_once_and_all_places_evenly():
    sketch = surrogates._project(np.eye(40), 8)
    np.testing.assert_array_equal(np.sort(abs(sketch), axis=1), [[0] * 7 + [1]] * 40)
    np.testing.assert_array_equal(abs(sketch).sum(0), [5] * 8)
    assert set(sketch.ravel()) == {-1, 0, 1}


def test_the_signals_follow_their_definitions():
    inputs, labels, logits = problem()
    found, own = Surrogates(inputs, labels).signals(logits), logits - logits.mean(1)[:, None]
    smooth, right = kernel_refits(scaled(inputs), own), np.eye(3, dtype=bool)[labels]
    linear = Surrogates(inputs, labels).ridge(own)
    expected = {
        name: np.c_[logit(softmax(z, axis=1)[right]), z[right]]
        for name, z in {"own": own, "kernel": smooth, "surrogate": linear}.items()
    }
    expected["dent"] = (smooth - own)[right][:, None]
    expected["misfit"] = np.log(((smooth - own) ** 2).mean(1))[:, None]
    expected["spread"] = np.log(own[~right].reshape(-1, 2).var(1))[:, None]
    assert set(found) == set(expected) == set(surrogates.SIGNALS)
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, atol=1e-3, err_msg=name)


@settings(max_examples=15)
@given(st.integers(2, 20), st.integers(1, 30), st.integers(2, 3), st.sampled_from([1, 2, 20]))
def test_twins_and_constant_inputs_give_finite_signals(records, features, classes, distinct):
    inputs, labels, logits = problem(records, features)
    fitted = Surrogates(inputs[np.arange(records) % distinct], labels % classes)
    assert all(np.isfinite(each).all() for each in fitted.signals(logits[:, :classes]).values())


def aucs_of_dented_models(claimed):
    """Models that lean toward their members' labels everywhere but at the member itself."""
    rng, labels = np.random.RandomState(0), np.arange(240) % 3
    inputs, membership = rng.normal(size=(240, 80)), in_pairs(0, np.arange(8), 240)
    influence = inputs @ inputs.T / 80
    np.fill_diagonal(influence, 0)
    logits = influence @ (membership[..., None] * np.eye(3)[labels])
    fitted = Surrogates(inputs, labels)
    each = [fitted.signals(one) for one in logits + 0.05 * rng.normal(size=logits.shape)]
    extras = {name: np.stack([found[name] for found in each]) for name in surrogates.SIGNALS}
    signals = Signals(extras["own"][..., :1], labels, extras=extras)
    auditor = Auditor(membership_of(claimed), {"records": np.ones(240, bool)}, 0, 100)
    found = auditor.leakage(signals, suite.named(ATTACKS))["records"].attacks
    return {name: rates["auc"].interval() for name, rates in found.items()}


def test_a_dent_that_lira_misses_is_found():
    found = aucs_of_dented_models(in_pairs(0, np.arange(8), 240))
    assert found.pop("lira").value < 0.55
    assert found.pop("surrogate").low > 0.6
    assert min(figure.low for figure in found.values()) > 0.8


@pytest.mark.parametrize("design", ["paired", "free"])
def test_on_made_up_membership_the_same_models_give_chance(design):
    free = np.random.RandomState(1).rand(8, 240) < 0.5
    found = aucs_of_dented_models({"paired": in_pairs(1, np.arange(8), 240)}.get(design, free))
    assert {name for name, auc in found.items() if auc.low < 0.5 < auc.high} == set(ATTACKS)


def test_those_are_all_the_attacks_that_the_surrogates_serve():
    served = set(suite.applicable(suite.ATTACKS, surrogates.SIGNALS))
    assert served - set(suite.applicable(suite.ATTACKS, ())) == set(ATTACKS[1:])
