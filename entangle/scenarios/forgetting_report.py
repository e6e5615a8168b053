"""Judges each arm on the records that it was to forget, against retraining, and words that."""

import enum
import functools

from entangle import files
from entangle.measure.assessment import assess, beats_guessing, direction, is_above
from entangle.measure.findings import Findings
from entangle.report import canvas, cautions, plots, wording
from entangle.report.additions import NONE, Additions, Answer, Section
from entangle.report.canvas import Plot
from entangle.report.plots import Quantity
from entangle.report.wording import Group, Table
from entangle.results import AUC, PEOPLE, RECORDS, ArmResult, Rates, Results
from entangle.scenarios.forgetting import FORGOTTEN, FORGOTTEN_PEOPLE
from entangle.stats.intervals import Interval

#: An arm matches retraining only if its AUC is shown to be under this.
MOST_AUC = 0.6
_GROUPS = {
    FORGOTTEN: Group("forgotten records", "forgotten {}"),
    FORGOTTEN_PEOPLE: Group("forgotten people", "forgotten {} by person"),
}
_BOTH_MODELS = (
    "Whoever holds the models from before and after can compare them to learn who was removed, "
    "even after retraining. That was not tested, so withdraw the earlier model."
)
_NOTE = (
    "An AUC is how often the strongest attack tells a record that was trained on from one that was "
    "never seen, and guessing gives 50. On forgotten records, an attacker may also reverse a "
    "guess, know the initial weights, or fine-tune the model first. The best of so many attacks is "
    "a little above 50 by luck, even after retraining. Epochs are the cost of forgetting."
)


class Status(enum.Enum):
    """What the audit shows about one arm's forgotten records."""

    LEAKS = enum.auto()
    #: It has no clear leak, and is shown to be under both `MOST_AUC` and no forgetting at all.
    MATCHES = enum.auto()
    NOT_DETERMINED = enum.auto()


def retrained(results: Results) -> str | None:
    """Names the arm that trains the base model again without the records, if it has figures."""
    exact = {"procedure": "base", "forget": True}
    return next((name for name, arm in results.singles.items() if arm.settings == exact), None)


def with_comparisons(findings: Findings) -> Findings:
    """Adds each arm's paired difference from retraining."""
    yardstick = retrained(findings.results)
    if not yardstick:
        return findings
    comparisons = dict(findings.results.comparisons)
    for name, measures in findings.measured.items():
        if name != yardstick:
            difference = measures.minus(findings.measured[yardstick])
            comparisons[name] = comparisons.get(name, {}) | {yardstick: difference}
    return findings.with_results(comparisons=comparisons)


def status(results: Results, name: str) -> Status:
    """An arm needs evidence to be said to leak, and evidence to be said to match retraining."""
    if _leaks(results, name):
        return Status.LEAKS
    judged = assess(results, only=name)
    if _lacking_control(results) or judged.blindness or not judged.is_useful(name):
        return Status.NOT_DETERMINED
    # Luck raises retraining's worst case, so the upper end of a difference from it is too low.
    pairs = zip(
        _worst(results.arms[name]), _worst(results.arms[_unchanged(results) or ""]), strict=True
    )
    is_low = all(own.auc.high < MOST_AUC and is_above(before.auc, own.auc) for own, before in pairs)
    return Status.MATCHES if is_low else Status.NOT_DETERMINED


def additions(results: Results) -> Additions:
    """The answer of a study that has records to forget."""
    if not any(FORGOTTEN in arm.worst for arm in results.measured.values()):
        return NONE
    methods = [name for name, arm in results.measured.items() if name != retrained(results)]
    statuses = {name: status(results, name) for name in methods}
    section = Section(
        "Who forgot the records?",
        _table(results),
        _NOTE,
        functools.partial(_plot, results),
        "Lower is better. The bars are 95% intervals, and the dotted line is guessing. The cost "
        "leaves out the training of the model that has to forget.",
        name="forgetting",
    )
    answer = Answer(
        "This audit asks which methods make a model forget some of its training records.",
        _action(results, statuses),
        [*_reasons(results, statuses), _BOTH_MODELS],
        section,
        "Here the ordinary records are the retained ones, which say nothing about forgetting.",
    )
    notes = []
    if any(arm.procedure == "estimator" for arm in results.measured.values()):
        notes.append("An outside estimator is not kept, and so faces no relearning attack.")
    return Additions(groups=_GROUPS, cautions=tuple(notes), answer=answer)


def _unchanged(results: Results) -> str | None:
    return next((name for name, arm in results.singles.items() if arm.is_undefended), None)


def _worst(arm: ArmResult) -> list[Rates]:
    return [arm.worst[group] for group in _GROUPS if group in arm.worst]


def _excess(results: Results, name: str) -> list[Rates]:
    """An arm's worst cases minus those of retraining, whose luck is as great."""
    difference = results.comparisons.get(name, {}).get(retrained(results) or "")
    return [difference.leakage[g] for g in _GROUPS if g in difference.leakage] if difference else []


def _leaks(results: Results, name: str) -> bool:
    worst = _worst(results.arms[name])
    if not all(rates.is_resolved for rates in worst):
        return False
    changes = (
        each for rates in _excess(results, name) for each in (rates.auc, rates.tpr_at_1_percent)
    )
    return any(map(beats_guessing, worst)) or any(direction(change) > 0 for change in changes)


