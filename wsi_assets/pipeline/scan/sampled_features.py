"""Encode a growing, evenly spread sample of a slide's patches, until more would not change the class."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from wsi_assets.bags.provenance import Provenance
from wsi_assets.encoders.encoder import Encoder, Features
from wsi_assets.engine.artifacts import Draft
from wsi_assets.pipeline.slide.features import FeaturesStage
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.slides.slide import Slide

if TYPE_CHECKING:
    from wsi_assets.bags.writing import Rows
    from wsi_assets.slides.patches import Indices, PatchBag

_FIRST_SAMPLE, _PARTS = 512, 8


@dataclass(frozen=True, kw_only=True)
class SampledFeaturesStage(FeaturesStage):
    """The features of an evenly spread sample of a scan's patches."""

    name = "sampled_features"
    is_asset = asset_per_encoder = False

    model: ModelFolder

    def encode(
        self, slide: Slide, bag: "PatchBag", encoder: Encoder, method: Provenance, draft: Draft
    ) -> tuple["PatchBag", Generator["Rows"]]:
        import torch

        from wsi_assets.encoders.feeding import encode_patches
        from wsi_assets.models.aggregator import cached_model
        from wsi_assets.objectives.calibration import ClassCalibration
        from wsi_assets.scoring.trust import Trust

        torch.set_num_threads(draft.cores)
        networks = [cached_model(self.model.folder / member.checkpoint, None) for member in self.model.members]
        calibration, encoded = Trust.load(self.model.folder, self.model.task).calibration, 0
        assert isinstance(calibration, ClassCalibration), "An inbox refuses early_stop for a number."

        def encode(indices: "Indices") -> Features:
            nonlocal encoded
            features = []
            with closing(encode_patches(slide, bag.select(indices), encoder, cores=draft.cores)) as batches:
                for batch in batches:
                    features.append(batch)
                    encoded += len(batch)
                    draft.report(encoded / len(bag))
            return np.concatenate(features)

        def classify(features: Features) -> int:
            return calibration.call(np.array([one.prediction(torch.from_numpy(features)) for one in networks]))

        chosen, features = sample_until_stable(bag, encode, classify)
        return bag.select(chosen), (rows for rows in [(np.arange(len(chosen)), features)])


def sample_until_stable(
    bag: "PatchBag", encode: Callable[["Indices"], Features], classify: Callable[[Features], int]
) -> tuple["Indices", Features]:
    """Double the sample until each eighth of it, on its own, gives the class of the whole. Return it in bag order."""
    from wsi_assets.slides.patches import spread_order

    order = spread_order(bag)
    features = encode(order[:_FIRST_SAMPLE])
    while len(features) < len(bag):
        whole = classify(features)
        if all(classify(part) == whole for part in np.split(features, _PARTS)):
            break
        features = np.concatenate([features, encode(order[len(features) : 2 * len(features)])])
    in_bag_order = np.argsort(order[: len(features)])
    return order[in_bag_order], features[in_bag_order]
