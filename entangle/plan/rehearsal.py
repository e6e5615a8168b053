"""Tries an outside estimator on a few records, before anything trains.

That shows which form of the records it takes, and whether each copy of it learns from its own
members alone. Copies that share what they know would all seem to leak nothing.
"""

import contextlib
import dataclasses
import dis
import functools
import io
import random
import sys
import types
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from entangle.components import is_plain
from entangle.data.tables.formats import is_frame
from entangle.engine import estimators
from entangle.engine.estimators import Queries, SupportsFit
from entangle.errors import UsageError, cause_of
from entangle.plan import forms
from entangle.plan.forms import PROBES, Form
from entangle.tasks.prediction import Prediction

#: How many records are fitted, and how many more are asked about.
_RECORDS = 200
#: Enough of each class for an estimator's own cross-validation.
_OF_EACH_CLASS = 5
#: In standard deviations of chance, an agreement that is no coincidence.
_CLEAR = 4.5
_REMEDY = (
    "Its copies would share that, and would seem to leak nothing. Pass an estimator whose fit "
    "learns everything anew, with no frozen or prefit part, and with any network built inside fit."
)


class _Sample(NamedTuple):
    """The indices of the records that a copy is fitted on, and of some that it does not see."""

    seen: np.ndarray
    unseen: np.ndarray


class Rehearsed(NamedTuple):
    """How an estimator is used.

    Attributes:
        form: The first one that it can be fitted on.
        probes: `PROBES`, if it takes records that are mixed from two.
        has_names: Whether a fit gives it `feature_names_in_`, if that is known.
    """

    form: Form
    probes: tuple[str, ...] = PROBES
    has_names: bool | None = None


def rehearse(estimator: SupportsFit, given: SupportsFit, task: Prediction, what: str) -> Rehearsed:
    """Finds out how to use an estimator.

    Args:
        estimator: A new copy, with the arm's settings.
        given: The user's own object, which may be fitted. It is only asked.
        task: The records.
        what: Names the estimator, at the start of a message.

    Raises:
        UsageError: If its copies do not depend on their members alone, or if it was fitted on
            records in another form.
    """
    with _leaving_no_trace():
        candidates = list(forms.for_unfitted(task, estimator))
        sample = _sample(candidates[0])
        if _is_fitted(given, candidates, sample.seen):
            candidates = _taken_by(given, forms.for_fitted(task, given, what), sample.seen, what)
        everything = _Sample(np.arange(len(task.dataset.labels)), sample.unseen)
        for records in (sample, everything):  # Some settings need more than a sample.
            for form in candidates:
                try:
                    fitted, kept = _fit_copy(estimator, form, records.seen)
                except Exception:  # The user's program.
                    continue
                reason = f"keeps a fitted {kept}" if kept else _memory(estimator, form, sample)
                if reason:
                    raise UsageError(f"{what} {reason}. {_REMEDY}")
                probes = () if _failure(fitted, form, records.seen, probed=True) else PROBES
                return Rehearsed(form, probes, hasattr(fitted, "feature_names_in_"))
        # Its models will fail too, and say why, while the other arms go on.
        return Rehearsed(candidates[0])


