"""Signs that what a user gave to an audit does not belong together."""

import numpy as np
from scipy import special

from entangle.attacks.design import IN, OUT, Membership, Moments, OneTarget, sides_of
from entangle.attacks.signals import Signals
from entangle.messages import Notice, warning
from entangle.stats.intervals import Estimate, Interval

#: The standard errors by which a sign must be wrong before it is mentioned.
_CLEARLY = 3.0
#: Columns are matched to labels on this many records, and checked on as many others.
_MATCHED = 2000
#: A model is compared with so many shadows. By their own recipe, both of its ratios are about 1.
_COMPARED = 16
_MOST_UNLIKE = 2.5
_LEAST_GAP = 0.25


def people_on_both_sides(design: Membership) -> list[Notice]:
    """Warns if some model trained on only a part of a person's records."""
    if design.people is None or design.keeps_people_whole:
        return []
    text = (
        "Some models trained on only a part of a person's records. The rest then count as "
        "non-members that look like members, so leakage is understated, and none is reported by "
        "person. Split the data by person."
    )
    return [warning("people_on_both_sides", text)]


def inverted_membership(design: Membership, auc: Estimate) -> list[Notice]:
    """Warns by the AUC of the loss attack, which is below a half if members fit worse."""
    if auc.value + _CLEARLY * np.nanstd(auc.draws) >= 0.5:
        return []
    if isinstance(design, OneTarget):  # Its members and non-members come from two sources.
        text = (
            "The model fits the non-members clearly better than the members (the loss attack's "
            f"AUC is {auc.value:.1%}). Check that the two were not swapped."
        )
        return [warning("swapped_sides", text, auc=auc.value)]
    text = (
        "Membership looks inverted: the records marked as members fit clearly worse than the "
        f"others (the loss attack's AUC is {auc.value:.1%}). Check that True means that the model "
        "trained on the record."
    )
    return [warning("inverted_membership", text, auc=auc.value)]


def unlike_sides(blind: Interval) -> list[Notice]:
    """Warns by the AUC of the blind baseline, which is above a half if the two sides differ."""
    if blind.low <= 0.5:
        return []
    text = (
        "The members differ from the non-members in more than having been trained on: a classifier "
        f"that never sees the model tells them apart with an AUC of {blind.value:.1%}. The "
        "attacks' figures are then no evidence of leakage. Draw both at random from one source."
    )
    return [warning("unlike_sides", text, auc=blind.value)]


def unlike_shadows(signals: Signals, design: OneTarget) -> list[Notice]:
    """Warns if a model does not behave as the shadows that were trained for it do."""
    values = signals.records.mean(-1, np.float64)
    shadows = design.shadows(design.targets)

    def error_and_gap(model: int) -> tuple[float, float]:
        """How far its signal is from the others', and how much higher it is on its members."""
        others = shadows[shadows != model]
        sides = sides_of(design.is_member[others])
        centers = Moments.of(values[others, :, None], sides).centers()[..., 0]
        is_member = design.is_member[model]
        error = abs(values[model] - np.where(is_member, centers[IN], centers[OUT])).mean()
        excess = values[model] - centers[OUT]
        return error, excess[is_member].mean() - excess[~is_member].mean()

    error, gap = error_and_gap(0)
    errors, gaps = np.transpose([error_and_gap(model) for model in shadows[:_COMPARED]])
    # The target's gap is as noisy as one shadow's, and their mean adds a little.
    is_short = gaps.mean() - gap > _CLEARLY * np.sqrt(1 + 1 / len(gaps)) * gaps.std(ddof=1)
    if is_short and gap < _LEAST_GAP * gaps.mean():
        text = (
            "The model hardly fits its members better than other records, though its shadows "
            "clearly do theirs. Check that it really trained on the records given as members, and "
            "with these settings."
        )
        return [warning("unlike_shadows", text)]
    ratio = error / max(errors.mean(), 1e-9)
    if ratio <= _MOST_UNLIKE:
        return []
    text = (
        f"The model's outputs are {ratio:,.1f} times as far from the shadows' as those are from "
        "each other, so the shadows were probably not trained as it was, and the attacks may miss "
        "its leak. Give the settings that it was trained with."
    )
    return [warning("unlike_shadows", text, ratio=float(ratio))]


def mismatched_columns(name: str, logits: np.ndarray, labels: np.ndarray) -> list[Notice]:
    """Warns of the first model whose columns fit the labels clearly better in another order."""
    if logits.shape[-1] == 1:  # One column has no other order.
        return []
    order = np.random.RandomState(0).permutation(len(labels))[: 2 * _MATCHED]
    matched = order[::2]
    checked = order[1::2]
    truth = labels[checked]
    # Each model is a further chance of a false alarm.
    clearly = -special.ndtri(special.ndtr(-_CLEARLY) / len(logits))
    for model, own in enumerate(logits):
        meaning = _best_match(own[matched].argmax(-1), labels[matched], own.shape[-1])
        predicted = own[checked].argmax(-1)
        before = predicted == truth
        after = meaning[predicted] == truth
        # Accuracy alone would accuse a model that was trained to favor a rare class, and balanced
        # accuracy alone one that ignores it.
        gain = after.astype(float) - before
        gains = gain, gain / np.bincount(truth)[truth]
        if all(each.sum() > clearly * np.linalg.norm(each) for each in gains):
            column = np.bincount(predicted[after & ~before]).argmax()
            text = (
                f"The columns of {name} do not seem to be the labels' classes. In model {model}, "
                f"column {column} mostly wins for the label {meaning[column]}, and in another "
                f"order the accuracy would be {after.mean():.0%}, not {before.mean():.0%}. Make "
                "column k the class with the label k."
            )
            return [warning("mismatched_columns", text, array=name, model=model)]
    return []


def _best_match(predicted: np.ndarray, labels: np.ndarray, width: int) -> np.ndarray:
    """The label for each column, one to one, that makes the most predictions right."""
    from scipy import optimize  # Slow to import, and a study never needs it.

    columns, column_of = np.unique_inverse(predicted)
    classes, class_of = np.unique_inverse(labels)
    counts = np.zeros((len(columns), len(classes)))
    np.add.at(counts, (column_of, class_of), 1)
    matched_columns, matched_classes = optimize.linear_sum_assignment(counts, maximize=True)
    meaning = np.full(width, -1)
    meaning[columns[matched_columns]] = classes[matched_classes]
    return meaning
