"""An experiment's labelled predictions, read back from its tables: their metrics, and the choice among a sweep's
members.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np
import polars as pl

from wsi_assets.engine.database import Row
from wsi_assets.errors import Status, StudyError
from wsi_assets.evaluation.judging import RATES, Estimate, Labelled, Sample, judge, rates
from wsi_assets.evaluation.weighted import OF_CALLS, Floats, Metric, calls_by_margin, margins
from wsi_assets.objectives.objective import Objective
from wsi_assets.pipeline.experiment.scope import Example, Subgroups

PLACE = ("cohort", "part", "level")
_ROW = ("fold", *PLACE, "case_id", "slide_id")
_OF_A_FOLD = "^(predicted_.*|margin)$"
_NUMBERS = pl.col("^((target|predicted)_.*|risk_percentile)$")
Place = tuple[object, ...]
"""The values of the columns that a table is grouped by, such as a fold, a cohort, a part and a level."""
SMALL_GROUP = 30
"""A subgroup of fewer patients than this gets a note."""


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


def fold_rows(
    objective: Objective,
    predictions: pl.DataFrame,
    inputs: pl.DataFrame,
    stored: Mapping[Place, Mapping[str, Estimate]],
) -> Iterator[Row]:
    """Yield the rows of `metric_values`. Estimates in `stored` are copied, and not worked out again."""
    return _rows(objective, predictions, inputs, ("fold", *PLACE), objective.metrics, stored)


def pooled_rows(objective: Objective, pooled: pl.DataFrame, inputs: pl.DataFrame, *also_by: str) -> Iterator[Row]:
    """Yield rows of `pooled_metrics`, which has each class's AUC too."""
    return _rows(objective, pooled, inputs, (*PLACE, *also_by), {**objective.metrics, **objective.metrics_by_class}, {})


def subgroup_rows(objective: Objective, pooled: pl.DataFrame, inputs: pl.DataFrame, groups: Subgroups) -> Iterator[Row]:
    """Yield the rows of `pooled_metrics` for one column's subgroups, each slide and patient being in exactly one."""
    value = pl.col("subgroup_value")
    schema = dict.fromkeys(("cohort", "case_id", "slide_id", "subgroup_value"), pl.String)
    slides = pl.DataFrame(groups.slides, schema, orient="row")
    of_patient = (
        pl.when(value.drop_nulls().n_unique() > 1).then(pl.lit("(mixed)")).otherwise(value.drop_nulls().first())
    )
    by_level = {
        "slide": slides,
        "patient": slides.with_columns(of_patient.over("cohort", "case_id").alias("subgroup_value")),
    }
    for level, own in by_level.items():
        id_ = ["cohort", "slide_id" if level == "slide" else "case_id"]
        own = own.select(*id_, value.fill_null("(missing)")).unique(id_)
        predictions, tested = (
            rows.filter(pl.col("part").is_in(["test", "external"]), level=level).join(own, id_, maintain_order="left")
            for rows in (pooled, inputs)
        )
        for row in pooled_rows(objective, predictions, tested.sort(value), "subgroup_value"):
            small = f"A small group: {row['patients']} of the {SMALL_GROUP} patients advised."
            notes = (small if row["patients"] < SMALL_GROUP else None, row["note"])
            yield row | {"subgroup": groups.column, "note": " ".join(filter(None, notes)) or None}


def _rows(
    objective: Objective,
    predictions: pl.DataFrame,
    inputs: pl.DataFrame,
    columns: tuple[str, ...],
    metrics: Mapping[str, Metric],
    stored: Mapping[Place, Mapping[str, Estimate]],
) -> Iterator[Row]:
    """Every group of the inputs gets its rows, even one with nothing to judge."""
    groups = predictions.partition_by(columns, as_dict=True)
    for place, slides in inputs.group_by(columns, maintain_order=True):
        where, rows = dict(zip(columns, place, strict=True)), groups.get(place, predictions.clear())
        known = stored.get(place, {})
        wanted = {name: metric for name, metric in metrics.items() if name not in known}
        found = {**known, **judged(rows, objective, wanted, with_intervals=where["part"] != "train")}
        if len(objective.classes) == 2:
            found |= _rates(sample_of(rows, of_calls=True))
        where["patients"] = rows["case_id"].n_unique()
        where["excluded"] = slides.remove(status=Status.OK.value)["slide_id"].n_unique()
        yield from (where | {"metric": name} | own._asdict() for name, own in found.items())


def _rates(sample: Sample) -> dict[str, Estimate]:
    """Where sites were held out, a site's patients may agree as a patient's slides do. The wider interval stands."""
    patients, targets, called = sample.rows
    units = [patients, [sample.groups.get(one, one) for one in patients]][: 1 + bool(len(sample.without_each_group))]
    each = [rates(targets == 1, called.argmax(axis=1) == 1, own) for own in units]
    return {name: max((own[name] for own in each), key=lambda one: (one.high or 0) - (one.low or 0)) for name in RATES}


class Validation(NamedTuple):
    value: float | None
    """Of the headline metric. None where the validation patients are too few for it."""
    loss: float


def validate(folders: Mapping[str, Path], objective: Objective, unit: str, folds: int) -> list[dict[str, Validation]]:
    """Judge each member in each fold, on the validation bags that all of them could read. No other row is used."""
    row = ["fold", "case_id", *(["slide_id"] if unit == "slide" else [])]
    members = {name: read_predictions(own, objective).filter(part="val", level=unit) for name, own in folders.items()}
    shared = reduce(lambda kept, own: kept.join(own, row, "semi"), members.values())
    if lacking := set(range(folds)).difference(shared["fold"]):
        raise StudyError(f"Fold {min(lacking)} has no usable validation patient to choose by. Raise splits.val.")
    members = {name: own.join(shared, row, "semi") for name, own in members.items()}
    return [
        {name: _validation(own.filter(fold=fold), objective) for name, own in members.items()} for fold in range(folds)
    ]


def best_of(folds: Sequence[Mapping[str, Validation]]) -> str:
    """Return the member with the highest mean headline metric.

    Small validation sets often tie: then the loss decides.
    """
    judged_folds = [fold for fold in folds if any(own.value is not None for own in fold.values())]

    def merit(name: str) -> tuple[float, float]:
        values = [-1.0 if (value := fold[name].value) is None else value for fold in judged_folds]
        return round(fmean(values or [0]), 12), -fmean(fold[name].loss for fold in folds)

    return max(folds[0], key=merit)


def averaged(members: Sequence[Mapping[Example, Floats]]) -> dict[Example, Floats]:
    """Average the members' predictions, leaving out any bag that one of them could not read."""
    shared = (one for one in members[0] if all(one in member for member in members))
    return {one: np.mean([member[one] for member in members], axis=0) for one in shared}


def _validation(rows: pl.DataFrame, objective: Objective) -> Validation:
    own = labelled(rows)
    return Validation(headline_value(rows, objective), objective.held_out_loss(own.predicted, own.targets))
