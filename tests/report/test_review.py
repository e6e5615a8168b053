"""The summary's table of tests, the shipped model on it, and the limits on the same figures."""

import dataclasses
import re

import pytest

from entangle.errors import UsageError
from entangle.measure import gate
from entangle.measure.assessment import Outcome, assess
from entangle.report import gate as gate_words
from entangle.report import summary
from entangle.report.additions import NONE
from entangle.results import Guessing, Results
from entangle.stats.intervals import Interval


@pytest.fixture
def read(words, provenance):
    return lambda results, section=None: words(summary.render(results, provenance, NONE), section)


@pytest.fixture
def reviewed(make):
    """A search with two sensitive columns, of which one could be measured, and a shipped model."""
    results = make.visits()
    sex = make.recovery(0.74, 0.7, imputation=0.69)
    arm = dataclasses.replace(results.arms["mine"], attributes={"sex": sex})
    own = make.arm(
        auc=0.6, utility=0.87, attributes={"sex": make.recovery(0.8, 0.7, imputation=0.6)}
    )
    sensitive = {"ward": Guessing(5), "sex": Guessing(2)}
    return dataclasses.replace(
        results,
        arms=results.arms | {"mine": arm},
        audit=dataclasses.replace(results.audit, sensitive=sensitive),
        shipped=make.shipped("mine", own, erased=10),
    )


def test_each_test_has_its_access_and_its_results(reviewed, read):
    assert Results.from_json(reviewed.to_json()) == reviewed
    assert (
        "The shipped model, 00aa11bb, was trained by the method “mine”. It never saw the 10 people "
        "erased on request after the study. It trained on 2,400 records, and on 300 others its "
        "accuracy is 87.0% [86.0 to 88.0]. "
        "Test The attacker's access In the study, with the defense The shipped model "
        "Membership inference Outputs, the whole record "
        "Of two people, picks the right one 57 [56 to 58] times in 100. "
        "Of two records, picks the right one 60 [59 to 61] times in 100. "
        "Attribute inference: “sex”, 2 values Outputs, the rest of the record "
        "Right for 74.0% of those in the data and 70.0% of others, a gain of +4.0 [+3.0 to +5.0] "
        "points. With no model, 69.0%. "
        "Right for 80.0% of those in the data and 70.0% of others, a gain of +10.0 [+9.0 to +11.0] "
        "points. With no model, 60.0%. "
        "Attribute inference: “ward”, 5 values Outputs, the rest of the record "
        "Not measured. Not measured. "
        "Exfiltration, regurgitation, model inversion and reconstruction Not run."
    ) in read(reviewed, "tests")
    assert "makes “sex” clearly easier to guess" in read(reviewed, "recommendation")
    assert "very model that you release" not in read(reviewed, "untested")
    assert not re.search("anonym|compl(y|ies|ian)", read(reviewed), re.IGNORECASE)


def test_a_model_that_was_shipped_against_advice_or_untested_says_so(reviewed, read):
    shipped = dataclasses.replace(reviewed.shipped, arm="b", figures=None, erased=0)
    text = read(dataclasses.replace(reviewed, shipped=shipped))
    assert "“b”. The search did not recommend that method. It was not itself tested." in text
    assert "very model that you release" in text
    assert text.index("trained by another method") < text.index("Recommendation")
    assert "In the study, with “mine”" in text


@pytest.mark.parametrize(
    ("rare", "action"), [(0.59, "Leakage is within the limit"), (0.62, "Treat the model as")]
)
def test_one_arm_is_held_to_its_limit_in_every_group(make, read, rare, action):
    arm = make.arm(auc=0.55, learned=True, by_class={"yes": make.rates(rare)})
    text = read(make.results({"mine": arm}, audit={"max_auc": 0.6}), "recommendation")
    assert action in text
    assert f"gets about {100 * rare:.0f} right picks in 100" in text
    assert "the limit is 60" in text


def test_regurgitation_shows_the_way_that_extracts_most(make, read):
    extraction = {"greedy": make.recovery(0.4, 0.02, base=0.03), "1": make.recovery(0.1, 0.01)}
    results = make.one_model(16, arm=make.arm(auc=0.5, learned=True, extraction=extraction))
    assert (
        "Regurgitation Outputs, the text before Of the texts' endings, 40.0 [39.0 to 41.0]% come "
        "out by greedy decoding. It is 2.0% for texts that it never saw, and 3.0% before training. "
        "Attribute inference, exfiltration, model inversion and reconstruction Not run."
    ) in read(results, "tests")
    assert assess(results).outcome is Outcome.LEAKS_IN_PART


def test_a_limit_holds_only_if_every_column_and_the_shipped_model_allow_it(reviewed):
    def said(results, limit):
        checked = gate.check(results, {gate.ADVANTAGE: limit})
        return checked.passes, " ".join(gate_words.text(checked).split())

    passes, text = said(reviewed, 0.2)
    assert (passes, "unresolved on: the column 'ward'" in text) == (False, True)
    audit = dataclasses.replace(reviewed.audit, sensitive={"sex": Guessing(2)})
    results = dataclasses.replace(reviewed, audit=audit)
    assert said(results, 0.1)[0]  # The shipped model's 10 [9, 11] is not shown to be over it.
    passes, text = said(results, 0.06)
    assert (passes, "shipped model's own attribute advantage is over" in text) == (False, True)


def test_the_chosen_arm_never_passes_in_place_of_a_shipped_model_that_leaks(make):
    results = make.visits()
    assert gate.check(results, {"auc": 0.6}).passes
    other = dataclasses.replace(results, shipped=make.shipped("b", make.arm(auc=0.55)))
    with pytest.raises(UsageError, match="no full figures for the shipped arm, b"):
        gate.check(other, {"auc": 0.6})
    own = make.arm(auc=0.55, by_class={"yes": make.rates(0.9)})
    checked = gate.check(
        dataclasses.replace(results, shipped=make.shipped("mine", own)), {"auc": 0.6}
    )
    assert not checked.passes
    assert "limit on the most exposed group: 90.0" in " ".join(gate_words.text(checked).split())


@pytest.mark.parametrize("metric", [gate.ADVANTAGE, gate.EXTRACTED])
def test_a_limit_on_what_was_never_measured_does_not_pass(make, metric):
    checked = gate.check(make.visits(), {metric: 0.5})
    assert (checked.passes, "not measured" in gate_words.text(checked)) == (False, True)


def test_a_confirmed_choice_whose_interval_passes_the_limit_says_so(make, read):
    results = make.visits()
    search = dataclasses.replace(results.frontier, max_auc=0.6, worst_group=True)
    assert "rule out" not in read(dataclasses.replace(results, frontier=search))
    wide = dataclasses.replace(make.rates(0.58), auc=Interval(0.58, 0.5, 0.64))
    arms = results.arms | {
        "mine": dataclasses.replace(results.arms["mine"], by_class={"yes": wide})
    }
    text = read(dataclasses.replace(results, arms=arms, frontier=search))
    assert "The estimate is 58 right picks, but this audit cannot rule out 64." in text
