"""Classes: unordered ones such as subtypes, and ordered ones such as grades."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from wsi_assets.cohorts.sheet import Sheet, SheetRow
from wsi_assets.cohorts.targets import ClassTarget, choose_target, patient_label
from wsi_assets.errors import StudyError, some_of
from wsi_assets.evaluation import weighted
from wsi_assets.evaluation.weighted import Floats, Metric
from wsi_assets.objectives.calibration import ClassCalibration, log_loss
from wsi_assets.objectives.objective import HeldOut, Objective, Question

if TYPE_CHECKING:
    import torch

_NUMBERED = re.compile(r"([^\d.,+-]*)(\d+)(?:\.0)?\+?")
_USUAL_GAP = 1.5
"""Added before the softplus, so that an untrained model gives the middle grades their share."""


@dataclass(frozen=True)
class Subtyping(Objective):
    metrics: ClassVar[Mapping[str, Metric]] = MappingProxyType(
        {"auc": weighted.auc, "accuracy": weighted.accuracy, "balanced_accuracy": weighted.balanced_accuracy}
    )
    calibration = ClassCalibration

    @property
    def output_names(self) -> Sequence[str]:
        return self.classes

    @property
    def metrics_by_class(self) -> Mapping[str, Metric]:
        several = self.classes if len(self.classes) > 2 else ()
        return {f"auc:{name}": partial(weighted.class_auc, index) for index, name in enumerate(several)}

    @classmethod
    def read_target(cls, question: Question, sheet: Sheet, cohorts: Sequence[Sequence[SheetRow]]) -> ClassTarget:
        column = sheet.column(question.target)
        external = (row for rows in cohorts[1:] for row in rows)
        return choose_target(
            cohorts[0], column, classes=question.classes, positive=question.positive, external=external
        )

    def targets(self, labels: Sequence[str]) -> Floats:
        return np.array([self.classes.index(label) for label in labels], float)

    def patient_label(self, labels: Sequence[str]) -> str:
        return patient_label(labels, self.classes, subtyping=True)

    def strata(self, labels: Mapping[str, str]) -> dict[str, str]:
        return dict(labels)

    def cannot_train(self, labels: Sequence[str]) -> str | None:
        absent = set(self.classes) - set(labels)
        return f"no training slide of class '{min(absent)}'. Change the splits or classes" if absent else None

    def loss(self, outputs: "torch.Tensor", targets: Floats) -> "torch.Tensor":
        import torch

        return torch.nn.functional.cross_entropy(outputs, torch.as_tensor(targets, device=outputs.device).long())

    def decode(self, outputs: Floats) -> Floats:
        import torch

        return torch.from_numpy(outputs).softmax(dim=-1).numpy()

    def held_out_loss(self, predicted: Floats, targets: Floats) -> float:
        return log_loss(predicted, targets.astype(np.int64))

    def calibrate(self, held_out: HeldOut, *, coverage: float) -> ClassCalibration:
        return ClassCalibration.fit(held_out, coverage=coverage)


@dataclass(frozen=True)
class Detection(Subtyping):
    """The second class is the finding, and the most suspicious slide speaks for its patient."""

    def patient_label(self, labels: Sequence[str]) -> str:
        return patient_label(labels, self.classes, subtyping=False)

    def pool(self, slides: Floats) -> Floats:
        return np.asarray(slides[slides[:, -1].argmax()])


@dataclass(frozen=True)
class Ordinal(Subtyping):
    """The first output places a slide on one scale. The others are the gaps between the grades' thresholds."""

    metrics: ClassVar[Mapping[str, Metric]] = MappingProxyType(
        {"weighted_kappa": weighted.weighted_kappa, "mae": weighted.mean_steps_off, **Subtyping.metrics}
    )

    @property
    def output_names(self) -> Sequence[str]:
        return ["scale", *(f"width of {name}" for name in self.classes[1:-1])]

    @property
    def effect_outputs(self) -> int:
        """Proportional odds."""
        return 1

    @classmethod
    def read_target(cls, question: Question, sheet: Sheet, cohorts: Sequence[Sequence[SheetRow]]) -> ClassTarget:
        target = super().read_target(question, sheet, cohorts)
        if question.classes:
            return replace(target, classes=tuple(question.classes))
        numbers = {name: found for name in target.classes if (found := _NUMBERED.fullmatch(name))}
        in_order = sorted(numbers, key=lambda name: int(numbers[name][2]))
        is_one_series = len({found[1] for found in numbers.values()}) == 1
        if not is_one_series or len({int(found[2]) for found in numbers.values()}) < len(target.classes):
            raise StudyError(
                f"The order of {some_of(target.classes)} in column '{target.column}' is not known. "
                'List them from the lowest to the highest, as in classes = ["low", "medium", "high"].'
            )
        return replace(target, classes=tuple(in_order))

    def loss(self, outputs: "torch.Tensor", targets: Floats) -> "torch.Tensor":
        import torch

        return torch.nn.functional.nll_loss(
            _log_probabilities(outputs), torch.as_tensor(targets, device=outputs.device).long()
        )

    def decode(self, outputs: Floats) -> Floats:
        import torch

        return _log_probabilities(torch.from_numpy(outputs)).exp().numpy()


def _log_probabilities(outputs: "torch.Tensor") -> "torch.Tensor":
    from torch.nn.functional import logsigmoid, pad, softplus

    gaps = softplus(outputs[..., 1:] + _USUAL_GAP) + 1e-6
    thresholds = pad(gaps.cumsum(dim=-1), (1, 0))
    above = outputs[..., :1] - (thresholds - thresholds.mean(dim=-1, keepdim=True))
    # sigmoid(a) - sigmoid(b) = sigmoid(a) sigmoid(-b) (1 - exp(b - a)), which loses no digits in the tails.
    return pad(logsigmoid(above), (1, 0)) + pad(logsigmoid(-above), (0, 1)) + pad((-(-gaps).expm1()).log(), (1, 1))
