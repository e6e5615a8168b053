"""Whatever form a model's outputs were saved in, they give the same signal or a named refusal."""

import numpy as np
import pytest
from scipy.special import expit, log_expit, log_softmax, softmax

from entangle import UsageError
from entangle.attacks import signal
from entangle.data.outputs import check_outputs
from entangle.messages import notes_among

RNG = np.random.RandomState(0)
MEMBERS = RNG.rand(2, 400) < 0.5
LABELS = np.arange(400) % 10
LOGITS = RNG.normal(size=(2, 400, 10)) + 2 * np.eye(10)[LABELS]
SHARES = softmax(LOGITS, axis=-1)
MARGIN = 2 * RNG.normal(size=400) + 0.3 * RNG.normal(size=(2, 400))
BINARY = RNG.rand(400) < expit(MARGIN[0])


def read(logits, labels=LABELS, values=None, **others):
    given = {"logits": logits, "labels": labels, "membership": MEMBERS[:, : len(labels)]}
    return check_outputs(given | others, values)


def shares(outputs):
    return softmax(outputs.records.logits.astype(float), axis=-1)


def says(outputs, text):
    return any(text in note for note in notes_among(outputs.notices))


@pytest.mark.parametrize(
    ("saved", "tolerance"),
    [
        pytest.param(SHARES, 1e-9, id="exact"),
        pytest.param(SHARES.astype("f2"), 1e-3, id="float16"),
        pytest.param(SHARES.round(2), 0.03, id="two decimals"),
        pytest.param(SHARES.round(1), 0.3, id="one decimal"),
        pytest.param(100 * SHARES, 1e-9, id="percent"),
        pytest.param((100 * SHARES).round().astype("u1"), 0.03, id="whole percent"),
        pytest.param(np.random.default_rng(0).multinomial(500, SHARES), 0.1, id="votes"),
    ],
)
def test_probabilities_are_read_as_such(saved, tolerance):
    outputs = read(saved)
    np.testing.assert_allclose(shares(outputs), SHARES, atol=tolerance)
    assert says(outputs, "holds probabilities")


def test_one_row_of_zeros_does_not_turn_the_others_into_logits():
    saved = SHARES.copy()
    expected = SHARES.copy()
    saved[1, 7] = 0
    expected[1, 7] = 0.1
    outputs = read(saved)
    np.testing.assert_allclose(shares(outputs), expected)
    assert says(outputs, "1 row of only zeros")


@pytest.mark.parametrize("saved", [LOGITS, LOGITS.astype("f2"), log_softmax(LOGITS, axis=-1)])
def test_logits_and_log_probabilities_pass_in_silence(saved):
    outputs = read(saved)
    converted = signal(outputs.records.logits, LABELS)
    np.testing.assert_allclose(converted, signal(LOGITS, LABELS), atol=0.01)
    assert notes_among(outputs.notices) == []


@pytest.mark.parametrize("odd", [0 * LOGITS[0], 0 * LOGITS[0] + np.arange(10), expit(LOGITS[0])])
def test_a_dead_or_timid_model_among_logits_is_read_as_logits(odd):
    saved = np.stack([LOGITS[0], odd])
    np.testing.assert_array_equal(read(saved).records.logits, saved)


def test_logits_that_are_never_negative_are_kept_and_doubted_unless_the_user_says_so():
    saved = np.maximum(LOGITS, 0)
    np.testing.assert_array_equal(read(saved).records.logits, saved)
    assert says(read(saved), "no negative value")
    assert notes_among(read(saved, values="logits").notices) == []


def test_the_user_decides_what_could_be_either():
    saved = expit(LOGITS)
    with pytest.raises(UsageError, match=r"rows do not sum to 1.*--values=logits"):
        read(saved)
    np.testing.assert_array_equal(read(saved, values="logits").records.logits, saved)
    np.testing.assert_allclose(read(saved, values="probabilities").records.logits, np.log(saved))


@pytest.mark.parametrize(
    ("saved", "values"),
    [
        (MARGIN, None),
        (MARGIN[..., None], None),
        (expit(MARGIN), None),
        (expit(MARGIN).astype("f2"), None),
        (np.where(MARGIN.max() == MARGIN, 1 + 1e-7, expit(MARGIN)), None),
        (100 * expit(MARGIN), None),
        (100 * expit(MARGIN), "probabilities"),
        (log_expit(np.stack([-MARGIN, MARGIN], -1)), None),
    ],
)
def test_two_classes_may_come_as_one_number(saved, values):
    np.testing.assert_allclose(
        shares(read(saved, BINARY, values))[..., 1], expit(MARGIN), atol=0.01
    )


def test_one_binary_model_needs_no_further_axes():
    outputs = read(MARGIN[0], BINARY, membership=MEMBERS[0])
    np.testing.assert_allclose(shares(outputs)[..., 1], expit(MARGIN[:1]))


@pytest.mark.parametrize("center", [0.65, -3, 3])
def test_a_weak_binary_models_logits_are_not_taken_for_anything_else(center):
    margin = center + 0.15 * MARGIN
    labels = np.random.RandomState(1).rand(400) < expit(margin[0])
    np.testing.assert_allclose(shares(read(margin, labels))[..., 1], expit(margin))


@pytest.mark.parametrize(
    ("saved", "labels", "values", "message"),
    [
        (np.stack([LOGITS[0], SHARES[1]]), LABELS, None, "for model 1, but not for model 0"),
        (LOGITS, LABELS, "probabilities", "cannot hold probabilities"),
        (LOGITS, LABELS, "percent", "kind of values"),
        (LOGITS, LABELS + 1, None, "from 1 to 10.*Number the classes from 0"),
        (MARGIN, BINARY + 1, None, "Number the classes from 0"),
        (MARGIN, 2 * BINARY - 1, None, "Number the classes from 0"),
        (MARGIN, np.where(LABELS, BINARY, np.nan), None, "without a label"),
        (log_expit(MARGIN), BINARY, None, "log-probability of class 1"),
        (1.1 * expit(MARGIN), BINARY, "probabilities", "Scale or clip"),
        (500 * expit(MARGIN), BINARY, "probabilities", "Scale or clip"),
        (MARGIN, MARGIN[0] + 0.1, None, "regression"),
        (MARGIN, MARGIN[0] + 0.1, "logits", "regression"),
        (expit(MARGIN), expit(MARGIN[0]), None, "regression"),
        (abs(MARGIN), abs(MARGIN[0]).round(), None, "regression"),
        (np.stack([MARGIN, MARGIN**2], -1), MARGIN[0], None, "regression"),
        (0.5 + 0.15 * MARGIN, BINARY, None, "regression"),
    ],
)
def test_what_cannot_be_audited_is_refused_by_name(saved, labels, values, message):
    with pytest.raises(UsageError, match=message):
        read(saved, labels, values)


@pytest.mark.parametrize(
    "inputs",
    [np.zeros((399, 2)), np.full((400, 2), np.nan), ["text"] * 400, [[0], [1, 2]] * 200, None],
)
def test_inputs_of_no_use_are_set_aside_with_a_note(inputs):
    outputs = read(LOGITS, inputs=inputs)
    assert outputs.inputs is None
    assert says(outputs, "cannot use inputs")


def test_inputs_follow_the_records_that_are_kept():
    outputs = read(LOGITS, inputs=np.arange(400)).only(np.array([3, 15]))
    assert (outputs.inputs.tolist(), outputs.records.labels.tolist()) == ([3, 15], [3, 5])
