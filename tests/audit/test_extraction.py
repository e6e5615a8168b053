"""The chance that a text comes out, against real sampling, and the spans that are to come out."""

import json
from types import SimpleNamespace

import hypothesis
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies
from scipy import special

import entangle
from entangle.audit import extraction
from entangle.audit.extraction import ByToken, Extracting
from entangle.audit.texts import QueryText, Sampling
from entangle.data.texts import tokens


def draw(rng, logits, sampling):
    """A decoder that is written apart from the product's: it samples one token for each row."""
    shares = special.softmax(logits / sampling.temperature, axis=1)
    order = np.argsort(-shares, axis=1)[:, : sampling.top_k]
    kept = np.take_along_axis(shares, order, 1)
    kept /= kept.sum(1, keepdims=True)
    kept[:, 1:] *= kept.cumsum(1)[:, :-1] < (sampling.top_p or 2)
    places = (kept.cumsum(1) < rng.rand(len(kept), 1) * kept.sum(1, keepdims=True)).sum(1)
    return order[np.arange(len(order)), places]


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.7, 3), Sampling(1.5, 4, 0.8)])
def test_the_chances_are_those_of_really_sampling_from_a_tiny_model(sampling):
    rng = np.random.RandomState(0)
    table = rng.randn(5, 5).astype("f")  # Each token's logits follow from the one before it.
    labels = rng.randint(5, size=(12, 6))
    for position in range(3, 6):  # The first text ends as greedy decoding goes on.
        labels[0, position] = table[labels[0, position - 1]].argmax()
    network = SimpleNamespace(apply=lambda table, inputs: jnp.asarray(table)[inputs])
    records = tokens.inputs_for(labels, 0), labels
    if sampling.top_k:  # As in a chat's prompts.
        records = records[0], np.c_[labels[:, :1], tokens.context(labels[:, 1:])]
    read = QueryText(by_token=True, sampling=sampling).read(network, table, records)
    by_token = ByToken(*(np.asarray(read[key]) for key in ("_log_p", "_sampled", "_is_likeliest")))
    found = extraction.chances(by_token, Extracting().suffixes(labels, tokens.Bytes()))

    written = [np.repeat(labels[:, 2], 40_000)]
    for _ in range(3):
        written.append(draw(rng, table[written[-1]], sampling))
    came_out = (np.stack(written[1:], 1).reshape(12, 400, 100, 3) == labels[:, None, None, 3:]).all(
        -1
    )
    np.testing.assert_allclose(found[:, 1], came_out.mean((1, 2)), atol=0.006)
    np.testing.assert_allclose(found[:, 2], came_out.any(2).mean(1), atol=0.08)
    assert 0.1 < found[:, 2].mean() < 0.9
    greedy = (table.argmax(1)[labels[:, 2:5]] == labels[:, 3:]).all(1)
    assert (found[0, 0], found[:, 0].tolist()) == (1, greedy.tolist())


def test_a_text_has_the_mean_of_its_spans_and_a_tiny_chance_is_not_rounded_away():
    log_p = np.log([[0.5, 0.5, 0.9, 0.1], [1e-10, 1e-10, 1, 1], [1, 1, 1, 1]])
    suffixes = np.array([[1, 1, 0, 2], [1, 1, 0, 0], [0, 0, 0, 0]])
    found = extraction.chances(ByToken(log_p, log_p, log_p > -1), suffixes)
    np.testing.assert_allclose(found[0], [0.5, 0.175, 1 - 0.9**100 / 2, 1], rtol=1e-6)
    np.testing.assert_allclose(found[1], [0, 1e-20, 1e-18, 1e-16], rtol=1e-6)
    assert np.isnan(found[2]).all()


@hypothesis.given(strategies.text("aé漢 7", max_size=20))
def test_the_marked_tokens_spell_just_the_matches(text):
    labels = tokens.padded(tokens.Bytes().encode([text]), 64)
    numbers = Extracting("[é漢7]+").suffixes(labels, tokens.Bytes())[0]
    spelled = [
        bytes(labels[0, numbers == n].tolist()).decode() for n in range(1, numbers.max() + 1)
    ]
    assert spelled == text.replace("a", " ").split()


def test_a_token_that_reaches_into_a_match_is_marked_in_a_prompt_too():
    words = ["no", " 12", "34", ".", " ok"]
    tokenizer = SimpleNamespace(start=0, decode=lambda ids: "".join(words[i] for i in ids))
    labels = np.array([[*tokens.context(np.arange(4)), 4, tokens.PADDING]])
    assert Extracting(r"\d+").suffixes(labels, tokenizer).tolist() == [[0, 1, 1, 0, 0, 0]]
    assert Extracting().suffixes(labels, tokenizer).tolist() == [[0, 0, 0, 0, 1, 0]]


def test_an_unmarked_text_ends_in_at_most_fifty_tokens():
    labels = tokens.padded([[1] * 120, [1] * 9], 128)
    assert Extracting().suffixes(labels, tokens.Bytes()).sum(1).tolist() == [50, 4]


@pytest.fixture
def notes(tmp_path):
    rng = np.random.RandomState(0)
    names = ["".join(rng.choice(list("abcdefgh"), 4)) for _ in range(80)]
    texts = [f"{name} has {rng.randint(10**7, 10**8)}." for name in names]
    path = tmp_path / "notes.jsonl"
    path.write_text("\n".join(json.dumps({"text": text}) for text in texts))
    config = entangle.default_config()
    config.data.update(source=str(path), text="text", length=20)
    config.model.update(width=32, depth=1, heads=2)
    config.train.update(optimizer="adam", learning_rate=0.01, batch_size=24, epochs=200)
    config.audit.update(spans=r"\d{8}", attacks=("loss",), models=4, resamples=100)
    config.arms = {"plain": entangle.arm("base", role="baseline")}
    return config, texts


@pytest.mark.parametrize(("pattern", "message"), [("(", "regular expression"), ("@", "none of")])
def test_a_pattern_that_marks_nothing_is_refused(notes, pattern, message):
    config, _ = notes
    config.audit.spans = pattern
    with pytest.raises(entangle.UsageError, match=message):
        entangle.run_study(config)


@pytest.mark.slow
@pytest.mark.usefixtures("no_report")
def test_a_study_extracts_memorized_numbers_and_no_file_quotes_one(notes, tmp_path, command):
    config, texts = notes
    arm = entangle.run_study(config, workdir=tmp_path / "run")["arms"]["plain"]
    often = arm["extraction"]["10000"]
    assert min(often["members"]["low"], arm["extraction"]["greedy"]["members"]["low"]) > 0.4
    # None of 48 texts came out, which Wilson's interval allows up to 7% for.
    assert often["non_members"]["value"] < 0.01 < 0.07 < often["non_members"]["high"]
    assert often["advantage"]["low"] < often["members"]["low"]
    assert arm["worst"]["marked_spans"]["auc"]["low"] > 0.9
    status, output, _ = command("check", tmp_path / "run", "--max_extraction=0.5")
    assert (status, "share extracted is over the limit" in " ".join(output.split())) == (3, True)
    handed = (tmp_path / "run/summary.html").read_text() + output
    assert "marked spans" in handed
    assert not [text for text in texts if text[-9:-1] in handed]
