"""Reasons to distrust an audit's figures. Each is a sentence for `data.warnings`."""

import numpy as np
from scipy import special

from entangle.messages import some
from entangle.stats.intervals import Estimate, Interval

#: The standard errors by which a sign must be wrong before it is mentioned.
_CLEARLY = 3.0
#: Columns are matched to labels on this many records, and checked on as many others.
_MATCHED = 2000
PEOPLE_ON_BOTH_SIDES = (
    "Some models trained on only a part of a person's records. The rest then count as non-members "
    "that look like members, so leakage is understated, and none is reported by person. Split the "
    "data by person."
)


def learned_nothing(arms: list[str], *, alone: bool) -> list[str]:
    """About the arms that are no better than a constant predictor."""
    if not arms:
        return []
    subject = "The model" if alone else f"The arm{'s' * (len(arms) > 1)} {some(arms)}"
    return [
        f"{subject} learned nothing that this audit can detect, doing no better on unseen records "
        "than a constant prediction. Low leakage is then no achievement."
    ]


def inverted_membership(auc: Estimate) -> list[str]:
    """From the AUC of the loss attack, which is below a half if members fit worse."""
    if auc.value + _CLEARLY * np.nanstd(auc.draws) >= 0.5:
        return []
    return [
        "Membership looks inverted: the records marked as members fit clearly worse than the "
        f"others (the loss attack's AUC is {auc.value:.1%}). Check that True means that the model "
        "trained on the record."
    ]


def swapped_sides(auc: Estimate) -> list[str]:
    """The same for one model, whose members and non-members come from two sources."""
    return [
        "The model fits the non-members clearly better than the members (the loss attack's AUC is "
        f"{auc.value:.1%}). Check that the two were not swapped."
    ] * len(inverted_membership(auc))


def unlike_sides(blind: Interval) -> list[str]:
    """From the AUC of the blind baseline, which is above a half if the two sides differ."""
    return [
        "The members differ from the non-members in more than having been trained on: a classifier "
        f"that never sees the model tells them apart with an AUC of {blind.value:.1%}. The "
        "attacks' figures are then no evidence of leakage. Draw both at random from one source."
    ] * (blind.low > 0.5)


def mismatched_columns(name: str, logits: np.ndarray, labels: np.ndarray) -> list[str]:
    """About the first model whose columns would fit the labels clearly better in another order."""
    if logits.shape[-1] == 1:  # One column has no other order.
        return []
    order = np.random.RandomState(0).permutation(len(labels))[: 2 * _MATCHED]
    # Each model is a further chance of a false alarm.
    clearly = -special.ndtri(special.ndtr(-_CLEARLY) / len(logits))
    for model, each in enumerate(logits):
        predicted, truth = each[order].argmax(-1), labels[order]
        meaning = _best_match(predicted[::2], truth[::2], each.shape[-1])
        predicted, truth = predicted[1::2], truth[1::2]
        before, after = predicted == truth, meaning[predicted] == truth
        # Accuracy alone would accuse a model that was trained to favor a rare class, and balanced
        # accuracy alone one that ignores it.
        gain = after.astype(float) - before
        gains = gain, gain / np.bincount(truth)[truth]
        if all(each.sum() > clearly * np.linalg.norm(each) for each in gains):
            column = np.bincount(predicted[after & ~before]).argmax()
            return [
                f"The columns of {name} do not seem to be the labels' classes. In model {model}, "
                f"column {column} mostly wins for the label {meaning[column]}, and in another "
                f"order the accuracy would be {after.mean():.0%}, not {before.mean():.0%}. Make "
                "column k the class with the label k."
            ]
    return []


def _best_match(predicted: np.ndarray, labels: np.ndarray, width: int) -> np.ndarray:
    """The label for each column, one to one, that makes the most predictions right."""
    from scipy import optimize  # Slow to import, and a study never needs it.

    (columns, rows), (classes, places) = (np.unique_inverse(v) for v in (predicted, labels))
    counts, meaning = np.zeros((len(columns), len(classes))), np.full(width, -1)
    np.add.at(counts, (rows, places), 1)
    ours, theirs = optimize.linear_sum_assignment(counts, maximize=True)
    meaning[columns[ours]] = classes[theirs]
    return meaning
