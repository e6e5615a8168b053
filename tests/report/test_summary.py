"""`summary.html` says only what the results say, and nothing that the data says."""

import dataclasses
import json
import re

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies
from sklearn import metrics

import entangle
from entangle.messages import note, warning
from entangle.report import attacker, cautions, summary
from entangle.report.additions import NONE
from entangle.results import ArmResult, Guarantee, Results, Role
from entangle.stats.intervals import Interval


@pytest.fixture
def read(words, provenance):
    return lambda results, section=None: words(summary.render(results, provenance, NONE), section)


def changed(results, name, **fields):
    arms = results.arms | {name: dataclasses.replace(results.arms[name], **fields)}
    return dataclasses.replace(results, arms=arms)


def test_every_figure_of_a_search_on_people_is_as_calculated_by_hand(make, read):
    results = make.visits()
    assert read(results, "tested").endswith(
        "The audited data is 1,800 records of 560 people from “data.csv”. The task is to predict "
        "the column “admitted”. A search tried 5 methods of training. The study rests on 8 "
        "models, each trained on half of these records. The attacker tried 1 attack. “The defense” "
        "here is “mine”, which resets 5% of the numbers that the model has learned."
    )
    for sentence in (
        "We assume that half of the people checked were in the data",
        # Of 100 members and 100 others, it names 19 and 1. With the defense, it names 4 and 1.
        "No defense Of 100 people named, about 95 were really in the data. The likely range is 95 "
        "to 95. The attacker finds about 19 of every 100 that were in it.",
        "With the defense Of 100 people named, about 80 were really in the data. The likely range "
        "is 75 to 83. The attacker finds about 4 of every 100 that were in it.",
        "With the defense, the attacker finds clearly fewer.",
        # Beside 900 others it names 9 of them, and beside 9,900 it names 99: 19/28 and 19/118.
        "1 in 2 1 in 10 1 in 100 A guess 50 10 1 No defense 95 [95 to 95] 68 [67 to 69] 16 [15 to "
        "17] With the defense 80 [75 to 83] 31 [25 to 36] 4 [3 to 5]",
        "Shown two people, only one of them in the data, the attacker picks the right one about 74 "
        "times in 100 (73 to 75) with no defense and about 57 times in 100 (56 to 58) with the",
    ):
        assert sentence in read(results, "attacker")
    assert read(results, "exposed").endswith(
        "With no defense, the most exposed group is the class “yes”, with 150 records. Of two such "
        "records, the attacker picks the one in the data about 98 times in 100 with no defense and "
        "about 58 times in 100 with the defense. Over all records, it is about 66 with no defense."
    )
    assert (
        "accuracy got worse by 1.5 points. Its training takes about 1.4 times the computing. On "
        "records not used in training Accuracy No defense 90.0% [89.0 to 91.0] With the defense "
        "88.5% [87.5 to 89.5] Always the same answer 70.0% [69.0 to 71.0]"
    ) in read(results, "cost")
    assert read(results).endswith("0123456789abcdef · Seed: 7 · entangle 9.8.7 · jax 1.2")


def test_the_summary_of_a_real_audit_agrees_with_counting_who_is_named(tmp_path, words):
    rng = np.random.RandomState(0)
    half = rng.rand(2, 1000) < 0.5
    membership = np.stack([half, ~half], axis=1).reshape(4, -1)
    labels = rng.randint(2, size=1000)
    margins = 1 + membership + rng.normal(size=(4, 1000))
    outputs = {"logits": margins[..., None] * np.eye(2)[labels], "labels": labels}
    entangle.audit_outputs(outputs | {"membership": membership}, attacks=["loss"], workdir=tmp_path)
    text = words((tmp_path / "summary.html").read_text())

    named = margins > np.sort(margins[~membership])[-21]  # 20 of the 2,000 non-members.
    right = membership[named].mean()
    found = named[membership].mean()
    auc = metrics.roc_auc_score(membership.ravel(), margins.ravel())
    assert f"Of 100 records named, about {round(100 * right)} were really in the data." in text
    assert f"finds about {round(100 * found)} of every 100" in text
    assert f"picks the right one about {round(100 * auc)} times in 100" in text
    assert "the outputs of 4 models trained elsewhere" in text
    assert json.loads((tmp_path / "results.json").read_text())["data"]["fingerprint"] in text


@pytest.mark.parametrize("name", ["run", "claims", "images", "language"])
def test_results_from_a_release_get_a_summary_with_their_own_figures(released, words, name):
    stored, provenance = (
        json.loads((released / name / file).read_text()) for file in ("results.json", "config.json")
    )
    text = words(summary.render(Results.from_json(stored), provenance, NONE))
    auc = stored["arms"]["undefended"]["worst"]["records"]["auc"]
    value, low, high = (round(100 * auc[end]) for end in ("value", "low", "high"))
    assert f"about {value} times in 100 ({low} to {high}) with no defense" in text
    assert f"The audited data is {stored['data']['pool']} records" in text
    assert "Data fingerprint: not recorded" in text
    assert "None" not in text


