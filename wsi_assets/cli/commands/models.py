"""The commands that put a model to use."""

from pathlib import Path
from typing import Annotated

import typer

from wsi_assets.cli.commands.options import (
    CsvOption,
    ExperimentOption,
    ModelOption,
    MppOption,
    PluginOption,
    PresetOption,
    ReasonOption,
    StrictOption,
    StudyOption,
)


def score(
    context: typer.Context,
    files: Annotated[
        list[Path], typer.Argument(help="Slides, photographs, folders that are one slide, bags, or folders of bags.")
    ],
    experiment: ExperimentOption = None,
    version: Annotated[int | None, typer.Option(help="Use this deployed version of the experiment.")] = None,
    model: ModelOption = None,
    preset: PresetOption = None,
    source_mpp: MppOption = None,
    covariates: Annotated[Path | None, typer.Option(help="A sheet of scan_id and the model's covariates.")] = None,
    plugin: PluginOption = None,
    csv: CsvOption = False,
    strict: StrictOption = False,
    study: StudyOption = None,
) -> None:
    """Score files now, and say how far to trust each score."""
    from wsi_assets.cli.scoring import score_files
    from wsi_assets.operations.scoring import named_files

    chosen = study or context.obj, experiment, model, preset, source_mpp
    with named_files(*chosen, version=version, paths=files, plugins=plugin or (), covariates=covariates) as named:
        code = score_files(named, files, csv=csv, strict=strict)
    raise typer.Exit(code)


def deploy(
    context: typer.Context,
    name: Annotated[str, typer.Argument(help="The experiment.")],
    version: Annotated[int | None, typer.Option(help="Go back to this version.")] = None,
    reason: ReasonOption = None,
    study: StudyOption = None,
) -> None:
    """Make an experiment's latest training the version that inboxes, score, heatmap and export keep to."""
    from wsi_assets.cli.deploying import deploy_experiment

    deploy_experiment(study or context.obj, name, version, reason)


def import_model(
    checkpoints: Annotated[list[Path], typer.Argument(help="CLAM's checkpoints. Several make an ensemble.")],
    classes: Annotated[str, typer.Option(help="Their names, in the order of CLAM's label_dict: A,B.")],
    encoder: Annotated[str, typer.Option(help="What made the training features, such as resnet50_clam or uni.")],
    mpp: Annotated[float, typer.Option(min=0.05, max=50, help="µm per pixel of the training patches.")],
    out: Annotated[Path, typer.Option(help="A new or empty folder.")],
    input_px: Annotated[
        int | None, typer.Option(min=32, max=4096, help="The encoder's. A script must state it.")
    ] = None,
    patch_px: Annotated[int, typer.Option(min=32, max=4096, help="The size at which patches were cut.")] = 256,
    weights: Annotated[Path | None, typer.Option(exists=True, dir_okay=False, help="The encoder's, on disk.")] = None,
    detection: Annotated[bool, typer.Option("--detection", help="It detects its second class.")] = False,
    plugin: PluginOption = None,
) -> None:
    """Turn CLAM checkpoints into a model for score, heatmap and inboxes."""
    from wsi_assets.cli.importing import import_checkpoints
    from wsi_assets.recipes import Tiling

    tiling = Tiling(mpp=mpp, patch_px=patch_px)
    import_checkpoints(
        checkpoints, classes, encoder, tiling, input_px, weights, out, detection=detection, plugins=plugin or ()
    )
