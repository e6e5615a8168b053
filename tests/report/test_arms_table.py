"""`arms.csv` and `StoredStudy.table` hold the figures of `results.json`."""

import io
import json
import tarfile

import pandas as pd
import pytest

import entangle
from entangle.errors import UsageError
from entangle.report import arms
from entangle.results import ArmResult, Guarantee, Results, Role
from entangle.store import ownership


def read(results):
    return pd.read_csv(io.StringIO(arms.to_csv(results)))


@pytest.mark.parametrize("study", ["run", "claims", "images", "language"])
def test_the_table_of_a_stored_study_has_its_figures(released, study):
    content = json.loads((released / study / "results.json").read_text())
    table = read(Results.from_json(content)).set_index("arm")
    assert list(table.index) == list(content["arms"])
    for name, arm in content["arms"].items():
        figures = {content["utility"]: arm[content["utility"]], **arm["worst"]["records"]}
        figures |= {f"canaries_{k}": each for k, each in arm["worst"].get("canaries", {}).items()}
        for key, interval in figures.items():
            cells = table.loc[name, [key, f"{key}_low", f"{key}_high"]]
            expected = [interval[end] for end in ("value", "low", "high")] if interval else []
            assert list(cells.dropna()) == pytest.approx(expected, abs=1e-12)


@pytest.mark.slow
def test_an_earlier_workdir_gives_the_same_table_and_latex(root, tmp_path):
    with tarfile.open(root / "tests/samples/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    stored = entangle.open_workdir(tmp_path / "run")
    table = stored.table()
    pd.testing.assert_frame_equal(table, read(Results.from_json(stored.results)))
    latex = table[["arm", "auc_low"]].to_latex(index=False, escape=True, float_format="%.3f")
    assert rf"undefended & {table.auc_low[0]:.3f} \\" in latex
    assert r"auc\_low" in latex


def test_swept_values_are_columns_and_a_failed_arm_has_a_row(make, tmp_path):
    private = make.rewinding(privacy=Guarantee(2.0, 1e-5, 1.0, 0.1, 10, "fine-tuning"))
    failed = ArmResult(Role.CONTROL, series="a", point={"rate": 0.3}, error="It\ndiverged.")
    given = {"plain": make.baseline(), "=cmd": private, **make.series("a", "rate", [0.1, 0.2])}
    given |= {"a:rate=0.3": failed, **make.series("b", "error", [[8, 8]])}
    results = make.results(given)
    table = read(results)
    assert list(table.rate[1:5]) == [0.05, 0.1, 0.2, 0.3]
    assert list(table.failed) == [False] * 4 + [True, False]
    assert list(table.auc.isna()) == list(table.failed)
    assert list(table.auc_change[1:4]) == pytest.approx([-0.1, -0.1, -0.15])
    assert (table.error[4], table.setting_error[5]) == ("It\ndiverged.", "[8, 8]")
    assert (table.arm[1], table.proven_covers[1]) == ("'=cmd", "fine-tuning")

    (tmp_path / "arms.csv").write_text(arms.to_csv(results), newline="")
    ownership.require_workdir(tmp_path)
    table.assign(mine=1).to_csv(tmp_path / "arms.csv", index=False)
    with pytest.raises(UsageError, match=r"arms\.csv exists"):
        ownership.require_workdir(tmp_path)
