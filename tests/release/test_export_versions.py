"""A StableHLO file loads only in some releases of JAX, and its folder says which."""

import json

import jax
import pytest


@pytest.mark.slow
def test_the_folder_gives_the_version_and_the_window(classifier, command, tmp_path):
    assert command("export", classifier, f"--output={tmp_path}/out", "--format=stablehlo")[0] == 0
    assert json.loads((tmp_path / "out/preprocessing.json").read_text())["jax"] == jax.__version__
    readme = (tmp_path / "out/README.md").read_text()
    assert f"JAX {jax.__version__} wrote this file" in readme
    assert "3 weeks before that one to 6 months after it" in readme
