"""Keep an inbox's records in memory, and look only at the files that may need work."""

from collections.abc import Iterable
from pathlib import Path

from wsi_assets.plan.study import Plan
from wsi_assets.serving.folder_watch import FolderWatch
from wsi_assets.serving.inbox import Inbox
from wsi_assets.serving.inventory import Inventory, take_inventory
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.serving.score_log import ScoreLog
from wsi_assets.store.file_index import FileIndex
from wsi_assets.store.layout import store_of
from wsi_assets.store.small_files import read_cache, write_cache
from wsi_assets.study.loading import load_study


class Lookout:
    """Finds one inbox's new files quickly.

    The sensor goes through the whole folder, and points out any that this misses.
    """

    def __init__(self, study_folder: Path, inbox: str) -> None:
        self._folder, self._store, self._name = study_folder, store_of(study_folder), inbox
        self._files, self._scores = FileIndex(self._store), ScoreLog(self._store)
        self._watch: FolderWatch | None = None
        self.paths: set[Path] = set()
        """Those that are new, are being copied or wait for work."""
        self.copying: set[Path] = set()

    def study(self) -> LiveStudy:
        """Load the study as it is now. Of the records, only new entries are read."""
        study = LiveStudy(Plan(load_study(self._folder), files=self._files), self._scores)
        folder = settings.folder if (settings := study.settings.inboxes.get(self._name)) else None
        if not isinstance(folder, Path):
            self._watch = None
        elif self._watch is None or self._watch.root != folder:
            self._watch = FolderWatch(folder)
        return study

    def has_news(self) -> bool:
        news = self._watch.changes() if self._watch else set()
        if pointed_out := read_cache(note := _note(self._store, self._name)):
            note.unlink(missing_ok=True)
            news.update(map(Path, pointed_out["paths"]))
        self.paths |= news
        return bool(news)

    def look(self, inbox: Inbox) -> Inventory:
        """Return the work that is due. A remote folder cannot be watched, so it is listed whole."""
        self.has_news()
        if self._watch:
            found = take_inventory(inbox, near={path for path in self.paths if path.is_relative_to(self._watch.root)})
        else:
            found = take_inventory(inbox)
        found = found.due() if inbox.can_score else Inventory(copying=found.copying)
        self.copying = set(found.copying.values() if self._watch else ())
        self.paths = self.copying | {scan.file.path for scan in found.pending}
        return found


def point_out(inbox: Inbox, paths: Iterable[Path]) -> None:
    """Tell the inbox's lookout, which is in another process."""
    if texts := sorted(map(str, paths)):
        write_cache(_note(inbox.plan.store, inbox.name), {"paths": texts})


def _note(store: Path, inbox: str) -> Path:
    return store / "arrivals" / f"{inbox}.pointed_out.json"
