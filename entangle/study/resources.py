"""Estimates the memory, disk and time that a study takes, and fits it to the machine."""

import dataclasses
import functools
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

import jax
import numpy as np

from entangle import procedures
from entangle.attacks import suite
from entangle.attacks.signals import Signals
from entangle.audit.leakage import Auditor
from entangle.audit.queries import QueryLogits
from entangle.data.limits import require_memory
from entangle.engine import devices, hosts
from entangle.engine.fleet import Fleet
from entangle.engine.stages import Stage, in_order
from entangle.errors import UsageError
from entangle.measure.evidence import attack_bytes
from entangle.models.network import FIXED
from entangle.numerics import trees
from entangle.plan.plan import Plan
from entangle.results import RECORDS
from entangle.store.executor import work

#: Copies of the weights while one model is fine-tuned: θ₀, θ, scores, the gradient, the results,
#: and the weights and the optimizer's moments both before and after a chunk.
_COPIES_ON_DEVICE = 12
#: Copies on the host, for a group: the stages that later ones need, and one being written.
_COPIES_ON_HOST = 7
#: JAX, the compiler and the plots.
_FIXED_BYTES = 900 * 2**20
#: On CPU a larger group saves only a little storing, and loses more when interrupted.
_MOST_A_CPU_DEVICE = 4


