"""Turn the folds' predictions for one slide into a score, with every reason to doubt it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from safetensors.numpy import load_file, save_file
from scipy.linalg import cholesky, solve_triangular

from wsi_assets.errors import counted
from wsi_assets.evaluation.judging import FEWEST_GROUPS
from wsi_assets.evaluation.weighted import Floats
from wsi_assets.objectives import OBJECTIVES
from wsi_assets.objectives.covariate_head import CovariateHead
from wsi_assets.objectives.objective import Calibration
from wsi_assets.scoring.model_folder import TRUST_FILES
from wsi_assets.scoring.shift import Reference

_ORDINARY_SHARE = 0.95
_FOLDS = 10
_MIN_PATIENTS = 5
_PATIENTS_PER_AXIS = 10
_NUMBERS, _ARRAYS = TRUST_FILES


@dataclass(frozen=True)
class Novelty:
    """How unlike the training slides a slide is: the Mahalanobis distance of its mean feature.

    A full covariance of fewer slides than features spans exactly those slides, and so confirms any one of them to
    whoever holds the model. Only a few of its axes are kept, as in probabilistic PCA.
    """

    centre: Floats
    spread: Floats
    """A lower-triangular root of the covariance."""

    @classmethod
    def fit(cls, means: Floats, patients: Sequence[str], sites: Mapping[str, str] | None = None) -> Self | None:
        """Scale distances so that 95% of unseen patients' slides lie within 1. None if slides are too few.

        Given each patient's site, that holds for unseen sites. A few sites cannot show how far the next will lie.
        """
        from sklearn.model_selection import GroupKFold  # Slow to import, and scoring does not need it.

        count = len(set(patients))
        if count < _MIN_PATIENTS:
            return None
        # A slide lies nearer to a Gaussian that was fitted on it, so the limit comes from held-out patients.
        units = [sites.get(one, one) for one in patients] if sites else patients
        units = units if len(set(units)) >= FEWEST_GROUPS else patients
        folds, axes = GroupKFold(min(_FOLDS, len(set(units)))).split(means, groups=units), count // _PATIENTS_PER_AXIS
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
        centred, width = means - means.mean(axis=0), means.shape[1]
        axes = min(axes, width - 1)
        _, sizes, directions = np.linalg.svd(centred / np.sqrt(len(means)), full_matrices=False)
        variances, kept = sizes**2, directions[:axes]
        rest = variances[axes:].sum() / (width - axes) + 1e-6 * variances.sum() / width + 1e-12
        covariance = (kept.T * np.maximum(variances[:axes] - rest, 0)) @ kept + rest * np.eye(width)
        return cls(means.mean(axis=0), cholesky(covariance, lower=True))


@dataclass(frozen=True)
class Trust:
    calibration: Calibration
    novelty: Novelty | None = None
    few_patches: float = 0
    """A bag with fewer has too little tissue."""
    heads: Sequence[CovariateHead] = ()
    """One for each fold, if the model has covariates."""
    usual_scales: Sequence[float] = ()
    """Of its training bags. Formats 1 and 2 have none."""
    reference: Reference | None = None
    """What an inbox's scans are tested against."""

    def score(self, classes: Sequence[str], by_fold: Floats, mean_feature: Floats, patches: int) -> dict[str, Any]:
        """Return columns of `scores`, and any `probabilities`. `by_fold` holds each fold's prediction."""
        columns, of_prediction = self.calibration.describe(by_fold, classes)
        novelty = float(self.novelty.of(mean_feature)) if self.novelty else None
        unlike, little_tissue = None if novelty is None else novelty > 1, patches < self.few_patches
        doubts = dict.fromkeys(of_prediction, True) | {
            "It is unlike the training slides.": bool(unlike),
            f"It has too little tissue: {counted(patches, 'patch')}.": little_tissue,
        }
        return columns | {
            "novelty": novelty,
            "out_of_distribution": unlike,
            "little_tissue": little_tissue,
            "doubtful": any(doubts.values()),
            "warning": " ".join(text for text, holds in doubts.items() if holds) or None,
            "patches": patches,
        }

    def save(self, folder: Path) -> None:
        numbers: dict[str, object] = {"calibration": asdict(self.calibration), "few_patches": self.few_patches}
        later = {"heads": list(map(asdict, self.heads)), "usual_scales": self.usual_scales}
        numbers |= {name: value for name, value in later.items() if value}
        (folder / _NUMBERS).write_text(json.dumps(numbers, indent=2), encoding="utf-8")
        arrays = (vars(self.novelty) if self.novelty else {}) | (self.reference.arrays if self.reference else {})
        save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, folder / _ARRAYS)

    @classmethod
    def load(cls, folder: Path, task: str) -> Self:
        numbers, arrays = json.loads((folder / _NUMBERS).read_bytes()), load_file(folder / _ARRAYS)
        return cls(
            OBJECTIVES[task].calibration(**numbers["calibration"]),
            Novelty(arrays["centre"], arrays["spread"]) if "centre" in arrays else None,
            numbers["few_patches"],
            list(map(CovariateHead.from_json, numbers.get("heads", ()))),
            numbers.get("usual_scales", ()),
            Reference.among(arrays),
        )


def few_patches(bag_sizes: Sequence[int]) -> float:
    """Return half the size that 95% of training bags reach."""
    return float(np.quantile(bag_sizes, 0.05)) / 2
