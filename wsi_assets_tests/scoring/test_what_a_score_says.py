"""A model reads a scan as it read its own slides, and a score says all that is wrong with it."""

import shutil
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import h5py
import pytest
import tifffile
import torch
from safetensors.torch import load_file, save_file

import wsi_assets
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.slides.synthetic import draw_slide
from wsi_assets_tests.support.studies import draw_bag, make_bag_study, write_bag_cohort, write_slide

TWO_FOLDERS = """
[cohorts.main]
labels = "labels.csv"
features = { first = "features_uni_v1/pt_files", second = "others" }

[experiments.exp]
cohort = "main"
encoder = "first"
model = "mean_pool"
splits = { folds = 1 }
"""


@pytest.fixture(scope="session")
def exported(made_once, finished_bag_study, finished_slide_study):
    """Give the model of `bags` or of `slides`. An export is recorded, so it is made from a copy of the study."""

    def export(study, folder):
        study.copy_to(folder / "study")("export", "--experiment", "exp", folder / "model")
        return folder / "model"

    studies = {"bags": finished_bag_study, "slides": finished_slide_study}
    return {name: made_once(f"model_of_{name}", partial(export, study)) for name, study in studies.items()}


def quick_study(folder, **cohort):
    study = make_bag_study(folder, **cohort)
    study.replace('splits = { scheme = "kfold", folds = 2, val = 0.2 }', 'model = "mean_pool"\nsplits.folds = 1')
    return study


def saved(path, features):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(features, path)
    return path


def test_a_scans_tissue_is_found_by_the_models_rules_unless_others_are_named(slide_study, exported):
    model = exported["slides"]
    for name, keys in [("own", ""), ("named", 'preset = "tcga"')]:
        slide_study.append(f'[inboxes.{name}]\nfolder = "{name}"\nexperiment = "exp"\nsettle_seconds = 0\n{keys}\n')
        scan = write_slide(slide_study / name / "core.tiff", seed=77)  # Smaller than any piece that tcga keeps.
    areas = [
        wsi_assets.score(scan, model=model, preset=one)["tissue_mm2"].item() for one in (None, "bwh_biopsy", "auto")
    ]
    assert areas[0] == areas[1] != areas[2]
    slide_study("run", "own", "named")
    assert slide_study.sql("SELECT tissue_mm2 FROM scores ORDER BY inbox") == [(0,), (pytest.approx(areas[1]),)]
    slide_study.replace('preset = "tcga"', "")
    slide_study("run", "named")
    assert slide_study.sql("SELECT DISTINCT tissue_mm2 FROM scores") == [(pytest.approx(areas[1]),)]


def test_rules_for_photographs_are_not_used_on_a_scanned_slide():
    from wsi_assets.scoring.model_folder import rules_for, usual_rules
    from wsi_assets.slides.presets import PRESETS

    photo = replace(PRESETS["photo"], min_saturation=30)
    for trained_on, taken in [("a.jpg", ["b.png"]), ("a.tif", ["b.tiff"])]:
        masks = {kind: vars(rules) for kind, rules in usual_rules([(Path(trained_on), photo)]).items()}
        model = ModelFolder(
            folder=Path(), experiment="", task="", classes=[], class_of_value={}, members=[], seen=[], masks=masks
        )
        assert [name for name in ("b.png", "b.tiff", "b.svs") if rules_for(Path(name), model) == photo] == taken
        assert not rules_for(Path("b.svs"), model).whole_field


def test_a_misread_scan_is_doubtful_even_if_a_sound_twin_was_scored_first(exported, tmp_path):
    pixels = draw_slide("glands", seed=77, mpp=0.5, tissue_um=(400, 300), margin_um=60)
    for power in (20, 80):
        tifffile.imwrite(
            tmp_path / f"{power}.svs", pixels, tile=(256, 256), description=f"Aperio\n|AppMag = {power}", metadata=None
        )
    files = [tmp_path / "20.svs", tmp_path / "80.svs"]
    sound, misread = wsi_assets.score(*files, model=exported["slides"], source_mpp=0.5).iter_rows(named=True)
    assert sound["p_glands"] == misread["p_glands"]
    assert ["objective" in (score["warning"] or "") for score in (sound, misread)] == [False, True]


