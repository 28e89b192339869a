"""Find a cohort's files: the slide or bag of each row of its sheet, its outlines, and its preset."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from wsi_assets.cohorts.delimited import read_table
from wsi_assets.cohorts.spellings import numeric_twins
from wsi_assets.digests import digest
from wsi_assets.engine.file_index import FileIndex, Folder, KnownFile, browsing
from wsi_assets.engine.sources import Kind, SourceFile
from wsi_assets.engine.stage import Usability
from wsi_assets.errors import Status, StudyError, UnreachableError, some_of, suggest
from wsi_assets.grouping import grouped
from wsi_assets.remote.client import Listing
from wsi_assets.remote.staging import RemoteFile, Scratch
from wsi_assets.slides.files import (
    ANY_BAG_SUFFIXES,
    SLIDE_SUFFIXES,
    files_by_folder,
    finished_bags,
    index_by_name,
    look_up,
    without_suffix,
)
from wsi_assets.slides.presets import PRESETS, Segmentation, from_clam
from wsi_assets.study.schema import ComputeSettings, Url, is_url

WITHDRAWN_FILE = "Its file is that of a patient who has withdrawn, and is not read."
_MAX_SLUG = 100
_NEVER_PIXELS = {"xml", "json", "geojson", "csv", "txt", "md5", "lock", "part", "ndpa", "qpdata"}
_DRAWN_SUFFIXES = {".xml", ".geojson", ".json", ".gz", ".zip"}
_DRAWN_NAME = re.compile(r"(.+)\.(?:xml|geojson|json)(?:\.gz|\.zip)?", re.IGNORECASE)


def slug(text: str) -> str:
    """Make text safe as a partition key. A hash keeps two texts apart where characters were dropped."""
    safe = re.sub(r"[^A-Za-z0-9_.-]+|\.{2,}", "_", text)[:_MAX_SLUG]
    return safe if safe == text else f"{safe}-{digest(text)[:8]}"


def as_text(name: str | os.PathLike[str]) -> str:
    """Spell a file's name so that SQL can hold it, even if its bytes are not UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")


def _near_misses(root: Path, absent: Collection[str], listed: Collection[str]) -> dict[str, Usability]:
    """`listed` are the names of the files that can be read."""
    wanted = set(absent)
    found: dict[str, Usability] = {}
    for twins in numeric_twins([*wanted, *listed]) if wanted else ():
        if other := next((name for name in twins if name not in wanted), None):
            reason = f"No file has this name, but there is '{as_text(other)}'. If that is it, correct the sheet."
            found |= dict.fromkeys(wanted.intersection(twins), Usability(status=Status.MISSING, reason=reason))
    for _, subfolders, names in os.walk(root) if wanted else ():
        subfolders[:] = [name for name in subfolders if not name.endswith(".zarr")]
        for pieces in (name.split(".") for name in names):
            stems = (".".join(pieces[:count]).strip() for count in range(1, len(pieces) + 1))
            for name in wanted.intersection(stems) if _NEVER_PIXELS.isdisjoint(map(str.lower, pieces[1:])) else ():
                reason = f"'{as_text('.'.join(pieces))}' is there, but is not read. Unpack, convert or rename it."
                found[name] = Usability(status=Status.UNSUPPORTED, reason=reason)
    return found


def source_file(kind: Kind, file: KnownFile, index: FileIndex, compute: ComputeSettings | None = None) -> SourceFile:
    hashes = frozenset(filter(None, (file.fingerprint, file.full_hash, file.sample_hash)))
    if is_url(file.path):
        remote = RemoteFile(file.path, index.objects_of(file), Scratch.of(compute or ComputeSettings()))
        return SourceFile(kind, remote.path, file.fingerprint, hashes, remote=remote)
    return SourceFile(kind, index.path_of(file), file.fingerprint, hashes, file.stat, whole_hash=file.full_hash)


def slide_of(path: Path) -> str | None:
    """Return the slide that a file is named after, or None if it is in a form that is not read."""
    named = _DRAWN_NAME.fullmatch(path.name)
    return without_suffix(named[1]) if named else None


def files_by_slide(folder: Path) -> dict[str, list[Path]]:
    paths = (path for _, own in files_by_folder(folder, _DRAWN_SUFFIXES) for path in own)
    return dict(grouped((name, path) for path in paths if (name := slide_of(path))))


