import numpy as np
import pytest

import entangle
from entangle.audit.leakage import Leakage
from entangle.measure.measures import Measures
from entangle.results import ArmResult, Entanglement, Results, default_role
from entangle.scenarios import claims
from entangle.stats.intervals import Estimate


def about(value, spread=0.01):
    return Estimate(
        value, value + spread * np.random.RandomState(int(1e4 * value)).uniform(-1, 1, 200)
    )


def judge(arms, pearson=0.8):
    measured = {}
    entries = {}
    for name, (accuracy, auc, settings) in {"undefended": (0.8, 0.9, {}), **arms}.items():
        leakage = {
            "records": Leakage(
                {}, {"auc": about(auc)}, {}, None, observations=1000, draws_models=True
            )
        }
        utility = {"test_accuracy": about(accuracy, 0.001)}
        measured[name] = Measures(utility, leakage, None, learned=accuracy > 0.1)
        point = {"alpha": 1} if "alpha" in settings else {}
        entries[name] = ArmResult(default_role(name, is_series=False), settings, point=point)
    figures = dict.fromkeys(
        ("pearson", "partial_pearson", "overlap@0.01"), about(pearson).interval()
    )
    results = Results(None, None, "", None, entries, {}, {}, Entanglement(figures, {}, 0.05, {}))
    return {number: claim.verdict for number, claim in claims.judge(results, measured).items()}


@pytest.mark.parametrize(("auc", "verdict"), [(0.6, "holds"), (0.7, "undecided"), (0.8, "fails")])
def test_claim_1_needs_half_of_the_leak_gone(auc, verdict):
    untuned = {"procedure": "rewind", "epochs": 0, "rate": 0.01}
    arms = {
        "a": (0.5, auc, {**untuned, "score": "privacy"}),
        "b": (0.8, 0.9, {**untuned, "score": "random"}),
    }
    assert judge(arms) == {"1": verdict, "2": "holds"}


def test_an_arm_that_learned_nothing_decides_neither_claim_1_nor_claim_3():
    untuned = {"procedure": "rewind", "epochs": 0, "rate": 0.01}
    arms = {
        "a": (0.1, 0.5, {**untuned, "score": "privacy"}),
        "b": (0.8, 0.9, {**untuned, "score": "random"}),
        "pruned": (0.1, 0.5, {"procedure": "prune", "rate": 0.9, "defense": "none"}),
    }
    assert judge(arms) == {"1": "undecided", "2": "holds", "3": "undecided"}


def test_claims_2_to_4_fail_on_any_one_criterion():
    arms = {
        "pruned": (0.7, 0.8, {"procedure": "prune", "rate": 0.9, "defense": "none"}),
        "remove": (0.1, 0.5, {"procedure": "remove"}),
        "cwrf": (0.7, 0.8, {"procedure": "rewind"}),
    }
    assert judge(arms, pearson=0.4) == {"2": "fails", "3": "holds", "4": "fails"}


@pytest.mark.parametrize(
    ("accuracy", "auc", "verdict"),
    [(0.79, 0.8, "holds"), (0.75, 0.8, "undecided"), (0.6, 0.7, "fails")],
)
def test_claim_5_gives_no_credit_for_leaking_less_by_learning_less(accuracy, auc, verdict):
    ccl = {"defense": "ccl", "alpha": 1}
    arms = {
        "a": (accuracy, auc, {"procedure": "rewind", **ccl}),
        "b": (0.75, 0.8, {"procedure": "scratch", **ccl}),
    }
    assert judge(arms)["5"] == verdict


@pytest.mark.parametrize(
    ("accuracy", "auc", "verdict"),
    [(0.78, 0.7, "holds"), (0.765, 0.78, "fails"), (0.75, 0.3, "undecided")],
)
def test_claim_5_compares_two_tuned_arms_only_if_their_accuracies_are_close(accuracy, auc, verdict):
    arms = {
        "cwrf": (accuracy, auc, {"procedure": "rewind", "defense": "ccl"}),
        "scratch": (0.78, 0.8, {"procedure": "scratch", "defense": "ccl"}),
    }
    assert judge(arms)["5"] == verdict


@pytest.mark.slow
def test_the_claims_and_the_rivals_are_pooled_over_seeds(config, tmp_path):
    config.seed = (0, 1)
    config.audit.update(claims=True, questions=False)
    config.arms.no_rewind = entangle.arm("rewind", rate=0.0)
    config.arms.untuned = entangle.arm("rewind", epochs=0)
    results = entangle.run_study(config, workdir=tmp_path)
    assert (list(results["claims"]), list(results["rivals"])) == (["2"], ["no_rewind"])
    assert "questions" not in results
    ours, theirs = (results["arms"][n]["records"]["lira"]["auc"] for n in ("cwrf", "no_rewind"))
    gap = results["rivals"]["no_rewind"]["lira"]["value"]
    assert gap == pytest.approx(ours["value"] - theirs["value"], abs=1e-6)
    assert "Does cwrf beat each rival?" in (tmp_path / "report.html").read_text()
