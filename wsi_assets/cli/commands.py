"""The commands and their options. Each imports its work only when it is called, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from wsi_assets.cli.printing import print_answer, say
from wsi_assets.errors import StudyError

HERE = Path()
StudyOption = Annotated[Path, typer.Option("--study", help="The study's folder.")]
ExperimentOption = Annotated[str | None, typer.Option("--experiment", help="Use this experiment's deployed model.")]
ModelOption = Annotated[Path | None, typer.Option("--model", help="Use an exported model. Needs no study.")]
PresetOption = Annotated[str | None, typer.Option(help="How to find tissue. Default: as the model's own slides.")]
MppOption = Annotated[float | None, typer.Option(min=0.05, max=50, help="µm/px, if absent or contradicted.")]
StrictOption = Annotated[bool, typer.Option("--strict", help="Exit with 1 if any slide is unusable.")]
ReasonOption = Annotated[str | None, typer.Option(help="Why, for audit_log.")]
PluginOption = Annotated[
    list[str] | None, typer.Option(metavar="FILE", help="A file or module that holds a plug-in. Repeat it for several.")
]
CsvOption = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
_FIRST_NEEDED = (
    "wsi_assets.engine.workers",
    "wsi_assets.pipeline.slide.cohort_manifest",
    "wsi_assets.encoders.feeding",
)
"""A worker imports these while `run` loads and plans."""
_STARTING, _RUNNING, _RESULTS, _MODELS = "Getting started", "Running a study", "Results", "Using a model"

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"wsi-assets {version('wsi-assets')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    context: typer.Context,
    study: StudyOption = HERE,
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """From whole-slide images to cross-validated models and scores. For research only: not a diagnosis."""
    context.default_map = {str(context.invoked_subcommand): {"study": study}}


@app.command(rich_help_panel=_STARTING)
def demo(folder: Annotated[Path, typer.Argument(help="Where to make the study.")] = Path("demo")) -> None:
    """Make a study of synthetic slides, run it and show the results."""
    from wsi_assets.cli.demo import run_demo

    raise typer.Exit(run_demo(folder))


@app.command(rich_help_panel=_STARTING)
def init(study: StudyOption = HERE) -> None:
    """Write a commented study.toml to start from."""
    from wsi_assets.cli.starting import write_template

    say(f"Wrote {write_template(study)}. Edit it, then try `wsi-assets run --dry-run`.")


@app.command("list", rich_help_panel=_STARTING)
def list_(
    kind: Annotated[
        Literal["models", "encoders", "presets", "queries"] | None, typer.Argument(help="Default: all four.")
    ] = None,
    plugin: PluginOption = None,
    csv: CsvOption = False,
    study: StudyOption = HERE,
) -> None:
    """Name the models, encoders, presets and ready queries, plug-ins included. Needs no study."""
    from wsi_assets.cli.starting import print_choices

    raise typer.Exit(print_choices(study, kind, plugin or (), csv=csv))


@app.command(rich_help_panel=_RUNNING)
def run(
    names: Annotated[
        list[str] | None,
        typer.Argument(help="Cohorts, sweeps, experiments or inboxes. With --redo, slides, scans and folds too."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would run, and why.")] = False,
    redo: Annotated[str | None, typer.Option(metavar="ASSET", help="Make it again, although it is stored.")] = None,
    strict: StrictOption = False,
    study: StudyOption = HERE,
) -> None:
    """Bring the study up to date."""
    if dry_run:
        from wsi_assets.cli.running import print_dry_run

        return print_dry_run(study, names or [], redo)
    from wsi_assets.cli.idling import Receipt

    code = None if redo else Receipt(study, names or []).repeat(strict=strict)
    if code is None:
        from wsi_assets.engine.pools import start_ahead

        with start_ahead(_FIRST_NEEDED):
            from wsi_assets.cli.running import run_study

            code = run_study(study, names or [], strict=strict, redo=redo)
    raise typer.Exit(code)


@app.command(rich_help_panel=_RUNNING)
def status(study: StudyOption = HERE) -> None:
    """Say what is done, stale or failed, and why."""
    from wsi_assets.cli.running import print_status

    print_status(study)


@app.command(rich_help_panel=_RUNNING)
def ui(
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port, on loopback.")] = 3000,
    viewer_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="The slide viewer's. Default: 3001, or else any free one.")
    ] = None,
    systemd: Annotated[bool, typer.Option("--systemd", help="Only print a systemd unit that runs this.")] = False,
    study: StudyOption = HERE,
) -> None:
    """Serve Dagster's UI and sensors, and the slide viewer."""
    from wsi_assets.cli.servers import print_unit, serve_ui

    (print_unit if systemd else serve_ui)(study, port, viewer_port)


