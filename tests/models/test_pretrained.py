"""A tiny GPT-2 folder, written here, stands in for the hub's."""

import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy import special

import entangle
from entangle.models import GPT2, pretrained
from entangle.plan import loading
from entangle.settings.config import Settings

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_shadows")]

WORDS = ["<s>", "?", *"abcdefgh"]


@pytest.fixture
def folder(tmp_path):
    shapes = {"wte.weight": (10, 8), "wpe.weight": (6, 8), "h.0.attn.bias": (1, 1, 6, 6)}
    dense = {
        "attn.c_attn": (8, 24),
        "attn.c_proj": (8, 8),
        "mlp.c_fc": (8, 32),
        "mlp.c_proj": (32, 8),
    }
    layers = {f"h.0.{n}": s for n, s in {**dense, "ln_1": (8,), "ln_2": (8,)}.items()} | {
        "ln_f": (8,)
    }
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    rng = np.random.RandomState(0)
    folder = tmp_path / "tiny"
    folder.mkdir()
    save_file(
        {n: rng.randn(*s).astype("f") / 2 for n, s in shapes.items()}, folder / "model.safetensors"
    )
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 6, "vocab_size": 10}
    (folder / "config.json").write_text(json.dumps({**sizes, "bos_token_id": 0}))
    model = {"type": "WordLevel", "vocab": {w: i for i, w in enumerate(WORDS)}, "unk_token": "?"}
    tokenizer = {"version": "1.0", "model": model, "pre_tokenizer": {"type": "Whitespace"}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def gpt2_in_numpy(weights, tokens):
    def layer(name, x):
        if "ln_" in name:
            x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
            return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: len(tokens)]
    length = len(tokens)
    q, k, v = (
        layer("h.0.attn.c_attn", layer("h.0.ln_1", x)).reshape(-1, 3, 2, 4).transpose(1, 2, 0, 3)
    )
    affinity = np.where(np.tri(length), q @ k.swapaxes(1, 2) / 2, -np.inf)
    x = x + layer("h.0.attn.c_proj", np.hstack(special.softmax(affinity, axis=-1) @ v))
    h = layer("h.0.mlp.c_fc", layer("h.0.ln_2", x))
    x = x + layer(
        "h.0.mlp.c_proj", h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
    )
    return layer("ln_f", x) @ weights["wte.weight"].T


def test_the_logits_match_an_independent_implementation_whatever_the_padding(folder):
    checkpoint = pretrained.find(str(folder))
    tokens = np.array([[0, 3, 9, 4, -1]])
    module = GPT2(checkpoint.vocabulary, **checkpoint.options)
    variables = checkpoint.load(module, jax.eval_shape(module.init, jax.random.key(0), tokens))
    expected = gpt2_in_numpy(load_file(folder / "model.safetensors"), tokens[0, :4])
    np.testing.assert_allclose(module.apply(variables, tokens)[0, :4], expected, atol=1e-4)


@pytest.fixture
def config(folder):
    config = entangle.default_config()
    config.model.pretrained = str(folder)
    config.data.length = 5
    config.score.steps = 2
    return config


TEXTS = [" ".join(words) for words in np.random.RandomState(0).choice(WORDS[2:], (60, 4))]


def test_protect_rewinds_to_the_pretrained_weights_and_trains_only_the_chosen_layers(
    config, folder, tmp_path
):
    config.model.trainable = ("mlp",)
    summary = entangle.protect(tmp_path / "out", config, data=TEXTS)
    before = load_file(folder / "model.safetensors")
    after = load_file(tmp_path / "out/transformers/model.safetensors")
    after = {name.removeprefix("transformer."): value for name, value in after.items()}
    assert after.keys() == before.keys() - {"h.0.attn.bias"}
    assert all((after[name] == before[name]).all() for name in after if "mlp" not in name)
    kept = sum((after[name] == before[name]).sum() for name in after if "mlp" in name)
    assert kept == summary["masked"] == round(0.05 * 552)
    assert summary["after"]["test_perplexity"]["value"] > 1


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.safetensors", b"cut short", "is damaged"),
        ("model.safetensors", None, "pickled weights are never opened"),
        ("config.json", b'{"model_type": "t5"}', "the architecture t5"),
        ("tokenizer.json", b"{", "Cannot read"),
    ],
)
def test_a_bad_folder_is_refused(config, folder, tmp_path, file, content, message):
    (folder / file).write_bytes(content) if content else (folder / file).unlink()
    with pytest.raises(entangle.UsageError, match=message):
        entangle.protect(tmp_path / "out", config, data=TEXTS)


def test_an_unreachable_hub_gets_a_remedy(monkeypatch):
    def unreachable(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.snapshot_download", unreachable)
    with pytest.raises(entangle.UsageError, match="download the model elsewhere"):
        pretrained.find("distilbert/distilgpt2")


def test_a_tokenizers_saved_padding_is_not_text(config, folder):
    padding = {"strategy": "BatchLongest", "direction": "Right", "pad_to_multiple_of": None}
    padding |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "<s>"}
    saved = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps({**saved, "padding": padding}))
    dataset = loading.load_task(Settings(config), ["a b", "a b c"]).dataset
    assert dataset.labels[:, 1:].tolist() == [[3, -1, -1, -1], [3, 4, -1, -1]]


def test_a_fine_tuned_folder_is_rewound_to_the_pretrained_one(config, folder, tmp_path):
    before = load_file(folder / "model.safetensors")
    tuned = shutil.copytree(folder, tmp_path / "tuned")
    save_file({name: value + 1 for name, value in before.items()}, tuned / "model.safetensors")
    config.score.name = "magnitude"
    config.score.steps = 30
    config.finetune.epochs = 0
    summary = entangle.protect(tmp_path / "out", config, data=TEXTS, checkpoint=tuned)
    after = load_file(tmp_path / "out/transformers/model.safetensors")
    moves = np.concatenate([(w - before[n.partition(".")[2]]).ravel() for n, w in after.items()])
    assert np.bincount(moves.round().astype(int)).tolist() == [
        summary["masked"],
        summary["weights"] - summary["masked"],
    ]
