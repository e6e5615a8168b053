import csv
import io
import json
import types

import numpy as np
import pandas as pd
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from entangle.data.tables.reader import read_table
from entangle.errors import UsageError
from entangle.messages import notes_among


def test_encodes_each_kind_of_column(read):
    data = read(
        "name,age,smoker,city,Label\n"
        "ann,10,1,Rome,well\nbob,,0,Oslo,ill\ncy,99,0,Bern,\ndi,50,1,,ill\ned,30,1,Rome,well\n",
        id_column="name",
        standardize=True,
    )
    # Ages are 10, 30 (filled), 50 and 30: mean 30, variance 200.
    expected = [[-(2**0.5), 1, 0, 0, 1], [0, 0, 0, 1, 0], [2**0.5, 1, 1, 0, 0], [0, 1, 0, 0, 1]]
    np.testing.assert_allclose(data.inputs, expected, rtol=1e-6)
    assert (data.inputs.dtype, data.labels.dtype, data.rows.dtype) == ("float32", "int32", "int64")
    assert (data.classes, data.labels.tolist()) == (("ill", "well"), [1, 0, 0, 1])
    assert (data.rows.tolist(), data.ids.tolist()) == ([2, 3, 5, 6], ["ann", "bob", "di", "ed"])
    assert json.loads(json.dumps(data.encoding)) == [
        {"name": "age", "fill": 30, "mean": 30, "scale": pytest.approx(200**0.5)},
        {"name": "smoker", "fill": 1, "mean": 0, "scale": 1},
        {"name": "city", "categories": ["", "Oslo", "Rome"]},
    ]
    assert tuple(notes_among(data.notices)) == (
        "Dropped 1 row with no label (line 4).",
        "Column 'age': number (1 missing cell filled with the median).",
        "Column 'city': categories (3 inputs, one for missing cells).",
    )


@pytest.mark.parametrize(
    ("text", "options", "rows"),
    [
        ("0,1,2,label\n5,6,7,0\n8,9,7,1\n", {}, [2, 3]),
        ("0,label\n5,0\n8,1\n", {}, [2, 3]),
        ("0,1,2,3\n5,6,7,0\n8,9,7,1\n", {"label": -1}, [2, 3]),
        ("0,1,2,3\n5,6,7,0\n8,9,7,1\n", {"label": -1, "header": False}, [1, 2, 3]),
        ("1990,2000\n5,0\n8,1\n", {"label": "2000", "header": True}, [2, 3]),
        ("0,1,cat\n1,1,dog\n0,0,cat\n", {"label": -1}, [1, 2, 3]),
        ("0,target\n1,target\n0,decoy\n", {"label": -1}, [1, 2, 3]),
        ("color,kind\nred,a\nred,b\nblue,a\n", {"label": 1}, [2, 3, 4]),
        ("red,a\nred,b\nblue,a\n", {"label": 1}, [1, 2, 3]),
        ('Survey, 2024\n\nx,t,label\n1,"a\nb",u\n,,\n2,c,v\n', {}, [4, 7]),
        ("Survey,,\nx,t,label\n1,2,u\n2,3,v\n", {}, [3, 4]),
        ("1.5   2 u\n2.5   3 v\n", {"label": -1}, [1, 2]),
        ("x,label,\n1,u\n2,v\n", {}, [2, 3]),
        ("1,u,\n2,v,\n", {"label": -1}, [1, 2]),
    ],
)
def test_finds_the_line_of_each_record(read, text, options, rows):
    assert read(text, **options).rows.tolist() == rows


@pytest.mark.parametrize(
    ("label", "classes"),
    [(" KIND ", ("a", "B")), (-1, ("a", "B")), ("1", ("9", "10")), ("2", ("3", "4"))],
)
def test_label_is_a_name_before_it_is_an_index(read, label, classes):
    data = read("2,n,kind\n3,10,B\n4,9,a\n4,9.0,a\n", label=label, header=True)
    assert data.classes == classes


@pytest.mark.parametrize(
    ("text", "first_input"),
    [
        ("x;label\n1.234,5;a\n2.000;b\n", [1234.5, 2000]),
        ("x;y;label\n1.234;0,5;a\n7;1;b\n", [1234, 7]),
        ('x,label\n"$1,234.50",a\n−2,b\n', [1234.5, -2]),
        ("x,label\n1.125,a\n1e3,b\n", [1.125, 1000]),
        ("x,label\n(1.5),a\n2-,b\n", [-1.5, -2]),
        ("x,label\n３９．５,a\n－2,b\n", [39.5, -2]),
        ("x,label\nTRUE,a\nfalse,b\n", [1, 0]),
        ("x,label\n1,a\nN/A,b\n-,a\n4,b\n", [1, 2.5, 2.5, 4]),
    ],
)
def test_reads_numbers(read, text, first_input):
    assert read(text).inputs[:, 0].tolist() == first_input


