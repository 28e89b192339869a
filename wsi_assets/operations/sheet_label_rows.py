"""The rows of `sheet_label_metrics`. No stage makes them: a label under a correction can change while no key does."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import polars as pl

from wsi_assets.objectives.objective import Label
from wsi_assets.plan.designs import Design
from wsi_assets.plan.study import Plan
from wsi_assets.stages.experiment.metrics import MetricsStage
from wsi_assets.stages.experiment.selection import SelectionStage
from wsi_assets.stages.results.stored_predictions import PLACE, judged, labelled, pooled_over_folds, read_predictions
from wsi_assets.stages.task import Task
from wsi_assets.store.tables import Row

_Labels = Mapping[tuple[str, str], Mapping[str, Label]]
"""By cohort and patient, and then by slide."""


def sheet_label_rows(plan: Plan, made: Iterable[Task]) -> Iterator[Row]:
    for task in made if plan.reviews.standing else ():
        if (
            isinstance(task.stage, MetricsStage | SelectionStage)
            and (design := plan.design(task.subject)).corrected_slides
        ):
            whose = {name: task.columns[name] for name in ("experiment", "seen_patients")}
            yield from (whose | row for row in _judged_by_sheet(design, task))


def _judged_by_sheet(design: Design, task: Task) -> Iterator[Row]:
    objective, labels = design.objective, _own_labels(design)
    held_out = pooled_over_folds(read_predictions(task.artifact.folder, objective).remove(part="val"))
    predicted_slides = set(held_out.filter(level="slide")["cohort", "slide_id"].rows())

    def label_of(cohort: str, patient: str, slide_id: str | None) -> Label | None:
        by_slide = labels.get((cohort, patient), {})
        if slide_id:
            return by_slide.get(slide_id)
        pooled = [own for name, own in by_slide.items() if (cohort, name) in predicted_slides or not predicted_slides]
        return objective.patient_label(pooled) if pooled else None

    for place, rows in held_out.group_by(PLACE, maintain_order=True):
        own = [label_of(*ids) for ids in rows["cohort", "case_id", "slide_id"].rows()]
        kept = rows.filter(pl.Series([label is not None for label in own]))
        columns, reviewed = kept.select("^target_.*$").columns, labelled(kept).targets
        targets = objective.targets([label for label in own if label is not None]).reshape(-1, len(columns))
        unchanged = np.isclose(targets, reviewed.reshape(targets.shape), rtol=1e-12, atol=0).all(axis=1).sum()
        kept = kept.with_columns(pl.Series(name, values) for name, values in zip(columns, targets.T, strict=True))
        where: Row = dict(zip(PLACE, place, strict=True))
        where |= {"patients": kept["case_id"].n_unique(), "corrected": len(rows) - int(unchanged)}
        for metric, found in judged(kept, objective, objective.metrics, with_intervals=True).items():
            yield where | {"metric": metric} | found._asdict()


def _own_labels(design: Design) -> _Labels:
    rows = [(cohort, cohort.own_sheet.by_slide[row.slide_id]) for cohort, row in design.slides]
    target = design.target
    if not target.classes:  # It knows the numbers by their text, and so only those that the reviews have left.
        by_cohort = [[row for of, row in rows if of is cohort] for cohort in (design.cohort, *design.external)]
        target = design.objective.read_target(design.question, design.cohort.own_sheet, by_cohort)
    labels: dict[tuple[str, str], dict[str, Label]] = defaultdict(dict)
    for cohort, row in rows:
        if (label := target.label(row)) is not None:
            labels[cohort.name, row.case_id][row.slide_id] = label
    return labels
