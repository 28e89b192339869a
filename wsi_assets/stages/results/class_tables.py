"""Lay predicted classes and their metrics out as the rows of the SQL tables."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from wsi_assets.evaluation.logits import calls_of_folds
from wsi_assets.evaluation.metrics import Predictions, class_metrics, overall_metrics
from wsi_assets.evaluation.weighted import Floats
from wsi_assets.objectives.objective import Objective
from wsi_assets.stages.experiment.scope import Example, Folds
from wsi_assets.stages.results.predicting import FoldPredictions, by_cohort_and_part
from wsi_assets.store.tables import Row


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
