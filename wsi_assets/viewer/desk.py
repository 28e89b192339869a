"""The study as the viewer sees it. It is planned again only when something behind the plan has changed."""

import threading
from collections.abc import Callable
from pathlib import Path

import duckdb

from wsi_assets.digests import stat_signature
from wsi_assets.errors import WsiAssetsError
from wsi_assets.plan.reviews import PUBLISHED, Reviews, as_last_published
from wsi_assets.plan.study import Plan
from wsi_assets.reports.rows import fetch_rows
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.serving.score_log import ScoreLog
from wsi_assets.store.file_index import FileIndex
from wsi_assets.store.layout import DATABASE, store_of
from wsi_assets.store.queries import open_results
from wsi_assets.store.tables import Row
from wsi_assets.study.folder import STUDY_FILE
from wsi_assets.study.loading import load_study


class Desk:
    """Holds the study's plans between requests, and queries its results."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.store = folder, store_of(folder)
        self.turn = threading.Lock()
        """Held by whoever uses it. A plan is for one thread, and DuckDB reopens a file only once all have closed it."""
        self._scores = ScoreLog(self.store)
        self._sheets: list[Path] = []
        self._plans: dict[str, tuple[str, LiveStudy]] = {}

    @property
    def now(self) -> LiveStudy:
        """The study with every review, scan and score so far."""
        return self._planned("now", sorted(self.store.glob("records/*.jsonl")), Reviews)

    @property
    def published(self) -> LiveStudy:
        """The study without the reviews since the last run, since a correction would make its trained models stale."""
        return self._planned("published", [self.store / PUBLISHED], as_last_published)

    def rows(self, query: str, **parameters: object) -> list[Row]:
        """Query the results. A study that has not run yet gives no rows."""
        if not (self.folder / DATABASE).exists():
            return []
        with open_results(self.folder) as database:
            try:
                return fetch_rows(database.execute(query, parameters))
            except duckdb.Error as error:
                raise WsiAssetsError(f"`wsi-assets run` rebuilds {DATABASE}, which fails: {error}") from None

    def _planned(self, name: str, watched: list[Path], reviews: Callable[[Path], Reviews]) -> LiveStudy:
        def state() -> str:
            return stat_signature(filter(Path.exists, (self.folder / STUDY_FILE, *self._sheets, *watched)))

        if name not in self._plans or self._plans[name][0] != state():
            settings = load_study(self.folder)
            self._sheets = [path for own in settings.cohorts.values() for path in (own.labels, own.patients) if path]
            before, files = state(), FileIndex(self.store, provisional=True)
            self._plans[name] = (
                before,
                LiveStudy(Plan(settings, files=files, reviews=reviews(self.store)), self._scores),
            )
        return self._plans[name][1]
