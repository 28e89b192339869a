"""Draw where on one slide a prediction came from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Self

from wsi_assets.devices import CPU
from wsi_assets.errors import StudyError, suggest
from wsi_assets.models.catalog import row_of
from wsi_assets.plugins.plugin import Plugin
from wsi_assets.recipes import HeatmapSettings
from wsi_assets.stages.common.feature_space import Encoded, FeatureSpace
from wsi_assets.stages.experiment.fold_checkpoint import FoldCheckpointStage
from wsi_assets.stages.experiment.scope import ExperimentScope, SelectedSlide
from wsi_assets.stages.inputs import Called
from wsi_assets.stages.slide.scope import SlideScope
from wsi_assets.stages.slide.tissue_mask import TissueMaskStage
from wsi_assets.stages.sources import SourceFile
from wsi_assets.stages.stage import Output, Stage, Verdict
from wsi_assets.store.artifacts import Draft

Checkpoint = Output[FoldCheckpointStage] | SourceFile
"""From training, or from a model's folder."""


@dataclass(frozen=True)
class FoldReader:
    """A fold that draws a heatmap, and the slide's features as it reads them."""

    fold: int
    checkpoint: Checkpoint
    features: Encoded
    space: FeatureSpace


@dataclass(frozen=True, kw_only=True)
class StatedScore:
    """A scan's heatmap repeats its score, so that the scan has one probability and one warning everywhere."""

    predicted: str
    """A class, or a number in words."""
    confidence: float | None
    probabilities: dict[str, float]
    doubtful: bool
    warning: str | None
    notes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class HeatmapSubject:
    """What a heatmap says of its slide."""

    name: str
    seen_in_training: bool | None
    label: str | None = None
    part: str | None = None
    score: StatedScore | None = None


@dataclass(frozen=True, kw_only=True)
class HeatmapSummary(Verdict):
    predicted: str
    shown_class: str
    folds: list[int]
    kind: str
    method: str
    overlap: float
    contrary_attention: bool

    @classmethod
    def of(cls, description: Mapping[str, Any]) -> Self:
        """Take it from what `heatmap.json` holds."""
        stated = {field.name: description[field.name] for field in fields(cls) if field.name in description}
        return cls(**stated, shown_class=description["class"])


@dataclass(frozen=True, kw_only=True)
class HeatmapStage(Stage[HeatmapSummary]):
    """A slide under its attention, or its patches' probabilities."""

    name, per, group, main_file = "heatmap", SlideScope, "reports", "heatmap.png"
    takes_every_core = True
    version = 2
    is_asset = False
    shows_progress = True

    slide: Annotated[SourceFile, Called("slide file")]
    mask: Annotated[Output[TissueMaskStage], Called("tissue_mask")]
    readers: Annotated[tuple[FoldReader, ...], Called("folds")]
    settings: Annotated[HeatmapSettings, Called("heatmap settings")]
    subject: Annotated[HeatmapSubject, Called("labels or splits")]
    plugin: Plugin | None = None
    thresholds: tuple[float, ...] = ()
    """The operating point of every fold, in log odds. Without them the likeliest class is called."""

    @classmethod
    def of(
        cls,
        experiment: ExperimentScope,
        slide: SelectedSlide,
        settings: HeatmapSettings,
        folds: list[int] | None = None,
    ) -> Self | None:
        """Return None where there are no pixels. Without `folds`, those that saw least of the patient draw it."""
        if not (scope := slide.located and slide.located.slide) or row_of(experiment.recipe).draws == "nothing":
            return None
        checkpoints, subject = drawn_by(experiment, slide, folds)
        readers = tuple(
            FoldReader(fold, checkpoint, space.features(scope), space)
            for fold, checkpoint in checkpoints.items()
            if (space := experiment.spaces[fold])
        )
        mask = scope.output(TissueMaskStage.of)
        return (
            cls(
                slide=scope.file,
                mask=mask,
                readers=readers,
                settings=settings,
                subject=subject,
                plugin=experiment.recipe.plugin,
            )
            if readers
            else None
        )

    def uses_gpu(self) -> bool:
        return self.settings.overlap > 0

    def make(self, draft: Draft) -> HeatmapSummary:
        return self.draw(draft.folder, cores=draft.cores, device=draft.device, on_progress=draft.report)

    def draw(
        self, folder: Path, *, cores: int, device: str = CPU, on_progress: Callable[[float], object] = id
    ) -> HeatmapSummary:
        from wsi_assets.stages.reporting.drawing import draw

        return HeatmapSummary.of(draw(self, folder, cores=cores, device=device, on_progress=on_progress))

    def decode(self) -> None:
        from wsi_assets.slides.overview import read_overview

        with self.slide.open() as slide:
            read_overview(slide, self.mask.summary().source_mpp)


def drawn_by(
    experiment: ExperimentScope, slide: SelectedSlide, folds: list[int] | None
) -> tuple[dict[int, Checkpoint], HeatmapSubject]:
    """Return the checkpoints that draw the slide, by fold, and what the heatmap will say of the slide."""
    part, unseen = experiment.folds_that_saw_least(slide)
    subject = HeatmapSubject(
        name=slide.row.slide_id,
        label=f"{slide.label:g}" if isinstance(slide.label, float) else slide.label and str(slide.label),
        seen_in_training=any(experiment.part_of(slide, fold) == "train" for fold in folds or unseen),
        part=None if folds else part,
    )
    return {fold: experiment.fold_scopes[fold].output(FoldCheckpointStage.of) for fold in folds or unseen}, subject


def require_class(settings: HeatmapSettings, classes: Sequence[str]) -> None:
    if settings.class_name and not classes:
        raise StudyError("The model predicts a number, and has no classes. Leave --class out.")
    if (name := settings.class_name) and name not in classes:
        raise StudyError(f"The model has no class '{name}'. {suggest(name, classes)}")
