"""Estimators get the user's own columns, labels and targets. The oracle is a direct fit."""

import copy
import json

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, PoissonRegressor, SGDClassifier
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVC

import entangle
from entangle import arm
from entangle.audit.splits import Splits
from entangle.data.encoder import Notes
from entangle.plan import estimators, loading
from entangle.release.serving import EstimatorDescription
from entangle.settings.arms import arms_of
from entangle.settings.config import Settings

FEATURES = ["age", "dose", "ward"]
NUMBERS = ["age", "dose"]


def patients(count=400):
    rng = np.random.RandomState(0)
    frame = pd.DataFrame({"age": rng.randint(20, 90, count), "dose": rng.rand(count).round(3)})
    frame["ward"] = rng.choice(["east", "west", "North"], count)
    risk = (frame.age - 55) / 10 + (frame.ward == "east") + rng.randn(count)
    frame["ill"] = np.where(risk > 0, "Yes", "no")  # Sorted with case, these change places.
    frame["grade"] = np.array([10, 20, 30])[np.digitize(risk, [-1, 1])]
    frame["visits"] = rng.poisson(np.exp(risk.clip(-2, 2)))
    return frame


TABLE = patients()


def by_name(model):
    steps = (StandardScaler(), NUMBERS), (OneHotEncoder(), ["ward"])
    return make_pipeline(make_column_transformer(*steps), model)


def config_for(estimator, label="ill"):
    config = entangle.default_config()
    config.data.label = label
    config.data.task = "regression" if label == "visits" else "classification"
    config.arms = {"mine": arm(estimator)}
    return config


def planned(estimator, data, label="ill", others=None):
    """Returns the arm's procedure, its recorded settings, and all records in every role."""
    settings = Settings(config_for(estimator, label))
    if others is None:
        task = loading.load_task(settings, data)
    else:
        task, _ = loading.load_both(settings, data, others)
    own = next(arms_of(settings))
    rows = np.arange(len(task.dataset.labels))
    everything = Splits(rows, rows, rows, rows < 0).data(task.dataset)
    return estimators.configured(own, task), own.used, everything


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "label", "columns"),
    [
        (by_name(LogisticRegression(class_weight={"Yes": 3, "no": 1})), "ill", FEATURES),
        (FixedThresholdClassifier(LogisticRegression(), threshold=0.9), "ill", NUMBERS),
        (by_name(SVC(decision_function_shape="ovo")), "grade", FEATURES),
        (by_name(PoissonRegressor()), "visits", FEATURES),
    ],
    ids=["weights", "threshold", "pairs", "poisson"],
)
@pytest.mark.usefixtures("no_report")
def test_a_study_and_its_shipped_model_agree_with_direct_fits(estimator, label, columns, tmp_path):
    TABLE[[*columns, label]].to_csv(tmp_path / "t.csv", index=False)
    config = config_for(estimator, label)
    config.data.source = str(tmp_path / "t.csv")
    config.audit.models = 4
    config.audit.attacks = ("loss", "swapped")
    config.audit.resamples = 100
    result = entangle.run_study(config, workdir=tmp_path / "run")["arms"]["mine"]
    assert result["settings"]["estimator_inputs"] == "columns"
    assert result["settings"]["estimator_labels"] == "as written"

    settings = Settings(config)
    splits = loading.split(settings, loading.load_task(settings))
    pool = TABLE.iloc[splits.pool]
    test = TABLE.iloc[splits.test]
    membership = entangle.open_workdir(tmp_path / "run").membership
    fits = [clone(estimator).fit(pool[columns][m], pool[label][m]) for m in membership]
    predicted = np.stack([fit.predict(test[columns]) for fit in fits])
    if label == "visits":
        rmse = np.sqrt(np.mean((predicted - test[label].to_numpy()) ** 2))
        assert result["test_rmse"]["value"] == pytest.approx(rmse, rel=1e-4)
    else:
        accuracy = np.mean(predicted == test[label].to_numpy())
        assert result["test_accuracy"]["value"] == pytest.approx(accuracy)
        assert result["test_auroc"]["value"] > 0.85

    model = entangle.ship(tmp_path / "run", tmp_path / "out", config, held_out=0)
    expected = clone(estimator).fit(TABLE[columns], TABLE[label]).predict(TABLE[columns])
    for rows in (TABLE.iloc[:, ::-1], tmp_path / "t.csv", TABLE.to_dict("records")):
        assert model.predict(rows).tolist() == pytest.approx(expected.tolist())


