"""The whole of a model's folder can be published."""

import json
import random
import secrets
import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import SGDClassifier

import entangle
from entangle.defenses import accounting
from entangle.models import MLP
from entangle.release import serving
from entangle.store import checkpoints, workdir

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_report", "no_shadows")]
PRIVATE = (
    "Madeup Person",
    "example.org",
    "P00",
    "P01",
    "P02",
    "P03",
    "1950-0",
    "seen on visit",
    "astronaut",
)


def patients(count=400):
    """Two rows each. One of them has a job that nobody else has."""
    rng, person = np.random.RandomState(0), np.arange(2 * count) // 2
    table = pd.DataFrame({"patient": [f"P{n:04}" for n in person]})
    table["name"] = [f"Madeup Person{n}" for n in person]
    table["email"] = [f"p{n}@example.org" for n in person]
    table["born"] = [f"1950-0{1 + n % 9}-{1 + n // 9 % 28:02}" for n in person]
    table["notes"] = [f"seen on visit {row}" for row in range(2 * count)]
    table["job"] = np.where(person == 0, "astronaut", np.where(person % 2, "nurse", "none"))
    table["age"] = rng.normal(50, 12, 2 * count).round(5)
    return table.assign(ill=np.where(table.age + rng.normal(0, 4, 2 * count) > 50, "yes", "no"))


