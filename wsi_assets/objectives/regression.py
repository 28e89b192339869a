"""A number, such as a biomarker's level, with a conformal interval."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from wsi_assets.cohorts.clinical import read_numbers
from wsi_assets.cohorts.sheet import Sheet, SheetRow
from wsi_assets.cohorts.targets import Target
from wsi_assets.errors import counted
from wsi_assets.evaluation.weighted import Floats, mae, pearson_r, r2, spearman_r
from wsi_assets.objectives.objective import HeldOut, Objective, Question

if TYPE_CHECKING:
    import torch

_MOST_STRATA, _PATIENTS_PER_STRATUM, _FEWEST_TO_JUDGE = 5, 20, 3


@dataclass(frozen=True)
class ConformalInterval:
    reach: float | None
    """To either side. None where the patients are too few for the coverage."""
    coverage: float
    patients: int

    def __str__(self) -> str:
        return "No interval" if self.reach is None else f"± {self.reach:.3g}, which aims to cover {self.coverage:.0%}"

    def describe(self, by_fold: Floats, classes: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
        value = float(by_fold.mean())
        columns = {"predicted_value": value, "disagreement": float(by_fold.std())}
        if self.reach is None:
            patients_are = counted(self.patients, "patient is", "patients are")
            return columns, [f"The model has no interval: {patients_are} too few to set one."]
        return columns | {"interval_low": value - self.reach, "interval_high": value + self.reach}, []


class Regression(Objective):
    metrics: ClassVar = {"pearson_r": pearson_r, "spearman_r": spearman_r, "mae": mae, "r2": r2}
    calibration = ConformalInterval
    quantity = "value"

    @classmethod
    def read_target(cls, question: Question, sheet: Sheet, cohorts: Sequence[Sequence[SheetRow]]) -> Target:
        column = sheet.column(question.target)
        numbers = read_numbers(cohorts, column)
        return Target((column,), lambda row: numbers.get(row.get(column) or ""))

    def targets(self, labels: Sequence[float]) -> Floats:
        return np.array(labels, float)

    def patient_label(self, labels: Sequence[float]) -> float:
        return labels[0] if len(set(labels)) == 1 else fmean(labels)

    def strata(self, labels: Mapping[str, float]) -> dict[str, str]:
        values = list(labels.values())
        count = min(_MOST_STRATA, max(1, len(values) // _PATIENTS_PER_STRATUM))
        bins = np.digitize(values, np.quantile(values, np.arange(1, count) / count)) if values else ()
        return {patient: f"quantile {number}" for patient, number in zip(labels, bins, strict=True)}

    def cannot_train(self, labels: Sequence[float]) -> str | None:
        return None if len(set(labels)) > 1 else "fewer than two different values to train on. Change the splits"

    def cannot_judge(self, targets: Floats) -> str | None:
        return None if len(targets) >= _FEWEST_TO_JUDGE else f"Too few values to judge by: {len(targets)}."

    def for_loss(self, targets: Floats, training: Floats) -> Floats:
        return np.asarray((targets - training.mean()) / (training.std() or 1))

    def loss(self, outputs: "torch.Tensor", targets: Floats) -> "torch.Tensor":
        return (outputs[:, 0] - outputs.new_tensor(targets)).square().mean() / 2

    def output_scale(self, training: Floats, outputs: Callable[[], Floats]) -> tuple[float, float]:
        return float(training.std()), float(training.mean())

    def calibrate(self, held_out: HeldOut, *, coverage: float) -> ConformalInterval:
        errors = np.sort(np.abs(np.array([own.mean() for own in held_out.tested]) - held_out.targets))
        rank = math.ceil((len(errors) + 1) * coverage - 1e-9)
        return ConformalInterval(float(errors[rank - 1]) if rank <= len(errors) else None, coverage, len(errors))
