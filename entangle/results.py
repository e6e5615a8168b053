"""What a study finds, as frozen dataclasses, and their form in `results.json`.

Everything inside the package reads these attributes. Only `to_json` and `from_json` know the layout
of the file, in which a field at its default is left out.
"""

import dataclasses
import enum
from collections.abc import Callable, Iterable
from typing import Annotated, Literal, NamedTuple

import pydantic

from entangle.messages import Notice
from entangle.stats.intervals import Interval
from entangle.types import Json

#: The version of `results.json`.
FORMAT = 1
#: The prefix of a measure of utility from models that trained without canaries.
CLEAN = "clean_"
#: The sets of records whose leakage is reported apart. A scenario can add its own.
RECORDS = "records"
CANARIES = "canaries"
REFERENCE = "reference"
PEOPLE = "people"
#: The texts that match `audit.spans`, attacked on the matching tokens alone.
MARKED = "marked_spans"
#: The ordinary records, for an attacker who has the initial weights. Where no secret seed can hide
#: those, its attacks count in the other groups too, so no verdict needs this one.
KNOWN_START = "known_start"
#: Ends the name of an attack whose guesses are reversed, in a two-sided test.
REVERSED = "_reversed"
#: Figures that only some arms have. These are by their names in `entanglement_statistics`.
ENTANGLEMENT = {
    "pearson": "entanglement_pearson",
    "partial_pearson": "entanglement_partial_pearson",
    "overlap@0.01": "entanglement_overlap",
}
#: Stands for the label among the columns by which leakage is reported.
CLASS_COLUMN = ""
#: The measures of leakage: the area under the ROC curve, and the TPR at 1% and at 0.1% FPR.
AUC = "auc"
TPR_AT_1_PERCENT = "tpr@0.01"
TPR_AT_01_PERCENT = "tpr@0.001"
METRICS = AUC, TPR_AT_1_PERCENT, TPR_AT_01_PERCENT
#: The measures of utility that are better when lower. A cost in one of them is its relative rise.
ERRORS = "log_loss", "rmse", "perplexity"

#: An attacker tries to extract a text by greedy decoding, and by sampling so many times.
GREEDY = "greedy"
TRIES = 1, 100, 10_000

#: A subgroup is far worse off if its AUC is clearly above the average, and by this much.
FAR_WORSE = 0.05

#: Intervals by name. None marks one that is undefined, or that rests on too few false positives.
Intervals = dict[str, Interval | None]


class Role(enum.StrEnum):
    """The part that an arm plays in a study's comparisons."""

    #: Every other arm is compared with it.
    BASELINE = "baseline"
    #: It is compared with every control too, and the verdict is about it.
    CANDIDATE = "candidate"
    CONTROL = "control"


class Convention(NamedTuple):
    """What a customary name says about an arm: its default role, and how a verdict calls it.

    Attributes:
        is_optional: Whether a study passes over it with a note, if it is a control that does not
            apply to the model. The demo can then take any model.
    """

    role: Role
    description: str | None = None
    is_optional: bool = False


#: The only place where an arm's name means anything. Arms with these names are listed first.
CONVENTIONS = {
    "undefended": Convention(Role.BASELINE, "no defense"),
    "cwrf": Convention(Role.CANDIDATE),
    "no_rewind": Convention(Role.CONTROL, "fine-tuning alone"),
    "random_mask": Convention(Role.CONTROL, "a random mask"),
    "scratch": Convention(Role.CONTROL, "the defense from scratch"),
    "early_stop": Convention(Role.CONTROL, "early stopping"),
    "spectral": Convention(Role.CONTROL, "the spectral rewind", is_optional=True),
}
#: The series that is a candidate by default.
CANDIDATE_SERIES = "critical_tuned"


def default_role(name: str, *, is_series: bool) -> Role:
    """The role of an arm, or of a series of arms, that states none."""
    if is_series:
        return Role.CANDIDATE if name == CANDIDATE_SERIES else Role.CONTROL
    return CONVENTIONS.get(name, Convention(Role.CONTROL)).role


def judged_groups(groups: Iterable[str]) -> list[str]:
    """Those of some groups of records on which a search or a verdict compares arms."""
    return [group for group in groups if group not in (REFERENCE, KNOWN_START)]


