"""`wsi-assets run`, `report` and `status`: do the work or say what it would be, and sum up the results."""

import signal
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import get_args

from wsi_assets.cli.idling import Receipt
from wsi_assets.cli.printing import complain, print_answer, progress_bars, say
from wsi_assets.doubts import Doubt, Effect
from wsi_assets.engine.database import Row
from wsi_assets.engine.freshness import State, TaskState
from wsi_assets.engine.layout import DATABASE, HISTORY
from wsi_assets.engine.queries import ask, open_results
from wsi_assets.engine.task import Task
from wsi_assets.errors import Status, WsiAssetsError, counted, some_of
from wsi_assets.grouping import grouped
from wsi_assets.operations.opening import open_valid_study
from wsi_assets.operations.publishing import front_page
from wsi_assets.operations.status import (
    choose_tasks,
    due_tasks,
    has_changed,
    inbox_notes,
    lag_of_database,
    task_states,
    undeployed_notes,
)
from wsi_assets.operations.updating import Update
from wsi_assets.operations.warnings import StudyWarning, scan_warnings, study_warnings
from wsi_assets.operations.watching import add_results, is_at_rest, snapshot_of_inputs
from wsi_assets.pipeline.experiment.report import ReportStage
from wsi_assets.pipeline.experiment.statistics import StatisticsStage
from wsi_assets.pipeline.scan.scan_score import ScanScoreStage
from wsi_assets.reports.experiment import AGAINST_COVARIATES, against_covariates
from wsi_assets.reports.wording import capitalised, metric_name
from wsi_assets.scoring import NOTICE
from wsi_assets.serving.inbox import Inbox
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.study.schema import StudySettings

_CHOSEN = "SELECT DISTINCT experiment, member FROM selections WHERE deployed ORDER BY ALL"
_REVIEWED = """FROM reviewed_metrics SEMI JOIN headline_metrics USING (experiment, cohort, part, level, metric)
    WHERE corrected + unfit > 0 AND value NOT NULL ORDER BY experiment, part DESC, cohort"""
_HELD_OUT = {"site": "That is with whole sites held out.", "patient": "That is with patients held out, and not sites."}
_OF_AUC = ("auc_mean", "auc_sd", "balanced_accuracy", "pooled", "low", "high")
_OF_OTHER_METRICS = ("mean", "sd", "pooled", "low", "high")
_LINES_PER_KIND = 8
_LEADS = {Effect.EXCLUDE: "Left out:", Effect.MARK: "Warning:", Effect.INFORM: "Note:"}


def print_leaderboard(study_folder: Path, experiments: Collection[str]) -> None:
    def rows_of(query: str) -> list[Row]:
        columns, answer = ask(study_folder, query)
        rows = (dict(zip(columns, row, strict=True)) for row in answer)
        return [row for row in rows if row["experiment"] in experiments]

    if not experiments:
        return
    with open_results(study_folder):  # The queries then share one DuckDB, which is slow to start.
        results, reviewed, chosen, compared = map(rows_of, ("leaderboard", _REVIEWED, _CHOSEN, AGAINST_COVARIATES))
    tables = grouped(((row["metric"] or "auc", row["cohort"], row["part"]), row) for row in results)
    for metric, cohort, part in sorted(tables, key=lambda table: table[0]):
        _print_table(metric, f"the {part} set of {cohort}", tables[metric, cohort, part])
    for row in reviewed:
        judged = f"the {row['part']} set of {row['cohort']} is judged by the sheet"
        say(f"{row['experiment']}: {judged}. As reviewed, which flatters, it gives {row['value']:.3f}.")
    for row in chosen:
        say(f"{row['experiment']}: its model is {row['member']}, the best on validation over all folds.")
    for row in compared:
        say(f"{row['experiment']}: {against_covariates(row)}")


def _print_table(metric: str, whom: str, rows: Sequence[Row]) -> None:
    """What all the rows share goes into the caption."""
    caption, columns = f"{capitalised(metric_name(metric))} on {whom}", ["experiment"]
    (folds, excluded), *others = {(row["folds"], row["excluded"]) for row in rows}
    if others or None in (folds, excluded):
        columns += ["folds", "excluded"]
    else:
        caption += f", over {counted(folds, 'fold')}, with {counted(excluded, 'slide')} excluded"
    held_out, *differing = {row["held_out"] for row in rows}
    columns += ["held_out"] if differing else []
    columns += ["validation"] if any(row["sweep"] for row in rows) else []
    columns += _OF_AUC if metric == "auc" else _OF_OTHER_METRICS
    print(f"\n{caption}:")
    # A heading of two lines takes half the width.
    headings = [name.replace("balanced_", "balanced\n") for name in columns]
    print_answer(headings, [[row[name] for name in columns] for row in rows], decimals=3)
    if not differing:
        print(_HELD_OUT[held_out or "patient"])
    marked = grouped((kind, row["experiment"]) for row in rows for kind in row["marks"] or ())
    for kind, names in marked.items():
        print(f"Marked {kind} ({some_of(names)}): {Doubt.of(kind).message}")


