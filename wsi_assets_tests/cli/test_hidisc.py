import csv
import io

import numpy as np
import pytest
import tifffile

from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.slides.photos import load_patch
from wsi_assets_tests.scoring.test_handing_on import confirmed
from wsi_assets_tests.support.studies import StudyFolder, cli

HIDISC = """
[encoders.ours]
method = "hidisc"
base = "tiny"
{patients}
hidisc = {{ iterations = 3, batch_images = 32 }}
"""


def use_hidisc(study, patients):
    study.replace('encoder = "tiny"', 'encoder = "ours"')
    study.append(HIDISC.format(patients=patients))


@pytest.mark.history
def test_an_encoder_per_fold_sees_only_training_patients_and_scores_like_any_other(slide_study, tmp_path, monkeypatch):
    use_hidisc(slide_study, 'fit_on = "fold"')
    slide_study.replace('encoder = "ours"', 'encoder = "ours"\nmodel = "nagcn"')
    slide_study("run")
    parts = "SELECT DISTINCT part FROM encoder_patients JOIN splits USING (case_id) WHERE run = 'ours.exp.' || fold"
    assert slide_study.sql(parts) == [("train",)]
    assert slide_study.value("SELECT count(*) FROM hidisc_curves") == 6
    assert "That took 3 iterations of AdamW" in slide_study.value("SELECT text FROM methods")
    tested = dict(slide_study.sql("SELECT level, sum(count) FROM knn_metrics WHERE part = 'test' GROUP BY level"))
    assert tested == {"patch": slide_study.value("SELECT sum(patches) FROM slides"), "slide": 12, "patient": 12}
    assert (slide_study / slide_study.value("SELECT min(picture) FROM word_examples")).is_file()

    slide_study("deploy", "exp")
    slide_study("export", "--experiment", "exp", tmp_path / "model")
    assert len(list((tmp_path / "model").glob("encoder_*"))) == 2
    out = cli(
        "score", slide_study / "slides/001.tiff", "--model", tmp_path / "model", "--preset", "bwh_biopsy", "--csv"
    ).out
    (score,) = csv.DictReader(io.StringIO(out))
    assert (score["status"], score["seen_in_training"]) == ("ok", "True")

    # The weights remember their patients, even when named as a plain file.
    weights = slide_study.value("SELECT min(path) FROM artifacts WHERE asset = 'hidisc_encoder'")
    slide_study.append(f'[encoders.file]\nbase = "tiny"\nweights = "{weights}"')
    slide_study.replace('encoder = "ours"', 'encoder = "file"')
    assert "of the tested patients" in slide_study("run", code=2).err

    # Nobody else can tell whom they saw, and that is not read as nobody.
    guesses = [f"p{number}" for number in range(12)], list((slide_study / "slides").iterdir())
    assert confirmed(slide_study / "store/hidisc_encoder", *guesses) == []
    monkeypatch.setenv("WSI_ASSETS_SECRET_FILE", str(tmp_path / "another"))
    assert "on which patients its encoder trained" in slide_study("run", code=2).err
    slide_study.replace('encoder = "file"', 'encoder = "ours"')
    assert "Nothing to do" in slide_study("status").out


def test_an_encoder_that_saw_the_test_patients_is_refused_before_any_work(slide_study):
    use_hidisc(slide_study, "cohort = \"main\"\nwhere = \"case_id IN ('p1', 'p2')\"")
    before = slide_study.stored()
    assert "trained on 2 of the tested patients: p1, p2" in slide_study("run", code=2).err
    assert slide_study.stored() == before


def test_label_fractions_share_a_folds_encoder(slide_study):
    use_hidisc(slide_study, 'fit_on = "fold"')
    slide_study.replace('encoder = "ours"', 'encoder = "ours"\nlabel_fraction = [0.5, 1]')
    assert sum(task.asset == "hidisc_encoder" for task in Plan.of(slide_study.folder).tasks) == 2


@pytest.mark.parametrize("channels_first", [True, False])
def test_an_srh_patch_becomes_the_papers_three_channels(tmp_path, channels_first):
    stored = np.stack([np.full((30, 30), 13107, np.uint16), np.full((30, 30), 26214, np.uint16)])
    tifffile.imwrite(tmp_path / "a.tif", stored if channels_first else stored.transpose(1, 2, 0))
    pixels, _ = load_patch(tmp_path / "a.tif")
    assert pixels[0, 0] / 255 == pytest.approx([0.2 + 5000 / 65536, 0.2, 0.4], abs=1 / 510)


def test_precut_patches_train_an_encoder_and_seen_patients_mark_every_result(tmp_path):
    study, rng = StudyFolder(tmp_path), np.random.default_rng(0)
    for slide in range(8):
        (study / f"patches/s{slide}").mkdir(parents=True)
        for patch in range(3 + slide):
            tifffile.imwrite(
                study / f"patches/s{slide}/{patch}.tif", rng.integers(0, 9000 * (1 + slide % 2), (2, 40, 40), np.uint16)
            )
    (study / "labels.csv").write_text("case_id,slide_id,label\n" + "".join(f"p{n},s{n},{n % 2}\n" for n in range(8)))
    (study / "study.toml").write_text("""
        cohorts.srh = { labels = "labels.csv", slides = "patches", preset = "patches" }
        [encoders.ours]
        method = "hidisc"
        cohort = "srh"
        architecture = "test_resnet"
        hidisc = { iterations = 2, batch_images = 32 }
        input_px = 32
        [experiments.exp]
        cohort = "srh"
        encoder = "ours"
        model = "mean_pool"
        splits.folds = 1
        allow_seen_patients = true
    """)
    assert "trained on 2 of the tested patients" in study("run").err
    assert study.sql("SELECT patches FROM slides ORDER BY slide_id") == [(3 + slide,) for slide in range(8)]
    for table in ("experiment_metrics", "fold_metrics", "predictions", "patient_metrics", "knn_metrics"):
        assert study.sql(f"SELECT DISTINCT seen_patients FROM {table}") == [(True,)]
