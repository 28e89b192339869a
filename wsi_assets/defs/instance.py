"""A study's own Dagster instance: in its `dagster_home` folder, or in PostgreSQL."""

import errno
import json
import os
import shutil
from contextlib import closing, suppress
from importlib.util import find_spec
from pathlib import Path

import dagster as dg
from filelock import FileLock

from wsi_assets.digests import digest
from wsi_assets.errors import WsiAssetsError, missing_extra
from wsi_assets.shipped import DAGSTER_YAML, cache_folder
from wsi_assets.store.small_files import replace_text
from wsi_assets.study.schema import StudySettings

_HOME = "dagster_home"
_CONNECT_S = 10
_LEAST_FREE_BYTES = 128 << 10


def home_of(study: StudySettings) -> Path:
    """Return what DAGSTER_HOME must be. PostgreSQL's settings are derived, so that the owner's file stays theirs."""
    (home := study.folder / _HOME / ("postgres" if study.compute.postgres else "")).mkdir(parents=True, exist_ok=True)
    if set(str(home)).isdisjoint("[%"):
        return home
    # Dagster reads the path as a glob, and would lose the settings; and as a URL, and would lose the history.
    with suppress(FileExistsError):
        (alias := cache_folder("homes") / digest(str(home))).symlink_to(home)
    return alias


def open_instance(study: StudySettings) -> dg.DagsterInstance:
    if shutil.disk_usage(home := home_of(study)).free < _LEAST_FREE_BYTES:  # SQLite would only say "disk I/O error".
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with FileLock(study.folder / _HOME / "opening.lock"):  # Two first runs would both create Dagster's tables.
        if not (own := study.folder / _HOME / DAGSTER_YAML.name).exists():
            replace_text(own, DAGSTER_YAML.read_text(encoding="utf-8"))
        if url := study.compute.postgres:
            require_database(url)
            # SQLAlchemy's default driver is one that dagster-postgres does not install.
            storage = {"postgres": {"postgres_url": f"postgresql+psycopg2:{url.partition(':')[2]}"}}
            replace_text(home / own.name, f"{own.read_text(encoding='utf-8')}\nstorage: {json.dumps(storage)}\n")
        return dg.DagsterInstance.from_config(str(home))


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
