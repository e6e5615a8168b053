import dataclasses
import json
from types import SimpleNamespace

import numpy as np
import pytest

import entangle
from entangle.measure.assessment import confirmed_choice
from entangle.results import ArmResult, Difference, Rates, Results, Role, Search
from entangle.stats.intervals import Estimate, Interval
from entangle.study import search as frontier
from entangle.study.run import checked_plan
from entangle.study.run import run as run_plan
from entangle.study.search import Goal
from entangle.tasks.utility import AUROC, LOG_LOSS

pytestmark = pytest.mark.slow


def candidates(**arms):
    error = 0.005 * np.array([-1, 1])
    return {
        name: frontier.Candidate(Estimate(cost, cost + error), Estimate(leak, np.full(2, leak)))
        for name, (cost, leak) in {"undefended": (0, 0.9), **arms}.items()
    }


def confirmed(lost, records, canaries, learned=True, utility="test_accuracy"):
    """With a budget of 3 points, and intervals of one point on each side."""

    def near(value):
        return Interval(value, value - 0.01, value + 0.01)

    def aucs(*values):
        rates = (Rates(near(value), None, None) for value in values)
        return dict(zip(("records", "canaries"), rates, strict=True))

    change = Difference({"test_accuracy": near(0), utility: near(-lost)}, aucs(records, canaries))
    arms = {
        "plain": ArmResult(Role.BASELINE, worst=aucs(0.7, 0.9), utility={utility: near(0.9)}),
        "a": ArmResult(Role.CONTROL, learned=learned, utility={utility: near(0.9 - lost)}),
    }
    arms["a"].worst.update(aucs(0.7 + records, 0.9 + canaries))
    for arm in arms.values():
        arm.leakage["records"] = {"lira": arm.worst["records"]}
    data = SimpleNamespace(notices=[])
    fresh = Results(
        data, SimpleNamespace(one_model=None), utility, None, arms, {"a": {"plain": change}}, {}
    )
    return confirmed_choice(dataclasses.replace(fresh, frontier=Search(0.03, {}, "a")))


def test_the_first_round_is_lenient_and_the_last_is_cautious():
    found = candidates(
        wild=(0.03, 0.5), near=(0.027, 0.6), edge=(0.024, 0.65), safe=(0.01, 0.8), worse=(0, 0.95)
    )
    assert frontier.finalists(found, "undefended", Goal(0.03)) == ["near", "edge", "safe"]
    assert frontier.least_leaky(found, "undefended", Goal(0.03), frontier.MARGIN) == ["safe"]


def test_an_arm_that_learned_nothing_is_never_chosen_whatever_the_budget():
    found = candidates(blank=(0.0, 0.5), useful=(0.01, 0.8))
    found["blank"] = dataclasses.replace(found["blank"], learned=False)
    assert (
        frontier.finalists(found, "undefended", Goal(1.0))
        == frontier.least_leaky(found, "undefended", Goal(1.0), 0)
        == ["useful"]
    )


@pytest.mark.parametrize("utility", ["unseen_accuracy", "clean_unseen_accuracy"])
@pytest.mark.parametrize(
    ("lost", "records", "canaries", "learned", "chosen"),
    [
        (0.02, 0.0, -0.1, True, "a"),
        (0.02, 0.0, -0.1, False, None),
        (0.035, -0.1, -0.1, True, "a"),  # Its cost is then called unsettled.
        (0.041, -0.1, -0.1, True, None),
        (0.02, -0.1, 0.0, True, None),
        (0.02, 0.1, -0.1, True, None),
    ],
)
def test_a_choice_must_keep_its_budget_and_clearly_leak_less(
    lost, records, canaries, learned, chosen, utility
):
    assert confirmed(lost, records, canaries, learned, utility) == chosen


@pytest.fixture
def separation():
    return 3.0


@pytest.fixture
def search(config):
    config.audit.attacks, config.audit.canaries, config.audit.clean_utility = None, 16, True
    config.frontier.budget, config.audit.white_box, config.audit.models = 100.0, True, 8
    config.data.reference, config.data.pool, config.data.validation = 0.4, 0.5, 4
    config.arms.soft = entangle.arm("scratch", defense="distill", temperature=(1.0, 2.0))
    config.frontier.public_reference = True
    return config


