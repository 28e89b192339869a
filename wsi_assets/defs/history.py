"""The files of Dagster's SQLite history: setting damaged ones aside, and letting a Unix group share them."""

import logging
import os
import shlex
import sqlite3
import stat
import uuid
from collections.abc import Iterable
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path

from wsi_assets.digests import stat_signature
from wsi_assets.drafts import read_cache, write_cache
from wsi_assets.errors import WsiAssetsError, some_of

_TREES = ("history", "schedules")
_RUNS = "history/runs"
_CORE = ("history/runs.db", f"{_RUNS}/index.db", "schedules/schedules.db")
"""These refer to each other, so they go together. Each other database holds one run's log."""
_SOUND = "history/sound.json"
_NOTE = "-damaged"
_READ_IN_FULL_BYTES = 16 << 20
_WAIT_S = 1


def history_files(home: Path) -> list[Path]:
    """Return what a run may write, each folder before its contents."""
    return [path for tree in _TREES for path in (home / tree, *(home / tree).rglob("*"))]


def note_damage(home: Path, error: BaseException) -> None:
    """Have the next opening set the history aside, if this error shows that it is damaged."""
    if _is_damage(getattr(error, "orig", error)):
        _beside(home / _CORE[0], _NOTE).touch()
        raise WsiAssetsError(f"{home} is damaged. Run again, which sets it aside: no result is lost.") from None


def _is_damage(error: BaseException) -> bool:
    """A lock, a full disk and a missing permission have other codes."""
    return _code_of(error) in {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB}


def set_aside_damage(home: Path) -> None:
    """The caller holds the lock under which the history is made, so one that is half made was abandoned."""
    core = [home / name for name in _CORE]
    if not (trees := [home / tree for tree in _TREES if (home / tree).exists()]):
        return
    if damaged := [path for path in core if not path.exists() or _is_damaged(path, core=True)]:
        moving = trees
    elif damaged := _damaged_logs(home):
        moving = [_beside(path, ending) for path in damaged for ending in ("-wal", "-shm", "-journal", "")]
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
    for path in (home / _RUNS).glob("*.db"):
        with suppress(FileNotFoundError):  # The UI can delete a run.
            signature = stat_signature([path])
            verdict = False if signature in known or path.name == "index.db" else _is_damaged(path, core=False)
            if verdict:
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
        if _is_damage(error) or _code_of(error) == sqlite3.SQLITE_ERROR:  # As "no such table", or an unknown format.
            return True
        if _code_of(error) == sqlite3.SQLITE_BUSY or not path.exists():
            return None
        raise WsiAssetsError(f"Cannot open {path}: {error}. Check its disk and its permissions.") from None


def _code_of(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _beside(database: Path, ending: str) -> Path:
    return database.with_name(database.name + ending)


def share_own(paths: Iterable[Path]) -> None:
    """SQLite ignores the umask. Let the group write these where it may write their folder, and so replace them."""
    for path in paths:
        with suppress(OSError):  # It is another's, or a run has just removed it.
            mode = path.stat().st_mode
            if stat.S_ISREG(mode) and not mode & stat.S_IWGRP and path.parent.stat().st_mode & stat.S_IWGRP:
                path.chmod(mode | stat.S_IWGRP)


def require_writable(paths: Iterable[Path], study_folder: Path) -> None:
    for path in paths:
        if not os.access(path, os.R_OK | os.W_OK) and path.exists():
            folder = shlex.quote(str(study_folder))
            raise WsiAssetsError(
                f"You may not write {path}. Have its owner run: chmod -R ug+rwX {folder}\n"
                "To share a study, all must be in its folder's group, the folder setgid, and each umask 002."
            )
