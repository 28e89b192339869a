"""`wsi-assets export`."""

from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

from wsi_assets.cli.printing import progress_bars, say
from wsi_assets.errors import StudyError
from wsi_assets.operations.exports import export_model, only_encoder, write_clam_folders, write_outlines
from wsi_assets.operations.needed_plugins import needed_plugins
from wsi_assets.operations.opening import opened
from wsi_assets.operations.publishing import is_published
from wsi_assets.operations.results import results_folder
from wsi_assets.plan.study import Plan
from wsi_assets.plurals import counted
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.store.folders import new_folder
from wsi_assets.store.queries import open_results
from wsi_assets.store.spreadsheets import write_csv_files, write_workbook
from wsi_assets.store.stamps import read_stamps


def export_chosen(
    study: Path,
    target: Path,
    experiment: str | None,
    version: int | None,
    tables: str | None,
    features: str | None,
    encoder: str | None,
    outlines: str | None,
    *,
    paper: bool = False,
) -> None:
    if paper and (not experiment or version is not None):
        raise StudyError("--paper needs --experiment, and takes no --version: it describes the latest training.")
    if sum(map(bool, (experiment, tables, features, outlines))) != 1:
        raise StudyError("Name one thing to export: --experiment, --tables, --features or --outlines.")
    if (version is not None and not experiment) or (encoder and not features):
        raise StudyError("--version goes with --experiment, and --encoder with --features.")
    plan = (live := opened(results_folder(study), only_looking=True)).plan
    if experiment and paper:
        _export_paper(plan, experiment, target)
        return
    if experiment:
        _export_experiment(live, experiment, version, target)
        return
    with new_folder(target) as draft, progress_bars() as show:
        if features:
            written = counted(write_clam_folders(plan, features, encoder, draft, partial(show, "bags")), "bag")
            if plan.encoder(encoder or only_encoder(plan, plan.cohort(features))).space.encoder.max_patches:
                say("These bags are samples of their slides. Only the .h5 files record that, and not the .pt files.")
        elif outlines:
            written = counted(write_outlines(plan.cohort(outlines), draft, partial(show, "outlines")), "outline")
        else:
            _say_if_behind(live)
            with open_results(plan.study.folder) as database:
                count = (
                    write_csv_files(database, draft)
                    if tables == "csv"
                    else write_workbook(database, draft / "results.xlsx")
                )
            written = counted(count, "table")
    say(f"Wrote {written} to {target}.")


def _say_if_behind(study: LiveStudy) -> None:
    with suppress(StudyError):  # The tables of a study that is broken now can still be had.
        if is_published(study) or not read_stamps(study.settings.folder):
            return
    say("The study has changed since these tables were written. `wsi-assets run` renews them.")


def _export_paper(plan: Plan, name: str, target: Path) -> None:
    from wsi_assets.operations.paper import write_paper  # Matplotlib is slow to import.

    with new_folder(target) as draft:
        kinds = Counter(Path(exhibit.stem).parent.name for exhibit in write_paper(plan, name, draft))
    figures, tables = counted(kinds["figures"], "figure"), counted(kinds["tables"], "table")
    say(f"Wrote the methods, the results, {figures} and {tables} to {target}.")
    say(f"{target / 'tripod_ai.md'} lists what is left for you to write.")


def _export_experiment(study: LiveStudy, name: str, version: int | None, target: Path) -> None:
    model, stale = (versions := study.versions(name)).meant(study.freshness, version)
    if stale and not versions.was_trained_by_earlier_release(study.freshness):  # Whoever gets it could not know.
        raise StudyError(f"{stale} Or choose a deployed version with --version.")
    for note in export_model(model, target):
        say(note)
    say(f"Wrote version {model.version} of {name} to {target}. Use it with `wsi-assets score FILE --model {target}`.")
    for plugin in needed_plugins(model):
        source = plugin.origin.name if plugin.origin else "FILE"
        is_installed = plugin.origin and plugin.origin.folder is None
        how = f"install the package of {source}" if is_installed else f"add --plugin {source}"
        say(f"It needs the {plugin}, whose code is not in the folder. Where it is used, {how}.")
    if stale:
        say(stale)
    elif version is None and versions.history.by_hand and versions.awaits_deployment(study.freshness):
        say(f"{name} has been retrained since. To export that model, first run `wsi-assets deploy {name}`.")
