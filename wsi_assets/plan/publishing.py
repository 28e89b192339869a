"""Bring `results.duckdb` up to date. The study is read under the lock, so a long run cannot publish an old one."""

from collections import defaultdict
from pathlib import Path

from filelock import FileLock

from wsi_assets.plan.freshness import note_made
from wsi_assets.plan.inboxes import InboxPlan
from wsi_assets.plan.score_rows import inbox_state, score_rows
from wsi_assets.plan.study import Plan
from wsi_assets.plan.study_rows import frame, study_pieces
from wsi_assets.store.database import Tables, replace_tables, write_database
from wsi_assets.store.deployments import Deployments
from wsi_assets.store.layout import DATABASE, stamp, store_of
from wsi_assets.store.ledger import read_ledger, write_ledger

_LOCK, _INBOX_STATES = "publishing.lock", "published.json"


def publish(study_folder: Path) -> None:
    stamp(store := store_of(study_folder))
    with FileLock(store / _LOCK):
        _publish_all(Plan.of(study_folder))


def publish_scores(study_folder: Path) -> None:
    """Renew only what concerns inboxes, which needs no look at the cohorts' slides."""
    stamp(store := store_of(study_folder))
    with FileLock(store / _LOCK):
        plan = Plan.of(study_folder)
        states, tables = _score_tables(plan)
        if replace_tables(study_folder, tables):
            write_ledger(store / _INBOX_STATES, states)
        else:
            _publish_all(plan)


def scores_are_published(inbox: InboxPlan) -> bool:
    noted = read_ledger(inbox.store / _INBOX_STATES).get(inbox.name)
    return (inbox.store.parent / DATABASE).exists() and noted == inbox_state(inbox)


def deploy_first_models(plan: Plan) -> None:
    for experiment in plan.experiments:
        if experiment.model.artifact.record():
            Deployments(plan.store, experiment.name).deploy(experiment.model.artifact, only_first=True)


def _publish_all(plan: Plan) -> None:
    tasks = plan.tasks()
    records = {task.artifact: record for task in tasks if (record := task.artifact.record())}
    made = [task for task in tasks if task.artifact in records]
    deploy_first_models(plan)
    tables = defaultdict(list)
    for name, piece in study_pieces(plan, made, records):
        tables[name].append(piece)
    states, score_tables = _score_tables(plan)
    write_database(plan.study.folder, {**tables, **score_tables})
    write_ledger(plan.store / _INBOX_STATES, states)
    note_made(plan.store, made)


def _score_tables(plan: Plan) -> tuple[dict[str, str], Tables]:
    states = {inbox.name: inbox_state(inbox) for inbox in plan.inboxes}  # First, so that no later change is missed.
    return states, {name: [frame(rows)] for name, rows in score_rows(plan).items()}
