"""Every packaged study is planned, and many run at a tiny size, so that none can rot."""

import json

import numpy as np
import pytest
from entangle.configs import (
    airbench,
    claims,
    continual,
    decoder,
    distilgpt2,
    fair_trial,
    federated,
    fine_tunes,
    forgetting,
    frontier,
    image_classifier,
    language,
    location,
    paper,
    quickstart,
    rewinds,
    sinks,
    sweep,
    table,
    text_classifier,
)

import entangle
from entangle.study.run import checked_plan

pytestmark = pytest.mark.slow

rng = np.random.RandomState(0)
LABELS = np.arange(120) % 10
IMAGES = rng.randint(0, 256, (120, 4, 4, 3)).astype(np.uint8), LABELS
FEATURES = rng.randn(120, 6), LABELS
TEXTS = ["".join(letters) for letters in rng.choice(list("abc "), (120, 15))]


def shrunk(config, attacks=("loss", "lira"), **model):
    """Few attacks by default, since each new model would compile the probes again."""
    config.audit.attacks = attacks
    config.data.source, config.data.label, config.data.separator = "digits", "", None
    config.data.pool, config.data.reference, config.data.test = 40, 20, 20
    config.train.epochs, config.train.batch_size, config.score.batch_size = 1, 10, 10
    config.audit.models, config.audit.canaries, config.audit.resamples = 4, 4, 100
    config.finetune.epochs, config.score.steps = 1, 1
    config.model.update(model)
    for arm in config.arms.values():
        for key, value in arm.items():
            if isinstance(value, tuple) and value:
                arm[key] = tuple({value[0], value[-1]}) if "rate" in key else value[:1]
    return config


def sound(results):
    return all(
        0 <= arm["worst"]["records"]["auc"]["value"] <= 1 for arm in results["arms"].values()
    )


def test_every_config_is_tested_here(root):
    assert {path.stem for path in root.glob("configs/[!_]*.py")} <= globals().keys()


def test_the_demo_the_sweeps_and_the_searches_are_valid():
    """tests/cli/test_run.py runs the demo, and tests/study sweeps and searches among such arms."""
    for module in (quickstart, sweep, location, frontier):
        assert checked_plan(shrunk(module.get_config()), FEATURES).baseline == "undefended"
    plan = checked_plan(table.get_config("forest"), FEATURES)
    assert (plan.baseline, "forest:min_samples_leaf=10" in plan.arms) == (None, True)


def test_the_federated_study_reports_the_server_and_what_noise_proves(tmp_path):
    config = shrunk(federated.get_config(), widths=(8,))
    config.finetune.epochs = entangle.default_config().finetune.epochs
    results = entangle.run_study(config, data=FEATURES, workdir=tmp_path)
    arms = {name.partition(":")[0]: arm for name, arm in results["arms"].items()}
    assert [name for name, arm in arms.items() if "server" not in arm["worst"]] == ["central"]
    assert {"fedmia", "span", "lira_unnoised"} < arms["critical"]["server"].keys()
    assert arms["critical"]["privacy"]["epsilon"] is arms["random"]["privacy"]["epsilon"] is None
    assert arms["everywhere"]["privacy"]["epsilon"] > 1000
    gap = results["comparisons"]["critical:noise=0.003"]["random:noise=0.003"]["server"]["auc"]
    ours, theirs = (arms[n]["worst"]["server"]["auc"]["value"] for n in ("critical", "random"))
    assert gap["value"] == pytest.approx(ours - theirs)
    page = (tmp_path / "report.html").read_text()
    assert "gives no finite ε" in page
    assert "What does the server learn?" in page


def test_the_continual_study_plots_both_accuracies_and_the_leak(tmp_path):
    config = shrunk(continual.get_config(), widths=(8,))
    config.finetune.epochs, config.arms.privacy.later_tasks = 10, (1, 2)
    results = entangle.run_study(config, data=FEATURES, workdir=tmp_path)
    later = results["arms"]["privacy:later_tasks=2"]
    assert later["trains_on_reference"]
    assert "reference" not in later["worst"]
    rivals = results["comparisons"]["privacy:later_tasks=1"]
    assert [name for name in rivals if "latest_task_accuracy" not in rivals[name]] == ["undefended"]
    assert len(rivals) == 5
    section = (tmp_path / "report.html").read_text().partition("What does later_tasks change?")[2]
    assert section.partition("<h2>")[0].count("<img") == 3


