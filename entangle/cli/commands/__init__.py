"""The commands, one to a module.

A module's function `command` takes the arguments and returns whether it fully succeeded, or an exit
status of its own. That function's docstring is the command's help. A module is imported only when
its command is used.
"""

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Sequence

Command = Callable[[Sequence[str]], bool | int]
NAMES = [module.name for module in pkgutil.iter_modules(__path__)]


def named(name: str) -> Command:
    """Returns one of the commands in `NAMES`."""
    return importlib.import_module(f"{__name__}.{name}").command


def usage(name: str) -> str:
    """Returns a command's help."""
    synopsis, _, text = (inspect.getdoc(named(name)) or "").partition("\n\n")
    return synopsis + "".join(f"\n    {line}" for line in text.splitlines())
