"""The page, its plots and `records.csv`, for arms and attacks under a user's own names."""

import base64
import csv
import dataclasses
import html
import io
import re
from xml.etree import ElementTree

import numpy as np
import pytest

from entangle import scenarios
from entangle.measure.assessment import assess
from entangle.report import (
    canvas,
    cautions,
    comparison,
    page,
    plots,
    records,
    summary,
    tables,
    terminal,
)
from entangle.report.additions import NONE
from entangle.results import EqualUtility, Guarantee, Role, Search

PROVENANCE = {"config": {}, "devices": "cpu", "versions": {}}
AUC = plots.Quantity.leakage("records", "auc")
SWEEPS = {
    "weight_decay": [0.0, 0.5],
    "widths": [[8], [16, 16]],
    "defense": ["Smooth(spread=0.3)", "<b>$x$</b>"],
}


def render(make, results, **fields):
    text = page.render(make.findings(results, **fields), PROVENANCE, scenarios.additions(results))
    return " ".join(text.replace("<wbr>", "").split())


def with_claim(make, arms, number):
    return make.results(arms, scenarios={"claims": {number: {"verdict": "holds", "criteria": []}}})


def lines_of(plot):
    return {line.get_label(): line for line in plot.axes[0].lines}


def test_the_page_follows_roles_and_escapes_names(make):
    settings = {"procedure": "scratch", "defense": "<Smooth>"}
    mine = make.arm("candidate", attack="<my_attack>", settings=settings)
    results = make.results({"plain": make.baseline(), "<mine>": mine})
    text = render(make, results, record_description="texts of up to 48 tokens")
    assert not any(name in text for name in ("<mine>", "<Smooth>", "<my_attack>", "ewinding"))
    for phrase in (
        "Training with <Smooth> reduced leakage",
        "<mine> against",
        "Made worse by training with <Smooth>",
        "<my_attack>",
        "The 8 texts of up to 48 tokens from data.csv gave a pool of 4",
    ):
        assert html.escape(phrase) in text


@pytest.mark.parametrize("role", list(Role))
def test_a_page_without_a_candidate_or_a_baseline_compares_no_exposures(make, role):
    text = render(make, make.results({"cwrf": make.arm(), "mine": make.arm(role)}))
    assert "Most exposed" in text
    assert "Made worse" not in text
    assert "None" not in text


def test_records_are_shown_for_the_baseline_and_the_candidate(make):
    arms = {"undefended": make.arm(), "plain": make.baseline(), "mine": make.rewinding()}
    results = make.results(arms)
    table = records.most_exposed(make.findings(results), list(assess(results).arms))
    assert table.header == ["row", "label", "plain", "mine"]
    assert table.rows[0] == ["3", "b", "4.0", "5.0"]


def test_a_series_over_any_field_is_in_the_tables_and_the_csv(make):
    arms = {"plain": make.baseline()}
    for field, values in SWEEPS.items():
        arms |= make.series(f"by_{field}", field, values)
    results = make.results(arms)
    text = render(make, results)
    header = next(csv.reader(io.StringIO(records.to_csv(make.findings(results)))))
    for name in arms:
        assert f'<th scope="row">{html.escape(name)}</th>' in text
        assert f"exposure:{name}" in header


@pytest.mark.parametrize("has_claims", [False, True])
@pytest.mark.parametrize("field", SWEEPS)
def test_a_series_over_any_field_is_plotted(make, field, has_claims):
    arms = {"plain": make.baseline(), **make.series("_mine", field, SWEEPS[field])}
    results = with_claim(make, arms, "5") if has_claims else make.results(arms)
    with canvas.styled():
        plot = plots.tradeoff(results, scenarios.additions(results))
    assert lines_of(plot)["_mine"].get_xdata() == pytest.approx([70, 65])
    assert list(plot.legend()) == ["plain", "_mine"]
    labels = [str(value) for value in SWEEPS[field]]
    assert [text.get_text() for text in plot.axes[0].texts] == labels


def test_a_sweep_without_fine_tuning_is_dashed_and_left_out_of_the_tradeoff(make):
    arms = {"plain": make.baseline()}
    for name, epochs in {"critical_tuned": 0, "critical_untuned": 2}.items():
        arms |= make.series(name, "rate", [0.1, 0.2], procedure="rewind", epochs=epochs)
    results = make.results(arms)
    dashes = {n: line.get_ls() for n, line in lines_of(plots.rewinding(results, AUC, NONE)).items()}
    del dashes["best rate"]
    assert dashes == {"critical_tuned": "--", "critical_untuned": "-", "plain": ":"}
    assert lines_of(plots.tradeoff(results, NONE)).keys() == {"plain", "critical_untuned"}


