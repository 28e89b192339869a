"""Draw the heatmap of a bag made elsewhere: its patches in their places, on white."""

from dataclasses import replace

import numpy as np

from wsi_assets.bags.files import read_checked_bag
from wsi_assets.bags.origins import read_placement
from wsi_assets.errors import Status, StudyError
from wsi_assets.heatmaps.files import write_heatmap
from wsi_assets.heatmaps.scoring import FoldGroup, plain_heat
from wsi_assets.models.checkpoints import cached_model
from wsi_assets.slides.mask import TISSUE, TissueMask
from wsi_assets.slides.patch_bag import PatchBag
from wsi_assets.slides.slide import Box, Pixels, Slide
from wsi_assets.stages.heatmap import predict_and_score
from wsi_assets.stages.orders import BagMapOrder
from wsi_assets.stages.scan_score import require_suited
from wsi_assets.stages.sources import reading
from wsi_assets.store.artifacts import Draft, Summary

_MASK_PX = 4096


class _BareGlass(Slide):
    def __init__(self, bounds: Box) -> None:
        self.bounds, self.fields, self.stated_mpp = bounds, (bounds,), None
        self.downsamples = tuple(2.0**level for level in range(10))

    def read(self, x: int, y: int, *, level: int, width_px: int, height_px: int) -> Pixels:
        return np.full((height_px, width_px, 3), 255, np.uint8)

    def close(self) -> None:
        """No file is open."""


def make(order: BagMapOrder, draft: Draft) -> Summary:
    with reading(order.bag):
        features = read_checked_bag(order.bag.path)
    if order.model:
        require_suited(order.bag.path, features.shape[1], order.model.members[0], order.model)
    bag = read_placement(order.bag.path, source_mpp=order.source_mpp)
    if bag is None or not bag.source_mpp:
        raise StudyError("The heatmap of a bag needs an HDF5 file with coords, and its slide's --source-mpp.")
    networks = [cached_model(checkpoint, order.model_key) for checkpoint in order.checkpoints.values()]
    scorer, about = predict_and_score([FoldGroup(networks, features)], list(order.checkpoints), order.settings)
    mask, settings = _covered(bag), replace(order.settings, top=0)
    heat, glass = plain_heat(scorer, bag, mask), _BareGlass(mask.bounds)
    return {
        "status": Status.OK,
        **write_heatmap(draft.folder, heat, glass, bag, mask, settings, {**order.about, **about}),
    }


def _covered(bag: PatchBag) -> TissueMask:
    bounds = Box(0, 0, *np.ceil(bag.coords.max(axis=0) + bag.side_px).astype(int).tolist())
    scale = max(bag.side_px / 8, max(bounds[2:]) / _MASK_PX)
    labels = np.zeros((round(bounds.height / scale), round(bounds.width / scale)), np.uint8)
    mask = TissueMask(labels, bounds, (bounds,), bag.source_mpp)
    for x, y in bag.coords.clip(0).tolist():
        labels[mask.window(Box(x, y, round(bag.side_px), round(bag.side_px)))] = TISSUE
    return mask
