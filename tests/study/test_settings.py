import pytest

import entangle
from entangle.study.run import checked_plan


@pytest.mark.parametrize(
    ("arm", "message"),
    [
        (entangle.arm("rewnid"), "Did you mean 'rewind'"),
        (entangle.arm("rewind", rat=0.1), "Did you mean 'rate'"),
        (entangle.arm("rewind", rate=(0.1, 2)), r"arms\.extra\.rate is 2"),
        (entangle.arm("scratch", rate=0.1), r"arms\.extra\.rate is set"),
        (entangle.arm("rewind", defense="relaxloss", alpha=1.2), r"below 1\.10"),
        (entangle.arm("base", defense="ccl"), r"arms\.extra\.defense is set"),
        (entangle.arm("base", patch=2), r"arms\.extra\.patch is set"),
        (entangle.arm("base", augment=True), r"arms\.extra\.augment is set"),
        (entangle.arm("base", optimizer="adam", momentum=0.5), r"arms\.extra\.momentum is set"),
        (entangle.arm("scratch", weight_decay=-1), r"arms\.extra\.weight_decay is -1"),
        (entangle.arm("base", role="boss"), r"arms\.extra\.role is 'boss'"),
        (entangle.arm("base", role="baseline", epochs=(1, 2)), "must be a single arm"),
        (entangle.arm("scratch", defense="<Mine>"), "Also pass the config that defines it"),
        (entangle.arm("rewind", defense="relaxloss", beta=2), r"arms\.extra\.beta is set"),
        (entangle.arm("rewind", score="random", score_steps=2), r"arms\.extra\.score_steps is set"),
    ],
)
def test_a_bad_arm_is_refused_by_name(config, arm, message):
    config.arms.extra = arm
    with pytest.raises(entangle.UsageError, match=message):
        checked_plan(config)


def test_a_field_invented_in_a_config_file_is_refused(config):
    config.train.epoch = 3
    with pytest.raises(entangle.UsageError, match=r"Did you mean 'train\.epochs'"):
        checked_plan(config)


def test_an_arm_with_its_own_defense_does_not_inherit_anothers_numbers(config):
    config.finetune.alpha = 0.5
    config.arms.other = entangle.arm("rewind", defense="relaxloss")
    arms = checked_plan(config).arms
    assert [arms[name].settings.used["alpha"] for name in ("cwrf", "other")] == [0.5, 1.0]


def test_tuples_spread_into_a_grid(config):
    config.arms = {"grid": entangle.arm("rewind", rate=(0.1, 0.2), epochs=(1, 2))}
    expected = [f"grid:epochs={epochs},rate={rate}" for epochs in (1, 2) for rate in (0.1, 0.2)]
    assert list(checked_plan(config).arms) == expected
