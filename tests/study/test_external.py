import json

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import roc_auc_score

import entangle
from entangle import attacks
from entangle.audit.splits import in_pairs

pytestmark = pytest.mark.slow


def aucs(outputs):
    results = entangle.audit_outputs(outputs)
    found = results["arms"]["model"]["records"]
    return {attack: rates["auc"]["value"] for attack, rates in found.items()}, results


def test_the_command_writes_a_report_of_one_arm(command, root, reference_outputs, tmp_path):
    status, output, _ = command(
        "audit", root / "tests/reference/digits-outputs.npz", f"--workdir={tmp_path}"
    )
    arms = json.loads((tmp_path / "results.json").read_text())["arms"]
    signals = attacks.signal(reference_outputs["logits"], reference_outputs["labels"])
    expected = roc_auc_score(reference_outputs["membership"].ravel(), signals.ravel())
    assert (status, list(arms)) == (0, ["model"])
    assert arms["model"]["records"]["loss"]["auc"]["value"] == pytest.approx(expected)
    assert "The model leaks membership" in output
    assert "The model leaks membership" in (tmp_path / "report.html").read_text()


@pytest.mark.usefixtures("no_report")
def test_pairs_are_found_in_any_order_and_probabilities_are_noticed(reference_outputs):
    expected, _ = aucs(reference_outputs)
    order = [5, 0, 3, 6, 1, 7, 2, 4]
    outputs = {k: v if "labels" in k else v[order] for k, v in reference_outputs.items()}
    outputs |= {k: softmax(v.astype(float), axis=-1) for k, v in outputs.items() if "logits" in k}
    found, results = aucs(outputs)
    assert found.pop("combined") == pytest.approx(expected.pop("combined"), abs=0.02)
    assert found == pytest.approx(expected, abs=1e-4)
    assert results["audit"]["paired"]
    assert "holds probabilities" in results["data"]["warnings"][0]


@pytest.mark.usefixtures("no_report")
def test_one_target_with_shadows_that_saw_nothing_gets_the_offline_attacks():
    membership = np.zeros((5, 200), bool)
    membership[0, ::2] = True
    margin = np.random.RandomState(0).randn(5, 200) + 2 * membership
    found, results = aucs({"logits": margin, "labels": np.ones(200), "membership": membership})
    offline = attacks.lira(margin[0], margin[1:], membership[1:], online=False)
    assert found == pytest.approx(
        {
            "loss": roc_auc_score(membership[0], margin[0]),
            "lira_offline": roc_auc_score(membership[0], offline),
        }
    )
    assert "has 0 IN and 4 OUT" in results["audit"]["skipped"]["lira"]
    assert "needs a population" in results["audit"]["skipped"]["rmia_offline"]


@pytest.mark.usefixtures("no_report")
def test_a_single_model_gets_the_loss_attack(reference_outputs):
    one = {name: reference_outputs[name][0] for name in ("logits", "membership")}
    assert list(aucs({**one, "labels": reference_outputs["labels"]})[0]) == ["loss"]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("labels", None, "no array 'labels'"),
        ("population_labels", None, "no array 'population_labels'"),
        ("labels", lambda x: x + 1, "Number the classes from 0"),
        ("labels", lambda x: x.astype(object), "pickled"),
        ("labels", lambda x: x.astype(str), "Give numbers"),
        ("logits", lambda x: x.swapaxes(0, 1), "[models, records, classes]"),
        ("logits", lambda x: x * np.nan, "NaN or infinity for model 0"),
        ("membership", np.transpose, "models along the first axis"),
        ("membership", np.ones_like, "No model has both"),
        ("membership", lambda x: x * 2, "only True and False"),
        ("population_logits", lambda x: x[:3], "same models"),
    ],
)
def test_a_bad_file_gets_one_line(command, reference_outputs, tmp_path, name, change, message):
    outputs = dict(reference_outputs)
    original = outputs.pop(name)
    np.savez(tmp_path / "bad.npz", **outputs, **({name: change(original)} if change else {}))
    status, _, errors = command("audit", tmp_path / "bad.npz", f"--workdir={tmp_path / 'run'}")
    assert (status, errors.count("\n")) == (2, 1)
    assert message in errors
    assert not (tmp_path / "run").exists()


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(("design", "unseen"), [("pairs", 1), ("fixed", 1), ("free", 500)])
def test_records_that_no_model_saw_do_not_make_a_leak_of_noise(design, unseen):
    rng = np.random.RandomState(0)
    draws = rng.rand(8, 2000)
    membership = {
        "pairs": np.concatenate([draws[:4] < 0.5, draws[:4] >= 0.5]),
        "fixed": draws.argsort(0) < 4,
        "free": draws < 0.5,
    }[design]
    membership = np.pad(membership, ((0, 0), (unseen, 0)))
    labels = np.ones(membership.shape[1])
    noise = rng.randn(*membership.shape)
    found, results = aucs({"logits": noise, "labels": labels, "membership": membership})
    assert list(found.values()) == pytest.approx([0.5] * len(found), abs=0.015)
    assert ("combined" in found) == (design == "pairs")
    assert results["data"]["pool"] == (2500 if design == "free" else 2000)


