import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

import entangle
from entangle import procedures
from entangle.defenses import CrossFit, Defense, EnsembleToReference, EnsembleToSynthetic
from entangle.defenses.base import Ensemble, Taught, Teacher
from entangle.defenses.distillation import crossed
from entangle.engine.stages import Data
from entangle.engine.train import Recipe
from entangle.models.classifiers import MLP
from entangle.models.network import Network
from entangle.study.run import checked_plan

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("folds", "with_reference", "seen"), [(1, False, 1), (3, False, 2), (3, True, 2)]
)
def test_each_member_is_left_out_of_one_teacher(folds, with_reference, seen):
    # Each record has a feature of its own, so a weight moves only if its record was trained on.
    inputs, labels = np.eye(9, dtype=np.float32), np.arange(9) % 2
    data = Data((inputs[:6], labels[:6]), (inputs[6:], labels[6:]), None)
    network, recipe = Network(MLP(2, widths=())), Recipe(Defense(), 2, 0.5, batch_size=9)
    start = network.init(KEY, inputs)
    kept = procedures.TrainEnsemble(recipe, folds, with_reference)(
        KEY, network, data, {"variables": start}
    )
    kernels, biases = kept["params/Dense_0/kernel"], kept["params/Dense_0/bias"]
    moved = (kernels != start["params"]["Dense_0"]["kernel"]).any(-1).sum(0)
    assert moved.tolist() == [seen] * 6 + [folds * with_reference] * 3
    taught = procedures.taught_by(KEY, network, start, kept)
    np.testing.assert_allclose(taught.logits(inputs), kernels.mean(0) + biases.mean(0), atol=1e-6)


def test_the_student_learns_the_teachers_answers_on_the_reference_set_alone():
    reference = np.array([[2.0, 0.0], [0.0, 4.0]]), np.array([1, 1])
    defense = EnsembleToReference(temperature=2.0, share=0.25)
    inputs, targets = defense.training_set(None, reference, Taught(lambda x: x, KEY))
    assert inputs is reference[0]
    expected = 0.75 * softmax([[1, 0], [0, 2]], axis=1) + [0, 0.25]
    np.testing.assert_allclose(targets, expected, rtol=1e-6)


@settings(max_examples=8)
@given(st.integers(0, 1000))
def test_a_synthetic_input_mixes_two_neighbors_feature_by_feature(seed):
    targets = np.random.RandomState(seed).permutation(12).astype(np.float32)
    inputs, found = crossed(jax.random.key(seed), (np.tile(targets[:, None], 40), targets), 8)
    assert len(set(found.tolist())) == 8
    for row, target in zip(inputs.tolist(), found.tolist(), strict=True):
        assert set(row) == {target, abs(target - 1)}


def test_synthetic_inputs_need_no_reference_set():
    members = np.arange(40.0).reshape(10, 4), np.arange(10) % 2
    inputs, targets = EnsembleToSynthetic(inputs=0.3).training_set(
        members, None, Taught(lambda x: x[:, :2], KEY)
    )
    assert inputs.shape == (3, 4)
    np.testing.assert_allclose(targets, softmax(inputs[:, :2], axis=1), atol=1e-6)


def test_students_share_their_teachers(config):
    config.arms.public = entangle.arm("scratch", defense="ensemble", share=(0.0, 0.5))
    config.arms.private = entangle.arm("rewind", defense="synthetic")
    config.arms.brief = entangle.arm("scratch", defense="synthetic", teacher_epochs=2)
    needs = {name: arm.model.needs for name, arm in checked_plan(config).arms.items()}
    keys = [needs[n]["teacher"].key for n in ("public:share=0.0", "public:share=0.5", "private")]
    assert len(set(keys)) == 1
    assert needs["brief"]["teacher"].procedure.recipe.epochs == 2


def test_teachers_that_would_not_fit_in_memory_are_refused(config, limit_memory):
    # A model takes 12 + 7 copies of its 640 kB and one for each teacher. With 2 teachers that is
    # 13 MB and with 30 it is 31 MB, beside about 3 MB of activations.
    limit_memory(26 * 2**20)
    config.model.widths, config.score.batch_size = (10_000,), 12
    config.arms.student = entangle.arm("scratch", defense="ensemble", folds=2)
    assert "student" in checked_plan(config).arms
    config.arms.student.folds = 30
    with pytest.raises(entangle.UsageError, match=r"Training .* weights needs about"):
        checked_plan(config)


def test_every_student_faces_the_influence_attack_and_others_only_if_asked(config):
    config.audit.attacks = None
    config.arms.student = entangle.arm("scratch", defense="distill")
    config.arms.rewound_student = entangle.arm("rewind", base_defense="synthetic")

    def attacked():
        study = checked_plan(config)
        return [n for n, arm in study.arms.items() if "logits" in study.readings.extras(arm.model)]

    assert attacked() == ["rewound_student", "student"]
    config.audit.models, config.audit.attacks = 6, ("default", "influence")
    assert attacked() == ["undefended", "cwrf", "rewound_student", "student"]


@pytest.mark.usefixtures("no_report")
def test_a_users_teacher_may_depend_on_a_traced_setting(config):
    class Either(CrossFit):
        def teacher(self):
            return Teacher(3 if self.share > 0.2 else 2)

    config.arms = {"own": entangle.arm("scratch", defense=Either(share=0.5), epochs=1)}
    assert entangle.run_study(config)["arms"]["own"]["cost_epochs"] == 2 * 30 + 1


def test_a_users_ensemble_must_own_up_to_the_reference_set(config):
    class Noisy(entangle.Defense):
        public: bool = False

        def teacher(self):
            return Ensemble(2, with_reference=self.public)

        def training_set(self, members, reference, taught):
            inputs = members[0] + jax.random.normal(taught.key, members[0].shape)
            return inputs, jax.nn.softmax(taught.logits(inputs))

    config.arms.own = entangle.arm("scratch", defense=Noisy())
    assert checked_plan(config).arms["own"].model.needs["teacher"].procedure.folds == 2
    config.arms.own.public = True
    with pytest.raises(entangle.UsageError, match="uses_reference = True"):
        checked_plan(config)