@app.command(rich_help_panel=_RUNNING)
def doctor(
    salvage: Annotated[bool, typer.Option("--salvage", help="Keep what can be read of a damaged record.")] = False,
    study: StudyOption = HERE,
) -> None:
    """Check the study, libraries, device, weights, slides and disk."""
    from wsi_assets.cli.upkeep import examine, salvage_records

    if salvage:
        return salvage_records(study)
    raise typer.Exit(examine(study))


@app.command(rich_help_panel=_RUNNING)
def clean(
    yes: Annotated[bool, typer.Option("--yes", help="Remove without asking.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show it.")] = False,
    reason: ReasonOption = None,
    study: StudyOption = HERE,
) -> None:
    """Show, and then remove, what no current result, deployed version or score needs."""
    from wsi_assets.cli.upkeep import clean_study

    clean_study(study, yes=yes, dry_run=dry_run, reason=reason)


@app.command(rich_help_panel=_RUNNING)
def forget(
    case_id: Annotated[str, typer.Argument(help="The patient, as the results spell them.")],
    reason: Annotated[str, typer.Option(help="Why, for audit_log.")],
    yes: Annotated[bool, typer.Option("--yes", help="Erase without asking.")] = False,
    study: StudyOption = HERE,
) -> None:
    """Show, and then erase, all that was derived from a patient who has withdrawn."""
    from wsi_assets.cli.forgetting import forget_patient

    forget_patient(study, case_id, reason, yes=yes)


@app.command(rich_help_panel=_RESULTS)
def view(
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port, on loopback.")] = 3001,
    study: StudyOption = HERE,
) -> None:
    """Serve the slide viewer and the review queue."""
    from wsi_assets.cli.servers import serve_viewer

    serve_viewer(study, port)


@app.command(rich_help_panel=_RESULTS)
def report(study: StudyOption = HERE) -> None:
    """Write the HTML report, a folder that works offline."""
    from wsi_assets.cli.running import report_study

    raise typer.Exit(report_study(study))


@app.command(rich_help_panel=_RESULTS)
def sql(
    query: Annotated[str, typer.Argument(help="SQL, or the name of a ready query such as leaderboard.")],
    csv: CsvOption = False,
    study: StudyOption = HERE,
) -> None:
    """Ask the results a question."""
    from wsi_assets.engine.queries import ask
    from wsi_assets.operations.results import results_folder

    print_answer(*ask(results_folder(study), query), csv=csv)


@app.command(rich_help_panel=_RESULTS)
def similar(
    slide: Annotated[str, typer.Argument(help="A slide id or a scan id.")],
    top: Annotated[int, typer.Option(min=1, help="How many to list.")] = 10,
    csv: CsvOption = False,
    study: StudyOption = HERE,
) -> None:
    """List the slides and scans that are most like this one."""
    from wsi_assets.cli.similar import print_similar

    print_similar(study, slide, top, csv=csv)


@app.command(rich_help_panel=_RESULTS)
def heatmap(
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
    study: StudyOption = HERE,
) -> None:
    """Show where on a slide its prediction came from."""
    from wsi_assets.cli.exporting import draw_named
    from wsi_assets.operations.named_files import chosen_model
    from wsi_assets.plugins.finding import Plugins
    from wsi_assets.recipes import HeatmapSettings

    Plugins(plugin or ())
    settings = HeatmapSettings(
        overlap=overlap,
        class_name=class_name,
        roi=_region(roi) if roi else None,
        method=method,
        show=show,
        smooth=smooth,
        least_shown=threshold,
        top=top,
    )
    with chosen_model(study, experiment, model, preset, source_mpp) as (files, live):
        draw_named(slide, files, live, settings, fold, out)


