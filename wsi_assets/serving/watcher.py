"""Watch an inbox with its records in memory and its model loaded, and look only at files that may need work."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from wsi_assets.drafts import read_cache, write_cache
from wsi_assets.encoders.weights import tiling_of
from wsi_assets.engine.file_index import FileIndex
from wsi_assets.engine.layout import store_of
from wsi_assets.engine.workers import Workers
from wsi_assets.errors import Status, WsiAssetsError
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.recipes import BRIEF_HEATMAP
from wsi_assets.scoring.model_folder import FoldModel, ModelFolder
from wsi_assets.serving.inbox import Inbox
from wsi_assets.serving.inventory import FolderWatch, Inventory, take_inventory
from wsi_assets.serving.live_study import LiveStudy, load_for_scoring
from wsi_assets.serving.score_log import ScoreLog
from wsi_assets.serving.scorer import NamedFiles, make_output, predict
from wsi_assets.study.schema import StudySettings


def warm_up(workers: Workers, model: ModelFolder, study: StudySettings) -> None:
    """Score a synthetic scan and keep nothing. Faults are ignored, since a real scan will meet and report them."""
    with TemporaryDirectory(prefix="wsi-assets-") as folder, suppress(WsiAssetsError):
        file = _synthetic_scan(Path(folder), model.members[0])
        scan = NamedFiles(Path(folder), model, preset="photo", study=study).scope(file)
        if predict(workers, scan).status == Status.OK and (heatmap := scan.heatmap(BRIEF_HEATMAP)):
            make_output(workers, heatmap)


def _synthetic_scan(folder: Path, member: FoldModel) -> Path:
    import h5py

    from wsi_assets.slides.synthetic import draw_slide, write_pyramid

    if not member.encoder_weights:
        with h5py.File(path := folder / "warm_up.h5", "w") as file:
            file["features"] = np.ones((4, member.provenance["width"]), np.float32)
        return path
    tiling = tiling_of(member.provenance)
    side_um = 1.5 * tiling.patch_px * tiling.mpp
    pixels = draw_slide("glands", seed=0, mpp=tiling.mpp, tissue_um=(side_um, side_um), margin_um=side_um / 8)
    write_pyramid(path := folder / "warm_up.tiff", pixels, mpp=tiling.mpp)
    return path


class InboxWatcher:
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
        study = LiveStudy(Plan(load_for_scoring(self._folder), files=self._files), self._scores)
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
        near = {path for path in self.paths if path.is_relative_to(self._watch.root)} if self._watch else None
        found = take_inventory(inbox, near=near)
        found = found.due() if inbox.can_score else Inventory(copying=found.copying)
        self.copying = set(found.copying.values() if self._watch else ())
        self.paths = self.copying | {scan.file.path for scan in found.pending}
        return found


def point_out(inbox: Inbox, paths: Iterable[Path]) -> None:
    """Tell the inbox's watcher, which is in another process."""
    if texts := sorted(map(str, paths)):
        write_cache(_note(inbox.plan.store, inbox.name), {"paths": texts})


def _note(store: Path, inbox: str) -> Path:
    return store / "arrivals" / f"{inbox}.pointed_out.json"
