"""`entangle check`, which holds a finished audit to limits on leakage."""

from collections.abc import Sequence

from entangle.cli.flags import define, parse
from entangle.errors import UsageError
from entangle.measure.gate import ADVANTAGE, EXTRACTED, check
from entangle.report.gate import text
from entangle.results import AUC, TPR_AT_1_PERCENT
from entangle.store import buckets, erasures, workdir

NOT_SHOWN = 3
#: For each flag, its metric and a usual limit.
_LIMITS = {
    "max_auc": (AUC, 0.6),
    "max_tpr": (TPR_AT_1_PERCENT, 0.05),
    "max_advantage": (ADVANTAGE, 0.05),
    "max_extraction": (EXTRACTED, 0.01),
}


def command(arguments: Sequence[str]) -> int:
    """entangle check WORKDIR --max_auc=0.6 [--max_tpr=0.05] [--arm=NAME]

    Exits 0 if the audit was not blind, and the upper bound of the worst case is under the limit
    for every group that it measured. Otherwise it exits 3, and says why. It changes no workdir.
      --max_auc=SHARE           the limit on the AUC, where guessing gives 0.5
      --max_tpr=SHARE           the limit on the TPR at 1% FPR, where guessing gives 0.01
      --max_advantage=SHARE     the limit on each sensitive column's advantage, where 0 is no leak
      --max_extraction=SHARE    the limit on the share of the members' texts that come out
      --arm=NAME                a study's arm, by default the shipped, the chosen or the only one
    """
    values = define(**dict.fromkeys(_LIMITS, float), arm=str)
    folders = parse(values, arguments, positional=1)
    limits = {}
    for flag, (metric, usual) in _LIMITS.items():
        limit = values[flag].value
        if limit is None:
            continue
        if not 0 < limit < 1:
            raise UsageError(
                f"--{flag}={limit:g} is no limit. Give a share above 0 and below 1, such as "
                f"--{flag}={usual} for {usual:.0%}."
            )
        limits[metric] = limit
    if not (folders and limits):
        missing = "A limit" if folders else "The workdir"
        raise UsageError(f"{missing} is missing. Run: entangle check WORKDIR --max_auc=0.6")
    folder = buckets.workdir(folders[0])
    if erasures.receipts(folder):
        folder = erasures.current_study(folder)
        print(f"People were erased, so this checks the study of the remaining records, {folder}\n")
    gate = check(workdir.read(folder).results, limits, values.arm)
    print(text(gate))
    return 0 if gate.passes else NOT_SHOWN
