"""The rows of the tables about cohorts and experiments, for the keys that the study wants now."""

import json
from collections.abc import Iterator
from dataclasses import asdict

import polars as pl

from wsi_assets.models.catalog import row_of
from wsi_assets.operations.comparisons import comparison_rows
from wsi_assets.operations.marks import Marks
from wsi_assets.operations.reviewed_metrics import reviewed_metric_rows
from wsi_assets.operations.slide_rows import SlideRows
from wsi_assets.operations.study_warning import StudyWarning
from wsi_assets.operations.warnings import one_per_subject, study_warnings
from wsi_assets.plan.cohorts import CohortPlan
from wsi_assets.plan.study import Plan
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.stages.task import Task
from wsi_assets.store.artifacts import Metadata
from wsi_assets.store.database import frame, table_columns, timestamp
from wsi_assets.store.tables import Row

Piece = tuple[str, pl.LazyFrame]


def study_pieces(study: LiveStudy, made: list[Task]) -> Iterator[Piece]:
    stored = [(task, metadata) for task in made if (metadata := study.freshness.current(task))]
    yield "artifacts", frame(row for one in stored if (row := _artifact_row(*one)))
    slides = SlideRows(made, study.freshness)
    for cohort in study.plan.cohorts:
        yield "slides", frame({name: row[name] for name in table_columns()["slides"]} for row in slides.of(cohort))
        yield from _cohort_pieces(cohort)
    warnings = list(study_warnings(study, study.plan.tasks))
    yield "warnings", frame(map(StudyWarning.as_row, one_per_subject(warnings)))
    marks = {name: Marks(study.plan, name, warnings) for name in study.settings.experiments}
    for name in study.settings.experiments:
        yield from _experiment_pieces(study.plan, name)
        yield "experiment_cohorts", frame(marks[name].cohort_rows())
    for task, metadata in stored:
        for table, rows in _stored_tables(task, metadata):
            yield table, marks[task.subject].on_external_scores(rows) if table == "external_scores" else rows
    yield "model_comparisons", frame(comparison_rows(study.plan, made))
    yield "reviewed_metrics", frame(reviewed_metric_rows(study.plan, made))


def _artifact_row(task: Task, metadata: Metadata) -> Row | None:
    """Return a row of `artifacts`, or None for an unusable slide, whose artefact has no file."""
    files = (task.stage.main_file, *(f"{table}.parquet" for table in task.stage.tables))
    if (main_file := next((name for name in files if name in metadata.files), None)) is None:
        return None
    return {
        "asset": task.asset,
        "cohort": task.cohort,
        "subject": task.subject,
        "key": task.artifact.key,
        "path": task.artifact.path_in_study(main_file),
        "bytes": sum(file.bytes for file in metadata.files.values()),
        "seconds": metadata.seconds,
        "created_at": timestamp(metadata.created_at),
    }


def _stored_tables(task: Task, metadata: Metadata) -> Iterator[Piece]:
    for table in (table for table in task.stage.tables if f"{table}.parquet" in metadata.files):
        rows = pl.scan_parquet(task.artifact.folder / f"{table}.parquet", glob=False)
        whose = {**task.columns, "key": task.artifact.key}
        added = {name: pl.lit(value) for name, value in whose.items() if name in table_columns()[table]}
        paths = (name for name in task.stage.path_columns if name in rows.collect_schema())
        added |= {name: pl.lit(task.artifact.path_in_study("")) + pl.col(name).cast(pl.String) for name in paths}
        yield table, rows.with_columns(**added)


def _cohort_pieces(cohort: CohortPlan) -> Iterator[Piece]:
    yield "cohorts", frame([{"cohort": cohort.name, **cohort.settings.model_dump(include={"rescan_of", "resample"})}])
    attributes = (
        {"cohort": cohort.name, "slide_id": row.slide_id, "name": name, "value": value}
        for row in cohort.reviewed_sheet.rows
        for name, value in row.values.items()
        if name != "label"
    )
    yield "slide_attributes", frame(attributes)


def _experiment_pieces(plan: Plan, name: str) -> Iterator[Piece]:
    experiment, design = plan.experiment(name), plan.design(name)
    settings, splits, family = design.settings, design.settings.splits, row_of(design.recipe).family
    description = {
        **experiment.columns,
        "sweep": design.sweep,
        "cohort": design.cohort.name,
        "target": design.target.columns[0],
        "event": design.target.columns[-1] if settings.event else None,
        "init_from": settings.init_from,
        "selection": settings.select,
        "unit": design.recipe.unit,
        "metric": design.objective.metric,
        "covariates": list(design.covariates.columns),
        "classes": list(design.target.classes),
        "task": settings.task,
        "model": settings.model,
        "encoder": plan.encoder_of(name) or design.folder or None,
        "label_fraction": settings.label_fraction,
        "split_scheme": "folder" if splits.folder else "fixed_test" if splits.test_where else splits.scheme,
        "group_by": splits.group_by,
        "left_out": sum(design.target.label(row) is None for row in design.rows),
        "recipe": design.recipe.training.recipe,
        "clustering": design.recipe.clam.clustering if family == "clam" else None,
        "settings": json.dumps(
            {key: value for key, value in asdict(experiment.recipe).items() if key in {"model", "training", family}}
        ),
    }
    if members := [
        plan.encoder_of(one.subject) or plan.design(one.subject).folder or None for one in experiment.members
    ]:
        description |= {
            "model": settings.select,
            "encoder": members[0] if len(set(members)) == 1 else None,
            "clustering": None,
            "settings": json.dumps({"members": [one.subject for one in experiment.members]}),
        }
    yield "experiments", frame([description])
    shortcuts = (one._asdict() | {"experiment": name} for one in plan.shortcuts(name))
    yield "shortcuts", frame(shortcuts).drop("is_site", strict=False)
    parts = (
        {"fold": fold, "cohort": one.cohort, "slide_id": one.slide_id, "case_id": one.case_id, "part": one.part}
        for fold, examples in enumerate(experiment.folds)
        for one in examples
    )
    yield "splits", frame(parts).with_columns(experiment=pl.lit(name))
