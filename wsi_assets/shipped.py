"""Files from the repository's root that travel with the package."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
# A wheel holds copies; a checkout has the originals, one folder up.
_ROOT = _PACKAGE / "_shipped" if (_PACKAGE / "_shipped").is_dir() else _PACKAGE.parent

SQL_SCHEMA = _ROOT / "sql" / "schema"
SQL_QUERIES = _ROOT / "sql" / "queries"
DAGSTER_YAML = _ROOT / "dagster_home" / "dagster.yaml"