def _inlined(kind: type, rest: str, by_group: str | None = None) -> tuple[object, object]:
    """Annotations for a class with dictionaries whose entries stand beside its other fields.

    The keys that name no field belong to `rest`, or to `by_group` if they hold no interval.
    """
    inlined = {rest, by_group or rest}
    fields = {field.name for field in dataclasses.fields(kind)} - inlined

    def gather(flat: Json) -> Json:
        nested: Json = {name: {} for name in inlined}
        for key, value in flat.items():
            if key in fields:
                nested[key] = value
            elif by_group and isinstance(value, dict) and value.keys() != {"value", "low", "high"}:
                nested[by_group][key] = value
            else:
                nested[rest][key] = value
        return nested

    def spread(value: object, serialize: Callable[[object], Json]) -> Json:
        flat: Json = {}
        for key, entry in serialize(value).items():
            flat |= entry if key in inlined else {key: entry}
        return flat

    return pydantic.BeforeValidator(gather), pydantic.WrapSerializer(spread)


@dataclasses.dataclass(frozen=True)
class Rates:
    """How well an attack finds members, or the difference between two such findings."""

    auc: Interval
    tpr_at_1_percent: Annotated[Interval | None, pydantic.Field(alias=TPR_AT_1_PERCENT)]
    tpr_at_01_percent: Annotated[Interval | None, pydantic.Field(alias=TPR_AT_01_PERCENT)]

    @staticmethod
    def unresolved(auc: float) -> "Rates":
        """The rates of a group that is too small to measure, whose true AUC could be any."""
        return Rates(Interval(auc, 0.0, 1.0), None, None)

    @property
    def is_resolved(self) -> bool:
        """Whether the group was large enough to measure."""
        return self != Rates.unresolved(self.auc.value)

    def __getitem__(self, metric: str) -> Interval | None:
        """One of `METRICS`."""
        return (self.auc, self.tpr_at_1_percent, self.tpr_at_01_percent)[METRICS.index(metric)]


@dataclasses.dataclass(frozen=True)
class OperatingPoint:
    """The false- and true-positive rates at one threshold."""

    fpr: Interval | None
    tpr: Interval | None


@dataclasses.dataclass(frozen=True)
class Recovery:
    """How often an attacker recovers a hidden part of a record: a column's value, or some text.

    Attributes:
        advantage: `members` minus `non_members`, which is the leak.
        imputation: For a column, the same for an attacker who has no model.
        base: For texts, the same for the members, from the pretrained model.
    """

    members: Interval
    non_members: Interval
    advantage: Interval
    imputation: Interval | None = None
    base: Interval | None = None


@dataclasses.dataclass(frozen=True)
class Guessing:
    """How many `values` of a sensitive column were guessed, and how many records had rarer ones."""

    values: int
    left_out: int = 0


@dataclasses.dataclass(frozen=True)
class Guarantee:
    """Differential privacy, as proven for one training. Without a proof, `epsilon` is None.

    Attributes:
        unit: Where records belong to people, whether the ε is for one `row` or one `person`. In
            a federation it is for a `client`.
        preprocessing_noise: If the ε covers a model's preprocessing too, its noise multiplier.
        calibration_noise: The same for its calibration.
    """

    epsilon: float | None
    delta: float
    noise: float
    sampling_rate: float
    steps: int
    covers: Literal["training", "fine-tuning"]
    unit: str | None = None
    preprocessing_noise: float | None = None
    calibration_noise: float | None = None


@dataclasses.dataclass(frozen=True)
class EpsilonBound:
    """A measured lower bound on ε, and the highest that an audit of this size could give."""

    value: float
    ceiling: float


