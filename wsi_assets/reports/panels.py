"""A sweep's members side by side, and which of its targets the images predict, allowing for how many were tried."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from wsi_assets.errors import counted
from wsi_assets.grouping import grouped
from wsi_assets.reports.charts import Exhibit, axis, estimates, figure, intervals, metric_axis, series
from wsi_assets.reports.citations import cite
from wsi_assets.reports.experiment import Results
from wsi_assets.reports.wording import Row, capitalised, interval_of, listed, marks_of, metric_name

_FALSE_DISCOVERIES = 0.05
_ROWS = """FROM panel_metrics LEFT JOIN experiment_cohorts USING (experiment, cohort)
    WHERE sweep = ? ORDER BY part DESC, cohort, q_value, experiment"""
_WITHIN = """FROM confounder_metrics WHERE experiment = ? AND within IS NULL AND value NOT NULL
    ORDER BY alone DESC NULLS LAST, "column" LIMIT 1"""
METHODS = (
    "All members were trained and tested on the same folds. Each one's p-value is two-sided, tests its main measure "
    "against chance, and is 1 at or below chance and at least 1e-10. It comes from the normal distribution and the "
    "lower half of the 95% interval, and so allows for what that does. The q-values control the false discovery rate "
    f"by Benjamini and Hochberg's method{cite('fdr')}, over all members with enough patients to be tested."
)


class Panel:
    def __init__(self, results: Results, sweep: str) -> None:
        self.sweep, self._results, self._rows = sweep, results, results.rows(_ROWS, sweep)
        self.members = list(dict.fromkeys(row["experiment"] for row in self._rows))
        self.has_several_targets = len({row["target"] for row in self._rows}) > 1
        self._by_cohort = grouped((f"{row['cohort']} ({row['part']})", row) for row in self._rows)

    @property
    def sentences(self) -> Iterator[str]:
        for where, rows in self._by_cohort.items():
            tested = [row for row in rows if row["q_value"] is not None]
            found = [self._name(row) for row in tested if _is_found(row)]
            yield (
                f"In {where}, {len(found)} of {counted(len(tested), 'tested member')} beat chance at a false discovery "
                f"rate of {_FALSE_DISCOVERIES:.0%}{f': {listed(found)}' if found else ''}."
            )
            for row in (row for row in tested if _is_found(row) and row["part"] == "test"):
                yield from (
                    f"The column {own['column']} predicted {row['target']} too. Between patients who share its value, "
                    f"{self._name(row)} gave {interval_of(own)}."
                    for own in self._results.rows(_WITHIN, row["experiment"])
                )
            if untested := [self._name(row) for row in rows if row["q_value"] is None]:
                yield f"There was no test of {listed(untested)}."
        if not self.has_several_targets and len(self.members) > 1:
            yield "The members share one target. The best of their test results is too high, so do not choose by them."

    @property
    def table(self) -> Exhibit:
        rows = [
            {"member": self._name(row)}
            | {name: row[name] for name in ("cohort", "part", "patients", "positive", "positives")}
            | {metric_name(row["metric"]): row["value"], "CI low": row["low"], "CI high": row["high"]}
            | {"average precision": row["auprc"], "p": row["p_value"], "q": row["q_value"]}
            | {"held out": row["held_out"], "its marks": " ".join(row["marks"] or ()) or None, "note": row["note"]}
            for row in self._rows
        ]
        caption = (
            "Each member, pooled over its folds, with its 95% interval. Positives are patients, and their share is "
            "about the average precision of chance. The q-value allows for the number of members."
        )
        return Exhibit("panel", "Panel", caption, rows, marks=marks_of(self._rows))

    @property
    def charts(self) -> Iterator[Exhibit]:
        for where, own in self._by_cohort.items():
            metric, cohort = own[0]["metric"], own[0]["cohort"]
            named = ((self._name(row) + " *" * _is_found(row), row) for row in own)
            name = "panel_test" if own[0]["part"] == "test" else f"panel_external_{cohort}"
            caption = f"By {own[0]['level']}, with 95% intervals. A star marks q < {_FALSE_DISCOVERIES}."
            if chart := estimates(name, f"{capitalised(metric_name(metric))}: {where}", caption, named, metric):
                yield replace(chart, marks=marks_of(own))

    def _name(self, row: Row) -> str:
        return str(row["experiment"]).removeprefix(f"{self.sweep}__")


def _is_found(row: Row) -> bool:
    return row["q_value"] is not None and row["q_value"] < _FALSE_DISCOVERIES


def side_by_side(sweep: str, members: Sequence[Row]) -> Exhibit:
    rows = [
        {"y": one["experiment"].removeprefix(f"{sweep}__")} | point
        for one in members
        for point in (
            {"series": "validation set", "x": one["validation"], "low": None, "high": None},
            {"series": "test set", "x": one["test"], "low": one["CI low"], "high": one["CI high"]},
        )
        if point["x"] is not None
    ]
    caption = f"By {members[0]['unit']}. Validation is a mean over folds. Test is pooled, with its 95% interval."
    chart = intervals(rows, members[0]["metric"])
    return Exhibit("members", "Validation and test", caption, rows, chart, marks_of(members))


def data_efficiency(results: Results, sweep: str, members: Sequence[Row]) -> Iterator[Exhibit]:
    fractions = sorted({100 * one["label_fraction"] for one in members})
    if len(fractions) < 2:
        return
    points = results.rows(
        """SELECT experiment, model, format('{} ({})', cohort, part) AS test_set, 100 * label_fraction AS x,
            pooled AS y, low, high, marks
        FROM headline_metrics JOIN (SELECT experiment, sweep, model, label_fraction FROM experiments) USING (experiment)
        WHERE sweep = ? AND part IN ('test', 'external') AND pooled NOT NULL ORDER BY part DESC, cohort, x""",
        sweep,
    )
    for point in points:
        point["series"] = re.sub(r"__f[\d_]*\d", "", point["experiment"].removeprefix(sweep))[2:] or point["model"]
    caption = f"By {members[0]['unit']}, pooled over folds, with 95% intervals."
    x = axis("Training labels, %", range=(0, 102), tickvals=fractions)
    for test_set, rows in grouped((point["test_set"], point) for point in points).items():
        lines = figure(series(rows, "lines+markers"), x, metric_axis(members[0]["metric"], rows, "y"))
        yield Exhibit("data_efficiency", f"Data efficiency: {test_set}", caption, rows, lines, marks_of(rows))