def test_a_mark_makes_a_sure_score_doubtful_and_a_note_does_not():
    from wsi_assets.pipeline.scan.scan_score import Prediction

    sure = Prediction(predicted="A", doubtful=False)
    noted, marked = (sure.with_doubts({kind: "Why."}) for kind in ("several_scenes", "channels_in_doubt"))
    assert [(one.doubtful, one.warning, one.notes) for one in (noted, marked)] == [
        (False, None, ("Why.",)),
        (True, "Why.", ()),
    ]


def test_a_models_marks_are_on_its_card_and_its_scores(tmp_path):
    study = quick_study(tmp_path / "study")
    rows = "".join(f"p{number},s{number},{'AB'[number % 2]},site{number % 2}\n" for number in range(48))
    (study / "labels.csv").write_text("case_id,slide_id,label,site\n" + rows)
    study("run")
    study("export", "--experiment", "exp", tmp_path / "model")
    card = (tmp_path / "model/MODEL_CARD.md").read_text()
    assert "| Held out | Patients, and not sites" in card
    assert "- `shortcut`: A column such as the site predicts the label" in card
    score = wsi_assets.score(saved(tmp_path / "new.pt", draw_bag(0, 500)), model=tmp_path / "model")
    assert (score["doubtful"].item(), "marked shortcut" in score["warning"].item()) == (True, True)


def test_a_bag_is_refused_where_its_file_or_folder_names_another_encoder(tmp_path):
    study, bag = quick_study(tmp_path / "study", bags="features_uni_v1/pt_files"), draw_bag(0, 500)
    (study / "study.toml").write_text(TWO_FOLDERS)
    study("run")
    expected = {
        saved(tmp_path / "new/a.pt", bag): "ok",
        saved(tmp_path / "UNI/pt_files/a.pt", bag): "ok",
        saved(tmp_path / "features_uni_v2/a.pt", bag): "unsupported",
        saved(tmp_path / "conch-0a1b2c3d/batch 2/a.pt", bag): "unsupported",
        saved(tmp_path / "20x_256px_0px_overlap/features_homemade/a.pt", bag): "unsupported",
        saved(study / "others/a.pt", bag): "unsupported",
        saved(tmp_path / "conch/batch1/a.pt", bag): "unsupported",
        saved(tmp_path / "virchow2/20x/pt_files/a.pt", bag): "unsupported",
        saved(tmp_path / "conch/uni/batch1/a.pt", bag): "ok",
        saved(tmp_path / "named.pt", {"features": bag, "encoder": "virchow2"}): "unsupported",
        saved(tmp_path / "conch/named.pt", {"features": bag, "encoder": "UNI"}): "ok",
    }
    for encoder, status in [("uni_v1", "ok"), ("phikon", "unsupported")]:
        with h5py.File(path := tmp_path / f"{encoder}.h5", "w") as file:
            file.create_dataset("features", data=bag).attrs["encoder"] = encoder
        expected[path] = status
    for name in ("features", "embeddings"):
        with h5py.File(path := tmp_path / f"two_names_{name}.h5", "w") as file:
            file.attrs["encoder"], file.create_dataset(name, data=bag).attrs["encoder"] = "virchow2", "uni"
        expected[path] = "unsupported"
    scores = wsi_assets.Study(study.folder).score(*expected, experiment="exp")
    assert scores["status"].to_list() == list(expected.values())

    write_bag_cohort(study, sheet="far.csv", bags="far/features_conch_v1", first=100, patients=6)
    study.append('external = ["far"]\n[cohorts.far]\nlabels = "far.csv"\nfeatures = "far"\n')
    assert "by conch (far) and uni (main)" in study("run", code=2).err
    study.replace('features = "far"', 'features = { uni = "far" }')
    study("run", "--dry-run")


def outcomes(model, *paths):
    """Score one bag under each path."""
    scores = wsi_assets.score(*(saved(path, draw_bag(0, 500)) for path in paths), model=model)
    return [
        status if status != "ok" else "marked" if "encoder" in (warning or "") else "ok"
        for status, warning in scores["status", "warning"].rows()
    ]


