"""What reviews change in an experiment: what its networks learn from, and nothing else.

A reviewer checks a model's errors and not its lucky hits. So the sheet alone says who is held out, and with what label.
"""

from collections.abc import Iterator
from functools import cached_property

from wsi_assets.cohorts.sheet import SheetRow
from wsi_assets.cohorts.spellings import skeleton
from wsi_assets.cohorts.targets import require_one_label
from wsi_assets.doubts import Doubt
from wsi_assets.errors import StudyError, counted, some_of
from wsi_assets.objectives.objective import Label, Target
from wsi_assets.pipeline.plan.cohorts import CohortPlan
from wsi_assets.pipeline.plan.designs import Design
from wsi_assets.pipeline.plan.folds import Fold


class Reviewed:
    """A design as its reviewers would have it. Creating one raises whatever is wrong with their corrections."""

    def __init__(self, design: Design) -> None:
        self._design = design
        self.corrected = self._corrected_labels()
        """By cohort and slide id. None is a value that no class takes."""
        self.parts = [self._with_reviewed_training(number, parts) for number, parts in enumerate(design.parts)]

    @cached_property
    def unfit(self) -> list[tuple[str, str]]:
        return [(cohort.name, row.slide_id) for cohort, row in self._design.slides if row.slide_id in cohort.unfit]

    def label(self, cohort: CohortPlan, row: SheetRow) -> Label | None:
        return self.corrected.get((cohort.name, row.slide_id), self._design.target.label(row))

    def doubts(self) -> Iterator[tuple[Doubt, str]]:
        """Training on a review marks the result: the folds that the reviewer saw had learnt from tested patients."""
        own, folds = self._design.cohort.name, (*self._design.parts, *self.parts)
        trains = {(own, slide_id) for parts in folds for slide_id, part in parts.items() if part != "test"}
        for kind, slides, done in (
            (Doubt.REVIEWED_LABELS, self.corrected, "changed the labels of"),
            (Doubt.REVIEWED_UNFIT, self.unfit, "ruled out"),
        ):
            if not slides:
                continue
            said = (
                f"Reviews have {done} {counted(len(slides), 'slide')}: {some_of(name for _, name in slides)}. "
                "Held-out slides are judged by the sheet. The figure as reviewed flatters the model, and is in "
                "reviewed_metrics."
            )
            if trains.isdisjoint(slides):
                yield Doubt.REVIEWED_HELD_OUT, said
            else:
                yield kind, f"{said} Training follows the reviews, which flatters the test folds even so."

    def _corrected_labels(self) -> dict[tuple[str, str], Label | None]:
        design = self._design
        pairs = [(cohort, row, cohort.reviewed_sheet.by_slide[row.slide_id]) for cohort, row in design.slides]
        if all(row == now for _, row, now in pairs):
            return {}
        by_cohort = [[now for of, _, now in pairs if of is cohort] for cohort in (design.cohort, *design.external)]
        target: Target = design.target
        if not target.classes:  # It knows numbers by their text, and so only the sheet's.
            target = design.objective.read_target(design.question, design.cohort.sheet, by_cohort)
        for rows in by_cohort if design.settings.bag_unit == "patient" else ():
            require_one_label(rows, target.label, f"{target.columns[0]} after reviews")
        changed = [(cohort, row, now) for cohort, row, now in pairs if target.label(now) != design.target.label(row)]
        if any(row == now for _, row, now in changed):
            raise StudyError("A review changes how the column's other numbers are read. Use the sheet's decimal mark.")
        return {(cohort.name, row.slide_id): target.label(now) for cohort, row, now in changed}

    def _with_reviewed_training(self, number: int, parts: Fold) -> Fold:
        if not self.corrected:
            return parts
        design = self._design
        labels = {row.slide_id: self.label(design.cohort, row) for row in design.rows}
        parts = parts | dict.fromkeys(self._newly_training(parts), "train")
        parts = {name: part for name, part in parts.items() if part != "train" or labels[name] is not None}
        if lack := design.objective.cannot_train([labels[name] for name, part in parts.items() if part == "train"]):
            raise StudyError(f"With its reviews, fold {number} has {lack}.")
        return parts

    def _newly_training(self, parts: Fold) -> Iterator[str]:
        """Yield the slides that only a review has labelled, and that are apart from all that the fold holds out."""
        design, settings = self._design, self._design.settings
        part_of = {row.case_id: parts[row.slide_id] for row in design.rows if row.slide_id in parts}
        tested = {self._group_of(row) for row in design.rows if parts.get(row.slide_id) == "test"}
        takes_anyone = not (settings.splits.folder or settings.splits.test_where or settings.label_fraction < 1)
        for row in design.rows:
            if design.target.label(row) is None and (design.cohort.name, row.slide_id) in self.corrected:
                is_apart = takes_anyone and row.case_id not in part_of and self._group_of(row) not in {"", *tested}
                if is_apart or part_of.get(row.case_id) == "train":
                    yield row.slide_id

    def _group_of(self, row: SheetRow) -> str:
        sheet, column = self._design.cohort.sheet, self._design.settings.splits.group_by
        if column and (self._design.has_default_splits or sheet.column(column) == sheet.site_column):
            return sheet.sites.get(row.slide_id, "")
        return skeleton(row.get(sheet.column(column or "case_id")) or "")
