"""However a table is saved, it gives the same data set as its CSV file, or a named refusal."""

import bz2
import datetime
import gzip
import io
import json
import lzma
import tarfile
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from entangle.data.sources import reader_for
from entangle.errors import UsageError
from entangle.messages import notes_among

FRAME = pd.DataFrame(
    {
        "patient": ["a", "a", "b", "c", "c", "d"],
        "age": [61, 62, 47, 70, 71, 35],
        "dose": [1.125, 0.5, np.nan, 2.25, 3.0, 10.75],
        "city": ["Oslo", "New York", "Oslo", "Zürich", "New York", "Oslo"],
        "code": [1, 0, 1, 2, 0, 2],
    }
)
CSV = FRAME.to_csv(index=False).encode()


def zipped(members):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return out.getvalue()


def tarred(name, content):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w:gz") as archive:
        member = tarfile.TarInfo(name)
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))
    return out.getvalue()


def excel(frame, **options):
    frame.to_excel(out := io.BytesIO(), index=False, **options)
    return out.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(out := io.BytesIO())
    return out.getvalue()


def arff(frame):
    kinds = {name: "string" if frame[name].dtype.kind == "O" else "numeric" for name in frame}
    head = "".join(f"@ATTRIBUTE\t{name}\t{kind}\n" for name, kind in kinds.items())
    rows = [
        ",".join("?" if pd.isna(cell) else repr(cell) for cell in row)
        for row in frame.to_numpy(object).tolist()
    ]
    return f"% A comment\n@RELATION visits\n{head}@DATA\n" + "\n".join(rows)


def csv(frame, **options):
    return frame.to_csv(index=False, **options).encode()


FORMATS = {
    "t": csv,
    "t.data": csv,
    "t.csv.gz": lambda f: gzip.compress(csv(f)),
    "t.csv.bz2": lambda f: bz2.compress(csv(f)),
    "t.CSV.XZ": lambda f: lzma.compress(csv(f)),
    "t.zip": lambda f: zipped({"d/t.csv": csv(f), "README": "Hi", "__MACOSX/d/._t.csv": "\0"}),
    "plain.zip": lambda f: zipped({"t.txt": csv(f), "readme.txt": "Hi", "figure.png": ""}),
    "book.zip": lambda f: zipped({"t.xlsx": excel(f)}),
    "t.tar.gz": lambda f: tarred("t.csv", csv(f)),
    "t.xlsx": excel,
    "margins.xlsx": lambda f: excel(f, startrow=3, startcol=2),
    "records.json": lambda f: f.to_json(orient="records", indent=1),
    "columns.json": lambda f: f.to_json(),
    "index.json": lambda f: f.to_json(orient="index"),
    "split.json": lambda f: f.to_json(orient="split"),
    "table.json": lambda f: f.to_json(orient="table", index=False),
    "lists.json": lambda f: json.dumps(f.to_dict("list")),
    "t.jsonl": lambda f: f.to_json(orient="records", lines=True),
    "t.jsonl.gz": lambda f: gzip.compress(f.to_json(orient="records", lines=True).encode()),
    "t.arff": arff,
    "t.parquet": lambda f: f.to_parquet(),
    "quoted.dat": lambda f: csv(f, sep=" ", na_rep="?").replace(b" 0", b"   0"),
}