@dataclasses.dataclass(frozen=True)
class ArmResult:
    """One arm of a study: what it is, and what was measured on its models.

    Attributes:
        settings: Every setting that the arm used, under the names that `entangle.arm` takes.
        checkpoints: The folder of its models, within the workdir.
        signals: The folder of their signals.
        cost_epochs: What one of its models costs, in epochs of plain training.
        forgetting_epochs: The part of that cost which it takes to forget, if it does.
        series: The name in `config.arms`, if the arm is one point of a sweep.
        point: The values that set it apart within that series.
        error: Why it has no figures, if it failed.
        utility: Such as `test_accuracy`.
        leakage: By group of records, each attack's rates.
        worst: By group of records, the highest rates over the attacks.
        by_class: The same within each class. The intervals all hold at once. A class that is too
            small to measure is only in `data.class_sizes`.
        by_column: The same by column, for each of its values.
        shadow_threshold: By group and attack, the rates at a threshold set on shadows alone.
        learned: Whether it clearly beat a constant prediction. Early results do not say.
        white_box_gain: By group, the best attack with the weights minus the best without.
        attributes: By column in `audit.sensitive`, the balanced accuracy of guessing its value.
        extraction: By `GREEDY` and each of `TRIES`, the share of the texts that come out.
        models: In a search, on how many models it was last measured.
        cost: In a search, the utility that it loses against the baseline.
        second_cost: The same for the second measure, if there is one.
        leak: In a search, its worst-case AUC, unless it cost too much to be attacked.
    """

    role: Role
    settings: Json = dataclasses.field(default_factory=dict)
    checkpoints: str | None = None
    signals: str | None = None
    cost_epochs: float | None = None
    series: str | None = None
    point: Json = dataclasses.field(default_factory=dict)
    trains_on_reference: bool = False
    privacy: Guarantee | None = None
    error: str | None = None
    utility: Intervals = dataclasses.field(default_factory=dict)
    leakage: dict[str, dict[str, Rates]] = dataclasses.field(default_factory=dict)
    worst: dict[str, Rates] = dataclasses.field(default_factory=dict)
    by_class: dict[str, Rates] = dataclasses.field(default_factory=dict)
    by_column: dict[str, dict[str, Rates]] = dataclasses.field(default_factory=dict)
    shadow_threshold: dict[str, dict[str, OperatingPoint]] | None = None
    learned: bool | None = None
    white_box_gain: dict[str, Rates] = dataclasses.field(default_factory=dict)
    epsilon_lower_bound: EpsilonBound | None = None
    models: int | None = None
    cost: Interval | None = None
    second_cost: Interval | None = None
    leak: Interval | None = None
    forgetting_epochs: float | None = None
    attributes: dict[str, Recovery] = dataclasses.field(default_factory=dict)
    extraction: dict[str, Recovery] = dataclasses.field(default_factory=dict)

    @property
    def subgroups(self) -> dict[tuple[str, str], Rates]:
        """`by_class` and `by_column` together, by column and value."""
        columns = {CLASS_COLUMN: self.by_class, **self.by_column}
        return {
            (column, value): rates
            for column, by_value in columns.items()
            for value, rates in by_value.items()
        }

    @property
    def most_exposed(self) -> tuple[str, str] | None:
        """The subgroup with the highest AUC among those far worse off than the average, if any."""
        average = self.worst[RECORDS].auc
        aucs = {
            subgroup: rates.auc.value
            for subgroup, rates in self.subgroups.items()
            if rates.auc.low > average.high and rates.auc.value >= average.value + FAR_WORSE
        }
        return max(aucs, key=aucs.__getitem__, default=None)

    @property
    def largest_cost(self) -> float:
        """In a search, the estimate of the larger of its costs."""
        return max(cost.value for cost in (self.cost, self.second_cost) if cost)

    @property
    def hides_start(self) -> bool:
        """Whether the attacks that need its initial weights count only under `KNOWN_START`."""
        return self.leakage.get(KNOWN_START, {}).keys() > self.leakage[RECORDS].keys()

    @property
    def procedure(self) -> str | None:
        """Such as `rewind`. A model that was trained elsewhere has none."""
        return self.settings.get("procedure")

    @property
    def rate(self) -> float | None:
        """The share of the weights that it resets."""
        return self.settings.get("rate")

    @property
    def defense(self) -> str | None:
        """The name of the defense that it trains with."""
        return self.settings.get("defense")

    @property
    def epochs(self) -> int | None:
        """How long its own training is."""
        return self.settings.get("epochs")

    @property
    def rewinds(self) -> bool:
        """Whether it sets any weights back to their initial values."""
        return self.procedure == "rewind" and bool(self.rate)

    @property
    def is_undefended(self) -> bool:
        """Whether it is the base model, with no defense and no settings of its own."""
        return self.settings == {"procedure": "base"}

    @property
    def varies_strength(self) -> bool:
        """Whether its series varies a defense's strength, and not the mask."""
        of_mask: tuple[str, ...] = ("rate", "score", "train", "to_epoch", "distance", "granularity")
        of_mask += ("repeats", "start_from", "reset")
        return bool(self.point) and not any(key.startswith(of_mask) for key in self.point)

    def has(self, **settings: object) -> bool:
        """Whether it used these settings."""
        return settings.items() <= self.settings.items()


