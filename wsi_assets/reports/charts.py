"""What a chart shows, and that chart as Plotly's JSON."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Any, Literal, NamedTuple

from wsi_assets.doubts import Doubt
from wsi_assets.evaluation.colours import MOST_CLASSES_WITH_COUNTS, MOST_IN_LEGEND, OKABE_ITO
from wsi_assets.reports.wording import Row, capitalised, metric_name

_NO_CLASS = {
    **dict.fromkeys(("training", "validation set", "ok", "agnostic", "no label"), "#8A8F99"),
    **dict.fromkeys(("validation", "test set", "estimate", "uncalibrated"), "#3B2A6B"),
    "calibrated ensemble": "#8C510A",
}
"""These series borrow no class's colour."""
Json = dict[str, Any]
_SYMBOLS = ("circle", "diamond", "square", "triangle-up", "cross", "x", "star", "triangle-down", "pentagon")
_MODES = {"lines": "lines", "steps": "lines", "lines+points": "lines+markers"}
_DOTTED = {"type": "line", "line": {"color": "#999", "dash": "dot", "width": 1}}
_USUAL_HEIGHT_PX, _CATEGORY_PX = 340, 18


# What a chart shows. The report draws it with Plotly, and the paper with Matplotlib.


class Axis(NamedTuple):
    title: str
    span: tuple[float, float] | None = None
    categories: Sequence[str] = ()
    ticks: Sequence[float] = ()


class Series(NamedTuple):
    """The rows of one line or one set of points. Each series has a symbol too, so that colour is never the only cue."""

    name: str
    colour: str
    symbol: int
    is_hollow: bool
    is_faint: bool
    is_in_legend: bool
    rows: list[Row]

    def column(self, name: str) -> list[Any]:
        return [row.get(name) for row in self.rows]


@dataclass(frozen=True, kw_only=True)
class Chart:
    """A row has `x` and `y`, and perhaps:

    - `series`, which gives its colour;
    - `fold`, which gives it a line of its own, faint beside that of no fold;
    - `cohort`, which makes it a hollow point;
    - `low` and `high`, its interval: along x among `intervals`, and otherwise along y;
    - `count`, which fills a cell of a `matrix`;
    - `text`, which only the report shows, under the pointer. It may name a slide.
    """

    name: str = ""
    """Of its files in the paper."""
    title: str
    caption: str = ""
    marks: Sequence[Doubt] = ()
    """The doubts that touch its results."""
    mark: Literal["lines", "steps", "points", "lines+points", "intervals", "matrix", "bars"]
    x: Axis
    y: Axis
    rows: Sequence[Row]
    classes: Sequence[str] = ()
    """In the order of their colours, whether or not this chart has them all."""
    legend: Mapping[str, str] = field(default_factory=dict)
    """Longer names for some series."""
    has_diagonal: bool = False
    at_risk: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """By series, a count under each tick of x."""

    def __bool__(self) -> bool:
        return bool(self.rows)

    def series(self) -> list[Series]:
        groups = defaultdict(list)
        for row in self.rows:
            groups[str(row.get("series", "estimate")), row.get("cohort"), row.get("fold")].append(row)
        names = {name for name, _, _ in groups}
        coloured = [*self.classes, *sorted(names - {*self.classes, *_NO_CLASS})]
        order = [*coloured, *sorted(names.difference(coloured))]
        has_legend = names != {"estimate"} and len(names.intersection(coloured)) <= MOST_IN_LEGEND
        found: list[Series] = []
        for name, cohort, fold in sorted(groups, key=lambda group: (order.index(group[0]), group[2] is not None)):
            index, label = order.index(name), self.legend.get(name, name) + (f", {cohort}" if cohort else "")
            found.append(
                Series(
                    name=label,
                    colour=OKABE_ITO[index % len(OKABE_ITO)] if name in coloured else _NO_CLASS[name],
                    symbol=index,
                    is_hollow=bool(cohort),
                    is_faint=fold is not None and (name, cohort, None) in groups,
                    is_in_legend=has_legend and all(one.name != label for one in found),
                    rows=groups[name, cohort, fold],
                )
            )
        return found

    def cells(self) -> list[list[int]]:
        counts = {(row["x"], row["y"]): row["count"] for row in self.rows}
        return [[counts.get((x, y), 0) for x in self.x.categories] for y in self.y.categories]

    def data(self) -> list[Row]:
        """Return its rows under the axes' own names, with nothing that names a slide."""
        names = {"x": self.x.title, "y": self.y.title or "group"}
        columns = dict.fromkeys(column for row in self.rows for column in row if column != "text")
        return [{names.get(column, column): row.get(column) for column in columns} for row in self.rows]


def intervals(rows: Sequence[Row], measure: Axis, **about: Any) -> Chart:
    """Chart one estimate `x` for each category `y`, in the order of the rows."""
    rows = [row for row in rows if row["x"] is not None]
    categories = list(dict.fromkeys(row["y"] for row in rows))
    return Chart(mark="intervals", x=measure, y=Axis("", categories=categories), rows=rows, **about)


