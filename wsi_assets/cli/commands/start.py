"""The commands that come before a study."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from wsi_assets.cli.commands.options import (
    CsvOption,
    PluginOption,
    StudyOption,
)
from wsi_assets.cli.printing import say


def demo(folder: Annotated[Path, typer.Argument(help="Where to make the study.")] = Path("demo")) -> None:
    """Make a study of synthetic slides, run it and show the results."""
    from wsi_assets.cli.demo.running import run_demo

    raise typer.Exit(run_demo(folder))


def init(context: typer.Context, study: StudyOption = None) -> None:
    """Write a commented study.toml to start from."""
    from wsi_assets.cli.starting import write_template

    say(f"Wrote {write_template(study or context.obj)}. Edit it, then try `wsi-assets run --dry-run`.")


def list_(
    context: typer.Context,
    kind: Annotated[
        Literal["models", "encoders", "presets", "queries"] | None, typer.Argument(help="Default: all four.")
    ] = None,
    plugin: PluginOption = None,
    csv: CsvOption = False,
    study: StudyOption = None,
) -> None:
    """Name the models, encoders, presets and ready queries, plug-ins included. Needs no study."""
    from wsi_assets.cli.listing import print_choices

    raise typer.Exit(print_choices(study or context.obj, kind, plugin or (), csv=csv))
