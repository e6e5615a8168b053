"""Studies beside the main one: federated and continual learning, forgetting, and the claims.

Shared code reaches them only through the names here. A scenario can add methods, further stages and
results, and its own labels, tables and sections of the report.
"""

from collections.abc import Mapping

from entangle.engine.fleet import Fleet
from entangle.engine.stages import Stage
from entangle.measure.findings import Findings
from entangle.plan.arm import Method
from entangle.plan.plan import Hooks, Plan
from entangle.report.additions import Additions
from entangle.results import Results, as_json
from entangle.scenarios import (
    claims,
    claims_report,
    continual,
    federated,
    federated_server,
    forgetting,
    forgetting_records,
    forgetting_report,
)
from entangle.scenarios.mask_stability import StabilityPlan
from entangle.settings.config import Settings
from entangle.store.blocks import Store
from entangle.tasks.utility import ACCURACY

#: Further procedures for `entangle.arm`.
METHODS: dict[str, Method] = {
    "federated": federated.Federated(),
    "continual": continual.Continual(),
    "del": forgetting.Localized(),
}
HOOKS = Hooks(METHODS, forgetting_records.marked, forgetting.observers)


def judges_claims(plan: Plan) -> bool:
    """Whether a study asks for the paper's claims."""
    # They are in terms of accuracy, so other tasks never read that field.
    can_judge = plan.task.utilities[0] is ACCURACY and plan.budget is None
    return can_judge and plan.settings.audit.claims


def is_extended(plan: Plan) -> bool:
    """Whether a study asks for further stages. Call it before unused settings are refused."""
    return judges_claims(plan) and plan.settings.audit.questions


def require_releasable(settings: Settings) -> None:
    """Refuses a config whose recipes cannot make, or stand in for, one model to release."""
    forgetting_records.require_none(settings)


def conclude(findings: Findings, plan: Plan) -> Findings:
    """Adds the comparisons that no arm's role calls for, to a seed's findings or to pooled ones."""
    findings = forgetting_report.with_comparisons(findings)
    results = findings.results
    if not (judges_claims(plan) and results.entanglement):
        return findings
    added: dict[str, Mapping[str, object]] = {
        "claims": claims.judge(results, findings.measured),
        "rivals": claims.rivals(results, findings.measured),
    }
    as_stored = {key: {n: as_json(each) for n, each in own.items()} for key, own in added.items()}
    return findings.with_results(scenarios=results.scenarios | as_stored)


def pending(plan: Plan, store: Store, fleet: Fleet) -> list[tuple[Stage, int]]:
    """As `Executor.pending`, for the stages that only `extend` needs."""
    return StabilityPlan(plan).pending(store, fleet) if is_extended(plan) else []


def extend(findings: Findings, plan: Plan, store: Store, fleet: Fleet) -> Findings:
    """Adds the further results that a study asks for. They need its weights to be inspected."""
    results = findings.results
    if not (is_extended(plan) and results.entanglement):
        return findings
    questions = as_json(StabilityPlan(plan).measure(store, fleet))
    return findings.with_results(scenarios=results.scenarios | {"questions": questions})


def additions(results: Results) -> Additions:
    """What all scenarios add to the report on some results."""
    of_server = federated_server.additions(results)
    of_forgetting = forgetting_report.additions(results)
    return claims_report.additions(results) | of_server | continual.ADDITIONS | of_forgetting
