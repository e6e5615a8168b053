"""Progress with the time remaining: a bar on a terminal, plain lines anywhere else."""

import contextlib
import datetime
import sys
import time
from collections.abc import Callable, Iterator

from rich import progress as bars
from rich.console import Console

from entangle.engine import hosts

SECONDS_BETWEEN_LINES = 5
_MOST_SECONDS_BETWEEN_LINES = 60
_SECONDS_TO_SETTLE = 30


def say(text: str) -> None:
    """Tells the user something, on standard error so that results can be piped."""
    if hosts.is_leader():
        print(text, file=sys.stderr, flush=True)


def clock(seconds: float) -> str:
    """A duration in hours, minutes and seconds, such as `0:01:05`."""
    return str(datetime.timedelta(seconds=round(seconds)))


class Progress:
    """Counts work in any unit, and assumes that what is left goes as fast as what is done."""

    def __init__(self, total: float):
        self._total = total
        self._done = 0.0
        self._start = time.monotonic()
        self._last_line = -float("inf")
        console = Console(stderr=True)
        self._live = console.is_terminal and not console.is_dumb_terminal and hosts.is_leader()
        self._bar = bars.Progress(
            bars.SpinnerColumn(),
            bars.BarColumn(bar_width=20),
            bars.TaskProgressColumn(),
            bars.TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
        )
        self._task = self._bar.add_task("", total=total)

    def __enter__(self) -> "Progress":
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bar.stop()

    def skip(self, work: float) -> None:
        """Takes out work that turned out to be done already, and so says nothing of the pace."""
        self._total -= work

    @contextlib.contextmanager
    def step(self, label: str, work: float) -> Iterator[Callable[[float], None]]:
        """Shows a step while it runs. It yields a function to tell the share that is done."""
        self._show(label, self._done)
        yield lambda share: self._show(label, self._done + share * work)
        self._done += work

    def _show(self, label: str, done: float) -> None:
        now = time.monotonic()
        share = min(done / self._total, 1)
        elapsed = now - self._start
        # The first seconds are mostly compilation, which says nothing of the pace.
        knows_pace = share > 0.03 or (share > 0 and elapsed > _SECONDS_TO_SETTLE)
        left = f", about {clock(elapsed * (1 - share) / share)} left" if knows_pace else ""
        text = f"{clock(elapsed)} elapsed{left}: {label}"
        self._bar.update(self._task, description=text, completed=done, total=self._total)
        # In a long run, a log would otherwise get thousands of lines.
        pause = min(max(SECONDS_BETWEEN_LINES, elapsed / 20), _MOST_SECONDS_BETWEEN_LINES)
        if not self._live and now - self._last_line >= pause:
            say(f"[{share:4.0%}] {text}")
            self._last_line = now
