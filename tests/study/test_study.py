import collections
import csv
import json
import tracemalloc

import jax
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import entangle
from entangle.audit.splits import in_pairs
from entangle.engine.fleet import Fleet
from entangle.report import terminal
from entangle.results import Results
from entangle.rewinding import Rewind
from entangle.scenarios.mask_stability import StabilityPlan
from entangle.store import checkpoints
from entangle.store.blocks import Store
from entangle.study.run import checked_plan
from entangle.study.run import run as run_plan

pytestmark = pytest.mark.slow


def run(config, folder):
    return run_plan(checked_plan(config), folder).results.to_json()


def kinds(computed):
    found = sorted({kind for kind, _ in computed})
    computed.clear()
    return found


def stored(folder, path):
    (block,) = (folder / path).glob("models-*")
    return checkpoints.load(block / "checkpoint")


def test_results_follow_from_the_stored_checkpoints(config, tmp_path):
    study = checked_plan(config)
    results = run_plan(study, tmp_path).results.to_json()
    assert json.loads((tmp_path / "results.json").read_text()) == results
    arm = results["arms"]["cwrf"]
    model, initial = (
        stored(tmp_path, arm["checkpoints"]),
        stored(tmp_path, f"store/{study.base_model.initial.key}"),
    )
    masks = jax.tree.leaves(model["mask"])
    assert sum(mask.reshape(4, -1).sum(1) for mask in masks).tolist() == [round(0.05 * 515)] * 4
    for now, then, mask in zip(
        *map(jax.tree.leaves, (model["variables"], initial)), masks, strict=True
    ):
        assert (now[mask] == then[mask]).all()

    def logits(inputs):
        first, second = model["variables"]["params"].values()
        hidden = np.maximum(inputs @ first["kernel"] + first["bias"][:, None], 0)
        return hidden @ second["kernel"] + second["bias"][:, None]

    (pool, labels), _, (test, test_labels) = study.readings.data[:3]
    is_member = in_pairs(0, np.arange(4), len(labels))
    signals = entangle.attacks.signal(logits(pool), labels)
    expected = roc_auc_score(is_member.ravel(), signals.ravel())
    assert arm["records"]["loss"]["auc"]["value"] == pytest.approx(expected, abs=1e-3)
    assert arm["test_accuracy"]["value"] == pytest.approx(
        np.mean(logits(test).argmax(-1) == test_labels)
    )
    assert arm["train_accuracy"]["value"] == pytest.approx(
        np.mean(logits(pool).argmax(-1) == labels, where=is_member)
    )
    assert arm["worst"]["records"]["auc"]["value"] == max(
        a["auc"]["value"] for a in arm["records"].values()
    )
    assert arm["records"]["lira"]["tpr@0.01"] is None


@pytest.mark.usefixtures("no_report")
def test_only_what_depends_on_a_change_is_computed_again(config, table, tmp_path, computed):
    first = run(config, tmp_path)
    everything = kinds(computed)
    assert run(config, tmp_path) == first
    assert kinds(computed) == []

    config.arms.other = entangle.arm("rewind", rate=0.5)
    assert run(config, tmp_path)["arms"]["cwrf"] == first["arms"]["cwrf"]
    assert [kind for kind, _ in computed] == ["defended", "signals", "signals"]
    del config.arms.other
    computed.clear()

    config.audit.models = 6
    run(config, tmp_path)
    assert {model for _, models in computed for model in models} == {4, 5}
    config.audit.models = 4
    computed.clear()

    config.train.learning_rate = 0.04
    run(config, tmp_path)
    assert kinds(computed) == [kind for kind in everything if kind != "initial"]

    header, *rows = table.read_text().splitlines()
    for edited in ([rows[0][:-1] + "b", *rows[1:]], rows[::-1]):
        table.write_text("\n".join([header, *edited]))
        run(config, tmp_path)
        assert kinds(computed) == everything


def test_old_results_survive_until_the_new_ones_are_whole(config, tmp_path, monkeypatch):
    run(config, tmp_path / "run")
    before = {path: path.read_bytes() for path in (tmp_path / "run").glob("*.*")}
    config.rewind.rate = 0.5
    monkeypatch.setattr("entangle.report.page.render", lambda *_: "\ud800")  # Cannot be encoded.
    with pytest.raises(UnicodeEncodeError):
        run(config, tmp_path / "run")
    assert {path: path.read_bytes() for path in (tmp_path / "run").glob("*.*")} == before


