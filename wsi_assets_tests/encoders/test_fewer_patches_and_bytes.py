import json
from dataclasses import replace

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import wsi_assets
from wsi_assets.bags.files import read_bag
from wsi_assets.bags.writing import write_features
from wsi_assets.encoders.onnx_encoder import OnnxEncoder
from wsi_assets.engine.workers import perform
from wsi_assets.errors import StudyError, WsiAssetsError
from wsi_assets.pipeline.experiment.heatmap import HeatmapStage
from wsi_assets.pipeline.plan.study import Plan, with_needs
from wsi_assets.recipes import HeatmapSettings
from wsi_assets.reports.wording import heatmap_note
from wsi_assets.slides.mask import TISSUE
from wsi_assets.slides.patches import PatchBag, spread_sample
from wsi_assets_tests.support.studies import SLIDE_STUDY, StudyFolder, make_bag_study, write_slide


def read(path):
    with h5py.File(path) as file:
        return dict(zip(map(tuple, file["coords"][()].tolist()), file["features"][()].tolist(), strict=True))


@given(st.integers(0, 999), st.integers(1, 120), st.integers(1, 120))
def test_samples_nest_and_keep_their_order(seed, fewer, more):
    bag = PatchBag(256 * np.argwhere(np.random.default_rng(seed).random((12, 15)) < 0.7), 256, 0.5)
    small, large = (spread_sample(bag, most).coords.tolist() for most in (fewer, fewer + more))
    assert len(set(map(tuple, small))) == min(fewer, len(bag))
    assert small == [corner for corner in large if corner in small] == sorted(small)


def test_another_budget_encodes_only_what_is_new(tmp_path, tiny_weights, monkeypatch):
    study, calls, encode = StudyFolder(tmp_path), [], OnnxEncoder.__call__
    write_slide(study / "slides/a.tiff")
    (study / "labels.csv").write_text("case_id,slide_id\np,a\n")
    monkeypatch.setattr(OnnxEncoder, "__call__", lambda *given: calls.append(1) or encode(*given))

    def made(more, **changes):
        (study / "study.toml").write_text(
            'cohorts.c = { labels = "labels.csv", slides = "slides", preset = "bwh_biopsy", encoders = ["e"] }\n'
            f'[encoders.e]\narchitecture = "test_resnet"\nweights = "{tiny_weights}"\ninput_px = 64\n'
            f"overlap = 0.5\n{more}"
        )
        calls.clear()
        features = next(task for task in Plan.of(tmp_path).tasks if task.stage.name == "features")
        for task in with_needs([features]):
            perform(replace(task, **changes))
        return read(features.output.path), len(calls)

    (three, first), (eight, second), (five, third) = (made(f"max_patches = {most}") for most in (3, 8, 5))
    whole, last = made("")
    assert (first, second, third, last) == (3, 5, 0, len(whole) - 8)
    assert made("", redo=True) == (whole, len(whole))
    assert [len(sample) for sample in (three, five, eight)] == [3, 5, 8]
    assert all(sample == {corner: whole[corner] for corner in sample} for sample in (three, five, eight))
    assert made('max_patches = 8\nstorage = "float16"')[1] == 0
    assert (made("max_patches = 3", redo=True)[1], made("max_patches = 7")[1]) == (3, 4)  # Nothing from before a redo.
    assert made('max_patches = 8\nstain = "reinhard"')[1] == 8


@pytest.mark.parametrize("most", ["0", "2.5", "true"])
def test_a_budget_is_a_whole_number_of_patches(tmp_path, most):
    (tmp_path / "study.toml").write_text(f"encoders.resnet50_a1.max_patches = {most}")
    with pytest.raises(StudyError, match="max_patches"):
        Plan.of(tmp_path)


def test_detection_refuses_a_budget(slide_study):
    slide_study.replace("input_px = 64", "input_px = 64\nmax_patches = 3")
    slide_study.append('task = "detection"\npositive = "sheets"')
    assert "could miss the small focus" in slide_study("run", code=2).err


