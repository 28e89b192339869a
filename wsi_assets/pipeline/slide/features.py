"""Encode a slide's patches, and save the features with their coordinates and provenance."""

import json
import re
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, fields, replace
from operator import attrgetter
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import numpy as np

from wsi_assets import machine
from wsi_assets.bags.provenance import Provenance
from wsi_assets.digests import digest
from wsi_assets.doubts import Doubt
from wsi_assets.encoders.catalog import EncoderSpec
from wsi_assets.encoders.encoder import Encoder
from wsi_assets.encoders.running import encode_patches, loaded_encoder
from wsi_assets.encoders.weights import provenance_of, resolve, spec_of
from wsi_assets.engine.artifacts import Draft, noted_for_reuse
from wsi_assets.engine.keys import Called, Unkeyed
from wsi_assets.engine.sources import SourceFile, reading
from wsi_assets.engine.stage import Output, Stage, Usability
from wsi_assets.engine.task import Scope
from wsi_assets.errors import Status
from wsi_assets.pipeline.slide.hidisc_encoder import HidiscEncoderStage
from wsi_assets.pipeline.slide.patch_bag import COORDS, PatchBagStage
from wsi_assets.pipeline.slide.scope import PretrainingScope, SlideScope
from wsi_assets.recipes import Tiling
from wsi_assets.slides.slide import Slide

if TYPE_CHECKING:
    from wsi_assets.bags.writing import Rows
    from wsi_assets.slides.patches import PatchBag

_ROWS_AT_ONCE = 4096
_OF_COLOUR = (Doubt.NO_COLOUR_PROFILE, Doubt.BAD_COLOUR_PROFILE)


@dataclass(frozen=True, kw_only=True)
class FeatureSpace:
    """A network, its weights and a geometry. Without weights, they come from the hub."""

    name: Annotated[str, Unkeyed("Names are labels.")]
    encoder: EncoderSpec
    weights: SourceFile | Output[HidiscEncoderStage] | None
    tiling: Tiling

    @property
    def weights_path(self) -> Path | None:
        return self.weights.path if self.weights else None

    def features(self, slide: SlideScope) -> Output["FeaturesStage"]:
        return slide.output(FeaturesStage.of, self)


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
    takes_every_core = takes_gpu = True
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

    @staticmethod
    def of(slide: SlideScope, space: FeatureSpace) -> "FeaturesStage":
        weights = space.weights
        stage = FeaturesStage(
            slide=slide.file,
            patch_bag=slide.output(PatchBagStage.of, space.tiling),
            tiling=space.tiling,
            encoder=space.encoder,
            weights=None if isinstance(weights, Output) else weights,
            encoder_name=space.name,
        )
        if isinstance(weights, Output):  # The study trains this encoder itself.
            return HidiscEmbeddingsStage(**vars(stage), trained=weights)
        return stage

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
        """Name the encoder by its weights' hash, since a study and a model spell one encoder differently."""
        if self.patch_bag.usability().status != Status.OK:
            return self
        blueprint, path = resolve(self.encoder, self.weights_path)
        encoder = spec_of(provenance_of(blueprint, self.tiling, self.encoder))
        return replace(self, encoder=encoder, weights=SourceFile("weights", path, blueprint.weights_hash))

    def make(self, draft: Draft) -> FeaturesSummary:
        from wsi_assets.bags.writing import write_features
        from wsi_assets.slides.colour import NoFitError, fit_attribute, fit_stain, normalised
        from wsi_assets.slides.patches import PatchBag, spread_sample

        cut = self.patch_bag.summary()  # An unusable slide ends here.
        spec, bag = self.encoder, PatchBag.load(self.patch_bag.path)
        encoder = loaded_encoder(spec, self.weights_path, machine.cores(), draft.device)
        encoder.doubts.pop(Doubt.OVERFLOW, None)  # It was an earlier slide's.
        provenance = provenance_of(encoder.blueprint, self.tiling, spec) | {"arithmetic": encoder.dtype}
        if not cut.resampled:
            provenance["resampled"] = False
        with reading(self.slide), self.slide.open(colour_profile=spec.colour_profile) as slide:
            draft.warnings |= {kind: text for kind, text in slide.doubts.items() if kind in _OF_COLOUR}
            try:
                fit = fit_stain(spec.stain, slide, bag, patch_px=self.tiling.patch_px, threads=draft.cores)
            except NoFitError as error:
                draft.warnings[Doubt.STAIN] = str(error)
                fit, provenance["stain_fitted"] = None, False
            method = _without_budget(provenance)
            sample = spread_sample(bag, spec.max_patches)
            bag, rows = self.encode(normalised(slide, fit), sample, encoder, method, draft)
            with closing(rows):
                notes = {"provenance": json.dumps(provenance)} | fit_attribute(fit)
                width = write_features(draft.folder / self.main_file, bag, rows, notes, spec.storage)
        largest = self._largest_sample(method, draft)
        if not largest or largest.patches < len(bag):
            draft.artifact.note_for_reuse(self._key_of_samples(method))
        draft.warnings |= encoder.doubts
        return FeaturesSummary(
            patches=len(bag),
            of_patches=cut.patches if len(bag) < cut.patches else None,
            runtime=encoder.runtime,
            provenance=provenance | {"width": width},
        )

    def encode(
        self, slide: Slide, bag: "PatchBag", encoder: Encoder, method: Provenance, draft: Draft
    ) -> tuple["PatchBag", Generator["Rows"]]:
        """Return the patches to store, and their features a few at a time. What an earlier sample has is copied."""
        in_float32 = {name: value for name, value in method.items() if name != "storage"}  # It serves for float16 too.
        samples = (self._largest_sample(one, draft) for one in (method, in_float32))
        earlier = max(filter(None, samples), key=attrgetter("patches"), default=None)

        def rows() -> Generator["Rows"]:
            is_new = np.ones(len(bag), bool)
            if earlier:
                draft.warnings |= earlier.warnings
                for places, features in earlier.rows_of(bag):
                    is_new[places] = False
                    yield places, features
            new, done = np.flatnonzero(is_new), 0
            with closing(encode_patches(slide, bag.select(new), encoder, cores=draft.cores)) as batches:
                for batch in batches:
                    yield new[done : done + len(batch)], batch
                    done += len(batch)
                    draft.report(done / len(new))

        return bag, rows()

    def decode(self) -> None:
        from wsi_assets.slides.patches import PatchBag, spread_sample

        bag = spread_sample(PatchBag.load(self.patch_bag.path), self.encoder.max_patches)
        with self.slide.open(colour_profile=self.encoder.colour_profile) as slide:
            for index in range(len(bag)):
                bag.read(slide, index, size_px=self.encoder.input_px or self.tiling.patch_px)

    def _largest_sample(self, method: Provenance, draft: Draft) -> "_StoredFeatures | None":
        """Of all that was encoded from the same pixels by this method, the store notes which is the largest."""
        found = noted_for_reuse(draft.artifact.store, self._key_of_samples(method))
        if draft.afresh or not found:
            return None
        artifact, stored = found
        if _without_budget(stored.summary.get("provenance", {})) != method:  # It was redone on another machine.
            return None
        return _StoredFeatures(artifact.folder / self.main_file, stored.summary["patches"], stored.warnings)

    def _key_of_samples(self, method: Provenance) -> str:
        pixels = self.slide.fingerprint, self.patch_bag.metadata().output, FeaturesStage.version
        return digest("samples", pixels, method)


