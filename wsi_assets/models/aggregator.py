"""What every model offers, how a trained one is stored, and the wrapper of a plug-in's module."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from pkgutil import resolve_name
from typing import ClassVar, Literal, NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from wsi_assets.bags.feature_bag import BagSet, FeatureBag
from wsi_assets.digests import stat_signature
from wsi_assets.errors import StudyError
from wsi_assets.evaluation.weighted import Floats
from wsi_assets.models.catalog import read_description, row_of, write_description
from wsi_assets.models.site_map import SiteMap
from wsi_assets.objectives import objective_of
from wsi_assets.plugins.finding import blaming_plugin, code_of
from wsi_assets.plugins.plugin import Plugin
from wsi_assets.recipes import ModelRecipe

_TRIAL_PATCHES, _TRIAL_WIDTH = 12, 256


class Evidence(NamedTuple):
    """What a model can say of each patch."""

    kind: Literal["attention", "probability", "prediction", "word"]
    values: Tensor
    """Shaped [maps, patches]. Attention is raw, before its softmax."""


class Embedded(NamedTuple):
    """A slide and its patches in the model's own space, and the class that it gives each patch, if any."""

    slide: Tensor
    patches: Tensor
    calls: list[str | None]


class Aggregator(nn.Module):
    """A subclass builds its layers in `__init__`, and gives `evidence` and either `forward` or `forward_batch`.

    Those and `loss` take features from `standardised`, and their coordinates in µm, if known.
    """

    centre: Tensor
    spread: Tensor
    output_scale: Tensor
    reads_coords: ClassVar[bool] = False
    reads_whole_bag: ClassVar[bool] = False
    """Whether a patch's evidence depends on the others. Its heatmap then has only the bag's own patches."""
    most_dropout_masks: ClassVar[int | None] = None
    """A CPU draws slowly, so a larger bag's rows may share this many fresh masks."""

    def __init__(self, width: int, recipe: ModelRecipe) -> None:
        super().__init__()
        self.width = width
        self.recipe = recipe
        self.objective = objective_of(recipe)
        self.has_its_scaling = False
        self.site_map = SiteMap(width)
        self.register_buffer("centre", torch.zeros(width), persistent=recipe.training.standardise)
        self.register_buffer("spread", torch.ones(width), persistent=recipe.training.standardise)
        self.register_buffer("output_scale", torch.tensor([1.0, 0.0]).double(), persistent=not recipe.classes)

    @property
    def device(self) -> torch.device:
        return self.centre.device

    @property
    def maps(self) -> int:
        """One heatmap for each class, or one for a number."""
        return len(self.recipe.classes) or 1

    def forward(self, features: Tensor, coords: Tensor | None = None) -> Tensor:
        """Turn one bag [patches, width] into `objective.outputs` numbers."""
        return self.forward_batch(features[None], [coords])[0]

    def forward_batch(self, features: Tensor, coords: Sequence[Tensor | None]) -> Tensor:
        """`features` is shaped [bags, patches, width]."""
        return torch.stack(list(map(self, features, coords)))

    def loss(self, features: Tensor, coords: Sequence[Tensor | None], targets: Floats) -> Tensor:
        return self.objective.loss(self.forward_batch(features, coords), targets)

    def evidence(self, features: Tensor, coords: Tensor | None = None) -> Evidence:
        raise NotImplementedError

    def votes(self, features: Tensor, coords: Tensor | None = None) -> Evidence:
        """A model with attention also says what it would predict from each patch on its own."""
        return self.evidence(features, coords)

    def patch_predictions(self, outputs: Tensor) -> Evidence:
        """Decode the outputs [patches, outputs] that single patches give."""
        decoded = torch.from_numpy(self.objective.decode(self.scaled(outputs))).float()
        return Evidence("probability" if self.recipe.classes else "prediction", decoded.T)

    def prepare(self, bags: BagSet, val: BagSet) -> None:
        """Learn what needs no gradient, before the first epoch."""
        if self.recipe.training.standardise or self.recipe.training.mean_mixing:
            self.bag_means = self.site_map.forward(bags.moments[1].to(self.device)).cpu()
        if self.recipe.training.standardise and not self.has_its_scaling:
            self.centre.copy_(self.bag_means.mean(dim=0))
            self.spread.copy_(bags.spread)  # Of the features as they came: the map's own would undo its shrinking.

    def standardised(self, features: Tensor) -> Tensor:
        features = self.site_map.forward(features.to(self.device))
        return (features - self.centre).div_(self.spread) if self.recipe.training.standardise else features

    def usable_coords(self, coords: Tensor | None) -> Tensor | None:
        return None if coords is None or self.recipe.without_coords else coords.to(self.device)

    def misses_coords(self, bag: FeatureBag) -> bool:
        return self.reads_coords and not self.recipe.without_coords and bag.coords_um is None

    def drop(self, values: Tensor, *, times: int = 1) -> Tensor:
        """Apply the recipe's dropout while training."""
        kept = (1 - self.recipe.training.dropout) ** times
        if not self.training or kept == 1:
            return values
        masks = torch.rand_like(values[: self.most_dropout_masks]).lt_(kept).div_(kept)
        if len(masks) < len(values):
            masks = masks.index_select(0, torch.randint(len(masks), (len(values),), device=self.device))
        return values * masks

    @torch.inference_mode()
    def predict(self, bag: FeatureBag) -> Tensor:
        """Return the outputs as the loss sees them, on the CPU. The model must be in eval mode."""
        return torch.as_tensor(self(self.standardised(bag.features), self.usable_coords(bag.coords_um))).cpu()

    def predict_all(self, bags: BagSet) -> Tensor:
        return torch.stack([self.predict(bag) for bag in bags])

    def scaled(self, outputs: Tensor) -> Floats:
        """Put outputs into the units of what is predicted."""
        factor, shift = self.output_scale.tolist()
        return np.asarray(outputs.detach().cpu().double().numpy() * factor + shift)

    def prediction(self, features: Tensor, coords: Tensor | None = None) -> Floats:
        """Return the classes' probabilities, or the one number, from the image alone."""
        return self.objective.decode(self.scaled(self.predict(FeatureBag(features, coords))))

    @torch.inference_mode()
    def explain(self, features: Tensor, coords: Tensor | None = None, *, votes: bool = False) -> Evidence:
        coords = self.usable_coords(coords)
        kind, values = (self.votes if votes else self.evidence)(self.standardised(features), coords)
        return Evidence(kind, values.cpu())

    def embed(self, features: Tensor) -> Embedded:
        if self.reads_whole_bag:
            return Embedded(features.mean(dim=0), features, [None] * len(features))
        kind, values = self.explain(features)
        calls = [self.recipe.classes[best] if kind == "probability" else None for best in values.argmax(dim=0).tolist()]
        return Embedded(features.mean(dim=0), features, calls)


