"""False alarms of the attacks, and of the final verdict in experiments/false_alarms.py."""

import functools
import runpy

import numpy as np
import pytest
from scipy import stats

from entangle.attacks import suite
from entangle.attacks.design import IN, membership_of, sides_of
from entangle.attacks.signals import Signals
from entangle.audit.leakage import Auditor
from entangle.audit.splits import in_pairs
from entangle.measure.evidence import ArmEvidence, Viewpoint
from entangle.measure.measures import Measures
from entangle.results import ArmResult, Role

MODELS, RECORDS, RUNS = 8, 400, 20
ATTACKS = "loss", "lira", "lira_offline", "rmia", "rmia_offline"
CHANCE = {"auc": 0.5, "tpr@0.01": 0.01}
DESIGNS = {
    "paired": lambda rng: in_pairs(int(rng.integers(999)), np.arange(MODELS), RECORDS),
    "coin flip": lambda rng: rng.random((MODELS, RECORDS)) < 0.5,
    "fixed count": lambda rng: rng.random((MODELS, RECORDS)).argsort(0) < MODELS // 2,
    "unequal": lambda rng: rng.random((MODELS, RECORDS)) < np.linspace(0.2, 0.8, MODELS)[:, None],
}


def simulated(design, seed, leak=0.0):
    """Later models are more confident, of members and non-members alike."""
    rng = np.random.default_rng(seed)
    membership, total = DESIGNS[design](rng), RECORDS + 100
    values = 2 + rng.normal(size=total) + rng.normal(size=(MODELS, total))
    values[:, :RECORDS] += leak * membership
    values = (np.linspace(0.5, 3, MODELS)[:, None] * values)[..., None]
    labels = np.zeros(total, int)
    signals = Signals(values[:, :RECORDS], labels[:RECORDS], values[:, RECORDS:], labels[RECORDS:])
    return Auditor(
        membership_of(membership), {"records": np.ones(RECORDS, bool)}, seed, 100
    ), signals


@functools.cache
def audits(design, leak=0.0, runs=RUNS):
    cases = (simulated(design, seed, leak) for seed in range(runs))
    return [auditor.leakage(signals, suite.named(ATTACKS))["records"] for auditor, signals in cases]


def alarms(found, metric):
    return np.mean([each.worst[metric].interval().low > CHANCE[metric] for each in found])


@pytest.mark.parametrize("design", DESIGNS)
def test_with_no_leak_each_attack_is_at_chance_and_alarms_are_rare(design):
    for metric in CHANCE:
        assert alarms(audits(design), metric) <= 0.05
    for attack in ATTACKS:
        mean = np.mean([each.attacks[attack]["auc"].value for each in audits(design)])
        assert mean == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("design", DESIGNS)
def test_a_modest_leak_is_still_found(design):
    assert alarms(audits(design, leak=0.5, runs=4), "auc") == 1


@pytest.fixture(scope="module")
def experiment(root):
    return runpy.run_path(str(root / "experiments/false_alarms.py"))


@pytest.mark.slow
def test_the_final_verdict_finds_no_leak_in_noise_and_finds_one_in_a_group(experiment):
    def count(function, name):
        design = experiment["DESIGNS"][name]
        return np.sum([experiment[function](seed, design) for seed in range(40)], axis=0)

    for name in ("one_50_of_550", "one_small_groups"):
        assert count("in_noise", name).max() <= 2
    assert count("with_a_leak", "one")[0] >= 32


@pytest.mark.parametrize("members", [9, 10])
def test_a_group_needs_ten_on_each_side_and_a_perfect_auc_keeps_a_range(members):
    is_member = np.r_[np.arange(40) < members, np.arange(40) < 20][None]
    classes = {"": np.arange(80) // 40}
    auditor = Auditor(membership_of(is_member), {"records": np.ones(80, bool)}, 0, 100, classes)
    signals = Signals(is_member[..., None].astype(float), np.zeros(80, int))
    evidence = ArmEvidence(Viewpoint(auditor, signals, suite.named(["loss"])), {}, learned=True)
    by_class = Measures.of(evidence).added_to(ArmResult(Role.CONTROL)).by_class
    assert list(by_class) == (["0", "1"] if members == 10 else ["1"])
    # Wilson's bound for all heads is n / (n + z²). Mann and Whitney's variance gives the n.
    tosses = 0.25 / (41 / (12 * 20 * 20))
    z = stats.norm.isf(0.025 / len(by_class))
    assert by_class["1"].auc.low == pytest.approx(tosses / (tosses + z**2))


def test_flagging_one_whole_model_gains_nothing_in_an_unequal_design():
    auditor, _ = simulated("unequal", 0)
    membership = auditor.design.is_member
    last_model = np.broadcast_to(np.arange(MODELS)[:, None] == MODELS - 1, membership.shape)
    for side in (membership, ~membership):
        assert auditor.rate(last_model, side).value == pytest.approx(1 / MODELS)


def test_any_shadow_may_be_the_one_that_is_dropped():
    is_in = np.random.default_rng(0).random((8, 4000)).argsort(0)[:7] < 4
    sides = sides_of(is_in)
    assert set(sides.sum(1).ravel()) == {3}
    assert not (sides[IN] & ~is_in).any()
    np.testing.assert_allclose(1 - sides.any(0).mean(1), 1 / 7, atol=0.02)
