"""Three more tasks after the first: which anchor keeps its accuracy, and which keeps its leak?

    python experiments/main.py --config=configs/continual.py --workdir=runs/continual \\
        --config.data.source=location.csv --config.data.label=0

A minute or two on 2 cores for Location30. Test accuracy and leakage are those of the first task.
"""

from ml_collections import ConfigDict

import entangle
from entangle import arm


def get_config() -> ConfigDict:
    config = entangle.default_config()
    config.audit.models = 8
    config.rewind.rate = 0.2
    tasks = (1, 2, 3)
    config.arms = {
        "undefended": arm("base"),
        "privacy": arm("continual", later_tasks=tasks, role="candidate"),
        "learnability": arm("continual", later_tasks=tasks, score="learnability"),
        "random": arm("continual", later_tasks=tasks, score="random"),
        "ewc": arm("continual", later_tasks=tasks, anchor="ewc"),
        "no_anchor": arm("continual", later_tasks=tasks, anchor="none"),
    }
    return config
