"""Finds the code of a user's own that a model was made with. A folder can never have it run."""

import pkgutil
import sys
from typing import Any

from entangle.errors import running_users_code


def imported(given: Any) -> Any:
    """Imports what the caller names as `package:name`, and returns anything else as it is."""
    if not isinstance(given, str):
        return given
    sys.path.append("")  # The working directory, which an installed command leaves out.
    try:
        with running_users_code(f"Importing {given}", "Write it as package:name."):
            return pkgutil.resolve_name(given)
    finally:
        sys.path.pop()


def already_imported(name: str, kind: type) -> Any:
    """Returns what a folder names, only if it is a `kind` that this program has loaded itself."""
    package, _, attribute = name.partition(":")
    found = vars(sys.modules[package]).get(attribute) if package in sys.modules else None
    return found if issubclass(found if isinstance(found, type) else type(found), kind) else None
