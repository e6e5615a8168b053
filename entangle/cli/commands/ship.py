"""`entangle ship`, which trains the model to ship by a study's recipe."""

import shlex
from collections.abc import Sequence

from entangle.cli.common import required_path, use_compilation_cache
from entangle.cli.flags import define, flagged, parse_with_config, peek
from entangle.errors import UsageError
from entangle.release.ship import DEFAULT_HELD_OUT, ship_and_record
from entangle.report import terminal
from entangle.settings.config import default_config
from entangle.store import buckets
from entangle.study.finished import reopen


def command(arguments: Sequence[str]) -> bool:
    """entangle ship WORKDIR --output=DIR [--arm=NAME] [--held_out=SHARE]

    Trains one model on a finished study's data, by the recipe that the study audited. It audits
    that model too, and writes it to a new folder for `entangle predict`. The workdir's summary
    then shows its figures.
      --arm=NAME           the arm, by default the one that the search chose
      --held_out=SHARE     how much of the study's pool to keep for testing it; 0.2 by default
      --config=FILE        the study's config, if the arm has code of your own
      --config.data.source=PATH    the study's data, if it has moved
    """
    values = define(output=str, arm=str, held_out=float)
    folders = parse_with_config(values, arguments, default_config(), positional=1)
    if not folders:
        raise UsageError("The workdir is missing. Run: entangle ship WORKDIR --output=DIR")
    folder = buckets.workdir(folders[0])
    output = required_path(values, "output")
    code = values.config if peek(arguments, "config") else None
    use_compilation_cache()
    study = reopen(folder, code, flagged(values.config, arguments), arm=values.arm)
    if not study.arm.has_weights:
        raise UsageError(
            f"The arm {study.arm.settings.name} is an outside estimator, which only Python can "
            f"hand back. Use: entangle.ship({str(folder)!r}, {str(output)!r}, config).estimator"
        )
    held_out = DEFAULT_HELD_OUT if values.held_out is None else values.held_out
    shipment = ship_and_record(study, output, held_out)
    print(f"\n{terminal.shipment_text(shipment.summary)}\n")
    own = study.arm.settings.model.module
    flag = f" --module={own if isinstance(own, str) else 'PACKAGE:NAME'}" if own else ""
    print(f"The model is in {output}. Use it with:")
    print(f"  entangle predict {shlex.quote(str(output))} ROWS --output=FILE{flag}")
    return True
