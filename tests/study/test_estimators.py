"""Arms whose models are outside estimators."""

import logging
import runpy

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import LinearSVC

import entangle
from entangle import arm
from entangle.engine.estimators import ZERO, Labels, Queries, fit_each
from entangle.measure.assessment import assess
from entangle.report.verdict import verdict
from entangle.results import Results
from entangle.store.fingerprints import CodeFingerprint
from entangle.study.run import checked_plan

pytestmark = pytest.mark.slow

SOURCE = """
import os
import numpy as np
SHARE = {share}

class Nearest:
    def fit(self, inputs, labels):  # {comment}
        self.inputs, self.labels = inputs, labels

    def predict(self, inputs):
        distances = np.square(inputs[:, None] - self.inputs).sum(-1)
        return self.labels[(SHARE * distances).argmin(1)]

class Flaky(Nearest):
    def fit(self, inputs, labels):
        if os.path.exists({flag!r}) and np.random.rand() < 0.5:
            raise MemoryError("no room")
        super().fit(inputs, labels)
"""


def written(share=1.0, comment="", flag=""):
    names = {"__name__": "notebook"}
    exec(SOURCE.format(share=share, comment=comment, flag=str(flag)), names)
    return names


@pytest.fixture
def separation():
    return 2.0


def test_estimators_are_audited_beside_a_network_and_resume(config, tmp_path, computed):
    config.audit.attacks, config.audit.models = ("loss", "lira", "swapped", "surrogate"), 6
    config.arms = {
        "network": arm("base", role="candidate"),
        "forest": arm(RandomForestClassifier(10), role="baseline"),
        "linear": arm(LogisticRegression(), C=(0.1,)),
    }
    results = entangle.run_study(config, workdir=tmp_path / "run")
    assert results["comparisons"]["network"].keys() == {"forest"}
    assert results["arms"]["forest"]["records"].keys() == set(config.audit.attacks)
    assert results["arms"]["forest"]["worst"]["records"]["auc"]["low"] > 0.6

    stored = entangle.open_workdir(tmp_path / "run")
    splits = checked_plan(config).splits
    table = pd.read_csv(config.data.source)
    labels = np.unique_inverse(table.pop("kind")).inverse_indices
    pool, test = ((table.to_numpy()[rows], labels[rows]) for rows in (splits.pool, splits.test))
    fits = [LogisticRegression(C=0.1).fit(pool[0][m], pool[1][m]) for m in stored.membership]
    expected = [entangle.attacks.signal(fit.predict_log_proba(pool[0]), pool[1]) for fit in fits]
    np.testing.assert_allclose(stored.signals("linear:C=0.1"), expected, atol=1e-4)
    aurocs = [roc_auc_score(test[1], fit.predict_proba(test[0]), multi_class="ovr") for fit in fits]
    assert results["arms"]["linear:C=0.1"]["test_auroc"]["value"] == pytest.approx(np.mean(aurocs))

    computed.clear()
    assert (entangle.run_study(config, workdir=tmp_path / "run"), computed) == (results, [])
    kept = {path.suffix for path in (tmp_path / "run").glob("store/estimator-*/*/*")}
    assert kept == {".json", ".npz"}
    with pytest.raises(entangle.UsageError, match="outside estimator"):
        entangle.protect(tmp_path / "out", config, arm="forest")


@pytest.mark.usefixtures("no_report")
def test_a_failure_names_its_arm_and_only_the_failed_models_are_fitted_again(
    config, tmp_path, computed
):
    (flag := tmp_path / "full").touch()
    config.audit.models, mine = 8, written(flag=flag)
    config.arms = {"flaky": arm(mine["Flaky"]()), "sound": arm(mine["Nearest"]())}
    arms = entangle.run_study(config, workdir=tmp_path / "run")["arms"]
    assert "Arm flaky has no figures: the estimator Flaky failed" in arms["flaky"]["error"]
    assert "MemoryError: no room" in arms["flaky"]["error"]
    assert arms["sound"]["train_accuracy"]["value"] == 1
    assert {kind for kind, _ in computed} == {"estimator"}

    flag.unlink()
    computed.clear()
    arms = entangle.run_study(config, workdir=tmp_path / "run")["arms"]
    assert 0 < sum(len(models) for _, models in computed) < 8
    assert arms["flaky"]["records"] == arms["sound"]["records"]


