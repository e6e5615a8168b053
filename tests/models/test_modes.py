import flax.linen as nn
import jax
import numpy as np
import pytest

from entangle.models.network import Network, split_state

KEY = jax.random.key(0)
ONES = np.ones((1, 64), "f")


class Field(nn.Module):
    train: bool

    @nn.compact
    def __call__(self, x):
        return nn.Dropout(0.5, deterministic=not self.train)(x)


class Beside(nn.Module):
    deterministic: bool = True

    @nn.compact
    def __call__(self, x, train):
        return nn.Dropout(0.5, deterministic=self.deterministic)(x)


def outputs(module):
    """The distinct outputs in training and in evaluation. Dropout of a half makes 1 into 0 or 2."""
    network = Network(module)
    training, _ = network.apply_training({}, {}, ONES, KEY)
    return set(np.ravel(training)), set(np.ravel(network.apply({}, ONES)))


@pytest.mark.parametrize(
    "module",
    [
        Field(train=True),
        Field(train=False),
        nn.Dropout(0.5),
        nn.Sequential([nn.relu, nn.Dropout(0.5, deterministic=False)]),
        nn.Sequential([nn.Sequential([Field(train=True)])]),
    ],
)
def test_dropout_acts_in_training_alone(module):
    assert outputs(module) == ({0, 2}, {1})


@pytest.mark.parametrize("module", [Beside(), nn.Sequential([Field(train=False)])])
def test_what_may_be_frozen_on_purpose_stays_so(module):
    assert outputs(module) == ({1}, {1})


def test_a_layer_that_is_used_twice_still_shares_its_weights():
    norm = nn.BatchNorm(use_running_average=False, momentum=0.5)
    network = Network(nn.Sequential([norm, norm]))
    params, state = split_state(network.init(KEY, ONES))
    assert list(params) == ["layers_0"]
    _, state = network.apply_training(params, state, ONES, KEY)
    # The mean moves from 0 halfway to 1, and then halfway to the normalized inputs' 0.
    assert (state["batch_stats"]["layers_0"]["mean"] == 0.25).all()
