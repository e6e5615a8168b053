"""Rewinding against its rivals on CIFAR-10, where each gets the same four tuning trials.

    python experiments/main.py --config=configs/fair_trial.py --workdir=runs/fair \\
        --config.data.source=cifar10.tar.xz

An hour or so on 2 cores, with a small CNN, half of the paper's members and a fifth of its epochs.
`--config=configs/fair_trial.py:resnet18` follows the whole protocol, and needs an accelerator.
"""

from entangle.configs import paper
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


def get_config(model: str = "cnn") -> ConfigDict:
    if model not in ("cnn", "resnet18"):
        raise entangle.UsageError("Write fair_trial.py:cnn or fair_trial.py:resnet18.")
    config = paper.follow_protocol(entangle.default_config())
    config.data.source = "tfds:cifar10"
    config.model.name, config.model.norm = model, "batch"
    if model == "cnn":
        config.model.widths = (16, 32, 64)
        config.data.pool, config.data.reference, config.data.test = 15_000, 2000, 4000
        config.train.epochs, config.finetune.epochs = 20, 8
        config.train.batch_size = 50  # Fewer epochs need more steps in each.
        config.audit.models = 6
    epochs = config.train.epochs
    stops = tuple(round(share * epochs) for share in (0.1, 0.2, 0.3, 0.45))
    config.arms = {
        "undefended": arm("base"),
        "rewound": arm("rewind", defense=TRIALS, role="candidate"),
        "scratch": arm("scratch", defense=TRIALS, epochs=epochs),
        "no_rewind": arm("rewind", defense=TRIALS, rate=0.0),
        "early_stop": arm("scratch", defense="none", epochs=stops),
    }
    return config
