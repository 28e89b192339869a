"""The commands that bring a study up to date, and look after it."""

from typing import Annotated

import typer

from wsi_assets.cli.commands.options import (
    ReasonOption,
    StrictOption,
    StudyOption,
)


def run(
    context: typer.Context,
    names: Annotated[
        list[str] | None,
        typer.Argument(help="Cohorts, sweeps, experiments or inboxes. With --redo, slides, scans and folds too."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would run, and why.")] = False,
    redo: Annotated[str | None, typer.Option(metavar="ASSET", help="Make it again, although it is stored.")] = None,
    strict: StrictOption = False,
    study: StudyOption = None,
) -> None:
    """Bring the study up to date."""
    if dry_run:
        from wsi_assets.cli.status import print_dry_run

        return print_dry_run(study or context.obj, names or [], redo)
    from wsi_assets.cli.running import run_study

    raise typer.Exit(run_study(study or context.obj, names or [], strict=strict, redo=redo))


def status(context: typer.Context, study: StudyOption = None) -> None:
    """Say what is done, stale or failed, and why."""
    from wsi_assets.cli.status import print_status

    print_status(study or context.obj)


def ui(
    context: typer.Context,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port, on loopback.")] = 3000,
    viewer_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="The slide viewer's. Default: 3001, or else any free one.")
    ] = None,
    study: StudyOption = None,
) -> None:
    """Serve Dagster's UI and sensors, and the slide viewer."""
    from wsi_assets.cli.servers import serve_ui

    serve_ui(study or context.obj, port, viewer_port)


def doctor(
    context: typer.Context,
    salvage: Annotated[bool, typer.Option("--salvage", help="Keep what can be read of a damaged record.")] = False,
    study: StudyOption = None,
) -> None:
    """Check the study, libraries, device, weights, slides and disk, and estimate the next run."""
    from wsi_assets.cli.doctor import examine
    from wsi_assets.cli.salvaging import salvage_records

    if salvage:
        return salvage_records(study or context.obj)
    raise typer.Exit(examine(study or context.obj))


def clean(
    context: typer.Context,
    yes: Annotated[bool, typer.Option("--yes", help="Remove without asking.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show it.")] = False,
    reason: ReasonOption = None,
    study: StudyOption = None,
) -> None:
    """Show, and then remove, what no current result, deployed version or score needs."""
    from wsi_assets.cli.cleaning import clean_study

    clean_study(study or context.obj, yes=yes, dry_run=dry_run, reason=reason)
