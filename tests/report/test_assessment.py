"""What is decided about some results, before any of it is put into words."""

import dataclasses

import pytest

from entangle.measure.assessment import (
    Learning,
    Outcome,
    Shortfall,
    assess,
    confirmed_choice,
    learning_notices,
    shipping_notices,
)
from entangle.report.search import more_records
from entangle.results import Figures, Results, Search
from entangle.stats.intervals import Interval

#: A constant prediction where 8% are admitted.
CONSTANT = {
    "test_accuracy": Interval(0.92, 0.89, 0.95),
    "test_auroc": Interval(0.5, 0.5, 0.5),
    "test_log_loss": Interval(0.28, 0.22, 0.35),
}


def search(make, mine, **fields):
    arms = {"plain": make.baseline(worst={"canaries": make.rates(0.9)}), "mine": mine}
    return make.results(arms, frontier=Search(0.03, {}, "mine"), **fields)


@pytest.mark.parametrize(
    ("learned", "figures", "expected", "words"),
    [
        (True, {}, Learning.SHOWN, None),
        (None, {}, None, None),
        (False, {"test_auroc": Interval(0.65, 0.55, 0.75)}, Learning.SHOWN, None),
        (False, {"test_auroc": Interval(0.65, 0.49, 0.8)}, Learning.NOT_SHOWN, "too few"),
        (False, {"test_log_loss": Interval(0.25, 0.18, 0.3)}, Learning.NOT_SHOWN, "too few"),
        (False, {"test_auroc": Interval(0.51, 0.48, 0.54)}, Learning.SHOWN_NOT, "learned nothing"),
    ],
)
def test_learning_is_shown_not_shown_or_shown_not_to_be(make, learned, figures, expected, words):
    arm = dataclasses.replace(make.arm(learned=learned), utility=CONSTANT | figures)
    results = make.results({"model": arm}, constant=CONSTANT)
    assert assess(results).learning.get("model") == expected
    notices = [(each.code, words in each.text) for each in learning_notices(results)]
    assert notices == ([("not_shown_to_learn", True)] if words else [])


def test_without_a_constant_nothing_is_shown_not_to_learn(make):
    results = make.results({"model": make.blank()}, constant={})
    assert assess(results).learning == {"model": Learning.NOT_SHOWN}


@pytest.mark.parametrize(
    ("accuracy", "records", "canaries", "learned", "shortfalls"),
    [
        (0.88, 0.8, 0.8, True, []),
        (0.88, 0.8, 0.889, True, []),
        (0.88, 0.8, 0.891, True, [Shortfall.NO_CLEAR_FALL]),
        (0.88, 0.7, 0.9, True, [Shortfall.NO_CLEAR_FALL]),
        (0.88, 0.8, 0.8, False, [Shortfall.LEARNING]),
        (0.86, 0.7, 0.8, True, [Shortfall.COST]),
        (0.88, 0.9, 0.8, True, [Shortfall.ROSE_ELSEWHERE]),
    ],
)
def test_a_choice_must_keep_its_budget_and_clearly_leak_less(
    make, accuracy, records, canaries, learned, shortfalls
):
    worst = {"canaries": make.rates(canaries)}
    results = search(make, make.arm(auc=records, utility=accuracy, learned=learned, worst=worst))
    assert confirmed_choice(results) == (None if shortfalls else "mine")
    assert assess(results).shortfalls == shortfalls


@pytest.mark.parametrize(
    ("perplexity", "outcome"),
    # From 0.9, the budget of 3% ends at 0.927, and intervals reach 0.01 to each side.
    [
        (0.91, Outcome.CONFIRMED),
        (0.92, Outcome.COST_UNSETTLED),
        (0.929, Outcome.COST_UNSETTLED),
        (0.94, Outcome.UNCONFIRMED),
    ],
)
def test_the_cost_in_an_error_is_its_relative_rise(make, perplexity, outcome):
    results = search(make, make.arm(utility=perplexity), utility="test_perplexity")
    results = dataclasses.replace(results, chosen=confirmed_choice(results))
    assert assess(results).outcome == outcome


@pytest.mark.parametrize(("auc", "best"), [(0.98, "mine"), (None, "mine"), (0.495, "other")])
def test_a_control_that_moves_the_leak_to_the_reference_set_is_not_the_best(make, auc, best):
    worst = {"reference": make.rates(auc)} if auc else {}
    other = make.arm(auc=0.55, trains_on_reference=True, worst=worst)
    results = make.results({"plain": make.baseline(), "mine": make.rewinding(), "other": other})
    assert assess(results).best == best


def test_the_candidate_stays_the_best_unless_another_is_clearly_better(make):
    arms = {"plain": make.baseline(), "mine": make.rewinding(), "other": make.arm(auc=0.695)}
    assert assess(make.results(arms)).best == "mine"


def test_a_shipped_model_is_judged_against_its_study(make):
    def codes(results, name, auc=0.55, **utility):
        measured = Figures(100, utility, {"records": make.rates(auc)})
        return [each.code for each in shipping_notices(results, name, measured)]

    constant = CONSTANT | {"test_balanced_accuracy": Interval(0.5, 0.5, 0.5)}
    results = dataclasses.replace(make.visits(), constant=constant)
    assert codes(results, "mine") == []
    assert codes(results, "plain") == ["no_defense", "not_recommended"]
    assert codes(results, "mine", auc=0.6) == ["leaks_more"]
    assert codes(results, "mine", test_log_loss=make.interval(0.4)) == ["worse_than_constant"]
    assert codes(results, "mine", test_balanced_accuracy=make.interval(0.49)) == ["one_answer"]
    tight = dataclasses.replace(results, frontier=Search(0.02, {}, "mine"))
    assert codes(tight, "mine") == ["cost_unsettled"]


def test_a_scenarios_results_survive_the_file_though_no_shared_code_knows_them(make):
    arms = {"plain": make.baseline(worst={"spy": make.rates(0.9)})}
    arms["mine"] = make.rewinding(worst={"spy": make.rates(0.8)})
    results = make.results(arms, scenarios={"riddles": {"1": "holds"}})
    content = results.to_json()
    assert content["riddles"] == {"1": "holds"}
    assert content["arms"]["mine"]["spy"]["lira"]["auc"]["value"] == 0.8
    assert Results.from_json(content) == results


def test_the_records_that_would_settle_a_cost_follow_from_its_interval(make):
    """It is 1.5 points, give or take 1. Half as wide an interval takes four times the records."""
    results = make.visits(pool=600, reference=200, test=200)
    assessment = assess(dataclasses.replace(results, frontier=Search(0.02, {}, "mine")))
    assert assessment.growth_to_settle == pytest.approx(4)
    assert "about 3,000 more records" in more_records(assessment)[0]
    assert assess(results).growth_to_settle is None
