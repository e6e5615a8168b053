"""A command keeps its last results only while all that they came from is unchanged."""

import pytest

from entangle.study import run

KEPT = "Nothing has changed"
OWN_ATTACK = """
import entangle
def confidence(given):
    return given.target
def get_config():
    config = entangle.default_config()
    config.arms, config.audit.attacks = {"undefended": entangle.arm("base")}, (confidence,)
    return config
"""
pytestmark = pytest.mark.usefixtures("no_report")


def test_any_change_makes_the_results_anew(command, two_arms, table, tmp_path, monkeypatch):
    folder, code = tmp_path / "run", tmp_path / "package"
    code.mkdir()
    monkeypatch.setattr(run, "_PACKAGE", code)

    def keeps():
        status, output, errors = command("run", f"--workdir={folder}", *two_arms)
        assert (status, "cwrf" in output) == (0, True)
        return KEPT in errors

    def damage_signals():
        path = next(folder.glob("store/signals-*/*/arrays.npz"))
        path.write_bytes(path.read_bytes()[::-1])

    changes = [
        lambda: None,
        lambda: two_arms.append("--config.audit.resamples=101"),
        lambda: table.write_text(table.read_text().replace(",c\n", ",d\n")),
        lambda: (code / "attack.py").write_text(""),
        (folder / "report.html").unlink,
        damage_signals,
    ]
    for change in changes:
        change()
        assert [keeps(), keeps()] == [False, True]


def test_a_users_attack_always_runs_again(command, flags, tmp_path):
    (tmp_path / "own.py").write_text(OWN_ATTACK)
    flags = [flag for flag in flags if "attacks" not in flag and "score" not in flag]
    for _ in range(2):
        status, _, errors = command(
            "run", f"--config={tmp_path / 'own.py'}", f"--workdir={tmp_path / 'run'}", *flags
        )
        assert (status, KEPT in errors) == (0, False), errors
