"""The cells of an Excel workbook, as a person sees them."""

import re
import warnings
import zipfile
from collections.abc import Callable
from contextlib import closing
from datetime import datetime
from itertools import zip_longest
from pathlib import Path
from typing import Any

Grid = list[list[str]]
_MERGED = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")


def visible_worksheets(path: Path, is_header: Callable[[list[str]], bool]) -> dict[str, Grid]:
    """A formula gives its saved result, and a merged cell gives its value to all that it covers."""
    import openpyxl  # Slow, and most sheets are text.
    from openpyxl.utils import range_boundaries

    grids = {}
    with (
        warnings.catch_warnings(action="ignore"),  # Of styles and extensions that do not matter here.
        zipfile.ZipFile(path) as archive,
        closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
    ):
        sheet: Any
        for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
            sheet.reset_dimensions()  # Some programs state a wrong size, and rows would be lost.
            grid = [list(map(_shown, row)) for row in sheet.iter_rows()]
            # openpyxl tells of merged cells only in its other mode, which makes an object for each covered cell.
            merged = [range_boundaries(own.decode()) for own in _MERGED.findall(archive.read(sheet._worksheet_path))]
            grids[sheet.title] = _unmerged(grid, merged, is_header) if merged else grid
    return grids


def _unmerged(grid: Grid, merged: list[Any], is_header: Callable[[list[str]], bool]) -> Grid:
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