@pytest.mark.slow
@pytest.mark.usefixtures("no_report")
def test_a_dataframe_keeps_its_types_and_its_categories_stay_private(tmp_path):
    frame = TABLE[[*FEATURES, "ill"]].assign(ill=TABLE.ill == "Yes")
    frame.loc[3, ["ward", "dose"]] = "SECRET", np.nan
    frame = frame.astype({"ward": "category"})
    listing = FunctionTransformer(lambda rows, wards: rows, kw_args={"wards": ["SECRET"]})
    config = config_for(make_pipeline(listing, HistGradientBoostingClassifier(max_iter=5)))
    config.audit.models = 4
    config.audit.attacks = ("loss",)
    config.audit.resamples = 100
    entangle.run_study(config, data=frame, workdir=tmp_path / "run")
    with pytest.raises(entangle.UsageError, match="ran on a DataFrame"):
        entangle.ship(tmp_path / "run", tmp_path / "out", config)
    model = entangle.ship(tmp_path / "run", tmp_path / "out", config, data=frame)
    assert model.estimator[-1].is_categorical_.tolist() == [False, False, True]
    assert model.predict(frame).tolist() == model.estimator.predict(frame[FEATURES]).tolist()
    assert not any("SECRET" in file.read_text() for file in (tmp_path / "out").iterdir())
    columns = json.loads((tmp_path / "out/serving.json").read_text())["estimator"]["columns"]
    assert columns == [[0, "age", "int64"], [1, "dose", "float64"], [2, "ward", "category"]]
    with pytest.raises(entangle.UsageError, match="'ward' as a pandas category"):
        model.predict(frame.to_dict("records"))
    unnamed = make_pipeline(LogisticRegression()).fit(np.eye(3), [False, True, True])
    with pytest.raises(entangle.UsageError, match="in another form"):
        entangle.load(tmp_path / "out", estimator=unnamed)


class Counting:
    """Takes only float32 arrays and labels from 0, and may go on from an earlier fit."""

    def __init__(self, keeps=None):
        self.keeps = keeps
        self.means = None

    def fit(self, inputs, labels):
        assert inputs.dtype == np.float32 and labels.min() == 0
        means = np.stack([inputs[labels == k].mean(0) for k in range(labels.max() + 1)])
        if self.means is not None and self.keeps is not None:
            means = self.keeps * self.means + (1 - self.keeps) * means
        self.means = means
        return self

    def decision_function(self, inputs):
        assert inputs.dtype == np.float32
        return -np.square(inputs[:, None] - self.means).sum(-1)

    def predict(self, inputs):
        return self.decision_function(inputs).argmax(1)


@pytest.mark.parametrize(
    ("estimator", "columns", "forms"),
    [
        (LogisticRegression(), NUMBERS, ("columns", "as written")),
        (LogisticRegression(), FEATURES, ("encoded", "as written")),
        (DummyClassifier(strategy="stratified"), FEATURES, ("columns", "as written")),
        (Counting(), NUMBERS, ("encoded", "encoded")),
        # It fails on the words. With the encoding, its third column would be another one.
        (
            make_pipeline(make_column_transformer((StandardScaler(), [2])), LogisticRegression()),
            FEATURES,
            ("columns", "as written"),
        ),
    ],
)
def test_an_estimator_gets_the_first_form_that_it_can_be_fitted_on(estimator, columns, forms):
    _, used, _ = planned(estimator, TABLE[[*columns, "ill"]])
    assert (used["estimator_inputs"], used["estimator_labels"]) == forms


def test_probes_keep_each_columns_type_and_values_or_are_left_out():
    frame = TABLE[[*FEATURES, "ill"]].astype({"ward": "category", "age": "Int16"})
    procedure, _, _ = planned(by_name(LogisticRegression()), frame)
    rows = np.arange(len(frame))
    queries = procedure.form.queries(rows, (rows, rows)).inputs
    assert queries.dtypes.equals(frame[FEATURES].dtypes)
    assert all(queries[name].isin(frame[name]).all() for name in FEATURES)
    swapped, blended = np.split(queries.dose.to_numpy()[len(rows) :], 2)
    assert np.mean(swapped != np.tile(frame.dose, 4)) == pytest.approx(0.3, abs=0.04)
    assert blended.var() == pytest.approx(frame.dose.var() / 2, rel=0.15)

    strict = FunctionTransformer(lambda rows: np.log(rows[["end"]].sub(rows.age, axis=0)))
    spans = TABLE[["age", "ill"]].assign(end=TABLE.age + 1 + TABLE.visits)
    procedure, _, data = planned(make_pipeline(strict, LogisticRegression()), spans)
    assert "swapped" not in procedure.read_one(procedure.fit_one(rows), data.pool[1], data)


