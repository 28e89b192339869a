"""The metrics that describe one set of predicted classes, and the AUC's intervals."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr
from scipy.stats import rankdata
from sklearn.metrics import average_precision_score

from wsi_assets.evaluation.judging import (
    FEWEST_TO_COMPARE,
    MANY_CASES,
    Z_95,
    Estimate,
    Labelled,
    Sample,
    at_least_wilsons,
    for_few_cases,
    judge,
    too_few_cases,
    with_interval,
)
from wsi_assets.evaluation.weighted import Floats, auc

Metrics = dict[str, str | float | None]


class _Shares(NamedTuple):
    """An AUC, and how far each patient's positive and negative rows pull it. DeLong's variance comes from those."""

    area: float
    of_positives: Floats
    of_negatives: Floats


def delong(positive: NDArray[np.bool_], scores: Floats, patients: NDArray[np.str_]) -> Estimate:
    """Where patients have several rows, this is Obuchowski's extension (Biometrics 1997), which lets them correlate."""
    if positive.all() or not positive.any():
        return Estimate(note="AUC is undefined: fewer than two classes are present.")
    shares, cases = _shares(positive, scores, patients), _cases(positive, patients)
    reach = Z_95 * _standard_error(shares, positive, patients)
    low, high = np.clip([shares.area - reach, shares.area + reach], 0, 1).tolist()
    return at_least_wilsons(with_interval(shares.area, low, high, patients=len(set(patients)), cases=cases), cases)


def paired_delong(
    positive: NDArray[np.bool_], scores: Floats, baseline: Floats, patients: NDArray[np.str_]
) -> tuple[Estimate, float | None]:
    """Return one AUC minus another on the same rows, and the two-sided p-value. Both classes must be present."""
    own, theirs = (_shares(positive, side, patients) for side in (scores, baseline))
    gain = _Shares(
        own.area - theirs.area, own.of_positives - theirs.of_positives, own.of_negatives - theirs.of_negatives
    )
    if (cases := _cases(positive, patients)) < FEWEST_TO_COMPARE:
        return too_few_cases(gain.area, cases), None
    reach = Z_95 * (error := _standard_error(gain, positive, patients))
    found = with_interval(gain.area, gain.area - reach, gain.area + reach, patients=len(set(patients)), cases=cases)
    return found, None if found.low is None else 2 * float(ndtr(-abs(gain.area) / error))


def macro_auc(labels: NDArray[np.int64], probabilities: Floats, patients: NDArray[np.str_]) -> Estimate:
    """Average one-against-rest AUCs over the classes present. The interval resamples patients."""
    if len(np.unique(labels)) < 2:
        return Estimate(note="AUC is undefined: fewer than two classes are present.")
    return judge(Sample(Labelled(patients.tolist(), labels.astype(float), probabilities)), auc)


def _cases(positive: NDArray[np.bool_], patients: NDArray[np.str_]) -> int:
    return min(len(set(patients[positive])), len(set(patients[~positive])))


def _shares(positive: NDArray[np.bool_], scores: Floats, patients: NDArray[np.str_]) -> _Shares:
    """Mid-ranks give each row's share of the pairs that it wins, without forming the pairs."""
    names, patient_of = np.unique(patients, return_inverse=True)
    ranks = rankdata(scores)
    negatives_below = (ranks[positive] - rankdata(scores[positive])) / (~positive).sum()
    positives_above = 1 - (ranks[~positive] - rankdata(scores[~positive])) / positive.sum()
    area = float(negatives_below.mean())
    of_positives, of_negatives = (
        np.bincount(patient_of[side], (won - area) / len(won), len(names)).astype(float)
        for side, won in ((positive, negatives_below), (~positive, positives_above))
    )
    return _Shares(area, of_positives, of_negatives)


def _standard_error(shares: _Shares, positive: NDArray[np.bool_], patients: NDArray[np.str_]) -> float:
    """Return NaN if either class has a single patient. With few, it is larger than DeLong's own."""
    counts = np.array([len(set(own)) for own in (patients[positive], patients[~positive], patients)])
    if counts.min() < 2:
        return np.nan
    _, one, other = shares
    error = float(np.sqrt(max(0.0, counts / (counts - 1) @ [one @ one, other @ other, 2 * one @ other])))
    return error * for_few_cases(int(counts.min())) if counts.min() < MANY_CASES else error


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
