"""The whole report: its front page, and a page for each cohort, experiment, sweep and inbox."""

from collections.abc import Sequence
from pathlib import Path

import duckdb

from wsi_assets.reports.cohort_page import write_cohort_page
from wsi_assets.reports.experiment import Experiment
from wsi_assets.reports.experiment_page import write_experiment_page
from wsi_assets.reports.folder import ReportFolder
from wsi_assets.reports.inbox_page import write_inbox_page
from wsi_assets.reports.ranking import marks_of, ranked, ranking_rows
from wsi_assets.reports.results import Results
from wsi_assets.reports.sweep_page import write_sweep_page


def write_site(
    database: duckdb.DuckDBPyConnection, study_folder: Path, folder: Path, *, inboxes: Sequence[str]
) -> None:
    results = Results(database, study_folder, report := ReportFolder(folder))
    report.write_static()
    cohorts = results.rows(
        """SELECT cohort, count(*) AS slides, count(DISTINCT case_id) AS patients,
        count(*) FILTER (status <> 'ok') AS unusable
        FROM slides GROUP BY ALL ORDER BY ALL"""
    )
    for cohort in cohorts:
        write_cohort_page(results, cohort["cohort"])
    experiments = ranked(results)
    for experiment in experiments:
        write_experiment_page(Experiment(results, experiment))
    sweeps = sorted({experiment["sweep"] for experiment in experiments} - {None})
    for sweep in sweeps:
        write_sweep_page(results, sweep, [one for one in experiments if one["sweep"] == sweep])
    counts = [write_inbox_page(results, inbox) for inbox in inboxes]
    report.write_page(
        "index.html",
        "index.html",
        title=study_folder.name,
        cohorts=cohorts,
        experiments=ranking_rows(experiments),
        marks=marks_of(experiments),
        sweeps=sweeps,
        inboxes=counts,
        warnings=results.rows("SELECT kind, effect, subject, cohort, message FROM warnings ORDER BY ALL"),
    )
    report.remove_the_rest()
