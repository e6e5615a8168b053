"""The contract that every row of the attack table keeps."""

import dataclasses

import numpy as np
import pytest

from entangle import UsageError, attacks, metrics
from entangle.attacks import suite
from entangle.attacks.design import membership_of
from entangle.attacks.signals import Signals
from entangle.audit.splits import in_pairs
from entangle.stats.intervals import Resamples
from entangle.stats.ranking import Ranking, Sides

pytestmark = pytest.mark.slow

PAIRED = in_pairs(0, np.arange(8), 300)
# Each record is in exactly half of the models, but no two models are complements.
FIXED_TOTAL = np.random.RandomState(0).rand(8, 300).argsort(0) < 4
INDEPENDENT = np.random.RandomState(0).rand(8, 300) < 0.5
EXTRAS = sorted(suite.signals_for(suite.ATTACKS))
# A probe gives φ and the label's logit.
PROBES = {"own", "surrogate", "kernel", "swapped", "blended", "shifted"}

every_attack = pytest.mark.parametrize("name", suite.ATTACKS)
every_design = pytest.mark.parametrize(
    "membership", [PAIRED, FIXED_TOTAL, INDEPENDENT], ids=["paired", "fixed", "independent"]
)


def simulate(membership, leak, scale=1.0):
    rng = np.random.RandomState(1)
    records = rng.normal(size=300) + rng.normal(size=(8, 300)) + leak * membership
    records, population = scale * records[..., None], scale * rng.normal(size=(8, 100, 1))
    labels = np.arange(300) % 3
    extras = {
        name: records + 0.3 * scale * rng.normal(size=(8, 300, 1 + (name in PROBES)))
        for name in EXTRAS
        if name != "logits"
    }
    extras["logits"] = records * np.eye(3)[labels] / 3
    return Signals(records, labels, population, labels[:100], extras, np.eye(300))


def tables(signals):
    return [signals.records, *signals.extras.values()]


@every_attack
@every_design
def test_a_leak_is_found(name, membership):
    assert (
        metrics.auc(suite.run(name, simulate(membership, 3), membership_of(membership)), membership)
        > 0.8
    )


@every_attack
@every_design
def test_made_up_membership_gives_chance(name, membership):
    design = membership_of(membership)
    scores = suite.run(name, simulate(membership, 0), design)
    sides = Sides(Resamples.draw(0, design.units, 300, 200), membership)
    figure = Ranking(sides, scores).auc().interval()
    assert figure.low < 0.5 < figure.high


@every_attack
def test_scores_ignore_the_membership_of_the_target_and_its_partner(name):
    signals, shuffled = simulate(PAIRED, 1), PAIRED.copy()
    shuffled[2:4] = PAIRED[2:4, np.random.RandomState(2).permutation(300)]
    before, after = (suite.run(name, signals, membership_of(m))[2:4] for m in (PAIRED, shuffled))
    np.testing.assert_array_equal(before, after)


@every_attack
def test_extreme_and_unanimous_signals_give_finite_scores(name):
    signals = simulate(PAIRED, 1, scale=2e4)
    for table in tables(signals):
        table[:, 0], table[:, 1], table[2:, 2] = 2e4, -2e4, 0
    assert np.isfinite(suite.run(name, signals, membership_of(PAIRED))).all()
    for table in tables(signals):
        table[:] = 0
    assert np.isfinite(suite.run(name, signals, membership_of(PAIRED))).all()


@every_design
@pytest.mark.parametrize("online", [True, False])
def test_the_suite_agrees_with_the_public_functions(membership, online):
    signals, design, suffix = (
        simulate(membership, 1),
        membership_of(membership),
        "_offline" * (not online),
    )
    lira, rmia = (suite.run(name + suffix, signals, design) for name in ("lira", "rmia"))
    for target in range(8):
        rest = np.arange(8) // 2 != target // 2 if membership is PAIRED else np.arange(8) != target
        ours = signals.records[target], signals.records[rest], membership[rest]
        population = signals.population[target], signals.population[rest]
        np.testing.assert_allclose(lira[target], attacks.lira(*ours, online=online), atol=1e-9)
        np.testing.assert_allclose(rmia[target], attacks.rmia(*ours, *population, online=online))


