"""New rows become the inputs that training would have made of them."""

import gzip
import hashlib
import json
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from entangle.data import encoder as base
from entangle.data.array_encoder import ArrayEncoder
from entangle.data.images.encoder import ImageEncoder
from entangle.data.statistics import Statistics
from entangle.data.tables import read_table
from entangle.data.tables.encoder import TableEncoder
from entangle.data.texts.encoder import TextEncoder
from entangle.errors import UsageError

pytestmark = pytest.mark.slow

TRAINING = "id,size,kind,label\n1,1.5,red,a\n2,2.5,blue,b\n3,9.5,,a\n4,2.5,red,b\n"
#: The categories are "", blue and red, and the median size is 2.5.
NEW = pd.DataFrame({"kind": ["red", None, "pink", None], "size": [7, 1.25, None, None]})
INPUTS = [[7, 0, 0, 1], [1.25, 1, 0, 0], [2.5, 0, 0, 0], [2.5, 1, 0, 0]]


def encoder_of(dataset):
    return TableEncoder(dataset.encoding, dataset.layout)


def inputs_of(encoder, rows, chunk_rows=1000):
    notes = base.Notes()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(base, "CHUNK_VALUES", chunk_rows * encoder.shape[0])
        chunks = list(encoder.read(rows, notes, None))
    return [row for chunk in chunks for row in chunk.inputs.tolist()], list(notes)


