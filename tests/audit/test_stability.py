import numpy as np
import pytest

from entangle.scenarios.mask_stability import Migration


def test_migration_takes_each_share_of_its_own_scores_total():
    # The scores total 10 and then 20. Of the two highest, only the 4 stays among them, as a 6.
    before = {"a": np.array([4.0, 1.0]), "b": np.array([3.0, 2.0])}
    after = {"a": np.array([6.0, 10.0]), "b": np.array([1.0, 3.0])}
    shares = Migration(2)(None, None, None, before, after)
    expected = {
        "still_critical": 1 / 2,
        "share_before": (4 + 3) / 10,
        "share_after": (6 + 1) / 20,
        "share_of_new": (6 + 10) / 20,
    }
    assert {name: float(value) for name, value in shares.items()} == pytest.approx(expected)
