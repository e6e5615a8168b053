import dataclasses

import pytest

from entangle import scenarios
from entangle.measure.assessment import assess
from entangle.report import cautions as cautioning
from entangle.report import verdict as verdicts
from entangle.report.cautions import guarantee, no_guarantee
from entangle.results import ArmResult, EqualUtility, Guarantee, Role, Search

SMOOTH = {"procedure": "scratch", "defense": "Smooth", "spread": 0.3, "epochs": 2}


def verdict(results):
    return verdicts.verdict(assess(results), scenarios.additions(results))


def cautions(results):
    return cautioning.cautions(assess(results), scenarios.additions(results))


def answer(make, arms, **fields):
    return verdict(make.results(arms, **fields)).answer


@pytest.mark.parametrize(
    ("auc", "accuracy", "expected"),
    [
        (0.7, 0.87, "reduced leakage: AUC went from 80.0% to 70.0%, and test accuracy fell by 3.0"),
        (
            0.85,
            0.92,
            "increased leakage: AUC went from 80.0% to 85.0%, and test accuracy rose by 2.0",
        ),
        (
            0.791,
            0.891,
            "no clear difference to leakage: AUC went from 80.0% to 79.1%, and test"
            " accuracy did not clearly change",
        ),
    ],
)
def test_the_verdict_follows_the_interval_not_the_value(make, auc, accuracy, expected):
    arms = {"undefended": make.baseline(), "cwrf": make.rewinding(auc=auc, utility=accuracy)}
    assert expected in answer(make, arms)


def test_a_candidate_series_is_judged_at_equal_utility_and_at_equal_settings(make):
    ours = make.series("ours", "noise", (1, 2), "candidate")
    theirs = dict(zip(("a", "b"), make.series("theirs", "noise", (2, 1)).values(), strict=True))
    results = dataclasses.replace(
        make.results({"undefended": make.baseline(), **ours, **theirs}),
        comparisons={
            name: {rival: make.difference(arm, other) for rival, other in theirs.items()}
            for name, arm in ours.items()
        },
        equal_utility={
            name: EqualUtility(None, gap and make.interval(gap))
            for name, gap in {"ours": None, "theirs": 0.005, "better": 0.1}.items()
        },
    )
    said = verdict(results)
    assert said.answer.endswith(
        "ours cannot be told apart from theirs; it leaked more than better."
    )
    assert said.details == [
        "In comparisons with theirs at equal settings, its test accuracy was never clearly "
        "different; its AUC was lower in 1 of 2 and higher in 1 of 2."
    ]


def test_the_verdict_does_not_hide_what_the_server_or_the_reference_set_gives_away(make):
    further = {"server": make.rates(0.98), "reference": make.rates(0.9)}
    cwrf = make.rewinding(worst=further, attack="fedmia")
    results = make.results({"undefended": make.baseline(), "cwrf": cwrf})
    assert verdict(results).details == [
        "The server, which sees every update, reaches an AUC of 98.0 [97.0, 99.0]% in cwrf.",
        "The reference records must be public: their AUC is 90.0 [89.0, 91.0]% in cwrf.",
    ]
    assert any("span attack" in note for note in cautions(results))


@pytest.mark.parametrize(("auc", "is_exposed"), [(0.495, False), (0.9, True)])
def test_the_reference_set_is_called_exposed_only_if_it_is(make, auc, is_exposed):
    cwrf = make.rewinding(worst={"reference": make.rates(auc)}, trains_on_reference=True)
    results = make.results({"undefended": make.baseline(), "cwrf": cwrf})
    assert ("exposes its records" in cautions(results)[1]) == is_exposed
    assert ("did not clearly beat guessing" in cautions(results)[1]) != is_exposed
    assert ("must be public" in verdict(results).details[0]) == is_exposed


def test_rewinding_gets_no_credit_for_the_defense_of_its_base(make):
    ours = make.rewinding(settings={"base_defense": "logit_sink"})
    assert answer(make, {"undefended": make.baseline(), "cwrf": ours}).startswith("The arm cwrf")


def test_a_loss_to_a_control_is_stated_as_plainly_as_a_win(make):
    aucs = {"no_rewind": 0.8, "random_mask": 0.705, "early_stop": 0.6}
    controls = {name: make.arm(auc=auc) for name, auc in aucs.items()}
    said = answer(make, {"undefended": make.baseline(), "cwrf": make.rewinding(), **controls})
    assert "leaked less than fine-tuning alone." in said
    assert "cannot be told apart from a random mask." in said
    assert "leaked more than early stopping." in said


@pytest.mark.parametrize(
    ("utility", "words"),
    [
        ("test_accuracy", "40.0 points less accurate"),
        ("test_perplexity", "0.40 lower in perplexity"),
    ],
)
def test_a_control_is_named_with_its_utility(make, utility, words):
    arms = {"a": make.baseline(), "b": make.rewinding(), "scratch": make.arm(auc=0.5, utility=0.5)}
    assert f"more than the defense from scratch ({words})" in answer(make, arms, utility=utility)


def test_an_arm_that_learned_nothing_gets_no_credit(make):
    arms = {"a": make.baseline(), "b": make.rewinding(), "c": make.blank()}
    assert "more than c (which learned nothing)" in answer(make, arms)
    said = answer(make, arms | {"b": make.rewinding(utility=0.4, learned=False)})
    assert said.startswith("The rewound model learned nothing")
    assert "test accuracy fell by 50.0" in said
    said = answer(make, arms | {"b": make.blank("candidate", settings=SMOOTH)})
    assert said.startswith("The arm b learned nothing")


