"""The closing output of a command."""

import io
import textwrap

import rich.box
import rich.console
import rich.table
from rich.text import Text

from entangle.report import cautions, sections, tables, verdict, wording
from entangle.results import Protected, Results

#: Paragraphs are wrapped at this width. A table's rows never are, so that `grep` finds them whole.
WIDTH = 88
_TABLE_WIDTH = 10_000
#: No borders but a line of hyphens under the header.
_HEADER_RULE = rich.box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)


def closing_text(results: Results) -> str:
    """The table and the verdict, as plain text that survives a pipe or a log."""
    said = verdict.verdict(results)
    blocks = [
        _aligned(tables.summary(results, brief=True))
        + "\nLeakage is the worst case over the attacks; brackets are 95% intervals."
    ]
    # Accuracy alone speaks for itself, unless one class dominates.
    if results.second_utility or wording.utility(results).measure.name != "accuracy":
        blocks += [_aligned(table) for table in [sections.utility(results)] if table.rows]
    optional = (
        sections.secrets,
        (sections.equal_utility if results.claims is None else sections.claims),
    )
    blocks += [_aligned(table) for section in optional if (table := section(results)).rows]
    paragraphs = [
        *(f"Warning: {doubt}" for doubt in said.doubts),
        " ".join([said.answer, *said.details]),
        verdict.leak_location(results),
        " ".join(cautions.cautions(results)),
    ]
    blocks += [textwrap.fill(text, WIDTH) for text in paragraphs if text]
    return "\n\n".join(blocks)


def protection_text(summary: Protected) -> str:
    """What `entangle protect` did, and the model's utility before and after, as plain text."""
    rows = []
    for key, change in summary.change.items():
        utility = wording.Utility(key)
        values = (utility.measure.value(when[key]) for when in (summary.before, summary.after))
        rows.append([utility.label, *values, utility.measure.change(change)])
    counts = ", ".join(f"{count:,} {name}" for name, count in summary.records.items())
    reset = f", which reset {summary.masked:,} of {summary.weights:,} weights"
    done = f"Applied {summary.arm}{reset if summary.masked else ''}. Records: {counts}."
    table = _aligned(tables.Table(["", "before", "after", "change"], rows))
    return f"{table}\n\n{textwrap.fill(' '.join([done, *summary.cautions]), WIDTH)}"


def _aligned(table: tables.Table) -> str:
    """Lays out a table. Cells are `Text`, so that brackets in a name are never read as markup."""
    layout = rich.table.Table(
        box=_HEADER_RULE, show_edge=False, padding=(0, 0, 0, 1), pad_edge=False
    )
    for position, title in enumerate(table.header):
        layout.add_column(Text(title), justify="right" if position else "left")
    for row in table.rows:
        layout.add_row(*map(Text, row))
    text = io.StringIO()
    rich.console.Console(
        file=text, width=_TABLE_WIDTH, force_terminal=False, force_jupyter=False
    ).print(layout)
    return text.getvalue().removesuffix("\n")
