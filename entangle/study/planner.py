"""Plans arms on one set of records, so that those with the same model share their base."""

import json
from collections.abc import Callable

from entangle.engine.procedure import Data
from entangle.engine.stages import digest
from entangle.errors import choose
from entangle.settings.arms import ArmSettings
from entangle.settings.reading import Settings
from entangle.study import architecture
from entangle.study.architecture import Architecture
from entangle.study.arm import Arm
from entangle.study.methods import METHODS, OutsideEstimator
from entangle.study.origin import Counts, Origin
from entangle.tasks import Task


class Planner:
    """Turns arms' settings into stages.

    Attributes:
        shared: The origin of the arms that set no `model` field.
    """

    def __init__(
        self,
        settings: Settings,
        task: Task,
        model: Architecture,
        data: Data,
        counts: Counts,
        identify: Callable[[Data], str] = digest,
    ):
        """`model` is the config's, and `identify` hashes the records and their roles."""
        self._settings, self._task, self._data = settings, task, data
        self._counts, self._identify = counts, identify
        self._origins: dict[str, Origin] = {}
        self.shared = self._origin(model)

    def arm(self, settings: ArmSettings) -> Arm:
        """Plans one arm, and refuses any setting of it that plays no part."""
        if not isinstance(settings.procedure, str):
            return OutsideEstimator().plan(settings, self.shared)
        method = choose(f"procedure of arms.{settings.series}", settings.procedure, METHODS)
        origin = self.shared
        if own := own_architecture(settings, self._task):
            origin = self._origin(own)
        arm = method.plan(settings, origin)
        settings.refuse_unused()
        return arm

    def _origin(self, model: Architecture) -> Origin:
        key = json.dumps(model.identity, sort_keys=True) + digest(model.pretrained)
        if key not in self._origins:
            data = (
                self._data._replace(pretrained=model.pretrained) if model.pretrained else self._data
            )
            self._origins[key] = Origin(
                self._settings, self._task, model, data, self._counts, self._identify(data)
            )
        return self._origins[key]


def own_architecture(arm: ArmSettings, task: Task) -> Architecture | None:
    """Builds an arm's model, unless it is the one that all arms share."""
    if not arm.overrides("model."):
        return None
    by_name = arm.overrides("model.name") and not arm.overrides("model.module")
    return architecture.build(arm.model, task, by_name=by_name)
