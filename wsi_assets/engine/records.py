"""A record holds what cannot be made again. Only `forget` removes from it, and damage never reads as absence.

Each is kept twice, the second time in `mirror/`, as lines of JSON with a checksum, so that either can mend the other.
"""

import getpass
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from difflib import SequenceMatcher
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from filelock import FileLock

from wsi_assets.digests import stat_signature
from wsi_assets.drafts import Json, read_cache, replace_bytes, sync, verified, with_checksum, write_cache
from wsi_assets.errors import DamagedRecordError

RecordName = Literal["files", "names", "deployments", "scores", "reviews", "audit"]
RECORDS: tuple[RecordName, ...] = get_args(RecordName)
FORMAT_FILE = "format.json"


class _Lines(NamedTuple):
    """The lines of one copy up to its first damaged one. The first is the header."""

    text: bytes
    entries: list[Json]


_parsed: dict[Path, _Lines] = {}
"""A sensor asks every few seconds, so only new lines are parsed."""
_sound: dict[Path, tuple[str, list[Json]]] = {}
"""How a record's copies stood when both were whole, and its entries. Until they change, they are not read again."""


class Record:
    def __init__(self, store: Path, name: RecordName) -> None:
        self._store = store
        self._header = with_checksum({"record": name})
        self._copies = store / "records" / f"{name}.jsonl", store / "records" / "mirror" / f"{name}.jsonl"
        self._length = store / "lengths" / f"{name}.json"
        """How many entries there were, in case both copies lose their last ones, as an old backup would."""
        self._lock = store / "locks" / f"record.{name}.lock"

    def entries(self) -> Sequence[Json]:
        """Return the entries, oldest first. They are shared, and must not be changed."""
        stat, (last_stat, entries) = self._stat(), _sound.get(self._copies[0], ("", []))
        if stat and stat == last_stat:
            return entries
        least_entries, texts = self._least_entries(), self._read()
        if not (lines := self._best(least_entries, texts)):
            with FileLock(self._lock):  # A writer may have been between the two copies.
                lines = self._require(self._read())
        elif texts == [lines.text] * 2:
            _sound[self._copies[0]] = stat, lines.entries[1:]
        return lines.entries[1:]

    def size(self) -> int:
        """Return its length in bytes, without reading it."""
        return max((copy.stat().st_size for copy in self._copies if copy.exists()), default=0)

    def append(self, *entries: Json) -> None:
        self.extend(lambda _: entries)

    def extend(self, new_entries: Callable[[Sequence[Json]], Iterable[Json]]) -> list[Json]:
        """Append what `new_entries` makes of the present ones, and return it. No other writer comes between."""
        with FileLock(self._lock):
            last_stat, entries = _sound.get(self._copies[0], ("", []))
            if not last_stat or last_stat != self._stat():
                entries = self._mended_entries()
            text = b"".join(map(with_checksum, new_entries(entries)))
            added = _readable(text)  # As a reader will get them, with lists for tuples.
            if added:
                for copy in self._copies:
                    with copy.open("ab") as file:
                        file.write(text)
                    sync(copy)
                with suppress(OSError):  # The entries are safe, so a full disk must not deny them.
                    write_cache(self._length, {"entries": len(entries) + len(added)})
            _sound[self._copies[0]] = self._stat(), [*entries, *added]
            return added

    def mend(self) -> None:
        """Restore a copy that is absent or damaged from the other."""
        _sound.pop(self._copies[0], None)
        self.append()

    def begin(self, entries: Iterable[Json] = ()) -> None:
        """Write the record anew. Only a migration, salvage and `rewrite` may do that."""
        _sound.pop(self._copies[0], None)
        text = self._header + b"".join(map(with_checksum, entries))
        self._length.unlink(missing_ok=True)  # Or after a kill, a record that has shrunk would seem cut short.
        for copy in self._copies:
            replace_bytes(copy, text)
        write_cache(self._length, {"entries": text.count(b"\n") - 1})

    def rewrite(self, edited: Callable[[Json], Json | None]) -> None:
        """Replace each entry by what `edited` makes of it, if anything. After a kill, all are old or all are new."""
        with FileLock(self._lock):
            self.begin(filter(None, map(edited, self._mended_entries())))

    def salvage(self) -> tuple[int, int] | None:
        """Keep each line that can be read, and set both copies aside, unless one is sound.

        Return how many entries are kept, and how many are known to be lost.
        """
        with FileLock(self._lock):
            known, texts = self._least_entries(), self._read()
            if self._best(known, texts):
                return None
            for copy, text in zip(self._copies, texts, strict=True):
                if text:
                    replace_bytes(copy.with_suffix(f".{datetime.now(UTC):%Y%m%dT%H%M%S}.damaged"), text)
            kept = _merged(*(_readable((text or b"").replace(self._header, b"")) for text in texts))
            self.begin(kept)
            return len(kept), max(0, known - len(kept))

    def _mended_entries(self) -> list[Json]:
        """Make both copies whole, and return the entries.

        That comes before any append, so that one copy is always sound.
        """
        texts = self._read()
        lines = self._require(texts)
        for copy, text in zip(self._copies, texts, strict=True):
            if text != lines.text:
                replace_bytes(copy, lines.text)
        return lines.entries[1:]

    def _stat(self) -> str:
        with suppress(FileNotFoundError):
            return stat_signature(self._copies)
        return ""

    def _least_entries(self) -> int:
        return int(read_cache(self._length).get("entries", 0))

    def _read(self) -> list[bytes | None]:
        return [copy.read_bytes() if copy.exists() else None for copy in self._copies]

    def _require(self, texts: list[bytes | None]) -> _Lines:
        if lines := self._best(self._least_entries(), texts):
            return lines
        raise DamagedRecordError(
            f"{self._copies[0]} and its mirror are both absent, damaged or cut short, and cannot be made again. "
            "Restore either from a backup. To go on with only the lines that can be read: wsi-assets doctor --salvage"
        )

    def _best(self, least_entries: int, texts: list[bytes | None]) -> _Lines | None:
        """Return the longer copy, provided that one of them is sound from end to end."""
        if texts == [None, None] and not any((self._store / name).exists() for name in (FORMAT_FILE, "models")):
            return self._parse(self._header)  # Nothing has been stored yet.
        copies = [(text, self._parse(text)) for text in set(texts) if text and text.startswith(self._header)]
        if any(text == lines.text for text, lines in copies):
            longer = max((lines for _, lines in copies), key=lambda lines: len(lines.text))
            return longer if len(longer.entries) > least_entries else None
        return None

    def _parse(self, text: bytes) -> _Lines:
        known = _parsed.get(self._copies[0])
        length, entries = (len(known.text), [*known.entries]) if known and text.startswith(known.text) else (0, [])
        for line in text[length:].splitlines(keepends=True):
            if (entry := verified(line)) is None:
                break
            length += len(line)
            entries.append(entry)
        _parsed[self._copies[0]] = lines = _Lines(text[:length], entries)
        return lines


def _readable(text: bytes) -> list[Json]:
    return [entry for line in text.splitlines(keepends=True) if (entry := verified(line))]


def _merged(first: list[Json], second: list[Json]) -> list[Json]:
    """Join what is left of the two copies, in order. Each may have lost lines that the other has."""
    matcher = SequenceMatcher(a=list(map(with_checksum, first)), b=list(map(with_checksum, second)), autojunk=False)
    return [
        entry
        for tag, start, end, other_start, other_end in matcher.get_opcodes()
        for entry in (*first[start:end], *(() if tag == "equal" else second[other_start:other_end]))
    ]


def signed(reason: str | None = None) -> Json:
    """Return when something is done, by whom and why."""
    try:
        who = getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        who = f"uid {os.getuid()}"
    return {"at": datetime.now(UTC).isoformat(), "who": who, "reason": reason}


def audit(store: Path, action: str, subject: str, detail: str, reason: str | None = None) -> None:
    Record(store, "audit").append({**signed(reason), "action": action, "subject": subject, "detail": detail})