def load(folder, name, content, as_text=False, **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return reader_for(str(folder / name), as_text=as_text, labeled="label" in options)(**options)


def essence(data):
    people = None if data.people is None else data.people.tolist()
    subgroups = {name: each.tolist() for name, each in data.subgroups.items()}
    arrays = data.inputs.tolist(), data.labels.tolist()
    return (*arrays, data.classes, data.encoding, people, subgroups)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    "options",
    [
        {"label": "code"},
        {"label": "dose", "regression": True, "group": "patient", "by": ["city", "age"]},
    ],
)
def test_each_format_gives_the_data_set_of_the_csv(tmp_path, name, options):
    data = load(tmp_path, name, FORMATS[name](FRAME), **options)
    assert essence(data) == essence(load(tmp_path, "t.csv", CSV, **options))


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    name=st.sampled_from(list(FORMATS)),
    rows=st.lists(
        st.tuples(
            st.integers(-(10**6), 10**6).map(lambda n: n / 1000),
            st.sampled_from(["Zürich", "São Paulo", "Paris, TX", "a;b", "50% off", "{x}"]),
        ),
        min_size=4,
        max_size=9,
    ),
)
def test_any_table_survives_any_format(tmp_path_factory, name, rows):
    frame = pd.DataFrame(rows, columns=["amount", "city"])
    frame["kind"] = ["ab"[index % 2] for index in frame.index]
    folder = tmp_path_factory.getbasetemp()
    data = load(folder, name, FORMATS[name](frame), label="kind", standardize=False)
    np.testing.assert_array_equal(data.inputs[:, 0], frame["amount"].to_numpy(np.float32))
    categories = np.array(data.encoding[1]["categories"])
    assert categories[data.inputs[:, 1:].argmax(1)].tolist() == frame["city"].tolist()
    assert [data.classes[label] for label in data.labels] == frame["kind"].tolist()


@pytest.mark.parametrize(
    ("name", "first"),
    [("t.zip", 2), ("t.xlsx", 2), ("margins.xlsx", 5), ("t.jsonl", 1), ("split.json", 0)],
)
def test_rows_are_numbered_as_the_formats_own_programs_do(read, name, first):
    assert read(FORMATS[name](FRAME), name, label="code").rows.tolist() == [
        *range(first, first + 6)
    ]


def test_aligned_columns_may_hold_single_spaces(read):
    aligned = FRAME.to_string(index=False, col_space=12)
    assert essence(read(aligned, "t.txt", label="code")) == essence(read(CSV, label="code"))


def test_aligned_numbers_may_end_in_a_tab_and_a_name(read):
    text = '18.0   8   307.0  70\t"a b"\n 9.5   4   ?      71\t"c"\n15.0   6    99.0  70\t"c"\n'
    data = read(text, "cars.data", label=-1)
    assert data.inputs.tolist() == [[18, 8, 307, 70], [9.5, 4, 203, 71], [15, 6, 99, 70]]


@pytest.mark.parametrize("label", [-1, 3, "3"])
def test_a_census_file_and_its_test_file_read_as_published(tmp_path, label):
    rows = "39, State-gov, 77516, <=50K{0}\n50, ?, 83311, >50K{0}\n38, State-gov, 2156, >50K{0}\n\n"
    train = load(tmp_path, "adult.data", rows.format(""), label=label)
    text = "|1x3 Cross validator\n" + rows.format(".")
    test = load(tmp_path, "adult.test", text, label=label, encoding=train.encoding)
    np.testing.assert_array_equal(test.inputs, train.inputs)
    assert (train.classes, test.classes) == (("<=50K", ">50K"), ("<=50K.", ">50K."))
    assert (train.rows.tolist(), test.rows.tolist()) == ([1, 2, 3], [2, 3, 4])


def test_the_sheet_with_the_label_is_read(read):
    day = datetime.datetime(2024, 3, 1)
    visits = [
        ["Ward list"],
        [],
        ["x", "ok", "day", "kind"],
        [1.5, True, day, "a"],
        [2, False, day, "b"],
    ]
    codebook = [["column", "meaning"], ["kind", "The diagnosis"], ["x", "A dose"]]
    data = read(workbook(About=codebook, Visits=visits), "t.xlsx", label="kind")
    assert (data.inputs.tolist(), data.rows.tolist()) == ([[1.5, 1, 0], [2, 0, 0]], [4, 5])
    assert data.encoding[2]["mean"] == (day - datetime.datetime(1970, 1, 1)).days
    assert notes_among(data.notices)[0] == "Read the sheet 'Visits', and skipped 'About'."