@contextlib.contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """Keeps the caller's generators as they are, and the estimator quiet."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        if torch := sys.modules.get("torch"):
            stack.enter_context(torch.random.fork_rng())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        yield


def _sample(form: Form) -> _Sample:
    """Draws records with every class among them, and with a gap in each column that has any."""
    task = form.task
    classes = task.classes(task.dataset.labels)
    order = np.random.RandomState(0).permutation(len(classes))
    needed = [order[: min(_RECORDS, len(order) // 2)]]
    needed += [order[classes[order] == each][:_OF_EACH_CLASS] for each in np.unique(classes)]
    if is_frame(form.own):
        needed.append(form.own.isna().to_numpy().argmax(0))
    is_seen = np.isin(order, np.concatenate(needed))
    return _Sample(order[is_seen], order[~is_seen][: 2 * _RECORDS])


def _is_fitted(given: SupportsFit, candidates: list[Form], rows: np.ndarray) -> bool:
    """Whether it has learned something itself, and does not just hold a part that has."""
    floats = [dataclasses.replace(form, kind="float32") for form in candidates if form.columns]

    def answers(estimator: SupportsFit) -> bool:
        return any(not _failure(estimator, form, rows) for form in candidates + floats)

    if not hasattr(given, "get_params"):
        return answers(given)
    clone = estimators.fresh(given)
    has_more = len(_fitted_parts(given)) > len(_fitted_parts(clone))
    return has_more or (answers(given) and not answers(clone))


def _taken_by(
    fitted: SupportsFit, candidates: list[Form], rows: np.ndarray, what: str
) -> list[Form]:
    """Keeps the forms in which a fitted estimator answers."""
    failures = [_failure(fitted, form, rows) for form in candidates]
    if all(failures):
        raise UsageError(
            f"{what} is fitted, and fails on these records: {failures[0]}. Give them as it saw "
            "them, as DataFrames or arrays, or put its preprocessing into a Pipeline with it."
        )
    taken = [form for form, failure in zip(candidates, failures, strict=True) if not failure]
    if _knows_only_padded(fitted, taken[0], rows):
        raise UsageError(
            f"{what} was fitted on words that start with a space, as pandas reads them after a "
            "comma and a space, and does not know these. Pass the DataFrames that it takes."
        )
    return taken


def _knows_only_padded(fitted: SupportsFit, form: Form, rows: np.ndarray) -> bool:
    """Whether it takes the table's words for unknown ones, unless they get a space before them."""
    inputs = form.inputs(rows)
    if not is_frame(inputs):
        return False

    def after(prefix: str) -> np.ndarray:
        words = inputs.select_dtypes(["object", "string"])
        changed = inputs.copy()
        changed[words.columns] = prefix + words
        seen = np.unique(form.task.dataset.labels)
        return estimators.outputs_of(fitted, Queries(changed, len(rows)), form.labels, seen).values

    with contextlib.suppress(Exception):  # Then it does not pass over unknown words.
        return np.allclose(after("~"), after("")) and not np.allclose(after(" "), after(""))
    return False


def _failure(fitted: SupportsFit, form: Form, rows: np.ndarray, *, probed: bool = False) -> str:
    """Says why an estimator cannot answer about some records, if it cannot."""
    rows = rows[: 2 * _RECORDS] if probed else rows
    try:
        queries = form.queries(rows, (rows, rows) if probed else None)
        estimators.outputs_of(fitted, queries, form.labels, np.unique(form.task.dataset.labels))
    except Exception as error:  # The user's program.
        return cause_of(error)[:400]
    return ""


def _fit_copy(estimator: SupportsFit, form: Form, rows: np.ndarray) -> tuple[SupportsFit, str]:
    """Returns a fitted copy that answers, and the name of any fitted part that the fit kept."""
    fitted = estimators.seeded(estimator, 0)
    before = {id(part): (part, dict(vars(part))) for part in _fitted_parts(fitted)}
    _fit(fitted, form, rows, form.task.dataset.labels)
    for part in _fitted_parts(fitted):
        _, state = before.get(id(part), (None, {}))
        # Equal numbers can be the same object, so only what is more than that shows a fit.
        learned = {n: v for n, v in state.items() if not (is_plain(v) or n in part.get_params())}
        if learned and all(vars(part).get(name) is value for name, value in learned.items()):
            return fitted, type(part).__name__
    _scores(fitted, form, rows)
    return fitted, ""


