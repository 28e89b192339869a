"""Charts as Matplotlib draws them."""

from itertools import cycle
from pathlib import Path
from textwrap import fill

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from wsi_assets.evaluation.colours import MOST_CLASSES_WITH_COUNTS
from wsi_assets.reports.chart import Chart, Series
from wsi_assets.reports.paper.style import COLUMN_MM, FONT_PT, TWO_COLUMNS_MM, journal_figure

_MARKERS = "oDs^PX*vp"
_DASHES = ("-", "--", "-.", ":")

_LINE_MM, _LONGEST_LABEL = 3.4, 30


def save_chart(chart: Chart, stem: Path) -> None:
    is_large = len(chart.x.categories) > 20
    width_mm = TWO_COLUMNS_MM if is_large else COLUMN_MM
    height_mm = 0.9 * width_mm
    if chart.mark == "intervals":
        height_mm = 18 + (_LINE_MM + 0.6) * sum(1 + _wrapped(name).count("\n") for name in chart.y.categories)
    footnote = fill(f"Marks: {', '.join(chart.marks)}", 70) if chart.marks else ""
    with journal_figure(stem, height_mm + _LINE_MM * len(footnote.splitlines()), width_mm) as figure:
        axes = figure.subplots()
        if chart.mark == "matrix":
            _draw_matrix(figure, axes, chart)
        else:
            dashes = dict(zip(dict.fromkeys(series.name for series in chart.series()), cycle(_DASHES)))
            handles = [(_draw_series(axes, chart, series, dashes[series.name]), series) for series in chart.series()]
            named = {fill(series.name, 60): handle for handle, series in handles if series.is_in_legend}
            if named:
                columns = 1 if max(map(len, named)) > 20 else min(len(named), 3)
                figure.legend(named.values(), named.keys(), loc="outside upper center", ncols=columns)
        _draw_axes(axes, chart)
        if chart.at_risk:
            _draw_numbers_at_risk(axes, chart)
        if footnote:  # A figure is often passed on without its legend.
            figure.supxlabel(footnote, x=0.01, ha="left", fontsize=FONT_PT - 1)


def _draw_series(axes: Axes, chart: Chart, series: Series, dashes: str) -> Artist:
    """The categories' order gives their places."""
    xs, ys = series.column("x"), series.column("y")
    if chart.mark == "intervals":
        ys = [chart.y.categories.index(name) for name in ys]
        lows, highs = (np.array(series.column(end), float) for end in ("low", "high"))
        axes.hlines(ys, lows, highs, color=series.colour, linewidth=0.9)
    has_points, has_lines = chart.mark not in {"lines", "steps"}, chart.mark not in {"points", "intervals"}
    (line,) = axes.plot(
        xs,
        ys,
        color=series.colour,
        alpha=0.4 if series.is_faint else 0.7 if chart.mark == "points" else 1,
        linewidth=0.6 if series.is_faint else 1,
        linestyle=dashes if has_lines else "",
        drawstyle="steps-post" if chart.mark == "steps" else "default",
        marker=_MARKERS[series.symbol % len(_MARKERS)] if has_points else "",
        markersize=2.2 if len(chart.rows) > 200 else 3.2,
        markeredgewidth=0.5 if series.is_hollow else 0,
        fillstyle="none" if series.is_hollow else "full",
        clip_on=False,
    )
    if censored := [row for row in series.rows if row.get("censored")]:
        marks = ([row[axis] for row in censored] for axis in "xy")
        axes.plot(*marks, "|", color=series.colour, markersize=3.5, markeredgewidth=0.4)
    return line


def _draw_matrix(figure: Figure, axes: Axes, chart: Chart) -> None:
    counts = np.array(chart.cells())
    cells = axes.pcolormesh(*(np.arange(size) for size in counts.shape), counts, cmap="Blues", vmin=0)
    axes.spines[:].set_visible(False)
    if len(counts) > MOST_CLASSES_WITH_COUNTS:
        figure.colorbar(cells, label="Count", shrink=0.6)
        return
    for (row, column), count in np.ndenumerate(counts):
        axes.text(column, row, str(count), ha="center", va="center", c="w" if count > counts.max() / 2 else "k")


def _draw_axes(axes: Axes, chart: Chart) -> None:
    axes.set(xlabel=fill(chart.x.title, 55), ylabel=fill(chart.y.title, 50))
    if chart.x.span:
        axes.set_xlim(*chart.x.span)
    if chart.y.span:
        axes.set_ylim(*chart.y.span)
    if chart.x.ticks:
        axes.set_xticks(chart.x.ticks)
    if names := chart.x.categories:
        is_crowded = len(names) * max(map(len, names)) > 40
        axes.set_xticks(range(len(names)), list(map(_wrapped, names)), rotation=90 if is_crowded else 0)
    if names := chart.y.categories:
        axes.set_yticks(range(len(names)), list(map(_wrapped, names)))
        axes.set_ylim(len(names) - 0.5, -0.5)
    if chart.has_diagonal:
        axes.axline(
            (low := (chart.x.span or (0, 1))[0], low), slope=1, color="#999", linestyle=":", linewidth=0.6, zorder=0
        )


def _draw_numbers_at_risk(axes: Axes, chart: Chart) -> None:
    def write(text: str, x: float, line: int, colour: str, *, is_name: bool = False) -> None:
        axes.annotate(
            text,
            (x, 0),
            xytext=(-12 * is_name, -36 - 1.3 * FONT_PT * line),
            xycoords=axes.get_xaxis_transform(),
            textcoords="offset points",
            ha="right" if is_name else "center",
            color=colour,
        )

    write("At risk", 0, 0, "black", is_name=True)
    for line, series in enumerate(chart.series(), start=1):
        write(series.name, 0, line, series.colour, is_name=True)
        for tick, count in zip(chart.x.ticks, chart.at_risk[series.name], strict=True):
            write(str(count), tick, line, series.colour)


def _wrapped(name: str) -> str:
    return fill(name, _LONGEST_LABEL)
