import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

import entangle

KEY = jax.random.key(0)
rng = np.random.RandomState(0)
X, REFERENCE, Y = rng.normal(size=(7, 4)), rng.normal(size=(5, 4)), rng.randint(3, size=7)
W, W0 = rng.normal(size=(2, 4, 3))


def linear(params, inputs):
    return inputs @ params["layer"][0]


def tree(weights):
    return {"layer": (jnp.asarray(weights, jnp.float32),)}


def example_gradients(weights, inputs, targets):
    """For softmax regression, both cross-entropy and KL have the gradient x (p - target)."""
    return np.einsum("ni,nk->nik", inputs, softmax(inputs @ weights, axis=1) - targets)


@pytest.mark.parametrize("reduce", ["batch", "example"])
def test_privacy_scores_match_numpy(reduce):
    weights, expected = W, 0
    for _ in range(3):
        keep = 0.4 * example_gradients(weights, X, np.eye(3)[Y])
        forget = 0.6 * example_gradients(weights, REFERENCE, softmax(REFERENCE @ W0, axis=1))
        gradient = keep.mean(0) + forget.mean(0)
        size = abs(gradient) if reduce == "batch" else abs(keep).mean(0) + abs(forget).mean(0)
        expected, weights = expected + size * abs(weights), weights - 0.5 * gradient
    options = {"steps": 3, "unlearning": 0.6, "learning_rate": 0.5, "chunk_size": 3}
    scores = entangle.privacy_scores(
        KEY, linear, tree(W), tree(W0), (X, Y), REFERENCE, reduce=reduce, **options
    )
    np.testing.assert_allclose(scores["layer"][0], expected, rtol=2e-4, atol=1e-6)


def test_learnability_matches_finite_differences_on_a_hidden_layer():
    def loss(weights):
        return -np.log(softmax(np.tanh(X @ weights) @ W0[:3], axis=1)[np.arange(7), Y]).mean()

    nudges = 1e-6 * np.eye(12).reshape(12, 4, 3)
    gradient = np.reshape([(loss(W + h) - loss(W - h)) / 2e-6 for h in nudges], (4, 3))
    scores = entangle.learnability_scores(KEY, lambda w, x: jnp.tanh(x @ w) @ W0[:3], W, (X, Y))
    np.testing.assert_allclose(scores, abs(gradient * W), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "batches"), [({"reduce": "example", "chunk_size": 3}, 1), ({"batch_size": 1}, 7)]
)
def test_learnability_counts_each_example_once(options, batches):
    expected = batches * abs(example_gradients(W, X, np.eye(3)[Y]) * W).mean(0)
    scores = entangle.learnability_scores(KEY, linear, tree(W), (X, Y), **options)
    np.testing.assert_allclose(scores["layer"][0], expected, rtol=1e-4)


@pytest.mark.parametrize("reduce", ["batch", "example"])
@pytest.mark.parametrize("transform", [jax.vmap, jax.pmap])
def test_scorers_can_be_mapped_over_models(transform, reduce):
    def score(params):
        return (
            entangle.privacy_scores(
                KEY, linear, params, tree(W0), (X, Y), REFERENCE, reduce=reduce
            ),
            entangle.learnability_scores(KEY, linear, params, (X, Y), reduce=reduce),
        )

    mapped = transform(score)(tree(np.stack([W, 2 * W])))
    for ours, alone in zip(*map(jax.tree.leaves, (mapped, score(tree(2 * W)))), strict=True):
        np.testing.assert_allclose(np.asarray(ours)[1], alone, rtol=1e-4)


def test_traced_numbers_compile_once():
    traces = []

    def counted(params, inputs):
        traces.append(1)
        return linear(params, inputs)

    scorer = jax.jit(entangle.privacy_scores, static_argnums=1)
    score = functools.partial(scorer, KEY, counted, tree(W), tree(W0), (X, Y), REFERENCE)
    first, before = score(steps=2, unlearning=0.1), len(traces)
    second = score(steps=5, unlearning=0.9)
    assert len(traces) == before
    assert not np.allclose(first["layer"][0], second["layer"][0])


def test_per_example_memory_follows_the_chunk_size():
    def scratch_bytes(batch_size, chunk_size):
        def score(weights, inputs, labels):
            options = {"reduce": "example", "batch_size": batch_size, "chunk_size": chunk_size}
            return entangle.learnability_scores(
                KEY, lambda w, x: x @ w, weights, (inputs, labels), **options
            )

        arguments = jnp.ones((200, 200)), jnp.ones((512, 200)), jnp.zeros(512, int)
        return jax.jit(score).lower(*arguments).compile().memory_analysis().temp_size_in_bytes

    one_gradient = 200 * 200 * 4
    assert scratch_bytes(512, 4) < 20 * one_gradient


