"""The rows of `reviewed_metrics`. No stage makes them: a held-out slide's review can change while no key does."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import polars as pl

from wsi_assets.objectives.objective import Label
from wsi_assets.plan.designs import Design
from wsi_assets.plan.reviewed import Reviewed
from wsi_assets.plan.study import Plan
from wsi_assets.stages.experiment.metrics import MetricsStage
from wsi_assets.stages.experiment.selection import SelectionStage
from wsi_assets.stages.results.stored_predictions import PLACE, judged, pooled_over_folds, read_predictions
from wsi_assets.stages.task import Task
from wsi_assets.store.tables import Row


def reviewed_metric_rows(plan: Plan, made: Iterable[Task]) -> Iterator[Row]:
    for task in made if plan.reviews.standing else ():
        if isinstance(task.stage, MetricsStage | SelectionStage):
            reviewed = Reviewed(design := plan.design(task.subject))
            if reviewed.corrected or reviewed.unfit:
                whose = {name: task.columns[name] for name in ("experiment", "seen_patients")}
                yield from (whose | row for row in _as_reviewed(design, reviewed, task))


def _as_reviewed(design: Design, reviewed: Reviewed, task: Task) -> Iterator[Row]:
    objective, ruled_out = design.objective, set(reviewed.unfit)
    predictions = read_predictions(task.artifact.folder, objective).remove(part="val")
    held_out = pooled_over_folds(predictions, design.held_out_groups)
    predicted_slides = set(held_out.filter(level="slide")["cohort", "slide_id"].rows())
    slides = defaultdict(list)  # Of each predicted row: a slide itself, or all of a patient's.
    for cohort, row in design.slides:
        if (cohort.name, row.slide_id) in predicted_slides or not predicted_slides:
            for slide_id in (row.slide_id, None):
                slides[cohort.name, row.case_id, slide_id].append((cohort, row))

    def label_of(labels: Iterable[Label | None]) -> Label | None:
        known = [label for label in labels if label is not None]
        return objective.patient_label(known) if known else None

    for place, rows in held_out.group_by(PLACE, maintain_order=True):
        labels, corrected, unfit = [], 0, 0
        for own in map(slides.__getitem__, rows["cohort", "case_id", "slide_id"].rows()):
            fit = [(cohort, row) for cohort, row in own if (cohort.name, row.slide_id) not in ruled_out]
            labels.append(label_of(reviewed.label(*one) for one in fit))
            corrected += labels[-1] != label_of(design.target.label(row) for _, row in fit)
            unfit += not fit
        kept, columns = rows.filter(pl.Series([one is not None for one in labels])), rows.select("^target_.*$").columns
        targets = objective.targets([label for label in labels if label is not None]).reshape(-1, len(columns))
        kept = kept.with_columns(pl.Series(name, values) for name, values in zip(columns, targets.T, strict=True))
        where: Row = dict(zip(PLACE, place, strict=True))
        where |= {"patients": kept["case_id"].n_unique(), "corrected": corrected, "unfit": unfit}
        for metric, found in judged(kept, objective, objective.metrics, with_intervals=True).items():
            yield where | {"metric": metric} | found._asdict()
