import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import entangle
from entangle.study.run import checked_plan


def net(scale=1.0, classes=3, activation=nn.relu):
    factors = np.full(2000, scale, "f")
    return nn.Sequential([nn.Dense(2000), activation, lambda x: x * factors, nn.Dense(classes)])


def key(config, **fields):
    config.model.widths = None
    config.update_from_flattened_dict({name.replace("_", "."): v for name, v in fields.items()})
    return checked_plan(config).base_model.trained.key


def test_stored_work_is_keyed_by_what_a_module_computes(config):
    keys = [key(config, model_module=m) for m in (net(), net(), net(2.0), net(activation=nn.tanh))]
    assert keys[0] == keys[1]
    assert len(set(keys)) == 3


def test_stored_work_is_keyed_by_what_an_optimizer_computes(config):
    made = (
        optax.adam(0.1),
        optax.adam(0.1),
        optax.adam(0.2),
        optax.adam,
        lambda r: optax.adam(r, 0.5),
    )
    keys = [key(config, train_optimizer=optimizer) for optimizer in made]
    assert keys[0] == keys[1]
    assert len(set(keys)) == 4


def test_a_module_can_be_named_from_the_working_directory(config, tmp_path, monkeypatch):
    (tmp_path / "my_models.py").write_text(
        "from flax.linen import Dense\nmake = lambda classes: Dense(classes)"
    )
    monkeypatch.chdir(tmp_path)
    assert key(config, model_module="my_models:make") == key(config, model_module=nn.Dense(3))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model.module": net(classes=5)}, "each of the 3 classes"),
        ({"model.module": nn.Embed(2, 2)}, "fails on a batch of shape"),
        ({"model.module": "nowhere:Net"}, "No module named 'nowhere'"),
        ({"model.module": 3}, "Flax linen module"),
        ({"model.module": net()}, "model.widths is set"),
        ({"model.name": "cnn"}, "cannot take features"),
        ({"model.trainable": ("head",)}, "matches no weights"),
        ({"train.augment": True}, "train.augment is set"),
        ({"train.optimizer": optax.sgd(0.1), "train.learning_rate": 1.0}, "learning_rate is set"),
        ({"model.widths": (10**5, 10**5)}, r"needs about [\d,]+ MiB"),
    ],
)
def test_a_model_that_cannot_work_is_refused_at_once(config, fields, message):
    for path, value in fields.items():
        section, name = path.split(".")
        config[section][name] = value
    with pytest.raises(entangle.UsageError, match=message):
        checked_plan(config)


def test_dp_sgd_refuses_batch_norm(config):
    config.model.name = "cnn"
    config.model.norm = "batch"
    config.finetune.defense = "dpsgd"
    config.data.source = "digits"
    config.data.label = ""
    with pytest.raises(entangle.UsageError, match="cannot train a model with BatchNorm"):
        checked_plan(config, (np.zeros((60, 4, 4), np.uint8), np.arange(60) % 2))


class Shuffled(nn.Module):
    deterministic: bool

    @nn.compact
    def __call__(self, x):
        order = self.param("order", jax.random.permutation, x.shape[1])
        return nn.Dense(3)(nn.Dropout(0.1, deterministic=self.deterministic)(x[:, order]))


def test_the_value_of_a_mode_field_does_not_change_the_key(config):
    assert len({key(config, model_module=m) for m in (Shuffled, Shuffled(False))}) == 1


def test_an_integer_parameter_is_not_counted(config):
    config.model.widths = None
    config.model.module = Shuffled
    assert checked_plan(config).base_model.architecture.weights == 12 * 3 + 3


def test_a_mode_that_is_lost_in_building_the_module_is_refused(config):
    with pytest.raises(entangle.UsageError, match="never be in training mode"):
        key(config, model_module=lambda train: nn.Dense(3))
