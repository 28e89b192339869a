"""Know each of the owner's files by its content, so that it is read once and its results outlast its absence."""

import hmac
import secrets
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Literal, NamedTuple, Self

from wsi_assets.cohorts.spellings import patient_of, plain
from wsi_assets.digests import cached_full_hash, digest, is_small, sample_hash, stat_signature
from wsi_assets.drafts import Json, read_cache, write_cache
from wsi_assets.engine.records import Record
from wsi_assets.errors import UnreachableError
from wsi_assets.remote.client import Listing, RemoteObject, listed
from wsi_assets.slides.files import parts_of, slide_hash, without_suffix
from wsi_assets.study.schema import Url, is_url

FORGET = "forget"
_Hashed = Literal["patient", "slide", "file"]
_READERS = 4


@dataclass(frozen=True)
class KnownFile:
    path: str
    """Relative to the study, where it lies within. For a remote file it is the URL, and each hash is of its ETags."""
    stat: str
    sample_hash: str
    full_hash: str | None
    """None until it has been read in full."""
    fingerprint: str
    """What its results are stored under: its full hash, or its sample's if format 1 knew it by that."""


class Entry(NamedTuple):
    """A line of the record: a name has this file from now on, or none."""

    source: str
    name: str
    file: KnownFile | None
    case_id: str | None = None
    """Whose it is. That outlasts the patient's row, so that `forget` still finds the file."""

    def as_json(self) -> Json:
        return self._asdict() | {"file": self.file and asdict(self.file)}


@dataclass(frozen=True)
class LocalFolder:
    """A folder on this machine, with the same methods as a remote folder's `Listing`."""

    root: Path
    passed_over: tuple[str, ...] = ()

    def address(self, path: Path) -> str:
        return str(path)

    def signature(self, path: Path) -> str:
        return stat_signature(parts_of(path))


Folder = LocalFolder | Listing


def browsing(folder: Path | Url, *, still_filling: bool = False) -> AbstractContextManager[Folder]:
    """Give a folder whose `root` can be walked. A remote one that cannot be listed raises `UnreachableError`."""
    return nullcontext(LocalFolder(folder)) if isinstance(folder, Path) else listed(folder, still_filling=still_filling)


def _versions_in(folder: str) -> dict[str, str] | None:
    """Return the signature of all that lies directly in a remote folder, by URL, or None if it cannot be listed."""
    versions = {}
    try:
        with listed(Url(folder)) as listing:
            for path in listing.root.iterdir():
                with suppress(OSError, KeyError):  # It lacks parts.
                    versions[listing.address(path)] = listing.signature(path)
    except UnreachableError:
        return None
    return versions


class Forgotten:
    """Recognises the patients who have withdrawn, so that they are not read again, without keeping their ids.

    Each has one receipt in the audit log, with keyed hashes of their id, slides' names and files. The key is in the
    receipt, and is no secret of the user's, since whoever runs the study must leave them out.
    """

    def __init__(self, receipts: Iterable[Json]) -> None:
        self.receipts = list(receipts)
        self.key: str = self.receipts[0]["key"] if self.receipts else secrets.token_hex(16)
        self._hashes = {one for receipt in self.receipts for one in receipt["hashes"]}

    @classmethod
    def of(cls, store: Path) -> Self:
        return cls(entry for entry in Record(store, "audit").entries() if entry["action"] == FORGET)

    def has(self, kind: _Hashed, text: str | None) -> bool:
        return bool(self._hashes and text and self.hashed(kind, text) in self._hashes)

    def names(self, id_: str) -> bool:
        """Tell whether it is one of them, or one of their slides."""
        return self.has("patient", id_) or self.has("slide", without_suffix(id_))

    def hashed(self, kind: _Hashed, text: str) -> str:
        spelling = plain(patient_of(text) if kind == "patient" else text)
        return hmac.digest(self.key.encode(), f"{kind} {spelling}".encode(errors="replace"), "sha256")[:16].hex()

    def trained(self, model: str | None) -> bool:
        """Tell whether the model of this identity trained on any of them."""
        return any(model in receipt["models"] for receipt in self.receipts)

    def are_among(self, seen: Iterable[str]) -> bool:
        """Tell whether a model or an encoder that lists these hashes, plain or sealed, learnt from any of them."""
        return bool(self.receipts) and any(self.has("file", one) for one in seen)


