"""A user's module is known by its backward pass as well as its forward pass."""

import json
import subprocess
import sys

import flax.linen as nn
import jax
import numpy as np
import pytest

import entangle
from entangle.plan import architecture
from entangle.study.run import checked_plan, estimate
from entangle.study.run import run as run_plan

pytestmark = pytest.mark.slow


def net(step=lambda x: x):
    return nn.Sequential([nn.Dense(4), step, nn.Dense(3)])


def with_vjp(scale):
    step = jax.custom_vjp(lambda x: x)
    step.defvjp(lambda x: (x, None), lambda _, gradient: (scale * gradient,))
    return net(step)


def with_jvp(scale):
    step = jax.custom_jvp(lambda x: x)
    step.defjvp(lambda primals, tangents: (primals[0], scale * tangents[0]))
    return net(step)


def plan(config, module):
    config.model.widths = None
    config.model.module = module
    return checked_plan(config)


@pytest.mark.parametrize(
    "make",
    [
        lambda changed: net(jax.lax.stop_gradient) if changed else net(),
        lambda changed: with_vjp(2.0 + changed),
        lambda changed: with_vjp(np.arange(4, dtype="f") + changed),
        lambda changed: with_jvp(2.0 + changed),
    ],
    ids=["stop_gradient", "custom_vjp", "an array in the rule", "custom_jvp"],
)
def test_a_change_to_the_gradient_alone_changes_the_key(config, make):
    first, again, changed = (plan(config, make(changed)) for changed in (0, 0, 1))
    assert (
        first.base_model.architecture.identity["fingerprint"]
        == changed.base_model.architecture.identity["fingerprint"]
    )
    assert (
        first.base_model.trained.key
        == again.base_model.trained.key
        != changed.base_model.trained.key
    )


def test_a_new_process_gives_the_same_identity(config):
    program = f"""
import runpy, entangle
names, config = runpy.run_path({__file__!r}), entangle.default_config()
config.data.source, config.data.label = {config.data.source!r}, "kind"
print(names["plan"](config, names["with_vjp"](2.0)).base_model.architecture.identity)
"""
    theirs = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert theirs.strip() == str(plan(config, with_vjp(2.0)).base_model.architecture.identity)


def test_a_module_without_a_gradient_is_refused(config):
    def halved(x):
        return jax.lax.while_loop(lambda x: x.max() > 1, lambda x: x / 2, x)

    with pytest.raises(entangle.UsageError, match="has no gradient"):
        plan(config, net(halved))


@pytest.mark.usefixtures("no_report")
def test_stages_keyed_by_the_forward_pass_are_trusted_once(config, tmp_path, monkeypatch, computed):
    config.arms = {"undefended": entangle.arm("base")}
    build = architecture.build

    def without_gradient(*arguments):
        built = build(*arguments)
        del built.identity["gradient"]
        return built

    with monkeypatch.context() as patch:
        patch.setattr(architecture, "build", without_gradient)
        expected = run_plan(plan(config, net()), tmp_path).results.to_json()
    computed.clear()

    study = plan(config, net())
    identity = study.base_model.architecture.identity
    assert "leaves 0 stages" in estimate(study, tmp_path)
    assert not (tmp_path / "store/gradients.json").exists()
    assert (run_plan(study, tmp_path).results.to_json(), computed) == (expected, [])
    recorded = json.loads((tmp_path / "store/gradients.json").read_text())["gradients"]
    assert recorded == {identity["fingerprint"]: identity["gradient"]}

    stopped = run_plan(plan(config, net(jax.lax.stop_gradient)), tmp_path).results.to_json()
    assert "base" in dict(computed)
    accuracies = [r["arms"]["undefended"]["train_accuracy"]["value"] for r in (stopped, expected)]
    assert accuracies[0] < accuracies[1]
    computed.clear()
    assert (run_plan(plan(config, net()), tmp_path).results.to_json(), computed) == (expected, [])
