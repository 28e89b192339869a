"""A folder of outlines or annotations: which file belongs to which slide."""

import re
from collections import defaultdict
from pathlib import Path

from wsi_assets.errors import StudyError
from wsi_assets.plan.files import source_file
from wsi_assets.slides.files import files_by_folder, without_suffix
from wsi_assets.stages.sources import Kind, SourceFile
from wsi_assets.store.file_index import FileIndex

_SUFFIXES = {".xml", ".geojson", ".json", ".gz", ".zip"}
_READABLE = re.compile(r"(.+)\.(?:xml|geojson|json)(?:\.gz|\.zip)?", re.IGNORECASE)


def slide_of(path: Path) -> str | None:
    """Return the slide that a file is named after, or None if it is in a form that is not read."""
    return without_suffix(named[1]) if (named := _READABLE.fullmatch(path.name)) else None


def files_by_slide(folder: Path) -> dict[str, list[Path]]:
    paths = defaultdict(list)
    for path in (path for _, own in files_by_folder(folder, _SUFFIXES) for path in own):
        if name := slide_of(path):
            paths[name].append(path)
    return dict(paths)


def drawn_files(kind: Kind, folder: Path, index: FileIndex) -> dict[str, SourceFile]:
    """Return each slide's file, where it has exactly one and that can be opened. `warnings` names the others.

    A file that goes while others stay was deleted. If all go at once, their share is away and they still count.
    """
    known = index.sources[source := index.folder_source("annotations", folder)]
    if not (known or folder.is_dir()):
        raise StudyError(f"The folder {folder} does not exist. Correct its path.")
    listed = files_by_slide(folder)
    index.identify(source, paths := {name: own[0] for name, own in listed.items() if len(own) == 1})
    for name in known.keys() - paths.keys() if listed else ():
        index.forget(source, name)
    return {name: source_file(kind, file, index) for name, file in known.items()}