@dataclasses.dataclass(frozen=True)
class Difference:
    """One arm minus another on the same models and records: utility, and worst cases by group.

    Attributes:
        worst_group_auc: The difference in the highest AUC of any group or subgroup.
    """

    utility: Intervals
    leakage: dict[str, Rates]
    worst_group_auc: Interval | None = None


@dataclasses.dataclass(frozen=True)
class EqualUtility:
    """A series' least AUC at equal utility, and the candidate series' minus that."""

    auc: Interval | None
    gap: Interval | None = None


@dataclasses.dataclass(frozen=True)
class Layer:
    """The size of an array of weights, and how many of them are critical."""

    weights: int
    critical: Interval


@dataclasses.dataclass(frozen=True)
class Entanglement:
    """`entanglement_statistics` averaged over models, and where the critical weights lie.

    Attributes:
        by_kind: The same statistics for each kind of layer.
        rate: The share of the weights that count as critical.
        ranked_by: The score that chose them, unless it is the privacy score.
    """

    statistics: Intervals
    by_kind: dict[str, Intervals]
    rate: float
    layers: dict[str, Layer]
    ranked_by: str | None = None

    @property
    def by_layer(self) -> dict[str, tuple[float, int]]:
        """Each layer's mean number of critical weights and its size, bias and kernel together."""
        layers: dict[str, tuple[float, int]] = {}
        for path, array in self.layers.items():
            name = path.rpartition("/")[0] or path
            critical, size = layers.get(name, (0.0, 0))
            layers[name] = critical + array.critical.value, size + array.weights
        return layers


_Arm = Annotated[ArmResult, *_inlined(ArmResult, "utility", by_group="leakage")]
_Difference = Annotated[Difference, *_inlined(Difference, "utility", by_group="leakage")]
_Entanglement = Annotated[Entanglement, *_inlined(Entanglement, "statistics")]


@dataclasses.dataclass(frozen=True)
class Reliability:
    """A classifier's mean probability and how often it came true, for each tenth of the records.

    Attributes:
        of_class: The rarer of two classes. With more, each probability is the predicted class's.
        recall: The share of that class's records for which it is predicted.
        neglected: Of more classes, how many are predicted for under a twentieth of their records.
    """

    predicted: list[float]
    observed: list[Interval]
    of_class: str | None = None
    recall: Interval | None = None
    neglected: int = 0


@dataclasses.dataclass(frozen=True)
class Search:
    """A search for the least leaky arm within a budget of utility.

    Attributes:
        choice: The arm that it picked, before that was tried on fresh models.
        worst_group: Whether it went by the most exposed subgroup, and not by the average.
        max_auc: The highest AUC that it allowed, if it had such a limit.
        most_useful: Its baseline, if it chose that too.
        reliability: That of the baseline and the choice, on the fresh models.
    """

    budget: float
    candidates: dict[str, _Arm]
    choice: str | None
    worst_group: bool = False
    max_auc: float | None = None
    most_useful: str | None = None
    reliability: dict[str, Reliability] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataSummary:
    """What was audited. An audit of outputs knows only the fields without a default.

    Attributes:
        notes: What was dropped, filled or converted in reading.
        warnings: Every doubt about the input.
        notices: Both of those, each with its code.
        people: How many people the pool's records belong to, if that is known.
        class_sizes: How many ordinary records of the pool each class has.
        subgroup_sizes: The same for the values of the columns in `audit.by`.
        fingerprint: A hash of the records as they were read, to tell whether two audits share them.
        names: Those of the columns and the classes, which the fingerprint leaves out.
    """

    source: str
    kind: str | None = None
    records: int | None = None
    shape: list[int] | None = None
    classes: int
    pool: int
    reference: int | None = None
    test: int | None = None
    canaries: int
    duplicates: int | None = None
    notes: list[str]
    warnings: list[str]
    notices: list[Notice] = dataclasses.field(default_factory=list)
    people: int | None = None
    class_sizes: dict[str, int] = dataclasses.field(default_factory=dict)
    subgroup_sizes: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)
    fingerprint: str | None = None
    names: list[str] | None = None

    @property
    def sizes_by_column(self) -> dict[str, dict[str, int]]:
        """How many records each subgroup has, by column. The label's column comes first."""
        return {CLASS_COLUMN: self.class_sizes, **self.subgroup_sizes}


