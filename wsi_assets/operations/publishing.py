"""Bring `results.duckdb` and the report up to date. A long run never publishes an older study over a newer one."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock

from wsi_assets.digests import digest, stat_signature
from wsi_assets.engine.database import frame, replace_tables, write_database
from wsi_assets.engine.freshness import note_made
from wsi_assets.engine.layout import store_of
from wsi_assets.engine.queries import Stamps, open_results, quoted, read_stamps
from wsi_assets.errors import StudyError
from wsi_assets.operations.record_rows import Pieces, record_tables, scan_rows, score_tables, shift_rows
from wsi_assets.operations.results import lacks_records, stamps_of_records
from wsi_assets.operations.study_rows import study_pieces
from wsi_assets.operations.warnings import SCAN_WARNINGS, scan_warnings, warning_rows
from wsi_assets.pipeline.plan.reviews import note_published
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.reports.pages import write_site
from wsi_assets.serving.inbox import Inbox
from wsi_assets.serving.live_study import LiveStudy, load_for_scoring

_SIGNATURE = b"<span>wsi-assets</span>"
"""In the front page of every release."""
_LOCK = "publishing.lock"
_INBOX_STATES = "inbox_metrics"
"""The table whose stamp holds each inbox's state, by name."""


def inbox_state(inbox: Inbox) -> str:
    """Sum up an inbox's rows in three words: what all rest on, how many entries it has, and which are unusual."""
    entries, exceptions = len(inbox.log.changes(inbox.id)), []  # First, so that no later score is missed.
    for one in inbox.with_chains:
        for score in list(one.log.of(one.id).values()):
            marks = one.is_outdated(score), one.lacks_first_scan(score), score != one.present_score(score.scan_id)
            if any(marks):
                exceptions.append((score.key, *marks))
    return f"{_terms(inbox)} {entries} {digest(exceptions)}"


def _terms(inbox: Inbox) -> str:
    labels = inbox.settings.labels
    return digest(
        inbox.id,
        inbox.settings.model_dump(mode="json"),
        inbox.segmentation,
        labels and labels.exists() and stat_signature([labels]),
        [(one.model_identity, one.log.versions(one.id)) for one in inbox.with_chains],
        len(inbox.log.acceptances(inbox.id)),
    )


def _published_states(study_folder: Path) -> dict[str, str]:
    return dict(json.loads(read_stamps(study_folder).get(_INBOX_STATES) or "{}"))


def write_report(plan: Plan) -> None:
    """Files that would not change are left alone."""
    folder = front_page(plan).parent
    with FileLock(plan.store / "locks" / "reports.lock"), open_results(plan.study.folder) as database:
        write_site(database, plan.study.folder, folder, inboxes=list(plan.study.inboxes))


def front_page(plan: Plan) -> Path:
    """Return where the front page goes, after checking that no page of the user's lies there."""
    page = plan.study.folder / "reports" / "index.html"
    if page.exists() and (text := page.read_bytes()).strip(b"\0") and _SIGNATURE not in text:
        raise StudyError(f"The report would replace {page}, which wsi-assets did not write. Move it.")
    return page


def publish(study_folder: Path) -> None:
    publish_planned(LiveStudy(Plan.of(study_folder)))


def publish_planned(study: LiveStudy) -> None:
    """Publish the study as it was planned, so that an edit during a run takes none of that run's results away.

    If the edited study has been published meanwhile, it is published again.
    """
    folder = study.settings.folder
    with FileLock(study.store / _LOCK):
        stamps = read_stamps(folder)
        is_overtaken = stamps.get("cohorts", "") > study.opened_at and stamps["experiments"] != terms_of(study.plan)
        _publish_all(LiveStudy(Plan.of(folder)) if is_overtaken else study)


def publish_scores(study_folder: Path) -> None:
    """Renew only what comes from the records, which needs no look at the experiments."""
    with FileLock(store_of(study_folder) / _LOCK):
        study = LiveStudy(Plan(load_for_scoring(study_folder)))
        study.remember()
        if not replace_tables(study_folder, *_from_records(study), only_where={"warnings": SCAN_WARNINGS}):
            _publish_all(study)


def publish_scans(study: LiveStudy, inbox: Inbox) -> None:
    """Renew only the rows of the inbox's newly scored scans, where nothing else of it has changed."""
    with FileLock(study.store / _LOCK):
        is_done = _renew_scans(study, inbox)
    if not is_done:
        publish_scores(study.settings.folder)


