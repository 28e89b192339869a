"""A study's own Dagster instance: in its `dagster_home` folder, or in PostgreSQL."""

import errno
import os
import shutil
from contextlib import closing, suppress
from importlib.util import find_spec
from pathlib import Path

import dagster as dg
import yaml
from filelock import FileLock

from wsi_assets.defs.corrected_instance import CorrectedInstance
from wsi_assets.defs.history import history_files, set_aside_damage
from wsi_assets.defs.instance_settings import faulting_settings, read_settings
from wsi_assets.defs.sharing import require_writable, share_own
from wsi_assets.defs.sqlite_instance import StudyInstance
from wsi_assets.digests import digest
from wsi_assets.drafts import replace_bytes
from wsi_assets.errors import WsiAssetsError, missing_extra
from wsi_assets.shipped import DAGSTER_YAML, cache_folder
from wsi_assets.study.schema import StudySettings

_HOME = "dagster_home"
_STORAGE_KEYS = {"storage", "run_storage", "event_log_storage", "schedule_storage"}
_CONNECT_S = 10
_LEAST_FREE_BYTES = 128 << 10


def home_of(study: StudySettings) -> Path:
    """Return what DAGSTER_HOME must be. The settings in it are derived, so that the owner's file stays theirs."""
    home, storage = study.folder / _HOME, "postgres" if study.compute.postgres else "sqlite"
    (home / storage).mkdir(parents=True, exist_ok=True)
    if set(str(home)).isdisjoint("[%"):
        return home / storage
    # Dagster reads the path as a glob, and would lose the settings; and as a URL, and would lose the history.
    with suppress(FileExistsError):
        (alias := cache_folder("homes") / digest(str(home))).symlink_to(home)
    return alias / storage


def open_instance(study: StudySettings) -> dg.DagsterInstance:
    if shutil.disk_usage(study.folder).free < _LEAST_FREE_BYTES:  # SQLite would only say "disk I/O error".
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    folder = study.folder / _HOME
    own, lock = folder / DAGSTER_YAML.name, folder / "opening.lock"
    require_writable([folder if folder.exists() else study.folder, lock], study.folder)
    home = home_of(study)
    with FileLock(lock):  # Two first runs would both create Dagster's tables.
        files = history_files(folder)
        share_own(files)
        require_writable([home, *home.glob("*.lock"), *files], study.folder)
        if not own.exists():
            replace_bytes(own, DAGSTER_YAML.read_bytes())
        settings = read_settings(own)
        settings.setdefault("instance_class", _named(CorrectedInstance))
        if url := study.compute.postgres:
            require_database(url)
            # SQLAlchemy's default driver is one that dagster-postgres does not install.
            settings["storage"] = {"postgres": {"postgres_url": f"postgresql+psycopg2:{url.partition(':')[2]}"}}
        else:
            if settings["instance_class"] == _named(CorrectedInstance):
                settings["instance_class"] = _named(StudyInstance)
            if _STORAGE_KEYS.isdisjoint(settings):
                set_aside_damage(folder)
        derived = f"# Derived from ../{own.name}. Edit that one.\n{yaml.safe_dump(settings)}"
        replace_bytes(home / own.name, derived.encode())
        with faulting_settings(own):
            instance = dg.DagsterInstance.from_config(str(home))
            # Dagster would load these, and find their faults, in the middle of a run.
            _ = instance.run_coordinator, instance.run_launcher, instance.compute_log_manager
        return instance


def _named(kind: type) -> dict[str, str]:
    return {"module": kind.__module__, "class": kind.__name__}


def require_database(url: str) -> None:
    """Dagster would retry for long, and then hide the server's reason in a traceback."""
    if not find_spec("dagster_postgres"):
        raise missing_extra("compute.postgres", "postgres")
    import psycopg2

    try:
        with closing(psycopg2.connect(url, connect_timeout=_CONNECT_S)):
            pass
    except psycopg2.Error as error:
        reason = " ".join(str(error).split())
        raise WsiAssetsError(f"Cannot open {url}: {reason} Check the server, and PGPASSWORD.") from None