@dataclasses.dataclass(frozen=True)
class Layout:
    """How many devices each host uses, how many models each takes, and the host's peak memory."""

    devices: int
    per_device: int
    memory: int

    @classmethod
    def fit(cls, plan: Plan) -> "Layout":
        """The largest groups that free memory allows. Raises if the study cannot fit."""
        settings = plan.settings
        on_cpu = jax.default_backend() == "cpu"
        base_models = [plan.base_model, *(arm.base_model for arm in plan.arms.values())]
        models = [base_model.architecture for base_model in base_models]
        model = max(models, key=lambda each: trees.size(each.shapes))
        weights = 4 * trees.size(model.shapes)
        data = _bytes((plan.readings.data, model.pretrained))
        activations = max(each.activations * (not each.network.takes_features) for each in models)
        # Arms share their frozen arrays, and on CPU so do the devices.
        shared_arrays = jax.tree.leaves([each.network.frozen for each in models])
        frozen = _bytes({id(array): array for array in shared_arrays})
        batches = [arm.recipe.batch_size for arm in plan.arms.values() if arm.recipe]
        scored = 2 * min(settings.values["score.batch_size"], plan.assignment.pool // 2)
        stages = in_order(stage for name in plan.arms for stage in plan.stages_of(name))
        at_once = max(stage.procedure.models_at_once() for stage in stages)
        largest = min(max(at_once * max(batches, default=0), scored), plan.assignment.pool)
        each = at_once * _COPIES_ON_DEVICE * weights + data + 4 * activations * largest
        on_host = (_COPIES_ON_HOST + max(s.procedure.models_kept() for s in stages)) * weights
        own_models = math.ceil(len(plan.models) / hosts.count())
        count = min(settings.run.devices or own_models, jax.local_device_count(), own_models)
        free = devices.free_memory()
        if on_cpu:
            shared = free * jax.local_device_count()
            count = max(min(count, shared // (each + on_host)), 1)
            most = min((shared // count - each) // (2 * on_host), _MOST_A_CPU_DEVICE)
        else:
            most = (free - data - frozen) // each
        share = math.ceil(own_models / count)
        even = math.ceil(share / math.ceil(share / max(most, 1)))
        per_device = settings.run.models_per_device or even
        # Hosts must agree on the groups, though their free memory differs.
        count, per_device = np.min(hosts.gather([count, per_device]), axis=0).tolist()
        training = count * (on_cpu * each + hosts.count() * per_device * on_host)
        records = sum(map(trees.length, plan.readings.data[:3]))
        attacking = attack_bytes(len(plan.models), records, plan.attacks)
        own = sorted({name for stage in stages for name in stage.procedure.memory_settings()})
        lower = ", ".join([*own, "the batch sizes", "the model's size"])
        remedy = f"Lower {lower} or run.models_per_device."
        require_memory(training, f"Training {model.weights:,} weights", remedy)
        what = f"Attacking {len(plan.models):,} models on {records:,} records"
        require_memory(attacking, what, "Lower audit.models or data.pool, or set audit.attacks.")
        what = f"Drawing {plan.resamples:,} resamples of {records:,} records"
        require_memory(8 * plan.resamples * records, what, "Lower audit.resamples.")
        held = _FIXED_BYTES + plan.task.dataset.inputs.nbytes + 2 * data + frozen
        return cls(count, per_device, held + max(training, attacking))


def build_fleet(plan: Plan, layout: Layout) -> Fleet:
    """Puts the plan's models on this host's devices."""
    shared = plan.base_model.initial.workload
    return Fleet(
        plan.assignment,
        shared.network,
        shared.data,
        layout.devices,
        layout.per_device,
        plan.splits.is_canary,
    )


def probe(plan: Plan, fleet: Fleet) -> Callable[[int], object]:
    """A function that trains one group of base models for some epochs, and keeps nothing."""
    models = np.arange(fleet.group_size)
    earlier = {"initial": fleet.run(plan.base_model.initial.procedure, "initial", models, {})}
    recipe = plan.base_model.recipe
    return lambda epochs: fleet.run(
        procedures.Train(recipe.replace(epochs=epochs)), "base", models, earlier
    )


def disk_bytes(plan: Plan, pending: list[tuple[Stage, int]]) -> int:
    """What some stages will store, each for some number of models."""
    signals = 24 * sum(map(trees.length, plan.readings.data[:3]))
    logits = 4 * (plan.assignment.pool + plan.assignment.reference) * plan.task.outputs

    def size(stage: Stage, models: int) -> int:
        if not stage.holds_weights:
            kept = 4 * stage.procedure.models_kept() * trees.size(stage.workload.shapes["params"])
            own = logits if isinstance(stage.procedure, QueryLogits) else signals
            return models * (kept or own)
        shapes = stage.workload.shapes
        is_shared = stage.workload.data.pretrained is not None
        frozen = trees.size(shapes.get(FIXED))
        copies = 0 if stage.needs else 1 if is_shared else models
        return 4 * (models * (trees.size(shapes) - frozen) + copies * frozen)

    return sum(size(stage, models) for stage, models in pending)


def require_disk(folder: Path, needed: int) -> None:
    """Refuses a study that would fill the disk."""
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise UsageError(
            f"The study will store about {in_words(needed)}, and {folder} has {in_words(free)} "
            "free. Free some space, choose another --workdir, or lower audit.models."
        )


def in_words(size: float) -> str:
    """`340 MiB`, `1.2 GiB`."""
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"


def _bytes(arrays: object) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(arrays))


#: The trial of the attacks takes only so many records that it has at most this many scores.
_MOST_SCORES = 2**19


def of_stages(plan: Plan, fleet: Fleet, pending: list[tuple[Stage, int]]) -> float:
    """Times a compilation and an epoch, and scales them to the pending stages."""
    if not pending:
        return 0.0
    train = probe(plan, fleet)
    # With no epochs, only the beginning and the end of the loop are compiled and run.
    cold_ends, ends, cold_epoch, warm_epoch = (
        _seconds(functools.partial(train, epochs)) for epochs in (0, 0, 1, 1)
    )
    compilation = max(cold_ends - ends + cold_epoch - warm_epoch, 0)
    epoch = max(warm_epoch - ends, warm_epoch / 2) / fleet.group_size
    programs = {(jax.tree.structure(stage.procedure), *stage.needs) for stage, _ in pending}
    return compilation * len(programs) + epoch * sum(work(s) * models for s, models in pending)


def of_attacks(plan: Plan, models: range) -> float:
    """Times the built-in attacks on one arm's worth of random signals."""
    rng = np.random.RandomState(0)
    records = plan.assignment.pool
    rows = np.arange(min(records, max(_MOST_SCORES // len(models), 2)))
    design = plan.design(models)
    attacks = {n: a for n, a in plan.attacks_for(design)[0].items() if n in suite.ATTACKS}

    def noise() -> np.ndarray:
        return rng.standard_normal((len(models), len(rows), 1))

    labels = plan.readings.classes("pool")[rows]
    extras = {name: noise() for name in sorted(suite.signals_for(attacks))}
    signals = Signals(noise(), labels, noise(), labels, extras, noise()[0])
    columns = {name: values[plan.splits.pool[rows]] for name, values in plan.task.subgroups.items()}
    design = design.among(np.arange(len(models)), rows)
    everything = np.ones(len(rows), bool)
    auditor = Auditor(design, {RECORDS: everything}, 0, plan.resamples, columns)
    return _seconds(lambda: auditor.leakage(signals, attacks)) * records / len(rows)


def _seconds(function: Callable[[], object]) -> float:
    started = perf_counter()
    function()
    return perf_counter() - started
