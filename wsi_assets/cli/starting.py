"""`wsi-assets init`."""

from importlib.resources import files
from pathlib import Path

from wsi_assets.errors import StudyError
from wsi_assets.study.folder import STUDY_FILE


def template(name: str) -> str:
    return (files("wsi_assets.cli") / "templates" / f"{name}.toml").read_text(encoding="utf-8")


def write_template(folder: Path, name: str = "init") -> Path:
    path = folder / STUDY_FILE
    if path.exists():
        raise StudyError(f"{path} already exists. Edit it, or choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(template(name), encoding="utf-8")
    return path
