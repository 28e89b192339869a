"""Export one experiment's figures, tables and methods for a manuscript, which names no patient."""

import csv
import re
import secrets
from functools import partial
from pathlib import Path

from filelock import FileLock

from wsi_assets.cohorts.leaks import SITE_COLUMNS
from wsi_assets.cohorts.spellings import plain
from wsi_assets.drafts import replacing
from wsi_assets.engine.exporting import defused, write_csv
from wsi_assets.engine.freshness import Freshness
from wsi_assets.engine.queries import open_results
from wsi_assets.errors import StudyError
from wsi_assets.pipeline.experiment.report import ReportStage
from wsi_assets.pipeline.experiment.statistics import StatisticsStage
from wsi_assets.pipeline.plan.cohorts import CohortPlan
from wsi_assets.pipeline.plan.designs import Design
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.reports.charts import Exhibit
from wsi_assets.reports.disclosure import ID_COLUMNS, public_values
from wsi_assets.reports.experiment import Experiment, Results
from wsi_assets.reports.paper import csv_rows, write_manuscript
from wsi_assets.study.sweeps import baselines_of

_PSEUDONYMS, _HEADER = "paper_pseudonyms.csv", "pseudonym,cohort,slide_id"


def write_paper(plan: Plan, name: str, folder: Path) -> list[Exhibit]:
    design = plan.design(name)
    columns = _named_columns(design)
    rows = [row for cohort in (design.cohort, *design.external) for row in cohort.sheet.rows]
    public = {column: public_values(rows, column) for column in columns}
    public |= {column: {plain(row.get(column) or "") for row in rows} for column in design.target.columns}
    with open_results(plan.study.folder) as database:
        results = Results(database, plan.study.folder)
        has_its_sheets = all(_is_sheet_current(one, results) for one in (design.cohort, *design.external))
        if not (has_its_sheets and _are_results_current(plan, name, results)):
            raise StudyError(f"The results of '{name}' are not up to date. Run `wsi-assets run` first.")
        experiment = Experiment(results, name, public)
        exhibits = write_manuscript(experiment, folder, columns=columns, pseudonym_of=partial(_pseudonym, plan))
    (folder / "tables").mkdir()
    for exhibit in exhibits:
        write_csv(folder / f"{exhibit.stem}.csv", csv_rows(exhibit))
    return exhibits


def _named_columns(design: Design) -> dict[str, bool]:
    """Return the only columns that the paper may tell of, and whether each holds codes even if they are numbers."""
    settings, sheet = design.settings, design.cohort.sheet
    sites = [sheet.column(sheet.site_column)] if sheet.site_column else []
    named = [*design.target.columns, *design.covariates.columns, *map(sheet.column, settings.subgroups), *sites]
    codes = {*map(sheet.column, settings.categorical), *sites}
    unnamed = {*ID_COLUMNS, settings.splits.group_by and sheet.column(settings.splits.group_by)} - {*sites}
    return {name: name in codes or bool(re.search(SITE_COLUMNS, name)) for name in named if name not in unnamed}


def _pseudonym(plan: Plan, cohort: str, slide_id: str) -> str:
    """It is drawn at random, so no guess at an id can be confirmed. The study alone keeps it, for every later paper."""
    path, slide = plan.study.folder / _PSEUDONYMS, [cohort, defused(slide_id)]
    with FileLock(plan.store / "locks" / "pseudonyms.lock"):
        text = path.read_text(encoding="utf-8-sig", errors="replace") if path.exists() else _HEADER
        if text.partition("\n")[0] != _HEADER:
            raise StudyError(f"{path} should begin with the line {_HEADER}. Restore it, or move it away.")
        rows = list(csv.reader(text.splitlines(keepends=True)))
        if known := [row[0] for row in rows[1:] if row[1:] == slide]:
            return known[0]
        pseudonym = f"slide-{secrets.token_hex(5)}"
        with replacing(path) as draft:
            write_csv(draft, [*rows, [pseudonym, *slide]])
    return pseudonym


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
