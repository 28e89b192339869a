"""What the pages read."""

from pathlib import Path

import duckdb

from wsi_assets.reports.folder import ReportFolder
from wsi_assets.reports.rows import Row as Row
from wsi_assets.reports.rows import fetch_rows


class Results:
    def __init__(self, database: duckdb.DuckDBPyConnection, study_folder: Path, report: ReportFolder) -> None:
        self._database = database
        self.study_folder = study_folder
        self.report = report

    def rows(self, query: str, *parameters: object) -> list[Row]:
        return fetch_rows(self._database.execute(query, parameters))

    def picture(self, path_in_study: str) -> str:
        return self.report.picture(self.study_folder / path_in_study)
