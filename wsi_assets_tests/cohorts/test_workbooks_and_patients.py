import csv
import zipfile

import openpyxl
import pytest

from wsi_assets.cohorts.sheet import read_sheet
from wsi_assets.errors import StudyError

ROWS = [["case_id", "slide_id", "label"], ["NA", "007", "1"], ["p2", "12", "0"]]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.active.append(["Notes, which are not the table"])
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def table(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def test_a_workbook_reads_as_it_shows(tmp_path):
    typed = [["Our cohort"], [], ["Case ID", "Slide ID", " Label"], ["NA", 7, 1], [], ["p2 ", 12.0, 0]]
    book = workbook(path := tmp_path / "labels.XLSX", slides=typed)
    book["slides"]["B4"].number_format = "000"
    book.save(path)
    assert read_sheet(path) == read_sheet(table(tmp_path / "labels.csv", ROWS))


def merged(path, rows, *ranges):
    book = workbook(path, slides=rows)
    for cells in ranges:
        book["slides"].merge_cells(cells)
    book.save(path)
    return [(row.case_id, row.slide_id, row.values) for row in read_sheet(path).rows]


@pytest.mark.parametrize("ranges", [["C2:C3", "C4:C5"], ["A2:A3", "C2:C3", "A4:A5", "C4:C900"]])
def test_a_merged_cell_counts_for_each_of_its_rows(tmp_path, ranges):
    rows = [["case_id", "slide_id", "label"], *([f"p{at // 2}", f"s{at}", "ab"[at // 2]] for at in range(4))]
    assert merged(tmp_path / "labels.xlsx", rows, *ranges) == [(*row[:2], {"label": row[2]}) for row in rows[1:]]


def test_cells_may_be_merged_in_a_title_a_header_of_two_rows_and_across_columns(tmp_path):
    rows = [
        ["Our cohort"],
        ["case_id", "slide_id", "Receptors", None, "age"],
        [None, None, "ER", "PR"],
        ["p1", "s1", "negative", None, 61],
        ["p2", "s2", "positive", None, 70],
        [],
        ["p3", "s3"],
    ]
    assert merged(tmp_path / "labels.xlsx", rows, "A1:E1", "A2:A3", "B2:B3", "C2:D2", "C4:D4", "A5:A6", "B5:B6") == [
        ("p1", "s1", {"er": "negative", "pr": "negative", "age": "61"}),
        ("p2", "s2", {"er": "positive", "age": "70"}),
        ("p3", "s3", {}),
    ]


def test_two_fitting_worksheets_are_not_chosen_between(tmp_path):
    workbook(tmp_path / "labels.xlsx", old=ROWS, new=ROWS)
    with pytest.raises(StudyError, match="old and new"):
        read_sheet(tmp_path / "labels.xlsx")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'<!DOCTYPE x [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;&a;">]><worksheet>&b;</worksheet>', "EntitiesForbidden"),
        (None, "over the limit of 200 MB"),
    ],
    ids=["entities", "size"],
)
def test_a_workbook_that_would_swell_is_refused(tmp_path, content, message):
    workbook(tmp_path / "sound.xlsx", slides=ROWS)
    with (
        zipfile.ZipFile(tmp_path / "sound.xlsx") as sound,
        zipfile.ZipFile(tmp_path / "bad.xlsx", "w", 8, compresslevel=1) as bad,
    ):
        for name in sound.namelist():
            bad.writestr(name, (content or bytes(201 << 20)) if name.endswith("sheet2.xml") else sound.read(name))
    with pytest.raises(StudyError, match=message):
        read_sheet(tmp_path / "bad.xlsx")


def test_stamps_two_tables_are_joined_and_absent_patients_are_named(tmp_path):
    slides = table(tmp_path / "slides.csv", [["PATIENT", "FILENAME"], ["01", "a/x.h5"], ["01", "y.h5"], ["02", "z.h5"]])
    workbook(tmp_path / "clini.xlsx", clini=[["PATIENT", "MSI", "age"], ["01", "high", 61], ["03", "low", 50]])
    columns = {"case_id": "PATIENT", "slide_id": "FILENAME", "label": "MSI"}
    sheet = read_sheet(slides, columns=columns, patients=tmp_path / "clini.xlsx")
    known = {"label": "high", "age": "61"}
    assert [(row.slide_id, row.values) for row in sheet.rows] == [("a/x", known), ("y", known), ("z", {})]
    assert sheet.unknown_patients == ("02",)


@pytest.mark.parametrize(
    ("patients", "message"),
    [
        ([["case_id", "label"], ["p2", "1"]], "patient 'p2' has more than one 'label': 0, 1"),
        ([["case_id", "age"], ["q", "50"]], "patient_column"),
    ],
)
def test_a_patient_table_that_does_not_fit_is_refused(tmp_path, patients, message):
    with pytest.raises(StudyError, match=message):
        read_sheet(table(tmp_path / "slides.csv", ROWS), patients=table(tmp_path / "patients.csv", patients))


@pytest.mark.real_data
def test_a_gdc_export_joins_on_the_barcode(tmp_path, data):
    slides = table(tmp_path / "slides.csv", [["case_id", "slide_id"], ["TCGA-18-3409", "TCGA-18-3409-01Z.1.svs"]])
    clinical = data / "tables/TCGA-LUSC.clinical.tsv"
    sheet = read_sheet(slides, columns={"label": "gender"}, patients=clinical, missing=["'--"])
    (row,) = sheet.rows
    assert (row.get("label"), row.get("ajcc_pathologic_stage"), row.get("days_to_death")) == ("male", "Stage IA", None)
    with pytest.raises(StudyError, match="more than one 'treatment_type'"):
        sheet.column("treatment_type")
