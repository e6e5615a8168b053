import json
import tarfile

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import entangle
from entangle.engine.stages import Data
from entangle.plan import architecture, loading
from entangle.plan.base_model import Counts
from entangle.plan.planner import Planner
from entangle.release import serving
from entangle.settings.arms import arms_of
from entangle.settings.config import Settings, with_module
from entangle.store import checkpoints


@pytest.fixture(scope="session")
def untrained(tmp_path_factory):
    """Writes an arm's folder with random weights, which predict as well as any for these tests.

    An `old` folder has what release 0.1.0 wrote in place of `serving.json`.
    """

    def write(data, arm=None, module=None, old=False, **fields):
        config = with_module(entangle.default_config(), module)
        config.data.min_people = 1
        config.update_from_flattened_dict({k.replace("_", ".", 1): v for k, v in fields.items()})
        config.arms = {"only": arm or entangle.arm("base")}
        settings = Settings(config)
        task = loading.load_task(settings, data)
        records = task.dataset.inputs, task.dataset.labels
        parts = Data(records, records, records), Counts(len(records[1]), len(records[1]))
        planner = Planner(settings, {}, task, architecture.build(settings.model, task), *parts)
        planned, folder = planner.arm(next(arms_of(settings))), tmp_path_factory.mktemp("model")
        variables, rng = None, np.random.RandomState(0)

        def drawn(path, leaf):
            if path[-1].key == "features":
                return rng.randint(0, task.encoder.shape[0], leaf.shape, leaf.dtype)
            values = rng.normal(0, 0.4, leaf.shape).astype(leaf.dtype)
            return 1 + abs(values) if path[-1].key == "var" else values

        if planned.has_weights:
            model = planned.base_model.architecture
            variables = model.network.to_module(jax.tree.map_with_path(drawn, model.shapes))
            checkpoints.save(folder / "model", variables)
        if not old:
            serving.write(folder, task, planned, variables)
            return folder
        summary = {"format": 1, "settings": planned.settings.used, "config": settings.resolved()}
        summary |= {"classes": task.class_names, "encoding": task.dataset.encoding, "cautions": []}
        (folder / "protect.json").write_text(json.dumps(summary))
        return folder

    return write


@pytest.fixture(scope="session")
def visits(tmp_path_factory):
    """A small table, with people, a category, a unit, an empty cell and a risky label."""
    lines = ["person,age,ward,weight,cost,outcome"]
    for row in range(24):
        ward, outcome = ("east", "west", "")[row % 3], ("home", "=stay")[row % 2]
        lines.append(
            f"p{row // 2}x,{(20, 40)[row // 12]},{ward},{(60, 80)[row % 2]} kg,{row % 4},{outcome}"
        )
    path = tmp_path_factory.mktemp("data") / "visits.csv"
    path.write_text("\n".join(lines) + "\n")
    return path


@pytest.fixture(scope="session")
def on_visits(untrained, visits):
    def write(arm=None, module=None, **fields):
        return untrained(
            visits, arm, module, **{"data_label": "outcome", "data_group": "person"} | fields
        )

    return write


@pytest.fixture(scope="session")
def classifier(on_visits):
    return on_visits(entangle.arm("base", widths=(5, 4)))


@pytest.fixture(scope="session")
def new_visits():
    """Two raw rows, and their inputs: age is 30 ± 10, weight 70 ± 10, and cost 1.5 ± √1.25."""
    text = "weight,ward,age,cost\n90 kg,west,25,1.5\n65 kg,north,,1.5\n"
    return text, np.array([[-0.5, 0, 0, 1, 2, 0], [0, 0, 0, 0, -0.5, 0]], np.float32)


@pytest.fixture(scope="session")
def mlp_outputs():
    """Runs a folder's MLP in NumPy."""

    def run(folder, inputs):
        layers = ocp.StandardCheckpointer().restore(folder / "model")["params"]
        for name in sorted(layers):
            outputs = inputs @ np.asarray(layers[name]["kernel"]) + np.asarray(layers[name]["bias"])
            inputs = np.maximum(outputs, 0)
        return outputs

    return run


@pytest.fixture
def unpacked(root, tmp_path):
    def unpack(name):
        with tarfile.open(root / f"tests/samples/{name}.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
        return tmp_path

    return unpack
