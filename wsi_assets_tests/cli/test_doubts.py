"""What was assumed in finding and reading a slide reaches every surface."""

import json
import shutil

import h5py
import numpy as np
from PIL import Image, ImageCms

from wsi_assets.engine.sources import SourceFile
from wsi_assets.slides.synthetic import draw_slide, write_pyramid
from wsi_assets_tests.support.studies import StudyFolder, write_slide

BARCODE = "TCGA-05-4244-01Z-00-DX"


def test_no_file_that_is_there_is_missing_and_each_doubt_is_shown_everywhere(tmp_path):
    study = StudyFolder(tmp_path)
    for seed, name in enumerate(
        [f"{BARCODE}1.d4ff32cd", f"{BARCODE}2.aaaa", f"{BARCODE}2.bbbb", "plain", "other", "third"]
    ):
        write_slide(study / f"slides/{name}.tiff", seed=seed)
    write_pyramid(study / "slides/fine.tiff", draw_slide("glands", seed=9), mpp=0.12)
    (study / "slides/olympus.vsi").write_bytes(b"II*\0")
    (study / "slides/packed.svs.gz").touch()
    shutil.copy(study / "slides/fine.tiff", study / "slides/twin.tiff")
    ids = [f"{BARCODE}1", f"{BARCODE}2", "plain", "other", "third", "fine", "olympus", "absent", "packed", "twin"]
    (study / "labels.csv").write_text(
        "case_id,slide_id\n" + "".join(f"p{max(at, 1)},{name}\n" for at, name in enumerate(ids))
    )
    (study / "study.toml").write_text('cohorts.c = { labels = "labels.csv", slides = "slides", preset = "bwh_biopsy" }')
    said = study("run").err
    statuses = dict(study.sql("SELECT slide_id, status FROM slides"))
    assert [statuses[name] for name in (ids[0], ids[1], "olympus", "absent")] == [
        "ok",
        "unreadable",
        "unsupported",
        "missing",
    ]
    assert "'packed.svs.gz' is there" in study.value("SELECT reason FROM slides WHERE slide_id = 'packed'")
    assert study.value("SELECT count(DISTINCT subject) FROM artifacts WHERE subject IN ('fine', 'twin')") == 2
    doubt = study.value("SELECT reason FROM slides WHERE slide_id = 'fine' AND status = 'no_resolution'")
    assert all(doubt in text for text in (said, study("status").err))
    assert "0.12 µm/px" in (study / "reports/index.html").read_text()


def test_an_outline_on_glass_rules_its_slide_out_unless_the_user_insists(tmp_path):
    study = StudyFolder(tmp_path)
    write_slide(study / "slides/a.tiff")
    corner = {"type": "Polygon", "coordinates": [[[0, 0], [100, 0], [100, 100], [0, 100], [0, 0]]]}
    (study / "slides/a.geojson").write_text(json.dumps([{"geometry": corner}]))
    (study / "labels.csv").write_text("case_id,slide_id\np,a\n")
    (study / "study.toml").write_text('cohorts.c = { labels = "labels.csv", slides = "slides", outlines = "slides" }')
    assert "almost only glass" in study("run").err
    assert study.value("SELECT status FROM slides") == "no_tissue"
    (study / "labels.csv").write_text("case_id,slide_id,mask.min_saturation\np,a,0\n")
    study("run")
    assert study.value("SELECT status FROM slides") == "ok"


def test_a_slide_at_odds_with_its_cohort_takes_no_part_until_its_row_settles_it(slide_study):
    write_pyramid(slide_study / "slides/odd.tiff", draw_slide("glands", seed=9), mpp=0.12)
    header, *rows = (slide_study / "labels.csv").read_text().splitlines()
    for source_mpp, status, used in (("", "no_resolution", False), ("0.5", "ok", True)):
        lines = [f"{header},source_mpp", *(f"{row}," for row in rows), f"odd,odd,glands,{source_mpp}"]
        (slide_study / "labels.csv").write_text("\n".join(lines))
        slide_study("run")
        assert slide_study.value("SELECT status FROM slides WHERE slide_id = 'odd'") == status
        assert slide_study.value("SELECT count(*) > 0 FROM predictions WHERE slide_id = 'odd'") == used


def test_two_zarrs_with_the_same_chunks_in_other_places_differ(tmp_path):
    for name, chunk in (("a.zarr", "0.0"), ("b.zarr", "0.1")):
        (tmp_path / name).mkdir()
        (tmp_path / name / chunk).write_bytes(b"pixels")
    assert len({SourceFile.read("slide file", path).fingerprint for path in tmp_path.iterdir()}) == 2


def test_a_contradicted_scan_is_scored_only_once_settled_and_an_unreadable_format_gets_its_row(slide_study):
    inbox = slide_study.add_inbox(more="source_mpp = 0.5")
    write_pyramid(inbox / "core.tiff", draw_slide("glands", seed=70), mpp=0.12)
    (inbox / "olympus.vsi").write_bytes(b"II*\0")
    warned = "SELECT subject, kind FROM warnings WHERE cohort = 'incoming' ORDER BY 1"
    assert "trust_source_mpp" in slide_study("run").err
    assert slide_study.sql(warned) == [("core", "scan_unusable"), ("olympus", "scan_unusable")]
    assert (
        "no_resolution"
        not in slide_study("score", inbox / "core.tiff", "--experiment", "exp", "--source-mpp", "0.5").out
    )
    slide_study.append("trust_source_mpp = true")
    slide_study("run")
    assert slide_study.sql(warned)[0] == ("core", "scan_resolution_overridden")
    assert slide_study.sql("SELECT source_mpp, doubtful FROM scores WHERE status = 'ok'") == [(0.5, True)]


def test_a_colour_profile_is_part_of_the_feature_space(slide_study):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")  # Red for blue.
    (slide_study / "photos").mkdir()
    pixels = draw_slide("glands", seed=3, tissue_um=(300, 300), margin_um=0)
    Image.fromarray(np.ascontiguousarray(pixels[..., ::-1])).save(slide_study / "photos/wide.png", icc_profile=swapped)
    Image.fromarray(pixels).save(slide_study / "photos/true.png")
    (slide_study / "photos.csv").write_text("case_id,slide_id\np,wide\nq,true\n")
    slide_study.append(
        '[encoders.managed]\nbase = "tiny"\ncolour_profile = true\n[cohorts.photos]\nlabels = "photos.csv"\n'
        'slides = "photos"\npreset = "photo"\nsource_mpp = 0.5\nencoders = ["tiny", "managed"]\n'
    )
    slide_study("run")
    paths = "SELECT path FROM artifacts WHERE cohort = 'photos' AND asset LIKE 'features%' ORDER BY asset, subject"
    true, managed, _, unmanaged = (h5py.File(slide_study / path)["features"][()] for (path,) in slide_study.sql(paths))
    assert np.abs(managed - true).max() < np.abs(unmanaged - true).max() / 10
    assert slide_study.sql("SELECT subject FROM warnings WHERE kind = 'no_colour_profile'") == [("true",)]
    bag = shutil.copy(slide_study / slide_study.sql(paths)[1][0], slide_study / "bag.h5")
    assert "unsupported" in slide_study("score", bag, "--experiment", "exp").out
