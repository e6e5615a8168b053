"""What an accelerator would run is lowered for CUDA and for TPU, and never compiled."""

import jax
import numpy as np
import pytest

import entangle
from entangle.audit.queries import QueryWeights
from entangle.defenses import DEFENSES
from entangle.engine.stages import HostProcedure, Stage, in_order
from entangle.models import ALL_MODELS, MODELS
from entangle.numerics import precision
from entangle.procedures import Train
from entangle.study.run import checked_plan

pytestmark = pytest.mark.slow

rng = np.random.RandomState(0)
LABELS = np.arange(40) % 2
TEXTS = [" ".join(letters) for letters in rng.choice(list("abcdefgh"), (40, 4))]
IMAGES = rng.randint(0, 256, (40, 16, 16, 3), np.uint8), LABELS
#: The data for each model that does not take images.
DATA = {"mlp": (rng.randn(40, 6), LABELS), "bert": (TEXTS, LABELS), "gpt2": TEXTS, "llama": TEXTS}
SIZES = {"width": 4, "depth": 1, "heads": 1}
#: A tiny pretrained model of each family.
FOLDERS = {
    "bert": "bert",
    "gpt2": "gpt2",
    "llama": "llama",
    "imagenet_resnet": "resnet",
    "imagenet_vit": "vit",
}
#: Keeps these traces apart from those for the CPU, in JAX's caches.
simulated = jax.make_user_context(False)


@pytest.fixture(autouse=True)
def _on_an_accelerator(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with simulated(True):
        yield


def tiny(name):
    config = entangle.default_config()
    config.train.batch_size = 4
    config.audit.models = 4
    config.audit.attacks = ("loss",)
    config.audit.clean_utility = False
    config.arms = {"undefended": entangle.arm("base")}
    if name in DATA and name != "mlp":
        config.data.length = 8
    return config


def built_in(name):
    config = tiny(name)
    config.model.name = name
    if hasattr(MODELS[name], "widths"):
        config.model.widths = (4,)
    else:
        config.model.update(SIZES)
    if name == "airbench":
        config.train.optimizer = "muon"
    return config


def lowered(goals):
    """Lowers some stages as one program, for both platforms. Returns each one's jaxpr, by key."""
    initial, *others = in_order(goals)
    stages = [stage for stage in others if not isinstance(stage.procedure, HostProcedure)]
    workload = initial.workload

    def run(procedure, key, frozen, data, earlier):
        return procedure(key, workload.network.holding(frozen), data, **earlier)

    def run_all(procedures, variables, *shared):
        results = {initial.key: {"variables": variables}}
        for stage, procedure in zip(stages, procedures, strict=True):
            earlier = {name: results[needed.key] for name, needed in stage.needs.items()}
            results[stage.key] = jax.jit(run)(procedure, *shared, earlier)
        return results

    shared = jax.random.key(0), workload.network.frozen, workload.data
    traced = jax.jit(run_all).trace([stage.procedure for stage in stages], workload.shapes, *shared)
    traced.lower(lowering_platforms=("cuda", "tpu"))
    calls = zip(stages, traced.jaxpr.eqns, strict=True)
    return {stage.key: call.params["jaxpr"] for stage, call in calls}


def precisions(jaxpr):
    """Whether each product and convolution keeps all its bits."""
    found = set()
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            found.add("HIGHEST" in str(equation.params["precision"]))
        for inner in jax.tree.leaves(list(equation.params.values())):
            found |= precisions(inner) if hasattr(inner, "eqns") else set()
    return found


def check(config, data):
    plan = checked_plan(config, data)
    base_model = plan.base_model
    query = plan.readings.stages(base_model.trained)[0]
    goals = [query, base_model.scores("privacy")]
    if "batch_stats" not in base_model.architecture.shapes:
        private = base_model.recipe.replace(defense=DEFENSES["dpsgd"](noise=1.0))
        goals.append(Stage("defended", Train(private), base_model.trained.needs))
    programs = lowered(goals)
    assert precisions(programs[query.key]) == {True}
    assert False in precisions(programs[base_model.trained.key])
    return plan


@pytest.mark.parametrize("name", MODELS)
def test_a_built_in_model_trains_and_is_scored_and_queried(name):
    check(built_in(name), DATA.get(name, IMAGES))


def test_dp_sgd_trains_a_resnet_in_mixed_precision():
    config = built_in("resnet18")
    config.model.update(norm="group", dtype="bfloat16")
    config.train.augment = True
    check(config, IMAGES)


@pytest.mark.parametrize("name", FOLDERS)
def test_a_pretrained_family_trains_and_is_scored_and_queried(name, hub):
    config = tiny(name)
    config.model.pretrained = str(hub / FOLDERS[name] / "base")
    config.model.lora_rank = 1
    plan = check(config, DATA.get(name, IMAGES))
    assert type(plan.base_model.architecture.network.module) is ALL_MODELS[name]


def test_boosted_trees_are_fitted_privately_and_queried():
    config = entangle.default_config()
    config.audit.attacks = ("loss",)
    config.arms = {"trees": entangle.arm("private_boosting", rounds=4)}
    stages = checked_plan(config).stages_of("trees")
    assert stages[0].key in lowered(stages)


def test_every_family_is_lowered():
    assert {*FOLDERS, *MODELS, "boosted_trees"} == ALL_MODELS.keys()


def test_the_probes_and_the_weight_attacks_run_at_full_precision():
    config = built_in("mlp")
    config.audit.attacks = None
    plan = checked_plan(config, DATA["mlp"])
    gradients = Stage("signals", QueryWeights(), {"model": plan.base_model.trained})
    stages = [*plan.stages_of("undefended"), gradients]
    programs = lowered(stages)
    traced = (stage for stage in stages if stage.key in programs)
    found = {type(stage.procedure).__name__: precisions(programs[stage.key]) for stage in traced}
    assert {"Query", "QueryNearby", "QueryWeights", "QueryKKT", "QuerySpan"} <= found.keys()
    assert [name for name in found if found[name] != {True}] == []


def test_a_cpu_keeps_its_programs(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    with precision.full():
        assert jax.config.jax_default_matmul_precision is None
