"""How numbers, measures and arms are put into words."""

import math
import re
from typing import NamedTuple

from entangle import files
from entangle.measure.assessment import WORST_SUBGROUP, Assessment
from entangle.results import (
    AUC,
    CANARIES,
    CLASS_COLUMN,
    CLEAN,
    ERRORS,
    KNOWN_START,
    MARKED,
    PEOPLE,
    RECORDS,
    REFERENCE,
    TPR_AT_01_PERCENT,
    TPR_AT_1_PERCENT,
    ArmResult,
    Guarantee,
    Results,
)
from entangle.settings.arms import ARM_FIELDS
from entangle.stats.intervals import Interval

METRICS = {AUC: "AUC", TPR_AT_1_PERCENT: "TPR at 1% FPR", TPR_AT_01_PERCENT: "TPR at 0.1% FPR"}
#: Stands for a number that is undefined, or that rests on too few false positives.
UNRESOLVED = "unresolved"
#: Longer names could push the summary onto a third page.
LONGEST_NAME = 48
_SETUP = "model.", "train.", "rewind.base_defense", "rewind.start_from"


class Table(NamedTuple):
    """Cells as text. The first column names the row."""

    header: list[str]
    rows: list[list[str]]


class Group(NamedTuple):
    """The words for a group of records whose leakage is reported apart.

    Attributes:
        name: What follows "on", such as `canaries`.
        figure: The name of a figure on it, with `{}` for the metric.
        finding: The verdict's sentence on it, with `{}` for the AUCs.
        plain: The sentence with which the summary opens its paragraph on it.
    """

    name: str
    figure: str = "{}"
    finding: str = ""
    plain: str = ""

    def label(self, metric: str) -> str:
        """The name of a measure of leakage, such as `canary TPR at 1% FPR`."""
        return self.figure.format(METRICS[metric])


GROUPS = {
    RECORDS: Group("ordinary records"),
    CANARIES: Group("canaries", "canary {}"),
    REFERENCE: Group("reference records"),
    PEOPLE: Group(
        "people", "{} by person", "With all of a person's records taken together, the AUC is {}."
    ),
    MARKED: Group(
        "marked spans", "{} on marked spans", "On the marked spans alone, the AUC is {}."
    ),
    KNOWN_START: Group("ordinary records, with the initial weights known", "known-start {}"),
    WORST_SUBGROUP: Group("the most exposed group", "{} in the worst group"),
}


class Measure(NamedTuple):
    """A way to measure how useful a model is: a share, or else an error."""

    name: str
    is_error: bool

    @property
    def scale(self) -> int:
        """The factor from a stored value to a printed one."""
        return 1 if self.is_error else 100

    @property
    def unit(self) -> str:
        """What follows a difference in a sentence."""
        return "" if self.is_error else " points"

    @property
    def cost_label(self) -> str:
        """What a defense's cost in it is called, with its unit."""
        return f"rise in {self.name}, %" if self.is_error else f"{self.name} lost, points"

    def labeled(self, text: str) -> str:
        """Adds its unit to the title of a column or an axis."""
        return text if self.is_error else f"{text} %"

    def value(self, interval: Interval | None) -> str:
        """A value with its interval."""
        return number(interval, self._digits(interval), self.scale)

    def plain(self, interval: Interval | None) -> str:
        """The same for a reader who is no specialist, such as `71.2% [68.0 to 74.1]`."""
        if interval is None:
            return "not measured"
        value, _, ends = self.value(interval).partition(" ")
        return f"{value}{'' if self.is_error else '%'} {ends.replace(', ', ' to ')}"

    def change(self, interval: Interval | None) -> str:
        """A difference with its sign and its interval."""
        return number(interval, self._digits(interval), self.scale, "+")

    def amount(self, interval: Interval) -> str:
        """The size of a difference, such as `4.4 points` or `0.35`."""
        return f"{self.scale * abs(interval.value):.{self._digits(interval)}f}{self.unit}"

    def cost(self, share: float) -> str:
        """A cost or a budget, such as `3 points` or `3%`."""
        return f"{100 * share:.3g}{self.unit or '%'}"

    def comparative(self, *, is_higher: bool) -> str:
        """Describes a model with a higher or a lower value than another."""
        if self.name == "accuracy":
            return "more accurate" if is_higher else "less accurate"
        return f"{'higher' if is_higher else 'lower'} in {self.name}"

    def _digits(self, interval: Interval | None) -> int:
        """An error gets two decimals, or as many as a small one needs to show two figures."""
        if not self.is_error:
            return 1
        size = max(abs(interval.low), abs(interval.high)) if interval else 0
        return max(2, 1 - math.floor(math.log10(size))) if size else 2


