"""`wsi-assets heatmap` and `export`, which write files for use elsewhere."""

import json
import shutil
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from wsi_assets.cli.printing import progress_bars, say
from wsi_assets.drafts import scratch_folder
from wsi_assets.engine.artifacts import METADATA
from wsi_assets.engine.exporting import copy_into, export_tables, new_folder
from wsi_assets.engine.queries import open_results, read_stamps
from wsi_assets.engine.records import Record, signed
from wsi_assets.engine.stage import AnyOutput
from wsi_assets.engine.workers import Workers
from wsi_assets.errors import Status, StudyError, WsiAssetsError, counted
from wsi_assets.operations.exports import (
    export_model,
    only_encoder,
    require_no_rare_category,
    write_clam_folders,
    write_outlines,
    write_paper,
)
from wsi_assets.operations.named_files import Heatmap, plan_heatmap
from wsi_assets.operations.publishing import catch_up, is_published, write_report
from wsi_assets.pipeline.plan.cohort_files import as_text, slug
from wsi_assets.pipeline.scan.scan_score import Prediction
from wsi_assets.pipeline.scan.scope import ScanScope
from wsi_assets.pipeline.slide.features import FeaturesStage
from wsi_assets.recipes import HeatmapSettings
from wsi_assets.reports.pages import write_standalone_page
from wsi_assets.reports.wording import heatmap_note, read_heatmap
from wsi_assets.scoring import NOTICE
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.serving.scorer import NamedFiles, make_output, needed_plugins, predict


def draw_named(
    slide: str, files: NamedFiles, live: LiveStudy | None, settings: HeatmapSettings, fold: str | None, out: Path | None
) -> None:
    heatmap, experiment = plan_heatmap(slide, live, files, settings, fold, _predict), files.model.experiment
    within = live.settings.folder / "reports" if live else Path()
    folder = out or within / "heatmaps" / _folder_name(heatmap, experiment, settings)
    with progress_bars() as show:
        features = (need for need in heatmap.task.needs if issubclass(need.stage, FeaturesStage))
        _make(features, lambda share: show("features", share, 1))
        _make([heatmap], lambda share: show("heatmap", share, 1))
    usability = heatmap.usability()
    if usability.status != Status.OK:
        raise WsiAssetsError(f"The slide is unusable ({usability.status}). {usability.reason}")
    with scratch_folder() as scratch:
        page = scratch / "page"
        shutil.copytree(heatmap.artifact.folder, page, ignore=shutil.ignore_patterns(METADATA))
        described = read_heatmap(page) | {"experiment": experiment}
        if files.stale and not described.get("warning"):  # It states no score, which would have said so.
            described |= {"doubtful": True, "warning": files.stale}
        (page / "heatmap.json").write_text(json.dumps(described, indent=2), encoding="utf-8")
        write_standalone_page(page, experiment)
        copy_into(page, folder)
    if live and not out and read_stamps(live.settings.folder):
        write_report(live.plan)  # Its front page links to the map.
    drawn, subject = heatmap.metadata().summary, heatmap.inputs.subject
    score, seen = subject.score, ", which trained on this patient" if subject.seen_in_training else ""
    probability = f", with probability {score.confidence:.2f}" if score and score.confidence else ""
    say(
        f"{subject.name}: predicted {drawn['predicted']}{probability}. The map is by folds {drawn['folds']}{seen}. "
        f"It shows {drawn['kind']} for {drawn['shown_class']}, at {100 * drawn['overlap']:g}% overlap by the "
        f"{drawn['method']} method."
    )
    for doubt in filter(None, (described.get("warning"), *described.get("notes", ()))):
        say(doubt)
    if note := heatmap_note(described):
        say(note + (" For the attention itself: --show attention" if drawn["contrary_attention"] else ""))
    say(NOTICE)
    print(folder / "heatmap.png", folder / "index.html", sep="\n")


def _folder_name(heatmap: Heatmap, experiment: str, asked: HeatmapSettings) -> str:
    """A map of a region or of a chosen class lies beside the slide's usual one."""
    parts = [heatmap.inputs.subject.name, experiment, asked.class_name, *(("roi", *asked.roi) if asked.roi else ())]
    return "_".join(slug(str(part)) for part in parts if part is not None)


