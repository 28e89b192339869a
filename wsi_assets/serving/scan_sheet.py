"""A sheet about scans: their labels, patients and covariates."""

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

from wsi_assets.cohorts.delimited import AbsentColumnError, read_table
from wsi_assets.cohorts.numbers import stated
from wsi_assets.digests import full_hash
from wsi_assets.errors import StudyError
from wsi_assets.slides.files import without_suffix

Cells = Mapping[str, str]


def read_scan_sheet(
    path: Path, id_column: str, *, required: Collection[str], also: Collection[str] = ()
) -> Mapping[str, Cells]:
    """Return those columns of each row, by scan id. `scan_id` may stand for `id_column`."""
    return _rows(path, id_column, tuple(required), tuple(also), full_hash([path]) if path.is_file() else "")


@lru_cache(maxsize=8)
def _rows(path: Path, id_column: str, required: tuple[str, ...], also: tuple[str, ...], _hash: str) -> dict[str, Cells]:
    try:
        table = read_table(path, required=[id_column, *required])
    except AbsentColumnError:
        table = read_table(path, required=required or ["scan_id"])
    if (ids := next((name for name in (id_column, "scan_id") if name in table.columns), None)) is None:
        raise StudyError(f"{path} has no column '{id_column}' or 'scan_id'. Add one.")
    rows: dict[str, Cells] = {}
    for line, cells in table.rows:
        own = {name: cells[name] for name in (*required, *also) if cells.get(name)}
        if rows.setdefault(without_suffix(cells[ids]), own) != own:
            raise StudyError(f"{path}, line {line}: '{cells[ids]}' has an earlier row. Keep one.")
    return rows


def names_of(scan_id: str) -> tuple[str, str]:
    """Return the ids by which a row may name the scan: with its subfolder, and without."""
    return scan_id, scan_id.rpartition("/")[2]


def row_of(rows: Mapping[str, Cells], scan_id: str) -> Cells:
    return next((rows[name] for name in names_of(scan_id) if name in rows), {})


def covariates_among(cells: Cells, columns: Sequence[str]) -> dict[str, str]:
    return {column: text for column in columns if (text := stated(cells.get(column)))}
