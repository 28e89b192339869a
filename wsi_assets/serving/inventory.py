"""Which of an inbox's files have arrived, and which of those wait for work."""

import os
import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from wsi_assets.drafts import read_cache, write_cache
from wsi_assets.engine.file_index import Folder, KnownFile, browsing
from wsi_assets.errors import Status, UnreachableError
from wsi_assets.pipeline.plan.cohort_files import as_text
from wsi_assets.serving.inbox import Arrived, Chain, Inbox
from wsi_assets.serving.inbox_labels import InboxLabels
from wsi_assets.serving.score_log import Score
from wsi_assets.slides.files import (
    SLIDE_SUFFIXES,
    files_by_folder,
    holds_parts,
    lacks_parts,
    parts_of,
    scan_id_of,
    scans_in,
    scans_near,
)

_SECOND_LOOK_S = 1.0
_ABANDONED_S = 600.0
_HASHING_S = 20
"""A sensor's tick must end within a minute. What is left waits for the next one."""
_LONGEST_WAIT_S = 30


class _Listing(NamedTuple):
    modified_ns: int
    entries: set[tuple[str, int]]
    """Each name with its inode, which changes when another file is renamed over it."""
    is_confirmed: bool = False
    """A folder's date is coarse, and may stay the same through a change just after it was listed."""


class FolderWatch:
    """Watches the dates of folders, since a network share sends no events.

    It misses a file that is rewritten in place.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._listings: dict[Path, _Listing] = {}
        self._add(root)

    def changes(self) -> set[Path]:
        """Return the files and folders that have come since the last call."""
        if self.root not in self._listings:
            self._add(self.root)
            return {self.root} & self._listings.keys()
        new: set[Path] = set()
        for folder, last in list(self._listings.items()):
            try:
                is_same = folder.stat().st_mtime_ns == last.modified_ns
                if not (is_same and last.is_confirmed):
                    self._listings[folder] = now = _listed(folder)._replace(is_confirmed=is_same)
                    new.update(folder / name for name, _ in now.entries - last.entries if not name.startswith("."))
            except OSError:
                del self._listings[folder]
        for folder in (path for path in new if os.path.isdir(path) and not holds_parts(path)):  # noqa: PTH112
            self._add(folder)
        return new

    def _add(self, top: Path) -> None:
        for folder, _ in files_by_folder(top, SLIDE_SUFFIXES):
            with suppress(OSError):
                self._listings[folder] = _listed(folder)


def _listed(folder: Path) -> _Listing:
    modified_ns = folder.stat().st_mtime_ns
    with os.scandir(folder) as entries:
        return _Listing(modified_ns, {(entry.name, entry.inode()) for entry in entries})


@dataclass
class Inventory:
    """An inbox's files at one moment. One that is sent on to a chain is listed a second time, as that chain's."""

    new: list[Arrived] = field(default_factory=list)
    to_rescore: list[Arrived] = field(default_factory=list)
    incomplete: list[Arrived] = field(default_factory=list)
    """Scored, but lacking a heatmap or a comparison with the first scan that can be made now."""
    scored: list[Arrived] = field(default_factory=list)
    unshadowed: list[Arrived] = field(default_factory=list)
    """Those of `scored` that the challenger still owes a score. No score waits for that, so they are not `pending`."""
    without_model: list[Arrived] = field(default_factory=list)
    """Sent on to a chain that has no sound model."""
    copying: dict[str, Path] = field(default_factory=dict)
    unreachable: list[str] = field(default_factory=list)
    fault: str | None = None
    """Why a remote folder could not be listed."""

    @property
    def pending(self) -> list[Arrived]:
        return [*self.new, *self.to_rescore, *self.incomplete]

    def due(self) -> "Inventory":
        """Leave out the work that has failed, and is not to be tried again yet."""
        groups = (self.new, self.to_rescore, self.incomplete)
        new, to_rescore, incomplete = (list(filter(Arrived.is_due, group)) for group in groups)
        return replace(self, new=new, to_rescore=to_rescore, incomplete=incomplete)


def take_inventory(
    inbox: Inbox, *, waits: bool = True, admits: bool = True, near: Collection[Path] | None = None
) -> Inventory:
    """Sort the files, or only those `near` some paths.

    Without `waits`, take each as completely copied and remember nothing, as `status` does. Without `admits`, leave
    each new or changed one unread, as if it were still being copied.
    """
    try:
        with browsing(inbox.settings.folder, still_filling=True) as within:
            return _classify(inbox, within, _files(inbox, within.root, near), waits=waits, admits=admits)
    except UnreachableError as error:
        return Inventory(fault=str(error))


def as_it_is_now(inbox: Inbox, scan_id: str) -> KnownFile:
    """Return a scan's file, which may have changed since it arrived. One that is away is returned as it was."""
    with suppress(UnreachableError), browsing(inbox.settings.folder) as within:
        if path := _files(inbox, within.root).get(scan_id):
            inbox.plan.files.identify(inbox.source, {scan_id: path}, within)
    return inbox.known_files[scan_id]


