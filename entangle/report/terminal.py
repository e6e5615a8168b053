"""The closing output of a command."""

import textwrap

from entangle.report import cautions, sections, tables, verdict, wording
from entangle.report.findings import Results

WIDTH = 88


def closing_text(results: Results) -> str:
    """The table and the verdict, as plain text that survives a pipe or a log."""
    said = verdict.verdict(results)
    blocks = [
        _aligned(tables.summary(results, brief=True))
        + "\nLeakage is the worst case over the attacks; brackets are 95% intervals."
    ]
    optional = sections.secrets, sections.claims if "claims" in results else sections.equal_utility
    blocks += [_aligned(table) for section in optional if (table := section(results)).rows]
    paragraphs = [
        *(f"Warning: {doubt}" for doubt in said.doubts),
        " ".join([said.answer, *said.details]),
        verdict.leak_location(results),
        " ".join(cautions.cautions(results)),
    ]
    blocks += [textwrap.fill(text, WIDTH) for text in paragraphs if text]
    return "\n\n".join(blocks)


def protection_text(summary: Results) -> str:
    """What `entangle protect` did, and utility before and after."""
    rows = []
    for key, change in summary["change"].items():
        part, _, measure = key.partition("_")
        utility = wording.UTILITIES[f"test_{measure}"]
        values = (utility.value(summary[when][key]) for when in ("before", "after"))
        rows.append([utility.label.replace("test", part), *values, utility.change(change)])
    counts = ", ".join(f"{count:,} {name}" for name, count in summary["records"].items())
    reset = f", which reset {summary['masked']:,} of {summary['weights']:,} weights"
    done = f"Applied {summary['arm']}{reset if summary['masked'] else ''}. Records: {counts}."
    table = _aligned(tables.Table(["", "before", "after", "change"], rows))
    return f"{table}\n\n{textwrap.fill(' '.join([done, *summary['cautions']]), WIDTH)}"


def _aligned(table: tables.Table) -> str:
    widths = [max(map(len, column)) for column in zip(table.header, *table.rows, strict=True)]
    lines = [table.header, ["-" * width for width in widths], *table.rows]
    return "\n".join(
        "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
        for first, *rest in lines
    )
