"""Whatever was skipped, removed or is in doubt. `status`, `run`, SQL and the report all take it from here."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from wsi_assets.cohorts.spellings import is_rewritten, patient_of
from wsi_assets.doubts import Doubt
from wsi_assets.engine.database import Row
from wsi_assets.engine.sources import SourceFile
from wsi_assets.engine.task import Task
from wsi_assets.errors import Status, counted, some_of, suggest
from wsi_assets.heatmaps.drawn_classes import is_among, mixed_slides
from wsi_assets.operations.record_rows import in_words
from wsi_assets.operations.slide_rows import SlideRows
from wsi_assets.pipeline.experiment.annotation_metrics import AnnotationMetricsStage
from wsi_assets.pipeline.plan.cohort_files import as_text, files_by_slide, slide_of
from wsi_assets.pipeline.plan.cohorts import CohortPlan
from wsi_assets.pipeline.plan.design_doubts import shared_with_training
from wsi_assets.pipeline.plan.reviews import Review
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.pipeline.slide.tissue_mask import TissueMaskStage
from wsi_assets.serving.inbox import Inbox
from wsi_assets.serving.inbox_labels import REWRITTEN, InboxLabels
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.serving.score_log import Score

_OF_OTHER_VIEWERS = {".ndpa", ".qpdata", ".annotations", ".roi", ".zip", ".gz"}
_LEFT_BY_WINDOWS = {"thumbs.db", "desktop.ini"}
_UNUSED = {
    "unsupported": "It is not used: only QuPath's .geojson and ASAP's .xml are read. Convert it, or move it away.",
    "unmatched": "It is not used: it is named after no slide of the sheet. Rename it, or move it away.",
    "ambiguous": "It is not used: its slide has another file in that folder. Keep one.",
    "unopened": "It is not used: it cannot be opened. Correct its permissions or its link.",
}
SCAN_WARNINGS = "starts_with(kind, 'scan_')"
"""The rows that change with each score."""


@dataclass(frozen=True)
class StudyWarning:
    """One doubt about one subject: a row of `warnings`."""

    subject: str
    kind: str
    """A `Doubt`, after any prefix that says that it is a scan's."""
    cohort: str | None
    message: str
    is_of_file: bool = True
    """Whether the subject is a slide or scan, whose id means something only within its cohort or inbox."""
    is_of_design: bool = False
    """Whether it comes from an experiment's plan, which knows its own marks."""
    task: Task | None = field(default=None, compare=False)
    """The one whose artefact holds it."""


def study_warnings(study: LiveStudy, tasks: Sequence[Task]) -> Iterator[StudyWarning]:
    """Yield the warnings of the cohorts and experiments that these tasks belong to."""
    cohorts, partitions = {task.cohort for task in tasks}, {task.partition for task in tasks}
    slides = SlideRows(tasks, study.freshness)
    for cohort in (cohort for cohort in study.plan.cohorts if cohort.name in cohorts):
        yield from _of_slides(cohort, slides)
        for bags in () if cohort.sources else cohort.folders_in_use.values():
            for one in _of_slides(bags, slides):
                yield replace(one, message=f"{one.message} That is in {bags.subject}.")
        yield from _of_sheet(cohort)
        yield from _of_drawings(study, cohort, tasks)
    if not all(receipt["is_done"] for receipt in study.plan.files.forgotten.receipts):
        yield StudyWarning("forget", Doubt.NOT_ERASED, None, f"It was cut short. {Doubt.NOT_ERASED.message}", False)
    yield from (one for one in _of_reviews(study.plan) if one.cohort is None or one.cohort in cohorts)
    for name, settings in study.settings.experiments.items():
        if (name if settings.select else f"{name}|0") in partitions:  # A sweep's best has no folds of its own.
            yield from _of_experiment(study, name)
    for task in tasks:
        if stored := study.freshness.current(task):
            for kind, text in stored.warnings.items():
                is_of_file = "slide_id" in task.columns
                yield StudyWarning(task.subject, kind, task.cohort, text, is_of_file, task=task)
            if stored.status != Status.OK and "experiment" in task.columns:
                message = f"It is left out of {task.asset}. {stored.summary['reason']}"
                yield StudyWarning(task.subject, f"no_{task.asset}", task.cohort, message)