def test_a_model_knows_the_encoder_and_geometry_of_its_folders_and_which_name_is_chance(tmp_path):
    share, bags = tmp_path / "uni", "../uni/20x_256px_0px_overlap/features_conch_v1/lung"
    study = quick_study(tmp_path / "study", bags=bags)
    study.replace('"bags"', f'"{bags}"')
    study("run")
    study("export", "--experiment", "exp", model := tmp_path / "model")
    expected = {
        share / "20.0x_256px_64px_overlap/features_conch_v1/a.pt": "ok",
        share / "5x_512px_0px_overlap/features_conch_v1/a.pt": "unsupported",
        share / "new/a.pt": "marked",
        share / "a.pt": "unsupported",
        tmp_path / "new/a.pt": "marked",
    }
    assert outcomes(model, *expected) == list(expected.values())


def test_a_model_of_an_unknown_encoder_marks_only_a_bag_that_names_one(exported, tmp_path):
    model = exported["bags"]
    assert outcomes(model, tmp_path / "features_conch_v15/a.pt", tmp_path / "new/a.pt") == ["marked", "ok"]


@pytest.mark.parametrize(
    ("folders", "external", "refusal"),
    [
        (["uni/train"], "conch/test", r"by conch \(far\) and uni \(main\)"),
        (["all/uni/lung", "all/conch/lung"], "new", r"by conch \(main\) and uni \(main\)"),
        (["20x_256px_0px_overlap/bags"], "5x_256px_0px_overlap/bags", "256 px at 20x .* and 256 px at 5x"),
        (["uni/conch/train"], "uni/test", None),
        (["phikon/train"], "test", None),
    ],
)
def test_an_experiments_bags_must_be_filed_alike(tmp_path, folders, external, refusal):
    study = tmp_path / "virchow" / "study"
    rows = [f"p{number},s{number},{'AB'[number % 2]}" for number in range(21)]
    for number in range(21):
        saved(study / (folders[number % len(folders)] if number else external) / f"s{number}.pt", draw_bag(0, number))
    for name, own in {"main": rows[1:], "far": rows[:1]}.items():
        (study / f"{name}.csv").write_text("\n".join(["case_id,slide_id,label", *own]))
    (study / "study.toml").write_text(
        f'cohorts.main = {{ labels = "main.csv", features = "{folders[0].partition("/")[0]}" }}\n'
        f'cohorts.far = {{ labels = "far.csv", features = "{external}" }}\n'
        'experiments.exp = { cohort = "main", external = ["far"] }'
    )
    with pytest.raises(wsi_assets.StudyError, match=refusal) if refusal else nullcontext():
        Plan.of(study).experiment("exp")


@pytest.mark.parametrize(
    ("name", "encoder"),
    [
        ("UNI2-h", "uni2_h"),
        ("chief-ctranspath-0a1b2c3d", "ctranspath"),
        ("slide_features_chief", "chief"),
        ("university", None),
        ("uni_and_conch", None),
        ("features_test", None),
    ],
)
def test_a_name_speaks_of_an_encoder_only_in_whole_words(name, encoder):
    from wsi_assets.bags.provenance import encoder_called

    assert encoder_called(name) == encoder


def test_an_absurd_bag_or_prediction_is_no_score(exported, tmp_path):
    model = exported["bags"]
    bags = [saved(tmp_path / f"{scale}.pt", draw_bag(0, 500) * scale) for scale in (2, 1e4, 1e30)]
    assert wsi_assets.score(*bags, model=model)["status"].to_list() == ["ok", "unreadable", "unreadable"]

    sound, broken = ModelFolder.load(model), shutil.copytree(model, tmp_path / "broken")
    weights = load_file(model / "fold_1.safetensors")
    save_file(
        {name: one * 1e30 if one.ndim > 1 else one for name, one in weights.items()}, broken / "fold_1.safetensors"
    )
    replace(sound, folder=broken, identity="").save()
    score = wsi_assets.score(bags[0], model=broken)
    assert score.select("status", "predicted", "p_A").row(0) == ("unreadable", None, None)
    assert "NaN" in score["reason"].item()
