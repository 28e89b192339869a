import csv
import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import openslide
import pytest
from PIL import Image

from wsi_assets.heatmaps.annotations import read_annotations
from wsi_assets.heatmaps.painting import SCALE
from wsi_assets.slides.slide import Box
from wsi_assets.slides.synthetic import draw_slide
from wsi_assets_tests.support.mirax import write_mrxs
from wsi_assets_tests.support.studies import write_slide
from wsi_assets_tests.support.viewer import reviewing


@pytest.fixture(scope="module")
def study(finished_slide_study, tmp_path_factory):
    """For the tests that only draw."""
    return finished_slide_study.copy_to(tmp_path_factory.mktemp("heatmaps") / "study")


def heatmap(study, slide, out, *options):
    study("heatmap", slide, "--experiment", "exp", "--show", "attention", "--out", out, *options)
    return json.loads((out / "heatmap.json").read_text())


def test_a_cohorts_slide_is_drawn_by_the_fold_that_tested_it(study, tmp_path):
    about = heatmap(study, "007", tmp_path / "out", "--overlap", "0", "--top", "2")
    tested = "SELECT fold, predicted, confidence FROM predictions WHERE slide_id = '007' AND part = 'test'"
    ((fold, predicted, confidence),) = study.sql(tested)
    assert (about["folds"], about["class"], about["seen_in_training"]) == ([fold], predicted, False)
    assert about["probabilities"][predicted] == pytest.approx(confidence)
    assert about["top"][0]["value"] == 1 > about["bottom"][0]["value"]
    with openslide.OpenSlide(tmp_path / "out/heatmap.tiff") as tiff:
        assert float(tiff.properties["openslide.mpp-x"]) * tiff.dimensions[0] == pytest.approx(520)


def test_fine_maps_of_an_mrxs_by_both_methods(study, tmp_path):
    x, y = write_mrxs(tmp_path / "a.mrxs", draw_slide("glands", seed=80, mpp=0.328))
    windows, abouts = [], []
    for method in ("exact", "shared"):
        abouts.append(heatmap(study, tmp_path / "a.mrxs", tmp_path / method, "--method", method, "--class", "sheets"))
        with h5py.File(tmp_path / method / "scores.h5") as file:
            grid, plain = file["windows/0"], file["attention_scores"][:, 0]
            columns, rows = np.round((file["coords"][()] - grid.attrs["origin"]) / grid.attrs["step_px"]).astype(int).T
            windows.append(grid[()][rows, columns])
    assert [(about["method"], about["overlap"]) for about in abouts] == [("exact", 0.5), ("shared", 0.5)]
    assert abouts[0]["probabilities"] == abouts[1]["probabilities"]
    exact, shared = np.array(windows)[:, ~np.isnan(windows[0])]
    assert np.abs(exact - plain[~np.isnan(windows[0])]).mean() < 0.03  # The same windows, to within a pixel.
    assert len(set(shared)) == len(shared) > 10  # Each is one of its own pass's reference scores.
    (tissue,) = read_annotations(tmp_path / "exact/tissue.geojson", Box(*abouts[0]["box"]))
    assert tissue.shape.centroid.coords[0] == pytest.approx((x + 460 / 0.328, y + 400 / 0.328), abs=40)


def test_a_region_of_interest_and_a_threshold(study, tmp_path):
    about = heatmap(study, "001", tmp_path / "out", "--overlap", "0", "--roi", "200,200,600,400", "--threshold", "0.5")
    painted = np.asarray(Image.open(tmp_path / "out/overlay.png"))[..., 3] > 0
    assert (about["box"], painted.shape) == ([200, 200, 600, 400], (400, 600))
    assert 0.1 < painted.mean() < 0.9
    centres = [(patch["x"] + 128, patch["y"] + 128) for patch in (*about["top"], *about["bottom"])]
    assert centres
    assert all(200 <= x <= 800 and 200 <= y <= 600 for x, y in centres)


def test_a_fine_map_paints_nothing_below_its_threshold_and_says_so(study):
    options = "--experiment", "exp", "--threshold", "0.25", "--show", "attention"
    folder = Path(study("heatmap", "001", *options).out.split("\n")[0]).parent
    overlay = np.asarray(Image.open(folder / "overlay.png"))
    colours = set(map(tuple, overlay[overlay[..., 3] > 0][:, :3].tolist()))
    assert set() < colours <= set(map(tuple, SCALE[64:].tolist()))
    assert "percentile 25" in (folder / "index.html").read_text()
    assert f'href="heatmaps/{folder.name}/index.html"' in (study / "reports/index.html").read_text()


def test_a_region_leaves_the_whole_map_alone_and_one_within_a_patch_lists_that(study):
    whole, region = (
        Path(study("heatmap", "001", "--experiment", "exp", "--overlap", "0", *options).out.split("\n")[0])
        for options in ([], ["--roi", "500,400,3,3"])
    )
    whole, region = (json.loads(path.with_suffix(".json").read_text()) for path in (whole, region))
    assert (whole["box"], region["box"]) == ([0, 0, 1040, 840], [500, 400, 3, 3])
    ((x, y),) = [(patch["x"], patch["y"]) for patch in region["top"]]
    assert (x - 3 < 500 < x + 256, y - 3 < 400 < y + 256) == (True, True)