@dataclasses.dataclass(frozen=True)
class OneModel:
    """What sets apart the audit of one given model.

    Attributes:
        members: How many of the audited records it trained on.
        shadows: How many models of the same recipe the attacks could compare it with.
        blind: The AUC of a classifier that sees the records and never the model.
        offline: Whether it has shadows, but only those that did not train on a record served.
        skips_output_defense: Whether its users get altered outputs, and the raw ones were attacked.
        name: The name of its folder or file, if it was given as one.
    """

    members: int
    non_members: int
    shadows: int
    blind: Interval
    offline: bool = False
    skips_output_defense: bool = False
    name: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class AuditSummary:
    """How it was audited.

    Attributes:
        skipped: The default attacks that could not run, each with the reason.
        candidates: If the canaries are planted secrets, how many others each is ranked among.
        one_model: Set if one given model was audited, and not a recipe.
        seeds: If several seeds are pooled, which. `models` and the sizes of the data's sets are
            then those of each seed, and an arm's folders are those of the first.
        sensitive: The columns whose values an attacker tried to infer.
        max_auc: In a study of one arm, any limit on the AUC of its most exposed group.
    """

    models: int
    targets: int
    paired: bool
    weights: int | None = None
    attacks: list[str]
    skipped: dict[str, str]
    resamples: int
    candidates: int | None = None
    one_model: OneModel | None = None
    seeds: list[int] = dataclasses.field(default_factory=list)
    sensitive: dict[str, Guessing] = dataclasses.field(default_factory=dict)
    max_auc: float | None = None


@dataclasses.dataclass(frozen=True)
class Headline:
    """The figure that verdicts rest on: a group of records, and one of `METRICS`."""

    group: str
    metric: str

    def metric_on(self, group: str) -> str:
        """The metric by which arms are compared on a group."""
        return self.metric if group == self.group else AUC


@dataclasses.dataclass(frozen=True)
class Figures:
    """What an audit found for one model, or for one arm's models.

    Attributes:
        records: How many records a model trained on.
        worst: By group of records, the highest rates over the attacks.
        worst_subgroup_auc: The highest AUC of any class or other subgroup that was measured.
    """

    records: int
    utility: Intervals
    worst: dict[str, Rates]
    worst_subgroup_auc: Interval | None = None
    attributes: dict[str, Recovery] = dataclasses.field(default_factory=dict)
    extraction: dict[str, Recovery] = dataclasses.field(default_factory=dict)

    @staticmethod
    def of(records: int, arm: ArmResult) -> "Figures":
        """Takes them from an arm's result."""
        aucs = (rates.auc for rates in arm.subgroups.values())
        highest = max(aucs, key=lambda auc: auc.value, default=None)
        return Figures(records, arm.utility, arm.worst, highest, arm.attributes, arm.extraction)


@dataclasses.dataclass(frozen=True)
class ShippedModel:
    """The model that was last shipped from a study.

    Attributes:
        name: Begins the checksum in its `serving.json`. An outside estimator has its `fingerprint`.
        fingerprint: That of the data that it was made from.
        held_out: As in `Shipped`.
        figures: Its own, if it was audited.
        attacks: Those that it faced.
        doubts: The codes of the warnings about it, and of any reasons why its audit was blind.
        erased: How many people, or without `data.group` records, were erased before it was made.
    """

    name: str
    arm: str
    fingerprint: str
    held_out: float
    figures: Figures | None = None
    attacks: list[str] = dataclasses.field(default_factory=list)
    audit: OneModel | None = None
    doubts: list[str] = dataclasses.field(default_factory=list)
    erased: int = 0


