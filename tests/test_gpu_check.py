"""The check for accelerators, at the tiny size that it has on CPU."""

import runpy
import subprocess
import sys

import jax
import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def script(root):
    return root / "experiments/gpu_check.py"


def test_it_writes_a_table_with_the_devices_name(script, tmp_path):
    output = tmp_path / "new" / "check.md"
    subprocess.run([sys.executable, script, "many_mlps", f"--output={output}"], check=True)
    table = output.read_text(encoding="utf-8")
    assert jax.devices()[0].device_kind in table.splitlines()[0]
    assert "| many_mlps | passed |" in table
    assert "accuracy" in table


def test_the_tests_that_it_names_exist(script, root):
    named = runpy.run_path(str(script))["NUMERICAL_TESTS"]
    assert [path for path in named if not (root / path).exists()] == []


@pytest.mark.parametrize("is_tiny", [True, False])
@pytest.mark.parametrize("model", ["resnet18", "vit", "shadows"])
def test_its_studies_have_valid_settings(script, command, monkeypatch, tmp_path, model, is_tiny):
    monkeypatch.setattr("entangle.study.run.estimate", lambda *_: "planned")
    monkeypatch.setattr("entangle.memory.available", lambda: 80 * 2**30)  # As on an accelerator.
    step = runpy.run_path(str(script))["_steps"](tmp_path, None, is_tiny)[model]
    assert command(*step.arguments[2:], "--dry_run")[:2] == (0, "planned\n")
