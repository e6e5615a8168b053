"""Chooses the attacks of an audit, and runs one on every target."""

import contextlib
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from entangle.attacks.base import Attack, FunctionAttack, Needs
from entangle.attacks.combined import Combined, Influence, Joint
from entangle.attacks.design import Membership
from entangle.attacks.likelihood_ratio import RMIA, LiRA
from entangle.attacks.signals import KKT, SPAN, SUBSPACE, Signals
from entangle.attacks.threshold import Threshold
from entangle.components import distinct_labels
from entangle.errors import UsageError, choose, running_users_code

#: Attacks by the names under which they are reported.
Attacks = Mapping[str, Attack]

_PROBES = "dent", "misfit", "spread", "shifted"
#: The names by which a config or a flag can choose ours. An attack needs no entry here to be used.
ATTACKS: dict[str, Attack] = {
    "loss": Threshold(),
    "lira": LiRA(),
    "lira_offline": LiRA(online=False),
    "lira_record": LiRA(variance="record"),
    "lira_global": LiRA(variance="global"),
    "rmia": RMIA(),
    "rmia_offline": RMIA(online=False),
    "combined": Combined(),
    "lira_residual": LiRA(signal="residual"),
    "swapped": LiRA(signal="swapped"),
    "blended": LiRA(signal="blended"),
    "surrogate": LiRA(signal="surrogate"),
    "joint": Joint(("own", "surrogate", "kernel", "swapped", "blended", "shifted")),
    "joint_kernel": Joint(("kernel", "own")),
    "combined_probes": Combined(_PROBES),
    "influence": Influence(_PROBES),
    "lira_released": LiRA(signal="released"),
    "label_only": LiRA(signal="label_only"),
    "white_gradient": LiRA(signal="gradient"),
    "white_refit": LiRA(signal="refit"),
    "white_combined": Combined(("gradient", "refit")),
    "white_kkt": LiRA(signal=KKT[0]),
    "white_kkt_combined": Combined(KKT),
    "white_subspace": Combined((SUBSPACE, *KKT)),
    "white_span": LiRA(signal=SPAN),
    "white_span_combined": Combined((SPAN, KKT[1])),
    "zlib": Threshold("zlib"),
    "reference": Threshold("against_initial"),
    "min_k": Threshold("min_k"),
    "min_k_plus": Threshold("min_k_plus"),
    "whole_loss": Threshold("whole_loss"),
    "whole_reference": Threshold("whole_against_initial"),
    "wbc": Threshold("windows"),
    "ez_mia": Threshold("error_zone"),
}
#: In a list of attacks, this stands for all that run when none is named.
DEFAULT = "default"
_ONLY_BY_NAME = ("lira_record", "lira_global")


def defaults(asked: Collection[object] | None) -> dict[str, Attack]:
    """Returns the attacks that run where they can, and are skipped where they cannot."""
    if asked and DEFAULT not in asked:
        return {}
    return {name: attack for name, attack in ATTACKS.items() if name not in _ONLY_BY_NAME}


def without_shadows() -> dict[str, Attack]:
    """Returns the attacks that take one model's signal as the score."""
    return {name: attack for name, attack in ATTACKS.items() if isinstance(attack, Threshold)}


def named(asked: Iterable[object] | None) -> dict[str, Attack]:
    """Returns the attacks that were asked for one by one: as names, functions or values."""
    listed = [item for item in asked or () if item != DEFAULT]
    attacks = {}
    for name, item in zip(distinct_labels(listed), listed, strict=True):
        if isinstance(item, str):
            attacks[name] = choose("attack", item, ATTACKS)
        elif name in ATTACKS:
            raise UsageError(f"Your attack {name} has the name of one of ours. Rename it.")
        elif not callable(item):
            raise UsageError(
                f"{item!r} is no attack. Give a name, a function or an entangle.Attack."
            )
        else:
            with _errors_naming(name):
                item = item() if isinstance(item, type) else item
            attacks[name] = item if isinstance(item, Attack) else FunctionAttack(item)
    return attacks