def test_a_search_confirms_on_fresh_models_and_ship_takes_its_choice(
    search, command, tmp_path, computed
):
    results = entangle.run_study(search, workdir=tmp_path / "run")
    assert {"swapped", "joint", "white_combined", "influence"} < set(results["audit"]["attacks"])
    chosen, tried = results["chosen"], results["frontier"]["candidates"]
    assert tried[chosen]["leak"]["value"] == min(arm["leak"]["value"] for arm in tried.values())
    assert list(results["arms"]) == ["undefended", chosen]
    trained = [model for kind, models in computed if kind == "base" for model in models]
    assert sorted(trained) == sorted([*range(16)] * 2)  # With the canaries, and without.
    assert "auc" in results["arms"][chosen]["worst"]["reference"]
    page = (tmp_path / "run/report.html").read_text()
    assert f"ship {chosen}" in page
    is_exposed = results["arms"][chosen]["worst"]["reference"]["auc"]["low"] > 0.5
    assert ("exposes its records" if is_exposed else "can expose those records") in page

    assert command("ship", tmp_path / "run", f"--output={tmp_path / 'out'}")[0] == 0
    written = json.loads((tmp_path / "out/ship.json").read_text())
    assert written["settings"] == results["arms"][chosen]["settings"]

    # The cost that the search went by is that of the same models on the data as it is.
    search.frontier.budget, search.audit.canaries, search.audit.attacks = None, 0, ("loss",)
    search.frontier.public_reference = False
    entangle.run_study(search, workdir=tmp_path / "run")
    stored = entangle.open_workdir(tmp_path / "run")
    unseen = ~stored.membership & (np.arange(60) >= 16)  # The canaries' places are left out.
    before, after = (
        stored._load(stored._stage(stored._arm(name).signals))["pool_correct"][unseen].mean()
        for name in ("undefended", chosen)
    )
    assert tried[chosen]["cost"]["value"] == pytest.approx(before - after)


@pytest.mark.usefixtures("no_report")
def test_a_search_never_looks_at_the_test_set(search, tmp_path):
    search.audit.clean_utility, search.audit.models = False, 6
    del search.arms.soft
    study = checked_plan(search)
    assert {"rmia", "swapped", "blended", "surrogate", "joint"} < set(study.attacks)
    expected = run_plan(study, tmp_path / "a").results.to_json()["frontier"]
    study.readings.data.test[0][:] = 0
    assert run_plan(study, tmp_path / "b").results.to_json()["frontier"] == expected


def test_when_nothing_fits_it_says_so(search, command, tmp_path):
    search.frontier.budget, search.audit.attacks = 0.0, ("lira",)
    search.audit.clean_utility = search.audit.white_box = False
    search.arms = {
        "undefended": entangle.arm("base"),
        "blank": entangle.arm("rewind", rate=1.0, epochs=0),
    }
    search.data.reference, search.data.pool, search.audit.canaries = 0.2, 0.7, 0
    results = entangle.run_study(search, workdir=tmp_path)
    assert (results["chosen"], results["frontier"]["candidates"]["blank"]["models"]) == (None, 2)
    assert "Nothing fits the budget of 0 points" in (tmp_path / "report.html").read_text()
    status, _, errors = command("ship", tmp_path, f"--output={tmp_path / 'out'}")
    assert (status, "confirmed no arm" in errors) == (2, True)
    # The screening dropped it, so the study has no shadows to audit it with.
    status, said, _ = command("ship", tmp_path, "--arm=blank", f"--output={tmp_path / 'out'}")
    assert (status, "dropped the arm blank" in " ".join(said.split())) == (0, True)


