"""The methods that train in another setting than one task in one place."""

from entangle.engine.stages import Stage
from entangle.errors import UsageError
from entangle.plan.arm import Arm, Method, Observer
from entangle.plan.base_model import BaseModel
from entangle.results import SERVER
from entangle.scenarios import continual, federated_server
from entangle.scenarios.federated import SHARDS, Federate, Federation
from entangle.settings.arms import ArmSettings
from entangle.tasks.readings import querying

_LOCAL_EPOCHS = 2


class Federated(Method):
    """Trains from θ₀ by federated averaging, and lets the server attack as well."""

    def plan(self, arm: ArmSettings, base_model: BaseModel) -> Arm:
        federation = base_model.settings_of(arm, Federation)
        self._check(arm, base_model, federation)
        recipe = base_model.with_own_pace(arm, base_model.plain(arm).replace(epochs=_LOCAL_EPOCHS))
        needs, count = {"initial": base_model.initial}, None
        if federation.coordinates == "chosen":
            needs["ranking"] = base_model.scores(arm.score.name, arm)
            count = round(arm.rewind.rate * base_model.architecture.weights)
        model = Stage("defended", Federate(recipe, federation, count), needs)
        watching = Observer(
            SERVER, querying(model, federated_server.ReadServer()), federated_server.ATTACKS
        )
        return Arm(arm, base_model, model, federation.guarantee(), observer=watching)

    def _check(self, arm: ArmSettings, base_model: BaseModel, federation: Federation) -> None:
        people = base_model.workload.data.people
        most = base_model.counts.members // SHARDS if people is None else len(people) // 2
        if federation.clients > most:
            raise UsageError(
                f"In arm {arm.name}, {federation.clients:,} clients would leave some with nothing "
                f"to train on. Set clients to at most {most:,}, or add records."
            )
        if federation.noise and "batch_stats" in base_model.architecture.shapes:
            raise UsageError(
                f"In arm {arm.name}, the clients would send BatchNorm's statistics without noise. "
                "Use GroupNorm (model.norm='group') or LayerNorm."
            )


class Continual(Method):
    """Trains the base model on later tasks. Arms that differ in their number share the stages."""

    def plan(self, arm: ArmSettings, base_model: BaseModel) -> Arm:
        sequence = base_model.settings_of(arm, continual.Sequence)
        recipe = base_model.with_own_pace(arm, base_model.plain(arm)).replace(on_reference=True)
        needs, count, stiffness = (
            {"initial": base_model.initial, "base": base_model.trained},
            None,
            None,
        )
        if sequence.anchor == "frozen":
            needs["ranking"] = base_model.scores(arm.score.name, arm)
            count = round(arm.rewind.rate * base_model.architecture.weights)
        elif sequence.anchor == "ewc":
            needs["ranking"], stiffness = base_model.scores("fisher", arm), sequence.stiffness
        model = base_model.trained
        for task in range(1, sequence.later_tasks + 1):
            learning = continual.LearnTask(recipe, task, count, stiffness)
            model = Stage("defended", learning, {**needs, "previous": model})
        latest = querying(model, continual.QueryLatestTask(sequence.later_tasks))
        return Arm(arm, base_model, model, figures=(latest,), alters_reference=True)
