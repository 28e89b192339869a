"""`wsi-assets import-model`."""

import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import typer

from wsi_assets.bags.provenance import encoder_called
from wsi_assets.cli.printing import say
from wsi_assets.encoders.network import PatchNetwork
from wsi_assets.encoders.weights import provenance_of, resolve
from wsi_assets.engine.exporting import new_folder
from wsi_assets.errors import StudyError, counted
from wsi_assets.models.aggregator import save_model
from wsi_assets.models.clam import read_clam_checkpoint
from wsi_assets.objectives.calibration import ClassCalibration
from wsi_assets.pipeline.plan.encoders import named_space
from wsi_assets.plugins.finding import Plugins
from wsi_assets.recipes import Tiling
from wsi_assets.scoring.model_card import write_imported_card
from wsi_assets.scoring.model_folder import FoldModel, ModelFolder
from wsi_assets.scoring.seen import seal_weights
from wsi_assets.scoring.trust import Trust

_SIZES = "CLAM gave its encoder 256 px for the paper, and its later code resizes patches to 224."
_POSSIBLE_SIZES = range(32, 4097)


def import_checkpoints(
    checkpoints: list[Path],
    class_list: str,
    encoder: str,
    tiling: Tiling,
    input_px: int | None,
    weights: Path | None,
    target: Path,
    *,
    detection: bool,
    plugins: Sequence[str],
) -> None:
    classes = tuple(name.strip() for name in class_list.split(","))
    if not all(classes) or len({name.casefold() for name in classes}) < len(classes):
        raise StudyError(f"--classes is '{class_list}'. Name each class once, as in LUAD,LUSC.")
    networks = [read_clam_checkpoint(path, classes, subtyping=not detection) for path in checkpoints]
    if len({(network.recipe.model, network.width) for network in networks}) > 1:
        raise StudyError("The checkpoints are of different models or feature widths. Import each kind on its own.")
    blueprint, weights = resolve(named_space(encoder, tiling, Plugins(plugins)).encoder, weights)
    if input_px is None and not sys.stdin.isatty():
        raise StudyError(f"A checkpoint does not say what size its encoder was given. {_SIZES} Give --input-px.")
    while not input_px or input_px not in _POSSIBLE_SIZES:
        input_px = typer.prompt(f"{_SIZES} Which size trained this model?", type=int, err=True)
    blueprint = replace(blueprint, input_px=input_px)
    if (width := PatchNetwork(blueprint, weights).width()) != networks[0].width:
        raise StudyError(f"{encoder} gives features {width} wide, and the checkpoints take {networks[0].width}.")

    provenance = provenance_of(blueprint, tiling) | {"width": width}
    with new_folder(target) as draft:
        seal_weights(kept := shutil.copyfile(weights, draft / f"encoder{weights.suffix}"))
        members = [FoldModel(f"fold_{fold}.safetensors", provenance, kept.name) for fold in range(len(networks))]
        for network, member in zip(networks, members, strict=True):
            save_model(network, draft / member.checkpoint)
        Trust(ClassCalibration()).save(draft)
        model = ModelFolder(
            folder=draft,
            experiment=target.resolve().name,
            task="detection" if detection else "subtyping",
            classes=list(classes),
            class_of_value={name.casefold(): name for name in classes},
            members=members,
            seen=[],
            imported=True,
            encoder_name=encoder_called(encoder),
        ).save()
        write_imported_card(model, networks[0].recipe, [path.name for path in checkpoints])
    options = shlex.join(["--model", str(target), *(word for source in plugins for word in ("--plugin", source))])
    written = counted(len(networks), f"{networks[0].recipe.model} checkpoint")
    say(f"Wrote {written} to {target}. Try `wsi-assets score FILE {options}`.")
