"""A heatmap as a folder: pictures for people, and GeoJSON and TIFF for slide viewers."""

import json
from collections import Counter
from itertools import chain
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from wsi_assets.errors import Status, StudyError, UnusableSlideError
from wsi_assets.heatmaps import FOR_QUPATH
from wsi_assets.heatmaps.annotations import regions, scored_tissue, tiles, tissue_outlines, write_features
from wsi_assets.heatmaps.painting import OTHER_WORDS, SCALE, WORD_COLOURS, Canvas, blend, colour, pixel_values
from wsi_assets.heatmaps.scoring import Heat, ScoredSlide
from wsi_assets.recipes import HeatmapSettings
from wsi_assets.slides.mask import TISSUE, TissueMask, read_overview
from wsi_assets.slides.patches import PatchBag
from wsi_assets.slides.slide import Box, Pixels, Scale, Slide
from wsi_assets.slides.synthetic import write_pyramid

_MASK_PX = 4096
_HIGH = 0.9
_LARGEST_PATCH_PX, _THUMBNAIL_PX = 2048, 400


class BareGlass(Slide):
    def __init__(self, bounds: Box) -> None:
        super().__init__(bounds, [2.0**level for level in range(10)], Scale())

    def read(self, x: int, y: int, *, level: int, width_px: int, height_px: int) -> Pixels:
        return np.full((height_px, width_px, 3), 255, np.uint8)


def covered_by(bag: PatchBag, bounds: Box | None = None) -> TissueMask:
    """`bounds` are those of its slide, if that is at hand."""
    if bounds and (bag.coords >= np.add(bounds[:2], bounds[2:])).any():
        raise UnusableSlideError(
            Status.UNSUPPORTED, "Its bag's patches lie outside it, so that bag is of another file."
        )
    bounds = bounds or Box(0, 0, *np.ceil(bag.coords.max(axis=0) + bag.side_px).astype(int).tolist())
    scale = max(bag.side_px / 8, max(bounds[2:]) / _MASK_PX)
    labels = np.zeros((round(bounds.height / scale), round(bounds.width / scale)), np.uint8)
    mask = TissueMask(labels, bounds, (bounds,), bag.source_mpp)
    for x, y in bag.coords.clip(0).tolist():
        labels[mask.window(Box(x, y, round(bag.side_px), round(bag.side_px)))] = TISSUE
    return mask


def write_heatmap(folder: Path, scored: ScoredSlide, settings: HeatmapSettings) -> dict[str, Any]:
    """Write the folder, and return what `heatmap.json` holds. A scan's own score overrides the folds' prediction."""
    heat, _, slide, bag, mask, about = scored
    box = visible_box(mask, settings)
    tissue = read_overview(slide, mask.source_mpp, mpp=mask.source_mpp * max(box[2:]) / settings.max_px, box=box).pixels
    canvas = Canvas(box, tissue.shape[1], tissue.shape[0])
    counts = Counter(sorted(heat.patches.astype(int).tolist()) if heat.kind == "word" else ())
    words = [word for word, _ in counts.most_common(len(WORD_COLOURS))]
    values = pixel_values(heat.grids, canvas, mask, smooth=settings.smooth and not words)
    if settings.least_shown is not None and not words:
        values[values < settings.least_shown] = np.nan
    overlay = colour(values, words=words)
    blended = blend(tissue, overlay, settings.opacity)
    Image.fromarray(tissue).save(folder / "tissue.jpg", quality=88)
    Image.fromarray(overlay).save(folder / "overlay.png", compress_level=3)
    picture = Image.fromarray(blended)
    picture.save(folder / "heatmap.png", compress_level=1)
    picture.thumbnail((_THUMBNAIL_PX, _THUMBNAIL_PX))
    picture.save(folder / "thumbnail.jpg")
    _write_scores(folder, heat, bag)
    hot = []
    if (settings.for_viewers or about.get("score")) and not words:
        high = values >= (_HIGH if settings.least_shown is None else settings.least_shown)
        hot = list(regions(high, canvas, mask.bounds, name=f"High {heat.kind}", rgb=SCALE[-1].tolist()))
    if about.get("score"):
        patches = tiles(bag, mask.bounds, heat.kind, heat.patches)
        write_features(folder / FOR_QUPATH, chain([scored_tissue(mask, about["score"])], hot, patches))
    if settings.for_viewers:
        write_pyramid(folder / "heatmap.tiff", blended, mpp=mask.source_mpp * box.width / canvas.width)
        write_features(folder / "tissue.geojson", tissue_outlines(mask))
        write_features(folder / "tiles.geojson", tiles(bag, mask.bounds, heat.kind, heat.patches))
        if not words:
            write_features(folder / "regions.geojson", hot)

    legend = [(f"word {word}", rgb) for word, rgb in zip(words, WORD_COLOURS, strict=False)]
    legend += [("other words", OTHER_WORDS)] if len(counts) > len(legend) else []
    description = {
        **{name: value for name, value in about.items() if name != "score"},
        **(about.get("score") or {}),
        "kind": heat.kind,
        "method": heat.method,
        "overlap": heat.overlap,
        "threshold": None if words else settings.least_shown,
        "smooth": settings.smooth,
        "opacity": settings.opacity,
        "box": box,
        "source_mpp": mask.source_mpp,
        "patch_side_px": bag.side_px,
        "colours": legend if words else SCALE[::17].tolist(),
        **({} if words else _write_patches(folder, scored, box, settings)),
    }
    (folder / "heatmap.json").write_text(json.dumps(description, indent=2), encoding="utf-8")
    return description


