"""Whether a model learned anything. One that did not leaks nothing, and is no defense."""

import numpy as np

from entangle.audit.leakage import Auditor
from entangle.results import RECORDS


def classifier_learned(auditor: Auditor, correct: np.ndarray, labels: np.ndarray) -> bool:
    """Whether it clearly beats every constant answer on the ordinary records that it never saw.

    Either accuracy or balanced accuracy will do, since with a rare class a useful model can be less
    accurate than one that always gives the common answer. `correct` is `[models, records]`.
    Records of a single class cannot show that a model is constant, so it is not accused of that.
    """
    unseen = unseen_by(auditor)
    sizes = np.bincount(labels, unseen.sum(0))
    classes = np.count_nonzero(sizes)
    if classes < 2:
        return True
    balanced = (correct - 1 / classes) * sizes.max() / np.maximum(sizes, 1)[labels]
    plain = correct.astype(float) - (labels == sizes.argmax())
    return _is_clearly_positive(auditor, plain) or _is_clearly_positive(auditor, balanced)


def ranks_two_classes(auditor: Auditor, signal: np.ndarray, labels: np.ndarray) -> bool:
    """The same with the threshold at each model's mean, from φ on two classes.

    A useful model may never put a rare class first, and yet give it higher odds where it is right.
    """
    odds_of_second = np.where(labels == 1, signal, -signal)
    predicted = odds_of_second > odds_of_second.mean(1, keepdims=True, dtype=float)
    return classifier_learned(auditor, predicted == labels, labels)


def regression_learned(auditor: Auditor, residuals: np.ndarray, targets: np.ndarray) -> bool:
    """Whether its squared error on unseen records is clearly below that of their mean."""
    mean = targets[auditor.groups[RECORDS]].mean()
    return _is_clearly_positive(auditor, (targets - mean) ** 2 - residuals.astype(float) ** 2)


def language_model_learned(auditor: Auditor, surprise: np.ndarray, constant: np.ndarray) -> bool:
    """Whether unseen texts surprise it clearly less than they do a constant distribution."""
    return _is_clearly_positive(auditor, constant - surprise)


def unigram_surprise(texts: np.ndarray, others: np.ndarray, vocabulary: int) -> np.ndarray:
    """Each text's negative log-likelihood under the token frequencies of other texts."""
    counts = np.bincount(others[others >= 0], minlength=vocabulary) + 1
    return -np.sum(np.log(counts / counts.sum())[texts.clip(0)], axis=1, where=texts >= 0)


def unseen_by(auditor: Auditor) -> np.ndarray:
    """Marks, for each target, the ordinary records of the pool that it never trained on."""
    design = auditor.design
    unseen = np.zeros_like(design.is_member)
    rows = np.ix_(design.targets, auditor.groups[RECORDS])
    unseen[rows] = ~design.is_member[rows]
    return unseen


def _is_clearly_positive(auditor: Auditor, gain: np.ndarray) -> bool:
    interval = auditor.mean(gain, unseen_by(auditor), auditor.design.people).interval()
    return interval is not None and interval.low > 0
