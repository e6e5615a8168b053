"""A small byte-level transformer on short texts, with planted secrets and all the controls.

    python experiments/main.py --config=configs/language.py --workdir=runs/language

About 11 minutes on 2 cores. It reads Debian's `fortunes` package, whose files hold many texts
between lines of `%`. For other texts, use `--config=configs/language.py:texts.jsonl`.
"""

from ml_collections import ConfigDict

import entangle
from entangle import arm

FORTUNES = "/usr/share/games/fortunes"


def on_texts(source: str) -> ConfigDict:
    config = entangle.default_config()
    config.data.source = source
    if source == FORTUNES:
        config.data.separator = "%"
    config.train.optimizer, config.train.weight_decay = "adamw", 0.01
    config.finetune.alpha = 0.5
    return config


def get_config(source: str = FORTUNES) -> ConfigDict:
    config = on_texts(source)
    config.data.length = 48
    config.data.sample, config.data.pool, config.data.reference = 1500, 2 / 3, 2 / 15
    config.model.width = 64
    config.train.epochs, config.train.batch_size, config.train.learning_rate = 24, 10, 0.005
    config.finetune.epochs = 4
    config.score.steps, config.score.batch_size = 10, 50
    config.audit.models, config.audit.canaries, config.audit.candidates = 8, 0.024, 63

    # Curves, so that rewinding and each control can be compared at equal perplexity.
    rates, epochs = (0.01, 0.05, 0.2, 0.5), (4, 8, 14)
    config.arms.critical_tuned = arm("rewind", rate=rates)
    config.arms.random_tuned = arm("rewind", rate=rates[1:], score="random")
    config.arms.scratch_longer = arm("scratch", epochs=epochs)
    config.arms.stopped_later = arm("scratch", epochs=epochs, defense="none")
    return config
