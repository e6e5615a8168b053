"""Which rewind leaks least at equal accuracy, and whether it beats the controls.

    entangle run --config=rewinds --workdir=runs/rewinds
    entangle run --config=rewinds:other --workdir=runs/mine --config.data.source=location.csv \\
        --config.data.label=0

Some minutes on 2 cores. It takes the quick start's digits and canaries, or as `rewinds:other`, your
own table or images, with an MLP. No control trains for longer than a rewound model does in all.
"""

from entangle.configs import quickstart
from ml_collections import ConfigDict

import entangle
from entangle import arm

RATES = (0.001, 0.01, 0.05, 0.2, 0.5, 0.8)


def get_config(data: str = "digits") -> ConfigDict:
    if data not in ("digits", "other"):
        raise entangle.UsageError(
            f"The config is rewinds or rewinds:other, and not rewinds:{data}."
        )
    config = entangle.default_config()
    if data == "digits":
        config = quickstart.get_config()
        config.rewind.rate = entangle.default_config().rewind.rate  # Every arm has its own.
    else:
        config.model.name = "mlp"
        config.audit.models = 8
    # With so little cross-entropy, CCL never learns a record that the model gets wrong.
    wary = {"alpha": (0.0, 0.01), "learning_rate": 0.15}
    config.arms = {
        "undefended": arm("base"),
        "spectral": arm("spectral", directions=(24, 48, 72, 96, 192), role="candidate"),
        "spectral_unfrozen": arm("spectral", directions=24, train="all", **wary),
        "privacy_score": arm("rewind", rate=RATES),
        "gap_score": arm("rewind", rate=RATES, score="gap"),
        "random_mask": arm("rewind", rate=(0.05, 0.3), score="random"),
        "random_unfrozen": arm("rewind", rate=0.9, score="random", train="all", **wary),
        "no_rewind": arm("rewind", rate=0.0, **wary),
        "early_stop": arm("scratch", defense="none", epochs=(3, 5, 8, 12)),
        "decay": arm("scratch", defense="none", epochs=30, weight_decay=(0.02, 0.06)),
        "ccl": arm("scratch", alpha=(0.01, 0.1, 0.25), epochs=(10, 30), learning_rate=0.1),
        "relaxloss": arm("scratch", defense="relaxloss", alpha=(0.2, 0.6, 1.2), epochs=30),
    }
    return config
