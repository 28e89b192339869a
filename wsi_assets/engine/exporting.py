"""What is handed to a user: a folder, never over anything of theirs, and tables in which their text stays text."""

import csv
import io
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from traceback import walk_tb
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from wsi_assets.digests import full_hash
from wsi_assets.drafts import discard, put_in_place, read_cache, removed_afterwards, replacing, write_cache
from wsi_assets.errors import StudyError, WriteError, is_full_disk, some_of

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

WRITTEN = ".wsi-assets.json"
"""Lists the name and hash of each file that we put into its folder."""
_FORMULA = re.compile(r"[=@\t\r]|[+-].*[\d(|!]", re.DOTALL)
_NUMBER = re.compile(r"[+-]?[\d.]+")
_ROWS_PER_WORKSHEET = 1_048_575


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Yield a draft that becomes `target`. A fault or a kill leaves nothing, not even the folders above it."""
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise StudyError(f"{target} already holds something. Name a new folder.")
    above = next(folder for folder in target.resolve().parents if folder.exists())
    for lock in above.glob(".wsi-assets-*.draft/lock"):  # After a power cut, nobody was left to remove it.
        with suppress(OSError), FileLock(lock, blocking=False):
            discard(lock.parent)
    with removed_afterwards(above / f".wsi-assets-{uuid.uuid4().hex}.draft") as scratch:
        draft = scratch / "folder"
        try:
            draft.mkdir(parents=True)
            with FileLock(scratch / "lock"):
                yield draft
                put_in_place(draft, target.resolve())
        except Exception as error:
            if not _is_failed_write(error, scratch):
                raise
            why = "The disk is full" if is_full_disk(error) else getattr(error, "strerror", None) or error
            raise WriteError(
                f"Cannot write {target / _file_in_hand(error, draft)}. {why}. "
                "Nothing was kept. Mend that, or name another folder."
            ) from None


def _is_failed_write(error: Exception, within: Path) -> bool:
    if not isinstance(error, OSError):
        return is_full_disk(error)
    named = [Path(name) for name in (error.filename, error.filename2) if isinstance(name, str | Path)]
    return not named or any(path.is_relative_to(within) for path in named)


def _file_in_hand(error: Exception, draft: Path) -> Path:
    """The system does not say which file a failed write was to. The innermost call that holds one of ours does."""
    held = [value for frame, _ in walk_tb(error.__traceback__) for value in frame.f_locals.values()]
    files = (one for one in reversed(held) if isinstance(one, Path) and one.is_relative_to(draft) and not one.is_dir())
    return next(files, draft).relative_to(draft)


def copy_into(source: Path, target: Path) -> None:
    """Put the files of `source` in the place of those that the last call left in `target`.

    Any other file stays, as does one of ours that has been edited. If such a file is in the way, nothing is written.
    """
    new = {path.relative_to(source).as_posix(): full_hash([path]) for path in source.rglob("*") if path.is_file()}
    written = read_cache(target / WRITTEN).get("files", []) if target.is_dir() else []
    known = [*written, *new.items()]
    ours = {name: own for name, own in known if (target / name).is_file() and full_hash([target / name]) == own}
    in_the_way = {target / name for name in new.keys() - ours.keys() if os.path.lexists(target / name)}
    in_the_way |= {target / folder for name in new for folder in Path(name).parents if (target / folder).is_file()}
    if in_the_way:
        raise StudyError(
            f"That would replace {some_of(sorted(in_the_way), 3)}, which may be yours. "
            "Move it, or name another folder with --out."
        )
    write_cache(target / WRITTEN, {"files": [*ours.items(), *new.items()]})  # First, in case we are killed.
    for name in ours.keys() - new.keys():
        (target / name).unlink()
    for name in (name for name in new if ours.get(name) != new[name]):
        with replacing(target / name) as draft:
            shutil.copyfile(source / name, draft)


def defused(cell: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run when it opens a CSV file."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def write_csv(path: Path, rows: Iterable[Iterable[object]], *, encoding: str = "utf-8-sig") -> None:
    """The header is the first of `rows`. Excel needs the default's byte order mark to read the file as UTF-8."""
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file).writerows(map(defused, row) for row in rows)


def export_tables(database: "DuckDBPyConnection", folder: Path, *, as_workbook: bool) -> int:
    """Write each table that has rows, and return how many there are."""
    names = [name for (name,) in database.sql("SHOW TABLES").fetchall()]
    tables = {name: _header_and_rows(database, name) for name in names if database.table(name).limit(1).fetchall()}
    if as_workbook:
        _write_workbook(folder / "results.xlsx", tables)
    else:
        for name, rows in tables.items():
            write_csv(folder / f"{name}.csv", rows)
    return len(tables)


def _write_workbook(path: Path, tables: Mapping[str, Iterator[list[Any]]]) -> None:
    """A table that is too long for a worksheet goes on in the next."""
    import openpyxl  # Slow to import.
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, Cell

    def as_text(sheet: Any, text: str) -> Cell:
        cell = Cell(sheet, row=1, column=1, value=ILLEGAL_CHARACTERS_RE.sub("\N{REPLACEMENT CHARACTER}", text))
        cell.data_type = "s"
        return cell

    book = openpyxl.Workbook(write_only=True)
    usual, tempfile.tempdir = tempfile.tempdir, str(path.parent)  # Its temporary files must go with the draft.
    try:
        for name, rows in tables.items():
            header = next(rows)
            for first in rows:
                with closing(book.create_sheet(name)) as sheet:
                    for row in chain([header, first], islice(rows, _ROWS_PER_WORKSHEET - 1)):
                        sheet.append([as_text(sheet, cell) if isinstance(cell, str) else cell for cell in row])
    finally:
        tempfile.tempdir = usual
    saved = io.BytesIO()  # An archive that could not be written would complain again as it is collected.
    book.save(saved)
    path.write_bytes(saved.getbuffer())


def _header_and_rows(database: "DuckDBPyConnection", name: str) -> Iterator[list[Any]]:
    answer = database.execute(f'FROM "{name}"')
    yield [column[0] for column in answer.description]
    while rows := answer.fetchmany(10_000):
        yield from ([_flat(cell) for cell in row] for row in rows)


def _flat(cell: object) -> object:
    return "|".join(map(str, cell)) if isinstance(cell, list) else str(cell) if isinstance(cell, dict) else cell