@pytest.mark.usefixtures("no_report")
def test_a_search_chooses_among_estimators_and_passes_over_those_for_another_task(config):
    config.frontier.budget, config.audit.utility = 20.0, "auroc"
    config.arms = {
        "forest": arm(RandomForestClassifier(10, bootstrap=False), role="baseline"),
        "linear": arm(LinearSVC(C=0.01)),
        "wrong": arm(LinearRegression()),
    }
    results = entangle.run_study(config)
    assert (results["chosen"], results["utility"]) == ("linear", "unseen_auroc")
    assert "do not apply to this data or model: wrong" in results["data"]["notes"][-1]


def test_an_estimator_is_known_by_its_settings_and_its_code():
    def code(**changes):
        return CodeFingerprint(written(**changes)["Flaky"]()).hash

    def piped(function, strength=1.0):
        steps = FunctionTransformer(function), LogisticRegression(C=strength)
        return CodeFingerprint(make_pipeline(*steps)).hash

    assert code() == code(comment="Keeps them all.") != code(share=-1.0)
    assert piped(lambda x: x + 1) == piped(lambda x: x + 1) != piped(lambda x: x + 2)
    assert len({piped(np.sin), piped(np.cos), piped(np.cos, 2.0)}) == 3


def test_the_code_that_an_estimator_imports_and_the_state_that_it_holds_count(
    tmp_path, monkeypatch
):
    (tmp_path / "ours").mkdir()
    (tmp_path / "ours/sizes.py").write_text("WIDTH = 1")
    monkeypatch.syspath_prepend(tmp_path)

    def lazily():
        import ours.sizes

        return ours.sizes

    def code(seed=0):
        return CodeFingerprint([lazily, np.random.RandomState(seed), logging.getLogger("a")]).hash

    before = code()
    logging.getLogger("another")
    assert code() == before != code(1)
    lazily().WIDTH = 2
    assert code() != before


@pytest.mark.usefixtures("no_report")
def test_a_search_reports_a_candidate_that_failed(config):
    config.frontier.budget = 3.0
    config.arms = {
        "a": arm(LogisticRegression(), role="baseline"),
        "b": arm(LogisticRegression(C=-1)),
    }
    results = Results.from_json(entangle.run_study(config))
    assert verdict(assess(results)).details[-1] == results.failures[0]
    assert results.failures[0].startswith("Arm b has no figures")


def test_a_class_that_the_members_lack_gets_the_least_probability():
    pool = np.array([[0.0], [1.0], [5.0]], "f"), np.array([0, 2, 1])
    members = np.array([[True, True, False]])
    asked = Queries(pool[0], 3), Labels(3)
    ((logits, _),) = fit_each(written()["Nearest"](), (), [0], members, pool, *asked)
    np.testing.assert_allclose(np.exp(logits), [[1, ZERO, ZERO], [ZERO, ZERO, 1], [ZERO, ZERO, 1]])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (arm(RandomForestClassifier), "Call it, to make one"),
        (arm(FunctionTransformer()), "is no estimator"),
        (arm(LinearRegression()), "LinearRegression is not for records"),
        (arm(RandomForestClassifier(), max_dept=2), "Did you mean 'max_depth'"),
    ],
)
def test_what_cannot_be_an_arm_is_refused(config, given, message):
    config.arms.mine = given
    with pytest.raises(entangle.UsageError, match=message):
        checked_plan(config)


def test_a_setting_that_is_a_tuple_itself_is_no_sweep(config):
    config.arms = {"mlp": arm(MLPClassifier(), hidden_layer_sizes=(4, 4), alpha=(0.1, 1.0))}
    assert list(checked_plan(config).arms) == ["mlp:alpha=0.1", "mlp:alpha=1.0"]


@pytest.mark.usefixtures("no_report")
def test_the_pytorch_example_leaks_less_when_it_trains_less(root, config):
    pytest.importorskip("torch")
    config.arms = runpy.run_path(str(root / "examples/pytorch.py"))["get_config"]().arms
    config.score.steps = 30
    change = entangle.run_study(config)["comparisons"]["short"]["long"]
    assert change["records"]["auc"]["value"] < 0
