"""`entangle protect`, which defends one model."""

import contextlib
from collections.abc import Sequence

from entangle import files
from entangle.cli.common import required_path, use_compilation_cache
from entangle.cli.flags import define, flagged, parse_with_config
from entangle.release.protect import plan_protection, protect
from entangle.report import terminal
from entangle.settings.config import default_config


def command(arguments: Sequence[str]) -> bool:
    """entangle protect [--config=FILE] --output=DIR [--config.FIELD=VALUE ...]

    Defends one model whose training set is data.source, and writes it to a new folder to publish.
    It reports utility and leakage before and after.
      --checkpoint=PATH    the trained model, or a folder of steps; PATH#ema_params picks a part.
                           Without it, one is trained first
      --initial=PATH       the weights that its training started from, or seed:N, or fresh
      --held_out=SOURCE    records that it never trains on, or a share of the data to set aside
      --keep=DIR           a private folder for the undefended model, its start and the mask
      --arm=NAME           the arm to apply, by default the candidate, usually cwrf
      --without_members    data.source holds only non-members
    """
    texts = dict.fromkeys(("output", "checkpoint", "initial", "held_out", "arm", "keep"), str)
    values = define(**texts, without_members=bool)
    parse_with_config(values, arguments, default_config())
    output = required_path(values, "output")
    use_compilation_cache()
    held_out = values.held_out
    with contextlib.suppress(TypeError, ValueError):
        held_out = float(held_out)
    protection = plan_protection(
        values.config,
        flagged(values.config, arguments),
        arm=values.arm,
        held_out=held_out,
        checkpoint=values.checkpoint,
        initial=values.initial,
        without_members=values.without_members,
    )
    summary = protect(protection, output, files.local_path(values.keep) if values.keep else None)
    print(f"\n{terminal.protection_text(summary)}\n\nThe defended model is in {output}")
    return True
