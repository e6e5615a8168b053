import pytest

from entangle import memory

V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
V2 = "memory.max", "memory.current", ""


@pytest.mark.parametrize(
    ("own", "names", "limits"),
    [
        ("0::/", V2, {"": 1000}),
        ("0::/job/step/task", V2, {"job": 1000, "job/step": 5000, "job/step/task": "max"}),
        ("3:cpu:/other\n2:memory:/job", V1, {"memory": 2**63, "memory/job": 1000, "other": 1}),
        ("2:memory:/docker/hidden", V1, {"memory": 1000}),
    ],
)
def test_the_tightest_cgroup_decides_and_its_cache_is_free(
    tmp_path, monkeypatch, own, names, limits
):
    limit, usage, prefix = names
    texts = {"proc/self/cgroup": own}
    for group, value in limits.items():
        stat = f"anon 570\n{prefix}active_file 10\n{prefix}inactive_file 20"
        found = {limit: value, usage: 600, "memory.stat": stat}
        texts |= {f"sys/fs/cgroup/{group}/{name}": text for name, text in found.items()}
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "ROOT", tmp_path)
    assert memory.available() == 1000 - 600 + 10 + 20


def test_without_cgroups_the_host_decides(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "ROOT", tmp_path)
    assert 0 < memory.available() <= memory.psutil.virtual_memory().total
