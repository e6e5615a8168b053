"""The table of attacks, each run on every target of an audit."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import numpy as np
from scipy import special

from entangle.attacks import combined, joint, likelihood_ratio, robust_mia
from entangle.attacks.shadows import Design
from entangle.attacks.signals import Signals
from entangle.errors import UsageError, choose

#: Groups of targets, each with its `[targets, records]` scores.
Scored = Iterator[tuple[np.ndarray, np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Attack:
    """One row of the table.

    Attributes:
        run: Scores every target.
        shadows: How many shadows it needs on each side that it reads.
        targets: How many models with both members and non-members it needs.
        online: Whether it reads IN shadows too.
        population: Whether it needs a population.
        extra: The further signal that it needs, if any.
        optional: Other signals that it takes where they are.
        learns: Whether it is fitted, and so can learn any pattern in who is a member.
        default: Whether it runs unasked where the input supports it.
    """

    run: Callable[[Signals, Design], Scored]
    shadows: int = 1
    targets: int = 1
    online: bool = True
    population: bool = False
    extra: str | None = None
    optional: tuple[str, ...] = ()
    learns: bool = False
    default: bool = True


def _loss(signals: Signals, design: Design) -> Scored:
    yield design.targets, signals.records[design.targets].mean(-1, dtype=np.float64)


def _lira(
    signals: Signals, design: Design, online: bool = True, variance: str = "shrunk"
) -> Scored:
    for group, moments in design.moments(signals.records):
        scores = likelihood_ratio.score(
            signals.records[group], moments, online=online, variance=variance
        )
        yield group, scores


def _lira_on(extra: str) -> Attack:
    def run(signals: Signals, design: Design) -> Scored:
        return _lira(dataclasses.replace(signals, records=signals.extras[extra]), design)

    return Attack(run, extra=extra)


def _as_it_is(extra: str) -> Attack:
    def run(signals: Signals, design: Design) -> Scored:
        return _loss(dataclasses.replace(signals, records=signals.extras[extra]), design)

    return Attack(run, shadows=0, extra=extra)


def _rmia(signals: Signals, design: Design, online: bool = True) -> Scored:
    others = np.asarray(signals.population, np.float64)
    confidence = special.expit(others)
    for group, moments in design.moments(special.expit(signals.records, dtype=np.float64)):
        expected = confidence[design.shadows(group)].mean(0)
        ours = signals.records[group].astype(np.float64)
        ratios = robust_mia.log_ratios(ours, moments, others[group], expected, online=online)
        yield group, np.stack([robust_mia.score(*target) for target in zip(*ratios, strict=True)])


def _combined_with(*extras: str) -> Attack:
    """It needs the first of these signals, and takes the others where they are."""

    def run(signals: Signals, design: Design) -> Scored:
        return combined.scores(signals, design, [name for name in extras if name in signals.extras])

    return Attack(run, shadows=2, targets=5, extra=extras[0], optional=extras[1:], learns=True)


def _joint_on(*extras: str) -> Attack:
    """Likewise."""

    def run(signals: Signals, design: Design) -> Scored:
        found = [signals.extras[name] for name in extras if name in signals.extras]
        # With augmentation, the further queries are of the mirror image.
        values = np.concatenate([*found, signals.records[..., 1:]], axis=-1)
        return joint.scores(values, signals.labels, design)

    return Attack(run, shadows=2, targets=5, extra=extras[0], optional=extras[1:], learns=True)


ATTACKS: dict[str, Attack] = {
    "loss": Attack(_loss, shadows=0),
    "lira": Attack(_lira),
    "lira_offline": Attack(functools.partial(_lira, online=False), online=False),
    "lira_record": Attack(functools.partial(_lira, variance="record"), shadows=2, default=False),
    "lira_global": Attack(functools.partial(_lira, variance="global"), default=False),
    "rmia": Attack(_rmia, population=True),
    "rmia_offline": Attack(functools.partial(_rmia, online=False), online=False, population=True),
    "combined": Attack(combined.scores, shadows=2, targets=5, learns=True),
    "swapped": _lira_on("swapped"),
    "blended": _lira_on("blended"),
    "surrogate": _lira_on("surrogate"),
    "joint": _joint_on("own", "surrogate", "kernel", "swapped", "blended", "shifted"),
    "joint_kernel": _joint_on("kernel", "own"),
    "combined_probes": _combined_with("dent", "misfit", "spread", "shifted"),
    "lira_released": _lira_on("released"),
    "label_only": _lira_on("label_only"),
    "white_gradient": _lira_on("gradient"),
    "white_refit": _lira_on("refit"),
    "white_combined": _combined_with("gradient", "refit"),
    "zlib": _as_it_is("zlib"),
    "reference": _as_it_is("against_initial"),
    "min_k": _as_it_is("min_k"),
    "min_k_plus": _as_it_is("min_k_plus"),
}


def run(name: str, signals: Signals, design: Design) -> np.ndarray:
    """`[targets, records]` scores of one attack, in the order of `design.targets`."""
    scores = np.empty((len(design.targets), signals.records.shape[1]))
    for group, values in ATTACKS[name].run(signals, design):
        scores[np.searchsorted(design.targets, group)] = values
    return scores


def applicable(names: Sequence[str], extras: Collection[str]) -> list[str]:
    """Those of some attacks whose further signal is there."""
    return [name for name in names if ATTACKS[name].extra in (None, *extras)]


def signals_for(names: Iterable[str]) -> set[str]:
    """The further signals that some attacks read."""
    rows = (choose("attack", name, ATTACKS) for name in names)
    return {signal for row in rows for signal in (row.extra, *row.optional) if signal}


def select(
    asked: Sequence[str] | None, design: Design, *, has_population: bool, extras: Iterable[str] = ()
) -> tuple[list[str], dict[str, str]]:
    """The attacks to run, and why the other default ones cannot.

    An attack that was asked for by name is never skipped: it raises instead.
    """
    design.shadows(design.groups[0])  # Too high a limit is an error, never a reason to skip.
    known = {None, *extras}
    defaults = [name for name, row in ATTACKS.items() if row.default and row.extra in known]
    chosen, skipped = [], {}
    for name in asked or defaults:
        attack = choose("attack", name, ATTACKS)
        try:
            if attack.population and not has_population:
                raise UsageError(
                    f"{name} needs a population. Add population_logits and population_labels."
                )
            if attack.extra not in known:
                raise UsageError(
                    f"{name} does not apply to this kind of model, or needs inputs or queries that "
                    "this audit does not have. Leave it out."
                )
            if attack.shadows:
                design.require(name, online=attack.online, each=attack.shadows)
            if len(design.targets) < attack.targets:
                raise UsageError(
                    f"{name} needs {attack.targets} models that have both members and non-members, "
                    f"and there are {len(design.targets)}. Train more models."
                )
            if attack.learns and not design.independent:
                raise UsageError(
                    f"{name} needs models in complementary pairs, or members drawn freely from all "
                    "records. Here it would learn the design and not the leak."
                )
        except UsageError as error:
            if asked:
                raise
            skipped[name] = str(error)
        else:
            chosen.append(name)
    return chosen, skipped
