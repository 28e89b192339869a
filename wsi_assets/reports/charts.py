"""Rows as Plotly figures, in plain JSON. The report shows them with Plotly, and `printing` writes them to files."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from wsi_assets.doubts import Doubt
from wsi_assets.drafts import Json
from wsi_assets.grouping import grouped
from wsi_assets.reports.wording import Row, capitalised, metric_name

OKABE_ITO = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#B8A800")
"""The colours of classes. They read without colour vision, and the yellow is darkened for white paper."""
MOST_IN_LEGEND = len(OKABE_ITO)
_NO_CLASS = {
    **dict.fromkeys(("training", "validation set", "ok", "agnostic", "no label"), "#8A8F99"),
    **dict.fromkeys(("validation", "test set", "estimate"), "#3B2A6B"),
}
"""These series borrow no class's colour."""
SYMBOLS = ("circle", "diamond", "square", "triangle-up", "cross", "x", "star", "triangle-down", "pentagon")
DASHES = ("solid", "dash", "dashdot", "dot")
_MOST_CLASSES_WITH_COUNTS = 12
_MARGINS_PX, _CATEGORY_PX = 70, 20


@dataclass(frozen=True)
class Exhibit:
    """A table, or a figure with the rows behind it."""

    name: str
    title: str
    caption: str
    rows: Sequence[Row]
    figure: Json | None = None
    marks: Sequence[Doubt] = ()
    """The doubts that touch its results."""

    def __bool__(self) -> bool:
        return bool(self.rows)

    @property
    def stem(self) -> str:
        """The path of its files in the paper, without their suffix."""
        return f"{'figures' if self.figure else 'tables'}/{self.name}"


Findings = Iterator[str | Exhibit]
"""What is told of one subject: the sentences of a paragraph, tables and figures. Empty ones are left out."""


def figure(traces: Sequence[Json], x: Json, y: Json, **layout: object) -> Json:
    return {"data": traces, "layout": {"xaxis": x, "yaxis": y, **layout}}


def axis(title: str, **settings: object) -> Json:
    return {"title": {"text": title}, **settings}


PRINCIPAL_AXES = axis("First principal component"), axis("Second principal component")


def category_axis(title: str, names: Sequence[str], **settings: object) -> Json:
    return axis(title, type="category", categoryarray=list(dict.fromkeys(names)), **settings)


def metric_axis(metric: str, rows: Sequence[Row], along: str = "x") -> Json:
    """Span the rows and their intervals, but no value that the metric cannot take."""
    values = [row[name] for row in rows for name in (along, "low", "high") if row[name] is not None]
    low, high = min(values, default=0), max(values, default=1)
    margin = max(0.08 * (high - low), 0.01)
    floor = 0 if metric in {"auc", "c_index", "accuracy"} else -1
    return axis(capitalised(metric_name(metric)), range=(max(floor, low - margin), min(1, high + margin)))


