"""Studies of tiny pretrained models, in which adapters or a head train on one frozen model."""

import json
import tarfile

import jax
import numpy as np
import pytest

import entangle
from entangle import arm
from entangle.models.network import Network
from entangle.numerics import trees
from entangle.numerics.products import product
from entangle.store import workdir
from entangle.study import resources
from entangle.study.run import checked_plan

rng = np.random.RandomState(0)
WORDS = [" ".join(letters) for letters in rng.choice(list("abcdefgh"), (60, 4))]
CHATS = [
    [{"role": "user", "content": "z"}, {"role": "assistant", "content": text}] for text in WORDS
]
LABELS = ["yes" if "a" in text else "no" for text in WORDS]
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_report")]


def adapters_on(base, rank=2):
    config = entangle.default_config()
    config.model.pretrained, config.model.lora_rank = str(base), rank
    config.train.optimizer, config.train.batch_size, config.train.learning_rate = "adamw", 6, 0.03
    config.audit.models, config.audit.resamples = 4, 100
    config.arms = {"undefended": arm("base")}
    return config


def test_chats_face_every_attack_and_only_adapters_are_stored_and_rewound(hub, tmp_path):
    config = adapters_on(hub / "llama/base")
    config.data.length, config.audit.canaries, config.audit.candidates = 24, 4, 3
    config.arms.cwrf = arm("rewind", rate=0.25, defense="goldfish")
    results = entangle.run_study(config, data=CHATS, workdir=tmp_path)
    undefended = results["arms"]["undefended"]
    assert all(undefended["records"][n]["auc"]["value"] > 0.6 for n in ("wbc", "whole_reference"))
    assert "ez_mia" in undefended["records"]  # It ranks a text that is known by heart lowest.
    assert 0 <= undefended["secret_exposure"]["value"] <= 2
    # In each of two blocks: A is 2 × 8 twice, B is 16 × 2 for queries and 8 × 2 for values.
    assert results["audit"]["weights"] == 160
    stored = entangle.open_workdir(tmp_path)
    tuned, start = (each("cwrf", 0)["params"] for each in (stored.weights, stored.initial_weights))
    assert trees.size(tuned) == 160
    assert not (tmp_path / "store/frozen").exists()
    assert all(weight.any() == ("lora_A" in name) for name, weight in start.items())
    mask = stored.masks("cwrf", 0)
    assert sum(map(np.sum, mask.values())) == 40
    assert all(((tuned[name] == start[name]) == mask[name]).all() for name in mask)


def test_models_under_vmap_and_arms_of_another_rank_share_one_frozen_model(hub):
    config = adapters_on(hub / "sentences/base")
    config.data.length, config.arms.lower = 6, arm("base", lora_rank=1)
    study = checked_plan(config, (WORDS, LABELS))
    fleet, models = resources.build_fleet(study, resources.Layout.fit(study)), np.arange(4)
    first, second = (arm.base_model.architecture.network for arm in (study, study.arms["lower"]))
    placed = [fleet._resident.of(each, study.readings.data, print)[1] for each in (first, second)]
    assert jax.tree.all(jax.tree.map(lambda one, other: one is other, *placed))
    for array, copy in zip(*map(jax.tree.leaves, (first.frozen, placed[0])), strict=True):
        addresses = {shard.data.unsafe_buffer_pointer() for shard in copy.addressable_shards}
        assert jax.default_backend() != "cpu" or addresses == {array.ctypes.data}

    def trained(width):
        fleet.width = width
        earlier = {"initial": fleet.run(study.base_model.initial.procedure, "initial", models, {})}
        training = study.base_model.trained.procedure
        brief = training.replace(recipe=training.recipe.replace(epochs=1))
        return fleet.run(brief, "base", models, earlier)

    jax.tree.map(lambda *both: np.testing.assert_allclose(*both, atol=1e-3), trained(1), trained(2))


