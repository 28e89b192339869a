"""A mask that was drawn, in place of one that is found."""

from collections.abc import Collection

import numpy as np

from wsi_assets.doubts import Doubt
from wsi_assets.engine.sources import SourceFile, reading
from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.heatmaps.annotations import Marking, read_annotations
from wsi_assets.heatmaps.drawn_classes import ClassChoice
from wsi_assets.heatmaps.painting import Canvas
from wsi_assets.slides.appearance import on_white_glass
from wsi_assets.slides.mask import GLASS, TISSUE, TissueMask
from wsi_assets.slides.overview import Overview
from wsi_assets.slides.segmentation import Segmented

_LEAST_STAINED = 0.05


def outlined(
    overview: Overview, outline: SourceFile, classes: Collection[str], *, min_saturation: int
) -> tuple[Segmented, list[str]]:
    """Return the mask, and the classes that were drawn. An outline that does not fit the slide rules it out."""
    height, width, _ = overview.pixels.shape
    with reading(outline):
        marking = Marking(read_annotations(outline.path, overview.bounds), ClassChoice(classes))
    doubts: dict[str, str] = {Doubt.of(f"outline_{kind}"): text for kind, text in marking.doubts(overview.bounds)}
    if off_slide := doubts.get(Doubt.OUTLINE_OFF_SLIDE):
        raise UnusableSlideError(Status.UNSUPPORTED, f"{off_slide} Correct or remove its file in outlines.")
    inside = marking.pixels(*Canvas(overview.bounds, width, height).centres())
    depths = 255 - on_white_glass(overview.pixels)[inside].min(axis=1)
    if inside.any() and (depths >= min_saturation).mean() < _LEAST_STAINED:
        raise UnusableSlideError(
            Status.NO_TISSUE,
            "Its outline holds almost only glass. If it was drawn on this slide, set mask.min_saturation to 0.",
        )
    labels = np.where(inside, TISSUE, GLASS).astype(np.uint8)
    mask = TissueMask(labels, overview.bounds, overview.fields, overview.source_mpp)
    return Segmented(mask, doubts=doubts), marking.classes