def test_colors_follow_roles(make):
    arms = {"cwrf": make.arm(), "plain": make.baseline(), "mine": make.rewinding()}
    colors = {
        n: line.get_color()
        for n, line in lines_of(plots.tradeoff(make.results(arms), NONE)).items()
    }
    assert colors["plain"] == canvas.ROLE_COLORS[Role.BASELINE]
    assert colors["mine"] == canvas.ROLE_COLORS[Role.CANDIDATE]
    assert colors["cwrf"] not in canvas.ROLE_COLORS.values()


def test_equal_utility_is_about_the_candidate_series(make):
    arms = {
        "plain": make.baseline(),
        **make.series("critical_tuned", "rate", [0.1], procedure="rewind", epochs=2),
        **make.series("mine", "spread", [0.1], "candidate", procedure="scratch", defense="Smooth"),
    }
    auc, gap = make.interval(0.6), make.interval(-0.1)
    equal = {"critical_tuned": EqualUtility(auc, gap), "mine": EqualUtility(auc)}
    results = make.results(arms, equal_utility=equal)
    table = tables.equal_utility(results)
    assert table.header[-1] == "mine minus it"
    assert [row[-1] for row in table.rows] == ["-10.0 [-11.0, -9.0]", ""]
    assert "A negative difference favors the series mine." in render(make, results)


def test_the_fourth_claim_finds_its_arms_by_their_settings(make):
    arms = {
        "plain": make.baseline(),
        "kept": make.rewinding("control", {"rate": 0.0}),
        "mine": make.rewinding(),
        "retrained": make.rewinding("control", {"train": "critical"}),
        "zeroed": make.rewinding("control", {"procedure": "remove"}),
    }
    section = scenarios.additions(with_claim(make, arms, "4")).sections[1]
    ticks = section.draw().axes[0].get_xticklabels()
    assert [tick.get_text() for tick in ticks] == ["zeroed", "retrained", "mine", "kept"]
    assert section.caption.endswith(
        "zeroed sets the weights to zero; retrained trains only the rewound weights, and mine only "
        "the others."
    )


def test_the_fifth_claim_and_the_noise_plot_compare_scratch_with_rewinding(make):
    arms = {"plain": make.baseline()}
    for name, procedure in {"a": "scratch", "b": "rewind"}.items():
        for epsilon, auc in {8.0: 0.7, 2.0: 0.6}.items():
            arms[f"{name}:epsilon={epsilon}"] = make.arm(
                auc=auc,
                settings={"procedure": procedure, "defense": "dpsgd"},
                series=name,
                point={"epsilon": epsilon},
                privacy=Guarantee(epsilon, 1e-5, 1.0, 0.1, 10, "training"),
            )
    results = with_claim(make, arms, "5")
    fifth = lines_of(scenarios.additions(results).sections[1].draw())
    assert list(fifth) == ["plain", "from scratch", "after rewinding"]
    line = lines_of(plots.noise(results))["from scratch"]
    assert (list(line.get_xdata()), list(line.get_ydata())) == ([2, 8], [60, 70])


def test_the_answer_comes_first_and_each_term_is_explained_once(make, words):
    text = words(render(make, make.visits()))
    phrases = "Use the defense “mine”.", "ship mine", "AUC How often", "How much leaks?"
    places = [text.index(each) for each in phrases]
    assert places == sorted(places)
    terms = re.findall("<dt>(.*?)</dt>", render(make, make.visits()))
    assert len(terms) == len(set(terms))
    assert {"Arm", "AUC", "TPR at 1% FPR", "Accuracy", "Shadow model"} <= set(terms)


def test_ids_appear_only_in_a_folded_table_that_is_marked_sensitive(make):
    findings = make.findings(make.visits())
    named = {"ids": np.array([f"ID-{i}" for i in range(4)]), "people": np.array(["WHO"] * 4)}
    findings = dataclasses.replace(findings, records=dataclasses.replace(findings.records, **named))
    before, inside = page.render(findings, PROVENANCE, NONE).split('<details class="records">')
    inside, after = inside.split("</details>", 1)
    for name in ("ID-3", "WHO"):
        assert (name in before + after, name in inside) == (False, True)
    assert "Sensitive" in before.rpartition("<h2>")[2]
    assert "Made worse by rewinding" in inside


