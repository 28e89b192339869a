"""The aggregators by name, `wsi_assets.register_model`, and the JSON beside a checkpoint. It imports no PyTorch."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from wsi_assets.plugins.finding import stated_plugin
from wsi_assets.plugins.plugin import Target, registering
from wsi_assets.recipes import BATCHED, COVARIATES_ONLY, TUNED, ClamSettings, ModelRecipe, NagcnSettings, Training

WHOLE_BAGS_AT_ONCE = 4
BATCH_KEYS = ("batch_bags", "sampled_patches")
_NAGCN_PAPER = Training(
    learning_rate=5e-5, weight_decay=5e-3, dropout=0.4, max_epochs=100, schedule="steps", weighted_sampling=False
)
MODEL = "model"


@dataclass(frozen=True)
class ModelRow:
    network: str
    """`module:Class` within this package, imported on first use so that planning needs no PyTorch."""
    about: str = ""
    """One sentence, for `wsi-assets list`."""
    family: str | None = None
    """The table of settings in `study.toml` that it reads."""
    paper: Training = Training()
    batched: Training = BATCHED
    usual_recipe: str = "paper"
    """For classes. The outcomes' is the batched one."""
    sampled_share: float = 1 / 8
    """Of the median bag, in the batched recipe."""
    batching: Literal["bags", "graphs", "patches", "solved"] = "bags"
    """What one step of training takes. A solved model has no steps."""
    most_classes: int | None = None
    only_classes: bool = False
    """Whether it needs unordered classes, because it compares its patches' probabilities."""
    draws: Literal["ranking", "words", "nothing"] = "ranking"
    """What its heatmap shows."""

    def training(self, chosen: Mapping[str, Any]) -> Training:
        """The other recipes vary or sample whole bags, so a model that takes none keeps its own."""
        recipe = chosen.get("recipe", self.usual_recipe) if self.batching in {"bags", "graphs"} else "paper"
        settings = {
            key: value
            for key, value in chosen.items()
            if (self.batching != "solved" or key in {"standardise", "weighted_sampling"})
            and (recipe == "batched" or key not in BATCH_KEYS)
        }
        usual = {"paper": self.paper, "tuned": TUNED, "batched": self.batched}[recipe]
        return replace(usual, **{**settings, "recipe": recipe})


def _of_whole_bags(network: str, about: str, *, learning_rate: float) -> ModelRow:
    """A patch is read against the others, so a sample must be much like its bag."""
    paper, batched = Training(learning_rate=learning_rate, min_epochs=0), replace(BATCHED, batch_bags=16)
    return ModelRow(network, about, paper=paper, batched=batched, usual_recipe="batched", sampled_share=1 / 2)


MODELS = {
    "clam_mb": ModelRow("clam:Clam", "CLAM, with one attention branch for each class.", family="clam"),
    "clam_sb": ModelRow("clam:Clam", "CLAM, with a single attention branch.", family="clam"),
    "abmil": ModelRow("clam:Clam", "Gated attention alone."),
    "transmil": _of_whole_bags(
        "whole_bag:TransMil", "Nyström attention, with convolutions between its layers.", learning_rate=2e-4
    ),
    "transformer": _of_whole_bags(
        "whole_bag:Transformer", "A small transformer with a class token.", learning_rate=2e-5
    ),
    "dsmil": _of_whole_bags(
        "whole_bag:Dsmil", "Attention to the patches that resemble the most telling one.", learning_rate=1e-4
    ),
    "mil": ModelRow(
        "baselines:PatchClassifier",
        "The likeliest positive patch decides between two classes.",
        only_classes=True,
        most_classes=2,
    ),
    "mmil": ModelRow("baselines:PatchClassifier", "The patch that is surest of any class decides.", only_classes=True),
    "sl": ModelRow(
        "baselines:PatchClassifier",
        "Every patch takes its slide's class.",
        paper=Training(min_epochs=0, weighted_sampling=False),
        batching="patches",
        only_classes=True,
    ),
    "mean_pool": ModelRow(
        "baselines:MeanPool",
        "A linear model on the mean feature.",
        paper=Training(max_epochs=1, standardise=True),
        batching="solved",
    ),
    "nagcn": ModelRow(
        "nagcn:Nagcn",
        "A graph network over visual words.",
        family="nagcn",
        paper=_NAGCN_PAPER,
        batching="graphs",
        draws="words",
    ),
    COVARIATES_ONLY: ModelRow(
        "baselines:Blind",
        "A linear model on the covariates, which sees no image.",
        paper=Training(max_epochs=1),
        batching="solved",
        draws="nothing",
    ),
}
OF_PLUGINS = ModelRow("aggregator:PluggedIn", "A plug-in.")


def row_of(recipe: ModelRecipe) -> ModelRow:
    return OF_PLUGINS if recipe.plugin else MODELS[recipe.model]


def register_model(name: str, *, reads: Sequence[str | PathLike[str]] = ()) -> Callable[[Target], Target]:
    """Offer a module that is built from `(feature_dim, outputs)`.

    Its `forward(features, coords)` turns one bag [patches, feature_dim] into [outputs]. `coords` is [patches, 2] in µm,
    or None. An optional `attention(features, coords)` gives [patches], for heatmaps.
    """
    return registering(MODEL, name, built_in=MODELS, reads=reads)


def write_description(checkpoint: Path, width: int, recipe: ModelRecipe) -> None:
    stated = asdict(replace(recipe, plugin=None)) | {"plugin": recipe.plugin and recipe.plugin.as_json()}
    text = json.dumps({"width": width, "recipe": stated}, indent=2)
    checkpoint.with_suffix(".json").write_text(text, encoding="utf-8")


def read_description(checkpoint: Path) -> tuple[int, ModelRecipe]:
    """Return the width of its features, and its recipe."""
    description = json.loads(checkpoint.with_suffix(".json").read_text(encoding="utf-8"))
    stored = description["recipe"]
    kinds = {"training": Training, "clam": ClamSettings, "nagcn": NagcnSettings}
    tables = {name: kind(**stored[name]) for name, kind in kinds.items()}
    plugin = stated_plugin(stored["plugin"]) if stored.get("plugin") else None
    recipe = ModelRecipe(**(stored | tables | {"classes": tuple(stored["classes"]), "plugin": plugin}))
    return description["width"], recipe
