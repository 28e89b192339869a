"""Which tasks are done, and why the others are not."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from wsi_assets.drafts import read_cache, write_cache
from wsi_assets.engine.artifacts import Artifact, Metadata
from wsi_assets.engine.task import Task, upstream_hash
from wsi_assets.errors import some_of

State = Literal["done", "new", "stale", "failed", "outdated"]
"""Only a score can be outdated: it would come out otherwise now, and is kept as it is."""
_LAST_MADE = "last_made.json"


class TaskState(NamedTuple):
    task: Task
    state: State
    why: str = ""

    @property
    def is_due(self) -> bool:
        return self.state not in {"done", "outdated"}


class Freshness:
    """The store at one moment. Each artefact is looked at once, until `refresh`."""

    def __init__(self) -> None:
        self._stored: dict[str, Metadata | None] = {}
        self._current: dict[str, Metadata | None] = {}

    def forget(self, remade: Task) -> None:
        self._stored.pop(remade.artifact.key, None)
        self._current.clear()

    def refresh(self) -> None:
        """Look again for what was absent."""
        self._stored = {key: metadata for key, metadata in self._stored.items() if metadata}
        self._current.clear()

    def stored(self, artifact: Artifact) -> Metadata | None:
        if artifact.key not in self._stored:
            self._stored[artifact.key] = artifact.metadata()
        return self._stored[artifact.key]

    def current(self, task: Task) -> Metadata | None:
        """Return the artefact's metadata, unless it is absent or something that it read has changed since."""
        if (key := task.artifact.key) not in self._current:
            own = self.stored(task.artifact)
            self._current[key] = own if own and self._has_same_upstream(task, own) else None
        return self._current[key]

    def is_done(self, task: Task) -> bool:
        return (own := self.current(task)) is not None and not task.can_complete(own)

    def _has_same_upstream(self, task: Task, own: Metadata) -> bool:
        """Tell whether what the task read is unchanged. An absent input is compared once it has been made again."""
        present = [metadata for read in task.reads if (metadata := self.stored(read.artifact))]
        if any(self.stored(read.artifact) and not self.current(read.task) for read in task.reads):
            return False
        return len(present) < len(task.reads) or own.origin.upstream in {None, upstream_hash(present)}


def assess(store: Path, tasks: Iterable[Task], freshness: Freshness) -> list[TaskState]:
    last_made = read_cache(store / _LAST_MADE)
    return [_assess(task, last_made.get(task.slot), freshness) for task in tasks]


def of_earlier_versions(store: Path, tasks: Iterable[Task], freshness: Freshness) -> Iterator[Artifact]:
    """Yield what an earlier release made for tasks that are not done now. The next run will reuse most of it."""
    last_made = read_cache(store / _LAST_MADE)
    for task in tasks:
        if not freshness.stored(task.artifact) and (key := last_made.get(task.slot)):
            last = freshness.stored(artifact := replace(task.artifact, key=key))
            if last and last.origin.versions != dict(task.versions):
                yield artifact


def note_made(store: Path, tasks: Iterable[Task]) -> None:
    """Remember the current keys, to compare with when the study next changes."""
    last_made = read_cache(store / _LAST_MADE)
    if (now := last_made | {task.slot: task.artifact.key for task in tasks}) != last_made:
        write_cache(store / _LAST_MADE, now)


def last_made_of(store: Path, asset: str, experiment: str) -> Artifact | None:
    """Return what was last published as an experiment's asset, whatever the study asks for now."""
    key = read_cache(store / _LAST_MADE).get(f"{asset} {experiment} {experiment}")
    return Artifact(store, asset, key) if key else None


def _assess(task: Task, last_key: str | None, freshness: Freshness) -> TaskState:
    if freshness.is_done(task):
        return TaskState(task, "done")
    if failure := task.artifact.failure():
        return TaskState(task, "failed", failure.message)
    if freshness.current(task):
        return TaskState(task, "stale", "a slide that it lacked is back")
    if freshness.stored(task.artifact):
        return TaskState(task, "stale", "an input was made again, and came out otherwise")
    if last_key is None:
        return TaskState(task, "new", "not made yet")
    if not (last := freshness.stored(replace(task.artifact, key=last_key))):
        return TaskState(task, "stale", "its stored files are gone or damaged")
    return TaskState(
        task, "stale", f"changed: {some_of(_changes(task, last.origin.inputs)) or 'the order of its inputs'}"
    )


def _changes(task: Task, before: Mapping[str, str]) -> list[str]:
    """Name the inputs that differ. Other splits read other bags, which must not be told as a change in those bags."""
    changed = [name for name in {**task.inputs, **before} if before.get(name) != task.inputs.get(name)]
    following = {kind for name in changed for kind in task.kinds.get(name, ())}
    return [name for name in changed if name not in following or name in task.kinds]
