"""From a finished study to the model that ships, and that model's own audit."""

import json
import shutil

import flax.linen as nn
import numpy as np
import pandas as pd
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import roc_auc_score

import entangle
from entangle.audit import splits
from entangle.release.records import ShippingRows
from entangle.report import cautions, terminal
from entangle.results import OneModel, Protected, Shipped
from entangle.stats.intervals import Interval
from entangle.store import checkpoints
from entangle.study.finished import reopen
from entangle.tasks.utility import Responses

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_report", "no_shadows")]


def people(seed, count):
    """Two rows a person, with a label so noisy that a network memorizes it."""
    rng = np.random.RandomState(seed)
    table = pd.DataFrame(rng.randn(2 * count, 20).round(3)).add_prefix("x")
    table["ill"] = np.where(table.x0 + rng.randn(2 * count) > 0, "yes", "no")
    return table.assign(person=[f"p{seed}-{row // 2}" for row in range(2 * count)])


def study_config(source):
    config = entangle.default_config()
    config.data.source, config.data.label, config.data.group = str(source), "ill", "person"
    config.model.widths, config.train.batch_size, config.score.steps = (64,), 20, 3
    config.audit.models, config.audit.resamples, config.audit.canaries = 6, 100, 4
    config.audit.attacks = ("loss", "lira", "combined")
    config.arms = {
        "undefended": entangle.arm("base"),
        "cwrf": entangle.arm("rewind", defense="hamp", epochs=1),
        "forest": entangle.arm(RandomForestClassifier(10)),
    }
    return config


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A table, other people's rows, a study of the table, and its undefended arm as shipped."""
    folder = tmp_path_factory.mktemp("home")
    people(0, 250).to_csv(folder / "data.csv", index=False)
    people(1, 150).to_csv(folder / "others.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("entangle.report.page.render", lambda *_: "")
        entangle.run_study(study_config(folder / "data.csv"), workdir=folder / "run")
    entangle.ship(folder / "run", folder / "shipped", arm="undefended", held_out=0.4)
    return folder


def summary(folder):
    return json.loads((folder / "ship.json").read_text())


def held_out(home, share):
    plan = reopen(home / "run", arm="cwrf").plan
    rows = ShippingRows.of(0, 500, plan.splits, share, False).held_out
    return np.isin(np.arange(500), rows)


@given(st.integers(0, 99), st.floats(0, 0.99), st.booleans())
def test_each_person_has_one_role_and_no_canary_is_held_out(seed, share, keeps_reference):
    persons = np.random.RandomState(seed).randint(120, size=300)
    split = splits.split(seed, 300, 0.6, 0.2, None, 5, persons)
    rows = ShippingRows.of(seed, 300, split, share, keeps_reference)
    assert sorted(np.concatenate(rows)) == list(range(300))
    assert sum(len(set(persons[role])) for role in rows) == len(set(persons))
    assert set(persons[rows.held_out]) <= set(persons[split.pool[~split.is_canary]])
    assert not set(rows.held_out) & set(split.pool[split.is_canary])
    assert (set(split.reference) <= set(rows.reference)) == keeps_reference


def test_the_figures_are_those_of_the_shipped_models_predictions(home):
    table, is_out, said = (
        pd.read_csv(home / "data.csv"),
        held_out(home, 0.4),
        summary(home / "shipped"),
    )
    model, measured = entangle.load(home / "shipped"), said["measured"]
    assert said["records"] == {"train": 500 - is_out.sum(), "reference": 0, "test": is_out.sum()}
    # It has memorized every record but those that were held out.
    right = model.predict(table) == table.ill
    assert (right[~is_out].mean(), right[is_out].mean()) == pytest.approx(
        (1, measured["utility"]["test_accuracy"]["value"])
    )
    auroc = roc_auc_score(table.ill[is_out] == "yes", model.predict_proba(table[is_out])[:, 1])
    assert measured["utility"]["test_auroc"]["value"] == pytest.approx(auroc, abs=2e-3)
    assert measured["worst"]["records"]["auc"]["low"] > 0.6
    assert said["audit"]["shadows"] == 6
    text = " ".join((home / "shipped/README.txt").read_text().split())
    assert f"It trained on {500 - is_out.sum()} records, and each audited model on" in text
    assert all(part in text for part in ("4 records into canaries", "has no defense"))


def test_the_folder_has_the_recipe_and_its_output_defense_and_nothing_else(home, tmp_path, command):
    status, output, _ = command("ship", home / "run", "--arm=cwrf", f"--output={tmp_path}/out")
    results, said = json.loads((home / "run/results.json").read_text()), summary(tmp_path / "out")
    assert (status, "release step" in " ".join(output.split())) == (0, True)
    assert said["settings"] == results["arms"]["cwrf"]["settings"]
    assert said["audited"]["worst"] == results["arms"]["cwrf"]["worst"]
    assert said["records"]["reference"] == results["data"]["reference"]
    names = {"model", "serving.json", "random_logits.npz", "ship.json", "README.txt"}
    assert {path.name for path in (tmp_path / "out").iterdir()} == names
    assert list(checkpoints.load(tmp_path / "out/model")) == ["params"]
    stored = b"".join(f.read_bytes() for f in (tmp_path / "out").rglob("*") if f.is_file())
    assert b"p0-" not in stored
    assert str(tmp_path).encode() not in stored


def test_an_estimators_arm_comes_back_fitted_and_only_from_python(home, tmp_path, command):
    config, table = study_config(home / "data.csv"), pd.read_csv(home / "data.csv")
    model = entangle.ship(home / "run", tmp_path / "out", config, arm="forest", held_out=0.4)
    assert model.estimator.n_estimators == len(model.estimator.estimators_) == 10
    assert not hasattr(config.arms.forest.procedure, "estimators_")
    accuracy = (model.predict(table) == table.ill)[held_out(home, 0.4)].mean()
    measured = summary(tmp_path / "out")["measured"]
    assert measured["utility"]["test_accuracy"]["value"] == pytest.approx(accuracy)
    assert measured["worst"]["records"]["auc"]["low"] > 0.6
    config.arms.forest = entangle.arm(RandomForestClassifier(10, bootstrap=False))
    with pytest.raises(entangle.UsageError, match=r"study ran with|has changed"):
        entangle.ship(home / "run", tmp_path / "other", config, arm="forest")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["{run}"], "name one with --arm: undefended, cwrf, forest"),
        (["{run}", "--arm=cwfr"], "Did you mean 'cwrf'"),
        (["{run}", "--arm=forest"], "--config=FILE"),
        (["{run}", "--arm=cwrf", "--config.train.epochs=1"], "must stay as it was audited"),
        (["{run}", "--arm=cwrf", "--config.data.source={others}"], "no longer holds the records"),
        (["{run}", "--arm=cwrf", "--held_out=20"], "share below 1"),
        (["{others}"], "holds no finished study"),
        ([], "workdir is missing"),
    ],
)
def test_a_mistake_is_named_and_nothing_ships(home, tmp_path, command, arguments, message):
    arguments = [a.format(run=home / "run", others=home / "others.csv") for a in arguments]
    status, _, errors = command("ship", *arguments, f"--output={tmp_path}/out")
    assert (status, message in errors, list(tmp_path.iterdir())) == (2, True, []), errors


