"""The closing output of a command."""

import textwrap

from entangle.report import tables, verdict
from entangle.report.findings import Results

WIDTH = 88


def closing_text(results: Results) -> str:
    """The table and the verdict, as plain text that survives a pipe or a log."""
    said = verdict.verdict(results)
    blocks = [
        _aligned(tables.summary(results, brief=True))
        + "\nLeakage is the worst case over the attacks; brackets are 95% intervals."
    ]
    paragraphs = [
        " ".join([said.answer, *said.details]),
        verdict.whereabouts(results),
        " ".join(verdict.cautions(results)),
    ]
    blocks += [textwrap.fill(text, WIDTH) for text in paragraphs if text]
    return "\n\n".join(blocks)


def _aligned(table: tables.Table) -> str:
    widths = [max(map(len, column)) for column in zip(table.header, *table.rows, strict=True)]
    lines = [table.header, ["-" * width for width in widths], *table.rows]
    return "\n".join(
        "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
        for first, *rest in lines
    )
