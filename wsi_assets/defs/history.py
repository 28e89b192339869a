"""Find damage in Dagster's SQLite history and set it aside. A run records again whatever is stored."""

import logging
import sqlite3
import uuid
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path

from wsi_assets.digests import stat_signature
from wsi_assets.drafts import read_cache, write_cache
from wsi_assets.errors import WsiAssetsError, some_of

_TREES = ("history", "schedules")
_RUNS = "history/runs"
RUNS_FILE, INDEX_FILE, SCHEDULES_FILE = "history/runs.db", f"{_RUNS}/index.db", "schedules/schedules.db"
_CORE = (RUNS_FILE, INDEX_FILE, SCHEDULES_FILE)
"""These refer to each other, so they go together. Each other database holds one run's log."""
_SOUND = "history/sound.json"
_NOTE = "-damaged"
_READ_IN_FULL_BYTES = 16 << 20
_WAIT_S = 1


def history_files(home: Path) -> list[Path]:
    """Return what a run may write, each folder before its contents."""
    return [path for tree in _TREES for path in (home / tree, *(home / tree).rglob("*"))]


def home_holding(database: Path) -> Path | None:
    """Return the study's `dagster_home` if this is one of its databases."""
    if database.suffix == ".db" and database.parent.name in {*_TREES, "runs"}:
        return next((home for home in database.parents[1:3] if (home / "opening.lock").exists()), None)
    return None


def is_damage(error: BaseException) -> bool:
    """A lock, a full disk and a missing permission have other codes."""
    return _code_of(error) in {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB}


def note_damage(database: Path) -> None:
    _beside(database, _NOTE).touch()


def set_aside_damage(home: Path) -> None:
    """The caller holds the lock under which the history is made, so one that is half made was abandoned."""
    core = [home / name for name in _CORE]
    if not (trees := [home / tree for tree in _TREES if (home / tree).exists()]):
        return
    if damaged := [path for path in core if not path.exists() or _is_damaged(path, core=True)]:
        moving = trees
    elif damaged := _damaged_logs(home):
        moving = [_beside(path, ending) for path in damaged for ending in ("-wal", "-shm", "-journal", _NOTE, "")]
    else:
        return
    (aside := home / f"damaged-{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}").mkdir()
    for path in moving:
        with suppress(FileNotFoundError):
            path.rename(aside / path.name)
    logging.getLogger(__name__).warning(
        "Dagster's history was damaged or half made (%s). It is set aside in %s, which you may delete. "
        "No result is lost.",
        some_of(path.relative_to(home) for path in damaged),
        aside,
    )


def _damaged_logs(home: Path) -> list[Path]:
    """Open only those that have changed since they were found sound, as there may be thousands."""
    known = set(read_cache(home / _SOUND).get("signatures", ()))
    sound, damaged = set(), []
    noted = {path.name.removesuffix(_NOTE) for path in (home / _RUNS).glob(f"*{_NOTE}")}
    for path in (home / _RUNS).glob("*.db"):
        with suppress(FileNotFoundError):  # The UI can delete a run.
            signature = stat_signature([path])
            if (signature in known and path.name not in noted) or path.name == "index.db":
                sound.add(signature)
            elif verdict := _is_damaged(path, core=False):
                damaged.append(path)
            elif verdict is not None:
                sound.add(signature)
    if sound != known:
        write_cache(home / _SOUND, {"signatures": sorted(sound)})
    return sorted(damaged)


def _is_damaged(path: Path, *, core: bool) -> bool | None:
    """Return None if it is locked. Dagster itself completes a run's log that is empty or half made."""
    if _beside(path, _NOTE).exists():
        return True
    size = path.stat().st_size
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=rw", uri=True, timeout=_WAIT_S)) as database:
            # Dagster stamps the version when it has made the tables.
            if core and not database.execute("SELECT * FROM alembic_version").fetchall():
                return True
            database.execute("SELECT * FROM sqlite_master").fetchall()
            if size % database.execute("PRAGMA page_size").fetchone()[0]:
                return True
            return size <= _READ_IN_FULL_BYTES and database.execute("PRAGMA quick_check(1)").fetchall() != [("ok",)]
    except UnicodeDecodeError:  # SQLite's message quotes the garbage.
        return True
    except sqlite3.Error as error:
        if is_damage(error) or _code_of(error) == sqlite3.SQLITE_ERROR:  # As "no such table", or an unknown format.
            return True
        if _code_of(error) == sqlite3.SQLITE_BUSY or not path.exists():
            return None
        raise WsiAssetsError(f"Cannot open {path}: {error}. Check its disk and its permissions.") from None


def _code_of(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _beside(database: Path, ending: str) -> Path:
    return database.with_name(database.name + ending)
