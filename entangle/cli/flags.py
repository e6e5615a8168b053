"""Parses flags with absl and ml_collections, turning their tracebacks into one message."""

import re
import sys
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from absl import flags
from ml_collections import config_flags

from entangle.errors import UsageError, unknown
from entangle.study.config import FIELDS


def parse(values: flags.FlagValues, arguments: Sequence[str], positional: int = 0) -> list[str]:
    """Fills in the defined flags, and returns the positional arguments."""
    try:
        rest = values(["entangle", *arguments])[1:]
    except flags.Error as error:
        raise UsageError(f"{str(error).rstrip('.')}. See --help.") from None
    if len(rest) > positional:
        # `--config.flag false` would set the flag to True and leave "false" here.
        raise UsageError(f"Stray argument {rest[positional]!r}. Write flags as --name=value.")
    return rest


def parse_with_config(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Like `parse`, with `--config=FILE` and its `--config.FIELD=VALUE` overrides."""
    source, others = _take_config(list(arguments))
    for argument in others:
        override = re.match(r"--?(?:no)?config\.([^=]*)", argument)
        if override and override[1] not in FIELDS and not override[1].startswith("arms."):
            raise unknown("config field", override[1], FIELDS)
    ordered = [f"--config={source}", *others]
    config_flags.DEFINE_config_file("config", flag_values=values, sys_argv=["entangle", *ordered])
    sys.modules.pop("config_config", None)  # ml_collections would load over an earlier file.
    # Bytecode is checked by the second, so a quick edit of the file could go unnoticed.
    sys.dont_write_bytecode, before = True, sys.dont_write_bytecode
    try:
        parse(values, ordered)
    except UsageError:
        raise
    except Exception as error:  # The file is a program, so anything may go wrong in it.
        cause = " ".join(str(error).split())
        raise UsageError(
            f"Cannot build the config from {source} and the flags: {type(error).__name__}: {cause}"
        ) from None
    finally:
        sys.dont_write_bytecode = before


def _take_config(arguments: list[str]) -> tuple[str, list[str]]:
    """The config's path and the other arguments. A bare name is one of the packaged studies."""
    source, others = "quickstart", []
    while arguments:
        argument = arguments.pop(0)
        name, equals, value = argument.partition("=")
        if name in ("--config", "-config"):
            source = value if equals or not arguments else arguments.pop(0)
        else:
            others.append(argument)
    name, colon, parameter = source.partition(":")
    packaged = {p.stem: p for p in _packaged_folder().glob("[!_]*.py")}
    if name in packaged:
        return f"{packaged[name]}{colon}{parameter}", others
    if not Path(name).is_file():
        raise UsageError(
            f"There is no config file {name!r}. Pass a path, or one of the packaged studies: "
            f"{', '.join(sorted(packaged))}."
        )
    return source, others


def _packaged_folder() -> Path:
    package = Path(str(resources.files("entangle")))
    installed = package / "configs"
    return installed if installed.is_dir() else package.parent / "configs"
