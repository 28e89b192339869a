"""How unlike the training slides a slide is: the Mahalanobis distance of its mean feature.

A full covariance of fewer slides than features spans exactly those slides, and so confirms any one of them to whoever
holds the model. Only a few of its axes are kept, as in probabilistic PCA.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from wsi_assets.evaluation.weighted import Floats

_ORDINARY_SHARE = 0.95
_FOLDS = 10
_MIN_PATIENTS = 5
_PATIENTS_PER_AXIS = 10


@dataclass(frozen=True)
class Novelty:
    centre: Floats
    spread: Floats
    """A lower-triangular root of the covariance."""

    @classmethod
    def fit(cls, means: Floats, patients: Sequence[str]) -> Self | None:
        """Scale distances so that 95% of unseen patients' slides lie within 1. None if slides are too few."""
        from sklearn.model_selection import GroupKFold  # Slow to import, and scoring does not need it.

        if (count := len(set(patients))) < _MIN_PATIENTS:
            return None
        # A slide lies nearer to a Gaussian that was fitted on it, so the limit comes from held-out patients.
        folds, axes = GroupKFold(min(_FOLDS, count)).split(means, groups=patients), count // _PATIENTS_PER_AXIS
        held_out = np.concatenate([cls._gaussian(means[rest], axes).of(means[held]) for rest, held in folds])
        whole = cls._gaussian(means, axes)
        return cls(whole.centre, whole.spread * max(float(np.quantile(held_out, _ORDINARY_SHARE)), 1e-6))

    def of(self, means: Floats) -> Floats:
        return np.asarray(np.linalg.norm(solve_triangular(self.spread, (means - self.centre).T, lower=True), axis=0))

    @property
    def spans_its_slides(self) -> bool:
        """Ask this only of formats 1 and 2. Beyond their slides' span, every axis of a shrunk covariance is alike."""
        sizes = np.linalg.svd(self.spread, compute_uv=False)
        return len(sizes) > 1 and bool(np.isclose(sizes[-1], sizes[-2], rtol=1e-6, atol=0))

    @classmethod
    def _gaussian(cls, means: Floats, axes: int) -> Self:
        width = (centred := means - means.mean(axis=0)).shape[1]
        _, sizes, directions = np.linalg.svd(centred / np.sqrt(len(means)), full_matrices=False)
        variances, kept = sizes**2, directions[: (axes := min(axes, width - 1))]
        rest = variances[axes:].sum() / (width - axes) + 1e-6 * variances.sum() / width + 1e-12
        covariance = (kept.T * np.maximum(variances[:axes] - rest, 0)) @ kept + rest * np.eye(width)
        return cls(means.mean(axis=0), cholesky(covariance, lower=True))