def test_sparse_arff_with_dates_and_nominal_labels(read):
    text = (
        "@relation r\n@attribute 'a b' integer\n@attribute day date 'yyyy'\n"
        "@attribute class {no,yes}\n@data\n{0 2.5,1 2020,2 yes}\n{1 2021}\n"
    )
    data = read(text, "t.arff")
    assert (data.inputs.tolist(), data.labels.tolist()) == ([[2.5, 2020], [0, 2021]], [1, 0])


def test_json_records_may_omit_or_reorder_fields(read):
    text = '[{"x": 1, "label": "a"}, {"label": "b"}, {"label": "a", "x": 4}]'
    assert read(text, "t.json").inputs.tolist() == [[1], [2.5], [4]]


def test_json_lines_without_a_label_and_columns_of_any_table_are_texts(tmp_path):
    frame = pd.DataFrame({"text": ["One.", "Two."], "label": [0, 1]})
    for name in ("t.jsonl", "t.jsonl.gz"):
        assert load(tmp_path, name, FORMATS[name](frame)).texts == ["One.", "Two."]
    for name in ("t.xlsx", "t.csv.gz", "t.zip", "records.json"):
        assert load(tmp_path, name, FORMATS[name](frame), as_text=True).texts == ["One.", "Two."]


def test_an_archive_of_images_may_hold_a_table_too(tmp_path):
    Image.new("L", (2, 2)).save(png := io.BytesIO(), "PNG")
    members = {"list.csv": CSV, "cat/1.png": png.getvalue(), "dog/1.png": png.getvalue()}
    assert load(tmp_path, "pets.zip", zipped(members)).classes == ("cat", "dog")


ROWS = [["x", "label"], [1, "a"], [2, "b"]]
ARFF = "@relation r\n@attribute x real\n@attribute class {a,b}\n@data\n1,a\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.zip", zipped({"a.data": CSV, "a.test": CSV}), "2 tables .'a.data', 'a.test'.*Extract"),
        ("t.zip", zipped({"t.csv": CSV})[:-30], "truncated or damaged"),
        ("t.csv.gz", gzip.compress(CSV)[:-9], "truncated or damaged"),
        ("t.csv.bz2", CSV, "truncated or damaged"),
        ("t.csv.xz", lzma.compress(CSV)[:60], "truncated or damaged"),
        ("t.xlsx", CSV, "not an Excel workbook.*rename it to .csv"),
        ("t.xlsx", zipped({"t.csv": CSV}), "not an Excel workbook"),
        ("t.xlsx", workbook(), "sheet is empty"),
        ("t.xlsx", workbook(A=ROWS, B=ROWS), "'A', 'B' could each be the table"),
        ("t.xlsx", workbook(A=[*ROWS, ["#DIV/0!", "a"]]), "'#DIV/0!' on row 4"),
        ("t.json", '[{"x": 1},\n{"x": ', "Line 2, column 7 is not valid JSON"),
        ("t.json", '{"x": 1}\n{"x": 2}', "rename it to .jsonl"),
        ("t.json", '[{"x": [1], "label": 0}]', "'x' holds a list or an object on row 0"),
        ("t.json", '{"x": [1], "label": [0, 1]}', "'x' has 1 and 'label' has 2"),
        ("t.json", '[{"x": 1, "x": 2}]', "'x' twice"),
        ("t.json", "[1, 2]", "no table"),
        pytest.param("t.json", "[" * 200_000, "nested too deeply", id="deep"),
        ("t.jsonl", '{"x": 1}\n\n[2]', "Line 3 is not a JSON object"),
        ("t.arff", ARFF + "2,c\n", "Line 6 is not valid ARFF"),
        ("t.arff", ARFF + "5%\n", "Line 6 is not valid ARFF"),
        ("t.arff", "\n", "is empty"),
        ("t.arff", CSV, "not valid ARFF"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_says_what_is_wrong(read, name, content, message):
    with pytest.raises(UsageError, match=message):
        read(content, name)
