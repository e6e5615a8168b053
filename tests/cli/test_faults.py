import collections
import errno
import json
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from entangle import cli, files
from entangle.engine import chunks
from entangle.store import snapshots

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_shadows")]


def results(folder):
    return json.loads((folder / "results.json").read_text())


def blocks(folder):
    return set(folder.glob("store/*/models-*"))


@pytest.fixture
def expected(command, two_arms, tmp_path, no_report):
    command("run", f"--workdir={tmp_path / 'whole'}", *two_arms)
    return results(tmp_path / "whole")


@pytest.mark.parametrize("writer", ["numpy.savez", "entangle.store.checkpoints.save"])
def test_a_full_disk_loses_no_finished_work(
    command, two_arms, tmp_path, monkeypatch, expected, writer
):
    def fill(path, *_, **__):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(writer, fill)
        status, _, errors = command("run", f"--workdir={tmp_path / 'run'}", *two_arms)
    assert (status, "free some space" in errors) == (1, True)
    assert not any(tmp_path.glob(f"run/**/{files.PARTIAL}*"))
    finished = blocks(tmp_path / "run")
    command("run", f"--workdir={tmp_path / 'run'}", *two_arms)
    assert finished <= blocks(tmp_path / "run")
    assert results(tmp_path / "run") == expected


def test_a_study_too_large_for_the_disk_is_refused(
    command, two_arms, tmp_path, monkeypatch, computed
):
    monkeypatch.setattr("shutil.disk_usage", lambda _: collections.namedtuple("Usage", "free")(10))
    status, _, errors = command("run", f"--workdir={tmp_path}", *two_arms)
    assert (status, "will store about" in errors, computed) == (2, True, [])


def test_ctrl_c_and_kills_lose_no_finished_work(command, launch, two_arms, tmp_path, expected):
    folder, delays = tmp_path / "run", np.random.RandomState(0).uniform(0, 0.2, 3)
    for stop, delay in zip((signal.SIGINT, signal.SIGKILL, signal.SIGKILL), delays, strict=True):
        finished, process = blocks(folder), launch("run", f"--workdir={folder}", *two_arms)
        while blocks(folder) == finished and process.poll() is None:
            time.sleep(0.01)
        time.sleep(delay)
        process.send_signal(stop)
        output = process.communicate()[0]
        assert stop != signal.SIGINT or (process.returncode, "Traceback" in output) == (130, False)
        assert finished <= blocks(folder)
    command("run", f"--workdir={folder}", *two_arms)
    assert results(folder) == expected


def test_a_dry_run_counts_only_what_is_missing_and_writes_nothing(
    command, two_arms, tmp_path, expected
):
    status, output, _ = command("run", f"--workdir={tmp_path / 'new'}", "--dry_run", *two_arms)
    stages = len(list(tmp_path.glob("whole/store/*")))
    assert (status, f"leaves {stages} stages" in output) == (0, True)
    assert [line.split()[0] for line in output.splitlines()[-3:]] == ["time", "memory", "disk"]
    assert not (tmp_path / "new").exists()
    assert (
        "leaves 0 stages"
        in command("run", f"--workdir={tmp_path / 'whole'}", "--dry_run", *two_arms)[1]
    )


def test_a_ctrl_c_during_a_finalizer_is_not_lost(monkeypatch):
    class Interrupted:
        def __del__(self):
            raise KeyboardInterrupt

    def work(_):
        Interrupted()
        for _ in range(500):
            time.sleep(0.01)
        return True

    monkeypatch.setattr(cli.commands, "named", lambda _: work)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(SystemExit) as stopped:
        cli.main(["run"])
    signal.signal(signal.SIGINT, before)
    assert stopped.value.code == 130


@pytest.mark.parametrize("damage", [None, "cut", "flipped"])
def test_a_study_that_is_stopped_inside_a_block_goes_on_from_there(
    command, two_arms, tmp_path, monkeypatch, expected, damage
):
    folder, write = tmp_path / "run", snapshots.write

    def stop_at_step_three(place, snapshot, sources):
        write(place, snapshot, sources)
        if snapshot["step"] == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(chunks, "SECONDS_BETWEEN_SNAPSHOTS", 0)
        patch.setattr(chunks.Pace, "learn", lambda *_: None)
        patch.setattr(snapshots, "write", stop_at_step_three)
        assert command("run", f"--workdir={folder}", *two_arms)[0] == 130
    (file,) = folder.glob("store/base-*/*")
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= damage == "flipped"
    file.write_bytes(content[: 100 if damage == "cut" else None])
    assert ("at step 3 of" in command("run", f"--workdir={folder}", *two_arms)[2]) == (not damage)
    assert (results(folder), file.exists()) == (expected, False)


def test_a_snapshot_serves_only_its_own_models_and_sources(tmp_path):
    arrays = [np.array([40, 50, 70])]
    snapshots.write(tmp_path, {"step": 1, "steps": 2, "arrays": arrays}, {4: [], 5: [], 7: ["a"]})
    assert snapshots.read(tmp_path, {5: [], 7: ["a"]})["arrays"][0].tolist() == [50, 70]
    for other in ({7: ["b"]}, {6: []}, {7: ["a"], 8: []}):
        assert snapshots.read(tmp_path, other) is None
    snapshots.remove_finished(tmp_path, {4, 5, 6})
    assert snapshots.read(tmp_path, {7: ["a"]})


ENDLESS = """
import pathlib, signal
import jax
from entangle import cli, files

def work(_):
    endless = jax.jit(lambda x: jax.lax.while_loop(lambda x: x < 2, jax.numpy.cos, x))
    compiled = endless.lower(0.0).compile()
    with files.new_folder(pathlib.Path("model"), "--output") as draft:
        (draft / "base").write_text("the undefended model")
        print("started", flush=True)
        compiled(0.0).block_until_ready()

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
cli.commands.named, cli.interrupts.GRACE_SECONDS = lambda _: work, 0.1
cli.main(["protect"])
"""


def test_ctrl_c_ends_a_compiled_call_that_never_returns_and_leaves_no_draft(tmp_path):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen([sys.executable, "-c", ENDLESS], cwd=tmp_path, **pipes)
    try:
        assert process.stdout.readline() == "started\n"
        time.sleep(0.3)
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=60)[1]
    finally:
        process.kill()
    assert (process.returncode, errors.count("Stopped."), [*tmp_path.iterdir()]) == (130, 1, [])