def test_the_forgetting_study_has_its_controls_and_every_other_arm_forgets():
    """tests/test_forgetting.py trains such arms."""
    arms = checked_plan(forgetting.get_config()).arms
    assert {"retrained", "retrained_briefly", "fine_tuned", "neggrad", "del"} < arms.keys()
    assert [name for name, arm in arms.items() if not arm.settings.forgets] == ["undefended"]


def test_the_study_of_sinks_measures_each_arms_entanglement(tmp_path):
    config = shrunk(sinks.get_config(), widths=(8,))
    config.audit.clean_utility = False
    del config.arms.narrow, config.arms.ccl, config.arms.decay
    results = entangle.run_study(config, data=FEATURES, workdir=tmp_path)
    figures = {name: arm["entanglement_pearson"] for name, arm in results["arms"].items()}
    assert figures["undefended"] == pytest.approx(results["entanglement"]["pearson"])
    assert figures["tied_dropout"] != figures["undefended"]
    assert "Does entanglement fall?" in (tmp_path / "report.html").read_text()
    texts = shrunk(sinks.get_config("texts"), width=8, depth=1, heads=1)
    texts.data.length = 16
    assert checked_plan(texts, TEXTS).arms["memsinks"].recipe.defense.hidden_layers


def small_trial(model):
    config = fair_trial.get_config(model)
    config.data.pool, config.data.reference, config.data.test = 40, 20, 20
    config.data.source, config.model.widths = "digits", (4,)
    return config


@pytest.mark.parametrize("model", ["cnn", "resnet18"])
def test_the_untuned_trials_give_every_series_as_many_settings_and_fine_tune_on_a_cosine(model):
    arms = checked_plan(small_trial(model), IMAGES).arms.values()
    series = [arm.settings.series for arm in arms if arm.settings.point]
    assert {series.count(name) for name in series} == {4}
    assert all(arm.recipe.cuts == (None if arm.ranking else (0.5, 0.8)) for arm in arms)


def test_the_fair_trial_reports_the_first_of_as_many_trials_under_other_seeds():
    tuning, trial = (checked_plan(small_trial(name), IMAGES) for name in ("tuning", "airbench"))
    assert not set(tuning.seeds) & set(trial.seeds)
    assert {len(trials) for trials in fair_trial.TRIALS.values()} == {7}
    assert len({str(arm.settings.used) for arm in tuning.arms.values()}) == 1 + 5 * 7
    for name in fair_trial.TRIALS:
        assert trial.arms[name].settings.used == tuning.arms[f"{name}_1"].settings.used


@pytest.mark.parametrize("data", ["digits", "other"])
def test_no_control_of_the_rewinds_trains_for_longer_than_they_do(data):
    config = rewinds.get_config(data)
    for arm in checked_plan(config).arms.values():
        if arm.settings.procedure == "scratch":
            assert arm.recipe.epochs <= config.train.epochs + config.finetune.epochs


def test_the_fast_networks_study_for_a_gpu_is_valid():
    """tests/models/test_models.py trains that network."""
    config = shrunk(airbench.get_config(), ("loss",), widths=(4,))
    unused = entangle.default_config()  # No arm scores or fine-tunes.
    config.finetune.epochs = unused.finetune.epochs
    config.score.update(steps=unused.score.steps, batch_size=unused.score.batch_size)
    assert checked_plan(config, IMAGES).baseline == "undefended"


