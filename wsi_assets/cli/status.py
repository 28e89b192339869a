"""`wsi-assets status` and `run --dry-run`."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import get_args

from wsi_assets.cli.printing import print_answer, say
from wsi_assets.doubts import Doubt, Effect
from wsi_assets.engine.freshness import State, TaskState
from wsi_assets.engine.layout import DATABASE
from wsi_assets.engine.task import Task
from wsi_assets.errors import some_of
from wsi_assets.operations.opening import open_valid_study
from wsi_assets.operations.status import (
    choose_tasks,
    due_tasks,
    inbox_notes,
    lag_of_database,
    task_states,
    undeployed_notes,
)
from wsi_assets.operations.warnings import StudyWarning, scan_warnings, study_warnings
from wsi_assets.serving.inbox import Inbox
from wsi_assets.serving.live_study import LiveStudy

_LINES_PER_KIND = 8
_LEADS = {Effect.EXCLUDE: "Left out:", Effect.MARK: "Warning:", Effect.INFORM: "Note:"}


def print_warnings(warnings: Iterable[StudyWarning]) -> int:
    """Return how many of the cohorts' slides are unusable."""
    subjects: dict[str, dict[str, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    for one in warnings:
        subjects[one.kind][one.message][f"{one.cohort}/{one.subject}" if one.is_of_file else one.subject] = None
    for kind, by_message in subjects.items():
        lead = "Unusable:" if kind.endswith(Doubt.UNUSABLE) else _LEADS[Doubt.of(kind).outcome]
        for message, own in list(by_message.items())[:_LINES_PER_KIND]:
            say(f"{lead} {some_of(own)}{'' if kind.endswith(Doubt.UNUSABLE) else '.'} {message}")
        if len(by_message) > _LINES_PER_KIND:
            query = f"FROM warnings WHERE kind = '{kind}'"
            say(f'{lead} {len(by_message) - _LINES_PER_KIND} more of this kind. For all: wsi-assets sql "{query}"')
    return sum(map(len, subjects[Doubt.UNUSABLE].values()))


def print_status(path: Path) -> None:
    study = open_valid_study(path, only_looking=True)
    states = task_states(study, study.plan.tasks, study.inboxes)
    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for asset, partition, _, state in dict.fromkeys(
        (one.asset, one.partition, one.subject, state) for one, state, _ in states
    ):
        owner = partition.partition(".")[0].partition("|")[0]
        counts[owner, asset][state] += 1
    shown = [state for state in get_args(State) if state != "outdated" or any(own[state] for own in counts.values())]
    print_answer(
        ("of", "asset", *shown), [(*of, *(own[state] or None for state in shown)) for of, own in counts.items()]
    )
    print()
    _print_due(study, states)
    print_notes(study, study.plan.tasks, study.inboxes)


def print_dry_run(path: Path, names: Collection[str], redo: str | None) -> None:
    study = open_valid_study(path, only_looking=True)
    chosen, tasks, inboxes = choose_tasks(study, names, redo)
    _print_due(study, task_states(study, tasks, inboxes, redo=chosen))
    print_notes(study, tasks, inboxes)


def print_notes(study: LiveStudy, tasks: Sequence[Task], inboxes: Sequence[Inbox]) -> int:
    """Return how many of the cohorts' slides are unusable."""
    unusable = print_warnings([*study_warnings(study, tasks), *scan_warnings(inboxes)])
    for note in (*inbox_notes(study, inboxes), *undeployed_notes(study, _experiments(study, tasks, inboxes))):
        say(note)
    return unusable


def nothing_to_do(study: LiveStudy) -> str:
    if not (study.plan.names or study.settings.inboxes):
        return "Nothing to do: study.toml defines no cohort, experiment or inbox."
    is_waiting = any(undeployed_notes(study, study.settings.experiments))
    return "Nothing to do, but a newer model waits." if is_waiting else "Nothing to do: everything is up to date."


def _experiments(study: LiveStudy, tasks: Sequence[Task], inboxes: Sequence[Inbox]) -> list[str]:
    named = {task.columns.get("experiment") for task in tasks}
    named |= {one.settings.experiment for inbox in inboxes for one in inbox.with_chains}
    return [name for name in study.settings.experiments if name in named]


def _print_due(study: LiveStudy, states: Iterable[TaskState]) -> None:
    if rows := [(due.asset, len(due.tasks), due.state, due.why, due.subjects) for due in due_tasks(states)]:
        print_answer(("to make", "tasks", "state", "why", "for"), rows)
    if lag := lag_of_database(study, is_settled=not rows):
        lead = "Nothing to do but to publish: " if lag == "the study" else ""
        print(f"{lead}{DATABASE} is behind {lag}. `wsi-assets run` renews it.")
    elif not rows:
        print(nothing_to_do(study))