def remembering():
    inputs = TABLE[NUMBERS]
    forest = RandomForestClassifier(5, random_state=0).fit(inputs, TABLE.ill)
    floats = inputs.to_numpy(np.float32), (TABLE.ill == "Yes").to_numpy(int)
    stacked = FunctionTransformer(lambda rows: forest.predict_proba(rows))
    return [
        (FrozenEstimator(forest), "ill", "keeps a fitted RandomForest"),
        (CalibratedClassifierCV(FrozenEstimator(forest)), "ill", "keeps a fitted RandomForest"),
        (make_pipeline(stacked, LogisticRegression()), "ill", "keeps a fitted RandomForest"),
        (Counting(keeps=1.0).fit(*floats), "flag", "even after a fit on wrong ones"),
        (Counting(keeps=0.01).fit(*floats), "flag", "goes on from what it knew"),
    ]


@pytest.mark.parametrize(("estimator", "label", "message"), remembering())
def test_an_estimator_whose_copies_remember_is_refused(estimator, label, message):
    frame = TABLE.assign(flag=(TABLE.ill == "Yes").astype(int))[[*NUMBERS, label]]
    with pytest.raises(entangle.UsageError, match=message):
        planned(estimator, frame, label)


def test_a_fitted_estimator_is_taken_if_its_copies_start_anew():
    frame = TABLE[NUMBERS].assign(flag=(TABLE.ill == "Yes").astype(int))
    floats = frame[NUMBERS].to_numpy(np.float32), frame.flag.to_numpy()
    for estimator, form in [
        (Counting().fit(*floats), "float32"),
        (SGDClassifier(warm_start=True).fit(*floats), "array"),
    ]:
        assert planned(estimator, frame, "flag")[1]["estimator_inputs"] == form


@pytest.mark.parametrize("kind", ["frames", "pairs", "files", "mixed"])
def test_a_fitted_pipeline_is_read_on_its_own_columns_and_left_as_it_is(kind, tmp_path):
    inside = TABLE[:250].assign(ill=TABLE.ill == "Yes")
    outside = TABLE[250:].assign(ill=TABLE.ill == "Yes").iloc[:, ::-1]
    order = FEATURES[::-1]
    fitted = by_name(LogisticRegression()).fit(inside[order], inside.ill)
    before = joblib.hash(copy.deepcopy(fitted))
    inside.to_csv(tmp_path / "in.csv", index=False)
    outside.to_csv(tmp_path / "out.csv", index=False, sep=";", decimal=",")
    sides = {
        "frames": (inside, outside),
        "pairs": ((inside[FEATURES], inside.ill), (outside[order], outside.ill)),
        "files": (tmp_path / "in.csv", tmp_path / "out.csv"),
        "mixed": ((inside[FEATURES], inside.ill), tmp_path / "out.csv"),
    }[kind]
    task, is_member = loading.load_both(Settings(config_for(fitted)), *sides)
    assert is_member.tolist() == [True] * 250 + [False] * 150
    assert task.dataset.rows[[0, 250]].tolist() == {"files": [2, 2], "mixed": [0, 2]}.get(
        kind, [0, 0]
    )

    procedure, _, data = planned(fitted, sides[0], others=sides[1])
    pd.testing.assert_frame_equal(procedure.form.inputs(np.arange(400)), TABLE[order])
    read = procedure.read_one(fitted, data.pool[1][:250], data)
    margin = fitted.decision_function(TABLE[order]) * np.where(TABLE.ill == "Yes", 1, -1)
    np.testing.assert_allclose(read["pool"][:, 0], margin, atol=1e-4)
    assert joblib.hash(copy.deepcopy(fitted)) == before
    refitted = clone(fitted).fit(outside[order], outside.ill)
    assert planned(refitted, sides[0], others=sides[1])[0].fingerprint == procedure.fingerprint


def test_arrays_reach_a_fitted_estimator_as_they_are():
    inputs = TABLE[NUMBERS].to_numpy() + 1e-9
    inputs[::7, 1] = np.nan
    labels = TABLE.grade.to_numpy()
    fitted = HistGradientBoostingClassifier(max_iter=2).fit(inputs[:250], labels[:250])
    sides = (inputs[:250], labels[:250]), (inputs[250:], labels[250:])
    procedure, _, data = planned(fitted, sides[0], others=sides[1])
    np.testing.assert_array_equal(procedure.form.inputs(np.arange(400)), inputs)
    read = procedure.read_one(fitted, data.pool[1][:250], data)
    assert read["pool_correct"].tolist() == (fitted.predict(inputs) == labels).tolist()


