"""`wsi-assets run`: do the work, publish, and sum up."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from wsi_assets.cli.leaderboard import print_leaderboard
from wsi_assets.cli.printing import complain, print_answer, progress_bars, say
from wsi_assets.cli.status import nothing_to_do, print_notes
from wsi_assets.defs.runner import Runner
from wsi_assets.errors import Status, WsiAssetsError, some_of
from wsi_assets.operations.opening import checked
from wsi_assets.operations.redoing import audit_redo, choose_redo
from wsi_assets.operations.reporting import front_page
from wsi_assets.operations.status import has_changed
from wsi_assets.plurals import counted
from wsi_assets.scoring import NOTICE
from wsi_assets.serving.inbox import Inbox
from wsi_assets.stages.experiment.report import ReportStage
from wsi_assets.stages.experiment.statistics import StatisticsStage
from wsi_assets.stages.scan.scan_score import ScanScoreStage
from wsi_assets.stages.task import Task
from wsi_assets.store.stamps import require_own_database


def run_study(path: Path, names: Collection[str], *, strict: bool = False, redo: str | None = None) -> int:
    """Return the exit code."""
    started = datetime.now(UTC).isoformat()
    study = checked(path)  # Everything is published, so everything must be right before any work.
    chosen, tasks, inboxes = choose_redo(study, redo, names) if redo else ([], *study.named(names))
    if redo:
        audit_redo(study, redo, names)
    with progress_bars() as on_progress:
        runner = Runner(study, publishes=False, on_progress=on_progress, redo=chosen)
        report = _make(runner, tasks, inboxes)

    undone = [task for task in tasks if not runner.is_done(task)]
    is_edited = has_changed(study)
    _print_work(runner, started, is_complete=not (undone or runner.failures or is_edited))
    print_leaderboard(study.settings.folder, {task.subject for task in tasks if task.asset == StatisticsStage.name})
    _print_new_scores(runner)
    unusable = print_notes(study, tasks, inboxes) + sum(score.prediction.status != Status.OK for score in runner.scores)
    for note in runner.notes:
        say(note)
    for inbox in (inbox for inbox in inboxes if inbox.redo):
        gone = counted(len(inbox.redo), "scan is", "scans are")
        say(f"{inbox.name}: {gone} gone or failed, and not scored again: {some_of(sorted(inbox.redo))}.")
    say(f"Report: {report}")
    if is_edited:
        complain("The study changed during the run, whose results are of the study as it was before. Run again.")
    for failure in runner.failures:
        complain(f"Failed: {failure}")
    if undone:
        complain(f"{counted(len(undone), 'task is', 'tasks are')} not done. What is done is kept: run again to go on.")
    return 1 if undone or runner.failures or (strict and unusable) else 0


def report_study(path: Path) -> int:
    """Write the pages from what is done, training nothing. Return the exit code."""
    study = checked(path)
    reports = [task for task in study.plan.tasks if isinstance(task.stage, ReportStage | StatisticsStage)]
    with progress_bars() as on_progress:
        runner = Runner(study, publishes=False, on_progress=on_progress)
        print(_make(runner, reports, []))
    if behind := dict.fromkeys(task.subject for task in reports if not runner.is_done(task)):
        say(f"The pages of {some_of(behind)} are incomplete until `wsi-assets run`.")
    for failure in runner.failures:
        complain(f"Failed: {failure}")
    return int(bool(runner.failures))


def _make(runner: Runner, tasks: Sequence[Task], inboxes: Sequence[Inbox]) -> Path:
    """The first worker starts while Dagster does, since each takes seconds."""
    front_page(runner.plan)  # These may refuse, and should before the work.
    require_own_database(runner.study.settings.folder)
    with closing(runner):
        if undone := [task for task in tasks if not runner.is_done(task)]:
            runner.workers.start()
        for choice in {task.device for task in undone}:
            runner.workers.survey(choice)  # A GPU that was asked for must work, before any work is done.
        from wsi_assets.defs.in_process import Terminated, make_and_publish
        from wsi_assets.defs.instance import open_instance

        with open_instance(runner.study.settings) as instance:
            try:
                return make_and_publish(runner, tasks, inboxes, instance)
            except Terminated:
                raise WsiAssetsError("The run was stopped. What is done is kept: run again to go on.") from None


def _print_work(runner: Runner, started: str, *, is_complete: bool) -> None:
    made, reused = Counter[str](), Counter[str]()
    for task in runner.made:
        stored = runner.study.freshness.stored(task.artifact)
        (reused if stored and stored.reused and stored.created_at < started else made)[task.asset] += 1
    made.update(ScanScoreStage.name for _ in runner.scores)
    for sentence, counts in (("Made {}.", made), ("Reused {}, whose inputs came out the same.", reused)):
        if counts:
            say(sentence.format(", ".join(f"{count} {asset}" for asset, count in counts.items())))
    if is_complete and not (made or reused):
        say(nothing_to_do(runner.study))


def _print_new_scores(runner: Runner) -> None:
    rows = []
    for score in runner.scores:
        inbox, own = runner.study.identities.name_of("inbox", score.inbox_id), score.prediction
        rows.append((inbox, score.scan_id, own.status, own.in_words, own.confidence, own.reason or own.warning))
    if rows:
        print()
        print_answer(("inbox", "scan_id", "status", "predicted", "confidence", "doubt"), rows)
        say(NOTICE)
