import json

import h5py
import numpy as np
import pytest
from PIL import Image

import wsi_assets
from wsi_assets.engine.workers import perform
from wsi_assets.hidisc import training
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.slides.patches import nominal_magnification
from wsi_assets.slides.synthetic import draw_slide, write_pyramid
from wsi_assets_tests.support.studies import StudyFolder

SIZE = {"mpp": 0.5, "tissue_um": (400, 300), "margin_um": 60}


def faded(pixels):
    return np.round(256 * ((pixels + 1.0) / 256) ** 0.7 - 1).astype(np.uint8)


def keys_of(study, *stages):
    return {task.artifact.key for task in Plan.of(study.folder).tasks if task.stage.name in stages}


@pytest.fixture(scope="module")
def study(finished_slide_study, tmp_path_factory):
    study = finished_slide_study.copy_to(tmp_path_factory.mktemp("stained") / "study")
    study.replace("input_px = 64", 'input_px = 64\noverlap = 0.25\nstain = "macenko"')
    brown = draw_slide("glands", seed=70, **SIZE)[..., [0, 2, 1]]
    write_pyramid(study / "slides/brown.tiff", brown, mpp=0.5)
    study.append("p0,brown,glands\n", "labels.csv")
    study("run")
    study("deploy", "exp")
    study("export", "--experiment", "exp", study / "model")
    return study


def test_patches_overlap_and_a_failed_fit_is_only_a_warning(study):
    coords = wsi_assets.open_study(study.folder).bag("main", "000").coords
    assert set(np.diff(np.unique(coords[:, 0]))) == {192}
    ((subject, message),) = study.sql("SELECT subject, message FROM warnings WHERE kind = 'stain'")
    assert (subject, "not those of haematoxylin and eosin" in message) == ("brown", True)
    assert study.value("SELECT count(*) FROM predictions WHERE slide_id = 'brown'") == 2
    said = "overlapping by 25%. Each slide was stain-normalised by Macenko's method"
    assert said in study.value("SELECT text FROM methods")


def test_an_exported_model_treats_a_scan_as_its_cohort_was_and_refuses_other_bags(study, finished_slide_study):
    plain = next(finished_slide_study.folder.glob("store/features/*/*/features.h5"))
    scans = study / "slides/003.tiff", study / "slides/brown.tiff", plain
    same, brown, refused = wsi_assets.score(*scans, model=study / "model", preset="bwh_biopsy").to_dicts()
    (stored,) = wsi_assets.open_study(study.folder).score(scans[0], experiment="exp", preset="bwh_biopsy").to_dicts()
    assert same["patches"] == len(wsi_assets.open_study(study.folder).bag("main", "003").coords)
    assert (same["p_sheets"], same["novelty"]) == (stored["p_sheets"], stored["novelty"])
    assert (brown["status"], "could not be fitted" in brown["warning"]) == ("ok", True)
    assert (refused["status"], "Macenko" in refused["reason"]) == ("unsupported", True)


def test_a_slide_is_said_to_have_the_patches_of_the_tiling_that_is_used(study):
    patches = len(wsi_assets.open_study(study.folder).bag("main", "003").coords)
    assert study.value("SELECT patches FROM slides WHERE cohort = 'main' AND slide_id = '003'") == patches
    assert f"mm², {patches} patches" in next(study.folder.glob("reports/pages/cohort-main*")).read_text()


def test_a_heatmaps_windows_see_the_colours_that_its_patches_did(study, tmp_path):
    """Some of the windows that are encoded anew are the bag's patches, and must score as they do."""
    by_corner = []
    for overlap in (0, 0.75):
        options = "--overlap", overlap, "--method", "exact", "--show", "probability", "--out", tmp_path / str(overlap)
        study("heatmap", "003", "--experiment", "exp", *options)
        with h5py.File(tmp_path / str(overlap) / "scores.h5") as file:
            grid = file["windows/0"]
            cells = np.argwhere(~np.isnan(grid[()]))
            corners = np.round(cells[:, ::-1] * grid.attrs["step_px"] + grid.attrs["origin"]).astype(int)
            by_corner.append(dict(zip(map(tuple, corners), grid[()][tuple(cells.T)], strict=True)))
    plain, fine = by_corner
    assert set(plain) == set(map(tuple, wsi_assets.open_study(study.folder).bag("main", "003").coords))
    shared = sorted(plain.keys() & fine.keys())
    assert len(shared) >= 4
    np.testing.assert_allclose([fine[one] for one in shared], [plain[one] for one in shared], atol=1e-6)


