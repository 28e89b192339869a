"""The commands that show results."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from wsi_assets.cli.commands.options import (
    CsvOption,
    ExperimentOption,
    ModelOption,
    MppOption,
    PluginOption,
    PresetOption,
    StudyOption,
)
from wsi_assets.cli.printing import print_answer


def view(
    context: typer.Context,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port, on loopback.")] = 3001,
    study: StudyOption = None,
) -> None:
    """Serve the slide viewer and the review queue."""
    from wsi_assets.cli.servers import serve_viewer

    serve_viewer(study or context.obj, port)


def report(context: typer.Context, study: StudyOption = None) -> None:
    """Write the HTML report, a folder that works offline."""
    from wsi_assets.cli.running import report_study

    raise typer.Exit(report_study(study or context.obj))


def sql(
    context: typer.Context,
    query: Annotated[str, typer.Argument(help="SQL, or the name of a ready query such as leaderboard.")],
    csv: CsvOption = False,
    study: StudyOption = None,
) -> None:
    """Ask the results a question."""
    from wsi_assets.operations.results import results_folder
    from wsi_assets.store.queries import ask

    print_answer(*ask(results_folder(study or context.obj), query), csv=csv)


def heatmap(
    context: typer.Context,
    slide: Annotated[str, typer.Argument(help="A slide id, a scan id or a file.")],
    experiment: ExperimentOption = None,
    model: ModelOption = None,
    overlap: Annotated[
        float, typer.Option(min=0, max=0.95, help="Of neighbouring windows. 0 encodes nothing new.")
    ] = 0.5,
    class_name: Annotated[str | None, typer.Option("--class", help="Default: the predicted class.")] = None,
    fold: Annotated[str | None, typer.Option(help="A number, or all. Default: those that did not train on it.")] = None,
    roi: Annotated[str | None, typer.Option(help="Draw only x,y,width,height, in level-0 pixels.")] = None,
    method: Annotated[Literal["auto", "shared", "exact"], typer.Option(help="How windows are encoded.")] = "auto",
    show: Annotated[Literal["auto", "attention", "probability"], typer.Option(help="What the colours mean.")] = "auto",
    smooth: Annotated[bool, typer.Option("--smooth", help="Blur the map.")] = False,
    threshold: Annotated[float | None, typer.Option(min=0, max=1, help="Colour only what reaches this.")] = None,
    top: Annotated[int, typer.Option(min=0, max=1000, help="How many top and bottom patches to save.")] = 15,
    out: Annotated[Path | None, typer.Option(help="The folder to write. Default: in reports/heatmaps.")] = None,
    preset: PresetOption = None,
    source_mpp: MppOption = None,
    plugin: PluginOption = None,
    study: StudyOption = None,
) -> None:
    """Show where on a slide its prediction came from."""
    from wsi_assets.cli.heatmaps import draw_named, parse_roi
    from wsi_assets.plugins.finding import Plugins
    from wsi_assets.recipes import HeatmapSettings

    Plugins(plugin or ())
    settings = HeatmapSettings(
        overlap=overlap,
        class_name=class_name,
        roi=parse_roi(roi),
        method=method,
        show=show,
        smooth=smooth,
        threshold=threshold,
        top=top,
    )
    draw_named(
        slide,
        study or context.obj,
        experiment,
        model,
        settings,
        fold=fold,
        preset=preset,
        source_mpp=source_mpp,
        out=out,
    )


def export(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    experiment: Annotated[str | None, typer.Option(help="Write this model, to work without its study.")] = None,
    version: Annotated[int | None, typer.Option(help="Of that model. Default: the one that score uses.")] = None,
    tables: Annotated[Literal["csv", "xlsx"] | None, typer.Option(help="Write every table of the results.")] = None,
    features: Annotated[str | None, typer.Option(metavar="COHORT", help="Write its bags as CLAM's folders.")] = None,
    encoder: Annotated[str | None, typer.Option(help="Of those bags, if the cohort has several.")] = None,
    outlines: Annotated[str | None, typer.Option(metavar="COHORT", help="Write its masks as QuPath GeoJSON.")] = None,
    paper: Annotated[bool, typer.Option("--paper", help="Write that experiment's figures and methods.")] = False,
    study: StudyOption = None,
) -> None:
    """Write a model, a paper, the tables, features or tissue outlines for use elsewhere."""
    from wsi_assets.cli.exporting import export_chosen

    export_chosen(study or context.obj, folder, experiment, version, tables, features, encoder, outlines, paper=paper)
