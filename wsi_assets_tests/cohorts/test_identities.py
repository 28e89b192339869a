"""One patient is one patient."""

import pytest

from wsi_assets.errors import PatientOverlapError, StudyError
from wsi_assets_tests.support.designs import planned, sides
from wsi_assets_tests.support.outcomes import write_rows

PAIRS = {"label": lambda at: "AB"[at // 2 % 2]}
"""Rows 0 and 1 are one patient's, and so on."""


@pytest.mark.parametrize(
    "barcodes",
    [
        ("TCGA-05-{:04}-01Z-00-DX1", "TCGA-05-{:04}-01Z-00-DX2.d4ff32cd-38cf.svs"),
        ("TCGA-05-{:04}-01", "TCGA-05-{:04}-11A"),
        ("TCGA-05-{:04}", "tcga.05.{:04}.01a"),
        ("C3L-{:05}-21", "C3L-{:05}-22"),
        ("TARGET-40-PA{:04}-01A", "TARGET-40-PA{:04}-10A-01D"),
        ("HCM-BROD-{:04}-C18-01A", "HCM-BROD-{:04}-C18-85B"),
        ("P-{:07}-T01-IM3", "P-{:07}-T02-IM5"),
    ],
)
def test_a_barcode_is_reduced_to_its_patient(tmp_path, barcodes):
    plan = planned(tmp_path, PAIRS | {"case_id": lambda at: barcodes[at % 2].format(at // 2)})
    assert len(plan.cohort("main").sheet.patients) == 60
    assert not any(learnt & tested for learnt, tested in sides(plan, lambda one: int(one.slide_id[1:]) // 2))


def test_samples_are_joined_to_a_table_of_patients(tmp_path):
    write_rows(tmp_path / "patients.csv", [{"case_id": f"TCGA-05-{at:04}", "age": at} for at in range(120)])
    plan = planned(tmp_path, {"case_id": lambda at: f"TCGA-05-{at:04}-01A"}, cohort='patients = "patients.csv"')
    assert plan.cohort("main").sheet.by_slide["s17"].get("age") == "17"


@pytest.mark.parametrize(
    "twins",
    [("7", "007"), ("P7", "P-007"), ("S21-0007-A", "s21_7_a"), ("12-345", "12345"), ("1.1", "1.10"), ("1,000", "1000")],
)
def test_ids_that_may_be_one_patient_are_refused_unless_they_are_vouched_for(tmp_path, twins):
    columns = {"case_id": lambda at: twins[at] if at < 2 else f"q{at}"}
    with pytest.raises(StudyError, match=r"may be one person.*ids_as_written"):
        planned(tmp_path, columns)
    assert planned(tmp_path, columns, cohort="ids_as_written = true").experiment("exp").marks == ("twin_patients",)


def test_ids_that_differ_are_left_alone(tmp_path):
    ids = ["1-11", "11-1", "70", "7", "7a", "7b", "P7", "Q7", "Müller", "Möller"]
    assert planned(tmp_path, {"case_id": ids.__getitem__}, patients=10).cohort("main").sheet.patients == set(ids)


@pytest.mark.parametrize("case_id", ["sample_{}", "2021_slide_{}", "H1-P{}", "S21-{}-A1"])
def test_a_shared_stem_or_a_stage_is_no_patient(tmp_path, case_id):
    assert planned(tmp_path, {"case_id": case_id.format, "pT": lambda at: at % 5}).cohort("main").id_doubts == []


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"slide_id": lambda at: f"TCGA-05-{at // 2:04}-01Z-00-DX{at}"}, "'p0' and 'p1'"),
        (
            {"case_id": lambda at: f"patient_{at // 2:03}_node_{at % 2}"},
            "'patient_000_node_0' and 'patient_000_node_1'",
        ),
        ({"case_id": lambda at: f"S21-10{at // 2:02}-A{1 + at % 2}"}, "'S21-1000-A1' and 'S21-1000-A2'"),
        ({"Patient ID": lambda at: at // 2}, "'p0' and 'p1'"),
        ({"case_id": lambda at: at or "#N/A"}, "names nobody"),
        ({"case_id": lambda at: at or "2.02301E+11"}, "rewritten"),
    ],
)
def test_ids_that_hide_a_patient_are_refused(tmp_path, columns, words):
    with pytest.raises(StudyError, match=words):
        planned(tmp_path, columns)


@pytest.mark.parametrize(
    ("ours", "theirs", "more"),
    [
        ("{}", "007", ""),
        ("TCGA-05-{:04}", "TCGA-05-0007-11A", ""),
        ("TCGA-05-{:04}", "TCGA-05-0007", 'id_prefix = "x"'),
    ],
)
def test_an_external_cohort_cannot_hold_a_patient_under_another_spelling(tmp_path, ours, theirs, more):
    write_rows(tmp_path / "other.csv", [{"case_id": theirs, "slide_id": "t", "label": "A"}])
    external = f'external = ["other"]\n[cohorts.other]\nlabels = "other.csv"\nfeatures = "bags"\n{more}'
    with pytest.raises(PatientOverlapError, match="shares 1 patient"):
        planned(tmp_path, {"case_id": ours.format}, external)
