"""How numbers, measures and arms are put into words."""

import math
from typing import NamedTuple

from entangle.results import (
    AUC,
    CANARIES,
    CLASS_COLUMN,
    CLEAN,
    ENTANGLEMENT,
    KNOWN_START,
    LATEST_TASK_ACCURACY,
    PEOPLE,
    RECORDS,
    REFERENCE,
    SERVER,
    TPR_AT_01_PERCENT,
    TPR_AT_1_PERCENT,
    ArmResult,
    DataSummary,
    Results,
)
from entangle.settings.arms import ARM_FIELDS
from entangle.stats.intervals import Interval

METRICS = {AUC: "AUC", TPR_AT_1_PERCENT: "TPR at 1% FPR", TPR_AT_01_PERCENT: "TPR at 0.1% FPR"}
GROUPS = {
    RECORDS: "ordinary records",
    CANARIES: "canaries",
    REFERENCE: "reference records",
    PEOPLE: "people",
    SERVER: "the clients' updates",
    KNOWN_START: "ordinary records, with the initial weights known",
}
FIGURES = {
    LATEST_TASK_ACCURACY: "accuracy on the latest task",
    ENTANGLEMENT["pearson"]: "Pearson",
    ENTANGLEMENT["partial_pearson"]: "|w| partialled out",
    ENTANGLEMENT["overlap@0.01"]: "overlap of the top 1%",
}
_SETUP = "model.", "train.", "rewind.base_defense"
#: Stands for a number that is undefined, or that rests on too few false positives.
UNRESOLVED = "unresolved"


class Measure(NamedTuple):
    """A way to measure how useful a model is, and how to print it.

    Attributes:
        lower: Describes a model with a lower value than another.
        higher: Describes a model with a higher value.
        largest_budget: The largest loss of utility at which series are compared.
    """

    name: str
    higher_is_better: bool
    is_percentage: bool
    lower: str
    higher: str
    largest_budget: str

    @property
    def scale(self) -> int:
        """The factor from a stored value to a printed one."""
        return 100 if self.is_percentage else 1

    @property
    def unit(self) -> str:
        """What follows a difference in a sentence."""
        return " points" if self.is_percentage else ""

    @property
    def cost_label(self) -> str:
        """What a defense's cost in it is called, with its unit."""
        return f"{self.name} lost, points" if self.higher_is_better else f"rise in {self.name}, %"

    def value(self, interval: Interval | None) -> str:
        """A value with its interval."""
        return percent(interval) if self.is_percentage else number(interval, _digits(interval))

    def change(self, interval: Interval | None) -> str:
        """A difference with its sign and its interval."""
        return (
            points(interval)
            if self.is_percentage
            else number(interval, _digits(interval), sign="+")
        )

    def amount(self, interval: Interval) -> str:
        """The size of a difference, such as `4.4 points` or `0.35`."""
        digits = 1 if self.is_percentage else _digits(interval)
        return f"{self.scale * abs(interval.value):.{digits}f}{self.unit}"


def _digits(interval: Interval | None) -> int:
    """Two decimals, or as many as a small quantity needs to show two figures."""
    size = max(abs(interval.low), abs(interval.high)) if interval else 0
    return max(2, 1 - math.floor(math.log10(size))) if size else 2


def _rate(name: str) -> Measure:
    return Measure(name, True, True, f"lower in {name}", f"higher in {name}", "10 points")


def _error(name: str) -> Measure:
    return Measure(name, False, False, f"lower in {name}", f"higher in {name}", "10% more")


#: All that the report knows about measures of utility, by the end of their keys in the results.
MEASURES = {
    "accuracy": Measure(
        "accuracy",
        higher_is_better=True,
        is_percentage=True,
        lower="less accurate",
        higher="more accurate",
        largest_budget="10 points",
    ),
    "balanced_accuracy": _rate("balanced accuracy"),
    "auroc": _rate("AUROC"),
    "log_loss": _error("log loss"),
    "rmse": _error("RMSE"),
    "r2": _rate("R²"),
    "perplexity": _error("perplexity"),
}


class Utility(NamedTuple):
    """A measure of utility on one set of records, from its key, such as `test_accuracy`."""

    key: str

    @property
    def is_clean(self) -> bool:
        """Whether it comes from models that were trained again without canaries."""
        return self.key.startswith(CLEAN)

    @property
    def as_audited(self) -> "Utility":
        """The same measure on the models that were attacked, which saw any canaries."""
        return Utility(self.key.removeprefix(CLEAN))

    @property
    def measure(self) -> Measure:
        """What is measured, on whichever records."""
        return MEASURES[self.as_audited.key.partition("_")[2]]

    @property
    def name(self) -> str:
        """Its name in a sentence, such as `test accuracy`."""
        return f"{self.key.partition('_')[0]} {self.measure.name}"

    @property
    def label(self) -> str:
        """Its name with its unit, for a column or an axis."""
        return self.name + " %" * self.measure.is_percentage


