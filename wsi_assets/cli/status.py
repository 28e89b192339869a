"""`wsi-assets status` and `run --dry-run`."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import get_args

from wsi_assets.cli.printing import print_answer, say
from wsi_assets.cli.warnings import print_warnings
from wsi_assets.operations.opening import checked
from wsi_assets.operations.redoing import choose_redo
from wsi_assets.operations.status import due_tasks, findings_of, inbox_notes, lag_of_database, undeployed_notes
from wsi_assets.operations.warnings import scan_warnings, study_warnings
from wsi_assets.plan.freshness import Finding, State
from wsi_assets.serving.inbox import Inbox
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.stages.task import Task
from wsi_assets.store.layout import DATABASE


def print_status(path: Path) -> None:
    study = checked(path, only_looking=True)
    findings = findings_of(study, study.plan.tasks, study.inboxes)
    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for task, state, _ in findings:
        owner = task.partition.partition(".")[0].partition("|")[0]
        counts[owner, task.asset][state] += 1
    states = [state for state in get_args(State) if state != "outdated" or any(own[state] for own in counts.values())]
    print_answer(
        ("of", "asset", *states), [(*of, *(own[state] or None for state in states)) for of, own in counts.items()]
    )
    print()
    _print_due(study, findings)
    print_notes(study, study.plan.tasks, study.inboxes)


def print_dry_run(path: Path, names: Collection[str], redo: str | None) -> None:
    study = checked(path, only_looking=True)
    chosen, tasks, inboxes = choose_redo(study, redo, names) if redo else ([], *study.named(names))
    _print_due(study, findings_of(study, tasks, inboxes, redo=chosen))
    print_notes(study, tasks, inboxes)


def print_notes(study: LiveStudy, tasks: Sequence[Task], inboxes: Sequence[Inbox]) -> int:
    """Return how many of the cohorts' slides are unusable."""
    unusable = print_warnings([*study_warnings(study, tasks), *scan_warnings(inboxes)])
    for note in (*inbox_notes(study, inboxes), *undeployed_notes(study, _experiments(study, tasks, inboxes))):
        say(note)
    return unusable


def nothing_to_do(study: LiveStudy) -> str:
    is_waiting = any(undeployed_notes(study, study.settings.experiments))
    return "Nothing to do, but a newer model waits." if is_waiting else "Nothing to do: everything is up to date."


def _experiments(study: LiveStudy, tasks: Sequence[Task], inboxes: Sequence[Inbox]) -> list[str]:
    named = {task.columns.get("experiment") for task in tasks}
    named |= {one.settings.experiment for inbox in inboxes for one in inbox.with_chains}
    return [name for name in study.settings.experiments if name in named]


def _print_due(study: LiveStudy, findings: Iterable[Finding]) -> None:
    if rows := [(due.asset, len(due.tasks), due.state, due.why, due.subjects) for due in due_tasks(findings)]:
        print_answer(("to make", "tasks", "state", "why", "for"), rows)
    if lag := lag_of_database(study, is_settled=not rows):
        lead = "Nothing to do but to publish: " if lag == "the study" else ""
        print(f"{lead}{DATABASE} is behind {lag}. `wsi-assets run` renews it.")
    elif not rows:
        print(nothing_to_do(study))
