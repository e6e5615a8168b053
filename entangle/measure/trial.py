"""The evidence of a study: some arms, trained and queried on one set of models."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import cast

import numpy as np

from entangle.attacks import suite
from entangle.attacks.design import membership_of
from entangle.attacks.signals import SPAN, Signals
from entangle.audit import splits
from entangle.audit.attributes import answers_in
from entangle.audit.leakage import Auditor
from entangle.engine.fleet import Fleet
from entangle.engine.stages import Stage, in_order
from entangle.measure.evidence import ArmEvidence, Evidence, Records, Viewpoint, summarize
from entangle.plan.arm import Arm, Observer
from entangle.plan.plan import Plan
from entangle.results import CANARIES, CLEAN, RECORDS, REFERENCE, ArmResult, AuditSummary
from entangle.stats.intervals import Estimate
from entangle.store.blocks import Store
from entangle.store.executor import Executor
from entangle.tasks.readings import Read
from entangle.tasks.utility import UNSEEN, Sample, estimates


class Trial:
    """All its arms share the models' splits and the resamples, so their differences are paired."""

    def __init__(self, plan: Plan, store: Store, fleet: Fleet, models: range, selecting: bool):
        """With `selecting`, no attack sees the test set."""
        self._plan = plan
        self._selecting = selecting
        self.executor = Executor(store, fleet, models)
        design = plan.design(models)
        groups = {RECORDS: plan.splits.is_ordinary, CANARIES: plan.splits.is_canary}
        columns = {name: values[plan.splits.pool] for name, values in plan.task.subgroups.items()}
        self.auditor = Auditor(design, groups, plan.assignment.seed, plan.resamples, columns)
        self._reference_auditor = self._auditor_of_reference(models)

    def goals(self, names: list[str]) -> list[tuple[str, Stage]]:
        """Lists the stages that these arms need for their figures, each with a label."""
        plan = self._plan
        own = [(name, stage) for name in names for stage in plan.stages_of(name)]
        twins = [(f"{n} without canaries", s) for n in names for s in plan.clean_queries.get(n, ())]
        return own + twins

    def train(self, names: list[str]) -> dict[str, ArmResult]:
        """Computes what these arms lack, and returns each one's result without figures."""
        self.executor.complete(self.goals(names))
        described = {}
        for name in names:
            arm = self._plan.arms[name]
            # A further figure can be undefined, as a correlation is, and the arm still sound.
            needed = [stage for _, stage in self.goals([name]) if stage not in arm.figures]
            described[name] = self._describe(arm, needed)
        return described

    def evidence(self, names: list[str]) -> Evidence:
        """Trains these arms, and returns all that there is to measure."""
        plan = self._plan
        arms = self.train(names)
        dataset = plan.task.dataset
        pool = plan.splits.pool
        twins = splits.has_twin(plan.task.contents)
        data = dataclasses.replace(
            summarize(plan.task, plan.source, self.auditor, plan.notices),
            kind=plan.task.kind,
            records=len(dataset.labels),
            shape=list(dataset.inputs.shape[1:]),
            reference=len(plan.splits.reference),
            test=len(plan.splits.test),
            canaries=int(plan.splits.is_canary.sum()),
            duplicates=int(twins.sum()),
        )
        attacks, skipped = plan.attacks_for(plan.design(plan.models))
        audit = AuditSummary(
            models=len(plan.models),
            targets=len(plan.models),
            paired=True,
            weights=plan.base_model.architecture.weights if plan.has_networks(plan.arms) else None,
            attacks=list(attacks),
            skipped=skipped,
            resamples=plan.resamples,
            candidates=plan.readings.candidates,
            max_auc=plan.max_auc,
            sensitive={column.name: column.guessing for column in plan.readings.sensitive},
        )
        is_stratified = plan.task.strata is not None and plan.settings.data.stratify
        records = Records(
            rows=dataset.rows[pool],
            ids=None if dataset.ids is None else dataset.ids[pool],
            labels=plan.task.captions(pool),
            is_canary=plan.splits.is_canary,
            has_twin=twins[pool],
            people=None if dataset.people is None else dataset.people[pool],
            has_own_order=is_stratified or dataset.people is not None or plan.splits.forgotten > 0,
            is_forgotten=plan.splits.is_forgotten if plan.splits.forgotten else None,
        )
        sample = plan.readings.constant(self.auditor)
        samples = {"test": sample} if sample else {}
        measured = [name for name in arms if not arms[name].error]
        if sample and measured and plan.judges_unseen:
            unseen = plan.readings.constant(self.auditor, self.unseen(measured[0]))
            samples[UNSEEN] = cast(Sample, unseen)
        constant = plan.task.utility(samples)
        return Evidence(
            data, audit, records, self.auditor, arms, self.observe, plan.judged, constant
        )

    def observe(self, name: str) -> ArmEvidence:
        """Reads what a trained arm's models gave."""
        plan = self._plan
        arm = plan.arms[name]
        read = plan.readings.read(arm.model, self.executor.results)
        signals = plan.readings.signals(arm.model, read, selecting=self._selecting)
        usable = suite.applicable(plan.attacks_for(self.auditor.design)[0], signals.extras)
        hidden = set() if plan.readings.start_is_public(arm.model) else {SPAN}
        attacks = suite.applicable(usable, signals.extras.keys() - hidden)
        reports_start = SPAN in suite.signals_for(usable) and not self._selecting
        utility = self._utility(read, clean=False)
        if name in plan.clean_queries:
            utility |= self._utility(self._joined(plan.clean_queries[name]), clean=True)
        utility |= {key: self.auditor.mean(v) for key, v in self._joined(arm.figures).items()}
        # ε is bounded for every arm, if any arm has a guarantee to compare it with.
        deltas = [other.guarantee.delta for other in plan.arms.values() if other.guarantee]
        return ArmEvidence(
            attacker=Viewpoint(self.auditor, signals, attacks),
            utility=utility,
            learned=plan.readings.learned(read, self.auditor),
            with_start=usable if reports_start else None,
            others=tuple(self._other_attackers(arm, read, signals, attacks)),
            delta=arm.guarantee.delta if arm.guarantee else max(deltas, default=None),
            attributes=()
            if self._selecting
            else answers_in(signals.extras, plan.readings.sensitive),
        )

    def utility(
        self, names: Iterable[str]
    ) -> tuple[dict[str, ArmResult], dict[str, dict[str, Estimate]]]:
        """Trains some arms, and measures utility alone. With no attack, two models are enough."""
        plan = self._plan
        goals = {name: self._utility_stages(name) for name in names}
        self.executor.complete([(name, stage) for name in goals for stage in goals[name]])
        described = {name: self._describe(plan.arms[name], goals[name]) for name in goals}
        utility = {
            name: self._utility(self._joined(stages), clean=name in plan.clean_queries)
            for name, stages in goals.items()
            if not described[name].error
        }
        return described, utility

    def unseen(self, name: str) -> Sample:
        """Returns what a trained arm's models gave on the records that they did not train on."""
        read = self._joined(self._utility_stages(name))
        clean = name in self._plan.clean_queries
        return self._plan.readings.unseen(
            read, self.auditor, selecting=self._selecting, clean=clean
        )

    def _utility_stages(self, name: str) -> list[Stage]:
        plan = self._plan
        return plan.clean_queries.get(name) or plan.readings.utility_stages(plan.arms[name].model)

    def _auditor_of_reference(self, models: range) -> Auditor | None:
        assignment = self._plan.assignment
        if not assignment.audited:
            return None
        is_used = assignment.known(np.array(models))[:, : assignment.audited]
        design = membership_of(is_used, self.auditor.design.limit, assignment.audited_people)
        if not design.paired:  # With very few records, two pairs can draw the same half.
            return None
        everything = {REFERENCE: np.ones(assignment.audited, bool)}
        return Auditor(design, everything, assignment.seed, self._plan.resamples)

    def _other_attackers(
        self, arm: Arm, read: Read, signals: Signals, attacks: suite.Attacks
    ) -> Iterator[Viewpoint]:
        plan = self._plan
        if arm.trains_on_reference and not arm.alters_reference and self._reference_auditor:
            of_reference = plan.readings.reference_signals(signals, read)
            usable = suite.applicable(attacks, of_reference.extras)
            if usable:
                yield Viewpoint(self._reference_auditor, of_reference, usable)
        viewpoints = (self._viewpoint(observer, signals) for observer in arm.observers)
        yield from (viewpoint for viewpoint in viewpoints if viewpoint.attacks)

    def _viewpoint(self, observer: Observer, signals: Signals) -> Viewpoint:
        plan = self._plan
        if observer.model:
            read = plan.readings.read(observer.model, self.executor.results)
            signals = plan.readings.signals(observer.model, read, selecting=self._selecting)
        if observer.signals:
            extras = signals.extras | self.executor.results(observer.signals)
            signals = dataclasses.replace(signals, extras=extras)
        whole = self.auditor.design
        rows = observer.reads
        design = membership_of(whole.is_member[:, rows], whole.limit, self.auditor.people_of(rows))
        attacks = observer.attacks or plan.attacks_for(whole)[0]
        usable, _ = suite.feasible(attacks, design, signals.extras)
        records = plan.splits.is_ordinary if observer.records is None else observer.records
        auditor = Auditor(
            design,
            {observer.group: records[rows]},
            plan.assignment.seed,
            plan.resamples,
            people_group=observer.people_group,
            is_two_sided=observer.is_two_sided,
        )
        named = {observer.prefix + name: attack for name, attack in usable.items()}
        return Viewpoint(auditor, signals.of_records(rows), named)

    def _describe(self, arm: Arm, goals: list[Stage]) -> ArmResult:
        settings = arm.settings
        stages = in_order([arm.model])
        passes = sum(stage.procedure.passes() for stage in stages)
        later = [s.procedure.passes() for s in stages if s.workload.data.withdrawn is not None]
        return ArmResult(
            role=settings.role,
            settings=settings.used,
            checkpoints=f"store/{arm.model.key}" if arm.has_weights else None,
            signals=f"store/{self._plan.readings.stages(arm.model)[0].key}",
            cost_epochs=passes if arm.recipe else None,
            forgetting_epochs=sum(later) if arm.recipe and later else None,
            series=settings.series if settings.point else None,
            point=settings.point,
            trains_on_reference=arm.trains_on_reference,
            privacy=arm.guarantee,
            error=self._failure(arm, goals),
        )

    def _failure(self, arm: Arm, goals: list[Stage]) -> str | None:
        name = arm.settings.name
        cause = self.executor.failure(goals)
        if cause:
            return f"Arm {name} has no figures: {cause} Its finished models are kept."
        divergence = self.executor.divergence(goals)
        if not divergence:
            return None
        stage, models = divergence
        noun = "models" if len(models) > 1 else "model"
        where = f" in {noun} {', '.join(map(str, models))}"
        # Finite weights can still be too large to query.
        culprit = arm.model if stage.kind == "signals" else stage
        return f"Arm {name} has no figures: {culprit.explain_nan(where)}"

    def _joined(self, stages: Iterable[Stage]) -> Read:
        return {name: v for stage in stages for name, v in self.executor.results(stage).items()}

    def _utility(self, read: Read, *, clean: bool) -> dict[str, Estimate]:
        readings = self._plan.readings
        figures = readings.utility(read, self.auditor, clean=clean)
        if self._plan.judges_unseen:
            unseen = readings.unseen(read, self.auditor, selecting=self._selecting, clean=clean)
            wanted = self._plan.utilities if self._selecting else readings.task.utilities
            figures |= estimates(UNSEEN, unseen, wanted)
        prefix = CLEAN if clean else ""
        return {prefix + name: estimate for name, estimate in figures.items()}