@dataclasses.dataclass(frozen=True)
class Results:
    """All that `results.json` holds.

    Attributes:
        utility: The measure of utility that verdicts use, such as `test_accuracy`.
        comparisons: By arm and then by the arm that is subtracted from it.
        equal_utility: By series.
        scenarios: What scenarios add, as JSON. Each reads its own keys.
        chosen: After a search, its choice if fresh models confirmed it.
        second_utility: A measure that verdicts and budgets hold too, if any.
        constant: Each measure of utility for a prediction that ignores the inputs.
    """

    data: DataSummary
    audit: AuditSummary
    utility: str
    headline: Headline
    arms: dict[str, _Arm]
    comparisons: dict[str, dict[str, _Difference]]
    equal_utility: dict[str, EqualUtility]
    entanglement: _Entanglement | None = None
    scenarios: Json = dataclasses.field(default_factory=dict)
    frontier: Search | None = None
    chosen: str | None = None
    second_utility: str | None = None
    constant: Intervals = dataclasses.field(default_factory=dict)
    shipped: ShippedModel | None = None

    @property
    def measured(self) -> dict[str, ArmResult]:
        """The arms that have figures."""
        return {name: arm for name, arm in self.arms.items() if not arm.error}

    @property
    def all_arms(self) -> dict[str, ArmResult]:
        """The arms, and any further candidates of a search."""
        return (self.frontier.candidates if self.frontier else {}) | self.arms

    @property
    def failures(self) -> list[str]:
        """Why each arm without figures has none, a search's candidates included."""
        return [arm.error for arm in self.all_arms.values() if arm.error]

    @property
    def singles(self) -> dict[str, ArmResult]:
        """The arms that have figures and belong to no series."""
        return {name: arm for name, arm in self.measured.items() if not arm.series}

    @property
    def series(self) -> dict[str, list[ArmResult]]:
        """The measured arms of each series, in the config's order."""
        series: dict[str, list[ArmResult]] = {}
        for arm in self.measured.values():
            if arm.series:
                series.setdefault(arm.series, []).append(arm)
        return series

    @property
    def baseline(self) -> str | None:
        """The name of the arm that the others are compared with, if it has figures."""
        return first_with_role(self.singles, Role.BASELINE)

    @property
    def candidate(self) -> str | None:
        """The name of the arm that the verdict is about, if it has figures."""
        return first_with_role(self.singles, Role.CANDIDATE)

    @property
    def candidate_series(self) -> str | None:
        """The name of the series that the others are compared with at equal utility."""
        return first_with_role({n: arms[0] for n, arms in self.series.items()}, Role.CANDIDATE)

    @property
    def utilities(self) -> list[str]:
        """The measure of utility that verdicts use, and the one that is held beside it, if any."""
        return [key for key in (self.utility, self.second_utility) if key]

    def unmeasured(self, name: str) -> list[tuple[str, str]]:
        """The subgroups that have no figures in an arm: too small, or past the most in a column."""
        measured = self.arms[name].subgroups
        sizes = self.data.sizes_by_column
        subgroups = ((column, value) for column in sizes for value in sizes[column])
        return [subgroup for subgroup in subgroups if subgroup not in measured]

    def attacks_on(self, names: Iterable[str]) -> list[str]:
        """The attacks that ran on any of these arms. `audit.attacks` has all that were planned."""
        groups = (rates for name in names for rates in self.arms[name].leakage.values())
        attacks = (attack.removesuffix(REVERSED) for rates in groups for attack in rates)
        return list(dict.fromkeys(attacks))

    def to_json(self) -> Json:
        """The content of `results.json`."""
        content = {"format": FORMAT, **_as_json(self, pydantic.TypeAdapter(_Results))}
        return content | {"chosen": self.chosen} if self.frontier else content

    @staticmethod
    def from_json(content: Json) -> "Results":
        """Reads the content of a `results.json` from any release."""

        def with_roles(arms: Json) -> Json:
            return {
                name: {"role": default_role(arm.get("series", name), is_series="series" in arm)}
                | arm
                for name, arm in arms.items()
            }

        # Early results have no roles and no warnings.
        content = content | {"arms": with_roles(content["arms"])}
        content["data"] = {"warnings": []} | content["data"]
        content.pop("format", None)
        search = content.get("frontier")
        if search:
            content["frontier"] = search | {"candidates": with_roles(search["candidates"])}
        return pydantic.TypeAdapter(_Results).validate_python(content)


