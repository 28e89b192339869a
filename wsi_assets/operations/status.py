"""What is done, stale or failed, what each inbox waits for, and what `--redo` would make again."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from wsi_assets.engine.freshness import State, TaskState, assess
from wsi_assets.engine.queries import is_of_another_release
from wsi_assets.engine.task import Task
from wsi_assets.errors import StudyError, counted, some_of, suggest
from wsi_assets.grouping import grouped
from wsi_assets.operations.opening import open_live_study
from wsi_assets.operations.publishing import is_published, scores_are_published, terms_of
from wsi_assets.operations.results import lacks_records
from wsi_assets.pipeline.registry import with_dependants, with_needs
from wsi_assets.pipeline.scan.scan_score import ScanScoreStage
from wsi_assets.serving.inbox import Arrived, Inbox
from wsi_assets.serving.inventory import Inventory
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.serving.score_log import Score
from wsi_assets.serving.shift_watch import shift_note
from wsi_assets.serving.webhook import undelivered


class Due(NamedTuple):
    """An asset's tasks that are to be made for one reason."""

    asset: str
    state: State
    why: str
    tasks: list[Task]

    @property
    def subjects(self) -> str:
        return some_of((task.subject for task in self.tasks), 4)


def task_states(
    study: LiveStudy, tasks: Sequence[Task], inboxes: Iterable[Inbox], *, redo: Collection[Task] = ()
) -> list[TaskState]:
    keys = {task.artifact.key for task in redo}
    assessed = assess(study.store, tasks, study.freshness)
    states = [TaskState(one.task, "stale", "--redo") if one.task.artifact.key in keys else one for one in assessed]
    return states + [one for inbox in inboxes if inbox.can_score for one in _of_scans(study.looked_at(inbox))]


def due_tasks(states: Iterable[TaskState]) -> list[Due]:
    """A slide counts once, however many geometries it is cut in. What was last made of it is of the last of them."""
    once = {(one.task.slot, one.state): one for one in states if one.is_due}
    by_reason = grouped(((task.asset, state, why), task) for task, state, why in once.values())
    return [Due(*reason, tasks) for reason, tasks in by_reason.items()]


def present_scores(inbox: Inbox) -> dict[str, Score]:
    """Return the present scores of the inbox and its chains, by partition."""
    scores = ((one, one.present_score(scan_id)) for one in inbox.with_chains for scan_id in inbox.log.changes(inbox.id))
    return {one.partition_of(score.scan_id): score for one, score in scores if score}


def inbox_notes(study: LiveStudy, inboxes: Iterable[Inbox]) -> Iterator[str]:
    for inbox in inboxes:
        found = study.looked_at(inbox)
        yield from (f"{inbox.name}: {note}" for note in folder_notes(inbox, found))
        yield from (f"{inbox.name}: {note}" for note in filter(None, [shift_note(inbox)]))
        waiting = [*found.new, *found.to_rescore, *found.without_model]
        for one in inbox.with_chains:
            unscored = [scan.scan_id for scan in waiting if scan.inbox is one]
            if unscored and one.model_identity:
                scans_are = counted(len(unscored), "scan is", "scans are")
                yield f"{one.name}: {scans_are} not scored yet: {some_of(unscored)}."
            elif unscored:
                scans_wait = counted(len(unscored), "scan waits", "scans wait")
                yield f"{one.name}: {scans_wait} for a model of {one.settings.experiment}: {some_of(unscored)}."


def folder_notes(inbox: Inbox, found: Inventory) -> Iterator[str]:
    if found.fault:
        yield found.fault
    if isinstance(folder := inbox.settings.folder, Path) and not folder.is_dir():
        yield f"its folder {folder} does not exist{' any more' if inbox.known_files else ' yet'}."
    if found.unreachable:
        yield f"these files cannot be read: {some_of(found.unreachable)}."
    yield from filter(None, [undelivered(inbox)])


def undeployed_notes(study: LiveStudy, experiments: Iterable[str]) -> Iterator[str]:
    """Name whatever keeps to one version of these experiments while another is their latest training."""
    inboxes = study.inboxes_with_chains
    for versions in map(study.versions, experiments):
        keeping = [one.name for one in inboxes if one.settings.experiment == versions.name]
        keeping += [versions.name] if versions.history.by_hand and not keeping else []
        if keeping and (live := versions.history.live) and versions.awaits_deployment(study.freshness):
            remedy = f"For the newer training that waits: wsi-assets deploy {versions.name}"
            yield from (f"{name} stays at version {live.number}. {remedy}" for name in keeping)


