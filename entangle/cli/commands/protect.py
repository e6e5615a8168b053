"""`entangle protect`, which defends one model."""

import contextlib
from collections.abc import Sequence

from entangle import files
from entangle.cli.common import prepare_jax, required_path
from entangle.cli.flags import define, flagged, parse_with_config
from entangle.errors import UsageError
from entangle.release.protect import plan_protection, protect
from entangle.report import terminal
from entangle.settings.config import default_config
from entangle.study.shadows import cost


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
      --shadows=none       train no shadows, without which the audit cannot say if it helped
      --dry_run            only say what the shadows would cost
      --without_members    data.source holds only non-members
    """
    texts = dict.fromkeys(
        ("output", "checkpoint", "initial", "held_out", "arm", "keep", "shadows"), str
    )
    values = define(**texts, without_members=bool, dry_run=bool)
    parse_with_config(values, arguments, default_config())
    output = required_path(values, "output")
    if values.shadows not in (None, "none"):
        raise UsageError("protect trains its own shadows. Leave --shadows out, or set it to none.")
    prepare_jax()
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
        shadows=not values.shadows,
    )
    if values.dry_run:
        print(cost(protection.shadows))
        return True
    summary = protect(protection, output, files.local_path(values.keep) if values.keep else None)
    print(f"\n{terminal.protection_text(summary)}\n\nThe defended model is in {output}")
    return True
