import re
import runpy
import subprocess
import sys
import tarfile

import numpy as np
import pytest

import entangle
from entangle.settings.fields import FIELDS

pytestmark = pytest.mark.slow


def test_importing_is_light_and_changes_no_setting():
    program = """
import sys, jax
before = dict(jax.config.values)
import entangle
assert before == {name: jax.config.values[name] for name in before}
print(sorted({"tensorflow_datasets", "orbax.checkpoint", "matplotlib"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


PREDICTING = """
import sys
import entangle.cli

_, way, folder = sys.argv
if way == "python":
    assert len(entangle.load(folder).predict("rows.npy")) == 3
else:
    assert entangle.cli.status_of(["predict", folder, "rows.npy", "--output=answers.csv"]) == 0
upper = {f"entangle.{name}" for name in ("plan", "measure", "report", "study", "scenarios")}
assert not upper & sys.modules.keys(), sorted(upper & sys.modules.keys())
"""


@pytest.mark.parametrize("way", ["python", "command"])
def test_using_a_model_imports_nothing_of_planning_or_reports(root, tmp_path, way):
    with tarfile.open(root / "tests/samples/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    np.save(tmp_path / "rows.npy", np.eye(12)[:3])
    subprocess.run([sys.executable, "-c", PREDICTING, way, "defended"], cwd=tmp_path, check=True)


def test_the_docs_list_every_public_name_and_config_field(root):
    reference = root / "docs/reference"
    api, config = ((reference / name).read_text() for name in ("api.md", "config.md"))
    names = entangle.__all__ + entangle.attacks.__all__ + entangle.metrics.__all__
    assert [name for name in names if not re.search(rf"[`.]{name}\b", api)] == []
    current = runpy.run_path(str(root / "docs/field_table.py"))["current_page"]()
    assert config == current, "Run docs/field_table.py."
    assert [path for path in FIELDS if f"`{path}`" not in config] == []
    assert all(getattr(entangle, name) for name in entangle.__all__)
