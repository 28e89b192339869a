"""A study's own Dagster instance, in its `dagster_home` folder or in PostgreSQL, and recording a `run` in it.

Damaged SQLite files are set aside, and a Unix group may share the others.
"""

import errno
import logging
import os
import shlex
import shutil
import sqlite3
import stat
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

import dagster as dg
import yaml
from filelock import FileLock
from sqlalchemy.exc import SQLAlchemyError

from wsi_assets.defs.recording import Recorder
from wsi_assets.defs.resources import INBOX_TAG, KILLED, UNDER_WAY, StudyResource
from wsi_assets.digests import digest, stat_signature
from wsi_assets.drafts import read_cache, replace_bytes, write_cache
from wsi_assets.engine.layout import HISTORY
from wsi_assets.errors import StudyError, WsiAssetsError, describe, missing_extra, some_of
from wsi_assets.operations.opening import open_valid_study
from wsi_assets.serving.live_study import LiveStudy, note_valid
from wsi_assets.shipped import DAGSTER_YAML, cache_folder
from wsi_assets.study.schema import StudySettings

_STORAGE_KEYS = {"storage", "run_storage", "event_log_storage", "schedule_storage"}
_UNUSED_DAEMONS = {"freshness": {"enabled": False}, "auto_materialize": {"enabled": False, "use_sensors": False}}
_CONNECT_S, _RECORDING_AT_START_S = 10, 15
_LEAST_FREE_BYTES = 128 << 10
_REASON_LETTERS = 300
_TREES = ("history", "schedules")
_RUNS = "history/runs"
_CORE = ("history/runs.db", f"{_RUNS}/index.db", "schedules/schedules.db")
"""These refer to each other, so they go together. Each other database holds one run's log."""
_SOUND = "history/sound.json"
_NOTE = "-damaged"
_READ_IN_FULL_BYTES = 16 << 20
_WAIT_S = 1


class OwnStudy(StudyResource):
    is_own_ui: ClassVar[bool] = True


def record_in_own_instance(study: LiveStudy, *, within_s: float = 60) -> bool:
    """Show Dagster what is stored, and return whether that is done. No result depends on it, and `ui` does the rest."""
    deadline = time.monotonic() + within_s
    try:
        with open_instance(study.settings) as instance:
            Recorder(OwnStudy(folder=str(study.settings.folder)), instance, study).record_all(within_s=within_s)
    except (WsiAssetsError, OSError, SQLAlchemyError, sqlite3.Error, dg.DagsterError) as error:
        reason = describe(getattr(error, "orig", error))
        logging.getLogger(__name__).warning("Dagster's history was not written, and no result is lost. %s", reason)
        return False
    return time.monotonic() < deadline


def prepare_to_serve(study: StudySettings, location: str) -> Path:
    """Bring the history up to date for `ui`, and return DAGSTER_HOME. What Dagster's log would bury fails here."""
    with open_instance(study) as instance, suppress(StudyError):  # The page shows what is wrong with the study.
        for run in instance.get_runs(dg.RunsFilter(statuses=UNDER_WAY)):
            if INBOX_TAG in run.tags or (run.remote_job_origin and run.remote_job_origin.location_name == location):
                instance.report_run_failed(run, KILLED)
        valid = open_valid_study(study.folder, only_looking=True)
        note_valid(valid.settings)
        record_in_own_instance(valid, within_s=_RECORDING_AT_START_S)
    return home_of(study)


def wipe_history(study: StudySettings) -> None:
    """Empty a history that is in PostgreSQL. The next `run` or `ui` enters what is stored again."""
    with open_instance(study) as instance:
        instance.wipe()
        instance.wipe_all_schedules()


def home_of(study: StudySettings) -> Path:
    """Return what DAGSTER_HOME must be. The settings in it are derived, so that the owner's file stays theirs."""
    home, storage = study.folder / HISTORY, "postgres" if study.compute.postgres else "sqlite"
    (home / storage).mkdir(parents=True, exist_ok=True)
    if set(str(home)).isdisjoint("[%"):
        return home / storage
    # Dagster reads the path as a glob, and would lose the settings; and as a URL, and would lose the history.
    alias = cache_folder("homes") / digest(str(home))
    with suppress(FileExistsError):
        alias.symlink_to(home)
    return alias / storage


