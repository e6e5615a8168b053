import numpy as np
import pytest
from scipy import stats

from entangle import attacks
from entangle.attacks.design import membership_of
from entangle.attacks.signals import Signals
from entangle.audit import leakage
from entangle.audit.leakage import Auditor, Exposure
from entangle.audit.splits import in_pairs

DESIGN = membership_of(in_pairs(0, np.arange(32), 500))


def rates(models, shift=0.0):
    membership = in_pairs(0, np.arange(models), 2000)
    signals = 2.0 * membership + np.random.RandomState(0).randn(models, 2000)
    signals[:2] += shift
    auditor = Auditor(membership_of(membership), {"records": np.ones(2000, bool)}, 0, 100)
    return leakage.from_shadows(auditor, Signals(signals[..., None], np.zeros(2000)), ["lira"])


def test_shadows_like_the_target_give_the_rates_of_a_gaussian_shift():
    found = rates(32)["records"]["lira"]
    assert found.fpr.value == pytest.approx(0.01, abs=0.001)
    # A little under the best possible, since each record's means are estimated.
    assert 0.28 < found.tpr.value < stats.norm.sf(stats.norm.isf(0.01) - 2)


def test_a_target_unlike_its_shadows_misses_the_aim():
    assert rates(8, shift=2)["records"]["lira"].fpr.value > 0.015
    # That is the shift's doing. Its own interval cannot show it, since it rests on one pair.
    assert rates(8)["records"]["lira"].fpr.high < 0.015


def test_one_pair_of_shadows_cannot_set_a_threshold():
    assert rates(4) == {}


def test_the_threshold_lets_exactly_one_percent_of_the_shadows_non_members_through():
    membership = in_pairs(0, np.arange(8), 2000)
    signals = 2.0 * membership + np.random.RandomState(0).randn(8, 2000)

    def outside_pair(target, models):
        return [model for model in models if model // 2 != target // 2]

    def lira(target, models):
        shadows = outside_pair(target, models)
        return attacks.lira(signals[target], signals[shadows], membership[shadows])

    flagged = np.zeros_like(membership)
    for target in range(8):
        shadows = outside_pair(target, range(8))
        others = np.concatenate([lira(each, shadows)[~membership[each]] for each in shadows])
        flagged[target] = lira(target, range(8)) > np.sort(others)[-61]  # 60 of 6,000 lie above.
    found = rates(8)["records"]["lira"]
    assert found.fpr.value == pytest.approx(flagged[~membership].mean())
    assert found.tpr.value == pytest.approx(flagged[membership].mean())


def exposure(seed, gaps):
    noise = np.random.RandomState(seed).normal(size=DESIGN.is_member.shape)
    return Exposure.measure(7 + 5 * (noise + gaps * DESIGN.is_member)[..., None], DESIGN)


def test_exposure_is_the_gap_in_standard_deviations():
    assert abs(exposure(0, 2.0).value.mean() - 2) < 0.08


def test_only_a_real_rise_is_flagged():
    gaps = np.where(np.arange(500) < 3, 8.0, 1.0)
    assert exposure(1, gaps).rose_from(exposure(0, 1.0))[:3].all()
    # With no real rise, 5% of audits may flag something; 6 of 40 would be one chance in 70.
    false_alarms = [exposure(s, 1.0).rose_from(exposure(s + 40, 1.0)).any() for s in range(40)]
    assert sum(false_alarms) < 6


def test_all_records_up_to_the_last_one_under_its_benjamini_hochberg_limit_are_flagged():
    # In order, the limits are 0.01, 0.02, ..., 0.05. The third smallest is the last within its own.
    p_values = np.array([0.045, 0.015, 0.5, 0.028, 0.019])
    # Over two pairs, the changes t - 1 and t + 1 have the t statistic t.
    change = stats.t.isf(p_values, 1) + np.array([[-1], [1]])
    after, before = Exposure(change.mean(0), change), Exposure(np.zeros(5), np.zeros((2, 5)))
    assert after.rose_from(before).tolist() == [False, True, False, True, True]
