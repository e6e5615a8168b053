"""A study with the user's code stays the same on another platform or JAX, unless it is edited."""

import itertools
import linecache

import jax
import pytest

import entangle
from entangle.store import programs, source_hashes
from entangle.store.blocks import Store
from entangle.study import finished
from entangle.study.run import checked_plan, lacks

CODE = """
import os
import flax.linen as nn, jax, numpy as np, optax
import entangle

TABLE = np.arange(4.0)

@jax.custom_vjp
def damped(x):
    return x

damped.defvjp(lambda x: (x, None), lambda _, gradient: (0.5 * gradient,))

class Net(nn.Module):
    scale: float = 1.5

    @nn.compact
    def __call__(self, x):
        hidden = damped(nn.Dense(4)(x)) * TABLE  # A comment.
        return nn.Dense(3)(hidden * self.scale * float(os.environ.get("GAIN", 1)))

class Soft(entangle.Defense):
    def loss(self, logits, targets, epoch):
        return super().loss(logits / 2.0, targets, epoch)

def size(given):
    return jax.tree.map(abs, given.params)

def halfway(given):
    return entangle.rewind(given.params, given.init_params, given.mask, distance=0.25), False

unused, optimizer = lambda rate: optax.adam(rate), lambda rate: optax.sgd(rate, 0.8)
"""
EDITS = {
    "stop_gradient": ("(hidden *", "(jax.lax.stop_gradient(hidden) *"),
    "a field's default": ("1.5", "1.25"),
    "a closed-over array": ("arange(4.0)", "arange(1.0, 5.0)"),
    "a custom gradient": ("0.5 *", "0.75 *"),
    "the defense": ("/ 2.0", "/ 3.0"),
    "the score": ("map(abs", "map(jax.numpy.square"),
    "the reset": ("0.25", "0.75"),
    "the optimizer": ("rate, 0.8", "rate, 0.7"),
    "the other lambda of a line": ("unused, optimizer", "optimizer, unused"),
}


@pytest.fixture
def written(tmp_path):
    """Runs the code from a new file, with one replacement."""
    numbers = itertools.count()

    def write(old="", new=""):
        assert old in CODE
        path = tmp_path / f"code_{next(numbers)}.py"
        path.write_text(CODE.replace(old, new))
        names = {"__name__": "users_code"}
        exec(compile(path.read_text(), path, "exec"), names)
        return names

    return write


def hashed(code):
    parts = code["Net"](), code["Soft"](), code["size"], code["halfway"], code["optimizer"]
    return source_hashes.of_value(parts)


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_changes_the_sources_hash(written, edit):
    assert hashed(written(*EDITS[edit])) != hashed(written())


def test_comments_and_layout_do_not(written):
    assert hashed(written("# A comment.", "\n\n")) == hashed(written())


def test_every_python_and_flax_give_the_same_hash(written):
    assert hashed(written())[:16] == "f983b36548d23906"


def test_a_file_that_was_edited_after_it_ran_does_not_stand_for_the_code(written, tmp_path):
    running = written()
    (tmp_path / "code_0.py").write_text(CODE.replace("0.25", "0.75"))
    linecache.checkcache()
    assert hashed(running) != hashed(written("0.25", "0.75"))


@pytest.fixture
def offer(tmp_path, monkeypatch):
    """Shows a store some programs of one source in a setup, and returns their names."""

    def names(setup, *traced):
        monkeypatch.setattr(programs, "_setup", lambda: setup)
        own = [programs.named(each, "source") for each in traced]
        found = Store(tmp_path).names_of(0, own)
        return "".join(found.get(each, each) for each in traced)

    return names


def test_a_program_keeps_its_first_name_from_setup_to_setup(offer):
    moves = ("cuda", "a"), ("cpu", "b"), ("tpu", "c"), ("cpu", "b"), ("cuda", "a")
    assert [offer(*move) for move in moves] == ["a"] * 5


def test_within_a_setup_the_program_decides(offer):
    moves = ("cuda", "a"), ("cpu", "b"), ("cpu", "c"), ("tpu", "d")
    assert [offer(*move) for move in moves] == ["a", "a", "c", "d"]


def test_two_programs_of_one_source_never_share_a_name(offer):
    assert (offer("cuda", "a"), offer("cpu", "b", "c")) == ("a", "bc")


def test_a_damaged_record_vouches_for_nothing(offer, tmp_path):
    offer("cuda", "a")
    (tmp_path / "programs/0.json").write_text('{"sightings": [[1]]}')
    assert offer("cpu", "b") == "b"


@pytest.mark.slow
@pytest.mark.usefixtures("no_report")
def test_a_moved_study_trains_nothing_and_reopens(config, written, tmp_path, monkeypatch, computed):
    def using(code):
        config.model.module = code["Net"]()
        config.train.optimizer = code["optimizer"]
        own = {"score": code["size"], "reset": code["halfway"], "defense": code["Soft"]()}
        config.arms = {"mine": entangle.arm("rewind", **own)}
        return config

    config.model.widths = None
    config.train.epochs = 1
    config.audit.clean_utility = False
    folder = tmp_path / "run"
    expected = entangle.run_study(using(written()), workdir=folder)
    computed.clear()

    # Elsewhere, the same code is lowered to another text.
    as_text = jax.stages.Lowered.as_text
    monkeypatch.setattr(jax.stages.Lowered, "as_text", lambda lowered: as_text(lowered) + "moved")
    monkeypatch.setattr(programs, "_versions", lambda: "another JAX")
    store = Store(folder / "store", read_only=True)
    assert lacks(checked_plan(using(written(*EDITS["stop_gradient"]))), store)
    finished.reopen(folder, using(written()))
    assert (entangle.run_study(config, workdir=folder), computed) == (expected, [])

    monkeypatch.setenv("GAIN", "2")  # The source is the same, and the program is not.
    with pytest.raises(entangle.UsageError, match="has changed since"):
        finished.reopen(folder, using(written()))