@pytest.mark.parametrize("name", ["cwrf", "myIdea"])
@pytest.mark.parametrize(
    ("settings", "subject"),
    [
        ({"procedure": "rewind", "rate": 0.05, "score": "weight_size"}, "Rewinding"),
        ({"procedure": "rewind", "rate": 0.0, "epochs": 2}, "Fine-tuning"),
        ({"procedure": "remove", "rate": 0.05}, "Removing weights"),
        ({"procedure": "prune", "rate": 0.9}, "Pruning"),
        (SMOOTH, "Training with Smooth"),
        ({"procedure": "scratch", "defense": "none", "weight_decay": 0.5}, "The arm {}"),
    ],
)
def test_the_subject_comes_from_the_settings_not_the_name(make, name, settings, subject):
    arms = {name: make.arm("candidate", settings=settings), "plain": make.baseline()}
    expected = f"{subject.format(name)} reduced leakage: AUC went from 80.0% to 70.0%"
    assert answer(make, arms).startswith(expected)


def test_roles_outrank_the_customary_names(make):
    arms = {
        "undefended": make.arm(auc=0.9),
        "cwrf": make.rewinding("baseline", auc=0.8),
        "scratch": make.arm(auc=0.6, settings=SMOOTH | {"defense": "relaxloss"}),
        "mine": make.arm("candidate", settings=SMOOTH),
    }
    said = answer(make, arms)
    assert said.startswith(
        "Compared with the arm cwrf, the arm mine reduced leakage: AUC went from 80"
    )
    assert "It leaked less than no defense. It leaked more than the arm scratch." in said


@pytest.mark.parametrize(
    ("role", "subject"), [("baseline", "mine"), ("candidate", "mine"), ("control", "cwrf")]
)
def test_without_a_candidate_or_a_baseline_one_arm_is_described(make, role, subject):
    arms = {"cwrf": make.rewinding("control"), "mine": make.arm(role)}
    assert answer(make, arms).startswith(f"The arm {subject} leaks membership")


def test_a_failed_candidate_is_reported_and_not_judged(make):
    arms = {"plain": make.baseline(), "mine": ArmResult(Role.CANDIDATE, error="It diverged.")}
    said = verdict(make.results(arms))
    assert said.answer.startswith("The arm plain leaks membership")
    assert said.details == ["It diverged."]


def test_a_search_is_judged_against_the_baseline_whatever_its_name(make):
    arms, search = {"plain": make.baseline(), "mine": make.arm()}, Search(0.03, {}, "mine")
    said = answer(make, arms, frontier=search, chosen="mine")
    assert "ship mine. On fresh models the worst-case AUC went from 80.0% to 70.0%" in said
    said = answer(make, arms | {"mine": make.blank()}, frontier=search)
    assert "picked mine, which then learned nothing" in said


@pytest.mark.parametrize(("settings", "called"), [(None, "no defense"), (SMOOTH, "the arm ours")])
def test_a_search_that_found_nothing_says_what_was_to_be_beaten(make, settings, called):
    said = answer(make, {"ours": make.baseline(settings=settings)}, frontier=Search(0.03, {}, None))
    assert f"leaks less than {called}, was within it" in said


def test_attacks_that_were_skipped_for_one_reason_share_a_note(make):
    skipped = {name: f"{name} needs more." for name in ("joint", "combined")} | {"rmia": "No."}
    assert cautions(make.results({}, audit={"skipped": skipped}))[1:] == [
        "Skipped joint and combined. Such an attack needs more.",
        "Skipped rmia. No.",
    ]


@pytest.mark.parametrize(("candidates", "mislabeled"), [(None, True), (63, False)])
def test_planted_secrets_are_not_called_mislabeled(make, candidates, mislabeled):
    notes = cautions(make.results({}, canaries=2, audit={"candidates": candidates}))
    assert any("wrong labels" in note for note in notes) == mislabeled


@pytest.mark.parametrize(("defense", "called"), [("hamp", "HAMP"), ("Smooth", "Smooth")])
def test_the_note_on_a_release_step_names_its_defense_once(make, defense, called):
    arm = make.arm(attack="lira_released", settings=SMOOTH | {"defense": defense})
    (note,) = cautions(make.results({"a": arm, "b": arm}))[1:]
    assert note.startswith(f"{called}'s worst case includes its raw logits")


def test_a_guarantee_says_what_it_covers():
    whole = Guarantee(2.0, 1e-5, 1.0, 0.1, 10, "training", "person", 8.0)
    assert guarantee(whole).startswith("ε = 2 at δ = 1e-05, for one person. It covers every file")
    assert "by a search" in guarantee(whole)
    after_a_rewind = no_guarantee(Guarantee(2.0, 1e-5, 1.0, 0.1, 10, "fine-tuning"))
    assert "no end-to-end guarantee" in after_a_rewind and "ε" not in after_a_rewind
    clipped = Guarantee(None, 1e-5, 0.0, 0.1, 10, "training")
    assert no_guarantee(clipped) == "Clipping without noise gives no guarantee."


@pytest.mark.parametrize(
    ("own", "subject", "control"),
    [
        ({}, "Rewinding", "a random mask"),
        ({"defense": "Smooth"}, "Rewinding", "the arm random_mask"),
        ({"widths": [8]}, "The arm cwrf", "the arm random_mask"),
    ],
)
def test_rewinding_is_not_credited_with_another_models_or_defenses_effect(
    make, own, subject, control
):
    arms = {
        "undefended": make.baseline(),
        "cwrf": make.rewinding(settings={"defense": "ccl", **own}),
        "random_mask": make.rewinding("control", {"defense": "ccl"}),
    }
    answer = verdict(make.results(arms)).answer
    assert answer.startswith(f"{subject} reduced")
    assert f"told apart from {control}." in answer
