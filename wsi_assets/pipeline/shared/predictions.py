"""An experiment's predictions, as one frame with the columns of `all_predictions`."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from wsi_assets.cohorts.targets import FollowUp, Label
from wsi_assets.engine.database import Row
from wsi_assets.evaluation.judging import FEWEST_PATIENTS, Labelled, Sample
from wsi_assets.evaluation.weighted import Floats, calls_by_margin, log_odds
from wsi_assets.objectives.calibration import ClassCalibration
from wsi_assets.objectives.objective import Calibration, HeldOut, Objective
from wsi_assets.objectives.survival import risk_group

PREDICTIONS = "all_predictions.parquet"
PLACE = ("cohort", "part", "level")
BAG = (*PLACE, "case_id", "slide_id")
LABEL = ("label", "observed", "event")
IS_LABELLED = pl.col("label").is_not_null() | pl.col("observed").is_not_null()
IS_TESTED = pl.col("part").is_in(["test", "external"])
_NUMBERS = ("margin", "value", "low", "high", "risk_percentile")
_BY_CLASS = ("probabilities", "calibrated")
_SCHEMA = pl.Schema(
    {
        "fold": pl.Int64(),
        **dict.fromkeys((*BAG, "label", "predicted", "risk_group"), pl.String()),
        **dict.fromkeys((*_NUMBERS, "observed", "confidence"), pl.Float64()),
        "event": pl.Boolean(),
        **dict.fromkeys(_BY_CLASS, pl.List(pl.Float64)),
    }
)


def predictions_from(rows: Iterable[Row]) -> pl.DataFrame:
    """A column that a row lacks is null."""
    return pl.DataFrame(list(rows), _SCHEMA)


def label_columns(label: Label | None) -> Row:
    if isinstance(label, FollowUp):
        return {"observed": label.time, "event": label.event}
    return {"label" if isinstance(label, str) else "observed": label}


def with_patients(slides: pl.DataFrame, objective: Objective) -> pl.DataFrame:
    """Add each patient's prediction in each fold, where the model predicts slides."""
    patient = ("fold", "cohort", "part", "case_id")
    if objective.classes:
        grouped = slides.group_by(patient, maintain_order=True).agg(pl.col("label").drop_nulls(), "probabilities")
        rows = grouped.to_dicts()
        for row in rows:
            row["label"] = objective.patient_label(row["label"]) if row["label"] else None
            row["probabilities"] = objective.pool(np.array(row["probabilities"])).tolist()
        patients = predictions_from(rows)
    else:
        numbers = pl.col("observed", *_NUMBERS)
        # The mean of equal times must stay equal to other patients' times.
        same_or_mean = pl.when(numbers.n_unique() == 1).then(numbers.first()).otherwise(numbers.mean())
        counted = slides.filter(IS_LABELLED | ~IS_LABELLED.any().over(patient))
        patients = counted.group_by(patient, maintain_order=True).agg(same_or_mean, pl.col("event").first())
    return pl.concat([slides, patients.with_columns(level=pl.lit("patient"))], how="diagonal")


def with_margins(rows: pl.DataFrame, thresholds: Sequence[float]) -> pl.DataFrame:
    """`thresholds` holds each fold's operating point in log odds, or nothing."""
    if not thresholds:
        return rows
    return rows.with_columns(margin=log_odds(probabilities_of(rows, 2)) - np.take(thresholds, rows["fold"]))


def with_calibration(bags: pl.DataFrame, calibrations: Sequence[Calibration]) -> pl.DataFrame:
    """Give each number its interval and each risk its percentile, by its own fold's calibration."""
    described = [
        calibrations[fold].describe(np.array([[value]]), ())[0] for fold, value in bags["fold", "value"].rows()
    ]
    columns = {"low": "interval_low", "high": "interval_high", "risk_percentile": "risk_percentile"}
    return bags.with_columns(
        pl.Series(column, [one.get(name) for one in described], pl.Float64) for column, name in columns.items()
    )


def with_calibrated(rows: pl.DataFrame, objective: Objective) -> pl.DataFrame:
    """Calibrate what each fold tests, by held-out predictions of the cohort's other patients, if those are enough.

    They are the other folds' test patients, and so of other sites where sites are held out. A fold's own validation
    patients are too few, and have chosen its weights: they count only where no fold tests them.
    """
    classes = len(objective.classes)
    calibrated: list[list[float] | None] = [None] * len(rows)
    held_out = rows.filter(IS_LABELLED, pl.col("part").is_in(["test", "val"])).sort("part", maintain_order=True)
    held_out = held_out.unique(["level", "case_id", "slide_id"], keep="first", maintain_order=True)
    for (fold, level, part), judged in rows.with_row_index().filter(IS_TESTED).group_by("fold", "level", "part"):
        tested = rows.filter(pl.lit(part == "test"), fold=fold, part="test")
        others = held_out.filter(level=level).join(tested, "case_id", "anti", maintain_order="left")
        if others["case_id"].n_unique() < FEWEST_PATIENTS:
            continue
        known = HeldOut(list(probabilities_of(others, classes)[:, None]), objective.targets(others["label"].to_list()))
        found = ClassCalibration.fit(known, coverage=1).probabilities(probabilities_of(judged, classes)[None])
        for at, own in zip(judged["index"], found.tolist(), strict=True):
            calibrated[at] = own
    return rows.with_columns(calibrated=pl.Series(calibrated, dtype=pl.List(pl.Float64)))


