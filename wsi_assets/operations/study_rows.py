"""The rows of the tables about cohorts and experiments, for the keys that the study wants now."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict

import polars as pl

from wsi_assets.cohorts.targets import Label
from wsi_assets.doubts import MARKING_SCORES, Doubt, marks_among
from wsi_assets.engine.artifacts import Metadata
from wsi_assets.engine.database import Row, frame, table_columns, timestamp
from wsi_assets.engine.task import Task
from wsi_assets.models.catalog import row_of
from wsi_assets.operations.comparisons import comparison_rows
from wsi_assets.operations.slide_rows import SlideRows
from wsi_assets.operations.warnings import StudyWarning, study_warnings, warning_rows
from wsi_assets.pipeline.experiment.metrics import MetricsStage
from wsi_assets.pipeline.experiment.selection import SelectionStage
from wsi_assets.pipeline.experiment.statistics import StatisticsStage
from wsi_assets.pipeline.plan.cohorts import CohortPlan
from wsi_assets.pipeline.plan.design_doubts import shared_with_training
from wsi_assets.pipeline.plan.designs import Design, Reviewed
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.pipeline.shared.metric_rows import estimate_rows, estimates
from wsi_assets.pipeline.shared.predictions import (
    IS_LABELLED,
    IS_TESTED,
    LABEL,
    PLACE,
    label_columns,
    predictions_from,
    read_predictions,
    sample_of,
)
from wsi_assets.serving.live_study import LiveStudy

_OF_THE_FOLDS = {Doubt.SHORTCUT, Doubt.SHARED_SITES, Doubt.UNKNOWN_SITE, Doubt.REVIEWED_LABELS, Doubt.REVIEWED_UNFIT}
"""These flatter the test folds, and no external cohort."""
Piece = tuple[str, pl.LazyFrame]


class _ExperimentMarks:
    def __init__(self, plan: Plan, experiment: str, warnings: Iterable[StudyWarning]) -> None:
        self._design, self._planned = plan.design(experiment), set(plan.experiment(experiment).marks)
        scope = plan.experiment(experiment)
        read = {(bags.cohort, bags.features) for one in scope.members or [scope] for bags in one.maps}
        self._features = dict(read) if len(dict(read)) == len(read) and scope.recipe.sees_image else {}
        marked = [one for one in warnings if marks_among([one.kind]) and not one.is_of_design]
        own = {task.artifact.key for task in plan.tasks_of([experiment])} if any(one.task for one in marked) else set()
        self._warnings = [one for one in marked if not one.task or one.task.artifact.key in own]

    def cohort_rows(self) -> Iterator[Row]:
        """A figure rests on the slides that it tests, and on those that trained its model."""
        design = self._design
        of_training = self._touching(design.cohort, {row.slide_id for row in design.labelled_rows})
        for cohort in (design.cohort, *design.external):
            kinds = self._planned | {one.kind for one in of_training}
            if cohort is not design.cohort:
                kinds -= _OF_THE_FOLDS
                kinds |= {kind for kind, _ in shared_with_training(design, cohort)}
                kinds |= {one.kind for one in self._touching(cohort, set(cohort.sheet.by_slide))}
            marks = list(map(str, marks_among(kinds))) or None
            yield {
                "experiment": design.name,
                "cohort": cohort.name,
                "held_out": design.held_out(cohort),
                "marks": marks,
                "features": self._features.get(cohort.name),
            }

    def on_external_scores(self, scores: pl.LazyFrame) -> pl.LazyFrame:
        """Doubt an external slide for what a scan would be doubted for."""
        of_model = [one.of_model for one in marks_among(self._planned) if one in MARKING_SCORES]
        of_slide: dict[object, list[str]] = defaultdict(list)
        for cohort in self._design.external:
            for one in self._touching(cohort, set(cohort.sheet.by_slide)):
                if one.is_of_file:
                    of_slide[cohort.name, one.subject].append(one.message)
        rows = scores.collect().to_dicts()
        for row in rows:
            if doubts := [*of_slide[row["cohort"], row["slide_id"]], *of_model]:
                row |= {"doubtful": True, "warning": " ".join(filter(None, [row["warning"], *doubts]))}
        return pl.LazyFrame(rows, scores.collect_schema() | {"warning": pl.String()})

    def _touching(self, cohort: CohortPlan, slides: set[str]) -> list[StudyWarning]:
        names = {cohort.name, *(leaf.name for leaf in cohort.leaves)}
        return [one for one in self._warnings if one.cohort in names and (one.subject in slides or not one.is_of_file)]


def _reviewed_metrics(plan: Plan, made: Iterable[Task]) -> Iterator[Row]:
    """No stage makes these rows: a held-out slide's review can change while no key does."""
    for task in made if plan.reviews.standing else ():
        if isinstance(task.stage, MetricsStage | SelectionStage):
            design = plan.design(task.subject)
            reviewed = design.reviewed
            if reviewed.corrected or reviewed.unfit:
                whose = {**task.columns, "kind": "reviewed", "key": task.artifact.key}
                yield from (whose | row for row in _as_reviewed(design, reviewed, task))