def lag_of_database(study: LiveStudy, *, is_settled: bool) -> str | None:
    """Say what the database lacks. While tasks are due, it goes without saying that it lacks their results."""
    if is_of_another_release(study.settings.folder):
        return "this release"
    if lacks_records(study.settings.folder):
        return "the records of scores, deployments and reviews"
    if is_settled and study.plan.tasks and not is_published(study):
        return "the study"
    unpublished = [one.name for one in study.inboxes if one.log.of(one.id) and not scores_are_published(one)]
    return f"the inbox {unpublished[0]}" if is_settled and unpublished else None


def has_changed(study: LiveStudy) -> bool:
    """Tell whether the study has been edited since it was planned."""
    try:
        now = open_live_study(study.settings.folder, only_looking=True).plan
        return terms_of(now) != terms_of(study.plan) or now.study.inboxes != study.settings.inboxes
    except StudyError:
        return True


def _of_scans(found: Inventory) -> Iterator[TaskState]:
    waiting: list[tuple[list[Arrived], State, str]] = [
        (found.new, "new", "no score for this file"),
        (found.to_rescore, "stale", "outdated, or --redo"),
        (found.incomplete, "stale", "it lacks its heatmap or its first scan"),
    ]
    for scans, state, why in waiting:
        for task in (scan.task for scan in scans):
            failure = task.artifact.failure()
            yield TaskState(task, "failed", failure.message) if failure else TaskState(task, state, why)
    for scan in (scan for scan in found.scored if scan.inbox.can_score):
        yield TaskState(scan.task, "outdated" if scan.score and scan.inbox.is_outdated(scan.score) else "done")


def choose_tasks(
    study: LiveStudy, names: Collection[str], redo: str | None
) -> tuple[list[Task], list[Task], list[Inbox]]:
    """Return the tasks to make again, all the tasks that the names ask for, and the inboxes."""
    if not redo:
        return [], *study.named(names)
    if redo == ScanScoreStage.name:
        return [], [], _mark_scans(study, names)
    chosen = _tasks_to_redo(study, redo, names)
    return chosen, with_needs(with_dependants(chosen, study.plan.tasks)), []


def _tasks_to_redo(study: LiveStudy, asset: str, names: Collection[str]) -> list[Task]:
    """A name is anything that `run` takes, a slide, `cohort/slide` or `experiment/fold`."""
    every = study.plan.tasks
    if not (of_asset := [task for task in every if asset in {task.asset, task.stage.name}]):
        assets = dict.fromkeys([*(task.asset for task in every), ScanScoreStage.name])
        raise StudyError(f"The study has no asset '{asset}'. {suggest(asset, assets)}")
    chosen = [] if names else of_asset
    for name in names:
        keys = {task.artifact.key for task in study.plan.tasks_of([name])}
        cohorts = {leaf.name for leaf in study.plan.cohort(name).leaves} if name in study.settings.cohorts else ()
        named = [task for task in of_asset if task.artifact.key in keys or task.cohort in {name, *cohorts}]
        named += [task for task in of_asset if name in {task.subject, f"{task.cohort}/{task.subject}", task.partition}]
        if not named:
            raise StudyError(f"'{name}' has no {asset}. {suggest(name, (task.subject for task in of_asset))}")
        chosen += named
    return chosen


def _mark_scans(study: LiveStudy, names: Collection[str]) -> list[Inbox]:
    """Add the named scans to their inboxes' `redo`, and return those inboxes."""
    scans_by_name = defaultdict(list)
    for inbox in study.inboxes:
        for scan_id in inbox.known_files:
            for name in (inbox.name, inbox.settings.experiment or inbox.name, scan_id, f"{inbox.name}/{scan_id}"):
                scans_by_name[name].append((inbox, scan_id))
    if not scans_by_name and not names:
        raise StudyError("No scan has a score yet.")
    for name in names or scans_by_name:
        if name not in scans_by_name:
            raise StudyError(f"There is no scored scan in '{name}'. {suggest(name, scans_by_name)}")
        for inbox, scan_id in scans_by_name[name]:
            inbox.redo.add(scan_id)
    return [inbox for inbox in study.inboxes if inbox.redo]
