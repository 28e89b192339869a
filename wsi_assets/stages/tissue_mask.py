"""Segment a slide, and save its mask with a preview."""

from wsi_assets.errors import Status
from wsi_assets.slides.opening import open_slide
from wsi_assets.slides.overview import read_overview
from wsi_assets.slides.preview import save_preview
from wsi_assets.slides.segmentation import segment
from wsi_assets.stages.orders import MaskOrder
from wsi_assets.stages.sources import reading
from wsi_assets.store.artifacts import Draft, Summary


def make(order: MaskOrder, draft: Draft) -> Summary:
    with reading(order.slide), open_slide(order.slide.path) as slide:
        overview = read_overview(slide, order.given_mpp.resolve(slide.stated_mpp))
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
