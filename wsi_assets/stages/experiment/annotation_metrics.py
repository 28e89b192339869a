"""Compare one slide's high attention with what each annotator drew."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Self

from wsi_assets import machine
from wsi_assets.errors import Status, StudyError, UnusableSlideError
from wsi_assets.recipes import HeatmapSettings
from wsi_assets.stages.experiment.heatmap import HeatmapStage
from wsi_assets.stages.experiment.scope import ExperimentScope, SelectedSlide
from wsi_assets.stages.inputs import Called
from wsi_assets.stages.sources import SourceFile, reading
from wsi_assets.stages.stage import Output, Stage, Verdict
from wsi_assets.store.artifacts import Draft
from wsi_assets.store.tables import write_tables

if TYPE_CHECKING:
    from wsi_assets.study.schema import StudySettings

_PIXELS_PER_PATCH, _MAX_SIDE_PX = 16, 4096


@dataclass(frozen=True, kw_only=True)
class AnnotationSummary(Verdict):
    annotators: int


@dataclass(frozen=True, kw_only=True)
class AnnotationMetricsStage(Stage[AnnotationSummary]):
    """Dice, IoU and kappa of high attention against each annotator's regions."""

    name, per, group, main_file = "annotation_metrics", ExperimentScope, "reports", "annotation_metrics.parquet"
    tables = ("annotation_metrics",)

    heatmap: Annotated[HeatmapStage, Called("threshold or class")]
    annotations: Mapping[str, SourceFile]
    class_of_value: Annotated[Mapping[str, str], Called("classes")]
    subtyping: Annotated[bool, Called("task")]

    @classmethod
    def wanted(cls, scope: ExperimentScope) -> Iterator[Output[Self]]:
        if scope.recipe.model == "nagcn":  # Its map names words, and ranks nothing.
            return
        for slide in scope.slides:
            if slide.annotations and (heatmap := HeatmapStage.of(scope, slide, _settings(scope, slide))):
                stage = cls(
                    heatmap=heatmap,
                    annotations=slide.annotations,
                    class_of_value=scope.class_of_value,
                    subtyping=scope.recipe.subtyping,
                )
                yield scope.plan(stage, slide=(slide.cohort, slide.row.slide_id))

    @classmethod
    def is_used(cls, study: "StudySettings") -> bool:
        return any(cohort.annotations for cohort in study.cohorts.values())

    def cores(self) -> int:
        return machine.cores()

    def make(self, draft: Draft) -> AnnotationSummary:
        from wsi_assets.heatmaps.agreement import agreement, tidy
        from wsi_assets.heatmaps.annotations import marked_pixels, read_annotations
        from wsi_assets.heatmaps.painting import Canvas, passing, pixel_values
        from wsi_assets.stages.common.drawing import scored_slide

        threshold = self.heatmap.settings.threshold or 0
        with scored_slide(self.heatmap, cores=draft.cores, on_progress=draft.report) as (heat, _, _, bag, mask, about):
            scale = max(bag.side_px / _PIXELS_PER_PATCH, max(mask.bounds[2:]) / _MAX_SIDE_PX)
        canvas = Canvas(mask.bounds, *(max(1, round(side / scale)) for side in mask.bounds[2:]))
        if not (tissue := canvas.tissue(mask)).any():
            raise UnusableSlideError(Status.NO_TISSUE, "It has too little tissue to compare.")
        attended = tidy(
            passing(heat.grids, canvas, mask, threshold),
            pixel_values(heat.grids, canvas, mask),
            patch_px=bag.side_px / scale,
            subtyping=self.subtyping,
        )
        other_classes = {value for value, name in self.class_of_value.items() if name != about["class"]}
        shared = {
            "part": self.heatmap.subject.part,
            "class": about["class"],
            "kind": heat.kind,
            "threshold": threshold,
            "overlap": heat.overlap,
            "method": heat.method,
        }
        rows = []
        for annotator, file in self.annotations.items():
            with reading(file):
                regions = read_annotations(file.path, mask.bounds)
            drawn = marked_pixels(regions, *canvas.centres(), passed_over={"tissue", *other_classes})
            rows.append(shared | {"annotator": annotator} | agreement(attended[tissue], drawn[tissue]))
        write_tables(draft.folder, {"annotation_metrics": rows})
        return AnnotationSummary(annotators=len(rows))


def _settings(experiment: ExperimentScope, slide: SelectedSlide) -> HeatmapSettings:
    settings = experiment.settings
    threshold = (slide.row.get("attention_threshold") or str(settings.attention_threshold)).replace(",", ".")
    if not (threshold.replace(".", "", 1).isdecimal() and float(threshold) <= 1):
        raise StudyError(
            f"[cohorts.{slide.cohort}] '{slide.row.slide_id}' has attention_threshold '{threshold}'. Give 0 to 1."
        )
    shown = settings.positive or slide.label
    return HeatmapSettings(overlap=0.75, threshold=float(threshold), class_name=shown, show=settings.attention_map)