def study_config(source):
    config = entangle.default_config()
    config.data.source, config.data.label, config.data.group = str(source), "ill", "patient"
    config.model.widths, config.train.batch_size, config.train.epochs = (8,), 40, 5
    config.audit.models, config.audit.resamples = 4, 100
    config.audit.attacks = ("loss", "lira")
    private = {"defense": "dpsgd", "epsilon": 4.0, "epochs": 5, "class_weights": "balanced"}
    config.arms = {
        "undefended": entangle.arm("base"),
        "still": entangle.arm("base", epochs=0),
        "private": entangle.arm("scratch", **private),
        "by_row": entangle.arm("scratch", defense="dpsgd", noise=2.0, epochs=1, unit="row"),
        "Madeup Person7": entangle.arm("base", epochs=1),
        "linear": entangle.arm(SGDClassifier(loss="log_loss", random_state=3)),
    }
    return config


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A table, its study, and the folders `plain` and `private` that were shipped from that."""
    folder = tmp_path_factory.mktemp("home")
    patients().to_csv(folder / "data.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("entangle.report.page.render", lambda *_: "")
        entangle.run_study(study_config(folder / "data.csv"), workdir=folder / "run")
    entangle.ship(folder / "run", folder / "plain", arm="undefended")
    entangle.ship(folder / "run", folder / "private", arm="private")
    return folder


def read(path):
    return json.loads(path.read_text())


def leaks(folder, *more):
    stored = b"".join(file.read_bytes() for file in folder.rglob("*.*") if file.is_file())
    return [text for text in (*PRIVATE, *map(str, more)) if text.encode() in stored]


def weights(folder):
    leaves = jax.tree.leaves(checkpoints.load(folder / "model"))
    return np.concatenate([np.ravel(leaf) for leaf in leaves])


@pytest.mark.parametrize("name", ["plain", "private"])
def test_no_file_names_a_person_or_a_path_and_the_model_predicts(home, root, tmp_path, name):
    model, table = entangle.load(home / name), patients()
    model.export(tmp_path / "export", format="stablehlo")
    assert leaks(home / name, home) == leaks(tmp_path / "export", home, root, "site-packages") == []
    assert (model.predict(table) == table.ill).mean() > 0.8
    _, job, age = model.encoding
    assert job["categories"] == ["none", "nurse"]
    assert (age["mean"] % 2, abs(age["mean"] - 50) < 7, 8 <= age["scale"] <= 23) == (0, True, True)
    rows = [{"born": "1950-05-01", "job": job, "age": 50} for job in ("astronaut", "pilot")]
    rare, unseen = model.predict_proba(rows)
    assert rare.tolist() == unseen.tolist()


def test_the_start_is_drawn_anew_each_time_and_is_not_the_seeds(home, tmp_path):
    for name in "ab":
        entangle.ship(home / "run", tmp_path / name, arm="still", held_out=0)
    first, second = (checkpoints.load(tmp_path / name / "model") for name in "ab")
    of_seed = entangle.open_workdir(home / "run").initial_weights("still", 0)
    kernels = [each["params"]["Dense_0"]["kernel"] for each in (first, second, of_seed)]
    assert len(np.unique(kernels)) == np.size(kernels)


def test_an_estimator_is_fitted_with_no_seed_and_the_callers_generators_stay(home, tmp_path):
    random.seed(11)
    expected, config = random.getstate(), study_config(home / "data.csv")
    first, second = (
        entangle.ship(home / "run", tmp_path / name, config, arm="linear").estimator
        for name in "ab"
    )
    assert (first.random_state, random.getstate()) == (None, expected)
    assert (first.coef_ != second.coef_).any()


def test_a_rare_value_anywhere_in_the_folder_stops_it(home, tmp_path):
    with pytest.raises(entangle.UsageError, match=r"ship\.json would publish 'Madeup Person7'"):
        entangle.ship(home / "run", tmp_path / "out", arm="Madeup Person7")
    assert list(tmp_path.iterdir()) == []


def test_a_rare_class_is_refused_by_its_people(tmp_path):
    table = patients(60)
    table.loc[:17, "ill"] = "plague"
    table.to_csv(tmp_path / "data.csv", index=False)
    config = study_config(tmp_path / "data.csv")
    with pytest.raises(entangle.UsageError, match=r"fewer than 10 people have 'plague'\. Merge"):
        entangle.protect(tmp_path / "out", config, arm="still")
    config.data.min_people = 9
    assert "plague" in entangle.protect(tmp_path / "out", config, arm="still")["classes"]


def test_protect_publishes_no_rare_value_of_a_checkpoints_encoding_and_keeps_its_scales(tmp_path):
    table = patients(60)[["patient", "job", "age", "ill"]]
    table.to_csv(tmp_path / "data.csv", index=False)
    config, inputs = study_config(tmp_path / "data.csv"), np.zeros((1, 4), "f")
    given = {"checkpoint": MLP(2, (8,)).init(jax.random.key(0), inputs), "initial": "fresh"}
    with pytest.raises(entangle.UsageError, match=r"value of 'job'.*'astronaut'"):
        entangle.protect(tmp_path / "out", config, arm="undefended", **given)
    config.data.min_people = 1
    _, age = entangle.protect(tmp_path / "out", config, arm="undefended", **given)["encoding"]
    assert (age["mean"], age["scale"]) == pytest.approx((table.age.mean(), table.age.std(ddof=0)))


def test_a_private_arm_has_an_epsilon_only_from_a_secret_start_and_can_then_be_audited(tmp_path):
    patients(300).to_csv(tmp_path / "data.csv", index=False)
    config = study_config(tmp_path / "data.csv")
    config.arms.stricter = entangle.arm("scratch", defense="dpsgd", epsilon=0.5, epochs=1)
    own = entangle.protect(tmp_path / "own", config, arm="private", initial="seed:0")
    secret = entangle.protect(tmp_path / "secret", config, arm="private", held_out=0.2)
    assert (own["privacy"], secret["privacy"]["unit"]) == (None, "person")
    assert "records" not in read(tmp_path / "secret/protect.json")
    audit = entangle.audit_model(tmp_path / "secret")["audit"]["one_model"]
    assert (audit["members"], audit["non_members"]) == (
        secret["records"]["train"],
        secret["records"]["test"],
    )


def test_the_audit_of_a_protected_model_finds_the_share_that_was_held_out(tmp_path):
    patients(200).to_csv(tmp_path / "data.csv", index=False)
    config = study_config(tmp_path / "data.csv")
    made = entangle.protect(tmp_path / "out", config, arm="undefended", held_out=0.3)
    found = entangle.audit_model(tmp_path / "out")["arms"]["model"]["test_log_loss"]
    assert found["value"] == pytest.approx(made["after"]["test_log_loss"]["value"], abs=1e-5)
    assert "held_out_rows" not in read(tmp_path / "out/protect.json")


def test_what_was_said_in_reading_held_out_rows_is_printed_and_not_published(tmp_path, capsys):
    table = patients(200)
    table[:300].to_csv(tmp_path / "data.csv", index=False)
    others = table[300:].assign(job=["pilot", "NURSE"] * 50).to_csv(index=False)
    (tmp_path / "others.csv").write_text(f"Patients of Madeup Person7\n\n{others}")
    config = study_config(tmp_path / "data.csv")
    entangle.protect(tmp_path / "out", config, arm="undefended", held_out=tmp_path / "others.csv")
    published = (tmp_path / "out/protect.json").read_text()
    assert (leaks(tmp_path / "out", "pilot", "NURSE"), "others.csv" in published) == ([], False)
    assert "others.csv: " in "".join(capsys.readouterr())


def test_protects_private_folder_cannot_be_in_the_published_one(tmp_path):
    with pytest.raises(entangle.UsageError, match="two separate folders"):
        entangle.protect(tmp_path / "out", keep=tmp_path / "out/kept")


def kept_for(folder):
    return read(folder.parent / f"run/shipped-figures/{serving.name_of(folder)}.json")


def test_a_private_models_sizes_and_figures_are_in_the_workdir_and_its_epsilon_is_the_total(home):
    said = read(home / "private/ship.json")
    assert " ".join(sorted(said)) == "arm cautions config format held_out privacy settings versions"
    kept = kept_for(home / "private")
    assert sum(kept["records"].values()) == 800
    assert kept["measured"]["utility"]["test_accuracy"]["value"] > 0.8
    assert str(kept["records"]["train"]) not in (home / "private/README.txt").read_text()
    privacy = said["privacy"]
    steps = privacy["noise"], 1e-5, privacy["sampling_rate"], privacy["steps"]
    assert (privacy["unit"], privacy["epsilon"]) == ("person", pytest.approx(4, abs=0.02))
    assert accounting.epsilon(*steps) < 0.95 * privacy["epsilon"] <= 4


def test_an_epsilon_for_a_row_is_not_stated_for_a_table_of_people(home, tmp_path):
    entangle.ship(home / "run", tmp_path / "out", arm="by_row", held_out=0)
    assert read(tmp_path / "out/ship.json")["privacy"] is None
    assert "ε =" not in (tmp_path / "out/README.txt").read_text()


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_two_tables_that_differ_in_one_person_give_the_same_files_but_for_the_weights(
    tmp_path, monkeypatch, task
):
    """The person is extreme in every way. With the noise held still, nothing may show them."""

    class Noiseless:
        def __init__(self, _):
            self.permutation = np.arange

        def normal(self, counts, _):
            return np.round(np.asarray(counts) / 50) * 50  # As blind to one person as noise is.

        def random(self, count):
            return np.ones(count)

    monkeypatch.setattr(np.random, "default_rng", Noiseless)
    monkeypatch.setattr(secrets, "randbits", lambda _: 1)
    table = patients(2000).assign(cost=lambda t: 3 * t.age)
    table["dose"] = ""
    extra = table[:9].assign(patient="Q", job="spy", age=3e3, cost=-9e3, ill="yes", dose="40 mg")
    extra["born"] = "31/12/1940"
    config, found = study_config("data.csv"), []
    config.arms = {"private": entangle.arm("scratch", defense="dpsgd", noise=0.7, epochs=1)}
    config.train.epochs = 0  # The undefended model would not survive that person's target.
    if task == "regression":
        config.data.task, config.data.label = task, "cost"
    for name, rows in (("without", table), ("with", pd.concat([table, extra]))):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        rows.to_csv("data.csv", index=False)
        entangle.protect("out", config, arm="private")
        described = read(tmp_path / name / "out/serving.json")
        del described["checksum"], described["checksums"]
        found.append((described, read(tmp_path / name / "out/protect.json")))
        assert np.isfinite(weights(tmp_path / name / "out")).all()
    assert found[0] == found[1]


@pytest.mark.parametrize("name", ["plain", "private"])
def test_the_owner_can_audit_the_folder_with_its_study_alone(home, tmp_path, monkeypatch, name):
    said = kept_for(home / name) if name == "private" else read(home / "plain/ship.json")
    alone = entangle.audit_model(home / name)
    assert alone["audit"]["one_model"]["non_members"] == said["records"]["test"]
    monkeypatch.setenv("ENTANGLE_CACHE", str(tmp_path))
    found = entangle.audit_model(home / name, shadows=home / "run")["arms"]["model"]
    ours, theirs = (each["worst"]["records"]["auc"]["value"] for each in (found, said["measured"]))
    assert found["test_accuracy"] == said["measured"]["utility"]["test_accuracy"]
    assert ours == pytest.approx(theirs)


def test_without_its_study_a_private_folder_asks_for_its_members(home, tmp_path, monkeypatch):
    monkeypatch.setenv("ENTANGLE_CACHE", str(tmp_path))
    with pytest.raises(entangle.UsageError, match="does not say which records"):
        entangle.audit_model(home / "private")


def test_any_flipped_bit_in_what_a_model_needs_is_refused(home, tmp_path):
    folder, rng = shutil.copytree(home / "plain", tmp_path / "copy"), np.random.RandomState(0)
    needed = [path for path in (folder / "model").rglob("*") if path.is_file()]
    for path in [*needed, *[folder / "serving.json"] * 60]:
        whole = path.read_bytes()
        if places := [index for index, byte in enumerate(whole) if not chr(byte).isspace()]:
            flipped = bytearray(whole)
            flipped[rng.choice(places)] ^= 1 << rng.randint(8)
            path.write_bytes(flipped)
            with pytest.raises(entangle.UsageError, match="damaged"):
                entangle.load(folder)
            path.write_bytes(whole)


def test_only_what_load_needs_can_be_copied_and_line_ends_may_change(home, tmp_path):
    shutil.copytree(home / "plain/model", tmp_path / "model")
    text = (home / "plain/serving.json").read_bytes()
    (tmp_path / "serving.json").write_bytes(text.replace(b"\n", b"\r\n"))
    row = {"born": "1950-05-01", "job": "nurse", "age": 90}
    assert entangle.load(tmp_path).predict(row).tolist() == ["yes"]


def test_a_stored_study_with_rare_values_opens_and_must_train_anew_to_ship(
    unpacked, monkeypatch, command, computed
):
    """It and its model are from version 0.1.0. Never regenerate the sample."""
    monkeypatch.chdir(unpacked("rare-values-1"))
    assert entangle.open_workdir("run").signals("undefended").shape[0] == 4
    status, _, errors = command("ship", "run", "--output=again")
    assert (status, "pools rare categories" in errors, "run it again" in errors) == (2, True, True)
    status, _, errors = command("predict", "shipped", "data.csv", "--output=now.csv")
    assert (status, "names every value of 'name'" in errors) == (0, True)
    pd.testing.assert_frame_equal(pd.read_csv("now.csv"), pd.read_csv("then.csv"), atol=1e-5)
    assert "would publish values of 'name'" in command("export", "shipped", "--output=export")[2]
    assert "white_span" in entangle.audit_model("shipped")["audit"]["attacks"]
    entangle.run_study(workdir.read(Path("run")).config, workdir="run")
    assert "base" in dict(computed)
    assert command("ship", "run", "--output=again")[0] == 0
    assert leaks(Path("again")) == []


def test_the_stored_folders_of_format_2_predict_and_are_audited_as_they_were(unpacked, monkeypatch):
    """Never regenerate the sample."""
    monkeypatch.chdir(folder := unpacked("shipped-2"))
    for name in ("plain", "private", "protected"):
        shares = entangle.load(name).predict_proba("data.csv")
        np.testing.assert_allclose(shares, pd.read_csv(f"{name}.csv").iloc[:, 1:], atol=1e-5)
    [kept] = (folder / "run/shipped-figures").iterdir()
    for name, said in (("plain", folder / "plain/ship.json"), ("private", kept)):
        found = entangle.audit_model(name, shadows="run")["arms"]["model"]["test_log_loss"]
        expected = read(said)["measured"]["utility"]["test_log_loss"]
        assert found["value"] == pytest.approx(expected["value"], abs=1e-4)
