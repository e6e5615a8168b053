"""Stand-ins for a TPU pod's leader, a GPU's flags and timings, and a bucket's cached listings."""

import importlib.util
import json
import os
import sys

import jax
import numpy as np
import pytest
from absl import flags
from etils.epath import backend
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

import entangle
from entangle.engine import hosts
from entangle.engine.fleet import Fleet
from entangle.engine.stages import Procedure, Stage
from entangle.store import buckets, checkpoints
from entangle.store.blocks import Store

WEIGHTS = {"variables": {"params": {"kernel": np.arange(6.0).reshape(2, 3)}}}
STAGE = Stage("base", Procedure())


@pytest.fixture
def wired_as_third(monkeypatch, tmp_path):
    """The host that was given 0, in a pod whose wiring makes it process 2."""
    # orbax sets its signals up once, and for many processes it would need a real coordinator.
    checkpoints.save(tmp_path / "first", WEIGHTS)
    flag = flags.FLAGS["experimental_orbax_use_distributed_process_id"]
    monkeypatch.setattr(jax, "process_index", lambda *_: 2)
    monkeypatch.setattr(jax, "process_count", lambda *_: 4)
    checkpoints._checkpointer.cache_clear()
    yield
    flag.unparse()
    checkpoints._checkpointer.cache_clear()


@pytest.mark.slow
@pytest.mark.usefixtures("wired_as_third")
def test_a_leader_that_is_not_process_zero_writes_its_checkpoints(tmp_path):
    checkpoints.save(tmp_path / "checkpoint", WEIGHTS)
    np.testing.assert_equal(checkpoints.load(tmp_path / "checkpoint"), WEIGHTS)


def test_a_checkpoint_that_was_not_written_makes_no_block(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints._checkpointer(), "save", lambda *_: None)
    with pytest.raises(OSError, match="wrote no weights"):
        Store(tmp_path).save(STAGE, [0, 1], WEIGHTS)
    assert Store(tmp_path).missing(STAGE, [0, 1]) == [0, 1]


@pytest.mark.parametrize("left", [(), ("curves.npy",), ("checkpoint/_METADATA",)])
def test_a_stored_block_without_results_is_discarded(tmp_path, left):
    Store(tmp_path).save(STAGE, [0, 1], WEIGHTS, curves=np.zeros((2, 1)))
    (path,) = tmp_path.glob("*/*/manifest.json")
    manifest = json.loads(path.read_text())
    kept = {part: {name: manifest[part][name] for name in left} for part in ("sizes", "sha256")}
    path.write_text(json.dumps(manifest | kept))
    assert Store(tmp_path).missing(STAGE, [0, 1]) == [0, 1]
    assert not path.exists()


@pytest.mark.parametrize(
    ("has_gpu", "given", "expected"),
    [
        (True, "", "--xla_gpu_deterministic_ops=true"),
        (True, "--xla_dump_to=a", "--xla_dump_to=a --xla_gpu_deterministic_ops=true"),
        (True, "--xla_gpu_deterministic_ops=false", "--xla_gpu_deterministic_ops=false"),
        (True, "flags.txt", "flags.txt"),
        (False, "", ""),
    ],
)
def test_a_gpu_sums_in_a_fixed_order_unless_the_user_chose(monkeypatch, has_gpu, given, expected):
    monkeypatch.setenv("XLA_FLAGS", given)
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: has_gpu or None)
    hosts.make_repeatable()
    assert os.environ["XLA_FLAGS"] == expected


def test_this_xla_knows_that_flag():
    """It would abort on one that it does not know."""
    jax.jit(lambda: 0).lower().compile({"xla_gpu_deterministic_ops": True})


@pytest.mark.slow
def test_a_resumed_study_keeps_the_width_that_timing_chose(config, tmp_path, monkeypatch):
    timings = iter([2, 1])
    widths = []

    def stop(plan, store, fleet):
        widths.append(fleet.width)
        raise KeyboardInterrupt

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr("entangle.study.resources.probe", lambda *_: print)
    monkeypatch.setattr(Fleet, "tune", lambda fleet, _: setattr(fleet, "width", next(timings)))
    monkeypatch.setattr("entangle.study.run._consistent_findings", stop)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            entangle.run_study(config, workdir=tmp_path / "run")
    assert widths == [2, 2]


class CachingBucket(MemoryFileSystem):
    """As in gcsfs, a listing lasts until the whole cache, or a path below it, is invalidated."""

    protocol = "gs"
    cachable = False

    def __init__(self):
        super().__init__()
        self.store = {}
        self.pseudo_dirs = [""]
        self.listings = {}

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("gs:/"))

    def ls(self, path, detail=True, **options):
        if (path, detail) not in self.listings:
            self.listings[path, detail] = super().ls(path, detail, **options)
        return self.listings[path, detail]

    def invalidate_cache(self, path=None):
        self.listings = {
            k: v for k, v in self.listings.items() if path and not path.startswith(k[0])
        }


def test_a_second_look_at_a_bucket_finds_what_another_machine_added(monkeypatch):
    bucket = CachingBucket()
    systems = {"gcs": bucket, "file": LocalFileSystem()}
    monkeypatch.setenv("EPATH_USE_TF", "false")
    monkeypatch.setitem(sys.modules, "gcsfs", sys)
    monkeypatch.setattr(backend.fsspec_backend, "_get_filesystem", systems.__getitem__)
    monkeypatch.setattr(buckets, "_copies", {})
    for block in ("models-0", "models-1"):
        bucket.pipe_file(f"gs://bucket/run/store/base/{block}/manifest.json", b"{}")
        bucket.pipe_file("gs://bucket/run/results.json", block.encode())
        folder = buckets.workdir("gs://bucket/run")
        assert (folder / "results.json").read_text() == block
        assert (folder / "store/base" / block / "manifest.json").exists()
