"""Lay patches over a slide's mask, and save their coordinates."""

import h5py

from wsi_assets.errors import Status
from wsi_assets.slides.mask import TissueMask
from wsi_assets.slides.tiling import cut_patches, footprint_px
from wsi_assets.stages.orders import MaskOrder, PatchOrder
from wsi_assets.stages.task import require_usable
from wsi_assets.store.artifacts import Draft, Summary


def make(order: PatchOrder, draft: Draft) -> Summary:
    masked = order.mask.summary()
    if "source_mpp" not in masked:
        require_usable(masked)
    side_px = footprint_px(order.tiling, masked["source_mpp"])  # Too coarse explains more than no tissue.
    require_usable(masked)
    mask = TissueMask.load(order.mask.folder / MaskOrder.main_file)
    if order.segmentation.precut:
        side_px = float(mask.scale[0])
    elif not order.resample:
        side_px = order.tiling.patch_px
    bag = cut_patches(mask, order.segmentation, side_px=side_px)
    with h5py.File(draft.folder / order.main_file, "w", locking=False) as file:
        bag.write_into(file)
    return {
        "status": Status.OK,
        "patches": len(bag),
        "mpp": order.tiling.mpp,
        "patch_px": order.tiling.patch_px,
        "resampled": order.resample,
    }
