"""Whose record each row is, its subgroups, and the targets of a regression."""

import io

import numpy as np
import pandas as pd
import pytest
from sklearn.tree import DecisionTreeClassifier

import entangle
from entangle.data.arrays import from_arrays, read_arrays
from entangle.data.outputs import check_outputs
from entangle.errors import UsageError
from entangle.messages import notes_among, warnings_among
from entangle.plan import loading
from entangle.release import records
from entangle.settings.config import Settings
from entangle.study import run

VISITS = "who,age,sex,cost,label\n007,30,F,1.5,a\n7,40,,,b\n007,31,F,-2,b\nx,50,M,4,\n"
INPUTS = np.arange(8.0).reshape(4, 2)
TARGETS = np.array([0.5, 1.5, -1, 2])


def panel(name, people=60):
    """Three rows for each person, whose sex stays the same."""
    rng = np.random.RandomState(0)
    sex = rng.randint(2, size=people)
    rows = [f"{n // 3},{sex[n // 3]},{rng.rand():.2f},{n % 2}\n" for n in range(3 * people)]
    return f"{name},sex,x,label\n" + "".join(rows)


def test_people_get_one_spelling_and_are_no_feature(read):
    data = read(VISITS, group="who")
    assert data.people.tolist() == ["007", "007", "007"]
    assert [column["name"] for column in data.encoding] == ["age", "sex", "cost"]


def test_subgroups_are_categories_or_quartiles_and_stay_features(read):
    assert read(VISITS, by=["SEX"]).subgroups["sex"].tolist() == ["F", "missing", "F"]
    ages = [*range(16, 0, -1), "-"]
    data = read("age,label\n" + "".join(f"{a},{i % 2}\n" for i, a in enumerate(ages)), by=[0])
    quartiles = np.repeat(["13 to 16", "9 to 12", "5 to 8", "1 to 4"], 4)
    assert data.subgroups["age"].tolist() == [*quartiles, "missing"]
    assert data.inputs[:, 0].tolist() == [*ages[:-1], 8.5]


def test_targets_are_not_scaled_and_rows_without_one_are_dropped(read):
    data = read(VISITS, label="cost", regression=True, group="who", standardize=True)
    assert (data.labels.tolist(), data.classes) == ([1.5, -2, 4], ())
    assert (data.people.tolist(), data.rows.tolist()) == (["007", "007", "x"], [2, 4, 5])


@pytest.mark.parametrize("name", ["patient_id", "lfd"])
def test_a_repeated_id_gets_a_warning_and_stays_a_feature(read, name):
    data = read(panel(name))
    (warning,) = warnings_among(data.notices)
    assert "180 rows hold 60 different values" in warning and f"data.group to {name!r}" in warning
    assert data.encoding[0]["name"] == name
    assert warnings_among(read(panel(name), group=name).notices) == []
    assert warnings_among(read(panel(name, people=10)).notices) == []


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ("P100", "p100", True),
        ("P 100", "P100\u00a0", True),
        ("0007", "7.0", True),
        ("'007", "7,0", True),
        ("1,234", "1234", True),
        ("1e+05", "100000", True),
        ("1.2345E+04", "12345", True),
        ("1.1", "1.10", False),
        ("7", "7.000", False),
        ("12e4", "120000", False),
        ("12345678901234567", "12345678901234568", False),
    ],
)
def test_an_id_counts_however_it_is_spelled(read, first, second, is_same):
    table = read(f'who;x;label\n"{first}";1;a\n"{second}";2;b\nother;3;a\n', group="who")
    arrays = from_arrays(INPUTS[:3], [0, 1, 0], [first, second, "other"])
    assert [len(set(data.people)) for data in (table, arrays)] == [3 - is_same] * 2


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (["4.00000E+12", "5"], r"'4\.00000E\+12' is a number that a spreadsheet"),
        (["4,00001E+12", "5"], "has rounded"),
        ([f"1234567890123{n}5000" for n in range(6)], "only zeros after their 15th digit"),
        (np.float32([2**25 + 1, 5]), "too large for float32"),
        ([1.0, np.nan], "whose record 1 is"),
    ],
)
def test_ids_that_were_rounded_or_lost_are_refused(ids, message):
    with pytest.raises(UsageError, match=message):
        from_arrays(np.arange(len(ids)), np.arange(len(ids)) % 2, ids)


def test_a_person_is_found_on_both_sides_in_any_spelling():
    config = entangle.default_config()
    config.data.group = "who"
    config.data.min_people = 1
    settings = Settings(config)
    inside = pd.DataFrame({"who": [7, 8], "x": [0.5, 1.5], "label": ["a", "b"]})
    outside = inside.assign(who=["007", "p9"])
    both, _ = loading.load_both(settings, inside, outside)
    assert both.dataset.people.tolist() == ["7", "8", "7", "p9"]
    further, _ = records.read_like(settings, outside, loading.load_task(settings, inside))
    assert further.dataset.people.tolist() == ["7", "p9"]


