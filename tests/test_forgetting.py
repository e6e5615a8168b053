"""Forgetting: who is marked, that arms leave them out, the methods, the audit and its verdict."""

import dataclasses
import types

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import entangle
from entangle import arm, procedures, scenarios
from entangle.attacks import suite
from entangle.attacks.design import membership_of
from entangle.attacks.signals import Signals
from entangle.audit import splits
from entangle.audit.leakage import Auditor
from entangle.cli import flags
from entangle.data import ids
from entangle.data.dataset import Dataset
from entangle.defenses import NegGrad
from entangle.defenses.base import Step
from entangle.engine.fleet import Fleet
from entangle.engine.stages import Data, in_order
from entangle.models.classifiers import MLP
from entangle.models.network import Network
from entangle.report import terminal
from entangle.results import Results
from entangle.scenarios import forgetting_records, forgetting_report
from entangle.scenarios.forgetting_report import Status
from entangle.scorers import SCORES
from entangle.settings.config import Settings
from entangle.stats.intervals import Interval
from entangle.store.base import MemoryStore
from entangle.store.executor import Executor
from entangle.study.run import checked_plan

KEY = jax.random.key(0)
rng = np.random.RandomState(0)
X = rng.normal(size=(8, 2)).astype(np.float32)
Y = np.arange(8) % 3
W = rng.normal(size=(2, 3)).astype(np.float32)


def dataset_of(count, **names):
    return Dataset(np.zeros((count, 1)), np.zeros(count, int), ("a",), np.arange(count), **names)


def slope(rows):
    """The gradient of a linear model's summed cross-entropy."""
    return X[rows].T @ (softmax(X[rows] @ W, axis=1) - np.eye(3)[Y[rows]])


@given(st.integers(0, 99), st.sampled_from([1, 2, 6]), st.integers(1, 15), st.booleans())
def test_every_model_forgets_as_many_whole_people(tmp_path_factory, seed, most, count, by_file):
    draws = np.random.RandomState(seed)
    person = draws.permutation(np.repeat(np.arange(150), draws.randint(1, most + 1, 150)))
    people = None if most == 1 else person.astype(str)
    named = draws.permutation(150)[:count]
    config = entangle.default_config()
    config.audit.forget = count
    if by_file:
        path = tmp_path_factory.mktemp("ids") / "ids.txt"
        path.write_text("\n".join(map(str, named)))
        config.audit.forget = str(path)
    task = types.SimpleNamespace(
        dataset=dataset_of(len(person), people=people, ids=person.astype(str))
    )
    usual = splits.split(seed, len(person), 0.6, 0.2, None, 0, people)
    marked = forgetting_records.marked(Settings(config), task, usual)

    forgotten = marked.pool[marked.is_forgotten]
    sets = forgotten, marked.pool[~marked.is_forgotten], marked.reference, marked.test
    assert sum(len(set(person[rows])) for rows in sets) == len(set(person[np.concatenate(sets)]))
    if by_file:
        assert set(named) <= set(person[forgotten])
    else:
        assert count <= len(forgotten) < count + 2 * most
        assert set(marked.pool) == set(usual.pool)
    members = splits.Assignment.of(seed, marked, 0.4).members(np.arange(6))
    assert (members[::2] != members[1::2]).all()
    assert (2 * members.sum(1) == len(marked.pool)).all()
    assert (2 * members[:, marked.is_forgotten].sum(1) == len(forgotten)).all()
    assert membership_of(members, None, marked.people_of(marked.pool)).keeps_people_whole or (
        people is None
    )


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        (b"a\n", [0]),
        (b'ID;\r\n"B7";\r\n;\r\n 7.0 \r\n', [2, 3]),
        ("é\nA".encode("utf-16"), [1, 4]),
    ],
)
def test_a_file_names_records_however_it_was_saved(tmp_path, content, rows):
    (tmp_path / "ids.csv").write_bytes(content)
    dataset = dataset_of(5, ids=np.array(["a", "A", "b7", "007", "é"]))
    assert np.flatnonzero(ids.named_in(tmp_path / "ids.csv", dataset, ["id"])).tolist() == rows


