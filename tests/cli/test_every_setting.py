"""Every command uses a setting or refuses it."""

import contextlib
import json

import jax
import numpy as np
import pytest

import entangle
from entangle import cli, scenarios
from entangle.audit import shadowless
from entangle.engine.stages import digest
from entangle.release.audit import plan_audit
from entangle.release.protect import plan_protection
from entangle.settings.fields import FIELDS
from entangle.store import checkpoints
from entangle.study import resources, search
from entangle.study.run import checked_plan

pytestmark = pytest.mark.slow

#: A value for each field whose type does not suggest one.
VALUES = {
    "data.source": "elsewhere.csv",
    "data.label": "ward",
    "data.id": "x0",
    "data.task": "regression",
    "data.group": "x0",
    "data.drop": ("x0",),
    "data.categorical": ("age",),
    "data.infer_types": False,
    "data.min_people": 1000,
    "data.header": False,
    "data.encoding": "utf-16",
    "data.standardize": False,
    "data.sample": 150,
    "model.name": "cnn",
    "model.module": "missing:Net",
    "model.pretrained": "./missing",
    "model.trainable": ("Dense_1",),
    "model.norm": "batch",
    "model.widths": (4,),
    "model.dtype": "bfloat16",
    "train.learning_rate_cuts": (0.5,),
    "train.optimizer": "adam",
    "train.class_weights": "a:5",
    "score.name": "magnitude",
    "rewind.train": "critical",
    "rewind.base_defense": "ccl",
    "rewind.granularity": "neuron",
    "rewind.reset": lambda given: (given.init_params, given.mask),
    "finetune.data": "reference",
    "finetune.defense": "relaxloss",
    "audit.models": 6,
    "audit.attacks": ("loss",),
    "audit.by": ("ward",),
    "audit.sensitive": ("ward",),
    "audit.forget": 0.2,
    "audit.questions": False,
    "audit.utility": "log_loss",
    "audit.resamples": 150,
    "audit.shadows": 1,
    "frontier.goal": "auto",
    "run.devices": 1,
    "run.models_per_device": 1,
}
BY_TYPE = {bool: True, int: 3, float: 0.3, str: "other", tuple: ("other",)}
SMALL = {"data.label": "kind", "model.widths": (8,), "audit.models": 4, "audit.canaries": 0.1}


def value_for(path):
    return VALUES[path] if path in VALUES else BY_TYPE[FIELDS[path].rule.kind]


