"""The look that all plots share, and their way into a page.

Each panel is a figure of its own, as wide as a paper's column and with its own legend. The page
and `figures/` show the same drawing.
Matplotlib is slow to import, so that waits until something is drawn.
"""

from __future__ import annotations

import base64
import contextlib
import io
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from entangle.measure.sweeps import main_series
from entangle.report import wording
from entangle.results import AUC, TPR_AT_1_PERCENT, ArmResult, Results, Role, first_with_role
from entangle.stats.intervals import Interval
from entangle.store.ownership import BLANK_SEAL

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.lines import Line2D

#: Okabe and Ito's palette, which color-blind readers can tell apart, and a few more.
_COLORS = (
    "#0072B2",
    "#009E73",
    "#CC79A7",
    "#E69F00",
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
#: They tell lines apart in gray.
_MARKERS = "osD^vPX<>"
#: The height of a panel's axes, in points.
_HEIGHT = 128
#: Without a date, the same results give the same files.
_METADATA = {
    "svg": {"Creator": BLANK_SEAL, "Date": None},
    "pdf": {"Creator": BLANK_SEAL, "CreationDate": None},
}
_STYLE: Any = {
    "font.size": 8,
    "font.family": ["sans-serif", "DejaVu Sans"],  # The second has more scripts.
    "font.sans-serif": ["Arial", "Helvetica", "Liberation Sans", "DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 8,
    "axes.titlepad": 4,
    "axes.labelsize": 8,
    "axes.linewidth": 0.6,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-99, 99),
    "axes.formatter.use_mathtext": False,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#ececec",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1,
    "lines.markersize": 3.5,
    **{f"{axis}tick.labelsize": 7 for axis in "xy"},
    **{f"{axis}tick.major.{key}": 2.5 for axis in "xy" for key in ("size", "pad")},
    **{f"{axis}tick.major.width": 0.6 for axis in "xy"},
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "savefig.bbox": "standard",
    "pdf.fonttype": 42,  # TrueType, since publishers refuse Type 3.
    "pdf.use14corefonts": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "entangle",
    "text.parse_math": False,  # A name with dollar signs is no formula.
}


class Key(NamedTuple):
    """One entry of a chart's legend."""

    label: str
    color: str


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
    """Rows on one scale, with a line at chance. A page draws it in HTML, so that names wrap.

    Attributes:
        axis: What the scale measures, for a figure that has no title.
    """

    title: str
    rows: list[Row]
    chance: float
    legend: tuple[Key, ...] = ()
    axis: str = ""
    chance_name: str = "guessing"

    @property
    def start(self) -> float:
        """The left end of the scale. An AUC's is a multiple of 10%, below all that is drawn."""
        lowest = min(self.chance, *(row.share.low for row in self.rows))
        return int(10 * lowest) / 10 if self.chance == GUESSING[AUC] else 0

    def place(self, share: float) -> float:
        """How far along the scale a share lies, in percent. The scale ends at 100%."""
        return round(100 * (share - self.start) / (1 - self.start), 2)


class Plot:
    """One or more panels that answer one question. Each line with a label is in its legend."""

    def __init__(self, panels: int = 1, height: float = _HEIGHT):
        from matplotlib.figure import Figure

        self._figures = [Figure() for _ in range(panels)]
        self._height = height
        self._saved: dict[tuple[int, str], bytes] = {}
        self.axes = [figure.add_axes((0, 0, 1, 1)) for figure in self._figures]
        for axes in self.axes:
            axes.locator_params(nbins=7, steps=[1, 2, 5, 10])

    @property
    def topics(self) -> list[str]:
        """What sets each panel apart: its title, or else the label of an axis."""
        texts = [(a.get_title("left"), a.get_ylabel(), a.get_xlabel()) for a in self.axes]
        telling = (each for each in zip(*texts, strict=True) if len(set(each)) > 1)
        return list(next(telling, [""] * len(texts)))

    def legend(self, panel: int = 0) -> dict[str, Line2D]:
        """A line for each label. Unlike matplotlib's, it keeps a name that starts with "_"."""
        lines = {str(line.get_label()): line for line in self.axes[panel].lines}
        return {label: line for label, line in lines.items() if not _is_unlabeled(label)}

    def saved(self, panel: int, kind: str) -> bytes:
        """A panel as a file of the kind `svg` or `pdf`. Nothing can be added to it afterward."""
        from entangle.report import layout

        if (panel, kind) not in self._saved:
            figure = self._figures[panel]
            file = io.BytesIO()
            with styled():
                if not any(done == panel for done, _ in self._saved):
                    layout.arrange(figure, self.axes[panel], self._height, self.legend(panel))
                figure.savefig(file, format=kind, metadata=_METADATA[kind])
            self._saved[panel, kind] = file.getvalue()
        return self._saved[panel, kind]

    def images(self) -> list[str]:
        """Each panel as a vector image in a data URI."""
        encoded = (base64.b64encode(self.saved(panel, "svg")) for panel in range(len(self.axes)))
        return [f"data:image/svg+xml;base64,{each.decode()}" for each in encoded]


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Applies the style without touching the user's own matplotlib settings."""
    import matplotlib

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # The text stays text, so in an SVG it is the viewer's fonts that must have its characters.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        yield


def styles(
    names: Sequence[str], arms: dict[str, ArmResult] | None = None
) -> dict[str, dict[str, Any]]:
    """A color and a marker for each name. The baseline and candidate of `arms` keep theirs."""
    fixed = {first_with_role(arms or {}, role): color for role, color in ROLE_COLORS.items()}
    others = [name for name in names if name not in fixed]
    return {
        name: {
            "color": fixed.get(name) or _COLORS[others.index(name) % len(_COLORS)],
            "marker": _MARKERS[position % len(_MARKERS)],
        }
        for position, name in enumerate(names)
    }


def arm_styles(results: Results) -> dict[str, dict[str, Any]]:
    """The style of each single arm and each series, which is the same throughout a page."""
    main = main_series(results)
    stand_in = {main: ArmResult(Role.CANDIDATE)} if main else {}
    return styles([*results.singles, *results.series], results.singles | stand_in)


def unpack(intervals: Iterable[Interval | None], scale: float = 100) -> np.ndarray:
    """Values, lows and highs as the rows of an array, in percent by default.

    An unresolved interval becomes NaN, which is not drawn.
    """
    ends = [(each.value, each.low, each.high) if each else (np.nan,) * 3 for each in intervals]
    return scale * np.array(ends).T


def band(axes: Axes, xs: Sequence[float], ys: np.ndarray, **style: Any) -> None:
    """A line from `unpack`, with its interval shaded."""
    axes.fill_between(xs, ys[1], ys[2], color=style["color"], alpha=0.13, lw=0)
    if len(xs) == 1:  # A band needs two points.
        axes.vlines(xs, ys[1], ys[2], style["color"])
    axes.plot(xs, ys[0], lw=1.2, **style)


def log_axis(axis: Axis, label: Callable[[float], str] = wording.share) -> None:
    """Labels a logarithmic axis in plain text, by default as percentages."""
    from matplotlib.ticker import FixedLocator, LogLocator

    if not isinstance(axis.get_major_locator(), FixedLocator):
        axis.set_major_locator(LogLocator(numticks=7))
    axis.set_major_formatter(lambda value, _: label(value))
    axis.set_ticks([], minor=True)  # Laying out minor ticks takes most of a plot's time.


def categories(axes: Axes, names: Sequence[str]) -> None:
    """Names the places 0, 1, 2 and so on across a panel, each within its share of the width."""
    from entangle.report import layout

    room = 0.75 * layout.WIDTH / max(len(names), 1)
    axes.set_xticks(range(len(names)), [layout.wrapped(name, room) for name in names])
    axes.set_xlim(-0.5, max(len(names), 1) - 0.5)
    axes.grid(axis="x", visible=False)


def _is_unlabeled(label: str) -> bool:
    """Whether matplotlib made the label up."""
    return label == "_nolegend_" or (label.startswith("_child") and label[6:].isdecimal())
