"""The closing output of a command."""

import io
import textwrap
from collections.abc import Iterable

import rich.box
import rich.console
import rich.table
from rich.text import Text

from entangle.measure.assessment import assess, judge_protection
from entangle.report import advice, cautions, recovery, tables, verdict, wording
from entangle.report.additions import NONE, Additions
from entangle.report.wording import Table
from entangle.results import (
    AUC,
    CLEAN,
    PEOPLE,
    RECORDS,
    TPR_AT_1_PERCENT,
    Figures,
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


def closing_text(results: Results, additions: Additions = NONE) -> str:
    """The table and the verdict, as plain text that survives a pipe or a log."""
    assessment = assess(results)
    further = [tables.secrets(results), tables.entanglement(results), tables.equal_utility(results)]
    further += [recovery.attributes(results), recovery.extraction(results)]
    # Accuracy alone speaks for itself, unless one class dominates.
    if results.second_utility or wording.utility(results).measure.name != "accuracy":
        further.insert(0, tables.utility(results))
    if assessment.nearest:  # The user must choose, and the arms in between may serve best.
        further.append(tables.candidates(results))
    answer, details = verdict.verdict(assessment, additions)
    notes = cautions.cautions(assessment, additions)
    if results.audit.one_model:
        notes += cautions.of_one_model(results.audit.one_model)
    action = advice.advice(assessment, additions).action
    paragraphs = [
        *(f"Warning: {doubt}" for doubt in cautions.doubts(assessment)),
        f"{verdict.subject(assessment, additions)} {action}".strip(),
        " ".join([answer, *details]),
        " ".join([*recovery.findings(assessment), recovery.about_columns(results)]).strip(),
        verdict.leak_location(results),
        " ".join(notes),
        cautions.not_tested(assessment),
    ]
    own = additions.answer.section.table if additions.answer else None
    main = aligned(own or tables.summary(results, additions, brief=True))
    key = "Leakage is the worst case over the attacks; brackets are 95% intervals."
    key = "\n".join([key, *textwrap.wrap(wording.pooled_seeds(results), WIDTH)])
    return f"{main}\n{key}\n\n{blocks([*further, *additions.tables], paragraphs)}"


def protection_text(summary: Protected) -> str:
    """What `entangle protect` did, and the model's figures before and after, as plain text."""
    rows = []
    for key, change in summary.change.items():
        utility = wording.Utility(key)
        values = (utility.measure.value(when[key]) for when in (summary.before, summary.after))
        rows.append([utility.label, *values, utility.measure.change(change)])
    counts = ", ".join(f"{count:,} {name}" for name, count in summary.records.items())
    how = ""
    if summary.masked:
        how = f", which reset {summary.masked:,} of {summary.weights:,} weights"
    elif "directions" in summary.settings:
        how = f", which kept {summary.settings['directions']:,} directions (rewind.directions)"
    paragraphs = [f"Applied {summary.arm}{how}. Records: {counts}.", verdict.price(summary)]
    leakage = summary.leakage
    if leakage:
        *_, blindness = judge_protection(leakage)
        for label, group, metric in _leakage_rows(leakage.after):
            rates = leakage.before[group], leakage.after[group]
            values = (wording.percent(each[metric]) for each in rates)
            moved = "not determined" if blindness else wording.points(leakage.change[group][metric])
            rows.append([label, *values, moved])
        for column, by_value in leakage.by_column.items():
            for value, (before, after) in by_value.items():
                aucs = wording.percent(before.auc), wording.percent(after.auc)
                rows.append([f"attack AUC where {column} is {value}, %", *aucs, ""])
        earlier, later = (
            recovery.labeled(
                {key: pair[version] for key, pair in leakage.attributes.items()},
                {key: pair[version] for key, pair in leakage.extraction.items()},
            )
            for version in range(2)
        )
        rows += [[label, earlier[label], later[label], ""] for label in earlier]
        paragraphs += [
            verdict.of_protection(leakage),
            " ".join(cautions.of_one_model(leakage.audit)),
        ]
    table = Table(["", "before", "after", "change"], rows)
    return blocks([table], [*paragraphs, " ".join(summary.cautions)])


def shipment_text(summary: Shipped) -> str:
    """What `entangle ship` trained, beside the models that the study audited, as plain text."""
    columns = {"audited models": summary.audited, "this model": summary.measured}
    # A search keeps these figures only for its baseline and its choice.
    shown = {title: figures for title, figures in columns.items() if figures and figures.worst}
    opening = f"This model was trained by the recipe of the arm {summary.arm}."
    if summary.audit:
        opening += (
            f" It was tested on {summary.audit.non_members:,} held-out records, and attacked on "
            f"those and {summary.audit.members:,} of its own. Leakage is the worst case over the "
            "attacks, and brackets are 95% intervals."
        )
    paragraphs = [
        opening,
        " ".join(["How it differs from the audited models:", *summary.differences]),
        " ".join(cautions.of_one_model(summary.audit)) if summary.audit else "",
        " ".join(summary.cautions),
    ]
    return blocks([Table(["", *shown], _side_by_side(list(shown.values())))], paragraphs)


def private_shipment_text(arm: str, notes: list[str]) -> str:
    """What the folder of a model with an ε may say about it, as plain text."""
    opening = (
        f"This model was trained by the recipe of the arm {arm}, with differential privacy. Its "
        "exact sizes and measured figures would give away more than that allows, so they stay in "
        "the workdir of its study."
    )
    return blocks([], [opening, *notes])


def _side_by_side(columns: list[Figures]) -> list[list[str]]:
    """A row for each figure of the first column."""
    if not columns:
        return []
    rows = [["training records", *(f"{each.records:,}" for each in columns)]]
    for key in columns[0].utility:
        if key.startswith("test_"):
            utility = wording.Utility(key)
            # The shipped model saw no canaries, so the study's models without them are its match.
            unseen = key.replace("test_", "unseen_")
            keys = CLEAN + unseen, unseen, CLEAN + key, key
            values = (next(filter(None, map(each.utility.get, keys)), None) for each in columns)
            rows.append([utility.label, *map(utility.measure.value, values)])
    for label, group, metric in _leakage_rows(columns[0].worst):
        rates = (each.worst[group][metric] if group in each.worst else None for each in columns)
        rows.append([label, *map(wording.percent, rates)])
    highest = [each.worst_subgroup_auc for each in columns]
    if any(highest):
        rows.append(["attack AUC in the worst group %", *map(wording.percent, highest)])
    recovered = [recovery.labeled(each.attributes, each.extraction) for each in columns]
    for label in recovered[0]:
        rows.append([label, *(own.get(label, wording.UNRESOLVED) for own in recovered)])
    return rows


def _leakage_rows(worst: dict[str, Rates]) -> list[tuple[str, str, str]]:
    """The label, group and metric of each figure of leakage that one model's table shows."""
    rows = [
        ("attack AUC %", RECORDS, AUC),
        ("attack TPR at 1% FPR, %", RECORDS, TPR_AT_1_PERCENT),
        ("attack AUC by person %", PEOPLE, AUC),
    ]
    return [row for row in rows if row[1] in worst and worst[row[1]][row[2]]]


def blocks(shown: Iterable[Table], paragraphs: Iterable[str]) -> str:
    """The tables that have rows, and then the paragraphs. No name or number is ever broken."""
    wrapper = textwrap.TextWrapper(WIDTH, break_on_hyphens=False, break_long_words=False)
    laid_out = [aligned(table) for table in shown if table.rows]
    return "\n\n".join([*laid_out, *(wrapper.fill(text) for text in paragraphs if text)])


def aligned(table: Table) -> str:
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
