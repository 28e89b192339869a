"""What every objective decides, from a sheet's cells to a calibrated prediction."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol

import numpy as np

from wsi_assets.cohorts.sheet import Sheet, SheetRow
from wsi_assets.cohorts.targets import Label, Target
from wsi_assets.evaluation.weighted import Floats, Metric, class_auc
from wsi_assets.grouping import grouped

if TYPE_CHECKING:
    import torch


Quantity = Literal["value", "risk"]


class Question(NamedTuple):
    """The keys of `study.toml` that say what to predict."""

    target: str
    classes: Mapping[str, Sequence[str]] | None = None
    positive: str | None = None
    time: Sequence[str] = ()
    event: str | None = None


class HeldOut(NamedTuple):
    """Predictions [folds, outputs] of one bag of each patient, by folds that did not train on them."""

    tested: Sequence[Floats]
    targets: Floats
    repeated: Sequence[Floats] = ()
    """Of the patients whom several folds held out, for validation too. They show how much the folds differ."""
    folds: int = 1
    """How many the model to be calibrated averages."""
    horizons: Sequence[float] = ()
    """The times at which it is to give a probability of survival."""


class Calibration(Protocol):
    """What held-out patients have shown about a model's predictions. It is a dataclass of JSON values."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def patients(self) -> int: ...

    def describe(self, by_fold: Floats, classes: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
        """Return the columns of `scores` for the mean of these predictions, and any reasons to doubt it."""


@dataclass(frozen=True)
class Objective(ABC):
    """One kind of prediction.

    A label is what the sheet says, and a target is the label in numbers. A network gives outputs, which `decode` turns
    into a prediction.
    """

    metrics: ClassVar[Mapping[str, Metric]]
    """The headline metric comes first."""
    calibration: ClassVar[Callable[..., Calibration]]
    quantity: ClassVar[Quantity | None] = None
    """What the one number that it predicts is called. None where it predicts classes."""
    compares_patients: ClassVar[bool] = False
    """Whether the loss needs many patients in one step."""

    classes: tuple[str, ...] = ()

    @property
    def output_names(self) -> Sequence[str]:
        return self.classes or [str(self.quantity)]

    @property
    def outputs(self) -> int:
        return len(self.output_names)

    @property
    def effect_outputs(self) -> int:
        """How many of the first outputs a covariate acts on. The others are the same for everyone."""
        return self.outputs

    @property
    def metric(self) -> str:
        return next(iter(self.metrics))

    @property
    def metrics_by_class(self) -> Mapping[str, Metric]:
        several = self.classes if len(self.classes) > 2 else ()
        return {f"auc:{name}": partial(class_auc, index) for index, name in enumerate(several)}

    @classmethod
    @abstractmethod
    def read_target(cls, question: Question, sheet: Sheet, cohorts: Sequence[Sequence[SheetRow]]) -> Target:
        """`cohorts` holds the experiment's own rows, which are of `sheet`, and then those of each external cohort."""

    @abstractmethod
    def targets(self, labels: Sequence[Any]) -> Floats: ...

    @abstractmethod
    def patient_label(self, labels: Sequence[Any]) -> Label: ...

    @abstractmethod
    def strata(self, labels: Mapping[str, Any]) -> dict[str, str]:
        """Put the patients into the groups that each part of a split should hold in proportion."""

    def strata_of(self, slides: Iterable[tuple[str, Label | None]]) -> dict[str, str]:
        """Like `strata`, given each slide's patient and label."""
        labels = grouped((patient, label) for patient, label in slides if label is not None)
        return self.strata({patient: self.patient_label(own) for patient, own in labels.items()})

    @abstractmethod
    def cannot_train(self, labels: Sequence[Any]) -> str | None:
        """Complete the sentence "Fold 0 has", if these training labels cannot teach a model."""

    def cannot_judge(self, targets: Floats) -> str | None:
        """Say why these targets are too few for any metric, or return None if they are enough."""
        return None if len(targets) else "No usable slide has a label."

    def can_choose_by(self, targets: Floats) -> bool:
        """Tell whether the loss on these validation targets can choose an epoch or a penalty."""
        return len(targets) > 0

    def batches(self, order: Sequence[int], targets: Floats, count: int) -> list[np.ndarray]:
        return np.array_split(np.asarray(order), count)

    def for_loss(self, targets: Floats, training: Floats) -> Floats:
        return targets

    def linear_targets(self, targets: Floats) -> Floats:
        """Return columns whose least-squares fit, which is quick, stands in for a model of this objective."""
        return np.eye(len(self.classes))[targets.astype(int)] if self.classes else targets[:, None]

    @abstractmethod
    def loss(self, outputs: "torch.Tensor", targets: Floats) -> "torch.Tensor":
        """Return the negative log-likelihood per row of outputs [rows, outputs]. The targets are from `for_loss`."""

    def held_out_loss(self, predicted: Floats, targets: Floats) -> float:
        """Return the loss of decoded predictions, to compare models on the same rows."""
        import torch

        return float(self.loss(torch.tensor(predicted), targets))

    def output_scale(self, training: Floats, outputs: Callable[[], Floats]) -> tuple[float, float]:
        """Return a factor and a shift for a trained model's outputs, given the training targets and their outputs."""
        return 1.0, 0.0

    def decode(self, outputs: Floats) -> Floats:
        return outputs

    def pool(self, slides: Floats) -> Floats:
        """Return a patient's prediction from those of their slides."""
        return np.asarray(slides.mean(axis=0))

    @abstractmethod
    def calibrate(self, held_out: HeldOut, *, coverage: float) -> Calibration: ...
