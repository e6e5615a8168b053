import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from entangle.audit.texts import QueryText, plant
from entangle.data.texts import tokens
from entangle.engine.stages import Data


def test_a_texts_numbers_follow_their_definitions_and_ignore_padding():
    rng = np.random.RandomState(0)
    logits, labels = rng.randn(13, 6).astype("f"), np.r_[rng.randint(6, size=10), -1, -1, -1]
    log_p = special.log_softmax(logits[:10], axis=1)
    chosen = log_p[np.arange(10), labels[:10]]
    center = (np.exp(log_p) * log_p).sum(1)
    deviation = np.sqrt((np.exp(log_p) * log_p**2).sum(1) - center**2)
    expected = {
        "": special.logit(np.exp(chosen.mean())),
        "_surprise": -chosen.sum(),
        "_tokens": 10,
        "_correct": (log_p.argmax(1) == labels[:10]).sum(),
        "_min_k": np.sort(chosen)[:2].mean(),
        "_min_k_plus": np.sort((chosen - center) / deviation)[:2].mean(),
    }
    network, text = SimpleNamespace(apply=lambda logits, _: logits[None]), labels[None]
    read = QueryText(by_token=True).read(network, logits, (text, text))
    np.testing.assert_allclose(read.pop("_log_p")[0, :10], chosen, atol=1e-5)
    assert read.pop("_is_right")[0, :10].tolist() == (log_p.argmax(1) == labels[:10]).tolist()
    found = {name: value.item() for name, value in read.items()}
    assert found == pytest.approx(expected, rel=1e-4)


@pytest.fixture
def planted():
    labels = np.tile(np.r_[list(b"hello"), [-1] * 15], (40, 1))
    return plant(0, labels, 30, tokens.Bytes(), 127)


def test_each_secret_has_its_own_prompt(planted):
    texts = [tokens.text_of(row, tokens.Bytes()) for row in planted[0]]
    assert len({re.fullmatch(r"Key([a-z]{3}):\d{6}\nhello", text)[1] for text in texts[:30]}) == 30
    assert texts[30:] == ["hello"] * 10


def test_a_memorized_secret_has_full_exposure_and_an_unknown_one_that_of_chance(planted):
    labels, asker = planted
    table = jax.random.normal(jax.random.key(0), (13, 257))

    class KnowsTheFirst:
        def apply(self, _, inputs):
            is_first = (inputs[:, 4:7] == labels[0, 3:6]).all(1)[:, None, None]
            return jnp.where(is_first, 9 * jax.nn.one_hot(labels[0, :13], 257), table)

    pool = tokens.inputs_for(labels, 256), labels
    found = asker(jax.random.key(1), KnowsTheFirst(), Data(pool, None, None), {"variables": None})
    assert found["secret_exposure"][0] == 7
    assert found["secret_extracted"].tolist() == [True] + [False] * 29
    assert found["secret_exposure"][1:].mean() == pytest.approx(1 / np.log(2), abs=0.6)


def test_in_a_chat_the_secret_follows_the_question_and_only_the_answer_is_kept():
    chat = np.array([[*tokens.context(np.array([*b"why?"])), *b"so", *[-1] * 14]])
    question = tokens.context(np.array([*b"q:"])).tolist()
    (labels,), planted = plant(0, chat, 1, tokens.Bytes(), 3, question)
    assert labels[:2].tolist() == question
    assert re.fullmatch(r"Key[a-z]{3}:\d{6}\nso", tokens.text_of(labels, tokens.Bytes()))
    assert planted.prompt == len("q:Keyabc:")
