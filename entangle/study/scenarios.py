"""The methods that train in another setting than one task in one place."""

from entangle import continual
from entangle.engine.stages import Stage
from entangle.errors import UsageError
from entangle.federated import server
from entangle.federated.averaging import Federate, Federation
from entangle.federated.clients import SHARDS
from entangle.results import SERVER
from entangle.settings.arms import ArmSettings
from entangle.study.arm import Arm, Method, Observer
from entangle.study.origin import Origin
from entangle.tasks.readings import querying

_LOCAL_EPOCHS = 2


class Federated(Method):
    """Trains from θ₀ by federated averaging, and lets the server attack as well."""

    def plan(self, arm: ArmSettings, origin: Origin) -> Arm:
        federation = origin.settings_of(arm, Federation)
        self._check(arm, origin, federation)
        recipe = origin.with_own_pace(arm, origin.plain(arm).replace(epochs=_LOCAL_EPOCHS))
        needs, count = {"initial": origin.initial}, None
        if federation.coordinates == "chosen":
            needs["ranking"] = origin.scores(arm.score.name, arm)
            count = round(arm.rewind.rate * origin.architecture.weights)
        model = Stage("defended", Federate(recipe, federation, count), needs)
        watching = Observer(SERVER, querying(model, server.ReadServer()), server.ATTACKS)
        return Arm(arm, origin, model, federation.guarantee(), observer=watching)

    def _check(self, arm: ArmSettings, origin: Origin, federation: Federation) -> None:
        people = origin.workload.data.people
        most = origin.counts.members // SHARDS if people is None else len(people) // 2
        if federation.clients > most:
            raise UsageError(
                f"In arm {arm.name}, {federation.clients:,} clients would leave some with nothing "
                f"to train on. Set clients to at most {most:,}, or add records."
            )
        if federation.noise and "batch_stats" in origin.architecture.shapes:
            raise UsageError(
                f"In arm {arm.name}, the clients would send BatchNorm's statistics without noise. "
                "Use GroupNorm (model.norm='group') or LayerNorm."
            )


class Continual(Method):
    """Trains the base model on later tasks. Arms that differ in their number share the stages."""

    def plan(self, arm: ArmSettings, origin: Origin) -> Arm:
        sequence = origin.settings_of(arm, continual.Sequence)
        recipe = origin.with_own_pace(arm, origin.plain(arm)).replace(on_reference=True)
        needs, count, stiffness = {"initial": origin.initial, "base": origin.base}, None, None
        if sequence.anchor == "frozen":
            needs["ranking"] = origin.scores(arm.score.name, arm)
            count = round(arm.rewind.rate * origin.architecture.weights)
        elif sequence.anchor == "ewc":
            needs["ranking"], stiffness = origin.scores("fisher", arm), sequence.stiffness
        model = origin.base
        for task in range(1, sequence.later_tasks + 1):
            learning = continual.LearnTask(recipe, task, count, stiffness)
            model = Stage("defended", learning, {**needs, "previous": model})
        latest = querying(model, continual.QueryLatestTask(sequence.later_tasks))
        return Arm(arm, origin, model, figures=(latest,), alters_reference=True)
