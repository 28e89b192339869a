"""Read an experiment's labelled predictions back from its tables, in one form for every objective."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import polars as pl

from wsi_assets.evaluation.bootstrap import Estimate
from wsi_assets.evaluation.judging import Labelled, Sample, judge
from wsi_assets.evaluation.logits import calls_by_margin, margins
from wsi_assets.evaluation.weighted import OF_CALLS, Metric
from wsi_assets.objectives.objective import Objective

PLACE = ("cohort", "part", "level")
_ROW = ("fold", *PLACE, "case_id", "slide_id")
_OF_A_FOLD = "^(predicted_.*|margin)$"
_NUMBERS = pl.col("^((target|predicted)_.*|risk_percentile)$")


def read_predictions(folder: Path, objective: Objective) -> pl.DataFrame:
    """Return a row for each fold and each slide or patient, with columns `target_*` and `predicted_*`.

    Under an operating point, `margin` says by how much the row's log odds pass its fold's threshold.
    """
    levels = _of_classes(folder, objective.classes) if objective.classes else _of_outcomes(folder)
    return pl.concat(levels, how="diagonal_relaxed")


def read_thresholds(folder: Path) -> tuple[float, ...]:
    """Return each fold's operating point in log odds, or nothing if the experiment has none."""
    path = folder / "operating_points.parquet"
    return tuple(pl.read_parquet(path, glob=False)["log_odds"]) if path.exists() else ()


def pooled_over_folds(predictions: pl.DataFrame, groups: Mapping[str, str] | None = None) -> pl.DataFrame:
    """Count each slide or patient once, by the mean of the folds that held it out in that part.

    The column `by_fold` keeps each fold's own prediction. `groups` holds each patient's site, if sites were held out.
    """
    by_row = predictions.remove(part="train").group_by(_ROW[1:], maintain_order=True)
    means = pl.col("^(predicted_.*|risk_percentile|margin)$").mean()
    pooled = by_row.agg(pl.col("^target_.*$").first(), means, by_fold=pl.struct("fold", pl.col(_OF_A_FOLD)))
    group = pl.col("case_id").replace_strict(dict(groups or {}), default=None, return_dtype=pl.String)
    return pooled.with_columns(group=pl.when(pl.col("part") != "external").then(group)).sort(_ROW[1:])


def labelled(rows: pl.DataFrame) -> Labelled:
    targets, predicted = (rows.select(f"^{name}_.*$").to_numpy().astype(float) for name in ("target", "predicted"))
    return Labelled(rows["case_id"].to_list(), targets[:, 0] if targets.shape[1] == 1 else targets, predicted)


def with_calls(rows: pl.DataFrame) -> Labelled:
    """Like `labelled`, but each row's highest column is the class that is called, at the operating point if any."""
    own = labelled(rows)
    return own._replace(predicted=np.eye(2)[calls_by_margin(rows["margin"].to_numpy())]) if "margin" in rows else own


def sample_of(rows: pl.DataFrame, *, of_calls: bool = False) -> Sample:
    """The rows are one fold's, or from `pooled_over_folds`."""
    read = with_calls if of_calls else labelled
    if "by_fold" not in rows:
        return Sample(read(rows))
    folds = rows.select(pl.exclude(_OF_A_FOLD)).explode("by_fold").unnest("by_fold").partition_by("fold")
    differ = any(len(fold) < len(rows) for fold in folds)
    return Sample(read(rows), list(map(read, folds)) * differ, dict(rows["case_id", "group"].drop_nulls().rows()))


def judged(
    rows: pl.DataFrame, objective: Objective, metrics: Mapping[str, Metric], *, with_intervals: bool
) -> dict[str, Estimate]:
    """Estimate each metric on these rows, or give each a note if the patients are too few."""
    by_patient = labelled(rows.unique("case_id", maintain_order=True))
    if note := objective.cannot_judge(by_patient.targets):
        return dict.fromkeys(metrics, Estimate(note=note))
    return {
        name: judge(sample_of(rows, of_calls=metric in OF_CALLS), metric, with_interval=with_intervals)
        for name, metric in metrics.items()
    }


def headline_value(rows: pl.DataFrame, objective: Objective) -> float | None:
    headline = {objective.metric: objective.metrics[objective.metric]}
    return judged(rows, objective, headline, with_intervals=False)[objective.metric].value


def tested_over_folds(folder: Path, objective: Objective, unit: str) -> tuple[float | None, float | None]:
    """Return the mean and standard deviation of the headline metric on the folds' test sets."""
    tested = read_predictions(folder, objective).filter(part="test", level=unit)
    by_fold = (headline_value(rows, objective) for rows in tested.partition_by("fold"))
    values = [value for value in by_fold if value is not None]
    return fmean(values) if values else None, stdev(values) if len(values) > 1 else None


def _of_classes(folder: Path, classes: Sequence[str]) -> Iterator[pl.DataFrame]:
    for level, prefix in (("slide", ""), ("patient", "patient_")):
        rows, by_class = (
            pl.read_parquet(folder / f"{prefix}{table}.parquet", glob=False)
            for table in ("predictions", "probabilities")
        )
        probabilities = np.reshape(by_class["probability"].to_numpy(), (len(rows), len(classes)))
        rows = rows.hstack(pl.DataFrame(probabilities, [f"predicted_{at}" for at in range(len(classes))], orient="row"))
        if thresholds := read_thresholds(folder):
            rows = rows.with_columns(margin=pl.Series(margins(probabilities, np.take(thresholds, rows["fold"]))))
        target = pl.col("label").replace_strict(classes, range(len(classes)), return_dtype=pl.Float64)
        yield rows.drop_nulls("label").with_columns(level=pl.lit(level), target_0=target)


def _of_outcomes(folder: Path) -> Iterator[pl.DataFrame]:
    rows = pl.read_parquet(folder / "outcome_predictions.parquet", glob=False).drop_nulls("observed")
    rows = rows.rename({"observed": "target_0", "predicted": "predicted_0"})
    rows = rows.with_columns(target_1=pl.col("event").cast(pl.Float64)) if rows["event"].count() else rows
    rows = rows.with_columns(pl.col("risk_percentile").cast(pl.Float64), pl.col("slide_id").cast(pl.String))
    yield rows.drop_nulls("slide_id").with_columns(level=pl.lit("slide"))
    # The mean of equal times must stay equal to other patients' times.
    same_or_mean = pl.when(_NUMBERS.n_unique() == 1).then(_NUMBERS.first()).otherwise(_NUMBERS.mean())
    by_patient = rows.group_by("fold", "cohort", "part", "case_id", maintain_order=True).agg(same_or_mean)
    yield by_patient.with_columns(level=pl.lit("patient"))
