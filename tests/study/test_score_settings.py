"""The gap score, the settings of the scores, and the defenses' default forms, in a study."""

import jax
import numpy as np
import pytest

import entangle
from entangle import arm, procedures
from entangle.models.classifiers import MLP
from entangle.models.network import Network
from entangle.scorers import SCORES
from entangle.store import workdir
from entangle.study.run import checked_plan


@pytest.mark.slow
@pytest.mark.usefixtures("no_report")
def test_a_study_audits_what_the_gap_score_reads_and_never_picks_a_bias(config, tmp_path):
    config.score.skip_biases = True
    config.data.update(pool=40, reference=64, test=16)
    config.arms = {
        "cwrf": arm("rewind", score="gap", rate=0.5, defense="none"),
        "pruned": arm("prune", rate=0.5, defense="none"),
    }
    arms = entangle.run_study(config, workdir=tmp_path / "run")["arms"]
    assert [name for name in arms if "reference" in arms[name]["worst"]] == ["cwrf"]
    stored = entangle.open_workdir(tmp_path / "run")
    for name in arms:
        layers = stored.masks(name, 0).values()
        assert not any(layer["bias"].any() for layer in layers)
        assert sum(layer["kernel"].sum() for layer in layers) == (12 * 32 + 32 * 3) / 2


def test_a_search_tries_the_gap_score_only_on_a_public_reference_set(config):
    config.frontier.budget = 3.0
    config.arms.gap = arm("rewind", score="gap")
    assert "gap" not in checked_plan(config).arms
    config.frontier.public_reference = True
    assert "gap" in checked_plan(config).arms


@pytest.mark.slow
def test_a_studys_scores_take_a_regression_on_zeros_and_ones():
    network = Network(MLP(1, widths=()))
    inputs = np.random.RandomState(0).normal(size=(6, 2)).astype(np.float32)
    targets = np.arange(6, dtype=np.float32) % 2
    data = procedures.Data(*[(inputs, targets)] * 3, member_rows=np.arange(6))
    weights = {"kernel": np.float32([[1], [2]]), "bias": np.float32([0])}
    model = {"variables": {"params": {"Dense_0": weights}}}
    gradients = inputs * (inputs @ [1, 2] - targets)[:, None]
    expected = {"learnability": abs(gradients.mean(0) * [1, 2]), "fisher": (gradients**2).mean(0)}
    for name, values in expected.items():
        score = procedures.Score(name, SCORES[name]())
        scores = score(jax.random.key(0), network, data, model, model)
        np.testing.assert_allclose(scores["Dense_0"]["kernel"][:, 0], values, rtol=1e-5)


def test_the_direction_of_the_kl_term_reaches_the_score(config):
    config.arms.other = arm("rewind", score_kl_direction="reverse")
    arms = checked_plan(config).arms
    assert arms["other"].ranking.key != arms["cwrf"].ranking.key
    config.arms.other.score = "magnitude"
    with pytest.raises(entangle.UsageError, match="score_kl_direction is set"):
        checked_plan(config)


def with_both_defenses(config):
    config.arms = {name: arm("scratch", defense=name) for name in ("relaxloss", "hamp")}
    config.arms.relaxloss.alpha = 0.5
    config.score.steps = entangle.default_config().score.steps
    return config


def forms(config, data=None):
    arms = checked_plan(config, data).arms
    return arms["relaxloss"].recipe.defense.form, arms["hamp"].recipe.defense.reduction


def test_the_defenses_take_their_authors_forms_for_the_data(config):
    assert forms(with_both_defenses(config)) == ("tables", "mean")
    images = np.random.RandomState(0).randint(256, size=(120, 4, 4, 3)).astype(np.uint8)
    config = with_both_defenses(entangle.default_config())
    assert forms(config, (images, np.arange(120) % 3)) == ("images", "mean")


def test_a_stored_config_keeps_the_forms_that_it_ran_with(config):
    stored = checked_plan(with_both_defenses(config)).settings.resolved()
    assert forms(workdir.as_config(stored)) == ("tables", "mean")
    del stored["score"]["kl_direction"], stored["score"]["skip_biases"]
    assert forms(workdir.as_config(stored)) == (None, None)
