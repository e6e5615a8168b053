import flax.linen as nn
import jax
import numpy as np
import pytest

import entangle
from entangle import procedures, rewinding
from entangle.audit.queries import QueryWeights
from entangle.audit.splits import Assignment
from entangle.defenses import CCL, Defense
from entangle.engine.fleet import Fleet, model_key, stream_number
from entangle.engine.train import Recipe
from entangle.models.classifiers import MLP
from entangle.models.network import Network
from entangle.scorers import SCORES

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
NETWORK = Network(MLP(3, widths=(8,)))  # 67 weights
rng = np.random.RandomState(0)
RECORDS = rng.normal(size=(40, 4)).astype(np.float32), np.arange(40) % 3
DATA = procedures.Data(RECORDS, (RECORDS[0] + 1, RECORDS[1]), RECORDS, member_rows=np.arange(20))
RECIPE = Recipe(Defense(), 3, 0.1, batch_size=10, momentum=0.9, weight_decay=0.01)


def scoring(name, **settings):
    return procedures.Score(name, SCORES[name](**settings))


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


@pytest.fixture(scope="module")
def earlier():
    initial = procedures.Initialize()(KEY, NETWORK, DATA)
    return {"initial": initial, "base": procedures.Train(RECIPE)(KEY, NETWORK, DATA, initial)}


@pytest.mark.parametrize("name", SCORES)
def test_every_score_is_shaped_like_the_weights_and_ranks_them(name, earlier):
    data = DATA._replace(forgotten_rows=np.arange(20, 30))
    scores = scoring(name)(KEY, NETWORK, data, **earlier)
    weights = earlier["base"]["variables"]["params"]
    assert jax.tree.map(np.shape, scores) == jax.tree.map(np.shape, weights)
    assert (flat(scores) >= 0).all()
    assert len(set(flat(scores))) > (15 if "gap" in name else 50)  # Those clip about half to zero.


@pytest.mark.parametrize(
    "variant", [{}, {"train": "critical"}, {"to_zero": True}, {"to_zero": True, "lowest": True}]
)
def test_rewind_variants_reset_and_train_the_right_weights(variant, earlier):
    ranking = scoring("random")(KEY, NETWORK, DATA, **earlier)
    model = rewinding.Rewind(RECIPE, 10, **variant)(KEY, NETWORK, DATA, ranking=ranking, **earlier)
    mask, weights = flat(model["mask"]), flat(model["variables"])
    order = np.argsort(flat(ranking))
    assert set(np.flatnonzero(mask)) == set(order[:10] if "lowest" in variant else order[-10:])
    start = np.where(
        mask, 0 if "to_zero" in variant else flat(earlier["initial"]), flat(earlier["base"])
    )
    assert ((weights == start) == (~mask if "train" in variant else mask)).all()


def test_a_shadow_with_a_targets_seed_and_members_is_that_target():
    steps = {
        "initial": (procedures.Initialize(), ()),
        "base": (procedures.Train(RECIPE), ("initial",)),
        "ranking": (scoring("privacy"), ("initial", "base")),
        "model": (
            rewinding.Rewind(RECIPE.replace(defense=CCL()), 10),
            ("initial", "base", "ranking"),
        ),
    }
    roles = Assignment(7, 40, 40, 8)
    fleet, models = Fleet(roles, NETWORK, DATA._replace(member_rows=None), 2, 3), np.arange(5)
    data = DATA._replace(
        member_rows=np.flatnonzero(roles.members(models)[3]),
        reference_rows=np.flatnonzero(roles.known(models)[3]),
    )
    shadows, target = {}, {}
    for name, (procedure, needs) in steps.items():
        shadows[name] = fleet.run(procedure, name, models, {n: shadows[n] for n in needs})
        key = model_key(7, 3, stream_number(name))
        target[name] = procedure(key, NETWORK, data, **{n: target[n] for n in needs})
    shadow, other = (jax.tree.map(lambda leaf, i=i: leaf[i], shadows["model"]) for i in (3, 2))
    assert (flat(shadow["mask"]) == flat(target["model"]["mask"])).all()
    assert (flat(shadow["mask"]) != flat(other["mask"])).any()
    logits = [NETWORK.apply(model["variables"], RECORDS[0]) for model in (shadow, target["model"])]
    np.testing.assert_allclose(*logits, atol=1e-5)


