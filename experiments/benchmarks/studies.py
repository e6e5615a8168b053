"""Whole studies, as a user runs them."""

import collections
import tempfile
import time
from pathlib import Path
from unittest import mock

from timing import python, timed

#: Its beginning, its steps and its end.
_PROGRAMS_A_LOOP = 3


def run() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for label in ("cold", "unchanged rerun"):
            found = python(
                "-m", "entangle", "run", f"--workdir={folder}/run", ENTANGLE_CACHE=f"{folder}/cache"
            )
            print(
                f"quick start, {label}: {found.seconds:.1f} s, {found.gigabytes:.2f} GB", flush=True
            )
        _sweep(Path(folder) / "run")


def _sweep(workdir: Path) -> None:
    """Adds eight rates to the quick start's workdir, where its base models and scores are."""
    from entangle.configs import quickstart, sweep

    import entangle
    from entangle import rewinding
    from entangle.engine import devices
    from entangle.engine.fleet import Fleet
    from entangle.measure.findings import measure
    from entangle.measure.trial import Trial
    from entangle.store.blocks import Store
    from entangle.study import resources
    from entangle.study.run import checked_plan

    devices.use_cores()
    config = quickstart.get_config()
    config.audit.clean_utility = False  # It would count more fine-tuning as part of the audit.
    config.arms = {
        "first": entangle.arm("rewind", rate=0.5),
        "sweep": entangle.arm("rewind", rate=sweep.RATES),
    }
    study, seconds, run = checked_plan(config), collections.Counter(), Fleet.run
    fleet = resources.build_fleet(study, resources.Layout.fit(study))
    trial = Trial(study, Store(workdir / "store"), fleet, study.models, selecting=False)
    first, *rates = study.arms

    def clocked(self: Fleet, procedure: object, stream: str, *arguments: object) -> object:
        started, result = time.perf_counter(), run(self, procedure, stream, *arguments)
        seconds[stream] += time.perf_counter() - started
        return result

    traced = mock.patch.object(
        rewinding.Rewind, "loop", autospec=True, side_effect=rewinding.Rewind.loop
    )
    with traced as traces:
        compiling, _ = timed(lambda: trial.executor.complete(trial.goals([first])))
        with mock.patch.object(Fleet, "run", clocked):
            stored, _ = timed(
                lambda: trial.executor.complete([(n, study.arms[n].model) for n in rates])
            )
            alone = seconds["defended"]
            audited, _ = timed(lambda: measure(trial.evidence(rates)))
    print(
        f"{len(rates)} rates: {traces.call_count // _PROGRAMS_A_LOOP} compilation "
        f"({compiling:.1f} s with its arm). Fine-tuning {alone:.2f} s; "
        f"with checkpoints {stored / alone:.2f}×; "
        f"with the audit too {(stored + audited) / alone:.2f}×"
    )
