"""Turn the folds' predictions for one slide into a score, with every reason to doubt it."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from safetensors.numpy import load_file, save_file

from wsi_assets.evaluation.weighted import Floats
from wsi_assets.objectives.catalog import OBJECTIVES
from wsi_assets.objectives.covariate_head import CovariateHead
from wsi_assets.objectives.objective import Calibration
from wsi_assets.plurals import counted
from wsi_assets.scoring.model_folder import TRUST_FILES
from wsi_assets.scoring.novelty import Novelty

_NUMBERS, _ARRAYS = TRUST_FILES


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
        arrays = vars(self.novelty) if self.novelty else {}
        save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, folder / _ARRAYS)

    @classmethod
    def load(cls, folder: Path, task: str) -> Self:
        numbers, arrays = json.loads((folder / _NUMBERS).read_bytes()), load_file(folder / _ARRAYS)
        return cls(
            OBJECTIVES[task].calibration(**numbers["calibration"]),
            Novelty(**arrays) if arrays else None,
            numbers["few_patches"],
            list(map(CovariateHead.from_json, numbers.get("heads", ()))),
            numbers.get("usual_scales", ()),
        )


def few_patches(bag_sizes: Sequence[int]) -> float:
    """Return half the size that 95% of training bags reach."""
    return float(np.quantile(bag_sizes, 0.05)) / 2
