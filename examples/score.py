"""Ranks by Fisher information: entangle run --config=examples/score.py --workdir=runs/fisher"""

import jax
import optax

import entangle


def fisher(given):
    def loss(params, inputs, label):
        logits = given.apply_fn(params, inputs[None])[0]
        return optax.softmax_cross_entropy_with_integer_labels(logits, label)

    gradients = jax.vmap(jax.grad(loss), (None, 0, 0))(given.params, *given.data.members)
    return jax.tree.map(lambda each: (each**2).mean(0), gradients)


def get_config():
    config = entangle.default_config()
    config.arms.fisher = entangle.arm("rewind", score=fisher, role="candidate")
    return config
