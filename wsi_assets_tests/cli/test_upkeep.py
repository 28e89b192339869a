"""`doctor`, `clean` and `export`."""

import csv
import json

import h5py
import openpyxl
import pytest
import torch
from PIL import Image

from wsi_assets.engine.layout import in_use
from wsi_assets_tests.cli.test_inboxes import drop_bags
from wsi_assets_tests.support.studies import StudyFolder

FORMULA = '=HYPERLINK("x")'


def test_doctor_names_bad_headers_and_tries_the_encoder_without_storing_anything(new_slide_study):
    study = new_slide_study
    out = study("doctor").out
    assert "13 of 16 have a sound header" in out
    assert all(fault in out for fault in ("absent (missing)", "corrupt (unreadable)", "no_mpp (no_resolution)"))
    assert "Encoder tiny: it loads, and gives 96 features" in out
    assert not study.stored()
    (study / "tiny.safetensors").write_bytes(b"cut")
    assert "tiny.safetensors is damaged" in study("doctor", code=2).err


def test_clean_keeps_results_deployed_versions_and_scores(bag_study):
    drop_bags(inbox := bag_study.add_inbox(), [100])
    bag_study("run")
    next(inbox.iterdir()).unlink()
    bag_study.replace("max_epochs = 4", "max_epochs = 1")
    bag_study("run")
    before = bag_study.stored()
    assert "fold_checkpoint" in bag_study("clean").out
    with in_use(bag_study / "store"):
        assert "A run is using" in bag_study("clean", "--yes", code=1).err
    assert bag_study.stored() == before
    bag_study("clean", "--yes")
    gone = sorted(path.parts[0] for path in before.keys() - bag_study.stored().keys())
    assert gone == ["deployed_model", "fold_checkpoint", "fold_checkpoint", "metrics", "report", "statistics"]
    drop_bags(inbox, [101])
    assert "Made 1 scan_score." in bag_study("run").err
    assert bag_study.sql("SELECT model_version, status FROM scores") == [(1, "ok")] * 2
    assert "Nothing to remove" in bag_study("clean").err


def test_exported_tables_keep_text_as_text(bag_study, tmp_path):
    bag_study.replace("site0", '"' + FORMULA.replace('"', '""') + '"', "labels.csv")
    bag_study.replace("site1", "007", "labels.csv")
    bag_study("run")
    for kind in ("xlsx", "csv"):
        bag_study("export", "--tables", kind, tmp_path / kind)
    book = openpyxl.load_workbook(tmp_path / "xlsx/results.xlsx")
    assert {(FORMULA, "s"), ("007", "s")} <= {(cell.value, cell.data_type) for cell in book["slide_attributes"]["D"]}
    assert book["predictions"].max_row == 1 + 2 * 48
    with (tmp_path / "csv/slide_attributes.csv").open(encoding="utf-8-sig") as file:
        assert {f"'{FORMULA}", "007"} <= {row["value"] for row in csv.DictReader(file)}
    assert "'=HYPER" in bag_study("sql", "FROM slide_attributes", "--csv").out
    assert "already holds" in bag_study("export", "--tables", "csv", tmp_path / "csv", code=2).err


def test_exported_features_are_a_cohort_with_the_same_results(slide_study):
    slide_study("export", "--features", "main", slide_study / "clam")
    with h5py.File(slide_study / "clam/h5_files/007.h5") as file:
        assert torch.load(slide_study / "clam/pt_files/007.pt").tolist() == file["features"][()].tolist()
    slide_study.append('[cohorts.back]\nlabels = "clam/labels.csv"\nfeatures = "clam"\n')
    slide_study("run", "back")
    patches = "SELECT slide_id, patches FROM slides WHERE status = 'ok' AND cohort = ? ORDER BY 1"
    assert slide_study.sql(patches, "back") == slide_study.sql(patches, "main")


def test_a_corrected_outline_or_a_rows_setting_redoes_only_that_slide(slide_study):
    slide_study("export", "--outlines", "main", slide_study / "all")
    areas = dict(slide_study.sql("SELECT slide_id, tissue_mm2 FROM slides"))
    (slide_study / "outlines").mkdir()
    (slide_study / "all/001.geojson").rename(slide_study / "outlines/001.geojson")
    square = {"type": "Polygon", "coordinates": [[[160, 160], [560, 160], [560, 560], [160, 560], [160, 160]]]}
    (slide_study / "outlines/002.geojson").write_text(json.dumps([{"geometry": square}]))
    slide_study.replace('slides = "slides"', 'slides = "slides"\noutlines = "outlines"')
    slide_study.replace("slide_id,label", "slide_id,label,Mask.Preset,mask.min_tissue_mm2", "labels.csv")
    slide_study.replace("003,sheets", "003,sheets,bwh_resection", "labels.csv")
    slide_study.replace("004,glands", '004,glands,bwh_resection,"0,01"', "labels.csv")
    before = slide_study.stored("tissue_mask")
    slide_study("run", "main")
    assert len(slide_study.stored("tissue_mask").keys() - before.keys()) == 4
    assert slide_study.sql("SELECT outlined, tissue_mm2 FROM slides WHERE slide_id BETWEEN '001' AND '004'") == [
        (True, areas["001"]),
        (True, pytest.approx(0.2**2, rel=0.05)),
        (False, 0),
        (False, pytest.approx(areas["004"], rel=0.05)),
    ]
    slide_study.replace('"0,01"', "small", "labels.csv")
    assert "Slide '004': mask.min_tissue_mm2 is 'small'" in slide_study("run", code=2).err


def test_doctor_names_a_shared_fault_once_and_fails_if_no_slide_is_left(tmp_path):
    study = StudyFolder(tmp_path)
    for name in "ab":
        Image.new("RGB", (300, 300), "pink").save(study / f"{name}.png")
    (study / "labels.csv").write_text("case_id,slide_id\np,a\nq,b\n")
    (study / "study.toml").write_text('cohorts.c = { labels = "labels.csv", slides = "." }')
    finished = study("doctor", code=2)
    assert "c/a, c/b (no_resolution)" in finished.out
    assert "No slide can be used" in finished.err
