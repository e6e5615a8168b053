"""Figures and names as they are shown."""

from typing import NamedTuple

from entangle.report.findings import Results
from entangle.stats.intervals import Figure

METRICS = {"auc": "AUC", "tpr@0.01": "TPR at 1% FPR", "tpr@0.001": "TPR at 0.1% FPR"}
GROUPS = {"records": "ordinary records", "canaries": "canaries", "reference": "reference records"}
ARMS = {
    "undefended": "no defense",
    "no_rewind": "fine-tuning alone",
    "random_mask": "a random mask",
    "scratch": "the defense from scratch",
    "early_stop": "early stopping",
}


class Utility(NamedTuple):
    """How a study's measure of utility is shown.

    Attributes:
        scale: 100 for a percentage.
        better: 1 if higher is better, else -1.
        range: The budgets over which series are compared.
    """

    key: str
    name: str
    scale: int
    better: int
    range: str

    @property
    def label(self) -> str:
        """For a column or an axis."""
        return self.name + " %" * (self.scale == 100)

    def value(self, figure: Figure | None) -> str:
        """With its interval."""
        return percent(figure) if self.scale == 100 else number(figure)

    def change(self, figure: Figure) -> str:
        """A difference, with its sign and interval."""
        return points(figure) if self.scale == 100 else number(figure, sign="+")

    def amount(self, figure: Figure) -> str:
        """The size of a difference: `4.4 points`, or `0.35`."""
        size = abs(figure["value"])
        return f"{100 * size:.1f} points" if self.scale == 100 else f"{size:.2f}"


UTILITIES = {
    "test_accuracy": Utility("test_accuracy", "test accuracy", 100, 1, "10 points"),
    "clean_test_accuracy": Utility("clean_test_accuracy", "clean accuracy", 100, 1, "10 points"),
    "test_perplexity": Utility("test_perplexity", "test perplexity", 1, -1, "10% more"),
}


def utility(results: Results) -> Utility:
    """The measure of utility that these results are judged by."""
    return UTILITIES[results["utility"]]


def percent(figure: Figure | None, digits: int = 1) -> str:
    """`95.3 [94.1, 96.2]`; the label beside it carries the % sign."""
    return number(figure, digits, 100)


def number(figure: Figure | None, digits: int = 2, scale: float = 1, sign: str = "") -> str:
    """`0.80 [0.78, 0.83]`."""
    if figure is None:
        return "unresolved"
    value, low, high = (
        f"{figure[key] * scale:{sign}z.{digits}f}" for key in ("value", "low", "high")
    )
    return f"{value} [{low}, {high}]"


def points(figure: Figure | None) -> str:
    """A difference in percentage points: `-3.2 [-4.0, -2.1]`."""
    return number(figure, 1, 100, "+")


def share(fraction: float) -> str:
    """`0.1%`, `20%`."""
    return f"{fraction * 100:.3g}%"


def measure(group: str, metric: str) -> str:
    """The name of a figure, such as `canary TPR at 1% FPR`."""
    return "canary " * (group == "canaries") + METRICS[metric]


def headline(results: Results) -> str:
    """The name of the headline figure."""
    return measure(**results["headline"])


def listing(items: list[str], last: str = "and") -> str:
    """`a, b and c`."""
    return f" {last} ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
