"""Score the files that a user names, and plan the heatmap of a named slide, scan or file."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from wsi_assets.drafts import scratch_folder
from wsi_assets.engine.layout import in_use
from wsi_assets.engine.stage import Output
from wsi_assets.errors import StudyError, suggest
from wsi_assets.operations.opening import open_live_study
from wsi_assets.pipeline.experiment.fold_checkpoint import checkpoints_of
from wsi_assets.pipeline.experiment.heatmap import HeatmapStage, StatedScore, require_class
from wsi_assets.pipeline.experiment.metrics import thresholds_for_heatmaps
from wsi_assets.pipeline.experiment.scope import SelectedSlide
from wsi_assets.pipeline.plan.cohort_files import load_preset
from wsi_assets.pipeline.plan.experiments import bag_file
from wsi_assets.pipeline.scan.scan_score import Prediction
from wsi_assets.pipeline.scan.scope import ScanScope
from wsi_assets.pipeline.shared.predictions import read_thresholds
from wsi_assets.recipes import HeatmapSettings
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.serving.inbox import Inbox
from wsi_assets.serving.inventory import as_it_is_now
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.serving.scorer import NamedFiles
from wsi_assets.slides.resolution import GivenMpp

Heatmap = Output[HeatmapStage]
Predict = Callable[[ScanScope], Prediction]


@contextmanager
def chosen_model(
    path: Path,
    experiment: str | None,
    folder: Path | None,
    preset: str | None,
    source_mpp: float | None,
    version: int | None = None,
) -> Iterator[tuple[NamedFiles, LiveStudy | None]]:
    """Load an experiment's model, which reuses the features in its study's store, or a folder's, with no study."""
    if (experiment is None) == (folder is None):
        raise StudyError("Name one model: --experiment NAME from a study, or --model FOLDER.")
    if folder and version is not None:
        raise StudyError("--version goes with --experiment.")
    if folder:
        with scratch_folder() as store:
            yield NamedFiles(store, ModelFolder.load(folder.resolve()), preset, source_mpp), None
    else:
        study = open_live_study(path)
        can_write = os.access(study.store, os.W_OK)
        with in_use(study.store) if can_write else scratch_folder() as scratch:
            model, stale = study.versions(str(experiment)).meant(study.freshness, version)
            earlier = [score for score in study.scores if score.model == model.identity] if version else []
            store = scratch or study.store
            yield NamedFiles(store, model, preset, source_mpp, study.settings, stale, earlier), study


def plan_heatmap(
    name: str, study: LiveStudy | None, files: NamedFiles, settings: HeatmapSettings, fold: str | None, predict: Predict
) -> Heatmap:
    """`name` is a slide's or scan's id, `cohort/id`, `inbox/id` or a path. Only a path needs no study."""
    if not files.model.sees_image:
        raise StudyError(f"{files.model.experiment} judges by its covariates alone, so it has no heatmap.")
    if files.model.pools_slides:
        raise StudyError(f"{files.model.experiment} sees one row for a whole slide, so it has no heatmap.")
    if study and (slide := _named_slide(study, files.model.experiment, name)):
        return _of_slide(study, files, slide, settings, fold)
    holder = _holder(study, files, name) if study else None
    scan = _as_read_in(*holder, files) if holder else files.scope(Path(name))
    require_class(settings, files.model.classes)
    folds = _chosen_folds(fold, len(files.model.members))
    scan = replace(scan, score=_score_of(scan, holder, files, predict))
    heatmap = scan.heatmap(settings, folds) if scan.slide else scan.bag_map(settings, folds, files.source_mpp)
    if heatmap:
        return heatmap
    raise StudyError("The model was trained on features made elsewhere. Give it a bag made in the same way.")


def heatmap_of_slide(
    study: LiveStudy, name: str, slide: SelectedSlide, settings: HeatmapSettings, folds: list[int] | None = None
) -> HeatmapStage | None:
    """Return the stage by which the experiment `name` draws a cohort's slide, or None if there is nothing to draw."""
    experiment = study.plan.experiment(name)
    points = thresholds_for_heatmaps(experiment)
    if not all(study.freshness.current(output.task) for output in (*checkpoints_of(experiment), points) if output):
        raise StudyError(f"Experiment '{name}' is not up to date, so it has no heatmap. Run `wsi-assets run {name}`.")
    require_class(settings, experiment.recipe.classes)
    stage = HeatmapStage.of(experiment, slide, settings, folds)
    return replace(stage, thresholds=read_thresholds(points.artifact.folder)) if stage and points else stage


