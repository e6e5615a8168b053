"""Several workdirs in one page and one table, with the ways in which their audits differ.

Their figures come from separate resamples, so differences between them have no paired intervals.
"""

from typing import NamedTuple

from entangle import files
from entangle.measure.assessment import Assessment, assess, is_above
from entangle.messages import counted
from entangle.report import advice, canvas, cautions, page, plots, terminal, verdict, wording
from entangle.report.additions import Additions
from entangle.report.plots import Quantity
from entangle.report.wording import Table
from entangle.results import AUC, RECORDS, TPR_AT_1_PERCENT, ArmResult, Results
from entangle.types import Json

NOT_PAIRED = (
    "Figures from different workdirs are not paired, so a difference counts only where the "
    "intervals do not overlap. An overlap does not show that two arms are alike."
)
#: A warning lists at most this many settings. The page's table has them all.
_MOST_LISTED = 5


class Workdir(NamedTuple):
    """What a finished workdir says about its audit.

    Attributes:
        name: The name of its folder.
        provenance: The content of its `config.json`.
    """

    name: str
    results: Results
    provenance: Json
    additions: Additions

    @property
    def assessment(self) -> Assessment:
        """The judgment on its results."""
        return assess(self.results)


#: What should be the same in audits that are compared, and why a difference matters.
_ASPECTS = {
    "data fingerprint": "These audits read different data.",
    "number of records": "A model that trains on fewer records tends to leak more.",
    "number of people": "Keeping each person's records together changes leakage.",
    "number of canaries": "Canaries change both leakage and utility.",
    "number of models": "Attacks get stronger with more models to learn from.",
    "set of attacks": "Leakage is the worst case over the attacks, so more of them find more.",
    "measure of utility": "Their figures for utility mean different things.",
    "measure of leakage": "Their verdicts rest on different figures.",
    "seed": "The seed chooses which records are audited, and which are for testing.",
}


def render(workdirs: list[Workdir]) -> str:
    """The comparison as a page of HTML. It holds no id and no record."""
    styles = canvas.styles([each.name for each in workdirs])
    with canvas.styled():
        tradeoff = _tradeoff(workdirs, styles)
    rows = [
        canvas.Row(f"{name} in {each.name}", arm.worst[RECORDS].auc, styles[each.name]["color"])
        for each in workdirs
        for name, arm in _main_arms(each.results).items()
    ]
    setups = [
        [name, *(values.get(each.name, "not recorded") for each in workdirs)]
        for name, values in (_aspects(workdirs) | _other_training(workdirs)).items()
    ]
    return page.fill(
        "comparison.html",
        workdirs=workdirs,
        warnings=warnings(workdirs),
        answer=answer(workdirs),
        not_paired=NOT_PAIRED,
        leakage=canvas.Chart("AUC on ordinary records, %", rows, canvas.GUESSING[AUC]),
        tradeoff=tradeoff,
        figures=table(workdirs, series=True),
        setups=Table(["", *(each.name for each in workdirs)], setups),
        advice=advice.advice,
    )


def text(workdirs: list[Workdir]) -> str:
    """The table, the warnings and the answer, as plain text."""
    shown = table(workdirs, series=False)
    hidden = len(table(workdirs, series=True).rows) - len(shown.rows)
    paragraphs = [f"The report also has the {counted(hidden, 'arm')} in series."] if hidden else []
    paragraphs += [f"Warning: {warning}" for warning in warnings(workdirs)]
    for each in workdirs:
        assessment = each.assessment
        action = advice.advice(assessment, each.additions).action
        sentences = [verdict.subject(assessment, each.additions), action]
        if each.additions.answer:
            sentences.append(each.additions.answer.scope)
        sentences += cautions.learning_doubts(assessment)
        if each.results.audit.one_model:
            sentences += cautions.of_one_model(each.results.audit.one_model)
        paragraphs.append(f"{each.name}: {' '.join(filter(None, sentences))}")
    return terminal.blocks([shown], [*paragraphs, " ".join(answer(workdirs)), NOT_PAIRED])


def warnings(workdirs: list[Workdir]) -> list[str]:
    """How the audits differ, and then any doubts about each one's input."""
    sentences = mismatches(workdirs)
    for each in workdirs:
        doubts = cautions.plain_doubts(each.assessment)
        if doubts:
            sentences.append(f"{each.name} has warnings of its own. {' '.join(doubts)}")
    return sentences


