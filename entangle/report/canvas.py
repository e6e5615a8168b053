"""The look that all plots share, and their way into a page.

Each panel is an image of its own, so that panels stack on a narrow screen. The legend is left to
the page, where a name of any length and in any script is laid out by the browser.
Matplotlib is slow to import, so that waits until something is drawn.
"""

from __future__ import annotations

import base64
import contextlib
import io
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from entangle.report import wording
from entangle.results import AUC, TPR_AT_1_PERCENT, ArmResult, Results, Role, first_with_role
from entangle.stats.intervals import Interval

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

#: Okabe and Ito's palette, which color-blind readers can tell apart, and a few more.
_COLORS = (
    "#0072B2",
    "#009E73",
    "#E69F00",
    "#CC79A7",
    "#56B4E9",
    "#7B52AB",
    "#8C6D31",
    "#999933",
    "#882255",
    "#44AA99",
    "#332288",
    "#999999",
)
GUESSING = {AUC: 0.5, TPR_AT_1_PERCENT: 0.01}
ROLE_COLORS = {Role.BASELINE: "#333333", Role.CANDIDATE: "#D55E00"}
#: Matplotlib's markers, each with the character that stands for it in a legend.
_MARKERS = dict(zip("osD^vPX<>", "●■◆▲▼✚✖◄►", strict=True))
_DASHES = {"-": "solid", "--": "dashed", ":": "dotted"}
#: A panel's size in inches, and its axes' place in it. Fixed margins spare a pass of layout.
_PANEL = 4.4, 3.3
_AXES = 0.165, 0.15, 0.79, 0.76
_STYLE: Any = {
    "font.size": 10,
    "font.sans-serif": ["Arial", "Helvetica", "Liberation Sans", "DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#ececec",
    "lines.markersize": 5,
    "svg.fonttype": "none",
    "svg.hashsalt": "entangle",
    "text.parse_math": False,  # A name with dollar signs is no formula.
}


class Key(NamedTuple):
    """One entry of a legend.

    Attributes:
        symbol: The marker as a character, or empty.
        line: The line's style in CSS, or `none`.
    """

    label: str
    color: str
    symbol: str = ""
    line: str = "none"


class Row(NamedTuple):
    """A share with its interval.

    Attributes:
        text: What stands beside it, if not the share itself.
        continued: Whether it belongs to the label above it.
    """

    label: str
    share: Interval
    color: str
    text: str = ""
    continued: bool = False


class Chart(NamedTuple):
    """Rows on one scale, with a line at chance. It is drawn in HTML, so that long names wrap."""

    title: str
    rows: list[Row]
    chance: float
    legend: tuple[Key, ...] = ()

    @property
    def start(self) -> float:
        """The left end of the scale. An AUC's is a multiple of 10%, below all that is drawn."""
        lowest = min(self.chance, *(row.share.low for row in self.rows))
        return int(10 * lowest) / 10 if self.chance == GUESSING[AUC] else 0

    def place(self, share: float) -> float:
        """How far along the scale a share lies, in percent. The scale ends at 100%."""
        return round(100 * (share - self.start) / (1 - self.start), 2)


class Plot:
    """One or more panels that answer one question, and share a legend."""

    def __init__(self, panels: int = 1):
        from matplotlib.figure import Figure

        self._figures = [Figure(figsize=_PANEL) for _ in range(panels)]
        self.axes = [figure.add_axes(_AXES) for figure in self._figures]

    def legend(self) -> list[Key]:
        """An entry for each label. Unlike matplotlib's, it keeps a name that starts with "_"."""
        lines = {str(line.get_label()): line for axes in self.axes for line in axes.lines}
        return [_key(label, line) for label, line in lines.items() if not _is_unlabeled(label)]

    def images(self) -> list[str]:
        """Each panel as a vector image in a data URI."""
        with styled(), warnings.catch_warnings():
            # The text stays text, so it is the browser's fonts that must have its characters.
            warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
            return [_data_uri(figure) for figure in self._figures]


def styled() -> contextlib.AbstractContextManager[None]:
    """Applies the style without touching the user's own matplotlib settings."""
    import matplotlib

    return matplotlib.rc_context(_STYLE)


def styles(
    names: Sequence[str], arms: dict[str, ArmResult] | None = None
) -> dict[str, dict[str, str]]:
    """A color and a marker for each name. The baseline and candidate of `arms` keep theirs."""
    fixed = {first_with_role(arms or {}, role): color for role, color in ROLE_COLORS.items()}
    others = [name for name in names if name not in fixed]
    return {
        name: {
            "color": fixed.get(name) or _COLORS[others.index(name) % len(_COLORS)],
            "marker": list(_MARKERS)[position % len(_MARKERS)],
        }
        for position, name in enumerate(names)
    }


def arm_styles(results: Results) -> dict[str, dict[str, str]]:
    """The style of each single arm and each series, which is the same throughout a page."""
    return styles([*results.singles, *results.series], results.singles)


def unpack(intervals: Iterable[Interval | None], scale: float = 100) -> np.ndarray:
    """Values, lows and highs as the rows of an array, in percent by default.

    An unresolved interval becomes NaN, which is not drawn.
    """
    ends = [(each.value, each.low, each.high) if each else (np.nan,) * 3 for each in intervals]
    return scale * np.array(ends).T


def band(axes: Axes, xs: Sequence[float], ys: np.ndarray, **style: Any) -> None:
    """A line from `unpack`, with its interval shaded."""
    axes.fill_between(xs, ys[1], ys[2], color=style["color"], alpha=0.13, lw=0)
    axes.plot(xs, ys[0], lw=1.4, **style)


def log_axis(axis: Axis, label: Callable[[float], str] = wording.share) -> None:
    """Labels a logarithmic axis in plain text, by default as percentages."""
    axis.set_major_formatter(lambda value, _: label(value))
    axis.set_ticks([], minor=True)  # Laying out minor ticks takes most of a plot's time.


def _is_unlabeled(label: str) -> bool:
    """Whether matplotlib made the label up."""
    return label == "_nolegend_" or (label.startswith("_child") and label[6:].isdecimal())


def _key(label: str, line: Line2D) -> Key:
    from matplotlib.colors import to_hex

    symbol = (
        "○" if line.get_markerfacecolor() == "none" else _MARKERS.get(str(line.get_marker()), "")
    )
    dashes = _DASHES.get(str(line.get_linestyle()), "none") if line.get_linewidth() else "none"
    return Key(label, to_hex(line.get_color()), symbol, dashes)


def _data_uri(figure: Figure) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
