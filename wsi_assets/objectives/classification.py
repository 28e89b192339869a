"""Classes: unordered ones such as subtypes, and ordered ones such as grades."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from wsi_assets.cohorts.sheet import Sheet, SheetRow
from wsi_assets.cohorts.targets import Target, choose_target
from wsi_assets.errors import StudyError, some_of
from wsi_assets.evaluation import weighted
from wsi_assets.evaluation.weighted import Floats, accuracy, auc, balanced_accuracy
from wsi_assets.objectives.calibration import ClassCalibration, log_loss
from wsi_assets.objectives.objective import HeldOut, Objective, Question

if TYPE_CHECKING:
    import torch

_NUMBERED = re.compile(r"([^\d.,+-]*)(\d+)(?:\.0)?\+?")
_USUAL_GAP = 1.5
"""Added before the softplus, so that an untrained model gives the middle grades their share."""


class Subtyping(Objective):
    metrics: ClassVar = {"auc": auc, "accuracy": accuracy, "balanced_accuracy": balanced_accuracy}
    calibration = ClassCalibration

    @classmethod
    def read_target(cls, question: Question, sheet: Sheet, cohorts: Sequence[Sequence[SheetRow]]) -> Target:
        column = sheet.column(question.target)
        own, external = cohorts[0], (row for rows in cohorts[1:] for row in rows)
        return choose_target(own, column, classes=question.classes, positive=question.positive, external=external)

    def targets(self, labels: Sequence[str]) -> Floats:
        return np.array([self.classes.index(label) for label in labels], float)

    def patient_label(self, labels: Sequence[str]) -> str:
        """Take the slides' majority, and the first class on a tie."""
        return max(self.classes, key=labels.count)

    def strata(self, labels: Mapping[str, str]) -> dict[str, str]:
        return dict(labels)

    def cannot_train(self, labels: Sequence[str]) -> str | None:
        absent = set(self.classes) - set(labels)
        return f"no training slide of class '{min(absent)}'. Change the splits or classes" if absent else None

    def log_probabilities(self, outputs: "torch.Tensor") -> "torch.Tensor":
        return outputs.log_softmax(dim=-1)

    def loss(self, outputs: "torch.Tensor", targets: Floats) -> "torch.Tensor":
        from torch.nn.functional import nll_loss

        return nll_loss(self.log_probabilities(outputs), outputs.new_tensor(targets).long())

    def decode(self, outputs: Floats) -> Floats:
        import torch

        return torch.from_numpy(outputs).softmax(dim=-1).numpy()

    def held_out_loss(self, predicted: Floats, targets: Floats) -> float:
        return log_loss(predicted, targets.astype(np.int64))

    def calibrate(self, held_out: HeldOut, *, coverage: float) -> ClassCalibration:
        return ClassCalibration.fit(held_out, coverage=coverage)


class Detection(Subtyping):
    """The second class is the finding, and the most suspicious slide speaks for its patient."""

    def patient_label(self, labels: Sequence[str]) -> str:
        return max(labels, key=self.classes.index)

    def pool(self, slides: Floats) -> Floats:
        return np.asarray(slides[slides[:, -1].argmax()])


class Ordinal(Subtyping):
    """The first output places a slide on one scale. The others are the gaps between the grades' thresholds."""

    metrics: ClassVar = {"weighted_kappa": weighted.weighted_kappa, "mae": weighted.mean_steps_off, **Subtyping.metrics}

    @property
    def output_names(self) -> Sequence[str]:
        return ["scale", *(f"width of {name}" for name in self.classes[1:-1])]

    @property
    def effect_outputs(self) -> int:
        """Proportional odds."""
        return 1

    @classmethod
    def read_target(cls, question: Question, sheet: Sheet, cohorts: Sequence[Sequence[SheetRow]]) -> Target:
        target = super().read_target(question, sheet, cohorts)
        if question.classes:
            return target._replace(classes=tuple(question.classes))
        numbers = {name: found for name in target.classes if (found := _NUMBERED.fullmatch(name))}
        in_order = sorted(numbers, key=lambda name: int(numbers[name][2]))
        is_one_series = len({found[1] for found in numbers.values()}) == 1
        if not is_one_series or len({int(found[2]) for found in numbers.values()}) < len(target.classes):
            raise StudyError(
                f"The order of {some_of(target.classes)} in column '{target.columns[0]}' is not known. "
                'List them from the lowest to the highest, as in classes = ["low", "medium", "high"].'
            )
        return target._replace(classes=tuple(in_order))

    def log_probabilities(self, outputs: "torch.Tensor") -> "torch.Tensor":
        from torch.nn.functional import logsigmoid, pad, softplus

        gaps = softplus(outputs[..., 1:] + _USUAL_GAP) + 1e-6
        thresholds = pad(gaps.cumsum(dim=-1), (1, 0))
        above = outputs[..., :1] - (thresholds - thresholds.mean(dim=-1, keepdim=True))
        # sigmoid(a) - sigmoid(b) = sigmoid(a) sigmoid(-b) (1 - exp(b - a)), which loses no digits in the tails.
        between = (-(-gaps).expm1()).log()
        return pad(logsigmoid(above), (1, 0)) + pad(logsigmoid(-above), (0, 1)) + pad(between, (1, 1))

    def decode(self, outputs: Floats) -> Floats:
        import torch

        return self.log_probabilities(torch.from_numpy(outputs)).exp().numpy()