@pytest.mark.parametrize(
    ("content", "message"), [("1\n77\n", "has no '77'"), ("\n", "has no ids"), (None, "readable")]
)
def test_a_file_that_names_nothing_is_an_error(tmp_path, content, message):
    if content:
        (tmp_path / "ids.txt").write_text(content)
    with pytest.raises(entangle.UsageError, match=message):
        ids.named_in(tmp_path / "ids.txt", dataset_of(5))


def test_a_flag_can_name_a_file_where_the_config_has_a_share(config):
    config.audit.forget = 0.1
    values = flags.define()
    flags.parse_with_config(values, ["--config.audit.forget=ids.txt"], config)
    assert values.config.audit.forget == "ids.txt"


def reads_forgotten(given):
    return jax.tree.map(lambda w: w * given.data.forgotten[0].sum(), given.params)


@pytest.mark.parametrize(
    ("fields", "wanted", "message"),
    [
        ({}, arm("base", forget=True), "Set audit.forget"),
        ({"audit.forget": 0.1}, arm("base", forget="yes"), "True or False"),
        ({"audit.forget": 0.1}, arm("rewind", defense="neggrad"), "Give the arm forget=True"),
        ({"audit.forget": 0.1}, arm("del"), "Give the arm forget=True"),
        ({"audit.forget": 0.1}, arm("del", forget=True, train="rest"), "do not use it"),
        ({"audit.forget": 0.1}, arm("rewind", score=reads_forgotten), "with forget=True"),
        ({"audit.forget": 0.6}, arm("base"), "Lower audit.forget"),
        ({"audit.forget": "1.5"}, arm("base"), "a whole count"),
        ({"audit.forget": 0.1, "frontier.budget": 3.0}, arm("base"), "Remove frontier.budget"),
    ],
)
def test_mistakes_are_refused_before_training(config, fields, wanted, message):
    config.update_from_flattened_dict(fields)
    config.arms = {"mine": wanted}
    with pytest.raises(entangle.UsageError, match=message):
        checked_plan(config)


@pytest.mark.slow
def test_no_stage_of_an_arm_that_starts_afresh_has_the_forgotten_records(config):
    config.audit.forget = 12
    config.arms = {
        "base": arm("base", forget=True),
        "estimator": arm(LogisticRegression(), forget=True),
        "federated": arm("federated", clients=3, forget=True),
        "dpsgd": arm("scratch", defense="dpsgd", noise=0.0, forget=True),
        **{d: arm("scratch", defense=d, forget=True) for d in ("crossfit", "distill", "ensemble")},
    }
    plan = checked_plan(config)
    for stage in in_order(each.model for each in plan.arms.values()):
        assert stage.workload.data.withdrawn.tolist() == list(range(60, 72)), stage.kind
    assert plan.arms["dpsgd"].guarantee.sampling_rate == 12 / 30
    config.arms = {"rewound": arm("rewind", base_defense="ccl", forget=True)}
    model = checked_plan(config).arms["rewound"].model
    assert model.needs["base"].workload.data.withdrawn is None


@pytest.mark.slow
@pytest.mark.parametrize(
    "wanted",
    [
        arm("scratch", defense="dpsgd", noise=0.0, forget=True),
        arm(LogisticRegression(), forget=True),
    ],
    ids=["by person", "estimator"],
)
def test_what_the_forgotten_records_hold_changes_nothing(config, wanted):
    draws = np.random.RandomState(0)
    people = np.repeat(np.arange(60), draws.randint(1, 4, 60))
    inputs = draws.normal(size=(len(people), 4)).astype(np.float32)
    labels = draws.randint(3, size=len(people))
    config.data.source = "digits"
    config.data.label = ""
    config.audit.forget = 0.2
    config.arms = {"mine": wanted}

    def signals():
        plan = checked_plan(config, (inputs, labels, people))
        shared = plan.base_model.workload
        fleet = Fleet(plan.assignment, shared.network, shared.data, 1, 1)
        query = plan.readings.stages(plan.arms["mine"].model)[0]
        return plan.splits, Executor(MemoryStore(), fleet, [0]).results(query)["test"]

    dealt, before = signals()
    inputs[dealt.pool[dealt.is_forgotten]] *= -3
    np.testing.assert_array_equal(signals()[1], before)
    inputs[dealt.pool[dealt.is_ordinary]] *= -3
    assert (signals()[1] != before).all()


