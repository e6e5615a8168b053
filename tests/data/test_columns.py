"""Dates, codes, limits, spellings and extreme values, in training tables and in new rows."""

import datetime
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import entangle
from entangle.audit import splits
from entangle.data import encoder as base
from entangle.data.statistics import Coarse, Noise, Noisy, Statistics
from entangle.data.tables import read_table
from entangle.data.tables.encoder import TableEncoder
from entangle.errors import UsageError
from entangle.plan import loading
from entangle.settings.config import Settings
from entangle.store import workdir

#: These are 19,725 and 19,753 days after 1970: their mean is 19,739, and their deviation 14.
DAYS = [datetime.datetime(2024, 1, 3), datetime.datetime(2024, 1, 31)] * 10
WEIGHTS = np.random.RandomState(0).normal(76, 11, 200).round(1)


def frame(cells, name="x"):
    return pd.DataFrame({name: list(cells), "label": np.arange(len(cells)) % 2})


def predicted(dataset, rows, notes=None):
    encoder = TableEncoder(dataset.encoding, dataset.layout)
    chunks = encoder.read(rows, base.Notes() if notes is None else notes, None)
    return np.concatenate([chunk.inputs for chunk in chunks])[:, 0]


def days_in(dataset):
    (column,) = dataset.encoding
    return dataset.inputs[:, 0].astype(float) * column["scale"] + column["mean"]


@pytest.mark.parametrize(
    "spelling",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d-%b-%y", "%d%b%Y"),
        *("%B %d, %Y", "%a, %d %b %Y 00:00:00 GMT", "%Y%m%d", "%Y%m%d.0", "%Y年%m月%d日"),
        *("%Y-%m-%dT01:00:00+01:00", "%m/%d/%Y 12:00 AM", "%Y-%m-%d 00:00:00.000Z"),
    ],
)
def test_a_date_is_one_quantity_in_any_spelling(spelling):
    spelled = frame([day.strftime(spelling) for day in DAYS])
    dataset = read_table(spelled)
    assert (dataset.encoding[0]["mean"], dataset.encoding[0]["scale"]) == (19_739, 14)
    assert dataset.inputs[:2, 0].tolist() == [-1, 1]
    assert predicted(read_table(frame(DAYS)), spelled)[:2].tolist() == [-1, 1]


@pytest.mark.parametrize("writer", ["to_excel", "to_parquet"])
def test_typed_dates_with_a_time_or_a_gap(tmp_path, writer):
    path = tmp_path / ("t.xlsx" if writer == "to_excel" else "t.parquet")
    table = frame([*DAYS[:2], datetime.datetime(2024, 1, 10, 18), None])
    getattr(table, writer)(path, index=False)
    for source in path, table:
        assert days_in(read_table(source)) == pytest.approx(
            [19_725, 19_753, 19_732.75, 19_732.75], abs=1e-4
        )


def test_ordinals_and_months_alone():
    dataset = read_table(frame(["Sept 1st, 2024", "2nd August 2024", "2024-03", "Mar 2024"]))
    assert days_in(dataset) == pytest.approx([19_967, 19_937, 19_783, 19_783], abs=1e-3)


@settings(derandomize=True, max_examples=20, deadline=None, database=None)
@given(
    days=st.lists(st.dates(datetime.date(1900, 1, 1), datetime.date(2100, 1, 1)), max_size=7),
    spelling=st.sampled_from(["%d/%m/%Y", "%m-%d-%Y", "%d %B %Y", "%Y%m%d"]),
)
def test_dates_count_the_days_that_python_does(days, spelling):
    days = [day for day in days if day.year < 2100] + [datetime.date(1999, 12, 31)] * 2
    dataset = read_table(frame([day.strftime(spelling) for day in days]))
    expected = [(day - datetime.date(1970, 1, 1)).days for day in days]
    assert days_in(dataset) == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/01/2024", "01/02/2024"], "'01/02/2024'.*day or the month.*year first"),
        (["31/01/2024", "01/31/2024"], "'01/31/2024'.*the day first"),
        (["31/01/24", "31/01/55"], "'31/01/55'.*century"),
        (["2024-01-03", "2024-02-30", "2024-01-04"], "'2024-02-30'.*no date"),
        (["2024-01-03", "unknown", "2024-01-04"], "'unknown'.*no date"),
    ],
)
def test_an_unclear_date_is_refused(cells, message):
    with pytest.raises(UsageError, match=message):
        read_table(frame(cells))


@pytest.mark.parametrize(
    "cells",
    [["1.2.10", "1.3.11"], ["2011-12", "2012-13"], ["May", "June"], ["12-34-56", "45-67-89"]],
)
def test_what_only_resembles_dates_stays_categories(cells):
    assert set(read_table(frame(cells * 2)).encoding[0]["categories"]) == set(cells)


