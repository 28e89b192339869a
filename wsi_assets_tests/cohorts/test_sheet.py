import csv
import io

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wsi_assets.cohorts.conditions import slides_where
from wsi_assets.cohorts.sheet import combine_sheets, read_sheet
from wsi_assets.cohorts.targets import choose_target
from wsi_assets.errors import StudyError
from wsi_assets.objectives.classification import Detection, Subtyping

CLEAN = "case_id,slide_id,label\n01,007,A\nNA,TCGA-1.a2,B\n"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("sheets") / "labels.csv"

    def read(text, **options):
        path.write_bytes(text.encode())
        return read_sheet(path, **options)

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",,\n,,\n\n"),
        CLEAN.replace("007", "007.SVS"),
        CLEAN.replace("case_id,slide_id,label", "Case ID,SLIDE_ID,Label"),
        "\ufeff" + CLEAN,
        "Our slides, 2024\n\n" + CLEAN,
        '"Our slides,\n2024";;\n;;\n' + CLEAN.replace(",", ";"),
        CLEAN.replace("slide_id", '"Slide\nID"'),
        CLEAN.replace("label", 'label,"age\n(years)"'),
        CLEAN.replace("slide_id", '"slide_\r\nid"'),
        CLEAN.replace("label", "label" + "".join(f',"gene {at}\n(mutated, or not)"' for at in range(40))),
    ],
)
def test_a_sheet_reads_alike_however_it_was_saved(read, text):
    rows = [(row.case_id, row.slide_id, row.get("label")) for row in read(text).rows]
    assert rows == [("01", "007", "A"), ("NA", "TCGA-1.a2", "B")]


@given(st.text("ab,;'\"é =\t|", min_size=1).map(str.strip).filter(bool), st.sampled_from(",;\t"))
def test_any_value_survives_a_round_trip(read, value, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([["case_id", "slide_id", "label"], ["p", "s", value]])
    assert read(text.getvalue()).rows[0].get("label") == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("case_id,slide_id\n", "no rows"),
        ("case_id,slides_id\n1,2\n", "Did you mean 'slides_id'"),
        (CLEAN + "02,007,B\n", "'007' is on lines 2 and 4"),
        (CLEAN + ",9,B\n", "line 4: case_id is empty"),
        (CLEAN + "3,9,B,extra\n", "line 4: it has more cells"),
        (CLEAN.replace(",A", ',"A'), "a quote that opens before line 3"),
        (CLEAN.replace(",", " "), "divided by commas, semicolons, tabs or bars"),
        ("Notes\n" * 30 + CLEAN, "in the first 30 rows"),
        (CLEAN + "na,9,B\n", "differ only in letter case"),
        ("case_id,slide_id,source_mpp\n1,2,40x\n", "source_mpp is '40x'"),
    ],
)
def test_a_wrong_sheet_names_its_fault(read, text, message):
    with pytest.raises(StudyError, match=message):
        read(text)


@pytest.mark.parametrize("encoding", ["cp1252", "mac_roman", "utf-16"])
def test_a_sheet_in_another_encoding_is_refused_with_the_way_to_save_it(tmp_path, encoding):
    (tmp_path / "labels.csv").write_text(CLEAN + "3,9,négatif\n", encoding=encoding)
    with pytest.raises(StudyError, match="Save it as 'CSV UTF-8'"):
        read_sheet(tmp_path / "labels.csv")


def test_combined_cohorts_need_distinct_slides(read):
    with pytest.raises(StudyError, match="id_prefix"):
        combine_sheets({"a": read(CLEAN), "b": read(CLEAN)})
    both = combine_sheets({"a": read(CLEAN), "b": read(CLEAN, id_prefix="b-")})
    assert [(row.case_id, row.get("source")) for row in both.rows] == [
        ("01", "a"),
        ("NA", "a"),
        ("b-01", "b"),
        ("b-NA", "b"),
    ]


def test_a_condition_compares_numbers_as_numbers_and_codes_as_text(read):
    sheet = read("case_id,slide_id,age,site\n1,a,9,05\n2,b,70,5\n")
    assert slides_where(sheet, "age > 10") == {"b"}
    assert slides_where(sheet, "site = '05'") == {"a"}
    with pytest.raises(StudyError, match="the columns are"):
        slides_where(sheet, "stain = 'HE'")


def test_classes_merge_values_and_leave_the_rest_out(read):
    rows = read("case_id,slide_id,label\n1,a,LUAD\n2,b,scc\n3,c,LUSC\n4,d,other\n5,e,\n").rows
    target = choose_target(rows, "label", classes={"LUAD": ["LUAD"], "LUSC": ["LUSC", "SCC"]}, positive="LUAD")
    assert [target.label(row) for row in rows] == ["LUAD", "LUSC", "LUSC", None, None]
    assert target.classes == ("LUSC", "LUAD")


def test_a_patient_takes_the_majority_in_subtyping_and_the_worst_in_detection():
    assert Subtyping(("a", "b")).patient_label(["a", "a", "b"]) == "a"
    assert Subtyping(("a", "b")).patient_label(["b", "a"]) == "a"
    assert Detection(("a", "b")).patient_label(["a", "a", "b"]) == "b"


@pytest.mark.real_data
def test_the_glas_sheet_as_found_equals_the_clean_one(data):
    columns = {"case_id": "patient ID", "slide_id": "name", "label": "grade"}
    assert read_sheet(data / "glas/Grade.csv", columns=columns).rows == read_sheet(data / "glas/labels.csv").rows


@pytest.mark.real_data
def test_its_resavings_give_that_cohort_too(data, tmp_path):
    rows = [["Grades"], [], *csv.reader((data / "glas/Grade.csv").read_text().splitlines())]
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append([int(cell) if cell.isdecimal() else cell for cell in row])
    book.save(tmp_path / "grade.xlsx")
    (tmp_path / "grade.csv").write_text("\r\n".join(map(";".join, rows)), encoding="utf-8-sig")
    (tmp_path / "grade.tsv").write_text("\n".join(map("\t".join, rows)).replace("patient ID", "PATIENT id"))
    columns = {"case_id": "patient ID", "slide_id": "name", "label": "grade"}
    assert [read_sheet(path, columns=columns).rows for path in tmp_path.iterdir()] == [
        read_sheet(data / "glas/labels.csv").rows
    ] * 3
