"""Remember each slide's fingerprint, so that it is read once and outlasts an unreachable file."""

from pathlib import Path
from typing import NamedTuple

from wsi_assets.digests import digest, sample_hash
from wsi_assets.slides.files import parts_of
from wsi_assets.store.ledger import read_ledger, write_ledger


class Sighting(NamedTuple):
    path: str
    stat: str
    fingerprint: str


def stat_signature(path: Path) -> str:
    """Hash what `stat` says of a slide's files. The change time catches a copy that kept size and date."""
    stats = [(part.name, part.stat()) for part in parts_of(path)]
    return digest([(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats])


class Fingerprints:
    """The last sighting of each slide in one cohort or inbox."""

    def __init__(self, ledger: Path) -> None:
        self._ledger = ledger
        self.known = {name: Sighting(*seen) for name, seen in read_ledger(ledger).items()}
        self._unsaved = False

    def see(self, name: str, path: Path) -> Sighting:
        stat, last = stat_signature(path), self.known.get(name)
        if last is None or (last.path, last.stat) != (str(path), stat):
            self.known[name] = Sighting(str(path), stat, sample_hash(parts_of(path)))
            self._unsaved = True
        return self.known[name]

    def save(self) -> None:
        if self._unsaved:
            write_ledger(self._ledger, self.known)
            self._unsaved = False