def round_step(least: float) -> float:
    """Return the first of 1, 2, 5, 10, 20 and so on, or of their fractions, that reaches `least`."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(step * power for step in (1, 2, 5, 10) if step * power >= least)


def ticks_to(last: float) -> list[float]:
    step = round_step(last / 7)
    return [round(step * number, 12) for number in range(int(last / step) + 1)]


def guide(x: Sequence[float], y: Sequence[float], colour: str = "black", width: float = 1, dash: str = "solid") -> Json:
    """Return a line that is no data, such as a diagonal, a box or a scale bar."""
    line = {"color": colour, "width": width, "dash": dash}
    return {"mode": "lines", "name": "", "x": x, "y": y, "line": line, "showlegend": False, "hoverinfo": "skip"}


def dotted(x: Sequence[float], y: Sequence[float]) -> Json:
    """Return the line of chance, or of perfect agreement."""
    return guide(x, y, "#999", dash="dot")


def annotation(text: str, x: float, y: float, **settings: object) -> Json:
    return {"text": text, "x": x, "y": y, "showarrow": False, **settings}


def series(
    rows: Sequence[Row], mode: str, *, classes: Sequence[str] = (), legend: Mapping[str, str] | None = None
) -> list[Json]:
    """Return a trace for each line or set of points. Symbols and dashes differ too, so colour is never the only cue.

    `classes` are in the order of their colours, whether or not the rows have them all. `legend` has longer names for
    some series. A row has `x` and `y`, and perhaps:

    - `series`, which gives its colour;
    - `fold`, which gives it a line of its own;
    - `cohort`, which makes it a hollow point;
    - `low` and `high`, its interval: along y, or along x where `y` is a category;
    - `text`, which only the report shows, under the pointer. It may name a slide.
    """
    groups = grouped(((str(row.get("series", "estimate")), row.get("cohort"), row.get("fold")), row) for row in rows)
    names = {name for name, _, _ in groups}
    coloured = [*classes, *sorted(names - {*classes, *_NO_CLASS})]
    order = [*coloured, *sorted(names.difference(coloured))]
    shown = [name for name in order if name in names]
    has_legend = names != {"estimate"} and len(names.intersection(coloured)) <= MOST_IN_LEGEND
    traces: list[Json] = []
    for (name, cohort, _), own in sorted(groups.items(), key=lambda group: order.index(group[0][0])):
        index = order.index(name)
        colour = OKABE_ITO[index % len(OKABE_ITO)] if name in coloured else _NO_CLASS[name]
        symbol = SYMBOLS[index % len(SYMBOLS)] + ("-open" if cohort else "")
        label = (legend or {}).get(name, name) + (f", {cohort}" if cohort else "")
        trace = {
            "mode": mode,
            "name": label,
            "legendgroup": label,
            "showlegend": has_legend and all(other["name"] != label for other in traces),
            "marker": {"color": colour, "symbol": symbol, "size": 6 if len(rows) < 200 else 4},
            "line": {"color": colour, "width": 2, "dash": DASHES[shown.index(name) % len(DASHES)]},
            "opacity": 0.85,
            "x": [row["x"] for row in own],
            "y": [row["y"] for row in own],
            "hovertext": [row.get("text") or "" for row in own],
        }
        traces.append(trace | (_error_bars(own, colour) if "low" in own[0] else {}))
    return traces


def intervals(rows: Sequence[Row], metric: str) -> Json:
    """Chart one estimate `x` for each category `y`, in the order of the rows."""
    categories = category_axis("", [row["y"] for row in rows], autorange="reversed")
    traces = [trace | {"orientation": "h"} for trace in series(rows, "markers")]
    height = _MARGINS_PX + _CATEGORY_PX * len(categories["categoryarray"])
    return figure(traces, metric_axis(metric, rows), categories, height=height, scattermode="group")


def estimates(name: str, title: str, caption: str, named: Iterable[tuple[str, Row]], metric: str) -> Exhibit:
    """Chart each of these rows of a metric that has a value."""
    rows = [
        {"y": label, "x": row["value"], "low": row["low"], "high": row["high"]}
        for label, row in named
        if row["value"] is not None
    ]
    return Exhibit(name, title, caption, rows, intervals(rows, metric))


def bars(rows: Sequence[Row], x_title: str) -> Json:
    """Stack the slides `y` of each `series` over each category `x`."""
    traces = [trace | {"type": "bar"} for trace in series(rows, "")]
    return figure(traces, category_axis(x_title, [row["x"] for row in rows]), axis("Slides"), barmode="stack")


def matrix(counts: list[list[int]], classes: Sequence[str], x_title: str, y_title: str) -> Json:
    """Give each cell its count, or where there is no room for those, give a colour bar."""
    x, y = category_axis(x_title, classes), category_axis(y_title, classes, autorange="reversed")
    is_crowded = len(classes) > _MOST_CLASSES_WITH_COUNTS
    cells = {"type": "heatmap", "x": x["categoryarray"], "y": y["categoryarray"], "z": counts, "coloraxis": "coloraxis"}
    scale = colour_axis(["#f7fbff", "#08306b"], max(map(max, counts)), "Count", showscale=is_crowded)
    if is_crowded:
        return figure([cells], x, y, coloraxis=scale, height=2 * _MARGINS_PX + _CATEGORY_PX * len(classes))
    return figure([cells | {"texttemplate": "%{z}"}], x, y, coloraxis=scale)


def colour_axis(colours: Sequence[str], top: float, title: str, *, showscale: bool = True, **bar: object) -> Json:
    scale = [(index / (len(colours) - 1), colour) for index, colour in enumerate(colours)]
    return {"colorscale": scale, "cmin": 0, "cmax": top, "showscale": showscale, "colorbar": axis(title, **bar)}


def _error_bars(rows: Sequence[Row], colour: str) -> Json:
    along = "x" if isinstance(rows[0]["y"], str) else "y"
    reaches = {
        side: [None if row[end] is None else abs(row[end] - row[along]) for row in rows]
        for side, end in (("array", "high"), ("arrayminus", "low"))
    }
    return {f"error_{along}": reaches | {"thickness": 1.2, "width": 0, "color": colour}}
