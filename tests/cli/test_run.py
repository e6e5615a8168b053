import json
import time

import jax
import numpy as np
import pytest

from entangle.store import workdir

pytestmark = pytest.mark.slow


def results(folder):
    return json.loads((folder / "results.json").read_text())


def finish(process):
    output = process.communicate()[0]
    assert process.returncode == 0, output
    return output


@pytest.mark.parametrize("separation", [3.0])
def test_the_quick_start_has_seven_arms_and_a_verdict(command, flags, tmp_path):
    flags = [flag for flag in flags if "attacks" not in flag and "clean_utility" not in flag]
    status, output, errors = command("run", f"--workdir={tmp_path}", *flags)
    assert status == 0
    arms = ["undefended", "cwrf", "no_rewind", "random_mask", "scratch", "early_stop"]
    assert list(results(tmp_path)["arms"]) == [*arms, "spectral"]
    attacks = {"loss", "lira", "rmia", "swapped", "blended", "surrogate"}
    assert set(results(tmp_path)["arms"]["cwrf"]["canaries"]) >= attacks
    assert "Rewinding " in output
    assert all(text in output for text in ("clean accuracy", "with canaries"))
    assert "Read 120 records of 12 features in 3 classes" in errors
    assert "\x1b" not in output + errors
    assert json.loads((tmp_path / "config.json").read_text())["versions"]["jax"] == jax.__version__


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config.rewind.rat=0.1"], "Did you mean 'rewind.rate'"),
        (["--config.rewind.rate=5"], "write 0.05"),
        (["--config.rewind.rate=lots"], "lots"),
        (["--config.arms.cwrf.rat=1"], "rat"),
        (["--config=missing.py"], "no config file 'missing.py'"),
        (["--config.data.source=missing.csv"], "no such file"),
        (["--config.data.label=3"], "data.label is set"),
        (["--config.data.header", "false"], "Stray argument 'false'"),
        (["--config.finetune.upper=0.5"], "finetune.upper is set"),
        (
            ["--config.finetune.defense=none", "--config.finetune.alpha=0.2"],
            "finetune.alpha is set",
        ),
        (["--config.score.chunk_size=4"], "score.chunk_size is set"),
        (
            ["--config.train.optimizer=adamw", "--config.train.momentum=0.5"],
            "train.momentum is set",
        ),
        (["--config.train.optimizer=adma"], "optax optimizer"),
        (["--config.audit.models=2"], "0 shadow models where they need 2"),
        (["--config.audit.models=7"], "even number"),
        (["--config.audit.models=4", "--config.audit.shadows=254"], "254 shadow models, but the 4"),
        (["--config.audit.attacks=lira,rmai"], "Did you mean 'rmia'"),
        (["--config.data.pool=10"], "needs at least 20"),
        (["--config.data.pool=5000"], "1797 records, too few"),
        (["--workdir="], "--workdir is missing"),
        (["--wrokdir=x"], "wrokdir"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(command, tmp_path, arguments, message):
    status, output, errors = command("run", f"--workdir={tmp_path / 'run'}", *arguments)
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert message in errors
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("text", ["def get_config(:", "x = 1", "def get_config(): return 1 / 0"])
def test_a_broken_config_file_gets_one_line(command, tmp_path, text):
    (tmp_path / "broken.py").write_text(text)
    status, _, errors = command(
        "run", f"--config={tmp_path / 'broken.py'}", f"--workdir={tmp_path}"
    )
    assert (status, errors.count("\n")) == (2, 1)
    assert "broken.py" in errors


def test_a_busy_workdir_is_refused(command, flags, tmp_path):
    with workdir.claim(tmp_path):
        status, _, errors = command("run", f"--workdir={tmp_path}", *flags)
    assert status == 2
    assert "Another run is using" in errors


def test_a_killed_run_goes_on_to_the_same_results(command, launch, two_arms, tmp_path, computed):
    process = launch("run", f"--workdir={tmp_path / 'killed'}", *two_arms)
    while not any(tmp_path.glob("killed/store/defended-*/models-*")):
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.02)
    process.kill()
    process.wait()
    assert command("run", f"--workdir={tmp_path / 'killed'}", *two_arms)[0] == 0
    assert "base" not in dict(computed)
    command("run", f"--workdir={tmp_path / 'whole'}", *two_arms)
    assert results(tmp_path / "killed") == results(tmp_path / "whole")


def test_devices_and_grouping_do_not_change_the_models(command, launch, two_arms, tmp_path):
    flags = [*two_arms, "--config.audit.models=10", "--config.run.models_per_device=2"]
    command("run", f"--workdir={tmp_path / '2'}", *flags)
    command("run", f"--workdir={tmp_path / '1'}", *flags, "--config.run.devices=1")
    output = finish(launch("run", f"--workdir={tmp_path / '3'}", *flags, devices=3))
    assert "on 3 × cpu" in output or jax.default_backend() != "cpu"

    def signals(count):
        folder = tmp_path / count / results(tmp_path / count)["arms"]["cwrf"]["signals"]
        return np.concatenate([np.load(p)["pool"] for p in sorted(folder.glob("*/arrays.npz"))])

    assert signals("2").shape == (10, 72, 1)
    for count in "13":
        np.testing.assert_allclose(signals(count), signals("2"), atol=1e-3)