def drawn_files(kind: Kind, folder: Path, index: FileIndex) -> dict[str, SourceFile]:
    """Return each slide's file, where it has exactly one and that can be opened. `warnings` names the others.

    A file that goes while others stay was deleted. If all go at once, their share is away and they still count.
    """
    source = index.folder_source("annotations", folder)
    known = index.sources[source]
    if not (known or folder.is_dir()):
        raise StudyError(f"The folder {folder} does not exist. Correct its path.")
    listed = files_by_slide(folder)
    paths = {name: own[0] for name, own in listed.items() if len(own) == 1}
    index.identify(source, paths)
    for name in known.keys() - paths.keys() if listed else ():
        index.forget(source, name)
    return {name: source_file(kind, file, index) for name, file in known.items()}


def load_preset(preset: str, folder: Path) -> Segmentation:
    """Resolve a preset's name, or the path of a CLAM preset file relative to `folder`."""
    if preset in PRESETS:
        return PRESETS[preset]
    if not preset.lower().endswith(".csv"):
        raise StudyError(f"There is no preset '{preset}'. {suggest(preset, PRESETS)} A CLAM preset file ends in .csv.")
    rows = read_table(folder / preset, required=["sthresh"]).rows
    if len(rows) != 1:
        raise StudyError(f"{preset} has {len(rows)} rows of settings, and a preset has one.")
    try:
        return from_clam(rows[0].cells)
    except StudyError as error:
        raise StudyError(f"{preset}: {error}") from None


@dataclass(frozen=True)
class FolderSearch:
    """What a look at the folder found. Names are slide ids without the cohort's `id_prefix`."""

    listed: Collection[str] = ()
    """Every name that the folder holds, sought or not."""
    reachable: Collection[str] = ()
    """The sought names whose files can be read now."""
    doubts: dict[str, Usability] = field(default_factory=dict)
    """By name, what was assumed to find its file, or why a file that is there was not taken."""
    fault: str | None = None
    """What was wrong with the listing of a remote folder."""


def search_folder(
    folder: Path | Url, names: Collection[str], index: FileIndex, source: str, *, for_slides: bool, photos: bool
) -> FolderSearch:
    """Enter the files of these names in the index, under `source`. Raise unless it then knows at least one."""
    known = index.sources[source]
    try:
        with browsing(folder) as within:
            search = _search(within, names, index, source, for_slides=for_slides, photos=photos)
    except UnreachableError as error:
        # Without a listing, a row that was never sought can be called neither present nor missing.
        if known.keys().isdisjoint(names) or set(names) - known.keys() - index.absent_from(source):
            raise
        search = FolderSearch(fault=str(error))
    if not known.keys().isdisjoint(names):
        return search
    if isinstance(folder, Path) and not folder.is_dir():
        raise StudyError(f"The folder {folder} does not exist. Correct its path.")
    if search.doubts:
        raise StudyError(f"No slide's file in {folder} can be used. {next(iter(search.doubts.values())).reason}")
    raise StudyError(
        f"No file in {folder} is named after a slide of the sheet, such as '{next(iter(names))}'. "
        f"It holds {some_of(search.listed, 3) or 'none that can be read'}. Correct the folder or the ids."
    )


def _search(
    within: Folder, names: Collection[str], index: FileIndex, source: str, *, for_slides: bool, photos: bool
) -> FolderSearch:
    listed = index_by_name(within.root, SLIDE_SUFFIXES if for_slides else ANY_BAG_SUFFIXES, photos=photos)
    matches, paths = look_up(listed, names), {}
    for name, match in matches.items():
        files = match.paths if for_slides else finished_bags(match.paths)
        if len(files) > 1:
            first, second = map(within.address, files[:2])
            raise StudyError(f"Slide '{name}' is both {first} and {second}. Move or rename one.")
        if files:
            paths[name] = files[0]
    if isinstance(within, Listing):
        index.note_absent(source, set(names) - paths.keys())
    reachable = set(index.identify(source, paths, within))
    reasons = {name: match.doubt for name, match in matches.items() if match.doubt}
    for name in paths.keys() - reachable:
        is_forgotten = index.is_forgotten(source, name, paths[name], within)
        reasons[name] = WITHDRAWN_FILE if is_forgotten else "Its file cannot be opened. Check its permissions."
    doubts = _near_misses(within.root, set(names) - {*listed, *paths, *index.sources[source]}, listed)
    doubts |= {name: Usability(status=Status.UNREADABLE, reason=reason) for name, reason in reasons.items()}
    misnamed = f"No file can be named as these objects are: {some_of(within.passed_over)}. Rename them."
    return FolderSearch(list(listed), reachable, doubts, misnamed if within.passed_over else None)
