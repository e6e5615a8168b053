"""The files of `figures/`: each panel of the report's plots and charts, as PDF and SVG."""

import re

from entangle.report import canvas
from entangle.report.canvas import Chart, Plot

#: What a page shows, by the name that its files begin with.
Gallery = dict[str, Plot | Chart]
_LONGEST_NAME = 80
#: The share of a chart's width that the names of its rows may take.
_FOR_NAMES = 0.42


def files(gallery: Gallery) -> dict[str, bytes]:
    """The content of each file, by its name."""
    contents = {}
    for name, shown in gallery.items():
        plot = shown if isinstance(shown, Plot) else _as_plot(shown)
        for panel, topic in enumerate(plot.topics):
            stem = re.sub("[^a-z0-9]+", "-", f"{name} {topic}".lower())[:_LONGEST_NAME].strip("-")
            while f"{stem}.svg" in contents:
                stem += "-2"
            for kind in ("svg", "pdf"):
                contents[f"{stem}.{kind}"] = plot.saved(panel, kind)
    return contents


def _as_plot(chart: Chart) -> Plot:
    """Draws a chart, which the page lays out in HTML."""
    from entangle.report import layout

    keys = canvas.styles([key.label for key in chart.legend])
    by_color = {key.color: (key.label, keys[key.label]["marker"]) for key in chart.legend}
    with canvas.styled():
        room = _FOR_NAMES * layout.WIDTH
        places: list[float] = []
        ticks: dict[float, str] = {}
        end = 0.0
        for row in chart.rows:
            name = "" if row.continued else layout.wrapped(row.label, room)
            height = layout.LINE * (name.count("\n") + 1) + 2 if name else layout.LINE / 2
            places.append(end + height / 2 if name else places[-1] + 4)
            ticks |= {places[-1]: name} if name else {}
            end += height
        plot = Plot(height=end + layout.LINE)
        (axes,) = plot.axes
        values, lows, highs = canvas.unpack(row.share for row in chart.rows)
        axes.hlines(places, lows, highs, [row.color for row in chart.rows], lw=1.1)
        for color in dict.fromkeys(row.color for row in chart.rows):
            own = [index for index, row in enumerate(chart.rows) if row.color == color]
            label, marker = by_color.get(color, (None, "o"))
            axes.plot(values[own], [places[i] for i in own], marker, color=color, label=label)
        axes.axvline(100 * chart.chance, color="#777777", ls=":", label=chart.chance_name)
        axes.grid(axis="y", visible=False)
        axes.set_yticks(list(ticks), list(ticks.values()))
        axes.set(xlabel=chart.axis, ylim=(end + layout.LINE / 2, -layout.LINE / 2))
    return plot
