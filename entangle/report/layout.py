"""Fits a panel's labels and legend into the width of a paper's column.

It measures each text once, which takes far less time than one of matplotlib's layout engines.
Lengths are in points.
"""

import functools
import itertools
import math
import re

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.text import Annotation, Text
from matplotlib.textpath import text_to_path
from matplotlib.ticker import FixedFormatter, FixedLocator
from matplotlib.transforms import Affine2D, Bbox

_POINTS = 72
WIDTH = 3.3 * _POINTS
LABEL_SIZE = 8
SMALL_SIZE = 7
#: The height of a line of text, of either size.
LINE = 9.5
_MARGIN = 3
#: The room that a tick takes between the axes and its label.
_TICK = 5
_HANDLE = 20
_GAP = 9
#: A label avoids so many spots between two points of a line.
_SAMPLES = 12


def arrange(figure: Figure, axes: Axes, height: float, legend: dict[str, Line2D]) -> None:
    """Sizes a figure around axes of some height, with its legend below them."""
    _, names = _ticks(axes.yaxis)
    up = wrapped(axes.get_ylabel(), height, LABEL_SIZE)
    before_label = _TICK + max(map(_width, names), default=0) + _MARGIN
    left = _MARGIN + _height(up) + before_label
    places, names = _ticks(axes.xaxis)
    # How far across the axes each tick lies. The last label may reach past them.
    shares = (axes.transScale + axes.transLimits).transform([(x, 1) for x in places or [1]])[:, 0]
    overhang = _width(names[-1]) / 2 - (1 - shares[-1]) * WIDTH / 2 if names else 0
    width = WIDTH - left - _MARGIN - max(overhang, _MARGIN)
    before_caption = _TICK + max(map(_height, names), default=0) + 1
    across = wrapped(axes.get_xlabel(), width, LABEL_SIZE)
    title = wrapped(axes.get_title("left"), width, LABEL_SIZE)
    bottom = _MARGIN + _legend(figure, legend) + _height(across) + before_caption
    whole = bottom + height + _height(title) + 2 * _MARGIN
    figure.set_size_inches(WIDTH / _POINTS, whole / _POINTS)
    axes.set_position((left / WIDTH, bottom / whole, width / WIDTH, height / whole))
    axes.set(xlabel=across, ylabel=up, title=title)
    axes.xaxis.set_label_coords(0.5, -before_caption / height)
    axes.yaxis.set_label_coords(-before_label / width, 0.5)
    _spread(axes, width, height)


def wrapped(text: str, room: float, size: float = SMALL_SIZE) -> str:
    """Breaks a text into lines that fit, after a separator where it can. It drops nothing."""
    if _width(text, size) <= room:
        return text
    lines = [""]
    for word in re.findall(r"[^:,=_/ ]*[:,=_/ ]?", text):
        for piece in [word] if _width(word, size) <= room else word:
            if lines[-1] and _width((lines[-1] + piece).rstrip(), size) > room:
                lines.append("")
            lines[-1] += piece
    return "\n".join(line.rstrip() for line in lines)


@functools.lru_cache(2**12)
def _width(text: str, size: float = SMALL_SIZE) -> float:
    font = FontProperties(size=size)
    measure = text_to_path.get_text_width_height_descent
    return max(measure(line, font, ismath=False)[0] for line in text.split("\n"))


def _height(text: str) -> float:
    return LINE * len(text.splitlines())


def _ticks(axis: Axis) -> tuple[list[float], list[str]]:
    """Fixes the ticks that are in view, so that no later step works them out again."""
    low, high = sorted(axis.get_view_interval())
    places = axis.get_majorticklocs()
    names = axis.get_major_formatter().format_ticks(list(places))
    slack = 1e-9 * abs(high)
    shown = {x: n for x, n in zip(places, names, strict=True) if low - slack <= x <= high + slack}
    axis.set_major_locator(FixedLocator(list(shown)))
    axis.set_major_formatter(FixedFormatter(list(shown.values())))
    return list(shown), list(shown.values())


def _legend(figure: Figure, lines: dict[str, Line2D]) -> float:
    """Draws a legend in as many columns as fit, and returns its height."""
    room = WIDTH - 2 * _MARGIN
    entries = [(wrapped(label, room - _HANDLE), line) for label, line in lines.items()]
    if not entries:
        return 0
    for depth in range(1, len(entries) + 1):
        count = math.ceil(len(entries) / depth)
        columns = (entries[start::count] for start in range(count))
        widths = [_HANDLE + max(_width(text) for text, _ in each) + _GAP for each in columns]
        if sum(widths) - _GAP <= room:
            break
    rows = [entries[start : start + count] for start in range(0, len(entries), count)]
    heights = [max(_height(text) for text, _ in row) for row in rows]
    starts = list(itertools.accumulate(widths, initial=(WIDTH - sum(widths) + _GAP) / 2))
    points = Affine2D().scale(1 / _POINTS) + figure.dpi_scale_trans
    top = _MARGIN + sum(heights)
    for row, height in zip(rows, heights, strict=True):
        y = top - LINE / 2
        for x, (text, line) in zip(starts, row, strict=False):
            handle = Line2D([x, x + 8.5, x + 17], [y, y, y], markevery=[1])
            handle.update_from(line)
            size = min(max(line.get_markersize(), 3.5), 7)
            handle.set(transform=points, clip_on=False, drawstyle="default", ms=size, alpha=1)
            figure.add_artist(handle)
            label = Text(x + _HANDLE, y + 3.3, text, size=SMALL_SIZE, va="top", transform=points)
            figure.add_artist(label)
        top -= height
    return sum(heights) + _MARGIN


def _spread(axes: Axes, width: float, height: float) -> None:
    """Moves each point's label to the nearest place where it covers no other label or line."""
    notes = [text for text in axes.texts if isinstance(text, Annotation)]
    to_points = axes.transScale + axes.transLimits + Affine2D().scale(width, height)
    taken = []
    for line in (line for line in axes.lines if notes):
        ends = to_points.transform(line.get_xydata())
        between = np.linspace(ends[:-1], ends[1:], _SAMPLES if line.get_linewidth() else 0)
        spots = (spot for spot in (*ends, *between.reshape(-1, 2)) if np.isfinite(spot).all())
        taken += [Bbox.from_bounds(x - 1.5, y - 1.5, 3, 3) for x, y in spots]
    for note in notes:
        text = wrapped(note.get_text(), width / 2)
        wide = _width(text)
        tall = _height(text) - 2
        x, y = to_points.transform(note.xy)
        places = (
            Bbox.from_bounds(min(max(left, 1), width - wide), bottom, wide, tall)
            for distance in range(3, int(height), 4)
            for bottom in (y + distance, y - distance - tall)
            for left in (x + 3, x - 3 - wide)
            if 0 <= bottom <= height - tall
        )
        free = (place for place in places if not place.count_overlaps(taken))
        place = next(free, Bbox.from_bounds(x, y, wide, tall))
        taken.append(place.padded(3, 1))
        note.set(text=text, position=(place.x0 - x, place.y0 - y), va="bottom")
        nearest = min(max(x, place.x0), place.x1), min(max(y, place.y0), place.y1)
        if abs(nearest[1] - y) > LINE:  # A line ties a distant label to its point.
            xs, ys = to_points.inverted().transform([(x, y), nearest]).T
            axes.add_artist(Line2D(xs, ys, color="#888888", lw=0.4))
