"""Lay predictions and their metrics out as the rows of the SQL tables."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wsi_assets.evaluation.auc import Floats
from wsi_assets.evaluation.metrics import Predictions, class_metrics, overall_metrics
from wsi_assets.recipes import ModelRecipe
from wsi_assets.stages.experiment.scope import Example

Row = dict[str, Any]


class ResultTables:
    """`where` holds the columns that place a group of slides. An example without probabilities is excluded."""

    def __init__(self, recipe: ModelRecipe) -> None:
        self._recipe = recipe
        self.rows: dict[str, list[Row]] = defaultdict(list)

    def add_fold(self, where: Row, examples: Sequence[Example], predicted: Mapping[Example, Floats]) -> Predictions:
        slides = self._add_slides("", "fold_metrics", where, examples, predicted)
        patients = slides.per_patient(subtyping=self._recipe.subtyping)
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

    def add_ensemble(self, where: Row, examples: Sequence[Example], predicted: Mapping[Example, Floats]) -> None:
        self._add_slides("ensemble_", "ensemble_metrics", where, examples, predicted)

    def add_words(self, fold: int, example: Example, words: np.ndarray) -> None:
        where = {"fold": fold, "cohort": example.cohort, "slide_id": example.slide_id}
        counts = enumerate(np.bincount(words).tolist())
        self.rows["word_counts"] += [where | {"word": word, "patches": count} for word, count in counts if count]

    def _add_slides(
        self, prefix: str, metrics: str, where: Row, examples: Sequence[Example], predicted: Mapping[Example, Floats]
    ) -> Predictions:
        usable = [example for example in examples if example in predicted]
        slides = Predictions(
            self._recipe.classes,
            [example.case_id for example in usable],
            [example.label for example in usable],
            np.array([predicted[example] for example in usable]).reshape(-1, len(self._recipe.classes)),
        )
        self._add_predictions(prefix, where, [{"slide_id": example.slide_id} for example in usable], slides)
        counts = {"slides": sum(label is not None for label in slides.labels), "excluded": len(examples) - len(usable)}
        self.rows[metrics].append(where | counts | overall_metrics(slides))
        return slides

    def _add_predictions(self, prefix: str, where: Row, ids: list[Row], predictions: Predictions) -> None:
        columns = zip(ids, predictions.patients, predictions.labels, predictions.probabilities.tolist(), strict=True)
        for own_id, patient, label, probabilities in columns:
            row = where | own_id | {"case_id": patient}
            by_class = dict(zip(predictions.classes, probabilities, strict=True))
            best = max(by_class, key=by_class.__getitem__)
            self.rows[f"{prefix}predictions"].append(
                row | {"label": label, "predicted": best, "confidence": by_class[best]}
            )
            self.rows[f"{prefix}probabilities"] += [
                row | {"class": name, "probability": p} for name, p in by_class.items()
            ]
