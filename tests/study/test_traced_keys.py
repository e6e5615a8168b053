"""Our own code is traced with the user's, so a change to it could orphan their stored models."""

import flax
import flax.linen as nn
import jax
import numpy as np
import pytest

import entangle
from entangle.study.run import checked_plan

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        (jax.__version__, flax.__version__, jax.default_backend()) != ("0.12.1", "0.12.12", "cpu"),
        reason="The keys are from that setup.",
    ),
]

IMAGES = np.random.RandomState(0).randint(0, 256, (60, 8, 8, 3), np.uint8), np.arange(60) % 3
#: From before stores recorded the source of each program.
KEYS = {
    "own": "defended-34854caf2d76a4bf",
    "cnn": "defended-5e20a254b5b69355",
    "mlp": "defended-1fa4b5f3391238f7",
}


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(3)(nn.Conv(16, (3, 3))(nn.Conv(16, (3, 3))(x)).mean((1, 2)))


class Soft(entangle.Defense):
    def loss(self, logits, targets, epoch):
        return super().loss(logits / 2, targets, epoch)


def key_of(model):
    config = entangle.default_config()
    config.model.update(
        {"module": Net()} if model == "own" else {"name": model, "widths": (16, 16)}
    )
    config.train.batch_size = 10
    config.audit.attacks = ("loss",)
    config.arms = {"mine": entangle.arm("scratch", defense=Soft())}
    return checked_plan(config, IMAGES).arms["mine"].model.key


@pytest.mark.parametrize("model", KEYS)
def test_the_keys_of_a_users_code_stay(model):
    assert key_of(model) == KEYS[model]
