"""A reviewer's labels, laid over a sheet that is never rewritten."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

from wsi_assets.cohorts.sheet import Sheet, SheetRow


@dataclass(frozen=True, kw_only=True)
class Correction:
    slide_id: str
    case_id: str
    of_patient: bool
    """Whether it is of all the patient's slides, as an outcome is."""
    values: Mapping[str, str]
    replaces: Mapping[str, str | None]
    """What the sheet itself had in those columns. Once it has anything else, the sheet is the newer and counts."""

    def rows_in(self, sheet: Sheet) -> list[SheetRow]:
        rows = sheet.rows if self.of_patient else filter(None, [sheet.by_slide.get(self.slide_id)])
        return [row for row in rows if row.case_id == self.case_id]

    def lies_over(self, row: SheetRow) -> bool:
        """Tell whether the row is still as it was when it was corrected, so that the correction applies."""
        return _has(row, self.replaces)

    def is_taken_into(self, row: SheetRow) -> bool:
        """Tell whether the sheet's owner has since written the corrected values into the row."""
        return _has(row, self.values)

    def respelt(self, columns: Mapping[str, str], *, old_prefix: str = "", new_prefix: str = "") -> Self:
        """Return it under other column names and another id prefix, as another cohort of the same file has them."""
        return replace(
            self,
            slide_id=new_prefix + self.slide_id.removeprefix(old_prefix),
            case_id=new_prefix + self.case_id.removeprefix(old_prefix),
            values={columns.get(name, name): value for name, value in self.values.items()},
            replaces={columns.get(name, name): value for name, value in self.replaces.items()},
        )


def corrected(sheet: Sheet, oldest_first: Iterable[Correction]) -> Sheet:
    changed: dict[str, SheetRow] = {}
    columns = dict.fromkeys(sheet.columns)
    for correction in oldest_first:
        for row in filter(correction.lies_over, correction.rows_in(sheet)):
            changed[row.slide_id] = replace(row, values={**changed.get(row.slide_id, row).values, **correction.values})
            columns |= dict.fromkeys(correction.values)
    if not changed:
        return sheet
    return replace(sheet, columns=tuple(columns), rows=tuple(changed.get(row.slide_id, row) for row in sheet.rows))


def _has(row: SheetRow, values: Mapping[str, str | None]) -> bool:
    return all(row.get(column) == value for column, value in values.items())
