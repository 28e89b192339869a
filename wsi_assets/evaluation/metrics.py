"""The metrics that describe one set of predictions, of slides or of patients."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import average_precision_score

from wsi_assets.evaluation.auc import delong, macro_auc
from wsi_assets.evaluation.bootstrap import Estimate
from wsi_assets.evaluation.weighted import Floats

Metrics = dict[str, str | float | None]


@dataclass(frozen=True)
class Predictions:
    """Aligned rows: each has a patient, perhaps a label, and one probability per class."""

    classes: Sequence[str]
    patients: Sequence[str]
    labels: Sequence[str | None]
    probabilities: Floats
    calls: NDArray[np.int64] | None = None
    """Each row's predicted class, where an operating point decides that."""

    @property
    def called(self) -> NDArray[np.int64]:
        return self.probabilities.argmax(axis=1) if self.calls is None else self.calls

    @property
    def labelled_calls(self) -> NDArray[np.int64]:
        return np.compress([label is not None for label in self.labels], self.called)

    def labelled(self) -> tuple[NDArray[np.int64], Floats, NDArray[np.str_]]:
        """Return the class indices, probabilities and patients of the rows that have a label."""
        known = np.array([label is not None for label in self.labels], bool)
        indices = np.array([self.classes.index(label) for label in self.labels if label is not None], np.int64)
        return indices, self.probabilities[known], np.array(self.patients, str)[known]

    def per_patient(self, label_of: Callable[[list[str]], str], pool: Callable[[Floats], Floats]) -> "Predictions":
        rows_of = defaultdict(list)
        for row, patient in enumerate(self.patients):
            rows_of[patient].append(row)
        labels, probabilities = [], np.empty((len(rows_of), len(self.classes)))
        for index, rows in enumerate(rows_of.values()):
            known = [label for row in rows if (label := self.labels[row]) is not None]
            labels.append(label_of(known) if known else None)
            probabilities[index] = pool(self.probabilities[rows])
        return Predictions(self.classes, list(rows_of), labels, probabilities)


def class_metrics(predictions: Predictions) -> list[Metrics]:
    """Judge each class against the rest."""
    labels, probabilities, patients = predictions.labelled()
    predicted = predictions.labelled_calls
    metrics: list[Metrics] = []
    for index, name in enumerate(predictions.classes):
        truly, called = labels == index, predicted == index
        both_present = truly.any() and not truly.all()
        metrics.append(
            {
                "class": name,
                "support": int(truly.sum()),
                **_as_auc(delong(truly, probabilities[:, index], patients)),
                "auprc": float(average_precision_score(truly, probabilities[:, index])) if both_present else None,
                "sensitivity": _mean(called[truly]),
                "specificity": _mean(~called[~truly]),
            }
        )
    return metrics


def overall_metrics(predictions: Predictions) -> Metrics:
    """With two classes, give the second's metrics. With more, give the mean over the classes present."""
    labels, probabilities, patients = predictions.labelled()
    per_class = class_metrics(predictions)
    present = [metrics for metrics in per_class if metrics["support"]]
    binary = len(per_class) == 2

    def mean_of(name: str, among: list[Metrics]) -> float | None:
        return _mean(np.array([metrics[name] for metrics in among if metrics[name] is not None]))

    auc = delong(labels == 1, probabilities[:, 1], patients) if binary else macro_auc(labels, probabilities, patients)
    judged = per_class[1:] if binary else present
    return {
        **_as_auc(auc),
        **{name: mean_of(name, judged) for name in ("auprc", "sensitivity", "specificity")},
        "accuracy": _mean(predictions.labelled_calls == labels),
        "balanced_accuracy": mean_of("sensitivity", present),
        "note": auc.note,
    }


def _as_auc(found: Estimate) -> Metrics:
    return {"auc": found.value, "auc_low": found.low, "auc_high": found.high}


def _mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None
