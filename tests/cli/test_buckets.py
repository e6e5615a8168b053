"""Workdirs in a bucket. A store of whole objects in memory stands in for it."""

import json
from pathlib import Path

import pytest
from etils.epath import backend
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

import entangle
from entangle.store import buckets

URL = "gs://bucket/runs/mine"


class Bucket(MemoryFileSystem):
    protocol, cachable = "gs", False

    def __init__(self):
        super().__init__()
        self.store, self.pseudo_dirs, self.refuses = {}, [""], lambda _: False

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("gs:/"))

    def _open(self, path, mode="rb", **options):
        if "w" in mode and self.refuses(path):
            raise ConnectionError("The network is down.")
        return super()._open(path, mode, **options)


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    systems = {"gcs": Bucket(), "file": LocalFileSystem()}
    monkeypatch.setenv("EPATH_USE_TF", "false")
    monkeypatch.setattr(backend.fsspec_backend, "_get_filesystem", systems.__getitem__)
    monkeypatch.setattr(buckets, "_copies", {})
    monkeypatch.chdir(tmp_path)
    return systems["gcs"]


def test_a_study_in_a_bucket_resumes_on_another_machine_and_is_read_from_there(
    bucket, command, two_arms, computed, no_report
):
    bucket.refuses = lambda path: "/defended-" in path and path.endswith("manifest.json")
    status, _, errors = command("run", f"--workdir={URL}", *two_arms)
    assert (status, f"Cannot use {URL} (ConnectionError" in errors) == (2, True)
    halves = set(bucket.glob(f"{URL}/store/defended-*/models-*"))

    bucket.refuses = lambda _: False
    buckets._copies.clear()
    computed.clear()
    status, output, _ = command("run", f"--workdir={URL}/", *two_arms)
    assert (status, f"{URL}/report.html" in output) == (0, True)
    assert {"base", "defended"} & {kind for kind, _ in computed} == {"defended"}
    assert halves and not any(map(bucket.exists, halves))
    assert not [name for name in bucket.store if "/." in name] + list(Path().glob("gs*"))

    buckets._copies.clear()
    command("run", "--workdir=local", *two_arms)
    expected = json.loads(Path("local/results.json").read_text())
    assert json.loads(bucket.cat(f"{URL}/results.json")) == expected
    ours, theirs = (entangle.open_workdir(each).signals("cwrf") for each in ("local", Path(URL)))
    assert (ours == theirs).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("protect --output=gs://bucket/model", "only a workdir can be in a gs:// bucket"),
        ("run --workdir=s3://bucket/run", "s3://bucket/run is not on this machine"),
        ("run --workdir=gs://bucket/", "is a whole bucket"),
    ],
)
def test_a_url_never_becomes_a_local_folder(bucket, command, arguments, message):
    status, _, errors = command(*arguments.split())
    assert (status, message in errors, list(Path().iterdir())) == (2, True, [])