def scan_warnings(inboxes: Iterable[Inbox], only: Collection[str] | None = None) -> Iterator[StudyWarning]:
    """Yield those of the inboxes' sheets and scores, or `only` those of some scans' scores."""
    for inbox in inboxes:
        labels = InboxLabels(inbox)
        for subject, kind, message in labels.doubts() if only is None else ():
            yield StudyWarning(subject, kind.of_scan, inbox.name, message, is_of_file=kind != Doubt.NO_LABELS)
        forgotten = inbox.plan.files.forgotten
        for one in inbox.with_chains if only is None and forgotten.receipts else ():
            if forgotten.trained(one.model_identity):
                message = f"{Doubt.WITHDRAWN.message} It marks each new score, until another is deployed."
                yield StudyWarning(one.name, Doubt.WITHDRAWN.of_scan, inbox.name, message, is_of_file=False)
        for scan_id in dict.fromkeys(inbox.log.changes(inbox.id)) if only is None else only:
            score = inbox.present_score(scan_id)
            doubts = dict(_of_score(inbox, score)) if score else {}
            if (chain := inbox.chain_after(score)) and (second := chain.present_score(scan_id)):
                doubts |= {f"then_{kind}": text for kind, text in _of_score(chain, second) if doubts.get(kind) != text}
            is_late = forgotten.receipts and labels.is_forgotten(scan_id)  # Its row came after it.
            if is_late and not (score and labels.of_score(score) != labels.of(scan_id)):
                doubts[Doubt.NOT_ERASED] = Doubt.NOT_ERASED.message
            if inbox.settings.case_pattern and not labels.of(scan_id).case_id:
                doubts[Doubt.NO_CASE] = "case_pattern finds no case in its id, so it is left out of case_scores."
            yield from (StudyWarning(scan_id, f"scan_{kind}", inbox.name, text) for kind, text in doubts.items())


