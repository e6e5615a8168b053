"""Every family gives the logits of its own library, and writes the files that the library does."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import entangle
from entangle.models import ALL_MODELS, pretrained, saving
from entangle.models.family import Family
from entangle.plan import architecture, loading
from entangle.settings.config import Settings
from entangle.weights import reader
from entangle.weights.hub import configure, fine_tune_at

pytestmark = pytest.mark.slow

DECODERS = ["gpt2", "llama", "qwen2", "qwen3", "mistral"]
CLASSIFIERS = ["bert", "distilbert", "roberta", "resnet", "timm", "vit", "dinov2"]


def built(base, records, checkpoint=None, **fields):
    """Reads records and builds their model, as `entangle audit` does."""
    config = entangle.default_config()
    config.model.update(pretrained=str(base), **fields)
    config.data.length = 10
    config.data.verbatim = False  # The expected logits are of texts after a start token.
    settings = Settings(config)
    if checkpoint:
        configure(settings, fine_tune_at(checkpoint), ())
    if pretrained.find(str(base)).takes == "texts":
        task = loading.load_task(settings, records.tolist())
    else:  # There are two photos and three classes.
        task = loading.load_task(settings, (records[np.arange(3) % len(records)], [0, 1, 2]))
    return task, architecture.build(settings.model, task)


def test_every_family_is_covered(hub):
    covered = {pretrained.find(str(hub / name / "base")).family for name in DECODERS + CLASSIFIERS}
    assert covered == {name for name, kind in ALL_MODELS.items() if issubclass(kind, Family)}


@pytest.mark.parametrize("kind", ["tuned", "adapter"])
@pytest.mark.parametrize("name", DECODERS + CLASSIFIERS)
def test_the_logits_and_the_saved_files_are_the_librarys(hub, tmp_path, name, kind):
    expected = np.load(hub / name / "expected.npz")
    theirs = hub / name / kind
    task, model = built(hub / name / "base", expected["records"], theirs)
    variables = reader.load(theirs, model, "It")
    inputs = task.dataset.inputs
    logits = np.array(jax.jit(model.network.apply)(variables, inputs))[: len(expected[kind])]
    wanted = expected[kind]
    if name in DECODERS:
        is_token = inputs[:, : wanted.shape[1]] >= 0
        logits = logits[:, : wanted.shape[1]][is_token]
        wanted = wanted[is_token]
    np.testing.assert_allclose(logits, wanted, atol=2e-5 * abs(wanted).max())

    saving.save(
        tmp_path, model.source, model.network, variables, ["x", "y", "z"], task.encoder.shape
    )
    (folder,) = tmp_path.iterdir()
    assert (folder / "config.json").exists() == (kind == "tuned")
    assert name in DECODERS or fine_tune_at(folder).classes == ("x", "y", "z")
    (ours,) = folder.glob("*.safetensors")
    written = load_file(ours)
    stored = load_file(theirs / ours.name)
    unused = {n for n in stored if n.endswith(("mask_token", "num_batches_tracked"))}
    assert written.keys() == stored.keys() - unused
    assert all(np.array_equal(written[key], stored[key]) for key in written)
    file = "config.json"
    keys = ("architectures", "model_type", "architecture", "num_classes")
    if kind == "adapter":
        file = "adapter_config.json"
        keys = ("r", "lora_alpha", "task_type", "fan_in_fan_out")
    ours, stored = (json.loads((each / file).read_text()) for each in (folder, theirs))
    assert [ours.get(key) for key in keys] == [stored.get(key) for key in keys]


def test_a_sentence_encoder_pools_as_its_files_say(hub):
    expected = np.load(hub / "sentences/expected.npz")
    task, model = built(hub / "sentences/base", expected["records"], lora_rank=0)
    features = jax.jit(model.network.features)(task.dataset.inputs)
    np.testing.assert_allclose(features, expected["features"], atol=1e-5)


def test_an_adapter_for_sequence_classification_does_not_pool_as_its_base_would(hub):
    expected = np.load(hub / "bert/expected.npz")
    adapter = hub / "bert/adapter"
    task, model = built(hub / "sentences/base", expected["records"], adapter)
    logits = jax.jit(model.network.apply)(reader.load(adapter, model, "It"), task.dataset.inputs)
    np.testing.assert_allclose(logits, expected["adapter"], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("llama", {"model_type": "gemma2"}, "the architecture gemma2"),
        ("llama", {"rope_parameters": {"rope_type": "yarn"}}, "rope_type='yarn'"),
        ("llama", {"is_causal": False}, "is_causal=False"),
        ("gpt2", {"is_causal": False}, "is_causal=False"),
        ("bert", {"is_causal": True}, "is_causal=True"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 2}, "sliding_attention"),
        ("llama", {"hidden_act": "mish"}, "the activation mish"),
        ("llama", {"auto_map": {"AutoModel": "mine.Model"}}, "code of its own"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantized"),
        ("llama", {"num_hidden_layers": 1}, "has the weight layers.1"),
        ("llama", {"num_hidden_layers": 3}, "has no layers.2"),
        ("llama", {"hidden_size": None}, "incomplete or malformed"),
        ("llama", {"bos_token_id": 99, "eos_token_id": None}, "neither bos_token_id"),
        ("llama", {"vocab_size": 20}, "The tokenizer gives the token"),
        ("gpt2", {"tie_word_embeddings": True}, "lm_head.weight that differs"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window=True"),
        ("mistral", {"sliding_window": 4}, "reads at most 4"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("dinov2", {"use_swiglu_ffn": True}, "use_swiglu_ffn"),
        ("resnet", {"downsample_in_bottleneck": True}, "downsample_in_bottleneck"),
        ("timm", {"architecture": "resnet50d"}, "the architecture resnet50d"),
        ("timm", {"model_args": {"output_stride": 8}}, "output_stride"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(hub, edited, name, settings, message):
    with pytest.raises(entangle.UsageError, match=message):
        built(edited(f"{name}/base", **settings), np.load(hub / name / "expected.npz")["records"])


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("llama", {"lora_rank": 0}, "must be 1 or more"),
        ("llama", {"lora_rank": 2, "lora_targets": ("q_proj", "query")}, "has 'query'"),
        ("llama", {"lora_scale": 2.0}, "need a model.lora_rank"),
        ("bert", {"lora_rank": 2, "trainable": ("dense",)}, "leave model.trainable out"),
        ("bert", {"name": "mlp"}, "both name a model"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(hub, name, fields, message):
    with pytest.raises(entangle.UsageError, match=message):
        built(hub / name / "base", np.load(hub / name / "expected.npz")["records"], **fields)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"a_later_variant": {"on": 1}}, "a_later_variant"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"peft_type": "IA3"}, "the type IA3"),
    ],
)
def test_a_variant_of_lora_is_refused_by_name(hub, edited, settings, message):
    adapter = edited("llama/adapter", "adapter_config.json", **settings)
    with pytest.raises(entangle.UsageError, match=message):
        built(hub / "llama/base", np.array(["a b"]), adapter)


def test_an_adapter_that_changes_the_embedding_is_refused(hub, edited):
    adapter = edited("llama/adapter", "adapter_config.json")
    name = "model.embed_tokens.weight"
    file = adapter / "adapter_model.safetensors"
    words = load_file(hub / "llama/base/model.safetensors")
    _, model = built(hub / "llama/base", np.array(["a b"]), adapter)
    save_file(load_file(file) | {f"base_model.model.{name}": words[name]}, file)
    assert len(reader.load(adapter, model, "It")["params"]) == 8
    save_file(load_file(file) | {f"base_model.model.{name}": words[name] + 1}, file)
    with pytest.raises(entangle.UsageError, match=f"also holds {name}"):
        reader.load(adapter, model, "It")


def test_rank_stabilized_lora_has_its_own_scale(hub, edited):
    adapter = edited("llama/adapter", "adapter_config.json", use_rslora=True)
    _, model = built(hub / "llama/base", np.array(["a b"]), adapter)
    assert model.network.module.lora_scale == pytest.approx(3 / 2**0.5)


def test_a_start_token_past_the_vocabulary_gives_way_to_the_last_token(hub):
    source = pretrained.find(str(hub / "gpt2/base"))
    assert (source.files.config["bos_token_id"], source.start_token) == (50256, 0)