def test_exported_coordinates_lead_trident_and_clam_to_the_same_pixels(study, tmp_path):
    study("export", "--features", "main", tmp_path / "out")
    with h5py.File(tmp_path / "out/h5_files/003.h5") as file:
        stated = dict(file["coords"].attrs)
        assert json.loads(file.attrs["provenance"])["stain"] == "macenko"
    assert (stated["level0_magnification"], stated["patch_level"], stated["patch_size"]) == (20, 0, 256)
    assert stated["patch_size"] * stated["level0_magnification"] / stated["target_magnification"] == 256
    assert list(map(nominal_magnification, (0.12, 0.25, 0.328, 0.62, 2, 29))) == [80, 40, 20, 10, 5, 1]


@pytest.mark.parametrize("stain", ["macenko", "reinhard"])
def test_hidisc_and_features_see_a_faded_slide_much_as_the_fresh_one(slide_study, monkeypatch, stain):
    fresh = draw_slide("glands", seed=0, **SIZE)
    for name, pixels in {"fresh": fresh, "faded": faded(fresh)}.items():
        Image.fromarray(pixels).save(slide_study / f"slides/{name}.png")
    (slide_study / "two.csv").write_text("case_id,slide_id\na,fresh\nb,faded\n")
    slide_study.append(f"""
        [cohorts.two]
        labels = "two.csv"
        slides = "slides"
        preset = "photo"
        source_mpp = 0.5
        encoders = ["tiny", "even"]
        [encoders]
        even = {{ base = "tiny", stain = "{stain}" }}
        ours = {{ base = "even", method = "hidisc", cohort = "two", hidisc = {{ iterations = 0 }} }}
    """)
    shown, pretrain = [], training.pretrain

    def watched(network, sampler, read, *arguments, **options):
        shown.extend(read(slide, 5).astype(int) for slide in (0, 1))
        return pretrain(network, sampler, read, *arguments, **options)

    monkeypatch.setattr(training, "pretrain", watched)
    for task in Plan.of(slide_study.folder).tasks_of(["two", "ours"]):
        perform(task)
    assert np.abs(shown[0] - shown[1]).mean() < np.abs(fresh - faded(fresh).astype(int)).mean() / 4
    bag = wsi_assets.open_study(slide_study.folder).bag
    raw, even = (
        np.linalg.norm(bag("two", "fresh", encoder=name).features - bag("two", "faded", encoder=name).features)
        for name in ("tiny", "even")
    )
    assert even < raw / 3


@pytest.mark.parametrize(
    ("setting", "stale"),
    [
        ('overlap = 0.0\nstain = "none"', set()),
        ('stain = "reinhard"', {"hidisc_encoder", "features"}),
        ("overlap = 0.5", {"features"}),
    ],
)
def test_each_setting_makes_only_its_own_work_stale(slide_study, setting, stale):
    slide_study.append('[encoders.ours]\nbase = "tiny"\nmethod = "hidisc"\ncohort = "main"\n')
    before = {stage: keys_of(slide_study, stage) for stage in ("tissue_mask", "features", "hidisc_encoder")}
    slide_study.replace("input_px = 64", f"input_px = 64\n{setting}")
    assert {stage for stage, keys in before.items() if keys != keys_of(slide_study, stage)} == stale


def test_precut_patches_cannot_overlap_and_say_so(tmp_path):
    study = StudyFolder(tmp_path)
    (study / "patches/s").mkdir(parents=True)
    for number in range(4):
        Image.new("RGB", (64, 64), (200, 100 + number, 180)).save(study / f"patches/s/{number}.png")
    (study / "labels.csv").write_text("case_id,slide_id\np,s\n")
    study.append('tiling.overlap = 0.5\ncohorts.a = { labels = "labels.csv", slides = "patches", preset = "patches" }')
    study("run")
    assert study.sql("SELECT patches, kind FROM slides, warnings") == [(4, "overlap")]


@pytest.mark.parametrize(
    ("setting", "message"), [("overlap = 50", "less than or equal to 0.9"), ('stain = "vahadane"', "'macenko'")]
)
def test_a_wrong_setting_is_refused(tmp_path, setting, message):
    (study := StudyFolder(tmp_path)).append(f"[encoders.uni]\n{setting}\n")
    assert message in study("status", code=2).err
