"""Makes a series of each arm that depends on a config field with several values."""

import dataclasses
from collections.abc import Callable, Iterable

from entangle.errors import UsageError
from entangle.plan.arm import Arm
from entangle.plan.planner import Planner
from entangle.results import Role
from entangle.settings import sweeps
from entangle.settings.arms import ArmSettings
from entangle.settings.config import Settings


class SeriesPlanner:
    """Plans an arm under each combination of the swept fields' values.

    An arm depends on a field if its stages or its settings change with that. So no method has to
    say what it reads, and an arm that starts from another follows it.

    Attributes:
        first: The planner for each field's first value.
    """

    def __init__(self, settings: Settings, planner_for: Callable[[Settings], Planner]):
        self._swept = {p: v for p, v in settings.swept.items() if p.startswith(sweeps.OF_ARMS)}
        self._points = sweeps.grid(self._swept)
        firsts = {path: values[0] for path, values in settings.swept.items()}
        self._settings = [settings.overridden(firsts | point) for point in self._points]
        self._planners = [planner_for(each) for each in self._settings]
        self.first = self._planners[0]

    def arms(self, wanted: ArmSettings) -> list[Arm]:
        """Returns the arm itself, or one for each value of the fields that it depends on."""
        planners = zip(self._planners, self._settings, strict=True)
        arms = [planner.arm(wanted.under(settings)) for planner, settings in planners]
        paths = [path for path in self._swept if self._depends_on(path, arms)]
        distinct: dict[tuple[object, ...], Arm] = {}
        for point, arm in zip(self._points, arms, strict=True):
            own = {path: point[path] for path in paths}
            named = dataclasses.replace(arm, settings=arm.settings.at(own))
            distinct.setdefault(tuple(own.values()), named)
        return list(distinct.values())

    def again(self, planned: ArmSettings) -> Arm:
        """Plans one of the arms that another planner gave, on this one's records."""
        point = {path: planned.shared.values[path] for path in self._swept}
        index = self._points.index(point)
        return self._planners[index].arm(planned.under(self._settings[index]))

    def _depends_on(self, path: str, arms: list[Arm]) -> bool:
        seen: dict[tuple[object, ...], object] = {}
        for point, arm in zip(self._points, arms, strict=True):
            others = tuple(value for other, value in point.items() if other != path)
            outcome = arm.model.key, arm.settings.used
            if seen.setdefault(others, outcome) != outcome:
                return True
        return False


def refuse_idle(settings: Settings, arms: Iterable[Arm]) -> None:
    """Raises if a swept field makes no difference to any of these arms."""
    varied = {sweeps.SEED, *(path for arm in arms for path in arm.settings.varied)}
    for path, values in settings.swept.items():
        if path not in varied:
            raise UsageError(
                f"{path} is {values}, but each arm sets its own or does not use it. Leave it at "
                "its default, or keep an arm that uses it."
            )


def with_one_candidate_series(arms: dict[str, Arm]) -> dict[str, Arm]:
    """A candidate that became a series gives way to one that the config made a series itself."""
    candidates = [arm.settings for arm in arms.values() if arm.settings.role == Role.CANDIDATE]
    if all(len(each.point) == len(each.varied) for each in candidates):
        return arms
    demoted = {
        each.name: dataclasses.replace(arms[each.name], settings=each.as_control())
        for each in candidates
        if each.varied and len(each.point) == len(each.varied)
    }
    return arms | demoted