def test_a_head_trains_on_features_that_are_computed_once(hub, tmp_path, monkeypatch):
    batches, features = [], Network.features

    def counting(network, inputs):
        jax.debug.callback(lambda: batches.append(len(inputs)))
        return features(network, inputs)

    monkeypatch.setattr(Network, "features", counting)
    config = adapters_on(hub / "resnet/base", rank=0)
    config.arms.private = arm("scratch", defense="dpsgd")
    images = rng.randint(0, 256, (64, 20, 20), np.uint8), np.arange(64) % 2
    results = entangle.run_study(config, data=images, workdir=tmp_path)
    assert sum(batches) == 64
    assert results["arms"]["private"]["privacy"]["epsilon"] <= 8

    study, stored = checked_plan(config, images), entangle.open_workdir(tmp_path)
    inputs, labels = study.readings.data.pool
    logits = study.base_model.architecture.network.apply(stored.weights("undefended", 1), inputs)
    expected = entangle.attacks.signal(logits, labels)
    np.testing.assert_allclose(stored.signals("undefended")[1], expected, atol=1e-3)


def test_a_text_classifier_is_audited_by_author_and_shipped(hub, tmp_path):
    texts = [" ".join(letters) for letters in rng.choice(list("abcdefgh"), (100, 4))]
    rows = (f"{text},{'yes' if 'a' in text else 'no'},{n // 2}" for n, text in enumerate(texts))
    (tmp_path / "a.csv").write_text("\n".join(["text,label,author", *rows]))
    config = adapters_on(hub / "distilbert/base")
    config.data.source, config.data.length, config.data.group = str(tmp_path / "a.csv"), 6, "author"
    config.arms = {"private": arm("scratch", defense="dpsgd", noise=0.1)}
    config.audit.attacks = ("loss", "swapped", "surrogate")
    results = entangle.run_study(config, workdir=tmp_path / "study")
    assert {"swapped", "surrogate"} <= results["arms"]["private"]["people"].keys()
    model = entangle.ship(tmp_path / "study", tmp_path / "model")
    assert set(model.predict(tmp_path / "a.csv")) <= {"yes", "no"}
    assert (tmp_path / "model/adapter/adapter_model.safetensors").is_file()


def test_bfloat16_products_give_nearly_the_same_gradients():
    x, weight = rng.randn(2, 3, 16).astype("f"), rng.randn(5, 16).astype("f")
    cotangent = rng.randn(2, 3, 5).astype("f")
    value, backward = jax.vjp(lambda *factors: product(*factors, "bfloat16"), x, weight)
    expected = x @ weight.T, cotangent @ weight, cotangent.reshape(6, 5).T @ x.reshape(6, 16)
    for found, exact in zip((value, *backward(cotangent)), expected, strict=True):
        np.testing.assert_allclose(found, exact, atol=0.06)


def test_stored_fine_tunes_train_nothing_ship_and_predict(root, tmp_path, monkeypatch, computed):
    """`layers` was stored without each token's numbers. The three models keep their answers."""
    with tarfile.open(root / "tests/samples/fine-tunes-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    entangle.ship("layers", "shipped", held_out=0.45)
    assert json.loads((tmp_path / "shipped/ship.json").read_text())["audit"]["shadows"] == 4
    for name, stages in ("layers", {"signals"}), ("adapters", set()):
        before = json.loads((tmp_path / name / "results.json").read_text())["arms"]["undefended"]
        computed.clear()
        after = entangle.run_study(workdir.read(tmp_path / name).config, workdir=name)["arms"]
        assert set(dict(computed)) == stages
        assert after["undefended"]["test_perplexity"] == pytest.approx(before["test_perplexity"])
    sources = {"chat": "chats.jsonl", "texts": "labeled.csv", "images": "images.npz"}
    for name, expected in json.loads((tmp_path / "predicted.json").read_text()).items():
        found = next(entangle.load(name).values(sources[name]))[1]
        np.testing.assert_allclose(found[:3], expected, atol=1e-4)
