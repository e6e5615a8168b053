"""The look that all plots share, and their way into a page."""

import base64
import contextlib
import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure as Canvas
from matplotlib.ticker import FuncFormatter, NullLocator

from entangle.report import wording
from entangle.results import ArmResult, Role, first_with_role
from entangle.stats.intervals import Interval

#: Okabe and Ito's palette, which color-blind readers can tell apart, and a few more.
_COLORS = ("#0072B2", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#7B52AB", "#8C6D31", "#999933")
ROLE_COLORS = {Role.BASELINE: "#333333", Role.CANDIDATE: "#D55E00"}
_MARKERS = "osD^vPX<>"
_STYLE: Any = {
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#ececec",
    "legend.frameon": False,
    "legend.fontsize": 9,
    "lines.markersize": 5,
    "svg.fonttype": "none",
    "svg.hashsalt": "entangle",
    "text.parse_math": False,  # A name with dollar signs is no formula.
}


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Applies the style without touching the user's own matplotlib settings."""
    with matplotlib.rc_context(_STYLE):
        yield


def panels(columns: int, rows: int = 1, height: float = 3.5) -> tuple[Canvas, list[Any]]:
    """A page-wide canvas and its axes."""
    canvas = Canvas(figsize=(9 if columns > 1 else 7, height * rows), layout="constrained")
    return canvas, list(canvas.subplots(rows, columns, squeeze=False).flat)


def styles(
    names: Sequence[str], arms: dict[str, ArmResult] | None = None
) -> dict[str, dict[str, str]]:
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


def unpack(intervals: Iterable[Interval | None], scale: float = 100) -> np.ndarray:
    """Values, lows and highs as the rows of an array, in percent by default.

    An unresolved interval becomes NaN, which is not drawn.
    """
    ends = [(each.value, each.low, each.high) if each else (np.nan,) * 3 for each in intervals]
    return scale * np.array(ends).T


def baseline_level(axes: Any, name: str, value: float) -> None:
    """Draws the baseline's value as a dotted line across a plot."""
    axes.axhline(value, color=ROLE_COLORS[Role.BASELINE], ls=":", label=name)


def crosses(axes: Any, xs: np.ndarray, ys: np.ndarray, **style: Any) -> None:
    """Points from `unpack`, with their intervals in both directions."""
    errors = {"xerr": abs(xs[1:] - xs[0]), "yerr": abs(ys[1:] - ys[0])}
    axes.errorbar(xs[0], ys[0], **errors, fmt="none", ecolor=style["color"], lw=0.8, alpha=0.45)
    axes.plot(xs[0], ys[0], lw=1.2 * (xs.shape[1] > 1), **style)


def band(axes: Any, xs: Sequence[float], ys: np.ndarray, **style: Any) -> None:
    """A line from `unpack`, with its interval shaded."""
    axes.fill_between(xs, ys[1], ys[2], color=style["color"], alpha=0.13, lw=0)
    axes.plot(xs, ys[0], lw=1.4, **style)


def log_axis(axis: Any, label: Any = wording.share) -> None:
    """Labels a logarithmic axis in plain text, by default as percentages."""
    axis.set_major_formatter(FuncFormatter(lambda value, _: label(value)))
    axis.set_minor_locator(NullLocator())  # Laying out minor ticks takes most of a plot's time.


def legend(canvas: Canvas, *, below: bool = False) -> None:
    """One legend for all panels, to their right or below them."""
    entries: dict[str, Any] = {}
    for axes in canvas.axes:
        # Matplotlib's own search for labels would drop a user's name that starts with "_".
        lines = {str(line.get_label()): line for line in axes.lines}
        entries |= {label: line for label, line in lines.items() if not label.startswith("_child")}
    place: Any = (
        {"loc": "outside lower center", "ncols": 4} if below else {"loc": "outside right upper"}
    )
    canvas.legend(list(entries.values()), list(entries), **place)


def data_uri(canvas: Canvas) -> str:
    """The canvas as a vector image that a reader can save from the page."""
    svg = io.BytesIO()
    canvas.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
