"""`entangle forget`, which ships a study's recipe again without some people."""

from collections.abc import Sequence

from entangle.cli.common import prepare_jax, required_path
from entangle.cli.flags import define, flagged, parse_with_config, peek
from entangle.errors import UsageError
from entangle.release import forget
from entangle.release.purge import purge
from entangle.report import terminal
from entangle.settings.config import default_config


def command(arguments: Sequence[str]) -> bool:
    """entangle forget WORKDIR --ids=FILE --output=DIR [--purge] [--arm=NAME]

    Trains the shipped recipe again without some people, with no new search, and writes the model
    to a new folder. A receipt goes into the workdir.
      --ids=FILE           one id on each line, as in data.group, or else as in records.csv
      --purge              also removes from the workdir and the cache all that was computed from
                           them, the first study included. By itself, it purges earlier erasures.
      --arm=NAME           the arm, by default the one that was last shipped, or the search's choice
      --config=FILE        the study's config, if the arm has code of your own
      --config.data.id=NAME        the column that names the records, if the study set none
      --config.data.source=PATH    the study's data, if it has moved
    """
    values = define(ids=str, output=str, arm=str, purge=bool)
    folders = parse_with_config(values, arguments, default_config(), positional=1)
    if not folders:
        raise UsageError(
            "The workdir is missing. Run: entangle forget WORKDIR --ids=FILE --output=DIR"
        )
    folder = forget.local_workdir(folders[0])
    flags = flagged(values.config, arguments)
    code = values.config if peek(arguments, "config") else None
    if not values.purge or values.ids or values.output or values.arm or flags or code:
        ids = required_path(values, "ids")
        output = required_path(values, "output")
        prepare_jax()
        shipment = forget.forget(folder, ids, output, code, flags, arm=values.arm)
        print(f"\n{terminal.shipment_text(shipment.summary)}\n\nThe new model is in {output}.")
    left = purge(folder) if values.purge else None
    print(forget.receipt_text(folder, left))
    return True
