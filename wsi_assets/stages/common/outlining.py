"""A mask that was drawn, in place of one that is found."""

from collections.abc import Collection

import numpy as np

from wsi_assets.heatmaps.annotations import read_annotations
from wsi_assets.heatmaps.drawn_classes import ClassChoice
from wsi_assets.heatmaps.marking import Marking
from wsi_assets.heatmaps.painting import Canvas
from wsi_assets.slides.mask import GLASS, TISSUE, TissueMask
from wsi_assets.slides.overview import Overview
from wsi_assets.slides.segmentation import Segmented
from wsi_assets.stages.sources import SourceFile, reading
from wsi_assets.store.artifacts import Draft

_DARKEST_GLASS, _LEAST_STAINED = 215, 0.05


def outlined(
    overview: Overview, outline: SourceFile, classes: Collection[str], draft: Draft
) -> tuple[Segmented, list[str]]:
    """Return the mask, and the classes that were drawn."""
    height, width, _ = overview.pixels.shape
    with reading(outline):
        marking = Marking(read_annotations(outline.path, overview.bounds), ClassChoice(classes))
    draft.warnings |= {f"outline_{kind}": message for kind, message in marking.doubts(overview.bounds)}
    inside = marking.pixels(*Canvas(overview.bounds, width, height).centres())
    if inside.any() and (overview.pixels[inside].min(axis=1) < _DARKEST_GLASS).mean() < _LEAST_STAINED:
        draft.warnings["outline_on_glass"] = (
            "Its outline holds almost only glass. Check that it was drawn on this slide."
        )
    labels = np.where(inside, TISSUE, GLASS).astype(np.uint8)
    return Segmented(TissueMask(labels, overview.bounds, overview.fields, overview.source_mpp)), marking.classes
