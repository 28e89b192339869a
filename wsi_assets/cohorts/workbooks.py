"""Read an Excel workbook's cells as the text that they show."""

import csv
import io
import re
import warnings
import zipfile
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import Any

import openpyxl

from wsi_assets.errors import StudyError

_MAX_UNPACKED_BYTES = 200 << 20


def worksheets_as_csv(path: Path) -> dict[str, str]:
    """Return the visible worksheets by name. A formula gives its saved result."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_UNPACKED_BYTES:
                limit = _MAX_UNPACKED_BYTES >> 20
                raise StudyError(f"{path} unpacks to over the limit of {limit} MB. Keep only the columns you need.")
        with (
            warnings.catch_warnings(action="ignore"),  # Of styles and extensions that do not matter here.
            closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
        ):
            return {sheet.title: _as_csv(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"}
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        detail = str(error.__cause__ or error)[:200]
        raise StudyError(f"{path} is not a workbook that can be read ({detail}). Save it again as .xlsx.") from None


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
