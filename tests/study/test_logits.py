import flax.linen as nn
import jax.numpy as jnp
import pytest
from flax import nnx

import entangle
from entangle.study.run import checked_plan

pytestmark = pytest.mark.slow


class Net(nn.Module):
    """BatchNorm and dropout, and a head that starts at zero."""

    last: object = lambda x, train: x

    @nn.compact
    def __call__(self, x, train):
        x = nn.relu(nn.BatchNorm(not train)(nn.Dense(8)(x)))
        x = nn.Dropout(0.5)(x, deterministic=not train)
        return self.last(nn.Dense(3, kernel_init=nn.initializers.zeros)(x), train)


class Rooted(nn.Module):
    """Gives NaN for a negative weight, which its own start does not have."""

    @nn.compact
    def __call__(self, x):
        scale = self.param("scale", nn.initializers.ones, ())
        return nn.softmax(jnp.sqrt(scale) * nn.Dense(3)(x))


def ending_in(last, **options):
    return nn.Sequential([nn.Dense(3, **options), last])


PROBABILITIES = {
    "softmax": ending_in(nn.softmax),
    "sigmoid": ending_in(nn.sigmoid),
    "bfloat16": ending_in(nn.softmax, dtype=jnp.bfloat16),
    "padded": ending_in(lambda x: nn.softmax(9 * x) + 1e-5),
    "evaluation only": Net(lambda x, train: x if train else nn.softmax(x)),
    "NaN in some draws": Rooted(),
}
LOGITS = {
    "log_softmax": ending_in(nn.log_softmax),
    "relu": ending_in(nn.relu),
    "small": ending_in(lambda x: x / 1000),
    "softmax inside": nn.Sequential([nn.Dense(4), nn.softmax, nn.Dense(3)]),
    "BatchNorm, dropout and a zero head": Net(),
    "NNX": nnx.bridge.to_linen(nnx.Linear, 12, 3),
}


@pytest.mark.parametrize("name", PROBABILITIES)
def test_a_module_that_gives_probabilities_is_refused_before_training(config, computed, name):
    config.model.widths = None
    with pytest.raises(entangle.UsageError, match=r"softmax or sigmoid.*Remove that last step"):
        entangle.run_study(config, module=PROBABILITIES[name])
    assert computed == []


@pytest.mark.parametrize("name", LOGITS)
def test_a_module_that_gives_logits_is_accepted(config, name):
    config.model.widths, config.model.module = None, LOGITS[name]
    assert checked_plan(config).base_model.architecture.network.module is LOGITS[name]


def test_a_module_too_large_to_try_is_refused_without_trying(config):
    config.model.widths = None
    config.model.module = nn.Sequential([nn.Dense(10**6), nn.Dense(10**6), nn.Dense(3)])
    with pytest.raises(entangle.UsageError, match=r"needs about [\d,]+ MiB"):
        checked_plan(config)
