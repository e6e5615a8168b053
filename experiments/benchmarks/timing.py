"""Clocks for functions and for commands."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple


def timed(function: Callable[[], Any], repeats: int = 1) -> tuple[float, Any]:
    """The shortest of some runs, since other load only ever adds time, and the last result."""
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - started)
    return min(seconds), result


class Run(NamedTuple):
    seconds: float
    gigabytes: float
    output: str


def python(*arguments: object, cwd: os.PathLike | None = None, **environment: str) -> Run:
    """Runs Python in a new process, for its wall time and peak memory."""
    started, line = time.perf_counter(), [sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = subprocess.Popen(line, cwd=cwd, env={**os.environ, **environment}, text=True, **pipes)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(output)
    unit = 1 if sys.platform == "darwin" else 1024
    return Run(time.perf_counter() - started, usage.ru_maxrss * unit / 1e9, output)
