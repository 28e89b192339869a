"""The `wsi-assets` program: which commands it has, and how an error ends it."""

import atexit
import gc
import io
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from wsi_assets.cli.commands import (
    StudyOption,
    clean,
    demo,
    deploy,
    doctor,
    export,
    heatmap,
    import_model,
    init,
    list_,
    report,
    run,
    score,
    sql,
    status,
    ui,
    view,
)
from wsi_assets.cli.printing import complain
from wsi_assets.errors import StudyError, WsiAssetsError, describe, is_full_disk

_COMMANDS: dict[str, list[Callable[..., None]]] = {
    "Getting started": [demo, init, list_],
    "Running a study": [run, status, ui, doctor, clean],
    "Results": [view, report, sql, heatmap, export],
    "Using a model": [score, deploy, import_model],
}

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for _heading, _commands in _COMMANDS.items():
    for _command in _commands:
        app.command(_command.__name__.rstrip("_").replace("_", "-"), rich_help_panel=_heading)(_command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"wsi-assets {version('wsi-assets')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    context: typer.Context,
    folder: StudyOption = None,
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """From whole-slide images to cross-validated models and scores. For research only: not a diagnosis."""
    context.obj = folder or Path()


def main() -> None:
    gc.set_threshold(500_000)  # A large plan is many small objects, none of them garbage.
    atexit.register(gc.freeze)  # Nor need they be freed one by one at the end.
    if isinstance(sys.stdout, io.TextIOWrapper):  # Under cron it may not take every letter of a slide's id.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="wsi-assets")
    except Exception as error:
        if not (isinstance(error, WsiAssetsError | OSError) or is_full_disk(error)):
            raise
        complain(f"Error: {describe(error)}")
        sys.exit(2 if isinstance(error, StudyError) else 1)
