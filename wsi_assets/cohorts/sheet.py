"""A cohort's label sheet: one row per slide, every value text, joined to its patients and under its corrections."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from wsi_assets.cohorts.delimited import AbsentColumnError, column_key, read_table
from wsi_assets.cohorts.patient_table import join_patients
from wsi_assets.cohorts.spellings import (
    barcode_in,
    is_placeholder,
    is_rewritten,
    one_spelling_each,
    patient_of,
    require_one_spelling,
    skeleton,
)
from wsi_assets.errors import StudyError, suggest
from wsi_assets.slides.files import without_suffix
from wsi_assets.slides.resolution import COARSEST_MPP, FINEST_MPP

_IDS = ("case_id", "slide_id")
MASK_PREFIX, SITE, _BARCODE_SITE = "mask.", "site", "tissue_source_site"
_HOSPITAL = re.compile(
    rf"(hospital|clinic|cent(re|er)|institution|tss|{_BARCODE_SITE}|site(?=.))(_?(id|code|name|no))?"
)


@dataclass(frozen=True)
class SheetRow:
    slide_id: str
    case_id: str
    values: Mapping[str, str]
    """The other columns, `label` among them. An absent value has no entry."""
    reviewed: tuple[str, ...] = field(default=(), compare=False)
    """The columns that a reviewer has corrected."""

    @property
    def source_mpp(self) -> float | None:
        return _parse_mpp(self.values["source_mpp"]) if "source_mpp" in self.values else None

    @property
    def mask_settings(self) -> dict[str, str]:
        own = {name: value for name, value in self.values.items() if name.startswith(MASK_PREFIX)}
        return {name.removeprefix(MASK_PREFIX): value for name, value in own.items()}

    def get(self, column: str) -> str | None:
        return getattr(self, column) if column in _IDS else self.values.get(column)

    def has(self, values: Mapping[str, str | None]) -> bool:
        return all(self.get(column) == value for column, value in values.items())

    def with_values(self, values: Mapping[str, str | None]) -> "SheetRow":
        given = {column: value for column, value in values.items() if value is not None}
        return SheetRow(self.slide_id, self.case_id, {**self.values, **given}, self.reviewed)


@dataclass(frozen=True)
class Sheet:
    columns: tuple[str, ...]
    rows: tuple[SheetRow, ...]
    """In the order of their slide ids, so that sorting the file changes no result."""
    ambiguous: Mapping[str, str] = field(default_factory=dict)
    """Columns of the patient table that are left out, each with why."""
    unknown_patients: tuple[str, ...] = ()
    """Those whom the patient table lacks."""
    site_column: str | None = None
    sites: Mapping[str, str] = field(default_factory=dict)
    """The hospital that made each slide, where that is known."""

    @cached_property
    def by_slide(self) -> dict[str, SheetRow]:
        return {row.slide_id: row for row in self.rows}

    @cached_property
    def patients(self) -> frozenset[str]:
        return frozenset(row.case_id for row in self.rows)

    @cached_property
    def origins(self) -> dict[str, tuple[str, str]]:
        """The patient and the site of each slide whose site is known."""
        return {
            row.slide_id: (row.case_id, self.sites[row.slide_id]) for row in self.rows if row.slide_id in self.sites
        }

    @cached_property
    def barcode_sites(self) -> dict[str, str]:
        """The code of each slide's hospital, where it has a barcode of TCGA."""
        barcodes = ((row.slide_id, barcode_in(row.case_id) or barcode_in(row.slide_id) or "") for row in self.rows)
        return {slide_id: barcode.split("-")[1] for slide_id, barcode in barcodes if barcode.startswith("TCGA")}

    def without(self, is_left_out: Callable[[SheetRow], bool]) -> Self:
        rows = {row.slide_id: row for row in self.rows if not is_left_out(row)}
        return replace(
            self,
            rows=tuple(rows.values()),
            sites={slide_id: site for slide_id, site in self.sites.items() if slide_id in rows},
        )

    def column(self, name: str) -> str:
        """Return the sheet's spelling of a column that the study names."""
        if fault := self.ambiguous.get(column_key(name)):
            raise StudyError(fault)
        if column_key(name) not in self.columns:
            raise StudyError(f"The label sheet has no column '{name}'. {suggest(name, self.columns)}")
        return column_key(name)


