"""Decide a slide's µm per pixel. It is never guessed, and where it is contradicted only the user can settle it."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import median

from wsi_assets.doubts import Doubt
from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.slides.slide import MICRONS_PER_INCH, Scale, Slide, is_printers_dpi, unsupported

FINEST_MPP, COARSEST_MPP = 0.05, 50.0
_FINEST_SCANNER_MPP = 0.08
"""A 100x oil objective gives about 0.1."""
_MPP_AT_1X = 10.0
_NOMINAL_RANGE, _LENS_RANGE = (0.65, 1.5), (0.3, 1.5)
"""Of the µm/px that a power suggests. Cameras with small pixels give 0.17 to 0.27 µm/px behind a 20x lens."""
_SAME_MPP = 1.05
_MAX_COHORT_RATIO = 3.0
"""Cohorts often mix 20x and 40x."""
_GIVE_IT = "Set source_mpp in study.toml, or give --source-mpp with a file."
_IN_ITS_ROW = "To settle it, give its true source_mpp in its row of the sheet."
_FOR_A_SCAN = "For a scan, use --source-mpp, or its inbox's source_mpp with trust_source_mpp = true."
_NUMBER = r"""["']?\s*[=:>]\s*["']?(\d+(?:[.,]\d+)?(?:e-?\d+)?)"""
_MPP = re.compile(r"\b(?:MPP|MicronsPerPixel|PixelSizeMicrons)" + _NUMBER, re.IGNORECASE)
_POWER = re.compile(r"\b(AppMag|Magnification)" + _NUMBER, re.IGNORECASE)
_IMAGEJ_MICRONS = re.compile(r"^ImageJ=.*^unit=(?:microns?|um|µm|\\u00B5m)$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True, kw_only=True)
class GivenMpp:
    """What the study says: `override` beats the file, and `fallback` serves a file that states nothing."""

    override: float | None = None
    fallback: float | None = None
    settles: bool = False
    """Whether `fallback` also serves a file whose resolution is contradicted. A scan has no row to say so in."""

    def for_slide(self, slide: Slide) -> float:
        """Return its µm/px. Refuse one that is absent or contradicted, and pixels that may truly be oblong."""
        if self.override:
            return self.override
        scale = slide.scale
        if scale.is_oblong and not _is_junk(scale):
            reason = f"Its pixels are not square: {_sides(scale)}. If they are, set source_mpp in its row of the sheet."
            raise unsupported(reason)
        if _is_junk(scale) and not self.fallback:
            raise UnusableSlideError(Status.NO_RESOLUTION, f"The file claims {_claim(scale)}. {_GIVE_IT}")
        if faults := list(_contradictions(slide, self.fallback)):
            if self.settles and self.fallback:
                return self.fallback
            raise UnusableSlideError(Status.NO_RESOLUTION, " ".join([*faults, _IN_ITS_ROW, _FOR_A_SCAN]))
        if mpp := believable_mpp(scale) or self.fallback:
            return mpp
        raise UnusableSlideError(Status.NO_RESOLUTION, f"The file states no µm/px. {_GIVE_IT}")

    def doubts(self, slide: Slide) -> dict[str, str]:
        """Say where a usable slide is read at another resolution than its file claims."""
        mpp, stated, scale = self.for_slide(slide), believable_mpp(slide.scale), slide.scale
        if stated and _ratio(stated, mpp) <= _SAME_MPP:
            return {}
        asked, used = f"It is read at {mpp:g} µm/px as asked", f"so source_mpp, {mpp:g}, is used."
        if scale.objective_power and not _suits_objective(mpp, scale):
            return {Doubt.RESOLUTION_OVERRIDDEN: f"{asked}, {_but_its_objective(scale.objective_power)}"}
        if stated and any(_contradictions(slide, None)):
            return {Doubt.RESOLUTION_IGNORED: f"The file's {stated:g} µm/px is contradicted, {used}"}
        if stated:
            return {Doubt.RESOLUTION_OVERRIDDEN: f"{asked}, but it states {stated:g}."}
        if _is_junk(scale) or scale.is_oblong:
            return {Doubt.RESOLUTION_IGNORED: f"The file claims {_claim(scale)}, {used}"}
        return {}

    def is_confirmed(self, slide: Slide) -> bool:
        """Tell whether the user or the objective bears out a usable slide's resolution. No cohort outvotes those."""
        mpp, given = self.for_slide(slide), self.override or self.fallback
        return bool(given and _ratio(mpp, given) <= _SAME_MPP) or _suits_objective(mpp, slide.scale)


def _contradictions(slide: Slide, fallback: float | None) -> Iterator[str]:
    stated, scale = believable_mpp(slide.scale), slide.scale
    if Doubt.TWO_RESOLUTIONS in slide.doubts:
        yield slide.doubts[Doubt.TWO_RESOLUTIONS]
    mpp = stated or fallback
    if not mpp or _suits_objective(mpp, scale):
        return
    said = f"The file states {mpp:g} µm/px" if stated else f"source_mpp is {mpp:g}"
    if scale.objective_power:
        yield f"{said}, {_but_its_objective(scale.objective_power)}"
    elif stated and stated < _FINEST_SCANNER_MPP:
        yield f"{said}, finer than a 100x scan. It may be a slip for {10 * mpp:g}."
    elif fallback and _ratio(mpp, fallback) > _MAX_COHORT_RATIO:
        yield f"{said}, but source_mpp is {fallback:g}."


def _suits_objective(mpp: float, scale: Scale) -> bool:
    least, most = _NOMINAL_RANGE if scale.is_nominal else _LENS_RANGE
    return least <= mpp * (scale.objective_power or 0) / _MPP_AT_1X <= most


def _but_its_objective(power: float) -> str:
    return f"but its {power:g}x objective gives about {_MPP_AT_1X / power:.2g}."


def at_odds_with_cohort(source_mpp: Mapping[str, float]) -> dict[str, str]:
    """Return a reason for each slide whose µm/px is far from its cohort's median."""
    if not source_mpp:
        return {}
    usual = math.exp(median(map(math.log, source_mpp.values())))
    return {
        slide_id: f"The file states {mpp:g} µm/px, but the cohort's median is {usual:.3g}. {_IN_ITS_ROW}"
        for slide_id, mpp in source_mpp.items()
        if _ratio(mpp, usual) > _MAX_COHORT_RATIO
    }


def two_resolutions(used: tuple[str, float | None], other: tuple[str, float | None]) -> dict[str, str]:
    """Return a doubt if two places in a file, each given by its name and its µm/px, are believable and disagree."""
    mpp, other_mpp = (believable_mpp(Scale(stated)) for _, stated in (used, other))
    if not mpp or not other_mpp or _ratio(mpp, other_mpp) <= _SAME_MPP:
        return {}
    return {Doubt.TWO_RESOLUTIONS: f"It states {mpp:g} µm/px in its {used[0]}, but {other_mpp:g} in its {other[0]}."}


def believable_mpp(scale: Scale) -> float | None:
    return _believable(scale.mpp)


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


def _is_junk(scale: Scale) -> bool:
    return any(mpp and (is_printers_dpi(mpp) or not _believable(mpp)) for mpp in (scale.x_mpp, scale.y_mpp))


def _sides(scale: Scale) -> str:
    return f"{scale.x_mpp:g} by {scale.y_mpp:g} µm"


def _claim(scale: Scale) -> str:
    mpp = scale.x_mpp or scale.y_mpp or 0
    if scale.is_oblong:
        return f"pixels of {_sides(scale)}"
    if is_printers_dpi(mpp):
        return f"{MICRONS_PER_INCH / mpp:.0f} dpi, which describes a print"
    return f"{mpp:g} µm/px, which no microscope gives"


def tagged_or_described(tagged: Scale, described: Scale) -> Scale:
    """Take from a TIFF's description what its tags lack, or state beyond belief."""
    if described.x_mpp and not believable_mpp(tagged):
        return described
    return tagged if tagged.objective_power else described._replace(x_mpp=tagged.x_mpp, y_mpp=tagged.y_mpp)


def described_scale(description: str, pixels_per_unit: float | None = None) -> Scale:
    """Read fields such as Aperio's `MPP = 0.5`, or ImageJ's unit for the TIFF's `pixels_per_unit`."""
    stated, power = _MPP.search(description), _POWER.search(description)
    mpp = positive(stated[1]) if stated else None
    if not mpp and pixels_per_unit and _IMAGEJ_MICRONS.search(description):
        mpp = 1 / pixels_per_unit
    return Scale(mpp, mpp, positive(power[2]) if power else None, bool(power and power[1].lower() == "appmag"))
