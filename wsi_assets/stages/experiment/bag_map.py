"""Draw the heatmap of a bag made elsewhere."""

from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Self

from wsi_assets.errors import Status, StudyError, UnusableSlideError
from wsi_assets.models.catalog import row_of
from wsi_assets.plugins.plugin import Plugin
from wsi_assets.recipes import HeatmapSettings
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.stages.experiment.heatmap import Checkpoint, HeatmapStage, HeatmapSubject, HeatmapSummary, drawn_by
from wsi_assets.stages.experiment.scope import ExperimentScope, SelectedSlide
from wsi_assets.stages.inputs import Called
from wsi_assets.stages.slide.tissue_mask import TissueMaskStage
from wsi_assets.stages.sources import SourceFile, reading
from wsi_assets.stages.stage import Output, Stage
from wsi_assets.store.artifacts import Draft

if TYPE_CHECKING:
    from wsi_assets.slides.patch_bag import PatchBag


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
    filed_as: str | None = None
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
        from wsi_assets.heatmaps.bare_glass import BareGlass, covered_by
        from wsi_assets.heatmaps.files import write_heatmap
        from wsi_assets.heatmaps.scoring import FoldGroup, plain_heat
        from wsi_assets.models.checkpoints import cached_model
        from wsi_assets.scoring.trust import Trust
        from wsi_assets.stages.common.suitability import require_suited, require_usual_scale
        from wsi_assets.stages.reporting.drawing import predict_and_score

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
        from wsi_assets.bags.origins import read_placement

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
