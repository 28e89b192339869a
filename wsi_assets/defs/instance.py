"""A study's own Dagster instance, in its `dagster_home` folder."""

import shutil
from pathlib import Path

import dagster as dg
from filelock import FileLock

from wsi_assets.shipped import DAGSTER_YAML


def home_of(study_folder: Path) -> Path:
    return study_folder / "dagster_home"


def open_instance(study_folder: Path) -> dg.DagsterInstance:
    home = home_of(study_folder)
    home.mkdir(exist_ok=True)
    with FileLock(home / "opening.lock"):  # Two first runs would both create Dagster's tables.
        if not (home / DAGSTER_YAML.name).exists():
            Path(shutil.copyfile(DAGSTER_YAML, home / ".draft")).replace(home / DAGSTER_YAML.name)
        return dg.DagsterInstance.from_config(str(home))
