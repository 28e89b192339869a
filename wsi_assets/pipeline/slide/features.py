"""Encode a slide's patches, and save the features with their coordinates and provenance."""

import json
import re
from collections.abc import Generator, Hashable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, fields, replace
from operator import attrgetter
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Annotated, Any, Self, cast

import numpy as np

from wsi_assets import machine
from wsi_assets.bags.provenance import Provenance
from wsi_assets.digests import cached_full_hash, digest
from wsi_assets.doubts import Doubt
from wsi_assets.encoders.catalog import EncoderSpec
from wsi_assets.encoders.encoder import Encoder
from wsi_assets.encoders.plugged_in import own_weights, pool
from wsi_assets.encoders.running import fits_beside, loaded_encoder, unload_encoder
from wsi_assets.encoders.weights import provenance_of, resolve, spec_of
from wsi_assets.engine.artifacts import Artifact, Draft, noted_for_reuse
from wsi_assets.engine.sources import SourceFile, reading
from wsi_assets.engine.stage import Called, Output, Stage, Unkeyed, Usability
from wsi_assets.engine.task import Scope
from wsi_assets.errors import Status
from wsi_assets.pipeline.slide.hidisc_encoder import HidiscEncoderStage
from wsi_assets.pipeline.slide.patch_bag import COORDS, PatchBagStage
from wsi_assets.pipeline.slide.scope import Located, PretrainingScope, SlideScope
from wsi_assets.plugins.plugin import Plugin
from wsi_assets.recipes import Tiling
from wsi_assets.slides.slide import Slide

if TYPE_CHECKING:
    from wsi_assets.bags.writing import FeaturesFile, Rows, StoredFeatures
    from wsi_assets.encoders.feeding import Source, Taker
    from wsi_assets.slides.colour import StainFit
    from wsi_assets.slides.patches import PatchBag

_OF_COLOUR = (Doubt.NO_COLOUR_PROFILE, Doubt.BAD_COLOUR_PROFILE)


@dataclass(frozen=True)
class SlideEncoder:
    plugin: Plugin
    weights: SourceFile | None = None
    """A model's copy. Without that, they are the plug-in's own."""

    @property
    def weights_path(self) -> Path:
        return self.weights.path if self.weights else own_weights(self.plugin)


@dataclass(frozen=True, kw_only=True)
class FeatureSpace:
    """A network, its weights and a geometry. Without weights, they come from the hub."""

    name: Annotated[str, Unkeyed("Names are labels.")]
    encoder: EncoderSpec
    weights: SourceFile | Output[HidiscEncoderStage] | None
    tiling: Tiling
    slide_encoder: SlideEncoder | None = None

    @property
    def weights_path(self) -> Path | None:
        return self.weights.path if self.weights else None

    def features(self, slide: SlideScope) -> "Encoded":
        if self.slide_encoder:
            return slide.output(SlideFeaturesStage.of, self)
        return slide.output(FeaturesStage.of, self)


