"""The scores with any loss, any form of records, and models in either mode."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, log_softmax, softmax

import entangle
from entangle.attacks.signals import log_odds, residual_signals
from entangle.audit import texts
from entangle.numerics import losses

KEY = jax.random.key(0)
rng = np.random.RandomState(0)
X, OTHERS = rng.normal(size=(2, 7, 4)).astype(np.float32)
W, W0 = rng.normal(size=(2, 4, 3)).astype(np.float32)
Y = np.arange(7) % 3
HOT = (rng.rand(7, 3) < 0.5).astype(np.float32)
close = functools.partial(np.testing.assert_allclose, rtol=2e-4, atol=1e-5)


def linear(weights, inputs):
    return inputs @ weights


def squared(weights, batch):
    return ((batch["x"] @ weights - batch["y"]) ** 2).sum(-1) / 2


def sigmoid_loss(logits, labels):
    return optax.sigmoid_binary_cross_entropy(logits, labels).sum(-1)


def contrastive(weights, views):
    left, right = views
    return -jax.nn.log_softmax((left @ weights) @ (right @ weights).T).diagonal()


def contrastive_gradients(left, right):
    """Record i's gradient is (xᵢ dᵢᵀ + dᵢ xᵢᵀ) W, where dᵢ is its expected partner less its own."""
    d = softmax(left @ W @ W.T @ right.T, axis=1) @ right - right
    return (np.einsum("ni,nj->nij", left, d) + np.einsum("ni,nj->nij", d, left)) @ W


def cut(records, *edges):
    parts = map(slice, (0, *edges), (*edges, None))
    return [jax.tree.map(lambda leaf, part=part: leaf[part], records) for part in parts]


def by_hand(gradients, reduce):
    return abs(gradients.mean(0) * W) if reduce == "batch" else abs(gradients * W).mean(0)


@pytest.mark.slow
@settings(max_examples=6)
@given(
    st.sampled_from([(), (3,), (3, 6)]),
    st.sampled_from([list, tuple, iter]),
    st.sampled_from(["batch", "example"]),
)
def test_saliency_is_the_sum_over_the_batches_as_they_are_given(edges, container, reduce):
    batches = cut({"x": X, "y": HOT}, *edges)
    gradients = (np.einsum("ni,nk->nik", b["x"], b["x"] @ W - b["y"]) for b in batches)
    scores = entangle.saliency_scores(KEY, squared, W, container(batches), reduce=reduce)
    close(scores, sum(by_hand(each, reduce) for each in gradients))


@pytest.mark.slow
@pytest.mark.parametrize("reduce", ["batch", "example"])
def test_a_contrastive_loss_sees_its_whole_batch_and_no_padding(reduce):
    order = np.asarray(jax.random.permutation(KEY, 7))
    batches = cut((X[order], OTHERS[order]), 4)
    expected = sum(by_hand(contrastive_gradients(*batch), reduce) for batch in batches)
    score = functools.partial(entangle.saliency_scores, KEY, contrastive, reduce=reduce)
    close(score(W, [X, OTHERS], batch_size=4), expected, atol=1e-4)
    close(jax.jit(jax.vmap(score, (0, None)))(np.stack([W0, W]), batches)[1], expected, atol=1e-4)


def test_a_list_that_the_model_takes_in_both_ways_is_refused():
    def summed(weights, batch):
        return (sum(jax.tree.leaves(batch)) @ weights).sum(-1)

    with pytest.raises(entangle.UsageError, match=r"could be 2 batches.*iter\(batches\)"):
        entangle.saliency_scores(KEY, summed, W, [X, OTHERS])


@pytest.mark.parametrize(
    ("loss_fn", "records", "options", "message"),
    [
        (squared, iter([]), {}, "exhausted"),
        (squared, [], {}, "no batch"),
        (squared, {"x": X, "y": HOT[:3]}, {}, "7 and 3 rows"),
        (squared, {"x": X, "y": HOT, "id": np.array([*"abcdefg"])}, {}, "id is no array"),
        (squared, [{"x": X, "y": HOT}], {"batch_size": 2}, "taken as they are given"),
        (squared, {"x": X, "y": HOT}, {"skip_biases": True}, "named as a bias"),
        (lambda w, x: (x @ w).mean(), X, {}, "take no mean"),
    ],
)
def test_bad_records_and_losses_are_refused(loss_fn, records, options, message):
    with pytest.raises(entangle.UsageError, match=message):
        entangle.saliency_scores(KEY, loss_fn, W, records, **options)


WRONG_TARGETS = [(W, HOT), (W, HOT > 0), (W[:, :1], HOT[:, 0]), (W[:, :1], HOT[:, :1])]
WRONG_TARGETS += [(W[:, :1], Y % 2), (W[:, :1], Y[:, None] % 2)]


