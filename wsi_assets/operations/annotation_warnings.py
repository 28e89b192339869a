"""What is in doubt about a cohort's outlines and annotations."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from wsi_assets.doubts import Doubt
from wsi_assets.errors import some_of, suggest
from wsi_assets.heatmaps.drawn_classes import is_among, mixed_slides
from wsi_assets.operations.study_warning import StudyWarning
from wsi_assets.plan.annotation_files import files_by_slide, slide_of
from wsi_assets.plan.cohorts import CohortPlan
from wsi_assets.plan.names import as_text
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.stages.experiment.annotation_metrics import AnnotationMetricsStage
from wsi_assets.stages.slide.tissue_mask import TissueMaskStage
from wsi_assets.stages.sources import SourceFile
from wsi_assets.stages.task import Task

_OF_OTHER_VIEWERS = {".ndpa", ".qpdata", ".annotations", ".roi", ".zip", ".gz"}
_LEFT_BY_WINDOWS = {"thumbs.db", "desktop.ini"}
_UNUSED = {
    "unsupported": "It is not used: only QuPath's .geojson and ASAP's .xml are read. Convert it, or move it away.",
    "unmatched": "It is not used: it is named after no slide of the sheet. Rename it, or move it away.",
    "ambiguous": "It is not used: its slide has another file in that folder. Keep one.",
    "unopened": "It is not used: it cannot be opened. Correct its permissions or its link.",
}


def annotation_warnings(study: LiveStudy, cohort: CohortPlan, tasks: Sequence[Task]) -> Iterator[StudyWarning]:
    settings = cohort.settings
    if settings.outlines:
        yield from _of_files(study, cohort, "outline", settings.outlines, cohort.outlines.values())
        masks = [slide.output(TissueMaskStage.of).task for slide in cohort.slides if slide.outline]
        yield from _of_classes(study, cohort, "outline", settings.outline_classes, masks)
    if settings.annotations:
        used = [file for own in cohort.annotations.values() for file in own.values()]
        for folder in settings.annotations.values():
            yield from _of_files(study, cohort, "annotation", folder, used)
        files = {id(file) for file in used}
        compared = [
            task
            for task in tasks
            if isinstance(task.stage, AnnotationMetricsStage) and not files.isdisjoint(map(id, task.files))
        ]
        yield from _of_classes(study, cohort, "annotation", settings.annotation_classes, compared)


def _of_files(
    study: LiveStudy, cohort: CohortPlan, key: str, folder: Path, used: Collection[SourceFile]
) -> Iterator[StudyWarning]:
    name = cohort.name
    if away := [file.path.name for file in used if file.path.is_relative_to(folder) and not file.path.exists()]:
        message = f"All its {key}s are unreachable, and still count: {some_of(away)}. To drop them, remove `{key}s`."
        yield StudyWarning(name, Doubt.of(f"unreachable_{key}s"), name, message, is_of_file=False)
    for path, fault in _unused(study, cohort, folder, {file.path for file in used}):
        subject = as_text(study.plan.files.relative(path))
        yield StudyWarning(subject, Doubt.of(f"{fault}_{key}"), name, _UNUSED[fault], is_of_file=False)


def _unused(study: LiveStudy, cohort: CohortPlan, folder: Path, used: Collection[Path]) -> Iterator[tuple[Path, str]]:
    slides = {
        row.slide_id.removeprefix(other.settings.id_prefix)
        for other in study.plan.cohorts
        if folder in (other.settings.outlines, *other.settings.annotations.values())
        for row in other.sheet.rows
    }
    for name, paths in files_by_slide(folder).items():
        fault = "unmatched" if name not in slides else "ambiguous" if len(paths) > 1 else "unopened"
        yield from ((path, fault) for path in paths if fault == "unmatched" or path not in used)
    # Among slides, a picture is no drawing. In a folder of its own, it may be a mask.
    holds_slides = any(located.file.path.is_relative_to(folder) for located in cohort.located.values())
    for path in _visible_files(folder):
        if not slide_of(path) and (not holds_slides or path.suffix.lower() in _OF_OTHER_VIEWERS):
            yield path, "unsupported"


def _visible_files(root: Path) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        shown = (name for name in sorted(names) if not name.startswith(".") and name.lower() not in _LEFT_BY_WINDOWS)
        yield from (Path(folder, name) for name in shown)


def _of_classes(
    study: LiveStudy, cohort: CohortPlan, key: str, wanted: Collection[str], tasks: Sequence[Task]
) -> Iterator[StudyWarning]:
    """Warn of mixed or absent drawn classes. All slides are compared, since each may hold a single, different class."""
    drawn: dict[str, set[str]] = {}
    targets: set[str] = set()
    for task in tasks:
        if stored := study.freshness.current(task):
            drawn.setdefault(task.subject, set()).update(stored.summary.get("drawn_classes") or ())
        if isinstance(task.stage, AnnotationMetricsStage):
            targets.update(task.stage.class_of_value)
    if not wanted:
        message = (
            f"The {key}s mix classes, and all of these count: {some_of(_classes(drawn), 24)}. "
            f"Choose among them with {key}_classes."
        )
        for slide_id in mixed_slides(drawn, alike=targets):
            yield StudyWarning(slide_id, Doubt.of(f"mixed_{key}_classes"), cohort.name, message)
    elif (names := _classes(drawn)) and all(map(study.freshness.current, tasks)):
        for absent in (one for one in wanted if not any(is_among(name, [one]) for name in names)):
            message = f"No {key} has the class '{absent}' of {key}_classes. {suggest(absent, names)}"
            yield StudyWarning(cohort.name, Doubt.of(f"absent_{key}_class"), cohort.name, message, is_of_file=False)


def _classes(drawn: Mapping[str, Collection[str]]) -> list[str]:
    return sorted({name for own in drawn.values() for name in own})