class FileIndex:
    """Files by source and name. A source is a folder that the study names, or an inbox.

    With `provisional`, a new file that resembles no other is not read in full. That serves a look at the study, since
    nothing can be stored for such a file yet.
    """

    def __init__(self, store: Path, *, provisional: bool = False, forgotten: Forgotten | None = None) -> None:
        self.forgotten = forgotten or Forgotten.of(store)
        self._record = Record(store, "files")
        self._study_folder = store.parent
        self._provisional = provisional
        self._unsaved: dict[tuple[str, str], Entry] = {}
        self._listed: dict[KnownFile, tuple[RemoteObject, ...]] = {}
        self._absences = store / "absences"

    @cached_property
    def history(self) -> list[Entry]:
        """What is recorded, and then what has been seen since."""
        return [
            Entry(one["source"], one["name"], one["file"] and KnownFile(**one["file"]), one.get("case_id"))
            for one in self._record.entries()
        ]

    @cached_property
    def sources(self) -> dict[str, dict[str, KnownFile]]:
        sources: dict[str, dict[str, KnownFile]] = defaultdict(dict)
        for source, name, file, _ in self.history:
            if file:
                sources[source][name] = file
            else:
                sources[source].pop(name, None)
        return sources

    def folder_source(self, kind: str, folder: Path | Url) -> str:
        return f"{kind}:{self.relative(folder)}"

    def relative(self, path: Path | Url) -> str:
        return str(path).removeprefix(f"{self._study_folder}/")

    def path_of(self, file: KnownFile) -> Path:
        return self._study_folder / file.path

    def objects_of(self, file: KnownFile) -> tuple[RemoteObject, ...]:
        """Return a remote file's parts, or none unless it has been listed as it is known."""
        return self._listed.get(file, ())

    def is_reachable(self, file: KnownFile) -> bool:
        return bool(self.objects_of(file)) if is_url(file.path) else self.path_of(file).exists()

    def absent_from(self, source: str) -> set[str]:
        """Return the names that were sought in vain when a remote source was last listed."""
        return set(read_cache(self._absences / digest(source)).get("names", ()))

    def note_absent(self, source: str, names: set[str]) -> None:
        if not self._provisional and names != self.absent_from(source):
            write_cache(self._absences / digest(source), {"names": sorted(names)})

    def identify(self, source: str, paths: Mapping[str, Path], within: Folder | None = None) -> dict[str, KnownFile]:
        """Return the files by name, less the forgotten and the unreadable. Only new and changed ones are opened."""
        paths = {name: path for name, path in paths.items() if not self.is_forgotten(source, name, path, within)}
        if isinstance(within, Listing):
            return {name: self._identify_remote(source, name, path, within) for name, path in paths.items()}
        found, changed, parts = {}, {}, {}
        for name, path in paths.items():
            with suppress(OSError):
                parts[name], last = parts_of(path), self.sources[source].get(name)
                place, stat = self.relative(path), stat_signature(parts[name])
                if last and last.full_hash and (last.path, last.stat) == (place, stat):
                    found[name] = last
                else:
                    sample = slide_hash(path, parts[name], sample_hash)
                    changed[name] = KnownFile(place, stat, sample, full_hash=None, fingerprint=sample)
                    self._samples[sample] += 1
        with ThreadPoolExecutor(_READERS) as pool:
            hashes = {name: pool.submit(self._full_hash, paths[name], parts[name], changed[name]) for name in changed}
        for name, file in changed.items():
            with suppress(OSError):
                found[name] = self._note(source, name, self._with_full_hash(name, file, hashes[name].result()))
        return found

    def is_forgotten(self, source: str, name: str, path: Path, within: Folder | None = None) -> bool:
        """Tell whether a file is of a patient who has withdrawn. It is opened only if it has changed or moved."""
        has, known = self.forgotten.has, self.sources[source].get(name)
        with suppress(OSError):
            stat = self.forgotten.receipts and (within or LocalFolder(path)).signature(path)
            if not stat or (known and known.stat == stat):
                return False
            if has("file", stat) or isinstance(within, Listing):
                return has("file", stat)
            return all(has("file", slide_hash(path, parts_of(path), one)) for one in (sample_hash, cached_full_hash))
        return False

    def note_patients(self, patients: Iterable[tuple[str, str, str]]) -> None:
        """Take each source and name with its patient. If a file and its row have both changed, the name was reused."""
        noted = {(entry.source, entry.name): entry.case_id for entry in self.history}
        versions_in = cache(_versions_in)
        for (source, name), case_id in {(source, name): case_id for source, name, case_id in patients}.items():
            file, earlier = self.sources[source].get(name), noted.get((source, name))
            if file and earlier != case_id and not (earlier and self._is_replaced(file, versions_in)):
                self._note(source, name, file, case_id)

    def owners(self) -> dict[tuple[str, str, str], str]:
        """Return whose each file was last known to be, by its source, name and fingerprint."""
        return {(source, name, file.fingerprint): owner for source, name, file, owner in self.history if file and owner}

    def forget(self, source: str, name: str) -> None:
        del self.sources[source][name]
        self._unsaved[source, name] = Entry(source, name, None)

    def save(self) -> None:
        if self._unsaved and not self._provisional:
            self._record.append(*(entry.as_json() for entry in self._unsaved.values()))
            self._unsaved.clear()

    def _is_replaced(self, file: KnownFile, versions_in: Callable[[str], Mapping[str, str] | None]) -> bool:
        """A remote file may have been, for all that is known, until its folder can be listed."""
        if is_url(file.path):
            versions = versions_in(file.path.rpartition("/")[0])
            return versions is None or versions.get(file.path, file.stat) != file.stat
        with suppress(OSError):
            return stat_signature(parts_of(self.path_of(file))) != file.stat
        return False

    def _identify_remote(self, source: str, name: str, path: Path, listing: Listing) -> KnownFile:
        url, own = listing.address(path), listing.signature(path)
        file = KnownFile(url, stat=own, sample_hash=own, full_hash=own, fingerprint=own)
        self._listed[file] = listing.parts(path)
        return file if self.sources[source].get(name) == file else self._note(source, name, file)

    def _note(self, source: str, name: str, file: KnownFile, case_id: str | None = None) -> KnownFile:
        self.sources[source][name] = file
        self._unsaved[source, name] = Entry(source, name, file, case_id)
        self.history.append(self._unsaved[source, name])
        return file

    def _full_hash(self, path: Path, parts: list[Path], file: KnownFile) -> str | None:
        if is_small(parts):
            return file.sample_hash
        can_wait = self._provisional and self._samples[file.sample_hash] == 1
        return None if can_wait else slide_hash(path, parts, cached_full_hash)

    def _with_full_hash(self, name: str, file: KnownFile, full: str | None) -> KnownFile:
        if full is None:
            return file
        if full not in self._fingerprints and name in self._unclaimed.get(file.sample_hash, ()):
            del self._unclaimed[file.sample_hash]
            self._fingerprints[full] = file.sample_hash
        return replace(file, full_hash=full, fingerprint=self._fingerprints.get(full, full))

    @cached_property
    def _samples(self) -> Counter[str]:
        return Counter({entry.file.sample_hash for entry in self.history if entry.file})

    @cached_property
    def _fingerprints(self) -> dict[str, str]:
        return {file.full_hash: file.fingerprint for _, _, file, _ in reversed(self.history) if file and file.full_hash}

    @cached_property
    def _unclaimed(self) -> dict[str, set[str]]:
        """The names of the files that format 1 knew by a sample alone, by that sample's hash.

        The first file that has both such a name and such a sample takes over the stored results.
        """
        names, claimed = defaultdict(set), set(self._fingerprints.values())
        for entry in self._record.entries():
            if (file := entry["file"]) and not file["full_hash"] and file["sample_hash"] not in claimed:
                names[file["sample_hash"]].add(entry["name"])
        return names