@pytest.mark.parametrize(("weights", "labels"), WRONG_TARGETS)
def test_targets_for_a_sigmoid_need_a_loss(weights, labels):
    with pytest.raises(entangle.UsageError, match="loss="):
        entangle.learnability_scores(KEY, linear, weights, (X, labels))
    with pytest.raises(entangle.UsageError, match="your own divergence="):
        entangle.privacy_scores(KEY, linear, weights, weights, (X, labels), X, loss=sigmoid_loss)


def test_multi_hot_targets_get_no_score_in_a_later_batch_or_under_jit():
    score = functools.partial(entangle.learnability_scores, KEY, linear, W)
    with pytest.raises(entangle.UsageError, match="loss="):
        score(iter([(X, np.eye(3)[Y]), (X, HOT)]))
    assert np.isnan(jax.jit(score)((X, HOT))).all()


def test_soft_labels_regressions_and_an_own_loss_follow_their_formulas():
    def check(weights, labels, errors, **loss):
        scores = entangle.learnability_scores(KEY, linear, weights, (X, labels), **loss)
        close(scores, abs(X.T @ errors / 7 * weights))

    soft = softmax(OTHERS @ W0, axis=1)
    check(W, soft, softmax(X @ W, axis=1) - soft)
    check(W[:, :1], OTHERS[:, 0], X @ W[:, :1] - OTHERS[:, :1])
    check(W, HOT, expit(X @ W) - HOT, loss=sigmoid_loss)


@pytest.mark.slow
def test_each_step_of_the_privacy_score_takes_the_next_batch():
    members = cut(({"x": X}, {"y": HOT}), 4)
    reference = cut({"x": OTHERS}, 3, 6)
    weights = W
    expected = 0
    for (inputs, labels), others in zip([*members, members[0]], reference, strict=True):
        keep = inputs["x"].T @ (expit(inputs["x"] @ weights) - labels["y"]) / len(labels["y"])
        forget = others["x"].T @ others["x"] @ (weights - W0) / len(others["x"])
        gradient = 0.3 * keep + 0.7 * forget
        expected = expected + abs(gradient * weights)
        weights = weights - 0.01 * gradient
    score = functools.partial(
        entangle.privacy_scores,
        *(KEY, lambda w, inputs: inputs["x"] @ w, W, W0, members),
        loss=lambda logits, labels: sigmoid_loss(logits, labels["y"]),
        divergence=lambda initial, now: ((now - initial) ** 2).sum(-1) / 2,
    )
    close(score(iter(reference), steps=3), expected)
    with pytest.raises(entangle.UsageError, match="exhausted after 3 of 4 steps"):
        score(iter(reference), steps=4)


def test_the_reverse_kl_follows_its_formula():
    ratio = log_softmax(OTHERS @ W, axis=1) - log_softmax(OTHERS @ W0, axis=1)
    p = softmax(OTHERS @ W, axis=1)
    gradient = OTHERS.T @ (p * (ratio - (p * ratio).sum(1, keepdims=True))) / 7
    options = {"steps": 1, "unlearning": 1.0, "kl_direction": "reverse"}
    scores = entangle.privacy_scores(KEY, linear, W, W0, (X, Y), OTHERS, **options)
    close(scores, abs(gradient * W))


def test_the_gap_score_follows_its_formula_however_the_records_are_cut():
    def slope(inputs, labels):
        is_label = np.eye(3)[labels]
        rivals = softmax(np.where(is_label, -np.inf, inputs @ W), axis=1)
        return inputs.T @ (is_label - rivals) / len(inputs)

    expected = np.maximum((W - W0) * (slope(X, Y) - slope(OTHERS[:5], Y[:5])), 0)
    assert 0 < np.count_nonzero(expected) < W.size
    reference = iter(cut((OTHERS[:5], Y[:5]), 4))
    close(entangle.gap_scores(linear, W, W0, (X, Y), reference, batch_size=3), expected)


def test_the_gap_scores_signal_is_the_audits():
    signal = jax.jit(jax.vmap(losses.signal))
    logits = 50 * X @ W
    close(signal(logits, Y), log_odds(np, logits, Y))
    close(signal(logits, np.eye(3)[Y]), log_odds(np, logits, Y))
    close(signal(X[:, :1], X[:, 1]), residual_signals(np, X[:, :1], X[:, 1])[:, 0])
    tokens = np.array([0, 2, 1, 1, -1, -1, -1])
    read = jax.jit(lambda logits: texts._summarize(texts._read_tokens(logits, tokens), tokens))
    close(signal((X @ W)[None], tokens[None]), read(X @ W)[""])


def test_a_record_with_nan_and_a_tuple_of_rates_are_refused():
    records = jnp.array([[1.0, jnp.nan], [1.0, 2.0]])
    with pytest.raises(entangle.UsageError, match="Some scores are NaN"):
        entangle.saliency_scores(jax.random.key(0), lambda w, x: x @ w, jnp.ones(2), records)
    with pytest.raises(entangle.UsageError, match="must be one number"):
        entangle.top_fraction(jnp.ones(2), (0.1, 0.2))