def _renew_scans(study: LiveStudy, inbox: Inbox) -> bool:
    states = _published_states(study.settings.folder)
    terms, entries, exceptions = states.get(inbox.name, "none 0 none").split(" ")
    stamps = {"score_log": stamps_of_records(study.store)["score_log"]}  # First, so that no later score is missed.
    changes = inbox.log.changes(inbox.id)
    if terms != _terms(inbox) or len(changes) < int(entries):  # It has fewer after a salvage.
        return False
    scan_ids = dict.fromkeys(changes[int(entries) :])
    scan_ids |= dict.fromkeys(_marked_alike(inbox, scan_ids))
    for other in (other for other in study.inboxes if other is not inbox):
        if any(scan_id in other.known_files for scan_id in scan_ids):
            return False  # `warnings` must tell two scans of one id apart.
        if f" {len(other.log.changes(other.id))} " not in states.get(other.name, " 0 "):
            stamps = {}  # It has yet to publish a score.
    rows = scan_rows(study, inbox.id, scan_ids)
    is_challenged = any(one.challenger for one in inbox.with_chains)
    if inbox.settings.labels or is_challenged or any(row.get("label") for row in rows):
        exceptions = ""  # Metrics, shadows and sheets' warnings rest on all scans. The sensor or `run` renews them.
    stamps[_INBOX_STATES] = json.dumps(states | {inbox.name: f"{terms} {len(changes)} {exceptions}"})
    keys, subjects = ", ".join(quoted(row["key"]) for row in rows), ", ".join(map(quoted, scan_ids))
    where = dict.fromkeys(("score_log", "score_log_probabilities"), f"key IN ({keys})")
    where["warnings"] = f"{SCAN_WARNINGS} AND cohort = {quoted(inbox.name)} AND subject IN ({subjects})"
    tables = score_tables(rows) | {"warnings": [frame(warning_rows(scan_warnings([inbox], only=scan_ids)))]}
    where["inbox_shifts"] = f"inbox = {quoted(inbox.name)}"
    tables["inbox_shifts"] = [frame(shift_rows(study, inbox.id))]
    return not scan_ids or replace_tables(study.settings.folder, tables, stamps, only_where=where)


def _marked_alike(inbox: Inbox, scan_ids: Iterable[str]) -> Iterator[str]:
    """Yield the scans of each batch whose verdict these may have turned."""
    numbers = {score.batch for scan_id in scan_ids for score in inbox.log.of_scan(inbox.id, scan_id)}
    batches = inbox.log.batches(inbox.id)
    for number in filter(None, numbers):
        if any(score.watched and score.watched.shifted for score in batches.get(number, {}).values()):
            yield from (score.scan_id for own in (number - 1, number) for score in batches.get(own, {}).values())


def catch_up(plan: Plan) -> None:
    """Give the database and the report what a command recorded, and then failed to publish."""
    if lacks_records(folder := plan.study.folder):
        before = read_stamps(folder)
        publish_scores(folder)
        has_new_events = before["audit_log"] != read_stamps(folder).get("audit_log")
        if has_new_events and before["artifacts"] and (folder / "reports").exists():
            write_report(plan)


def catch_up_with_inbox(inbox: Inbox) -> None:
    """Publish what changed with no new score: new labels, a file that came back, or a run that was killed."""
    if not scores_are_published(inbox):
        publish_scores(inbox.plan.study.folder)


def is_published(study: LiveStudy) -> bool:
    """Tell whether the database was written from this study, and from just those artefacts that it has now."""
    return _stamps_of_study(study).items() <= read_stamps(study.settings.folder).items()


def scores_are_published(inbox: Inbox) -> bool:
    return _published_states(inbox.plan.study.folder).get(inbox.name) == inbox_state(inbox)


def terms_of(plan: Plan) -> str:
    """Hash all that a study asks for, apart from its inboxes. Where it lies does not count."""
    settings = plan.study.model_dump_json(include={"cohorts", "encoders", "experiments"})
    return digest(
        settings.replace(str(plan.study.folder), ""),
        [cohort.sheet.rows for cohort in plan.cohorts],
        [task.artifact.key for task in plan.tasks],
    )


def _publish_all(study: LiveStudy) -> None:
    tasks, stamps = study.plan.tasks, {"cohorts": study.opened_at}
    study = LiveStudy(study.plan)  # The store is looked at anew.
    study.remember()
    study.deploy_first_models()
    made = [task for task in tasks if study.freshness.current(task)]
    from_records, of_records = _from_records(study)
    tables = defaultdict(list, from_records)
    for name, piece in study_pieces(study, made):
        tables[name].append(piece)
    write_database(study.settings.folder, tables, {**stamps, **of_records, **_stamps_of_study(study)})
    note_made(study.store, made)
    note_published(study.store, study.plan.reviews)


def _stamps_of_study(study: LiveStudy) -> Stamps:
    made = [own and own.created_at for own in map(study.freshness.current, study.plan.tasks)]
    return {"experiments": terms_of(study.plan), "artifacts": digest(made)}


def _from_records(planned: LiveStudy) -> tuple[Pieces, Stamps]:
    """Read the records as they are now, with today's names and inboxes unless an edit has broken the study."""

    def read(study: LiveStudy, stamps: Stamps) -> tuple[Pieces, Stamps]:
        states = {inbox.name: inbox_state(inbox) for inbox in study.inboxes}  # First, so that no change is missed.
        tables = record_tables(study) | {"warnings": [frame(warning_rows(scan_warnings(study.inboxes)))]}
        return tables, {**stamps, _INBOX_STATES: json.dumps(states)}

    stamps = stamps_of_records(planned.store)  # First, so that no later entry is missed.
    try:
        return read(LiveStudy(Plan(load_for_scoring(planned.settings.folder)), planned.scores), stamps)
    except StudyError:
        return read(planned, dict.fromkeys(stamps, "unknown"))
