"""Tuples in a config's numeric fields, and `--arms`."""

import pytest

import entangle
from entangle.cli import flags as parsing
from entangle.results import Role
from entangle.settings.arms import arm_named
from entangle.settings.config import Settings, with_kept_arms
from entangle.store import workdir
from entangle.study.run import checked_plan


def keys(plan):
    return {name: arm.model.key for name, arm in plan.arms.items()}


@pytest.mark.parametrize(
    ("path", "values", "key", "fixed"),
    [
        ("rewind.rate", (0.01, 0.1), "rate", {"undefended", "own", "scratch"}),
        ("score.steps", (1, 2), "score_steps", {"undefended", "scratch"}),
        ("finetune.epochs", (1, 2), "epochs", {"undefended", "own"}),
        ("train.epochs", (1, 2), "train_epochs", {"scratch"}),
        ("train.learning_rate", (0.01, 0.1), "train_learning_rate", set()),
    ],
)
def test_each_point_is_the_arm_of_a_study_with_that_value(config, path, values, key, fixed):
    config.arms.own = entangle.arm("rewind", rate=0.3, epochs=3)
    config.arms.scratch = entangle.arm("scratch")
    expected = {}
    for value in values:
        config.update_from_flattened_dict({path: value})
        for name, stage in keys(checked_plan(config)).items():
            expected[name if name in fixed else f"{name}:{key}={value}"] = stage
    config.update_from_flattened_dict({path: values})
    plan = checked_plan(config)
    assert keys(plan) == expected
    assert keys(checked_plan(workdir.as_config(plan.settings.resolved()))) == expected


def test_a_sweep_of_the_model_builds_each(config):
    config.model.widths = None
    config.model.name = "gpt2"
    config.data.label = ""
    config.data.source = "digits"
    config.model.depth = (1, 2)
    config.arms = {"undefended": entangle.arm("base")}
    config.score.steps = entangle.default_config().score.steps
    arms = checked_plan(config, [f"text {number}" for number in range(60)]).arms
    shallow, deep = (arms[f"undefended:depth={n}"].base_model.architecture for n in (1, 2))
    assert shallow.weights < deep.weights


def test_sweeps_cross_and_one_series_is_the_candidate(config):
    config.finetune.epochs = (1, 2)
    config.arms.critical_tuned = entangle.arm("rewind", rate=(0.1, 0.2))
    plan = checked_plan(config)
    arm = plan.arms["critical_tuned:rate=0.2,epochs=1"].settings
    assert (arm.role, plan.arms["cwrf:epochs=1"].settings.role) == (Role.CANDIDATE, Role.CONTROL)
    assert arm_named(arm.shared, arm.name).name == "critical_tuned:rate=0.2"
    kept = checked_plan(with_kept_arms(config, "cwrf"))
    assert [each.settings.role for each in kept.arms.values()] == [Role.CANDIDATE] * 2


def test_a_field_for_a_dropped_arm_is_no_mistake(config):
    config.finetune.epochs = 3
    plan = checked_plan(with_kept_arms(config, ["undefended"]))
    again = checked_plan(workdir.as_config(plan.settings.resolved()))
    assert list(plan.arms) == list(again.arms) == ["undefended"]


def test_flags_take_tuples_wherever_a_number_goes():
    given = {"seed": "(1,0)", "finetune.alpha": "[0.1, 0.2]", "model.widths": "(8,4)"}
    given |= {"arms.no_rewind.rate": "(0,0.5)", "rewind.rate": "(0.5,)"}
    values = parsing.define()
    arguments = [f"--config.{path}={value}" for path, value in given.items()]
    parsing.parse_with_config(values, arguments, entangle.default_config())
    settings = Settings(values.config, is_study=True)
    assert settings.swept == {"seed": (0, 1), "finetune.alpha": (0.1, 0.2)}
    assert (settings.model.widths, settings.rewind.rate) == ((8, 4), 0.5)
    assert settings.arms["no_rewind"]["rate"] == (0, 0.5)
    with pytest.raises(entangle.UsageError, match="only a study tries several"):
        Settings(values.config)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--config.rewind.rate=0.01,0.1", 'write --config.rewind.rate="(0.01,0.1)"'),
        ("--arms=undefended,cwfr", "'cwfr', which the config lacks. Choose from: cwrf, undefended"),
        ("--arms=", "--arms names no arm"),
        ("--config.rewind.rate=(0.1,5)", "rewind.rate is 5"),
        ("--config.rewind.rate=(0.1,", "rewind.rate"),
        ("--config.rewind.rate=()", "rewind.rate is an empty tuple"),
        ("--config.seed=(1,1)", "seed is (1, 1), which repeats"),
        ("--config.seed=(1,2.5)", "seed is 2.5"),
        ("--config.audit.models=(4,5)", "audit.models is 5"),
        ("--config.data.pool=(0.5,10)", "needs at least 20"),
        ("--config.run.devices=(1,2)", "run.devices is (1, 2), but it changes no result"),
        ("--config.rewind.rate=(0.1,0.2) --arms=undefended", "rewind.rate is (0.1, 0.2), but"),
        ("--config.seed=(0,1) --config.frontier.budget=2", "frontier.budget takes one seed"),
        ("--config.seed=(0,1) --config.audit.claims", "set audit.questions=False"),
    ],
)
def test_a_mistake_is_refused_first(command, two_arms, tmp_path, arguments, message):
    folder = tmp_path / "run"
    status, _, errors = command("run", f"--workdir={folder}", *two_arms, *arguments.split())
    assert (status, errors.count("\n"), folder.exists()) == (2, 1, False)
    assert message in errors