def read_sheet(
    path: Path,
    *,
    columns: Mapping[str, str] | None = None,
    missing: Collection[str] = ("",),
    id_prefix: str = "",
    patients: Path | None = None,
    patient_column: str | None = None,
    patient_rows: Mapping[str, str] | None = None,
) -> Sheet:
    """Read a sheet. `columns` says which of its headers stand for `case_id`, `slide_id`, `label` or `site`."""
    headers = {name: name for name in _IDS} | {name: column_key(own) for name, own in (columns or {}).items()}
    site = headers.pop(SITE, None)
    try:
        table = read_table(path, required=[headers[name] for name in (_IDS if patients else headers)])
    except AbsentColumnError as error:
        remedy = 'Name the sheet\'s own headers: columns = { case_id = "…", slide_id = "…" }.'
        raise StudyError(f"{error} {remedy}") from None
    ambiguous: dict[str, str] = {}
    unknown: tuple[str, ...] = ()
    if patients:
        ambiguous, unknown = join_patients(
            table, headers["case_id"], patients, own_column=patient_column, chosen=patient_rows or {}, missing=missing
        )
    label = headers.get("label", "label")
    if label in ambiguous:
        raise StudyError(ambiguous[label])
    if "label" in headers and label not in table.columns:
        raise StudyError(f"Neither {path} nor {patients} has a column '{label}'. {suggest(label, table.columns)}")
    others = [name for name in table.columns if name and name not in {*headers, *headers.values()}]
    headers |= {name: name for name in others}

    rows: dict[str, SheetRow] = {}
    first_line: dict[str, int] = {}
    for line, cells in table.rows:
        values = {name: cells[own] for name, own in headers.items() if cells[own]}
        for name in _IDS:
            if name not in values:
                raise StudyError(f"{path}, line {line}: {headers[name]} is empty. Fill it in, or delete the row.")
        slide_id, case_id = without_suffix(values.pop("slide_id")), patient_of(values.pop("case_id"))
        values = {name: value for name, value in values.items() if value not in missing}
        if "source_mpp" in values and _parse_mpp(values["source_mpp"]) is None:
            raise StudyError(
                f"{path}, line {line}: source_mpp is '{values['source_mpp']}'. "
                f"Give µm per pixel, from {FINEST_MPP:g} to {COARSEST_MPP:g}."
            )
        if slide_id in rows:
            remedy = "Keep one row per slide."
            if is_rewritten(slide_id):
                remedy = "A spreadsheet has rounded the ids. Enter them as text."
            raise StudyError(f"{path}: slide '{slide_id}' is on lines {first_line[slide_id]} and {line}. {remedy}")
        rows[slide_id], first_line[slide_id] = SheetRow(id_prefix + slide_id, id_prefix + case_id, values), line
    if not rows:
        raise StudyError(f"{path} has a header but no rows. Add one row per slide.")
    require_one_spelling([row.case_id for row in rows.values()], subject=f"{path}: the patients")
    sheet = Sheet(tuple(headers), tuple(rows[slide_id] for slide_id in sorted(rows)), ambiguous, unknown)
    return sheet if site == "" else _with_sites(sheet, site and sheet.column(site))


def combine_sheets(sheets: Mapping[str, Sheet]) -> Sheet:
    """Stack the sheets of several cohorts, and add a `source` column that names each row's cohort."""
    rows: dict[str, SheetRow] = {}
    for source, sheet in sheets.items():
        for row in sheet.rows:
            if twin := rows.get(row.slide_id):
                raise StudyError(
                    f"Slide '{row.slide_id}' is in both {twin.values['source']} and {source}. "
                    "If these are different slides, give one cohort an id_prefix."
                )
            rows[row.slide_id] = row.with_values({"source": source})
    require_one_spelling([row.case_id for row in rows.values()], subject="The patients")
    columns = dict.fromkeys(column for sheet in sheets.values() for column in (*sheet.columns, "source"))
    sites = one_spelling_each({slide_id: site for sheet in sheets.values() for slide_id, site in sheet.sites.items()})
    named = {sheet.site_column for sheet in sheets.values() if sheet.site_column}
    return Sheet(
        tuple(columns),
        tuple(rows[slide_id] for slide_id in sorted(rows)),
        site_column=SITE if SITE in columns and len(named) > 1 else min(named, default=None),
        sites=sites,
    )


