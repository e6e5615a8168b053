"""Pooled, rounded and noisy preprocessing."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from entangle import UsageError
from entangle.data.encoder import Notes
from entangle.data.statistics import Coarse, Noise, Noisy, Statistics, Unpooled
from entangle.data.tables import read_table
from entangle.data.tables.encoder import TableEncoder
from entangle.defenses import accounting
from entangle.messages import notes_among


@pytest.fixture
def jobs(tmp_path):
    """3 people are nurses, 2 are clerks, and one each, with many rows, a judge and a "Nurse"."""
    rows = ["nurse"] * 6 + ["clerk"] * 4 + ["judge"] * 6 + ["Nurse"] * 4
    people = [*"aabbcc", *"ddee", *"ffffff", *"gggg"]
    table = pd.DataFrame({"who": people, "job": rows, "size": [1, 3] * 10, "label": [0, 1] * 10})
    table["name"] = "Person " + table.who
    table.to_csv(tmp_path / "jobs.csv", index=False)
    return tmp_path / "jobs.csv"


def test_a_category_is_kept_by_its_people_and_the_rest_share_the_zeros(jobs):
    dataset = read_table(jobs, group="who", statistics=Statistics(2))
    assert [column["name"] for column in dataset.encoding] == ["job", "size"]
    assert dataset.encoding[0]["categories"] == ["clerk", "nurse"]
    expected = [[0, 1]] * 6 + [[1, 0]] * 4 + [[0, 0]] * 6 + [[0, 1]] * 4
    assert dataset.inputs[:, :2].tolist() == expected
    assert notes_among(dataset.notices) == [
        "Column 'job': categories (2 inputs, 1 other spelling merged, "
        "1 rare value pooled as none).",
        "Column 'name': left out (too few people hold its values, by data.min_people).",
    ]


def test_without_people_rows_are_counted(jobs):
    dataset = read_table(jobs, statistics=Statistics(5), drop=("who", "name"))
    assert dataset.encoding[0]["categories"] == ["judge", "nurse"]
    assert dataset.inputs.shape == (20, 3)


def test_a_checkpoints_encoding_keeps_every_category_and_tells_the_rare_ones(jobs):
    dataset = read_table(
        jobs, group="who", statistics=Unpooled(2), drop=("name",), infer_types=False
    )
    assert dataset.encoding[0]["categories"] == ["clerk", "judge", "Nurse", "nurse"]
    assert dataset.rare == {"job": {"judge", "Nurse"}, "name": {f"Person {p}" for p in "abcdefg"}}


@pytest.mark.parametrize(("drop", "message"), [("label", "data.label"), ("nmae", "'name'")])
def test_a_mistake_in_what_to_drop_is_named(jobs, drop, message):
    with pytest.raises(UsageError, match=message):
        read_table(jobs, drop=(drop,))


@pytest.mark.parametrize("statistics", [Statistics(2), Coarse(2), Noisy(2, Noise(1e-3, 9, 1, 1))])
def test_training_held_out_files_and_prediction_read_a_row_alike(jobs, statistics):
    dataset = read_table(jobs, group="who", statistics=statistics)
    encoder = TableEncoder(dataset.encoding, dataset.layout)
    np.testing.assert_array_equal(next(encoder.read(jobs, Notes(), jobs)).inputs, dataset.inputs)
    np.testing.assert_array_equal(
        read_table(jobs, encoding=dataset.encoding).inputs, dataset.inputs
    )


@given(st.integers(0, 999), st.floats(-1e6, 1e6), st.floats(1e-3, 1e5))
def test_rounded_scaling_is_near_the_exact_one_and_few_values_can_change_it(seed, center, spread):
    values = np.random.RandomState(seed).normal(center, spread, 500)
    fill, mean, scale, _ = Coarse(10).scaling(values, None, True)
    assert abs(mean - values.mean()) <= values.std() / 4 >= abs(fill - np.median(values))
    assert 0.8 < scale / values.std() < 1.25
    others = (np.r_[value, values[1:]] for value in np.linspace(values.min(), values.max(), 50))
    assert len({Coarse(10).scaling(each, None, True) for each in others}) <= 4


def test_numbers_that_few_people_have_are_left_out():
    values = np.r_[np.full(12, 7.31), np.full(88, np.nan)]
    people = np.arange(100) // 4
    assert Coarse(10).scaling(values, people, True) is None
    assert Coarse(3).scaling(values, people, True) == (7.31, 7.31, 1, None)


def test_a_bin_shows_as_often_as_the_gaussian_says_and_a_person_counts_once():
    """The threshold is 10 + 2 × 5. The last category has 500 rows, of 9 people."""
    sizes = [15, 20, 25, 9]
    runs = 2000
    people = np.r_[np.arange(60), 60 + np.arange(500) % 9]
    codes = np.repeat(range(4), [15, 20, 25, 500])
    noisy = Noisy(10, Noise(5, runs, 1, 2))
    shown = [noisy.categories("abcd", codes, people) for _ in range(runs)]
    rates = [np.mean([name in each for each in shown]) for name in "abcd"]
    assert rates[:3] == pytest.approx(stats.norm.sf(20, sizes[:3], 5), abs=0.035)
    assert rates[3] == 0
    with pytest.raises(AssertionError, match="would not cover"):
        noisy.categories("abcd", codes, people)


def test_the_noise_multiplier_adds_up_all_that_was_taken():
    noisy = Noisy(10, Noise(on_columns=6, histograms=9, on_totals=4, deviations=5))
    noisy.sizes(100, np.arange(100) // 2)
    noisy.class_sizes(np.arange(100) % 2, None, 2)
    assert noisy.noise_multiplier == pytest.approx((9 / 6**2 + 3 / 4**2) ** -0.5)


def test_the_sizes_get_their_noise():
    noisy = Noisy(10, Noise(1, 0, 20, 5))
    records, people = np.array([noisy.sizes(6000, np.arange(6000) // 2) for _ in range(300)]).T
    assert (people.mean(), people.std()) == pytest.approx((3000, 20), abs=4)
    np.testing.assert_allclose(records, 2 * people)


def test_the_thresholds_stay_within_their_share_of_delta():
    noise = accounting.preprocessing_noise(1.0, 1e-5, 30)
    assert (30 + 3) * stats.norm.sf(noise.deviations) == pytest.approx(1e-5 / 4)


@pytest.mark.parametrize(("center", "spread"), [(45, 11), (140, 3), (-0.02, 0.005), (0, 1000)])
def test_noisy_scaling_finds_the_center_and_the_scale(center, spread):
    values = np.random.RandomState(0).normal(center, spread, 20_000)
    noisy = Noisy(10, accounting.preprocessing_noise(1.0, 1e-5, 30))
    _, mean, scale, _ = noisy.scaling(values, None, True)
    assert abs(mean - center) < spread / 2
    assert 0.6 < scale / spread < 1.6


def test_with_no_bin_a_column_stays_only_if_enough_people_have_filled_it_in():
    noisy = Noisy(10, Noise(1, 4, 1, 5))
    thin = 2.0 ** np.arange(40)
    assert noisy.scaling(thin, None, True) == (0, 0, 1, 5)
    assert noisy.scaling(np.r_[thin[:3], np.full(40, np.nan)], None, True) is None


def test_one_persons_extreme_number_leaves_no_trace_and_cannot_swamp_the_input(tmp_path):
    table = pd.DataFrame({"flag": [0, 1] * 500 + ["$1000000"], "label": [0, 1] * 500 + [0]})
    table.to_csv(tmp_path / "t.csv", index=False)
    dataset = read_table(tmp_path / "t.csv", statistics=Noisy(10, Noise(5, 2, 1, 5)))
    [column] = dataset.encoding
    assert (column["mean"], column["scale"], column["symbol"]) == (0, 1, "any")
    assert dataset.inputs[-3:, 0].tolist() == [0, 1, 5]
