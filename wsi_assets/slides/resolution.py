"""Decide a slide's µm per pixel, and say where it is in doubt. It is never guessed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.slides.slide import Scale, Slide

FINEST_MPP, COARSEST_MPP = 0.05, 50.0
_FINEST_SCANNER_MPP = 0.08
"""A 100x oil objective gives about 0.1."""
_MAX_PIXEL_ASPECT = 1.05
_MICRONS_PER_INCH = 25_400
_PRINTERS_DPI = (600, 720, 800, 1200, 1440, 2400, 4800)
"""Lower ones are coarser than COARSEST_MPP anyway."""
_MPP_AT_1X = 10.0
_NOMINAL_RANGE, _LENS_RANGE = (0.65, 1.5), (0.3, 1.5)
"""Of the µm/px that a power suggests. Cameras with small pixels give 0.17 to 0.27 µm/px behind a 20x lens."""
_SAME_MPP = 1.05
_MAX_COHORT_RATIO = 3.0
"""Cohorts often mix 20x and 40x."""


@dataclass(frozen=True, kw_only=True)
class GivenMpp:
    """What the study says: `override` beats the file, and `fallback` serves a file that states nothing."""

    override: float | None = None
    fallback: float | None = None

    def resolve(self, stated_mpp: float | None) -> float:
        if mpp := self.override or _believable(stated_mpp) or self.fallback:
            return mpp
        fault = f"claims {stated_mpp:g} µm/px, which no microscope gives" if stated_mpp else "states no µm/px"
        raise UnusableSlideError(Status.NO_RESOLUTION, f"The file {fault}. Set source_mpp.")

    def for_slide(self, slide: Slide) -> float:
        """As `resolve`, but it names what the file does claim, and refuses pixels that may truly be oblong."""
        scale = slide.scale
        if not self.override and _is_oblong(scale) and not _is_junk(scale):
            reason = f"Its pixels are not square: {_sides(scale)}. If they are, set source_mpp in its row of the sheet."
            raise UnusableSlideError(Status.UNSUPPORTED, reason)
        if not (self.override or self.fallback) and _is_junk(scale):
            raise UnusableSlideError(Status.NO_RESOLUTION, f"The file claims {_claim(scale)}. Set source_mpp.")
        return self.resolve(slide.stated_mpp)

    def doubts(self, slide: Slide) -> dict[str, str]:
        """Return a message for each kind of doubt about the resolution that `slide` is read at."""
        stated, scale, doubts = _believable(slide.stated_mpp), slide.scale, {}
        if not (mpp := self.override or stated or self.fallback):
            return {}
        if not stated and (_is_junk(scale) or _is_oblong(scale)):
            doubts["resolution_ignored"] = f"The file claims {_claim(scale)}, so source_mpp, {mpp:g}, is used."
        elif stated and self.override and _ratio(stated, mpp) > _SAME_MPP:
            doubts["resolution_overridden"] = f"The file states {stated:g} µm/px, but the sheet's {mpp:g} is used."
        elif stated and self.fallback and not self.override and _ratio(stated, self.fallback) > _MAX_COHORT_RATIO:
            doubts["resolution_against_study"] = (
                f"The file's {stated:g} µm/px is used, though source_mpp is {self.fallback:g}. {_REMEDY}"
            )
        if self.override:
            return doubts
        least, most = _NOMINAL_RANGE if scale.is_nominal else _LENS_RANGE
        if (power := scale.objective_power) and not least <= mpp * power / _MPP_AT_1X <= most:
            doubts["resolution_against_objective"] = (
                f"It is read at {mpp:g} µm/px, but its {power:g}x objective gives about {_MPP_AT_1X / power:.2g}. "
                f"{_REMEDY}"
            )
        elif stated and stated < _FINEST_SCANNER_MPP and not power:
            doubts["resolution_too_fine"] = (
                f"The file states {stated:g} µm/px, which is finer than a 100x scan and may be a slip for "
                f"{10 * stated:g}. {_REMEDY}"
            )
        return doubts


_REMEDY = "If that is wrong, set source_mpp in its row of the sheet."


def at_odds_with_cohort(source_mpp: Mapping[str, float]) -> dict[str, str]:
    """Return a message for each slide whose µm/px is far from its cohort's median."""
    if not source_mpp:
        return {}
    usual = math.exp(median(map(math.log, source_mpp.values())))
    return {
        slide_id: f"It is read at {mpp:g} µm/px, and the cohort's median is {usual:.3g}. {_REMEDY}"
        for slide_id, mpp in source_mpp.items()
        if _ratio(mpp, usual) > _MAX_COHORT_RATIO
    }


def two_resolutions(used: tuple[str, float | None], other: tuple[str, float | None]) -> dict[str, str]:
    """Return a doubt if two places in a file, each given by its name and its µm/px, are believable and disagree."""
    mpp, other_mpp = (believable_mpp(Scale(stated)) for _, stated in (used, other))
    if not mpp or not other_mpp or _ratio(mpp, other_mpp) <= _SAME_MPP:
        return {}
    message = f"It states {mpp:g} µm/px in its {used[0]}, which is believed, but {other_mpp:g} in its {other[0]}."
    return {"two_resolutions": f"{message} {_REMEDY}"}


def square_mpp(scale: Scale) -> float | None:
    """Return the side of a pixel, unless it has two or is a printer's."""
    if scale.x_mpp is None or _is_oblong(scale) or _is_printers(scale.x_mpp):
        return None
    return (scale.x_mpp + (scale.y_mpp or scale.x_mpp)) / 2


def believable_mpp(scale: Scale) -> float | None:
    return _believable(square_mpp(scale))


def positive(stated: object) -> float | None:
    """Read a number from a file's metadata, which may hold a decimal comma, a zero or anything else."""
    try:
        number = float(str(stated).replace(",", "."))
    except ValueError:
        return None
    return number if 0 < number < math.inf else None


def _believable(mpp: float | None) -> float | None:
    return mpp if mpp and FINEST_MPP <= mpp <= COARSEST_MPP else None


def _ratio(first: float, second: float) -> float:
    return max(first / second, second / first)


def _is_oblong(scale: Scale) -> bool:
    return bool(scale.x_mpp and scale.y_mpp and _ratio(scale.x_mpp, scale.y_mpp) > _MAX_PIXEL_ASPECT)


def _is_printers(mpp: float) -> bool:
    return any(math.isclose(_MICRONS_PER_INCH / mpp, dpi, rel_tol=0.002) for dpi in _PRINTERS_DPI)


def _is_junk(scale: Scale) -> bool:
    return any(mpp and (_is_printers(mpp) or not _believable(mpp)) for mpp in (scale.x_mpp, scale.y_mpp))


def _sides(scale: Scale) -> str:
    return f"{scale.x_mpp:g} by {scale.y_mpp:g} µm"


def _claim(scale: Scale) -> str:
    mpp = scale.x_mpp or scale.y_mpp or 0
    if _is_oblong(scale):
        return f"pixels of {_sides(scale)}"
    if _is_printers(mpp):
        return f"{_MICRONS_PER_INCH / mpp:.0f} dpi, which describes a print"
    return f"{mpp:g} µm/px, which no microscope gives"