@contextmanager
def open_instance(study: StudySettings) -> Iterator[dg.DagsterInstance]:
    if shutil.disk_usage(study.folder).free < _LEAST_FREE_BYTES:  # SQLite would only say "disk I/O error".
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    folder = study.folder / HISTORY
    _require_writable([folder if folder.exists() else study.folder, folder / "opening.lock"], study.folder)
    home = home_of(study)
    try:
        with FileLock(folder / "opening.lock"):  # Two first runs would both create Dagster's tables.
            _share_own(_history_files(folder))
            _require_writable([home, *_history_files(folder)], study.folder)
            instance = _load_instance(study, folder / DAGSTER_YAML.name, home)
        with instance:
            yield instance
    except SQLAlchemyError as error:
        if not _is_damage(getattr(error, "orig", error)):
            raise
        _beside(folder / _CORE[0], _NOTE).touch()  # Damage deep in a large database shows only when a query reaches it.
        raise WsiAssetsError(f"{folder} is damaged. Run again, which sets it aside: no result is lost.") from None
    finally:
        _share_own(_history_files(folder))


def _load_instance(study: StudySettings, own: Path, home: Path) -> dg.DagsterInstance:
    if not own.exists():
        replace_bytes(own, DAGSTER_YAML.read_bytes())
    settings = _read_settings(own)
    if url := study.compute.postgres:
        require_database(url)
        # SQLAlchemy's default driver is one that dagster-postgres does not install.
        settings["storage"] = {"postgres": {"postgres_url": f"postgresql+psycopg2:{url.partition(':')[2]}"}}
    elif _STORAGE_KEYS.isdisjoint(settings):
        set_aside_damage(own.parent)
        settings["storage"] = {"sqlite": {"base_dir": str(home.parent)}}
    derived = f"# Derived from ../{own.name}. Edit that one.\n{yaml.safe_dump(settings)}"
    replace_bytes(home / own.name, derived.encode())
    with _faulting_settings(own):
        instance = dg.DagsterInstance.from_config(str(home))
        # Dagster would load these, and find their faults, in the middle of a run.
        _ = instance.run_coordinator, instance.run_launcher, instance.compute_log_manager
    return instance


def _read_settings(path: Path) -> dict[str, Any]:
    """Telemetry is off unless the file turns it on. Dagster's default is the opposite."""
    with _faulting_settings(path):
        settings = yaml.safe_load(path.read_text(encoding="utf-8-sig"))
        if not (settings and isinstance(settings, dict)):
            raise ValueError("It holds no settings")
        if settings.get("instance_class", {}).get("module", "").startswith("wsi_assets."):
            del settings["instance_class"]  # A study of format 2 names a class that it no longer needs.
        return _UNUSED_DAEMONS | settings | {"telemetry": {"enabled": False, **(settings.get("telemetry") or {})}}


@contextmanager
def _faulting_settings(path: Path) -> Iterator[None]:
    """The settings name classes to import and call, so a wrong one can raise anything."""
    try:
        yield
    except (OSError, SQLAlchemyError, sqlite3.Error, WsiAssetsError):
        raise
    except Exception as error:
        faults = error.errors if isinstance(error, dg.DagsterInvalidConfigError) else None
        reason = " ".join((faults[0].message if faults else str(error)).split()).partition(" Expected: ")[0]
        raise StudyError(
            f"{path} cannot be used: {reason[:_REASON_LETTERS].rstrip('.')}. "
            "Correct it, or delete it to get the default settings."
        ) from None


def require_database(url: str) -> None:
    """Dagster would retry for long, and then hide the server's reason in a traceback."""
    if not find_spec("dagster_postgres"):
        raise missing_extra("compute.postgres", "postgres")
    import psycopg2

    try:
        psycopg2.connect(url, connect_timeout=_CONNECT_S).close()
    except psycopg2.Error as error:
        reason = " ".join(str(error).split())
        raise WsiAssetsError(f"Cannot open {url}: {reason} Check the server, and PGPASSWORD.") from None


def _history_files(home: Path) -> list[Path]:
    """Return what a run may write, each folder before its contents."""
    return [path for tree in _TREES for path in (home / tree, *(home / tree).rglob("*"))]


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


def _share_own(paths: Iterable[Path]) -> None:
    """SQLite ignores the umask. Let the group write these where it may write their folder, and so replace them."""
    for path in paths:
        with suppress(OSError):  # It is another's, or a run has just removed it.
            mode = path.stat().st_mode
            if stat.S_ISREG(mode) and not mode & stat.S_IWGRP and path.parent.stat().st_mode & stat.S_IWGRP:
                path.chmod(mode | stat.S_IWGRP)


def _require_writable(paths: Iterable[Path], study_folder: Path) -> None:
    for path in paths:
        if not os.access(path, os.R_OK | os.W_OK) and path.exists():
            folder = shlex.quote(str(study_folder))
            raise WsiAssetsError(
                f"You may not write {path}. Have its owner run: chmod -R ug+rwX {folder}\n"
                "To share a study, all must be in its folder's group, the folder setgid, and each umask 002."
            )