@dataclass(frozen=True, kw_only=True)
class HidiscEmbeddingsStage(FeaturesStage):
    """One vector per patch from a HiDisc encoder, as HDF5."""

    name, group = "hidisc_embeddings", "hidisc"
    asset_per_encoder = False

    trained: Annotated[Output[HidiscEncoderStage], Called("hidisc_encoder")]

    @classmethod
    def partitioned_by(cls) -> tuple[str, ...]:
        return (*PretrainingScope.partitioned_by, *super().partitioned_by())

    @property
    def weights_path(self) -> Path:
        return self.trained.path

    def partition(self, scope: Scope) -> str:
        return f"{self.trained.task.partition}|{scope.partition}"

    def resolved(self) -> FeaturesStage:
        """Once trained, it is an encoder like any other."""
        settled = super().resolved()
        return FeaturesStage(**{field.name: getattr(settled, field.name) for field in fields(FeaturesStage)})


Encoded = Output[FeaturesStage] | Output[HidiscEmbeddingsStage]
BagFile = Encoded | SourceFile
"""A slide's features: made here, or brought from elsewhere."""


class _StoredFeatures(NamedTuple):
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
                block = slice(start, start + _ROWS_AT_ONCE)
                wanted = places[block] >= 0
                if wanted.any():
                    yield places[block][wanted], file["features"][block][wanted].astype(np.float32)


def _without_budget(provenance: Provenance) -> Provenance:
    return {name: value for name, value in provenance.items() if name not in {"max_patches", "width"}}


def features_asset(encoder: str) -> str:
    return f"{FeaturesStage.name}/{re.sub(r'[^A-Za-z0-9_-]', '_', encoder)}"
