import pytest

from wsi_assets.cohorts.sheet import SheetRow, combine_sheets, read_sheet
from wsi_assets.cohorts.spellings import is_placeholder, is_rewritten, numeric_twins, require_one_spelling, slips
from wsi_assets.cohorts.targets import choose_target
from wsi_assets.errors import StudyError


def sheet_of(path, *patients, **options):
    rows = (f"{patient};{path.stem}{number}\n" for number, patient in enumerate(patients))
    path.write_text("case_id;slide_id\n" + "".join(rows))
    return read_sheet(path, **options)


@pytest.mark.parametrize(("one", "other"), [("7", "7.0"), ("7", "7,0"), ("7", "7.00"), ("P7", "p7.0")])
def test_patients_that_differ_by_point_zero_are_refused(tmp_path, one, other):
    with pytest.raises(StudyError, match=f"'{one}' and '{other}' differ only by a trailing"):
        sheet_of(tmp_path / "a.csv", one, "70", other)


def test_they_are_refused_between_sheets_too(tmp_path):
    with pytest.raises(StudyError, match=r"'7' and '7\.0'"):
        combine_sheets({"a": sheet_of(tmp_path / "a.csv", "7"), "b": sheet_of(tmp_path / "b.csv", "7.0")})
    (tmp_path / "patients.csv").write_text("case_id,label\n7.0,A\n8.0,B\n")
    with pytest.raises(StudyError, match=r"patients\.csv, the patients '7' and '7\.0', '8' and '8\.0'"):
        sheet_of(tmp_path / "a.csv", "7", "8", patients=tmp_path / "patients.csv")


def test_point_zero_throughout_is_one_spelling(tmp_path):
    assert sheet_of(tmp_path / "a.csv", "7.0", "70.0", "7.01").patients == {"7.0", "70.0", "7.01"}


ROWS = [SheetRow(label, label, {"label": label}) for label in ("0", "1", "1.0", "2")]


@pytest.mark.parametrize("classes", [None, {"a": ["0"], "b": ["1"]}, {"a": ["0", "1.0"], "b": ["1"]}])
def test_labels_that_classes_does_not_merge_are_refused(classes):
    with pytest.raises(StudyError, match=r"'1' and '1\.0' differ only"):
        choose_target(ROWS, "label", classes=classes)


@pytest.mark.parametrize(("second", "labels"), [(["1", "1.0"], ["a", "b", "b", None]), (["2"], ["a", None, None, "b"])])
def test_labels_may_be_merged_or_both_left_out(second, labels):
    assert list(map(choose_target(ROWS, "label", classes={"a": ["0"], "b": second}).label, ROWS)) == labels


def test_other_numeric_twins():
    values = ["7", "007", "70", "1.1", "1,10", "1e3", "1000", "P-01", "P-1", "Q-1", "-7", "nan", "inf"]
    assert numeric_twins(values) == [["007", "7"], ["1,10", "1.1"], ["1000", "1e3"], ["P-01", "P-1"]]
    assert numeric_twins(["1", "\N{FULLWIDTH DIGIT ONE}"])


def test_what_a_spreadsheet_or_a_script_leaves():
    assert all(map(is_rewritten, ["2.02301E+11", "2,02301E+11", "2E+11", "3-Jan", "Mar-21"]))
    assert not any(map(is_rewritten, ["202301000001", "2E11", "TCGA-2E-A9G8", "MAR-21"]))
    assert all(map(is_placeholder, ["NA", "n/a", "NaN", "#N/A", "'--", "[Not Available]", "NULL", "?"]))
    assert not any(map(is_placeholder, ["normal", "N0", "0", "negative"]))


@pytest.mark.parametrize(
    "typed", ["s24-1035", "S24_1035", "S24-135", "S24-10355", "S24-1O35", "S24-1305", "S24-001035"]
)
def test_one_slip(typed):
    assert list(slips([typed], ["S24-1035", "other"])) == [(typed, "S24-1035")]


@pytest.mark.parametrize("typed", ["S24-1146", "S24-5103", "24-103"])
def test_two_slips_are_another_id(typed):
    assert not list(slips([typed], ["S24-1035"]))


@pytest.mark.parametrize(
    "spellings",
    [
        ("M\u00fcller", "Mu\u0308ller"),
        ("P 3", "P\u00a03"),
        ("Q6", "Q\u200b6"),
        ("a b", "a  b"),
        ("A-1", "A\u20131"),
        ("007", "'007"),
    ],
)
def test_patients_that_only_look_alike_are_refused(spellings):
    with pytest.raises(StudyError, match="look alike"):
        require_one_spelling(spellings, subject="The patients")
