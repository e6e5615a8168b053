"""The `entangle` command: flags in, an exit status out."""

import atexit
import errno
import gc
import io
import logging
import sys
from collections.abc import Sequence
from typing import NoReturn

from entangle.cli import commands, interrupts
from entangle.cli.interrupts import INTERRUPTED
from entangle.errors import HostLostError, UsageError, unknown

FAILED = 1
BAD_INPUT = 2
_BAD_PATH = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.ENOENT)


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Runs the command named first in `argv`, by default the process's arguments."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # An ASCII locale must not end a finished run.
    for library in ("absl", "asyncio"):  # orbax logs tracebacks of errors that it also raises.
        logging.getLogger(library).setLevel(logging.CRITICAL)
    sys.unraisablehook = _unless_late
    # Libraries and traces make millions of lasting objects, and each full collection walks them.
    gc.set_threshold(50_000, 20, 100)
    atexit.register(gc.freeze)
    with interrupts.promptly():
        status = status_of(sys.argv[1:] if argv is None else argv)
    sys.exit(status)


def _unless_late(unraisable: "sys.UnraisableHookArgs") -> None:
    """After a failed write, the rest of a checkpoint's writes can report to a loop that is gone."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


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
        result = commands.named(name)(arguments)
        return (0 if result else FAILED) if isinstance(result, bool) else result
    except UsageError as error:
        print(f"Error: {error}", file=sys.stderr)
        return BAD_INPUT
    except HostLostError as error:
        print(f"Error: {error}", file=sys.stderr)
        interrupts.exit_at_once(FAILED)  # An orderly exit would wait for that host.
    except OSError as error:
        if error.errno in _BAD_PATH and error.filename:
            print(
                f"Error: Cannot use {error.filename}: {error.strerror}. Check that path and its "
                "permissions, or choose another.",
                file=sys.stderr,
            )
            return BAD_INPUT
        print(
            f"Error: {error}. If the disk is full, free some space, and run the command again. "
            "A study goes on from its finished work.",
            file=sys.stderr,
        )
        return FAILED
    except KeyboardInterrupt:
        interrupts.say_stopped()
        return INTERRUPTED
