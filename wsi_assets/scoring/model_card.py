"""The page that tells a model's recipient what it is and where it stops."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from wsi_assets.recipes import ModelRecipe
from wsi_assets.scoring import NOTICE
from wsi_assets.scoring.calibration import Calibration
from wsi_assets.scoring.model_folder import ModelFolder

CARD = "MODEL_CARD.md"


def write_card(
    model: ModelFolder,
    recipe: ModelRecipe,
    calibration: Calibration,
    *,
    slides_per_class: Mapping[str, int],
    tested: Mapping[str, Any],
) -> None:
    counts = ", ".join(f"{slides_per_class.get(name, 0)} `{name}`" for name in model.classes)
    auc = "not measured" if tested["test_auc_mean"] is None else f"{tested['test_auc_mean']:.3f}"
    auc += "" if tested["test_auc_sd"] is None else f" ± {tested['test_auc_sd']:.3f}"
    auc += ", flattered: the encoder trained on the test patients" if tested["seen_patients"] else ""
    text = f"""# {model.experiment}

**{NOTICE}**

| | |
|---|---|
| Model | The mean of {len(model.members)} `{recipe.model}` folds, made by wsi-assets {version("wsi-assets")} |
| Slides | {counts} |
| Features | {describe_features(model.members[0].provenance)} |
| Test AUC of single folds | {auc} |
| Calibration | Temperature {calibration.temperature:.2f}, from {calibration.patients} held-out patients |
| Prediction sets | Aim to hold the true class for {calibration.coverage:.0%} of patients |

Score with `wsi-assets score FILE... --model FOLDER`.

## Limits
- Coverage is approximate, and assumes scans like the training slides. It was set on single folds' predictions and is
  applied to their mean. Check it on labelled slides from your own laboratory.
- The model knows only these classes, and gives one of them to any tissue.
- `out_of_distribution` marks about 1 in 20 ordinary slides, and misses some foreign ones.
- Every slide counted above trained or calibrated this model, so none of them can test it.
- Any encoder weights in this folder keep their own licence.
"""
    (model.folder / CARD).write_text(text, encoding="utf-8")


def describe_features(provenance: Mapping[str, Any]) -> str:
    if not isinstance(encoder := provenance.get("encoder"), dict):
        return f"{provenance['width']} wide, made elsewhere"
    return (
        f"{provenance['width']} wide, from {encoder['architecture']} (weights {encoder['weights_fingerprint'][:8]}) "
        f"on patches of {provenance['patch_px']} px at {provenance['mpp']:g} µm/px"
    )
