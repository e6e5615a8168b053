"""`entangle audit`, which audits models that were trained anywhere."""

import time
from collections.abc import Sequence
from typing import cast

from entangle.cli.common import close, required_path
from entangle.cli.flags import define, parse
from entangle.errors import UsageError
from entangle.results import Results
from entangle.study import api


def command(arguments: Sequence[str]) -> bool:
    """entangle audit OUTPUTS.npz --workdir=DIR [--attacks=NAME,NAME] [--values=KIND]

    Audits models that were trained anywhere. The file holds logits [models, records, classes],
    labels [records] and membership [models, records], and may hold inputs [records, ...],
    groups [records] that name people, population_logits and population_labels, and each model's
    classes. A regression has predictions [models, records] and targets in place of the first two.
      --values=KIND    whether it holds logits or probabilities, where that is not clear
    """
    started, values = time.monotonic(), define(workdir=str, attacks=str, values=str)
    sources = parse(values, arguments, positional=1)
    if not sources:
        raise UsageError(
            "The outputs file is missing. Run: entangle audit OUTPUTS.npz --workdir=DIR"
        )
    folder = required_path(values, "workdir")
    kind = cast(str | None, values["values"].value)
    results = api.audit_outputs(sources[0], attacks=values.attacks, values=kind, workdir=folder)
    return close(Results.from_json(results), folder, started)
