"""Paths that cannot be used, and what an interrupted command leaves behind."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from entangle import UsageError, files
from entangle.store import checkpoints

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_shadows")]

#: Holds a draft as `protect` does, until it is killed.
HOLDER = """
import pathlib, runpy, sys
with runpy.run_path(sys.argv[1])["new_folder"](pathlib.Path(sys.argv[2]), "--output") as draft:
    (draft / "base").write_text("the undefended model")
    print(draft, flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def protect(table):
    """The arguments for protecting a model that takes no training."""
    settings = {"data.source": table, "data.label": "kind", "model.widths": "()", "train.epochs": 0}
    return ["protect", "--arm=undefended", *(f"--config.{k}={v}" for k, v in settings.items())]


@pytest.mark.parametrize("name", ["a[1]", "a[1]/below", "a\\b"])
def test_a_path_that_orbax_cannot_read_is_refused_first(
    command, flags, protect, tmp_path, computed, name
):
    path = tmp_path / "runs" / name
    run = ["run", *flags, f"--workdir={path}"]
    for arguments in (run, [*run, "--dry_run"], [*protect, f"--output={path}"]):
        status, _, errors = command(*arguments)
        assert (status, errors.count("\n"), "Rename that folder" in errors) == (2, 1, True)
    assert computed == []
    assert not (tmp_path / "runs").exists()


def test_a_link_or_the_working_directory_does_not_hide_such_a_path(tmp_path, monkeypatch):
    (tmp_path / "a[1]").mkdir()
    (tmp_path / "link").symlink_to("a[1]")
    monkeypatch.chdir(tmp_path / "a[1]")
    for path in (tmp_path / "link/run", type(tmp_path)("run")):
        with pytest.raises(UsageError, match=r"holds \[1\]"):
            checkpoints.require_plain_path(path)


@pytest.mark.parametrize("name", ["a[b/c]", "a[]", "é *?{a}%20#"])
def test_other_odd_paths_are_accepted_and_read_back(tmp_path, name):
    (tmp_path / name).mkdir(parents=True)
    checkpoints.require_plain_path(tmp_path / name)
    checkpoints.save(tmp_path / name / "model", {"w": np.arange(3)})
    assert checkpoints.load(tmp_path / name / "model")["w"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("override", [[], ["--config.seed=1"], ["--config.arms.a.rate=0.1"]])
@pytest.mark.parametrize(
    "program",
    [
        "open('absent.json')",
        "def get_config():\n    open('absent.json')",
        "import numpy\nnumpy.loadtxt('absent.json')",
    ],
)
def test_a_file_that_the_config_cannot_open_is_named(command, tmp_path, program, override):
    (tmp_path / "study.py").write_text(program)
    status, _, errors = command(
        "run", f"--config={tmp_path / 'study.py'}", "--workdir=w", *override
    )
    assert (status, errors.count("\n")) == (2, 1)
    assert "study.py cannot open a file" in errors and "absent.json" in errors
    assert "disk" not in errors and "flag" not in errors


@pytest.mark.parametrize("output", ["model", "new/model"])
def test_a_read_only_output_folder_is_named(command, protect, tmp_path, monkeypatch, output):
    folder, access = tmp_path / "shelf", os.access
    folder.mkdir()
    # File modes do not bind the superuser, as whom tests may run.
    monkeypatch.setattr(
        os, "access", lambda path, *a, **k: path != folder and access(path, *a, **k)
    )
    status, _, errors = command(*protect, f"--output={folder / output}")
    assert (status, errors.count("\n"), list(folder.iterdir())) == (2, 1, [])
    assert f"Cannot use {folder}: The folder is read-only" in errors


def test_a_file_in_place_of_the_output_folder_is_named(command, protect, table):
    status, _, errors = command(*protect, f"--output={table / 'model'}")
    assert (status, f"Cannot use {table}: It is a file" in errors) == (2, True)


def test_protect_removes_a_killed_runs_draft_and_spares_a_running_one(command, protect, tmp_path):
    folder = tmp_path / "models"
    line = [sys.executable, "-c", HOLDER, files.__file__, folder / "theirs.v1"]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as other:
        draft = folder / other.stdout.readline().strip()
        (folder / ".partial-notes").mkdir()
        assert command(*protect, f"--output={folder / 'first'}")[0] == 0
        assert (draft / "base").exists()
        other.kill()
    assert command(*protect, f"--output={folder / 'second'}")[0] == 0
    assert {path.name for path in folder.iterdir()} == {"first", "second", ".partial-notes"}


@pytest.fixture
def ctrl_c_in_a_save(monkeypatch):
    """Interrupts once orbax's threads are writing, and lists the saves that then finished."""
    checkpointer, finished = checkpoints._checkpointer(), []
    save = checkpointer.save

    def interrupted(path, tree):
        save(path, tree)
        signal.raise_signal(signal.SIGINT)
        checkpointer.wait_until_finished()
        finished.append(path)

    monkeypatch.setattr(checkpointer, "save", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield finished
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.parametrize("name", ["run", "protect"])
def test_ctrl_c_during_a_save_gives_one_line_and_leaves_no_draft(
    command, flags, protect, tmp_path, ctrl_c_in_a_save, name
):
    path = tmp_path / "runs/mine"
    arguments = {
        "run": ["run", *flags, f"--workdir={path}"],
        "protect": [*protect, f"--output={path}"],
    }
    status, output, errors = command(*arguments[name])
    assert (status, output, len(ctrl_c_in_a_save)) == (130, "", 1)
    progress = "Read ", "  Columns", "  '", "Auditing ", "["
    said = [line for line in errors.splitlines() if not line.startswith(progress)]
    assert [line.split(".")[0] for line in said] == ["Stopped"]
    assert not any(tmp_path.rglob(f"*{files.PARTIAL}*"))
