import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from entangle.audit import splits
from entangle.audit.splits import Assignment, in_pairs


@given(st.integers(0, 2**31 - 1), st.integers(60, 300))
def test_sets_are_disjoint_and_have_the_sizes_asked_for(seed, records):
    found = splits.split(seed, records, 0.6, 10, None, 7)
    assert sorted(np.r_[found.pool, found.reference, found.test]) == list(range(records))
    assert (len(found.reference), found.is_canary.sum(), len(found.pool) % 2) == (10, 7, 0)


@given(st.integers(0, 2**31 - 1), st.integers(10, 50))
def test_pairs_are_complements_and_more_models_change_none(seed, half):
    membership = in_pairs(seed, np.arange(6), 2 * half)
    assert (membership[::2] != membership[1::2]).all()
    assert set(membership.sum(1)) == {half}
    assert (in_pairs(seed, np.array([3, 4]), 2 * half) == membership[3:5]).all()


def test_twins_are_found():
    assert splits.has_twin(np.array([[1, 2], [2, 1], [1, 2]])).tolist() == [True, False, True]


def test_no_model_knows_the_validation_records_and_half_know_each_audited_one():
    roles = Assignment(seed=0, pool=20, reference=50, validation=10)
    assert roles.known(np.arange(6)).sum(0).tolist() == [3] * 10 + [6] * 30 + [0] * 10


@pytest.mark.parametrize(
    ("records", "pool", "expected"),
    [(1000, 0.6, [60, 20, 20]), (50, 0.6, [30, 10, 10]), (1000, 500, [500, 20, 20])],
)
def test_shares_are_of_the_sample_and_a_count_may_exceed_it(records, pool, expected):
    found = splits.split(0, records, pool, 0.2, None, 0, sample=100)
    assert [len(found.pool), len(found.reference), len(found.test)] == expected
    assert found.pool.max() > records / 2
