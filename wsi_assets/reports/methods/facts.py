"""What the methods are written from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from wsi_assets.models.catalog import row_of
from wsi_assets.objectives.objective import Quantity
from wsi_assets.recipes import ModelRecipe, OperatingPoint
from wsi_assets.reports.flow import Flow
from wsi_assets.slides.presets import Segmentation


@dataclass(frozen=True, kw_only=True)
class Protocol:
    """What the study asks of an experiment, beside its model's recipe."""

    target: tuple[str, ...]
    """The columns. For survival, the last is the event's."""
    values_of_class: Mapping[str, tuple[str, ...]]
    event_value: str | None
    coverage: float
    operating_point: OperatingPoint | None
    subgroups: tuple[str, ...]
    encoder: str | None
    """The name of the encoder or of the folder of features."""
    made_elsewhere: tuple[str, ...]
    """The cohorts whose features were."""
    masks: tuple[Segmentation, ...]
    """Each that the other cohorts' slides use, the commonest first."""
    unresampled_slides: int
    outlined_slides: int
    encoder_per_fold: bool
    seen_patients: int
    test_where: str | None
    """In words that name nobody."""
    holds_sites_out: bool
    has_barcodes: bool


@dataclass(frozen=True, kw_only=True)
class FoldRun:
    """What training one fold came to."""

    recipe: ModelRecipe
    """As its checkpoint states it, which leaves nothing to the data."""
    patients: Mapping[str, frozenset[str]]
    """Those with a usable slide, by part."""
    epochs: int
    could_choose: bool
    """Whether its validation patients were enough to choose an epoch or a penalty."""
    sampled_patches: int | None


@dataclass(frozen=True, kw_only=True)
class Facts:
    protocol: Protocol
    planned: Mapping[str, Any]
    """The experiment's splits, label fraction, covariates, start and encoder."""
    flow: Flow
    folds: Sequence[FoldRun]
    provenances: Sequence[Mapping[str, Any]]
    """Of each analysed slide's features."""

    @property
    def recipe(self) -> ModelRecipe:
        return self.folds[0].recipe

    @property
    def quantity(self) -> Quantity | None:
        return self.flow.objective.quantity

    @property
    def sees_images(self) -> bool:
        return row_of(self.recipe).draws != "nothing"

    @property
    def covariates(self) -> Sequence[str]:
        return tuple(self.planned.get("covariates", ()))

    def patients_in(self, part: str) -> list[frozenset[str]]:
        return [fold.patients.get(part, frozenset()) for fold in self.folds]


@dataclass(frozen=True, kw_only=True)
class Selection:
    """How a sweep's best or ensemble came about."""

    members: Mapping[str, Facts]
    chosen: Sequence[Sequence[str]]
    """The members that made each fold's predictions."""
    deployed: str | None
    """The best over all folds. An ensemble has none."""
