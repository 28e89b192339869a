"""Join a table of patients, such as STAMP's clini table or a GDC clinical export, to a table of slides."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from wsi_assets.cohorts.delimited import AbsentColumnError, Row, Table, column_key, read_table
from wsi_assets.cohorts.spellings import patient_of, plain, point_zero_twins, refuse_point_zero
from wsi_assets.errors import StudyError, some_of

_GDC_BARCODES = ("case_submitter_id", "cases.submitter_id")
"""GDC's own `case_id` is a UUID that no slide is named after."""


class Joined(NamedTuple):
    table: Table
    ambiguous: dict[str, str]
    unknown_patients: tuple[str, ...]


def join_patients(
    slides: Table, case_column: str, path: Path, own_column: str | None, missing: Collection[str]
) -> Joined:
    """A patient may have many rows. A column on which they disagree is left out, and an error only if it is used."""
    cases = {row.cells[case_column].casefold() for row in slides.rows}
    candidates = [column_key(own_column)] if own_column else [case_column, "case_id", *_GDC_BARCODES]
    table, key = _keyed(path, candidates, cases)
    listed = {cells[key].casefold() for _, cells in table.rows}
    if not cases <= listed:  # One table may have the barcodes of samples, and the other those of patients.
        slides, table = _by_patient(slides, case_column), _by_patient(table, key)
        cases = {row.cells[case_column].casefold() for row in slides.rows}
        listed = {cells[key].casefold() for _, cells in table.rows}
    twins = [group for group in point_zero_twins(cases | listed) if not cases.isdisjoint(group)]
    refuse_point_zero(twins, subject=f"In the sheet and {path}, the patients")
    columns = [name for name in table.columns if name and name not in {key, case_column, "case_id", "slide_id"}]
    stated: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for _, cells in table.rows:
        for name in columns if cells[key].casefold() in cases else ():
            stated[cells[key].casefold()][name] |= {cells[name]} - {"", *missing}

    rows, ambiguous = [], {}
    for line, cells in slides.rows:
        joined = dict(cells)
        for name in columns:
            values = stated.get(cells[case_column].casefold(), {}).get(name, set())
            if len(values := values | {cells.get(name, "")} - {"", *missing}) > 1:
                ambiguous[name] = (
                    f"With {path}, patient '{cells[case_column]}' has more than one '{name}': "
                    f"{some_of(sorted(values))}. Keep one."
                )
            joined[name] = min(values, default="")
        rows.append(Row(line, joined))
    if clashing := sorted(ambiguous.keys() & slides.columns):
        raise StudyError(ambiguous[clashing[0]])
    unknown = {row.cells[case_column] for row in slides.rows if row.cells[case_column].casefold() not in listed}
    kept = [name for name in dict.fromkeys([*slides.columns, *columns]) if name not in ambiguous]
    return Joined(Table(kept, rows), ambiguous, tuple(sorted(unknown)))


def _by_patient(table: Table, column: str) -> Table:
    return Table(table.columns, [Row(line, {**cells, column: patient_of(cells[column])}) for line, cells in table.rows])


def _keyed(path: Path, candidates: list[str], cases: set[str]) -> tuple[Table, str]:
    """Return the table, and the first candidate column that holds any of the patients."""
    for key in candidates:
        with suppress(AbsentColumnError):
            table = read_table(path, required=[key])
            if {plain(patient_of(row.cells[key])) for row in table.rows} & {plain(patient_of(one)) for one in cases}:
                return table, key
    raise StudyError(
        f"{path} has no column '{candidates[0]}' with the sheet's patients, such as '{min(cases, default='')}'. "
        'Name the column that does: patient_column = "…".'
    )
