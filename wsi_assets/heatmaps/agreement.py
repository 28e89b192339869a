"""How well high attention matches a drawn region, as the CLAM paper measures it."""

import cv2
import numpy as np
from numpy.typing import NDArray

from wsi_assets.heatmaps.grid import Values

Marked = NDArray[np.bool_]
_ISLAND_PEAK = 0.95


def tidy(attended: Marked, values: Values, *, patch_px: float, subtyping: bool) -> Marked:
    """Close and open by half a patch. In detection, widen by an eighth, and drop islands with no high value."""
    side = 2 * int(patch_px / (4 if subtyping else 8)) + 1
    disc, marked = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side, side)), attended.astype(np.uint8)
    if subtyping:
        return np.asarray(cv2.morphologyEx(cv2.morphologyEx(marked, cv2.MORPH_CLOSE, disc), cv2.MORPH_OPEN, disc) > 0)
    _, islands = cv2.connectedComponents(cv2.dilate(marked, disc))
    return np.isin(islands, np.unique(islands[attended & (values >= _ISLAND_PEAK)]))


def agreement(attended: Marked, drawn: Marked) -> dict[str, float | None]:
    """Compare two markings of the tissue's pixels, with no glass among them. A figure is None where it is undefined."""
    both, either = np.mean(attended & drawn), np.mean(attended | drawn)
    by_chance = attended.mean() * drawn.mean() + (1 - attended.mean()) * (1 - drawn.mean())
    return {
        "dice": float(2 * both / (both + either)) if either else None,
        "iou": float(both / either) if either else None,
        "kappa": float((np.mean(attended == drawn) - by_chance) / (1 - by_chance)) if by_chance < 1 else None,
        "attended_share": float(attended.mean()),
        "annotated_share": float(drawn.mean()),
    }
