"""A file of no cohort and the model that is to read it: all of its patches, or a sample that more would not change."""

from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from wsi_assets.bags.provenance import Filing, Provenance, encoder_called, filing_of
from wsi_assets.digests import digest
from wsi_assets.drafts import Json
from wsi_assets.encoders.encoder import Encoder, Features
from wsi_assets.encoders.weights import spec_of, tiling_of
from wsi_assets.engine.artifacts import Draft
from wsi_assets.engine.sources import Kind, SourceFile
from wsi_assets.engine.stage import Output
from wsi_assets.engine.task import Planner, Scope
from wsi_assets.pipeline.experiment.heatmap import FoldReader, HeatmapStage, HeatmapSubject, StatedScore
from wsi_assets.pipeline.plan.cohort_files import load_preset
from wsi_assets.pipeline.slide.features import BagFile, FeatureSpace, FeaturesStage, SlideEncoder
from wsi_assets.pipeline.slide.scope import SlideScope
from wsi_assets.pipeline.slide.tissue_mask import TissueMaskStage
from wsi_assets.plugins.finding import stated_plugin
from wsi_assets.plugins.plugin import Plugin
from wsi_assets.recipes import HeatmapSettings, Tiling
from wsi_assets.scoring.model_folder import FoldModel, ModelFolder, rules_for
from wsi_assets.slides.files import ANY_BAG_SUFFIXES
from wsi_assets.slides.presets import Segmentation, adjusted
from wsi_assets.slides.resolution import GivenMpp
from wsi_assets.slides.slide import Slide
from wsi_assets.study.schema import InboxSettings, StudySettings

if TYPE_CHECKING:
    from wsi_assets.bags.writing import Rows
    from wsi_assets.slides.patches import Indices, PatchBag

_FIRST_SAMPLE, _PARTS = 512, 8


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
        if self.slide is None or "segmentation" not in read_as:
            return replace(self, filed_as=Filing(*read_as["filed_as"]) if read_as.get("filed_as") else None)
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


class SampledFeaturesStage(FeaturesStage):
    """The features of an evenly spread sample of a scan's patches."""

    name = "sampled_features"
    is_asset = asset_per_encoder = False

    model: ModelFolder

    def encode(
        self, slide: Slide, bag: "PatchBag", encoder: Encoder, method: Provenance, draft: Draft
    ) -> tuple["PatchBag", Generator["Rows"]]:
        import torch

        from wsi_assets.encoders.feeding import encode_patches
        from wsi_assets.models.aggregator import cached_model
        from wsi_assets.objectives.calibration import ClassCalibration
        from wsi_assets.scoring.trust import Trust

        torch.set_num_threads(draft.cores)
        networks = [cached_model(self.model.folder / member.checkpoint, None) for member in self.model.members]
        calibration, encoded = Trust.load(self.model.folder, self.model.task).calibration, 0
        assert isinstance(calibration, ClassCalibration), "An inbox refuses early_stop for a number."

        def encode(indices: "Indices") -> Features:
            nonlocal encoded
            features = []
            with closing(encode_patches(slide, bag.select(indices), encoder, cores=draft.cores)) as batches:
                for batch in batches:
                    features.append(batch)
                    encoded += len(batch)
                    draft.report(encoded / len(bag))
            return np.concatenate(features)

        def classify(features: Features) -> int:
            return calibration.call(np.array([one.prediction(torch.from_numpy(features)) for one in networks]))

        chosen, features = sample_until_stable(bag, encode, classify)
        return bag.select(chosen), (rows for rows in [(np.arange(len(chosen)), features)])


def sample_until_stable(
    bag: "PatchBag", encode: Callable[["Indices"], Features], classify: Callable[[Features], int]
) -> tuple["Indices", Features]:
    """Double the sample until each eighth of it, on its own, gives the class of the whole. Return it in bag order."""
    from wsi_assets.slides.patches import spread_order

    order = spread_order(bag)
    features = encode(order[:_FIRST_SAMPLE])
    while len(features) < len(bag):
        whole = classify(features)
        if all(classify(part) == whole for part in np.split(features, _PARTS)):
            break
        features = np.concatenate([features, encode(order[len(features) : 2 * len(features)])])
    in_bag_order = np.argsort(order[: len(features)])
    return order[in_bag_order], features[in_bag_order]


def kind_of(path: Path, segmentation: Segmentation) -> Kind:
    if path.suffix.lower() in ANY_BAG_SUFFIXES:
        return "bag file"
    return "patch folder" if segmentation.precut else "slide file"


def rules_in(inbox: InboxSettings, study: StudySettings, path: Path, model: ModelFolder) -> Segmentation:
    """An inbox's `mask` adjusts the preset that it names, or else its model's own rules."""
    rules = load_preset(inbox.preset, study.folder) if "preset" in inbox.model_fields_set else rules_for(path, model)
    return adjusted(rules, inbox.mask)


def scan_scope(
    planner: Planner,
    file: SourceFile,
    model: ModelFolder,
    segmentation: Segmentation,
    given_mpp: GivenMpp,
    *,
    name: str,
    study: StudySettings | None = None,
) -> ScanScope:
    whose: dict[str, Any] = {"planner": planner, "cohort": "", "subject": name, "partition": "", "file": file}
    if file.kind == "bag file":
        return ScanScope(**whose, slide=None, model=model, filed_as=_filed_as(file, model, study))
    slide = SlideScope(**whose, given_mpp=given_mpp, segmentation=segmentation, tiling=Tiling())
    return ScanScope(**whose, slide=slide, model=model, filed_as=None)


def _filed_as(bag: SourceFile, model: ModelFolder, study: StudySettings | None) -> Filing | None:
    """Return what a bag's folders say of it, or None if that is just what the model knows of its own bags."""
    path, found = bag.path.resolve(), []
    for cohort in study.cohorts.values() if study else ():
        folders = ((name, own.resolve()) for name, own in cohort.features.items() if name and isinstance(own, Path))
        found += [(len(own.parts), name, cohort) for name, own in folders if path.is_relative_to(own)]
    _, name, holder = max(found, key=lambda one: (one[0], one[1] == model.feature_folder), default=(0, "", None))
    if holder and model.feature_folder in holder.features:
        return None if name == model.feature_folder else Filing(name, is_another_folder=True)
    addresses = [PurePath(bag.address)] if bag.remote else [bag.path.absolute(), path]  # A link has two.
    beside = study.folder if study else model.folder.resolve()
    filings = [filing_of(one.parent, beside, tuple(model.unrelated_folders)) for one in addresses]
    encoder = encoder_called(name) or next((one.encoder for one in filings if one.encoder), None)
    geometry = next((one.geometry for one in filings if one.geometry), None) if model.geometry else None
    return None if encoder == model.encoder_name and geometry in {None, model.geometry} else Filing(encoder, geometry)
