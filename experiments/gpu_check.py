"""Checks Entangle on this machine's accelerator, and writes a table with the device's name.

It runs the numerical tests, the benchmarks, a short study each of ResNet-18 and ViT, and an audit
with 256 shadows of the fast network. Each step ends within 10 minutes. On CPU, everything is tiny,
and the times mean nothing.
"""

import argparse
import json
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
SHORT |= {"data.reference": 2000, "data.test": 2000}
SHORT |= {"model.dtype": "bfloat16", "train.optimizer": "adamw", "train.learning_rate": 0.001}
TINY = {"train.epochs": 1, "finetune.epochs": 1, "train.batch_size": 10, "data.pool": 40}
TINY |= {"score.steps": 1, "audit.resamples": 100, "data.reference": 20, "data.test": 20}
TINY_MODELS = {
    "resnet18": {"model.widths": "(4,)"},
    "vit": {"model.width": 4, "model.depth": 1, "model.heads": 1},
}
TINY_SHADOWS = {"model.widths": "(4,)", "train.epochs": 1, "train.batch_size": 10}
TINY_SHADOWS |= {"audit.models": 4, "audit.resamples": 100, "audit.attacks": "loss,lira"}
TINY_SHADOWS |= {"data.pool": 40, "data.reference": 20, "data.test": 20, "score.steps": 1}
#: With the start and the made-up images, this fits a command of 10 minutes.
LONGEST = 570


class Step(NamedTuple):
    """Arguments for Python, with the seconds that they may take on an accelerator.

    Attributes:
        workdir: That of a study whose accuracy goes into the table.
    """

    arguments: list[object]
    limit: int
    environment: tuple[tuple[str, str], ...] = ()
    workdir: Path | None = None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the steps to run, by default all")
    parser.add_argument("--cifar", help="CIFAR-10, as any data.source; else images are made up")
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-check.md"))
    options = parser.parse_args()
    # Asked in another process, since one that has started JAX keeps most of the device's memory.
    described = subprocess.check_output([sys.executable, "-c", DESCRIBE], text=True)
    backend, device = described.splitlines()
    is_tiny, failed = backend == "cpu", False
    table = [f"# {device}{', at a tiny size' * is_tiny}", "", "| Step | Outcome | Time | Result |"]
    table, details = [*table, "|---|---|---|---|"], []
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
            seconds = time.perf_counter() - started
            result = _accuracy(steps[name].workdir, options.cifar) if outcome == "passed" else ""
            table.append(f"| {name} | {outcome} | {seconds:.0f} s | {result} |")
            details += ["", f"## {name}", "", "```text", *output.splitlines()[-40:], "```"]
            options.output.write_text("\n".join([*table, *details, ""]), encoding="utf-8")
    print(*table, f"\nEach step's figures are in {options.output}.", sep="\n")
    sys.exit(failed)


def _steps(folder: Path, cifar: str | None, is_tiny: bool) -> dict[str, Step]:
    tests = [ROOT / path for path in NUMERICAL_TESTS[: 1 if is_tiny else None]]
    # The tests' tolerances are for float32, and by default a GPU multiplies with fewer bits.
    exact = (("JAX_DEFAULT_MATMUL_PRECISION", "highest"), ("XLA_FLAGS", ""))
    steps = {"tests": Step(["-m", "pytest", "-q", "--tb=line", *tests], 140, exact)}
    in_order = (("XLA_FLAGS", "--xla_gpu_deterministic_ops=true"),)
    resuming = ["-m", "pytest", "-q", "--tb=line", ROOT / "tests/devices/test_chunks.py"]
    steps["resume"] = Step(resuming, 140, in_order)
    flags = ["--smoke"] * is_tiny + [f"--cifar={cifar}"] * bool(cifar)
    for name in ("many_mlps", "resnet"):
        steps[name] = Step([ROOT / "experiments/benchmarks/main.py", name, *flags], 130)
    (folder / "study.py").write_text(STUDY)
    source = cifar or _made_up_images(folder, *((80, 8) if is_tiny else (60_000, 32)))
    for name, smaller in TINY_MODELS.items():
        fields = SHORT | {"data.source": source, "model.name": name}
        fields |= TINY | smaller if is_tiny else {}
        steps[name] = Step(_study(folder / "study.py", folder / name, fields), 90)
    fields = {"data.source": source} | (TINY_SHADOWS if is_tiny else {})
    # The second shows what it costs that a resumed training ends with the same weights.
    any_order = (("XLA_FLAGS", "--xla_gpu_deterministic_ops=false"),)
    for name, environment in ("shadows", ()), ("shadows_any_order", any_order):
        arguments = _study(ROOT / "configs/airbench.py", folder / name, fields)
        steps[name] = Step(arguments, LONGEST, environment, folder / name)
    return steps


def _study(config: Path, workdir: Path, fields: dict[str, object]) -> list[object]:
    flags = [f"--config.{field}={value}" for field, value in fields.items()]
    return ["-m", "entangle", "run", f"--config={config}", f"--workdir={workdir}", *flags]


def _accuracy(workdir: Path | None, cifar: str | None) -> str:
    if workdir is None:
        return ""
    results = json.loads((workdir / "results.json").read_bytes())
    accuracy = results["arms"]["undefended"]["test_accuracy"]["value"]
    images = cifar or "made-up images"
    return f"{results['audit']['models']} models of {accuracy:.1%} test accuracy, on {images}"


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