def config_with(fields):
    config = entangle.default_config()
    config.arms = {"undefended": entangle.arm("base"), "cwrf": entangle.arm("rewind")}
    config.update_from_flattened_dict(fields)
    return config


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Two tables, a checkpoint, saved outputs, a study and the model that it ships."""
    home = tmp_path_factory.mktemp("settings")
    rng = np.random.RandomState(0)
    for name in ("members", "others"):
        lines = ["x0,x1,age,ward,day,kind"]
        for row, (x0, x1) in enumerate(rng.normal(2, 3, (200, 2))):
            ward = ("east", "west")[row // 2 % 2]
            numbers = f"{x0:.4f},{x1:.4f},{rng.uniform(20, 90):.2f}"
            lines.append(f"{numbers},{ward},2024-03-{10 + row % 7},{'ab'[row % 2]}")
        (home / f"{name}.csv").write_text("\n".join(lines))
    config = config_with(SMALL | {"data.source": str(home / "members.csv"), "audit.canaries": 0})
    config.train.epochs, config.audit.attacks = 1, ("loss",)
    config.arms = {"undefended": entangle.arm("base")}
    entangle.run_study(config, workdir=home / "run")
    entangle.ship(home / "run", home / "shipped", held_out=0.4)
    weights = entangle.open_workdir(home / "run").weights("undefended", 0)
    checkpoints.save(home / "checkpoint", jax.device_get(weights))
    membership = np.arange(40) % 2 == np.c_[[0, 1]]
    logits = rng.randn(2, 40, 2)
    np.savez(home / "outputs.npz", logits=logits, labels=np.arange(40) // 20, membership=membership)
    return home


def ignored(outcome, paths=FIELDS):
    """Lists the fields that are accepted, and yet leave `outcome(fields)` as it was."""
    plain, idle = outcome({}), []
    for path in paths:
        with contextlib.suppress(entangle.UsageError):
            if outcome({path: value_for(path)}) == plain:
                idle.append(path)
    return idle


def test_run(home):
    def planned(fields):
        plan = checked_plan(config_with(SMALL | {"data.source": f"{home}/members.csv"} | fields))
        stages = [stage for name in plan.arms for stage in plan.stages_of(name)]
        stages += [plan.inspection, *(s for each in plan.clean_queries.values() for s in each)]
        layout = resources.Layout.fit(plan)
        return (
            [stage.key for stage in stages],
            (plan.models, plan.resamples, list(plan.attacks), plan.design(plan.models).limit),
            (list(plan.task.subgroups), plan.judged[0].name, scenarios.is_extended(plan)),
            (layout.devices, layout.per_device, plan.budget and search.Goal.of(plan).budget),
        )

    # Every earlier config is opened with this one set, whatever its data.
    assert ignored(planned) == ["data.verbatim"]


def test_protect(home, monkeypatch):
    monkeypatch.setattr("entangle.release.training.sets_scored", lambda _: set())  # It is slow.

    def planned(fields):
        small = {"data.source": f"{home}/members.csv", "data.label": "kind", "model.widths": (8,)}
        protection = plan_protection(config_with(small | fields), fields, shadows=False)
        roles = protection.roles
        return (
            protection.arm.model.key,
            digest(roles.data),
            protection.options,
            {*roles.test.columns},
            {*roles.test.sensitive},
        )

    assert ignored(planned) == []


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("model", ["checkpoint", "shipped"])
def test_audit_of_a_model(home, tmp_path, command, monkeypatch, model):
    monkeypatch.setitem(shadowless.TREES, "max_iter", 1)  # They are most of each audit's time.

    def audited(fields):
        own = {"data.label": "kind", "model.widths": (8,)} if model == "checkpoint" else {}
        fields = own | {"data.source": home / "members.csv"} | fields
        flags = [f"--config.{path}={value}" for path, value in fields.items()]
        places = f"--workdir={tmp_path}", "--shadows=none"
        others = f"--non_members={home / 'others.csv'}"
        if command("audit", home / model, others, *places, *flags)[0] == 2:
            raise entangle.UsageError
        return json.loads((tmp_path / "results.json").read_text())

    # A folder's rows are read as `predict` reads them, where UTF-8 is taken whenever it fits.
    assert ignored(audited) == (["data.encoding"] if model == "shipped" else [])
    asked = {"audit.by": ("age",), "audit.attacks": ("quantile",), "audit.utility": "auroc"}
    results = audited(asked)
    assert (results["audit"]["attacks"], results["utility"]) == (["quantile"], "test_auroc")
    # Both files share the quartiles, so each has members and non-members.
    assert len(results["arms"]["model"]["by_column"]["age"]) == 4


@pytest.mark.parametrize(
    "arguments",
    [
        "ship run --output=out",
        "audit shipped --shadows=run --workdir=out",
        "audit outputs.npz --workdir=out",
        "predict shipped others.csv --output=out",
        "export shipped --output=out",
        "compare run run --output=out",
    ],
)
def test_a_command_that_has_its_settings_takes_no_others(home, monkeypatch, arguments):
    monkeypatch.chdir(home)
    own = {"audit.by", "audit.resamples"} if "--shadows" in arguments else set()
    # One rule refuses them all, so the audit's fields and one of each other section stand for them.
    tried = {path if "audit." in path else path.partition(".")[0]: path for path in FIELDS}
    for path in set(tried.values()) - own:
        assert cli.status_of([*arguments.split(), f"--config.{path}={value_for(path)}"]) == 2, path
    assert not (home / "out").exists()


def test_the_shadows_of_a_checkpoint(home):
    def planned(fields):
        small = {"data.source": f"{home}/members.csv", "data.label": "kind", "model.widths": (8,)}
        flags = small | fields
        plan = plan_audit(home / "checkpoint", None, flags, non_members=home / "others.csv").shadows
        if not plan:  # None of the attacks reads shadows.
            return None
        layout = resources.Layout.fit(plan)
        keys = [stage.key for stage in plan.stages_of("shadows")]
        return keys, plan.models, layout.devices, layout.per_device

    # The test above shows that the others shape the audit itself.
    of_the_audit = {"audit.by", "audit.resamples", "audit.utility"}
    paths = [path for path in FIELDS if not path.startswith(("data.", "model."))]
    assert set(ignored(planned, paths)) == of_the_audit


def test_protect_reports_by_column_and_keeps_that_out_of_the_folder(home, tmp_path):
    fields = {"data.label": "kind", "train.epochs": 1, "finetune.epochs": 1, "score.steps": 1}
    config = config_with(SMALL | fields | {"audit.by": ("ward",), "audit.attacks": ("loss",)})
    summary = entangle.protect(tmp_path / "out", config, data=home / "members.csv", held_out=0.4)
    assert list(summary["leakage"]["by_column"]["ward"]) == ["east", "west"]
    assert "by_column" not in json.loads((tmp_path / "out/protect.json").read_text())["leakage"]
    assert any("played no part: audit.models, audit.canaries" in c for c in summary["cautions"])


@pytest.mark.usefixtures("no_report")
def test_a_studys_attacks_never_leave_one_model_with_the_weakest(home):
    config = config_with({"audit.attacks": ("loss", "lira")})
    audit = entangle.audit_model(home / "shipped", config, shadows=False)["audit"]
    assert ({"quantile", "white_kkt"} < {*audit["attacks"]}, [*audit["skipped"]]) == (
        True,
        ["lira"],
    )
