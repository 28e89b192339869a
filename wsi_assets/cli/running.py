"""`wsi-assets run`: do the work, publish, and sum up the results."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from wsi_assets.cli.printing import complain, print_answer, progress_bars, say
from wsi_assets.cli.status import nothing_to_do, print_notes
from wsi_assets.doubts import Doubt
from wsi_assets.engine.database import Row
from wsi_assets.engine.queries import ask, open_results, require_own_database
from wsi_assets.engine.runner import Runner
from wsi_assets.engine.task import Task
from wsi_assets.errors import Status, WsiAssetsError, counted, some_of
from wsi_assets.operations.opening import open_valid_study
from wsi_assets.operations.publishing import front_page
from wsi_assets.operations.status import audit_redo, choose_redo, has_changed
from wsi_assets.pipeline.experiment.report import ReportStage
from wsi_assets.pipeline.experiment.statistics import StatisticsStage
from wsi_assets.pipeline.scan.scan_score import ScanScoreStage
from wsi_assets.reports.experiment import AGAINST_COVARIATES, against_covariates
from wsi_assets.reports.wording import capitalised, metric_name
from wsi_assets.scoring import NOTICE
from wsi_assets.serving.inbox import Inbox

_CHOSEN = "SELECT DISTINCT experiment, member FROM selections WHERE deployed ORDER BY ALL"
_REVIEWED = """FROM reviewed_metrics SEMI JOIN headline_metrics USING (experiment, cohort, part, level, metric)
    WHERE corrected + unfit > 0 AND value NOT NULL ORDER BY experiment, part DESC, cohort"""
_HELD_OUT = {"site": "That is with whole sites held out.", "patient": "That is with patients held out, and not sites."}
_OF_AUC = ("auc_mean", "auc_sd", "balanced_accuracy", "pooled", "low", "high")
_OF_OTHER_METRICS = ("mean", "sd", "pooled", "low", "high")


def print_leaderboard(study_folder: Path, experiments: Collection[str]) -> None:
    def rows_of(query: str) -> list[Row]:
        columns, answer = ask(study_folder, query)
        rows = (dict(zip(columns, row, strict=True)) for row in answer)
        return [row for row in rows if row["experiment"] in experiments]

    with open_results(study_folder):  # The queries then share one DuckDB, which is slow to start.
        results, reviewed, chosen, compared = map(rows_of, ("leaderboard", _REVIEWED, _CHOSEN, AGAINST_COVARIATES))
    tables = defaultdict(list)
    for row in results:
        tables[row["metric"] or "auc", row["cohort"], row["part"]].append(row)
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
    marked = defaultdict(list)
    for row in rows:
        for kind in row["marks"] or ():
            marked[kind].append(row["experiment"])
    for kind, names in marked.items():
        print(f"Marked {kind} ({some_of(names)}): {Doubt.of(kind).message}")


def run_study(path: Path, names: Collection[str], *, strict: bool = False, redo: str | None = None) -> int:
    """Return the exit code."""
    started = datetime.now(UTC).isoformat()
    study = open_valid_study(path)  # Everything is published, so everything must be right before any work.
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
    study = open_valid_study(path)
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
