"""Codes, thousands, row counters, totals and units, as people type them into tables."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from entangle.data.answers import Classes
from entangle.data.tables import read_table
from entangle.errors import UsageError
from entangle.messages import notes_among
from entangle.tasks.classification import Classification

RNG = np.random.RandomState(0)
AGES = RNG.randint(20, 80, 200)
COSTS = RNG.randint(100, 900_000, 200) / 100
KINDS = np.arange(200) % 2


def table(delimiter=",", **columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


def labeled(cells, delimiter=","):
    return table(delimiter, x=cells, label=np.arange(len(cells)) % 2)


def names(data):
    return [column["name"] for column in data.encoding]


CLEAN = table(city=["Oslo", "Rome"] * 100, age=AGES, cost=COSTS, label=KINDS)
TOTAL = f"{AGES.sum()},{COSTS.sum():.2f}"


@pytest.mark.parametrize(
    ("labels", "classes", "note"),
    [
        ("1.10 1.1 1.2", ("1.1", "1.10", "1.2"), "kept apart"),
        ("07 7 10", ("07", "7", "10"), "kept apart"),
        ("10000000000000001 10000000000000000", None, "kept apart"),
        ("9 9.0 10", ("9", "10"), "'9', '9.0' as one class"),
        ("1.50 2.50 01", ("01", "1.50", "2.50"), ""),
        ("250.00 038.9", ("038.9", "250.00"), ""),
        ("250.0 401.9", ("250.0", "401.9"), ""),
        ("+1 -1 1e3", ("-1", "+1", "1e3"), ""),
        ("$5 $10", ("$5", "$10"), ""),
        ("0.0 1.0 -2.0", ("-2", "0", "1"), ""),
    ],
)
def test_labels_are_named_as_they_were_written(read, labels, classes, note):
    data = read(table(x=AGES[:12], label=(labels.split() * 6)[:12]))
    assert data.classes == (classes or tuple(sorted(labels.split())))
    assert note in " ".join(notes_among(data.notices))


def test_codes_stay_apart_in_json_and_as_people_or_subgroups_but_not_as_targets(read):
    text = "[" + ",".join(f'{{"x": 1, "label": {code}}}' for code in ["1.1", "1.10"] * 3) + "]"
    assert read(text, "t.json").labels.tolist() == [0, 1] * 3
    assert read(text, "t.json", regression=True).labels.tolist() == [1.1] * 6
    text = table(code=["1.1", "1.10"] * 2, x=AGES[:4], label=KINDS[:4])
    data = read(text, group="code", by=["code"])
    assert data.people.tolist() == data.subgroups["code"].tolist() == ["1.1", "1.10"] * 2


@pytest.mark.parametrize(
    ("cells", "delimiter"),
    [
        (["7.730", "5.914"], "\t"),
        (["7.730", "5.914"], "|"),
        (["7.730 kg", "5.914 kg"], "\t"),
        (["7.730", "850"], ","),
        (["7.730", "850"], " "),
    ],
)
@pytest.mark.parametrize("options", [{}, {"label": "x", "regression": True}])
def test_a_point_that_may_group_thousands_is_refused(read, cells, delimiter, options):
    with pytest.raises(UsageError, match=r"'7\.730' on line 2.*decimals or a thousands"):
        read(labeled(cells, delimiter), **options)


@pytest.mark.parametrize(("other", "cost"), [("0,5", 7730), ("0.5", 7.73), ("0.125", 7.73)])
def test_another_column_settles_what_a_point_means(read, other, cost):
    data = read(table("\t", cost=["7.730", "5.914"], dose=[other, 1], label="ab"))
    assert data.inputs[0, 0] == np.float32(cost)


@pytest.mark.parametrize(
    "counter",
    [
        np.arange(200),
        np.arange(200)[::-1] + 7000,
        np.arange(200) * 1000.0,
        RNG.permutation(200),
        np.sort(RNG.choice(600, 200, replace=False)),
        [*range(100), "", 99, *range(100, 198)],
        [f"{n:05}" for n in range(200)],
    ],
)
@pytest.mark.parametrize("options", [{}, {"label": "cost", "regression": True, "by": ["visit"]}])
def test_a_row_counter_is_dropped_whatever_its_name(read, counter, options):
    data = read(table(visit=counter, age=AGES, cost=COSTS, label=KINDS), **options)
    assert names(data) == ["age", "label" if options else "cost"]
    assert tuple(notes_among(data.notices)) == (
        "Column 'visit': left out (row numbers or identifiers).",
    )


@pytest.mark.parametrize(
    "measured",
    [
        np.sort(AGES),
        np.sort(RNG.choice(10**6, 200, replace=False)),
        np.arange(200) // 2,
        np.arange(200) % 50,
        np.arange(200) / 8,
        np.arange(12),
    ],
)
def test_a_measurement_or_a_repeated_id_is_kept_under_a_counters_name(read, measured):
    assert names(read(table(row=measured, label=KINDS[: len(measured)]))) == ["row"]


@pytest.mark.parametrize(
    "line",
    [f"Total,{TOTAL},100", f",{TOTAL},All", f"Yhteensä,{TOTAL},", f"Sum:,49.5,{COSTS.sum():.0f},1"],
)
@pytest.mark.parametrize(
    "options", [{}, {"label": "cost", "regression": True, "group": "city", "by": ["age"]}]
)
def test_a_totals_row_is_dropped(read, line, options):
    data = read(CLEAN + line, **options)
    clean = read(CLEAN, **options)
    np.testing.assert_array_equal(data.inputs, clean.inputs)
    np.testing.assert_array_equal(data.labels, clean.labels)
    assert tuple(notes_among(data.notices)) == (
        "Dropped 1 row of totals (line 202).",
        *notes_among(clean.notices),
    )


def test_subtotals_and_a_total_on_top_are_dropped(read):
    text = "a,1,u\na,2,v\na Total,3,1\nb,4,u\nb,5,v\nb Total,9,1\nGrand Total,12,2\n"
    assert read("city,x,label\n" + text).rows.tolist() == [2, 3, 5, 6]
    assert read(CLEAN.replace("\n", f"\nAll,{TOTAL},1\n", 1)).rows[0] == 3


@pytest.mark.parametrize("line", ["Total,5000,1.5,1", "Average,49.5,4500.1,0.5"])
def test_a_summary_that_does_not_add_up_is_refused_by_its_line(read, line):
    with pytest.raises(UsageError, match=r"on line 202.*sum up the others.*Delete it"):
        read(CLEAN + line)


def test_records_that_only_look_like_totals_are_kept(read):
    surgery = ["partial", "total"] * 100
    rating = ["good", "average"] * 100
    assert len(read(table(surgery=surgery, rating=rating, x=AGES, label=KINDS)).rows) == 200
    surgery = ["hip", "total knee", "hip", "hip", "hip"]
    assert len(read(table(surgery=surgery, x=[1, 1, 1, 2, 5], label=KINDS[:5])).rows) == 5
    assert len(read(labeled([1, 2, 3])).rows) == 3


@pytest.mark.parametrize(
    ("cells", "values", "unit"),
    [
        (["76.9 kg", "73kg", "80 KG", "?"], [76.9, 73, 80, 76.9], "kg"),
        (["1 year", "2 years", "0"], [1, 2, 0], "year"),
        (["-3,5 °C", "1.200,5\u00a0°C"], [-3.5, 1200.5], "°c"),
        (["EUR 12", "13.5 EUR"], [12, 13.5], "eur"),
        (["90 mg/dL", "1.5 mg/dl"], [90, 1.5], "mg/dl"),
        ([f"{n} visits" for n in range(30)], list(range(30)), "visits"),
    ],
)
def test_numbers_with_one_unit_are_numbers(read, cells, values, unit):
    data = read(labeled(cells, ";"))
    np.testing.assert_allclose(data.inputs[:, 0], values, rtol=1e-6)
    assert f"Column 'x': number (in {unit}" in notes_among(data.notices)[-1]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["76.9 kg", "160 lb", "73 kg"], "'160 lb' on line 3.*in kg.*one unit"),
        (["76.9 kg", "160", "73 kg"], "'160' on line 3.*in kg"),
        (["5 mW", "5 MW", "6 mW"], "'5 MW' on line 3"),
        (["$12", "€13", "$14"], "'€13' on line 3.*one unit"),
        (["7%", "0.07", "8%"], "'0.07' on line 3.*one unit"),
        (["76.9 kg", "heavy", "73 kg"], "'heavy' on line 3.*numbers"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"label": "x", "regression": True}])
def test_mixed_units_are_refused(read, cells, message, options):
    with pytest.raises(UsageError, match=message):
        read(labeled(cells), **options)


@pytest.mark.parametrize(
    "levels",
    [["6 months", "1 year"], ["9th", "11th"], ["2 door", "4 door"], ["3A", "4A"]],
)
def test_categories_that_start_with_a_number_stay_categories(read, levels):
    assert set(read(labeled(levels * 5)).encoding[0]["categories"]) == set(levels)


def test_units_in_targets_and_subgroups(read):
    text = table(weight=[f"{n} kg" for n in range(1, 17)], age=AGES[:16])
    data = read(text, label="weight", regression=True, by=["weight"])
    assert data.labels.tolist() == list(range(1, 17))
    assert data.subgroups["weight"][::4].tolist() == ["1 to 4", "5 to 8", "9 to 12", "13 to 16"]


def test_a_second_table_must_have_the_unit_of_the_first(read):
    encoding = read(labeled(["70 kg", "90 kg"]), standardize=True).encoding
    assert read(labeled(["60kg", "80 kg"]), encoding=encoding).inputs.tolist() == [[-2], [0]]
    with pytest.raises(UsageError, match=r"'150 lb' on line 2.*training data has it in kg"):
        read(labeled(["150 lb", "160 lb"]), encoding=encoding)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    seed=st.integers(0, 1000),
    count=st.integers(20, 60),
    start=st.integers(0, 10**6),
    unit=st.sampled_from(["", " kg", "cm", " mg/dL"]),
    word=st.sampled_from(["Total", "", "Σ"]),
)
def test_a_counter_a_unit_and_a_total_change_no_record(
    tmp_path_factory, seed, count, start, unit, word
):
    amounts = np.random.RandomState(seed).randint(1, 10**5, count) / 100
    cells = [f"{amount}{unit}" for amount in amounts]
    numbers = range(start, start + count)
    path = tmp_path_factory.getbasetemp() / "dressed.csv"
    text = table(n=numbers, x=cells, label=KINDS[:count]) + f"{word},{amounts.sum():.2f}{unit},7"
    path.write_text(text, encoding="utf-8")
    data = read_table(path, standardize=False)
    np.testing.assert_array_equal(data.inputs, amounts[:, None].astype(np.float32))
    np.testing.assert_array_equal(data.labels, KINDS[:count])


def test_labels_match_a_model_that_spells_their_numbers_otherwise(read):
    data = read(table(x=AGES[:4], label=["250.00", "038.9"] * 2))
    task = Classification(data).in_terms_of(Classes(("250", "38.9")))[0]
    assert task.dataset.labels.tolist() == [0, 1, 0, 1]
