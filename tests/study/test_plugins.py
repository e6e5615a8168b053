"""A user's own defense, score and attack."""

import json
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
import pytest
from flax import struct
from sklearn.metrics import roc_auc_score

import entangle
from entangle import arm
from entangle.defenses import CCL, DPSGD
from entangle.settings.config import Settings
from entangle.store import checkpoints, workdir
from entangle.study.run import checked_plan

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_shadows")]


def defense(loss, **fields):
    """A new class on each call, as running an edited file again would make."""
    namespace = {"__annotations__": {k: type(v) for k, v in fields.items()}, "loss": loss, **fields}
    return type("Mine", (entangle.Defense,), namespace)


def penalty(power):
    def loss(self, logits, targets, epoch):
        plain = entangle.Defense.loss(self, logits, targets, epoch)
        return plain + self.weight * jnp.mean(logits**power)

    return defense(loss, weight=0.1)


def key(config, **settings):
    config.arms = {"mine": arm("rewind", **settings)}
    return checked_plan(config).arms["mine"].model.key


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def example(root, name):
    return runpy.run_path(str(root / f"examples/{name}.py"))


def test_the_examples_run_together_with_controls_a_report_and_resuming(
    root, config, tmp_path, computed
):
    arms = example(root, "defense")["get_config"]().arms
    config.arms.smooth = arms.smooth
    config.arms.spreads = arms.spreads
    config.arms.fisher = example(root, "score")["get_config"]().arms.fisher
    config.arms.fisher.role = "control"
    config.audit.attacks = ("lira", example(root, "attack")["get_config"]().audit.attacks[1])
    results = entangle.run_study(config, workdir=tmp_path)

    roles = {name: found["role"] for name, found in results["arms"].items()}
    assert [roles[name] for name in ("undefended", "cwrf", "smooth")] == [
        "baseline",
        "control",
        "candidate",
    ]
    assert results["comparisons"]["smooth"].keys() == {"undefended", "cwrf", "fisher"}
    assert results["arms"]["spreads:spread=0.6"]["settings"]["spread"] == 0.6
    page = (tmp_path / "report.html").read_text()
    assert all(name in page for name in ("Smooth", "fisher", "calibrated"))

    # Smoothing holds the label's probability near 1 - 2s/3, so more of it lowers the signal.
    stored = entangle.open_workdir(tmp_path)
    names = "spreads:spread=0.1", "smooth", "spreads:spread=0.6"
    sure = [stored.signals(name)[stored.membership].mean() for name in names]
    assert sure[0] > sure[1] > sure[2]

    # With four models, a record's one OUT shadow is whichever of the other pair lacks it.
    signals = stored.signals("undefended")
    is_in = stored.membership
    other = [2, 2, 0, 0]
    unseen = [np.where(is_in[m], signals[m + 1], signals[m]) for m in other]
    found = results["arms"]["undefended"]["records"]["calibrated"]["auc"]["value"]
    assert found == pytest.approx(roc_auc_score(is_in.ravel(), (signals - unseen).ravel()))

    computed.clear()
    config.arms.smooth = example(root, "defense")["get_config"]().arms.smooth
    assert (entangle.run_study(config, workdir=tmp_path), computed) == (results, [])
    with pytest.raises(entangle.UsageError, match="Also pass the config that defines it"):
        checked_plan(workdir.read(tmp_path).config)


@pytest.mark.usefixtures("no_report")
def test_a_users_copy_of_our_defense_and_score_gives_our_models(config, tmp_path):
    class Copy(CCL):
        pass

    config.arms = {
        "ours": arm("rewind", defense="ccl", alpha=0.5, score="magnitude"),
        "theirs": arm(
            "rewind", defense=Copy(0.5), score=lambda given: jax.tree.map(abs, given.params)
        ),
    }
    results = entangle.run_study(config, workdir=tmp_path)["arms"]
    stored = entangle.open_workdir(tmp_path)
    assert results["ours"]["checkpoints"] != results["theirs"]["checkpoints"]
    np.testing.assert_array_equal(flat(stored.weights("ours")), flat(stored.weights("theirs")))


@pytest.mark.usefixtures("no_report")
def test_a_score_that_reads_an_edited_global_is_computed_again(config, tmp_path):
    sign = [1.0]

    def signed(given):
        return jax.tree.map(lambda weights: sign[0] * weights, given.params)

    config.arms = {"mine": arm("rewind", score=signed, epochs=0)}
    found = []
    for sign[0] in (1.0, -1.0):
        entangle.run_study(config, workdir=tmp_path)
        found.append(flat(entangle.open_workdir(tmp_path).scores("mine")))
    np.testing.assert_array_equal(found[0], -found[1])