def xavier_linear(inputs: int, outputs: int, *, copies: int = 1) -> nn.Linear:
    """Return `copies` Xavier-normal layers stacked into one, which costs a single multiplication."""
    layer = nn.Linear(inputs, outputs * copies)
    nn.init.normal_(layer.weight, std=(2 / (inputs + outputs)) ** 0.5)
    nn.init.zeros_(layer.bias)
    return layer


def build_model(width: int, recipe: ModelRecipe) -> Aggregator:
    return network_of(recipe)(width, recipe)


def network_of(recipe: ModelRecipe) -> type[Aggregator]:
    network: type[Aggregator] = resolve_name(f"{__package__}.{row_of(recipe).network}")
    return network


def save_model(model: Aggregator, path: Path) -> None:
    # A plug-in's layers may share a tensor, which safetensors refuses.
    save_file({name: tensor.cpu().contiguous().clone() for name, tensor in model.state_dict().items()}, path)
    write_description(path, model.width, model.recipe)


def load_model(path: Path, plugin: Plugin | None = None) -> Aggregator:
    """`plugin` says where the code of a plug-in's model is. The checkpoint itself never does."""
    width, recipe = read_description(path)
    if plugin and recipe.plugin:
        recipe = replace(recipe, plugin=replace(recipe.plugin, origin=plugin.origin))
    model, stored = build_model(width, recipe), load_file(path)
    model.site_map.take_from(stored)
    model.load_state_dict(stored)
    return model.eval()


