"""Segment a slide, and save its mask with a preview."""

from wsi_assets.errors import Status
from wsi_assets.slides.overview import read_overview
from wsi_assets.slides.patch_folders import PatchFolder
from wsi_assets.slides.preview import save_preview
from wsi_assets.slides.segmentation import segment
from wsi_assets.stages.orders import MaskOrder
from wsi_assets.stages.sources import open_source, reading
from wsi_assets.store.artifacts import Draft, Summary


def make(order: MaskOrder, draft: Draft) -> Summary:
    with reading(order.slide), open_source(order.slide) as slide:
        source_mpp = order.given_mpp.resolve(slide.stated_mpp)
        if isinstance(slide, PatchFolder):
            mask, discarded_mm2 = slide.mask(source_mpp), 0.0
            overview = read_overview(slide, source_mpp, mpp=source_mpp * max(1, slide.bounds.width / 1024))
        else:
            overview = read_overview(slide, source_mpp)
            mask, discarded_mm2 = segment(overview, order.segmentation)
    mask.save(draft.folder / order.main_file)
    save_preview(overview.pixels, mask, draft.folder / order.preview_file)
    measured = {"source_mpp": mask.source_mpp, "tissue_mm2": mask.tissue_mm2, "discarded_mm2": discarded_mm2}
    if mask.tissue_mm2 > 0:
        return {"status": Status.OK, **measured}
    reason = "It is blank."
    if discarded_mm2 > 0:
        reason = (
            f"Its {discarded_mm2:.3f} mm² of tissue is in pieces under the preset's least area, "
            f"{order.segmentation.min_tissue_mm2:.3f} mm². For small cores, use the bwh_biopsy preset."
        )
    return {"status": Status.NO_TISSUE, "reason": reason, **measured}
