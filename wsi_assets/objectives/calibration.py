"""Probabilities that mean what they say, sets of classes that hold the truth at a stated rate, and thresholds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from wsi_assets.evaluation.weighted import Floats, calls_of_folds, log_odds, logits
from wsi_assets.objectives.objective import HeldOut
from wsi_assets.recipes import OperatingPoint

_TEMPERATURES = (0.2, 20.0)
_BINS = 10
_FEWEST_REPEATS = 10
FEWEST_FOR_A_THRESHOLD = 20
"""With fewer patients of the class that sets it, 95% cannot even be aimed at."""


@dataclass(frozen=True)
class ClassCalibration:
    """A temperature and an offset for each class, then a split-conformal threshold.

    The default changes nothing and rules nothing out.
    """

    temperature: float = 1.0
    least_probability: float = 0.0
    """A class this probable is in the prediction set."""
    coverage: float = 0.9
    patients: int = 0
    averages_logits: bool = False
    """Models of format 1, and imported ones, average their folds' probabilities."""
    thresholds: Sequence[float] = ()
    """Each fold's operating point, in log odds. Without them the class of the highest logit is predicted."""
    offsets: Sequence[float] = ()
    """Training weighs the classes alike, and these bring back their prevalence. Earlier models have none."""

    @classmethod
    def fit(cls, held_out: HeldOut, *, coverage: float) -> Self:
        if (patients := len(held_out.tested)) == 0:
            return cls(coverage=coverage)
        pooled = np.array([logits(own).mean(axis=0) for own in held_out.tested])
        labels, classes = held_out.targets.astype(np.int64), pooled.shape[1]
        # Platt's softened targets: a few patients, all right, must not make the model certain.
        targets = (np.eye(classes)[labels] * patients + 1) / (patients + classes)
        temperature, offsets = _best_scaling(pooled, targets)
        of_truth = np.sort(np.exp(_log_scaled(pooled, temperature, offsets))[np.arange(patients), labels])
        misses_allowed = math.floor((patients + 1) * (1 - coverage) + 1e-9)
        least = float(of_truth[misses_allowed - 1]) if misses_allowed else 0.0
        # Averaging sharpens the evidence, and leaves the prevalence as it is.
        spread, prior = _spread_left_by_all_folds(pooled, labels, held_out), logits(targets.mean(axis=0))
        offsets = prior + (offsets - prior) / spread
        return cls(temperature * spread, least, coverage, patients, averages_logits=True, offsets=offsets.tolist())

    def __str__(self) -> str:
        scaling = f"Temperature {self.temperature:.2f}{' at the prevalence of its cohort' * bool(self.offsets)}"
        return f"{scaling}, and sets that aim to hold the true class for {self.coverage:.0%}"

    def describe(self, by_fold: Floats, classes: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
        probabilities, called = self.probabilities(by_fold), self.call(by_fold)
        ranked = np.argsort(-probabilities, kind="stable")
        in_set = ranked[self.in_set(probabilities)[ranked]]
        plausible = [classes[index] for index in dict.fromkeys([called, *in_set])]
        columns = {
            "predicted": classes[called],
            "confidence": float(probabilities[called]),
            "probabilities": dict(zip(classes, probabilities.tolist(), strict=True)),
            "prediction_set": plausible,
            "disagreement": float(by_fold[:, called].std()),
        }
        if self.patients == 0:
            return columns, ["The model is not calibrated."]
        if called != ranked[0]:
            rule = "The operating point" if self.thresholds else "The model"
            return columns, [f"{rule} calls it {classes[called]}, though that is the less probable class."]
        return columns, ["More than one class is plausible."] if len(plausible) > 1 else []

    def probabilities(self, by_fold: Floats) -> Floats:
        """Calibrate the folds' probabilities [folds, ..., classes] as one model's."""
        pooled = logits(by_fold).mean(axis=0) if self.averages_logits else logits(by_fold.mean(axis=0))
        return np.exp(_log_scaled(pooled, self.temperature, np.array(self.offsets or 0.0)))

    def call(self, by_fold: Floats) -> int:
        """Follow the rule that was tested. At its own prevalence, a rare class would hardly ever be called."""
        if self.thresholds:
            return int(calls_of_folds(by_fold, self.thresholds))
        return int(replace(self, offsets=()).probabilities(by_fold).argmax())

    def in_set(self, calibrated: Floats) -> NDArray[np.bool_]:
        return np.asarray(calibrated >= np.minimum(self.least_probability, calibrated.max(axis=-1, keepdims=True)))


def calibration_error(probabilities: Floats, labels: NDArray[np.int64]) -> float:
    """Return the expected gap between confidence and accuracy, over ten bins of equal width."""
    confidence = probabilities.max(axis=1)
    bins = np.minimum((confidence * _BINS).astype(int), _BINS - 1)
    gaps = np.bincount(bins, weights=confidence - (probabilities.argmax(axis=1) == labels))
    return float(np.abs(gaps).sum() / len(labels))


def set_metrics(scores: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Return how often the scores' prediction sets hold their label, and the sets' mean size."""
    return {
        "coverage": float(np.mean([score["label"] in score["prediction_set"] for score in scores])),
        "mean_set_size": float(np.mean([len(score["prediction_set"]) for score in scores])),
    }


def log_loss(probabilities: Floats, labels: NDArray[np.int64]) -> float:
    return float(-np.log(np.maximum(probabilities[np.arange(len(labels)), labels], 1e-300)).mean())


def _spread_left_by_all_folds(pooled: Floats, labels: NDArray[np.int64], held_out: HeldOut) -> float:
    """Return the share of the logits' variance within a class that the mean of all folds still has.

    The right temperature grows in step with that variance. A patient is tested by few folds, and the deployed model
    averages more of their noise away. Patients whom two folds held out show how much noise there is.
    """
    repeats = sum(len(own) - 1 for own in held_out.repeated)
    within = sum(pooled[labels == one].var(axis=0).sum() * np.mean(labels == one) for one in np.unique(labels))
    if repeats < _FEWEST_REPEATS or within == 0:
        return 1.0
    noise = sum(len(own) * logits(own).var(axis=0).sum() for own in held_out.repeated) / repeats
    now = np.mean([1 / len(own) for own in held_out.tested])
    return float(1 - min(1.0, noise * now / within) * (1 - 1 / held_out.folds / now))


def _best_scaling(pooled: Floats, targets: Floats) -> tuple[float, Floats]:
    """Return the temperature and the offsets with the lowest cross-entropy. It is convex in the first's inverse."""
    from scipy.optimize import minimize

    def loss(values: Floats) -> tuple[float, Floats]:
        logs = _log_scaled(pooled, 1 / values[0], values[1:])
        excess = np.exp(logs) - targets
        return -(targets * logs).sum(), np.append((excess * pooled).sum(), excess.sum(axis=0))

    start = np.append(1, np.zeros(pooled.shape[1]))
    bounds = [(1 / _TEMPERATURES[1], 1 / _TEMPERATURES[0]), *[(None, None)] * pooled.shape[1]]
    best = minimize(loss, start, jac=True, bounds=bounds, tol=1e-12).x
    return 1 / float(best[0]), best[1:]


def _log_scaled(pooled: Floats, temperature: float, offsets: Floats) -> Floats:
    from scipy.special import log_softmax

    return np.asarray(log_softmax(pooled / temperature + offsets, axis=-1))


def choose_threshold(point: OperatingPoint, probabilities: Floats, positive: NDArray[np.bool_]) -> float:
    """Return the log odds from which a bag is called positive, given validation bags."""
    if point.sensitivity:
        return _keeping(point.sensitivity, log_odds(probabilities), positive)
    return -_keeping(point.target, -log_odds(probabilities), ~positive)


def _keeping(share: float, scores: Floats, wanted: NDArray[np.bool_]) -> float:
    """Return a threshold that a new `wanted` bag passes with probability `share`.

    Such a bag is as likely to fall into any of the n + 1 gaps between n others, so the share is taken of the gaps.
    """
    ranked = np.sort(scores[wanted])[::-1]
    last_kept = ranked[min(len(ranked), math.ceil(share * (len(ranked) + 1) - 1e-9)) - 1]
    below = scores[scores < last_kept]
    return float((last_kept + below.max()) / 2 if len(below) else last_kept - 1e-6)
