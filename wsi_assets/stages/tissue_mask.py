"""Segment a slide, and save its mask with a preview."""

import numpy as np

from wsi_assets.errors import Status
from wsi_assets.slides.focus import blurred_share
from wsi_assets.slides.mask import GLASS, TISSUE, TissueMask
from wsi_assets.slides.overview import Overview, read_overview
from wsi_assets.slides.patch_folders import PatchFolder
from wsi_assets.slides.preview import save_preview
from wsi_assets.slides.segmentation import Segmented, segment
from wsi_assets.stages.orders import MaskOrder, SourceFile
from wsi_assets.stages.sources import open_source, reading
from wsi_assets.store.artifacts import Draft, Summary


def make(order: MaskOrder, draft: Draft) -> Summary:
    with reading(order.slide), open_source(order.slide) as slide:
        source_mpp = order.given_mpp.resolve(slide.stated_mpp)
        if isinstance(slide, PatchFolder):
            found = Segmented(slide.mask(source_mpp))
            overview = read_overview(slide, source_mpp, mpp=source_mpp * max(1, slide.bounds.width / 1024))
        else:
            overview = read_overview(slide, source_mpp)
            found = _outlined(overview, order.outline) if order.outline else segment(overview, order.segmentation)
        blur = blurred_share(slide, mask := found.mask)
    mask.save(draft.folder / order.main_file)
    save_preview(overview.pixels, mask, draft.folder / order.preview_file)
    measured = {"source_mpp": source_mpp, "tissue_mm2": mask.tissue_mm2, "blur": blur, "outlined": bool(order.outline)}
    measured |= {name: area for name, area in found._asdict().items() if name != "mask"}
    if mask.tissue_mm2 > 0:
        return {"status": Status.OK, **measured}
    reason = "Its outline encloses nothing on the slide." if order.outline else "It is blank."
    if found.pen_mm2:
        reason = "All that is on it looks like pen. If that is a stain, set mask.remove_marks to false."
    if found.discarded_mm2 > (found.pen_mm2 or 0):
        reason = (
            f"Its {found.discarded_mm2:.3f} mm² of tissue is in pieces under the preset's least area, "
            f"{order.segmentation.min_tissue_mm2:.3f} mm². "
            "For small cores use the preset bwh_biopsy, and for single fields photo."
        )
    return {"status": Status.NO_TISSUE, "reason": reason, **measured}


def _outlined(overview: Overview, outline: SourceFile) -> Segmented:
    from wsi_assets.heatmaps.annotations import marked_pixels, read_annotations  # SciPy is slow to import.
    from wsi_assets.heatmaps.painting import Canvas

    height, width, _ = overview.pixels.shape
    with reading(outline):
        regions = read_annotations(outline.path, overview.bounds)
    inside = marked_pixels(regions, *Canvas(overview.bounds, width, height).centres())
    labels = np.where(inside, TISSUE, GLASS).astype(np.uint8)
    return Segmented(TissueMask(labels, overview.bounds, overview.fields, overview.source_mpp))
