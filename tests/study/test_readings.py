"""Which attacks a plan has, and which queries they cost."""

import numpy as np
import pytest

import entangle
from entangle.attacks import surrogates
from entangle.study.run import checked_plan

pytestmark = pytest.mark.slow

PROBES = {"swapped", "blended", "surrogate", "joint", "joint_kernel", "combined_probes"}
IMAGES = np.random.RandomState(0).randint(0, 256, (60, 5, 6, 1), np.uint8), np.arange(60) % 2


@pytest.fixture
def config(config):
    config.audit.attacks, config.audit.models = None, 8
    return config


def queries(study):
    stages = study.readings.stages(study.arms["cwrf"].model)
    return [type(stage.procedure).__name__ for stage in stages]


def test_tables_are_probed_by_default_and_texts_are_not(config):
    assert set(checked_plan(config).attacks) > PROBES
    config.data.source, config.data.label, config.model.widths = "digits", "", None
    texts = checked_plan(config, [f"text {number}" for number in range(60)])
    assert not PROBES & {*texts.attacks, *texts.readings.skipped}
    assert set(queries(texts)) == {"QueryText"}


@pytest.mark.usefixtures("no_report")
def test_augmented_images_of_two_classes_face_every_probe(config):
    config.data.source, config.data.label = "digits", ""
    config.model.name, config.model.widths = "mlp", (8,)
    config.train.augment, config.train.epochs, config.audit.label_only = True, 1, True
    config.arms = {"undefended": entangle.arm("base")}
    arm = entangle.run_study(config, data=IMAGES)["arms"]["undefended"]
    aucs = {name: rates["auc"]["value"] for name, rates in arm["records"].items()}
    assert PROBES | {"label_only"} < aucs.keys()
    assert all(0 < auc < 1 for auc in aucs.values())
    assert arm["worst"]["records"]["auc"]["value"] == max(aucs.values())


@pytest.mark.parametrize(
    ("attacks", "label_only", "expected"),
    [
        (("lira",), False, []),
        (("swapped",), False, ["QueryNearby"]),
        (("surrogate",), False, ["FitSurrogates"]),
        (("label_only",), False, ["QueryRelease"]),
        (("lira",), True, ["QueryRelease"]),
        (None, False, ["QueryNearby", "FitSurrogates", "QueryKKT", "QuerySpan"]),
    ],
)
def test_only_the_queries_that_the_attacks_read_are_made(config, attacks, label_only, expected):
    config.audit.attacks, config.audit.label_only = attacks, label_only
    study = checked_plan(config)
    assert queries(study) == ["Query", *expected, "QueryScores"]
    assert ("label_only" in study.attacks) == ("QueryRelease" in expected)


def test_hamp_alone_faces_the_label_only_attack_by_default(config):
    config.arms.hamp = entangle.arm("scratch", defense="hamp")
    study = checked_plan(config)
    assert {"label_only", "lira_released"} < set(study.attacks)
    assert [
        n for n, arm in study.arms.items() if "label_only" in study.readings.extras(arm.model)
    ] == ["hamp"]


@pytest.mark.usefixtures("no_report")
def test_the_label_only_attack_runs_alone_on_any_arm(config):
    config.audit.attacks, config.audit.models = "label_only", 4
    arms = entangle.run_study(config)["arms"]
    assert [list(arm["records"]) for arm in arms.values()] == [["label_only"]] * 2
    assert arms["undefended"]["worst"]["records"]["auc"]["low"] > 0.5


@pytest.mark.parametrize("limit", ["MOST_LOGITS", "MOST_RECORDS"])
def test_surrogates_that_are_too_large_are_skipped_with_the_reason(config, monkeypatch, limit):
    monkeypatch.setattr(surrogates, limit, 10)
    study = checked_plan(config)
    assert PROBES & set(study.attacks) == {"swapped", "blended"}
    assert "Lower data.pool" in study.readings.skipped["surrogate"]
    config.audit.attacks = ("surrogate",)
    with pytest.raises(entangle.UsageError, match="take at most"):
        checked_plan(config)