def test_random_scores_differ_between_leaves_and_keys():
    params = {"a": jnp.zeros(1000), "b": jnp.zeros(1000)}
    scores = entangle.random_scores(KEY, params)
    assert abs(np.corrcoef(scores["a"], scores["b"])[0, 1]) < 0.1
    assert (scores["a"] != entangle.random_scores(jax.random.key(1), params)["a"]).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"init_params": {"other": W0}}, "init_params does not match"),
        ({"members": (X, Y[:3])}, "7 and 3 rows"),
        ({"members": (X, Y + 1)}, "from 0"),
        ({"members": (X, Y[:, None])}, "integer labels of shape"),
        ({"reference": REFERENCE[:0]}, "Nothing is in the reference set"),
        ({"reduce": "mean"}, "Choose from: batch, example"),
        ({"unlearning": 7}, "from 0 to 1"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    arguments = {"init_params": tree(W0), "members": (X, Y), "reference": REFERENCE} | change
    with pytest.raises(entangle.UsageError, match=message):
        entangle.privacy_scores(KEY, linear, tree(W), **arguments)


def test_the_initial_model_may_run_through_a_function_of_its_own():
    # With λ = 1 and one record, the gradient is x (p - p₀), here with p = (1/2, 1/2).
    weights, x = np.ones((1, 2), "f"), np.ones((1, 1), "f")
    given = jax.random.key(0), lambda w, x: x @ w, weights, weights, (x, np.array([0])), x
    found = entangle.privacy_scores(
        *given, steps=1, unlearning=1.0, init_apply_fn=lambda w, _: w * np.log([[3.0, 1.0]])
    )
    np.testing.assert_allclose(found, [[0.25, 0.25]], atol=1e-6)


def test_each_step_of_the_privacy_score_draws_its_own_batch():
    # Each record has a feature of its own, whose weights gain 1/2 whenever it is drawn.
    weights, members = np.ones((4, 2), "f"), (np.eye(4), np.zeros(4, int))
    options = {"steps": 400, "unlearning": 0.0, "learning_rate": 0.0, "batch_size": 1}
    found = entangle.privacy_scores(KEY, linear, *[tree(weights)] * 2, members, X, **options)
    draws = 2 * found["layer"][0][:, 0]
    assert draws.sum() == pytest.approx(400)
    np.testing.assert_allclose(draws, 100, atol=35)  # Four binomial standard deviations.


def test_a_short_last_batch_counts_as_much_as_a_full_one():
    copies = np.repeat(X[:1], 7, axis=0), np.repeat(Y[:1], 7)
    one = abs(example_gradients(W, X[:1], np.eye(3)[Y[:1]])[0] * W)
    found = entangle.learnability_scores(KEY, linear, tree(W), copies, batch_size=3)
    np.testing.assert_allclose(found["layer"][0], 3 * one, rtol=1e-4)


def test_the_privacy_score_counts_token_zero_and_skips_padding():
    # Each token looks up its own row of logits. Padding looks up the last row.
    text, lookup = np.array([[0, 1, -1]]), lambda table, tokens: table[tokens]
    found = entangle.privacy_scores(KEY, lookup, W, W0, (text, text), text, steps=1, unlearning=1.0)
    expected = abs((softmax(W, axis=1) - softmax(W0, axis=1)) * W) * np.c_[[0.5, 0.5, 0, 0]]
    np.testing.assert_allclose(found, expected, atol=1e-6)


def shuffled(params, inputs):
    """Reads the columns in the order of large integers, which float32 would round."""
    return linear(params, inputs[:, params["order"] - 2**30])


SCORERS = {
    "privacy": lambda f, w, w0: entangle.privacy_scores(KEY, f, w, w0, (X, Y), REFERENCE, steps=2),
    "examples": lambda f, w, _: entangle.learnability_scores(KEY, f, w, (X, Y), reduce="example"),
    "synflow": lambda f, w, _: entangle.synflow_scores(f, w, X),
    "movement": lambda _, w, w0: entangle.movement_scores(w, w0),
    "magnitude": lambda _, w, __: entangle.magnitude_scores(w),
}


@pytest.mark.parametrize("name", SCORERS)
def test_an_integer_parameter_is_never_scored_and_changes_no_other_score(name):
    order = {"order": 2**30 + jnp.arange(4)}
    found = SCORERS[name](shuffled, tree(W) | order, tree(W0) | order)
    plain = SCORERS[name](linear, tree(W), tree(W0))
    np.testing.assert_allclose(found["layer"][0], plain["layer"][0], rtol=1e-5)
    np.testing.assert_array_equal(found["order"], np.zeros(4, bool), strict=True)
