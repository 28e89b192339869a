"""Export one experiment's figures, tables and methods for a manuscript."""

from pathlib import Path

from wsi_assets.cohorts.delimited import column_key
from wsi_assets.errors import StudyError
from wsi_assets.plan.cohorts import CohortPlan
from wsi_assets.plan.freshness import Freshness
from wsi_assets.plan.study import Plan
from wsi_assets.reports.experiment import Experiment
from wsi_assets.reports.folder import ReportFolder
from wsi_assets.reports.paper.manuscript import Exhibit, write_manuscript
from wsi_assets.reports.results import Results
from wsi_assets.stages.experiment.report import ReportStage
from wsi_assets.stages.experiment.statistics import StatisticsStage
from wsi_assets.store.queries import open_results
from wsi_assets.store.spreadsheets import write_csv
from wsi_assets.study.baselines import baselines_of


def write_paper(plan: Plan, name: str, folder: Path) -> list[Exhibit]:
    design = plan.design(name)
    with open_results(plan.study.folder) as database:
        results = Results(database, plan.study.folder, ReportFolder(folder))
        has_its_sheets = all(_is_sheet_current(cohort, results) for cohort in (design.cohort, *design.external))
        if not (has_its_sheets and _are_results_current(plan, name, results)):
            raise StudyError(f"The results of '{name}' are not up to date. Run `wsi-assets run` first.")
        experiment = Experiment(results, results.rows("FROM experiments WHERE experiment = ?", name)[0])
        categorical = list(map(column_key, design.settings.categorical))
        exhibits = write_manuscript(experiment, folder, categorical=categorical)
    for exhibit in exhibits:
        (path := folder / f"{exhibit.stem}.csv").parent.mkdir(exist_ok=True)
        header = map(dict.keys, exhibit.rows[:1])
        write_csv(path, [*header, *map(dict.values, exhibit.rows)])
    return exhibits


def _are_results_current(plan: Plan, name: str, results: Results) -> bool:
    tasks, current = plan.tasks_of([name, *baselines_of(plan.study.experiments, name)]), Freshness().current
    published = {row["key"] for row in results.rows("SELECT key FROM artifacts")}
    last = (task for task in tasks if isinstance(task.stage, ReportStage | StatisticsStage))
    return all(current(task) and task.artifact.key in published for task in last)


def _is_sheet_current(cohort: CohortPlan, results: Results) -> bool:
    """Tell whether the published sheet is today's. The table of patients reads columns that no stage's key covers."""
    published = results.rows("SELECT slide_id, name, value FROM slide_attributes WHERE cohort = ?", cohort.name)
    cells = {(row.slide_id, *cell) for row in cohort.sheet.rows for cell in row.values.items() if cell[0] != "label"}
    return cells == {tuple(row.values()) for row in published}
