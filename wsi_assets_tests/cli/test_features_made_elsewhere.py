"""Follow docs/from-trident.md, on folders laid out as TRIDENT and STAMP write them."""

import re
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

import wsi_assets
from wsi_assets_tests.support.studies import TINY_ENCODER, StudyFolder, draw_bag, write_slide

FROM_TRIDENT, FROM_STAMP = re.findall(
    r"```toml\n(.*?)```", (Path(__file__).parents[2] / "docs/from-trident.md").read_text(), re.DOTALL
)
PATCHES, SLIDES = "trident/20x_256px_0px_overlap/features_uni_v1", "trident/20x_512px_0px_overlap/slide_features_titan"


def write_hdf5(path, attributes, **datasets):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(datasets)
        for holder, own in attributes.items():
            file[holder].attrs.update(own)


@pytest.fixture
def study(slide_study):
    """The tiny encoder stands in for UNI, and the mean of its features for TITAN."""
    stated = {
        "patch_size": 256,
        "patch_size_level0": 256,
        "level0_magnification": 20,
        "target_magnification": 20,
        "overlap": 0,
    }
    for name in (f"{number:03}" for number in range(12)):
        bag = wsi_assets.open_study(slide_study.folder).bag("main", name)
        write_hdf5(
            slide_study / PATCHES / f"{name}.h5",
            {"coords": stated},
            features=bag.features.astype(np.float16),
            coords=bag.coords,
        )
        if name != "011":
            write_hdf5(
                slide_study / SLIDES / f"{name}.h5",
                {"coords": stated},
                features=bag.features.mean(axis=0),
                coords=bag.coords,
            )
    text = FROM_TRIDENT.replace('{ uni = "uni" }', '{ uni = "tiny" }\npreset = "bwh_biopsy"')
    text = text.replace('cohort = "main"', 'cohort = "main"\nsplits = { scheme = "kfold", folds = 2, val = 0.2 }')
    (slide_study / "study.toml").write_text(TINY_ENCODER + text.replace('"batched"', '"batched", max_epochs = 2'))
    return slide_study


@pytest.mark.history
def test_tridents_folders_are_compared_drawn_on_tissue_and_score_new_scans(study):
    encoded = study.stored("features")
    study("run")
    assert study.stored("features") == encoded
    pair = "SELECT patients FROM model_comparisons WHERE experiment = 'linear__uni' AND baseline = 'linear__titan'"
    assert study.value(pair) == 11
    assert "main/titan" in study.value("SELECT message FROM warnings WHERE subject = '011' AND kind = 'unusable'")
    assert (
        study.value(
            "SELECT sum(count) FROM knn_metrics "
            "WHERE experiment = 'linear__titan' AND part = 'test' AND level = 'slide'"
        )
        == 11
    )

    (drawn, *_) = study.sql("SELECT path FROM heatmaps WHERE experiment = 'patches'")
    assert np.asarray(Image.open((study / drawn[0]).with_name("tissue.jpg"))).min() < 150

    files = (study / "slides/001.tiff", study / PATCHES / "001.h5", write_slide(study / "new.tiff", seed=77))
    scores = wsi_assets.open_study(study.folder).score(*files, experiment="patches", preset="bwh_biopsy")
    assert scores["status"].to_list() == ["ok"] * 3
    assert scores["p_sheets"][0] == pytest.approx(scores["p_sheets"][1], abs=0.01)
    assert scores["seen_in_training"].to_list() == [True, True, False]


@pytest.mark.parametrize(
    ("setting", "words"), [("mean = [0, 0, 0]", "gives other features"), ("mpp = 0.25", "cuts patches of 64 µm")]
)
def test_a_false_made_by_stops_the_run_before_any_training(study, setting, words):
    study.replace("input_px = 64", f"input_px = 64\n{setting}")
    trained = study.stored("fold_checkpoint")
    assert words in study("run", "patches", code=2).err
    assert study.stored("fold_checkpoint") == trained


def test_stamps_tables_and_features_give_a_result(tmp_path):
    study, stated = (
        StudyFolder(tmp_path),
        {"extractor": "uni", "unit": "um", "tile_size_um": 256.0, "feat_type": "tile"},
    )
    for number in range(40):
        features = draw_bag(number // 2 % 2, number).half().numpy()
        coords = np.stack([np.arange(len(features)) * 256.0, np.zeros(len(features))], axis=1)
        write_hdf5(study / f"stamp/uni/s{number}.h5", {"/": stated}, feats=features, coords=coords)
    (study / "slide_table.csv").write_text("PATIENT,FILENAME\n" + "".join(f"P{at // 2},s{at}.h5\n" for at in range(40)))
    (study / "clini_table.csv").write_text(
        "PATIENT,isMSIH\n" + "".join(f"P{at},{('no', 'yes')[at % 2]}\n" for at in range(20))
    )
    (study / "study.toml").write_text(
        FROM_STAMP + "training = { max_epochs = 3, hidden_width = 32, learning_rate = 1e-2 }"
    )
    study("run")
    assert study.sql("SELECT patients, pooled > 0.9 FROM headline_metrics WHERE part = 'test'") == [(20, True)]
