"""The `entangle` command: flags in, an exit status out."""

import errno
import io
import logging
import signal
import sys
import threading
from collections.abc import Sequence
from typing import NoReturn

from entangle.cli import commands
from entangle.errors import UsageError, unknown

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130
_BAD_PATH = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.ENOENT)


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Runs the command named first in `argv`, by default the process's arguments."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # An ASCII locale must not end a finished run.
    logging.getLogger("absl").setLevel(logging.ERROR)
    sys.unraisablehook = _keep_ctrl_c
    sys.exit(status_of(sys.argv[1:] if argv is None else argv))


def _keep_ctrl_c(ignored: "sys.UnraisableHookArgs") -> None:
    """Python drops a Ctrl-C that arrives during a finalizer, so it is sent again just after."""
    if ignored.exc_type is KeyboardInterrupt:
        threading.Timer(0.01, signal.raise_signal, [signal.SIGINT]).start()
    else:
        sys.__unraisablehook__(ignored)


def status_of(argv: Sequence[str]) -> int:
    """Runs a command, and turns each foreseeable failure into one message."""
    name, *arguments = argv or ["--help"]
    if name in ("-h", "--help", "help"):
        print("\n\n".join(map(commands.usage, commands.NAMES)))
        return 0
    try:
        if name not in commands.NAMES:
            raise unknown("command", name, commands.NAMES)
        if {"-h", "--help"} & set(arguments):
            print(commands.usage(name))
            return 0
        return 0 if commands.named(name)(arguments) else FAILED
    except UsageError as error:
        print(f"Error: {error}", file=sys.stderr)
        return BAD_INPUT
    except OSError as error:
        if error.errno in _BAD_PATH and error.filename:
            print(
                f"Error: Cannot use {error.filename}: {error.strerror}. Check that path and its "
                "permissions, or choose another.",
                file=sys.stderr,
            )
            return BAD_INPUT
        print(
            f"Error: {error}. If the disk is full, free some space. The same command goes on "
            "from the finished work.",
            file=sys.stderr,
        )
        return FAILED
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from the finished work.", file=sys.stderr)
        return INTERRUPTED
