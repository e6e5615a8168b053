import gc
import json
import os
import random
import secrets
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import hypothesis
import jax
import numpy as np
import psutil
import pytest

import entangle
from entangle import cli

# One scratch cache for all workers and subprocesses, so that no program is compiled twice.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _scratch = tempfile.TemporaryDirectory(prefix="entangle-tests-")
    os.environ["ENTANGLE_CACHE"] = _scratch.name
    # These models are so small that optimizing their code takes longer than running it.
    _flags = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    if jax.__version_info__ < (0, 11):  # XLA aborts on a flag that it no longer has.
        _flags += " --xla_cpu_use_fusion_emitters=false"
    if jax.__version_info__ >= (0, 12, 1):
        _flags += " --xla_cpu_opt_preset=CPU_OPT_PRESET_FAST_COMPILE"
    os.environ.setdefault("XLA_FLAGS", _flags)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
jax.config.update("jax_compilation_cache_dir", os.environ["ENTANGLE_CACHE"] + "/xla")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
jax.config.update("jax_num_cpu_devices", 2)
gc.set_threshold(100_000, 20, 100)  # JAX's caches grow large, and each full collection walks them.

hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=30, database=None
)
hypothesis.settings.load_profile("quick")

_SECRETS = random.Random(0)
secrets.randbits = _SECRETS.getrandbits

ROOT = Path(__file__).parent.parent
# A background job inherits an ignored SIGINT, so Ctrl-C is first restored.
COMMAND = """
import signal, entangle.cli
signal.signal(signal.SIGINT, signal.default_int_handler)
entangle.cli.main()
"""
TWO_ARMS = """
import entangle
def get_config():
    config = entangle.default_config()
    config.arms = {name: config.arms[name] for name in ("undefended", "cwrf")}
    config.audit.resamples = 100
    return config
"""


@pytest.fixture(autouse=True)
def _repeatable_secrets():
    """Each test gets the same series of secret seeds, so that none passes or fails by luck."""
    _SECRETS.seed(0)


@pytest.fixture(autouse=True, scope="module")
def _few_programs():
    """Each compiled program holds some of the 65,530 memory maps that Linux allows a process."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def hub():
    """The tiny models that `transformers`, `timm` and PEFT saved."""
    return ROOT / "tests/reference/hub"


@pytest.fixture(scope="session")
def reference_outputs():
    return dict(np.load(ROOT / "tests/reference/digits-outputs.npz"))


@pytest.fixture
def separation():
    """How far apart the table's classes lie. A test whose models must generalize overrides it."""
    return 0.8


@pytest.fixture
def table(tmp_path, separation):
    """120 rows of noisy blobs in 3 classes, which a small MLP overfits at once."""
    rng = np.random.RandomState(0)
    labels = np.arange(120) % 3
    features = rng.normal(size=(120, 12)) + separation * np.eye(12)[labels]
    lines = [",".join([*(f"x{i}" for i in range(12)), "kind"])]
    for row, label in zip(features, labels, strict=True):
        lines.append(",".join([*(f"{x:.3f}" for x in row), "abc"[label]]))
    path = tmp_path / "blobs.csv"
    path.write_text("\n".join(lines) + "\n")
    return path


@pytest.fixture
def limit_memory(monkeypatch):
    def limit(available):
        memory = types.SimpleNamespace(available=available)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)

    return limit


@pytest.fixture
def config(table):
    """A study of two arms that takes a second or two, since none of its attacks probes."""
    config = entangle.default_config()
    config.data.source, config.data.label = str(table), "kind"
    config.model.widths = (32,)
    config.train.batch_size = 12
    config.score.steps = 3
    config.audit.models = 4
    config.audit.resamples = 100
    config.audit.attacks = ("loss", "lira")
    config.arms = {"undefended": entangle.arm("base"), "cwrf": entangle.arm("rewind")}
    return config


@pytest.fixture
def flags(table):
    """The quick start on the small table, without the probes or the models with true labels."""
    settings = {"data.source": table, "data.label": "kind", "model.widths": "(32,)"}
    settings |= {"train.batch_size": 12, "score.steps": 3, "audit.models": 4}
    settings |= {"audit.attacks": "loss,lira", "audit.clean_utility": False}
    return [f"--config.{name}={value}" for name, value in settings.items()]


@pytest.fixture
def two_arms(flags, tmp_path):
    """The same flags, with a config that has no controls."""
    path = tmp_path / "two_arms.py"
    path.write_text(TWO_ARMS)
    return [f"--config={path}", *flags]


@pytest.fixture
def command(capsys):
    """Runs the command in this process, and returns its status, output and error output."""

    def run(*arguments):
        status = cli.status_of([str(argument) for argument in arguments])
        return (status, *capsys.readouterr())

    return run


@pytest.fixture
def launch():
    """Starts the command as a process of its own, on some number of simulated devices."""
    started = []

    def start(*arguments, devices=2, **environment):
        environment = {**os.environ, "JAX_NUM_CPU_DEVICES": str(devices), **environment}
        line = [sys.executable, "-c", COMMAND, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.append(subprocess.Popen(line, env=environment, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def computed(monkeypatch):
    """Lists the stage kind and the models of everything that a study computes."""
    from entangle.engine.fleet import Fleet

    calls, run = [], Fleet.run

    def spy(self, procedure, stream, models, *rest):
        calls.append((stream, models.tolist()))
        return run(self, procedure, stream, models, *rest)

    monkeypatch.setattr(Fleet, "run", spy)
    return calls


@pytest.fixture
def forget_digests():
    """Rewrites the manifests below a folder as release 0.1.0 wrote them."""

    def forget(folder):
        for path in folder.rglob("manifest.json"):
            manifest = json.loads(path.read_text())
            del manifest["digests"], manifest["sources"]
            path.write_text(json.dumps(manifest))

    return forget


@pytest.fixture
def no_shadows(monkeypatch):
    """Skips the shadows of `protect` and of an audit of one model, which are most of their time."""
    monkeypatch.setattr("entangle.study.shadows.are_wanted", lambda _: False)


@pytest.fixture(autouse=True, scope="module")
def _no_figure_files(request):
    """Twenty files a study would add minutes. Commands in other processes still write them."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.name != "test_figures.py":
            patch.setattr("entangle.report.figures.files", lambda _: {})
        yield


@pytest.fixture
def no_report(monkeypatch):
    """Skips drawing the page, which is most of a tiny study's time."""
    monkeypatch.setattr("entangle.report.page.render", lambda *_: "")
