"""A sweep: its members in the order of their validation results, with their test results beside them."""

import re
from collections.abc import Iterator, Sequence

from wsi_assets.reports.chart import Axis, Chart, intervals, metric_axis
from wsi_assets.reports.experiment import Place
from wsi_assets.reports.folder import page_of
from wsi_assets.reports.ranking import marks_of, ranking_rows
from wsi_assets.reports.results import Results
from wsi_assets.reports.rows import Row


def write_sweep_page(results: Results, sweep: str, members: Sequence[Row]) -> None:
    """`members` are from `ranked`."""
    results.report.write_page(
        page_of("sweep", sweep),
        "sweep.html",
        title=sweep,
        figures=[*_data_efficiency(results, sweep, members), _side_by_side(sweep, members)],
        rows=ranking_rows(members),
        marks=marks_of(members),
    )


def _side_by_side(sweep: str, members: Sequence[Row]) -> Chart:
    rows = [
        {"y": one["experiment"].removeprefix(f"{sweep}__")} | point
        for one in members
        for point in (
            {"series": "validation set", "x": one["validation"], "low": None, "high": None},
            {"series": "test set", "x": one["pooled"], "low": one["low"], "high": one["high"]},
        )
    ]
    caption = f"By {members[0]['unit']}. Validation is a mean over folds. Test is pooled, with its 95% interval."
    measure = metric_axis(members[0]["metric"], rows)
    return intervals(rows, measure, title="Validation and test", caption=caption, marks=marks_of(members))


def _data_efficiency(results: Results, sweep: str, members: Sequence[Row]) -> Iterator[Chart]:
    fractions = sorted({100 * one["label_fraction"] for one in members})
    points = results.rows(
        """SELECT experiment, model, cohort, part, 100 * label_fraction AS x, pooled AS y, low, high, marks
        FROM headline_metrics JOIN (SELECT experiment, sweep, model, label_fraction FROM experiments) USING (experiment)
        WHERE sweep = ? AND part IN ('test', 'external') AND pooled NOT NULL ORDER BY part DESC, cohort, x""",
        sweep,
    )
    for place in dict.fromkeys(Place(point["cohort"], point["part"]) for point in points) if fractions[1:] else ():
        there = [point for point in points if (point["cohort"], point["part"]) == place]
        rows = [
            {"series": re.sub(r"__f[\d_]*\d", "", point["experiment"].removeprefix(sweep))[2:] or point["model"]}
            | {name: point[name] for name in ("x", "y", "low", "high")}
            for point in there
        ]
        yield Chart(
            title=f"Data efficiency: {place}",
            caption=f"By {members[0]['unit']}, pooled over folds, with 95% intervals.",
            marks=marks_of(there),
            mark="lines+points",
            x=Axis("Training labels, %", (0, 102), ticks=fractions),
            y=metric_axis(members[0]["metric"], rows, "y"),
            rows=rows,
        )