def _memory(estimator: SupportsFit, form: Form, sample: _Sample) -> str:
    """Says how a copy shows that it knows more than it was fitted on, if it does."""
    truth = form.task.dataset.labels
    # Each class becomes the next, or each target the one as far from the other end.
    levels, codes = np.unique_inverse(truth)
    wrong = (np.roll(levels, 1) if form.task.outputs > 1 else levels[::-1])[codes]
    with contextlib.suppress(Exception):  # It may need the true labels, or more records.
        misled = _fit(estimators.seeded(estimator, 0), form, sample.seen, wrong)
        scores = _scores(misled, form, sample.unseen)
        with_truth, with_wrong = (
            _agreement(scores, each[sample.unseen]) for each in (truth, wrong)
        )
        if with_truth > max(_CLEAR, with_wrong):
            return "predicts the true labels even after a fit on wrong ones"
    if _failure(estimators.seeded(estimator, 0), form, sample.seen):
        return ""

    # It answers before it is fitted, which does no harm only if a fit starts anew.
    def after(earlier: np.ndarray) -> np.ndarray:
        copy = _fit(estimators.seeded(estimator, 0), form, sample.seen, earlier)
        return _scores(_fit(copy, form, sample.seen, truth), form, sample.seen)

    with contextlib.suppress(Exception):
        first, again, misled_first = map(after, (truth, truth, wrong))
        if abs(misled_first - first).mean() <= 3 * abs(again - first).mean() + 1e-9:
            return ""
    return "answers before it is fitted, and its fit goes on from what it knew"


def _fit(estimator: SupportsFit, form: Form, rows: np.ndarray, targets: np.ndarray) -> SupportsFit:
    """`targets` has one for each of the task's records."""
    return estimators.fit(
        estimator, form.inputs(rows), form.targets(rows, targets[rows]), form.labels
    )


def _scores(fitted: SupportsFit, form: Form, rows: np.ndarray) -> np.ndarray:
    seen = np.unique(form.task.dataset.labels)
    return estimators.outputs_of(fitted, form.queries(rows, None), form.labels, seen).values


def _agreement(scores: np.ndarray, targets: np.ndarray) -> float:
    """The rank correlation of `[records, width]` scores with some targets, in standard errors."""
    from scipy import stats  # Slow to import.

    width = scores.shape[1]
    if width > 1:
        scores = special.log_softmax(scores, axis=1)
    ranks = stats.rankdata(scores, axis=0)
    wanted = np.eye(width)[targets] if width > 1 else stats.rankdata(targets)[:, None]
    ranks = ranks - ranks.mean(0)
    wanted = wanted - wanted.mean(0)
    spread = np.linalg.norm(ranks) * np.linalg.norm(wanted)
    return float(np.sum(ranks * wanted) / spread * np.sqrt(len(targets))) if spread else 0.0


def _fitted_parts(estimator: object) -> list[Any]:
    """Lists the estimators within one, itself included, that hold more than their clones do."""
    from sklearn.base import clone  # Slow to import.

    reached: dict[int, object] = {}
    waiting = [estimator]
    fitted = []
    while waiting:
        value = waiting.pop()
        if id(value) in reached or isinstance(value, type):
            continue
        reached[id(value)] = value
        waiting.extend(_held_by(value))
        if hasattr(value, "get_params"):
            with contextlib.suppress(Exception):  # Not all that has parameters can be cloned.
                if vars(value).keys() - vars(clone(value)).keys():
                    fitted.append(value)
    return fitted


def _held_by(value: object) -> Iterable[object]:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.MethodType):
        return [value.__self__]
    if isinstance(value, types.FunctionType):
        steps = dis.get_instructions(value)
        used = [
            value.__globals__.get(step.argval) for step in steps if step.opname == "LOAD_GLOBAL"
        ]
        used += [cell.cell_contents for cell in value.__closure__ or ()]
        return [each for each in used if hasattr(each, "get_params")]
    if hasattr(value, "get_params"):  # Its fitted attributes come and go with it.
        return value.get_params(deep=False).values()
    is_model = any(hasattr(value, name) for name in ("fit", "predict", "transform"))
    return getattr(value, "__dict__", {}).values() if is_model else ()
