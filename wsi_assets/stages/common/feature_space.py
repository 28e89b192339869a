"""What an encoder's name means in a study, and a slide's features in that space."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from wsi_assets.encoders.catalog import EncoderSpec
from wsi_assets.recipes import Tiling
from wsi_assets.stages.inputs import Unkeyed
from wsi_assets.stages.slide.features import FeaturesStage
from wsi_assets.stages.slide.hidisc_embeddings import HidiscEmbeddingsStage
from wsi_assets.stages.slide.hidisc_encoder import HidiscEncoderStage
from wsi_assets.stages.slide.patch_bag import PatchBagStage
from wsi_assets.stages.slide.scope import SlideScope
from wsi_assets.stages.sources import SourceFile
from wsi_assets.stages.stage import Output

Encoded = Output[FeaturesStage] | Output[HidiscEmbeddingsStage]
BagFile = Encoded | SourceFile
"""A slide's features: made here, or brought from elsewhere."""


@dataclass(frozen=True, kw_only=True)
class FeatureSpace:
    """A network, its weights and a geometry. Without weights, they come from the hub."""

    name: Annotated[str, Unkeyed("Names are labels.")]
    encoder: EncoderSpec
    weights: SourceFile | Output[HidiscEncoderStage] | None
    tiling: Tiling

    @property
    def weights_path(self) -> Path | None:
        return self.weights.path if self.weights else None

    def features(self, slide: SlideScope) -> Output[FeaturesStage]:
        return slide.output(encoding, self)


def encoding(slide: SlideScope, space: FeatureSpace) -> FeaturesStage:
    stage = FeaturesStage(
        slide=slide.file,
        patch_bag=slide.output(PatchBagStage.of, space.tiling),
        tiling=space.tiling,
        encoder=space.encoder,
        weights=None if isinstance(space.weights, Output) else space.weights,
        encoder_name=space.name,
    )
    return HidiscEmbeddingsStage(**vars(stage), trained=space.weights) if isinstance(space.weights, Output) else stage
