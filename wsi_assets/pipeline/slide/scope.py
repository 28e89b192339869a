"""A slide, a cohort and a HiDisc run, as their stages see them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from wsi_assets.cohorts.sheet import SheetRow
from wsi_assets.encoders.catalog import EncoderSpec
from wsi_assets.engine.sources import SourceFile
from wsi_assets.engine.task import Scope
from wsi_assets.recipes import HiDiscSettings, Tiling
from wsi_assets.slides.presets import Segmentation
from wsi_assets.slides.resolution import GivenMpp


@dataclass(frozen=True, kw_only=True, eq=False)
class SlideScope(Scope):
    partitioned_by, is_one_slide = ("slides",), True

    file: SourceFile
    given_mpp: GivenMpp
    segmentation: Segmentation
    tiling: Tiling
    """The study's own. An encoder may ask for another."""
    resample: bool = True
    outline: SourceFile | None = None
    outline_classes: tuple[str, ...] = ()

    @property
    def columns(self) -> Mapping[str, object]:
        return {"cohort": self.cohort, "slide_id": self.subject}


class Located(NamedTuple):
    """The file of a sheet's row: a slide, or a bag made elsewhere."""

    file: SourceFile
    slide: SlideScope | None
    reachable: bool = True


@dataclass(frozen=True, kw_only=True, eq=False)
class CohortScope(Scope):
    partitioned_by = ("cohorts",)

    rows: Sequence[SheetRow]
    located: Mapping[str, Located]
    """The rows that have a file, or once had one, by slide id."""

    @property
    def columns(self) -> Mapping[str, object]:
        return {"cohort": self.cohort}


@dataclass(frozen=True, kw_only=True, eq=False)
class PretrainingScope(Scope):
    """Its subject is the run: the encoder's name, and its sweep and fold if it is fitted per fold."""

    partitioned_by = ("hidisc_runs",)

    slides: Sequence[tuple[SheetRow, SlideScope]]
    balance_column: str | None
    encoder: EncoderSpec
    start: SourceFile | None
    tiling: Tiling
    settings: HiDiscSettings
    seen_by_start: frozenset[str]

    @property
    def columns(self) -> Mapping[str, object]:
        return {"encoder": self.subject.partition(".")[0], "run": self.subject}