def _classify(inbox: Inbox, within: Folder, paths: dict[str, Path], *, waits: bool, admits: bool) -> Inventory:
    found, files = Inventory(unreachable=list(within.passed_over)), inbox.plan.files
    notes = inbox.plan.store / "arrivals" / f"{inbox.id}.json"  # Since when each unfinished file has looked the same.
    earlier, watched = read_cache(notes), {}
    deadline = time.monotonic() + _HASHING_S
    for scan_id, path in _without_forgotten(inbox, within, paths).items():
        try:
            stat, last = within.signature(path), inbox.known_files.get(scan_id)
            if waits and (last is None or last.stat != stat):
                last_stat, since = earlier.get(scan_id, (None, None))
                since = since if last_stat == stat else time.time()
                watched[scan_id] = stat, since
                if not (admits and _has_settled(inbox, path, since) and time.monotonic() < deadline):
                    found.copying[scan_id] = path
                    continue
            known = files.identify(inbox.source, {scan_id: path}, within)[scan_id]
        except (OSError, KeyError):
            found.unreachable.append(scan_id)
            continue
        _enter(inbox.arrived(scan_id, known), found)
    found.new.sort(key=_time_of_arrival)  # In the order of their names, one site's scans could pass for a shift.
    if waits and admits:
        if watched or earlier:
            write_cache(notes, watched)
        files.save()
    return found


def _without_forgotten(inbox: Inbox, within: Folder, paths: dict[str, Path]) -> dict[str, Path]:
    if not inbox.plan.files.forgotten.receipts:
        return paths
    by_name, by_content = InboxLabels(inbox).is_forgotten, partial(inbox.plan.files.is_forgotten, inbox.source)
    return {name: path for name, path in paths.items() if not (by_name(name) or by_content(name, path, within))}


def _time_of_arrival(scan: Arrived) -> int:
    """A copy may keep its date, but not this one. Remote files have none."""
    with suppress(OSError):
        return 0 if scan.file.remote else scan.file.path.lstat().st_ctime_ns
    return 0


def _has_settled(inbox: Inbox, path: Path, since: float) -> bool:
    now, settle_s = time.time(), inbox.settings.settle_seconds
    if now - since >= _SECOND_LOOK_S:  # A file server's clock may be off, so a file's own age counts only then.
        since = min(since, max((part.stat().st_ctime for part in parts_of(path)), default=now))
    return now - since >= (max(_ABANDONED_S, settle_s) if lacks_parts(path) else settle_s)


def inventory_when_settled(inbox: Inbox) -> Inventory:
    """Give files that have just stopped changing the time to count as arrived. Those that go on are left."""
    deadline = time.monotonic() + min(inbox.settings.settle_seconds, _LONGEST_WAIT_S) + 1
    settled, found = 0, take_inventory(inbox)
    while found.copying and (time.monotonic() < deadline or len(found.pending) > settled):
        time.sleep(0.5)
        settled, found = len(found.pending), take_inventory(inbox)
    return found


def _enter(scan: Arrived, found: Inventory) -> None:
    inbox, score = scan.inbox, scan.inbox.present_score(scan.scan_id)
    if score and (score.fingerprint, score.settings) == (scan.file.fingerprint, inbox.settings_hash(scan.scan_id)):
        scan = scan._replace(score=score)
    group = _group_of(scan, found)
    group.append(scan)
    if group is found.scored and _lacks_shadow(scan):
        found.unshadowed.append(scan)
    if group is not found.to_rescore and (chain := inbox.chain_after(scan.score)):
        _enter(Arrived(chain, scan.scan_id, scan.file), found)


def _group_of(scan: Arrived, found: Inventory) -> list[Arrived]:
    inbox, score = scan.inbox, scan.score
    if isinstance(inbox, Chain) and not inbox.can_score:
        return found.scored if score else found.without_model
    if score is None:
        return found.new
    if (
        scan.scan_id in inbox.redo
        or (inbox.settings.rescore and inbox.is_outdated(score))
        or _has_new_covariates(inbox, score)
    ):
        return found.to_rescore
    if score.prediction.status == Status.OK:
        first = inbox.first_scan(scan.scan_id)
        lacks = inbox.lacks_heatmap(scan, score) or (first and first.reachable and inbox.lacks_first_scan(score))
        if lacks and score.is_of_this_release and inbox.model_of(score):
            return found.incomplete
    return found.scored


def _lacks_shadow(scan: Arrived) -> bool:
    """It may have been lost to a kill or a fault, or have come before the covariates that only the challenger takes."""
    inbox, score = scan.inbox, scan.score
    if not (score and score.challenger and inbox.challenger and score.challenger == inbox.challenger.identity):
        return False
    shadow = inbox.log.shadows(inbox.id).get(scan.scan_id)
    if shadow is None or shadow.scored_at < score.scored_at:
        return True
    now = inbox.covariates_of(scan.scan_id, inbox.challenger)
    return bool(now) and now != shadow.prediction.covariates


def _has_new_covariates(inbox: Inbox, score: Score) -> bool:
    """A scan is scored again when its covariates come or are corrected. It keeps its score when they go."""
    can_replace = score.model == inbox.model_identity or score.prediction.status != Status.OK
    model = inbox.model if can_replace and inbox.can_score else None
    now = inbox.covariates_of(score.scan_id, model) if model else None
    return bool(now) and now != score.prediction.covariates


def _files(inbox: Inbox, root: Path, near: Collection[Path] | None = None) -> dict[str, Path]:
    """Of two files that differ only in extension, the one that came later keeps its extension in its id."""
    named, photos = defaultdict(list), inbox.segmentation.whole_field
    for path in scans_in(root, photos=photos) if near is None else scans_near(root, near, photos=photos):
        if path != inbox.settings.labels:
            named[as_text(scan_id_of(root, path))].append((as_text(path.relative_to(root).as_posix()), path))
    files = {}
    for scan_id, rivals in named.items():
        last = inbox.known_files.get(scan_id)
        owner = Path(last.path).name if last else None
        if near and (len(rivals) > 1 or owner not in {None, rivals[0][1].name}):
            return _files(inbox, root)  # Which of them is the scan depends on what else lies there.
        for within, path in sorted(rivals, key=lambda rival: rival[1].name != owner):
            files[within if scan_id in files or within in inbox.known_files else scan_id] = path
    return files