def mismatches(workdirs: list[Workdir]) -> list[str]:
    """A warning for each aspect that differs, for other training, and for unknown data."""
    sentences = [
        f"The {aspect} differs ({_who_has(values)}). {_ASPECTS[aspect]}"
        for aspect, values in _aspects(workdirs).items()
        if len(set(values.values())) > 1
    ]
    settings = [f"{name} ({_who_has(each)})" for name, each in _other_training(workdirs).items()]
    if settings[_MOST_LISTED:]:
        settings[_MOST_LISTED:] = [f"{len(settings) - _MOST_LISTED} more"]
    if settings:
        sentences.append(
            f"The training differs in {wording.listing(settings)}. Arms of the same name are then "
            "not the same method."
        )
    unknown = [each.name for each in workdirs if not each.results.data.fingerprint]
    if unknown:
        sentences.append(
            f"No data fingerprint is recorded in {wording.listing(unknown)}, so the data may "
            "differ. Running an audit again in its workdir records one."
        )
    return sentences


def answer(workdirs: list[Workdir]) -> list[str]:
    """Compares each workdir's best arm, or else its judged one, as far as their intervals allow."""
    aucs = {}
    left_out = []
    for each in workdirs:
        assessment = each.assessment
        name = assessment.best or assessment.arm
        if assessment.blindness:
            why = " ".join(cautions.why_blind(assessment.blindness, each.results))
            left_out.append(f"Not ranked, since its audit could miss a leak: {each.name}. {why}")
        elif name and assessment.is_useful(name):
            aucs[f"{name} in {each.name}"] = each.results.arms[name].worst[RECORDS].auc
        elif name:
            learning = verdict.LEARNING[assessment.learning[name]]
            left_out.append(f"Left out, since it {learning}: {name} in {each.name}.")
    if len(aucs) < 2:
        too_few = "Fewer than two workdirs have a useful arm to compare"
        return [f"{too_few}, so which leaks less is not determined.", *left_out]
    lowest, *others = sorted(aucs, key=lambda name: aucs[name].value)
    higher = [name for name in others if is_above(aucs[name], aucs[lowest])]
    close = [name for name in others if name not in higher]

    def listed(names: list[str]) -> str:
        return wording.listing([f"{name} at {wording.percent(aucs[name])}%" for name in names])

    sentences = [f"Of each audit's best or judged arm, the lowest AUC is for {listed([lowest])}."]
    if higher:
        sentences.append(f"It is clearly lower than for {listed(higher)}.")
    if close:
        sentences.append(f"It cannot be told apart from {listed(close)}.")
    if warnings(workdirs):
        sentences.append("What the warnings name may explain any difference.")
    return sentences + left_out


def table(workdirs: list[Workdir], *, series: bool) -> Table:
    """Each arm's utility and leakage. Without `series`, a sweep's points are left out."""
    labels = {wording.utility(each.results).label for each in workdirs}
    header = ["workdir: arm", next(iter(labels)) if len(labels) == 1 else "utility"]
    rows = []
    for each in workdirs:
        assessment = each.assessment
        utility = wording.utility(each.results)
        shown = each.results.measured if series else _main_arms(each.results)
        for name, arm in each.results.arms.items():
            title = f"{each.name}: {name}"
            if not assessment.is_useful(name):
                title += f" ({verdict.LEARNING[assessment.learning[name]]})"
            if arm.error:
                rows.append([title, "failed", "failed", "failed"])
            elif name in shown:
                value = utility.measure.value(arm.utility.get(utility.key))
                value = value if len(labels) == 1 else f"{utility.label} {value}"
                rates = (wording.percent(arm.worst[RECORDS][m]) for m in (AUC, TPR_AT_1_PERCENT))
                rows.append([title, value, *rates])
    return Table([*header, "AUC %", "TPR at 1% FPR, %"], rows)


def _aspects(workdirs: list[Workdir]) -> dict[str, dict[str, str]]:
    """For each of `_ASPECTS`, its value in each workdir that records it."""
    setups = {each.name: _setup(each) for each in workdirs}
    return {
        aspect: {name: setup[aspect] for name, setup in setups.items() if setup[aspect]}
        for aspect in _ASPECTS
    }


