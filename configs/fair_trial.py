"""The paper's method against its rivals on CIFAR-10, where each was tuned as much.

    python experiments/main.py --config=configs/fair_trial.py --workdir=runs/fair \\
        --config.data.source=cifar10.tar.xz

Some hours on 2 cores. The fast network learns from the paper's 15,000 members, to about the paper's
accuracy, under two seeds. `fair_trial:tuning` has the trials that chose each arm's settings, on a
third. `:cnn` is a far weaker model on half of the members, and `:resnet18` follows the paper's
protocol and needs an accelerator. Those two are not tuned, and so give each method four settings.
"""

from entangle.configs import airbench, paper
from ml_collections import ConfigDict

import entangle
from entangle import arm
from entangle.defenses import CCL, RelaxLoss

_CCL = {"defense": "ccl", "alpha": 0.1}
_RELAXED = {"defense": "relaxloss", "alpha": 0.5}
_PLAIN = {"defense": "none"}

#: Seven trials of each method, the best one first. Among those that lose at most 2 points of
#: accuracy, that has the least AUC when each lost point counts as 3, the slope of early stopping.
TRIALS = {
    "cwrf": [
        arm("rewind", rate=0.03, learning_rate=0.04, **_CCL),
        arm("rewind", rate=0.03, learning_rate=0.04, score_kl_direction="reverse", **_CCL),
        arm("rewind", rate=0.03, learning_rate=0.14, **_CCL),
        arm("rewind", rate=0.01, learning_rate=0.04, **_CCL),
        arm("rewind", rate=0.001, learning_rate=0.04, **_CCL),
        arm("rewind", rate=0.03, learning_rate=0.14, **_RELAXED),
        arm("rewind", rate=0.05, learning_rate=0.04, **_RELAXED),
    ],
    "no_rewind": [
        *(arm("rewind", rate=0.0, learning_rate=r, **_RELAXED) for r in (0.07, 0.1, 0.14)),
        *(arm("rewind", rate=0.0, learning_rate=r, **_CCL) for r in (0.04, 0.07, 0.14)),
        arm("rewind", rate=0.0, learning_rate=0.07, defense="relaxloss", alpha=0.7),
    ],
    "scratch": [
        *(arm("scratch", epochs=6, learning_rate=r, **_RELAXED) for r in (0.28, 0.14)),
        *(arm("scratch", epochs=6, learning_rate=r, **_CCL) for r in (0.14, 0.2, 0.28)),
        arm("scratch", epochs=6, learning_rate=0.14, defense="ccl", alpha=0.02),
        arm("scratch", epochs=6, learning_rate=0.28, defense="ccl", alpha=0.25),
    ],
    "early_stop": [
        *(arm("scratch", epochs=4, learning_rate=r, **_PLAIN) for r in (0.28, 0.14)),
        *(arm("scratch", epochs=3, learning_rate=r, **_PLAIN) for r in (0.1, 0.14, 0.2)),
        arm("scratch", epochs=2, learning_rate=0.14, **_PLAIN),
        arm("scratch", epochs=5, learning_rate=0.4, **_PLAIN),
    ],
    "spectral": [
        arm("spectral", directions=775, train="all", learning_rate=0.07, **_RELAXED),
        arm("spectral", directions=388, train="all", learning_rate=0.05, **_CCL),
        arm("spectral", directions=388, train="all", learning_rate=0.04, **_PLAIN),
        *(arm("spectral", directions=n, learning_rate=0.04, **_PLAIN) for n in (388, 775)),
        arm("spectral", directions=1292, learning_rate=0.04, **_CCL),
        arm("spectral", directions=1292, learning_rate=0.07, **_RELAXED),
    ],
}


def tuned(config: ConfigDict) -> ConfigDict:
    """Adds each method's best trial, and the further arms that the paper's claims need."""
    config.seed = (1, 2)
    config.audit.update(models=8, claims=True, questions=False)
    config.arms.update({name: trials[0].to_dict() for name, trials in TRIALS.items()})
    as_cwrf = {"rate": 0.03, "learning_rate": 0.04, **_CCL}
    config.arms.random_mask = arm("rewind", score="random", **as_cwrf)
    config.arms.remove = arm("remove", **as_cwrf)
    config.arms.scratch_ccl = arm("scratch", epochs=6, learning_rate=0.2, **_CCL)
    config.arms.critical_untuned = arm("rewind", rate=0.01, epochs=0)
    config.arms.random_untuned = arm("rewind", rate=0.01, epochs=0, score="random")
    config.arms.pruned = arm("prune", rate=0.9, learning_rate=0.04, **_PLAIN)
    return config


def untuned(config: ConfigDict, stops: tuple[int, ...]) -> ConfigDict:
    """Adds the two defenses with which the paper gains most, each at two strengths."""
    defenses = CCL(alpha=0.25), CCL(alpha=0.1), RelaxLoss(alpha=0.5), RelaxLoss(alpha=1.0)
    on_a_cosine = {"defense": defenses, "learning_rate_cuts": None}
    config.arms.rewound = arm("rewind", rate=0.03, role="candidate", **on_a_cosine)
    config.arms.random_mask = arm("rewind", rate=0.03, score="random", **on_a_cosine)
    config.arms.no_rewind = arm("rewind", rate=0.0, **on_a_cosine)
    config.arms.scratch = arm("scratch", defense=defenses, epochs=config.train.epochs)
    config.arms.early_stop = arm("scratch", defense="none", epochs=stops)
    return config


def get_config(model: str = "airbench") -> ConfigDict:
    if model not in ("airbench", "tuning", "cnn", "resnet18"):
        raise entangle.UsageError("Write fair_trial:NAME with airbench, tuning, cnn or resnet18.")
    config = paper.follow_protocol(entangle.default_config())
    config.data.source = "tfds:cifar10"
    config.model.update(name=model, norm="batch")
    config.arms = {"undefended": arm("base")}
    if model == "resnet18":
        return untuned(config, stops=(10, 20, 30, 45))
    config.data.update(reference=2000, test=4000)
    if model == "cnn":
        config.model.widths = (16, 32, 64)
        config.data.pool = 15_000
        config.train.update(epochs=20, batch_size=50)  # Fewer epochs need more steps in each.
        config.finetune.epochs = 8
        config.audit.models = 6
        return untuned(config, stops=(2, 4, 6, 9))
    airbench.with_muon(config)
    config.train.epochs = 6
    config.finetune.epochs = 2
    if model == "airbench":
        return tuned(config)
    config.audit.models = 4
    for name, trials in TRIALS.items():
        config.arms.update({f"{name}_{n}": trial.to_dict() for n, trial in enumerate(trials, 1)})
    return config