def _with_sites(sheet: Sheet, named: str | None) -> Sheet:
    """A sheet that has no column `site` gets one, so that splits and subgroups can name it."""
    if SITE in sheet.ambiguous and not named:
        raise StudyError(f'{sheet.ambiguous[SITE]} If it is not the hospital, set columns = {{ site = "" }}.')
    column, sites = (named, _sites_in(sheet, named)) if named else _likeliest_sites(sheet)
    if not sites:
        return sheet
    added = [name for name in dict.fromkeys((SITE, column)) if name not in sheet.columns]
    rows = (row.with_values(dict.fromkeys(added, sites.get(row.slide_id))) for row in sheet.rows)
    columns = (*sheet.columns, *added)
    return replace(sheet, columns=columns, rows=tuple(rows), site_column=column, sites=one_spelling_each(sites))


def _likeliest_sites(sheet: Sheet) -> tuple[str, dict[str, str]]:
    """Take the sites from `site`, or a column such as `hospital`, or TCGA's barcodes. Return that column's name too.

    A `site` that varies within a hospital, or has one value beside several hospitals, is a site in the body.
    """
    column, sites, codes = SITE, _sites_in(sheet, SITE), sheet.barcode_sites
    for name in filter(_HOSPITAL.fullmatch, sheet.columns):
        hospitals = _sites_in(sheet, name)
        is_better = len(set(hospitals.values())) > 1 and (len(set(sites.values())) == 1 or _varies(sites, hospitals))
        if hospitals and (is_better or not sites):
            column, sites = name, hospitals
            break
    if _varies(sites, codes):
        return _BARCODE_SITE, codes
    is_organ = len(set(sites.values())) == 1 < len(set(codes.values()))
    return column, sites | codes if is_organ else codes | sites


def _sites_in(sheet: Sheet, column: str) -> dict[str, str]:
    cells = ((row.slide_id, row.get(column)) for row in sheet.rows)
    return {slide_id: site for slide_id, site in cells if site and not is_placeholder(site)}


def _varies(sites: Mapping[str, str], within: Mapping[str, str]) -> bool:
    pairs = {(within[slide_id], skeleton(site)) for slide_id, site in sites.items() if slide_id in within}
    return len(pairs) > len(dict(pairs))


def _parse_mpp(text: str) -> float | None:
    try:
        mpp = float(text.replace(",", "."))  # No resolution has thousands, so a comma is the decimal mark.
    except ValueError:
        return None
    return mpp if FINEST_MPP <= mpp <= COARSEST_MPP else None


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

    def respelt(self, label_header: str | None, *, old_prefix: str = "", new_prefix: str = "") -> Self:
        """Turn the file's spelling into a cohort's, or back: swap `label` and its header, and change the id prefix."""
        header = column_key(label_header or "label")
        columns = {"label": header, header: "label"}
        return replace(
            self,
            slide_id=new_prefix + self.slide_id.removeprefix(old_prefix),
            case_id=new_prefix + self.case_id.removeprefix(old_prefix),
            values={columns.get(name, name): value for name, value in self.values.items()},
            replaces={columns.get(name, name): value for name, value in self.replaces.items()},
        )


def corrected(sheet: Sheet, oldest_first: Iterable[Correction]) -> Sheet:
    rows, columns = dict(sheet.by_slide), dict.fromkeys(sheet.columns)
    for correction in oldest_first:
        for row in correction.rows_in(sheet):
            if row.has(correction.replaces):
                now = rows[row.slide_id].with_values(correction.values)
                rows[row.slide_id] = replace(now, reviewed=(*correction.values, *now.reviewed))
                columns |= dict.fromkeys(correction.values)
    return replace(sheet, columns=tuple(columns), rows=tuple(rows.values()))