def leaky(models=2, classes=3, skill=1.5):
    rng, labels = np.random.RandomState(0), np.arange(300) % classes
    membership = in_pairs(0, np.arange(models), 300)
    logits = rng.normal(size=(models, 300, classes))
    logits += (skill + 1.5 * membership[..., None]) * np.eye(classes)[labels]
    return {"logits": logits, "labels": labels, "membership": membership}


def warnings_of(outputs, **options):
    return entangle.audit_outputs(outputs, **options)["data"]["warnings"]


def test_inverted_membership_comes_first_in_both_verdicts(command, tmp_path):
    outputs = leaky()
    outputs |= {"membership": ~outputs["membership"], "logits": expit(outputs["logits"])}
    np.savez(tmp_path / "outputs.npz", **outputs)
    arguments = "audit", tmp_path / "outputs.npz", f"--workdir={tmp_path / 'run'}"
    status, _, errors = command(*arguments)
    assert (status, "--values=probabilities" in errors) == (2, True)
    status, output, _ = command(*arguments, "--values=probabilities")
    assert status == 0
    for text in output, (tmp_path / "run/report.html").read_text():
        phrases = "Membership looks inverted", "holds probabilities", "The model may or may not"
        places = [text.index(phrase) for phrase in phrases]
        assert places == sorted(places)


@pytest.mark.usefixtures("no_report")
def test_inverted_membership_is_noticed_by_attacks_that_are_blind_to_it():
    outputs = leaky(models=4)
    (doubt,) = warnings_of(outputs | {"membership": ~outputs["membership"]}, attacks=["lira"])
    assert doubt.startswith("Membership looks inverted")


@pytest.mark.usefixtures("no_report")
def test_shifted_labels_are_doubted_among_the_records_and_in_the_population():
    outputs = leaky()
    shifted = (outputs["labels"] + 1) % 3
    found = warnings_of(outputs | {"labels": shifted})
    assert "columns of logits" in found[0]
    assert "inverted" not in " ".join(found)
    population = {"population_logits": outputs["logits"], "population_labels": shifted}
    (doubt,) = warnings_of(outputs | population)
    assert "columns of population_logits" in doubt


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize(("scale", "said"), [(1, "could not be shown"), (0, "learned nothing")])
def test_a_model_that_only_memorized_or_is_constant_is_told_so(scale, said):
    outputs = leaky(skill=0)
    results = entangle.audit_outputs(outputs | {"logits": scale * outputs["logits"]})
    (doubt,) = results["data"]["warnings"]
    assert doubt.startswith(f"The model {said}")
    assert results["arms"]["model"]["learned"] is False


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("bias", [0, 10], ids=["weak", "always one class first"])
def test_an_honest_model_gets_an_empty_list_of_warnings(bias):
    outputs = leaky(classes=2, skill=0.7)
    outputs["logits"][..., 0] += bias
    assert warnings_of(outputs) == []


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("masked", [False, True])
def test_inputs_add_the_surrogate_attacks_which_find_a_dent(masked):
    outputs, inputs = leaky(models=6), np.random.RandomState(0).normal(size=(300, 10, 10))
    influence = np.tensordot(inputs, inputs, [(1, 2), (1, 2)]) * (1 - np.eye(300)) / 100
    logits = influence @ (outputs["membership"][..., None] * np.eye(4)[outputs["labels"]])
    logits[..., 3] = np.finfo("f4").min if masked else 0
    found, _ = aucs(outputs | {"logits": logits.astype("f4"), "inputs": inputs})
    assert {"surrogate", "joint", "joint_kernel", "combined_probes"} < set(found)
    assert found["lira"] < 0.55 < 0.8 < found["joint"]


@pytest.mark.usefixtures("no_report")
def test_inputs_beyond_the_surrogates_limit_leave_the_other_attacks(monkeypatch):
    monkeypatch.setattr("entangle.attacks.surrogates.MOST_RECORDS", 100)
    outputs = leaky(models=4) | {"inputs": np.ones((300, 2))}
    audit = entangle.audit_outputs(outputs)["audit"]
    assert "lira" in audit["attacks"]
    assert "at most 100 records" in audit["skipped"]["surrogate"]
    with pytest.raises(entangle.UsageError, match="at most 100 records"):
        entangle.audit_outputs(outputs, attacks=["surrogate"])


def test_a_surrogate_attack_that_is_asked_for_needs_inputs():
    with pytest.raises(entangle.UsageError, match="needs inputs"):
        entangle.audit_outputs(leaky(models=4), attacks=["surrogate"])
