"""The closing output of a command."""

import io
import textwrap
from collections.abc import Iterable

import rich.box
import rich.console
import rich.table
from rich.text import Text

from entangle.report import cautions, one_model, scenario_tables, sections, tables, verdict, wording
from entangle.results import (
    AUC,
    CLEAN,
    PEOPLE,
    RECORDS,
    TPR_AT_1_PERCENT,
    Protected,
    Rates,
    Results,
    Shipped,
)

#: Paragraphs are wrapped at this width. A table's rows never are, so that `grep` finds them whole.
WIDTH = 88
_TABLE_WIDTH = 10_000
#: No borders but a line of hyphens under the header.
_HEADER_RULE = rich.box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)


def closing_text(results: Results) -> str:
    """The table and the verdict, as plain text that survives a pipe or a log."""
    said = verdict.verdict(results)
    main = aligned(tables.summary(results, brief=True))
    # Accuracy alone speaks for itself, unless one class dominates.
    is_plain = not results.second_utility and wording.utility(results).measure.name == "accuracy"
    optional = (
        *[sections.utility] * (not is_plain),
        sections.secrets,
        scenario_tables.server,
        scenario_tables.entanglement,
        (sections.equal_utility if results.claims is None else sections.claims),
    )
    further = [table for section in optional if (table := section(results)).rows]
    paragraphs = [
        *(f"Warning: {doubt}" for doubt in said.doubts),
        " ".join([said.answer, *said.details]),
        verdict.leak_location(results),
        " ".join(cautions.cautions(results)),
    ]
    key = "Leakage is the worst case over the attacks; brackets are 95% intervals."
    return f"{main}\n{key}\n\n{_blocks(further, paragraphs)}"


def protection_text(summary: Protected) -> str:
    """What `entangle protect` did, and the model's figures before and after, as plain text."""
    rows = []
    for key, change in summary.change.items():
        utility = wording.Utility(key)
        values = (utility.measure.value(when[key]) for when in (summary.before, summary.after))
        rows.append([utility.label, *values, utility.measure.change(change)])
    counts = ", ".join(f"{count:,} {name}" for name, count in summary.records.items())
    reset = f", which reset {summary.masked:,} of {summary.weights:,} weights"
    paragraphs = [f"Applied {summary.arm}{reset if summary.masked else ''}. Records: {counts}."]
    if found := summary.leakage:
        for label, group, metric in _leakage_rows(found.after):
            values = (wording.percent(when[group][metric]) for when in (found.before, found.after))
            rows.append([label, *values, wording.points(found.change[group][metric])])
        paragraphs += [one_model.outcome(found), " ".join(one_model.notes(found.audit))]
    table = tables.Table(["", "before", "after", "change"], rows)
    return _blocks([table], [*paragraphs, " ".join(summary.cautions)])


def shipment_text(summary: Shipped) -> str:
    """What `entangle ship` trained, beside the models that the study audited, as plain text."""
    columns = {"audited models": summary.audited, "this model": summary.measured}
    # A search keeps these figures only for its baseline and its choice.
    shown = {title: found for title, found in columns.items() if found and found.worst}
    rows = [["training records", *(f"{found.records:,}" for found in shown.values())]]
    for first in [*shown.values()][:1]:
        for key in (key for key in first.utility if key.startswith("test_")):
            utility = wording.Utility(key)
            # The shipped model saw no canaries, so the study's models without them are its match.
            values = (f.utility.get(CLEAN + key, f.utility.get(key)) for f in shown.values())
            rows.append([utility.label, *map(utility.measure.value, values)])
        for label, group, metric in _leakage_rows(first.worst):
            rates = (f.worst[group][metric] if group in f.worst else None for f in shown.values())
            rows.append([label, *map(wording.percent, rates)])
    opening = f"This model was trained by the recipe of the arm {summary.arm}."
    if summary.audit:
        opening += (
            f" It was tested on {summary.audit.non_members:,} held-out records. Leakage is the "
            "worst case over the attacks, and brackets are 95% intervals."
        )
    paragraphs = [
        opening,
        " ".join(["How it differs from the audited models:", *summary.differences]),
        " ".join(one_model.notes(summary.audit)) if summary.audit else "",
        " ".join(summary.cautions),
    ]
    return _blocks([tables.Table(["", *shown], rows)] * bool(shown), paragraphs)


def private_shipment_text(arm: str, notes: list[str]) -> str:
    """What the folder of a model with an ε may say about it, as plain text."""
    opening = (
        f"This model was trained by the recipe of the arm {arm}, with differential privacy. Its "
        "exact sizes and measured figures would give away more than that allows, so they stay in "
        "the workdir of its study."
    )
    return _blocks([], [opening, *notes])


def _leakage_rows(worst: dict[str, Rates]) -> list[tuple[str, str, str]]:
    """The label, group and metric of each figure of leakage that one model's table shows."""
    rows = [
        ("attack AUC %", RECORDS, AUC),
        ("attack TPR at 1% FPR, %", RECORDS, TPR_AT_1_PERCENT),
        ("attack AUC by person %", PEOPLE, AUC),
    ]
    return [row for row in rows if row[1] in worst and worst[row[1]][row[2]]]


def _blocks(shown: list[tables.Table], paragraphs: Iterable[str | None]) -> str:
    wrapped = (textwrap.fill(text, WIDTH, break_on_hyphens=False) for text in paragraphs if text)
    return "\n\n".join([*map(aligned, shown), *wrapped])


def aligned(table: tables.Table) -> str:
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