def test_new_dates_take_their_own_order_over_all_chunks_or_else_the_trained_one(monkeypatch):
    monkeypatch.setattr(base, "CHUNK_VALUES", 1)
    trained = read_table(frame([day.strftime("%d/%m/%Y") for day in DAYS]))
    assert predicted(trained, {"x": ["03/01/2024", "01/01/2030"]}).tolist() == [-1, 3]
    assert predicted(trained, {"x": ["01/03/2024", "01/31/2024"]}).tolist() == [-1, 1]
    with pytest.raises(UsageError, match="day or the month"):
        predicted(read_table(frame(DAYS)), {"x": "03/01/2024"})


def test_published_dates_are_no_ones_own():
    days = pd.Timestamp("1980-01-01") + pd.to_timedelta(np.arange(600) * 7, "D")
    table = frame(days.strftime("%d/%m/%Y"))
    (rounded,) = read_table(table, statistics=Coarse(10)).encoding
    # The mean is 5,748.5 and the deviation 1,212, so the step is 512.
    assert (rounded["fill"], rounded["mean"], rounded["scale"]) == (5632, 5632, 1000)
    table.loc[0, "x"] = "31/12/1960"
    assert read_table(table, statistics=Coarse(10)).encoding[0]["mean"] == 5632
    (noisy,) = read_table(table, statistics=Noisy(10, Noise(1, 2, 1, 5))).encoding
    assert set(noisy) == {"name", "fill", "mean", "scale", "limit", "date"}
    assert abs(noisy["mean"] - 5748) < 600


@pytest.mark.parametrize(
    ("name", "cells", "options"),
    [
        ("diagnosis", ["250.01", "401.9", "428"] * 49 + ["V45.81", "E849.0", "V45.81"], {}),
        ("diagnosis", ["250.01", "401.9", "038.9"] * 3, {}),
        ("home", ["02134", "10001", "94110"] * 3, {}),
        ("ZIP", ["2134", "10001", "94110"] * 3, {}),
        ("postalCode", ["10001", "94110", "94110-1234"] * 3, {}),
        ("ward", ["1", "2", "3"] * 3, {"categorical": ["ward"]}),
        ("ward", ["1", "2", "other"] * 3, {"categorical": [0]}),
    ],
)
def test_codes_are_categories(name, cells, options):
    dataset = read_table(frame(cells, name), **options)
    assert dataset.encoding[0]["categories"] == sorted(set(cells))


@pytest.mark.parametrize("name", ["lines_of_code", "zip_income", "amount"])
def test_padded_amounts_and_quantities_about_codes_stay_numbers(name):
    dataset = read_table(frame(["00012", "00340", "10000"] * 3, name), standardize=False)
    assert dataset.inputs[:3, 0].tolist() == [12, 340, 10_000]


def test_a_code_that_lost_its_zero_is_the_same_code():
    dataset = read_table(frame(["02134", "10001", "94110"] * 3, "zip"))
    assert predicted(dataset, {"zip": [2134, 10001]}).tolist() == [1, 0]


@pytest.mark.parametrize("unit", ["", " kg"])
def test_a_limit_is_its_number(unit):
    cells = [f"{'<60' if weight < 60 else weight}{unit}" for weight in WEIGHTS]
    dataset = read_table(frame(cells), standardize=False)
    np.testing.assert_allclose(dataset.inputs[:, 0], WEIGHTS.clip(60), rtol=1e-6)
    assert predicted(dataset, {"x": ["≥ 120", "90+", "<=50 " + unit]}).tolist() == [120, 90, 50]


def test_words_that_differ_in_case_are_one_class_or_category():
    table = pd.DataFrame({"x": ["Oslo", "OSLO", "Rome"] * 2})
    dataset = read_table(table.assign(label=["Yes", "yes", "no", "yes", "No.", "no"]))
    assert (dataset.classes, dataset.labels.tolist()) == (("no", "yes"), [1, 1, 0, 1, 0, 0])
    assert dataset.inputs[:3].tolist() == [[1, 0], [1, 0], [0, 1]]


def test_symbols_that_differ_in_case_stay_apart_and_as_labels_need_a_word():
    table = pd.DataFrame({"x": ["AA", "Aa", "aa"] * 2, "label": ["A", "a"] * 3})
    with pytest.raises(UsageError, match=r"'A', 'a', which could be one.*data\.categorical"):
        read_table(table)
    dataset = read_table(table, categorical=["label"])
    assert (dataset.classes, dataset.inputs.shape) == (("A", "a"), (6, 3))


@pytest.mark.parametrize("options", [{}, {"label": "x", "regression": True}])
@pytest.mark.parametrize("extremes", [[1e30], [-9999] * 5, [76_000, 1e30]])
def test_an_extreme_value_is_refused_by_its_column(extremes, options):
    with pytest.raises(UsageError, match=r"Column 'x' holds .* on row 200, which is so far"):
        read_table(frame([*WEIGHTS, *extremes]), **options)