def test_drops_identifiers_and_free_text(read):
    rows = "".join(f"{i},{i},{i},note {i},,{i % 3},{i % 2}\n" for i in range(12))
    data = read(",ID,PatientId,comment,unused,site_id,label\n" + rows)
    assert [column["name"] for column in data.encoding] == ["site_id"]
    assert tuple(notes_among(data.notices)) == (
        "Columns '', 'ID', 'PatientId': left out (row numbers or identifiers).",
        "Column 'comment': left out (free text or identifiers).",
        "Column 'unused': left out (no values).",
    )


@pytest.mark.parametrize(
    ("saved_as", "charset", "classes"),
    [
        ("utf-8", None, ("✅✅", "❌@@#")),
        ("utf-16", None, ("болен", "здоров")),
        ("cp1251", "cp1251", ("болен", "здоров")),
        ("utf-16-le", "utf-16-le", ("b", "é")),
    ],
)
def test_unicode_or_a_stated_encoding_is_read_without_a_note(read, saved_as, charset, classes):
    text = "x,label\n" + "".join(f"{i % 7},{classes[i % 2]}\n" for i in range(30))
    data = read(text.encode(saved_as), charset=charset)
    assert (data.classes, tuple(notes_among(data.notices))) == (classes, ())


def test_an_assumed_encoding_gets_a_note(read):
    data = read(("x,label\n" + "1,café\n2,thé\n" * 2).encode("cp1252"))
    assert data.classes == ("café", "thé")
    (note,) = notes_among(data.notices)
    assert "cp1252" in note and "data.encoding" in note


@pytest.mark.parametrize(
    ("text", "inputs"),
    [
        ("1,5;2,5;a\n3,5;4,5;b\n", [[1.5, 2.5], [3.5, 4.5]]),
        ("1,5|2,5|a\n3,5|4,5|b\n", [[1.5, 2.5], [3.5, 4.5]]),
        ("7,p|q,a\n8,p|q,b\n", [[7, 1], [8, 1]]),
        ("Ward list\n7,New York,a\n8,New York,b\n", [[7, 1], [8, 1]]),
        ("\tx\tlabel\n0\t1,5\ta\n1\t\tb\n", [[1.5], [1.5]]),
        ('x;t;label\n7;"a, b\nc, d";a\n8;"a, b\nc, d";b\n', [[7, 1], [8, 1]]),
        ("sep= \n1,5 a\n2,5 b\n", [[1.5], [2.5]]),
    ],
)
def test_the_delimiter_is_told_from_marks_inside_cells(read, text, inputs):
    assert read(text, label=-1).inputs.tolist() == inputs


def test_categories_that_look_alike_are_one(read):
    data = read("city,label\nSão Paulo,a\nSa\u0303o\u00a0Paulo,b\n")
    assert data.encoding == ({"name": "city", "categories": ["São Paulo"]},)


