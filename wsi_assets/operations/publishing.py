"""Bring `results.duckdb` and the report up to date. A long run never publishes an older study over a newer one."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from wsi_assets.digests import digest, stat_signature
from wsi_assets.drafts import read_cache, write_cache
from wsi_assets.engine.database import Tables, frame, replace_tables, write_database
from wsi_assets.engine.freshness import note_made
from wsi_assets.engine.layout import DATABASE, store_of
from wsi_assets.engine.queries import Stamps, open_results, quoted, read_stamps
from wsi_assets.engine.task import Planner
from wsi_assets.errors import StudyError
from wsi_assets.operations.record_rows import audit_rows, inbox_tables, review_rows, scan_rows, score_tables
from wsi_assets.operations.results import lacks_records, stamps_of_records
from wsi_assets.operations.study_rows import study_pieces
from wsi_assets.operations.warnings import SCAN_WARNINGS, StudyWarning, one_per_subject, scan_warnings, score_warnings
from wsi_assets.pipeline.plan.reviews import note_published
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.reports.pages import write_site
from wsi_assets.serving.inbox import Inbox
from wsi_assets.serving.live_study import LiveStudy, load_for_scoring
from wsi_assets.study.loading import load_study

_SIGNATURE = b"<span>wsi-assets</span>"
"""In the front page of every release."""
_LOCK, _INBOX_STATES = "publishing.lock", "published.json"


class _State(NamedTuple):
    terms: str
    """A hash of what every row depends on."""
    entries: str
    """How many the record of scores had for it."""
    exceptions: str
    """A hash of what can change a scan's rows without a new entry. Empty when the whole must be published again."""


def inbox_state(inbox: Inbox) -> str:
    """Sum up all that an inbox's rows depend on, without reading its labels."""
    entries = len(inbox.log.changes(inbox.id))
    exceptions = [
        (score.key, *marks)
        for one in inbox.with_chains
        for score in list(one.log.of(one.id).values())
        if any(
            marks := (one.is_outdated(score), one.lacks_first_scan(score), score != one.present_score(score.scan_id))
        )
    ]
    return " ".join(_State(_terms(inbox), str(entries), digest(exceptions)))


def renew_scans(study: LiveStudy, inbox: Inbox, states: Mapping[str, str]) -> str | None:
    """Replace the rows of the scans that were scored since. Return the new state, or None if that is not enough."""
    if not (published := states.get(inbox.name, "")).startswith(f"{_terms(inbox)} "):
        return None
    stamps = {"score_log": stamps_of_records(study.store)["score_log"]}  # First, so that no later score is missed.
    last, changes = _State(*published.split(" ")), list(inbox.log.changes(inbox.id))
    scan_ids = dict.fromkeys(changes[int(last.entries) :])
    others = [other for other in study.inboxes if other is not inbox]
    if len(changes) < int(last.entries) or any(
        scan_id in other.known_files for other in others for scan_id in scan_ids
    ):
        return None  # The record was salvaged, or `warnings` must tell two scans of one id apart.
    if any(f" {len(other.log.changes(other.id))} " not in states.get(other.name, " 0 ") for other in others):
        stamps = {}  # Another inbox has yet to publish a score.
    rows = scan_rows(study, inbox.id, scan_ids)
    warnings = list(map(StudyWarning.as_row, one_per_subject(score_warnings(inbox, scan_ids))))
    tables = {name: [frame(own)] for name, own in (score_tables(rows) | {"warnings": warnings}).items()}
    where = {
        "score_log": f"key IN ({_listed(row['key'] for row in rows)})",
        "score_log_probabilities": f"key IN ({_listed(row['key'] for row in rows)})",
        "warnings": f"{SCAN_WARNINGS} AND cohort = {_listed([inbox.name])} AND subject IN ({_listed(scan_ids)})",
    }
    if scan_ids and not replace_tables(study.settings.folder, tables, stamps, only_where=where):
        return None
    # The metrics, and the warnings about the sheet, rest on all scans. The sensor renews those, or the end of `run`.
    is_whole = not (inbox.settings.labels or any(row.get("label") for row in rows))
    return " ".join(last._replace(entries=str(len(changes)), exceptions=last.exceptions if is_whole else ""))


