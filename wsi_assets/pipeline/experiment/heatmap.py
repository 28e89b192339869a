"""Draw where a prediction came from: on a slide, or on bare glass for a bag made elsewhere."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from wsi_assets.bags.provenance import Filing
from wsi_assets.engine.artifacts import Draft
from wsi_assets.engine.keys import Called
from wsi_assets.engine.sources import SourceFile, reading
from wsi_assets.engine.stage import Output, Stage, Usability
from wsi_assets.errors import Status, StudyError, UnusableSlideError, suggest
from wsi_assets.machine import CPU
from wsi_assets.models.catalog import row_of
from wsi_assets.pipeline.experiment.fold_checkpoint import FoldCheckpointStage
from wsi_assets.pipeline.experiment.scope import ExperimentScope, SelectedSlide
from wsi_assets.pipeline.slide.feature_space import Encoded, FeatureSpace
from wsi_assets.pipeline.slide.scope import SlideScope
from wsi_assets.pipeline.slide.tissue_mask import TissueMaskStage
from wsi_assets.plugins.plugin import Plugin
from wsi_assets.recipes import HeatmapSettings
from wsi_assets.scoring.model_folder import ModelFolder

if TYPE_CHECKING:
    from wsi_assets.slides.patches import PatchBag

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
class HeatmapSummary(Usability):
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
        from wsi_assets.pipeline.shared.applying import draw

        return HeatmapSummary.of(draw(self, folder, cores=cores, device=device, on_progress=on_progress))

    def decode(self) -> None:
        from wsi_assets.slides.mask import read_overview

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


@dataclass(frozen=True, kw_only=True)
class BagMapStage(Stage[HeatmapSummary]):
    """A bag's patches in their places, on its slide or on white, under their attention."""

    name, per, group, main_file = "bag_map", ExperimentScope, "reports", "heatmap.png"
    is_asset = False

    bag: SourceFile
    source_mpp: float | None
    checkpoints: dict[int, Checkpoint]
    model: ModelFolder | None
    """Says which bags it takes. A cohort's own have been checked."""
    filed_as: Filing | None = None
    settings: HeatmapSettings
    subject: HeatmapSubject
    plugin: Plugin | None = None
    slide: Annotated[SourceFile | None, Called("slide file")] = None
    mask: Annotated[Output[TissueMaskStage] | None, Called("tissue_mask")] = None
    """It gives the slide's resolution and bounds. The bag's own patches say where the tissue is."""
    thresholds: tuple[float, ...] = ()
    """As `HeatmapStage` has them."""

    @classmethod
    def of(
        cls,
        experiment: ExperimentScope,
        slide: SelectedSlide,
        settings: HeatmapSettings,
        folds: list[int] | None = None,
    ) -> Self | None:
        if slide.bag is None or row_of(experiment.recipe).draws == "nothing":
            return None
        (checkpoints, subject), pixels = drawn_by(experiment, slide, folds), slide.located and slide.located.slide
        return cls(
            bag=slide.bag,
            source_mpp=slide.row.source_mpp,
            checkpoints=checkpoints,
            model=None,
            settings=settings,
            subject=subject,
            plugin=experiment.recipe.plugin,
            slide=pixels.file if pixels else None,
            mask=pixels.output(TissueMaskStage.of) if pixels else None,
        )

    def make(self, draft: Draft) -> HeatmapSummary:
        return self.draw(draft.folder, cores=draft.cores)

    def draw(self, folder: Path, *, cores: int) -> HeatmapSummary:
        import torch

        from wsi_assets.bags.feature_bag import FeatureBag
        from wsi_assets.bags.files import read_checked_bag
        from wsi_assets.heatmaps.files import BareGlass, covered_by, write_heatmap
        from wsi_assets.heatmaps.scoring import FoldGroup, plain_heat
        from wsi_assets.models.aggregator import cached_model
        from wsi_assets.pipeline.shared.applying import predict_and_score, require_suited, require_usual_scale
        from wsi_assets.scoring.trust import Trust

        torch.set_num_threads(cores)
        with reading(self.bag):
            features = read_checked_bag(self.bag.path)
            if self.model:
                require_suited(self.bag.path, features.shape[1], self.model.members[0], self.model, self.filed_as)
                require_usual_scale(features, Trust.load(self.model.folder, self.model.task))
            bag, coords_um = self._placed(), FeatureBag.of_slides([features], [self.bag.path]).coords_um
        networks = [cached_model(checkpoint.path, self.plugin) for checkpoint in self.checkpoints.values()]
        group = FoldGroup(networks, features, None, coords_um)
        scorer, description = predict_and_score([group], list(self.checkpoints), self.settings, self.thresholds)
        with ExitStack() as opened:
            slide = None
            if self.slide:
                opened.enter_context(reading(self.slide))
                slide = opened.enter_context(self.slide.open())
            mask, settings = (
                covered_by(bag, slide.bounds if slide else None),
                self.settings if slide else replace(self.settings, top=0),
            )
            heat, about = plain_heat(scorer, bag, mask), asdict(self.subject) | description
            return HeatmapSummary.of(
                write_heatmap(folder, heat, slide or BareGlass(mask.bounds), bag, mask, settings, about)
            )

    def _placed(self) -> "PatchBag":
        from wsi_assets.bags.files import read_placement

        source_mpp = (self.mask.measured() or self.mask.summary()).source_mpp if self.mask else self.source_mpp
        bag = read_placement(self.bag.path, source_mpp=source_mpp)
        if self.mask and bag is None:
            raise UnusableSlideError(Status.UNSUPPORTED, "Its bag does not say where its patches lie.")
        if bag is None or not bag.source_mpp:
            raise StudyError("The heatmap of a bag needs an HDF5 file with coords, and its slide's --source-mpp.")
        return replace(bag, source_mpp=source_mpp) if self.mask and source_mpp else bag


def heatmap_of(
    experiment: ExperimentScope, slide: SelectedSlide, settings: HeatmapSettings, folds: list[int] | None = None
) -> HeatmapStage | BagMapStage | None:
    """Choose the stage that draws a cohort's slide, by where its features come from."""
    return (BagMapStage if slide.bag else HeatmapStage).of(experiment, slide, settings, folds)