@pytest.fixture
def saved(tmp_path):
    def save(content, name="new.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


def zipped(frame, path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("rows.csv", frame.to_csv(index=False))


WRITERS = {
    "plain.csv": lambda frame, path: frame.to_csv(path, index=False),
    "indexed.csv": lambda frame, path: frame.to_csv(path),
    "german.csv": lambda frame, path: frame.to_csv(
        path, sep=";", decimal=",", encoding="utf-8-sig"
    ),
    "unicode.txt": lambda frame, path: frame.to_csv(path, sep="\t", encoding="utf-16"),
    "mac.csv": lambda frame, path: frame.to_csv(path, index=False, lineterminator="\r"),
    "packed.csv.gz": lambda frame, path: frame.to_csv(path, index=False),
    "packed.zip": zipped,
    "rows.parquet": lambda frame, path: frame.to_parquet(path),
    "rows.xlsx": lambda frame, path: frame.to_excel(path),
    "rows.json": lambda frame, path: frame.to_json(path, orient="records"),
    "rows.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_every_row_in_order(read, tmp_path, name):
    WRITERS[name](NEW, tmp_path / name)
    assert inputs_of(encoder_of(read(TRAINING)), tmp_path / name, chunk_rows=3)[0] == INPUTS


def test_empty_cells_and_unseen_categories_are_counted_over_all_chunks(read):
    assert inputs_of(encoder_of(read(TRAINING)), NEW, chunk_rows=1) == (
        INPUTS,
        [
            "Read 2 missing cells as the training data's category for those, in 'kind'.",
            "Filled 2 missing cells with the training data's median, in 'size'.",
            "Read 1 cell with an unseen category as no category, in 'kind'.",
            "Predicted 1 row with nothing in the model's columns.",
        ],
    )


def test_the_training_table_gives_the_training_inputs(read, tmp_path):
    text = (
        'cost,share,mass,ok,label\n"$1,200.50",7%,3 kg,TRUE,a\n$4,8.5%,4kg,FALSE,b\n,9%,5 kg,,a\n'
    )
    dataset = read(text, standardize=True)
    assert inputs_of(encoder_of(dataset), tmp_path / "table.csv")[0] == dataset.inputs.tolist()


@pytest.mark.parametrize(
    "rows",
    [
        {"size": 7, "kind": "red"},
        [{"SIZE": "7", " kind": "Red."}],
        pd.Series({"kind": "red", "size": 7.0}),
        pd.DataFrame({"size": [7], "kind": pd.Categorical(["red"])}).set_index("kind"),
        [7, "red"],
        np.array([[99, 7, "red"]], object),
    ],
)
def test_one_row_can_be_given_in_many_ways(read, rows):
    assert inputs_of(encoder_of(read(TRAINING)), rows)[0] == INPUTS[:1]


def test_totals_repeats_and_blank_rows_are_rows_too(read, saved, tmp_path):
    encoder = encoder_of(read(TRAINING))
    blank = [2.5, 1, 0, 0]
    inputs, _ = inputs_of(encoder, saved("Visits\n\nkind,size\nred,1\nred,1\n,\n\nTotal,2\n"))
    assert inputs == [[1, 0, 0, 1], [1, 0, 0, 1], blank, [2, 0, 0, 0]]
    NEW.iloc[[0, 3, 1]].to_excel(tmp_path / "gap.xlsx", index=False)
    assert inputs_of(encoder, tmp_path / "gap.xlsx")[0] == [INPUTS[0], blank, INPUTS[1]]
    sparse = saved('{"size": 1}\n{"kind": "blue"}\n', "sparse.jsonl")
    assert inputs_of(encoder, sparse, chunk_rows=1)[0] == [[1, 1, 0, 0], [2.5, 0, 1, 0]]


@pytest.mark.parametrize(
    "text",
    ["b, 7, red\n", "7, red\n", "A title\nb., 7, red\n", "b,7,red,\n", "y,n,c\nb,7,red"],
)
def test_a_table_without_a_header_is_matched_by_position(read, saved, text):
    encoder = encoder_of(read("a,1.5,red\nb,2.5,blue\na,3.5,red\nb,4.5,blue\n", label=0))
    assert inputs_of(encoder, saved(text))[0] == [[7, 0, 1]]


def test_a_code_or_a_flag_is_its_category_however_pandas_read_it(read):
    encoder = encoder_of(read("kids,ok,label\n" + "1,TRUE,a\n3+,FALSE,b\n3+,maybe,a\n" * 3))
    frame = pd.DataFrame({"kids": [1.0, np.nan], "ok": [True, False]})
    assert inputs_of(encoder, frame)[0] == [[1, 0, 0, 0, 1], [0, 0, 1, 0, 0]]


def test_an_encoding_is_told_from_letters_that_come_late(read, saved, monkeypatch):
    monkeypatch.setattr("entangle.data.charsets._BLOCK_BYTES", 16)
    for word, charset, stated in (("thé", "cp1252", None), ("чай", "cp1251", "cp1251")):
        encoder = encoder_of(read(f"kind,label\ntea,a\n{word},b\n".encode(charset), charset=stated))
        text = "kind\n" + "tea\n" * 20 + f"{word}\n"
        for content in text.encode(charset), text.encode():
            assert inputs_of(encoder, saved(content))[0] == [[1, 0]] * 20 + [[0, 1]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kinds,size\nred,1\n", r"lacks 1 column that the model needs: 'kind'\. If 'kinds' is"),
        ("a,b\nred,1\n", "lacks 2 columns that the model needs: 'size', 'kind'"),
        ("kind,size,size\nred,1,2\n", "are all called 'size'"),
        ("kind,size\nred,1\nred,big\n", "Column 'size' holds 'big' on line 3"),
        ("kind,size\nred,1\nred\n", "Line 3 has 1 cell"),
        ("kind,size\nred,7%\n", "has it as plain numbers"),
        ("kind;size\nred;1,234\n", "could have decimals or a thousands separator"),
        ('kind,size\nred,"1,234"\nred,"1,5"\n', "could have decimals or a thousands separator"),
        ("1,2,3,4,5\n", "5 columns to match by position, and the model needs 2 or 3 or 4"),
        ("", "The file is empty"),
    ],
)
def test_a_mistake_is_named(read, saved, text, message):
    with pytest.raises(UsageError, match=message):
        inputs_of(encoder_of(read(TRAINING)), saved(text), chunk_rows=1)


def test_another_unit_or_currency_and_a_cut_archive_are_refused(read, saved):
    encoder = encoder_of(read("mass,cost,label\n70 kg,$1,a\n90 kg,$2,b\n"))
    assert inputs_of(encoder, [["60kg", "$3"], [80, 4]])[0] == [[60, 3], [80, 4]]
    for row, unit in ((["150 lb", "$3"], "kg"), (["60 kg", "€3"], r"\$")):
        with pytest.raises(UsageError, match=f"the training data has it in {unit}"):
            inputs_of(encoder, row)
    with pytest.raises(UsageError, match="truncated or damaged"):
        inputs_of(encoder, saved(gzip.compress(b"mass,cost\n" + b"1,2\n" * 99)[:-9], "cut.csv.gz"))


def test_the_decimal_mark_may_show_only_in_a_later_chunk(read, saved):
    path = saved("kind;size\nred;1,234\nred;1.234\nred;2,5\n")
    inputs, _ = inputs_of(encoder_of(read(TRAINING)), path, chunk_rows=1)
    assert [row[0] for row in inputs] == pytest.approx([1.234, 1234, 2.5])


def test_arrays_keep_their_numbers_and_must_have_the_shape(saved, tmp_path):
    encoder = ArrayEncoder((2,))
    rows = [[1.5, 2], [3, 4]]
    np.save(tmp_path / "rows.npy", rows)
    np.savez(tmp_path / "rows.npz", x=rows, y=[0, 1])
    for given_rows in rows, tmp_path / "rows.npy", tmp_path / "rows.npz", saved("a,b\n1.5,2\n3,4"):
        assert inputs_of(encoder, given_rows, chunk_rows=1)[0] == rows
    np.save(tmp_path / "pickled.npy", np.array([{}]))
    for wrong, message in [
        (np.ones((2, 3)), r"records of shape \(2,\)"),
        ([[1, 2], [3, np.nan]], "NaN.* in record 1"),
        (saved("1,2\n3,\n"), "line 2, and the model needs a number"),
        (tmp_path / "pickled.npy", "pickled"),
    ]:
        with pytest.raises(UsageError, match=message):
            inputs_of(encoder, wrong, chunk_rows=1)


def test_rows_of_unequal_length_and_a_folder_are_refused(read, tmp_path):
    for rows, message in (([[7, "red"], [7]], "differ in length"), (tmp_path, "takes a table")):
        with pytest.raises(UsageError, match=message):
            inputs_of(encoder_of(read(TRAINING)), rows)


def test_one_transparent_image_is_not_a_stack_of_gray_ones():
    encoder = ImageEncoder((5, 5, 3))
    assert inputs_of(encoder, np.zeros((5, 5, 4), np.uint8))[0] == [[[[255] * 3] * 5] * 5]
    with pytest.raises(UsageError, match="The images have shape"):
        inputs_of(encoder, np.zeros((2, 0, 0, 3), np.uint8))


def test_a_pretrained_tokenizer_comes_from_the_models_folder(tmp_path):
    words = {"type": "WordLevel", "vocab": {"?": 0, "tea": 1, "milk": 2}, "unk_token": "?"}
    stored = {"version": "1.0", "model": words, "pre_tokenizer": {"type": "Whitespace"}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(stored))
    encoder = TextEncoder(length=3, vocabulary=3, start=0, pretrained=True)
    (chunk,) = encoder.read(["milk tea", "tea and more milk"], base.Notes(), tmp_path)
    assert chunk.inputs.tolist() == [[2, 1, -1], [1, 0, 0]]


#: In thousandths. Numbers such as 1.234 and 1,234 are the ones that other rows could sway.
amounts = st.none() | st.integers(1000, 9999) | st.integers(0, 9999).map(lambda n: 1000 * n)
records = st.tuples(amounts, amounts, st.sampled_from(["x", "y", "new", ""]), st.booleans())


@given(
    st.lists(records, min_size=1, max_size=6),
    st.sampled_from([(",", "."), (";", ","), ("\t", "."), ("\t", ",")]),
    st.integers(1, 4),
)
def test_a_row_does_not_depend_on_other_rows_or_on_chunks(tmp_path_factory, rows, dialect, size):
    path = tmp_path_factory.mktemp("rows") / "rows.csv"
    (delimiter, mark) = dialect

    def written(lines):
        path.write_text("".join(delimiter.join(line) + "\n" for line in lines))
        return path

    def spelled(amount):
        if amount is None or amount % 1000:
            return "" if amount is None else f"{amount / 1000:.3f}".replace(".", mark)
        return f"{amount // 1000:,}".replace(",", {",": "", ";": "."}.get(delimiter, " "))

    header = ["size", "mass", "kind"]
    training = [
        [*header, "label"],
        [f"0{mark}5", "2 kg", "x", "a"],
        [f"0{mark}5", "4 kg", "y", "b"],
    ]
    encoder = encoder_of(read_table(written(training), standardize=False))
    lines = [
        [spelled(a), spelled(b) + (" kg" if has_unit and b is not None else ""), kind]
        for a, b, kind, has_unit in rows
    ]
    expected = [
        [0.5 if a is None else a / 1000, 3 if b is None else b / 1000, kind == "x", kind == "y"]
        for a, b, kind, _ in rows
    ]
    together, _ = inputs_of(encoder, written([header, *lines]), size)
    alone = [inputs_of(encoder, written([header, line]))[0][0] for line in lines]
    assert together == alone == np.float32(expected).tolist()


@given(
    st.lists(
        st.tuples(
            st.none() | st.integers(-(10**6), 10**6),
            st.floats(-1e6, 1e6, width=32) | st.just(np.nan) | st.just(1.125),
            st.none() | st.booleans(),
            st.sampled_from([None, "1", "3+", "a, b", "other"]),
        ),
        min_size=1,
        max_size=5,
    ),
    st.sampled_from(["as built", "nullable", "categorical", "read back"]),
)
def test_a_data_frame_gives_what_its_csv_file_does(tmp_path_factory, rows, types):
    path = tmp_path_factory.mktemp("rows") / "rows.csv"
    path.write_text('n,x,ok,kind,label\n1,0.5,true,1,a\n5,2.5,false,3+,b\n2,1,true,"a, b",a\n')
    encoder = encoder_of(read_table(path))
    frame = pd.DataFrame(rows, columns=["n", "x", "ok", "kind"])
    frame.to_csv(path, index=False)
    frame = {
        "as built": frame,
        "nullable": frame.convert_dtypes(),
        "categorical": frame.astype("category"),
        "read back": pd.read_csv(path),
    }[types]
    from_frame, _ = inputs_of(encoder, frame, chunk_rows=2)
    assert (from_frame, len(from_frame)) == (inputs_of(encoder, path)[0], len(rows))


def held_out(path, trained, **options):
    return read_table(path, encoding=trained.encoding, layout=trained.layout, **options)


def test_the_encoded_table_keeps_its_bytes(read):
    """Stage keys hash these arrays, so any other bytes would retrain every stored study."""
    rows = (
        f'{n},{n * n % 47}.5 kg,"$1,{n % 7}00.25",{("red", "Blue", "")[n % 3]},'
        f"{('true', 'false', '?')[n * n % 3]},{n * n % 11 or ''},{(10, 9)[n % 2]}\n"
        for n in range(40)
    )
    data = read("id,mass,cost,kind,ok,count,label\n" + "".join(rows), standardize=True)
    arrays = b"".join(array.tobytes() for array in (data.inputs, data.labels, data.rows))
    digest = hashlib.sha256(arrays + json.dumps([data.encoding, data.classes]).encode())
    assert digest.hexdigest()[:16] == "674d2035245b9d69"


def test_held_out_rows_may_be_new_and_of_one_class(read, saved):
    trained = read("day,ward,mass,label\n" + "2024-01-03,N,70 kg,a\n2024-06-26,S,90 kg,b\n" * 2)
    path = saved("Ward,day,mass,label\nW,2025-02-01,60,b\nS,2025-02-02,,b\n")
    for data in held_out(path, trained), read_table(path, encoding=trained.encoding):
        assert data.inputs.tolist() == [[3, 0, 0, 60], [3, 0, 1, 80]]
        assert {notice.code: notice.fields for notice in data.notices} == {
            "unseen_categories": {"count": 1, "columns": ["Ward"]},
            "filled_cells": {"count": 1, "columns": ["mass"]},
        }


def test_held_out_rows_follow_the_training_tables_layout(read, saved):
    trained = read("size;kind;label\n1,5;чай;a\n2,5;tea;b\n".encode("cp1251"), charset="cp1251")
    data = held_out(saved("1,234;чай;b\n"), trained, charset="cp1251")
    assert (data.inputs.tolist(), data.classes) == ([[np.float32(1.234), 0, 1]], ("b",))


def test_held_out_rows_in_another_currency_are_refused(read, saved):
    with pytest.raises(UsageError, match=r"the training data has it in \$"):
        held_out(saved("cost,label\n€1,a\n€2,b\n"), read("cost,label\n$1,a\n$2,b\n"))


@pytest.mark.parametrize("trained_on", [["None"], [""], ["None", ""]])
def test_none_is_one_category_in_a_file_and_as_the_nan_of_pandas(read, saved, trained_on):
    rows = "".join(f"{kind},1,a\nPollen,2,b\n" for kind in trained_on)
    encoder = encoder_of(read("allergy,x,label\n" + rows))
    path = saved("allergy,x\nNone,3\n,4\nPollen,5\n")
    for given_rows in path, pd.read_csv(path):
        assert inputs_of(encoder, given_rows)[0] == [[1, 0, 3], [1, 0, 4], [0, 1, 5]]


def test_a_stored_encoding_with_both_none_and_missing_keeps_them_apart(saved):
    encoding = [{"name": "allergy", "categories": ["", "None"]}]
    data = read_table(saved("allergy,label\nNone,a\n,b\n"), encoding=encoding)
    assert data.inputs.tolist() == [[0, 1], [1, 0]]


@settings(derandomize=True, max_examples=120, deadline=None, database=None)
@given(
    rows=st.lists(
        st.tuples(
            st.none() | st.integers(-(10**6), 10**6).map(lambda cents: cents / 100),
            st.sampled_from([None, "70 kg", "81kg", "0", "102 KG"]),
            st.sampled_from([None, "true", "FALSE"]),
            st.sampled_from([None, "None", "n/a", "red", "Red", "São Paulo", "a, b", "3+", "1"]),
        ),
        min_size=2,
        max_size=6,
    ),
    trained_as=st.sampled_from(list(WRITERS)),
    saved_as=st.sampled_from(list(WRITERS)),
    min_people=st.integers(1, 3),
    order=st.permutations(["cost", "mass", "ok", "kind", "label"]),
)
def test_training_held_out_and_prediction_read_a_row_alike(
    tmp_path_factory, rows, trained_as, saved_as, min_people, order
):
    usual = [(0.5, f"{60 + n} kg", "true", "blue") for n in range(7)]
    frame = pd.DataFrame(rows + usual, columns=["cost", "mass", "ok", "kind"])
    frame["label"] = ["ab"[index % 2] for index in frame.index]
    training = tmp_path_factory.mktemp("training") / trained_as
    WRITERS[trained_as](frame, training)
    trained = read_table(training, statistics=Statistics(min_people))
    further = tmp_path_factory.mktemp("further") / saved_as
    WRITERS[saved_as](frame[order][: len(rows)], further)

    expected = trained.inputs[: len(rows)].tolist()
    assert held_out(further, trained).inputs.tolist() == expected
    assert read_table(further, encoding=trained.encoding).inputs.tolist() == expected
    assert inputs_of(encoder_of(trained), further, chunk_rows=2)[0] == expected
    assert inputs_of(encoder_of(trained), frame[: len(rows)])[0] == expected