def _named_slide(study: LiveStudy, experiment: str, name: str) -> SelectedSlide | None:
    file = Path(name).resolve() if Path(name).exists() else None
    try:
        design = study.plan.design(experiment)
    except StudyError:  # A file or a scan needs no sheet. For any other name, `_holder` meets the fault again.
        return None
    for cohort in (design.cohort, *design.external):
        by_file = (slide_id for slide_id, own in cohort.located.items() if file and own.file.path.resolve() == file)
        if row := cohort.sheet.by_slide.get(next(by_file, name.removeprefix(f"{cohort.name}/"))):
            located, is_external = cohort.located.get(row.slide_id), cohort is not design.cohort
            bag = bag_file(design.read_as[cohort], row.slide_id)
            return SelectedSlide(cohort.name, row, design.target.label(row), is_external, located, {}, bag=bag)
    return None


def _of_slide(
    study: LiveStudy, files: NamedFiles, slide: SelectedSlide, settings: HeatmapSettings, fold: str | None
) -> Heatmap:
    experiment = study.plan.experiment(files.model.experiment)
    stage = heatmap_of_slide(study, experiment.subject, slide, settings, _chosen_folds(fold, len(experiment.folds)))
    if stage is None:
        raise StudyError(f"'{slide.row.slide_id}' has no {'bag' if slide.located else 'file'}.")
    if stage.is_encoded_here:
        return experiment.plan(stage)
    source_mpp = stage.source_mpp or study.settings.cohorts[slide.cohort].source_mpp or files.source_mpp
    return experiment.plan(replace(stage, source_mpp=source_mpp))


def _holder(study: LiveStudy, files: NamedFiles, name: str) -> tuple[Inbox, str] | None:
    """Return the inbox that knows a scan or a file, and its id there."""
    inboxes = sorted(study.inboxes, key=lambda inbox: inbox.settings.experiment != files.model.experiment)
    if Path(name).exists():
        path, path_of = Path(name).resolve(), study.plan.files.path_of
        known = ((inbox, *scan) for inbox in inboxes for scan in inbox.known_files.items())
        return next(((inbox, scan_id) for inbox, scan_id, file in known if path_of(file).resolve() == path), None)
    scan_ids = ((inbox, name.removeprefix(f"{inbox.name}/")) for inbox in inboxes)
    if not (holders := [(inbox, scan_id) for inbox, scan_id in scan_ids if scan_id in inbox.known_files]):
        slides = [row.slide_id for _, row in study.plan.design(files.model.experiment).slides]
        raise StudyError(
            f"'{name}' is neither a file, a scan nor a slide of {files.model.experiment}. {suggest(name, slides)}"
        )
    if len({inbox.known_files[scan_id].fingerprint for inbox, scan_id in holders}) > 1:
        spellings = " or ".join(f"{inbox.name}/{scan_id}" for inbox, scan_id in holders)
        raise StudyError(f"More than one inbox has a scan '{name}'. Name one: {spellings}.")
    return holders[0]


def _score_of(
    scan: ScanScope, holder: tuple[Inbox, str] | None, files: NamedFiles, predict: Predict
) -> StatedScore | None:
    """Return the score for a scan's heatmap to repeat.

    That is the one in its inbox. If that is of another file, version or settings, the scan is scored anew and a note
    says so.
    """
    stale, model = [files.stale] if files.stale else [], scan.model
    notes: list[str] = []
    is_read_alike = not (files.preset or files.source_mpp)
    for inbox in holder[0].with_chains if holder else ():
        score = inbox.present_score(scan.subject)
        if score and (score.model == model.identity or inbox.settings.experiment == model.experiment):
            asked = model.identity, scan.file.fingerprint, inbox.settings_hash(scan.subject)
            if is_read_alike and (score.model, score.fingerprint, score.settings) == asked:
                return inbox.as_it_stands(score).prediction.doubted(stale).stated(*notes)
            said = score.prediction.said
            notes.append(f"This is not its score in the inbox, where version {score.model_version} gave it {said}.")
    return predict(scan).doubted(stale).stated(*notes) if scan.covariates or not scan.model.covariates else None


def _as_read_in(inbox: Inbox, scan_id: str, files: NamedFiles) -> ScanScope:
    """Return the scan as its inbox reads it, apart from what the command's options override."""
    scan = inbox.scope(inbox.arrived(scan_id, as_it_is_now(inbox, scan_id)), files.model)
    slide = scan.slide
    if slide and files.preset:
        slide = replace(slide, segmentation=load_preset(files.preset, Path()))
    if slide and files.source_mpp:
        slide = replace(slide, given_mpp=GivenMpp(fallback=files.source_mpp, settles=True))
    return replace(scan, slide=slide, sampled_for=None)


def _chosen_folds(fold: str | None, count: int) -> list[int] | None:
    if fold not in {None, "all", *map(str, range(count))}:
        raise StudyError(f"--fold is '{fold}'. Give a number from 0 to {count - 1}, or all.")
    return None if fold is None else list(range(count)) if fold == "all" else [int(fold)]