#: The measures of utility, by the end of their keys in the results.
MEASURES = {
    key: Measure(name, key in ERRORS)
    for key, name in {
        "accuracy": "accuracy",
        "balanced_accuracy": "balanced accuracy",
        "auroc": "AUROC",
        "log_loss": "log loss",
        "rmse": "RMSE",
        "r2": "R²",
        "perplexity": "perplexity",
    }.items()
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
        return self.measure.labeled(self.name)


def utility(results: Results) -> Utility:
    """The measure of utility that these results are judged by."""
    return Utility(results.utility)


def utilities(results: Results) -> list[Utility]:
    """That measure, and the one that is held beside it, if any."""
    return [Utility(key) for key in results.utilities]


def search_leakage(results: Results) -> str:
    """The name of the figure by which a search ranks its candidates."""
    if results.frontier and results.frontier.worst_group:
        return "AUC in the worst group"
    groups = {group for arm in results.measured.values() for group in arm.worst}
    return "AUC" if groups <= {RECORDS, REFERENCE, KNOWN_START} else "highest AUC of any group"


def subgroup(results: Results, column: str, value: str) -> str:
    """A subgroup with its size, such as `the class 'yes' (152 records)`."""
    data = results.data
    name = (
        f"the class {value!r}" if column == CLASS_COLUMN else f"the group with {column} {value!r}"
    )
    size = data.sizes_by_column.get(column, {}).get(value)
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


def capitalized(text: str) -> str:
    """Makes the first letter a capital, and leaves any names in the rest as they are."""
    return text[:1].upper() + text[1:]


def percent(interval: Interval | None) -> str:
    """A percentage such as `95.3 [94.1, 96.2]`. The label beside it carries the % sign."""
    return number(interval, 1, 100)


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


def headline(results: Results) -> str:
    """The name of the measure of leakage that the verdict rests on."""
    return GROUPS[results.headline.group].label(results.headline.metric)


def epsilon(privacy: Guarantee) -> str:
    """A proven ε, such as `ε = 2 at δ = 1e-05`."""
    return f"ε = {privacy.epsilon:.3g} at δ = {privacy.delta:g}"


def listing(items: list[str]) -> str:
    """Joins items as in `a, b and c`."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


# The rest is for a reader who is no specialist.


def shortened(text: str, longest: int = LONGEST_NAME) -> str:
    """Keeps both ends of a long name, since the points of a sweep differ at the end."""
    half = longest // 2
    return text if len(text) <= longest else f"{text[: half - 1]}…{text[-half:]}"


def quoted(name: str) -> str:
    """The name of a column, a class or a file, within a sentence."""
    return f"“{shortened(name)}”"


def quoted_arm(name: str) -> str:
    """The same for an arm, whose name can hold a swept path. Of that, only the end is kept."""
    return quoted(files.without_folders(name))


def pooled_seeds(results: Results) -> str:
    """Says which seeds a study pools, if it has several."""
    if not results.audit.seeds:
        return ""
    seeds = listing([str(seed) for seed in results.audit.seeds])
    return (
        f"Each figure is the mean over seeds {seeds}, and its interval also allows for how the "
        "data is split."
    )


def source_name(results: Results) -> str:
    """The name of the data's file or folder, without the path to it."""
    return shortened(re.split(r"[/\\]", results.data.source.rstrip("/\\"))[-1])


def title(results: Results) -> str:
    """What was audited: one given model by its name, or else the data."""
    given = results.audit.one_model
    return shortened(given.name) if given and given.name else source_name(results)


def method(assessment: Assessment, name: str) -> str:
    """An arm as it follows "with" or "than": `no defense`, `the defense`, or else its name."""
    if assessment.baseline and name == assessment.arm:
        return "the defense"
    return "no defense" if assessment.results.arms[name].is_undefended else quoted_arm(name)


def heading(assessment: Assessment, name: str) -> str:
    """An arm as a heading, such as `No defense`."""
    arms = assessment.results.arms
    if arms[name].is_undefended:
        return "No defense"
    return "The model" if len(arms) == 1 else f"With {method(assessment, name)}"


def by_arm(assessment: Assessment, values: dict[str, str]) -> str:
    """Joins values, as in `61 with no defense and 53 with the defense`, or gives a lone arm's."""
    if len(assessment.results.arms) == 1 and not assessment.results.frontier:
        return "".join(values.values())
    return listing([f"{value} with {method(assessment, name)}" for name, value in values.items()])


def people(count: int) -> str:
    """Such as `1 person` or `10 people`."""
    return "1 person" if count == 1 else f"{count:,} people"


def in_100(share: float) -> str:
    """A share as a count out of 100, such as `about 61`."""
    return "fewer than 1" if share < 0.005 else f"about {100 * share:.0f}"


def times_in_100(share: float) -> str:
    """A share as how often something happens, such as `about 61 times in 100`."""
    rare = {"fewer than 1": "less than once", "about 1": "about once"}
    return f"{rare.get(in_100(share), f'{in_100(share)} times')} in 100"


def span(share: Interval) -> str:
    """A share's interval as counts out of 100, such as `58 to 64`."""
    return f"{100 * share.low:.0f} to {100 * share.high:.0f}"
