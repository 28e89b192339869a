"""Put experiments in order without a look at their test results."""

from collections.abc import Sequence

from wsi_assets.doubts import Doubt, marks_among
from wsi_assets.reports.results import Results
from wsi_assets.reports.rows import Row
from wsi_assets.reports.wording import metric_name


def ranked(results: Results) -> list[Row]:
    """Return the rows of `experiments`, by name, and within a sweep by validation. Each has its headline results."""
    return results.rows(
        """SELECT experiments.*, validation, pooled, low, high, mean, sd, patients, note, held_out, marks
        FROM experiments LEFT JOIN (FROM headline_metrics WHERE part = 'test') USING (experiment)
        ORDER BY coalesce(experiments.sweep, experiment), target, experiments.selection NULLS LAST,
            validation DESC NULLS LAST, experiment"""
    )


def marks_of(headlines: Sequence[Row]) -> list[Doubt]:
    return marks_among(kind for row in headlines for kind in row["marks"] or ())


def ranking_rows(experiments: Sequence[Row]) -> list[Row]:
    return [
        {
            "experiment": one["experiment"],
            "model": one["model"],
            "encoder": one["encoder"],
            "measure": f"{metric_name(one['metric'])} by {one['unit']}",
            "validation": one["validation"],
            "test": one["pooled"],
            "CI low": one["low"],
            "CI high": one["high"],
            "SD of folds": one["sd"],
            "test patients": one["patients"],
            "held out": one["held_out"],
            "marks": marks_of([one]) or None,
            "note": one["note"],
        }
        for one in experiments
    ]