@pytest.mark.usefixtures("no_report")
def test_a_sweep_compiles_its_fine_tuning_once(config, tmp_path, monkeypatch, computed):
    traces, loop = [], Rewind.loop
    monkeypatch.setattr(Rewind, "loop", lambda *a, **k: traces.append(1) or loop(*a, **k))
    config.finetune.batch_size = 9  # No other test has compiled this.
    config.arms = {
        "tuned": entangle.arm("rewind", rate=(0.01, 0.1, 0.3)),
        "random": entangle.arm("rewind", rate=(0.01, 0.1), score="random", epochs=0),
    }
    run(config, tmp_path)
    assert len(traces) == 3  # The loop's beginning, its steps and its end.
    counts = collections.Counter(kind for kind, _ in computed)
    assert (counts["base"], counts["scores"], counts["defended"]) == (1, 3, 5)


def test_a_diverged_arm_is_named_and_gets_no_figure(config, tmp_path):
    config.arms.wild = entangle.arm("rewind", learning_rate=1e20)
    results = run(config, tmp_path)
    assert "wild" in results["arms"]["wild"]["error"]
    assert "models 0, 1, 2, 3. Lower" in results["arms"]["wild"]["error"]
    assert "test_accuracy" not in results["arms"]["wild"]
    assert "wild" not in results["comparisons"]["cwrf"]
    assert "training gave NaN" in (tmp_path / "report.html").read_text()


def test_a_diverged_base_model_leaves_no_figure_at_all(config, tmp_path):
    config.train.learning_rate = 1e20
    results = run(config, tmp_path)
    assert all("train.learning_rate" in arm["error"] for arm in results["arms"].values())
    assert "entanglement" not in results


def test_records_keep_their_rows_their_twins_and_their_text(config, table, tmp_path):
    text = table.read_text().replace(",a\n", ",=1+<b>x</b>\n")
    table.write_text(text + text.splitlines()[1] + "\n")
    assert run(config, tmp_path)["data"]["duplicates"] == 2
    lines = table.read_text().splitlines()
    with (tmp_path / "records.csv").open() as file:
        records = list(csv.DictReader(file))
    assert len(records) == 72
    for record in records:
        label = lines[int(record["row"]) - 1].split(",")[-1]
        assert record["label"] == ("'" + label if label.startswith("=") else label)
        assert record["has_twin"] == str(int(record["row"] in ("2", "122")))
    page = (tmp_path / "report.html").read_text()
    assert "2 records that have an identical twin" in page
    assert "&lt;b&gt;x" in page
    assert "<b>x" not in page
    assert "<script" not in page
    assert 'src="http' not in page


@pytest.mark.usefixtures("no_report")
def test_memory_does_not_grow_with_the_models_weights(config, tmp_path):
    config.model.widths, config.train.epochs, config.finetune.epochs = (2000,), 1, 1
    config.run.models_per_device = 2

    def peak(models):
        config.audit.models = models
        tracemalloc.start()
        run(config, tmp_path / str(models))
        highest = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return highest

    run(config, tmp_path / "warm-up")
    weights_of_one_stage = 12 * 32_003 * 4
    assert peak(16) - peak(4) < weights_of_one_stage


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("damage", ["truncate", "flip", "delete"])
def test_damaged_work_is_computed_again_and_never_used(config, tmp_path, computed, damage):
    expected = run(config, tmp_path / "run")
    for path in (
        expected["arms"]["undefended"]["checkpoints"],
        expected["arms"]["undefended"]["signals"],
    ):
        files = [p for p in (tmp_path / "run" / path).glob("models-*/**/*") if p.is_file()]
        victim = max(
            (p for p in files if p.name != "manifest.json"), key=lambda p: p.stat().st_size
        )
        content = victim.read_bytes()
        victim.unlink()
        if damage != "delete":
            victim.write_bytes(content[:-9] if damage == "truncate" else content[:-9] + b"\xff" * 9)
    computed.clear()
    assert run(config, tmp_path / "run") == expected
    assert kinds(computed) == ["base", "signals"]


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("digests", [True, False])
def test_a_repaired_base_takes_its_dependents_along_only_if_it_differs(
    config, tmp_path, monkeypatch, computed, forget_digests, digests
):
    def repair():
        (tmp_path / "run" / first["arms"]["undefended"]["checkpoints"]).rename(next(spare))
        computed.clear()
        return run(config, tmp_path / "run")

    first, spare = run(config, tmp_path / "run"), (tmp_path / name for name in "ab")
    if not digests:
        forget_digests(tmp_path)
    assert repair() == first
    assert set(kinds(computed)) - {"signals"} == {"base"}

    def differently(self, procedure, stream, *others):
        results = fleet_run(self, procedure, stream, *others)
        return jax.tree.map(lambda w: w / 2, results) if stream == "base" else results

    fleet_run = Fleet.run
    monkeypatch.setattr(Fleet, "run", differently)
    repaired = repair()
    assert kinds(computed) == ["base", "defended", "inspection", "scores", "signals"]
    assert repaired == run(config, tmp_path / "fresh") != first


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("own", [{"rate": 0.3}, {"rate": 0.2, "score": "magnitude"}])
def test_the_critical_weights_are_those_that_the_arm_rewinds(config, tmp_path, own):
    config.arms.cwrf, config.arms.other = entangle.arm("rewind", **own), entangle.arm("rewind")
    results = run(config, tmp_path)
    found, mask = results["entanglement"], stored(tmp_path, results["arms"]["cwrf"]["checkpoints"])
    assert (found["rate"], found.get("ranked_by")) == (own["rate"], own.get("score"))
    for path, layer in found["layers"].items():
        name, part = path.split("/")
        assert layer["critical"]["value"] == mask["mask"][name][part].sum() / 4
    ranking = " by magnitude" * ("score" in own)
    assert f"The top {own['rate']:.0%}{ranking} lie" in " ".join(
        terminal.closing_text(Results.from_json(results)).split()
    )


