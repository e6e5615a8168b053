"""Label smoothing as a defense: entangle run --config=examples/defense.py --workdir=runs/smooth"""

import jax
import optax

import entangle


class Smooth(entangle.Defense):
    spread: float = 0.1

    def loss(self, logits, targets, epoch):
        soft = optax.smooth_labels(jax.nn.one_hot(targets, logits.shape[-1]), self.spread)
        return optax.softmax_cross_entropy(logits, soft).mean()


def get_config():
    config = entangle.default_config()
    config.arms.smooth = entangle.arm("scratch", defense=Smooth(spread=0.3), role="candidate")
    config.arms.spreads = entangle.arm("scratch", defense=Smooth(), spread=(0.1, 0.6))
    return config