def cached_model(path: Path, plugin: Plugin | None) -> Aggregator:
    return _cached_model(path, plugin, stat_signature([path, path.with_suffix(".json")]))


@lru_cache(maxsize=16)
def _cached_model(path: Path, plugin: Plugin | None, _stat: str) -> Aggregator:
    return load_model(path, plugin)


def start_from(model: Aggregator, path: Path) -> None:
    """Take a checkpoint's weights, site map and scaling, but no layer whose shape follows the number of outputs."""
    more_classes = tuple(map(str, range(model.objective.outputs + 2)))
    wider = build_model(model.width, replace(model.recipe, classes=more_classes, outcome=None)).state_dict()
    own, stored = model.state_dict(), load_file(path)
    shared = own.keys() & wider.keys() & stored.keys()
    kept = {name: stored[name] for name in shared if own[name].shape == wider[name].shape == stored[name].shape}
    model.load_state_dict(kept, strict=False)
    model.site_map.take_from(stored)
    model.has_its_scaling = True


class PluggedIn(Aggregator):
    reads_coords = reads_whole_bag = True

    def __init__(self, width: int, recipe: ModelRecipe) -> None:
        super().__init__(width, recipe)
        assert recipe.plugin is not None
        self._plugin, build = recipe.plugin, code_of(recipe.plugin).registration.target
        with blaming_plugin(f"The {self._plugin} cannot be built from (feature_dim, outputs)", self._plugin.origin):
            self.network = build(width, self.objective.outputs)
        if not isinstance(self.network, torch.nn.Module):
            raise StudyError(f"The {self._plugin} gives a {type(self.network).__name__}, and not a torch.nn.Module.")

    def forward(self, features: Tensor, coords: Tensor | None = None) -> Tensor:
        return self._call("forward", features, coords)

    def evidence(self, features: Tensor, coords: Tensor | None = None) -> Evidence:
        if not hasattr(self.network, "attention"):
            return self.votes(features, coords)
        return Evidence("attention", self._call("attention", features, coords).expand(self.maps, -1))

    def votes(self, features: Tensor, coords: Tensor | None = None) -> Evidence:
        """Each patch is given to it as a bag of one."""
        places = [None] * len(features) if coords is None else list(coords[:, None])
        return self.patch_predictions(self.forward_batch(features[:, None], places))

    def _call(self, method: str, features: Tensor, coords: Tensor | None) -> Tensor:
        without = " with coords = None, since a file does not give them in µm" if coords is None else ""
        with blaming_plugin(f"The {self._plugin} fails in {method}{without}", self._plugin.origin):
            call = self.network if method == "forward" else getattr(self.network, method)
            # It may change its arguments in place, and a kept bag is used again.
            given = call(features.clone(), coords if coords is None else coords.clone())
        of, length = ("outputs", self.objective.outputs) if method == "forward" else ("patches", len(features))
        if not isinstance(given, Tensor):
            found = f"a {type(given).__name__}"
        elif given.shape != (length,) or not given.is_floating_point():
            found = f"{given.dtype} shaped {list(given.shape)}"
        else:
            return given
        raise StudyError(
            f"The {self._plugin} gives {found} from {method}. It must give floats shaped [{of}], here [{length}]."
        )


def try_out(recipe: ModelRecipe) -> None:
    """Raise whatever one small bag shows to be wrong with it."""
    with torch.random.fork_rng(devices=[]):
        model, features = PluggedIn(_TRIAL_WIDTH, recipe), torch.randn(_TRIAL_PATCHES, _TRIAL_WIDTH)
        coords = torch.cartesian_prod(torch.arange(3.0), torch.arange(_TRIAL_PATCHES / 3)) * 128
        if not model.train()(features, coords).requires_grad:
            raise StudyError(f"The {recipe.plugin} has nothing to train: its outputs depend on no parameter.")
        model.eval().explain(features, coords)