def test_the_claims_get_a_verdict_and_a_figure_each(tmp_path):
    config = shrunk(claims.get_config(), ("loss", "lira", "lira_released"), widths=(4,))
    config.arms.critical_untuned.rate = config.arms.random_untuned.rate = (0.01,)
    config.arms.dpsgd_scratch.epsilon = (2.0,)
    results = entangle.run_study(config, data=IMAGES, workdir=tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert list(results["claims"]) == list("12345")
    assert page.count('<figure class="plot"') == 10
    assert "no end-to-end guarantee" in page
    private = [
        results["arms"][f"dpsgd_{n}"]["privacy"]
        for n in ("scratch:epsilon=2.0", "rewound:epsilon=512.0")
    ]
    assert [p["covers"] for p in private] == ["training", "fine-tuning"]
    assert 1.99 < private[0]["epsilon"] <= 2
    assert "lira_released" in results["arms"]["hamp_scratch:gamma=0.5"]["records"]


@pytest.mark.parametrize(("model", "data"), list(zip(paper.MODELS, paper.SOURCES, strict=True)))
def test_the_papers_scale_is_valid(model, data):
    """The claims' test runs every arm, and tests/models and tests/devices run every model."""
    sizes = {"width": 4, "depth": 1, "heads": 1} if model == "vit" else {"widths": (4,)}
    config = shrunk(paper.get_config(f"{model},{data}"), **sizes)
    assert len(checked_plan(config, IMAGES).arms) > 20


def test_the_language_study_measures_perplexity_and_secrets(tmp_path):
    config = shrunk(language.get_config(), None, width=8, depth=1, heads=1)
    config.data.length = 16
    arms = "undefended", "cwrf"
    results = entangle.run_study(config, data=TEXTS, workdir=tmp_path, arms=arms)
    arm = results["arms"]["cwrf"]
    assert {"loss", "zlib", "reference", "min_k", "min_k_plus", "lira", "rmia"} <= arm[
        "records"
    ].keys()
    assert 1 < arm["test_perplexity"]["value"] < 257
    assert 0 <= arm["secret_exposure"]["value"] <= 6
    assert results["entanglement"]["by_kind"].keys() == {"embedding", "attention", "mlp", "norm"}
    assert "test perplexity" in (tmp_path / "report.html").read_text()
    config.finetune.defense = "hamp"
    with pytest.raises(entangle.UsageError, match="hamp needs one label a record"):
        checked_plan(config, TEXTS)


@pytest.mark.usefixtures("no_report")
def test_distilgpt2s_study_on_the_small_model(tmp_path):
    (tmp_path / "texts.jsonl").write_text("\n".join(json.dumps({"text": t}) for t in TEXTS))
    config = shrunk(distilgpt2.get_config(), pretrained=None, width=8, depth=1, heads=1)
    config.run.devices = None
    assert sound(entangle.run_study(config, data=tmp_path / "texts.jsonl"))


def test_the_language_study_takes_any_source_as_a_flag(tmp_path):
    (tmp_path / "texts.jsonl").write_text("\n".join(json.dumps({"text": t}) for t in TEXTS))
    config = language.get_config()
    config.data.source = str(tmp_path / "texts.jsonl")
    assert len(checked_plan(config).splits.pool) == 80


WORDS = [" ".join(letters) for letters in rng.choice(list("abcdefgh"), (120, 6))]
FINE_TUNES = {
    "decoder": (decoder, "llama", WORDS),
    "texts": (text_classifier, "sentences", (WORDS, LABELS)),
    "images": (image_classifier, "resnet", IMAGES),
}


@pytest.mark.parametrize("name", fine_tunes.STUDIES)
def test_the_studies_of_fine_tunes_are_valid(hub, name):
    """tests/study/test_fine_tunes.py trains such arms."""
    quick, model, records = FINE_TUNES.get(name, FINE_TUNES["decoder"])
    sizes = [name, f"{name},large"] if name in fine_tunes.LARGE else [name]
    for config in quick.get_config(), *map(fine_tunes.get_config, sizes):
        config.data.source, config.model.pretrained = "digits", str(hub / model / "base")
        config.data.sample, config.data.pool, config.data.reference = None, 40, 20
        config.data.test, config.data.length = 20, None if name == "images" else 16
        assert {"undefended"} < checked_plan(config, records).arms.keys()