def test_a_model_lists_each_of_its_retained_people():
    table = splits.rows_of_each(np.array([0, 1, 2, 3, 4, 4, 4, 5, 5, 5]))
    records = np.zeros((10, 1)), np.zeros(10)
    data = Data(records, None, None, people=table).without(6)._replace(member_rows=np.array([0, 3]))
    assert data.member_people.tolist() == [[0, -1, -1], [1, -1, -1]]


def test_neggrad_descends_on_the_retained_and_climbs_on_the_forgotten():
    def forward(weights, state, inputs, key):
        return inputs @ weights, {"seen": inputs.shape[0]}

    step = Step(KEY, 0, 5, (X[:5], Y[:5]), None, forward, forgotten=jax.device_put((X[5:], Y[5:])))
    gradient, state = jax.jit(lambda: NegGrad(0.8).gradient(step, W, {}, np.arange(5)))()
    expected = 0.8 * slope(slice(5)) / 5 - 0.2 * slope(slice(5, 8)) / 3
    np.testing.assert_allclose(gradient, expected, atol=1e-6)
    assert state["seen"] == 5


def test_the_score_of_del_sums_before_it_takes_the_absolute_value():
    data = Data((X, Y), (X, Y), None, member_rows=np.arange(3), forgotten_rows=np.arange(3, 8))
    model = {"variables": {"params": {"Dense_0": {"kernel": W, "bias": np.zeros(3, np.float32)}}}}
    score = procedures.Score("forgotten", SCORES["forgotten"](batch_size=2))
    scores = jax.jit(lambda: score(KEY, Network(MLP(3, widths=())), data, model, model))()
    np.testing.assert_allclose(scores["Dense_0"]["kernel"], abs(W * slope(slice(3, 8))), atol=1e-5)


