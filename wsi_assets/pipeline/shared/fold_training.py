"""Train a network on some of a fold's bags."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from threadpoolctl import threadpool_limits

from wsi_assets import machine
from wsi_assets.bags.feature_bag import BagSet
from wsi_assets.bags.files import read_places_um
from wsi_assets.encoders.running import unload_encoder
from wsi_assets.engine.sources import reading_bags
from wsi_assets.errors import StudyError
from wsi_assets.grouping import grouped
from wsi_assets.machine import CPU
from wsi_assets.models.aggregator import Aggregator, build_model, network_of, start_from
from wsi_assets.models.nagcn import degrees_vary
from wsi_assets.models.site_map import UNKNOWN_SITE, Fitted, TrainingSlides, fit_site_map, site_weights
from wsi_assets.models.training import Epoch, History, evened, train
from wsi_assets.objectives import objective_of
from wsi_assets.pipeline.experiment.scope import LabelledBag
from wsi_assets.pipeline.experiment.site_reference import read_shifts
from wsi_assets.recipes import ModelRecipe

Group = list[LabelledBag]
"""The slides that make one bag."""
_MEMORY_FOR_TRAINING, _MEMORY_FOR_VALIDATION = 0.3, 0.05


@dataclass(frozen=True, kw_only=True)
class FoldTraining:
    recipe: ModelRecipe
    fold: int
    slides: Sequence[LabelledBag]
    """The usable ones, of training and validation."""
    training_sizes: Sequence[int] = ()
    codebook: Path | None = None
    start: Path | None = None
    origins: Mapping[str, tuple[str, str]] | None = None
    """The patient and the site of each training slide whose site is known."""
    reference: Path | None = None
    cores: int
    device: str = CPU

    def bags(self, part: str) -> list[Group]:
        return list(grouped((one.patient or one.slide_id, one) for one in self.slides if one.part == part).values())

    def train(
        self, training: Sequence[Group], *, seed: int, on_progress: Callable[[float], None]
    ) -> tuple[Aggregator, History, Fitted | None]:
        settings, val = self.recipe.training, self.bags("val")
        if lack := objective_of(self.recipe).cannot_train([group[0].label for group in training]):
            raise StudyError(f"Without its unusable slides, fold {self.fold} has {lack}.")

        def report(epoch: Epoch) -> None:
            likely_epochs = min(settings.max_epochs, max(settings.min_epochs, epoch.epoch) + settings.patience)
            on_progress((epoch.epoch + 1) / likely_epochs)

        if self.device != CPU:
            unload_encoder()
        torch.set_num_threads(self.cores)
        threadpool_limits(self.cores, "blas")
        torch.set_flush_denormal(True)  # Decaying weights become denormal, which CPUs multiply very slowly.
        torch.manual_seed(seed)
        try:
            with reading_bags():
                bags, val_bags = self.bag_set(training, _MEMORY_FOR_TRAINING), self.bag_set(val, _MEMORY_FOR_VALIDATION)
                model = self._untrained(bags[0].features.shape[1])
                fitted = self._make_site_robust(model, bags, training) if self.recipe.site_robust else None
                history = train(model.to(self.device), bags, val_bags, rng=np.random.default_rng(seed), on_epoch=report)
                return model, history, fitted
        finally:
            torch.set_flush_denormal(False)  # The worker's next task must not depend on this one.

    def bag_set(self, groups: Sequence[Group], memory_share: float = 0) -> BagSet:
        return BagSet(
            [[one.bag.path for one in group if one.bag] for group in groups],
            objective_of(self.recipe).targets([group[0].label for group in groups]),
            budget_bytes=int(machine.memory_bytes() * min(1, self.cores / machine.cores()) * memory_share),
            with_coords=network_of(self.recipe).reads_coords,
        )

    def _make_site_robust(self, model: Aggregator, bags: BagSet, training: Sequence[Group]) -> Fitted:
        """Weigh the bags by their sites, and fit the model's site map."""
        origins = ((self.origins or {}).get(group[0].slide_id, ("", UNKNOWN_SITE)) for group in training)
        patients, sites = zip(*origins, strict=True)
        strata = model.objective.strata({group[0].slide_id: group[0].label for group in training})
        bags.weights = site_weights(sites)
        slides = TrainingSlides(
            means=bags.moments[1].double().numpy(),
            classes=list(strata.values()),
            sites=sites,
            patients=patients,
            targets=model.objective.linear_targets(bags.targets),
            weights=evened(bags.weights, bags.targets) if self.recipe.classes else bags.weights,
        )
        reference, rescans = read_shifts(self.reference, model.width)
        return fit_site_map(model.site_map, slides, reference, rescans, spread=bags.spread.double().numpy())

    @cached_property
    def _lacks_coords(self) -> bool:
        """If only some bags had them, having them could tell the label."""
        paths = (one.bag.path for one in self.slides if one.bag)
        return network_of(self.recipe).reads_coords and any(read_places_um(path) is None for path in paths)

    def _untrained(self, width: int) -> Aggregator:
        if self.codebook is None:
            model = build_model(width, replace(self.recipe, without_coords=self._lacks_coords))
            if self.start:
                start_from(model, self.start)
            return model
        codebook = load_file(self.codebook)
        settings, words = self.recipe.nagcn, len(codebook["codebook"])
        if (averaged := settings.averaged) is None:
            averaged = degrees_vary(settings, words, self.training_sizes)
        model = build_model(width, replace(self.recipe, nagcn=replace(settings, words=words, averaged=averaged)))
        model.load_state_dict(codebook, strict=False)  # The checkpoint carries it from here on.
        return model
