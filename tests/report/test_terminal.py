import dataclasses

import pytest

from entangle import progress
from entangle.report import terminal
from entangle.results import Protected


def test_a_table_is_plain_text_with_each_name_whole_and_literal(make, monkeypatch):
    for variable, value in {"FORCE_COLOR": "1", "COLUMNS": "30", "TERM": "xterm"}.items():
        monkeypatch.setenv(variable, value)
    names = ["[bold]mine[/x]", ":smile:", "wide:widths=[16, 16] " * 6 + "end"]
    text = terminal.closing_text(make.results({name: make.arm() for name in names}))
    header, rule, *rows = text.splitlines()[:5]
    assert "\x1b" not in text
    assert set(rule) == {"-"}
    for name, row in zip(names, rows, strict=True):
        assert row.startswith(name)
        assert row.endswith("90.0 [89.0, 91.0]  70.0 [69.0, 71.0]        unresolved")
        assert len(row) == len(header)


def test_protection_shows_each_measure_in_its_own_unit(make):
    def each(value):
        return dict.fromkeys(["train_accuracy", "test_perplexity"], make.interval(value))

    empty = {"settings": {}, "config": {}, "versions": {}, "encoding": []}
    summary = Protected(
        format=1,
        arm="mine",
        privacy=None,
        records={"train": 1200},
        weights=2000,
        masked=100,
        before=each(0.9),
        after=each(0.8),
        change=each(-0.1),
        cautions=["Take care."],
        classes=None,
        **empty,
    )
    text = " ".join(terminal.protection_text(summary).split())
    assert "train accuracy % 90.0 [89.0, 91.0] 80.0 [79.0, 81.0] -10.0 [-11.0, -9.0]" in text
    assert "test perplexity 0.90 [0.89, 0.91] 0.80 [0.79, 0.81] -0.10 [-0.11, -0.09]" in text
    assert "has a cost" not in text  # Perplexity fell, and members' accuracy is no cost.
    worse = terminal.protection_text(dataclasses.replace(summary, change=each(0.1)))
    assert "it changed test perplexity by +0.10 [+0.09, +0.11]." in " ".join(worse.split())
    assert text.endswith("mine, which reset 100 of 2,000 weights. Records: 1,200 train. Take care.")


@pytest.mark.parametrize(("seconds", "shown"), [(64.6, "0:01:05"), (7265, "2:01:05")])
def test_a_duration_is_in_whole_seconds(seconds, shown):
    assert progress.clock(seconds) == shown