def _setup(workdir: Workdir) -> dict[str, str]:
    data = workdir.results.data
    audit = workdir.results.audit
    config = workdir.provenance["config"]
    sizes = {"audited": data.pool, "reference": data.reference, "test": data.test}
    shadows = config.get("audit", {}).get("shadows")
    models = f"{audit.models:,}"
    if audit.targets != audit.models:
        models += f", with {audit.targets:,} attacked"
    if shadows:
        models += f", with {shadows} shadows each"
    if audit.one_model:
        models = f"one given model, with {audit.one_model.shadows:,} shadows"
    return {
        "data fingerprint": data.fingerprint or "",
        "number of records": ", ".join(f"{n:,} {of}" for of, n in sizes.items() if n is not None),
        "number of people": f"{data.people:,}" if data.people else "not known",
        "number of canaries": f"{data.canaries:,}",
        "number of models": models,
        "set of attacks": ", ".join(sorted(audit.attacks)),
        "measure of utility": wording.utility(workdir.results).name,
        "measure of leakage": wording.headline(workdir.results),
        "seed": "" if config.get("seed") is None else str(config["seed"]),
    }


def _other_training(workdirs: list[Workdir]) -> dict[str, dict[str, str]]:
    """The same for the settings that differ: the config's, and those of arms of the same name."""
    settings: dict[str, dict[str, object]] = {}
    for each in (each for each in workdirs if each.results.data.records):  # Only studies train.
        for section in ("model", "train"):
            for key, value in (each.provenance["config"].get(section) or {}).items():
                settings.setdefault(f"{section}.{key}", {})[each.name] = value
    for name in dict.fromkeys(name for each in workdirs for name in each.results.arms):
        arms = {w.name: w.results.arms[name] for w in workdirs if name in w.results.arms}
        for key in dict.fromkeys(key for arm in arms.values() for key in arm.settings):
            settings[f"{name}'s {key}"] = {w: arm.settings.get(key) for w, arm in arms.items()}
    return {
        setting: {name: _as_text(value) for name, value in values.items()}
        for setting, values in settings.items()
        if any(value != next(iter(values.values())) for value in values.values())
    }


def _as_text(value: object) -> str:
    return "not set" if value in (None, "") else files.without_folders(str(value))


def _who_has(values: dict[str, str]) -> str:
    """Lists values with the workdirs that have them, as in `a and b: 7; c: 8`."""
    names: dict[str, list[str]] = {}
    for name, value in values.items():
        names.setdefault(value, []).append(name)
    return "; ".join(f"{wording.listing(each)}: {value}" for value, each in names.items())


def _main_arms(results: Results) -> dict[str, ArmResult]:
    """The arms that belong to no series, or all of a workdir that has only series."""
    return results.singles or results.measured


def _tradeoff(workdirs: list[Workdir], styles: dict[str, dict[str, str]]) -> canvas.Plot | None:
    """Utility against leakage, if all workdirs measure utility in the same way.

    Each single arm or series has a number, which the legend explains. A color is a workdir's.
    """
    measured = [each for each in workdirs if each.results.measured]
    if len({each.results.utility for each in measured}) != 1:
        return None
    utility = wording.utility(measured[0].results)
    across = Quantity.leakage(RECORDS, AUC)
    up = Quantity.utility(utility)
    plot = canvas.Plot()
    (axes,) = plot.axes
    lines: list[tuple[str, str, list[ArmResult]]] = []
    for each in measured:
        lines += [(each.name, name, [arm]) for name, arm in each.results.singles.items()]
        lines += [(each.name, name, arms) for name, arms in each.results.series.items()]
    markers = canvas.styles(list(dict.fromkeys(name for _, name, _ in lines)))
    for number, (workdir, name, arms) in enumerate(lines, 1):
        color = styles[workdir]["color"]
        label = f"{number}: {name} in {workdir}"
        marker = markers[name]["marker"]
        end = plots.crosses(axes, arms, across, up, label=label, color=color, marker=marker)[-1]
        plots.note(axes, str(number), end, color)
    axes.yaxis.set_inverted(utility.measure.is_error)
    return plot
