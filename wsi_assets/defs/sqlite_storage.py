"""Dagster's own SQLite history, in the same files, opened more cheaply.

Dagster makes a new engine for each statement, and so compiles each anew. It also loads all its migrations for each
database that it opens, and each run has a database. Those two would be most of a small run's time.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from dagster._core.storage.event_log import SqliteEventLogStorage
from dagster._core.storage.legacy_storage import CompositeStorage
from dagster._core.storage.runs import SqliteRunStorage
from dagster._core.storage.schedules import SqliteScheduleStorage
from sqlalchemy import Connection, Engine, NullPool, create_engine, inspect
from sqlalchemy.exc import OperationalError

from wsi_assets.defs.history import INDEX_FILE, RUNS_FILE, SCHEDULES_FILE

_WAIT_FOR_WRITERS_S = 30
_idle: ContextVar[dict[Path, Connection] | None] = ContextVar("idle", default=None)


class StudyStorage(CompositeStorage):
    @classmethod
    def config_type(cls) -> Any:
        return {"base_dir": str}

    @classmethod
    def from_config_value(cls, inst_data: Any, config_value: Mapping[str, Any]) -> Self:
        home = Path(config_value["base_dir"]).absolute()
        return cls(_Runs(home / RUNS_FILE), _Events(home / INDEX_FILE), _Schedules(home / SCHEDULES_FILE), inst_data)


class _Runs(SqliteRunStorage):
    def __init__(self, file: Path) -> None:
        if not _is_made(file):
            SqliteRunStorage.from_local(str(file.parent))
        super().__init__(_url(file))
        self._file = file

    def connect(self) -> Any:
        return _connected(self._file)


class _Schedules(SqliteScheduleStorage):
    def __init__(self, file: Path) -> None:
        if not _is_made(file):
            SqliteScheduleStorage.from_local(str(file.parent))
        super().__init__(_url(file))
        self._file = file

    def connect(self) -> Any:
        return _connected(self._file)


class _Events(SqliteEventLogStorage):
    def __init__(self, index: Path) -> None:
        self._index, self._made = index, set[Path]()
        super().__init__(str(index.parent))

    def index_connection(self) -> AbstractContextManager[Connection]:
        return _connected(self._index) if self._is_ready(self._index) else super().index_connection()

    def run_connection(self, run_id: str | None = None) -> Any:
        if not (log := self._index.with_name(f"{run_id}.db")).exists():
            self._made.discard(log)
            with suppress(OperationalError):  # Another process has just begun the same log.
                self._lay_out(log)
        # It is never kept open: the UI follows a run by this file, which changes only when it is closed.
        return _engine(log).begin() if self._is_ready(log) else super().run_connection(run_id)

    def has_table(self, table_name: str) -> bool:
        with _connected(self._index) as index:
            return inspect(index).has_table(table_name)

    def _is_ready(self, file: Path) -> bool:
        """Dagster's own way in completes a database that is half made."""
        if file not in self._made and _is_made(file):
            self._made.add(file)
        return file in self._made

    def _lay_out(self, log: Path) -> None:
        """A run's log has the tables and the version of the index."""
        with self.index_connection() as index:
            declared = "SELECT sql FROM sqlite_master WHERE name NOT GLOB 'sqlite_*' ORDER BY rowid"
            statements = index.exec_driver_sql(declared).scalars().all()
            version = tuple(index.exec_driver_sql("SELECT version_num FROM alembic_version").one())
        with _engine(log).begin() as connection:
            for statement in ("PRAGMA journal_mode = WAL", "BEGIN IMMEDIATE", *statements):
                connection.exec_driver_sql(statement)
            connection.exec_driver_sql("INSERT INTO alembic_version VALUES (?)", version)


def _is_made(file: Path) -> bool:
    """Dagster stamps the version when it has made the tables."""
    with suppress(OperationalError):
        if file.exists():
            with _engine(file).begin() as connection:
                return connection.exec_driver_sql("SELECT * FROM alembic_version").first() is not None
    return False


@contextmanager
def keeping_open() -> Iterator[None]:
    """Spare this thread the opening and the checkpoint that each statement costs. It is for one command's runs."""
    idle: dict[Path, Connection] = {}
    before = _idle.set(idle)
    try:
        yield
    finally:
        _idle.reset(before)
        for connection in idle.values():
            connection.close()


@contextmanager
def _connected(file: Path) -> Iterator[Connection]:
    if (idle := _idle.get()) is None:
        with _engine(file).begin() as connection:
            yield connection
        return
    connection = idle.pop(file) if file in idle else _engine(file).connect()
    try:
        with connection.begin():
            yield connection
    finally:
        if idle.setdefault(file, connection) is not connection:
            connection.close()


@lru_cache(maxsize=16)
def _engine(file: Path) -> Engine:
    """It keeps its compiled statements but no file open, so a damaged history can be set aside under a daemon."""
    return create_engine(_url(file), poolclass=NullPool, connect_args={"timeout": _WAIT_FOR_WRITERS_S})


def _url(file: Path) -> str:
    return f"sqlite:///{file}"
