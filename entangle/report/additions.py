"""What a scenario adds to a report. The renderers take this value, and know no scenario by name."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

from entangle.report.canvas import Plot
from entangle.report.wording import GROUPS, Group, Table


class Section(NamedTuple):
    """A part of `report.html`: a heading, and any of a table, a note and a plot.

    Attributes:
        draw: Makes the plot. Only the page calls it.
        is_nested: Whether it belongs to the section before it.
        name: What its plot's files are called, if not after the title.
    """

    title: str
    table: Table | None = None
    note: str = ""
    draw: Callable[[], Plot | None] | None = None
    caption: str = ""
    is_nested: bool = False
    name: str = ""


class Answer(NamedTuple):
    """The answer to a scenario's own question, which takes the place of the usual verdict.

    It goes into the summary too, and so must quote no data.

    Attributes:
        subject: The sentence on what was judged.
        action: What to do.
        reasons: The sentences that back it.
        section: The figures that it rests on.
        scope: The sentence on what the report's usual figures are then about.
    """

    subject: str
    action: str
    reasons: list[str]
    section: Section
    scope: str


@dataclasses.dataclass(frozen=True)
class Additions:
    """The labels and the parts that some scenarios add to the report on one study.

    Attributes:
        groups: The words for further groups in an arm's `worst`.
        figures: The names of further shares in an arm's `utility`.
        procedures: What an arm with each further procedure does, in plain words.
        tables: The tables for the terminal.
        cautions: What a reader must keep in mind.
        plotted: The series that the sections plot, which the shared plots then leave out.
    """

    groups: Mapping[str, Group] = dataclasses.field(default_factory=dict)
    figures: Mapping[str, str] = dataclasses.field(default_factory=dict)
    procedures: Mapping[str, str] = dataclasses.field(default_factory=dict)
    tables: tuple[Table, ...] = ()
    sections: tuple[Section, ...] = ()
    cautions: tuple[str, ...] = ()
    plotted: frozenset[str] = frozenset()
    answer: Answer | None = None

    def __or__(self, other: "Additions") -> "Additions":
        return Additions(
            {**self.groups, **other.groups},
            {**self.figures, **other.figures},
            {**self.procedures, **other.procedures},
            self.tables + other.tables,
            self.sections + other.sections,
            self.cautions + other.cautions,
            self.plotted | other.plotted,
            self.answer or other.answer,
        )

    def group(self, key: str) -> Group:
        """The words for any group of records. One that has none goes by its key."""
        return GROUPS.get(key) or self.groups.get(key) or Group(key, f"{key} {{}}")


NONE = Additions()