def utility(results: Results) -> Utility:
    """The measure of utility that these results are judged by."""
    return Utility(results.utility)


def utilities(results: Results) -> list[Utility]:
    """That measure, and the one that is held beside it, if any."""
    return [Utility(key) for key in (results.utility, results.second_utility) if key]


def budget(results: Results, amount: float) -> str:
    """A search's budget with its unit, such as `3 points` or `3%`."""
    return f"{100 * amount:g}{' points' if utility(results).measure.is_percentage else '%'}"


def subgroup_sizes(data: DataSummary) -> dict[str, dict[str, int]]:
    """How many records each subgroup has, by column. The label's column comes first."""
    return {CLASS_COLUMN: data.class_sizes, **data.subgroup_sizes}


def subgroup(results: Results, column: str, value: str) -> str:
    """A subgroup with its size, such as `the class 'yes' (152 records)`."""
    data = results.data
    name = (
        f"the class {value!r}" if column == CLASS_COLUMN else f"the group with {column} {value!r}"
    )
    size = subgroup_sizes(data).get(column, {}).get(value)
    return f"{name} ({size:,} records)" if size else name


def own_setup(arm: ArmResult) -> dict[str, object]:
    """The fields of `model` and `train` in which an arm departs from the config, or its base."""
    paths = {key: ARM_FIELDS.get(key, "") for key in arm.settings}
    return {k: arm.settings[k] for k, path in paths.items() if path.startswith(_SETUP)}


def treatment(results: Results, name: str) -> str:
    """What an arm does to the baseline, such as `rewinding`, for use within a sentence.

    The words come from the arm's settings. Where no such words fit, they are `the arm NAME`.
    """
    arm = results.arms[name]
    # With a defended baseline or another model, the procedure may not be what sets them apart.
    is_plain = results.baseline and results.arms[results.baseline].is_undefended
    if is_plain and not own_setup(arm):
        if arm.rewinds:
            return "rewinding"
        if arm.procedure == "prune" and arm.rate:
            return "pruning"
        if arm.procedure == "remove" and arm.rate:
            return "removing weights"
        if arm.procedure == "scratch" and arm.defense not in (None, "none"):
            return f"training with {arm.defense}"
        if arm.rate == 0 and arm.epochs:
            return "fine-tuning"
    return f"the arm {name}"


def series_treatment(results: Results, name: str) -> str:
    """What a series of arms does, for use within a sentence: `rewinding`, or `the series NAME`."""
    arms = results.series[name]
    rewinds = any(arm.rewinds for arm in arms) and all(
        arm.procedure == "rewind" and not own_setup(arm) for arm in arms
    )
    return "rewinding" if rewinds else f"the series {name}"


def capitalized(text: str) -> str:
    """Makes the first letter a capital, and leaves any names in the rest as they are."""
    return text[:1].upper() + text[1:]


def percent(interval: Interval | None, digits: int = 1) -> str:
    """A percentage such as `95.3 [94.1, 96.2]`. The label beside it carries the % sign."""
    return number(interval, digits, 100)


def bare_percent(interval: Interval | None) -> str:
    """A percentage without its interval, such as `95.3%`."""
    return f"{interval.value:.1%}" if interval else UNRESOLVED


def number(interval: Interval | None, digits: int = 2, scale: float = 1, sign: str = "") -> str:
    """A value with its interval, such as `0.80 [0.78, 0.83]`."""
    if interval is None:
        return UNRESOLVED
    value, low, high = (
        f"{each * scale:{sign}z.{digits}f}"
        for each in (interval.value, interval.low, interval.high)
    )
    return f"{value} [{low}, {high}]"


def points(interval: Interval | None) -> str:
    """A difference in percentage points, such as `-3.2 [-4.0, -2.1]`."""
    return number(interval, 1, 100, "+")


def share(fraction: float) -> str:
    """A fraction as a short percentage, such as `0.1%` or `20%`."""
    return f"{fraction * 100:.3g}%"


def leakage(group: str, metric: str) -> str:
    """The name of a measure of leakage, such as `canary TPR at 1% FPR`."""
    whose = {CANARIES: "canary ", SERVER: "server ", KNOWN_START: "known-start "}.get(group, "")
    return whose + METRICS[metric] + " by person" * (group == PEOPLE)


def headline(results: Results) -> str:
    """The name of the measure of leakage that the verdict rests on."""
    return leakage(results.headline.group, results.headline.metric)


def listing(items: list[str], last: str = "and") -> str:
    """Joins items as in `a, b and c`."""
    return f" {last} ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
