"""Attribute inference, on simulated signals whose right answer is known, and on real models."""

import dataclasses

import hypothesis
import numpy as np
import pandas as pd
import pytest
from hypothesis import strategies
from scipy import stats
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

import entangle
from entangle.attacks.design import OneTarget, membership_of
from entangle.audit import attributes
from entangle.audit.leakage import Auditor
from entangle.audit.splits import in_pairs
from entangle.data import arrays
from entangle.data.tables.reader import read_table


def coins(records=800, people=None, share=0.5):
    rng = np.random.RandomState(0)
    flips = rng.rand(records) < share
    inputs = np.c_[rng.randn(records, 2), flips if people is None else flips[people]]
    dataset = arrays.from_arrays(inputs, rng.randint(2, size=records), people)
    return attributes.sensitive_columns(arrays.with_sensitive(dataset, [2]))[0]


def inferred(column, signals, design):
    auditor = Auditor(design, {"records": np.ones(len(column.values), bool)}, 0, 200)
    figures = attributes.infer(auditor, attributes.Answers(column, signals))
    return {name: figure.interval() for name, figure in figures.items()}


def memorizing(column, is_member, strength, habit=0.0):
    """Unit noise, the same `habit` in every model, and a rise at each member's true value."""
    rng = np.random.RandomState(1)
    is_true = column.values[:, None] == np.arange(2)
    noise = rng.randn(*is_member.shape, 2) + habit * rng.randn(is_member.shape[1], 2)
    return noise + strength * is_member[..., None] * is_true


def test_success_is_that_of_the_best_guess_between_two_normal_signals():
    column = coins(share=0.2)  # Plain accuracy would be 80% with no leak.
    design = membership_of(in_pairs(0, np.arange(8), 800))
    found = inferred(column, memorizing(column, design.is_member, 1.5), design)
    assert found["members"].low < stats.norm.cdf(1.5 / 2**0.5) < found["members"].high
    for control in ("non_members", "imputation"):
        assert found[control].low < 0.5 < found[control].high
    assert found["advantage"].value == pytest.approx(
        found["members"].value - found["non_members"].value
    )


def test_shadows_cancel_a_records_habit_and_those_that_saw_it_tell_nothing():
    column = coins()
    design = membership_of(in_pairs(0, np.arange(16), 800))
    found = inferred(column, memorizing(column, design.is_member, 2, habit=10), design)
    # The mean of 7 shadows adds a seventh to the noise's variance.
    assert found["members"].value == pytest.approx(stats.norm.cdf(2 / (16 / 7) ** 0.5), abs=0.02)

    # The target has learned nothing, though each shadow knows its own members' values.
    design = OneTarget(in_pairs(0, np.arange(1, 16), 800))
    signals = memorizing(column, design.is_member, 20)
    signals[0] = np.random.RandomState(2).randn(800, 2)
    found = inferred(column, signals, design)
    assert max(found["members"].low, found["non_members"].low) < 0.5


def test_a_persons_records_are_taken_together_and_no_imputer_sees_their_others():
    people = np.arange(800) // 4
    column = coins(people=people)
    inputs = column.records[0].copy()
    inputs[:, 0] = people  # It would give the value away to a learner that saw the person.
    column = dataclasses.replace(column, records=(inputs, column.records[1]))
    design = membership_of(in_pairs(0, np.arange(8), 800, people=people), None, people)
    found = inferred(column, memorizing(column, design.is_member, 0.75), design)
    assert found["members"].low < stats.norm.cdf(2 * 0.75 / 2**0.5) < found["members"].high
    assert found["imputation"].low < 0.5


def test_a_side_with_too_few_holders_of_a_value_gives_no_figures():
    column = coins(200)
    is_member = column.values == 0
    is_member[np.flatnonzero(is_member)[:50]] = False
    assert inferred(column, np.zeros((1, 200, 2)), OneTarget(is_member[None])) == {}


@hypothesis.given(strategies.integers(0, 2**31), strategies.integers(2, 60))
def test_each_donor_holds_the_value_that_it_stands_for(seed, distinct):
    numbers = np.random.RandomState(seed).permutation(400) % distinct * 0.5
    dataset = arrays.from_arrays(numbers[:, None], np.arange(400) % 2)
    [column] = attributes.sensitive_columns(arrays.with_sensitive(dataset, [-1]))
    assert column.donors.shape == ((distinct, 1) if distinct <= 12 else (4, 3))
    assert (column.values[column.donors] == np.arange(len(column.donors))[:, None]).all()