def test_a_scan_has_one_probability_and_one_warning_and_its_patches_every_pixel(slide_study, tmp_path):
    inbox = slide_study.add_inbox(more="mask = { min_tissue_mm2 = 0.01 }")
    scan = write_slide(inbox / "a.tiff", seed=61, mpp=0.25)
    slide_study("run")
    ((predicted, confidence, warning, brief),) = slide_study.sql(
        "SELECT predicted, confidence, warning, heatmap FROM scores"
    )
    assert warning
    folders = [(slide_study / brief).parent]
    for number, name in enumerate(["a", scan, shutil.copy(scan, tmp_path)]):
        folders.append(out := tmp_path / str(number))
        options = ["--overlap", "0", "--fold", "1", "--preset", "bwh_biopsy"][: 6 if number == 2 else 4]
        said = " ".join(slide_study("heatmap", name, "--experiment", "exp", "--out", out, *options).err.split())
        for text in (said, (out / "index.html").read_text()):
            assert (f"with probability {confidence:.2f}" in text, warning in text) == (True, True)
    for about in (json.loads((folder / "heatmap.json").read_text()) for folder in folders):
        assert (about["class"], about["warning"]) == (predicted, warning)
        assert about["probabilities"][predicted] == about["confidence"] == pytest.approx(confidence)
    (row,) = csv.DictReader(slide_study("score", scan, "--experiment", "exp", "--csv").out.splitlines())
    assert (float(row["confidence"]), row["warning"]) == (pytest.approx(confidence), warning)

    top = about["top"][0]
    with openslide.OpenSlide(scan) as slide:
        expected = slide.read_region((top["x"], top["y"]), 0, (512, 512)).convert("RGB")
    assert np.abs(np.asarray(Image.open(out / top["file"]), int) - np.asarray(expected)).mean() < 1

    with reviewing(slide_study, publishes=False) as viewer:
        viewer.review("inbox:incoming/a", "unfit")
    assert "marked it unfit" in heatmap(slide_study, "a", tmp_path / "unfit", "--overlap", "0")["warning"]

    slide_study.replace("max_epochs = 2", "max_epochs = 1, seed = 2")
    slide_study("run")
    slide_study("deploy", "exp")
    said = " ".join(slide_study("heatmap", "a", "--experiment", "exp", "--overlap", "0").err.split())
    assert f"where version 1 gave it {predicted}, with probability {confidence:.2f}" in said


@pytest.mark.parametrize(("old", "new"), [("p1,001,sheets", "p1,001,glands"), ("label", "no such column")])
def test_a_files_heatmap_by_a_stale_model_is_doubtful(slide_study, tmp_path, old, new):
    scan = write_slide(tmp_path / "a.tiff", seed=62)
    slide_study.replace(old, new, "labels.csv")
    about = heatmap(slide_study, scan, tmp_path / "out", "--overlap", "0", "--preset", "bwh_biopsy")
    assert (about["doubtful"], "wsi-assets run" in about["warning"], about["notes"]) == (True, True, [])


def test_a_heatmap_that_states_no_score_is_doubtful_too_if_its_model_is_stale(slide_study, tmp_path):
    slide_study.replace("[experiments.exp]", "[experiments.exp]\ncoverage = 0.8")  # Its folds stay up to date.
    about = heatmap(slide_study, "001", tmp_path / "out", "--overlap", "0")
    assert (about["doubtful"], "wsi-assets run" in about["warning"]) == (True, True)
    assert "from this image alone" in (tmp_path / "out/index.html").read_text()


def test_a_heatmap_replaces_only_its_own_files(study, tmp_path):
    def drawn(slide, code=0):
        return study("heatmap", slide, "--experiment", "exp", "--overlap", "0", "--out", out, code=code)

    (out := tmp_path / "site").mkdir()
    (out / "index.html").write_text("My page")
    assert "index.html" in drawn("001", code=2).err
    assert [(path.name, path.read_text()) for path in out.iterdir()] == [("index.html", "My page")]
    (out / "index.html").rename(out / "mine.html")
    drawn("001")
    (mine := out / "top/0_x_1_y_2_a_3.png").write_text("My patch")
    drawn("002")
    about = json.loads((out / "heatmap.json").read_bytes())
    assert set(out.glob("top/*")) == {mine, *(out / patch["file"] for patch in about["top"])}
    assert (about["name"], (out / "mine.html").read_text()) == ("002", "My page")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["001", "--roi", "0,0,40,40"], "holds no tissue"),
        (["001", "--roi", "left"], "x,y,width,height"),
        (["001", "--class", "sheet"], "Did you mean 'sheets'"),
        (["001", "--fold", "2"], "from 0 to 1"),
        (["0011"], "neither a file"),
        (["absent"], "has no file"),
    ],
)
def test_a_wrong_request_exits_2(study, arguments, message):
    assert message in study("heatmap", *arguments, "--experiment", "exp", code=2).err


@pytest.mark.history
def test_attention_is_compared_with_each_annotator(slide_study):
    for annotator, right in (("whole", 5000), ("left", 520)):
        (slide_study / annotator).mkdir()
        outline = {"type": "Polygon", "coordinates": [[[0, 0], [right, 0], [right, 5000], [0, 5000], [0, 0]]]}
        (slide_study / annotator / "001.tiff.geojson").write_text(json.dumps([{"geometry": outline}]))
    slide_study.replace('slides = "slides"', 'slides = "slides"\nannotations = ["whole", "left"]')
    slide_study("run")
    left, whole = slide_study.sql(
        "SELECT part, class, threshold, annotated_share, iou, attended_share FROM annotation_metrics ORDER BY annotator"
    )
    assert left[:4] == ("test", "sheets", 0.5, pytest.approx(0.5, abs=0.06))
    assert (whole[3], whole[4]) == (1, pytest.approx(whole[5]))