def _as_reviewed(design: Design, reviewed: Reviewed, task: Task) -> Iterator[Row]:
    objective, ruled_out = design.objective, set(reviewed.unfit)
    tested = read_predictions(task.artifact.folder, objective).filter(IS_TESTED, IS_LABELLED)
    predicted_slides = set(tested.filter(level="slide")["cohort", "slide_id"].rows())
    slides = defaultdict(list)  # Of each predicted row: a slide itself, or all of a patient's.
    for cohort, row in design.slides:
        if (cohort.name, row.slide_id) in predicted_slides or not predicted_slides:
            for slide_id in (row.slide_id, None):
                slides[cohort.name, row.case_id, slide_id].append((cohort, row))

    def label_of(labels: Iterable[Label | None]) -> Label | None:
        known = [label for label in labels if label is not None]
        return objective.patient_label(known) if known else None

    for place, rows in tested.group_by(PLACE, maintain_order=True):
        bags, labels, corrected, unfit = rows["cohort", "case_id", "slide_id"].rows(), {}, 0, 0
        for bag in set(bags):
            fit = [(cohort, row) for cohort, row in slides[bag] if (cohort.name, row.slide_id) not in ruled_out]
            labels[bag] = label_of(reviewed.label(*one) for one in fit)
            corrected += labels[bag] != label_of(design.target.label(row) for _, row in fit)
            unfit += not fit
        relabelled = rows.with_columns(predictions_from(label_columns(labels[bag]) for bag in bags)[LABEL])
        sample = sample_of(relabelled.filter(IS_LABELLED), objective, design.held_out_groups)
        where = dict(zip(PLACE, place, strict=True), corrected=corrected, unfit=unfit)
        yield from (where | row for row in estimate_rows(sample, estimates(sample, objective, objective.metrics)))


def study_pieces(study: LiveStudy, made: list[Task]) -> Iterator[Piece]:
    stored = [(task, metadata) for task in made if (metadata := study.freshness.current(task))]
    yield "artifacts", frame(_artifact_rows(stored))
    slides = SlideRows(made, study.freshness)
    for cohort in study.plan.cohorts:
        yield "slides", frame({name: row[name] for name in table_columns()["slides"]} for row in slides.of(cohort))
        yield from _cohort_pieces(cohort)
    warnings = list(study_warnings(study, study.plan.tasks))
    yield "warnings", frame(warning_rows(warnings))
    marks = {name: _ExperimentMarks(study.plan, name, warnings) for name in study.settings.experiments}
    for name in study.settings.experiments:
        yield from _experiment_pieces(study.plan, name)
        yield "experiment_cohorts", frame(marks[name].cohort_rows())
    with_statistics = {task.subject for task in made if isinstance(task.stage, StatisticsStage)}
    for task, metadata in stored:
        tables: Iterable[str] = task.stage.tables
        if isinstance(task.stage, MetricsStage | SelectionStage) and task.subject not in with_statistics:
            tables = table_columns()  # Earlier releases stored a file for each view, which stands in until then.
        for table, rows in _stored_tables(task, (table for table in tables if f"{table}.parquet" in metadata.files)):
            yield table, marks[task.subject].on_external_scores(rows) if table == "external_scores" else rows
    yield "model_comparisons", frame(comparison_rows(study.plan, made))
    yield "all_metrics", frame(_reviewed_metrics(study.plan, made))


def _artifact_rows(stored: Iterable[tuple[Task, Metadata]]) -> Iterator[Row]:
    """An unusable slide has no row, since its artefact has no file."""
    for task, metadata in stored:
        files = (task.stage.main_file, *(name for name in metadata.files if name.endswith(".parquet")))
        if main_file := next((name for name in files if name in metadata.files), None):
            yield {
                "asset": task.asset,
                "cohort": task.cohort,
                "subject": task.subject,
                "key": task.artifact.key,
                "path": task.artifact.path_in_study(main_file),
                "bytes": sum(file.bytes for file in metadata.files.values()),
                "seconds": metadata.seconds,
                "created_at": timestamp(metadata.created_at),
            }


def _stored_tables(task: Task, tables: Iterable[str]) -> Iterator[Piece]:
    for table in tables:
        rows = pl.scan_parquet(task.artifact.folder / f"{table}.parquet", glob=False)
        owner = {**task.columns, "key": task.artifact.key}
        added = {name: pl.lit(value) for name, value in owner.items() if name in table_columns()[table]}
        paths = (name for name in task.stage.path_columns if name in rows.collect_schema())
        added |= {name: pl.lit(task.artifact.path_in_study("")) + pl.col(name).cast(pl.String) for name in paths}
        yield table, rows.with_columns(**added)


def _cohort_pieces(cohort: CohortPlan) -> Iterator[Piece]:
    settings = cohort.settings.model_dump(include={"rescan_of", "resample", "id_prefix"})
    yield "cohorts", frame([{"cohort": cohort.name, **settings}])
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
    members = [one.subject for one in experiment.members]
    encoders = {plan.encoder_of(one) or plan.design(one).folder or None for one in members or [name]}
    recipe = {key: value for key, value in asdict(experiment.recipe).items() if key in {"model", "training", family}}
    description = {
        **experiment.columns,
        "sweep": design.sweep,
        "cohort": design.cohort.name,
        "target": design.target.columns[0],
        "event": design.target.columns[-1] if settings.event else None,
        "horizons": list(settings.horizons),
        "time_unit": settings.known_time_unit,
        "init_from": settings.init_from,
        "site_robust": design.recipe.site_robust,
        "selection": settings.select,
        "unit": design.recipe.unit,
        "metric": design.objective.metric,
        "covariates": list(design.covariates.columns),
        "classes": list(design.target.classes),
        "task": settings.task,
        "model": settings.select if members else settings.model,
        "encoder": encoders.pop() if len(encoders) == 1 else None,
        "label_fraction": settings.label_fraction,
        "split_scheme": "folder" if splits.folder else "fixed_test" if splits.test_where else splits.scheme,
        "group_by": splits.group_by,
        "left_out": sum(design.target.label(row) is None for row in design.rows),
        "recipe": design.recipe.training.recipe,
        "clustering": design.recipe.clam.clustering if family == "clam" and not members else None,
        "settings": json.dumps({"members": members} if members else recipe),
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