def test_a_defense_is_known_by_what_it_computes(config):
    first = key(config, defense=penalty(2)())
    assert first == key(config, defense=penalty(2)) == key(config, defense=penalty(2)(0.1))
    assert key(config, defense=penalty(2)(0.2)) == key(config, defense=penalty(2), weight=0.2)
    assert len({first, key(config, defense=penalty(4)), key(config, defense=penalty(2)(0.2))}) == 3


def test_using_one_setting_in_place_of_another_is_an_edit(config):
    def scaled_by(name):
        return defense(lambda self, z, *_: getattr(self, name) * jnp.mean(z**2), a=1.0, b=2.0)

    assert key(config, defense=scaled_by("a")) != key(config, defense=scaled_by("b"))


def test_our_components_have_one_key_as_names_and_as_values(config):
    from entangle.scorers import Privacy

    named = key(config, defense="ccl", alpha=0.5, score_steps=7)
    assert named == key(config, defense=CCL(alpha=0.5), score=Privacy(steps=7))


def test_settings_are_swept_as_keywords_inside_a_value_or_as_values(config):
    class Timed(entangle.Defense):
        rate: float = 0.5  # Every arm has a keyword of this name.

        def loss(self, logits, targets, epoch):
            return self.rate * super().loss(logits, targets, epoch)

    class Power(entangle.Score):
        power: float = 1.0

        def __call__(self, given):
            return jax.tree.map(lambda weights: abs(weights) ** self.power, given.params)

    mine = penalty(2)
    config.arms = {
        "a": arm("scratch", defense=mine(weight=(0.2, 0.3))),
        "b": arm("scratch", defense=(mine(0.2), "none")),
        "c": arm("rewind", defense=Timed, rate=0.1, defense_rate=(0.25,)),
        "d": arm("rewind", score=Power, score_power=(2.0,)),
    }
    arms = checked_plan(config).arms
    assert list(arms) == [
        "a:weight=0.2",
        "a:weight=0.3",
        "b:defense=Mine(weight=0.2)",
        "b:defense=none",
        "c:defense_rate=0.25",
        "d:score_power=2.0",
    ]
    assert arms["a:weight=0.2"].model.key == arms["b:defense=Mine(weight=0.2)"].model.key
    assert arms["c:defense_rate=0.25"].recipe.defense.rate == 0.25
    programs = {jax.tree.structure(arms[f"a:weight={w}"].model.procedure) for w in (0.2, 0.3)}
    assert len(programs) == 1


class Peeks(entangle.Defense):
    def training_set(self, members, reference, taught):
        return reference


class Misspelled(entangle.Defense):
    def los(self, logits, targets, epoch):
        return logits.mean()


class Unclipped(DPSGD):
    gradient = entangle.Defense.gradient
    check = entangle.Defense.check


class Shuffles(entangle.Defense):
    def release(self, logits, random_logits):
        return random_logits


class Picky(CCL):
    def check(self, run):
        raise ValueError(f"{run.classes} classes are too few")


def on_host(given):
    return jax.pure_callback(lambda params: params, given.params, given.params)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"defense": defense(lambda self, z, *_: z.sum(1))}, "defense Mine .* one number"),
        ({"defense": defense(lambda self, z, *_: jnp.log(z).mean())}, "defense Mine gives NaN"),
        ({"defense": defense(lambda self, z: z.mean())}, "defense Mine fails: TypeError"),
        ({"defense": defense(lambda s, z, *_: z.sum() if s.a else 0, a=1.0)}, "pytree_node=False"),
        ({"defense": penalty(2)("much")}, "weight of the defense Mine is 'much'"),
        ({"defense": penalty(2), "wieght": 1.0}, "Did you mean 'weight'"),
        ({"defense": lambda logits: logits}, "lambda is no defense"),
        ({"defense": Peeks}, "defense Peeks reads the reference set"),
        ({"defense": Misspelled}, "defense Misspelled changes nothing"),
        ({"defense": Unclipped}, "Unclipped overrides DP-SGD's gradient"),
        ({"defense": Shuffles}, "Shuffles changes the predicted class"),
        ({"defense": Picky}, "In arm mine, 3 classes are too few"),
        (
            {"score": lambda given: jax.tree.map(jnp.sum, given.params)},
            "score lambda has the wrong",
        ),
        ({"score": lambda given: None}, "score lambda has the wrong shape"),
        ({"score": lambda given: given.weights}, "score lambda fails: AttributeError"),
        ({"score": on_host}, "score on_host calls back into Python"),
        ({"score": 3}, "3 is no score"),
    ],
)
def test_a_faulty_plug_in_is_named_before_anything_trains(config, settings, message):
    with pytest.raises(entangle.UsageError, match=message):
        key(config, **settings)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"alpha": 0.5}, "Mine.alpha would be ignored"),
        ({"__init__": lambda self: None}, "Mine defines __init__"),
        ({"cost": 0.1, "__annotations__": {"cost": float}}, "Mine.cost means something"),
    ],
)
def test_a_class_that_would_not_do_what_it_says_is_refused(body, message):
    with pytest.raises(entangle.UsageError, match=message):
        type("Mine", (CCL,), body)


