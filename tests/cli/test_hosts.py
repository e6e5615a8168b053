"""Real processes on loopback."""

import json
import shutil
import signal
import socket
import time

import jax
import numpy as np
import pytest
from jax._src import clusters, distributed

import entangle
from entangle.engine import hosts

pytestmark = pytest.mark.slow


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
    follower.terminate()
    assert follower.wait(timeout=300) == -signal.SIGTERM
    assert "Lost contact with another host" in leader.communicate(timeout=300)[0]
    assert leader.returncode == 1
    (tmp_path / "killed").rename(tmp_path / "resumed")

    # On two hosts again with a copy, and on one.
    shutil.copytree(tmp_path / "resumed", tmp_path / "shared")
    both = start(launch, [tmp_path / "shared", tmp_path / "unused"], flags)
    outputs = [host.communicate(timeout=300)[0] for host in both]
    assert [host.returncode for host in both] == [0, 0], outputs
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
        read = (entangle.open_workdir(tmp_path / each).curves("cwrf") for each in (folder, "alone"))
        np.testing.assert_allclose(*read, atol=1e-4)


def test_a_mistake_that_only_the_leader_sees_stops_every_host(launch, two_arms, tmp_path):
    (tmp_path / "results.json").write_text('{"format": 999}')
    for host in start(launch, [tmp_path, tmp_path / "unused"], two_arms):
        assert "newer Entangle" in host.communicate(timeout=300)[0]
        assert host.returncode == 2


@pytest.mark.parametrize(
    ("more", "visible"),
    [
        ({"SLURM_STEP_NUM_NODES": "4"}, "all"),
        ({"SLURM_STEP_NUM_NODES": "2"}, [1]),
        ({"SLURM_STEP_NUM_NODES": "2", "SLURM_GPUS_PER_TASK": "2"}, "all"),
    ],
)
def test_a_slurm_task_keeps_the_gpus_that_are_its_own(monkeypatch, more, visible):
    """JAX's own detection reads the environment, and nothing connects."""
    job = {
        "JOB_ID": "7",
        "STEP_NODELIST": "localhost",
        "NTASKS": "4",
        "PROCID": "3",
        "LOCALID": "1",
    }
    for name, value in ({f"SLURM_{name}": value for name, value in job.items()} | more).items():
        monkeypatch.setenv(name, value)
    found = []

    def detect(*cluster, local_device_ids=None):
        detector = clusters.ClusterEnv.auto_detect_unset_distributed_params
        found.extend(detector(*cluster, local_device_ids, "slurm", 1))

    monkeypatch.setattr(jax.distributed, "initialize", detect)
    hosts.join()
    assert (found[1:3], found[3] or "all") == ([4, 3], visible)


@pytest.mark.parametrize(("given", "wired"), [(0, 2), (2, 0)])
def test_the_leader_is_the_host_that_was_given_zero(monkeypatch, given, wired):
    monkeypatch.setattr(distributed.global_state, "process_id", given)
    monkeypatch.setattr(jax, "process_index", lambda: wired)
    assert hosts.is_leader() == (given == 0)


def test_a_large_value_is_sent_in_pieces(monkeypatch):
    monkeypatch.setattr(hosts, "_MOST_BYTES_AT_ONCE", 64)
    sizes, value = [], {"weights": np.arange(100.0), "name": "π"}
    (found,) = hosts._exchange(value, lambda piece: sizes.append(piece.nbytes) or piece[None])
    np.testing.assert_equal((found, max(sizes)), (value, 64))