@pytest.mark.parametrize("shadows", [0, 8])
def test_an_audit_of_one_model_says_so_first_and_lists_no_unknown_exposure(make, words, shadows):
    results = make.one_model(shadows)
    findings = dataclasses.replace(make.findings(results), exposure={"model": np.full(4, np.nan)})
    text = words(page.render(findings, PROVENANCE, NONE))
    for note in cautions.of_one_model(results.audit.one_model):
        assert text.count(note) == 1
        assert text.index(note) < text.index("The model leaks membership")
    assert "models" not in text.replace("shadow models", "")
    assert "Most exposed" not in text


def test_a_sweep_over_one_number_is_a_curve_in_the_order_of_its_values(make):
    arms = {"plain": make.baseline(), **make.series("decay", "weight_decay", [0.1, 0.001, 0.01])}
    arms |= make.series("wide", "widths", [[8], [16]]) | make.series("on", "augment", [False, True])
    ((setting, plot),) = plots.sweeps(make.results(arms), AUC, NONE).items()
    line = lines_of(plot)["decay"]
    assert (setting, plot.axes[0].get_xscale()) == ("weight_decay", "log")
    assert list(line.get_xdata()) == [0.001, 0.01, 0.1]
    assert line.get_ydata() == pytest.approx([65, 60, 70])


@pytest.mark.filterwarnings("error")
def test_odd_names_reach_the_legend_and_the_image_as_they_are(make):
    labels = ["癌症", "$x^$", "<&>"]
    arms = {"_hidden": make.baseline(), **make.series("_child_series", "defense", labels)}
    with canvas.styled():
        plot = plots.tradeoff(make.results(arms), NONE)
    assert list(plot.legend()) == ["_hidden", "_child_series"]
    svg = ElementTree.fromstring(base64.b64decode(plot.images()[0].partition(",")[2]))
    assert set(labels) <= {element.text for element in svg.iter()}


def test_a_chart_puts_the_most_exposed_group_first_on_a_scale_from_guessing(make):
    chart = plots.subgroups(assess(make.visits()))
    assert [(row.label, row.continued) for row in chart.rows] == [
        ("class: yes", False),
        ("class: yes", True),
        ("class: no", False),
        ("class: no", True),
    ]
    # The scale runs from 50% to 100%.
    assert [chart.place(row.share.value) for row in chart.rows] == [96, 16, 28, 6]


@pytest.mark.parametrize(
    ("privacy", "stated"),
    [
        (Guarantee(2.0, 1e-5, 1.0, 0.1, 10, "training"), "which has ε = 2 at δ = 1e-05."),
        (Guarantee(2.0, 1e-5, 1.0, 0.1, 10, "fine-tuning"), "which has no ε"),
        (None, "for which no ε"),
    ],
)
def test_each_page_names_its_model_and_its_epsilon(make, words, privacy, stated):
    results = make.one_model(name="triage-v2", arm=make.arm(learned=True, privacy=privacy))
    workdirs = [comparison.Workdir(name, results, PROVENANCE, NONE) for name in "ab"]
    pages = render(make, results), summary.render(results, PROVENANCE, NONE)
    texts = terminal.closing_text(results), comparison.text(workdirs)
    for text in (*map(words, (*pages, comparison.render(workdirs))), *texts):
        assert f"the model “triage-v2”, {stated}" in " ".join(text.split())
    assert all("audit of triage-v2</h1>" in each for each in pages)


@pytest.mark.parametrize(
    ("worst_group", "title"),
    [(True, "AUC in the worst group, %"), (False, "highest AUC of any group, %")],
)
def test_a_searchs_column_says_whose_auc_it_is(make, worst_group, title):
    results = dataclasses.replace(make.visits(), frontier=Search(0.03, {}, "mine", worst_group))
    assert tables.candidates(results).header[1] == title


def test_a_scenario_brings_its_own_labels_and_table(make, words):
    arm = make.arm(attack="fedmia", worst={"server": make.rates(0.98)})
    arm.utility["latest_task_accuracy"] = make.interval(0.33)
    results = make.results({"mine": arm})
    additions = scenarios.additions(results)
    for text in (words(render(make, results)), terminal.closing_text(results, additions)):
        for phrase in ("FedMIA AUC %", "accuracy on the latest task %", "33.0 [32.0, 34.0]"):
            assert phrase in " ".join(text.split())
    assert "collects the parties' updates" in words(summary.render(results, PROVENANCE, additions))
