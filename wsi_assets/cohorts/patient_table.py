"""Join a table of patients to a sheet. It may have many rows for each, as an export of the GDC or a trial has."""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from wsi_assets.cohorts.delimited import AbsentColumnError, Table, column_key, read_table
from wsi_assets.cohorts.spellings import is_no_value, patient_of, plain, point_zero_twins, refuse_point_zero
from wsi_assets.errors import StudyError, some_of, suggest
from wsi_assets.grouping import grouped

_OTHER_KEYS = (
    "case_submitter_id",
    "cases.submitter_id",
    "submitter_id",
    "bcr_patient_barcode",
    "usubjid",
    "patient_id",
)
"""The GDC's own `case_id` is a UUID that no slide is named after."""
_LAST_SEEN = re.compile(r"(.*\.)?(days_to_(last_)?follow_?up|last_contact_days_to)")
_OF_A_DIAGNOSIS = ("diagnoses.", "treatments.")
Cells = dict[str, str]


def join_patients(
    slides: Table,
    case_column: str,
    path: Path,
    *,
    own_column: str | None,
    chosen: Mapping[str, str],
    missing: Collection[str],
) -> tuple[dict[str, str], tuple[str, ...]]:
    """Add the patients' columns to `slides`, and return a sheet's `ambiguous` and `unknown_patients`.

    A column on which a patient's rows disagree is left out, and an error only if it is used.
    """
    cases = {cells[case_column].casefold() for _, cells in slides.rows}
    candidates = [column_key(own_column)] if own_column else [case_column, "case_id", *_OTHER_KEYS]
    table, key = _keyed(path, candidates, cases)
    is_exact = cases <= {cells[key].casefold() for _, cells in table.rows}

    def joined_on(id_: str) -> str:
        """One table may have the barcodes of samples, and the other those of patients."""
        return (id_ if is_exact else patient_of(id_)).casefold()

    rows_of = grouped((joined_on(cells[key]), cells) for cells in _chosen_rows(path, table, chosen))
    cases = set(map(joined_on, cases))
    twins = [group for group in point_zero_twins([*cases, *rows_of]) if not cases.isdisjoint(group)]
    refuse_point_zero(twins, subject=f"In the sheet and {path}, the patients")
    visit_column, visits = _visits_beside(path, key)
    visits_of = grouped((joined_on(patient), day) for patient, day in visits)

    ambiguous, unknown = {}, set()
    names = dict.fromkeys([*table.columns, visit_column])
    columns = [name for name in names if name not in {"", key, case_column, "case_id", "slide_id"}]
    of_last_visit = list(filter(_LAST_SEEN.fullmatch, columns))
    for _, cells in slides.rows:
        patient, joined = patient_of(cells[case_column]), joined_on(cells[case_column])
        if not rows_of[joined]:
            unknown.add(patient)
        theirs = _of_primary_disease(rows_of[joined], columns)
        for name in columns:
            if name in of_last_visit:
                days = [one.get(name, "") for one in (cells, *rows_of[joined])] + visits_of[joined]
                values = _latest(_values(days, missing))
            else:
                values = _values((one.get(name, "") for one in (cells, *theirs)), missing)
            if len(values) > 1:
                several = f"With {path}, patient '{patient}' has more than one '{name}': {some_of(values)}"
                ambiguous[name] = f'{several}. Keep one, or choose rows, as in patient_rows = {{ PARAMCD = "OS" }}.'
            cells[name] = min(values, default="")
    if clashing := sorted(ambiguous.keys() & slides.columns):
        raise StudyError(ambiguous[clashing[0]])
    slides.columns.extend([name for name in columns if name not in {*slides.columns, *ambiguous}])
    return ambiguous, tuple(sorted(unknown))


def _keyed(path: Path, candidates: list[str], cases: set[str]) -> tuple[Table, str]:
    """Return the table, and the first candidate column that holds any of the patients."""
    for key in dict.fromkeys(candidates):
        with suppress(AbsentColumnError):
            table = read_table(path, required=[key])
            if {plain(patient_of(row.cells[key])) for row in table.rows} & {plain(patient_of(one)) for one in cases}:
                return table, key
    raise StudyError(
        f"{path} has no column '{candidates[0]}' with the sheet's patients, such as '{min(cases, default='')}'. "
        'Name the column that does: patient_column = "…".'
    )


def _chosen_rows(path: Path, table: Table, chosen: Mapping[str, str]) -> list[Cells]:
    rows = [cells for _, cells in table.rows]
    for name, value in chosen.items():
        if (column := column_key(name)) not in table.columns:
            raise StudyError(f"patient_rows names '{name}', which {path} lacks. {suggest(name, table.columns)}")
        choices = sorted({cells[column] for cells in rows})
        rows = [cells for cells in rows if plain(cells[column]) == plain(value)]
        if not rows:
            raise StudyError(f"patient_rows leaves no row of {path} with {name} '{value}'. {suggest(value, choices)}")
    return rows


def visit_files(table: Path) -> list[Path]:
    """The GDC exports visits as a file of their own. Return where that may be."""
    names = (table.name.replace("clinical", "follow_up"), "follow_up.tsv")
    return [table.with_name(name) for name in names if name != table.name]


def _visits_beside(path: Path, key: str) -> tuple[str, list[tuple[str, str]]]:
    """Return their file's column of days, and each visit's patient and day."""
    for file in filter(Path.is_file, visit_files(path)):
        with suppress(AbsentColumnError):
            table = read_table(file, required=[key])
            for column in filter(_LAST_SEEN.fullmatch, table.columns):
                return column, [(cells[key], cells[column]) for _, cells in table.rows]
    return "", []


def _of_primary_disease(rows: list[Cells], columns: Iterable[str]) -> list[Cells]:
    """An earlier cancer or a recurrence has a row too. Not even a gap in the primary's row is filled from it."""
    by_field = {name.rpartition(".")[2]: name for name in columns}
    flag, kind = by_field.get("diagnosis_is_primary_disease"), by_field.get("classification_of_tumor")

    def rank(cells: Cells) -> tuple[int, bool]:
        said = cells[flag].casefold() if flag else ""
        is_primary = (said in {"true", "yes", "1"}) - (said in {"false", "no", "0"})
        return is_primary, kind is not None and cells[kind].casefold() == "primary"

    best = max(map(rank, rows), default=(0, False))
    if best[0] < 0:
        return [{name: own for name, own in cells.items() if not name.startswith(_OF_A_DIAGNOSIS)} for cells in rows]
    return [cells for cells in rows if rank(cells) == best]


def _values(cells: Iterable[str], missing: Collection[str]) -> list[str]:
    """Return the different values. A mark such as `'--` counts only where there is nothing else."""
    given = sorted(set(cells).difference([""], missing))
    if len(given) < 2:
        return given
    return sorted({plain(one): one for one in reversed(given) if not is_no_value(one)}.values()) or given[:1]


def _latest(days: list[str]) -> list[str]:
    are_whole = days and all(re.fullmatch(r"-?\d+(\.0)?", day) for day in days)
    return [max(days, key=float)] if are_whole else days
