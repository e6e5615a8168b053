"""The recommendation says what the verdict says."""

import dataclasses

import pytest

from entangle.measure.assessment import assess
from entangle.report import advice as advising
from entangle.report import verdict as verdicts
from entangle.report.additions import NONE
from entangle.results import ArmResult, Headline, Role, Search

FAILED = {role: ArmResult(role, error="It diverged.") for role in Role}


def advice(results):
    return advising.advice(assess(results), NONE)


def verdict(results):
    return verdicts.verdict(assess(results))


def assert_agree(results, in_verdict, action):
    assert in_verdict in verdict(results).answer
    assert advice(results).action.startswith(action)


@pytest.mark.parametrize(
    ("fields", "in_verdict", "action"),
    [
        ({"auc": 0.7}, "reduced leakage", "Prefer the defense “mine” to no defense"),
        ({"auc": 0.795}, "no clear difference", "Do not rely on the defense “mine”"),
        ({"auc": 0.9}, "increased leakage", "Do not choose the defense “mine”"),
        (
            {"auc": 0.5, "utility": 0.4, "learned": False},
            "learned nothing",
            "Do not use the model with the",
        ),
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
        (
            {"auc": 0.505, "utility": 0.4, "learned": False},
            "no clear leak",
            "Do not use the model: it learned",
        ),
    ],
)
def test_one_arm(make, fields, in_verdict, action):
    assert_agree(make.results({"model": make.arm(**fields)}), in_verdict, action)


def test_no_leak_on_average_does_not_hide_a_class_that_leaks(make):
    results = make.results({"model": make.arm(auc=0.505, by_class={"rare": make.rates(0.9)})})
    assert_agree(results, "leaks on some groups", "Treat the model as revealing some of")


def test_a_baseline_that_learned_nothing_is_admitted(make):
    results = make.results(
        {"plain": make.blank("baseline"), "b": make.arm()}, frontier=Search(0.03, {}, None)
    )
    assert advice(results).reasons[-1].startswith("The arm 'plain' learned nothing")


def test_a_failed_candidate_is_not_recommended(make):
    results = make.results({"plain": make.baseline(), "mine": FAILED[Role.CANDIDATE]})
    assert_agree(results, "plain leaks membership", "Treat the model with no defense as revealing")


def test_a_better_control_is_recommended_unless_it_learned_nothing(make):
    arms = {"plain": make.baseline(), "mine": make.rewinding(), "blank": make.blank()}
    results = make.results(
        arms
        | {"good": make.arm(auc=0.65), "simple": make.rewinding("control", auc=0.6, utility=0.85)}
    )
    assert_agree(results, "The best arm is simple: its AUC is 60.0%", "Prefer the method “simple”")
    assert advice(results).reasons[1:3] == [
        "With “simple” in place of no defense, accuracy got worse by 5.0 points.",
        "“simple” still leaks.",
    ]


def test_a_control_that_is_too_costly_is_only_mentioned(make):
    arms = {
        "plain": make.baseline(),
        "mine": make.rewinding(),
        "dull": make.arm(auc=0.6, utility=0.7),
    }
    assert advice(make.results(arms)).reasons[1:] == [
        "The defense still leaks.",
        "The method “dull” leaked even less, so compare the costs in the full report.",
    ]


def test_the_best_control_is_named_though_the_candidate_does_not_help(make):
    arms = {
        "plain": make.baseline(),
        "mine": make.rewinding(auc=0.8),
        "simple": make.rewinding("control", auc=0.6),
    }
    assert_agree(make.results(arms), "The best arm is simple", "Do not rely on the defense “mine”")
    assert "The best method is “simple”." in advice(make.results(arms)).reasons


def test_a_gain_on_canaries_does_not_hide_a_loss_on_ordinary_records(make):
    arms = {
        "plain": make.baseline(worst={"canaries": make.rates(0.99, 0.9)}),
        "mine": make.rewinding(auc=0.9, worst={"canaries": make.rates(0.9, 0.3)}),
    }
    results = make.results(arms, 2, headline=Headline("canaries", "tpr@0.01"))
    assert_agree(results, "and increased it on others", "Do not rely on the defense “mine”")
    assert advice(results).reasons[1] == (
        "With the defense, leakage fell on planted test records, but rose on ordinary records."
    )


def test_a_win_on_canaries_alone_is_not_called_a_win(make):
    def canaries(tpr):
        return {"canaries": make.rates(0.9, tpr)}

    arms = {
        "undefended": make.baseline(worst=canaries(0.95)),
        "cwrf": make.rewinding(auc=0.777, worst=canaries(0.8)),
        "early_stop": make.arm(auc=0.75, worst=canaries(0.9)),
    }
    results = make.results(arms, 2, headline=Headline("canaries", "tpr@0.01"))
    assert "leaked less than early stopping" not in verdict(results).answer
    assert verdict(results).details[1] == (
        "Against early stopping, the groups of records disagree: cwrf leaked less on canaries (TPR "
        "at 1% FPR -10.0 [-11.0, -9.0] points) and more on ordinary records (AUC +2.7 [+1.7, +3.7] "
        "points)."
    )
    assert (
        "Compared with “early_stop”, the defense leaked less on planted test records, but more on "
        "ordinary records."
    ) in advice(results).reasons


@pytest.mark.parametrize(("budget", "is_settled"), [(0.02, False), (0.03, True)])
def test_a_cost_that_may_be_past_the_budget_is_never_confirmed(make, budget, is_settled):
    results = make.visits()  # It loses 1.5 points, give or take 1.
    results = dataclasses.replace(results, frontier=Search(budget, {}, "mine"))
    for text in (verdict(results).answer, advice(results).reasons[0]):
        assert ("within" in text.lower()) == is_settled
        assert ("not settled: it could cost up to 2.5 points of accuracy" in text) != is_settled


def test_too_few_records_to_tell_is_not_nothing(make):
    study = make.results({"plain": make.baseline(), "mine": make.unproven("candidate")})
    assert_agree(study, "was not shown to learn", "Test the defense “mine” on more records")
    alone = make.one_model(8, arm=make.unproven())
    assert_agree(alone, "no clear leak", "No clear leak was found in the model.")
    for results in (study, alone):
        text = " ".join([verdict(results).answer, advice(results).action, *advice(results).reasons])
        assert "too few unseen records to tell" in text
        assert "learned nothing" not in text
        assert "do not use" not in text.lower()


def test_a_best_control_that_nearly_always_gives_one_class_is_said_to(make):
    simple = make.arm(auc=0.6)
    arms = {"plain": make.baseline(), "mine": make.rewinding(), "simple": simple}
    results = make.results(arms, constant={"test_balanced_accuracy": make.interval(0.5)})
    simple.utility["test_balanced_accuracy"] = make.interval(0.49)
    assert advice(results).reasons[-1].startswith("It nearly always predicts the same class")


def test_a_control_is_not_said_to_leak_even_less_where_the_groups_disagree(make):
    arms = {
        "plain": make.baseline(worst={"people": make.rates(0.9)}),
        "mine": make.rewinding(worst={"people": make.rates(0.7)}),
        "other": make.arm(auc=0.6, worst={"people": make.rates(0.8)}),
    }
    reasons = " ".join(advice(make.results(arms)).reasons)
    assert "leaked more on ordinary records, but less on people" in reasons
    assert "even less" not in reasons
