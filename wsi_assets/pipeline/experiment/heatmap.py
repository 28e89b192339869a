"""Draw where a prediction came from: on a slide, or on bare glass for a bag made elsewhere."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Self

from wsi_assets.bags.provenance import Filing
from wsi_assets.drafts import Json
from wsi_assets.engine.artifacts import Draft
from wsi_assets.engine.sources import SourceFile, reading
from wsi_assets.engine.stage import Called, Output, Stage
from wsi_assets.errors import Status, StudyError, UnusableSlideError, suggest
from wsi_assets.grouping import grouped
from wsi_assets.machine import CPU
from wsi_assets.pipeline.experiment.fold_checkpoint import FoldCheckpointStage
from wsi_assets.pipeline.experiment.scope import ExperimentScope, SelectedSlide
from wsi_assets.pipeline.slide.features import BagFile, FeatureSpace
from wsi_assets.pipeline.slide.scope import SlideScope
from wsi_assets.pipeline.slide.tissue_mask import TissueMaskStage
from wsi_assets.plugins.plugin import Plugin
from wsi_assets.recipes import HeatmapSettings
from wsi_assets.scoring.model_folder import ModelFolder

if TYPE_CHECKING:
    from wsi_assets.heatmaps.scoring import FoldGroup, ScoredSlide
    from wsi_assets.slides.patches import PatchBag

_LEAST_SEEN_FIRST = ("external", "test", "unused", "val", "train")
_Progress = Callable[[float], object]


@dataclass(frozen=True)
class FoldReader:
    """A fold that draws a heatmap, and the slide's features as it reads them."""

    fold: int
    checkpoint: Output[FoldCheckpointStage] | SourceFile
    """From training, or from a model's folder."""
    features: BagFile
    space: FeatureSpace | None
    """None for a bag made elsewhere."""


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


