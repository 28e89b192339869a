"""The rows of the tables about cohorts and experiments, for the keys that the study wants now."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from datetime import datetime
from typing import Any

import polars as pl

from wsi_assets.errors import Status
from wsi_assets.models.catalog import MODELS
from wsi_assets.plan.cohorts import CohortPlan
from wsi_assets.plan.experiments import ExperimentPlan
from wsi_assets.plan.shortcuts import open_shortcuts
from wsi_assets.plan.study import Plan
from wsi_assets.stages.cohort_manifest import MISSING
from wsi_assets.stages.orders import FeaturesOrder, ManifestOrder, MaskOrder
from wsi_assets.stages.task import Task
from wsi_assets.store.artifacts import Artifact, Record

Row = dict[str, Any]
Piece = tuple[str, pl.LazyFrame]
Records = Mapping[Artifact, Record]
_SLIDE_COLUMNS = ("status", "reason", "source_mpp", "tissue_mm2", "discarded_mm2", "patches")
_QC_COLUMNS = ("pen_mm2", "edge_mm2", "blur", "outlined", "provenance")


def study_pieces(plan: Plan, made: list[Task], records: Records) -> Iterator[Piece]:
    yield "artifacts", frame(_artifact_rows(made, records))
    damaged = _damage_found_in_encoding(made, records)
    for cohort in plan.cohorts:
        yield (
            "cohorts",
            frame([{"cohort": cohort.name, **cohort.settings.model_dump(include={"rescan_of", "resample"})}]),
        )
        yield from _cohort_pieces(cohort, records, damaged)
    for experiment in plan.experiments:
        yield from _experiment_pieces(plan, experiment, records)
    for task in made:
        if task.asset == "hidisc_encoder":
            encoder, run = pl.lit(task.subject.partition(".")[0]).alias("encoder"), pl.lit(task.subject).alias("run")
            yield from _stored_tables(task, records, encoder, run)


def frame(rows: Iterable[Row]) -> pl.LazyFrame:
    return pl.LazyFrame(list(rows), infer_schema_length=None)


def _artifact_rows(made: list[Task], records: Records) -> Iterator[Row]:
    for task in made:
        if task.order.main_file in (record := records[task.artifact]).file_bytes:
            yield {
                "asset": task.asset,
                "cohort": task.cohort,
                "subject": task.subject,
                "key": task.artifact.key,
                "path": task.artifact.path_in_study(task.order.main_file),
                "bytes": sum(record.file_bytes.values()),
                "seconds": record.seconds,
                "created_at": datetime.fromisoformat(record.created_at),
            }


def _damage_found_in_encoding(made: list[Task], records: Records) -> dict[str, Row]:
    """A mask is read from a coarse level, so a damaged tile may show only later. Keyed by fingerprint."""
    return {
        task.order.slide.fingerprint: summary
        for task in made
        if isinstance(task.order, FeaturesOrder)
        and (summary := records[task.artifact].summary)["status"] == Status.UNREADABLE
    }


def _cohort_pieces(cohort: CohortPlan, records: Records, damaged: Mapping[str, Row]) -> Iterator[Piece]:
    inspected: dict[str, Row] = {}
    if cohort.manifest.artifact in records:
        manifest = pl.read_parquet(cohort.manifest.artifact.folder / ManifestOrder.main_file, glob=False)
        inspected = manifest.rows_by_key("slide_id", named=True, unique=True)

    def measured(slide_id: str) -> Row:
        if (found := cohort.found.get(slide_id)) is None:
            return MISSING
        known, preview = dict(inspected.get(slide_id, {})), None
        if found.slide:
            mask, patch_bag = found.slide.mask.artifact, cohort.patch_bags[slide_id].artifact
            for artifact in (mask, patch_bag):
                known |= records[artifact].summary if artifact in records else {}
            known |= damaged.get(found.file.fingerprint, {})
            if "tissue_mm2" in known:
                preview = mask.path_in_study(MaskOrder.preview_file)
        where = {"path": str(found.file.path), "reachable": found.reachable, "preview": preview}
        return {name: known.get(name) for name in (*_SLIDE_COLUMNS, *_QC_COLUMNS)} | where

    rows = cohort.sheet.rows
    slides = (
        {"slide_id": row.slide_id, "case_id": row.case_id, "label": row.get("label")} | measured(row.slide_id)
        for row in rows
    )
    attributes = (
        {"cohort": cohort.name, "slide_id": row.slide_id, "name": name, "value": value}
        for row in rows
        for name, value in row.values.items()
        if name != "label"
    )
    yield "slides", frame(slides).with_columns(cohort=pl.lit(cohort.name))
    yield "slide_attributes", frame(attributes)


def _experiment_pieces(plan: Plan, experiment: ExperimentPlan, records: Records) -> Iterator[Piece]:
    design, settings, splits = experiment.design, experiment.design.settings, experiment.design.settings.splits
    named = pl.lit(experiment.name).alias("experiment")
    marked = pl.lit(bool(experiment.seen_patients)).alias("seen_patients")
    family = MODELS[settings.model].family
    description = {
        "sweep": design.sweep,
        "cohort": design.cohort.name,
        "target": design.target.column,
        "classes": list(design.target.classes),
        "task": settings.task,
        "model": settings.model,
        "encoder": plan.encoder_of(experiment.name),
        "label_fraction": settings.label_fraction,
        "split_scheme": "folder" if splits.folder else "fixed_test" if splits.test_where else splits.scheme,
        "group_by": splits.group_by,
        "left_out": sum(design.target.label(row) is None for row in design.rows),
        "recipe": design.recipe.training.recipe,
        "clustering": design.recipe.clam.clustering if family == "clam" else None,
        "settings": json.dumps(
            {key: value for key, value in asdict(design.recipe).items() if key in {"model", "training", family}}
        ),
    }
    yield "experiments", frame([description]).with_columns(named, marked)
    yield (
        "shortcuts",
        frame(shortcut._asdict() | {"experiment": design.name} for shortcut in open_shortcuts(plan.study, design)),
    )
    parts = (
        {"fold": fold, "cohort": one.cohort, "slide_id": one.slide_id, "case_id": one.case_id, "part": one.part}
        for fold, examples in enumerate(experiment.folds)
        for one in examples
    )
    yield "splits", frame(parts).with_columns(named)
    for fold, tasks in enumerate(zip(experiment.codebooks, experiment.checkpoints, strict=True)):
        for task in filter(None, tasks):
            yield from _stored_tables(task, records, named, pl.lit(fold).alias("fold"))
    yield from _stored_tables(plan.views(design.name).report, records, named)
    for task in filter(None, (experiment.knn, experiment.metrics, *plan.views(design.name).annotation_metrics)):
        yield from _stored_tables(task, records, named, marked)


def _stored_tables(task: Task, records: Records, *columns: pl.Expr) -> Iterator[Piece]:
    """Each Parquet file of an artefact is named after its table."""
    for name in records[task.artifact].file_bytes if task.artifact in records else ():
        if name.endswith(".parquet"):
            rows = pl.scan_parquet(task.artifact.folder / name, glob=False)
            yield name.removesuffix(".parquet"), rows.with_columns(*columns, key=pl.lit(task.artifact.key))
