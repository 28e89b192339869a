"""Read a table as people save it: a workbook or any common separator, stray spaces, empty rows, a title on top."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Collection
from contextlib import closing
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from wsi_assets.errors import StudyError, suggest

_SEPARATORS = ",;\t|"
_HEADER_WITHIN_ROWS = 30
_MAX_BYTES = 200 << 20


class AbsentColumnError(StudyError):
    pass


class Row(NamedTuple):
    line: int
    cells: dict[str, str]


class Table(NamedTuple):
    columns: list[str]
    rows: list[Row]


def column_key(name: str) -> str:
    """Spell a column's name one way, so that `Slide ID` and `slide_id` are the same column."""
    return "_".join(name.lower().replace("-", " ").split())


def read_table(path: Path, *, required: Collection[str]) -> Table:
    """Return every cell as text, under its `column_key`. The header is the first row with all of `required`."""
    wanted = {column_key(name) for name in required}
    try:
        text = _read_text(path, wanted)
        separator, header_line, columns = _find_header(path, text, wanted)
        rows = []
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=False)
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            if reader.line_num <= header_line or not any(cells) or list(map(column_key, cells)) == columns:
                continue
            if any(cells[len(columns) :]):
                raise StudyError(
                    f"{path}, line {reader.line_num}: it has more cells than the header. "
                    f"Put quotes around any value that holds {separator!r}."
                )
            if any(cell.count("\n") and cell.count(separator) >= len(columns) for cell in cells):
                raise StudyError(f"{path}: a quote that opens before line {reader.line_num} swallows whole rows.")
            cells += [""] * (len(columns) - len(cells))
            rows.append(Row(reader.line_num, dict(zip(columns, cells, strict=False))))
    except csv.Error as error:
        raise StudyError(f"{path} is not a valid table: {error}. Look for a quote that is never closed.") from None
    return Table(columns, rows)


def _read_text(path: Path, wanted: set[str]) -> str:
    if not path.is_file():
        raise StudyError(f"{path} does not exist. Correct its path in study.toml.")
    if path.stat().st_size > _MAX_BYTES:
        raise StudyError(f"{path} is over the limit of {_MAX_BYTES >> 20} MB. Keep only the columns you need.")
    if path.suffix.lower() in {".xlsx", ".xlsm"}:
        return _worksheet_with(path, wanted)
    if path.suffix.lower() in {".xls", ".ods", ".numbers"}:
        raise StudyError(f"{path} is in a format that is not read. Save it as .xlsx or 'CSV UTF-8'.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise StudyError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None


def _find_header(path: Path, text: str, required: set[str]) -> tuple[str, int, list[str]]:
    lines = text.split("\n", _HEADER_WITHIN_ROWS)[:_HEADER_WITHIN_ROWS]
    candidates = [
        (separator, number, [column_key(cell) for cell in cells])
        for number, line in enumerate(lines, start=1)
        for separator in _SEPARATORS
        for cells in csv.reader([line], delimiter=separator, skipinitialspace=True)
    ]
    if not text.strip() or not candidates:
        raise StudyError(f"{path} is empty. It needs a header with {', '.join(sorted(required))}.")
    best = max(candidates, key=lambda found: (len(required & set(found[2])), sum(map(bool, found[2])) > 1))
    named = [column for column in best[2] if column]
    if absent := sorted(required - set(named)):
        raise AbsentColumnError(f"{path} has no column '{absent[0]}'. {suggest(absent[0], named)}")
    if repeated := sorted({column for column in named if named.count(column) > 1}):
        raise StudyError(f"{path} has two columns named '{repeated[0]}'. Rename one.")
    return best


def _worksheet_with(path: Path, wanted: set[str]) -> str:
    """Return as CSV the visible worksheet that has these columns. A formula gives its saved result."""
    import openpyxl  # Slow, and most sheets are text.

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_BYTES:
                limit = _MAX_BYTES >> 20
                raise StudyError(f"{path} unpacks to over the limit of {limit} MB. Keep only the columns you need.")
        with (
            warnings.catch_warnings(action="ignore"),  # Of styles and extensions that do not matter here.
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
        ):
            sheets = {sheet.title: _as_csv(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"}
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        detail = str(error.__cause__ or error)[:200]
        raise StudyError(f"{path} is not a workbook that can be read ({detail}). Save it again as .xlsx.") from None

    def has_header(text: str) -> bool:
        rows = islice(csv.reader(io.StringIO(text)), _HEADER_WITHIN_ROWS)
        return any(wanted <= set(map(column_key, row)) for row in rows)

    fitting = [name for name, text in sheets.items() if has_header(text)]
    if len(fitting) > 1:
        raise StudyError(f"{path}: the worksheets {' and '.join(fitting)} could each be the table. Keep or hide one.")
    return sheets[fitting[0]] if fitting else next(iter(sheets.values()), "")


def _as_csv(sheet: Any) -> str:
    sheet.reset_dimensions()  # Some programs state a wrong size, and rows would be lost.
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_shown, row) for row in sheet.iter_rows())
    return text.getvalue()


def _shown(cell: Any) -> str:
    match cell.value:
        case None:
            return ""
        case bool(flag):
            return str(flag).upper()
        case int(number) | float(number) if number == int(number):
            padded = re.fullmatch("0+", cell.number_format)  # 7 in the format 000 is the id 007.
            return str(int(number)).zfill(len(padded[0]) if padded else 0)
        case datetime() as moment:
            return str(moment).removesuffix(" 00:00:00")
        case value:
            return " ".join(str(value).splitlines())
