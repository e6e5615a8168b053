"""What a report is made from."""

import dataclasses
from typing import Any

import numpy as np

from entangle.stats.intervals import Figure

#: The version of `results.json`.
FORMAT = 1
#: The arms with a fixed role: what the others are compared with, and what the verdict is about.
BASELINE, METHOD = "undefended", "cwrf"
#: The prefix of a measure of utility from models that trained without canaries.
CLEAN = "clean_"
#: A results dictionary, as in `results.json`.
Results = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Records:
    """The audited records, as a person would look them up in the source."""

    rows: np.ndarray
    ids: np.ndarray | None
    labels: np.ndarray
    is_canary: np.ndarray
    has_twin: np.ndarray


@dataclasses.dataclass(frozen=True)
class Findings:
    """The results, and the detail that is too bulky for `results.json`.

    Attributes:
        exposure: Each record's exposure, by arm.
        worsened: The records that an arm exposes more than the baseline does, beyond chance.
        curves: By arm and group, the false-positive rates and each attack's true-positive rates.
        score_samples: By layer kind, `[2, weights]` privacy and learnability scores of one model.
    """

    results: Results
    records: Records
    exposure: dict[str, np.ndarray]
    worsened: dict[str, np.ndarray]
    curves: dict[str, dict[str, tuple[np.ndarray, dict[str, np.ndarray]]]]
    score_samples: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)


def measured_arms(results: Results) -> dict[str, Results]:
    """The arms that have figures."""
    return {name: arm for name, arm in results["arms"].items() if "error" not in arm}


def single_arms(results: Results) -> dict[str, Results]:
    """The arms that have figures and belong to no series."""
    return {name: arm for name, arm in measured_arms(results).items() if "point" not in arm}


def series_of(results: Results) -> dict[str, list[Results]]:
    """The arms of each series, in the config's order."""
    series: dict[str, list[Results]] = {}
    for arm in measured_arms(results).values():
        if "point" in arm:
            series.setdefault(arm["series"], []).append(arm)
    return series


def learned(arm: Results) -> bool:
    """Whether an arm beats a constant prediction. Results that do not say are taken to."""
    return arm.get("learned", True)


def leak(results: Results, arm: Results) -> Figure:
    """An arm's headline leakage, at its worst over the attacks."""
    return arm["worst"][results["headline"]["group"]][results["headline"]["metric"]]


def varies_strength(point: dict[str, Any]) -> bool:
    """Whether a series varies its defense's strength, and not the mask."""
    return bool(point) and not any(key.startswith(("rate", "score", "train")) for key in point)
