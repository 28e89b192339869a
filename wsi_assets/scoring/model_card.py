"""The page that tells a model's recipient what it is and where it stops."""

from collections.abc import Mapping, Sequence
from typing import Any

from wsi_assets.doubts import marks_among
from wsi_assets.errors import counted
from wsi_assets.objectives.objective import Calibration
from wsi_assets.recipes import ModelRecipe, OperatingPoint
from wsi_assets.scoring import NOTICE, RELEASE
from wsi_assets.scoring.model_folder import ModelFolder

CARD = "MODEL_CARD.md"
_HELD_OUT = {
    "site": "Whole sites. No fold was tested on a site that it trained on",
    "patient": "Patients, and not sites. The result says nothing of how it does at another site",
}


def write_card(
    model: ModelFolder,
    recipe: ModelRecipe,
    calibration: Calibration,
    *,
    slides_per_class: Mapping[str | None, int],
    patients: int,
    tested: tuple[str, float | None, float | None],
    member: str | None,
    operating_point: OperatingPoint | None,
) -> None:
    """`tested` is a metric's name, and its mean and standard deviation over the folds' test sets."""
    counts = ", ".join(f"{slides_per_class.get(name, 0)} `{name}`" for name in model.classes)
    result = " ± ".join(f"{number:.3f}" for number in tested[1:] if number is not None) or "not measured"
    result += ". Read it with the marks below" if marks_among(model.marks) else ""
    facts = {
        "Model": f"The mean of {counted(len(model.members), f'`{recipe.model}` fold')}, made by wsi-assets {RELEASE}",
        "Chosen as": member
        and f"`{member}`, the best of {model.best_of} on validation. Each fold's own best gave the test result",
        "Task": recipe.task,
        "Operating point": operating_point
        and f"`{model.classes[1]}` is called at thresholds chosen on validation for {operating_point.target:.0%} "
        f"{operating_point.aim}. That is an aim, and no promise",
        "Slides": f"{counts or sum(slides_per_class.values())}, of {counted(patients, 'patient')}",
        "Features": describe_features(model.members[0].provenance),
        "Plug-in": model.plugin and f"`--plugin FILE` must give {_with_source(model.plugin)}",
        "Covariates": _as_code(model.covariates),
        f"Test {tested[0].replace('auc', 'AUC')} of single folds": result,
        "Held out": _HELD_OUT[str(model.held_out)],
        "Calibration": f"{calibration}, from {counted(calibration.patients, 'held-out patient')}",
    }
    limits = [
        "The calibration is approximate, and assumes scans like the training slides. No patient was held out by "
        "every fold, unless the test set was fixed. Check it on labelled slides from your own laboratory.",
        "The model knows only these classes, and gives one of them to any tissue."
        if model.classes
        else "The model gives a number to any tissue.",
        recipe.unit == "patient" and "It trained on all of each patient's slides at once, and scores each scan alone.",
        "`out_of_distribution` marks about 1 in 20 ordinary slides, and misses some foreign ones.",
        "Every slide counted above trained or calibrated this model, so none of them can test it.",
        "Any encoder weights in this folder keep their own licence.",
    ]
    _write(model, facts, limits)


def write_imported_card(model: ModelFolder, recipe: ModelRecipe, checkpoints: list[str]) -> None:
    provenance = model.members[0].provenance
    facts = {
        "Model": f"`{recipe.model}`, imported from {_as_code(checkpoints)}",
        "Classes, in order": _as_code(model.classes),
        "Features": describe_features(provenance),
        "Encoder input": f"{provenance['encoder']['input_px']} px",
    }
    limits = [
        "A checkpoint states neither its classes nor its features. Those above were given at import, and only their "
        "number and width could be checked. If they are wrong, so is every score.",
        "Its training slides are unknown. It is not calibrated, and cannot mark foreign scans or patients that it has "
        "seen.",
        "The checkpoints and the encoder's weights keep their own licences.",
    ]
    _write(model, facts, limits)


def _write(model: ModelFolder, facts: Mapping[str, object], limits: Sequence[object]) -> None:
    """A fact or a limit that is empty is left out."""
    usage = f"Score with `wsi-assets score FILE... --model FOLDER{' --covariates SHEET' if model.covariates else ''}`."
    for part, plugin in model.members[0].plugins.items():
        usage += f" Slides need `--plugin FILE`, with the {part.replace('_', ' ')} {_with_source(plugin)}."
    marks = [f"- `{mark}`: {mark.message}" for mark in marks_among(model.marks)]
    lines = [
        f"# {model.experiment}\n\n**{NOTICE}**\n\n| | |\n|---|---|",
        *(f"| {name} | {text} |" for name, text in facts.items() if text),
        f"\n{usage}",
        *(["\n## Marks", *marks] if marks else []),
        "\n## Limits",
        *(f"- {limit}" for limit in limits if limit),
    ]
    (model.folder / CARD).write_text("\n".join([*lines, ""]), encoding="utf-8")


def _with_source(plugin: Mapping[str, str]) -> str:
    return f"`{plugin['name']}` (source {plugin['fingerprint'][:8]})"


def _as_code(names: Sequence[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def describe_features(provenance: Mapping[str, Any]) -> str:
    encoder = provenance.get("encoder")
    if not isinstance(encoder, dict):
        stated = ", ".join(f"{name} {value}" for name, value in provenance.items() if name != "width")
        return f"{provenance['width']} wide, made elsewhere" + (f" ({stated})" if stated else "")
    weights = provenance.get("weights_hash") or encoder["weights_fingerprint"]
    asked = ", at fast precision" if provenance.get("precision") == "fast" else ""  # All that format 1 recorded.
    pooled = ""
    if pooler := provenance.get("slide_encoder"):
        pooled = f"one row for a slide by {pooler['plugin']['name']} (weights {pooler['weights_hash'][:8]}), "
    return (
        f"{provenance['width']} wide, {pooled}from {encoder['architecture']} (weights {weights[:8]}) "
        f"on patches of {provenance['patch_px']} px at {provenance['mpp']:g} µm/px"
        f"{' in sRGB by their ICC profile' if provenance.get('colour_profile') else ''}"
        + (f", overlapping by {provenance['overlap']:.0%}" if "overlap" in provenance else "")
        + (f", at most {provenance['max_patches']:,} for a slide" if "max_patches" in provenance else "")
        + (f", stain-normalised by {provenance['stain'].title()}'s method" if "stain" in provenance else "")
    ) + (f", computed in {provenance['arithmetic']}" if "arithmetic" in provenance else asked)
