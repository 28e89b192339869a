"""Read a table as people save it: a workbook or any common separator, stray spaces, empty rows, a title on top."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing
from datetime import datetime
from itertools import chain, islice, repeat, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from wsi_assets.errors import StudyError, suggest

_SEPARATORS = ",;\t|"
_HEADER_WITHIN_ROWS = 30
_WHERE_SOUGHT = f"A header is in the first {_HEADER_WITHIN_ROWS} rows, divided by commas, semicolons, tabs or bars."
_MAX_BYTES = 200 << 20
_TOO_LARGE = f"over the limit of {_MAX_BYTES >> 20} MB. Keep only the columns you need."
_MERGED = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")
_IsHeader = Callable[[list[str]], bool]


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
    return re.sub(r"_?\s+", "_", name.lower().replace("-", " ").strip())


def read_table(path: Path, *, required: Collection[str]) -> Table:
    """Return every cell as text, under its `column_key`. The header is the first row with all of `required`."""
    wanted = {column_key(name) for name in required}
    try:
        text = _read_text(path, wanted)
        if not text.strip():
            raise StudyError(f"{path} is empty. It needs a header with {', '.join(sorted(wanted))}.")
        separator, header_line, columns = _find_header(text, wanted)
        named = list(filter(None, columns))
        if absent := sorted(wanted - set(named)):
            raise AbsentColumnError(f"{path} has no column '{absent[0]}'. {suggest(absent[0], named)} {_WHERE_SOUGHT}")
        if repeated := sorted({column for column in named if named.count(column) > 1}):
            raise StudyError(f"{path} has two columns named '{repeated[0]}'. Rename one.")
        rows = []
        for line, cells in _records(io.StringIO(text), separator):
            if line <= header_line or not any(cells) or list(map(column_key, cells)) == columns:
                continue
            if any(cells[len(columns) :]):
                raise StudyError(
                    f"{path}, line {line}: it has more cells than the header. "
                    f"Put quotes around any value that holds {separator!r}."
                )
            if any(more.count(separator) >= len(columns) - 1 for cell in cells for more in cell.split("\n")[1:]):
                raise StudyError(f"{path}: a quote that opens before line {line} swallows whole rows.")
            rows.append(Row(line, dict(zip(columns, chain(cells, repeat("")), strict=False))))
    except csv.Error as error:
        raise StudyError(f"{path} is not a valid table: {error}. Look for a quote that is never closed.") from None
    return Table(columns, rows)


def _records(lines: Iterable[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's cells, after the number of the line on which it ends."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)


def _read_text(path: Path, wanted: set[str]) -> str:
    if not path.is_file():
        raise StudyError(f"{path} does not exist. Correct its path in study.toml.")
    if path.stat().st_size > _MAX_BYTES:
        raise StudyError(f"{path} is {_TOO_LARGE}")
    if path.suffix.lower() in {".xlsx", ".xlsm"}:
        return _worksheet_with(path, wanted)
    if path.suffix.lower() in {".xls", ".ods", ".numbers"}:
        raise StudyError(f"{path} is in a format that is not read. Save it as .xlsx or 'CSV UTF-8'.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise StudyError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None


def _find_header(text: str, wanted: set[str]) -> tuple[str, int, list[str]]:
    """Return the separator, the line and the columns of the first row that has the most of `wanted`."""
    candidates, faults = [], []
    for separator in _SEPARATORS:
        try:  # A row may have any number of lines, and under a wrong separator a quote may seem never to close.
            for line, cells in islice(_records(io.StringIO(text), separator), _HEADER_WITHIN_ROWS):
                candidates.append((separator, line, list(map(column_key, cells))))
        except csv.Error as error:
            faults.append(error)
    if not candidates:
        raise faults[0]
    return max(candidates, key=lambda found: (len(wanted.intersection(found[2])), sum(map(bool, found[2])) > 1))


def _worksheet_with(path: Path, wanted: set[str]) -> str:
    """Return as CSV the visible worksheet that has these columns."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_BYTES:
                raise StudyError(f"{path} unpacks to {_TOO_LARGE}")
            sheets = dict(_visible_worksheets(path, archive, lambda row: wanted.issubset(map(column_key, row))))
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        detail = str(error.__cause__ or error)[:200]
        raise StudyError(f"{path} is not a workbook that can be read ({detail}). Save it again as .xlsx.") from None
    fitting = [name for name, text in sheets.items() if text and wanted.issubset(_find_header(text, wanted)[2])]
    if len(fitting) > 1:
        raise StudyError(f"{path}: the worksheets {' and '.join(fitting)} could each be the table. Keep or hide one.")
    return sheets[fitting[0]] if fitting else next(iter(sheets.values()), "")


def _visible_worksheets(path: Path, archive: zipfile.ZipFile, is_header: _IsHeader) -> Iterator[tuple[str, str]]:
    """Yield each one's name, and as CSV what a person sees: a formula's saved result, and a merged cell's value."""
    import openpyxl  # Slow, and most sheets are text.
    from openpyxl.utils import range_boundaries

    with (
        warnings.catch_warnings(action="ignore"),  # Of styles and extensions that do not matter here.
        closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
    ):
        sheet: Any
        for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
            sheet.reset_dimensions()  # Some programs state a wrong size, and rows would be lost.
            grid, text = [list(map(_shown, row)) for row in sheet.iter_rows()], io.StringIO()
            # openpyxl tells of merged cells only in its other mode, which makes an object for each covered cell.
            merged = [range_boundaries(own.decode()) for own in _MERGED.findall(archive.read(sheet._worksheet_path))]
            csv.writer(text, lineterminator="\n").writerows(_unmerged(grid, merged, is_header) if merged else grid)
            yield sheet.title, text.getvalue()


def _unmerged(grid: list[list[str]], merged: list[Any], is_header: _IsHeader) -> list[list[str]]:
    """Each range is its first column and row, and then its last, counted from 1."""
    width = max(map(len, grid), default=0)
    grid = [row + [""] * (width - len(row)) if any(row) else [] for row in grid]
    ranges = [(left - 1, top - 1, right, bottom) for left, top, right, bottom in merged]
    ranges = [own for own in ranges if own[1] < len(grid) and own[0] < len(grid[own[1]])]
    for left, top, _, bottom in ranges:
        for row in filter(None, grid[top:bottom]):
            row[left] = grid[top][left]
    header = next((at for at, row in enumerate(grid) if is_header(row)), len(grid))
    while header + 1 < len(grid) and is_header(grid[header + 1]):  # The lower row names the columns of each group.
        lower = [own or above for own, above in zip_longest(grid[header + 1], grid[header], fillvalue="")]
        grid[header : header + 2] = [], lower
        header += 1
    for left, top, right, bottom in (own for own in ranges if own[1] > header):
        for row in (row for row in grid[top:bottom] if any(row[:left] + row[right:])):  # Alone, it is a heading.
            for at in range(left, min(right, width)):
                row[at] = row[left] if grid[header][at] or at == left else ""
    return grid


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
            return " ".join(str(value).replace("_x000D_", "").splitlines())  # Excel escapes a carriage return so.
