"""Probabilities that mean what they say, and sets of classes that hold the truth at a stated rate."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

Floats = NDArray[np.float64]
_TEMPERATURES = (0.2, 20.0)
_BINS = 10


@dataclass(frozen=True)
class Calibration:
    """Temperature scaling, then a split-conformal threshold. The default changes nothing and rules nothing out."""

    temperature: float = 1.0
    least_probability: float = 0.0
    """A class this probable is in the prediction set."""
    coverage: float = 0.9
    patients: int = 0

    @classmethod
    def fit(cls, probabilities: Floats, labels: NDArray[np.int64], *, coverage: float) -> Self:
        """Take one prediction per patient, each from a model that never saw that patient."""
        patients, classes = probabilities.shape
        if patients == 0:
            return cls(coverage=coverage)
        # Platt's softened targets: a few patients, all right, must not make the model certain.
        targets = (np.eye(classes)[labels] * patients + 1) / (patients + classes)
        best = minimize_scalar(
            lambda log_t: -(targets * _log_tempered(probabilities, math.exp(log_t))).sum(),
            bounds=np.log(_TEMPERATURES),
            method="bounded",
        )
        temperature = math.exp(best.x)
        of_truth = np.sort(np.exp(_log_tempered(probabilities, temperature))[np.arange(patients), labels])
        misses_allowed = math.floor((patients + 1) * (1 - coverage) + 1e-9)
        return cls(temperature, float(of_truth[misses_allowed - 1]) if misses_allowed else 0.0, coverage, patients)

    def calibrate(self, probabilities: Floats) -> Floats:
        return np.exp(_log_tempered(probabilities, self.temperature))

    def in_set(self, calibrated: Floats) -> NDArray[np.bool_]:
        return np.asarray(calibrated >= np.minimum(self.least_probability, calibrated.max(axis=-1, keepdims=True)))


def calibration_error(probabilities: Floats, labels: NDArray[np.int64]) -> float:
    """Return the expected gap between confidence and accuracy, over ten bins of equal width."""
    confidence = probabilities.max(axis=1)
    bins = np.minimum((confidence * _BINS).astype(int), _BINS - 1)
    gaps = np.bincount(bins, weights=confidence - (probabilities.argmax(axis=1) == labels))
    return float(np.abs(gaps).sum() / len(labels))


def _log_tempered(probabilities: Floats, temperature: float) -> Floats:
    return np.asarray(log_softmax(np.log(np.maximum(probabilities, 1e-300)) / temperature, axis=-1))
