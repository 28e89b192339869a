"""`study.toml`: where it is, its keys, and reading it with errors that say what to fix."""

from pathlib import Path

from wsi_assets.errors import StudyError

STUDY_FILE = "study.toml"


def study_folder(path: Path) -> Path:
    """Return the folder of the study at `path`, which may name the folder or its `study.toml`."""
    folder = (path.parent if path.name == STUDY_FILE else path).resolve()
    if not (folder / STUDY_FILE).is_file():
        raise StudyError(f"There is no {STUDY_FILE} in {folder}. Pass --study, or start with `wsi-assets init`.")
    if "?" in str(folder):
        raise StudyError(f"DuckDB cannot write below {folder}, since its path holds a '?'. Rename that folder.")
    return folder