def _region(text: str) -> tuple[int, int, int, int]:
    try:
        x, y, width, height = map(int, text.split(","))
    except ValueError:
        raise StudyError(f"--roi is '{text}'. Give x,y,width,height in level-0 pixels, as in 0,0,4000,3000.") from None
    return x, y, width, height


@app.command(rich_help_panel=_RESULTS)
def export(
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    experiment: Annotated[str | None, typer.Option(help="Write this model, to work without its study.")] = None,
    version: Annotated[int | None, typer.Option(help="Of that model. Default: the one that score uses.")] = None,
    tables: Annotated[Literal["csv", "xlsx"] | None, typer.Option(help="Write every table of the results.")] = None,
    features: Annotated[str | None, typer.Option(metavar="COHORT", help="Write its bags as CLAM's folders.")] = None,
    encoder: Annotated[str | None, typer.Option(help="Of those bags, if the cohort has several.")] = None,
    outlines: Annotated[str | None, typer.Option(metavar="COHORT", help="Write its masks as QuPath GeoJSON.")] = None,
    paper: Annotated[bool, typer.Option("--paper", help="Write that experiment's or sweep's paper.")] = False,
    study: StudyOption = HERE,
) -> None:
    """Write a model, a paper, the tables, features or tissue outlines for use elsewhere."""
    from wsi_assets.cli.exporting import export_data, export_experiment, export_paper
    from wsi_assets.operations.opening import open_live_study
    from wsi_assets.operations.results import results_folder

    if paper and (not experiment or version is not None):
        raise StudyError("--paper needs --experiment, and takes no --version: it describes the latest training.")
    if sum(map(bool, (experiment, tables, features, outlines))) != 1:
        raise StudyError("Name one thing to export: --experiment, --tables, --features or --outlines.")
    if (version is not None and not experiment) or (encoder and not features):
        raise StudyError("--version goes with --experiment, and --encoder with --features.")
    live = open_live_study(results_folder(study), only_looking=True)
    if not experiment:
        export_data(live, folder, tables, features, encoder, outlines)
    elif paper:
        export_paper(live, experiment, folder)
    else:
        export_experiment(live, experiment, version, folder)


@app.command(rich_help_panel=_MODELS)
def score(
    files: Annotated[
        list[Path], typer.Argument(help="Slides, photographs, folders that are one slide, bags, or folders of bags.")
    ],
    experiment: ExperimentOption = None,
    version: Annotated[
        int | None, typer.Option(help="Use this version, and read a file as it was read for that one's score.")
    ] = None,
    model: ModelOption = None,
    preset: PresetOption = None,
    source_mpp: MppOption = None,
    covariates: Annotated[Path | None, typer.Option(help="A sheet of scan_id and the model's covariates.")] = None,
    plugin: PluginOption = None,
    csv: CsvOption = False,
    strict: StrictOption = False,
    study: StudyOption = HERE,
) -> None:
    """Score files now, and say how far to trust each score."""
    from wsi_assets.cli.models import score_files
    from wsi_assets.operations.named_files import chosen_model
    from wsi_assets.plugins.finding import Plugins

    Plugins(plugin or ())
    with chosen_model(study, experiment, model, preset, source_mpp, version) as (named, _):
        code = score_files(named, files, covariates, csv=csv, strict=strict)
    raise typer.Exit(code)


@app.command(rich_help_panel=_MODELS)
def deploy(
    name: Annotated[str, typer.Argument(help="The experiment.")],
    version: Annotated[int | None, typer.Option(help="Go back to this version.")] = None,
    reason: ReasonOption = None,
    study: StudyOption = HERE,
) -> None:
    """Make an experiment's latest training the version that inboxes, score, heatmap and export keep to."""
    from wsi_assets.cli.models import deploy_experiment

    deploy_experiment(study, name, version, reason)


@app.command(rich_help_panel=_MODELS)
def accept(
    inbox: Annotated[str, typer.Argument(help="The inbox.")], reason: ReasonOption = None, study: StudyOption = HERE
) -> None:
    """Take an inbox's latest scans as its baseline, so that only a further change is a shift."""
    from wsi_assets.cli.models import accept_inbox

    accept_inbox(study, inbox, reason)


@app.command(rich_help_panel=_MODELS)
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
