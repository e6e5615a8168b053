import numpy as np
from scipy import stats

from entangle.audit.exposure import Exposure
from entangle.audit.membership import in_pairs, membership_of

DESIGN = membership_of(in_pairs(0, np.arange(32), 500))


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
