"""Records that are rows of a table."""

import dataclasses
from typing import Any, Literal

from entangle.data.dataset import Layout


@dataclasses.dataclass(frozen=True)
class TableForm:
    """Rows whose columns are encoded as in `Dataset.encoding`."""

    columns: tuple[dict[str, Any], ...]
    layout: Layout
    kind: Literal["table"] = "table"
