"""Encode only as much of a scan as one model needs to settle on a class."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from wsi_assets.encoders.encoder import Encoder, Features
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.stages.slide.features import FeaturesStage
from wsi_assets.store.artifacts import Draft

if TYPE_CHECKING:
    from wsi_assets.bags.writing import Rows
    from wsi_assets.slides.patch_bag import PatchBag
    from wsi_assets.slides.slide import Slide
    from wsi_assets.stages.slide.earlier_sample import EarlierSample


@dataclass(frozen=True, kw_only=True)
class SampledFeaturesStage(FeaturesStage):
    """The features of an evenly spread sample of a scan's patches."""

    name = "sampled_features"
    is_asset = asset_per_encoder = False

    model: ModelFolder

    def encode(
        self, slide: "Slide", bag: "PatchBag", encoder: Encoder, earlier: "EarlierSample | None", draft: Draft
    ) -> tuple["PatchBag", Generator["Rows"]]:
        import torch

        from wsi_assets.encoders.streaming import encode_patches
        from wsi_assets.models.checkpoints import cached_model
        from wsi_assets.objectives.calibration import ClassCalibration
        from wsi_assets.scoring.patch_sampling import sample_until_stable
        from wsi_assets.scoring.trust import Trust
        from wsi_assets.slides.spreading import Indices

        torch.set_num_threads(draft.cores)
        networks = [cached_model(self.model.folder / member.checkpoint, None) for member in self.model.members]
        calibration, encoded = Trust.load(self.model.folder, self.model.task).calibration, 0
        assert isinstance(calibration, ClassCalibration), "An inbox refuses early_stop for a number."

        def encode(indices: Indices) -> Features:
            nonlocal encoded
            features = []
            some = replace(bag, coords=bag.coords[indices])
            with closing(encode_patches(slide, some, encoder, cores=draft.cores)) as batches:
                for batch in batches:
                    features.append(batch)
                    draft.report((encoded := encoded + len(batch)) / len(bag))
            return np.concatenate(features)

        def classify(features: Features) -> int:
            return calibration.call(np.array([one.probabilities(torch.from_numpy(features)) for one in networks]))

        chosen, features = sample_until_stable(bag, encode, classify)
        return replace(bag, coords=bag.coords[chosen]), (rows for rows in [(np.arange(len(chosen)), features)])
