"""Runs every attack on a sample of a study's pool, where all of it would take too long.

    python experiments/attack_sample.py WORKDIR SEED RECORDS ARM [ARM ...]

It shows what the probes and the attacks on the weights add to those that the study ran.
"""

import dataclasses
import sys
from pathlib import Path

import numpy as np

from entangle.audit.leakage import worst_of
from entangle.audit.splits import Assignment
from entangle.engine.fleet import Fleet
from entangle.engine.stages import Stage
from entangle.measure.trial import Trial
from entangle.plan.plan import Plan
from entangle.report import wording
from entangle.results import AUC, KNOWN_START, RECORDS
from entangle.store import workdir
from entangle.store.base import MemoryStore
from entangle.store.blocks import Store
from entangle.study.run import checked_plan


@dataclasses.dataclass(frozen=True)
class Sampled(Assignment):
    """The first records of a pool of `whole`, which is in a random order."""

    whole: int = 0

    def members(self, models: np.ndarray) -> np.ndarray:
        dealt = Assignment(self.seed, self.whole, self.reference, self.validation)
        return dealt.members(models)[:, : self.pool]


def trial_on_sample(plan: Plan, store: Store, records: int, name: str) -> Trial:
    """Returns a trial that has an arm's stored models, and queries them on fewer records."""
    splits = plan.splits
    splits = dataclasses.replace(
        splits, pool=splits.pool[:records], is_canary=splits.is_canary[:records]
    )
    dealt = plan.assignment
    sampled = Sampled(dealt.seed, records, dealt.reference, dealt.validation, whole=dealt.pool)
    readings = plan.task.readings(splits, sampled, plan.settings.audit)
    arm = plan.arms[name]
    workload = dataclasses.replace(arm.model.workload, data=readings.data)
    initial = dataclasses.replace(arm.base_model.initial, starts=workload)
    model = Stage(arm.model.kind, arm.model.procedure, {"initial": initial})
    memory = MemoryStore()
    for stored, stage in (arm.base_model.initial, initial), (arm.model, model):
        memory.save(stage, list(plan.models), store.load(stored, list(plan.models)))
    arms = {name: dataclasses.replace(arm, model=model)}
    plan = dataclasses.replace(
        plan, splits=splits, assignment=sampled, readings=readings, arms=arms
    )
    # A fleet needs equally many members in each model, though no query reads who they are.
    even = Assignment(dealt.seed, records, dealt.reference, dealt.validation)
    fleet = Fleet(even, workload.network, workload.data, 1, 1)
    return Trial(plan, memory, fleet, plan.models, selecting=False)


def main(folder: str, seed: str, records: str, *names: str) -> None:
    config = workdir.read(Path(folder)).config
    ran = config.audit.attacks
    config.audit.attacks = None
    config.seed = int(seed)
    plan = checked_plan(config)
    store = Store(Path(folder) / "store", read_only=True)
    print("arm | the study's attacks | every attack | gain | with θ₀ too")
    for name in names:
        evidence = trial_on_sample(plan, store, int(records), name).observe(name)
        auditor, signals, attacks = evidence.attacker
        leakage = auditor.leakage(signals, attacks, with_start=evidence.with_start)
        before = worst_of([leakage[RECORDS].attacks[attack] for attack in ran])[AUC]
        after, known = (leakage[group].worst[AUC] for group in (RECORDS, KNOWN_START))
        aucs = [wording.percent(auc.interval()) for auc in (before, after, known)]
        gain = wording.points((after - before).interval())
        print(name, *aucs[:2], gain, aucs[2], sep=" | ", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