def test_synflow_takes_any_pytree_of_inputs():
    def two_inputs(weights, inputs):
        return inputs["a"] @ weights + 2 * inputs["b"][0] @ weights

    close(entangle.synflow_scores(two_inputs, W, {"a": X, "b": (X,)}), 3 * abs(W))


@pytest.mark.parametrize("bias", ["bias", "b", "q_proj.bias", "out_bias"])
def test_biases_are_neither_picked_nor_counted(bias):
    params = {"layer": {bias: nnx.Param(jnp.full(4, 9.0)), "lab": jnp.arange(4.0)}}
    mask = entangle.top_fraction(entangle.magnitude_scores(params, skip_biases=True), 0.5)
    assert mask["layer"]["lab"].tolist() == [False, False, True, True]
    assert not mask["layer"][bias][...].any()


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x, normalizes=False, drops=False):
        x = nn.BatchNorm(not normalizes, name="norm")(nn.Dense(5, name="hidden")(x))
        return nn.Dense(3, name="head")(nn.Dropout(0.5)(nn.tanh(x), deterministic=not drops))


class Net(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(4, 5, rngs=rngs)
        self.norm = nnx.BatchNorm(5, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(5, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(nnx.tanh(self.norm(self.hidden(x)))))


def as_function(net, **merging):
    graph, params, rest = nnx.split(net, nnx.Param, ...)
    return lambda params, inputs: nnx.merge(graph, params, rest, **merging)(inputs), params


def as_linen(net):
    stats = nnx.to_pure_dict(nnx.state(net, nnx.BatchStat))

    def apply_fn(params, inputs, **options):
        return Linen().apply({"params": params, "batch_stats": stats}, inputs, **options)

    return apply_fn, nnx.to_pure_dict(nnx.state(net, nnx.Param))


@pytest.fixture(scope="module")
def net():
    return Net(nnx.Rngs(0))


def in_training(net, layer, way):
    """The ways in which a model can be left in training mode, whether Flax objects or not."""
    if way.startswith("nnx"):
        net = nnx.clone(net)
        net.eval()
        getattr(net, layer).train()
        return as_function(net, copy=way == "nnx copied")
    apply_fn, params = as_linen(net)
    mode = {"normalizes" if layer == "norm" else "drops": True}
    if way == "linen":
        return functools.partial(apply_fn, **mode), params
    allowed = {"mutable": ["batch_stats"], "rngs": {"dropout": KEY}}
    return jax.jit(lambda params, x: apply_fn(params, x, **mode, **allowed)[0]), params


@pytest.mark.parametrize("way", ["nnx", "nnx copied", "linen", "linen allowed"])
@pytest.mark.parametrize("layer", ["norm", "dropout"])
def test_a_model_in_training_mode_is_refused(net, layer, way):
    apply_fn, params = in_training(net, layer, way)
    scorers = [
        lambda p: entangle.learnability_scores(KEY, apply_fn, p, (X, Y)),
        lambda p: entangle.saliency_scores(KEY, lambda p, x: apply_fn(p, x).sum(-1), p, X),
    ]
    for score in (*scorers, jax.jit(scorers[0])):
        with pytest.raises(entangle.UsageError, match=r"training mode.*model\.eval\(\)"):
            score(params)


@pytest.mark.parametrize(
    "layer", [lambda h: h - h.mean(0), lambda h: h * jax.random.bernoulli(KEY, 0.5, h.shape)]
)
def test_layers_written_by_hand_are_refused_in_a_model_and_allowed_in_a_loss(layer):
    with pytest.raises(entangle.UsageError, match="depends on the rest of its batch"):
        entangle.learnability_scores(KEY, lambda w, x: layer(x @ w), W, (X, Y))
    assert entangle.saliency_scores(KEY, lambda w, x: (layer(x @ w) ** 2).sum(-1), W, X).any()


@pytest.mark.slow
def test_the_recipe_for_nnx_gives_the_scores_of_a_linen_twin(net):
    initial = nnx.clone(net)
    trained = nnx.clone(net)
    trained.norm.mean[...] = OTHERS[:5, 0]
    trained.hidden.kernel[...] += 0.3
    initial.eval()
    trained.eval()

    def score(convert, start):
        apply_fn, params = convert(trained)
        init_apply_fn, init_params = convert(initial)
        options = {"steps": 2, "init_apply_fn": init_apply_fn if start else None}
        return entangle.privacy_scores(KEY, apply_fn, params, init_params, (X, Y), X, **options)

    scores = nnx.to_pure_dict(score(as_function, start=True))
    jax.tree.map(close, scores, score(as_linen, start=True))
    without_start = score(as_linen, start=False)["head"]["kernel"]
    assert not np.allclose(scores["head"]["kernel"], without_start, rtol=0.05)
