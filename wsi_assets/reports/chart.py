"""What a chart shows. The report draws it with Plotly, and the paper with Matplotlib."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from wsi_assets.doubts import Doubt
from wsi_assets.evaluation.colours import MOST_IN_LEGEND, OKABE_ITO
from wsi_assets.reports.rows import Row
from wsi_assets.reports.wording import capitalised, metric_name

_NO_CLASS = {
    **dict.fromkeys(("training", "validation set", "ok", "agnostic", "no label"), "#8A8F99"),
    **dict.fromkeys(("validation", "test set", "estimate", "uncalibrated"), "#3B2A6B"),
    "calibrated ensemble": "#8C510A",
}
"""These series borrow no class's colour."""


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
