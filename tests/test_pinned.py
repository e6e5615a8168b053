"""Stage keys name the models in users' workdirs, so a key that changes makes them train again.

The keys in `samples/stage-keys.json` are those that earlier releases planned. Left out are the ones
that hash a traced program, and so change with JAX: those of a user's module, optimizer, defense or
score. DP-SGD gets its noise directly, since calibrating it depends on the accountant's version.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import entangle
from entangle import arm
from entangle.engine.stages import in_order
from entangle.study.run import checked_plan

PINNED = Path(__file__).parent / "samples/stage-keys.json"
DEFENSES = (
    *("none", "ccl", "relaxloss", "hamp", "past", "crossfit", "distill", "ensemble"),
    *("synthetic", "logit_sink", "tied_dropout"),
)
SCORES = ("privacy", "learnability", "fisher", "movement", "magnitude", "synflow", "random")


def default(config, folder):
    pass


def defenses(config, folder):
    config.arms = {name: arm("scratch", defense=name) for name in DEFENSES}
    config.arms.dpsgd = arm("scratch", defense="dpsgd", noise=1.5)
    config.finetune.form = "constant"  # These two were the defaults.
    config.finetune.reduction = "sum"


def scores(config, folder):
    config.arms = {name: arm("rewind", score=name) for name in SCORES}


def every_query(config, folder):
    config.audit.canaries = 0.05
    config.audit.white_box = True
    config.audit.label_only = True
    config.audit.entanglement = True
    config.arms = {name: arm(name) for name in ("base", "rewind", "remove", "prune")}


def federated(config, folder):
    noised = {"clients": 3, "rounds": 2, "clip": 1.0, "noise": 0.03}
    config.arms = {
        "everywhere": arm("federated", **noised),
        "critical": arm("federated", **noised, coordinates="chosen"),
    }


def continual(config, folder):
    config.arms = {
        "privacy": arm("continual", later_tasks=2),
        "ewc": arm("continual", later_tasks=2, anchor="ewc"),
    }


def augmentation(config, folder):
    images = np.random.RandomState(0).randint(256, size=(120, 8, 8, 3)).astype(np.uint8)
    config.train.augment = True
    config.arms = {"undefended": arm("base"), "cwrf": arm("rewind")}
    return images, np.arange(120) % 3


def regression(config, folder):
    inputs = np.random.RandomState(0).randint(2, size=(128, 6)).astype(np.float32)
    config.data.task = "regression"
    config.arms = {"undefended": arm("base"), "cwrf": arm("rewind")}
    return inputs, np.tile([-1.0, 1.0], 64)  # Standardizing these rounds nothing.


def texts(config, folder):
    path = folder / "texts.jsonl"
    path.write_text("".join(f'{{"text": "The square of {n} is {n * n}."}}\n' for n in range(120)))
    config.data.source = str(path)
    config.data.length = 24
    config.model.width = 16
    config.audit.canaries = 0.1
    config.arms = {
        "undefended": arm("base"),
        "cwrf": arm("rewind"),
        "goldfish": arm("scratch", defense="goldfish"),
        "memsinks": arm("scratch", defense="memsinks"),
    }


#: Each changes the default config, and may return the records.
STUDIES = (
    *(default, defenses, scores, every_query, federated, continual),
    *(augmentation, regression, texts),
)


def planned_keys(configure, folder):
    """For each arm, the keys of its model, of its queries, and of all that those need."""
    config = entangle.default_config()
    study = checked_plan(config, configure(config, folder))
    goals = {name: study.stages_of(name) for name in study.arms}
    goals["inspection"] = [study.inspection]
    return {name: sorted(stage.key for stage in in_order(last)) for name, last in goals.items()}


@pytest.mark.parametrize("configure", STUDIES, ids=lambda configure: configure.__name__)
def test_planning_gives_the_keys_of_earlier_releases(configure, tmp_path):
    pinned = json.loads(PINNED.read_text())[configure.__name__]
    planned = planned_keys(configure, tmp_path)
    if configure is texts:  # Each arm has gained one query, for extraction.
        for name in planned.keys() - {"inspection"}:
            [newer] = set(planned[name]) - set(pinned[name])
            planned[name].remove(newer)
    assert planned == pinned