def test_dates_places_measurements_and_unique_ids_are_no_repeated_ids(read):
    rng = np.random.RandomState(0)
    day = rng.randint(300, size=900)
    born = pd.Timestamp("1950-01-01") + pd.to_timedelta(61 * day, "D")
    frame = pd.DataFrame({"a": born.strftime("%d/%m/%Y"), "b": born.strftime("%Y-%m-%d")})
    frame = frame.assign(c=born.strftime("%Y%m%d"), birthDate=day, season=born.month // 3)
    frame["zip_code"] = 10_000 + rng.randint(100, size=900)
    frame["area"] = frame.zip_code % 7
    frame["height"] = rng.randint(140, 200, 900)
    frame["tall"] = frame.height // 20
    frame["visit_id"] = [f"v{n}" if n % 10 else "" for n in range(900)]
    frame["label"] = day % 2
    assert warnings_among(read(frame.to_csv(index=False)).notices) == []


@pytest.mark.slow
@pytest.mark.usefixtures("no_report")
def test_a_repeated_id_stops_a_new_study_until_the_config_says_what_it_is(tmp_path):
    config = entangle.default_config()
    config.arms = {"tree": entangle.arm(DecisionTreeClassifier())}
    config.audit.models = 4
    config.audit.attacks = ("loss",)
    frame = pd.read_csv(io.StringIO(panel("patient_id")))
    for call in (
        lambda: entangle.run_study(config, data=frame, workdir=tmp_path / "run"),
        lambda: entangle.run_study(config, data=(frame.drop(columns="label"), frame.label)),
        lambda: entangle.protect(tmp_path / "out", config, data=frame),
        lambda: loading.load_both(Settings(config), frame[:90], frame[90:]),
    ):
        with pytest.raises(UsageError, match=r"data\.group to 'patient_id'.*data\.not_people"):
            call()
    config.data.not_people = ("Patient_ID",)
    assert not any("repeated" in each.code for each in run.checked_plan(config, frame).notices)
    entangle.run_study(config, data=frame, workdir=tmp_path / "run")
    config.data.not_people = None  # As in a study that ran before anything asked.
    notices = entangle.run_study(config, data=frame, workdir=tmp_path / "run")["data"]["notices"]
    assert "repeated_id" in [each["code"] for each in notices]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (VISITS, {"group": "sex"}, "'' on line 3.*whose record"),
        (VISITS, {"group": "label"}, "data.label and data.group are the same"),
        (VISITS, {"by": ["sexes"]}, "audit.by column 'sexes'"),
        (VISITS, {"regression": True}, "'a' on line 2.*needs numbers"),
        ("x,label\n1,\n2,\n", {"regression": True}, "has no values"),
        (
            "who,x,label\n" + "".join(f"p{n},1,{n % 2}\n" for n in range(201)),
            {"by": ["who"]},
            "201 different values.*limit is 200",
        ),
    ],
    ids=range(6),
)
def test_says_what_is_wrong(read, text, options, message):
    with pytest.raises(UsageError, match=message):
        read(text, **options)


def test_arrays_take_people_and_targets(tmp_path):
    np.savez(tmp_path / "a.npz", x=INPUTS, y=TARGETS[:, None], patient=[5, 5, 6, 7])
    saved = read_arrays(tmp_path / "a.npz", regression=True, group="patient")
    for data in (saved, from_arrays(INPUTS, TARGETS, [5, 5, 6, 7], regression=True)):
        assert (data.labels.tolist(), data.classes, tuple(notes_among(data.notices))) == (
            TARGETS.tolist(),
            (),
            (),
        )
        assert data.people.tolist() == ["5", "5", "6", "7"]
    with pytest.raises(UsageError, match="Did you mean 'patient'"):
        read_arrays(tmp_path / "a.npz", regression=True, group="patients")
    with pytest.raises(UsageError, match=r"groups have shape \(2,\), for 4 records"):
        from_arrays(INPUTS, [0, 1, 0, 1], [5, 6])
    with pytest.raises(UsageError, match="record 1 is not finite"):
        from_arrays(INPUTS, [0, np.nan, 0, 1], regression=True)


@pytest.mark.parametrize("shape", [(4,), (4, 1), (1, 4), (1, 4, 1)])
def test_a_regressions_outputs_and_their_people(shape):
    given = {"predictions": (TARGETS + 1).reshape(shape), "targets": TARGETS}
    given |= {"membership": [1, 1, 0, 0], "groups": list("aabc")}
    given |= {"population_predictions": [[3, 4]], "population_targets": [5, 6]}
    outputs = check_outputs(given)
    assert outputs.records.logits.tolist() == [[[1.5], [2.5], [0], [3]]]
    assert (outputs.population.logits.tolist(), tuple(notes_among(outputs.notices))) == (
        [[[3], [4]]],
        (),
    )
    assert outputs.only(np.array([1, 3])).people.tolist() == ["a", "c"]
    with pytest.raises(UsageError, match="NaN or infinity"):
        check_outputs(given | {"predictions": np.full(shape, np.nan)})
    del given["population_targets"]
    with pytest.raises(UsageError, match="no array 'population_targets'"):
        check_outputs(given)
