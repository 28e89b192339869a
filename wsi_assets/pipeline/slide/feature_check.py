"""Check that the encoder which `made_by` names made a folder of features."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np

from wsi_assets import machine
from wsi_assets.digests import in_digest_order
from wsi_assets.encoders.encoder import Encoder, Features
from wsi_assets.encoders.running import loaded_encoder
from wsi_assets.encoders.weights import provenance_of
from wsi_assets.engine.artifacts import METADATA, Draft
from wsi_assets.engine.sources import SourceFile, reading
from wsi_assets.engine.stage import Called, Output, Stage, Unkeyed
from wsi_assets.errors import StudyError, UnusableSlideError
from wsi_assets.pipeline.slide.features import FeatureSpace
from wsi_assets.pipeline.slide.scope import CohortScope
from wsi_assets.pipeline.slide.tissue_mask import TissueMaskStage

_SLIDES, _PATCHES = 6, 12
_MOST_ERROR = 0.2
"""As a share of the features' variance. Another way of resizing patches leaves some, and other weights far more."""
_MOST_RESCALING = 1.25
"""TRIDENT calls 0.4 and 0.6 µm per pixel 20x alike."""


@dataclass(frozen=True)
class BagAndSlide:
    bag: SourceFile
    slide: SourceFile
    mask: Output[TissueMaskStage]


@dataclass(frozen=True, kw_only=True)
class FeatureCheckSummary:
    error: float
    slides: int
    patches: int
    provenance: dict[str, Any]
    """Of the features that a scan will get."""


class FeatureCheckStage(Stage[FeatureCheckSummary]):
    """Whether the encoder that `made_by` names gives a folder's features again. Its models can then score scans."""

    name, per, group, main_file = "feature_check", CohortScope, "cohorts", METADATA
    takes_every_core = takes_gpu = True

    samples: Annotated[tuple[BagAndSlide, ...], Called("slide or bag files")]
    space: Annotated[FeatureSpace, Called("encoder")]
    about: Annotated[str, Unkeyed("It only names the folder in a message.")]

    @classmethod
    def of(cls, bags: CohortScope, slides: CohortScope, space: FeatureSpace) -> Self:
        if space.slide_encoder:
            raise StudyError(
                f"made_by is checked patch by patch, and {space.name} gives one row for a slide. To score scans, "
                f'train on the slides, with encoder = "{space.name}".'
            )
        both = in_digest_order(bags.located.keys() & slides.located.keys(), "made_by")[:_SLIDES]
        samples = tuple(
            BagAndSlide(bags.located[name].file, slide.file, slide.output(TissueMaskStage.of))
            for name in both
            if (slide := slides.located[name].slide)
        )
        return cls(
            samples=samples, space=space, about=f"[cohorts.{bags.cohort}] made_by names {space.name} for {bags.subject}"
        )

    def make(self, draft: Draft) -> FeatureCheckSummary:
        encoder, pairs = loaded_encoder(self.space.encoder, self.space.weights_path, machine.cores(), draft.device), []
        for sample in self.samples:
            with suppress(UnusableSlideError):  # The cohort's own warnings name it.
                pairs.append(self._both_ways(sample, encoder, draft.cores))
        if not pairs:
            raise StudyError(f"{self.about}, but no sampled slide has both a usable file and a bag to check that by.")
        theirs, ours = (np.concatenate(side) for side in zip(*pairs, strict=True))
        if theirs.shape != ours.shape:
            raise StudyError(
                f"{self.about}, but that gives {ours.shape[1]} features, and the bags have {theirs.shape[1]}."
            )
        variance = float(theirs.var(axis=0).mean()) + 1e-12
        error = max(float(np.square(own - stored).mean()) for stored, own in pairs) / variance
        if error > _MOST_ERROR:
            raise StudyError(
                f"{self.about}, but it gives other features: the difference is {error:.0%} of their variance, and may "
                f"be {_MOST_ERROR:.0%}. Check its weights, pooling, input_px, mean, std and stain, and that these are "
                "the slides that the bags were made from."
            )
        provenance = provenance_of(encoder.blueprint, self.space.tiling, self.space.encoder)
        provenance |= {"arithmetic": encoder.dtype, "width": ours.shape[1]}
        return FeatureCheckSummary(error=error, slides=len(pairs), patches=len(ours), provenance=provenance)

    def _both_ways(self, sample: BagAndSlide, encoder: Encoder, cores: int) -> tuple[Features, Features]:
        from wsi_assets.bags.files import read_checked_bag, read_placement
        from wsi_assets.encoders.feeding import encode_patches
        from wsi_assets.slides.colour import NoFitError, fit_stain, normalised

        source_mpp, tiling = (sample.mask.measured() or sample.mask.summary()).source_mpp, self.space.tiling
        with reading(sample.bag):
            features = read_checked_bag(sample.bag.path).numpy()
            bag = read_placement(sample.bag.path, source_mpp=source_mpp)
        if bag is None:
            raise StudyError(
                f"{self.about}, but {sample.bag.address} has no coordinates to check that by. Use .h5 files."
            )
        theirs_um, ours_um = bag.side_px * source_mpp, tiling.mpp * tiling.patch_px
        if max(theirs_um / ours_um, ours_um / theirs_um) > _MOST_RESCALING:
            raise StudyError(
                f"{self.about}, but that cuts patches of {ours_um:.0f} µm, and those of {sample.bag.address} are "
                f"{theirs_um:.0f} µm. Name an encoder table whose mpp and patch_px give that size."
            )
        rows = np.unique(np.linspace(0, len(bag) - 1, _PATCHES).round().astype(int))
        spec, fit = self.space.encoder, None
        with reading(sample.slide), sample.slide.open(colour_profile=spec.colour_profile) as slide:
            with suppress(NoFitError):
                fit = fit_stain(spec.stain, slide, bag, patch_px=tiling.patch_px)
            batches = list(encode_patches(normalised(slide, fit), bag.select(rows), encoder, cores=cores))
        return features[rows], np.concatenate(batches)
