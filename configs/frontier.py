"""The least leaky model within a budget of accuracy, confirmed on fresh models.

    python experiments/main.py --config=configs/frontier.py --workdir=runs/frontier \\
        --config.data.source=location.csv --config.data.label=0 --config.frontier.budget=3
    entangle ship runs/frontier --output=model

Some minutes on 2 cores for Location30. Every arm is a candidate, but for those that train on the
reference set and so expose it. If those records are public, add
`--config.frontier.public_reference=True`.
"""

from ml_collections import ConfigDict

import entangle
from entangle import arm


def get_config() -> ConfigDict:
    config = entangle.default_config()
    config.frontier.budget = 3.0
    config.audit.white_box = True
    config.audit.clean_utility = True  # With canaries, the budget is still about the real data.

    public = {"defense": "ensemble", "teacher_epochs": 15, "temperature": 2.0, "epochs": 40}
    # Teachers that also know the reference set's labels pass on least about any one member.
    labeled = {**public, "folds": 3, "public_labels": True}
    synthetic = {"defense": "synthetic", "teacher_epochs": 16, "temperature": 1.5}
    # A student that trains for long fits its labels closely, and shows each member as a dent.
    crossfit = {"defense": "crossfit", "folds": 20, "teacher_epochs": 16, "temperature": 2.0}
    sink = {"defense": "logit_sink", "strength": (0.1, 0.5), "focus": 4.0}
    candidates = {
        "early_stop": arm("scratch", defense="none", epochs=(2, 5, 8, 12)),
        "decay": arm("scratch", defense="none", epochs=30, weight_decay=(0.01, 0.05)),
        "ccl": arm("scratch", defense="ccl", alpha=(0.25, 0.5), epochs=30),
        "relaxloss": arm("scratch", defense="relaxloss", alpha=(0.2, 0.6), epochs=30),
        # Averaged over many classes, its loss would barely learn at this learning rate.
        "hamp": arm("scratch", defense="hamp", gamma=(0.5, 0.8), reduction="sum", epochs=30),
        "clipped": arm("scratch", defense="dpsgd", noise=(0.0,), clip=3.0, epochs=30),
        "past": arm("scratch", defense="past", strength=(3e-5, 1e-4), epochs=20),
        "logit_sink": arm("scratch", **sink, epochs=20),
        "tied_dropout": arm("scratch", defense="tied_dropout", shared_units=(0.5,), epochs=30),
        "crossfit": arm(
            "scratch", **crossfit, epochs=16, share=(0.0, 0.02, 0.04, 0.06, 0.08, 0.12)
        ),
        # The control for the public arms: it never sees a member, and so cannot leak one.
        "reference_only": arm("scratch", defense="none", data="reference", epochs=40),
        "distill": arm("scratch", defense="distill", temperature=(4.0,), epochs=60),
        "ensemble": arm("scratch", **public, share=(0.0, 0.3)),
        "public_labels": arm("scratch", **labeled, share=(0.0, 0.1, 0.2, 0.3, 0.4, 0.5)),
        "synthetic": arm("scratch", **synthetic, epochs=(20, 30, 45)),
        "spectral": arm("spectral", directions=(48, 60, 72, 96)),
        "rewind_ccl": arm("rewind", defense="ccl", alpha=0.25, rate=(0.01, 0.1)),
        "rewind_sink": arm("rewind", **sink, rate=0.05),
        "rewind_crossfit": arm("rewind", **crossfit, epochs=30, rate=(0.05, 0.5)),
        "rewind_public_labels": arm("rewind", **labeled, share=0.3, rate=(0.05, 0.5)),
        "rewind_synthetic": arm("rewind", **synthetic, epochs=33, rate=(0.05, 0.5)),
        "pruned": arm("prune", defense="none", rate=(0.9,)),
    }
    config.arms = {"undefended": arm("base"), **candidates}
    return config
