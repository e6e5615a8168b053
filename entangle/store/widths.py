"""Records how many models an accelerator takes at once.

That is chosen by timing, and it changes the rounding. So a resumed study keeps the first choice.
"""

import json
from pathlib import Path

from entangle import files
from entangle.store import buckets

FILE = "widths.json"


def read(root: Path) -> dict[str, int]:
    """Returns a store's widths by layout. Those of a damaged record are measured again."""
    try:
        stored = json.loads((root / FILE).read_bytes())
        return {layout: max(int(width), 1) for layout, width in stored.items()}
    except (FileNotFoundError, ValueError, TypeError, AttributeError):
        return {}


def add(root: Path, layout: str, width: int) -> None:
    """Records one more."""
    files.write_texts({root / FILE: files.to_json(read(root) | {layout: width})}, private=True)
    buckets.upload(root)
