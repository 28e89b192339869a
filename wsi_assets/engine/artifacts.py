"""An artefact is a folder that appears whole or not at all. It can always be made again."""

import os
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from filelock import FileLock

from wsi_assets.digests import cached_full_hash, digest, full_hash
from wsi_assets.drafts import Json, put_in_place, read_cache, replacing, write_cache
from wsi_assets.errors import Status
from wsi_assets.machine import CPU

if TYPE_CHECKING:
    from wsi_assets.engine.task import Task

METADATA = "metadata.json"
_PROGRESS = ".progress"
_PROGRESS_EVERY_S = 0.5


def share(source: Path, target: Path) -> None:
    """Hard-link a file of the store to `target`, or copy it where that is not possible."""
    try:
        target.hardlink_to(source)
    except OSError:  # Some network shares have no hard links.
        shutil.copyfile(source, target)


def keep_once(store: Path, weights: Path) -> None:
    """Replace a new file of weights by a hard link to the store's copy. If there is none, it becomes that copy."""
    weights.chmod(weights.parent.stat().st_mode & 0o666)  # safetensors writes files that only their owner can read.
    content = full_hash([weights])
    kept = store / "weights" / content
    with FileLock(store / "locks" / "weights.lock"), suppress(OSError):  # Without hard links each has its own.
        if kept.exists() and full_hash([kept]) == content:
            with replacing(weights) as link:
                link.hardlink_to(kept)
        else:
            kept.parent.mkdir(exist_ok=True)
            kept.unlink(missing_ok=True)
            kept.hardlink_to(weights)


class StoredFile(NamedTuple):
    bytes: int
    modified_ns: int
    hash: str


@dataclass(frozen=True, kw_only=True)
class Origin:
    """What an artefact was made from."""

    inputs: Mapping[str, str]
    """A hash of each input, by name, to say later what changed."""
    upstream: str | None
    """A hash of what the artefacts that it read held then."""
    reuse_key: str | None
    """Equal for any two artefacts that were given the same content, whatever their keys."""
    slide: str | None = None
    """The fingerprint of the one slide that it is of. `clean` keeps it while that slide is unreachable."""
    versions: Mapping[str, int] = field(default_factory=dict)
    """Of its stage and those before it, where they were past the first."""


@dataclass(frozen=True, kw_only=True)
class Metadata:
    origin: Origin
    summary: Json
    files: Mapping[str, StoredFile]
    output: str
    """A hash of all that later stages can read of it."""
    warnings: Mapping[str, str] = field(default_factory=dict)
    lacking: Sequence[str] = ()
    """The fingerprints of slides that it would have drawn, had they been reachable."""
    seconds: float
    created_at: str
    reused: bool = False

    @property
    def status(self) -> Status:
        return Status(self.summary.get("status", Status.OK))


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

    @cached_property
    def folder(self) -> Path:
        return self.store.joinpath(self.stage, self.key[:2], self.key)

    def metadata(self) -> Metadata | None:
        """Return None unless the artefact is stored with every file as it was written."""
        if not (stored := read_cache(self.folder / METADATA)):
            return None
        files = {name: StoredFile(*file) for name, file in stored["files"].items()}
        if not all(_is_intact(f"{self.folder}/{name}", file) for name, file in files.items()):
            return None
        stored.update(files=files, origin=Origin(**stored["origin"]))
        return Metadata(**stored)

    @property
    def checkpoint(self) -> Path:
        """A file of work towards it, which outlasts a kill and is removed once the artefact is made."""
        return self._draft_folder.with_suffix(".resume")

    def path_in_study(self, name: str) -> str:
        return f"{self.store.name}/{self.stage}/{self.key[:2]}/{self.key}/{name}"

    @contextmanager
    def drafting(self) -> Iterator["Draft"]:
        """Yield an empty draft. A second maker waits for the first, and should then look for the artefact."""
        folder = self._draft_folder
        with FileLock(self.store / "drafts" / f"{self.key}.lock"):
            shutil.rmtree(folder, ignore_errors=True)  # Left by a run that was killed.
            folder.mkdir()
            try:
                yield Draft(self, folder)
            finally:
                shutil.rmtree(folder, ignore_errors=True)
            folder.with_suffix(".lock").unlink(missing_ok=True)  # Safe now: whoever comes next finds the artefact.
        self._failure_file.unlink(missing_ok=True)

    def progress(self) -> float:
        """Return how far its draft is, from 0 to 1."""
        return float(read_cache(self._draft_folder / _PROGRESS).get("share", 0))

    def failure(self) -> Failure | None:
        noted = read_cache(self._failure_file)
        return Failure(**noted) if noted else None

    def note_failure(self, message: str) -> None:
        earlier = self.failure()
        attempts = earlier.attempts + 1 if earlier else 1
        write_cache(self._failure_file, asdict(Failure(message, attempts, time.time())))

    def note_for_reuse(self, reuse_key: str) -> None:
        write_cache(_reuse_note(self.store, reuse_key), {"stage": self.stage, "key": self.key}, flush=False)

    @property
    def _draft_folder(self) -> Path:
        return self.store / "drafts" / self.key

    @property
    def _failure_file(self) -> Path:
        return self.store / "failures" / f"{self.key}.json"