def test_moved_data_is_found_and_with_nothing_held_out_it_says_so(home, tmp_path, command):
    shutil.copy(home / "data.csv", tmp_path / "moved.csv")
    flags = "--arm=undefended", "--held_out=0", f"--config.data.source={tmp_path}/moved.csv"
    status, output, _ = command("ship", home / "run", *flags, f"--output={tmp_path}/out")
    assert (status, "was not itself tested" in " ".join(output.split())) == (0, True)
    assert summary(tmp_path / "out")["records"]["train"] == 500


def test_a_search_of_the_first_release_ships_its_choice(unpacked, monkeypatch):
    monkeypatch.chdir(folder := unpacked("format-1"))
    entangle.ship("run", "out")
    results = json.loads((folder / "run/results.json").read_text())
    assert summary(folder / "out")["settings"] == results["arms"][results["chosen"]]["settings"]


def test_a_stored_folder_predicts_as_it_did_and_still_knows_its_members(unpacked, monkeypatch):
    """Never regenerate the sample."""
    monkeypatch.chdir(folder := unpacked("shipped-1"))
    said = pydantic.TypeAdapter(Shipped).validate_python(summary(folder / "shipped"))
    shares = entangle.load("shipped").predict_proba("data.csv")
    np.testing.assert_allclose(shares, pd.read_csv("predictions.csv").iloc[:, 1:], atol=1e-5)
    found = entangle.audit_model("shipped")["arms"]["model"]
    for key in ("test_accuracy", "test_log_loss"):
        assert found[key]["value"] == pytest.approx(said.measured.utility[key].value, abs=1e-4)


