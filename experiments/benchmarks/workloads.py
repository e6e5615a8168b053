"""What both frameworks train: the same model, records, members, batches and epochs."""

import argparse
import dataclasses
import os
from collections.abc import Sequence

import numpy as np

from entangle.audit.splits import in_pairs

MOMENTUM, WEIGHT_DECAY, TEST_RECORDS = 0.9, 5e-4, 1000
# JAX would otherwise reserve most of a GPU that PyTorch needs too.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@dataclasses.dataclass(frozen=True)
class Workload:
    model: str
    models: int
    pool: int
    epochs: int
    batch_size: int
    learning_rate: float
    noise: float | None = None
    dtype: str = "float32"
    optimizer: str = "sgd"
    momentum: float = MOMENTUM
    seed: int = 0
    inputs: np.ndarray = None
    labels: np.ndarray = None

    @property
    def classes(self) -> int:
        return int(self.labels.max()) + 1

    def membership(self, models: Sequence[int]) -> np.ndarray:
        return in_pairs(self.seed, np.array(models), self.pool)

    def members(self, model: int) -> np.ndarray:
        return np.flatnonzero(self.membership([model])[0])


WORKLOADS = {
    "mlp": Workload("mlp", 16, 3000, 10, 100, 0.05),
    "cnn": Workload("cnn", 8, 2000, 2, 50, 0.01),
    "airbench": Workload("airbench", 2, 5000, 2, 250, 0.1, optimizer="muon", momentum=0.6),
    "dp": Workload("mlp", 4, 3000, 8, 100, 0.2, noise=0.5),
    "many_mlps": Workload("mlp", 256, 3000, 10, 100, 0.05),
    "resnet": Workload("resnet18", 8, 40_000, 2, 256, 0.1, dtype="bfloat16"),
    "location": Workload("mlp", 64, 3000, 30, 100, 0.05),
    "fashion": Workload("cnn", 64, 3000, 15, 50, 0.02),
}


def build(name: str, options: argparse.Namespace, seed: int = 0) -> Workload:
    work = dataclasses.replace(WORKLOADS[name], seed=seed)
    if options.smoke:
        work = dataclasses.replace(work, models=2, pool=8, epochs=1, batch_size=4)
    records, rng = work.pool + (8 if options.smoke else TEST_RECORDS), np.random.RandomState(seed)
    is_table = work.model == "mlp"
    images = options.fashion if name == "fashion" else options.cifar
    if source := options.location if is_table else images:
        from entangle.data import sources  # Slow to import, and some processes are timed.

        dataset = sources.reader_for(source)(**({"label": 0} if is_table else {}))
        rows = rng.permutation(len(dataset.labels))[:records]
        return dataclasses.replace(work, inputs=dataset.inputs[rows], labels=dataset.labels[rows])
    classes, shape = (30, (446,)) if is_table else (10, (32, 32, 3))
    labels = (np.arange(records) % classes).astype(np.int32)
    bits = rng.rand(records, *shape) < (0.05 + 0.2 * rng.rand(classes, *shape))[labels]
    inputs = bits.astype(np.float32) if is_table else bits * np.uint8(255)
    return dataclasses.replace(work, inputs=inputs, labels=labels)
