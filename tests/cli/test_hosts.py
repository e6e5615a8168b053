"""Real processes on loopback."""

import json
import shutil
import socket
import time

import numpy as np


def start(launch, folders, flags):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    cluster = [f"--coordinator={address}", f"--hosts={len(folders)}"]
    return [
        launch(
            "run",
            f"--workdir={folder}",
            *flags,
            *cluster,
            f"--host={host}",
            devices=1,
            JAX_PLATFORMS="cpu",
        )
        for host, folder in enumerate(folders)
    ]


def signals(folder):
    arms = json.loads((folder / "results.json").read_text())["arms"]
    blocks = (sorted((folder / arm["signals"]).glob("*/arrays.npz")) for arm in arms.values())
    return np.array([np.concatenate([np.load(path)["pool"] for path in paths]) for paths in blocks])


def test_hosts_share_a_study_and_a_killed_one_loses_only_its_group(
    command, launch, two_arms, tmp_path, computed
):
    flags = [*two_arms, "--config.audit.models=10", "--config.run.models_per_device=2"]
    leader, follower = start(launch, [tmp_path / "killed", tmp_path / "unused"], flags)
    while not any(tmp_path.glob("killed/store/base-*/models-0004*")):
        assert leader.poll() is None, leader.stdout.read()
        time.sleep(0.02)
    follower.kill()
    leader.kill()
    leader.wait()
    (tmp_path / "killed").rename(tmp_path / "resumed")

    # On two hosts again with a copy, and on one.
    shutil.copytree(tmp_path / "resumed", tmp_path / "shared")
    hosts = start(launch, [tmp_path / "shared", tmp_path / "unused"], flags)
    outputs = [host.communicate(timeout=300)[0] for host in hosts]
    assert [host.returncode for host in hosts] == [0, 0], outputs
    assert "2 × cpu in 2 hosts" in outputs[0]
    assert ["The report is" in output for output in outputs] == [True, False]
    assert not (tmp_path / "unused").exists()

    assert command("run", f"--workdir={tmp_path / 'resumed'}", *flags)[0] == 0
    assert min(model for _, models in computed for model in models) >= 4
    command("run", f"--workdir={tmp_path / 'alone'}", *flags)
    for folder in ("shared", "resumed"):
        np.testing.assert_allclose(
            signals(tmp_path / folder), signals(tmp_path / "alone"), atol=1e-4
        )


def test_a_mistake_that_only_the_leader_sees_stops_every_host(launch, two_arms, tmp_path):
    (tmp_path / "results.json").write_text('{"format": 999}')
    for host in start(launch, [tmp_path, tmp_path / "unused"], two_arms):
        assert "newer Entangle" in host.communicate(timeout=300)[0]
        assert host.returncode == 2
