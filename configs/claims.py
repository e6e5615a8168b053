"""The paper's five claims and its open questions, at a size for a laptop.

    python experiments/main.py --config=configs/claims.py --workdir=runs/claims \\
        --config.data.source=cifar10.tar.xz

For any images; an hour or so on 2 cores at 32 × 32. `--config=configs/claims.py:location`
sizes it for Location30 instead. The criteria are in docs/explanation/findings.md.
"""

from entangle.configs import location, sweep
from ml_collections import ConfigDict

import entangle
from entangle import arm


def add_claims(config: ConfigDict, *, private: bool = True, classes: int = 10) -> ConfigDict:
    config.audit.claims = True
    config.finetune.defense = "relaxloss"
    config.rewind.rate = 0.03
    arms = sweep.add_sweep(config, rates=(0.001, 0.01, 0.3)).arms

    arms.pruned = arm("prune", rate=0.9, defense="none")
    arms.pruned_less = arm("prune", rate=(0.5, 0.7), defense="none")
    arms.remove = arm("remove")
    arms.train_critical = arm("rewind", train="critical")

    strengths: dict[str, dict[str, object]] = {
        "relaxloss": {"alpha": (0.5, 1.0, 1.5)},
        "ccl": {"alpha": (0.5, 0.25, 0.1)},
        # The authors' loss times the number of classes, so that it learns at the others' rate.
        "hamp": {"gamma": (0.5, 0.8, 0.95), "reduction": "sum", "alpha": 0.001 * classes},
    }
    if private:
        strengths["dpsgd"] = {"epsilon": (512.0, 32.0, 2.0)}
    for defense, strength in strengths.items():
        arms[f"{defense}_scratch"] = arm(
            "scratch", defense=defense, epochs=config.train.epochs, **strength
        )
        arms[f"{defense}_rewound"] = arm("rewind", defense=defense, **strength)

    arms.unlearning = arm("rewind", score_unlearning=(0.1, 0.95))
    arms.steps = arm("rewind", score_steps=(1, 3 * config.score.steps))
    arms.scored_by = arm("rewind", score=("learnability", "movement"))
    return config


def get_config(data: str = "images") -> ConfigDict:
    config = location.get_controls() if data == "location" else entangle.default_config()
    if data != "location":
        config.data.source = "cifar10.tar.xz"
        config.data.pool, config.data.reference, config.data.test = 2400, 600, 1500
        config.train.epochs, config.finetune.epochs = 16, 6
        config.train.batch_size, config.train.learning_rate = 25, 0.008
        config.score.steps, config.score.batch_size = 10, 128
        config.audit.models = 8
    config.audit.canaries = 0.05
    return add_claims(config, classes=30 if data == "location" else 10)
