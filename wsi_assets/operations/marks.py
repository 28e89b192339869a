"""What an experiment's figures and external scores must say of themselves: who was held out, and their marks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import polars as pl

from wsi_assets.doubts import MARKING_SCORES, Doubt, Effect, marks_among
from wsi_assets.operations.study_warning import StudyWarning
from wsi_assets.plan.cohorts import CohortPlan
from wsi_assets.plan.design_doubts import shared_with_training
from wsi_assets.plan.study import Plan
from wsi_assets.store.tables import Row

_OF_THE_FOLDS = {Doubt.SHORTCUT, Doubt.SHARED_SITES, Doubt.UNKNOWN_SITE, Doubt.REVIEWED_LABELS, Doubt.REVIEWED_UNFIT}
"""These flatter the test folds, and no external cohort."""


class Marks:
    def __init__(self, plan: Plan, experiment: str, warnings: Iterable[StudyWarning]) -> None:
        self._design, self._planned = plan.design(experiment), set(plan.experiment(experiment).marks)
        marked = [one for one in warnings if one.effect is Effect.MARK and not one.is_of_design]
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
            }

    def on_external_scores(self, scores: pl.LazyFrame) -> pl.LazyFrame:
        """Doubt an external slide for what a scan would be doubted for."""
        of_model = [one.of_model for one in marks_among(self._planned) if one in MARKING_SCORES]
        of_slide = defaultdict(list)
        for cohort in self._design.external:
            for one in self._touching(cohort, set(cohort.sheet.by_slide)):
                of_slide[cohort.name, one.subject] += [one.message] * one.is_of_file
        rows = scores.collect().to_dicts()
        for row in rows:
            if doubts := [*of_slide[row["cohort"], row["slide_id"]], *of_model]:
                row |= {"doubtful": True, "warning": " ".join(filter(None, [row["warning"], *doubts]))}
        return pl.LazyFrame(rows, scores.collect_schema() | {"warning": pl.String()})

    def _touching(self, cohort: CohortPlan, slides: set[str]) -> list[StudyWarning]:
        names = {cohort.name, *(leaf.name for leaf in cohort.leaves)}
        return [one for one in self._warnings if one.cohort in names and (one.subject in slides or not one.is_of_file)]
