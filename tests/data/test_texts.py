import hypothesis
import pytest
from hypothesis import strategies

from entangle import UsageError
from entangle.data import sources
from entangle.data.texts import tokens
from entangle.data.texts.reader import Texts, read_text_files
from entangle.data.texts.records import read_text_column
from entangle.messages import notes_among


def read(path, length=8, as_text=False, **options):
    texts = sources.reader_for(str(path), as_text=as_text)(**options)
    dataset = tokens.tokenize(texts, tokens.Bytes(), length)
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
    texts, dataset = read(tmp_path / "a.jsonl")
    assert texts == ["one", "caf\ufffd", "a long t", "\ufffd"]
    assert dataset.rows.tolist() == [1, 5, 6, 8]
    assert dataset.inputs[0].tolist() == [256, *b"on", -1, -1, -1, -1, -1]
    assert tuple(notes_among(dataset.notices)) == (
        "Found damaged characters (U+FFFD) in 2 texts.",
        "Dropped 1 text with nothing in it.",
        "Dropped 1 text that repeated an earlier one.",
        "Cut 1 text to the first 8 tokens.",
        "Dropped 1 text that matched an earlier one in the first 8 tokens. Raise data.length to "
        "keep them.",
    )


def test_a_column_keeps_its_commas_and_line_breaks(tmp_path):
    (tmp_path / "a.csv").write_text('key,note\nx,"a, b"\ny,"c\nd"\n')
    texts, dataset = read(tmp_path / "a.csv", as_text=True, text="note", id_column="key")
    assert (texts, dataset.ids.tolist()) == (["a, b", "c\nd"], ["x", "y"])


def test_a_folders_files_are_split_at_the_separator(tmp_path):
    (tmp_path / "a").write_text("one\n%\ntwo\n2\n%\n")
    (tmp_path / "a.dat").write_bytes(b"\0\1")
    (tmp_path / "a.u8").symlink_to("a")
    (tmp_path / "b.txt").write_text("three", encoding="utf-16")
    texts, dataset = read(tmp_path, separator="%")
    assert texts == ["one", "two\n2", "three"]
    assert (dataset.ids.tolist(), dataset.rows.tolist()) == (["a", "a", "b.txt"], [1, 3, 1])
    assert tuple(notes_among(dataset.notices)) == (
        "Skipped 2 hidden, binary or linked files: 'a.dat', 'a.u8'.",
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": "a"}\n{"text": "b', "Line 2, column 10 is not valid JSON"),
        ('{"text": "a"}\n["b"]', "Line 2 is not a JSON object"),
        ('{"text": NaN}', "holds a number"),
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
    texts = Texts(["z", *given], list(range(len(given) + 1)))
    dataset = tokens.tokenize(texts, tokens.Bytes(), 4)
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
    texts, dataset = read(path, as_text=True, charset="cp1251")
    assert (texts, tuple(notes_among(dataset.notices))) == (["чай"], ())
    with pytest.raises(UsageError, match=r"data\.encoding is 'utf-8', but line"):
        read(path, as_text=True, charset="utf-8")

    path.write_text(template % "thé", encoding="cp1252")
    texts, dataset = read(path, as_text=True)
    (note,) = notes_among(dataset.notices)
    assert texts == ["thé"]
    assert "cp1252" in note and "data.encoding" in note


def test_a_folder_names_the_files_whose_encoding_is_in_doubt(tmp_path):
    for name, encoding in ("a", "cp1252"), ("b", "utf-8"), ("c", "cp1252"):
        (tmp_path / name).write_text("thé", encoding=encoding)
    texts = read_text_files(tmp_path)
    (note,) = notes_among(texts.notices)
    assert texts.texts == ["thé"] * 3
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


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("labeled", [False, True])
def test_every_reader_of_json_lines_refuses_a_repeated_key(tmp_path, as_text, labeled):
    path = tmp_path / "a.jsonl"
    path.write_text('{"text": "a", "label": 0}\n{"text": "b", "text": "c", "label": 1}')
    with pytest.raises(UsageError, match="line 2: An object has the field 'text' twice"):
        sources.reader_for(str(path), as_text=as_text, labeled=labeled)()


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_a_repeated_key_is_refused_within_a_chat(tmp_path, name):
    record = '{"messages": [{"role": "user", "role": "assistant", "content": "Hi"}]}'
    (tmp_path / name).write_text(record if name == "a.jsonl" else f"[{record}]")
    with pytest.raises(UsageError, match="'role' twice"):
        read(tmp_path / name, as_text=True)
