"""Search a cohort's folder of slides or of bags for the file of each row of its sheet."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from wsi_assets.errors import Status, StudyError, UnreachableError, some_of
from wsi_assets.plan.near_misses import near_misses
from wsi_assets.remote.listing import Listing
from wsi_assets.slides.files import finished_bags, index_by_name
from wsi_assets.slides.formats import BAG_SUFFIXES, SLIDE_SUFFIXES
from wsi_assets.slides.lookup import look_up
from wsi_assets.stages.stage import Verdict
from wsi_assets.store.file_index import FileIndex, Folder, browsing
from wsi_assets.study.urls import Url


@dataclass(frozen=True)
class FolderSearch:
    """What a look at the folder found. Names are slide ids without the cohort's `id_prefix`."""

    listed: Collection[str] = ()
    """Every name that the folder holds, sought or not."""
    reachable: Collection[str] = ()
    """The sought names whose files can be read now."""
    doubts: dict[str, Verdict] = field(default_factory=dict)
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
    listed = index_by_name(within.root, SLIDE_SUFFIXES if for_slides else BAG_SUFFIXES, photos=photos)
    matches, paths = look_up(listed, names), {}
    for name, match in matches.items():
        if len(files := match.paths if for_slides else finished_bags(match.paths)) > 1:
            first, second = map(within.address, files[:2])
            raise StudyError(f"Slide '{name}' is both {first} and {second}. Move or rename one.")
        if files:
            paths[name] = files[0]
    if isinstance(within, Listing):
        index.note_absent(source, set(names) - paths.keys())
    reachable = set(index.identify(source, paths, within))
    reasons = {name: match.doubt for name, match in matches.items() if match.doubt}
    reasons |= dict.fromkeys(paths.keys() - reachable, "Its file cannot be opened. Check its permissions.")
    doubts = near_misses(within.root, set(names) - {*listed, *paths, *index.sources[source]}, listed)
    doubts |= {name: Verdict(status=Status.UNREADABLE, reason=reason) for name, reason in reasons.items()}
    misnamed = f"No file can be named as these objects are: {some_of(within.passed_over)}. Rename them."
    return FolderSearch(list(listed), reachable, doubts, misnamed if within.passed_over else None)
