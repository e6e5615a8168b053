"""Rewinding against its rivals on CIFAR-10, where each gets the same four tuning trials.

    python experiments/main.py --config=configs/fair_trial.py --workdir=runs/fair \\
        --config.data.source=cifar10.tar.xz

A few hours on 2 cores. The fast network learns from the paper's 15,000 members, to about the
paper's accuracy. `--config=configs/fair_trial.py:cnn` takes an hour or so, with a far weaker model
and half of the members. `:resnet18` follows the whole protocol, and needs an accelerator.
"""

from entangle.configs import airbench, paper
from ml_collections import ConfigDict

import entangle
from entangle import arm
from entangle.defenses import CCL, RelaxLoss

#: The two defenses with which the paper reports its largest gains, each at two strengths.
TRIALS = (
    CCL(alpha=0.25),
    CCL(alpha=0.1),
    RelaxLoss(alpha=0.5),
    RelaxLoss(alpha=1.0),
)


def get_config(model: str = "airbench") -> ConfigDict:
    if model not in ("airbench", "cnn", "resnet18"):
        raise entangle.UsageError("Write fair_trial.py:MODEL with airbench, cnn or resnet18.")
    config = paper.follow_protocol(entangle.default_config())
    config.data.source = "tfds:cifar10"
    config.model.name, config.model.norm = model, "batch"
    stops = (10, 20, 30, 45)
    if model == "airbench":
        airbench.with_muon(config)
        config.data.reference, config.data.test = 2000, 4000
        config.train.epochs, config.finetune.epochs = 6, 2
        config.audit.models = 6
        stops = (1, 2, 3, 4)
    if model == "cnn":
        config.model.widths = (16, 32, 64)
        config.data.pool, config.data.reference, config.data.test = 15_000, 2000, 4000
        config.train.epochs, config.finetune.epochs = 20, 8
        config.train.batch_size = 50  # Fewer epochs need more steps in each.
        config.audit.models = 6
        stops = (2, 4, 6, 9)
    epochs = config.train.epochs
    config.arms = {
        "undefended": arm("base"),
        "rewound": arm("rewind", defense=TRIALS, role="candidate"),
        "scratch": arm("scratch", defense=TRIALS, epochs=epochs),
        "no_rewind": arm("rewind", defense=TRIALS, rate=0.0),
        "early_stop": arm("scratch", defense="none", epochs=stops),
    }
    return config
