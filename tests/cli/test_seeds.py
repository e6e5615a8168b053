"""Several seeds, or several studies, in one command."""

import csv
import json

import numpy as np
import pytest

import entangle
from entangle.measure.assessment import assess
from entangle.results import Results

pytestmark = pytest.mark.slow


def results(folder):
    return json.loads((folder / "results.json").read_text())


def exposure(folder):
    with (folder / "records.csv").open() as file:
        return {line["row"]: float(line["exposure:undefended"]) for line in csv.DictReader(file)}


@pytest.fixture
def run(command, two_arms, tmp_path):
    def start(name, *flags):
        status, output, errors = command("run", f"--workdir={tmp_path / name}", *two_arms, *flags)
        assert status == 0, errors
        return output + errors

    return start


def test_seeds_pool_alike_in_one_workdir_or_from_several(
    run, command, tmp_path, computed, monkeypatch
):
    rates = "--config.rewind.rate=(0.05,0.2)"
    arm = "cwrf:rate=0.2"
    whole = tmp_path / "whole"
    with monkeypatch.context() as patch:
        patch.setattr("entangle.report.page.render", lambda *_: "")
        run("whole", rates)
        alone = results(whole)
        work = list(computed)
        run("one", rates, "--config.seed=1")
        computed.clear()
        places = tmp_path / "one", whole, f"--workdir={tmp_path / 'joined'}"
        assert (command("pool", *places)[0], computed) == (0, [])
    said = run("whole", rates, "--config.seed=(0,1)")
    assert computed == work
    assert ("will replace" in said, "mean over seeds 0 and 1" in said) == (False, True)
    assert "mean over seeds 0 and 1" in (whole / "report.html").read_text()

    pooled = results(whole)
    own = [results(whole / "seeds" / seed) for seed in "01"]
    assert pooled == results(tmp_path / "joined")
    assert own == [alone, results(tmp_path / "one")]
    for figure in (
        lambda each: each["arms"][arm]["records"]["lira"]["auc"],
        lambda each: each["comparisons"][arm]["undefended"]["test_accuracy"],
        lambda each: each["equal_utility"]["cwrf"]["auc"],
        lambda each: each["entanglement"]["pearson"],
    ):
        assert figure(pooled)["value"] == pytest.approx(np.mean([figure(e)["value"] for e in own]))
    by_seed = [exposure(whole / "seeds" / seed) for seed in "01"]
    rows = by_seed[0].keys() | by_seed[1].keys()
    means = {row: np.mean([each[row] for each in by_seed if row in each]) for row in rows}
    assert exposure(whole) == pytest.approx(means, abs=1e-3)

    assert entangle.open_workdir(whole).results == pooled
    for folder, seed in ((whole, "0"), (whole / "seeds/1", "1")):
        stored = entangle.open_workdir(folder)
        auc = own[int(seed)]["arms"][arm]["records"]["loss"]["auc"]["value"]
        found = entangle.metrics.auc(stored.signals(arm), stored.membership)
        assert found == pytest.approx(auc, abs=1e-3)
    assert command("check", whole, f"--arm={arm}", "--max_auc=0.51")[0] == 3
    assert command("compare", whole, tmp_path / "one", f"--output={tmp_path / 'both'}")[0] == 0

    shipped = tmp_path / "shipped"
    assert command("ship", tmp_path / "joined", f"--arm={arm}", f"--output={shipped}")[0] == 0
    summary = json.loads((shipped / "ship.json").read_text())
    assert (summary["config"]["seed"], summary["config"]["rewind"]["rate"]) == (0, 0.2)
    assert summary["audited"]["worst"] == pooled["arms"][arm]["worst"]


@pytest.mark.usefixtures("no_report")
def test_replacing_is_announced_and_unlike_studies_are_not_pooled(
    run, command, table, tmp_path, computed
):
    def refusal(*names):
        output = tmp_path / "out"
        status, _, errors = command("pool", *(tmp_path / n for n in names), f"--workdir={output}")
        assert (status, output.exists()) == (2, False)
        return errors

    base = "--arms=undefended"
    run("a", base, "--config.seed=(0,1)")
    computed.clear()
    said = run("a", base, "--config.seed=1")
    assert said.index("holds the results of seeds 0, 1") < said.index("Auditing")
    assert '--config.seed="(0,1)"' in said
    assert (computed, (tmp_path / "a/seeds").exists()) == ([], False)
    assert "both have seed 1" in refusal("a", "a")
    run("b", base, "--config.audit.resamples=101")
    assert "differ in audit.resamples: 100" in refusal("a", "b")
    run("b", base)
    next(tmp_path.glob("b/store/signals-*/*/manifest.json")).unlink()
    assert "lacks some models of seed 0" in refusal("a", "b")
    table.write_text(table.read_text().replace(",0.1", ",0.2"))
    assert "no longer holds the records" in refusal("a", "b")
    assert "holds the results of other records" in run("b", base)
    assert "differ in the records of data.source" in refusal("a", "b")


@pytest.mark.usefixtures("no_report")
def test_each_base_model_is_the_baseline_of_its_own_arms(config):
    config.train.epochs = (1, 30)
    found = entangle.run_study(config)
    comparisons = found["comparisons"]
    assert assess(Results.from_json(found)).arm == "undefended:train_epochs=30"
    assert {name: list(rivals) for name, rivals in comparisons.items()} == {
        f"cwrf:train_epochs={epochs}": [f"undefended:train_epochs={epochs}"] for epochs in (1, 30)
    }


@pytest.mark.usefixtures("no_report")
def test_a_field_of_the_audit_gives_a_study_for_each_value(run, tmp_path):
    said = run("all", "--arms=undefended", "--config.audit.resamples=(100,101)")
    for count in (100, 101):
        assert results(tmp_path / f"all/audit.resamples={count}")["audit"]["resamples"] == count
        assert f"audit.resamples={count}: undefended" in said
    assert (tmp_path / "all/report.html").exists()