@pytest.mark.parametrize("shift", [-1.0, 0.0, 1.0])
def test_a_record_can_be_too_well_forgotten(shift):
    is_member = splits.in_pairs(0, np.arange(8), 100)
    values = np.random.RandomState(0).normal(size=is_member.shape) + shift * is_member
    auditor = Auditor(
        membership_of(is_member), {"all": np.ones(100, bool)}, 0, 200, is_two_sided=True
    )
    signals = Signals(values[..., None], np.zeros(100, int))
    worst = auditor.leakage(signals, suite.named(["loss"]))["all"].worst["auc"].interval()
    auc = roc_auc_score(is_member.ravel(), values.ravel())
    assert worst.value == pytest.approx(max(auc, 1 - auc))
    assert (worst.low > 0.5) == bool(shift)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Noisy blobs that a small network learns by heart, and a push that fools the loss attack."""
    folder = tmp_path_factory.mktemp("forgetting")
    draws = np.random.RandomState(0)
    labels = np.arange(400) % 4
    inputs = draws.normal(size=(400, 40)) + 1.5 * np.eye(40)[labels]
    config = entangle.default_config()
    config.model.widths = (32,)
    config.train.batch_size = 20
    config.score.steps = 1
    config.audit.update(models=8, forget=0.25, resamples=100, attacks=("loss", "lira"))
    config.finetune.update(defense="none", learning_rate=0.2)
    config.arms = {
        "undefended": arm("base"),
        "retrained": arm("base", forget=True),
        "neggrad": arm(
            "rewind", rate=0.0, score="forgotten", defense="neggrad", beta=0.7, forget=True
        ),
        "del": arm("del", rate=0.3, forget=True),
    }
    results = entangle.run_study(config, data=(inputs, labels), workdir=folder)
    return types.SimpleNamespace(folder=folder, config=config, results=Results.from_json(results))


@pytest.mark.slow
def test_retraining_gives_a_half_and_neggrad_does_not_pass(study):
    arms = study.results.arms
    retrained = arms["retrained"].worst["forgotten"].auc
    assert retrained.low <= 0.5 <= retrained.high
    assert arms["retrained"].worst["records"].auc.low > 0.6
    attacks = arms["neggrad"].leakage["forgotten"]
    # By the loss alone, it would look like retraining.
    assert attacks["loss"].auc.low < 0.5 < arms["neggrad"].worst["forgotten"].auc.low
    assert forgetting_report.status(study.results, "neggrad") is Status.LEAKS
    assert attacks["relearned_lira"].auc.value > attacks["lira"].auc.value
    assert arms["neggrad"].worst["forgotten"].auc.value == max(
        a.auc.value for a in attacks.values()
    )
    assert [arms[name].forgetting_epochs for name in arms] == [None, 10.2, 20.2, 30]


@pytest.mark.slow
def test_the_figures_follow_from_the_stored_signals(study):
    stored = entangle.open_workdir(study.folder)
    signals = stored.signals("neggrad")
    for group, rows in ("forgotten", stored.is_forgotten), ("records", ~stored.is_forgotten):
        auc = roc_auc_score(stored.membership[:, rows].ravel(), signals[:, rows].ravel())
        measured = study.results.arms["neggrad"].leakage[group]["loss"].auc.value
        assert measured == pytest.approx(auc, abs=1e-6)


@pytest.mark.slow
def test_del_trains_whole_neurons_and_the_head(study):
    stored = entangle.open_workdir(study.folder)
    before, after = (stored.weights(name, 0)["params"] for name in ("undefended", "del"))
    moved = jax.tree.map(np.not_equal, before, after)
    neurons = moved["Dense_0"]["kernel"]
    assert (neurons.all(0) == neurons.any(0)).all()
    assert 0 < neurons.mean() < 0.4
    assert moved["Dense_1"]["kernel"].all()


@pytest.mark.slow
def test_every_page_answers_who_forgot(study):
    pages = [(study.folder / name).read_text() for name in ("report.html", "summary.html")]
    closing = terminal.closing_text(study.results, scenarios.additions(study.results))
    for text in (*pages, " ".join(closing.split())):
        assert "Retrain without the records" in text
        assert "can compare them" in text
        assert "forgotten AUC" in text.replace("<wbr>", "")
    assert pages[0].partition("Who forgot")[2].partition("<h2>")[0].count("<img") == 2


@pytest.mark.slow
def test_an_arm_is_cleared_only_by_a_tight_interval_and_both_controls(study):
    def judged(without="", **aucs):
        arms = {name: each for name, each in study.results.arms.items() if name != without}
        for name, auc in aucs.items():
            rates = dataclasses.replace(arms[name].worst["forgotten"], auc=Interval(*auc))
            arms[name] = dataclasses.replace(
                arms[name], worst=arms[name].worst | {"forgotten": rates}
            )
        results = dataclasses.replace(study.results, arms=arms, comparisons={})
        return forgetting_report.status(results, "del")

    tight = {"del": (0.52, 0.48, 0.56)}
    assert judged(**tight) is Status.MATCHES
    assert judged(**{"del": (0.52, 0.4, 0.65)}) is Status.NOT_DETERMINED
    assert judged(**{"del": (0.53, 0.51, 0.55)}) is Status.LEAKS
    assert judged("retrained", **tight) is Status.NOT_DETERMINED
    assert judged(undefended=(0.55, 0.49, 0.6), **tight) is Status.NOT_DETERMINED


@pytest.mark.slow
def test_no_model_is_released_from_a_config_with_records_to_forget(study, tmp_path):
    with pytest.raises(entangle.UsageError, match="Delete them from the data"):
        entangle.ship(study.folder, tmp_path / "out", arm="retrained")
    with pytest.raises(entangle.UsageError, match="Delete them from the data"):
        entangle.protect(tmp_path / "out", study.config, arm="undefended")
    assert not (tmp_path / "out").exists()