def test_a_members_teacher_never_saw_its_label(earlier):
    def taught(labels):
        data = DATA._replace(pool=(RECORDS[0], labels))
        return procedures.LabelByFolds(RECIPE, 3)(KEY, NETWORK, data, earlier["initial"])["logits"]

    taught = jax.jit(taught)
    for record in range(20):
        moved = (taught(RECORDS[1]) != taught((RECORDS[1] + (np.arange(40) == record)) % 3)).any(1)
        assert not moved[record]
        assert moved.sum() >= 6


def test_white_box_reads_the_gradient_on_the_mask_and_refits_only_there():
    network, rng = Network(MLP(3, widths=())), np.random.RandomState(0)
    x, y = rng.randn(8, 4).astype("f"), np.arange(8) % 3
    weights = {"kernel": rng.randn(4, 3).astype("f"), "bias": np.zeros(3, "f")}
    mask = {"kernel": np.outer(np.arange(4) == 0, np.ones(3, bool)), "bias": np.zeros(3, bool)}
    model = {"variables": {"params": {"Dense_0": weights}}, "mask": {"Dense_0": mask}}
    x[:4, 0] = 1e-9  # These records barely touch the masked weights.
    given = jax.random.key(0), network, procedures.Data((x, y), (x, y), (x, y)), model
    masked, whole = QueryWeights(Recipe(Defense(), 3, 1.0, 8))(*given), QueryWeights()(*given)
    logits = x @ weights["kernel"]
    error = np.linalg.norm(jax.nn.softmax(logits) - np.eye(3)[y], axis=1)
    for read, reach in ((masked, abs(x[:, 0])), (whole, np.sqrt((x**2).sum(1) + 1))):
        np.testing.assert_allclose(read["gradient"][:, 0], -np.log(error * reach), atol=1e-3)
    moved = abs(masked["refit"][:, 0] - entangle.attacks.signal(logits, y)) > 1e-3
    assert moved.tolist() == [False] * 4 + [True] * 4


def test_the_privacy_score_runs_each_model_with_its_own_batch_statistics():
    class Normed(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.BatchNorm(not train, epsilon=0, use_scale=False, name="norm")(x)

    def model(mean):
        statistics = {"norm": {"mean": np.array(mean, "f"), "var": np.ones(2, "f")}}
        params = {"norm": {"bias": np.ones(2, "f")}}
        return {"variables": {"params": params, "batch_stats": statistics}}

    # Only the statistics differ. They give p₀ = (1/2, 1/2) and p = (1/4, 3/4).
    initial, base = model([0, 0]), model([np.log(3), 0])
    records = np.zeros((1, 2), "f"), np.zeros(1, int)
    score = scoring("privacy", steps=1, unlearning=1.0)
    found = score(KEY, Network(Normed()), procedures.Data(records, records, records), initial, base)
    np.testing.assert_allclose(flat(found), [0.25, 0.25], atol=1e-6)


@pytest.mark.parametrize("on_reference", [False, True])
def test_a_rewound_models_batch_statistics_are_those_of_the_set_it_was_tuned_on(on_reference):
    class Normed(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            # As the first layer, it sees the inputs themselves, whatever the weights are.
            return nn.Dense(3)(nn.BatchNorm(not train, momentum=0.9, name="norm")(x))

    network = Network(Normed())
    model = procedures.Initialize()(KEY, network, DATA)
    rewind = rewinding.Rewind(RECIPE.replace(on_reference=on_reference), 2)
    tuned = rewind(KEY, network, DATA, model, model, model["variables"]["params"])["variables"]
    inputs = RECORDS[0] + 1 if on_reference else RECORDS[0][:20]
    np.testing.assert_allclose(tuned["batch_stats"]["norm"]["mean"], inputs.mean(0), atol=1e-4)
