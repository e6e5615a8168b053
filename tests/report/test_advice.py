"""The recommendation says what the verdict says."""

import dataclasses

import pytest

from entangle.report.advice import advice
from entangle.report.verdict import verdict
from entangle.results import ArmResult, Headline, Role, Search

FAILED = {role: ArmResult(role, error="It diverged.") for role in Role}


def assert_agree(results, in_verdict, action):
    assert in_verdict in verdict(results).answer
    assert advice(results).action.startswith(action)


@pytest.mark.parametrize(
    ("fields", "in_verdict", "action"),
    [
        ({"auc": 0.7}, "reduced leakage", "Prefer the defense “mine” to no defense"),
        ({"auc": 0.795}, "no clear difference", "Do not rely on the defense “mine”"),
        ({"auc": 0.9}, "increased leakage", "Do not use the defense “mine”"),
        ({"auc": 0.5, "learned": False}, "learned nothing", "Do not use the model with the"),
    ],
)
def test_a_study(make, fields, in_verdict, action):
    arms = {"plain": make.baseline(), "mine": make.rewinding(**fields)}
    assert_agree(make.results(arms), in_verdict, action)


@pytest.mark.parametrize(
    ("choice", "chosen", "in_verdict", "action"),
    [
        ("mine", "mine", "ship mine", "Use the defense “mine”."),
        ("mine", None, "Nothing was confirmed", "No defense can be recommended: nothing was conf"),
        (None, None, "Nothing fits", "No defense can be recommended: nothing fits"),
        ("failed", None, "Nothing fits", "No defense can be recommended: nothing fits"),
    ],
)
def test_a_search(make, choice, chosen, in_verdict, action):
    arms = {"plain": make.baseline(), "mine": make.arm(), "failed": FAILED[Role.CONTROL]}
    results = make.results(arms, frontier=Search(0.03, {}, choice), chosen=chosen)
    assert_agree(results, in_verdict, action)
    assert "3 points of accuracy" in advice(results).reasons[0]


def test_a_search_whose_baseline_failed(make):
    results = make.results({"plain": FAILED[Role.BASELINE]}, frontier=Search(0.03, {}, None))
    assert_agree(results, "compared nothing", "Draw no conclusion")


@pytest.mark.parametrize(
    ("fields", "in_verdict", "action"),
    [
        ({"auc": 0.52}, "leaks membership", "Treat the model as revealing"),
        ({"auc": 0.505}, "no clear leak", "No clear leak was found in the model."),
        ({"auc": 0.505, "learned": False}, "no clear leak", "Do not use the model: it learned"),
    ],
)
def test_one_arm(make, fields, in_verdict, action):
    assert_agree(make.results({"model": make.arm(**fields)}), in_verdict, action)


def test_no_leak_on_average_does_not_hide_a_class_that_leaks(make):
    results = make.results({"model": make.arm(auc=0.505, by_class={"rare": make.rates(0.9)})})
    assert_agree(results, "no clear leak", "Treat the model as revealing some of")


def test_a_baseline_that_learned_nothing_is_admitted(make):
    results = make.results({"plain": make.baseline(learned=False)}, frontier=Search(0.03, {}, None))
    assert advice(results).reasons[-1].startswith("The model with no defense learned nothing")


def test_a_failed_candidate_is_not_recommended(make):
    results = make.results({"plain": make.baseline(), "mine": FAILED[Role.CANDIDATE]})
    assert_agree(results, "plain leaks membership", "Treat the model with no defense as revealing")


def test_a_better_control_is_named_unless_it_learned_nothing(make):
    arms = {"plain": make.baseline(), "mine": make.rewinding()}
    arms |= {"blank": make.arm(auc=0.5, learned=False), "simple": make.arm(auc=0.6)}
    assert advice(make.results(arms)).reasons[1:] == [
        "It still leaks.",
        "The method “simple” leaked even less, so compare the costs in the full report.",
    ]


def test_a_gain_on_canaries_does_not_hide_a_loss_on_ordinary_records(make):
    arms = {
        "plain": make.baseline(worst={"canaries": make.rates(0.99, 0.9)}),
        "mine": make.rewinding(auc=0.9, worst={"canaries": make.rates(0.9, 0.3)}),
    }
    results = make.results(arms, 2, headline=Headline("canaries", "tpr@0.01"))
    assert advice(results).reasons[:2] == [
        "It clearly reduced leakage on planted test records.",
        "On ordinary records, leakage rose.",
    ]


@pytest.mark.parametrize(("budget", "is_past"), [(0.02, True), (0.03, False)])
def test_a_cost_that_may_be_past_the_budget_is_admitted(make, budget, is_past):
    results = make.visits()  # It loses 1.5 points, give or take 1.
    results = dataclasses.replace(results, frontier=Search(budget, {}, "mine"))
    assert ("past the budget" in verdict(results).answer) == is_past
    assert any("could be above the limit" in each for each in advice(results).reasons) == is_past
