"""Estimate the time and space of what is left to do, from short trials on this machine."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from wsi_assets import machine
from wsi_assets.cohorts.splits import INNER_FOLDS
from wsi_assets.engine.freshness import Freshness
from wsi_assets.engine.stage import Output, Stage
from wsi_assets.engine.task import Task
from wsi_assets.machine import CPU
from wsi_assets.operations import probes
from wsi_assets.operations.probes import EncoderTrial, try_encoder
from wsi_assets.pipeline.experiment.fold_checkpoint import CrossFitStage
from wsi_assets.pipeline.experiment.training_stage import TrainingStage
from wsi_assets.pipeline.plan.cohorts import CohortPlan
from wsi_assets.pipeline.slide.feature_space import BagFile
from wsi_assets.pipeline.slide.features import FeaturesStage
from wsi_assets.pipeline.slide.hidisc_encoder import HidiscEmbeddingsStage, HidiscEncoderStage
from wsi_assets.pipeline.slide.tissue_mask import TissueMaskStage

_T = TypeVar("_T")
_SAMPLED_SLIDES, _SAMPLED_BAGS = 6, 12
_MASK_BYTES, _CHECKPOINT_BYTES, _ENCODER_BYTES = 200_000, 4_000_000, 100_000_000
_BOOKKEEPING_S = 0.04


class Cost(NamedTuple):
    asset: str
    tasks: int
    seconds: float
    bytes: float


class Forecast:
    """`call` runs a probe in a worker. `areas_mm2` holds each readable slide's scanned area, by fingerprint."""

    def __init__(
        self, tasks: Sequence[Task], areas_mm2: Mapping[str, float], call: Callable[..., Any], gpus: Sequence[str] = ()
    ) -> None:
        self._tasks = list({task.artifact: task for task in tasks}.values())
        self._areas_mm2, self._call = areas_mm2, call
        self._gpus, self._device = len(gpus), gpus[0] if gpus else CPU
        self._trials: dict[object, Any] = {}

    def encoders(self) -> dict[str, EncoderTrial]:
        """Try each encoder that the study does not train."""
        stages = {task.asset.partition("/")[2]: task.stage for task in self._tasks}
        return {name: self._tried(stage) for name, stage in stages.items() if name and isinstance(stage, FeaturesStage)}

    def costs(self) -> Iterator[Cost]:
        by_asset, freshness = defaultdict(list), Freshness()
        for task in self._tasks:
            if not freshness.is_done(task):
                by_asset[task.asset].append(self._cost(task.stage))
        for asset, costs in by_asset.items():
            seconds, size = map(sum, zip(*costs, strict=True))
            yield Cost(asset, len(costs), seconds + _BOOKKEEPING_S * len(costs), size)

    def _cost(self, stage: Stage[object]) -> tuple[float, float]:
        match stage:
            case TissueMaskStage():
                return self._tissue[1] / machine.cores(), _MASK_BYTES
            case FeaturesStage():
                patches, (pace, width) = self._patches(stage), self._encoder(stage)
                return patches * pace / (self._gpus or 1), patches * (
                    np.dtype(stage.encoder.storage).itemsize * width + 16
                )
            case HidiscEncoderStage():
                images = stage.settings.iterations * stage.settings.batch_images
                return images * self._pretraining(stage)[0], _ENCODER_BYTES
            case CrossFitStage():
                return (INNER_FOLDS - 1) * self._training(stage) / (self._gpus or machine.cores()), 0
            case TrainingStage():
                return self._training(stage) / (self._gpus or machine.cores()), _CHECKPOINT_BYTES
        return 0, 0

    @cached_property
    def _sampled_masks(self) -> Sequence[TissueMaskStage]:
        stages = (task.stage for task in self._tasks)
        masks = [
            stage
            for stage in stages
            if isinstance(stage, TissueMaskStage) and stage.slide.fingerprint in self._areas_mm2
        ]
        return _spread(masks, _SAMPLED_SLIDES)

    @cached_property
    def _tissue(self) -> tuple[float, float]:
        """The share of a scan that is tissue, and the seconds to find it."""
        trials = [self._call(probes.tissue_share, stage) for stage in self._sampled_masks] or [(0, 0)]
        return fmean(share for share, _ in trials), fmean(seconds for _, seconds in trials)

    def _patches(self, stage: FeaturesStage) -> float:
        return min(self._all_patches(stage), stage.encoder.max_patches or math.inf)

    def _all_patches(self, stage: FeaturesStage) -> float:
        if cut := stage.patch_bag.artifact.metadata():
            return float(cut.summary.get("patches", 0))
        step_mm = stage.tiling.mpp * stage.tiling.patch_px * (1 - stage.tiling.overlap) / 1000
        return self._areas_mm2.get(stage.slide.fingerprint, 0) * self._tissue[0] / step_mm**2

    def _encoder(self, stage: FeaturesStage) -> tuple[float, int]:
        if isinstance(stage, HidiscEmbeddingsStage):
            _, pace, width = self._pretraining(stage.trained.inputs)
        else:
            pace, width = self._tried(stage)[:2]
        return pace, width

    def _tried(self, stage: FeaturesStage) -> EncoderTrial:
        cores = max(1, machine.cores() // (self._gpus or 1))
        name = stage.encoder, stage.weights, stage.tiling
        return cast(EncoderTrial, self._once(name, try_encoder, stage, self._sampled_masks, self._device, cores))

    def _pretraining(self, stage: HidiscEncoderStage) -> Any:
        return self._once(stage.encoder, probes.pretraining_pace, stage, self._device)

    def _training(self, stage: TrainingStage[Any]) -> float:
        bags = [one.bag for one in stage.bags if one.bag]
        if not (shapes := [shape for bag in _spread(bags, _SAMPLED_BAGS) if (shape := self._shape(bag))[0]]):
            return 0
        patches, width = max(1, round(fmean(shape[0] for shape in shapes))), shapes[0][1]
        pace = self._once(
            (stage.recipe.model, stage.recipe.training.recipe, width, patches.bit_length()),
            probes.training_pace,
            stage.recipe,
            patches,
            width,
            self._device,
        )
        settings = stage.recipe.training
        stops = settings.early_stopping and not settings.average_weights
        epochs = min(settings.max_epochs, settings.min_epochs + settings.patience) if stops else settings.max_epochs
        return float(pace * len(bags) * epochs)

    def _shape(self, bag: BagFile) -> tuple[float, int]:
        if isinstance(bag, Output):
            return self._patches(bag.inputs), self._encoder(bag.inputs)[1]
        patches, width = self._once(bag.fingerprint, probes.bag_shape, bag)
        return patches, width

    def _once(self, name: object, probe: Callable[..., Any], *arguments: object) -> Any:
        if name not in self._trials:
            self._trials[name] = self._call(probe, *arguments)
        return self._trials[name]


def sample_remote(rows: Sequence[tuple[CohortPlan, str]]) -> tuple[list[tuple[CohortPlan, str]], list[str]]:
    """Return the slides to open, and the fingerprints of the others: a remote header costs a whole download."""
    files = {row: found.file for row in rows if (found := row[0].located.get(row[1]))}
    remote = [row for row, file in files.items() if file.remote and file.is_reachable()]
    unopened = set(remote).difference(_spread(remote, _SAMPLED_SLIDES))
    return [row for row in rows if row not in unopened], [files[row].fingerprint for row in unopened]


def _spread(items: Sequence[_T], count: int) -> Sequence[_T]:
    return items[:: math.ceil(len(items) / count) or 1]
