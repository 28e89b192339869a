"""Doubtful sheets and awkward bags, through the commands."""

import csv
import io
import shutil

import h5py
import torch

import wsi_assets
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets_tests.support.studies import StudyFolder, draw_bag, make_bag_study, write_bag_cohort


def test_doubtful_ids_and_labels_are_named(tmp_path):
    study = make_bag_study(tmp_path, patients=36, classes=("1", "01", "NA"))
    for old, new in (("p7,", "p08,"), ("p9,", "2.02301E+11,"), ("p10,", "#N/A,")):
        study.replace(old, new, "labels.csv")
    study.replace("s11,", "3-Jan,", "labels.csv")
    assert "'p08' and 'p8'" in study("status", code=2).err
    study.replace('features = "bags"', 'features = "bags"\nids_as_written = true')
    assert "'01' and '1'" in study("status", code=2).err
    study.append('classes = { one = ["1", "01"], NA = "NA" }')
    study("run")
    marks = ["placeholder_id", "rewritten_patient", "twin_patients"]
    assert set(study.sql("SELECT subject, kind, effect FROM warnings")) == {
        *(("main", kind, "mark") for kind in marks),
        *(("3-Jan", kind, "exclude") for kind in ("rewritten_id", "unusable")),
    }
    assert study.value("SELECT marks FROM headline_metrics WHERE part = 'test'") == marks


def test_an_external_cohort_is_held_to_the_same_spellings(tmp_path):
    study = make_bag_study(tmp_path, classes="01")
    write_bag_cohort(study, sheet="other.csv", bags="other", first=100, patients=4, classes=("0", "1.0"))
    study.append('external = ["other"]\n[cohorts.other]\nlabels = "other.csv"\nfeatures = "other"')
    assert "'1' and '1.0'" in study("run", code=2).err
    study.replace("1.0", "one", "other.csv")
    study.replace("p100,", "p7.0,", "other.csv")
    assert "'p7' and 'p7.0'" in study("run", code=2).err
    study.replace("p7.0,", "p07,", "other.csv")
    assert "'p07' and 'p7'" in study("run", code=2).err
    study.replace("p07,", "p100,", "other.csv")
    assert "are left out: one." in " ".join(study("status").err.split())


def test_one_site_cannot_be_two_groups(tmp_path):
    study = make_bag_study(tmp_path)
    for number, spelling in ((0, "site0.0"), (12, "Site 0"), (24, "site00")):
        study.replace(f"s{number},A,site0", f"s{number},A,{spelling}", "labels.csv")
    study.replace("folds = 2,", 'folds = 2, group_by = "site",')
    for fold in Plan.of(tmp_path).design("exp").parts:
        assert len({fold[f"s{number}"] for number in (0, 1, 12, 24, 36)}) == 1


def test_a_model_knows_its_patient_with_point_zero(bag_study, tmp_path):
    bag_study("export", "--experiment", "exp", tmp_path / "model")
    model = ModelFolder.load(tmp_path / "model")
    assert [model.training_data.includes(patient) for patient in ("p7.0", "p700")] == [True, False]


def test_eighty_bags_with_one_fault_print_one_line(tmp_path):
    study = StudyFolder(tmp_path)
    write_bag_cohort(study, patients=160)
    for number in range(80):
        torch.save(torch.ones(2, number + 2, 4), study / f"bags/s{number}.pt")
        (study / f"bags/s{number + 80}.pt").unlink()
        with h5py.File(cut := study / f"bags/s{number + 80}.h5", "w") as file:
            file["features"] = draw_bag(0, number).numpy()
        cut.write_bytes(cut.read_bytes()[: -number - 1])
    (study / "study.toml").write_text('[cohorts.main]\nlabels = "labels.csv"\nfeatures = "bags"')
    said = study("run").err
    assert (said.count("Unusable:"), said.count("and 72 more")) == (2, 2)


def test_score_takes_a_folder_of_bags(bag_study, tmp_path):
    for folder in ("pt_files", "h5_files"):
        (tmp_path / "new" / folder).mkdir(parents=True)
    for name, label in (("a", 0), ("b", 1), ("busy", 0)):
        torch.save({"features": draw_bag(label, 500)[None]}, tmp_path / f"new/pt_files/{name}.pt")
    with h5py.File(tmp_path / "new/h5_files/a.h5", "w") as file:
        file["features"] = draw_bag(0, 500).numpy()
    (tmp_path / "new/pt_files/busy.pt.lock").touch()
    for name in ("cut1", "cut2"):
        (tmp_path / f"new/pt_files/{name}.pt").write_text(name)
    finished = bag_study("score", tmp_path / "new", "--experiment", "exp", "--csv")
    rows = [(row["scan_id"], row["predicted"] or row["status"]) for row in csv.DictReader(io.StringIO(finished.out))]
    assert rows == [("a", "A"), ("b", "B"), ("busy", "missing"), ("cut1", "unreadable"), ("cut2", "unreadable")]
    assert "cut1, cut2: " in finished.err
    scores = wsi_assets.open_study(bag_study.folder).score(tmp_path / "new", experiment="exp")
    assert scores["predicted"].to_list() == ["A", "B", None, None, None]


def test_a_row_one_slip_from_a_scan_is_named(bag_study):
    inbox = bag_study.add_inbox(more='labels = "truth.csv"')
    for number, name in enumerate(("S24-1035", "S24-2000", "S24-3000")):
        shutil.copy(bag_study / f"bags/s{number}.pt", inbox / f"{name}.pt")
    (bag_study / "truth.csv").write_text("scan_id,label\nS24_1035,A\nS24-2000,B\nS24-2001,B\nS24-3000,NA\n")
    assert "'S24_1035' for 'S24-1035'" in " ".join(bag_study("run").err.split())
    warned = "SELECT subject, kind FROM warnings WHERE cohort = 'incoming' ORDER BY kind"
    assert bag_study.sql(warned) == [("S24_1035", "scan_label_slip"), ("S24-3000", "scan_other_label")]
    bag_study.replace("S24_", "S24-", "truth.csv")
    bag_study("run")
    assert bag_study.sql(warned) == [("S24-3000", "scan_other_label")]
