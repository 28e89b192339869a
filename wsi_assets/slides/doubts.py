"""What to tell the user about a mask that may be wrong."""

from collections.abc import Mapping

from wsi_assets.doubts import Doubt
from wsi_assets.slides.slide import Pixels

_MUCH_LOST = 0.1
"""Of the stained area."""
_MUCH_KEPT = 0.01
"""Of the tissue."""
_LEAST_KEPT_MM2, _ALWAYS_MUCH_MM2 = 0.1, 1.0
_LEAST_GREY_MM2, _ALWAYS_MUCH_GREY_MM2 = 0.25, 3.0
_LARGEST_PHOTO_MM2, _DARKEST_GLASS = 20, 215
"""A 4x objective shows about so much."""

_KEPT = {
    Doubt.POSSIBLE_INK_KEPT: "looks like ink, as blood and some stains do. If it is pen",
    Doubt.POSSIBLE_EDGE_KEPT: "lies in a long, thin line, as a needle core does. If it is a coverslip's edge",
    Doubt.POSSIBLE_HAZE_KEPT: "is pale and even, as mucin and counterstain are. If it is a smear of mountant",
}


def doubts_of_loss(tissue_mm2: float, discarded_mm2: float, removed_mm2: float) -> dict[str, str]:
    stained_mm2 = tissue_mm2 + discarded_mm2 + removed_mm2
    doubts: dict[str, str] = {}
    if removed_mm2 > _MUCH_LOST * stained_mm2:
        doubts[Doubt.MUCH_REMOVED_AS_MARKS] = (
            f"{removed_mm2:.2f} of its {stained_mm2:.2f} mm² of stained area was left out as pen, coverslip edge or "
            "haze. If its preview shows that to be tissue, set mask.remove_marks to false for this slide."
        )
    if discarded_mm2 > _MUCH_LOST * stained_mm2:
        doubts[Doubt.MUCH_IN_SMALL_PIECES] = (
            f"{discarded_mm2:.2f} of its {stained_mm2:.2f} mm² of stained area was left out for being in small pieces. "
            "To keep them, set a lower mask.min_tissue_mm2."
        )
    return doubts


def doubts_of_glass(field_mm2: float, pixels: Pixels) -> dict[str, str]:
    """Tell whether a field that is all taken for tissue is really a scanned slide. `pixels` has one row for each."""
    if field_mm2 <= _LARGEST_PHOTO_MM2 or (share := (pixels.min(axis=1) > _DARKEST_GLASS).mean()) < 0.5:
        return {}
    message = f"All its {field_mm2:.0f} mm² count as tissue, as a photograph's do, though {share:.0%} is glass."
    return {Doubt.GLASS_AS_TISSUE: f"{message} If it is a scanned slide, give it the preset auto."}


def doubts_of_grey(tissue_mm2: float, grey_mm2: float) -> dict[str, str]:
    if grey_mm2 <= max(_LEAST_GREY_MM2, min(_MUCH_LOST * (tissue_mm2 + grey_mm2), _ALWAYS_MUCH_GREY_MM2)):
        return {}
    return {
        Doubt.GREY_LEFT_OUT: (
            f"{grey_mm2:.2f} mm² that has grain but no colour was left out, and {tissue_mm2:.2f} mm² of tissue kept. "
            "If its preview shows that to be tissue, such as a silver stain, give the slide an outline."
        )
    }


def doubts_of_kept(tissue_mm2: float, kept_mm2: Mapping[Doubt, float]) -> dict[str, str]:
    return {
        kind: (
            f"{area_mm2:.2f} of its {tissue_mm2:.2f} mm² of tissue {_KEPT[kind]}, give the slide an outline without it."
        )
        for kind, area_mm2 in kept_mm2.items()
        if area_mm2 > max(_LEAST_KEPT_MM2, min(_MUCH_KEPT * tissue_mm2, _ALWAYS_MUCH_MM2))
    }
