"""Decide a slide's µm per pixel. It is never guessed."""

from dataclasses import dataclass

from wsi_assets.errors import Status, UnusableSlideError

FINEST_MPP, COARSEST_MPP = 0.05, 50.0


@dataclass(frozen=True, kw_only=True)
class GivenMpp:
    """What the study says: `override` beats the file, and `fallback` serves a file that states nothing."""

    override: float | None = None
    fallback: float | None = None

    def resolve(self, stated_mpp: float | None) -> float:
        believable = stated_mpp if stated_mpp and FINEST_MPP <= stated_mpp <= COARSEST_MPP else None
        if mpp := self.override or believable or self.fallback:
            return mpp
        fault = f"claims {stated_mpp:g} µm/px, which no microscope gives" if stated_mpp else "states no µm/px"
        raise UnusableSlideError(Status.NO_RESOLUTION, f"The file {fault}. Set source_mpp.")
