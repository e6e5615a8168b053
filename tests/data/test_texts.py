import hypothesis
import pytest
from hypothesis import strategies

from entangle import UsageError
from entangle.data import sources
from entangle.data.texts import datasets, tokens
from entangle.data.texts.reader import Texts, read_text_files
from entangle.data.texts.records import read_text_column


def read(path, length=8, as_text=False, **options):
    found = sources.reader_for(str(path), as_text=as_text)(**options)
    dataset = datasets.tokenize(found, tokens.Bytes(), length)
    return [tokens.text_of(row, dataset.tokenizer) for row in dataset.labels], dataset


def test_json_lines_count_what_was_dropped_cut_or_replaced(tmp_path):
    lines = [
        b'{"text": "one"}',
        b"",
        b'{"Text": " one "}',
        b'{"text": null}',
        b'{"text": "caf\xef\xbf\xbd"}',
    ]
    lines += [b'{"text": "a long text"}', b'{"text": "a long test"}', b'{"text": "\\ud800"}']
    (tmp_path / "a.jsonl").write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(lines))
    found, dataset = read(tmp_path / "a.jsonl")
    assert found == ["one", "caf\ufffd", "a long t", "\ufffd"]
    assert dataset.rows.tolist() == [1, 5, 6, 8]
    assert dataset.inputs[0].tolist() == [256, *b"on", -1, -1, -1, -1, -1]
    assert dataset.notes == (
        "Found damaged characters (U+FFFD) in 2 texts.",
        "Dropped 1 text with nothing in it.",
        "Dropped 1 text that repeated an earlier one.",
        "Cut 1 text to the first 8 tokens.",
        "Dropped 1 text that matched an earlier one in the first 8 tokens. Raise data.length to "
        "keep them.",
    )


def test_a_column_keeps_its_commas_and_line_breaks(tmp_path):
    (tmp_path / "a.csv").write_text('key,note\nx,"a, b"\ny,"c\nd"\n')
    found, dataset = read(tmp_path / "a.csv", as_text=True, text="note", id_column="key")
    assert (found, dataset.ids.tolist()) == (["a, b", "c\nd"], ["x", "y"])


def test_a_folders_files_are_split_at_the_separator(tmp_path):
    (tmp_path / "a").write_text("one\n%\ntwo\n2\n%\n")
    (tmp_path / "a.dat").write_bytes(b"\0\1")
    (tmp_path / "a.u8").symlink_to("a")
    (tmp_path / "b.txt").write_text("three", encoding="utf-16")
    found, dataset = read(tmp_path, separator="%")
    assert found == ["one", "two\n2", "three"]
    assert (dataset.ids.tolist(), dataset.rows.tolist()) == (["a", "a", "b.txt"], [1, 3, 1])
    assert dataset.notes == ("Skipped 2 hidden, binary or linked files: 'a.dat', 'a.u8'.",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": "a"}\n{"text": "b', "Line 2 is not a JSON object"),
        ('{"body": "a"}', "line 1: Unknown field 'text'. Choose from: body"),
        ('{"text": ["a"]}', "holds a list"),
        ('{"text": " "}', "has no text"),
        ("", "has no text"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, content, message):
    (tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(UsageError, match=message):
        read(tmp_path / "a.jsonl")


@hypothesis.given(strategies.lists(strategies.text("ab é", max_size=6), max_size=8))
def test_records_are_distinct_and_each_input_is_the_token_before(given):
    found = Texts(["z", *given], list(range(len(given) + 1)))
    dataset = datasets.tokenize(found, tokens.Bytes(), 4)
    real = dataset.labels >= 0
    assert len({row.tobytes() for row in dataset.labels}) == len(real)
    assert ((dataset.inputs >= 0) == real).all()
    assert (dataset.inputs[:, 1:] == dataset.labels[:, :-1])[real[:, 1:]].all()


@pytest.mark.parametrize(
    ("name", "template"), [("a.jsonl", '{"text": "%s"}'), ("a.csv", "text\n%s"), ("a.txt", "%s")]
)
def test_every_reader_takes_a_stated_encoding_and_notes_an_assumed_one(tmp_path, name, template):
    path = tmp_path / name
    path.write_text(template % "чай", encoding="cp1251")
    found, dataset = read(path, as_text=True, charset="cp1251")
    assert (found, dataset.notes) == (["чай"], ())
    with pytest.raises(UsageError, match=r"data\.encoding is 'utf-8', but line"):
        read(path, as_text=True, charset="utf-8")

    path.write_text(template % "thé", encoding="cp1252")
    found, dataset = read(path, as_text=True)
    (note,) = dataset.notes
    assert found == ["thé"]
    assert "cp1252" in note and "data.encoding" in note


def test_a_folder_names_the_files_whose_encoding_is_in_doubt(tmp_path):
    for name, encoding in ("a", "cp1252"), ("b", "utf-8"), ("c", "cp1252"):
        (tmp_path / name).write_text("thé", encoding=encoding)
    found = read_text_files(tmp_path)
    (note,) = found.notes
    assert found.texts == ["thé"] * 3
    assert "cp1252 for 'a', 'c'," in note
    with pytest.raises(UsageError, match=r": a: data\.encoding is 'utf-8'"):
        read_text_files(tmp_path, charset="utf-8")


def test_utf_16_without_a_byte_order_mark_must_be_stated(tmp_path):
    (tmp_path / "a.txt").write_text("tea", encoding="utf-16-le")
    for path in tmp_path, tmp_path / "a.txt":
        with pytest.raises(UsageError, match=r"data\.encoding"):
            read_text_files(path)
        assert read_text_files(path, charset="utf-16-le").texts == ["tea"]


def test_one_column_may_hold_delimiters_and_whole_documents(tmp_path):
    lines = ["one two; three", "four, five six", "x" * 200_000]
    (tmp_path / "a.csv").write_text("\n".join(["Text", *lines]))
    assert read_text_column(tmp_path / "a.csv").texts == lines
    with pytest.raises(UsageError, match="syntax included"):
        read_text_files(tmp_path)
