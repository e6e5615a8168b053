"""Weights that never train are stored once."""

import jax
import numpy as np
import pytest

import entangle
from entangle.engine.stages import Procedure, Stage
from entangle.store.blocks import Store

pytestmark = pytest.mark.slow

FIRST = Stage("initial", Procedure())
SECOND = Stage("base", Procedure(), {"initial": FIRST})


def models(*frozen_values):
    kernels = np.array(frozen_values, np.float32)[:, None] * np.arange(1000, dtype=np.float32)
    fixed = {"body": {"kernel": kernels}, "count": np.full(len(kernels), 7)}
    return {"variables": {"params": {"head": np.arange(len(kernels)) + 0.5}, "fixed": fixed}}


def test_equal_weights_share_a_file_across_models_blocks_and_stages(tmp_path):
    store = Store(tmp_path)
    for stage in (FIRST, SECOND):
        store.save(stage, [0, 1, 2], models(1, 2, 1))
        store.save(stage, [3], models(1))
    assert len(list((tmp_path / "frozen").iterdir())) == 2
    found = Store(tmp_path).load(SECOND, [0, 1, 2])
    jax.tree.map(np.testing.assert_array_equal, found, models(1, 2, 1))


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("harm", ["cut", "removed"])
def test_a_study_repairs_them(config, tmp_path, harm):
    config.model.trainable = ("Dense_1",)
    folder = tmp_path / "run"
    entangle.run_study(config, workdir=folder)
    # Each model draws its own, and shares them with its base and its defended model.
    stored = {path: path.read_bytes() for path in (folder / "store/frozen").iterdir()}
    assert len(stored) == 4
    for path in stored:
        path.write_bytes(b"cut") if harm == "cut" else path.unlink()
    config.arms.cwrf.rate = 0.2
    assert "error" not in entangle.run_study(config, workdir=folder)["arms"]["cwrf"]
    assert {path: path.read_bytes() for path in stored} == stored
