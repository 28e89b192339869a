import re

import pytest
import torch

from wsi_assets_tests.support.studies import make_bag_study, write_bag_cohort, write_slide


def add_external(study, **cohorts):
    study.replace('cohort = "main"', f'cohort = "main"\nexternal = {list(cohorts)}')
    for name, settings in cohorts.items():
        study.append(f"\n[cohorts.{name}]\n{settings}\n")


def test_an_external_cohort_tests_each_fold_and_the_ensemble_without_retraining(bag_study):
    write_bag_cohort(bag_study, sheet="far.csv", bags="far", first=100, patients=20)
    bag_study.replace("s100,A", "s100,", "far.csv")
    bag_study("deploy", "exp")
    add_external(bag_study, far='labels = "far.csv"\nfeatures = "far"')
    before = bag_study.stored()
    bag_study("run")
    assert bag_study.stages_made_since(before) == [
        "cohort_manifest",
        "deployed_model",
        "experiment_inputs",
        "metrics",
        "report",
        *["slide_map"] * 2,  # Of the new cohort, and of both together.
        "statistics",
    ]
    assert "version 1 already" in bag_study("deploy", "exp").err
    assert bag_study.sql("SELECT folds FROM experiment_metrics WHERE part = 'external' AND auc_mean > 0.9") == [(2,)]
    assert bag_study.sql("SELECT cohort, slides, auc > 0.9 FROM ensemble_metrics") == [("far", 19, True)]
    mean = "SELECT avg(probability) FROM {} WHERE slide_id = 's100' AND class = 'A'"
    assert bag_study.value(mean.format("ensemble_probabilities")) == pytest.approx(
        bag_study.value(mean.format("probabilities"))
    )
    assert bag_study.sql("SELECT slides, labelled, coverage > 0.8 FROM trust_metrics") == [(20, 19, True)]


def test_shared_patients_are_refused_and_a_prefix_cannot_hide_shared_files(bag_study):
    add_external(bag_study, far='labels = "labels.csv"\nfeatures = "bags"')
    assert "shares 48 patients with 'main': p0, p1" in bag_study("run", code=2).err
    bag_study.append('id_prefix = "far-"')
    assert "identical content" in bag_study("run", code=2).err


def test_a_cohort_at_its_native_resolution_is_paired_with_the_resampled_one(slide_study):
    write_slide(slide_study / "far/x.tiff", seed=60, mpp=0.25)
    (slide_study / "far.csv").write_text("case_id,slide_id,label\nq,x,glands\n")
    far = 'labels = "far.csv"\nslides = "far"\npreset = "bwh_biopsy"'
    add_external(slide_study, far=far, native=f'{far}\nresample = false\nrescan_of = "far"')
    slide_study("run")
    patches = dict(slide_study.sql("SELECT cohort, patches FROM external_scores"))
    assert 3 < patches["native"] / patches["far"] < 5
    assert slide_study.sql("SELECT cohort, scan_id, rescan_of FROM rescan_agreement") == [("native", "x", "far")]


def test_a_bag_that_was_saved_again_is_no_new_patient(tmp_path):
    study = make_bag_study(tmp_path, patients=12)
    (study / "far").mkdir()
    torch.save({"feats": torch.load(study / "bags/s3.pt").flip(0).half()}, study / "far/x.pt")
    (study / "far.csv").write_text("case_id,slide_id,label\nq,x,B\n")
    study.append('external = ["far"]\n[cohorts.far]\nlabels = "far.csv"\nfeatures = "far"\n')
    assert re.search(r"identical content.*main/s3.*far/x", study("run", code=2).err)
