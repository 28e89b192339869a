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
        ("case_id,label,split\np1,a,Train\np2,b,train\np3,a,valid\np4,b,test\n", {"name": "splits.csv"}),
    ],
)
def test_a_listed_patient_brings_all_their_slides(tmp_path, text, options):
    assert parts(tmp_path, text, **options) == PARTS


@pytest.mark.parametrize("text", [",train,val\n0,p1,p3\n1,p2,p4\n", "train,val,test\np1,p3,p4\np2,p4,p3\n"])
def test_the_only_part_that_is_held_out_is_tested_and_does_not_validate(tmp_path, text):
    assert parts(tmp_path, text) == ["train"] * 4 + ["test"] * 4


def test_an_empty_test_column_leaves_val_to_validate(tmp_path):
    assert parts(tmp_path, "train,val,test\np1,p3,\np2,p4,\n") == ["train"] * 4 + ["val"] * 4


@pytest.mark.parametrize(
    "files",
    [
        {"k=all.tsv": "case_id\tslide_id\tfold_0\tfold_1\np\ta\ttrain\ttest\nq\tb\ttest\ttrain\n"},
        {
            f"BRCA_survival_k={fold}/{part}.csv": f"case_id,slide_id\n{row}\n"
            for fold, rows in enumerate([("p,a", "q,b"), ("q,b", "p,a")])
            for part, row in zip(("train", "test"), rows, strict=True)
        },
    ],
)
def test_a_fold_may_be_a_column_or_a_folder(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    folds = read_split_folder(tmp_path, {"a": "p", "b": "q"})
    assert folds == [{"a": "train", "b": "test"}, {"a": "test", "b": "train"}]


def test_a_listed_slide_brings_no_other(tmp_path):
    ids = {"patient": "TCGA-ZZ-{:04}", "slide": "TCGA-ZZ-0001-01Z-00-DX{}"}
    assert parts(tmp_path, "train\nTCGA-ZZ-0001-01Z-00-DX2\n", **ids) == [None, "train", *[None] * 6]


@pytest.mark.parametrize(
    ("text", "options", "error", "words"),
    [
        ("train,test\np1,p2\np2,p3\n", {}, PatientOverlapError, "in more than one part: p2"),
        ("train,test\np1,p2\np9,p3\n", {}, StudyError, "1 patient is not in the label sheet: p9"),
        ("train,test\n1,3\n", {"patient": "{}", "slide": "{}"}, StudyError, "of slides or of patients"),
        ("slide_id,split\ns1,train\ns2,test\n", {}, PatientOverlapError, "in more than one part: p1"),
        ("slide_id,split\ns1,train\ns3,holdout\n", {}, StudyError, "'holdout' under 'split'"),
        ("[]", {"name": "splits.json"}, StudyError, "not STAMP's"),
    ],
)
def test_a_doubtful_list_is_refused(tmp_path, text, options, error, words):
    with pytest.raises(error, match=words):
        parts(tmp_path, text, **options)
