"""Time and peak memory of a whole study at 10 and 100 times the models, records and weights."""

import os
import tempfile
from pathlib import Path

import numpy as np
from timing import python

BASE = {"models": 6, "records": 2000, "width": 400}
WITHOUT_PROBES = "loss,lira,lira_offline,rmia,rmia_offline,combined"
TOP_FRACTION = """
import time, jax, entangle
scores = jax.random.uniform(jax.random.key(0), (100_000_000,))
for _ in range(2):
    started = time.perf_counter()
    mask = entangle.top_fraction(scores, 0.01).block_until_ready()
print(f"{time.perf_counter() - started:.1f} s for {jax.jit(jax.numpy.sum)(mask):,} marked")
"""


def run() -> None:
    with tempfile.TemporaryDirectory() as folder:

        def seconds(size: dict[str, int]) -> float:
            found = _study(Path(folder), **size)
            print(f"{size}: {found.seconds:.1f} s, {found.gigabytes:.2f} GB", flush=True)
            return found.seconds

        base = seconds(BASE)
        for name, value in BASE.items():
            tenfold, hundredfold = (seconds(BASE | {name: value * each}) for each in (10, 100))
            ratio = ((hundredfold - tenfold) / 90) / ((tenfold - base) / 9)
            print(f"  Past 10 times the {name}, each further one costs {ratio:.1f}× as much.")
    found = python("-c", TOP_FRACTION)
    print(f"top 1% of 100 million weights: {found.output.strip()}, {found.gigabytes:.2f} GB")


def _study(folder: Path, models: int, records: int, width: int) -> object:
    labels = np.arange(records) % 10
    inputs = np.random.RandomState(0).randn(records, 100) + np.eye(100)[labels]
    np.savez(folder / "data.npz", inputs=inputs.astype("f"), labels=labels)
    (folder / "two_arms.py").write_text(
        "import entangle\n"
        "def get_config():\n"
        "    config = entangle.default_config()\n"
        "    config.arms = {name: config.arms[name] for name in ('undefended', 'cwrf')}\n"
        "    return config\n"
    )
    fields = {"data.source": folder / "data.npz", "audit.models": models, "model.widths": (width,)}
    fields["audit.attacks"] = WITHOUT_PROBES
    flags = [f"--config.{name}={value}" for name, value in fields.items()]
    workdir = tempfile.mkdtemp(dir=folder)
    config, cache = folder / "two_arms.py", os.fspath(Path(workdir) / "cache")
    return python(
        "-m",
        "entangle",
        "run",
        f"--config={config}",
        f"--workdir={workdir}",
        *flags,
        ENTANGLE_CACHE=cache,
    )
