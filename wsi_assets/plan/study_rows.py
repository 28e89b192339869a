"""The rows of the tables about cohorts and experiments, for the keys that the study wants now."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import polars as pl

from wsi_assets.errors import Status
from wsi_assets.plan.cohorts import CohortPlan
from wsi_assets.plan.experiments import ExperimentPlan
from wsi_assets.plan.study import Plan
from wsi_assets.stages.cohort_manifest import MISSING
from wsi_assets.stages.orders import FeaturesOrder, ManifestOrder, MaskOrder
from wsi_assets.stages.task import Task
from wsi_assets.store.artifacts import Artifact, Record

Row = dict[str, Any]
Piece = tuple[str, pl.LazyFrame]
Records = Mapping[Artifact, Record]
_SLIDE_COLUMNS = ("status", "reason", "source_mpp", "tissue_mm2", "discarded_mm2", "patches")


def study_pieces(plan: Plan, made: list[Task], records: Records) -> Iterator[Piece]:
    folder = plan.study.folder
    yield "artifacts", frame(_artifact_rows(made, records, folder))
    damaged = _damage_found_in_encoding(made, records)
    for cohort in plan.cohorts:
        yield (
            "cohorts",
            frame([{"cohort": cohort.name, **cohort.settings.model_dump(include={"rescan_of", "resample"})}]),
        )
        yield from _cohort_pieces(cohort, records, damaged, folder)
    for experiment in plan.experiments:
        yield from _experiment_pieces(experiment, records)


def frame(rows: Iterable[Row]) -> pl.LazyFrame:
    return pl.LazyFrame(list(rows), infer_schema_length=None)


def _artifact_rows(made: list[Task], records: Records, study_folder: Path) -> Iterator[Row]:
    for task in made:
        if task.order.main_file in (record := records[task.artifact]).file_bytes:
            yield {
                "asset": task.asset,
                "cohort": task.cohort,
                "subject": task.subject,
                "key": task.artifact.key,
                "path": (task.artifact.folder / task.order.main_file).relative_to(study_folder).as_posix(),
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


def _cohort_pieces(
    cohort: CohortPlan, records: Records, damaged: Mapping[str, Row], study_folder: Path
) -> Iterator[Piece]:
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
                preview = (mask.folder / MaskOrder.preview_file).relative_to(study_folder).as_posix()
        where = {"path": str(found.file.path), "reachable": found.reachable, "preview": preview}
        return {name: known.get(name) for name in _SLIDE_COLUMNS} | where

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


def _experiment_pieces(experiment: ExperimentPlan, records: Records) -> Iterator[Piece]:
    settings, splits = experiment.settings, experiment.settings.splits
    named = pl.lit(experiment.name).alias("experiment")
    description = {
        "cohort": experiment.cohort.name,
        "target": experiment.target.column,
        "classes": list(experiment.target.classes),
        "task": settings.task,
        "model": settings.model,
        "encoder": experiment.space and experiment.space.name,
        "label_fraction": settings.label_fraction,
        "split_scheme": "folder" if splits.folder else "fixed_test" if splits.test_where else splits.scheme,
        "group_by": splits.group_by,
        "left_out": sum(experiment.target.label(row) is None for row in experiment.rows),
    }
    yield "experiments", frame([description]).with_columns(named)
    parts = (
        {"fold": fold, "cohort": one.cohort, "slide_id": one.slide_id, "case_id": one.case_id, "part": one.part}
        for fold, examples in enumerate(experiment.folds)
        for one in examples
    )
    yield "splits", frame(parts).with_columns(named)
    for fold, checkpoint in enumerate(experiment.checkpoints):
        yield from _stored_tables(checkpoint, records, named, pl.lit(fold).alias("fold"))
    yield from _stored_tables(experiment.metrics, records, named)


def _stored_tables(task: Task, records: Records, *columns: pl.Expr) -> Iterator[Piece]:
    """Each Parquet file of an artefact is named after its table."""
    for name in records[task.artifact].file_bytes if task.artifact in records else ():
        if name.endswith(".parquet"):
            rows = pl.scan_parquet(task.artifact.folder / name, glob=False)
            yield name.removesuffix(".parquet"), rows.with_columns(*columns, key=pl.lit(task.artifact.key))