def test_frequent_codes_among_numbers_are_categories_with_a_note(read):
    data = read("children,label\n" + "0,a\n1,b\n3+,a\n" * 3)
    assert data.encoding == ({"name": "children", "categories": ["0", "1", "3+"]},)
    assert "numbers read as codes" in notes_among(data.notices)[-1]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "is empty"),
        ("x,label\n", {}, "no records"),
        (bytes(range(256)) * 4, {}, "not text.*data.encoding"),
        ("label\na\nb\n", {}, "no feature columns"),
        ("x,y\n1,a\n2,b\n", {}, "Set data.label.*'x', 'y'"),
        ("class,label\n1,a\n2,b\n", {}, "More than one"),
        ("x,kind\n1,a\n2,b\n", {"label": "kinds"}, "Did you mean 'kind'"),
        ("x,label\n1,a\n2,b\n", {"id_column": 2}, "data.id is 2.*0 to 1"),
        ("x,label\n1,a\n2,b\n", {"id_column": 1}, "same column"),
        ("x,y,y\n1,a,a\n2,b,b\n", {"label": "y"}, "Columns 1, 2 are all called 'y'"),
        ("x,label\n1,a\n2,a\n", {}, "only the class 'a'"),
        ("x,label\n1,0.5\n2,0.7\n3,0.1\n", {}, "continuous"),
        ("x,label\n" + "".join(f"1,n{i}\n" for i in range(20)), {}, "20 different values"),
        ("x,label\n1,a\noops,b\n3,a\n", {}, "'oops' on line 3.*mostly numbers"),
        ("1,oops,a\n2,4,b\n3,5,a\n", {"label": 2}, "Line 1 .'oops'.*data.header"),
        ("x,label\n1,a\n-inf,b\n", {}, "'-inf' on line 3.*infinite"),
        ("x;label\n1,234;a\n5;b\n", {}, "'1,234' on line 2.*thousands"),
        ("x;label\n1,5;a\n2.5;b\n", {}, "'2.5' on line 3.*decimal mark"),
        ("x,y,label\n1,2,a\n3,4,b\n5,6", {}, "Line 4 has 2 cells.*line 1 has 3"),
        ("x,label\n1,a\n2,5,b\n3,a\n", {}, "Line 3 has 3 cells"),
        ("1,2\n1,2,a\n3,4,b\n", {"label": 2}, "line 1 has 2"),
        ('x,label\n1,a\n2,"b\n3,a\n', {}, "Line 3 has a quote"),
        (b"PAR1 cut off", {"name": "table.parquet"}, "damaged.*export it again"),
    ],
)
def test_says_what_is_wrong(read, content, options, message):
    with pytest.raises(UsageError, match=message):
        read(content, **options)


def test_missing_file(tmp_path):
    with pytest.raises(UsageError, match=r"absent\.csv: No such file"):
        read_table(tmp_path / "absent.csv")


def test_parquet(read):
    frame = pd.DataFrame(
        {
            "x": [1.125, 7, np.nan, 3.125],
            "flag": [True, True, False, True],
            "city": pd.Categorical(["b", "b", "a", "b"]),
            "target": [10, None, 2, 2],
        },
        index=[7, 3, 9, 4],
    )
    data = read(frame.to_parquet(), name="table.parquet")
    assert data.inputs.tolist() == [[1.125, 1, 0, 1], [2.125, 0, 1, 0], [3.125, 1, 0, 1]]
    assert (data.classes, data.labels.tolist()) == (("2", "10"), [1, 0, 0])
    assert data.rows.tolist() == [0, 2, 3]
    with pytest.raises(UsageError, match=r"'x' holds list.*one column per value"):
        read(frame.assign(x=[[1, 2]] * 4).to_parquet(), name="table.parquet")


@pytest.mark.parametrize(
    ("available", "message"),
    [(1000, "Reading the file needs"), (200_000, "1,000 rows as 100 inputs.*column 'zip'")],
)
def test_refuses_what_does_not_fit_in_memory(read, monkeypatch, available, message):
    monkeypatch.setattr(
        psutil, "virtual_memory", lambda: types.SimpleNamespace(available=available)
    )
    with pytest.raises(UsageError, match=message):
        read("zip,label\n" + "".join(f"z{i % 100},{i % 2}\n" for i in range(1000)))


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    records=st.lists(
        st.tuples(
            st.integers(-(10**6), 10**6).map(lambda cents: f"{cents / 100:.2f}"),
            st.sampled_from(["Zürich", "São Paulo", "Paris, TX", 'the "Hub"', "a;b", ""]),
        ),
        min_size=4,
        max_size=9,
    ),
    delimiter=st.sampled_from(",;\t|"),
    decimal=st.sampled_from(".,"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    preamble=st.sampled_from(["", "sep={}\n", "Patient export\n\n"]),
    label=st.sampled_from(["label", "LABEL", " Label "]),
)
def test_dialects_give_the_same_dataset(
    tmp_path_factory, records, delimiter, decimal, encoding, newline, quoting, preamble, label
):
    def read(label="label", decimal=".", preamble="", encoding="utf-8", **dialect):
        text = io.StringIO()
        writer = csv.writer(text, **dialect)
        writer.writerow(["amount", "city", label])
        for index, (amount, city) in enumerate(records):
            writer.writerow([amount.replace(".", decimal), city, "ab"[index % 2]])
        path = tmp_path_factory.getbasetemp() / "dialect.csv"
        path.write_bytes((preamble + text.getvalue()).encode(encoding))
        data = read_table(path)
        return data.inputs.tolist(), data.labels.tolist(), data.classes, data.encoding

    dialect = {"delimiter": delimiter, "lineterminator": newline, "quoting": quoting}
    assert read(label, decimal, preamble.format(delimiter), encoding, **dialect) == read()
