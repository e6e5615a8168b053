"""Several rows a person, and leakage by subgroup."""

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from entangle import procedures
from entangle.attacks import suite
from entangle.attacks.design import membership_of
from entangle.attacks.signals import Signals
from entangle.audit import splits
from entangle.audit.leakage import Auditor
from entangle.audit.splits import Assignment, in_pairs, rows_of_each
from entangle.defenses import DPSGD, Defense
from entangle.defenses.base import Step
from entangle.engine.stages import Data
from entangle.engine.train import Recipe
from entangle.measure.evidence import ArmEvidence, Viewpoint
from entangle.measure.measures import Measures
from entangle.models.classifiers import MLP
from entangle.models.network import Network
from entangle.results import ArmResult, Role

pytestmark = pytest.mark.slow

KEY, LOSS = jax.random.key(0), suite.named(["loss"])


def measured(signals, design, columns=None, seed=0):
    records = signals.shape[1]
    auditor = Auditor(design, {"records": np.ones(records, bool)}, seed, 100, columns)
    given = Signals(signals[..., None], np.zeros(records, int))
    evidence = ArmEvidence(Viewpoint(auditor, given, LOSS), utility={}, learned=True)
    return Measures.of(evidence).added_to(ArmResult(Role.CONTROL))


@given(st.integers(0, 2**31 - 1), st.integers(1, 12), st.booleans())
def test_a_person_is_in_one_set_and_on_one_side_of_each_model(seed, most, stratified):
    rng = np.random.RandomState(seed)
    people = rng.permutation(np.repeat(np.arange(200), rng.randint(1, most + 1, 200))).astype(str)
    strata = rng.randint(3, size=len(people)) if stratified else None
    found = splits.split(seed, len(people), 0.5, 0.3, None, 0, people, strata)
    roles, models = Assignment.of(seed, found, 0.3), np.arange(4)
    sets = [set(people[rows]) for rows in (found.pool, found.reference, found.test)]
    assert sum(map(len, sets)) == len(set().union(*sets))
    used = np.concatenate([found.pool, found.reference, found.test])
    assert len(people) - 2 * most <= len(set(used)) == len(used)
    for rows, flags in (found.pool, roles.members(models)), (found.reference, roles.known(models)):
        assert len(set(flags.sum(1))) == 1
        assert not any(set(people[rows][side]) & set(people[rows][~side]) for side in flags)
    assert membership_of(roles.members(models)).paired


def test_a_persons_score_is_the_mean_of_their_records():
    people = np.repeat(np.arange(100), np.arange(100) // 20 + 1)
    is_member = in_pairs(0, np.arange(4), len(people), people=people)
    signals = np.random.RandomState(0).randn(*is_member.shape) + is_member
    found = measured(signals, membership_of(is_member, None, people)).worst["people"].auc.value
    means = [[table[:, people == p].mean(1) for p in range(100)] for table in (is_member, signals)]
    assert found == pytest.approx(roc_auc_score(*map(np.ravel, means)))


def test_copies_of_a_row_do_not_narrow_an_interval():
    is_member = in_pairs(0, np.arange(8), 100)
    signals = np.random.RandomState(0).randn(8, 100) + is_member
    alone = measured(signals, membership_of(is_member)).worst["records"].auc
    copies = membership_of(is_member.repeat(9, 1), None, np.arange(100).repeat(9))
    assert vars(measured(signals.repeat(9, 1), copies).worst["records"].auc) == pytest.approx(
        vars(alone)
    )


def test_the_exposed_subgroup_is_found_and_measured_by_itself():
    is_member, names = in_pairs(0, np.arange(8), 600), np.array(list("ab"))[np.arange(600) // 550]
    signals = np.random.RandomState(0).randn(8, 600) + 3 * is_member * (names == "b")
    found = measured(signals, membership_of(is_member), {"ward": names, "": np.arange(600) // 597})
    expected = roc_auc_score(is_member[:, 550:].ravel(), signals[:, 550:].ravel())
    assert found.by_column["ward"]["b"].auc.value == pytest.approx(expected)
    assert (found.most_exposed, list(found.by_class)) == (("ward", "b"), ["0"])


def test_among_thirty_groups_that_leak_nothing_none_is_accused_more_than_one_time_in_twenty():
    def alarm(seed):
        design = membership_of(in_pairs(seed, np.arange(8), 600))
        signals = np.random.RandomState(seed).randn(8, 600)
        found = measured(signals, design, {"": np.arange(600) % 30}, seed)
        return any(rates.auc.low > 0.5 for rates in found.by_class.values())

    assert sum(map(alarm, range(40))) <= 2


def test_a_teacher_never_labels_a_person_whom_it_saw():
    # Each person has a feature of their own, whose weights stay at zero unless a teacher sees it.
    people = np.repeat(np.arange(24), np.arange(24) // 8 + 1)
    records = np.eye(24, dtype="f")[people], people % 2
    members = np.flatnonzero(in_pairs(0, np.arange(1), 48, people=people)[0])
    network, zeros = (
        Network(MLP(2, widths=())),
        {"kernel": np.zeros((24, 2), "f"), "bias": np.zeros(2, "f")},
    )
    recipe = Recipe(
        Defense(),
        3,
        1.0,
        100,
        lambda rate: optax.multi_transform(
            {"on": optax.sgd(rate), "off": optax.set_to_zero()},
            {"Dense_0": {"kernel": "on", "bias": "off"}},
        ),
    )
    data, initial = (
        Data(records, records, records, member_rows=members),
        {"variables": {"params": {"Dense_0": zeros}}},
    )
    label = procedures.LabelByFolds(recipe, 5)
    assert label(KEY, network, data, initial)["logits"].any()
    assert not label(KEY, network, data._replace(people=rows_of_each(people)), initial)[
        "logits"
    ].any()


def test_clipping_by_person_bounds_each_persons_mean_gradient():
    rng, people = np.random.RandomState(0), np.array([0, 1, 1, 1, 2, 2])
    inputs, labels, weights = rng.randn(6, 3).astype("f"), np.arange(6) % 2, np.zeros((3, 2), "f")
    rows = inputs[:, :, None] * (0.5 - np.eye(2)[labels])[:, None]
    means = [rows[people == person].mean(0) for person in range(3)]
    expected = np.mean([mean * min(1, 0.5 / np.linalg.norm(mean)) for mean in means], axis=0)

    def forward(params, state, inputs, key):
        return inputs @ params["w"], state

    members = jax.device_put((inputs, labels))
    step = Step(KEY, 0, 6, members, None, forward, people=rows_of_each(people))
    found, _ = DPSGD(clip=0.5, noise=0.0, unit="person").gradient(step, {"w": weights}, {}, KEY)
    np.testing.assert_allclose(found["w"], expected, atol=1e-6)