class HeatmapStage(Stage[Json]):
    """A slide under its attention, or its patches' probabilities. A bag that has no slide is drawn on white."""

    name, per, group, main_file = "heatmap", SlideScope, "reports", "heatmap.png"
    takes_every_core = True
    version = 3
    is_asset = False
    shows_progress = True

    slide: Annotated[SourceFile | None, Called("slide file")]
    mask: Annotated[Output[TissueMaskStage] | None, Called("tissue_mask")]
    """For a bag made elsewhere it gives only the resolution. The bag's own patches say where the tissue is."""
    readers: Annotated[tuple[FoldReader, ...], Called("folds")]
    settings: Annotated[HeatmapSettings, Called("heatmap settings")]
    subject: Annotated[HeatmapSubject, Called("labels or splits")]
    plugin: Plugin | None = None
    thresholds: tuple[float, ...] = ()
    """The operating point of every fold, in log odds. Without them the likeliest class is called."""

    # These are for a bag made elsewhere.
    source_mpp: float | None = None
    model: ModelFolder | None = None
    """Says which bags it takes. A cohort's own have been checked."""
    filed_as: Filing | None = None

    @classmethod
    def of(
        cls,
        experiment: ExperimentScope,
        slide: SelectedSlide,
        settings: HeatmapSettings,
        folds: list[int] | None = None,
    ) -> Self | None:
        """Return None where there is nothing to draw. Without `folds`, those that saw least of the patient draw it."""
        if not experiment.recipe.sees_image or (experiment.space and experiment.space.slide_encoder):
            return None
        scope, parts = slide.scope, experiment.parts_of(slide)
        least_seen = min(parts, key=_LEAST_SEEN_FIRST.index)
        readers = []
        for fold in folds or [fold for fold, part in enumerate(parts) if part == least_seen]:
            checkpoint, space = experiment.fold_scopes[fold].output(FoldCheckpointStage.of), experiment.spaces[fold]
            if slide.bag:
                readers.append(FoldReader(fold, checkpoint, slide.bag, None))
            elif scope and space:
                readers.append(FoldReader(fold, checkpoint, space.features(scope), space))
        if not readers:
            return None
        return cls(
            slide=scope.file if scope else None,
            mask=scope.output(TissueMaskStage.of) if scope else None,
            readers=tuple(readers),
            settings=settings,
            subject=HeatmapSubject(
                name=slide.row.slide_id,
                label=f"{slide.label:g}" if isinstance(slide.label, float) else slide.label and str(slide.label),
                seen_in_training=any(parts[reader.fold] == "train" for reader in readers),
                part=None if folds else least_seen,
            ),
            plugin=experiment.recipe.plugin,
            source_mpp=slide.row.source_mpp if slide.bag else None,
        )

    @property
    def is_encoded_here(self) -> bool:
        return self.readers[0].space is not None

    def uses_gpu(self) -> bool:
        return self.settings.overlap > 0 and self.is_encoded_here

    def make(self, draft: Draft) -> Json:
        return self.draw(draft.folder, cores=draft.cores, device=draft.device, on_progress=draft.report)

    def draw(self, folder: Path, *, cores: int, device: str = CPU, on_progress: _Progress = id) -> Json:
        from wsi_assets.encoders.running import unload_encoder
        from wsi_assets.heatmaps.files import write_heatmap

        settings = self.settings if self.slide else replace(self.settings, top=0)
        with self.scored(cores=cores, device=device, on_progress=on_progress) as scored:
            if scored.heat.method != "plain":
                unload_encoder()  # Drawing needs its memory.
            about = write_heatmap(folder, scored, settings)
        called = {"status": Status.OK, "predicted": about["predicted"], "shown_class": about["class"]}
        return called | {name: about[name] for name in ("folds", "kind", "method", "overlap", "contrary_attention")}

    @contextmanager
    def scored(self, *, cores: int, device: str = CPU, on_progress: _Progress = id) -> Iterator["ScoredSlide"]:
        """Score the slide's windows, and yield them with the open slide. The prediction comes from stored features."""
        from wsi_assets.heatmaps.files import BareGlass, covered_by, visible_box
        from wsi_assets.heatmaps.scoring import ScoredSlide, fine_heat, plain_heat, predict_and_score
        from wsi_assets.slides.colour import normalised, stored_fit
        from wsi_assets.slides.mask import TissueMask

        first, settings, folds = self.readers[0], self.settings, [reader.fold for reader in self.readers]
        scorer, about = predict_and_score(self._fold_groups(cores, device), folds, settings, self.thresholds)
        bag, mask = self._patches(), TissueMask.load(self.mask.path) if self.mask and first.space else None
        if isinstance(first.features, Output) and (of_patches := first.features.summary().of_patches):
            about["sample"] = [len(bag), of_patches]
        with ExitStack() as stack:
            slide = None
            if self.slide:
                stack.enter_context(reading(self.slide))
                colour_profile = bool(first.space and first.space.encoder.colour_profile)
                slide = stack.enter_context(self.slide.open(colour_profile=colour_profile))
            mask = mask or covered_by(bag, slide.bounds if slide else None)
            visible_box(mask, settings)  # A wrong region is refused before the slow part.
            has_pixels_between_patches = first.space and self.slide and self.slide.kind != "patch folder"
            if slide and has_pixels_between_patches and settings.overlap > 0 and scorer.takes_windows:
                stained, is_sample = normalised(slide, stored_fit(first.features.path)), "sample" in about
                heat = fine_heat(
                    scorer, stained, bag, mask, settings, cores=cores, on_progress=on_progress, is_sample=is_sample
                )
            else:
                heat = plain_heat(scorer, bag, mask)
            yield ScoredSlide(heat, scorer, slide or BareGlass(mask.bounds), bag, mask, asdict(self.subject) | about)

    def decode(self) -> None:
        from wsi_assets.slides.mask import read_overview

        if self.slide and self.mask:
            with self.slide.open() as slide:
                read_overview(slide, self.mask.summary().source_mpp)

    def _fold_groups(self, cores: int, device: str) -> list["FoldGroup"]:
        import torch

        from wsi_assets.heatmaps.scoring import FoldGroup
        from wsi_assets.models.aggregator import cached_model
        from wsi_assets.pipeline.shared.applying import encoding_of, read_features, require_suited

        torch.set_num_threads(cores)
        checkpoints = grouped(((reader.features, reader.space), reader.checkpoint) for reader in self.readers)
        groups = []
        for (features, space), own in checkpoints.items():
            networks = [cached_model(checkpoint.path, self.plugin) for checkpoint in own]
            bag = read_features(features, with_coords=networks[0].reads_coords)
            if self.model:
                require_suited(features, bag.features, self.model.members[0], self.model, self.filed_as)
            encoding = encoding_of(features, space, cores, device) if space and isinstance(features, Output) else None
            groups.append(FoldGroup(networks, bag.features, encoding, bag.coords_um))
        return groups

    def _patches(self) -> "PatchBag":
        from wsi_assets.bags.files import read_placement
        from wsi_assets.slides.patches import PatchBag

        features = self.readers[0].features
        if isinstance(features, Output):
            return PatchBag.load(features.path)
        source_mpp = (self.mask.measured() or self.mask.summary()).source_mpp if self.mask else self.source_mpp
        with reading(features):
            bag = read_placement(features.path, source_mpp=source_mpp)
        if self.mask and bag is None:
            raise UnusableSlideError(Status.UNSUPPORTED, "Its bag does not say where its patches lie.")
        if bag is None or not bag.source_mpp:
            raise StudyError("The heatmap of a bag needs an HDF5 file with coords, and its slide's --source-mpp.")
        return replace(bag, source_mpp=source_mpp) if self.mask and source_mpp else bag


def require_class(settings: HeatmapSettings, classes: Sequence[str]) -> None:
    if settings.class_name and not classes:
        raise StudyError("The model predicts a number, and has no classes. Leave --class out.")
    if (name := settings.class_name) and name not in classes:
        raise StudyError(f"The model has no class '{name}'. {suggest(name, classes)}")