def auc(results, attack):
    return results["arms"]["model"]["records"][attack]["auc"]["value"]


def test_a_shipped_model_knows_its_members_and_meets_its_shadows(home):
    results = entangle.audit_model(home / "shipped", shadows=home / "run")
    said = summary(home / "shipped")
    assert results["audit"]["one_model"]["members"] == said["audit"]["members"]
    worst = results["arms"]["model"]["worst"]["records"]["auc"]
    assert worst["value"] == pytest.approx(said["measured"]["worst"]["records"]["auc"]["value"])
    assert auc(results, "lira") > auc(results, "loss") > 0.55


def test_the_loss_attack_is_the_auc_of_the_models_confidence(home, tmp_path, command):
    flags = f"--non_members={home}/others.csv", f"--workdir={tmp_path}"
    status, output, _ = command("audit", home / "shipped", *flags)
    members = pd.read_csv(home / "data.csv")[~held_out(home, 0.4)]
    table = pd.concat([members, pd.read_csv(home / "others.csv")])
    shares = entangle.load(home / "shipped").predict_proba(table)
    wrong = np.where(table.ill == "yes", shares[:, 0], shares[:, 1])
    expected = roc_auc_score(np.arange(len(table)) < len(members), -wrong)
    results = json.loads((tmp_path / "results.json").read_text())
    assert (status, auc(results, "loss")) == (0, pytest.approx(expected, abs=1e-3))
    assert results["data"]["warnings"] == []
    for text in (output, (tmp_path / "summary.html").read_text()):
        assert "finds much less than a full one" in " ".join(text.split())


def test_outside_the_pool_the_shadows_cannot_tell_who_is_in_it(home):
    """The model is a random draw, so only the design could give membership away."""
    weights = entangle.open_workdir(home / "run").initial_weights("undefended", 5)
    sides = {"members": home / "data.csv", "non_members": home / "others.csv"}
    results = entangle.audit_model(weights, **sides, shadows=home / "run", arm="undefended")
    assert results["audit"]["one_model"]["offline"]
    assert "lira" not in results["audit"]["attacks"]
    for attack in ("lira_offline", "rmia_offline"):
        assert auc(results, attack) == pytest.approx(0.5, abs=0.05)


def test_inside_and_outside_the_pool_a_record_gets_either_shadow_of_a_pair(home, monkeypatch):
    study = reopen(home / "run", arm="undefended")
    pool = study.plan.readings.data.pool
    records = np.concatenate([pool[0], pool[0] + 1]), np.tile(pool[1], 2)

    def by_parity(task, network, model, records):
        return Responses(np.full((len(records[1]), 1), model % 2))

    monkeypatch.setattr("entangle.study.finished.FinishedStudy.variables", lambda _, model: model)
    monkeypatch.setattr("entangle.study.finished.read_model", by_parity)
    shadows = study.shadows_elsewhere(study.reading_of(study.task), 0, records, records)
    for side in np.split(shadows.signals.records[1:], 2, axis=1):
        assert side.mean() == pytest.approx(0.5, abs=0.06)


