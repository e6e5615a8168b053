"""Nothing of the user's is replaced, nothing is loosened, and nothing is left behind."""

import errno
import os
import resource
import stat
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from PIL import Image

import entangle
from entangle import files
from entangle.release.export import FORMATS
from entangle.store import ownership

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_report", "no_shadows")]

THEIRS = {
    "records.csv": "row,label,age\n1,yes,40\n",
    "config.json": '{"format": 1, "learning_rate": 0.1}',
    "results.json": "[0.93]",
    "report.html": "<!doctype html><title>My report</title><style></style>",
    "summary.html": "My summary",
    ".lock": "held by my own script",
    "store/stock.csv": "apples,3",
}
SLEEPING = """
import time, numpy as np
from entangle.engine import estimators
class Slow:
    def fit(self, *_):
        print("fitting", flush=True)
        time.sleep(300)
pool = np.zeros((4, 1)), np.arange(4) % 2
asked = estimators.Queries(pool[0], 4), estimators.Labels(2)
list(estimators.fit_each(Slow(), [], [0, 1], np.ones((2, 4), bool), pool, *asked))
"""


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def contents(folder):
    return {path: (path.is_file() and path.read_bytes(), mode(path)) for path in folder.rglob("*")}


@pytest.fixture
def outputs(tmp_path, reference_outputs):
    np.savez(tmp_path / "outputs.npz", **reference_outputs)
    return ["audit", tmp_path / "outputs.npz", "--attacks=loss"]


@pytest.fixture
def untrained(table):
    settings = {"data.source": table, "data.label": "kind", "model.widths": "()", "train.epochs": 0}
    return [
        "protect",
        "--arm=undefended",
        "--shadows=none",
        *(f"--config.{k}={v}" for k, v in settings.items()),
    ]


@pytest.fixture
def model(command, untrained, tmp_path):
    assert command(*untrained, f"--output={tmp_path}/model")[0] == 0
    return tmp_path / "model"


@pytest.mark.parametrize("name", THEIRS)
def test_a_users_file_in_the_workdir_stops_the_run_before_anything_changes(
    command, flags, outputs, tmp_path, computed, name
):
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(THEIRS[name])
    before = contents(tmp_path)
    for arguments in (["run", *flags], outputs):
        status, _, errors = command(*arguments, f"--workdir={tmp_path}")
        assert (status, "not as Entangle writes it" in errors) == (2, True), errors
    assert (contents(tmp_path), computed) == (before, [])


def test_our_files_are_replaced_even_if_cut_short_but_not_once_a_user_has_added_to_one(
    command, outputs, tmp_path
):
    folder = tmp_path / "run"
    command(*outputs, f"--workdir={folder}")
    whole = (folder / "results.json").read_text()
    (folder / "results.json").write_text(whole[:200])
    assert command(*outputs, f"--workdir={folder}")[0] == 0
    assert (folder / "results.json").read_text() == whole
    page = (folder / "summary.html").read_text()
    (folder / "summary.html").write_text(f"{page}My note")
    assert command(*outputs, f"--workdir={folder}")[0] == 2
    (folder / "summary.html").write_text(page)
    header, rest = (folder / "records.csv").read_text().split("\n", 1)
    (folder / "records.csv").write_text(f"{header},my notes\n{rest}")
    assert command(*outputs, f"--workdir={folder}")[0] == 2


def test_compare_replaces_only_its_own_page(command, outputs, tmp_path):
    workdirs, page = [tmp_path / name for name in "ab"], tmp_path / "out/report.html"
    for folder in workdirs:
        command(*outputs, f"--workdir={folder}")
    assert [command("compare", *workdirs, f"--output={page.parent}")[0] for _ in "12"] == [0, 0]
    page.write_text(THEIRS["report.html"])
    assert command("compare", *workdirs, f"--output={page.parent}")[0] == 2
    assert page.read_text() == THEIRS["report.html"]


def test_a_workdir_is_its_owners_alone(command, two_arms, outputs, tmp_path):
    empty, shared = tmp_path / "empty", tmp_path / "shared"
    for folder in (empty, shared):
        folder.mkdir()
        folder.chmod(0o755)
    (shared / "notes.txt").write_text("mine")
    before = mode(shared / "notes.txt")
    assert command("run", *two_arms, f"--workdir={empty}")[0] == 0
    assert command(*outputs, f"--workdir={shared}")[0] == 0
    ours = [empty, *empty.rglob("*"), *(set(shared.iterdir()) - {shared / "notes.txt"})]
    assert {mode(path) & 0o077 for path in ours} == {0}
    assert (mode(shared), mode(shared / "notes.txt")) == (0o755, before)