def test_arrays_and_whole_numbers_are_settings_too(config):
    class Hardest(entangle.Defense):
        weights: npt.NDArray
        count: int = 1

        def loss(self, logits, targets, epoch):
            each = self.weights[targets] * jax.vmap(self.example_loss)(logits, targets)
            return jax.lax.top_k(each, self.count)[0].mean()

    config.arms = {"mine": arm("scratch", defense=Hardest(np.ones(3), count=(9, 10)))}
    keys = {found.model.key for found in checked_plan(config).arms.values()}
    config.arms = {"mine": arm("scratch", defense=Hardest(np.arange(3.0), count=9))}
    assert len(keys | {checked_plan(config).arms["mine"].model.key}) == 3


def test_a_score_is_identified_on_the_sizes_that_it_runs_on(config):
    def on_first(least):
        def score(given):
            inputs = given.data.members[0]  # 36 of a pool of 72.
            size = inputs[: max(least, len(inputs) // 2)].sum()
            return jax.tree.map(lambda weights: size * weights, given.params)

        return score

    assert key(config, score=on_first(20)) != key(config, score=on_first(30))


def test_a_stored_config_takes_only_the_code_from_the_file_that_is_passed_again(config):
    config.arms.mine = arm("scratch", defense=penalty(2)(0.2))
    config.train.epochs = 77
    stored = workdir.as_config(json.loads(json.dumps(Settings(config).resolved())))
    expected = checked_plan(config).arms["mine"].model.key
    config.train.epochs = 5
    assert checked_plan(workdir.amended(stored, config, {})).arms["mine"].model.key == expected
    assert workdir.amended(stored, config, {"train.epochs": 5}).train.epochs == 5
    config.arms.mine.defense = penalty(2)(0.3)
    with pytest.raises(entangle.UsageError, match="the config that the study ran with"):
        workdir.amended(stored, config, {})


def test_a_static_field_may_steer_python(config):
    class Steered(entangle.Defense):
        scale: float = struct.field(pytree_node=False, default=1.0)

        def loss(self, logits, targets, epoch):
            return jnp.mean(logits**2) if self.scale > 1 else jnp.mean(logits**4)

    assert key(config, defense=Steered(2.0)) != key(config, defense=Steered(1.0))


@pytest.mark.usefixtures("no_report")
def test_nan_that_comes_later_names_the_plug_in_and_spares_the_other_arms(config):
    def roots(given):
        return jax.tree.map(jnp.sqrt, given.params)

    late = defense(lambda self, z, _, epoch: jnp.sqrt(1.0 - epoch) * jnp.mean(z**2))
    config.arms = {
        "undefended": arm("base"),
        "cwrf": arm("rewind", score=roots),
        "late": arm("scratch", defense=late),
    }
    arms = entangle.run_study(config)["arms"]
    assert "the score roots gave NaN" in arms["cwrf"]["error"]
    assert "the defense Mine gave NaN" in arms["late"]["error"]
    assert "error" not in arms["undefended"]


def test_an_attack_with_the_wrong_shape_is_named_before_anything_trains(config):
    def all_shadows(given):
        return given.shadows

    config.audit.attacks = ("lira", all_shadows)
    with pytest.raises(entangle.UsageError, match=r"all_shadows returned the shape \(2, 72\)"):
        checked_plan(config)


@pytest.mark.usefixtures("no_report")
def test_outputs_take_a_users_attack_and_name_one_that_gives_nan(reference_outputs):
    def confidence(given):
        return given.target

    def undefined(given):
        return given.target * np.nan

    found = entangle.audit_outputs(reference_outputs, attacks=["loss", confidence])
    rates = found["arms"]["model"]["records"]
    assert rates["confidence"] == rates["loss"]
    with pytest.raises(entangle.UsageError, match="attack undefined gave NaN"):
        entangle.audit_outputs(reference_outputs, attacks=[undefined])


def test_protect_applies_a_users_defense_and_score(config, tmp_path):
    def size(given):
        return jax.tree.map(abs, given.params)

    config.score.steps = 30
    config.arms.mine = arm("rewind", defense=penalty(2), score=size, role="candidate")
    entangle.protect(tmp_path / "out", config, keep=tmp_path / "kept")
    base, mask = (flat(checkpoints.load(tmp_path / "kept" / name)) for name in ("base", "mask"))
    assert abs(base[mask]).min() >= abs(base[~mask]).max()
    settings = json.loads((tmp_path / "out/protect.json").read_text())["settings"]
    assert {"defense": "Mine", "weight": 0.1, "score": "size"}.items() < settings.items()