def test_a_fixed_total_does_not_give_membership_away():
    # With unequal counts, the side with fewer shadows has the noisier mean, which shows.
    membership = np.random.RandomState(0).rand(6, 40_000).argsort(0) < 3
    noise = np.random.RandomState(1).normal(size=(6, 40_000, 1))
    scores = suite.run(
        "lira_record", Signals(noise, np.zeros(40_000, int)), membership_of(membership)
    )
    assert metrics.auc(scores, membership) == pytest.approx(0.5, abs=0.006)


def test_asking_for_more_shadows_than_exist_gives_both_counts():
    with pytest.raises(UsageError, match="254 shadow models, but the 4 models"):
        suite.select(None, membership_of(PAIRED[:4], limit=254), has_population=True)


def test_an_attack_asked_for_by_name_is_never_skipped():
    with pytest.raises(UsageError, match="has 0 IN and 0 OUT"):
        suite.select(["lira"], membership_of(PAIRED[:2]), has_population=True)


@every_attack
def test_scores_ignore_the_partners_signals(name):
    signals = simulate(PAIRED, 1)
    before = suite.run(name, signals, membership_of(PAIRED))[2]
    signals.population[3] = 0
    for table in tables(signals):
        table[3] = table[3, ::-1] + 5
    np.testing.assert_array_equal(suite.run(name, signals, membership_of(PAIRED))[2], before)


@pytest.mark.parametrize("name", [name for name, row in suite.ATTACKS.items() if row.needs.signals])
def test_an_attack_runs_on_the_one_signal_that_it_needs_and_is_refused_without_it(name):
    signals, design, extra = (
        simulate(PAIRED, 3),
        membership_of(PAIRED),
        suite.ATTACKS[name].needs.signals[0],
    )
    only = Signals(0 * signals.records, signals.labels, extras={extra: signals.extras[extra]})
    only = dataclasses.replace(only, inputs=signals.inputs)
    assert name in suite.select(None, design, has_population=False, extras=[extra])[0]
    assert metrics.auc(suite.run(name, only, design), PAIRED) > 0.8
    with pytest.raises(UsageError, match="needs inputs or queries"):
        suite.select([name], design, has_population=True, extras=set(EXTRAS) - {extra})


def test_the_combined_attack_sees_through_a_models_bias_toward_a_class():
    signals = simulate(PAIRED, 1.5)
    bias = 3 * np.random.RandomState(3).normal(size=(8, 3, 1))
    signals.records[:] += bias[:, signals.labels]
    signals.population[:] += bias[:, signals.population_labels]
    lira, both = (
        metrics.auc(suite.run(n, signals, membership_of(PAIRED)), PAIRED)
        for n in ("lira", "combined")
    )
    assert lira < 0.66 < 0.75 < both


@pytest.mark.parametrize("scale", [0.01, 30.0])
def test_with_six_models_the_combined_attack_keeps_up_with_lira_at_any_scale(scale):
    # Each stand-in has one IN and one OUT shadow, and so no spread of its own to measure.
    signals, six = simulate(PAIRED, 1.5, scale), PAIRED[:6]
    signals = Signals(signals.records[:6], signals.labels)
    lira, both = (
        metrics.auc(suite.run(n, signals, membership_of(six)), six) for n in ("lira", "combined")
    )
    assert both > lira - 0.02


def test_a_limit_gives_each_target_exactly_that_many_shadows():
    signals = simulate(PAIRED, 1)
    found = suite.run("lira", signals, membership_of(PAIRED, limit=4))
    for target, shadows in ((0, [2, 3, 4, 5]), (3, [0, 1, 4, 5]), (7, [0, 1, 2, 3])):
        expected = attacks.lira(signals.records[target], signals.records[shadows], PAIRED[shadows])
        np.testing.assert_allclose(found[target], expected, atol=1e-9)
