"""Adapters and full fine-tunes go in as their libraries saved them, and come out likewise."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy import special

import entangle

rng = np.random.RandomState(0)
WORDS = [" ".join(letters) for letters in rng.choice(list("abcdefghijkl"), (100, 6))]
PETS = np.array(["ant", "cat", "dog"])[np.arange(100) % 3]
PHOTOS = rng.randint(0, 256, (100, 20, 24, 3), np.uint8)
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_report", "no_shadows")]


def config_for(base, **rewind):
    config = entangle.default_config()
    config.model.pretrained = str(base)
    config.arms = {"cwrf": entangle.arm("rewind", score="magnitude", epochs=0, **rewind)}
    return config


def test_an_adapter_is_rewound_to_the_assumed_start_and_saved_as_an_adapter(hub, tmp_path, capsys):
    config = config_for(hub / "llama/base", rate=0.5)
    theirs = hub / "llama/adapter"
    config.data.length = 8
    records = [{"text": text, "Madeup Person7": "a remark that is in no text"} for text in WORDS]
    texts = tmp_path / "texts.jsonl"
    texts.write_text("\n".join(map(json.dumps, records[:50])))
    summary = entangle.protect(
        tmp_path / "out",
        config,
        data=tmp_path / "texts.jsonl",
        held_out=WORDS[50:],
        checkpoint=theirs,
    )
    # A field's name can be private, so the folder says only that something was not read.
    assert "Madeup" in "".join(capsys.readouterr())
    assert "Madeup" not in (tmp_path / "out/protect.json").read_text()
    assert "Some fields or turns of the texts never reached the model." in summary["cautions"]
    before, after = (
        load_file(folder / "adapter_model.safetensors")
        for folder in (theirs, tmp_path / "out/adapter")
    )
    moved = {name: after[name][after[name] != before[name]] for name in before}
    assert sum(map(len, moved.values())) == summary["masked"] == 80
    assert not any(values.any() for name, values in moved.items() if "lora_B" in name)
    assert any("Each B was taken to start at zero" in each for each in summary["cautions"])
    results = entangle.audit_model(tmp_path / "out", members=WORDS[:50], non_members=WORDS[50:])
    assert {"wbc", "ez_mia", "reference", "min_k"} <= set(results["audit"]["attacks"])


def test_an_adapter_names_its_base_and_the_blind_baseline_sees_unlike_texts(hub, tmp_path, command):
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    for file in (hub / "qwen2/adapter").iterdir():
        base = json.dumps(str(hub / "qwen2/base")).encode()
        (adapter / file.name).write_bytes(
            file.read_bytes().replace(b'path":null', b'path":' + base)
        )
    others = [" ".join(letters) for letters in rng.choice(list("mnopqrst"), (60, 6))]
    for name, texts in ("members", WORDS[:60]), ("others", others):
        lines = (json.dumps({"prompt": "z", "completion": text}) for text in texts)
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    sides = f"--members={tmp_path}/members.jsonl", f"--non_members={tmp_path}/others.jsonl"
    status, *_ = command(
        "audit", adapter, *sides, "--config.data.length=16", f"--workdir={tmp_path}/a"
    )
    results = json.loads((tmp_path / "a/results.json").read_text())
    assert (status, "wbc" in results["audit"]["attacks"]) == (0, True)
    assert results["audit"]["one_model"]["blind"]["value"] > 0.9


def test_a_full_fine_tune_without_its_base_is_audited_with_a_warning_but_not_rewound(hub, tmp_path):
    config = entangle.default_config()
    tuned = hub / "gpt2/tuned"
    with pytest.raises(entangle.UsageError, match=r"full fine-tune\. Set model\.pretrained"):
        entangle.protect(tmp_path / "out", config, data=WORDS, checkpoint=tuned)
    (tmp_path / "tuned").mkdir()
    for file in *(hub / "gpt2/base").glob("tok*"), *tuned.iterdir():
        (tmp_path / "tuned" / file.name).write_bytes(file.read_bytes())
    config.data.length = 8
    sides = {"members": WORDS[:50], "non_members": WORDS[50:]}
    results = entangle.audit_model(tmp_path / "tuned", config, **sides)
    assert "wbc" not in results["audit"]["attacks"]
    assert any("base is unknown" in warning for warning in results["data"]["warnings"])


@pytest.mark.parametrize(("name", "records"), [("roberta", np.array(WORDS)), ("timm", PHOTOS)])
def test_a_classifier_keeps_its_own_order_of_classes_and_serves_its_librarys_answers(
    hub, tmp_path, name, records
):
    config = config_for(hub / name / "base", rate=0.0)
    expected = np.load(hub / name / "expected.npz")
    if name == "roberta":
        config.data.length = 10
    sides = {"data": (records[:90], PETS[:90]), "held_out": (records[90:], PETS[90:])}
    entangle.protect(tmp_path / "out", config, checkpoint=hub / name / "tuned", **sides)
    model = entangle.load(tmp_path / "out")
    assert model.classes.tolist() == ["dog", "ant", "cat"]
    found = model.predict_proba(expected["records"])
    np.testing.assert_allclose(found, special.softmax(expected["tuned"], 1), atol=1e-4)


def test_shadows_read_a_fine_tune_in_their_own_order_of_classes(hub, tmp_path):
    config = entangle.default_config()
    data = (WORDS, PETS)
    config.model.pretrained = str(hub / "roberta/base")
    config.data.length = 10
    config.audit.models = 4
    config.audit.attacks = ("loss", "lira")
    config.data.pool = 0.8
    config.data.reference = 0.1
    config.arms = {"undefended": entangle.arm("base", epochs=1)}
    entangle.run_study(config, data=data, workdir=tmp_path / "study")
    pool = entangle.open_workdir(tmp_path / "study").rows
    members, others = ((np.array(WORDS)[rows], PETS[rows]) for rows in (pool[:40], pool[40:]))
    sides = {"members": members, "non_members": others}
    alone = entangle.audit_model(hub / "roberta/tuned", config, **sides)
    helped = entangle.audit_model(
        hub / "roberta/tuned", shadows=tmp_path / "study", data=data, **sides
    )
    assert not helped["audit"]["one_model"].get("offline")
    losses = (each["arms"]["model"]["test_log_loss"]["value"] for each in (alone, helped))
    assert next(losses) == pytest.approx(next(losses), abs=1e-5)


@pytest.mark.parametrize(("recorded", "warns"), [("owner/base", False), ("owner/bas", True)])
def test_an_adapter_on_a_base_of_another_name_gets_a_warning(hub, tmp_path, recorded, warns):
    adapter = shutil.copytree(hub / "llama/adapter", tmp_path / "adapter")
    file = adapter / "adapter_config.json"
    config = config_for(hub / "llama/base")
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": recorded})
    )
    config.data.length = 8
    results = entangle.audit_model(adapter, config, members=WORDS[:50], non_members=WORDS[50:])
    assert any("was trained on" in text for text in results["data"].get("warnings", ())) == warns