@hypothesis.given(strategies.integers(0, 100), strategies.integers(1, 99))
def test_precision_is_the_members_share_of_those_named_in_a_crowd(found, members):
    named_members = members * found
    named_others = 100 - members  # In a crowd of 10,000.
    tpr = Interval(found / 100, found / 200, 1)
    right = attacker.precision(tpr, members / 100)
    assert right.value == pytest.approx(named_members / (named_members + named_others))
    assert 0 <= right.low <= right.value <= right.high < 1


def test_without_a_rate_for_people_it_speaks_of_records(make, read):
    worst = {"records": make.rates(0.55, 0.015), "people": make.rates(0.57)}
    text = read(changed(make.visits(), "mine", worst=worst), "attacker")
    assert "people named" not in text
    assert "cannot give this figure for whole people" in text
    assert "Of 100 records named, about 91 were" in text  # 10 members to 1 other.
    assert "Of 100 records named, about 60 were" in text  # 1.5 to 1.
    assert text.count("not clearly better than guessing") == 1


def test_the_attacker_is_shown_against_the_arm_that_is_recommended(make, read):
    arms = {
        "plain": make.baseline(worst={"records": make.rates(0.8, 0.19)}),
        "mine": make.rewinding(worst={"records": make.rates(0.7, 0.09)}),
        "simple": make.rewinding("control", worst={"records": make.rates(0.6, 0.04)}),
    }
    results = make.results(arms)
    assert "Prefer the method “simple”" in read(results, "recommendation")
    assert "With “simple” Of 100 records named, about 80 were" in read(results, "attacker")
    assert "about 60 times in 100 (59 to 61) with “simple”" in read(results, "attacker")


def test_without_any_rate_it_names_no_number_of_people(make, read):
    text = read(make.results({"plain": make.baseline(), "mine": make.rewinding()}), "attacker")
    assert "too small to measure" in text
    assert "named" not in text
    assert "about 80 times in 100 (79 to 81) with no defense" in text


def test_nothing_that_can_quote_the_data_is_printed(make, provenance):
    results = make.visits(
        name="mine:pretrained=/home/SECRET/weights",
        source="C:\\SECRET\\in/SECRET/visits.csv",
        notes=["Dropped the row 'SECRET'."],
        warnings=["The cell 'SECRET' is odd."],
        notices=[
            note("dropped_rows", "Dropped the row 'SECRET'."),
            warning("odd_cell", "The cell 'SECRET' is odd."),
            warning("repeated_id", "SECRET", column="SECRET"),
        ],
        subgroup_sizes={"doctor": {"SECRET": 40, "other SECRET": 1760}},
    )
    results = changed(results, "plain", by_column={"doctor": {"SECRET": make.rates(0.99)}})
    failed = ArmResult(Role.CONTROL, error="could not convert 'SECRET'")
    audit = dataclasses.replace(results.audit, skipped={"rmia": "SECRET"})
    results = dataclasses.replace(results, arms=results.arms | {"failed": failed}, audit=audit)
    provenance["config"]["data"]["source"] = results.data.source
    page = summary.render(results, provenance, NONE)
    assert "SECRET" not in page
    for kept in (
        "visits.csv",
        "mine:pretrained=weights",
        "the smallest of the groups by the column “doctor”, with 40 records",
        "2 groups that could not be measured",
        "belong to one person",
        "1 further warning",
        "1 method that failed",
    ):
        assert kept in page


def test_one_of_many_classes_goes_unnamed_since_it_could_be_a_person(make, read):
    text = read(make.visits(label="face_0017", classes=40, people=None))
    assert "face_0017" not in text
    assert "the smallest of the classes, with 150 records" in text


def test_names_stay_text(make, provenance):
    page = summary.render(make.visits("<b>{arm}", "<i>癌症", source="<u>.csv"), provenance, NONE)
    for name in ("<b>{arm}", "<i>癌症", "<u>.csv"):
        assert name not in page
        assert name.replace("<", "&lt;").replace(">", "&gt;") in page


@pytest.mark.parametrize(
    ("code", "meaning"),
    [
        ("inverted_membership", "“not in the data” look swapped"),
        ("swapped_sides", "those outside it look swapped"),
        ("unlike_sides", "no evidence of leakage"),
        ("people_on_both_sides", "split between training and testing"),
        ("mismatched_columns", "do not seem to match the labels"),
    ],
)
def test_a_warning_that_blinds_the_audit_comes_first_and_leaves_no_choice(
    make, read, code, meaning
):
    text = read(make.visits(notices=[warning(code, "Any words.")]))
    assert text.index(meaning) < text.index("Recommendation")
    assert "use the defense" not in text.lower()


