"""Segment a slide or take the outline that was drawn on it, and save its mask with a preview."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Self

from wsi_assets.doubts import Doubt
from wsi_assets.engine.artifacts import Draft
from wsi_assets.engine.sources import SourceFile, reading
from wsi_assets.engine.stage import Called, Stage, Usability
from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.pipeline.slide.scope import SlideScope
from wsi_assets.slides.files import has_czi_reader
from wsi_assets.slides.presets import Segmentation
from wsi_assets.slides.resolution import GivenMpp

if TYPE_CHECKING:
    from wsi_assets.slides.mask import Overview
    from wsi_assets.slides.segmentation import Segmented

PREVIEW = "preview.jpg"


@dataclass(frozen=True, kw_only=True)
class MaskSummary(Usability):
    tissue_mm2: float
    discarded_mm2: float
    source_mpp: float
    mpp_confirmed: bool = False
    pen_mm2: float | None
    edge_mm2: float | None
    haze_mm2: float | None = None
    fill_mm2: float | None = None
    removed_mm2: float | None = None
    blur: float | None
    outlined: bool
    read_otherwise: list[str] | None = None
    """The doubts of opening it, and other reasons why its pixels may differ from an earlier release's."""
    drawn_classes: list[str] | None = None
    hash_of_copy: str | None = None
    """Of a file in object storage, so that it is known for the same as its twin on disk."""
    scanner: str | None = None


class TissueMaskStage(Stage[MaskSummary]):
    """Where a slide's tissue is, with a preview for checking by eye."""

    name, per, group, main_file = "tissue_mask", SlideScope, "slides", "mask.png"
    version = 4
    tables = ("slides",)
    illustrations = (PREVIEW,)
    runs_on_cluster = True

    slide: Annotated[SourceFile, Called("slide file")]
    given_mpp: Annotated[GivenMpp, Called("source_mpp")]
    segmentation: Annotated[Segmentation, Called("preset")]
    outline: SourceFile | None = None
    outline_classes: tuple[str, ...] = ()
    with_czi_reader: Annotated[bool, Called("the extra czi")] = False
    """Installing it must give a slide that was unsupported another try."""

    @classmethod
    def of(cls, slide: SlideScope) -> Self:
        return cls(
            slide=slide.file,
            given_mpp=slide.given_mpp,
            segmentation=slide.segmentation,
            outline=slide.outline,
            outline_classes=slide.outline_classes if slide.outline else (),
            with_czi_reader=slide.file.path.suffix.lower() == ".czi" and has_czi_reader(),
        )

    def make(self, draft: Draft) -> MaskSummary:
        from wsi_assets.slides.mask import read_overview, save_preview
        from wsi_assets.slides.patches import blurred_share
        from wsi_assets.slides.photos import PatchFolder
        from wsi_assets.slides.scanner import scanner_of
        from wsi_assets.slides.segmentation import Segmented, segment

        drawn_classes = None
        with reading(self.slide), self.slide.open() as slide:
            source_mpp = self.given_mpp.for_slide(slide)
            if isinstance(slide, PatchFolder):
                overview = read_overview(slide, source_mpp, mpp=source_mpp * max(1, slide.bounds.width / 1024))
                found = Segmented(slide.mask(source_mpp))
                if self.outline:
                    draft.warnings[Doubt.OUTLINE_IGNORED] = "Its patches were cut elsewhere, so its outline is unused."
            elif self.outline:
                overview = read_overview(slide, source_mpp)
                found, drawn_classes = self._outlined(overview, self.outline)
            else:
                overview = read_overview(slide, source_mpp)
                found = segment(overview, self.segmentation)
            mask = found.mask
            blur, hash_of_copy = blurred_share(slide, mask), self.slide.hash_of_copy()
            scanner = scanner_of(self.slide.path)
        draft.warnings |= slide.doubts | self.given_mpp.doubts(slide)
        if mask.tissue_mm2 or self.outline:
            draft.warnings |= found.doubts
        draft.warnings.pop(Doubt.TWO_RESOLUTIONS, None)  # The user has settled it.
        mask.save(draft.folder / self.main_file)
        save_preview(overview.pixels, mask, draft.folder / PREVIEW)
        return MaskSummary(
            status=Status.OK if mask.tissue_mm2 else Status.NO_TISSUE,
            reason=None if mask.tissue_mm2 else self._why_empty(found),
            source_mpp=source_mpp,
            mpp_confirmed=self.given_mpp.is_confirmed(slide),
            tissue_mm2=mask.tissue_mm2,
            **{name: area for name, area in found._asdict().items() if name.endswith("_mm2")},
            blur=blur,
            outlined=bool(self.outline),
            read_otherwise=sorted({*slide.doubts, *slide.read_otherwise}) or None,
            drawn_classes=drawn_classes,
            hash_of_copy=hash_of_copy,
            scanner=scanner,
        )

    def decode(self) -> None:
        from wsi_assets.slides.mask import read_overview

        with self.slide.open() as slide:
            read_overview(slide, self.given_mpp.for_slide(slide))

    def _outlined(self, overview: "Overview", outline: SourceFile) -> tuple["Segmented", list[str]]:
        """Return the mask that was drawn, and its classes. An outline that does not fit the slide rules it out."""
        from wsi_assets.heatmaps.annotations import DrawnRegions, read_annotations
        from wsi_assets.heatmaps.drawn_classes import ClassChoice
        from wsi_assets.heatmaps.painting import Canvas
        from wsi_assets.slides.segmentation import segment, segment_by_outline

        height, width, _ = overview.pixels.shape
        with reading(outline):
            drawn = read_annotations(outline.path, overview.bounds, lambda: segment(overview, self.segmentation).mask)
        marking = DrawnRegions(drawn, ClassChoice(self.outline_classes))
        doubts: dict[str, str] = {Doubt.of(f"outline_{kind}"): text for kind, text in marking.doubts(overview.bounds)}
        if off_slide := doubts.get(Doubt.OUTLINE_OFF_SLIDE):
            raise UnusableSlideError(Status.UNSUPPORTED, f"{off_slide} Correct or remove its file in outlines.")
        inside = marking.pixels(*Canvas(overview.bounds, width, height).centres())
        return segment_by_outline(overview, inside, self.segmentation)._replace(doubts=doubts), marking.classes

    def _why_empty(self, found: "Segmented") -> str:
        if grey := found.doubts.get(Doubt.GREY_LEFT_OUT):
            return grey
        if found.discarded_mm2 > (found.removed_mm2 or 0):
            return (
                "All that is stained on it is in pieces too small for its preset. "
                "To keep them, lower mask.min_tissue_mm2. For single fields, use the preset photo."
            )
        if found.removed_mm2 or found.pen_mm2:
            return "All that is on it looks like pen. If that is a stain, set mask.remove_marks to false."
        if self.outline_classes:
            return f"Its outline encloses nothing of outline_classes: {', '.join(self.outline_classes)}."
        return "Its outline encloses nothing on the slide." if self.outline else "It is blank."
