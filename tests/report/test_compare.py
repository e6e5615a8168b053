"""`entangle compare`, on workdirs that are made by hand and on a release's."""

import base64
import json
import re
from xml.etree import ElementTree

import pytest

from entangle.messages import warning
from entangle.report import comparison
from entangle.report.additions import NONE
from entangle.report.comparison import Workdir, mismatches
from entangle.results import ArmResult, Role


@pytest.fixture
def audit(make, provenance):
    def build(name, auc=0.7, seed=7, mine=None, data=None, config=None, **fields):
        arms = {"plain": make.baseline(), "mine": mine or make.rewinding(auc=auc)}
        results = make.results(arms, data={"fingerprint": "aa"} | (data or {}), **fields)
        return Workdir(
            name, results, provenance | {"config": {"seed": seed} | (config or {})}, NONE
        )

    return build


@pytest.fixture
def saved(audit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save(path, **fields):
        folder = tmp_path / path
        workdir = audit(path, **fields)
        folder.mkdir(parents=True)
        (folder / "results.json").write_text(json.dumps(workdir.results.to_json()))
        (folder / "config.json").write_text(json.dumps(workdir.provenance))
        return folder

    return save


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"data": {"fingerprint": "bb"}}, "The data fingerprint differs (a and b: aa; c: bb)."),
        ({"data": {"fingerprint": None}}, "No data fingerprint is recorded in c,"),
        ({"data": {"pool": 6}}, "The number of records differs (a and b: 4 audited,"),
        ({"data": {"people": 2}}, "The number of people differs (a and b: not known; c: 2)."),
        ({"canaries": 1}, "The number of canaries differs (a and b: 0; c: 1)."),
        ({"audit": {"models": 4, "targets": 4}}, "The number of models differs (a and b: 8; c: 4)"),
        ({"audit": {"attacks": ["loss"]}}, "The set of attacks differs (a and b: lira; c: loss)."),
        ({"utility": "test_perplexity"}, "The measure of utility differs (a and b: test accuracy;"),
        ({"seed": 8}, "The seed differs (a and b: 7; c: 8)."),
    ],
)
def test_each_difference_gives_one_warning(audit, change, expected):
    (sentence,) = mismatches([audit("a"), audit("b", auc=0.6), audit("c", **change)])
    assert sentence.startswith(expected)


def test_other_training_is_named(audit, make, words):
    short = audit("a", config={"train": {"epochs": 1, "batch_size": 50}})
    mine = make.rewinding(settings={"rate": 0.2})
    long = audit("b", mine=mine, config={"train": {"epochs": 60, "batch_size": 50}})
    assert mismatches([short, long]) == [
        "The training differs in train.epochs (a: 1; b: 60) and mine's rate (a: 0.05; b: 0.2). "
        "Arms of the same name are then not the same method."
    ]
    assert "train.epochs 1 60 mine's rate 0.05 0.2" in words(comparison.render([short, long]))


def test_every_point_of_the_plot_is_named(audit, words):
    page = comparison.render([audit("a"), audit("b")])
    svg = ElementTree.fromstring(base64.b64decode(re.search('base64,(.*?)"', page)[1]))
    labels = {"1: plain in a", "2: mine in a", "3: plain in b", "4: mine in b"}
    assert {"1", "2", "3", "4", *labels} <= {element.text for element in svg.iter()}


def test_only_intervals_that_do_not_overlap_count_as_a_difference(audit, make):
    workdirs = [audit("far", 0.621), audit("low", 0.6), audit("near", 0.619)]
    assert comparison.answer(
        [*workdirs, audit("idle", mine=make.rewinding(utility=0.4, learned=False))]
    ) == [
        "Of each audit's best or judged arm, the lowest AUC is for mine in low at "
        "60.0 [59.0, 61.0]%.",
        "It is clearly lower than for mine in far at 62.1 [61.1, 63.1]%.",
        "It cannot be told apart from mine in near at 61.9 [60.9, 62.9]%.",
        "Left out, since it learned nothing: mine in idle.",
    ]
    assert "may explain" in comparison.answer([*workdirs, audit("other", seed=1)])[-1]


def test_failed_arms_and_audits_of_one_model_are_shown_as_such(make, audit, words, provenance):
    arms = {"plain": ArmResult(Role.BASELINE, error="Bad cell 'SECRET'.")}
    failed = make.results(arms, data={"notices": [warning("odd_cell", "SECRET")]})
    workdirs = [
        Workdir("broken", failed, provenance, NONE),
        Workdir("one", make.one_model(), provenance, NONE),
    ]
    for text in words(comparison.render(workdirs)), " ".join(comparison.text(workdirs).split()):
        assert "broken: plain failed" in text
        assert "broken has warnings of its own" in text
        assert "Fewer than two workdirs have a useful arm" in text
        assert "finds much less than a full one" in text
        assert "SECRET" not in text


def test_the_command_compares_a_releases_workdirs_with_new_ones(command, saved, released, words):
    new = saved("<新>[1]")
    stored = json.loads((released / "run/results.json").read_text())
    arguments = "compare", new, released / "run", released / "language", "--output=out/all"
    assert command(*arguments)[0] == 0
    status, output, _ = command(*arguments)  # An earlier comparison may be replaced.
    page = (new.parent / "out/all/report.html").read_text()
    auc = stored["arms"]["undefended"]["worst"]["records"]["auc"]["value"]
    (row,) = (line for line in output.splitlines() if line.startswith("run: undefended"))
    assert (status, f"  {100 * auc:.1f} [" in row) == (0, True)
    for text in " ".join(output.split()), words(page):
        assert "<新>[1]: mine test accuracy % 90.0 [89.0, 91.0] 70.0 [69.0, 71.0]" in text
        assert "No data fingerprint is recorded in run and language" in text
        assert "not paired" in text
    assert "<新>" not in page
    assert sorted(path.name for path in new.iterdir()) == ["config.json", "results.json"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a --output=out", "at least two workdirs"),
        ("a b", "--output is missing"),
        ("a absent --output=out", "absent does not exist"),
        ("a b/results.json --output=out", "is a file"),
        (
            "a old --output=out",
            "old holds no finished study or audit, since it has no results.json",
        ),
        ("a newer --output=out", "written by a newer Entangle"),
        ("a damaged --output=out", "in damaged is damaged"),
        ("a foreign --output=out", "is not Entangle's"),
        ("a old/a --output=out", "both named 'a'"),
        ("a b/../a --output=out", "the same workdir"),
        ("a b --output=b", "b is a workdir"),
        ("a b --output=old/a", "is a workdir"),
        ("a b --output=a/config.json", "It is a file, and not a folder"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(command, saved, tmp_path, arguments, message):
    for name in ("a", "b", "old/a"):
        saved(name)
    for name, content in {"newer": '{"format": 99}', "damaged": "{", "foreign": "[1]"}.items():
        (saved(name) / "results.json").write_text(content)
    status, _, errors = command("compare", *arguments.split())
    assert (status, errors.count("\n")) == (2, 1)
    assert message in errors
    assert not list(tmp_path.rglob("*.html"))
