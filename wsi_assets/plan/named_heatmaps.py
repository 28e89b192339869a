"""The tasks for the heatmap of a slide, scan or file that a user names."""

from pathlib import Path

from wsi_assets.errors import StudyError, suggest
from wsi_assets.plan.heatmaps import heatmap_task
from wsi_assets.plan.named_files import NamedFiles
from wsi_assets.plan.scans import as_text, bag_map_order, encoding_for, heatmap_order
from wsi_assets.plan.study import Plan
from wsi_assets.recipes import HeatmapSettings
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.slides.files import without_suffix
from wsi_assets.stages.orders import BagMapOrder, HeatmapOrder
from wsi_assets.stages.task import Task


def chosen_folds(fold: str | None, count: int) -> list[int] | None:
    if fold not in {None, "all", *map(str, range(count))}:
        raise StudyError(f"--fold is '{fold}'. Give a number from 0 to {count - 1}, or all.")
    return None if fold is None else list(range(count)) if fold == "all" else [int(fold)]


def slide_tasks(
    plan: Plan, experiment: str, slide: str, settings: HeatmapSettings, fold: str | None, source_mpp: float | None
) -> list[Task] | None:
    """Return the tasks for a slide of the experiment, named by its id, `cohort/id` or its file. Else None."""
    views = plan.views(experiment)
    file = Path(slide).resolve() if Path(slide).exists() else None
    for cohort in (views.design.cohort, *views.design.external):
        by_file = (name for name, found in cohort.found.items() if file and found.file.path.resolve() == file)
        slide_id = next(by_file, slide.removeprefix(f"{cohort.name}/"))
        if slide_id in cohort.sheet.by_slide:
            if not all(task.artifact.record() for task in views.experiment.checkpoints):
                raise StudyError(f"Experiment '{experiment}' is not up to date. Run `wsi-assets run {experiment}`.")
            folds = chosen_folds(fold, len(views.design.parts))
            return views.drawing_tasks(cohort, slide_id, settings, folds, source_mpp)
    if file is None and not any(scanned_file(plan, slide)):
        known = [row.slide_id for _, row in views.design.slides]
        raise StudyError(f"'{slide}' is neither a file, a scan nor a slide of {experiment}. {suggest(slide, known)}")
    return None


def scanned_file(plan: Plan, scan_id: str) -> list[tuple[Path, NamedFiles]]:
    """Return the inbox files with this id, each with its inbox's settings."""
    return [
        (Path(seen.path), NamedFiles(plan.store, inbox.settings.preset, inbox.settings.source_mpp, plan.study.folder))
        for inbox in plan.inboxes
        if (seen := inbox.fingerprints().known.get(scan_id.removeprefix(f"{inbox.name}/")))
    ]


def file_tasks(
    files: NamedFiles, path: Path, model: ModelFolder, settings: HeatmapSettings, fold: str | None
) -> list[Task]:
    scan = files.scan(path)
    given, tasks = encoding_for(scan, model)
    name = as_text(without_suffix(path.absolute().name))
    folds = chosen_folds(fold, len(model.members))
    order: HeatmapOrder | BagMapOrder | None = (
        heatmap_order(scan, given, model, settings, name=name, folds=folds)
        if scan.slide
        else bag_map_order(scan.file, model, settings, name=name, folds=folds, source_mpp=files.source_mpp)
    )
    if order is None:
        raise StudyError("The model was trained on features made elsewhere. Give it a bag made in the same way.")
    return [*tasks, heatmap_task(files.place(path), order, model.classes)]
