"""Loss functions for a single example. Use `jax.vmap` to apply them to a batch.

An example's logits have the shape `[classes]`, or `[positions, classes]` for a sequence. In a
sequence, a negative token or label marks padding, and the loss is the mean over the other
positions. A model with a single output is a regression, and its logit is its prediction.
"""

import jax
import jax.numpy as jnp

from entangle.types import Array

#: Keeps the signal of an exact prediction finite. Targets have a standard deviation of 1.
SMALLEST_ERROR = 1e-3


def label_log_probability(logits: Array, labels: Array) -> Array:
    """The log of the probability that the logits give the label, for any leading axes."""
    chosen = jnp.take_along_axis(logits, jnp.maximum(labels, 0)[..., None], axis=-1)[..., 0]
    return chosen - jax.nn.logsumexp(logits, axis=-1)


def cross_entropy(logits: Array, target: Array) -> Array:
    """Cross-entropy against a label, or against a distribution shaped like the logits."""
    if target.shape == logits.shape:
        return -jnp.sum(target * jax.nn.log_softmax(logits))
    return -mean_where(label_log_probability(logits, target), target >= 0)


def ordinary(logits: Array, target: Array) -> Array:
    """Half the squared error for a single output, and else the cross-entropy."""
    if logits.shape == (1,):
        return jnp.sum((logits - target) ** 2) / 2
    return cross_entropy(logits, target)


def signal(logits: Array, target: Array) -> Array:
    """φ, which the audit's attacks read, in a form that has a gradient.

    It is the log-odds of the label, or of a text's likelihood per token. For a regression it is
    minus the log of the error.
    """
    if logits.shape == (1,):
        return -jnp.log(jnp.abs(logits - target).sum() + SMALLEST_ERROR)
    if logits.ndim == 1:
        if target.ndim:  # A soft label weighs each class's log-odds.
            rivals = jnp.where(jnp.eye(len(logits), dtype=bool), -jnp.inf, logits)
            return jnp.sum(target * (logits - jax.nn.logsumexp(rivals, axis=-1)))
        is_label = jnp.arange(len(logits)) == target
        return logits[target] - jax.nn.logsumexp(jnp.where(is_label, -jnp.inf, logits))
    loss = jnp.maximum(cross_entropy(logits, target), 1e-12)
    return -loss - jnp.log(-jnp.expm1(-loss))


def soft_targets(logits: Array, temperature: Array | float) -> Array:
    """What a student learns from a teacher: its probabilities, or its single prediction."""
    return logits[..., 0] if logits.shape[-1] == 1 else jax.nn.softmax(logits / temperature)


def divergence(logits: Array, target_logits: Array, counted: Array | bool = True) -> Array:
    """KL(target ‖ prediction), averaged over the counted positions.

    For a single output it is that of two unit Gaussians: half the squared distance.
    """
    if logits.shape == (1,):
        return ordinary(logits, target_logits)
    log_target = jax.nn.log_softmax(target_logits)
    terms = jnp.exp(log_target) * (log_target - jax.nn.log_softmax(logits))
    return mean_where(terms.sum(-1), counted)


def entropy(logits: Array) -> Array:
    """The entropy of the prediction, in nats."""
    log_p = jax.nn.log_softmax(logits)
    return -jnp.sum(jnp.exp(log_p) * log_p, axis=-1)


def mean_where(values: Array, counted: Array | bool) -> Array:
    """The mean of the counted values, or 0 when there are none."""
    weights = jnp.broadcast_to(counted, values.shape)
    return jnp.sum(jnp.where(weights, values, 0)) / jnp.maximum(jnp.sum(weights), 1)