def test_each_round_keeps_fewer_arms_and_the_last_keeps_a_margin(monkeypatch):
    found = candidates(wild=(0.04, 0.5), near=(0.036, 0.6), edge=(0.025, 0.65), safe=(0.02, 0.8))
    attacked = []

    def utility(names):
        zero = Estimate(0.0, np.zeros(2))
        accuracy = {name: {"unseen_accuracy": zero - found[name].cost} for name in names}
        accuracy["undefended"] = {"unseen_accuracy": zero}
        return {name: ArmResult(Role.CONTROL) for name in names}, accuracy

    def train(names):
        attacked.append([name for name in names if name != "undefended"])
        return {name: ArmResult(Role.CONTROL) for name in names}

    def measures_of(name, subgroups):
        return SimpleNamespace(name=name, added_to=lambda arm: arm)

    monkeypatch.setattr(frontier.Measures, "of", measures_of)
    monkeypatch.setattr(frontier.Candidate, "of", lambda ours, *_: found[ours.name])
    trial = SimpleNamespace(train=train, observe=lambda name: name, utility=utility)
    searched, _ = frontier.search(lambda models: trial, list(found), "undefended", 8, Goal(0.03))
    assert attacked == [["near", "edge", "safe"], ["edge", "safe"]]
    assert searched.choice == "safe"
    dropped = searched.candidates["wild"]
    assert (dropped.models, dropped.cost.value, dropped.leak) == (2, pytest.approx(0.04), None)


def test_a_private_reference_set_bars_the_arms_that_train_on_it(search):
    search.arms.only = entangle.arm("scratch", data="reference")
    search.arms.synthetic = entangle.arm("scratch", defense="synthetic")
    assert len(checked_plan(search).arms) == 6
    search.frontier.public_reference = entangle.default_config().frontier.public_reference
    study = checked_plan(search)
    assert list(study.arms) == ["undefended", "cwrf", "synthetic"]
    assert study.left_out[-1].text.endswith("passed over: only, soft.")
    search.frontier.budget, search.frontier.public_reference = None, True
    with pytest.raises(entangle.UsageError, match="public_reference is set"):
        checked_plan(search)


@pytest.mark.parametrize(("high", "chosen"), [(-0.001, "a"), (0.001, None)])
def test_a_drop_in_leakage_confirms_a_choice_only_if_its_interval_excludes_zero(high, chosen):
    assert confirmed(0, 0, high - 0.01) == chosen


def test_a_second_measure_must_fit_too_and_breaks_near_ties():
    found = candidates(blind=(0.0, 0.5), dull=(0.0, 0.6), sharp=(0.01, 0.61), leaky=(0.0, 0.7))
    for name, lost in {"blind": 0.1, "dull": 0.02, "sharp": 0.0, "leaky": -0.1}.items():
        found[name] = dataclasses.replace(found[name], second_cost=Estimate(lost, np.full(2, lost)))
    assert frontier.least_leaky(found, "undefended", Goal(0.03), 0) == ["dull", "sharp", "leaky"]
    assert frontier.least_leaky(found, "undefended", Goal(0.03, tolerance=0.02), 0)[0] == "sharp"


def test_where_no_cost_is_settled_the_best_estimate_is_still_chosen():
    found = candidates(over=(0.031, 0.5), near=(0.029, 0.6))
    assert frontier.choice_among(found, "undefended", Goal(0.03)) == "near"


@pytest.mark.parametrize(
    ("baseline", "arms", "chosen"),
    [
        (0.7, {"cheap": (0, 0.61), "near": (0.029, 0.59)}, "near"),
        (0.7, {"cheap": (0, 0.61), "costly": (0.04, 0.5)}, None),
        (0.55, {"leakier": (-0.01, 0.56), "costly": (0.04, 0.5)}, "undefended"),
        (0.55, {"alike": (0.01, 0.53)}, "undefended"),
        (0.55, {"safer": (0.01, 0.51)}, "safer"),
    ],
)
def test_with_a_limit_on_the_auc_the_baseline_can_be_the_choice(baseline, arms, chosen):
    found = candidates(undefended=(0, baseline), **arms)
    goal = Goal(0.03, tolerance=0.03, max_auc=0.6)
    assert frontier.choice_among(found, "undefended", goal) == chosen


def test_the_most_useful_arm_is_near_the_best_in_both_measures():
    def figures(auroc, log_loss):
        values = {"unseen_auroc": auroc, "unseen_log_loss": log_loss}
        return {key: Estimate(value, np.zeros(2)) for key, value in values.items()}

    # They lose at most 10% of log loss, 5 points of AUROC, and 2% of log loss.
    arms = {"ranks": figures(0.8, 0.55), "sure": figures(0.75, 0.5), "both": figures(0.79, 0.51)}
    goal = Goal(0.03, [AUROC.on("unseen"), LOG_LOSS.on("unseen")])
    assert goal.most_useful(arms) == "both"
