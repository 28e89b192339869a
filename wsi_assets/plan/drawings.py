"""Find what was drawn on each slide in QuPath or ASAP."""

from pathlib import Path

from wsi_assets.digests import sample_hash
from wsi_assets.errors import StudyError
from wsi_assets.slides.files import files_by_folder, without_suffix
from wsi_assets.stages.orders import SourceFile

_SUFFIXES = {".xml", ".geojson", ".json"}


def drawn_files(folder: Path) -> dict[str, SourceFile]:
    """Return the files below `folder`, by the slide that each is named after."""
    if not folder.is_dir():
        raise StudyError(f"The folder {folder} does not exist. Correct its path.")
    files: dict[str, SourceFile] = {}
    for path in (path for _, paths in files_by_folder(folder, _SUFFIXES) for path in paths):
        if (name := without_suffix(path.stem)) in files:
            raise StudyError(f"{files[name].path} and {path} are of one slide. Keep one.")
        files[name] = SourceFile(path, sample_hash([path]))
    return files
