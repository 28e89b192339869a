"""Encode a slide's patches, and save the features with their coordinates and provenance."""

import json
import re
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from wsi_assets import machine
from wsi_assets.doubts import Doubt
from wsi_assets.encoders.catalog import EncoderSpec
from wsi_assets.encoders.encoder import OVERFLOW, Encoder, arithmetic_of
from wsi_assets.encoders.weights import provenance_of, resolve, spec_of
from wsi_assets.errors import Status
from wsi_assets.recipes import Tiling
from wsi_assets.stages.common.encoders import loaded_encoder
from wsi_assets.stages.inputs import Called, Unkeyed
from wsi_assets.stages.slide.patch_bag import COORDS, PatchBagStage
from wsi_assets.stages.slide.scope import SlideScope
from wsi_assets.stages.sources import SourceFile, reading
from wsi_assets.stages.stage import Output, Stage, Verdict
from wsi_assets.store.artifacts import Draft

if TYPE_CHECKING:
    from wsi_assets.bags.writing import Rows
    from wsi_assets.slides.patch_bag import PatchBag
    from wsi_assets.slides.slide import Slide
    from wsi_assets.slides.stains.normalising import StainFit
    from wsi_assets.stages.slide.earlier_sample import EarlierSample

_OF_COLOUR = (Doubt.NO_COLOUR_PROFILE, Doubt.BAD_COLOUR_PROFILE)


@dataclass(frozen=True, kw_only=True)
class FeaturesSummary(Verdict):
    patches: int
    of_patches: int | None = None
    """How many the slide has, where only a sample of them was encoded."""
    runtime: str
    provenance: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class FeaturesStage(Stage[FeaturesSummary]):
    """One vector per patch, as HDF5."""

    name, per, group, main_file = "features", SlideScope, "slides", "features.h5"
    takes_every_core = True
    datasets = MappingProxyType(
        COORDS | {"features": ("float32 or float16 [patches, width]", "One row per patch, in the order of coords.")}
    )
    asset_per_encoder = runs_on_cluster = shows_progress = True

    slide: Annotated[SourceFile, Called("slide file")]
    patch_bag: Output[PatchBagStage]
    tiling: Tiling
    encoder: EncoderSpec
    weights: SourceFile | None
    encoder_name: Annotated[str, Unkeyed("It only names the asset.")]

    @property
    def weights_path(self) -> Path | None:
        return self.weights.path if self.weights else None

    def asset(self) -> str:
        return features_asset(self.encoder_name) if self.asset_per_encoder else self.name

    def resolved(self) -> "FeaturesStage":
        """A study and a model spell one encoder differently."""
        if self.patch_bag.verdict().status != Status.OK:
            return self
        blueprint, path = resolve(self.encoder, self.weights_path)
        encoder = spec_of(provenance_of(blueprint, self.tiling, self.encoder))
        return replace(self, encoder=encoder, weights=SourceFile("weights", path, blueprint.weights_hash))

    def uses_gpu(self) -> bool:
        return True

    def make(self, draft: Draft) -> FeaturesSummary:
        from wsi_assets.bags.writing import write_features
        from wsi_assets.slides.patch_bag import PatchBag
        from wsi_assets.slides.spreading import spread_sample
        from wsi_assets.slides.stains.normalising import FIT_ATTRIBUTE, fit_as_json, normalised
        from wsi_assets.stages.slide.earlier_sample import Samples

        cut = self.patch_bag.summary()
        encoder = loaded_encoder(self.encoder, self.weights_path, machine.cores(), draft.device)
        encoder.doubts.pop(OVERFLOW, None)  # It was an earlier slide's.
        provenance = provenance_of(encoder.blueprint, self.tiling, self.encoder)
        provenance |= {"arithmetic": arithmetic_of(encoder.runtime)} | ({} if cut.resampled else {"resampled": False})
        with reading(self.slide), self.slide.open(colour_profile=self.encoder.colour_profile) as slide:
            draft.warnings |= {kind: text for kind, text in slide.doubts.items() if kind in _OF_COLOUR}
            fit = self._stain_fit(slide, bag := PatchBag.load(self.patch_bag.path), draft)
            provenance |= {"stain_fitted": False} if "stain" in provenance and not fit else {}
            notes = {"provenance": json.dumps(provenance)} | ({FIT_ATTRIBUTE: fit_as_json(fit)} if fit else {})
            pixels = self.slide.fingerprint, self.patch_bag.metadata().output, FeaturesStage.version
            samples = Samples(draft, self.main_file, pixels, provenance)
            bag, earlier = spread_sample(bag, self.encoder.max_patches), None if draft.afresh else samples.largest()
            bag, rows = self.encode(normalised(slide, fit), bag, encoder, earlier, draft)
            with closing(rows):
                width = write_features(draft.folder / self.main_file, bag, rows, notes, self.encoder.storage)
        samples.note(len(bag))
        draft.warnings |= encoder.doubts
        return FeaturesSummary(
            patches=len(bag),
            of_patches=cut.patches if len(bag) < cut.patches else None,
            runtime=encoder.runtime,
            provenance=provenance | {"width": width},
        )

    def encode(
        self, slide: "Slide", bag: "PatchBag", encoder: Encoder, earlier: "EarlierSample | None", draft: Draft
    ) -> tuple["PatchBag", Generator["Rows"]]:
        """Return the patches to store, and their features a few at a time."""
        from wsi_assets.encoders.streaming import encode_patches

        def rows() -> Generator["Rows"]:
            is_new = np.ones(len(bag), bool)
            if earlier:
                draft.warnings |= earlier.warnings
                for places, features in earlier.rows_of(bag):
                    is_new[places] = False
                    yield places, features
            new, done = np.flatnonzero(is_new), 0
            unseen = replace(bag, coords=bag.coords[new])
            with closing(encode_patches(slide, unseen, encoder, cores=draft.cores)) as batches:
                for batch in batches:
                    yield new[done : done + len(batch)], batch
                    draft.report((done := done + len(batch)) / len(new))

        return bag, rows()

    def decode(self) -> None:
        from wsi_assets.slides.patch_bag import PatchBag
        from wsi_assets.slides.spreading import spread_sample

        bag = spread_sample(PatchBag.load(self.patch_bag.path), self.encoder.max_patches)
        with self.slide.open(colour_profile=self.encoder.colour_profile) as slide:
            for index in range(len(bag)):
                bag.read(slide, index, size_px=self.encoder.input_px or self.tiling.patch_px)

    def _stain_fit(self, slide: "Slide", bag: "PatchBag", draft: Draft) -> "StainFit | None":
        from wsi_assets.slides.stains.fit import NoFitError
        from wsi_assets.slides.stains.normalising import fit_stain

        if self.encoder.stain == "none":
            return None
        try:
            return fit_stain(self.encoder.stain, slide, bag, patch_px=self.tiling.patch_px, threads=draft.cores)
        except NoFitError as error:
            draft.warnings[Doubt.STAIN] = str(error)
            return None


def features_asset(encoder: str) -> str:
    return f"{FeaturesStage.name}/{re.sub(r'[^A-Za-z0-9_-]', '_', encoder)}"