def noted_for_reuse(store: Path, reuse_key: str) -> tuple[Artifact, Metadata] | None:
    if not (noted := read_cache(_reuse_note(store, reuse_key))):
        return None
    artifact = Artifact(store, **noted)
    metadata = artifact.metadata()
    return (artifact, metadata) if metadata else None


def _reuse_note(store: Path, reuse_key: str) -> Path:
    return store / "reuse" / reuse_key[:2] / f"{reuse_key}.json"


def _is_intact(path: str, file: StoredFile) -> bool:
    """Tell whether a file is as it was stored. It is read only if its date has changed."""
    try:
        stat = os.stat(path)  # noqa: PTH116 - A large study has 100,000 of them, and pathlib would double the time.
    except FileNotFoundError:
        return False
    if stat.st_size != file.bytes or stat.st_mtime_ns == file.modified_ns:
        return stat.st_size == file.bytes
    if cached_full_hash([Path(path)]) != file.hash:
        return False
    with suppress(OSError):  # It was only copied. With its old date it need not be read again.
        os.utime(path, ns=(stat.st_atime_ns, file.modified_ns))
    return True


@dataclass(eq=False)
class Draft:
    """An artefact being made: a folder to write in, and the cores and device that its maker may use."""

    artifact: Artifact
    folder: Path
    cores: int = 1
    device: str = CPU
    afresh: bool = False
    """Whether it must take nothing from earlier work."""
    alongside: Sequence["Task"] = ()
    then: "Task | None" = None
    """These two are its task's."""
    warnings: dict[str, str] = field(default_factory=dict)
    """Messages by kind. Each becomes a row of `warnings`."""
    lacking: set[str] = field(default_factory=set)
    _reported: float = field(default_factory=time.monotonic)

    def report(self, share: float) -> None:
        """Say how much is done. A file carries this, so that it reaches the run from any worker."""
        if time.monotonic() - self._reported > _PROGRESS_EVERY_S:
            self._reported = time.monotonic()
            write_cache(self.folder / _PROGRESS, {"share": share})

    def clear(self) -> None:
        shutil.rmtree(self.folder)
        self.folder.mkdir()

    def link(self, source: Path, names: Sequence[str]) -> None:
        """Take files from another folder of the store, without a second copy."""
        for name in names:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            share(source / name, self.folder / name)

    def commit(
        self,
        summary: Json,
        origin: Origin,
        *,
        illustrations: Sequence[str] = (),
        seconds: float,
        created_at: str,
        reused: bool = False,
    ) -> None:
        """Write the metadata and rename the draft into place. `illustrations` match what no later stage reads."""
        (self.folder / _PROGRESS).unlink(missing_ok=True)
        paths = sorted(path for path in self.folder.rglob("*") if path.is_file())
        files = {path.relative_to(self.folder).as_posix(): self._finish(path) for path in paths}
        read_later = {name: file.hash for name, file in files.items() if not any(map(Path(name).match, illustrations))}
        metadata = Metadata(
            origin=origin,
            summary=summary,
            files=files,
            output=digest({name: value for name, value in summary.items() if value is not None}, read_later),
            warnings=self.warnings,
            lacking=sorted(self.lacking),
            seconds=seconds,
            created_at=created_at,
            reused=reused,
        )
        write_cache(self.folder / METADATA, asdict(metadata), flush=False)  # It is flushed with its folder.
        put_in_place(self.folder, self.artifact.folder, over_folder=True)
        if origin.reuse_key:
            self.artifact.note_for_reuse(origin.reuse_key)
        self.artifact.checkpoint.unlink(missing_ok=True)

    def _finish(self, path: Path) -> StoredFile:
        stat = path.stat()
        if stat.st_nlink == 1:  # safetensors writes files that only their owner can read.
            path.chmod(self.folder.stat().st_mode & 0o666)
        return StoredFile(stat.st_size, stat.st_mtime_ns, full_hash([path]))
