"""A study's own Dagster instance, in its `dagster_home` folder or in PostgreSQL, and recording a `run` in it."""

import errno
import logging
import os
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

import dagster as dg
import yaml
from filelock import FileLock
from sqlalchemy.exc import SQLAlchemyError

from wsi_assets.defs.history import history_files, note_damage, require_writable, set_aside_damage, share_own
from wsi_assets.defs.recording import Recorder
from wsi_assets.defs.resources import INBOX_TAG, KILLED, UNDER_WAY, StudyResource
from wsi_assets.digests import digest
from wsi_assets.drafts import replace_bytes
from wsi_assets.engine.layout import HISTORY
from wsi_assets.errors import StudyError, WsiAssetsError, describe, missing_extra
from wsi_assets.operations.opening import open_valid_study
from wsi_assets.serving.live_study import LiveStudy, note_valid
from wsi_assets.shipped import DAGSTER_YAML, cache_folder
from wsi_assets.study.schema import StudySettings

_STORAGE_KEYS = {"storage", "run_storage", "event_log_storage", "schedule_storage"}
_CONNECT_S, _RECORDING_AT_START_S = 10, 15
_LEAST_FREE_BYTES = 128 << 10
_REASON_LETTERS = 300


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
    require_writable([folder if folder.exists() else study.folder, folder / "opening.lock"], study.folder)
    home = home_of(study)
    try:
        with FileLock(folder / "opening.lock"):  # Two first runs would both create Dagster's tables.
            share_own(history_files(folder))
            require_writable([home, *history_files(folder)], study.folder)
            instance = _load_instance(study, folder / DAGSTER_YAML.name, home)
        with instance:
            yield instance
    except SQLAlchemyError as error:
        note_damage(folder, error)  # Damage deep in a large database shows only when a query reaches it.
        raise
    finally:
        share_own(history_files(folder))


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
        return settings | {"telemetry": {"enabled": False, **(settings.get("telemetry") or {})}}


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