def test_a_model_of_small_half_bags_treats_scans_alike(slide_study):
    whole = slide_study / slide_study.value(
        "SELECT path FROM artifacts WHERE asset = 'features/tiny' AND subject = '003'"
    )
    (slide_study / "study.toml").write_text(
        SLIDE_STUDY.replace("px = 64", 'px = 64\nmax_patches = 3\nstorage = "float16"')
    )
    write_slide(slide_study.add_inbox() / "new.tiff", seed=50)
    slide_study("run")
    before = slide_study.stored()
    slide_study("deploy", "exp")
    write_slide(slide_study / "inbox/incoming/newer.tiff", seed=51)
    slide_study("run")
    scored = "SELECT encoded_patches, patches > 3, stopped_early FROM scores WHERE scan_id = 'newer'"
    assert slide_study.sql(scored) == [(3, True, False)]
    assert "fold_checkpoint" not in slide_study.stages_made_since(before)
    assert "more than 3 patches" in slide_study.value("SELECT text FROM methods")

    experiment = Plan.of(slide_study.folder).experiment("exp")
    fine = HeatmapStage.of(experiment, experiment.slides[0], HeatmapSettings(overlap=0.5))
    with fine.scored(cores=1) as (heat, _, _, sample, mask, about):
        (grid,), (tissue_y, tissue_x) = heat.grids, np.nonzero(mask.labels == TISSUE)
        for axis, tissue_px in enumerate((tissue_x * mask.scale[0], tissue_y * mask.scale[1])):
            scored_px = grid.corners(axis)[np.isfinite(grid.values).any(axis=axis)]
            assert scored_px.min() - 128 < tissue_px.min() < tissue_px.max() < scored_px.max() + 384
        assert len(sample) == 3
    assert "from a sample of 3 of its" in heatmap_note(about | {"kind": heat.kind, "method": heat.method})
    assert "are samples" in slide_study("export", "--features", "main", slide_study / "exported").err

    study = wsi_assets.open_study(slide_study.folder)
    bag, exact = study.bag("main", "003"), read(whole)
    expected = np.array([exact[corner] for corner in map(tuple, bag.coords.tolist())])
    np.testing.assert_array_equal(np.asarray(bag.features), expected.astype(np.float16).astype(np.float32), strict=True)
    assert "holds every patch" in study.score(whole, experiment="exp")["warning"][0]
    for path in slide_study.folder.glob("store/features/*/*/features.h5"):
        with h5py.File(path) as file:
            assert file["features"].dtype == json.loads(file.attrs["provenance"]).get("storage", "float32")


@pytest.mark.parametrize("size", [70_000, -70_000, 1e-7])
def test_features_that_float16_cannot_hold_are_refused(tmp_path, size):
    bag, rows = PatchBag(np.zeros((2, 2), int), 256, 0.5), [(np.arange(2), np.float32([[1, 0], [size, 0]]))]
    assert write_features(tmp_path / "a.h5", bag, rows, {}, "float32") == 2
    with pytest.raises(WsiAssetsError, match='storage = "float32"'):
        write_features(tmp_path / "a.h5", bag, rows, {}, "float16")


def test_an_experiment_warns_of_bags_that_were_sampled_otherwise(tmp_path):
    study = make_bag_study(tmp_path, patients=12)
    for number, path in ((number, study / f"bags/s{number}.pt") for number in range(12)):
        with h5py.File(path.with_suffix(".h5"), "w") as file:
            file["features"] = read_bag(path)
            file.attrs["provenance"] = json.dumps({"max_patches": 30} if number < 6 else {})  # Of both classes.
        path.unlink()
    inputs = next(task for task in Plan.of(tmp_path).tasks if task.stage.name == "experiment_inputs")
    for task in with_needs([inputs]):
        perform(task)
    assert "different max_patches: 30 and unset" in inputs.output.metadata().warnings["max_patches"]