def with_calls(rows: pl.DataFrame, objective: Objective) -> pl.DataFrame:
    """Say which class or risk group each row's numbers come to."""
    if not objective.classes:
        groups = [None if one is None else risk_group(one) for one in rows["risk_percentile"]]
        return rows.with_columns(risk_group=pl.Series(groups, dtype=pl.String))
    probabilities = probabilities_of(rows, len(objective.classes))
    calls = calls_by_margin(rows["margin"].to_numpy()) if rows["margin"].count() else probabilities.argmax(axis=1)
    return rows.with_columns(
        predicted=pl.Series(objective.classes).gather(calls), confidence=probabilities[np.arange(len(rows)), calls]
    )


def averaged(rows: pl.DataFrame, objective: Objective, by: Sequence[str]) -> pl.DataFrame:
    """Return the mean of the predictions that agree in these columns. `folds` counts them."""

    def by_class(column: pl.Expr) -> pl.Expr:
        each = [column.list.get(index).mean() for index in range(len(objective.classes))]
        return pl.when(column.count() > 0).then(pl.concat_list(each)) if each else column.first()

    means = [pl.col(_NUMBERS).mean(), *(by_class(pl.col(name)) for name in _BY_CLASS)]
    return with_calls(
        rows.group_by(by, maintain_order=True).agg(pl.col(LABEL).first(), *means, folds=pl.len()), objective
    )


def pooled_over_folds(rows: pl.DataFrame, objective: Objective) -> pl.DataFrame:
    """Count each slide or patient once, by the mean of the folds that have it in that part."""
    return averaged(rows, objective, BAG).sort(BAG)


def each_once(rows: pl.DataFrame, objective: Objective) -> pl.DataFrame:
    """Pool one place's patients, and give each a `fold` whose scale their `value` is on.

    That is the first that tested them. Where all folds tested everyone, their mean is one scale, as fold 0.
    """
    pooled = pooled_over_folds(rows, objective)
    if len(rows) == len(pooled) * rows["fold"].n_unique():
        return pooled.with_columns(fold=0)
    first = rows.sort("fold").unique("case_id", keep="first")["case_id", "fold", "value"]
    return pooled.drop("value").join(first, "case_id", maintain_order="left")


def labelled(rows: pl.DataFrame, objective: Objective) -> Labelled:
    """Each of the rows has a label."""
    patients = rows["case_id"].to_list()
    if classes := objective.classes:
        targets, calls = (objective.targets(rows[column].to_list()) for column in ("label", "predicted"))
        return Labelled(patients, targets, probabilities_of(rows, len(classes)), calls)
    observed = rows["observed", "event"] if objective.quantity == "risk" else rows["observed"]
    return Labelled(patients, observed.to_numpy().astype(float), rows.select("value").to_numpy())


def sample_of(rows: pl.DataFrame, objective: Objective, groups: Mapping[str, str] | None = None) -> Sample:
    """The rows are labelled, and of one place. `groups` has each patient's site, if sites were held out."""
    pooled, folds = pooled_over_folds(rows, objective), rows.partition_by("fold")
    folds_differ = any(len(fold) < len(pooled) for fold in folds)
    by_fold = [labelled(fold, objective) for fold in folds if folds_differ]
    return Sample(labelled(pooled, objective), by_fold, groups if groups and "external" not in rows["part"] else {})


def read_predictions(folder: Path, objective: Objective) -> pl.DataFrame:
    """Return each fold's predictions, from the artefact of an experiment's metrics or a sweep's selection."""
    if (folder / PREDICTIONS).exists():
        return pl.read_parquet(folder / PREDICTIONS, glob=False)
    return with_calls(_from_separate_tables(folder, objective), objective)


def read_thresholds(folder: Path) -> tuple[float, ...]:
    """Return each fold's operating point in log odds, or nothing if the experiment has none."""
    path = folder / "operating_points.parquet"
    return tuple(pl.read_parquet(path, glob=False)["log_odds"]) if path.exists() else ()


def _from_separate_tables(folder: Path, objective: Objective) -> pl.DataFrame:
    """Earlier releases stored a file for each of today's views. A converted study shows those until it runs."""

    def read(table: str) -> pl.DataFrame:
        return pl.read_parquet(folder / f"{table}.parquet", glob=False)

    if not objective.classes:
        rows = read("outcome_predictions").rename({"predicted": "value"})
        unit = "slide" if rows["slide_id"].count() else "patient"
        bags = predictions_from(rows.with_columns(level=pl.lit(unit)).to_dicts())
        return with_patients(bags, objective) if unit == "slide" else bags
    levels = []
    for level, prefix in (("slide", ""), ("patient", "patient_")):
        by_class = read(f"{prefix}probabilities")["probability"].reshape((-1, len(objective.classes))).arr.to_list()
        levels += read(f"{prefix}predictions").with_columns(level=pl.lit(level), probabilities=by_class).to_dicts()
    return with_margins(predictions_from(levels), read_thresholds(folder))


def probabilities_of(rows: pl.DataFrame, classes: int) -> Floats:
    return rows["probabilities"].list.to_array(classes).to_numpy()