_Results = Annotated[Results, *_inlined(Results, "scenarios")]


@dataclasses.dataclass(frozen=True)
class LeakageChange:
    """One model's worst-case leakage by group, before and after a defense, on the same records.

    Attributes:
        by_column: For each value of the columns in `audit.by`, the leakage before and after. It
            names values of the data, and so is never published.
        doubts: The codes of the warnings about the audit's input. Some make it blind.
        attributes: An arm's field of that name, before and after.
        extraction: Likewise.
    """

    audit: OneModel
    before: dict[str, Rates]
    after: dict[str, Rates]
    change: dict[str, Rates]
    by_column: dict[str, dict[str, tuple[Rates, Rates]]] = dataclasses.field(default_factory=dict)
    doubts: list[str] = dataclasses.field(default_factory=list)
    attributes: dict[str, tuple[Recovery, Recovery]] = dataclasses.field(default_factory=dict)
    extraction: dict[str, tuple[Recovery, Recovery]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Protected:
    """What `protect.json` says about one defended model.

    Attributes:
        records: The sizes of the sets.
        masked: How many of the `weights` were reset.
        before: Utility before the defense, such as `test_accuracy`.
        classes: The name of each of the model's outputs, for a classifier.
        encoding: How a table's columns became the model's inputs.
        target: For a regression, a prediction is the model's output times `scale`, plus `mean`.
        leakage: What an audit of this one model found, if there were the records for one.
        inputs_fingerprint: As in `Shipped`, if it has `held_out_rows`.
        held_out_rows: As in `Shipped`, if a share of the data was held out.
    """

    format: int
    arm: str
    settings: Json
    privacy: Guarantee | None
    records: dict[str, int]
    weights: int
    masked: int
    before: Intervals
    after: Intervals
    change: Intervals
    cautions: list[str]
    classes: list[str] | None
    encoding: list[Json]
    config: Json
    versions: dict[str, str]
    target: dict[str, float] | None = None
    leakage: LeakageChange | None = None
    inputs_fingerprint: str | None = None
    held_out_rows: list[int] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shipped:
    """All that is known of a model that was trained by a study's recipe, as in `ship.json`.

    Attributes:
        differences: How it differs from the audited models, as sentences.
        fingerprint: That of the study's data.
        held_out: The share of the study's pool that it never trained on.
        records: The sizes of the sets.
        audited: The study's figures for the arm.
        measured: Its own, if enough records were held out.
        audit: How its own were measured.
        inputs_fingerprint: That of the same data, as this model reads it.
        held_out_rows: The held-out records' indices in the data, unless the seed gives them.
    """

    format: int
    arm: str
    settings: Json
    privacy: Guarantee | None
    differences: list[str]
    cautions: list[str]
    fingerprint: str
    held_out: float
    records: dict[str, int]
    audited: Figures
    measured: Figures | None = None
    audit: OneModel | None = None
    inputs_fingerprint: str | None = None
    held_out_rows: list[int] | None = None
    config: Json
    versions: dict[str, str]


def first_with_role(arms: dict[str, ArmResult], role: Role) -> str | None:
    """The name of the first of some arms that has a role."""
    return next((name for name, arm in arms.items() if arm.role == role), None)


def as_json(result: object) -> Json:
    """A dataclass as plain dictionaries and lists."""
    return _as_json(result, pydantic.TypeAdapter(type(result)))


def _as_json(result: object, adapter: pydantic.TypeAdapter[object]) -> Json:
    return adapter.dump_python(result, mode="json", by_alias=True, exclude_defaults=True)
