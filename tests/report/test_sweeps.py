"""Which point of a series is the best, and what the verdict says of it."""

import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from entangle.measure.assessment import Outcome, assess
from entangle.measure.sweeps import Edge
from entangle.report import advice, summary, verdict
from entangle.report.additions import NONE
from entangle.results import ArmResult, Role
from entangle.stats.intervals import Interval

RATES = 0.001, 0.01, 0.03, 0.1, 0.3


def sweep(make, points, name="cwrf", setting="rate", role="candidate"):
    """`points` has an AUC and an accuracy for each value. The baseline's are 0.8 and 0.9."""
    return {
        f"{name}:{setting}={value}": make.rewinding(
            role, {setting: value}, auc=auc, utility=utility, series=name, point={setting: value}
        )
        for value, (auc, utility) in points.items()
    }


def judged(make, points, others=None, **how):
    arms = {"undefended": make.baseline(), **sweep(make, points, **how), **(others or {})}
    return assess(make.results(arms))


@pytest.mark.parametrize("role", ["candidate", "control"])
def test_the_best_rate_is_the_least_leaky_within_the_budget(make, role):
    figures = (0.79, 0.9), (0.7, 0.9), (0.65, 0.88), (0.6, 0.86), (0.5, 0.5)
    assessment = judged(make, dict(zip(RATES, figures, strict=True)), role=role)
    assert (assessment.arm, assessment.best) == ("cwrf:rate=0.03",) * 2
    assert (assessment.outcome, assessment.sweeps[0].edges) == (Outcome.REDUCED, [])
    said = verdict.verdict(assessment)
    # Five intervals of ±1 that hold at once are ±2.576 / 1.960 = ±1.31.
    assert said.answer.startswith(
        "The best rate for cwrf is 0.03, of 5 tried: against undefended, it changes AUC by -15.0 "
        "[-16.3, -13.7] points and test accuracy by -2.0 [-3.3, -0.7] points."
    )
    assert "at most 3 points of accuracy" in said.details[0]


def test_a_fall_that_is_clear_only_as_the_largest_of_many_does_not_count(make):
    points = dict.fromkeys(RATES, (0.8, 0.9)) | {0.1: (0.788, 0.9)}
    assessment = judged(make, points)
    assert (assessment.arm, assessment.best, assessment.sweeps[0].best) == (
        "undefended",
        None,
        None,
    )
    assert "no rate gave a useful model that clearly" in verdict.verdict(assessment).answer
    # Among two, the same fall is clear: its interval is ±2.241 / 1.960 = ±1.14.
    assert judged(make, {rate: points[rate] for rate in (0.03, 0.1)}).best == "cwrf:rate=0.1"


def test_noise_in_leakage_buys_no_loss_of_utility(make):
    assessment = judged(make, {0.01: (0.7, 0.9), 0.03: (0.605, 0.9), 0.1: (0.6, 0.875)})
    assert assessment.best == "cwrf:rate=0.03"
    assert "cannot be told apart from that at 0.1." in verdict.verdict(assessment).answer


def test_the_verdict_names_other_measures_that_the_best_rate_worsens(make):
    results = judged(make, {0.01: (0.7, 0.9), 0.1: (0.79, 0.9)}).results
    results.comparisons["cwrf:rate=0.01"]["undefended"].utility.update(
        test_log_loss=Interval(0.2, 0.1, 0.3), test_auroc=Interval(0.02, 0.01, 0.03)
    )
    assert list(assess(results).sweeps[0].other_costs) == ["test_log_loss"]
    assert "It also worsens test log loss by +0.2" in verdict.verdict(assess(results)).answer


def test_if_every_rate_is_costly_the_verdict_says_so(make):
    assessment = judged(make, {0.01: (0.7, 0.8), 0.03: (0.6, 0.79), 0.1: (0.55, 0.7)})
    assert assessment.sweeps[0].best == "cwrf:rate=0.03"
    assert "reduces leakage costs more than 3 points" in verdict.verdict(assessment).answer


