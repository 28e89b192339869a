"""Write the tables of an experiment's predictions, whether its own folds made them or a sweep's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from wsi_assets.doubts import Doubt
from wsi_assets.errors import StudyError
from wsi_assets.evaluation.metrics import Predictions
from wsi_assets.evaluation.weighted import Floats
from wsi_assets.objectives.objective import Objective
from wsi_assets.objectives.operating_point import FEWEST_FOR_A_THRESHOLD, choose_threshold
from wsi_assets.plurals import counted
from wsi_assets.recipes import OperatingPoint
from wsi_assets.stages.experiment.scope import Example, Folds
from wsi_assets.stages.results.class_tables import ClassTables
from wsi_assets.stages.results.outcome_tables import outcome_rows
from wsi_assets.stages.results.predicting import FoldPredictions, by_cohort_and_part
from wsi_assets.stages.results.trust_fitting import calibrate
from wsi_assets.store.artifacts import Draft
from wsi_assets.store.tables import Row, write_tables


@dataclass(frozen=True)
class ResultTables:
    draft: Draft
    objective: Objective
    folds: Folds
    predicted: Sequence[FoldPredictions]

    def write_thresholds(self, point: OperatingPoint | None) -> list[float]:
        """Choose each fold's operating point on its validation bags, write them, and return them in log odds."""
        rows = [self._operating_point(fold, point) for fold in range(len(self.folds))] if point else []
        write_tables(self.draft.folder, {"operating_points": rows})
        if point and (fewest := min(row[point.set_by] for row in rows)) < FEWEST_FOR_A_THRESHOLD:
            cases = counted(fewest, f"validation {point.set_by.removesuffix('s')}")
            self.draft.warnings[Doubt.FEW_FOR_OPERATING_POINT] = (
                f"A fold has only {cases} to set its threshold by, and "
                f"{FEWEST_FOR_A_THRESHOLD} are advised. Its {point.aim} may fall well short of {point.target:.0%}: see "
                "the test result in pooled_metrics, and raise splits.val."
            )
        return [row["log_odds"] for row in rows]

    def write_classes(self, thresholds: Sequence[float]) -> list[Predictions]:
        """Write the tables of classes, and return the predictions of each fold's test slides."""
        tables, tested = ClassTables(self.objective, thresholds), []
        for fold, (examples, own) in enumerate(zip(self.folds, self.predicted, strict=True)):
            for (cohort, part), group in by_cohort_and_part(examples).items():
                slides = tables.add_fold({"fold": fold, "cohort": cohort, "part": part}, group, own)
                tested += [slides] if part == "test" else []
        tables.add_ensembles(self.folds, self.predicted)
        write_tables(self.draft.folder, tables.rows)
        return tested

    def write_outcomes(
        self, cross_fitted: Sequence[Mapping[Example, Floats]], *, unit: str, coverage: float
    ) -> list[Row]:
        """Write `outcome_predictions`, and return its test rows.

        A fold's training patients set its intervals and groups.
        """
        rows = [
            row
            for fold, (training, own) in enumerate(zip(cross_fitted, self.predicted, strict=True))
            for row in outcome_rows(fold, own.bags, calibrate(self.objective, training.items(), coverage), unit=unit)
        ]
        write_tables(self.draft.folder, {"outcome_predictions": rows})
        return [row for row in rows if row["part"] == "test"]

    def _operating_point(self, fold: int, point: OperatingPoint) -> Row:
        bags = {one: own for one, own in self.predicted[fold].bags.items() if one.part == "val"}
        positive = self.objective.classes[1]
        counts = {
            name: len({one.case_id for one in bags if (one.label == positive) == side})
            for name, side in (("positives", True), ("negatives", False))
        }
        if not counts[point.set_by]:
            raise StudyError(
                f"Fold {fold} has no usable validation {point.set_by} to set its threshold. Raise splits.val."
            )
        is_positive = np.array([one.label == positive for one in bags])
        log_odds = choose_threshold(point, np.array(list(bags.values())), is_positive)
        aimed = {"fold": fold, "positive": positive, "aim": point.aim, "target": point.target}
        return aimed | {"threshold": float(expit(log_odds)), "log_odds": log_odds} | counts
