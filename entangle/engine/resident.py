"""What all models share stays on the devices, once: the records, and a frozen model."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from entangle.engine.mapper import Mapper
from entangle.engine.procedure import Data
from entangle.models.network import Network
from entangle.types import Array, Variables

#: How many records a frozen backbone takes at once.
_BATCH_SIZE = 16


class Resident:
    """Places each array once, whichever networks and sets of records it is part of."""

    def __init__(self, mapper: Mapper, devices: int):
        self._mapper, self._devices = mapper, devices
        #: By its `id`, each array and its copy. Keeping the array keeps another from taking its id.
        self._placed: dict[int, tuple[Any, Array]] = {}
        self._features: dict[tuple[Network, int], np.ndarray] = {}
        self._backbones = functools.cache(self._backbone)

    def of(
        self, network: Network, data: Data, tell: Callable[[float], None]
    ) -> tuple[Data, Variables | None]:
        """Returns the records and the frozen variables.

        If only a head trains, the records' features take their place. `tell` gets the share of
        those that has been computed.
        """
        if network.takes_features:
            inputs, targets = zip(data.pool, data.reference, data.test, strict=True)
            features = self._features_of(network, inputs, tell)
            pool, reference, test = zip(features, targets, strict=True)
            data = data._replace(pool=pool, reference=reference, test=test)
        return jax.tree.map(self._place, (data, network.frozen))

    def _place(self, array: Any) -> Array:
        if id(array) not in self._placed:
            self._placed[id(array)] = array, self._mapper.place(array)
        return self._placed[id(array)][1]

    def _features_of(
        self, network: Network, sets: Sequence[np.ndarray], tell: Callable[[float], None]
    ) -> list[np.ndarray]:
        keys = [(network, id(inputs)) for inputs in sets]
        if not self._features.keys() >= set(keys):
            inputs, mapper = np.concatenate(sets), self._backbones(network)
            rows = np.minimum(np.arange(len(inputs) + -len(inputs) % _BATCH_SIZE), len(inputs) - 1)
            batches = mapper.spread(inputs[rows.reshape(-1, _BATCH_SIZE)])
            found = mapper.apply(
                jax.tree.map(self._place, network.frozen), batches, tell=tell
            ).fetch()
            parts = np.split(np.concatenate(found), np.cumsum([len(each) for each in sets]))
            self._features |= zip(keys, parts, strict=False)  # The last part only fills a batch.
        return [self._features[key] for key in keys]

    def _backbone(self, network: Network) -> Mapper:
        return Mapper(lambda frozen, batch: network.holding(frozen).features(batch), self._devices)
