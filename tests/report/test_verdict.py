import pytest

from entangle.report.cautions import cautions
from entangle.report.verdict import verdict


def figure(value, margin=0.01):
    return {"value": value, "low": value - margin, "high": value + margin}


def results(change, accuracy, **controls):
    def difference(leak):
        return {"test_accuracy": figure(accuracy), "records": {"auc": figure(leak)}}

    return {
        "data": {"warnings": []},
        "utility": "test_accuracy",
        "headline": {"group": "records", "metric": "auc"},
        "arms": {
            "undefended": {"worst": {"records": {"auc": figure(0.8)}}},
            "cwrf": {"worst": {"records": {"auc": figure(0.8 + change)}}},
            **{name: {"learned": True} for name in controls},
        },
        "comparisons": {
            "cwrf": {name: difference(x) for name, x in {"undefended": change, **controls}.items()}
        },
    }


@pytest.mark.parametrize(
    ("change", "accuracy", "expected"),
    [
        (
            -0.1,
            -0.03,
            "reduced leakage: AUC went from 80.0% to 70.0%, and test accuracy fell by 3.0",
        ),
        (
            0.05,
            0.02,
            "increased leakage: AUC went from 80.0% to 85.0%, and test accuracy rose by 2.0",
        ),
        (
            -0.009,
            -0.009,
            "no clear difference to leakage: AUC went from 80.0% to 79.1%, and test"
            " accuracy did not clearly change",
        ),
    ],
)
def test_the_verdict_follows_the_interval_not_the_value(change, accuracy, expected):
    assert expected in verdict(results(change, accuracy)).answer


def test_a_loss_to_a_control_is_stated_as_plainly_as_a_win():
    answer = verdict(results(-0.1, 0, no_rewind=-0.1, random_mask=-0.005, early_stop=0.1)).answer
    assert "leaked less than fine-tuning alone." in answer
    assert "cannot be told apart from a random mask." in answer
    assert "leaked more than early stopping." in answer


def test_a_control_that_leaks_less_by_learning_less_is_shown_as_such():
    answer = verdict(results(-0.1, 0.4, scratch=0.2)).answer
    assert "more than the defense from scratch (40.0 points less accurate)" in answer


def test_an_arm_that_learned_nothing_gets_no_credit():
    found = results(-0.3, -0.5, scratch=0.1)
    found["arms"]["scratch"]["learned"] = False
    assert "more than the defense from scratch (which learned nothing)" in verdict(found).answer
    found["arms"]["cwrf"]["learned"] = False
    answer = verdict(found).answer
    assert answer.startswith("The rewound model learned nothing")
    assert "test accuracy fell by 50.0" in answer


def test_a_choice_that_learned_nothing_on_fresh_models_is_explained():
    found = results(-0.3, 0) | {"frontier": {"choice": "cwrf", "budget": 0.03}, "chosen": None}
    found["data"]["canaries"], found["arms"]["cwrf"]["learned"] = 0, False
    assert "picked cwrf, which then learned nothing" in verdict(found).answer


def test_attacks_that_were_skipped_for_one_reason_share_a_note():
    skipped = {name: f"{name} needs more." for name in ("joint", "combined")} | {"rmia": "No."}
    audit = {"targets": 8, "skipped": skipped}
    found = cautions({**results(0, 0), "data": {"canaries": 0}, "audit": audit, "arms": {}})
    assert found[1:] == [
        "Skipped joint and combined. Such an attack needs more.",
        "Skipped rmia. No.",
    ]
