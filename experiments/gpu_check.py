"""Checks Entangle on this machine's accelerator, and writes a table with the device's name.

It runs the numerical tests, the benchmarks, and a short study each of ResNet-18 and ViT. On CPU,
everything is tiny, and the times mean nothing.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

ROOT = Path(__file__).parent.parent
DESCRIBE = """
import jax
print(jax.default_backend())
print(f"{jax.device_count()} x {jax.devices()[0].device_kind}, JAX {jax.__version__}")
"""
NUMERICAL_TESTS = (
    "tests/test_masks.py",
    "tests/test_scores.py",
    "tests/test_train.py",
    "tests/test_convolutions.py",
    "tests/defenses",
    "tests/models/test_models.py",
)
STUDY = """
import entangle
def get_config():
    config = entangle.default_config()
    config.arms = {name: config.arms[name] for name in ("undefended", "cwrf")}
    return config
"""
SHORT = {"train.epochs": 5, "finetune.epochs": 2, "train.batch_size": 250, "train.augment": True}
SHORT |= {"data.pool": 10_000, "audit.models": 4, "audit.attacks": "loss,lira,rmia"}
SHORT |= {"model.dtype": "bfloat16", "train.optimizer": "adamw", "train.learning_rate": 0.001}
TINY = {"train.epochs": 1, "finetune.epochs": 1, "train.batch_size": 10, "data.pool": 40}
TINY |= {"score.steps": 1, "audit.resamples": 100}
TINY_MODELS = {
    "resnet18": {"model.widths": "(4,)"},
    "vit": {"model.width": 4, "model.depth": 1, "model.heads": 1},
}


class Step(NamedTuple):
    """Arguments for Python, with the seconds that they may take on an accelerator."""

    arguments: list[object]
    limit: int
    environment: tuple[tuple[str, str], ...] = ()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of tests, many_mlps, resnet, resnet18 and vit")
    parser.add_argument("--cifar", help="CIFAR-10, as any data.source; else images are made up")
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-check.md"))
    options = parser.parse_args()
    # Asked in another process, since one that has started JAX keeps most of the device's memory.
    described = subprocess.check_output([sys.executable, "-c", DESCRIBE], text=True)
    backend, device = described.splitlines()
    is_tiny, failed = backend == "cpu", False
    table = [f"# {device}{', at a tiny size' * is_tiny}", "", "| Step | Outcome | Time |"]
    table, details = [*table, "|---|---|---|"], []
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        steps = _steps(Path(folder), options.cifar, is_tiny)
        if unknown := set(options.names) - steps.keys():
            parser.error(f"There is no step {unknown.pop()}. Choose from {', '.join(steps)}.")
        for name in options.names or steps:
            print(f"Running {name}.", flush=True)
            started = time.perf_counter()
            outcome, output = _run(steps[name], is_tiny)
            failed |= outcome != "passed"
            table.append(f"| {name} | {outcome} | {time.perf_counter() - started:.0f} s |")
            details += ["", f"## {name}", "", "```text", *output.splitlines()[-40:], "```"]
            options.output.write_text("\n".join([*table, *details, ""]), encoding="utf-8")
    print(*table, f"\nEach step's figures are in {options.output}.", sep="\n")
    sys.exit(failed)


def _steps(folder: Path, cifar: str | None, is_tiny: bool) -> dict[str, Step]:
    tests = [ROOT / path for path in NUMERICAL_TESTS[: 1 if is_tiny else None]]
    # The tests' tolerances are for float32, and by default a GPU multiplies with fewer bits.
    exact = (("JAX_DEFAULT_MATMUL_PRECISION", "highest"), ("XLA_FLAGS", ""))
    steps = {"tests": Step(["-m", "pytest", "-q", "--tb=line", *tests], 140, exact)}
    flags = ["--smoke"] * is_tiny + [f"--cifar={cifar}"] * bool(cifar)
    for name in ("many_mlps", "resnet"):
        steps[name] = Step([ROOT / "experiments/benchmarks/main.py", name, *flags], 130)
    (folder / "study.py").write_text(STUDY)
    source = cifar or _made_up_images(folder, *((80, 8) if is_tiny else (14_000, 32)))
    for name, smaller in TINY_MODELS.items():
        fields = SHORT | {"data.source": source, "model.name": name}
        fields |= TINY | smaller if is_tiny else {}
        flags = [f"--config.{field}={value}" for field, value in fields.items()]
        places = f"--config={folder / 'study.py'}", f"--workdir={folder / name}"
        steps[name] = Step(["-m", "entangle", "run", *places, *flags], 90)
    return steps


def _run(step: Step, is_tiny: bool) -> tuple[str, str]:
    try:
        ended = subprocess.run(
            [sys.executable, *map(str, step.arguments)],
            env=os.environ | dict(step.environment),
            timeout=None if is_tiny else step.limit,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    except subprocess.TimeoutExpired as late:
        return f"stopped after {step.limit} s", (late.output or b"").decode(errors="replace")
    return "failed" if ended.returncode else "passed", ended.stdout.decode(errors="replace")


def _made_up_images(folder: Path, count: int, side: int) -> Path:
    rng, labels = np.random.RandomState(0), np.arange(count) % 10
    colors = rng.randint(64, size=(10, 1, 1, 3), dtype=np.uint8)
    images = rng.randint(192, size=(count, side, side, 3), dtype=np.uint8) + colors[labels]
    np.savez(folder / "images.npz", inputs=images, labels=labels)
    return folder / "images.npz"


if __name__ == "__main__":
    main()