def run_study(path: Path, names: Collection[str], *, strict: bool = False, redo: str | None = None) -> int:
    """Return the exit code."""
    started = datetime.now(UTC).isoformat()
    receipt = Receipt(path, names)
    snapshot = snapshot_of_inputs(receipt.folder)
    with progress_bars() as on_progress:
        update = Update.of(path, names, redo, on_progress)
        _run(update)
    add_results(snapshot, update.study)  # First, so that whatever the checks below miss still voids the receipt.

    study, undone, is_edited = update.study, update.undone, has_changed(update.study)
    is_complete = not (undone or update.failures or is_edited)
    _print_work(update, started, is_complete=is_complete)
    with receipt.copying():
        print_leaderboard(receipt.folder, {one.subject for one in update.tasks if one.asset == StatisticsStage.name})
    _print_new_scores(update)
    with receipt.copying():
        unusable = print_notes(study, update.tasks, update.inboxes)
    for note in update.notes:
        say(note)
    for inbox in (inbox for inbox in update.inboxes if inbox.redo):
        gone = counted(len(inbox.redo), "scan is", "scans are")
        say(f"{inbox.name}: {gone} gone or failed, and not scored again: {some_of(sorted(inbox.redo))}.")
    with receipt.copying():
        say(f"Report: {front_page(study.plan)}")
    if is_edited:
        complain("The study changed during the run, whose results are of the study as it was before. Run again.")
    for failure in update.failures:
        complain(f"Failed: {failure}")
    if undone:
        complain(f"{counted(len(undone), 'task is', 'tasks are')} not done. What is done is kept: run again to go on.")
    is_recorded = not is_edited and _tell_dagster(study)  # Dagster shows the study as it is now.
    if is_complete and is_recorded and not redo and is_at_rest(study, update.tasks, update.inboxes):
        snapshot.add([receipt.folder / HISTORY])
        receipt.save(snapshot, headline=nothing_to_do(study), unusable=unusable)
    unusable += sum(score.prediction.status != Status.OK for score in update.scores)
    return 1 if undone or update.failures or (strict and unusable) else 0


def keeps_history(study: StudySettings) -> bool:
    """`ui` begins Dagster's history, and enters all that is stored by then. Until that, a run need not pay for it."""
    return bool(study.compute.postgres) or (study.folder / HISTORY).exists()


def _tell_dagster(study: LiveStudy) -> bool:
    """Return whether its history lacks nothing."""
    if not keeps_history(study.settings):
        return True
    from wsi_assets.defs.instance import record_in_own_instance  # Dagster takes seconds to import.

    return record_in_own_instance(study)


def report_study(path: Path) -> int:
    """Write the pages from what is done, training nothing. Return the exit code."""
    study = open_valid_study(path)
    reports = [task for task in study.plan.tasks if isinstance(task.stage, ReportStage | StatisticsStage)]
    with progress_bars() as on_progress:
        update = Update(study, reports, on_progress=on_progress)
        _run(update)
    print(front_page(study.plan))
    if behind := dict.fromkeys(task.subject for task in update.undone):
        say(f"The pages of {some_of(behind)} are incomplete until `wsi-assets run`.")
    for failure in update.failures:
        complain(f"Failed: {failure}")
    return int(bool(update.failures))


class _Terminated(BaseException):
    """No handler of one task's or one scan's failure may take it for that."""


def _run(update: Update) -> None:
    """A scheduler's SIGTERM ends it as Ctrl-C does, so that what is done is published."""

    def stop(*_: object) -> None:
        raise _Terminated

    before = signal.signal(signal.SIGTERM, stop)
    try:
        deque(update.run(), maxlen=0)
    except _Terminated:
        raise WsiAssetsError("The run was stopped. What is done is kept: run again to go on.") from None
    finally:
        signal.signal(signal.SIGTERM, before)


def _print_work(update: Update, started: str, *, is_complete: bool) -> None:
    made, reused = Counter[str](), Counter[str]()
    once = {task.slot: task for task in update.runner.made}
    for task in once.values():  # A slide counts once, however many geometries it is cut in.
        stored = update.study.freshness.stored(task.artifact)
        (reused if stored and stored.reused and stored.created_at < started else made)[task.asset] += 1
    made.update(ScanScoreStage.name for _ in update.scores)
    for sentence, counts in (("Made {}.", made), ("Reused {}, whose inputs came out the same.", reused)):
        if counts:
            say(sentence.format(", ".join(f"{count} {asset}" for asset, count in counts.items())))
    if is_complete and not (made or reused):
        say(nothing_to_do(update.study))


def _print_new_scores(update: Update) -> None:
    rows = []
    for score in update.scores:
        inbox, own = update.study.identities.name_of("inbox", score.inbox_id), score.prediction
        rows.append((inbox, score.scan_id, own.status, own.in_words, own.confidence, own.reason or own.warning))
    if rows:
        print()
        print_answer(("inbox", "scan_id", "status", "predicted", "confidence", "doubt"), rows)
        say(NOTICE)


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
