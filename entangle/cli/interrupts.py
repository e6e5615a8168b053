"""Makes Ctrl-C end a command within seconds, whatever the command is doing."""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

from entangle import files

INTERRUPTED = 130
#: A command has this long to stop by itself.
GRACE_SECONDS = 3.0
_said = threading.Event()


def say_stopped() -> None:
    """Tells the user that nothing is lost."""
    _said.set()
    print("Stopped. The same command goes on from the finished work.", file=sys.stderr)


@contextlib.contextmanager
def promptly() -> Iterator[None]:
    """Ends the process soon after Ctrl-C, unless its caller has taken over by then.

    Python runs a signal's handler only once a call into compiled code returns, which for a large
    compilation takes minutes. But it writes the signal's number to a socket at once.
    """
    if threading.current_thread() is not threading.main_thread():
        yield  # Signals go to the main thread.
        return
    reader, writer = socket.socketpair()
    returned = threading.Event()
    writer.setblocking(False)
    earlier_fd = signal.set_wakeup_fd(writer.fileno())
    earlier_hook = sys.unraisablehook
    sys.unraisablehook = _keep_ctrl_c
    threading.Thread(target=_watch, args=(reader, returned), daemon=True).start()
    try:
        yield
    finally:
        returned.set()
        signal.set_wakeup_fd(earlier_fd)
        sys.unraisablehook = earlier_hook
        writer.close()


def exit_at_once(status: int) -> NoReturn:
    """Ends the process without waiting for anything. All stored work survives that, like a kill."""
    import psutil
    from rich.console import Console

    try:
        for worker in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                worker.terminate()
        files.remove_open_drafts()
        Console(stderr=True).show_cursor()  # A progress bar hides it.
        sys.stdout.flush()
    finally:
        os._exit(status)


def _watch(reader: socket.socket, returned: threading.Event) -> None:
    with reader:
        if bytes([signal.SIGINT]) not in iter(lambda: reader.recv(1), b""):
            return
        time.sleep(GRACE_SECONDS)
    # Once the main thread has ended, what is left is a slow exit, such as a wait for other hosts.
    if not (returned.is_set() and threading.main_thread().is_alive()):
        if not _said.is_set():
            say_stopped()
        exit_at_once(INTERRUPTED)


def _keep_ctrl_c(ignored: "sys.UnraisableHookArgs") -> None:
    """Python drops a Ctrl-C that arrives during a finalizer, so it is sent again just after."""
    if ignored.exc_type is KeyboardInterrupt:
        threading.Timer(0.01, signal.raise_signal, [signal.SIGINT]).start()
    # After a failed write, the rest of a checkpoint's writes report to a loop that has ended.
    elif str(ignored.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(ignored)
