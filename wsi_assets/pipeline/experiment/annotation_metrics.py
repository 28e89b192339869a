"""Compare one slide's high attention with what each annotator drew."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Self

from wsi_assets.doubts import Doubt
from wsi_assets.drafts import Json
from wsi_assets.engine.artifacts import Draft
from wsi_assets.engine.database import write_tables
from wsi_assets.engine.sources import SourceFile, reading
from wsi_assets.engine.stage import Called, Output, Stage
from wsi_assets.errors import Status, StudyError, UnusableSlideError
from wsi_assets.heatmaps.drawn_classes import TMA_CORE, ClassChoice, is_among
from wsi_assets.models.catalog import row_of
from wsi_assets.pipeline.experiment.heatmap import HeatmapStage
from wsi_assets.pipeline.experiment.scope import ExperimentScope, SelectedSlide
from wsi_assets.recipes import HeatmapSettings

if TYPE_CHECKING:
    from wsi_assets.heatmaps.annotations import DrawnRegions
    from wsi_assets.slides.mask import TissueMask

_PIXELS_PER_PATCH, _MAX_SIDE_PX = 16, 4096


class AnnotationMetricsStage(Stage[Json]):
    """Dice, IoU and kappa of high attention against each annotator's regions."""

    name, per, group, main_file = "annotation_metrics", ExperimentScope, "reports", "annotation_metrics.parquet"
    takes_every_core = takes_gpu = True
    version = 3
    tables = ("annotation_metrics",)

    heatmap: Annotated[HeatmapStage, Called("threshold or class")]
    annotations: Mapping[str, SourceFile]
    class_of_value: Annotated[Mapping[str, str], Called("classes")]
    subtyping: Annotated[bool, Called("task")]
    annotation_classes: tuple[str, ...] = ()

    @classmethod
    def wanted(cls, scope: ExperimentScope) -> Iterator[Output[Self]]:
        if row_of(scope.recipe).draws != "ranking":
            return
        for slide in scope.slides:
            from_pixels = slide._replace(bag=None)  # A bag made elsewhere has no windows between its patches.
            if slide.annotations and (heatmap := HeatmapStage.of(scope, from_pixels, _settings(scope, slide))):
                stage = cls(
                    heatmap=heatmap,
                    annotations=slide.annotations,
                    class_of_value=scope.class_of_value,
                    subtyping=scope.recipe.subtyping,
                    annotation_classes=slide.annotation_classes,
                )
                yield scope.plan(stage, slide=(slide.cohort, slide.row.slide_id))

    def make(self, draft: Draft) -> Json:
        from wsi_assets.heatmaps.painting import Canvas, agreement, passing, pixel_values, tidy

        features = self.heatmap.readers[0].features
        if isinstance(features, Output) and features.summary().of_patches:
            reason = "Only a sample of its patches was encoded, so its attention cannot be compared with a drawing."
            raise UnusableSlideError(Status.UNSUPPORTED, reason)
        threshold = self.heatmap.settings.threshold or 0
        scored = self.heatmap.scored(cores=draft.cores, device=draft.device, on_progress=draft.report)
        with scored as (heat, _, _, bag, mask, about):
            scale = max(bag.side_px / _PIXELS_PER_PATCH, max(mask.bounds[2:]) / _MAX_SIDE_PX)
        canvas = Canvas(mask.bounds, *(max(1, round(side / scale)) for side in mask.bounds[2:]))
        tissue = canvas.tissue(mask)
        if not tissue.any():
            raise UnusableSlideError(Status.NO_TISSUE, "It has too little tissue to compare.")
        attended = tidy(
            passing(heat.grids, canvas, mask, threshold),
            pixel_values(heat.grids, canvas, mask),
            patch_px=bag.side_px / scale,
            subtyping=self.subtyping,
        )
        shared = {
            "part": self.heatmap.subject.part,
            "class": about["class"],
            "kind": heat.kind,
            "threshold": threshold,
            "overlap": heat.overlap,
            "method": heat.method,
        }
        drawings = self._drawings(mask, about["class"], draft)
        rows = [
            shared | {"annotator": annotator} | agreement(attended[tissue], drawing.pixels(*canvas.centres())[tissue])
            for annotator, drawing in drawings.items()
        ]
        write_tables(draft.folder, {"annotation_metrics": rows})
        classes = sorted({name for drawing in drawings.values() for name in drawing.classes})
        return {"status": Status.OK, "annotators": len(rows), "drawn_classes": classes}

    def _drawings(self, mask: "TissueMask", shown: str, draft: Draft) -> dict[str, "DrawnRegions"]:
        """One annotator's bad file leaves the others' rows."""
        from wsi_assets.heatmaps.annotations import DrawnRegions, read_annotations

        containers = [name for name in ("Tissue", TMA_CORE) if not is_among(name, self.annotation_classes)]
        other_classes = [value for value, name in self.class_of_value.items() if name != shown]
        choice, drawings, faults = ClassChoice(self.annotation_classes, (*containers, *other_classes)), {}, {}
        for annotator, file in self.annotations.items():
            try:
                with reading(file):
                    drawn = read_annotations(file.path, mask.bounds, lambda: mask)
            except UnusableSlideError as error:
                faults[annotator] = error
            else:
                drawings[annotator] = drawing = DrawnRegions(drawn, choice)
                draft.warnings |= {Doubt.of(f"annotation_{kind}"): text for kind, text in drawing.doubts(mask.bounds)}
        if not drawings:
            raise next(iter(faults.values()))
        if faults:
            messages = (f"It has no row for annotator '{annotator}'. {error}" for annotator, error in faults.items())
            draft.warnings[Doubt.UNREADABLE_ANNOTATION] = " ".join(messages)
        if empty := [annotator for annotator, drawing in drawings.items() if not drawing.counted]:
            message = f"No region by {', '.join(empty)} counts, so its attention is compared with an empty drawing."
            draft.warnings[Doubt.EMPTY_ANNOTATION] = message
        return drawings


def _settings(experiment: ExperimentScope, slide: SelectedSlide) -> HeatmapSettings:
    settings = experiment.settings
    threshold = (slide.row.get("attention_threshold") or str(settings.attention_threshold)).replace(",", ".")
    if not (threshold.replace(".", "", 1).isdecimal() and float(threshold) <= 1):
        raise StudyError(
            f"[cohorts.{slide.cohort}] '{slide.row.slide_id}' has attention_threshold '{threshold}'. Give 0 to 1."
        )
    shown = settings.positive or (str(slide.label) if slide.label else None) if settings.has_classes else None
    return HeatmapSettings(overlap=0.75, threshold=float(threshold), class_name=shown, show=settings.attention_map)