def test_an_audit_with_a_studys_shadows_takes_its_own_resamples_and_can_be_compared(
    home, command, tmp_path
):
    shadows = f"--shadows={home / 'run'}", "--config.audit.resamples=123"
    entangle.ship(home / "run", tmp_path / "model", arm="undefended")
    assert command("audit", tmp_path / "model", *shadows, f"--workdir={tmp_path / 'own'}")[0] == 0
    assert json.loads((tmp_path / "own/results.json").read_text())["audit"]["resamples"] == 123
    assert command("compare", home / "run", tmp_path / "own", f"--output={tmp_path}/both")[0] == 0


def test_a_studys_own_model_leaks_as_much_as_the_study_found(home, tmp_path):
    stored, table = entangle.open_workdir(home / "run"), pd.read_csv(home / "data.csv")
    for name, side in (("in", stored.membership[0]), ("out", ~stored.membership[0])):
        table.iloc[stored.rows[side] - 2].to_csv(tmp_path / f"{name}.csv", index=False)
    sides = {"members": tmp_path / "in.csv", "non_members": tmp_path / "out.csv"}
    weights = stored.weights("undefended", 0)
    results = entangle.audit_model(weights, **sides, shadows=home / "run", arm="undefended")
    signals, is_in = (
        t[:, ~stored.is_canary] for t in (stored.signals("undefended"), stored.membership)
    )
    scores = entangle.attacks.lira(signals[0], signals[2:], is_in[2:])
    assert auc(results, "lira") == pytest.approx(roc_auc_score(is_in[0], scores), abs=1e-3)
    assert results["audit"]["one_model"]["shadows"] == 4


def test_sides_that_differ_or_are_swapped_get_a_warning(home, tmp_path, command):
    others = people(1, 150)
    others.assign(x3=others.x3 + 2).to_csv(tmp_path / "older.csv", index=False)
    flags = f"--non_members={tmp_path}/older.csv", f"--workdir={tmp_path}/run"
    output = " ".join(command("audit", home / "shipped", *flags)[1].split())
    assert "Warning: The members differ from the non-members" in output
    assert "The model cannot be judged on these records" in output
    assert "nothing to do with the model" in (tmp_path / "run/summary.html").read_text()
    swapped = {"members": home / "others.csv", "non_members": home / "data.csv"}
    assert "not swapped" in entangle.audit_model(home / "shipped", **swapped)["data"]["warnings"][0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--members={many}", "--non_members={others}"], "but the model trained on"),
        (["--members={others}"], "--non_members"),
        (["--non_members={data}"], "held-out records are in the training data"),
        (["--non_members={few}"], "at least 20 people on each side"),
        (["--arm=cwrf"], "only with --shadows"),
        (["--values=logits"], "is for a file of outputs"),
    ],
)
def test_an_audit_that_would_mislead_is_refused(home, tmp_path, command, arguments, message):
    paths = {name: home / f"{name}.csv" for name in ("data", "others")}
    for name, count in (("many", 300), ("few", 10)):
        people(2, count).to_csv(paths.setdefault(name, tmp_path / f"{name}.csv"), index=False)
    flags = [argument.format(**paths) for argument in arguments]
    status, _, errors = command("audit", home / "shipped", *flags, f"--workdir={tmp_path}/run")
    assert (status, message in errors) == (2, True), errors


