"""Parses flags with absl and ml_collections, turning their tracebacks into one message."""

import re
import sys
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from absl import flags
from ml_collections import ConfigDict, config_flags

from entangle.errors import UsageError, unknown
from entangle.settings.fields import FIELDS


def define(**kinds: type) -> flags.FlagValues:
    """Flags of type str, int, float or bool. Their help is in the command's docstring."""
    values = flags.FlagValues()
    for name, kind in kinds.items():
        if kind is bool:
            flags.DEFINE_bool(name, False, "", flag_values=values)
        else:
            makers: dict[type, Any] = {int: flags.DEFINE_integer, float: flags.DEFINE_float}
            makers.get(kind, flags.DEFINE_string)(name, None, "", flag_values=values)
    return values


def peek(arguments: Sequence[str], name: str) -> str | None:
    """A flag's value, before the others can be parsed."""
    return _take(list(arguments), name)[0]


def overridden(arguments: Sequence[str]) -> list[str]:
    """The config fields that some flags set."""
    matches = (re.match(r"--?(?:no)?config\.([^=]*)", argument) for argument in arguments)
    return [match[1] for match in matches if match]


def flagged(config: ConfigDict, arguments: Sequence[str]) -> dict[str, Any]:
    """By path, the parsed value of each config field that a flag sets."""
    return {path: config[path] for path in overridden(arguments)}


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


def parse_with_config(
    values: flags.FlagValues,
    arguments: Sequence[str],
    default: str | ConfigDict,
    positional: int = 0,
) -> list[str]:
    """Like `parse`, with `--config=FILE` and its `--config.FIELD=VALUE` overrides."""
    given, others = _take(list(arguments), "config")
    source = default if given is None else given
    for path in overridden(others):
        if path not in FIELDS and not path.startswith("arms."):
            raise unknown("config field", path, FIELDS)
    if isinstance(source, str):
        source = _locate(source)
        ordered = [f"--config={source}", *others]
        config_flags.DEFINE_config_file("config", flag_values=values, sys_argv=["", *ordered])
    else:
        ordered = others
        config_flags.DEFINE_config_dict(
            "config", source, flag_values=values, sys_argv=["", *others]
        )
        source = "the defaults"
    sys.modules.pop("config_config", None)  # ml_collections would load over an earlier file.
    # Bytecode is checked by the second, so a quick edit of the file could go unnoticed.
    sys.dont_write_bytecode, before = True, sys.dont_write_bytecode
    # ml_collections finds a flag's type from the value that it replaces.
    remedy = (
        " A flag can only replace a plain value that the config has. Edit the file for the rest."
    )
    in_doubt = any(p not in FIELDS or FIELDS[p].takes_code for p in overridden(others))
    try:
        rest = parse(values, ordered, positional)
        # ml_collections holds back the file's OSError until the config is first used.
        getattr(values.config, "keys", None)
    except UsageError as error:
        raise UsageError(f"{error}{remedy * in_doubt}") from None
    except OSError as error:
        cause = str(error.__cause__ or error).strip().rpartition("\n")[2].strip().rstrip(".")
        raise UsageError(
            f"The config {source} cannot open a file: {cause}. Correct that path. A relative one "
            f"starts from the working directory, {Path.cwd()}."
        ) from None
    except Exception as error:  # The file is a program, so anything may go wrong in it.
        cause = " ".join(str(error).split())
        raise UsageError(
            f"Cannot build the config from {source} and the flags: {type(error).__name__}: "
            f"{cause}{remedy * in_doubt}"
        ) from None
    finally:
        sys.dont_write_bytecode = before
    return rest


def _take(arguments: list[str], flag: str) -> tuple[str | None, list[str]]:
    """One flag's value, and the other arguments."""
    found, others = None, []
    while arguments:
        argument = arguments.pop(0)
        name, equals, value = argument.partition("=")
        if name in (f"--{flag}", f"-{flag}"):
            found = value if equals or not arguments else arguments.pop(0)
        else:
            others.append(argument)
    return found, others


def _locate(source: str) -> str:
    """A config's path, with its parameter. A bare name is one of the packaged studies."""
    name, colon, parameter = source.partition(":")
    packaged = {p.stem: p for p in _packaged_folder().glob("[!_]*.py")}
    if name in packaged:
        return f"{packaged[name]}{colon}{parameter}"
    if not Path(name).is_file():
        raise UsageError(
            f"There is no config file {name!r}. Pass a path, or one of the packaged studies: "
            f"{', '.join(sorted(packaged))}."
        )
    return source


def _packaged_folder() -> Path:
    package = Path(str(resources.files("entangle")))
    installed = package / "configs"
    return installed if installed.is_dir() else package.parent / "configs"
