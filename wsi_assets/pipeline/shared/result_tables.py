"""Write the tables of an experiment's predictions, whether its own folds made them or a sweep's."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from wsi_assets.doubts import Doubt
from wsi_assets.engine.artifacts import Draft
from wsi_assets.engine.database import Row, write_tables
from wsi_assets.errors import StudyError, counted
from wsi_assets.evaluation.metrics import Predictions, class_metrics, overall_metrics
from wsi_assets.evaluation.weighted import Floats, calls_of_folds
from wsi_assets.objectives.calibration import FEWEST_FOR_A_THRESHOLD, choose_threshold
from wsi_assets.objectives.objective import Calibration, FollowUp, Objective
from wsi_assets.pipeline.experiment.scope import Example, Folds
from wsi_assets.pipeline.shared.predicting import FoldPredictions, by_cohort_and_part, calibrate
from wsi_assets.recipes import OperatingPoint

_SET_BY_CALIBRATION = {
    "low": "interval_low",
    "high": "interval_high",
    "risk_percentile": "risk_percentile",
    "risk_group": "risk_group",
}


class ClassTables:
    """Gathers rows by table.

    In its methods, `where` holds the fold, cohort and part of a group of slides. A slide without probabilities counts
    as excluded.
    """

    def __init__(self, objective: Objective, thresholds: Sequence[float]) -> None:
        """`thresholds` holds each fold's operating point in log odds, or nothing."""
        self._objective = objective
        self._thresholds = thresholds
        self.rows: dict[str, list[Row]] = defaultdict(list)

    def add_fold(self, where: Row, examples: Sequence[Example], predicted: FoldPredictions) -> Predictions:
        usable = [example for example in examples if example in predicted.slides]
        slides = self._at_threshold(self._of(usable, predicted.slides), where["fold"])
        self._add_slides("", "fold_metrics", where, usable, slides, excluded=len(examples) - len(usable))
        own = (one for one in predicted.patients if (one.cohort, one.part) == (where["cohort"], where["part"]))
        patients = self._of(list(own), predicted.patients) if predicted.patients else self._pooled(slides)
        patients = self._at_threshold(patients, where["fold"])
        self._add_predictions("patient_", where, [{} for _ in patients.patients], patients)
        judged = sum(label is not None for label in patients.labels)
        counts = {
            "patients": judged,
            "slides": sum(label is not None for label in slides.labels),
            "excluded": len({example.case_id for example in examples if example.label is not None}) - judged,
        }
        self.rows["patient_metrics"].append(where | counts | overall_metrics(patients))
        for level, predictions in (("slide", slides), ("patient", patients)):
            self.rows["class_metrics"] += [where | {"level": level} | row for row in class_metrics(predictions)]
        return slides

    def add_ensembles(self, folds: Folds, predicted: Sequence[FoldPredictions]) -> None:
        """Average the folds on slides that none of them saw: external cohorts, and a test set that all share."""
        groups, by_fold = [by_cohort_and_part(examples) for examples in folds], [own.slides for own in predicted]
        for (cohort, part), first in groups[0].items():
            in_each_fold = [group.get((cohort, part), []) for group in groups]
            shared = len({tuple(example.slide_id for example in group) for group in in_each_fold}) == 1
            if part in {"test", "external"} and shared:
                stacked = {
                    same[0]: np.array([fold[example] for fold, example in zip(by_fold, same, strict=True)])
                    for same in zip(*in_each_fold, strict=True)
                    if all(example in fold for fold, example in zip(by_fold, same, strict=True))
                }
                slides = self._of(list(stacked), {example: own.mean(axis=0) for example, own in stacked.items()})
                if self._thresholds:
                    calls = [calls_of_folds(own, self._thresholds) for own in stacked.values()]
                    slides = replace(slides, calls=np.array(calls, np.int64))
                where, excluded = {"cohort": cohort, "part": part}, len(first) - len(stacked)
                self._add_slides("ensemble_", "ensemble_metrics", where, list(stacked), slides, excluded=excluded)

    def _at_threshold(self, predictions: Predictions, fold: int) -> Predictions:
        if not self._thresholds:
            return predictions
        return replace(predictions, calls=calls_of_folds(predictions.probabilities[None], [self._thresholds[fold]]))

    def _of(self, examples: Sequence[Example], predicted: Mapping[Example, Floats]) -> Predictions:
        classes = self._objective.classes
        return Predictions(
            classes,
            [example.case_id for example in examples],
            [None if example.label is None else str(example.label) for example in examples],
            np.array([predicted[example] for example in examples]).reshape(-1, len(classes)),
        )

    def _pooled(self, slides: Predictions) -> Predictions:
        return slides.per_patient(lambda labels: str(self._objective.patient_label(labels)), self._objective.pool)

    def _add_slides(
        self, prefix: str, metrics: str, where: Row, usable: Sequence[Example], slides: Predictions, *, excluded: int
    ) -> None:
        self._add_predictions(prefix, where, [{"slide_id": example.slide_id} for example in usable], slides)
        counts = {"slides": sum(label is not None for label in slides.labels), "excluded": excluded}
        self.rows[metrics].append(where | counts | overall_metrics(slides))

    def _add_predictions(self, prefix: str, where: Row, ids: list[Row], predictions: Predictions) -> None:
        predicted = zip(predictions.called.tolist(), predictions.probabilities.tolist(), strict=True)
        for own_id, patient, label, (called, probabilities) in zip(
            ids, predictions.patients, predictions.labels, predicted, strict=True
        ):
            row = where | own_id | {"case_id": patient}
            by_class = dict(zip(predictions.classes, probabilities, strict=True))
            self.rows[f"{prefix}predictions"].append(
                row | {"label": label, "predicted": predictions.classes[called], "confidence": probabilities[called]}
            )
            self.rows[f"{prefix}probabilities"] += [
                row | {"class": name, "probability": p} for name, p in by_class.items()
            ]


def outcome_rows(fold: int, bags: Mapping[Example, Floats], calibration: Calibration, *, unit: str) -> Iterator[Row]:
    """Yield one fold's rows. `calibration` must come from that fold's own training patients."""
    for example, prediction in bags.items():
        described, _ = calibration.describe(prediction[None], ())
        observed, event = example.label if isinstance(example.label, FollowUp) else (example.label, None)
        yield {
            "fold": fold,
            "cohort": example.cohort,
            "case_id": example.case_id,
            "slide_id": example.slide_id if unit == "slide" else None,
            "part": example.part,
            "predicted": prediction.item(),
            "observed": observed,
            "event": event,
            **{column: described.get(name) for column, name in _SET_BY_CALIBRATION.items()},
        }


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
