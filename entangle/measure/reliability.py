"""Whether a classifier's probabilities mean what they say."""

from typing import cast

import numpy as np
from scipy import special

from entangle.results import Reliability
from entangle.stats.intervals import Interval
from entangle.tasks.utility import Sample

BINS = 10


def measure(sample: Sample, classes: list[str]) -> Reliability | None:
    """Of two classes it takes the rarer one's probability, and of more the predicted class's."""
    responses = sample.responses
    rarer = None
    recall = None
    neglected = 0
    if len(classes) == 2:
        index = int(np.bincount(sample.targets, minlength=2).argmin())
        rarer = classes[index]
        holds = np.broadcast_to(sample.targets == index, sample.where.shape)
        signal = responses.signal[..., 0].astype(float)
        chances = special.expit(np.where(holds, signal, -signal))
        if not (sample.where & holds).any():
            return None
        recall = sample.average(responses.correct, sample.where & holds).interval()
    elif responses.scores.size:
        holds = responses.correct
        chances = np.exp(responses.scores.max(-1), dtype=float)
        found, sizes = (
            np.bincount(sample.targets, (sample.where & x).sum(0)) for x in (holds, True)
        )
        neglected = int(np.sum(found < sizes / 20))
    else:
        return None
    entries = np.flatnonzero(sample.where)
    # Ties fall at random, and not in the records' order.
    entries = np.random.RandomState(0).permutation(entries)
    entries = entries[np.argsort(chances.flat[entries], stable=True)]
    predicted = []
    observed = []
    for part in np.array_split(entries, BINS):
        where = np.zeros(sample.where.shape, bool)
        where.flat[part] = True
        predicted.append(round(float(chances[where].mean()), 8))
        observed.append(cast(Interval, sample.average(holds, where).interval()))
    return Reliability(predicted, observed, rarer, recall, neglected)
