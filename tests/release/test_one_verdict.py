"""The search, the shipped model and the audit of that model give the same advice."""

import json

import numpy as np
import pytest

import entangle
from entangle.measure.assessment import Learning, Outcome, assess
from entangle.results import Results

pytestmark = pytest.mark.slow


def test_a_search_on_a_rare_label_is_borne_out_by_ship_and_audit(tmp_path, command):
    rng = np.random.RandomState(0)
    inputs = rng.normal(size=(1200, 20))
    is_admitted = rng.rand(1200) < 1 / (1 + np.exp(3 - 1.2 * inputs[:, 0]))
    lines = [",".join([*(f"x{column}" for column in range(20)), "admitted"])]
    for row, label in zip(inputs, is_admitted, strict=True):
        lines.append(",".join([*(f"{x:.3f}" for x in row), "yes" if label else "no"]))
    (tmp_path / "visits.csv").write_text("\n".join(lines))
    config = entangle.default_config()
    config.data.update(source=str(tmp_path / "visits.csv"), label="admitted", stratify=True)
    config.audit.update(models=6, attacks=("loss", "lira"), resamples=100)
    config.model.widths = (64,)
    config.train.update(batch_size=20, epochs=40)
    config.frontier.budget = 3.0
    config.arms = {
        "undefended": entangle.arm("base"),
        "decay": entangle.arm("base", weight_decay=0.05),
    }
    searched = assess(Results.from_json(entangle.run_study(config, workdir=tmp_path / "run")))
    assert (searched.best, searched.is_useful("decay")) == ("decay", True)

    status, shipped, _ = command("ship", tmp_path / "run", f"--output={tmp_path / 'model'}")
    assert (status, "did not recommend" in shipped) == (0, False)
    shadows = f"--shadows={tmp_path / 'run'}"
    status, said, _ = command("audit", tmp_path / "model", shadows, f"--workdir={tmp_path / 'own'}")
    results = json.loads((tmp_path / "own/results.json").read_text())
    audited = assess(Results.from_json(results))
    assert (status, results["audit"]["one_model"]["name"]) == (0, "model")
    assert audited.learning["model"] is not Learning.SHOWN_NOT
    assert audited.outcome is not Outcome.LEARNED_NOTHING
    own = json.loads((tmp_path / "model/ship.json").read_text())["measured"]
    assert own["worst"]["records"] == results["arms"]["model"]["worst"]["records"]
    pages = [tmp_path / "own/summary.html", tmp_path / "model/README.txt"]
    for text in (shipped, said, *(page.read_text() for page in pages)):
        assert "learned nothing" not in " ".join(text.split())
