"""Bags that are bare numbers: a table of text, as DSMIL writes, or NumPy's files."""

import csv
import gzip
import re
import zipfile
import zlib
from collections import Counter
from itertools import chain, islice
from pathlib import Path

import numpy as np

from wsi_assets.slides.slide import unreadable

_FEWEST_NUMBERED, _FAR_BEYOND, _WIDTH_STEP = 3, 10, 8
_NO_FEATURE = re.compile(
    r"^$|unnamed|(?<![a-z])([xyzijwh]|[xy][01]|row|col|column|left|top|width|height|level|index|idx|id|name|slide|case"
    r"|patient|patch|tile|labels?|class|target|split|fold)(?![a-z])|coord"
)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return the file's arrays of numbers by name. A bare one is `features`."""
    try:
        if path.suffix.lower() not in {".npy", ".npz"}:
            with np.errstate(invalid="ignore"):  # An infinite value is refused later.
                return {"features": _read_table(path)}
        with path.open("rb") as file:
            content = np.load(file, allow_pickle=False)
            arrays = {"features": _without_extras(content)} if isinstance(content, np.ndarray) else dict(content)
    except (ValueError, EOFError, csv.Error, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error) as error:
        reason = "It is cut short, or is not one row of plain numbers for each patch. Save it again."
        raise unreadable(reason) from error
    with np.errstate(over="ignore"):  # What is too large becomes infinite, and is refused for that.
        return {name: one.astype(np.float32) for name, one in arrays.items() if one.dtype.kind in "fiub"}


def _read_table(path: Path) -> np.ndarray:
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
        top = next(filter(str.strip, file), "")
        separator = next((own for own in "\t;," if own in top), " ")
        lines = filter(str.strip, chain([top], file))
        with_points = (line if separator == "," else line.replace(",", ".") for line in lines)
        start = list(islice(with_points, 2))
        rows = [[cell.strip() for cell in row] for row in csv.reader(start, delimiter=separator)]
        header = rows.pop(0) if rows and _is_header(rows[0]) else None
        if not rows:
            return np.empty((0, 0), np.float32)
        body, columns = chain(start[-len(rows) :], with_points), _feature_columns(header, rows[0])
        table = np.loadtxt(
            body, np.float32, comments=None, delimiter=separator, quotechar='"', usecols=columns, ndmin=2
        )
    has_names = header is not None and sum(map(_is_number, header)) < len(header) / 2
    return table if has_names else np.ascontiguousarray(_without_places(_without_extras(table)))


def _without_extras(table: np.ndarray) -> np.ndarray:
    """Encoders' widths are multiples of 8. Whole numbers beyond that, at either end, are a zoom, a place or a label."""
    if table.ndim != 2 or table.dtype.kind != "f" or table.shape[1] < _WIDTH_STEP:
        return table
    extras = table.shape[1] % _WIDTH_STEP
    for first in range(extras, -1, -1) if extras else ():
        kept = slice(first, table.shape[1] - extras + first)
        edges = np.delete(table, kept, axis=1)
        if (edges == edges.round()).all() and (table[:, kept] != table[:, kept].round()).any():
            return np.ascontiguousarray(table[:, kept])
    return table


def _without_places(table: np.ndarray) -> np.ndarray:
    """Where no header tells, row numbers count up, and x and y are whole numbers far beyond any feature."""
    if len(table) > 1 and table[0, 0] in (0, 1) and (np.diff(table[:, 0]) == 1).all():
        table = table[:, 1:]
    for pair, rest in ((table[:, :2], table[:, 2:]), (table[:, -2:], table[:, :-2])):
        if not (pair % 1).any() and (rest % 1).any() and pair.max() > _FAR_BEYOND * np.abs(rest).max():
            return rest
    return table


def _is_header(row: list[str]) -> bool:
    """It is mostly text, or it numbers the columns, as pandas does."""
    numbers = [float(cell) for cell in row if _is_number(cell)]
    return len(numbers) < len(row) / 2 or (len(numbers) > 1 and bool((np.diff(numbers) == 1).all()))


def _feature_columns(header: list[str] | None, first_row: list[str]) -> list[int]:
    """Leave out row numbers, coordinates, file names and above all a label, which a model would read off."""
    if header is None:
        columns = [at for at, cell in enumerate(first_row) if _is_number(cell)]
    elif not 0 <= len(first_row) - len(header) <= 1:
        raise ValueError("Its first row is no header of the others.")
    else:
        names = [""] * (len(first_row) - len(header)) + header  # R gives its row names no header.
        names = [name.lstrip("# ").lower() for name in names]
        stems = ["#" if _is_number(name) else re.sub(r"\d+$", "#", name) for name in names]
        sizes = Counter(stem for stem in stems if stem.endswith("#"))
        columns = [at for at, stem in enumerate(stems) if sizes[stem] >= _FEWEST_NUMBERED]
        if len(columns) < len(names) / 2:  # The features have names of their own.
            pairs = enumerate(zip(names, first_row, strict=True))
            columns = [at for at, (name, cell) in pairs if _is_number(cell or "0") and not _NO_FEATURE.search(name)]
    if not columns:
        raise ValueError("No column holds features.")
    return columns


def _is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True