@pytest.mark.parametrize(
    ("arm", "said"),
    [
        (entangle.arm("scratch", defense="none", epochs=1), "The defense reduced leakage"),
        (entangle.arm("rewind", rate=0.0, defense="none", epochs=0), "did not clearly help"),
    ],
)
def test_protect_says_whether_it_helped(home, tmp_path, arm, said, monkeypatch):
    monkeypatch.undo()  # That takes shadows.
    config = study_config(home / "data.csv")
    config.arms, config.score.steps = {"mine": arm}, entangle.default_config().score.steps
    found = entangle.protect(tmp_path / "out", config, arm="mine", held_out=home / "others.csv")
    before, after, change = (
        found["leakage"][when]["records"]["auc"]["value"] for when in ("before", "after", "change")
    )
    assert (before > 0.6, change) == (True, pytest.approx(after - before, abs=1e-6))
    assert said in terminal.protection_text(pydantic.TypeAdapter(Protected).validate_python(found))


def test_protects_reference_records_are_no_non_members_and_its_output_defense_is_named(
    home, tmp_path
):
    config, others = study_config(home / "data.csv"), home / "others.csv"
    made = entangle.protect(tmp_path / "out", config, held_out=others)
    results = entangle.audit_model(tmp_path / "out", non_members=others)
    audit = OneModel(**results["audit"]["one_model"] | {"blind": Interval(0.5, 0.5, 0.5)})
    assert audit.non_members == made["records"]["test"] == 150
    found, said = results["arms"]["model"]["test_log_loss"], made["after"]["test_log_loss"]
    assert found["value"] == pytest.approx(said["value"], abs=1e-5)
    assert "of the raw outputs" in cautions.of_one_model(audit)[-1]


@pytest.mark.parametrize("units", ["raw", "standardized", "neither"])
def test_a_regression_is_audited_and_protected_in_the_units_that_it_predicts(tmp_path, units):
    """With more weights than members, least squares fits the members exactly."""
    rng, module = np.random.RandomState(0), nn.Dense(1)
    x, y = rng.randn(120, 80).astype("f"), 50 + 4 * rng.randn(120)
    mean, scale = y[:60].mean(), y[:60].std()
    shift, factor = {"raw": (0, 1), "standardized": (mean, scale), "neither": (20, 1)}[units]
    kernel = np.linalg.lstsq(x[:60], (y[:60, None] - mean) / factor)[0]
    weights = {"kernel": kernel.astype("f"), "bias": np.float32([(mean - shift) / factor])}
    config, members, others = entangle.default_config(), (x[:60], y[:60]), (x[60:], y[60:])
    config.data.task, config.arms = "regression", {"cwrf": entangle.arm("rewind", epochs=0)}
    results = entangle.audit_model(
        weights, config, module=module, members=members, non_members=others
    )
    warned = any("far worse than a constant" in text for text in results["data"]["warnings"])
    assert warned == (units == "neither")
    if not warned:
        errors = (x[60:] @ kernel)[:, 0] * factor + mean - y[60:]
        rmse = results["arms"]["model"]["test_rmse"]["value"]
        assert (auc(results, "loss"), rmse) == pytest.approx((1, np.mean(errors**2) ** 0.5), 1e-3)
        given = {"data": members, "held_out": others, "checkpoint": weights, "initial": "fresh"}
        made = entangle.protect(tmp_path / "out", config, module=module, **given)
        assert made["target"] == pytest.approx({"mean": shift, "scale": factor})
        assert made["before"]["train_rmse"]["value"] < 1e-3


def test_a_search_with_a_swept_candidate_ships_from_any_directory(home, tmp_path, monkeypatch):
    monkeypatch.chdir(home)
    config = study_config("data.csv")
    config.frontier.budget, config.audit.canaries = 30.0, 0
    swept = entangle.arm("scratch", defense="none", epochs=(2, 3), role="candidate")
    config.arms = {"undefended": entangle.arm("base"), "short": swept}
    results = entangle.run_study(config, workdir=tmp_path / "run")
    assert not results.get("equal_utility")
    monkeypatch.chdir(tmp_path)
    other = ({"short:epochs=2", "short:epochs=3"} - {results["frontier"]["choice"]}).pop()
    entangle.ship("run", "out", arm=other)
    assert "no figures stand beside" in " ".join(summary(tmp_path / "out")["cautions"])