@pytest.mark.parametrize(
    ("arms", "rate"),
    [
        ({"mine": entangle.arm("rewind", rate=0.3, epochs=(1, 2))}, 0.3),
        ({"cwrf": entangle.arm("rewind", rate=(0.3,)), "other": entangle.arm("rewind")}, 0.3),
        ({"cwrf": entangle.arm("remove", rate=0.3)}, 0.3),
        ({"mine": entangle.arm("rewind", rate=(0.2, 0.3))}, 0.05),
        ({"cwrf": entangle.arm("prune", rate=0.9)}, 0.05),
    ],
)
def test_the_inspected_rate_is_the_arms_unless_they_disagree(config, arms, rate):
    config.arms = arms
    assert checked_plan(config).inspection.procedure.rate == rate


def test_an_arms_own_settings_do_not_train_the_agreement_anew(config, tmp_path):
    def keys():
        pending = StabilityPlan(checked_plan(config)).pending(Store(tmp_path), fleet=None)
        return {stage.kind: stage.key for stage, _ in pending}

    shared = keys()
    config.arms.cwrf = entangle.arm("rewind", rate=0.3, score_steps=2)
    assert [kind for kind, key in keys().items() if key == shared[kind]] == ["agreement"]


@pytest.mark.parametrize("separation", [3.0])
def test_an_arm_that_is_not_shown_to_learn_is_named_first(config, tmp_path):
    config.arms.cwrf = entangle.arm("rewind", rate=1.0, epochs=0)
    results = run(config, tmp_path)
    assert [arm["learned"] for arm in results["arms"].values()] == [True, False]
    (warning,) = results["data"]["warnings"]
    assert warning.startswith("The arm 'cwrf' could not be shown to beat a constant")
    for text in (
        terminal.closing_text(Results.from_json(results)),
        (tmp_path / "report.html").read_text(),
    ):
        assert text.index("Warning:") < text.lower().index("rewound model")
        assert "reduced leakage" not in text


@pytest.mark.usefixtures("no_report")
def test_clean_accuracy_is_that_of_the_study_without_canaries(config, tmp_path, computed):
    config.audit.clean_utility = True
    plain = run(config, tmp_path / "plain")
    assert plain["utility"] == "test_accuracy"
    config.audit.canaries = 20
    results = run(config, tmp_path / "both")
    assert results["utility"] == "clean_test_accuracy"
    for name, arm in results["arms"].items():
        for key in ("test_accuracy", "train_accuracy", "reference_accuracy"):
            assert arm[f"clean_{key}"] == plain["arms"][name][key]
    arm = results["arms"]["undefended"]
    assert arm["test_accuracy"] != arm["clean_test_accuracy"]

    computed.clear()
    config.audit.clean_utility = False
    without = run(config, tmp_path / "both")["arms"]["undefended"]
    assert without == {key: value for key, value in arm.items() if not key.startswith("clean_")}
    assert computed == []
