"""An artefact is a folder that appears whole or not at all, and never changes afterwards."""

import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock

from wsi_assets.store.ledger import read_ledger, write_ledger

Summary = dict[str, Any]
_RECORD = "record.json"
_PROGRESS = ".progress"
_PROGRESS_EVERY_S = 0.5


@dataclass(frozen=True, kw_only=True)
class Record:
    summary: Summary
    made_from: Mapping[str, str]
    """A hash of each ingredient, by name, to explain later what changed."""
    file_bytes: Mapping[str, int]
    seconds: float
    created_at: str


@dataclass(frozen=True)
class Failure:
    message: str
    attempts: int
    at: float


@dataclass(frozen=True)
class Artifact:
    store: Path
    stage: str
    key: str

    @property
    def folder(self) -> Path:
        return self.store.joinpath(self.stage, self.key[:2], self.key)

    def record(self) -> Record | None:
        """Return None unless the artefact is stored with every file at its full size."""
        return read_record(self.folder)

    def path_in_study(self, name: str) -> str:
        return (self.folder / name).relative_to(self.store.parent).as_posix()

    def summary(self) -> Summary:
        return dict(read_ledger(self.folder / _RECORD)["summary"])

    @contextmanager
    def drafting(self, *, cores: int) -> Iterator["Draft | None"]:
        """Yield a draft to fill, or None if the artefact exists. A second maker waits for the first."""
        lock = self._draft_folder.with_suffix(".lock")
        lock.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock):
            if self.record():
                yield None
            else:
                shutil.rmtree(self._draft_folder, ignore_errors=True)  # Left by a run that was killed.
                self._draft_folder.mkdir()
                try:
                    yield Draft(self, self._draft_folder, cores)
                finally:
                    shutil.rmtree(self._draft_folder, ignore_errors=True)
            lock.unlink(missing_ok=True)  # Safe now: whoever comes next finds the artefact.
        self._failure_file.unlink(missing_ok=True)

    def progress(self) -> float:
        """Return how far its draft is, from 0 to 1."""
        return float(read_ledger(self._draft_folder / _PROGRESS).get("share", 0))

    def failure(self) -> Failure | None:
        noted = read_ledger(self._failure_file)
        return Failure(**noted) if noted else None

    def note_failure(self, message: str) -> None:
        attempts = earlier.attempts + 1 if (earlier := self.failure()) else 1
        write_ledger(self._failure_file, asdict(Failure(message, attempts, time.time())))

    @property
    def _draft_folder(self) -> Path:
        return self.store / "drafts" / self.key

    @property
    def _failure_file(self) -> Path:
        return self.store / "failures" / f"{self.key}.json"


def read_record(folder: Path) -> Record | None:
    if not (stored := read_ledger(folder / _RECORD)):
        return None
    try:
        whole = all((folder / name).stat().st_size == size for name, size in stored["file_bytes"].items())
    except FileNotFoundError:
        return None
    return Record(**stored) if whole else None


class Draft:
    """An artefact being made: a folder to write in, and the cores that its maker may use."""

    def __init__(self, artifact: Artifact, folder: Path, cores: int) -> None:
        self.artifact = artifact
        self.folder = folder
        self.cores = cores
        self.checkpoint = folder.with_suffix(".resume")
        """A file that outlasts a kill, for work too long to start again."""
        self._started = self._reported = time.monotonic()

    def report(self, share: float) -> None:
        """Say how much is done. A file carries this, so that it reaches the run from any worker."""
        if time.monotonic() - self._reported > _PROGRESS_EVERY_S:
            self._reported = time.monotonic()
            write_ledger(self.folder / _PROGRESS, {"share": share})

    def clear(self) -> None:
        shutil.rmtree(self.folder)
        self.folder.mkdir()

    def commit(self, summary: Summary, made_from: Mapping[str, str]) -> None:
        (self.folder / _PROGRESS).unlink(missing_ok=True)
        files = sorted(path for path in self.folder.rglob("*") if path.is_file())
        for path in files:  # safetensors writes files that only their owner can read.
            path.chmod(self.folder.stat().st_mode & 0o666)
        record = Record(
            summary=summary,
            made_from=made_from,
            file_bytes={path.relative_to(self.folder).as_posix(): path.stat().st_size for path in files},
            seconds=time.monotonic() - self._started,
            created_at=datetime.now(UTC).isoformat(),
        )
        write_ledger(self.folder / _RECORD, asdict(record))
        shutil.rmtree(self.artifact.folder, ignore_errors=True)  # Only a damaged one can be there.
        self.artifact.folder.parent.mkdir(parents=True, exist_ok=True)
        self.folder.rename(self.artifact.folder)
        self.checkpoint.unlink(missing_ok=True)