def _terms(inbox: Inbox) -> str:
    labels = inbox.settings.labels
    return digest(
        inbox.id,
        inbox.settings.model_dump(mode="json"),
        inbox.segmentation,
        labels and labels.exists() and stat_signature([labels]),
        [(one.model_identity, one.log.versions(one.id)) for one in inbox.with_chains],
    )


def _listed(texts: Iterable[str]) -> str:
    return ", ".join(map(quoted, texts))


def write_report(plan: Plan) -> Path:
    """Return the front page. Files that would not change are left alone."""
    folder = front_page(plan).parent
    with FileLock(plan.store / "locks" / "reports.lock"), open_results(plan.study.folder) as database:
        write_site(database, plan.study.folder, folder, inboxes=list(plan.study.inboxes))
    return folder / "index.html"


def front_page(plan: Plan) -> Path:
    """Return where the front page goes, after checking that no page of the user's lies there."""
    page = plan.study.folder / "reports" / "index.html"
    if page.exists() and (text := page.read_bytes()).strip(b"\0") and _SIGNATURE not in text:
        raise StudyError(f"The report would replace {page}, which wsi-assets did not write. Move it.")
    return page


def publish(study_folder: Path, planner: Planner | None = None) -> None:
    publish_planned(LiveStudy(Plan(load_study(study_folder), planner=planner)))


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
        states, tables, stamps = _from_records(study)
        if replace_tables(study_folder, tables, stamps, only_where={"warnings": SCAN_WARNINGS}):
            write_cache(study.store / _INBOX_STATES, states)
        else:
            _publish_all(study)


def publish_scans(study: LiveStudy, inbox: Inbox) -> None:
    """Renew only the rows of the inbox's newly scored scans, where nothing else of it has changed."""
    with FileLock(study.store / _LOCK):
        states = read_cache(study.store / _INBOX_STATES)
        if state := renew_scans(study, inbox, states):
            write_cache(study.store / _INBOX_STATES, states | {inbox.name: state})
            return
    publish_scores(study.settings.folder)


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


def last_publication(study_folder: Path) -> str:
    """Return something that changes whenever the database is replaced."""
    return stat_signature([database]) if (database := study_folder / DATABASE).exists() else ""


def is_published(study: LiveStudy) -> bool:
    """Tell whether the database was written from this study, and from just those artefacts that it has now."""
    return _stamps_of_study(study).items() <= read_stamps(study.settings.folder).items()


def scores_are_published(inbox: Inbox) -> bool:
    noted = read_cache(inbox.plan.store / _INBOX_STATES).get(inbox.name)
    return (inbox.plan.study.folder / DATABASE).exists() and noted == inbox_state(inbox)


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
    states, from_records, of_records = _from_records(study)
    tables = defaultdict(list, {name: list(pieces) for name, pieces in from_records.items()})
    for name, piece in study_pieces(study, made):
        tables[name].append(piece)
    write_database(study.settings.folder, tables, {**stamps, **of_records, **_stamps_of_study(study)})
    write_cache(study.store / _INBOX_STATES, states)
    note_made(study.store, made)
    note_published(study.store, study.plan.reviews)


def _stamps_of_study(study: LiveStudy) -> Stamps:
    made = [own and own.created_at for own in map(study.freshness.current, study.plan.tasks)]
    return {"experiments": terms_of(study.plan), "artifacts": digest(made)}


def _from_records(planned: LiveStudy) -> tuple[dict[str, str], Tables, Stamps]:
    """Read the records as they are now, with today's names and inboxes unless an edit has broken the study."""
    stamps = stamps_of_records(planned.store)  # First, so that no later entry is missed.
    try:
        return *_record_tables(LiveStudy(Plan(load_for_scoring(planned.settings.folder)), planned.scores)), stamps
    except StudyError:
        return *_record_tables(planned), dict.fromkeys(stamps, "unknown")


def _record_tables(study: LiveStudy) -> tuple[dict[str, str], Tables]:
    states = {inbox.name: inbox_state(inbox) for inbox in study.inboxes}  # First, so that no later change is missed.
    tables = inbox_tables(study) | {"audit_log": audit_rows(study), "reviews": review_rows(study)}
    tables["warnings"] = list(map(StudyWarning.as_row, one_per_subject(scan_warnings(study.inboxes))))
    return states, {name: [frame(rows)] for name, rows in tables.items()}
