"""Figures and names as they are shown."""

from entangle.intervals import Figure
from entangle.report.findings import Results

METRICS = {"auc": "AUC", "tpr@0.01": "TPR at 1% FPR", "tpr@0.001": "TPR at 0.1% FPR"}
GROUPS = {"records": "ordinary records", "canaries": "canaries"}
ARMS = {
    "undefended": "no defense",
    "no_rewind": "fine-tuning alone",
    "random_mask": "a random mask",
    "scratch": "the defense from scratch",
    "early_stop": "early stopping",
}


def percent(figure: Figure | None, digits: int = 1) -> str:
    """`95.3 [94.1, 96.2]`; the label beside it carries the % sign."""
    return number(figure, digits, 100)


def number(figure: Figure | None, digits: int = 2, scale: float = 1) -> str:
    """`0.80 [0.78, 0.83]`."""
    if figure is None:
        return "unresolved"
    value, low, high = (f"{figure[key] * scale:z.{digits}f}" for key in ("value", "low", "high"))
    return f"{value} [{low}, {high}]"


def points(figure: Figure | None) -> str:
    """A difference in percentage points: `-3.2 [-4.0, -2.1]`."""
    if figure is None:
        return "unresolved"
    value, low, high = (f"{figure[key] * 100:+z.1f}" for key in ("value", "low", "high"))
    return f"{value} [{low}, {high}]"


def share(fraction: float) -> str:
    """`0.1%`, `20%`."""
    return f"{fraction * 100:.3g}%"


def headline(results: Results) -> str:
    """The name of the headline figure, such as `canary TPR at 1% FPR`."""
    prefix = "canary " if results["headline"]["group"] == "canaries" else ""
    return prefix + METRICS[results["headline"]["metric"]]


def listing(items: list[str], last: str = "and") -> str:
    """`a, b and c`."""
    return f" {last} ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
