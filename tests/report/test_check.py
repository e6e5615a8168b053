"""`entangle check`, on workdirs that are made by hand and on a release's."""

import dataclasses
import json

import pytest

from entangle.messages import warning
from entangle.results import ArmResult, Rates, Role, Search


@pytest.fixture
def check(command, provenance, tmp_path):
    """Gives the status, and all that was printed on one line."""

    def run(results, flags="--max_auc=0.6"):
        (tmp_path / "results.json").write_text(json.dumps(results.to_json()))
        (tmp_path / "config.json").write_text(json.dumps(provenance))
        status, output, errors = command("check", tmp_path, *flags.split())
        return status, " ".join((output + errors).split())

    return run


@pytest.mark.parametrize(
    ("auc", "status", "words"),
    # Intervals reach 0.01 to each side.
    [(0.589, 0, "Passed"), (0.591, 3, "could be over the limit"), (0.62, 3, "is over the limit")],
)
def test_the_upper_bound_decides(make, check, auc, status, words):
    found, text = check(make.results({"model": make.arm(auc=auc)}))
    assert (found, words in text) == (status, True)


@pytest.mark.parametrize("group", ["canaries", "people", "reference", "known_start", "server"])
def test_every_group_of_records_counts(make, check, group):
    for auc, status in ((0.55, 0), (0.7, 3)):
        arm = make.arm(auc=0.5, worst={group: make.rates(auc)})
        assert check(make.results({"model": arm}))[0] == status


def test_a_subgroup_counts_and_one_that_is_too_small_is_named(make, check):
    sizes = {"class_sizes": {"no": 90, "rare": 3}, "subgroup_sizes": {"ward": {"b": 93}}}
    for auc, status in ((0.55, 0), (0.7, 3)):
        by_column = {"ward": {"b": make.rates(auc)}}
        arm = make.arm(auc=0.5, by_class={"no": make.rates(0.5)}, by_column=by_column)
        found, text = check(make.results({"model": arm}, data=sizes))
        assert found == status
        assert "too small to measure: the class 'rare' (3 records)." in text
    assert "The AUC is over the limit on: the group with ward 'b' (93 records)." in text


@pytest.mark.parametrize(
    ("tpr", "of_class", "status"),
    [(0.03, 0.03, 0), (0.045, 0.03, 3), (None, 0.03, 3), (0.03, None, 3)],
)
def test_a_tpr_must_be_resolved_and_under_its_limit(make, check, tpr, of_class, status):
    worst = {"records": make.rates(0.55, tpr)}
    arm = make.arm(worst=worst, by_class={"no": make.rates(0.55, of_class)})
    assert check(make.results({"model": arm}), "--max_auc=0.6 --max_tpr=0.05")[0] == status


def test_an_audit_that_could_not_see_a_leak_never_passes(make, check):
    safe = make.arm(auc=0.5)
    few = make.arm(auc=0.5, worst={"canaries": Rates.unresolved(0.5)})
    cut = {"notices": [warning("cut_texts", "Any words.")]}
    unseen = dataclasses.replace(safe, trains_on_reference=True)
    assert check(make.one_model(8, arm=safe))[0] == 0
    for results, words in (
        (make.one_model(arm=safe), "had no shadow models"),
        (make.results({"model": safe}, data=cut), "Texts were cut short"),
        (make.results({"model": make.arm(auc=0.2)}), "far below 50%"),
        (make.results({"model": few}), "The AUC is unresolved on: canaries."),
        (make.results({"model": unseen}), "trained on the reference set"),
        (make.results({"model": ArmResult(Role.CONTROL, error="No.")}), "has no figures"),
    ):
        status, text = check(results)
        assert (status, words in text) == (3, True), text


def test_it_checks_the_searchs_choice_or_the_named_arm_and_otherwise_asks(make, check):
    search = make.visits()
    assert check(search)[0] == 0
    assert check(search, "--max_auc=0.6 --arm=plain")[0] == 3
    unconfirmed = dataclasses.replace(search, frontier=Search(0.03, {}, "mine"), chosen=None)
    for results in (unconfirmed, dataclasses.replace(unconfirmed, frontier=None)):
        status, text = check(results)
        assert (status, "Pass --arm=NAME, with one of 'plain', 'mine'" in text) == (2, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max_auc=60", "such as --max_auc=0.6 for 60%"),
        ("--max_auc=nan", "is no limit"),
        ("--max_auc=0.6 --max_tpr=1", "such as --max_tpr=0.05 for 5%"),
        ("", "A limit is missing"),
        ("--max_auc=0.6 --arm=mien", "Did you mean 'mine'?"),
    ],
)
def test_bad_usage_is_refused(make, check, flags, message):
    status, text = check(make.visits(), flags)
    assert (status, message in text) == (2, True)


def test_a_releases_workdir_is_checked_by_its_stored_upper_bound(command, released):
    stored = json.loads((released / "run/results.json").read_text())
    high = stored["arms"]["undefended"]["worst"]["records"]["auc"]["high"]
    for limit, status in ((high + 1e-6, 0), (high, 3)):
        flags = f"--max_auc={limit}", "--arm=undefended"
        assert command("check", released / "run", *flags)[0] == status
