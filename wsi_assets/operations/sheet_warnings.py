"""Ids and labels that are taken as they stand, although they may not be what was meant."""

from collections.abc import Collection, Iterator
from contextlib import suppress

from wsi_assets.cohorts.spellings import is_placeholder, is_rewritten, numeric_twins, quoted
from wsi_assets.errors import StudyError, some_of
from wsi_assets.operations.study_warning import StudyWarning
from wsi_assets.plan.cohorts import CohortPlan
from wsi_assets.plan.covariate_doubts import covariate_doubts
from wsi_assets.plan.designs import Design
from wsi_assets.plurals import counted
from wsi_assets.serving.inbox import Inbox
from wsi_assets.serving.inbox_labels import InboxLabels
from wsi_assets.study.schema import StudySettings

Note = tuple[str, str]
"""A kind of warning, and its message."""
_RETYPE = "Format that column as text, and enter the ids again."


def sheet_warnings(study: StudySettings, cohort: CohortPlan) -> Iterator[StudyWarning]:
    notes = list(_of_patients([cohort], told=cohort.sources.values()))
    if not cohort.sources:
        yield from _of_ids(cohort)
        if not study.experiments:  # An experiment judges its own target, which `classes` may have mended.
            labels = {label for row in cohort.sheet.rows if (label := row.get("label"))}
            notes += [*_of_twin_labels(numeric_twins(labels)), *_of_placeholders(labels)]
    yield from (StudyWarning(cohort.name, kind, cohort.name, message, is_of_file=False) for kind, message in notes)


def design_notes(design: Design) -> Iterator[Note]:
    target, cohorts = design.target, [design.cohort, *design.external]
    yield from _of_patients(cohorts, told=cohorts)
    yield from design.objective.doubts(design.question)
    yield from covariate_doubts(design)
    if unnamed := design.unsplit_slides:
        yield (
            "not_in_splits",
            f"{counted(len(unnamed), 'labelled slide is', 'labelled slides are')} in no split file, "
            f"and left out: {some_of(unnamed, 3)}.",
        )
    if not target.classes:
        return
    (column,) = target.columns
    if design.settings.operating_point and not (design.settings.positive or design.settings.classes):
        yield (
            "assumed_positive",
            f"The operating point takes '{target.classes[1]}' as positive. To be sure, set positive.",
        )
    classes = {value: target.label(row) for _, row in design.slides if (value := row.get(column))}
    yield from _of_twin_labels([group for group in numeric_twins(classes) if len({*map(classes.get, group)}) > 1])
    if design.settings.classes is None:
        yield from _of_placeholders(target.classes)
    external = (row for cohort in design.external for row in cohort.sheet.rows)
    if strange := sorted({value for row in external if (value := row.get(column)) and not target.label(row)}):
        yield "left_out", f"External slides with these labels have no class, and are left out: {some_of(strange)}."


def inbox_sheet_warnings(inbox: Inbox) -> Iterator[StudyWarning]:
    if not inbox.settings.labels:
        return
    with suppress(StudyError):  # Scores must not wait for a sheet. `run` and the sensor report its fault.
        (labels := InboxLabels(inbox)).check()
        if column := labels.unused_label_column():
            message = f"No row of `labels` has a value in '{column}', so it has no inbox_metrics."
            yield StudyWarning(inbox.name, "scan_no_labels", inbox.name, message, is_of_file=False)
        slips = labels.slips()
        pairs = some_of((f"'{typed}' for '{meant}'" for typed, meant in slips.items()), 4)
        message = f"Its row in `labels` matches no scan, and is one slip from a scan that has no row: {pairs}."
        yield from (StudyWarning(typed, "scan_label_slip", inbox.name, message) for typed in slips)
        message = f"A spreadsheet seems to have rewritten this id in `labels`. {_RETYPE}"
        for typed in filter(is_rewritten, labels.unmatched()):
            yield StudyWarning(typed, "scan_rewritten_id", inbox.name, message)
        if (model := inbox.model) and model.classes:
            message = f"Its label is none of {some_of(model.classes)}, so it is left out of inbox_metrics."
            known = {*model.class_of_value, *(name.casefold() for name in model.classes)}
            for scan_id in inbox.known_files:
                if (label := labels.row_of(scan_id).label) and label.casefold() not in known:
                    yield StudyWarning(scan_id, "scan_other_label", inbox.name, message)


def _of_ids(cohort: CohortPlan) -> Iterator[StudyWarning]:
    for row in cohort.sheet.rows:
        ids = {name: str(row.get(name)).removeprefix(cohort.settings.id_prefix) for name in ("case_id", "slide_id")}
        for column in (name for name, id_ in ids.items() if is_rewritten(id_)):
            message = f"A spreadsheet seems to have rewritten its {column}, as it does to give 2.02301E+11 or 3-Jan."
            yield StudyWarning(row.slide_id, "rewritten_id", cohort.name, f"{message} {_RETYPE}")
        if is_placeholder(ids["case_id"]):
            message = f"Its case_id, '{ids['case_id']}', is taken for one patient's id. If that is unknown, find it."
            yield StudyWarning(row.slide_id, "placeholder_id", cohort.name, message)


def _of_patients(cohorts: Collection[CohortPlan], *, told: Collection[CohortPlan]) -> Iterator[Note]:
    """Warn of ids such as `7` and `007`, unless one of the cohorts in `told` holds both and has that warning itself."""
    if twins := [group for group in _twin_patients(cohorts) if not any(_holds(one, group) for one in told)]:
        remedy = "If they are one, spell them one way: otherwise that patient can be on both sides of a split."
        yield "twin_patients", f"The patients {quoted(twins)} are the same number, and count as two. {remedy}"


def _twin_patients(cohorts: Collection[CohortPlan]) -> list[list[str]]:
    return numeric_twins(patient for cohort in cohorts for patient in cohort.sheet.patients)


def _holds(cohort: CohortPlan, patients: Collection[str]) -> bool:
    return cohort.sheet.patients.issuperset(patients)


def _of_twin_labels(twins: Collection[list[str]]) -> Iterator[Note]:
    if twins:
        remedy = "If they are one class, spell them one way or merge them with `classes`."
        yield "twin_labels", f"The labels {quoted(twins)} are the same number, and count as different. {remedy}"


def _of_placeholders(labels: Collection[str]) -> Iterator[Note]:
    if found := sorted(filter(is_placeholder, labels)):
        remedy = "If it means absent, add it to the cohort's `missing`. If not, list it in `classes`."
        yield "placeholder_label", f"The label {quoted([found])} counts as a class. {remedy}"