@pytest.mark.parametrize(
    ("setting", "other", "best", "beyond"),
    [
        ("rate", 0.01, 0.03, 0.09),
        ("rate", 0.01, 0.001, 0.0001),
        ("rate", 0.1, 0.5, 0.75),
        ("rate", 0.5, 1.0, None),
        ("rate", 0.1, 0.0, None),
        ("momentum", 0.9, 0.999, 0.9995),
        ("epochs", 10, 20, 40),
        ("epochs", 0, 1, 2),
        ("spread", 2.0, 4.0, 8),
    ],
)
def test_the_best_at_an_edge_comes_with_a_value_to_try(make, setting, other, best, beyond):
    assessment = judged(make, {best: (0.6, 0.9), other: (0.7, 0.9)}, setting=setting)
    assert assessment.sweeps[0].edges == [Edge(setting, best > other, beyond)]
    phrase = f"try {setting}={beyond} next" if beyond else "that there can be"
    assert phrase in verdict.verdict(assessment).answer
    assert phrase in " ".join(advice.advice(assessment, NONE).reasons)


def test_a_value_that_failed_was_tried_and_one_that_learned_nothing_is_not_the_best(make):
    others = {
        "cwrf:rate=0.3": ArmResult(Role.CANDIDATE, series="cwrf", point={"rate": 0.3}, error="No."),
        "cwrf:rate=0.001": make.blank("candidate", series="cwrf", point={"rate": 0.001}),
    }
    (found,) = judged(make, {0.1: (0.6, 0.9)}, others).sweeps
    assert (found.best, len(found.tried), found.edges) == ("cwrf:rate=0.1", 3, [])


@pytest.mark.parametrize("role", ["candidate", "control"])  # Only the first is paired with it.
def test_a_control_that_clearly_leaks_less_outdoes_the_best_rate(make, role):
    points = {0.01: (0.7, 0.9), 0.1: (0.65, 0.9)}
    assessment = judged(make, points, {"scratch": make.arm(auc=0.55)}, role=role)
    assert (assessment.outcome, assessment.best) == (Outcome.OUTDONE, "scratch")
    assert judged(make, points, {"scratch": make.arm(auc=0.645)}, role=role).best == "cwrf:rate=0.1"


def test_a_single_candidate_keeps_the_verdict_and_a_blind_audit_picks_nothing(make):
    points = {0.01: (0.7, 0.9), 0.1: (0.65, 0.9)}
    assessment = judged(make, points, {"cwrf": make.rewinding()}, name="critical_tuned")
    assert assessment.arm == "cwrf"
    assert "The best rate for critical_tuned is 0.1" in verdict.verdict(assessment).answer
    arms = {name: make.arm(arm.role, attack="loss") for name, arm in assessment.arms.items()}
    blind = dataclasses.replace(assessment.results, arms=assessment.results.arms | arms)
    assert assess(blind).sweeps == []


def test_a_swept_path_stays_out_of_the_summary(make, provenance):
    points = {"/home/me/a": (0.6, 0.9), "/home/me/b": (0.7, 0.9)}
    assessment = judged(make, points, setting="pretrained")
    assert (assessment.best, assessment.sweeps[0].edges) == ("cwrf:pretrained=/home/me/a", [])
    assert "/home/me" not in summary.render(assessment.results, provenance, NONE)


def test_no_other_rate_beats_the_best_in_both_leakage_and_utility(make):
    figures = st.tuples(st.integers(50, 85), st.integers(80, 92))

    @settings(max_examples=40, derandomize=True, deadline=None)
    @given(st.lists(figures, min_size=5, max_size=5))
    def check(drawn):
        points = {rate: (a / 100, u / 100) for rate, (a, u) in zip(RATES, drawn, strict=True)}
        best = judged(make, points).best
        assert bool(best) == any(auc <= 78 for auc, _ in drawn)
        if best:
            auc, utility = points[float(best.partition("=")[2])]
            assert not any(a < auc and u >= utility for a, u in points.values())

    check()
