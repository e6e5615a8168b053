"""A fine-tune reads the tokens, and has the losses, that it has under TRL and PEFT."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import entangle
from entangle.data.encoder import Notes
from entangle.data.texts import tokens
from entangle.measure.one_model import read_model
from entangle.models import hub as files
from entangle.models import pretrained, saving
from entangle.plan import architecture, loading
from entangle.settings.config import Settings
from entangle.weights import hub as fine_tunes
from entangle.weights import reader

KINDS = ["texts", "pairs", "turns", "chats", "texts with_start", "pairs with_start"]


@pytest.fixture
def texts(root):
    return root / "tests/reference/texts"


def config_for(base, **data):
    config = entangle.default_config()
    config.model.pretrained = str(base)
    config.data.update(data)
    config.audit.resamples = 100
    return config


def configured(config, adapter):
    settings = Settings(config)
    fine_tunes.configure(settings, fine_tunes.fine_tune_at(adapter), ())
    return settings


def edited_adapter(texts, tmp_path, **settings):
    adapter = shutil.copytree(texts / "adapter", tmp_path / "adapter")
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return adapter


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_each_record_has_the_librarys_tokens_and_loss(texts, tmp_path, kind):
    expected = json.loads((texts / "expected.json").read_text())[kind]
    path = tmp_path / "records.jsonl"
    path.write_text("\n".join(json.dumps(each["record"]) for each in expected))
    tokenizer = str(texts / "with_start") if "with_start" in kind else None
    settings = configured(config_for(texts / "base", tokenizer=tokenizer), texts / "adapter")
    task = loading.load_task(settings, path)
    inputs = task.dataset.inputs
    labels = task.dataset.labels
    read = np.c_[inputs[:, 0], tokens.with_prompts(labels)]
    assert [row[row >= 0].tolist() for row in read] == [each["tokens"] for each in expected]
    assert not fine_tunes.blind_spots(task)

    model = architecture.build(settings.model, task)
    variables = reader.load(texts / "adapter", model, "It")
    found = read_model(task, model.network, variables, (inputs, labels))
    losses = [each["loss"] for each in expected]
    assert found.surprise / found.tokens == pytest.approx(losses, rel=1e-5)
    assert -found.log_p.mean(1, where=labels >= 0) == pytest.approx(losses, rel=1e-5)
    if "texts" not in kind:
        assert found.whole_loss == pytest.approx([e["whole_loss"] for e in expected], rel=1e-5)

    saving.save(tmp_path, model.source, model.network, variables, None, task.encoder.shape)
    for rows in path, [each["record"].get("text", each["record"]) for each in expected]:
        (served,) = task.encoder.read(rows, Notes(), tmp_path / "adapter")
        np.testing.assert_array_equal(served.inputs, labels)


@pytest.mark.slow
@pytest.mark.usefixtures("no_report")
def test_both_sides_are_read_whole_and_a_cut_is_a_warning(texts):
    members = [f"{n} {'long ' * 14}" for n in range(20)]
    others = [f"{n} {'longer ' * 20}" for n in range(20)]
    settings = configured(config_for(texts / "base"), texts / "adapter")
    assert loading.load_task(settings, members).encoder.length == 128
    assert loading.load_task(settings, members, beside=others).encoder.length == 192
    beyond = loading.load_task(settings, ["long " * 200])
    assert beyond.encoder.length == 512
    assert [each.code for each in fine_tunes.blind_spots(beyond)] == ["cut_texts"]

    config = config_for(texts / "base", length=16)
    results = entangle.audit_model(texts / "adapter", config, members=members, non_members=others)
    assert "cut_texts" in {n["code"] for n in results["data"]["notices"] if n.get("is_warning")}


def test_a_folder_with_an_epsilon_does_not_take_its_length_from_the_texts(texts, tmp_path):
    config = config_for(texts / "base")
    config.model.lora_rank = 1
    config.arms = {"private": entangle.arm("scratch", defense="dpsgd", noise=2.0)}
    data = [f"{n} {'long ' * 14}" for n in range(100)]
    with pytest.raises(entangle.UsageError, match=r"longest text.*data\.length"):
        entangle.protect(tmp_path / "out", config, data=data, arm="private")


def test_an_adapter_that_is_read_with_another_tokenizer_gets_no_verdict(texts):
    tuned = fine_tunes.fine_tune_at(texts / "adapter")
    codes = []
    for tokenizer in None, str(texts / "adapter"):
        settings = Settings(config_for(texts / "base", tokenizer=tokenizer))
        task = loading.load_task(settings, ["order 1", "order 2"])
        model = architecture.build(settings.model, task)
        codes.append([each.code for each in fine_tunes.doubts(tuned, model, task)])
    assert codes == [["unread_parts"], []]


def test_a_resized_vocabulary_is_refused_as_such(texts, tmp_path):
    adapter = edited_adapter(texts, tmp_path)
    file = adapter / "adapter_model.safetensors"
    words = {"base_model.model.model.embed_tokens.weight": np.zeros((262, 8), np.float32)}
    save_file(load_file(file) | words, file)
    with pytest.raises(entangle.UsageError, match=r"resized vocabulary of 262 tokens, .* has 260"):
        configured(config_for(texts / "base"), adapter)


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Puts a model into an empty cache of the hub as `owner/model`, and goes offline."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository = tmp_path / "cache/models--owner--model"

    def add(folder, revision="main", commit="a" * 40):
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs" / revision).write_text(commit)
        return shutil.copytree(folder, repository / "snapshots" / commit)

    yield add
    files._download.cache_clear()
    files._require_absent.cache_clear()


def test_an_adapter_gets_its_own_revision_of_the_base_or_none(texts, hub, tmp_path, cached):
    adapter = edited_adapter(texts, tmp_path, base_model_name_or_path="owner/model", revision="v2")
    cached(hub / "llama/base")
    with pytest.raises(entangle.UsageError, match="owner/model@v2 is no folder"):
        configured(config_for("owner/model"), adapter)
    folder = cached(texts / "base", "v2", "b" * 40)
    settings = configured(config_for("owner/model"), adapter)
    task = loading.load_task(settings, ["order 1", "order 2"])
    model = architecture.build(settings.model, task)
    assert model.source.files.folder == folder
    variables = reader.load(adapter, model, "It")
    (tmp_path / "out").mkdir()
    saving.save(tmp_path / "out", model.source, model.network, variables, None, task.encoder.shape)
    saved = json.loads((tmp_path / "out/adapter/adapter_config.json").read_text())
    assert (saved["base_model_name_or_path"], saved["revision"]) == ("owner/model", "v2")


def test_a_cache_that_may_lack_a_deciding_file_is_refused(hub, cached):
    folder = cached(hub / "sentences/base")
    assert pretrained.find("owner/model").options["pooling"] == "mean"
    for name in "modules.json", "sentence_bert_config.json":
        (folder / name).unlink()
    with pytest.raises(entangle.UsageError, match=r"cached copy .* has no modules\.json"):
        pretrained.find("owner/model")
    with pytest.raises(entangle.UsageError, match=r"sentence encoder without its modules\.json"):
        pretrained.find(str(folder))

    shutil.rmtree(folder / "1_Pooling")
    absent = folder.parents[1] / ".no_exist" / folder.name
    absent.mkdir(parents=True)
    (absent / "modules.json").touch()
    assert pretrained.find("owner/model").options["pooling"] is None
    with pytest.raises(entangle.UsageError, match=r"has no chat_template\.jinja"):
        files.chat_templates(files.ModelFiles.find("owner/model"))
