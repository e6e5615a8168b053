import hypothesis
import pytest
from hypothesis import strategies

from entangle import UsageError
from entangle.data import sources
from entangle.data.texts import reader as texts
from entangle.data.texts import tokens


def read(path, length=8, as_text=False, **options):
    found = sources.reader_for(str(path), as_text=as_text)(**options)
    dataset = tokens.tokenize(found, tokens.Bytes(), length)
    return [tokens.text_of(row, dataset.tokenizer) for row in dataset.labels], dataset


def test_json_lines_count_what_was_dropped_cut_or_replaced(tmp_path):
    lines = [
        b'{"text": "one"}',
        b"",
        b'{"Text": " one "}',
        b'{"text": null}',
        b'{"text": "caf\xe9"}',
    ]
    lines += [b'{"text": "a long text"}', b'{"text": "a long test"}', b'{"text": "\\ud800"}']
    (tmp_path / "a.jsonl").write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(lines))
    found, dataset = read(tmp_path / "a.jsonl")
    assert found == ["one", "caf\ufffd", "a long t", "\ufffd"]
    assert dataset.rows.tolist() == [1, 5, 6, 8]
    assert dataset.inputs[0].tolist() == [256, *b"on", -1, -1, -1, -1, -1]
    assert dataset.notes == (
        "Invalid UTF-8 is U+FFFD in 2 texts, in 'a.jsonl'.",
        "Dropped 1 text with nothing in it.",
        "Dropped 2 texts that repeated an earlier one.",
        "Cut 1 text to the first 8 tokens.",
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
        ('{"body": "a"}', "line 1: 'text'. Choose from: body"),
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
    found = texts.Texts(["z", *given], list(range(len(given) + 1)))
    dataset = tokens.tokenize(found, tokens.Bytes(), 4)
    real = dataset.labels >= 0
    assert len({row.tobytes() for row in dataset.labels}) == len(real)
    assert ((dataset.inputs >= 0) == real).all()
    assert (dataset.inputs[:, 1:] == dataset.labels[:, :-1])[real[:, 1:]].all()


def test_one_column_may_hold_delimiters_and_whole_documents(tmp_path):
    lines = ["one two; three", "four, five six", "x" * 200_000]
    (tmp_path / "a.csv").write_text("\n".join(["Text", *lines]))
    assert texts.read_text_column(tmp_path / "a.csv").texts == lines
    with pytest.raises(UsageError, match="syntax included"):
        texts.read_text_files(tmp_path)
