"""One file and the model that is to read it, as their stages see them."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Self

from wsi_assets.bags.provenance import Filing
from wsi_assets.digests import digest
from wsi_assets.drafts import Json
from wsi_assets.encoders.weights import spec_of, tiling_of
from wsi_assets.engine.sources import SourceFile
from wsi_assets.engine.stage import Output
from wsi_assets.engine.task import Scope
from wsi_assets.pipeline.experiment.heatmap import FoldReader, HeatmapStage, HeatmapSubject, StatedScore
from wsi_assets.pipeline.scan.sampled_features import SampledFeaturesStage
from wsi_assets.pipeline.slide.features import BagFile, FeatureSpace, FeaturesStage, SlideEncoder
from wsi_assets.pipeline.slide.scope import SlideScope
from wsi_assets.pipeline.slide.tissue_mask import TissueMaskStage
from wsi_assets.plugins.finding import stated_plugin
from wsi_assets.plugins.plugin import Plugin
from wsi_assets.recipes import HeatmapSettings
from wsi_assets.scoring.model_folder import FoldModel, ModelFolder
from wsi_assets.slides.presets import Segmentation
from wsi_assets.slides.resolution import GivenMpp


@dataclass(frozen=True, kw_only=True, eq=False)
class ScanScope(Scope):
    partitioned_by = ("scans",)

    file: SourceFile
    slide: SlideScope | None
    """None for a bag made elsewhere."""
    model: ModelFolder
    filed_as: Filing | None = None
    """What a bag's folders say of it, unless that is just what the model knows of its own bags."""
    sampled_for: ModelFolder | None = None
    """With early stopping, the model whose class says when enough patches are encoded."""
    covariates: Mapping[str, str] = field(default_factory=dict)
    score: StatedScore | None = None
    """Once it is known, for the heatmap."""

    @cached_property
    def bags(self) -> tuple[BagFile, ...]:
        """One for each of the model's members, or none if the model cannot encode."""
        if self.slide is None:
            return (self.file,) * len(self.model.members)
        if self.sampled_for and self._spaces:
            sample = SampledFeaturesStage(**vars(FeaturesStage.of(self.slide, self._spaces[0])), model=self.sampled_for)
            return (self.slide.plan(sample),) * len(self._spaces)
        return tuple(space.features(self.slide) for space in self._spaces)

    @property
    def read_as(self) -> Json:
        """What decides its score, beside the file, its covariates and the model."""
        if self.slide is None:
            return {"filed_as": self.filed_as}
        rules = {"segmentation": asdict(self.slide.segmentation), "given_mpp": asdict(self.slide.given_mpp)}
        return rules | {"is_sampled": bool(self.sampled_for)}

    def read_again(self, read_as: Json) -> Self:
        if self.slide is None:
            return replace(self, filed_as=read_as["filed_as"] and Filing(*read_as["filed_as"]))
        rules = Segmentation(**read_as["segmentation"])
        file = replace(self.file, kind="patch folder" if rules.precut else "slide file")
        slide = replace(self.slide, file=file, segmentation=rules, given_mpp=GivenMpp(**read_as["given_mpp"]))
        return replace(self, file=file, slide=slide, sampled_for=self.model if read_as["is_sampled"] else None)

    @property
    def plugin(self) -> Plugin | None:
        return stated_plugin(self.model.plugin) if self.model.plugin else None

    @property
    def is_seen_by_model(self) -> bool | None:
        """A remote slide is known for a copy of one on a disk only once its mask has been made."""
        mask = self.file.remote and self.slide and self.slide.output(TissueMaskStage.of).artifact.metadata()
        of_copy = mask.summary.get("hash_of_copy") if mask else None
        return self.model.training_data.includes(files=[*self.file.hashes, *filter(None, [of_copy])])

    def heatmap(self, settings: HeatmapSettings, folds: list[int] | None = None) -> Output[HeatmapStage] | None:
        """Return None where there are no pixels, no encoder or nothing to show."""
        can_be_drawn = self.slide and self.bags and self.model.sees_image and not self.model.pools_slides
        return self.plan(self._heatmap(settings, folds)) if can_be_drawn else None

    def bag_map(
        self, settings: HeatmapSettings, folds: list[int] | None, source_mpp: float | None
    ) -> Output[HeatmapStage]:
        stage = self._heatmap(settings, folds)
        return self.plan(replace(stage, source_mpp=source_mpp, model=self.model, filed_as=self.filed_as))

    def _heatmap(self, settings: HeatmapSettings, folds: list[int] | None) -> HeatmapStage:
        model, readers = self.model, []
        for fold in folds or range(len(model.members)):
            weights = SourceFile("model", model.folder / model.members[fold].checkpoint, digest(model.identity, fold))
            readers.append(FoldReader(fold, weights, self.bags[fold], self._spaces[fold] if self.slide else None))
        # The class that it was given need not be the folds' likeliest: covariates or a threshold may decide.
        given = self.score.predicted if self.score and model.classes else None
        return HeatmapStage(
            slide=self.file if self.slide else None,
            mask=self.slide.output(TissueMaskStage.of) if self.slide else None,
            readers=tuple(readers),
            settings=replace(settings, class_name=settings.class_name or given),
            subject=HeatmapSubject(name=self.subject, seen_in_training=self.is_seen_by_model, score=self.score),
            plugin=self.plugin,
        )

    @cached_property
    def _spaces(self) -> list[FeatureSpace]:
        return [_space_of(member, self.model) for member in self.model.members if member.encoder_weights]


def _space_of(member: FoldModel, model: ModelFolder) -> FeatureSpace:
    provenance, slide_encoder = member.provenance, None
    if member.slide_encoder_weights:
        plugin = stated_plugin(provenance["slide_encoder"]["plugin"])
        slide_encoder = SlideEncoder(plugin, _weights_in(model, member.slide_encoder_weights))
    return FeatureSpace(
        name=provenance["encoder"]["architecture"],
        encoder=spec_of(provenance),
        weights=_weights_in(model, str(member.encoder_weights)),
        tiling=tiling_of(provenance),
        slide_encoder=slide_encoder,
    )


def _weights_in(model: ModelFolder, name: str) -> SourceFile:
    saved_hash = model.file_hashes[name]
    # No `stat` matches the empty one, so a worker compares the file with the hash that the model was planned with.
    return SourceFile("weights", model.folder / name, saved_hash, frozenset([saved_hash]), stat="")
