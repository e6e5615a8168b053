"""How much more memory this process may take."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

ROOT = Path("/")


def available() -> int:
    """The least of the host's free bytes, and those left under `ulimit -v` and each cgroup."""
    return max(0, min([psutil.virtual_memory().available, *_under_ulimit(), *_under_cgroups()]))


def _under_ulimit() -> Iterator[int]:
    if hasattr(psutil, "RLIMIT_AS"):  # The systems that enforce it.
        process = psutil.Process()
        cap, _ = process.rlimit(psutil.RLIMIT_AS)
        if cap != psutil.RLIM_INFINITY:
            yield cap - process.memory_info().vms


def _under_cgroups() -> Iterator[int]:
    """Containers and Slurm limit a process's cgroup, or one of those above it."""
    own = ROOT / "proc/self/cgroup"
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # Version 2.
            mount = ""
            names = ("memory.max", "memory.current", "")
        elif "memory" in controllers.split(","):
            mount = "memory"
            names = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
        else:
            continue
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            # A level can be hidden from a container, or have the limit "max".
            with contextlib.suppress(OSError, ValueError):
                yield _left_in(ROOT / "sys/fs/cgroup" / mount / level, *names)


def _left_in(group: Path, limit: str, usage: str, prefix: str) -> int:
    left = int((group / limit).read_text()) - int((group / usage).read_text())
    counts = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
    # Cached files count as used, but give way to the process.
    return left + sum(int(counts.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