@pytest.mark.parametrize(
    ("code", "meaning"),
    [
        ("rare_classes", "too few records to be measured"),
        ("label_looks_like_quantity", "A quantity seems to have been"),
        ("repeated_id", "Several records seem to belong to one person"),
        ("something_new", "has 1 warning about the input"),
    ],
)
def test_a_warning_about_the_input_comes_before_any_advice(make, read, code, meaning):
    text = read(make.visits(notices=[warning(code, "Any words.")]))
    assert text.index(meaning) < text.index("Check the warnings before you rely on this audit.")
    assert "If they prove harmless: use the defense “mine”." in text
    assert "further warning" not in text


def test_a_control_that_learned_nothing_is_named_but_casts_no_doubt_on_the_input(make, read):
    results = make.visits(notices=[warning("not_shown_to_learn", "Any words.")])
    text = read(dataclasses.replace(results, arms=results.arms | {"blank": make.blank()}))
    assert "warning" not in text.lower()
    assert "The arm 'blank' learned nothing" in text


def test_a_slash_in_a_name_is_no_folder(make, words, provenance):
    results = make.visits(name="mine:lr=1/100", label="BP>=140/90")
    results = changed(results, "mine:lr=1/100", by_column={"BP>=160/100": {"1": make.rates(0.99)}})
    provenance["config"]["data"]["label"] = "BP>=140/90"
    text = words(summary.render(results, provenance, NONE))
    for name in ("the defense “mine:lr=1/100”", "column “BP>=140/90”", "column “BP>=160/100”"):
        assert name in text


def test_only_the_attacks_that_ran_are_counted(make, read):
    arms = {"plain": make.baseline(), "mine": make.rewinding(attack="rmia")}
    arms["other"] = make.arm(attack="influence")
    results = make.results(arms, audit={"attacks": ["loss", "lira", "influence", "rmia"]})
    assert "The attacker tried 2 attacks" in read(results, "tested")


@pytest.mark.parametrize(("auc", "is_exposed"), [(0.495, False), (0.9, True)])
def test_set_aside_records_are_called_exposed_only_if_they_are(make, read, auc, is_exposed):
    mine = make.rewinding(worst={"reference": make.rates(auc)}, trains_on_reference=True)
    text = read(make.results({"plain": make.baseline(), "mine": mine}))
    assert ("are exposed too" in text) == is_exposed
    assert ("It also exposes the records that were set aside" in text) == is_exposed


def test_planted_secrets_are_counted_and_the_cost_is_in_perplexity(make, read):
    def figures(tpr, recited, perplexity):
        worst = {"records": make.rates(0.6), "canaries": make.rates(0.9, tpr)}
        utility = {"secret_extracted": recited, "test_perplexity": perplexity}
        return {"worst": worst, "utility": {k: make.interval(v) for k, v in utility.items()}}

    arms = {
        "plain": dataclasses.replace(make.baseline(), **figures(0.9, 0.42, 20)),
        "mine": dataclasses.replace(make.rewinding(), **figures(0.2, 0.0, 23)),
    }
    results = make.results(arms, 64, {"candidates": 255}, utility="test_perplexity")
    assert read(results, "exposed").endswith(
        "the audit planted 64 with a made-up secret. Of those used in training, the attacker finds "
        "about 90 in 100 with no defense and about 20 in 100 with the defense. When prompted, the "
        "model recites such a secret about 42 times in 100 with no defense and less than once in "
        "100 with the defense."
    )
    assert "perplexity got worse by 3.00." in read(results, "cost")


@pytest.mark.parametrize("covers", ["training", "fine-tuning"])
def test_an_epsilon_is_given_with_what_it_covers(make, read, covers):
    privacy = Guarantee(2.0, 1e-5, 1.0, 0.1, 10, covers, "row")
    text = read(changed(make.visits(), "mine", privacy=privacy))
    assert ("ε = 2 at δ = 1e-05 for one record" in text) == (covers == "training")
    assert ("gives no mathematical limit" in text) == ("ε =" not in text)


def test_only_what_was_left_out_is_listed_as_not_tested(make, read):
    thorough = changed(make.visits(), "mine", leakage={"records": {"white_refit": make.rates(0.5)}})
    slight = make.results({"mine": make.arm()}, audit={"targets": 4}, data={"duplicates": 12})
    gaps = "inner workings", "several records", "12 records that", "only 4 models", "same answer"
    assert [gap for gap in gaps if gap in read(thorough, "untested")] == []
    assert [gap for gap in gaps if gap in read(slight, "untested")] == list(gaps)
    assert "never a guarantee" in read(thorough, "untested")


def test_when_every_arm_failed_there_are_no_figures(make, read):
    text = read(make.results({"plain": ArmResult(Role.BASELINE, error="It diverged.")}))
    assert "Draw no conclusion: nothing could be measured." in text
    assert "in 100" not in text


@pytest.mark.parametrize("shadows", [0, 8])
def test_an_audit_of_one_model_says_so_before_the_advice(make, read, shadows):
    results = make.one_model(shadows)
    text = read(results)
    for sentence in cautions.of_one_model(results.audit.one_model):
        assert text.index(sentence) < text.index("Recommendation")
    assert re.search("trained on 3 of these records, from “.*”, and not on the other 1", text)
    assert "models" not in text.replace("shadow models", "")
