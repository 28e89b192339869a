"""Files that belong to no study: those that travel with the package, and the user's cache."""

import os
from pathlib import Path

import platformdirs

PACKAGE = Path(__file__).parent
# A wheel holds copies; a checkout has the originals, one folder up.
_ROOT = PACKAGE / "_shipped" if (PACKAGE / "_shipped").is_dir() else PACKAGE.parent

SQL_SCHEMA = _ROOT / "sql" / "schema"
SQL_QUERIES = _ROOT / "sql" / "queries"
DAGSTER_YAML = _ROOT / "dagster_home" / "dagster.yaml"


def cache_folder(name: str) -> Path:
    folder = Path(os.environ.get("WSI_ASSETS_CACHE") or platformdirs.user_cache_dir("wsi-assets"), name).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    return folder