def visible_box(mask: TissueMask, settings: HeatmapSettings) -> Box:
    """Return the scanned area, or as much of the region of interest as lies in it."""
    if settings.roi is None:
        return mask.bounds
    start = np.maximum(settings.roi[:2], mask.bounds[:2])
    size = np.minimum(np.add(settings.roi[:2], settings.roi[2:]), np.add(mask.bounds[:2], mask.bounds[2:])) - start
    box = Box(*start.tolist(), *size.tolist())
    if size.min() < 1 or not (mask.labels[mask.window(box)] == TISSUE).any():
        scanned = ",".join(map(str, mask.bounds))
        raise StudyError(f"The region holds no tissue. Give x,y,width,height in level-0 pixels, within {scanned}.")
    return box


def _write_patches(folder: Path, scored: ScoredSlide, box: Box, settings: HeatmapSettings) -> dict[str, Any]:
    """Save the highest and lowest patches at the slide's own resolution: as PNG, or as JPEG where room matters more."""
    bag, values = scored.bag, scored.heat.patches
    order = np.argsort(-values, kind="stable")
    order = order[_within(bag, box)[order]] if settings.roi else order
    count, size_px = min(settings.top, max(1, len(order) // 2)), min(round(bag.side_px), _LARGEST_PATCH_PX)
    written: dict[str, list[dict[str, Any]]] = {"top": [], "bottom": []}
    for end, indices in (("top", order[:count]), ("bottom", order[::-1][:count])):
        (folder / end).mkdir(exist_ok=True)
        for rank, index in enumerate(indices, start=1):
            (x, y), value = bag.coords[index].tolist(), float(values[index])
            name = f"{end}/{rank:02}_x_{x}_y_{y}_a_{value:.3f}.{'png' if settings.for_viewers else 'jpg'}"
            picture = Image.fromarray(bag.read(scored.slide, index, size_px=size_px))
            picture.save(folder / name, compress_level=1, quality=92, subsampling=0)
            written[end].append({"file": name, "x": x, "y": y, "value": value})
    return written


def _within(bag: PatchBag, box: Box) -> NDArray[np.bool_]:
    """Take the patches whose centres lie in the box. Of a box that holds no centre, take those that it touches."""
    half = np.divide(box[2:], 2)
    beyond_px = (np.abs(bag.coords + bag.side_px / 2 - box[:2] - half) - half).max(axis=1)
    return np.asarray(beyond_px <= 0 if (beyond_px <= 0).any() else beyond_px < bag.side_px / 2)


def _write_scores(folder: Path, heat: Heat, bag: PatchBag) -> None:
    with h5py.File(folder / "scores.h5", "w", locking=False) as file:
        bag.write_into(file)
        file["attention_scores"] = heat.patches[:, None]
        for index, grid in enumerate(heat.grids):
            stored = file.create_dataset(f"windows/{index}", data=grid.values, compression="gzip", compression_opts=1)
            stored.attrs.update(origin=grid.origin, step_px=grid.step_px, side_px=grid.side_px)
