"""`run --redo`: choose the artefacts to make again although they are stored."""

from collections.abc import Collection
from typing import NamedTuple

from wsi_assets.errors import StudyError, some_of, suggest
from wsi_assets.plan.task_graph import with_dependants, with_needs
from wsi_assets.serving.inbox import Inbox
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.stages.scan.scan_score import ScanScoreStage
from wsi_assets.stages.task import Task
from wsi_assets.store.records import audit


class Redo(NamedTuple):
    chosen: list[Task]
    tasks: list[Task]
    """Those, what they need, and what follows from them."""
    inboxes: list[Inbox]


def choose_redo(study: LiveStudy, asset: str, names: Collection[str]) -> Redo:
    """A name is anything that `run` takes, a slide or scan, `cohort/slide`, `inbox/scan` or `experiment/fold`."""
    if asset == ScanScoreStage.name:
        return Redo([], [], _mark_scans(study, names))
    every = study.plan.tasks
    if not (of_asset := [task for task in every if asset in {task.asset, task.stage.name}]):
        assets = dict.fromkeys([*(task.asset for task in every), ScanScoreStage.name])
        raise StudyError(f"The study has no asset '{asset}'. {suggest(asset, assets)}")
    chosen = [] if names else of_asset
    for name in names:
        keys = {task.artifact.key for task in study.plan.tasks_of([name])}
        cohorts = {leaf.name for leaf in study.plan.cohort(name).leaves} if name in study.settings.cohorts else ()
        named = [
            task
            for task in of_asset
            if name in _spellings(task) or task.artifact.key in keys or task.cohort in {name, *cohorts}
        ]
        if not named:
            known = dict.fromkeys(task.subject for task in of_asset)
            raise StudyError(f"'{name}' has no {asset}. {suggest(name, known)}")
        chosen += named
    return Redo(chosen, with_needs(with_dependants(chosen, every)), [])


def audit_redo(study: LiveStudy, asset: str, names: Collection[str]) -> None:
    study.remember()
    audit(study.store, "redo", asset, f"It was asked for again, for {some_of(names) or 'the whole study'}.")


def _spellings(task: Task) -> set[str]:
    return {task.subject, f"{task.cohort}/{task.subject}", task.partition}


def _mark_scans(study: LiveStudy, names: Collection[str]) -> list[Inbox]:
    """Add the named scans to their inboxes' `redo`, and return those inboxes."""
    scans = [(inbox, scan_id) for inbox in study.inboxes for scan_id in inbox.known_files]
    for name in names or [""]:
        named = [
            (inbox, scan_id)
            for inbox, scan_id in scans
            if name in {"", inbox.name, inbox.settings.experiment or inbox.name, scan_id, f"{inbox.name}/{scan_id}"}
        ]
        if not named:
            known = [*study.settings.inboxes, *(scan_id for _, scan_id in scans)]
            raise StudyError(
                f"There is no scored scan in '{name}'. {suggest(name, known)}" if name else "No scan has a score yet."
            )
        for inbox, scan_id in named:
            inbox.redo.add(scan_id)
    return [inbox for inbox in study.inboxes if inbox.redo]
