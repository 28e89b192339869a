"""One slide's chain of tasks: mask, patches, features."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from wsi_assets.cohorts.delimited import read_table
from wsi_assets.errors import StudyError, suggest
from wsi_assets.plan.encoders import features_asset
from wsi_assets.plan.keys import Place
from wsi_assets.recipes import Tiling
from wsi_assets.slides.presets import PRESETS, Segmentation, adjusted, from_clam
from wsi_assets.slides.resolution import GivenMpp
from wsi_assets.stages import machine
from wsi_assets.stages.orders import FeaturesOrder, FeatureSpace, MaskOrder, PatchOrder, SourceFile
from wsi_assets.stages.task import Task


@dataclass(frozen=True, kw_only=True)
class SlidePlan:
    place: Place
    file: SourceFile
    given_mpp: GivenMpp
    segmentation: Segmentation
    resample: bool = True
    outline: SourceFile | None = None

    @property
    def source(self) -> SourceFile:
        return replace(self.file, precut=self.segmentation.precut)

    @cached_property
    def mask(self) -> Task:
        order = MaskOrder(
            slide=self.source, given_mpp=self.given_mpp, segmentation=self.segmentation, outline=self.outline
        )
        return self.place.task(order, self._ingredients)

    def patch_bag(self, tiling: Tiling) -> Task:
        order = PatchOrder(
            mask=self.mask.artifact, segmentation=self.segmentation, tiling=tiling, resample=self.resample
        )
        made_from = {
            **self._ingredients,
            "tiling": tiling if self.resample else tiling.patch_px,
            "mask version": MaskOrder.version,
        }
        return self.place.task(order, made_from, needs=[self.mask])

    def features(self, space: FeatureSpace) -> Task:
        patch_bag = self.patch_bag(space.tiling)
        order = FeaturesOrder(
            slide=self.source,
            patch_bag=patch_bag.artifact,
            tiling=space.tiling,
            encoder=space.encoder,
            weights=space.weights,
        )
        made_from = {
            **patch_bag.made_from,
            "patch version": PatchOrder.version,
            "encoder": (space.encoder, space.weights and space.weights.fingerprint),
        }
        task = self.place.task(order, made_from, needs=[patch_bag], cores=machine.cores())
        if space.trained_by is None:
            return replace(task, asset=features_asset(space.name))
        run, encoder = space.trained_by
        return replace(
            task, asset="hidisc_embeddings", partition=f"{run}|{task.partition}", needs=(*task.needs, encoder)
        )

    @property
    def _ingredients(self) -> dict[str, object]:
        return {
            "slide file": self.file.fingerprint,
            "source_mpp": self.given_mpp,
            "preset": self.segmentation,
            "outline": self.outline and self.outline.fingerprint,
        }


def load_segmentation(preset: str, settings: Mapping[str, object], folder: Path) -> Segmentation:
    try:
        return adjusted(load_preset(preset, folder), settings)
    except ValueError as error:
        raise StudyError(str(error)) from None


def load_preset(preset: str, folder: Path) -> Segmentation:
    """Resolve a preset's name, or the path of a CLAM preset file relative to `folder`."""
    if preset in PRESETS:
        return PRESETS[preset]
    if not preset.lower().endswith(".csv"):
        raise StudyError(f"There is no preset '{preset}'. {suggest(preset, PRESETS)} A CLAM preset file ends in .csv.")
    rows = read_table(folder / preset, required=["sthresh"]).rows
    if len(rows) != 1:
        raise StudyError(f"{preset} has {len(rows)} rows of settings, and a preset has one.")
    try:
        return from_clam(rows[0].cells)
    except ValueError as error:
        raise StudyError(f"{preset}: {error}.") from None
