"""Encode a slide with an encoder that the study trains."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from wsi_assets.stages.inputs import Called
from wsi_assets.stages.scope import Scope
from wsi_assets.stages.slide.features import FeaturesStage
from wsi_assets.stages.slide.hidisc_encoder import HidiscEncoderStage
from wsi_assets.stages.slide.scope import PretrainingScope
from wsi_assets.stages.stage import Output

if TYPE_CHECKING:
    from wsi_assets.study.schema import StudySettings


@dataclass(frozen=True, kw_only=True)
class HidiscEmbeddingsStage(FeaturesStage):
    """One vector per patch from a HiDisc encoder, as HDF5."""

    name, group = "hidisc_embeddings", "hidisc"
    asset_per_encoder = False

    trained: Annotated[Output[HidiscEncoderStage], Called("hidisc_encoder")]

    @classmethod
    def is_used(cls, study: "StudySettings") -> bool:
        return PretrainingScope.occurs_in(study)

    @classmethod
    def partitioned_by(cls) -> tuple[str, ...]:
        return (*PretrainingScope.partitioned_by, *super().partitioned_by())

    @property
    def weights_path(self) -> Path:
        return self.trained.path

    def partition(self, scope: Scope) -> str:
        return f"{self.trained.task.partition}|{scope.partition}"

    def resolved(self) -> FeaturesStage:
        """Once trained, it is an encoder like any other."""
        settled = super().resolved()
        return FeaturesStage(**{field.name: getattr(settled, field.name) for field in fields(FeaturesStage)})
