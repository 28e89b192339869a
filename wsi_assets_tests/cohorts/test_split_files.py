"""Four patients have two slides each. The first two train, the third validates and the last is tested."""

import json

import pytest

from wsi_assets.cohorts.split_files import read_split_folder
from wsi_assets.errors import PatientOverlapError, StudyError

PARTS = ["train"] * 4 + ["val"] * 2 + ["test"] * 2


def parts(folder, text, *, name="splits_0.csv", patient="p{}", slide="s{}"):
    (folder / name).write_text(text)
    (fold,) = read_split_folder(folder, {slide.format(at + 1): patient.format(at // 2 + 1) for at in range(8)})
    return [fold.get(slide.format(at + 1)) for at in range(8)]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (",train,val,test\n0,p1,p3,p4\n1,p2,,\n", {}),
        ('"","train","val","test"\n"1","P1","p3","p4"\n"2","p2",NA,NA\n', {}),
        (",train,val,test\np1,True,False,False\np2,True,False,False\np3,False,True,False\np4,False,False,True\n", {}),
        (",train,train_label,validation,test\n0,p1,0,p3,p4\n1,p2,1,,\n", {"name": "fold0.csv"}),
        (",train,val,test\n0,1,3.0,4.0\n1,2,,\n", {"patient": "{:03}"}),
        (",train,val,test\n0,1,3,4\n1,2,,\n", {"patient": "{}", "slide": "{}"}),
        ("train,val,test\n1,5,7\n2,6,8\n3\n4\n", {"patient": "{}", "slide": "{}"}),
        ("train,val,test\nTCGA-ZZ-0001-01,TCGA-ZZ-0003,tcga.zz.0004\nTCGA-ZZ-0002\n", {"patient": "TCGA-ZZ-{:04}"}),
        (
            json.dumps({"splits": [{"train_patients": ["p1", "p2"], "val_patients": ["p3"], "test_patients": ["p4"]}]}),
            {"name": "splits.json"},
        ),
    ],
)
def test_a_listed_patient_brings_all_their_slides(tmp_path, text, options):
    assert parts(tmp_path, text, **options) == PARTS


def test_a_listed_slide_brings_no_other(tmp_path):
    ids = {"patient": "TCGA-ZZ-{:04}", "slide": "TCGA-ZZ-0001-01Z-00-DX{}"}
    assert parts(tmp_path, "train\nTCGA-ZZ-0001-01Z-00-DX2\n", **ids) == [None, "train", *[None] * 6]


@pytest.mark.parametrize(
    ("text", "options", "error", "words"),
    [
        ("train,test\np1,p2\np2,p3\n", {}, PatientOverlapError, "in more than one part: p2"),
        ("train,test\np1,p2\np9,p3\n", {}, StudyError, "1 patient is not in the label sheet: p9"),
        ("train,test\n1,3\n", {"patient": "{}", "slide": "{}"}, StudyError, "of slides or of patients"),
        ("[]", {"name": "splits.json"}, StudyError, "not STAMP's"),
    ],
)
def test_a_doubtful_list_is_refused(tmp_path, text, options, error, words):
    with pytest.raises(error, match=words):
        parts(tmp_path, text, **options)
