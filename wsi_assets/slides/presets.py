"""Segmentation settings in physical units, by name or from a CLAM preset file."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from wsi_assets.errors import StudyError, suggest

InsideRule = Literal["four_pt", "four_pt_hard", "center", "basic"]

# CLAM counts pixels. On a 40x scan it segments at 16 µm/px, and its unit of area is 512 x 512 level-0 pixels.
_CLAM_PIXEL_UM = 16.0
_CLAM_AREA_MM2 = (512 * 0.25 / 1000) ** 2
CLAM_TISSUE_MM2 = 16 * _CLAM_AREA_MM2


@dataclass(frozen=True, kw_only=True)
class Segmentation:
    min_saturation: int = 8
    otsu: bool = False
    median_um: float = 7 * _CLAM_PIXEL_UM
    closing_um: float = 4 * _CLAM_PIXEL_UM
    min_tissue_mm2: float | None = None
    """None keeps even small pieces where they look like tissue, unless they are mere debris of a large specimen."""
    min_hole_mm2: float = 4 * _CLAM_AREA_MM2
    max_holes: int = 8
    inside: InsideRule = "four_pt"
    pad_edges: bool = True
    remove_marks: bool = True
    keep_pale: bool = True
    whole_field: bool = False
    precut: bool = False


def from_clam(row: Mapping[str, str]) -> Segmentation:
    """Convert one row of CLAM's settings. Absent or blank cells take CLAM's defaults."""
    for name in ("keep_ids", "exclude_ids"):
        if (row.get(name) or "none").lower() != "none":
            raise StudyError(f"{name} numbers the contours of one slide, so it must be 'none' in a preset.")

    def cell(name: str, default: str, kind: Any = float) -> Any:
        return _parsed(name, kind, row.get(name) or default)

    return Segmentation(
        min_saturation=int(cell("sthresh", "8")),
        otsu=cell("use_otsu", "false", bool),
        median_um=cell("mthresh", "7") * _CLAM_PIXEL_UM,
        closing_um=cell("close", "4") * _CLAM_PIXEL_UM,
        min_tissue_mm2=cell("a_t", "100") * _CLAM_AREA_MM2,
        min_hole_mm2=cell("a_h", "16") * _CLAM_AREA_MM2,
        max_holes=int(cell("max_n_holes", "8")),
        inside=cell("contour_fn", "four_pt", InsideRule),
        pad_edges=cell("use_padding", "true", bool),
    )


_BWH_RESECTION = Segmentation(
    min_saturation=15,
    median_um=11 * _CLAM_PIXEL_UM,
    min_tissue_mm2=100 * _CLAM_AREA_MM2,
    min_hole_mm2=16 * _CLAM_AREA_MM2,
)

PRESETS = {
    "auto": Segmentation(),
    "tcga": Segmentation(min_tissue_mm2=CLAM_TISSUE_MM2),
    "bwh_resection": _BWH_RESECTION,
    "bwh_biopsy": replace(
        _BWH_RESECTION,
        closing_um=2 * _CLAM_PIXEL_UM,
        min_tissue_mm2=_CLAM_AREA_MM2,
        min_hole_mm2=_CLAM_AREA_MM2,
        max_holes=2,
    ),
    "photo": Segmentation(whole_field=True, inside="four_pt_hard"),
    "patches": Segmentation(whole_field=True, precut=True),
}


_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_LIMITS = {"mask.min_saturation": 255, "mask.median_um": 2000, "mask.closing_um": 2000}


def adjusted(preset: Segmentation, settings: Mapping[str, object]) -> Segmentation:
    """Override single settings, given as text or as TOML values."""
    known = {name: kind for name, kind in Segmentation.__annotations__.items() if name != "precut"}
    known["min_tissue_mm2"] = float
    if unknown := sorted(settings.keys() - known):
        raise StudyError(f"mask.{unknown[0]} is not a setting. {suggest(unknown[0], known)}")
    parsed = {name: _parsed(f"mask.{name}", known[name], str(value)) for name, value in settings.items()}
    return replace(preset, **parsed)


def _parsed(name: str, kind: Any, text: str) -> Any:
    cell = text.lower().replace(",", ".")
    if kind is bool and cell in _FLAGS:
        return _FLAGS[cell]
    if cell in get_args(kind):
        return cell
    limit = _LIMITS.get(name, 10_000)
    if kind in (int, float) and cell.replace(".", "", 1).isdecimal() and kind(float(cell)) == float(cell) <= limit:
        return kind(float(cell))
    wanted = {bool: "true or false", int: f"a whole number up to {limit}", float: f"a number from 0 to {limit}"}
    raise StudyError(f"{name} is '{text}'. Give {wanted.get(kind) or ', '.join(get_args(kind))}.")
