"""What a report is made from."""

import dataclasses
from typing import Any

import numpy as np

from entangle.results import Results


@dataclasses.dataclass(frozen=True)
class Records:
    """The audited records, as a person would look them up in the source.

    Attributes:
        has_own_order: Whether their order in the pool depends on more than the seed.
    """

    rows: np.ndarray
    ids: np.ndarray | None
    labels: np.ndarray
    is_canary: np.ndarray
    has_twin: np.ndarray
    people: np.ndarray | None = None
    has_own_order: bool = False


@dataclasses.dataclass(frozen=True)
class Findings:
    """The results, and the detail that is too bulky for `results.json`.

    Attributes:
        exposure: By arm, how much training on each record moves the model's output on it.
        worsened: The records that an arm exposes more than the baseline does, beyond chance.
        curves: By arm and group, the false-positive rates and each attack's true-positive rates.
        score_samples: By layer kind, `[2, weights]` privacy and learnability scores of one model.
        record_description: What the records are, such as "texts of up to 48 tokens". It is empty
            for an audit of outputs, which never sees the data.
    """

    results: Results
    records: Records
    exposure: dict[str, np.ndarray]
    worsened: dict[str, np.ndarray]
    curves: dict[str, dict[str, tuple[np.ndarray, dict[str, np.ndarray]]]]
    score_samples: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    record_description: str = ""

    def with_results(self, **changes: Any) -> "Findings":
        """Returns a copy in which some fields of the results are changed."""
        return dataclasses.replace(self, results=dataclasses.replace(self.results, **changes))
