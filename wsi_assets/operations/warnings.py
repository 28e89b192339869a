"""Whatever was skipped, removed or is in doubt. `status`, `run`, SQL and the report all take it from here."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from wsi_assets.doubts import Doubt
from wsi_assets.errors import Status, some_of
from wsi_assets.operations.annotation_warnings import annotation_warnings
from wsi_assets.operations.review_warnings import review_warnings
from wsi_assets.operations.sheet_warnings import inbox_sheet_warnings, sheet_warnings
from wsi_assets.operations.slide_rows import SlideRows
from wsi_assets.operations.study_warning import StudyWarning
from wsi_assets.plan.cohorts import CohortPlan
from wsi_assets.plan.design_doubts import shared_with_training
from wsi_assets.plan.reviewed import Reviewed
from wsi_assets.plurals import counted
from wsi_assets.serving.inbox import Inbox
from wsi_assets.serving.inbox_labels import InboxLabels
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.serving.score_log import Score
from wsi_assets.stages.task import Task

UNUSABLE = Doubt.UNUSABLE
SCAN_WARNINGS = "starts_with(kind, 'scan_')"
"""The rows that change with each score."""


def study_warnings(study: LiveStudy, tasks: Sequence[Task]) -> Iterator[StudyWarning]:
    """Yield the warnings of the cohorts and experiments that these tasks belong to."""
    cohorts, partitions = {task.cohort for task in tasks}, {task.partition for task in tasks}
    slides = SlideRows(tasks, study.freshness)
    for cohort in (cohort for cohort in study.plan.cohorts if cohort.name in cohorts):
        yield from _of_twins(cohort)
        yield from () if cohort.sources else _of_cohort(cohort, slides)
        for bags in () if cohort.sources else cohort.folders_in_use.values():
            of_bags = (
                one for one in (*_of_twins(bags), *_of_cohort(bags, slides)) if one.kind != Doubt.UNKNOWN_PATIENTS
            )
            yield from (replace(one, message=f"{one.message} That is in {bags.subject}.") for one in of_bags)
        yield from sheet_warnings(cohort)
        yield from annotation_warnings(study, cohort, tasks)
    yield from (one for one in review_warnings(study.plan) if one.cohort is None or one.cohort in cohorts)
    for name, settings in study.settings.experiments.items():
        if (name if settings.select else f"{name}|0") in partitions:  # A sweep's best has no folds of its own.
            yield from _of_experiment(study, name)
    for task in tasks:
        if stored := study.freshness.current(task):
            for kind, text in stored.warnings.items():
                yield StudyWarning(
                    task.subject, kind, task.cohort, text, is_of_file="slide_id" in task.columns, task=task
                )
            if stored.status != Status.OK and "experiment" in task.columns:
                message = f"It is left out of {task.asset}. {stored.summary['reason']}"
                yield StudyWarning(task.subject, f"no_{task.asset}", task.cohort, message)


def scan_warnings(inboxes: Iterable[Inbox]) -> Iterator[StudyWarning]:
    for inbox in inboxes:
        yield from inbox_sheet_warnings(inbox)
        yield from score_warnings(inbox, dict.fromkeys(inbox.log.changes(inbox.id)))


def score_warnings(inbox: Inbox, scan_ids: Collection[str]) -> Iterator[StudyWarning]:
    labels = InboxLabels(inbox).despite_faults()
    for scan_id in scan_ids:
        notes = dict(_of_score(inbox, score)) if (score := inbox.present_score(scan_id)) else {}
        if (chain := inbox.chain_after(score)) and (second := chain.present_score(scan_id)):
            notes |= {f"then_{kind}": text for kind, text in _of_score(chain, second) if notes.get(kind) != text}
        if inbox.settings.case_pattern and not labels.of(scan_id).case_id:
            notes[Doubt.NO_CASE] = "case_pattern finds no case in its id, so it is left out of case_scores."
        yield from (StudyWarning(scan_id, f"scan_{kind}", inbox.name, text) for kind, text in notes.items())


def one_per_subject(warnings: Iterable[StudyWarning]) -> Iterator[StudyWarning]:
    """Join the messages of one subject and kind. Slides of two cohorts that share an id are told apart."""
    messages: dict[tuple[str, str], dict[str | None, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    for one in warnings:
        messages[one.subject, one.kind][one.cohort][one.message] = None
    for (subject, kind), by_cohort in messages.items():
        for cohort, own in by_cohort.items():
            joined = StudyWarning(subject, kind, cohort, " ".join(own))
            yield joined if len(by_cohort) == 1 or not cohort else replace(joined, subject=f"{cohort}/{subject}")


def _of_twins(cohort: CohortPlan) -> Iterator[StudyWarning]:
    within_a_source = [sorted(group) for source in cohort.sources.values() for group in source.twins()]
    for group in (group for group in cohort.twins() if sorted(group) not in within_a_source):
        message = f"These slides have identical content: {some_of(group).replace(', ', ' = ')}."
        yield from (StudyWarning(slide_id, Doubt.IDENTICAL_CONTENT, cohort.name, message) for slide_id in group)


def _of_cohort(cohort: CohortPlan, slides: SlideRows) -> Iterator[StudyWarning]:
    name, rows = cohort.name, list(slides.of(cohort))
    for row in rows:
        if row["path"] and (doubt := cohort.file_doubts.get(row["slide_id"])):
            yield StudyWarning(row["slide_id"], Doubt.DOUBTFUL_FILE, name, str(doubt.reason))
        if row["status"] not in {None, Status.OK}:
            still = " It does not train, and is still judged where it is held out." * (row["status"] == Status.UNFIT)
            yield StudyWarning(row["slide_id"], UNUSABLE, name, f"({row['status']}). {row['reason']}{still}")
        if row["reachable"] is False:
            yield StudyWarning(
                row["slide_id"], Doubt.UNREACHABLE, name, "Its file is unreachable, and it keeps its results."
            )
    if cohort.listing_fault:
        yield StudyWarning(name, Doubt.NOT_LISTED, name, cohort.listing_fault, is_of_file=False)
    if unknown := cohort.sheet.unknown_patients:
        message = f"The patient table lacks {counted(len(unknown), 'patient')}: {some_of(unknown)}."
        yield StudyWarning(name, Doubt.UNKNOWN_PATIENTS, name, message, is_of_file=False)


def _of_experiment(study: LiveStudy, name: str) -> Iterator[StudyWarning]:
    design = study.plan.design(name)
    notes = [*study.plan.doubts(name), *Reviewed(design).doubts()]
    notes += [note for cohort in design.external for note in shared_with_training(design, cohort)]
    notes += [(Doubt.DAMAGED_MODEL, fault) for fault in study.versions(name).damage().values()]
    for kind, message in notes:
        yield StudyWarning(name, kind, design.cohort.name, message, is_of_file=False, is_of_design=True)


def _of_score(inbox: Inbox, score: Score) -> Iterator[tuple[str, str]]:
    if (prediction := score.prediction).status != Status.OK:
        yield UNUSABLE, f"({prediction.status}). {prediction.reason}"
    elif inbox.lacks_first_scan(score):
        yield Doubt.NOT_COMPARED, "It has not been compared with its first scan as that is now. Both must be reachable."
    yield from (prediction.doubts or {}).items()
    yield from inbox.later_doubts(score).items()
