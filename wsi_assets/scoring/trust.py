"""Turn the folds' probabilities for one slide into a score, with every reason to doubt it."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self, TypedDict

import numpy as np
from safetensors.numpy import load_file, save_file

from wsi_assets.scoring.calibration import Calibration, Floats
from wsi_assets.scoring.model_folder import TRUST_FILES
from wsi_assets.scoring.novelty import Novelty

_NUMBERS, _ARRAYS = TRUST_FILES


class Judgement(TypedDict):
    """Columns of `scores`, apart from `probabilities`."""

    predicted: str
    confidence: float
    probabilities: dict[str, float]
    prediction_set: list[str]
    disagreement: float
    novelty: float | None
    out_of_distribution: bool | None
    little_tissue: bool
    doubtful: bool
    warning: str | None
    patches: int


@dataclass(frozen=True)
class Trust:
    calibration: Calibration
    novelty: Novelty | None = None
    few_patches: float = 0
    """A bag with fewer has too little tissue."""

    def score(
        self, classes: Sequence[str], by_fold: Floats, mean_feature: Floats, patches: int, *, doubt: str | None = None
    ) -> Judgement:
        """`by_fold` is shaped [folds, classes]."""
        probabilities = self.calibration.calibrate(by_fold.mean(axis=0))
        best = int(probabilities.argmax())
        ranked = np.argsort(-probabilities, kind="stable")
        plausible = [classes[index] for index in ranked[self.calibration.in_set(probabilities)[ranked]]]
        novelty = float(self.novelty.of(mean_feature)) if self.novelty else None
        unlike, little_tissue = None if novelty is None else novelty > 1, patches < self.few_patches
        doubts = {
            "The model is not calibrated.": self.calibration.patients == 0,
            "More than one class is plausible.": self.calibration.patients > 0 and len(plausible) > 1,
            "It is unlike the training slides.": unlike,
            f"It has too little tissue: {patches} patches.": little_tissue,
            str(doubt): doubt is not None,
        }
        return {
            "predicted": classes[best],
            "confidence": float(probabilities[best]),
            "probabilities": dict(zip(classes, probabilities.tolist(), strict=True)),
            "prediction_set": plausible,
            "disagreement": float(by_fold[:, best].std()),
            "novelty": novelty,
            "out_of_distribution": unlike,
            "little_tissue": little_tissue,
            "doubtful": any(doubts.values()),
            "warning": " ".join(text for text, holds in doubts.items() if holds) or None,
            "patches": patches,
        }

    def save(self, folder: Path) -> None:
        numbers = {"calibration": asdict(self.calibration), "few_patches": self.few_patches}
        (folder / _NUMBERS).write_text(json.dumps(numbers, indent=2), encoding="utf-8")
        arrays = vars(self.novelty) if self.novelty else {}
        save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, folder / _ARRAYS)

    @classmethod
    def load(cls, folder: Path) -> Self:
        numbers, arrays = json.loads((folder / _NUMBERS).read_bytes()), load_file(folder / _ARRAYS)
        return cls(Calibration(**numbers["calibration"]), Novelty(**arrays) if arrays else None, numbers["few_patches"])


def few_patches(bag_sizes: Sequence[int]) -> float:
    """Return half the size that 95% of training bags reach."""
    return float(np.quantile(bag_sizes, 0.05)) / 2
