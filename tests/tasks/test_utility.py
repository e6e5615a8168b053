"""The measures of utility, against scikit-learn."""

import numpy as np
import pytest
from scipy import special
from sklearn import metrics

import entangle
from entangle.audit import splits
from entangle.data.arrays import from_arrays
from entangle.stats.intervals import Resamples
from entangle.study.run import checked_plan
from entangle.tasks.classification import Classification
from entangle.tasks.regression import Regression
from entangle.tasks.utility import Responses, Sample

pytestmark = pytest.mark.slow


def measured(task, outputs, count=100, where=None):
    targets = task.dataset.labels
    each = [task.read_outputs(model, targets) for model in outputs]
    found = Responses(*map(np.stack, zip(*each, strict=True)))
    average = Resamples.draw(0, np.arange(len(outputs)), len(targets), count).mean
    where = np.ones(outputs.shape[:2], bool) if where is None else where
    return task.utility({"test": Sample(found, targets, where, average)})


def classified(classes, models=2, records=400, seed=0):
    rng = np.random.RandomState(seed)
    labels = np.minimum(rng.geometric(0.7, records) - 1, classes - 1)
    logits = (rng.randn(models, records, classes) + np.eye(classes)[labels]).round(1)
    return Classification(from_arrays(labels * 1.0, labels)), logits, labels


@pytest.mark.parametrize("classes", [2, 3])
def test_a_classifiers_measures_are_the_means_of_each_models_own(classes):
    task, logits, labels = classified(classes)
    where = np.arange(400) % 2 == np.c_[[0, 1]]

    def expected(logits, labels):
        shares = special.softmax(logits, -1)
        scores = logits[:, 1] - logits[:, 0] if classes == 2 else shares
        return [
            metrics.accuracy_score(labels, logits.argmax(-1)),
            metrics.balanced_accuracy_score(labels, logits.argmax(-1)),
            metrics.roc_auc_score(labels, scores, multi_class="ovr"),
            metrics.log_loss(labels, shares),
        ]

    each = [expected(model[rows], labels[rows]) for model, rows in zip(logits, where, strict=True)]
    found = [estimate.value for estimate in measured(task, logits, where=where).values()]
    np.testing.assert_allclose(found, np.mean(each, axis=0), atol=1e-3)


def test_the_spread_of_auroc_and_balanced_accuracy_is_that_of_a_plain_bootstrap():
    task, logits, labels = classified(2, models=1)
    odds, draws = (
        logits[0, :, 1] - logits[0, :, 0],
        np.random.RandomState(1).randint(400, size=(300, 400)),
    )
    found = measured(task, logits, 1000)
    aurocs = [entangle.metrics.auc(odds[rows], labels[rows]) for rows in draws]
    balanced = [entangle.metrics.auc(odds[rows] > 0, labels[rows]) for rows in draws]
    assert found["test_auroc"].draws.std() == pytest.approx(np.std(aurocs), rel=0.15)
    assert found["test_balanced_accuracy"].draws.std() == pytest.approx(np.std(balanced), rel=0.15)


def test_a_regressions_measures_are_in_the_targets_own_units():
    rng = np.random.RandomState(0)
    targets = 500 + 40 * rng.randn(200)
    predictions, task = (
        targets + 20 * rng.randn(200),
        Regression(from_arrays(targets, targets, regression=True)),
    )
    found = measured(task, task.standardized(predictions)[None, :, None])
    assert found["test_rmse"].value == pytest.approx(
        metrics.root_mean_squared_error(targets, predictions), rel=1e-4
    )
    assert found["test_r2"].value == pytest.approx(metrics.r2_score(targets, predictions), rel=1e-4)


@pytest.mark.parametrize(
    ("given", "expected"),
    [("balanced", (2 / 3, 2)), ("yes:5", (0.5, 2.5)), ({"no": 1, "yes": 5}, (0.5, 2.5))],
)
def test_class_weights_average_to_one(config, given, expected):
    config.data.source, config.data.label, config.train.class_weights = "digits", "", given
    data = np.zeros(120), np.where(np.arange(120) < 90, "no", "yes")
    assert checked_plan(config, data).arms["cwrf"].recipe.class_weights == pytest.approx(expected)


@pytest.mark.usefixtures("no_report")
def test_class_weights_move_a_blind_model_to_the_weighted_shares(config, tmp_path):
    config.data.source, config.data.label, config.model.widths = "digits", "", ()
    config.data.stratify, config.train.weight_decay, config.train.batch_size = True, 0.0, 400
    config.train.epochs, config.train.learning_rate = 100, 0.5
    config.arms = {"each": entangle.arm("base", class_weights=("none", "balanced"))}
    labels = (np.arange(1000) < 100).astype(int)
    results = entangle.run_study(config, data=(np.zeros(1000), labels), workdir=tmp_path)
    stored = entangle.open_workdir(tmp_path)
    odds = [stored.signals(name)[:, stored.labels == "1"].mean() for name in stored.arms]
    np.testing.assert_allclose(special.expit(odds), [0.1, 0.5], atol=0.01)

    constant = {key: figure["value"] for key, figure in results["constant"].items()}
    entropy = -0.9 * np.log(0.9) - 0.1 * np.log(0.1)
    assert list(constant.values()) == pytest.approx([0.9, 0.5, 0.5, entropy])
    assert results["second_utility"] == "test_auroc"


@pytest.mark.parametrize("seed", range(5))
def test_a_stratified_split_gives_each_set_its_share_and_warns_of_too_few(seed):
    labels = (np.arange(500) < 10).astype(int)
    found = splits.split(seed, 500, 0.6, 0.2, None, 0, strata=labels)
    assert [labels[rows].sum() for rows in (found.pool, found.reference, found.test)] == [6, 2, 2]
    (warning,) = Classification(from_arrays(labels * 1.0, labels)).doubts(found)
    assert "6 of '1'" in warning.text


def test_held_out_labels_that_end_in_a_period_match_with_a_note():
    ours, theirs, others = (
        Classification(from_arrays(np.zeros(2), names))
        for names in (["<=50K", ">50K"], [">50K.", "<=50K."], ["low", "high"])
    )
    relabeled, notes = theirs.in_terms_of(ours.answers)
    labels = relabeled.dataset.labels
    assert labels.tolist() == [1, 0]
    assert "'>50K.' as '>50K'" in notes[0].text
    with pytest.raises(entangle.UsageError, match=r"'low'.*they have '<=50K'"):
        others.in_terms_of(ours.answers)
