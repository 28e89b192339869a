"""Ask `results.duckdb` a question."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import duckdb

from wsi_assets.errors import StudyError, WsiAssetsError, suggest
from wsi_assets.shipped import SQL_QUERIES
from wsi_assets.store.layout import DATABASE


class Answer(NamedTuple):
    columns: list[str]
    rows: list[tuple[Any, ...]]


def ready_queries() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SQL_QUERIES.glob("*.sql"))}


def open_results(study_folder: Path) -> duckdb.DuckDBPyConnection:
    if not (study_folder / DATABASE).exists():
        raise StudyError(f"{study_folder} has no results yet. Run `wsi-assets run` first.")
    try:
        return duckdb.connect(study_folder / DATABASE, read_only=True)
    except duckdb.Error as error:
        raise WsiAssetsError(f"{error}\nOpen {DATABASE} read-only elsewhere. `wsi-assets run` rebuilds it.") from None


def ask(study_folder: Path, query: str) -> Answer:
    with answering(study_folder, query) as answer:
        return Answer([], []) if answer is None else Answer(answer.columns, answer.fetchall())


@contextmanager
def answering(
    study_folder: Path, query: str, parameters: Sequence[object] = ()
) -> Iterator[duckdb.DuckDBPyRelation | None]:
    """Run SQL, or a ready query by name. The database is opened read-only."""
    if len(query.split()) == 1:
        name = query.strip().removesuffix(".sql").replace("-", "_")
        if name not in ready_queries():
            raise StudyError(f"There is no ready query '{name}'. {suggest(name, ready_queries())}")
        query = ready_queries()[name].read_text(encoding="utf-8")
    with open_results(study_folder) as database:
        try:
            yield database.sql(query, params=parameters or None)
        except duckdb.Error as error:
            if "Corrupt database" in str(error):
                raise WsiAssetsError(f"{study_folder / DATABASE} is damaged. `wsi-assets run` rebuilds it.") from None
            raise StudyError(str(error)) from None