@pytest.mark.parametrize(
    ("inputs", "labels", "message"),
    [
        (TABLE[["age", "visits"]], TABLE.ill, "non-members lack: 'visits'"),
        (TABLE[["age"]].to_numpy(), TABLE.ill, "fitted on 1 column, and the records have 3"),
        (TABLE[NUMBERS], TABLE.grade, "fitted on the labels 10, 20, 30"),
        (TABLE[[*NUMBERS, "grade"]].to_numpy(), TABLE.ill, "is fitted, and fails on these"),
    ],
)
def test_a_fitted_estimator_for_other_data_is_refused(inputs, labels, message):
    frame = TABLE[[*FEATURES, "ill"]]
    with pytest.raises(entangle.UsageError, match=message):
        planned(RandomForestClassifier(2).fit(inputs, labels), frame[:250], others=frame[250:])


def test_a_fitted_pipeline_that_knows_only_padded_words_is_not_given_trimmed_ones(tmp_path):
    padded = TABLE[[*FEATURES, "ill"]].assign(ward=" " + TABLE.ward)
    padded.to_csv(tmp_path / "t.csv", index=False)
    words = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["ward"]))
    fitted = make_pipeline(words, LogisticRegression()).fit(padded[FEATURES], padded.ill)
    planned(fitted, padded[:250], others=padded[250:])
    with pytest.raises(entangle.UsageError, match="start with a space"):
        planned(fitted, tmp_path / "t.csv", others=tmp_path / "t.csv")


def test_a_dataframe_and_its_file_are_one_table(tmp_path):
    frame = TABLE[[*FEATURES, "ill"]].rename_axis("key").astype({"ward": "category"})
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame.to_parquet(tmp_path / "t.parquet", index=False)
    settings = Settings(config_for(None))
    sources = frame, (frame[FEATURES], frame.ill), tmp_path / "t.csv", tmp_path / "t.parquet"
    tasks = [loading.load_task(settings, source) for source in sources]
    assert len({task.fingerprint for task in tasks}) == 1
    assert tasks[-1].dataset.original.inputs.dtypes.equals(frame.dtypes)
    further = loading.load_task(settings, frame[:9].iloc[:, ::-1], tasks[2].encoder)
    np.testing.assert_array_equal(further.dataset.inputs, tasks[2].dataset.inputs[:9])


def test_numbers_as_people_write_them_reach_an_estimator_as_numbers(tmp_path):
    text = "cost;weight;flag;ill\n(3,5);70 kg;TRUE;a\n$2,25;81 kg;FALSE;b\n?;9 kg;TRUE;a\n"
    (tmp_path / "t.csv").write_text(text)
    procedure, _, data = planned(DummyClassifier(), tmp_path / "t.csv")
    expected = {"cost": [-3.5, 2.25, np.nan], "weight": [70.0, 81, 9], "flag": [True, False, True]}
    pd.testing.assert_frame_equal(procedure.form.inputs(np.arange(3)), pd.DataFrame(expected))
    encoder = EstimatorDescription.of(procedure, data.pool[1]).encoder(procedure.form.task.encoder)
    (chunk,) = encoder.read(tmp_path / "t.csv", Notes(), tmp_path)
    pd.testing.assert_frame_equal(chunk.inputs, pd.DataFrame(expected))


def test_a_canarys_target_is_another_records_own():
    procedure, _, data = planned(PoissonRegressor(), TABLE[[*NUMBERS, "visits"]], "visits")
    targets = procedure.form.targets(np.arange(400), data.pool[1][::-1])
    assert targets.tolist() == TABLE.visits[::-1].tolist()


@pytest.mark.usefixtures("no_report")
def test_a_source_with_swapped_headers_or_renamed_labels_is_not_shipped(config, table, tmp_path):
    config.arms = {"linear": arm(LogisticRegression())}
    config.audit.attacks = ("loss",)
    entangle.run_study(config, workdir=tmp_path / "run")
    text = table.read_text()
    for old, new, message in ("x0,x1,", "x1,x0,", "'x0' is now.*'x1'"), (",c\n", ",d\n", "'c' is"):
        table.write_text(text.replace(old, new))
        with pytest.raises(entangle.UsageError, match=message):
            entangle.ship(tmp_path / "run", tmp_path / "model", config)
