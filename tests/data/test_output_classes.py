"""Outputs of models that differ in their classes, and outputs in bfloat16."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

from entangle import UsageError
from entangle.data.arrays import from_arrays, read_npz
from entangle.data.outputs import check_outputs
from entangle.messages import notes_among

MEMBERS = np.array([[1, 1, 0], [0, 1, 1]], bool)
FULL = [[0.5, 0.25, 0.25]] * 2 + [[0.1, 0.1, 0.8]]
SHORT = [[0.4, 0.6], [0.7, 0.3], [0.2, 0.8]]
GIVEN = {"logits": [FULL, SHORT], "labels": [0, 1, 2], "membership": MEMBERS}


@pytest.mark.parametrize("method", ["predict_proba", "predict_log_proba"])
@pytest.mark.parametrize("names", [np.arange(3), np.array(["cold", "flu", "rare"], object)])
def test_a_model_that_never_saw_a_class(tmp_path, method, names):
    indices = np.arange(60) % 3
    inputs = np.random.RandomState(0).normal(size=(60, 3)) + np.eye(3)[indices]
    labels = names[indices]
    members = np.stack([np.arange(60) < 30, indices != 1])
    models = [LogisticRegression().fit(inputs[m], labels[m]) for m in members]
    outputs = [getattr(model, method)(inputs) for model in models]
    classes = [model.classes_ for model in models]
    listed = {"logits": outputs, "classes": classes, "population_logits": [o[:5] for o in outputs]}
    shared = {"labels": labels.tolist(), "population_labels": labels[:5].tolist()}
    shared["membership"] = members
    numbered = {f"{k}_{i}": v.tolist() for k, each in listed.items() for i, v in enumerate(each)}
    np.savez(tmp_path / "o.npz", **shared, **numbered)

    for arrays in (shared | listed, read_npz(tmp_path / "o.npz")):
        checked = check_outputs(arrays)
        logits = checked.records.logits
        assert checked.records.labels.tolist() == indices.tolist()
        np.testing.assert_allclose(np.exp(logits[0]), models[0].predict_proba(inputs))
        np.testing.assert_allclose(np.exp(logits[1, :, ::2]), models[1].predict_proba(inputs))
        assert logits[1, :, 1].max() < logits[1, :, ::2].min()
        np.testing.assert_allclose(checked.population.logits[0], logits[0, :5])
        assert any(
            note.startswith("Model 1 has no output for") for note in notes_among(checked.notices)
        )
        assert not any("Ignored" in note for note in notes_among(checked.notices))


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(orders=st.lists(st.permutations(range(4)), min_size=2, max_size=2))
def test_the_order_of_a_models_columns_does_not_matter(orders):
    logits = np.random.RandomState(0).normal(size=(2, 3, 4))
    shuffled = [each[:, order] for each, order in zip(logits, orders, strict=True)]
    checked = check_outputs(GIVEN | {"logits": shuffled, "classes": orders})
    np.testing.assert_array_equal(checked.records.logits, logits)


def test_one_list_of_classes_serves_one_binary_model():
    given = {"logits": [-1.0, 2, 3], "labels": ["no", "yes", "no"], "classes": ["no", "yes"]}
    records = check_outputs(given | {"membership": MEMBERS[0]}).records
    assert records.logits.tolist() == [[[0, -1], [0, 2], [0, 3]]]
    assert records.labels.tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "differ in shape.*never saw some class.*classes_0"),
        ({"classes": [0, 1, 2]}, r"\[3, 2\] for model 1, which has 3 classes"),
        ({"classes": [[0, 1, 2]]}, "1 list, for 2 models"),
        ({"classes": [[0, 1, 2], [0, 0]]}, "model 1 repeat"),
        ({"classes": [list("abc"), list("ab")]}, "mix text with numbers"),
        ({"classes": [[5, 6, 7], [5, 6]]}, "among no model's classes"),
        ({"classes": [[0, 1, 2], [0, 2]], "logits": [FULL, [1, 2, 3]]}, "a column for each class"),
    ],
)
def test_says_what_is_wrong(changes, message):
    with pytest.raises(UsageError, match=message):
        check_outputs(GIVEN | changes)


def test_bfloat16_is_read_from_memory_and_from_a_file(tmp_path):
    exact = np.array([[[-1.5, 2], [0.15625, -3], [256, 1]]] * 2, np.float32)
    narrow = jnp.asarray(exact, jnp.bfloat16)
    labels = [0, 1, 0]
    given = {"logits": narrow, "inputs": narrow[0], "labels": labels, "membership": MEMBERS}
    np.savez(tmp_path / "o.npz", **given)
    for arrays in (given, read_npz(tmp_path / "o.npz")):
        checked = check_outputs(arrays)
        np.testing.assert_array_equal(checked.records.logits, exact, strict=True)
        np.testing.assert_array_equal(checked.inputs, exact[0], strict=True)
        np.testing.assert_array_equal(from_arrays(arrays["inputs"], labels).inputs, exact[0])
        targets = {"predictions": arrays["logits"][..., 0], "targets": arrays["inputs"][:, 1]}
        assert check_outputs(targets | {"membership": MEMBERS}).records.labels.tolist() == [
            2,
            -3,
            1,
        ]


def test_bfloat16_probabilities_are_still_probabilities():
    checked = check_outputs(GIVEN | {"logits": jnp.asarray([FULL, FULL], jnp.bfloat16)})
    np.testing.assert_allclose(softmax(checked.records.logits[0], axis=-1), FULL, atol=0.005)
