"""`entangle audit`, which audits models that were trained anywhere."""

import time
from collections.abc import Sequence

from entangle import api, files
from entangle.cli.commands.run import close
from entangle.cli.common import prepare_jax, required
from entangle.cli.flags import define, flagged, parse_with_config, peek
from entangle.errors import UsageError
from entangle.release.audit import plan_audit
from entangle.results import Results
from entangle.settings.config import default_config
from entangle.store import buckets
from entangle.study.shadows import cost

_OF_OUTPUTS = "attacks", "values", "target"
_OF_A_MODEL = "members", "non_members", "shadows", "arm", "initial"


def command(arguments: Sequence[str]) -> bool:
    """entangle audit OUTPUTS.npz --workdir=DIR [--attacks=NAME,NAME] [--values=KIND]
    entangle audit MODEL --workdir=DIR [--members=SOURCE] [--non_members=SOURCE] [--config=FILE]

    The first form audits models that were trained anywhere. The file holds logits [models,
    records, classes], labels [records] and membership [models, records], and may hold inputs
    [records, ...], groups [records] that name people, population_logits and population_labels,
    and each model's classes. A regression has predictions [models, records] and targets in place
    of the first two.
      --values=KIND           whether it holds logits or probabilities, where that is not clear
      --target=INDEX          attack only this model, with the others as its shadows
    The second audits one model: a folder from ship or protect, or a checkpoint with its config.
    It first trains audit.models shadows by the model's recipe, and resumes those in the workdir.
      --members=SOURCE        records that it trained on; a shipped model knows its own
      --non_members=SOURCE    like records that it never trained on
      --initial=PATH          a checkpoint's initial weights, or seed:N, unless those stay secret
      --module=PACKAGE:NAME   your own Flax module, as model.module names it
      --dry_run               only say what the shadows would cost
      --shadows=none          train none, so that a leak can be found but never ruled out
      --shadows=WORKDIR       take the models of a study of the same recipe
      --arm=NAME              that study's arm, by default the model's own or the search's choice
    """
    started = time.monotonic()
    texts = dict.fromkeys(("workdir", "module", *_OF_OUTPUTS, *_OF_A_MODEL), str)
    values = define(**texts | {"target": int}, dry_run=bool)
    sources = parse_with_config(values, arguments, default_config(), positional=1)
    if not sources:
        raise UsageError(
            "The outputs file or the model is missing. Run: entangle audit OUTPUTS.npz "
            "--workdir=DIR"
        )
    folder = buckets.workdir(required(values, "workdir"))
    given = values.flag_values_dict()
    config = values.config if peek(arguments, "config") else None
    fields = flagged(values.config, arguments)
    fields |= {"model.module": values.module} if values.module else {}
    is_model = (
        any(map(given.get, (*_OF_A_MODEL, "dry_run"))) or files.local_path(sources[0]).is_dir()
    )
    if not is_model:
        if config or fields:
            raise UsageError(
                "An audit of outputs takes no config. Leave that out, or to audit a checkpoint, "
                "pass its --non_members."
            )
        options = {name: given[name] for name in _OF_OUTPUTS}
        results = api.audit_outputs(sources[0], workdir=folder, **options)
        return close(Results.from_json(results), folder, started)
    for stray in (name for name in _OF_OUTPUTS if given[name] is not None):
        raise UsageError(f"--{stray} is for a file of outputs, and not for a model. Leave it out.")
    prepare_jax()
    options = {name: given[name] for name in _OF_A_MODEL}
    options["shadows"] = False if values.shadows == "none" else values.shadows
    audit = plan_audit(sources[0], config, fields, **options)
    if values.dry_run:
        print(cost(audit.shadows))
        return True
    return close(audit.run(folder), folder, started)
