"""Compare one slide's high attention with what each annotator drew."""

import polars as pl

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.heatmaps.agreement import agreement, tidy
from wsi_assets.heatmaps.annotations import marked_pixels, read_annotations
from wsi_assets.heatmaps.painting import Canvas, passing, pixel_values
from wsi_assets.stages.heatmap import heated
from wsi_assets.stages.orders import AnnotationOrder
from wsi_assets.store.artifacts import Draft, Summary

_PIXELS_PER_PATCH, _MAX_SIDE_PX = 16, 4096


def make(order: AnnotationOrder, draft: Draft) -> Summary:
    threshold = order.heatmap.settings.threshold or 0
    with heated(order.heatmap, cores=draft.cores, on_progress=draft.report) as (heat, _, _, bag, mask, about):
        scale = max(bag.side_px / _PIXELS_PER_PATCH, max(mask.bounds[2:]) / _MAX_SIDE_PX)
    canvas = Canvas(mask.bounds, *(max(1, round(side / scale)) for side in mask.bounds[2:]))
    if not (tissue := canvas.tissue(mask)).any():
        raise UnusableSlideError(Status.NO_TISSUE, "It has too little tissue to compare.")
    attended = tidy(
        passing(heat.grids, canvas, mask, threshold),
        pixel_values(heat.grids, canvas, mask),
        patch_px=bag.side_px / scale,
        subtyping=order.subtyping,
    )
    other_classes = {value for value, name in order.class_of_value.items() if name != about["class"]}
    shared = {
        **order.columns,
        "class": about["class"],
        "kind": heat.kind,
        "threshold": threshold,
        "overlap": heat.overlap,
        "method": heat.method,
    }
    rows = []
    for annotator, file in order.annotations.items():
        regions = read_annotations(file.path, mask.bounds)
        drawn = marked_pixels(regions, *canvas.centres(), passed_over={"tissue", *other_classes})
        rows.append(shared | {"annotator": annotator} | agreement(attended[tissue], drawn[tissue]))
    pl.DataFrame(rows).write_parquet(draft.folder / order.main_file)
    return {"status": Status.OK, "annotators": len(rows)}
