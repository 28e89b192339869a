import json
import sys
from subprocess import PIPE, Popen

import h5py
import pytest
import torch
from sklearn.metrics import roc_auc_score

from wsi_assets_tests.support.studies import make_bag_study


def test_each_unusable_slide_has_its_status_and_is_counted(finished_slide_study):
    study = finished_slide_study
    expected = {"absent": "missing", "blank": "no_tissue", "corrupt": "unreadable", "no_mpp": "no_resolution"}
    assert dict(study.sql("SELECT slide_id, status FROM slides WHERE status <> 'ok' AND reason <> ''")) == expected
    assert all(f"main/{name} ({status})" in study.first_run.err for name, status in expected.items())
    assert study.sql("SELECT sum(slides), sum(excluded) FROM fold_metrics WHERE part = 'test'") == [(12, 4)]


def test_features_are_hdf5_with_coordinates_and_provenance(finished_slide_study):
    study = finished_slide_study
    path = study.value("SELECT path FROM artifacts WHERE asset = 'features/tiny' AND subject = '007'")
    with h5py.File(study / path) as file:
        assert (
            len(file["features"])
            == len(file["coords"])
            == study.value("SELECT patches FROM slides WHERE slide_id = '007'")
        )
        assert json.loads(file.attrs["provenance"])["mpp"] == 0.5


@pytest.mark.quick
def test_metrics_follow_from_the_published_probabilities(finished_bag_study):
    study = finished_bag_study
    assert len(aucs := study.sql("SELECT fold, part, auc FROM fold_metrics")) == 2 * 3
    for fold, part, auc in aucs:
        rows = study.sql(
            "SELECT label = class, probability FROM probabilities JOIN predictions USING (fold, slide_id, part)"
            " WHERE class = 'B' AND fold = ? AND part = ?",
            fold,
            part,
        )
        assert auc == pytest.approx(roc_auc_score(*zip(*rows, strict=True)))
    assert study.value("SELECT auc_mean FROM experiment_metrics WHERE part = 'test'") > 0.95
    assert study.value("SELECT sum(count) FROM confusion_matrix WHERE part = 'test' AND level = 'patient'") == 48
    assert study.value("SELECT count(*) FROM training_curves WHERE kept") == 2


def test_bags_of_two_widths_stop_the_experiment_before_training(tmp_path):
    study = make_bag_study(tmp_path, patients=12)
    torch.save(torch.ones(5, 7), study / "bags/s3.pt")
    assert "The bags of s3 have width 7" in study("run", code=2).err
    assert not study.stored("fold_checkpoint")


def test_an_open_connection_does_not_block_a_run(bag_study):
    analyst = "import duckdb, sys; held = duckdb.connect(sys.argv[1]); print('open', flush=True); sys.stdin.read()"
    with Popen([sys.executable, "-c", analyst, bag_study / "results.duckdb"], stdin=PIPE, stdout=PIPE) as process:
        assert process.stdout.readline() == b"open\n"
        bag_study.replace("[experiments.exp]", "[experiments.renamed]")
        bag_study("run")
    assert bag_study.sql("SELECT DISTINCT experiment FROM fold_metrics") == [("renamed",)]


def test_strict_fails_on_unusable_slides(slide_study):
    assert "Unusable: main/blank" in slide_study("run", "--strict", code=1).err


def test_a_newer_store_is_refused(bag_study):
    (bag_study / "store/format.json").write_text('{"format": 99}')
    assert "Upgrade wsi-assets" in bag_study("run", code=2).err
