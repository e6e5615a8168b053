"""Parses flags with absl and ml_collections, turning their tracebacks into one message."""

import re
import runpy
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

from absl import flags
from ml_collections import ConfigDict, config_flags

from entangle import configs
from entangle.errors import UsageError, cause_of, unknown
from entangle.settings import sweeps
from entangle.settings.fields import FIELDS

_DEFINERS: dict[type, Callable[..., object]] = {
    str: flags.DEFINE_string,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
}


def define(**kinds: type) -> flags.FlagValues:
    """Flags of type str, int, float or bool. Their help is in the command's docstring."""
    values = flags.FlagValues()
    for name, kind in kinds.items():
        if kind is bool:
            flags.DEFINE_bool(name, False, "", flag_values=values)
        else:
            _DEFINERS[kind](name, None, "", flag_values=values)
    return values


def peek(arguments: Sequence[str], name: str) -> str | None:
    """A flag's value, before the others can be parsed."""
    return _take(arguments, name)[0]


def overridden(arguments: Sequence[str]) -> list[str]:
    """The config fields that some flags set."""
    matches = (re.match(r"--?(?:no)?config\.([^=]*)", argument) for argument in arguments)
    return [match[1] for match in matches if match]


def flagged(config: ConfigDict, arguments: Sequence[str]) -> dict[str, object]:
    """By path, the parsed value of each config field that a flag sets."""
    return {path: config[path] for path in overridden(arguments)}


def parse(values: flags.FlagValues, arguments: Sequence[str], positional: int = 0) -> list[str]:
    """Fills in the defined flags, and returns the positional arguments."""
    rest = _parse(values, arguments)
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
    given, others = _take(arguments, "config")
    paths = overridden(others)
    for path in paths:
        if path not in FIELDS and not path.startswith("arms."):
            raise unknown("config field", path, FIELDS)
    source = default if given is None else given
    config = _from_file(source) if isinstance(source, str) else source
    try:
        for path in paths:
            _allow_tuple(config, path, others)
        config_flags.DEFINE_config_dict("config", config, flag_values=values, sys_argv=others)
        return parse(values, others, positional)
    except (UsageError, flags.Error, AttributeError, LookupError, TypeError) as error:
        message = str(error)
        if not isinstance(error, UsageError):
            message = f"Cannot apply the flags to the config: {cause_of(error)}."
        # ml_collections finds a flag's type from the value that it replaces.
        if any(path not in FIELDS or FIELDS[path].takes_code for path in paths):
            message += (
                " A flag can only replace a plain value that the config has. Edit the file for "
                "the rest."
            )
        raise UsageError(message) from None


def _allow_tuple(config: ConfigDict, path: str, arguments: Sequence[str]) -> None:
    """ml_collections parses a flag as the type of what it replaces, so a tuple must be there."""
    parent, _, name = path.rpartition(".")
    takes_names_too = path in FIELDS and FIELDS[path].rule.kind is object
    if takes_names_too and type(config.get(path)) in (int, float):
        config[parent][name] = str(config[path])
    if not sweeps.is_numeric(path) and type(config.get(path)) not in (int, float):
        return
    text = (peek(arguments, f"config.{path}") or "").strip()
    if "," in text and not text.startswith(("(", "[")):
        raise UsageError(
            f'{path} has a comma. To try several values, write --config.{path}="({text})". '
            "Write one number with a decimal point, and without separators."
        )
    if text.startswith(("(", "[")):
        section = config[parent] if parent else config
        with section.unlocked():
            del section[name]
            section[name] = ()


def _parse(values: flags.FlagValues, arguments: Sequence[str], only: bool = False) -> list[str]:
    """Returns the positional arguments, and with `only`, the flags that are not defined too."""
    try:
        return values(["entangle", *arguments], known_only=only)[1:]
    except flags.Error as error:
        raise UsageError(f"{str(error).rstrip('.')}. See --help.") from None


def _take(arguments: Sequence[str], name: str) -> tuple[str | None, list[str]]:
    """One flag's value, and the other arguments."""
    values = define(**{name: str})
    others = _parse(values, arguments, only=True)
    return values[name].value, others


def _from_file(source: str) -> ConfigDict:
    """Builds the config `FILE` or `FILE:PARAMETER`. A bare name is one of the packaged studies."""
    name, *parameter = source.split(":", 1)
    packaged = {path.stem: path for path in Path(configs.__file__).parent.glob("[!_]*.py")}
    file = packaged.get(name, Path(name))
    if not file.is_file():
        raise UsageError(
            f"There is no config file {name!r}. Pass a path, or one of the packaged studies: "
            f"{', '.join(sorted(packaged))}."
        )
    try:
        # A stored estimator's key can depend on this name, as through a logger.
        config = runpy.run_path(str(file), run_name="config_config")["get_config"](*parameter)
    except OSError as error:
        raise UsageError(
            f"The config {source} cannot open a file: {str(error).rstrip('.')}. Correct that path. "
            f"A relative one starts from the working directory, {Path.cwd()}."
        ) from None
    except Exception as error:  # The file is a program, so anything may go wrong in it.
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(file)]
        place = f"{source}, line {lines[-1]}" if lines else source
        raise UsageError(
            f"Cannot build the config from {place}: {cause_of(error)}. It must define a "
            "get_config that returns a config."
        ) from None
    if not isinstance(config, ConfigDict):
        raise UsageError(
            f"The get_config of {source} returns no ConfigDict. Start from "
            "entangle.default_config(), and return that."
        )
    return config