def metric_axis(metric: str, rows: Sequence[Row], along: str = "x") -> Axis:
    """Span the rows and their intervals, but no value that the metric cannot take."""
    values = [value for row in rows for name in (along, "low", "high") if (value := row.get(name)) is not None]
    low, high = min(values, default=0), max(values, default=1)
    margin = max(0.08 * (high - low), 0.01)
    floor = 0 if metric in {"auc", "c_index"} else -1
    return Axis(capitalised(metric_name(metric)), (max(floor, low - margin), min(1, high + margin)))


# Charts as Plotly's JSON. Plotly reads markup in text, so every name is escaped here.


def bars(title: str, x_title: str, rows: Iterable[Row]) -> Chart:
    """Stack the slides `y` of each `series` over each category `x`."""
    rows = list(rows)
    categories = list(dict.fromkeys(row["x"] for row in rows))
    return Chart(title=title, mark="bars", x=Axis(x_title, categories=categories), y=Axis("Slides"), rows=rows)


def as_plotly(chart: Chart) -> Json:
    """No chart can be dragged or zoomed, so that a swipe across one scrolls the page."""
    low, high = chart.x.span or (0, 1)
    layout = {
        "xaxis": _axis(chart.x),
        "yaxis": _axis(chart.y) | ({"autorange": "reversed"} if chart.y.categories else {}),
        "height": max(_USUAL_HEIGHT_PX, 110 + _CATEGORY_PX * len(chart.y.categories)),
        "margin": {"t": 10, "r": 15, "b": 45, "l": 55},
        "font": {"family": "system-ui"},
        "legend": {"orientation": "h", "yanchor": "bottom", "y": 1.02},
        "showlegend": True,
        "dragmode": False,
        "barmode": "stack",
        "scattermode": "group" if chart.mark == "intervals" else "overlay",
        "shapes": [_DOTTED | {"x0": low, "y0": low, "x1": high, "y1": high}] if chart.has_diagonal else [],
    }
    traces = [_matrix(chart)] if chart.mark == "matrix" else [_trace(chart, one) for one in chart.series()]
    return {"data": traces, "layout": layout | (_numbers_at_risk(chart) if chart.at_risk else {})}


def _trace(chart: Chart, series: Series) -> Json:
    symbol = _SYMBOLS[series.symbol % len(_SYMBOLS)] + "-open" * series.is_hollow
    trace: Json = {
        "type": "bar" if chart.mark == "bars" else "scatter",
        "mode": _MODES.get(chart.mark, "markers"),
        "name": _text(series.name),
        "legendgroup": _text(series.name),
        "showlegend": series.is_in_legend,
        "cliponaxis": False,
        "orientation": "h" if chart.mark == "intervals" else "v",
        "marker": {"color": series.colour, "symbol": symbol, "size": 7 if len(chart.rows) < 300 else 4},
        "line": {"color": series.colour, "width": 1 if series.is_faint else 2},
        "opacity": 0.5 if series.is_faint else 0.9,
        **{axis: [_text(one) if isinstance(one, str) else one for one in series.column(axis)] for axis in "xy"},
        "hovertext": [_text(text or "") for text in series.column("text")],
    }
    if chart.mark == "steps":
        trace["line"] = {"color": series.colour, "shape": "hv"}
    if "low" in series.rows[0]:
        axis = "x" if chart.mark == "intervals" else "y"
        reaches = {
            side: [None if row[end] is None else abs(row[end] - row[axis]) for row in series.rows]
            for side, end in (("array", "high"), ("arrayminus", "low"))
        }
        trace[f"error_{axis}"] = reaches | {"thickness": 1.2, "width": 0, "color": series.colour}
    return trace


def _matrix(chart: Chart) -> Json:
    return {
        "type": "heatmap",
        "x": list(map(_text, chart.x.categories)),
        "y": list(map(_text, chart.y.categories)),
        "z": chart.cells(),
        "zmin": 0,
        "colorscale": [[0, "#f7fbff"], [1, "#08306b"]],
        "texttemplate": "%{z}" if len(chart.x.categories) <= MOST_CLASSES_WITH_COUNTS else "",
        "showscale": len(chart.x.categories) > MOST_CLASSES_WITH_COUNTS,
    }


def _axis(axis: Axis) -> Json:
    stated: Json = {"title": {"text": _text(axis.title), "standoff": 6}}
    stated |= {"automargin": True, "zeroline": False, "fixedrange": True}
    if axis.categories:
        stated |= {"type": "category", "categoryarray": list(map(_text, axis.categories))}
    return stated | ({"range": axis.span} if axis.span else {}) | ({"tickvals": axis.ticks} if axis.ticks else {})


def _numbers_at_risk(chart: Chart) -> Json:
    below = {"yref": "paper", "y": 0, "yanchor": "top", "showarrow": False}
    notes = [below | {"xref": "paper", "x": 0, "xanchor": "left", "yshift": -38, "text": "At risk"}]
    for line, series in enumerate(chart.series()):
        own, counts = below | {"yshift": -54 - 16 * line, "font": {"color": series.colour}}, chart.at_risk[series.name]
        notes += [own | {"x": tick, "text": str(count)} for tick, count in zip(chart.x.ticks, counts, strict=True)]
        notes.append(own | {"xref": "paper", "x": 0, "xanchor": "right", "xshift": -14, "text": _text(series.name)})
    return {"annotations": notes, "margin": {"t": 10, "r": 20, "b": 100, "l": 80}}


def _text(text: str) -> str:
    return escape(text, quote=False)