def test_an_extreme_target_in_an_array_is_refused():
    config = entangle.default_config()
    config.data.task = "regression"
    with pytest.raises(UsageError, match=r"record 200 is 1e\+30"):
        loading.load_task(Settings(config), (np.ones((201, 2)), np.r_[WEIGHTS, 1e30]))


@pytest.mark.parametrize("seed", range(3))
def test_long_tails_are_read_and_their_model_takes_its_own_rows(seed):
    rng = np.random.RandomState(seed)
    table = frame(rng.lognormal(0, 2, 2000) * (rng.rand(2000) < 0.1))
    dataset = read_table(table, statistics=Coarse(10))
    np.testing.assert_array_equal(predicted(dataset, table), dataset.inputs[:, 0])


@pytest.mark.parametrize("noise", [None, Noise(0.1, 2, 1, 1)])
def test_a_published_model_refuses_another_unit(noise):
    dataset = read_table(frame(WEIGHTS), statistics=Noisy(10, noise) if noise else Coarse(10))
    for wrong in [76_000], WEIGHTS * 1000, WEIGHTS / 1000:
        with pytest.raises(UsageError, match=r"Column 'x' holds.*Convert the column"):
            predicted(dataset, {"x": wrong})
    notes = base.Notes()
    predicted(dataset, {"x": WEIGHTS * 2.2}, notes)
    assert "check the unit of 'x'" in " ".join(notes)


def test_a_new_record_may_lie_far_out_in_a_long_tail():
    dataset = read_table(frame([0] * 190 + [100] * 10), statistics=Coarse(10))
    (column,) = dataset.encoding
    notes = base.Notes()
    assert predicted(dataset, {"x": [0, 9000]}, notes)[1] == pytest.approx(
        (9000 - column["mean"]) / column["scale"]
    )
    assert "check the unit of 'x'" in " ".join(notes)
    for wrong in [1e30], [100_000] * 10:
        with pytest.raises(UsageError, match="Convert the column"):
            predicted(dataset, {"x": wrong})


def test_a_person_with_a_third_of_the_rows_is_dealt_on_every_seed():
    people = np.r_[np.arange(400) // 2, np.full(200, 200)]
    for seed in range(40):
        dealt = splits.split(seed, 600, 0.6, 0.2, None, 0, people)
        sets = [set(people[rows]) for rows in (dealt.pool, dealt.reference, dealt.test)]
        assert sum(map(len, sets)) == len(set.union(*sets)) >= 199
        assert len(set(splits.Assignment.of(seed, dealt, 0.25).members(np.arange(4)).sum(1))) == 1


def test_a_column_whose_inputs_fit_only_once_is_named(limit_memory):
    limit_memory(3 * 4 * 2000 * 200)
    with pytest.raises(UsageError, match=r"column 'x' with data\.drop.*200 categories"):
        read_table(frame([f"c{row % 200}" for row in range(2000)]), statistics=Statistics(10))


def described(table):
    config = entangle.default_config()
    config.data.min_people = 1
    return loading.describe(loading.load_task(Settings(config), table), "t").splitlines()[1:]


def test_a_table_says_what_became_of_each_column():
    table = frame(DAYS[:4], "day").assign(id=[1, 2, 3, 4], a=[1, 5, 2, 2], b=0.5, kind=[*"uuvv"])
    assert described(table.assign(mass=["1 kg", "", "2 kg", "3 kg"])) == [
        "  Columns   Read as",
        "  'day'     date",
        "  'id'      left out    row numbers or identifiers",
        "  'a', 'b'  number",
        "  'kind'    categories  2 inputs",
        "  'mass'    number      in kg, 1 missing cell filled with the median",
        "  'label'   label",
    ]


def test_the_table_stays_short_however_the_columns_differ():
    cells = {f"x{n}": [np.nan] * (n % 30) + [1.5] * (40 - n % 30) for n in range(90)}
    assert len(described(pd.DataFrame(cells | {"label": [0, 1] * 20}))) == 4


def test_a_config_that_was_stored_without_these_rules_keeps_its_inputs():
    stored = json.loads(json.dumps(Settings(entangle.default_config()).resolved()))
    del stored["data"]["infer_types"]
    table = frame(DAYS * 2).assign(zip=[1, 2, 3, 4] * 10, label=["Yes", "yes"] * 20)
    dataset = loading.load_task(Settings(workdir.as_config(stored)), table).dataset
    assert dataset.encoding[0]["categories"] == ["2024-01-03", "2024-01-31"]
    assert (dataset.encoding[1]["mean"], dataset.classes) == (2.5, ("Yes", "yes"))