@dataclass(frozen=True, kw_only=True)
class FeaturesSummary(Usability):
    patches: int
    of_patches: int | None = None
    """How many the slide has, where only a sample of them was encoded."""
    pooled_patches: int | None = None
    """How many its one row stands for, where a slide encoder made it."""
    runtime: str
    provenance: dict[str, Any]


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

    def reading(self) -> Hashable:
        return (
            self.slide.fingerprint,
            self.patch_bag.artifact.key,
            self.encoder.colour_profile,
            self.encoder.max_patches,
        )

    def make(self, draft: Draft) -> FeaturesSummary:
        from wsi_assets.bags.writing import write_features
        from wsi_assets.slides.colour import fit_attribute, normalised

        cut = self.patch_bag.summary()  # An unusable slide ends here.
        encoder = loaded_encoder(self.encoder, self.weights_path, machine.cores(), draft.device)
        with reading(self.slide), self.slide.open(colour_profile=self.encoder.colour_profile) as slide:
            draft.warnings |= {kind: text for kind, text in slide.doubts.items() if kind in _OF_COLOUR}
            provenance, fit, doubts = self._prepare(slide, encoder, draft.cores)
            draft.warnings |= doubts
            method = _without_budget(provenance)
            bag, rows = self.encode(normalised(slide, fit), self._source().bag, encoder, method, draft)
            with closing(rows):
                notes = {"provenance": json.dumps(provenance)} | fit_attribute(fit)
                width = write_features(draft.folder / self.main_file, bag, rows, notes, self.encoder.storage)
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
        """Return the patches to store, and their features a few at a time. What is stored already is copied."""
        from wsi_assets.encoders.feeding import Taker, encode_slide

        earlier = self._earlier(method, draft.artifact, draft)

        def rows() -> Generator["Rows"]:
            is_new = np.ones(len(bag), bool)
            if earlier:
                draft.warnings |= earlier.warnings
                for places, features in earlier.rows_of(bag):
                    is_new[places] = False
                    yield places, features
            new, done = np.flatnonzero(is_new), 0
            source = self._source()._replace(bag=bag.select(new))
            with ExitStack() as stack:
                guests = [] if earlier else self._guests(slide, bag, method, draft, stack)
                takers = [Taker(encoder, slide.recolour), *(taker for taker, _ in guests)]
                encoded = encode_slide(slide, source, takers, cores=draft.cores, then=_next_source(draft))
                for places, (own, *others) in stack.enter_context(closing(encoded)):
                    for (_, file), features in zip(guests, others, strict=True):
                        file.write(places, features)
                    yield new[places], own
                    done += len(places)
                    draft.report(done / len(new))

        return bag, rows()

    def decode(self) -> None:
        _, opener, bag = self._source()
        with opener() as slide:
            for index in range(len(bag)):
                bag.read(slide, index, size_px=self.encoder.input_px or self.tiling.patch_px)

    def _source(self) -> "Source":
        from wsi_assets.encoders.feeding import Source
        from wsi_assets.slides.patches import PatchBag, spread_sample

        bag = spread_sample(PatchBag.load(self.patch_bag.path), self.encoder.max_patches)
        return Source(digest(self.reading()), self.slide.opener(colour_profile=self.encoder.colour_profile), bag)

    def _prepare(
        self, slide: Slide, encoder: Encoder, cores: int
    ) -> tuple[dict[str, Any], "StainFit | None", dict[str, str]]:
        """Return the features' provenance, the fit of the slide's stain, and any doubt of that."""
        from wsi_assets.slides.colour import NoFitError, fit_stain
        from wsi_assets.slides.patches import PatchBag

        encoder.doubts.pop(Doubt.OVERFLOW, None)  # It was an earlier slide's.
        provenance = provenance_of(encoder.blueprint, self.tiling, self.encoder) | {"arithmetic": encoder.dtype}
        if not self.patch_bag.summary().resampled:
            provenance["resampled"] = False
        bag = PatchBag.load(self.patch_bag.path)
        try:
            fit = fit_stain(self.encoder.stain, slide, bag, patch_px=self.tiling.patch_px, threads=cores)
        except NoFitError as error:
            return provenance | {"stain_fitted": False}, None, {Doubt.STAIN: str(error)}
        return provenance, fit, {}

    def _guests(
        self, slide: Slide, bag: "PatchBag", method: Provenance, draft: Draft, stack: ExitStack
    ) -> list[tuple["Taker", "FeaturesFile"]]:
        """Load the other encoders that want these patches, as far as they fit, and open a file for each."""
        from wsi_assets.bags.writing import leaving
        from wsi_assets.encoders.feeding import Taker
        from wsi_assets.slides.colour import normalised

        def unload_after_fault(fault: type[BaseException] | None, *_: object) -> None:
            if fault and draft.alongside:  # It is tried again alone, and may need their memory.
                unload_encoder()

        stack.push(unload_after_fault)
        guests, methods = [], [_in_float32(method)]
        for task in draft.alongside:
            stage = cast(FeaturesStage, task.stage)
            if not fits_beside(stage.encoder, stage.weights_path):
                continue
            encoder = loaded_encoder(stage.encoder, stage.weights_path, machine.cores(), draft.device, beside=True)
            provenance, fit, _ = stage._prepare(normalised(slide, None), encoder, draft.cores)
            own = _without_budget(provenance)
            if _in_float32(own) not in methods and not stage._earlier(own, task.artifact, draft):
                methods.append(_in_float32(own))
                file = leaving(task.artifact.checkpoint, bag, stage._key_of_samples(own), encoder.doubts)
                guests.append((Taker(encoder, fit), stack.enter_context(file)))
        return guests

    def _earlier(self, method: Provenance, artifact: Artifact, draft: Draft) -> "StoredFeatures | None":
        from wsi_assets.bags.writing import left_at

        left = None if draft.afresh else left_at(artifact.checkpoint, self._key_of_samples(method))
        samples = (self._largest_sample(one, draft) for one in (method, _in_float32(method)))
        return left or max(filter(None, samples), key=attrgetter("patches"), default=None)

    def _largest_sample(self, method: Provenance, draft: Draft) -> "StoredFeatures | None":
        """Of all that was encoded from the same pixels by this method, the store notes which is the largest."""
        from wsi_assets.bags.writing import StoredFeatures

        found = noted_for_reuse(draft.artifact.store, self._key_of_samples(method))
        if draft.afresh or not found:
            return None
        artifact, stored = found
        if _without_budget(stored.summary.get("provenance", {})) != method:  # It was redone on another machine.
            return None
        return StoredFeatures(artifact.folder / self.main_file, stored.summary["patches"], stored.warnings)

    def _key_of_samples(self, method: Provenance) -> str:
        pixels = self.slide.fingerprint, self.patch_bag.metadata().output, FeaturesStage.version
        return digest("samples", pixels, method)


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

    def reading(self) -> Hashable:
        """Its weights may not have been trained yet when another encoder reads the slide."""
        return super().reading(), self.trained.artifact.key

    def partition(self, scope: Scope) -> str:
        return f"{self.trained.task.partition}|{scope.partition}"

    def resolved(self) -> FeaturesStage:
        """Once trained, it is an encoder like any other."""
        settled = super().resolved()
        return FeaturesStage(**{field.name: getattr(settled, field.name) for field in fields(FeaturesStage)})