def _predict(scan: ScanScope) -> Prediction:
    with progress_bars() as show, closing(Workers()) as workers:
        return predict(workers, scan, lambda share: show("features", share, 1))


def _make(outputs: Iterable[AnyOutput], on_progress: Callable[[float], None]) -> None:
    """Use a fresh worker, so that what encoding held is free again for drawing."""
    with closing(Workers()) as workers:
        for output in outputs:
            make_output(workers, output, on_progress)


def export_data(
    study: LiveStudy, target: Path, tables: str | None, features: str | None, encoder: str | None, outlines: str | None
) -> None:
    plan = study.plan
    with new_folder(target) as draft, progress_bars() as show:
        if features:
            written = counted(write_clam_folders(plan, features, encoder, draft, partial(show, "bags")), "bag")
            if plan.encoder(encoder or only_encoder(plan, plan.cohort(features))).space.encoder.max_patches:
                say("These bags are samples of their slides. Only the .h5 files record that, and not the .pt files.")
        elif outlines:
            written = counted(write_outlines(plan.cohort(outlines), draft, partial(show, "outlines")), "outline")
        else:
            _say_if_behind(study)
            with open_results(plan.study.folder) as database:
                written = counted(export_tables(database, draft, as_workbook=tables == "xlsx"), "table")
    _record(study, target, f"Wrote {written} to {target}.")


def _record(study: LiveStudy, target: Path, done: str, model: str | None = None) -> None:
    """Say what is done, and keep that, so that `forget` can name what has left the study."""
    say(done)
    entry = {"action": "export", "subject": as_text(target.resolve()), "detail": as_text(done), "model": model}
    try:
        Record(study.store, "audit").append(signed() | entry)
    except OSError as error:
        say(f"The study's audit log cannot be written ({error.strerror}), so it does not know of this export.")
    with suppress(WsiAssetsError, OSError):  # The next command tries again, and says why.
        catch_up(study.plan)


def _say_if_behind(study: LiveStudy) -> None:
    with suppress(StudyError):  # The tables of a study that is broken now can still be had.
        if is_published(study) or not read_stamps(study.settings.folder):
            return
    say("The study has changed since these tables were written. `wsi-assets run` renews them.")


def export_paper(study: LiveStudy, name: str, target: Path) -> None:
    with new_folder(target) as draft:
        is_figure = [bool(exhibit.figure) for exhibit in write_paper(study, name, draft)]
    figures, tables = counted(is_figure.count(True), "figure"), counted(is_figure.count(False), "table")
    _record(study, target, f"Wrote the methods, the results, {figures} and {tables} to {target}.")
    within = target / "experiments" / "*" if name in study.settings.sweeps else target
    say(f"{within / 'tripod_ai.md'} lists what is left for you to write.")


def export_experiment(study: LiveStudy, name: str, version: int | None, target: Path) -> None:
    model, stale = (versions := study.versions(name)).meant(study.freshness, version)
    if stale and not versions.was_trained_by_earlier_release(study.freshness):  # Whoever gets it could not know.
        raise StudyError(f"{stale} Or choose a deployed version with --version.")
    require_no_rare_category(model, study.plan.cohort(study.settings.experiments[name].cohort).sheet.rows)
    for note in export_model(model, target):
        say(note)
    _record(study, target, f"Wrote version {model.version} of {name} to {target}.", model.identity)
    say(f"Use it with `wsi-assets score FILE --model {target}`.")
    for plugin in needed_plugins(model):
        source = plugin.origin.name if plugin.origin else "FILE"
        is_installed = plugin.origin and plugin.origin.folder is None
        how = f"install the package of {source}" if is_installed else f"add --plugin {source}"
        say(f"It needs the {plugin}, whose code is not in the folder. Where it is used, {how}.")
    if stale:
        say(stale)
    elif version is None and versions.history.by_hand and versions.awaits_deployment(study.freshness):
        say(f"{name} has been retrained since. To export that model, first run `wsi-assets deploy {name}`.")