def _lacking_control(results: Results) -> str:
    """Says why no arm can be shown to have forgotten, if the controls do not allow it."""
    yardstick = retrained(results)
    unchanged = _unchanged(results)
    if not (yardstick and unchanged):
        return (
            "No method can be cleared without figures for two controls: arm('base'), which "
            "forgets nothing, and arm('base', forget=True), which retrains."
        )
    if _leaks(results, yardstick):
        return "The attacks beat guessing even after retraining. Run again with another seed."
    if not _leaks(results, unchanged):
        return (
            "The attacks did not find these records even in the model that forgot nothing, so "
            "they cannot clear a method. Raise audit.forget or audit.models."
        )
    return ""


def _utility_change(results: Results, name: str) -> Interval | None:
    return results.comparisons[name][retrained(results) or ""].utility[results.utility]


def _action(results: Results, statuses: dict[str, Status]) -> str:
    measure = wording.utility(results).measure
    worse = 1 if measure.is_error else -1
    matching = [name for name, each in statuses.items() if each is Status.MATCHES]
    usable = [name for name in matching if direction(_utility_change(results, name)) != worse]
    if usable:
        names = wording.listing([wording.quoted_arm(name) for name in usable])
        return f"Retrain if you can. If you cannot, {names} came close to it under these attacks."
    return f"Retrain without the records. Nothing else was shown to forget at equal {measure.name}."


def _reasons(results: Results, statuses: dict[str, Status]) -> list[str]:
    def listed(wanted: Status) -> str:
        names = (name for name, each in statuses.items() if each is wanted)
        is_match = wanted is Status.MATCHES
        return wording.listing([_described(results, name, with_utility=is_match) for name in names])

    yardstick = retrained(results)
    sentences = ["Each figure is an attacker's AUC on the forgotten records. Guessing gives 50."]
    if yardstick:
        sentences.append(f"The yardstick is retraining, {_described(results, yardstick)}.")
    openings = {
        Status.LEAKS: "The records can still be recognized with",
        Status.MATCHES: f"No leak is clear, and the AUC is under {100 * MOST_AUC:.0f}, with",
        Status.NOT_DETERMINED: "Whether they are forgotten is not determined with",
    }
    sentences += [
        f"{openings[each]} {listed(each)}." for each in Status if each in statuses.values()
    ]
    sentences += filter(None, [_lacking_control(results)])
    sentences += cautions.why_blind(assess(results).blindness, results)
    rises = {
        name: against[results.baseline].leakage[RECORDS].auc
        for name, against in results.comparisons.items()
        if results.baseline in against
    }
    exposed = [
        f"{wording.quoted_arm(name)} ({wording.points(rise)} points)"
        for name, rise in rises.items()
        if direction(rise) > 0
    ]
    if exposed:
        sentences.append(f"On the retained records, the AUC rose with {wording.listing(exposed)}.")
    return sentences


def _described(results: Results, name: str, *, with_utility: bool = False) -> str:
    """An arm with its AUCs, and if asked, any clear change in utility from retraining."""
    aucs = (wording.percent(rates.auc) for rates in _worst(results.arms[name]))
    text = ", and by person ".join(aucs)
    change = _utility_change(results, name) if with_utility else None
    if change and direction(change):
        measure = wording.utility(results).measure
        text += f", {measure.amount(change)} {measure.comparative(is_higher=change.value > 0)}"
    return f"{wording.quoted_arm(name)} ({text})"


def _table(results: Results) -> Table:
    utility = wording.utility(results)
    labels = {group: words.label(AUC) for group, words in _GROUPS.items()}
    labels |= {RECORDS: "retained AUC", PEOPLE: "retained AUC by person"}
    groups = [group for group in labels if group in next(iter(results.measured.values())).worst]
    rows = []
    for name, arm in results.measured.items():
        aucs = (wording.percent(arm.worst[group].auc) for group in groups)
        cost = "" if arm.forgetting_epochs is None else f"{arm.forgetting_epochs:.3g}"
        value = utility.measure.value(arm.utility[utility.key])
        rows.append([files.without_folders(name), *aucs, value, cost])
    return Table(["arm", *(f"{labels[g]} %" for g in groups), utility.label, "epochs"], rows)


def _plot(results: Results) -> Plot:
    """Leakage on the forgotten records against utility, and against what forgetting costs."""

    def cost(arm: ArmResult) -> Interval | None:
        epochs = arm.forgetting_epochs or 0
        return None if arm.cost_epochs is None else Interval(epochs, epochs, epochs)

    # All of a person's records together give away more than one does.
    group = FORGOTTEN if results.data.people is None else FORGOTTEN_PEOPLE
    leakage = Quantity.leakage(group, AUC, _GROUPS[group])
    prices = (
        Quantity.utility(wording.utility(results)),
        Quantity("cost of forgetting (epochs)", cost, 1),
    )
    lines = {name: [arm] for name, arm in results.singles.items()} | results.series
    styles = canvas.arm_styles(results)
    plot = Plot(len(prices))
    for axes, across in zip(plot.axes, prices, strict=True):
        for name, arms in lines.items():
            plots.crosses(axes, arms, across, leakage, label=name, **styles[name])
        axes.axhline(100 * canvas.GUESSING[AUC], color="#888888", ls=":")
    return plot
