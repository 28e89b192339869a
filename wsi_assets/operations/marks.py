"""What each experiment's figures must say of themselves: who was held out, and the marks that touch them."""

from collections.abc import Iterable, Iterator

from wsi_assets.doubts import Doubt, Effect, marks_among
from wsi_assets.operations.study_warning import StudyWarning
from wsi_assets.plan.cohorts import CohortPlan
from wsi_assets.plan.design_doubts import shared_with_training
from wsi_assets.plan.designs import Design
from wsi_assets.plan.study import Plan
from wsi_assets.store.tables import Row

_OF_THE_FOLDS = {Doubt.SHORTCUT, Doubt.SHARED_SITES, Doubt.UNKNOWN_SITE, Doubt.REVIEWED_LABELS, Doubt.REVIEWED_UNFIT}
"""These flatter the test folds, and no external cohort."""


def experiment_cohort_rows(plan: Plan, warnings: Iterable[StudyWarning]) -> Iterator[Row]:
    marked = [one for one in warnings if one.effect is Effect.MARK and not one.is_of_design]
    for name in plan.study.experiments:
        design, planned = plan.design(name), set(plan.experiment(name).marks)
        own_tasks = {task.artifact.key for task in plan.tasks_of([name])} if any(one.task for one in marked) else set()
        own = [one for one in marked if not one.task or one.task.artifact.key in own_tasks]
        for cohort in (design.cohort, *design.external):
            kinds = planned if cohort is design.cohort else planned - _OF_THE_FOLDS
            kinds = kinds | {kind for kind, _ in shared_with_training(design, cohort)} | _touching(own, design, cohort)
            marks = list(map(str, marks_among(kinds))) or None
            yield {"experiment": name, "cohort": cohort.name, "held_out": design.held_out(cohort), "marks": marks}


def _touching(warnings: Iterable[StudyWarning], design: Design, tested: CohortPlan) -> set[str]:
    """A figure rests on the slides that it tests, and on those that trained its model."""
    slides = {
        name: {row.slide_id for row in rows}
        for cohort, rows in ((tested, tested.sheet.rows), (design.cohort, design.labelled_rows))
        for name in (cohort.name, *(leaf.name for leaf in cohort.leaves))
    }
    return {
        one.kind
        for one in warnings
        if (one.subject in slides.get(str(one.cohort), ()) if one.is_of_file else one.task or one.cohort in slides)
    }
