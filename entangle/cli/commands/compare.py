"""`entangle compare`, which puts finished workdirs side by side."""

from collections.abc import Sequence

from entangle.cli.common import required_path
from entangle.cli.flags import define, parse
from entangle.report import comparison
from entangle.store import buckets
from entangle.study.publishing import compare


def command(arguments: Sequence[str]) -> bool:
    """entangle compare WORKDIR WORKDIR... --output=DIR

    Puts finished workdirs in one table and one report, DIR/report.html, and warns where their
    data or their audits differ. It trains nothing, and changes no workdir.
    """
    values = define(output=str)
    folders = [buckets.workdir(each) for each in parse(values, arguments, len(arguments))]
    output = required_path(values, "output")
    workdirs = compare(folders, output)
    print(f"{comparison.text(workdirs)}\n\nThe report is {output / 'report.html'}")
    return True
