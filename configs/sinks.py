"""Decoupling by design: does a place to memorize in protect outliers, or help rewinding?

    python experiments/main.py --config=configs/sinks.py --workdir=runs/sinks

Some minutes on 2 cores, on the digits with canaries. `--config=configs/sinks.py:texts` tries
MemSinks on Debian's `fortunes` instead.
"""

from entangle.configs import language, quickstart
from ml_collections import ConfigDict

import entangle
from entangle import arm
from entangle.defenses import LogitSink, MemSinks, TiedDropout


def get_config(data: str = "digits") -> ConfigDict:
    if data not in ("digits", "texts"):
        raise entangle.UsageError(f"The config is sinks or sinks:texts, and not sinks:{data}.")
    config = on_texts() if data == "texts" else on_digits()
    config.audit.entanglement = True
    return config


def on_digits() -> ConfigDict:
    config = quickstart.get_config()
    sink, tied = LogitSink(strength=0.3, focus=16.0), TiedDropout()
    whole, rates = {"epochs": config.train.epochs}, (0.0, 0.02, 0.2)
    # Less of an outlier then gets into the network before its sink takes over, and that fades.
    gentle = {"epochs": 120, "learning_rate": 0.015, "weight_decay": 0.04}
    # Tied dropout leaves a tenth of the weights, so a larger rate would rewind them all.
    after_tied = {"base_defense": tied, "defense": sink, "rate": rates[:2]}
    config.arms = {
        "undefended": arm("base"),
        "focused_sink": arm("scratch", defense=sink, focus=10.0, **gentle, role="candidate"),
        "decay": arm("scratch", defense="none", **gentle),
        "logit_sink": arm("scratch", defense=LogitSink(strength=4.0), **whole),
        "tied_dropout": arm("scratch", defense=tied, **whole),
        "narrow": arm("base", widths=(51, 26)),  # As many units as tied dropout ships.
        "early_stop": arm("scratch", defense="none", epochs=3),
        "ccl": arm("scratch", defense="ccl"),
        "rewound_sink": arm(
            "rewind", base_defense=sink, defense=sink, rate=rates, role="candidate"
        ),
        "random_sink": arm("rewind", base_defense=sink, defense=sink, rate=rates, score="random"),
        "rewound_plain": arm("rewind", defense=sink, rate=rates),
        "rewound_tied": arm("rewind", **after_tied),
        # The control is by size, since a random mask would fall mostly on removed weights.
        "largest_tied": arm("rewind", **after_tied, score="magnitude"),
    }
    return config


def on_texts() -> ConfigDict:
    config = language.get_config()
    config.audit.models, config.finetune.alpha = 6, None
    rewinding = {"defense": "none", "rate": (0.05, 0.2)}
    config.arms = {
        "undefended": arm("base"),
        "memsinks": arm(
            "scratch", defense=MemSinks(), epochs=config.train.epochs, role="candidate"
        ),
        "early_stop": arm("scratch", defense="none", epochs=14),
        "rewound_sink": arm("rewind", base_defense=MemSinks(), **rewinding, role="candidate"),
        "rewound_plain": arm("rewind", **rewinding),
    }
    return config
