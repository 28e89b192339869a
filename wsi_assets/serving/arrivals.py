"""Tell a file that is still being copied from one that has arrived."""

import time
from pathlib import Path

from wsi_assets.slides.files import lacks_parts, parts_of
from wsi_assets.store.small_files import read_cache, write_cache

_SECOND_LOOK_S = 1.0
_ABANDONED_S = 600.0


class Arrivals:
    """Since when each unfinished file of one inbox has looked the same."""

    def __init__(self, notes: Path, *, settle_seconds: float) -> None:
        self._notes = notes
        self._settle_s = settle_seconds
        self._earlier = read_cache(notes)
        self._watched: dict[str, tuple[str, float]] = {}

    def has_arrived(self, name: str, path: Path, stat: str) -> bool:
        now = time.time()
        last_stat, since = self._earlier.get(name, (None, now))
        self._watched[name] = stat, (since := since if last_stat == stat else now)
        watched_s = now - since
        # A file server's clock may be off, so a file's own age counts only once a second look agrees.
        age_s = now - max((part.stat().st_ctime for part in parts_of(path)), default=now)
        quiet_s = max(watched_s, age_s) if watched_s >= _SECOND_LOOK_S else watched_s
        return quiet_s >= (max(_ABANDONED_S, self._settle_s) if lacks_parts(path) else self._settle_s)

    def save(self) -> None:
        if self._watched or self._earlier:
            write_cache(self._notes, self._watched)
