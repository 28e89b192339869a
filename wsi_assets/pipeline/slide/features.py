"""Encode a slide's patches, and save the features with their coordinates and provenance."""

import gc
import json
import re
import sys
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from wsi_assets import machine
from wsi_assets.digests import digest, stat_signature
from wsi_assets.doubts import Doubt
from wsi_assets.encoders.catalog import EncoderSpec
from wsi_assets.encoders.encoder import OVERFLOW, Encoder, arithmetic_of
from wsi_assets.encoders.weights import provenance_of, resolve, spec_of
from wsi_assets.engine.artifacts import Draft, noted_for_reuse
from wsi_assets.engine.keys import Called, Unkeyed
from wsi_assets.engine.sources import SourceFile, reading
from wsi_assets.engine.stage import Output, Stage, Usability
from wsi_assets.errors import Status
from wsi_assets.machine import CPU
from wsi_assets.pipeline.slide.patch_bag import COORDS, PatchBagStage
from wsi_assets.pipeline.slide.scope import SlideScope
from wsi_assets.recipes import Tiling

if TYPE_CHECKING:
    from wsi_assets.bags.writing import Rows
    from wsi_assets.slides.patches import PatchBag
    from wsi_assets.slides.slide import Slide
    from wsi_assets.slides.stains import StainFit

_LOADED: dict[object, Encoder] = {}
_ROWS_AT_ONCE = 4096
_OF_COLOUR = (Doubt.NO_COLOUR_PROFILE, Doubt.BAD_COLOUR_PROFILE)


def loaded_encoder(
    spec: EncoderSpec, weights: Path | None, cores: int, device: str = CPU, maps: bool = False
) -> Encoder:
    from wsi_assets.encoders.loading import load_encoder  # Slow to import, and unloading does not need it.

    name = spec, spec.gpu_arithmetic, weights, stat_signature([weights] if weights else []), cores, device, maps
    if name not in _LOADED:
        unload_encoder()  # First, since two may not fit.
        _LOADED[name] = load_encoder(spec, weights, cores=cores, device=device, maps=maps)
    return _LOADED[name]


def unload_encoder() -> None:
    if _LOADED:
        _LOADED.clear()
        gc.collect()
        if torch := sys.modules.get("torch"):  # Importing it would take seconds.
            torch.cuda.empty_cache()


@dataclass(frozen=True)
class EarlierSample:
    path: Path
    patches: int
    warnings: Mapping[str, str]

    def rows_of(self, bag: "PatchBag") -> Iterator["Rows"]:
        """Yield the features of those patches of `bag` that it has."""
        from wsi_assets.slides.patches import open_hdf5

        place_of = {corner: place for place, corner in enumerate(map(tuple, bag.coords.tolist()))}
        with open_hdf5(self.path) as file:
            places = np.array([place_of.get(corner, -1) for corner in map(tuple, file["coords"][()].tolist())])
            for start in range(0, len(places), _ROWS_AT_ONCE):
                if (wanted := (some := places[start : start + _ROWS_AT_ONCE]) >= 0).any():
                    yield some[wanted], file["features"][start : start + _ROWS_AT_ONCE][wanted].astype(np.float32)


class Samples:
    """All that was encoded from the same pixels in the same way. The store notes which is the largest."""

    def __init__(self, draft: Draft, file_name: str, pixels: object, provenance: Mapping[str, Any]) -> None:
        self._draft, self._file_name = draft, file_name
        self._pixels, self._way = pixels, _without_budget(provenance)

    def largest(self) -> EarlierSample | None:
        """One in float32 serves for float16 too."""
        in_float32 = {name: value for name, value in self._way.items() if name != "storage"}
        ways = [self._way, in_float32] if "storage" in self._way else [self._way]
        return max(filter(None, map(self._noted, ways)), key=attrgetter("patches"), default=None)

    def note(self, patches: int) -> None:
        if self._draft.afresh or not (largest := self._noted(self._way)) or largest.patches < patches:
            self._draft.artifact.note_for_reuse(self._key(self._way))

    def _noted(self, way: Mapping[str, Any]) -> EarlierSample | None:
        if not (found := noted_for_reuse(self._draft.artifact.store, self._key(way))):
            return None
        artifact, stored = found
        if _without_budget(stored.summary.get("provenance", {})) != way:  # It was redone on another machine.
            return None
        return EarlierSample(artifact.folder / self._file_name, stored.summary["patches"], stored.warnings)

    def _key(self, way: Mapping[str, Any]) -> str:
        return digest("samples", self._pixels, way)


def _without_budget(provenance: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in provenance.items() if name not in {"max_patches", "width"}}


@dataclass(frozen=True, kw_only=True)
class FeaturesSummary(Usability):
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

    def cores_here(self, planned: int) -> int:
        """A slide of a few patches cannot fill the machine. Only two share it, since each worker holds the encoder."""
        cut = self.patch_bag.artifact.metadata()
        is_small = cut and 0 < cut.summary.get("patches", 0) < 2 * machine.cores()
        return max(1, machine.cores() // 2) if is_small else machine.cores()

    def asset(self) -> str:
        return features_asset(self.encoder_name) if self.asset_per_encoder else self.name

    def resolved(self) -> "FeaturesStage":
        """A study and a model spell one encoder differently."""
        if self.patch_bag.usability().status != Status.OK:
            return self
        blueprint, path = resolve(self.encoder, self.weights_path)
        encoder = spec_of(provenance_of(blueprint, self.tiling, self.encoder))
        return replace(self, encoder=encoder, weights=SourceFile("weights", path, blueprint.weights_hash))

    def uses_gpu(self) -> bool:
        return True

    def make(self, draft: Draft) -> FeaturesSummary:
        from wsi_assets.bags.writing import write_features
        from wsi_assets.slides.patches import PatchBag, spread_sample
        from wsi_assets.slides.stains import FIT_ATTRIBUTE, fit_as_json, normalised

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
        from wsi_assets.encoders.encoder import encode_patches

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
        from wsi_assets.slides.patches import PatchBag, spread_sample

        bag = spread_sample(PatchBag.load(self.patch_bag.path), self.encoder.max_patches)
        with self.slide.open(colour_profile=self.encoder.colour_profile) as slide:
            for index in range(len(bag)):
                bag.read(slide, index, size_px=self.encoder.input_px or self.tiling.patch_px)

    def _stain_fit(self, slide: "Slide", bag: "PatchBag", draft: Draft) -> "StainFit | None":
        from wsi_assets.slides.stains import NoFitError, fit_stain

        if self.encoder.stain == "none":
            return None
        try:
            return fit_stain(self.encoder.stain, slide, bag, patch_px=self.tiling.patch_px, threads=draft.cores)
        except NoFitError as error:
            draft.warnings[Doubt.STAIN] = str(error)
            return None


def features_asset(encoder: str) -> str:
    return f"{FeaturesStage.name}/{re.sub(r'[^A-Za-z0-9_-]', '_', encoder)}"
