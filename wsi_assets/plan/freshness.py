"""Which tasks are done, and why the others are not."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from wsi_assets.plan.inboxes import Arrived, InboxPlan
from wsi_assets.stages.task import Task
from wsi_assets.store.ledger import read_ledger, write_ledger

State = Literal["done", "new", "stale", "failed"]


class Finding(NamedTuple):
    task: Task
    state: State
    why: str = ""


def assess(store: Path, tasks: Iterable[Task]) -> list[Finding]:
    last_made = read_ledger(store / "last_made.json")
    return [_assess(task, last_made.get(_slot(task))) for task in tasks]


def assess_scans(inboxes: Iterable[InboxPlan]) -> Iterator[Finding]:
    for inbox in inboxes:
        look = inbox.look(patient=False)
        groups: list[tuple[list[Arrived], State, str]] = [
            (look.scored, "done", ""),
            (look.new, "new", "no score for this file"),
            (look.outdated, "stale", "changed: model"),
        ]
        for scans, state, why in groups if inbox.model else ():
            for scan in scans:
                task = inbox.tasks(scan, paired=False)[-1]
                failure = task.artifact.failure() if state != "done" else None
                yield Finding(task, "failed", failure.message) if failure else Finding(task, state, why)


def note_made(store: Path, tasks: Iterable[Task]) -> None:
    """Remember the current keys, to compare with when the study next changes."""
    last_made = read_ledger(store / "last_made.json")
    if (now := last_made | {_slot(task): task.artifact.key for task in tasks}) != last_made:
        write_ledger(store / "last_made.json", now)


def _slot(task: Task) -> str:
    return f"{task.asset} {task.partition} {task.subject}"


def _assess(task: Task, last_key: str | None) -> Finding:
    if task.artifact.record():
        return Finding(task, "done")
    if failure := task.artifact.failure():
        return Finding(task, "failed", failure.message)
    if last_key is None:
        return Finding(task, "new", "not made yet")
    if not (last := replace(task.artifact, key=last_key).record()):
        return Finding(task, "stale", "its stored files are gone or damaged")
    changed = [name for name, value in task.made_from.items() if last.made_from.get(name) != value]
    return Finding(task, "stale", f"changed: {', '.join(changed)}")
