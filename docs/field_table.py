"""Writes the table of fields in reference/config.md from their declarations."""

import re
from pathlib import Path

from entangle.settings.fields import FIELDS

PAGE = Path(__file__).parent / "reference/config.md"
HEADER = "| Field | Default | Meaning |\n|---|---|---|\n"


def current_page() -> str:
    rows = []
    for path, field in FIELDS.items():
        default = "" if field.default in (None, "") else f"`{field.default}`"
        rows.append(f"| `{path}` | {default} | {field.meaning} |\n")
    table = re.escape(HEADER) + r"(\|.*\n)*"
    return re.sub(table, lambda _: HEADER + "".join(rows), PAGE.read_text(encoding="utf-8"))


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
