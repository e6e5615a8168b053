"""Which methods make a trained model forget a tenth of its records, as retraining does?

    python experiments/main.py --config=configs/forgetting.py --workdir=runs/forgetting

No download. For Location30, add `--config.data.source=location.csv --config.data.label=0`.
"""

from ml_collections import ConfigDict

import entangle
from entangle import arm


def get_config() -> ConfigDict:
    config = entangle.default_config()
    config.audit.models = 8
    config.audit.forget = 0.1
    config.finetune.defense = "none"
    config.finetune.epochs = 5
    # At the base model's rate, every method forgets less, and a brief retraining barely learns.
    config.finetune.learning_rate = 0.15
    config.rewind.rate = 0.3
    config.rewind.train = "all"
    config.score.name = "random"  # It costs nothing, where an arm has no use for a score.
    config.arms = {
        "undefended": arm("base"),
        "retrained": arm("base", forget=True),
        "retrained_briefly": arm("scratch", forget=True),
        "fine_tuned": arm("rewind", rate=0.0, forget=True),
        "rewind_saliency": arm("rewind", score="forgotten", forget=True),
        "rewind_gap": arm("rewind", score="forgotten_gap", rate=0.05, forget=True),
        "rewind_random": arm("rewind", score="random", forget=True),
        "del": arm("del", forget=True),
        # Its authors reset 30%. On a small dense network, this does better.
        "del_tuned": arm("del", rate=0.8, learning_rate=0.3, forget=True),
        "neggrad": arm("rewind", rate=0.0, defense="neggrad", beta=0.9, forget=True),
    }
    return config