def select(
    asked: Collection[object] | None,
    design: Membership,
    *,
    has_population: bool,
    extras: Collection[str] = (),
) -> tuple[dict[str, Attack], dict[str, str]]:
    """Returns the attacks to run, and why the other default ones cannot.

    An attack that was asked for by itself is never skipped: it raises instead.
    """
    design.shadows(design.groups[0])  # Too high a limit is an error, never a reason to skip.
    required = named(asked)
    for name, attack in required.items():
        _require(name, attack.needs, design, has_population, extras)
    return feasible(applicable(defaults(asked), extras) | required, design, extras, has_population)


def feasible(
    attacks: Attacks, design: Membership, extras: Collection[str], has_population: bool = True
) -> tuple[dict[str, Attack], dict[str, str]]:
    """Returns the attacks that a design allows, and why it bars the rest."""
    chosen = {}
    skipped = {}
    for name, attack in applicable(attacks, extras).items():
        try:
            _require(name, attack.needs, design, has_population, extras)
        except UsageError as error:
            skipped[name] = str(error)
        else:
            chosen[name] = attack
    return chosen, skipped


def applicable(attacks: Attacks, extras: Collection[str]) -> dict[str, Attack]:
    """Keeps the attacks whose further signal is there."""
    return {name: attack for name, attack in attacks.items() if _has_signal(attack.needs, extras)}


def signals_for(attacks: Attacks) -> set[str]:
    """Returns the further signals that some attacks read."""
    return {signal for attack in attacks.values() for signal in attack.needs.signals}


def run(
    name: str, signals: Signals, design: Membership, attack: Attack | None = None
) -> np.ndarray:
    """Returns `[targets, records]` scores. Without an `attack`, it runs ours of that name."""
    scores = np.empty((len(design.targets), signals.records.shape[1]))
    with _errors_naming(name):
        for group, values in (attack or ATTACKS[name]).score_all(signals, design):
            _check_shape(name, values, signals)
            scores[np.searchsorted(design.targets, group)] = values
    if np.isnan(scores).any():
        raise UsageError(
            f"The attack {name} gave NaN for {np.isnan(scores).any(0).sum():,} records. Look in it "
            "for a division by zero or the mean of no values, or leave it out."
        )
    return scores


def rehearse(attacks: Attacks, signals: Signals, design: Membership) -> None:
    """Tries users' attacks on one target, so that a mistake shows before anything trains."""
    for name, attack in attacks.items():
        if name not in ATTACKS and not attack.needs.signals:
            with _errors_naming(name), np.errstate(all="ignore"):
                _check_shape(name, next(attack.score_all(signals, design))[1], signals)


def _errors_naming(name: str) -> contextlib.AbstractContextManager[None]:
    remedy = "It takes one argument, `given`, and returns one score for each record."
    return running_users_code(f"The attack {name}", remedy)


def _check_shape(name: str, scores: np.ndarray, signals: Signals) -> None:
    expected = signals.records.shape[1:2]
    if scores.shape[1:] != expected:
        raise UsageError(
            f"The attack {name} returned the shape {scores.shape[1:]}, not {expected}. Return one "
            "score for each record, as in given.target."
        )


def _has_signal(needs: Needs, extras: Collection[str]) -> bool:
    return not needs.signals or needs.signals[0] in extras


def _require(
    name: str, needs: Needs, design: Membership, has_population: bool, extras: Collection[str]
) -> None:
    if needs.population and not has_population:
        raise UsageError(f"{name} needs a population. Add population_logits and population_labels.")
    if not _has_signal(needs, extras):
        raise UsageError(
            f"{name} does not apply to this kind of model, or needs inputs or queries that this "
            "audit does not have. Leave it out."
        )
    if needs.shadows:
        design.require(name, online=needs.online, at_least=needs.shadows)
    if len(design.two_sided) < needs.targets:
        raise UsageError(
            f"{name} needs {needs.targets} models that have both members and non-members, and "
            f"there are {len(design.two_sided)}. Train more models."
        )
    if needs.independent and not design.independent:
        raise UsageError(
            f"{name} needs models in complementary pairs, or members drawn freely from all "
            "records. Here it would learn the design and not the leak."
        )