def warning_rows(warnings: Iterable[StudyWarning]) -> Iterator[Row]:
    """Join the messages of one subject and kind. Slides of two cohorts that share an id are told apart."""
    messages: dict[tuple[str, str], dict[str | None, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    for one in warnings:
        messages[one.subject, one.kind][one.cohort][one.message] = None
    for (subject, kind), by_cohort in messages.items():
        for cohort, own in by_cohort.items():
            name = f"{cohort}/{subject}" if cohort and len(by_cohort) > 1 else subject
            row = {"subject": name, "kind": str(kind), "cohort": cohort or None, "message": " ".join(own)}
            yield row | {"effect": str(Doubt.of(kind).outcome)}


def why_lapsed(plan: Plan, review: Review) -> str | None:
    if not review.correction:
        return None
    changes = ((cohort, change) for cohort in plan.cohorts if (change := cohort.corrections.get(review.id)))
    rows = [(change, row) for cohort, change in changes for row in change.rows_in(cohort.sheet)]
    if any(row.has(change.replaces) or row.has(change.values) for change, row in rows):
        return None
    return "its row of the sheet has been edited since" if rows else "no cohort has that row now"


def _of_slides(cohort: CohortPlan, slides: SlideRows) -> Iterator[StudyWarning]:
    """A combined cohort has only the twins that none of its parts has."""
    name = cohort.name
    within_a_source = [sorted(group) for source in cohort.sources.values() for group in source.twins()]
    for group in (group for group in cohort.twins() if sorted(group) not in within_a_source):
        message = f"These slides have identical content: {some_of(group).replace(', ', ' = ')}."
        yield from (StudyWarning(slide_id, Doubt.IDENTICAL_CONTENT, name, message) for slide_id in group)
    for row in () if cohort.sources else slides.of(cohort):
        slide_id, status = row["slide_id"], row["status"]
        if row["path"] and (doubt := cohort.file_doubts.get(slide_id)):
            yield StudyWarning(slide_id, Doubt.DOUBTFUL_FILE, name, str(doubt.reason))
        if status not in {None, Status.OK}:
            still = " It does not train, and is still judged where it is held out." * (status == Status.UNFIT)
            yield StudyWarning(slide_id, Doubt.UNUSABLE, name, f"({status}). {row['reason']}{still}")
        if row["reachable"] is False:
            yield StudyWarning(slide_id, Doubt.UNREACHABLE, name, "Its file is unreachable, and it keeps its results.")
    if cohort.listing_fault:
        yield StudyWarning(name, Doubt.NOT_LISTED, name, cohort.listing_fault, is_of_file=False)


def _of_sheet(cohort: CohortPlan) -> Iterator[StudyWarning]:
    name = cohort.name
    yield from (StudyWarning(name, kind, name, message, is_of_file=False) for kind, message in cohort.id_doubts)
    if cohort.sources:
        return
    prefix, patients = cohort.settings.id_prefix, cohort.sheet.patients
    if unknown := [one for one in cohort.sheet.unknown_patients if prefix + patient_of(one) in patients]:
        message = f"The patient table lacks {counted(len(unknown), 'patient')}: {some_of(unknown)}."
        yield StudyWarning(name, Doubt.UNKNOWN_PATIENTS, name, message, is_of_file=False)
    for slide_id in cohort.sheet.by_slide.keys() - cohort.found.keys():
        if is_rewritten(slide_id.removeprefix(cohort.settings.id_prefix)):
            yield StudyWarning(slide_id, Doubt.REWRITTEN_ID, name, REWRITTEN)


def _of_experiment(study: LiveStudy, name: str) -> Iterator[StudyWarning]:
    design = study.plan.design(name)
    doubts = list(study.plan.experiment(name).doubts)
    doubts += [one for cohort in design.external for one in shared_with_training(design, cohort)]
    doubts += [(Doubt.DAMAGED_MODEL, fault) for fault in study.versions(name).damage().values()]
    if (live := study.versions(name).history.live) and study.plan.files.forgotten.trained(live.model):
        remedy = f"Put a later training in its place: wsi-assets deploy {name}"
        doubts.append((Doubt.WITHDRAWN, f"Version {live.number} is deployed. {Doubt.WITHDRAWN.message} {remedy}"))
    for kind, message in doubts:
        yield StudyWarning(name, kind, design.cohort.name, message, is_of_file=False, is_of_design=True)


def _of_score(inbox: Inbox, score: Score) -> Iterator[tuple[str, str]]:
    prediction = score.prediction
    if prediction.status != Status.OK:
        yield Doubt.UNUSABLE, f"({prediction.status}). {prediction.reason}"
    elif inbox.lacks_first_scan(score):
        yield Doubt.NOT_COMPARED, "It has not been compared with its first scan as that is now. Both must be reachable."
    yield from (prediction.doubts or {}).items()
    yield from inbox.later_doubts(score).items()


def _of_drawings(study: LiveStudy, cohort: CohortPlan, tasks: Sequence[Task]) -> Iterator[StudyWarning]:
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
        of_annotations = (task for task in tasks if isinstance(task.stage, AnnotationMetricsStage))
        compared = [task for task in of_annotations if not files.isdisjoint(map(id, task.files))]
        yield from _of_classes(study, cohort, "annotation", settings.annotation_classes, compared)


def _of_files(
    study: LiveStudy, cohort: CohortPlan, key: str, folder: Path, used: Collection[SourceFile]
) -> Iterator[StudyWarning]:
    name = cohort.name
    if away := [file.path.name for file in used if file.path.is_relative_to(folder) and not file.path.exists()]:
        message = f"All its {key}s are unreachable, and still count: {some_of(away)}. To drop them, remove `{key}s`."
        yield StudyWarning(name, Doubt.of(f"unreachable_{key}s"), name, message, is_of_file=False)
    for path, fault in _unused(study, cohort, folder, {file.path for file in used}):
        if study.plan.files.is_forgotten("", "", path) or study.plan.files.forgotten.names(path.name.partition(".")[0]):
            continue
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
    for path in sorted(folder.rglob("*")):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        is_unread = not (is_hidden or path.name.lower() in _LEFT_BY_WINDOWS or path.is_dir() or slide_of(path))
        if is_unread and (not holds_slides or path.suffix.lower() in _OF_OTHER_VIEWERS):
            yield path, "unsupported"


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
    names = sorted({name for own in drawn.values() for name in own})
    if not wanted:
        message = (
            f"The {key}s mix classes, and all of these count: {some_of(names, 24)}. "
            f"Choose among them with {key}_classes."
        )
        for slide_id in mixed_slides(drawn, alike=targets):
            yield StudyWarning(slide_id, Doubt.of(f"mixed_{key}_classes"), cohort.name, message)
    elif names and all(map(study.freshness.current, tasks)):
        for absent in (one for one in wanted if not any(is_among(name, [one]) for name in names)):
            message = f"No {key} has the class '{absent}' of {key}_classes. {suggest(absent, names)}"
            yield StudyWarning(cohort.name, Doubt.of(f"absent_{key}_class"), cohort.name, message, is_of_file=False)


def _of_reviews(plan: Plan) -> Iterator[StudyWarning]:
    latest = {
        (own.sheet, own.change.slide_id, *own.change.values): (review, own.cohort)
        for review in plan.reviews.standing
        if (own := review.correction)
    }
    for review, cohort in latest.values():
        if cause := why_lapsed(plan, review):
            message = (
                f"The correction to {review.label} by {review.signed.who} no longer counts: {cause}. It would again if "
                "the row came back as it was. To be rid of it, undo it in the viewer."
            )
            yield StudyWarning(review.slide_id, Doubt.REVIEW_LAPSED, cohort, message)
    for reviews in plan.reviews.disputes():
        said, last = " ".join(f"{review.signed.who}: {in_words(review)}" for review in reviews), reviews[-1]
        message = f"Its reviewers disagree. {said} Unfit counts, or else the last correction. Undo one in the viewer."
        yield StudyWarning(last.slide_id, Doubt.REVIEW_DISPUTED, last.cohort or last.inbox_id, message)