@pytest.fixture
def frame():
    rng = np.random.RandomState(0)
    frame = pd.DataFrame(rng.randn(400, 2), columns=["a", "b"])
    frame["coin"] = rng.choice(["heads", "tails"], 400)
    frame["sign"] = np.where(frame.a > 0, "plus", "minus")
    frame["born"] = pd.Timestamp("1950-01-01") + pd.to_timedelta(rng.randint(9000, size=400), "D")
    frame["label"] = rng.choice(list("pqrs"), 400)
    return frame


def test_dates_are_cut_into_quartiles_and_rare_values_are_left_out(frame):
    frame.loc[:2, "coin"] = "edge"
    dataset = read_table(frame, sensitive=["born", "coin"], drop=["sign"])
    born, coin = attributes.sensitive_columns(dataset)
    assert np.count_nonzero(np.diff(born.values[np.argsort(frame.born)])) == 3
    assert (born.guessing.values, coin.guessing.values, coin.guessing.left_out) == (4, 2, 3)
    assert (coin.inputs, born.inputs) == ((2, 5), (5, 6))


@pytest.mark.parametrize(
    ("column", "message"),
    [("label", "taken to know"), ("nope", "audit.sensitive column"), ("one", "needs two values")],
)
def test_a_column_that_cannot_be_guessed_is_refused(frame, column, message):
    with pytest.raises(entangle.UsageError, match=message):
        attributes.sensitive_columns(read_table(frame.assign(one="x"), sensitive=[column]))


def forest(*columns):
    encoding = make_column_transformer(
        (OneHotEncoder(), list(columns)), ("passthrough", ["a", "b"])
    )
    return make_pipeline(encoding, RandomForestClassifier(10, bootstrap=False, max_features=1))


@pytest.mark.slow
@pytest.mark.usefixtures("no_report")
def test_a_study_recovers_coin_flips_from_the_models_that_read_them(frame):
    config = entangle.default_config()
    config.data.drop = ("born",)
    config.model.widths = (128, 128)
    config.train.update(batch_size=12, epochs=150)
    config.audit.update(sensitive=("coin", "sign"), attacks=("loss",), models=4, resamples=200)
    config.arms = {"reads": entangle.arm(forest("coin")), "blind": entangle.arm(forest("sign"))}
    config.arms.undefended = entangle.arm("base")
    results = entangle.run_study(config, data=frame)
    coin = {name: arm["attributes"]["coin"] for name, arm in results["arms"].items()}
    assert coin["reads"]["advantage"]["low"] > 0.25
    assert coin["undefended"]["advantage"]["low"] > 0.1
    assert coin["blind"]["advantage"] == {"value": 0, "low": 0, "high": 0}
    assert results["arms"]["blind"]["attributes"]["sign"]["imputation"]["low"] > 0.9
    assert results["audit"]["sensitive"] == {"coin": {"values": 2}, "sign": {"values": 2}}


@pytest.mark.slow
@pytest.mark.usefixtures("no_report")
def test_one_tree_gives_away_what_counting_its_answers_does():
    rng = np.random.RandomState(0)
    inputs = np.c_[rng.randint(2, size=1200), rng.randn(1200, 2)]
    labels = rng.randint(6, size=1200)
    tree = DecisionTreeClassifier(max_features=1, random_state=0).fit(inputs[:600], labels[:600])
    flipped = np.c_[1 - inputs[:600, 0], inputs[:600, 1:]]
    # The true value always gives the label. Where the other does too, a guess is a coin toss.
    expected = 1 - np.mean(tree.predict(flipped) == labels[:600]) / 2

    config = entangle.default_config()
    config.audit.update(sensitive=(0,), attacks=("loss",))
    sides = {"members": (inputs[:600], labels[:600]), "non_members": (inputs[600:], labels[600:])}
    results = entangle.audit_model(tree, config, shadows=False, **sides)
    members = results["arms"]["model"]["attributes"]["0"]["members"]
    assert 0.6 < members["low"] < expected < members["high"]
