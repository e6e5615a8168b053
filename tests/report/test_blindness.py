"""An audit that could miss a large leak may show one, but it clears and ranks nothing."""

import dataclasses

import pytest

from entangle.measure.assessment import (
    Blindness,
    Outcome,
    assess,
    confirmed_choice,
    judge_protection,
)
from entangle.messages import note, warning
from entangle.report import comparison, page, summary, terminal, verdict
from entangle.report.additions import NONE
from entangle.report.comparison import Workdir
from entangle.results import LeakageChange, OneModel, Rates

CODES = [
    *("cut_texts", "unread_parts", "unlike_shadows", "swapped_sides", "inverted_membership"),
    *("mismatched_columns", "people_on_both_sides", "unfit_model"),
]


def outputs(make, arm, **data):
    return make.results({"model": arm}, data={"reference": None} | data)


@pytest.mark.parametrize("code", CODES)
def test_a_blinding_warning_leaves_leaks_or_not_determined(make, words, provenance, code):
    def judged(auc, notice):
        return outputs(make, make.arm(auc=auc), notices=[notice(code, "Any words.")])

    assert assess(judged(0.5, note)).outcome is Outcome.NO_CLEAR_LEAK
    assert assess(judged(0.7, warning)).outcome is Outcome.LEAKS
    text = words(summary.render(judged(0.5, warning), provenance, NONE))
    assert "whether the model leaks is not determined" in text
    assert "warning about the input" not in text  # It has a meaning of its own.


@pytest.mark.parametrize(
    ("attack", "blindness"),
    [
        ("loss", [Blindness.NO_SHADOWS]),
        ("min_k", [Blindness.NO_SHADOWS]),
        ("lira_offline", [Blindness.OFFLINE_SHADOWS]),
        ("lira", []),
        ("my_own", []),
    ],
)
def test_shadows_count_only_if_an_attack_used_them(make, attack, blindness):
    results = outputs(make, make.arm(auc=0.5, attack=attack))
    assert assess(results).blindness == blindness
    assert ("--target=N" in terminal.closing_text(results)) == bool(blindness)


def test_one_model_needs_shadows_that_trained_on_its_records(make):
    safe = make.arm(auc=0.5)
    online = make.one_model(8, arm=safe)
    given = dataclasses.replace(online.audit.one_model, offline=True)
    offline = dataclasses.replace(online, audit=dataclasses.replace(online.audit, one_model=given))
    unused = make.one_model(8, arm=make.arm(auc=0.5, attack="quantile"))
    assert assess(online).outcome is Outcome.NO_CLEAR_LEAK
    for results in (make.one_model(arm=safe), offline, unused):
        assert assess(results).outcome is Outcome.NOT_DETERMINED
        assert "no clear leak" not in " ".join(terminal.closing_text(results).lower().split())


def test_an_auc_far_below_a_half_or_unresolved_is_never_no_clear_leak(make):
    assert assess(outputs(make, make.arm(auc=0.48))).outcome is Outcome.NO_CLEAR_LEAK
    for arm in (
        make.arm(auc=0.43),
        make.arm(auc=0.5, by_class={"rare": make.rates(0.1)}),
        make.arm(worst={"records": Rates.unresolved(0.9)}),
    ):
        assert assess(outputs(make, arm)).outcome is Outcome.NOT_DETERMINED


def test_a_blind_study_or_search_recommends_no_arm(make, words, provenance):
    search = make.visits(notices=[warning("unread_parts", "Any words.")])
    arms = {"plain": make.baseline(attack="loss"), "mine": make.rewinding(attack="loss")}
    assert confirmed_choice(search) is None
    for results in (search, make.results(arms)):
        assessment = assess(results)
        assert (assessment.outcome, assessment.best) == (Outcome.LEAKS, None)
        for text in (
            terminal.closing_text(results),
            words(summary.render(results, provenance, NONE)),
            words(page.render(make.findings(results), provenance, NONE)),
        ):
            assert "nor rank two" in " ".join(text.split())
            assert not any(word in text for word in ("ship mine", "Prefer", "reduced leakage"))


def test_an_inverted_control_is_not_the_best(make):
    arms = {"plain": make.baseline(), "mine": make.rewinding(), "other": make.arm(auc=0.1)}
    assert assess(make.results(arms)).best == "mine"


@pytest.mark.parametrize(
    ("shadows", "doubts", "after", "outcome"),
    [
        (8, ["rare_classes"], 0.5, Outcome.REDUCED),
        (0, [], 0.5, Outcome.NOT_DETERMINED),
        (0, [], 0.9, Outcome.LEAKS),
        (8, ["unlike_shadows"], 0.6, Outcome.LEAKS),
        (8, ["unlike_sides"], 0.6, Outcome.CANNOT_JUDGE),
        (8, [], 0.2, Outcome.NOT_DETERMINED),
    ],
)
def test_protect_ranks_before_and_after_only_if_it_could_see(make, shadows, doubts, after, outcome):
    figures = ({"records": make.rates(auc)} for auc in (0.8, after, after - 0.8))
    audit = OneModel(100, 100, shadows, make.interval(0.5))
    leakage = LeakageChange(audit, *figures, doubts=doubts)
    assert judge_protection(leakage)[0] is outcome
    is_open = verdict.of_protection(leakage).startswith("Whether the defense helped is not determ")
    assert is_open == (outcome is not Outcome.REDUCED)


def test_compare_does_not_rank_a_blind_audit(make, provenance):
    workdirs = [
        Workdir(name, make.one_model(shadows, arm=make.arm(auc=auc)), provenance, NONE)
        for name, shadows, auc in (("weak", 0, 0.55), ("a", 8, 0.7), ("b", 8, 0.9))
    ]
    answer = comparison.answer(workdirs)
    assert "the lowest AUC is for model in a" in answer[0]
    assert answer[-1].startswith("Not ranked, since its audit could miss a leak: weak.")
    assert "not determined" in comparison.answer(workdirs[:2])[0]
