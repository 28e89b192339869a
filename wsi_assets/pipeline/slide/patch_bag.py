"""Lay patches over a slide's mask, and save their coordinates."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import Annotated, Self

from wsi_assets.doubts import Doubt
from wsi_assets.engine.artifacts import Draft
from wsi_assets.engine.stage import Called, Output, Stage, Usability
from wsi_assets.pipeline.slide.scope import SlideScope
from wsi_assets.pipeline.slide.tissue_mask import TissueMaskStage
from wsi_assets.recipes import Tiling
from wsi_assets.slides.presets import Segmentation

COORDS = {"coords": ("int64 [patches, 2]", "Top-left corners in level-0 pixels, x then y.")}


@dataclass(frozen=True, kw_only=True)
class PatchesSummary(Usability):
    patches: int
    mpp: float
    patch_px: int
    resampled: bool
    read_otherwise: list[str] | None = None
    """As the mask says. The same patches of other pixels must be encoded again."""


class PatchBagStage(Stage[PatchesSummary]):
    """The coordinates of a slide's patches, at the same field of view whatever the scanner."""

    name, per, group, main_file = "patch_bag", SlideScope, "slides", "patches.h5"
    datasets = MappingProxyType(COORDS)
    runs_on_cluster = True

    mask: Annotated[Output[TissueMaskStage], Called("tissue_mask")]
    segmentation: Annotated[Segmentation, Called("preset")]
    tiling: Tiling
    resample: bool

    @classmethod
    def of(cls, slide: SlideScope, tiling: Tiling) -> Self:
        mask = slide.output(TissueMaskStage.of)
        return cls(mask=mask, segmentation=slide.segmentation, tiling=tiling, resample=slide.resample)

    def make(self, draft: Draft) -> PatchesSummary:
        import h5py

        from wsi_assets.slides.mask import TissueMask
        from wsi_assets.slides.patches import cut_patches, footprint_px

        masked = self.mask.measured() or self.mask.summary()  # With nothing measured, this raises its verdict.
        side_px = footprint_px(self.tiling, masked.source_mpp)  # Too coarse explains more than no tissue.
        masked.require_usable()
        mask = TissueMask.load(self.mask.path)
        overlap = self.tiling.overlap
        if self.segmentation.precut:
            if overlap:
                draft.warnings[Doubt.OVERLAP] = "Its patches were cut elsewhere, so overlap does not apply to them."
            side_px, overlap = float(mask.scale[0]), 0.0
        elif not self.resample:
            side_px = self.tiling.patch_px
        bag = cut_patches(mask, self.segmentation, side_px=side_px, overlap=overlap)
        with h5py.File(draft.folder / self.main_file, "w", locking=False) as file:
            bag.write_into(file)
        return PatchesSummary(
            patches=len(bag),
            mpp=self.tiling.mpp,
            patch_px=self.tiling.patch_px,
            resampled=self.resample,
            read_otherwise=masked.read_otherwise,
        )
