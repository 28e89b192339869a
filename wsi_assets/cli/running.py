"""`wsi-assets run`: do the work, publish, and sum up."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path

from wsi_assets.cli.printing import complain, print_answer, progress_bars, say
from wsi_assets.cli.status import print_slide_notes
from wsi_assets.defs.in_process import materialise
from wsi_assets.defs.runner import Runner
from wsi_assets.plan.publishing import publish
from wsi_assets.plan.study import Plan
from wsi_assets.store.queries import ask


def run_study(path: Path, names: Collection[str], *, strict: bool = False) -> int:
    """Return the exit code."""
    plan = Plan.of(path)
    plan.tasks()  # Everything is published, so everything must be right before any work.
    tasks = plan.tasks(names)
    plan.remember_slides()
    with progress_bars() as on_progress:
        runner = Runner(plan, publishes=False, on_progress=on_progress)
        try:
            materialise(runner, tasks)
        finally:
            publish(plan.study.folder)

    made = Counter(task.asset for task in runner.made)
    undone = [task for task in tasks if not task.artifact.record()]
    if made:
        say("Made " + ", ".join(f"{count} {asset}" for asset, count in made.items()) + ".")
    elif not undone:
        say("Nothing to do: everything is up to date.")
    unusable = print_slide_notes(plan, {task.cohort for task in tasks})
    columns, rows = ask(plan.study.folder, "leaderboard")
    measured = {task.subject for task in tasks if task.asset == "metrics"}
    if rows := [row for row in rows if row[0] in measured]:
        print_answer(columns, rows)
    for task, message in runner.failures:
        complain(f"Failed: {task.asset} of {task.subject}. {message}")
    if undone:
        complain(f"{len(undone)} tasks are not done. What is done is kept: run again to go on.")
    return 1 if undone or (strict and unusable) else 0