class SlideFeaturesStage(Stage[FeaturesSummary]):
    """One vector for the whole slide, from its patches' features, as HDF5."""

    name, per, group, main_file = "slide_features", SlideScope, "slides", "features.h5"
    takes_every_core = takes_gpu = runs_on_cluster = True
    datasets = MappingProxyType({"features": ("float32 [1, width]", "The slide encoder's one row.")})

    features: Output[FeaturesStage]
    slide_encoder: SlideEncoder

    @classmethod
    def of(cls, slide: SlideScope, space: FeatureSpace) -> Self:
        assert space.slide_encoder
        return cls(features=slide.output(FeaturesStage.of, space), slide_encoder=space.slide_encoder)

    def make(self, draft: Draft) -> FeaturesSummary:
        import torch

        from wsi_assets.bags.files import read_bag
        from wsi_assets.bags.writing import write_slide_features
        from wsi_assets.slides.patches import PatchBag

        encoded = self.features.summary()  # An unusable slide ends here.
        plugin, weights = self.slide_encoder.plugin, self.slide_encoder.weights_path
        torch.set_num_threads(draft.cores)
        row = pool(plugin, weights, read_bag(self.features.path), PatchBag.load(self.features.path), draft.device)
        stated = {"plugin": plugin.as_json(), "weights_hash": cached_full_hash([weights])}
        provenance = encoded.provenance | {"slide_encoder": stated, "width": row.shape[1]}
        write_slide_features(draft.folder / self.main_file, row, {"provenance": json.dumps(provenance)})
        draft.warnings |= self.passed_on()
        return replace(encoded, patches=1, pooled_patches=encoded.patches, provenance=provenance)

    def passed_on(self) -> Mapping[str, str]:
        return self.features.metadata().warnings


Encoded = Output[FeaturesStage] | Output[HidiscEmbeddingsStage] | Output[SlideFeaturesStage]
BagFile = Encoded | SourceFile
"""A slide's features: made here, or brought from elsewhere."""


def bag_of(located: Located | None, space: FeatureSpace | None) -> BagFile | None:
    if located and located.slide and space:
        return space.features(located.slide)
    return located.file if located else None


def patches_in(bag: BagFile | None, rows: int) -> int:
    """Return how many patches went into a bag of so many rows."""
    return (bag.summary().pooled_patches if isinstance(bag, Output) else None) or rows


def _next_source(draft: Draft) -> "Source | None":
    stage = draft.then.stage if draft.then else None
    if isinstance(stage, FeaturesStage) and stage.slide.path.exists():
        with suppress(OSError):  # An unusable slide has no patches.
            return stage._source()
    return None


def _in_float32(method: Provenance) -> Provenance:
    """Such features serve for float16 too."""
    return {name: value for name, value in method.items() if name != "storage"}


def _without_budget(provenance: Provenance) -> Provenance:
    return {name: value for name, value in provenance.items() if name not in {"max_patches", "width"}}


def features_asset(encoder: str) -> str:
    return f"{FeaturesStage.name}/{re.sub(r'[^A-Za-z0-9_-]', '_', encoder)}"