def test_a_models_folder_is_no_workdir(command, outputs, model):
    status, _, errors = command(*outputs, f"--workdir={model}")
    assert (status, "is for publishing" in errors) == (2, True)


def test_what_is_replaced_keeps_its_permissions(command, untrained, table, tmp_path):
    model, export, predictions = (tmp_path / name for name in ("model", "export", "found.csv"))
    model.mkdir(0o700)
    export.mkdir(0o700)
    predictions.touch(0o600)
    assert command(*untrained, f"--output={model}", f"--keep={tmp_path}/kept")[0] == 0
    assert command("export", model, f"--output={export}", "--format=stablehlo")[0] == 0
    assert command("predict", model, table, f"--output={predictions}")[0] == 0
    modes = [mode(path) for path in (model, export, predictions, tmp_path / "kept")]
    assert modes == [0o700, 0o700, 0o600, 0o700]


@pytest.mark.parametrize(
    ("text", "is_ours"),
    [
        ("", True),
        ("prediction\n1.5\n", True),
        ('prediction,probability:a,"probability:b,c",file\na,0.6,0.4,x.png\n', True),
        ("prediction,loss,tokens\n2,0.7,9\n", True),
        ("\nage,label\n40,yes\n", False),
        ("prediction,probability:a,probability:b,checked\na,0.6,0.4,yes\n", False),
        ("prediction,probability:a,probability:b\na,0.6,0.4,call them\n", False),
        ("prediction,probability:a,probability:=b\n'=b,0.4,0.6\n", True),
        ("prediction,probability:a,probability:b\nb,0.6,0.4\n", False),
        ("prediction\n1.5\nchecked by me\n", False),
        ("prediction,loss_of_income\n1,2\n", False),
    ],
)
def test_only_predictions_count_as_predictions(tmp_path, text, is_ours):
    (path := tmp_path / "found.csv").write_text(text)
    if is_ours:
        assert ownership.require_predictions(path) is None
    else:
        with pytest.raises(entangle.UsageError, match="not an earlier file of predictions"):
            ownership.require_predictions(path)


def test_the_next_prediction_removes_what_a_killed_one_left(command, model, table, tmp_path):
    program = (
        "import os, pathlib; from entangle import files\n"
        "with files.staged(pathlib.Path('found.csv')) as draft:\n"
        "    draft.write_text('prediction'); os._exit(9)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path)
    [left] = tmp_path.glob(f"{files.PARTIAL}*")
    assert mode(left) == 0o700
    assert command("predict", model, table, f"--output={tmp_path}/found.csv")[0] == 0
    assert not any(tmp_path.glob(".*"))


def test_an_estimators_workers_end_when_their_study_is_killed():
    with subprocess.Popen([sys.executable, "-c", SLEEPING], stdout=subprocess.PIPE) as study:
        assert study.stdout.readline().startswith(b"fitting")
        workers = psutil.Process(study.pid).children()
        study.kill()

    def alive():
        return [each for each in workers if each.is_running() and each.status() != "zombie"]

    for _ in range(600):
        if not alive():
            break
        time.sleep(0.1)
    assert (len(workers) >= 2, alive()) == (True, [])


def test_a_dry_run_keeps_no_copy_of_the_images(command, tmp_path, monkeypatch):
    monkeypatch.setenv("ENTANGLE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("entangle.study.run.estimate", lambda *_: "")
    for number in range(60):
        (folder := tmp_path / "images" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), number).save(folder / f"{number}.png")
    flags = f"--config.data.source={tmp_path}/images", "--config.audit.canaries=0"
    assert command("run", "--dry_run", f"--workdir={tmp_path}/run", *flags)[0] == 0
    assert not any(tmp_path.glob("cache/data/*"))


def test_no_room_for_the_weights_gives_one_line(launch, untrained, tmp_path):
    process = launch(*untrained, "--config.model.widths=(4096,)", f"--output={tmp_path}/out/model")
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))
    progress = "Read ", "[", "  Columns", "  '"
    said = [line for line in process.communicate()[0].splitlines() if not line.startswith(progress)]
    assert (process.returncode, len(said), "free some space" in said[0]) == (1, 1, True), said
    assert list((tmp_path / "out").iterdir()) == []


def test_no_room_for_an_export_is_not_blamed_on_its_format(command, model, tmp_path, monkeypatch):
    def fill(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    for name, kind in FORMATS.items():
        monkeypatch.setitem(FORMATS, name, kind._replace(save=fill))
    status, _, errors = command("export", model, f"--output={tmp_path}/export")
    assert (status, errors.count("\n"), "Try the format" in errors) == (1, 1, False)
